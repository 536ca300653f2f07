"""The results of factor models, portfolio sorts and abnormal returns."""
