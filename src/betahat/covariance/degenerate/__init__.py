"""Find the directions of θ whose variance a covariance that sums scores by cluster cannot estimate.

A combination of the regressors and absorbed effects is degenerate if it is zero outside one cluster. The normal
equations make its score 0 in that cluster, and it has none elsewhere, so the meat omits its variance. A contrast is
affected if and only if it is not identified once that cluster is removed. Periods, locations and single rows count as
clusters here.

`masking` is the entry point. It searches with `multipliers` if the absorbed effects are nested in the clusters, and
otherwise with `bisection`, unless the cheap test in `differencing` rules out any degenerate direction.
"""
