"""Poisson, logit and probit regression, by iteratively reweighted least squares.

The mean of the outcome y is μ(η), with the linear predictor η = Xβ + Dα + offset, where D holds any absorbed effects.
A row has the score s = ∂ℓ/∂η and the information W. A Newton step is the regression of the working residual s/W on X
and D, with the weights W. At the maximum, the same regression of the working outcome η − offset + s/W has the
estimates as its coefficients, and the likelihood's scores as its own, so every sandwich covariance applies to it.

References:
    McCullagh and Nelder (1989), Generalized Linear Models, section 2.5.
    Correia, Guimarães and Zylkin (2020), Stata Journal 20, 95-115.
"""
