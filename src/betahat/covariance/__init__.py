"""Covariance estimators, one module or subpackage for each family.

Each estimates the covariance of θ, the coefficients in coordinates in which the bread of the sandwich is the identity.
So a family supplies only its meat, and takes its small-sample factor from `corrections`.
"""
