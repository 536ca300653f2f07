"""Feasible generalised least squares: random effects, AR(1) errors and multiplicative heteroskedasticity."""
