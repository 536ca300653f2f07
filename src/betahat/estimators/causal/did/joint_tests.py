"""The small-sample distribution of the Wald statistic of several effects, such as those before treatment.

Their covariance is a sum of sample covariances, one for each cohort, so its degrees of freedom depend on how the q
restrictions are distributed over the cohorts. Suppose that cohort g has d degrees of freedom, and that its clusters'
leverages sum to m. Leaving one cluster out multiplies its leverage by about 1 / (1 − m/d), so the statistic has a mean
of about M = Σ m / (1 − m/d). Hotelling's T²(q, ν) has M ≈ q / (1 − q/ν), which determines ν. For one restriction and
large cohorts this is the Welch-Satterthwaite approximation.
"""

from typing import Any, NamedTuple

import numpy as np

from betahat.covariance.base import EIGENVALUE_TOLERANCE
from betahat.estimators.causal.did.aggregation import AverageEffects
from betahat.estimators.causal.did.panel import StaggeredPanel
from betahat.estimators.causal.did.study import Study
from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.linalg.factorization import are_eigenvalues_above

MIN_DENOMINATOR_DF = 2
"""With fewer denominator degrees of freedom, the F test rejects too often."""
MAX_SINGLE_CLUSTER_SHARE = 0.5
"""The largest share of an effect's variance that may come from cohorts with one cluster."""
OMITTED_LEAD_DIVISOR = 16
"""Among this many leads or more, several are omitted at a time, which bounds the cost of the search."""
FEW_CLUSTERS_CAUSE = "rely on cohorts with too few clusters"
DF_ROUNDING = 1e-9
"""The relative margin by which ν must exceed q. Equality is common, and rounding must not decide it."""


class HotellingStatistic(NamedTuple):
    t_squared: float
    df: float
    """The effective degrees of freedom ν of the covariance; 0 if a cohort has too few clusters for its leverage."""


class _ClusterWeights(NamedTuple):
    """An entry for each pair of a cohort and a cluster that has a unit."""

    cohorts: Ints
    clusters: Ints
    weights: Floats
    """Shape (pairs, periods)."""

    def sum_by_cohort(self, values: Any) -> Floats:
        """Sum `values` of shape (pairs, periods) to the shape (cohorts, periods)."""
        return np.add.reduceat(values, np.flatnonzero(np.diff(self.cohorts, prepend=-1)), dtype=np.float64)


def compute_joint_statistic(
    study: Study, effects: AverageEffects, values: Floats, contrasts: Floats
) -> tuple[HotellingStatistic | None, str]:
    """Test that `values` are zero, whose gradients by `effects` are the linearly independent rows of `contrasts`.

    Returns:
        The statistic; or None, and a clause that says what is wrong with the effects.
    """
    is_involved = contrasts.any(0)
    effects = effects.select_terms(is_involved)
    contrasts = contrasts[:, is_involved]
    pairs = _sum_weights_by_cohort_and_cluster(study.panel)
    cluster_counts = pairs.sum_by_cohort(pairs.weights > 0)
    is_tested = np.isin(effects.cell_keys, effects.keys) & (cluster_counts > 0)
    cell_terms = effects.keys.searchsorted(effects.cell_keys[is_tested])
    single_share = _compute_single_cluster_share(study.panel, cluster_counts, is_tested, cell_terms)
    if single_share > MAX_SINGLE_CLUSTER_SHARE:
        return None, "rely on a cohort with one cluster"
    if not _has_enough_clusters(cluster_counts, is_tested, cell_terms, len(values)):
        return None, FEW_CLUSTERS_CAUSE
    vcov = contrasts @ effects.vcov @ contrasts.T
    scales = np.sqrt(vcov.diagonal())
    if not ((scales > 0).all() and are_eigenvalues_above(vcov / scales / scales[:, None], EIGENVALUE_TOLERANCE)):
        return None, "have a singular covariance"
    t_squared, df = _compute_hotelling_statistic(pairs, is_tested, values, contrasts @ effects.influence)
    if study.options.method == "sun_abraham":  # its covariance omits that share; the others pool cohorts
        t_squared *= 1 - single_share
    has_df = df > len(values) * (1 + DF_ROUNDING)
    return (HotellingStatistic(t_squared, df), "") if has_df else (None, FEW_CLUSTERS_CAUSE)


def compute_lead_statistic(study: Study, leads: AverageEffects) -> tuple[HotellingStatistic | None, str]:
    return compute_joint_statistic(study, leads, leads.estimates, np.eye(len(leads.terms)))


def find_testable_leads(study: Study, leads: AverageEffects) -> tuple[AverageEffects, HotellingStatistic] | None:
    """Omit the earliest of `leads`, which have the fewest cohorts, until the others have a statistic."""
    while (count := len(leads.terms)) > 1:
        leads = leads.select_terms(np.arange(count) > count // OMITTED_LEAD_DIVISOR)
        statistic, _ = compute_lead_statistic(study, leads)
        if statistic is not None:
            return leads, statistic
    return None


def _compute_hotelling_statistic(
    pairs: _ClusterWeights, is_tested: Bools, estimates: Floats, influence: Floats
) -> HotellingStatistic:
    """Test that the q `estimates` are zero. `influence` has shape (q, clusters), and full row rank."""
    cohorts, clusters, _ = pairs
    weights = pairs.weights.sum(1)
    share_of_cohort = _compute_cohort_shares(pairs, is_tested)
    share_of_cluster = weights / np.bincount(clusters, weights)[clusters]
    # Subtracting the cohorts' means removes this fraction of each cluster's variance.
    centering_loss = np.bincount(clusters, share_of_cluster * share_of_cohort * (share_of_cohort < 1))
    influence = influence / np.sqrt(1 - centering_loss)
    whitening = np.linalg.inv(np.linalg.cholesky(influence @ influence.T))
    cluster_leverages = np.square(whitening @ influence).sum(0)
    leverages = np.bincount(cohorts, share_of_cluster * cluster_leverages[clusters])
    # Kish's effective number of clusters. A cluster that spans cohorts divides its degree of freedom among them.
    effective_counts = 1 / np.bincount(cohorts, share_of_cohort**2)
    dfs = (effective_counts - 1) * np.bincount(cohorts, share_of_cohort * share_of_cluster)
    ratios = leverages / np.where(dfs > 0, dfs, np.inf)
    t_squared = float(np.square(whitening @ estimates).sum())
    if ratios.max() >= 1:
        return HotellingStatistic(t_squared, 0)
    excess_mean = float(leverages @ (ratios / (1 - ratios)))
    return HotellingStatistic(t_squared, min(len(estimates) * (len(estimates) / excess_mean + 1), len(influence.T) - 1))


def _compute_cohort_shares(pairs: _ClusterWeights, is_tested: Bools) -> Floats:
    """Return each pair's mean share of its cohort's tested cells, which may have fewer clusters than the others.

    A cohort without such cells is a control in the tested periods, or else counts with all of its periods.
    """
    totals = pairs.sum_by_cohort(pairs.weights)
    is_observed = totals > 0
    is_counted = is_tested
    for fallback in (is_observed & is_tested.any(0), is_observed):
        is_counted = np.where(is_counted.any(1, keepdims=True), is_counted, fallback)
    factors = is_counted / np.where(is_observed, totals, 1) / is_counted.sum(1, keepdims=True)
    shares = np.vecdot(pairs.weights, factors[pairs.cohorts])
    return np.asarray(shares / np.bincount(pairs.cohorts, shares)[pairs.cohorts])  # a single cluster has exactly 1


def _has_enough_clusters(cluster_counts: Floats, is_tested: Bools, cell_terms: Ints, restriction_count: int) -> bool:
    """Whether each k terms with the fewest clusters leave `MIN_DENOMINATOR_DF` to their cohorts and the controls."""
    cohorts, _ = np.nonzero(is_tested)
    dfs = np.zeros((cell_terms.max() + 1, len(cluster_counts)))
    np.maximum.at(dfs, (cell_terms, cohorts), cluster_counts[is_tested] - 1)
    treated_dfs = np.maximum.accumulate(dfs[dfs.sum(1).argsort(kind="stable")]).sum(1)
    control_df = (cluster_counts[1:].max(1) - 1).sum()
    spent_dfs = np.arange(len(dfs)).clip(max=restriction_count - 1)
    return bool((np.minimum(treated_dfs, control_df) - spent_dfs).min() >= MIN_DENOMINATOR_DF)


def _compute_single_cluster_share(
    panel: StaggeredPanel, cluster_counts: Floats, is_tested: Bools, cell_terms: Ints
) -> float:
    """Return the largest share of an effect's variance from cells with one cluster; 1 if the controls have one."""
    is_single = cluster_counts[is_tested] == 1
    has_single_control = cluster_counts[-1].max() == 1
    if has_single_control or not is_single.any():
        return float(has_single_control)
    variances = panel.sum_by_cohort(panel.weights**2)[is_tested]
    return float((np.bincount(cell_terms, variances * is_single) / np.bincount(cell_terms, variances)).max())


def _sum_weights_by_cohort_and_cluster(panel: StaggeredPanel) -> _ClusterWeights:
    cohorts = np.repeat(np.arange(len(panel.cohort_sizes)), panel.cohort_sizes)
    if panel.clusters is None:
        return _ClusterWeights(cohorts, np.arange(len(cohorts)), panel.weights)
    distinct_clusters, clusters = np.unique(panel.clusters, return_inverse=True)
    pairs, codes = np.unique(cohorts * len(distinct_clusters) + clusters, return_inverse=True)
    weights = np.column_stack([np.bincount(codes, period_weights) for period_weights in panel.weights.T])
    return _ClusterWeights(*np.divmod(pairs, len(distinct_clusters)), weights)
