"""Many regressions solved as one batch: one for each group or rolling window."""
