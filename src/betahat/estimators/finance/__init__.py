"""Asset pricing: factor models, portfolio sorts and abnormal returns."""
