"""Standard errors, tests, fit statistics, marginal effects and predictions."""
