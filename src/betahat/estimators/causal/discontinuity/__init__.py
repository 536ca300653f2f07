"""Regression discontinuity by local polynomials, with robust bias-corrected inference.

References:
    Calonico, Cattaneo and Titiunik (2014), Econometrica 82, 2295-2326.
    Calonico, Cattaneo, Farrell and Titiunik (2019), Review of Economics and Statistics 101, 442-451.
"""
