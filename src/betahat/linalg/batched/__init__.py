"""Many small regressions solved as one batch. The last axis of each array runs over the regressions."""
