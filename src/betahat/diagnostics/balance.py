"""Compare baseline variables across the arms of an experiment, by regressions on the arms' dummies."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import add
from typing import Any, NamedTuple

import numpy as np

from betahat import limits
from betahat.covariance.clustered import Clustered, describe_few_clusters, has_few_clusters
from betahat.covariance.registry import Vcov, resolve_covariance
from betahat.design.encoding import check_rows_remain, fit_encodings
from betahat.design.evaluate import evaluate_as_float64, get_group_codes
from betahat.design.levels import FactorLevels, encode_levels, find_observed_levels, freeze_levels
from betahat.design.plan import infer_expression_kind
from betahat.design.row_filter import RowFilter, collect_row_masks
from betahat.design.sample import Sample, load_sample
from betahat.design.spec import Names, parse_variable_spec
from betahat.distributions import compute_f_p_value
from betahat.errors import BetahatError, format_count, format_list
from betahat.estimators.least_squares import LeastSquares
from betahat.estimators.pipeline import FitResult, fit_model
from betahat.formula.model import CONSTANT_OUTCOME, GroupKey, format_key_label, parse_keys, parse_variable
from betahat.formula.nodes import Node
from betahat.inference.coefficients import Inference, compute_coefficient_inference
from betahat.inference.distribution import FitDistribution
from betahat.inference.joint_correlation import compute_joint_correlation, list_cluster_keys
from betahat.inference.notes import iter_dropped_row_notes
from betahat.inference.wald import compute_wald_statistic
from betahat.io.source import Source
from betahat.kernels.arrays import Bools, Floats

OPERATION = "tabulate_balance()"
ALIAS_TOLERANCE = 1e-8


class JointTest(NamedTuple):
    """An F test that no variable predicts the arm. `statistic` and `p_value` are None if it is undefined."""

    statistic: float | None
    df: int
    df2: float
    p_value: float | None
    nobs: int


class VariableBalance(NamedTuple):
    """Each vector has one element for each arm, the reference first. NaN marks an undefined value."""

    name: str
    counts: Sequence[int]
    means: Inference
    differences: Inference
    """Each arm minus the reference. The first element is NaN."""


class Balance(NamedTuple):
    arm_labels: Sequence[str]
    """The reference is first."""
    variables: Sequence[VariableBalance]
    joint_test: JointTest
    covariance_name: str
    notes: Sequence[str]


class _Regressions(NamedTuple):
    """Fits regressions among vectors over the rows used, with the table's weights, clusters and strata."""

    columns: Mapping[str, Any]
    options: Mapping[str, Any]
    has_strata: bool

    def fit_vectors(
        self, outcome: Floats, regressors: Sequence[Floats], has_constant: bool = True, outcome_name: str = ".outcome"
    ) -> FitResult:
        """With `has_constant`, the model has an intercept or the strata's effects."""
        named_regressors = {f".x{index}": values for index, values in enumerate(regressors)}
        formula = " + ".join([f"{outcome_name} ~ {int(has_constant)}", *named_regressors])
        if has_constant and self.has_strata:
            formula += " | .stratum"
        data = {**self.columns, outcome_name: outcome, **named_regressors}
        return fit_model(LeastSquares(), formula, data, **self.options)


@np.errstate(all="ignore")
def compute_balance(
    source: Source,
    columns: Sequence[str] | None,
    *,
    by: str,
    reference: Any,
    strata: Names,
    vcov: Vcov,
    cluster: Names,
    row_options: Mapping[str, Any],
) -> Balance:
    """The arguments are those of `tabulate_balance`. `row_options` are passed to `parse_model_spec`."""
    vcov = "HC2" if vcov is None and not cluster else vcov
    cluster_keys = list_cluster_keys(resolve_covariance(vcov, cluster, None, source.names))
    if cluster_keys is None:
        raise BetahatError(f"{OPERATION} takes classical, heteroskedasticity-robust or clustered standard errors.")
    arm_node = parse_variable(by, source.names, "by")
    strata_key = tuple(chain(*parse_keys(strata, source.names, "strata")))
    keys = (arm_node, *strata_key, *chain(*cluster_keys))
    sample, is_used, nodes = _load_variables(source, columns, keys, row_options)
    arm_labels, arms = _encode_arms(sample, arm_node, reference, is_used)
    regressions = _build_regressions(sample, is_used, vcov, cluster_keys, strata_key)
    frequencies = regressions.columns[".weight"] if sample.design.spec.has_frequency_weights else None

    assert sample.statistics is not None
    notes = [*source.notes, *iter_dropped_row_notes(sample.statistics)]
    variables = []
    predictors = []
    covariance_names = []
    for node in nodes:
        try:
            vectors = dict(_iter_vectors(sample, node, is_used))
        except BetahatError:
            if columns is not None:
                raise
            notes.append(f"Left out {node.label}: it is a date, is always missing, or has too many levels.")
            continue
        for name, values in vectors.items():
            balance, result = _compare_arms(regressions, name, values, arms, frequencies)
            variables.append(balance)
            covariance_names.append(result.covariance.name)
            notes += _iter_variable_notes(node.label, values, result)
        predictors += list(vectors.values())[1 if len(vectors) > 1 else 0 :]  # a factor's dummies sum to 1
    if not variables:
        raise BetahatError(" ".join(["No column can be compared.", *notes]))
    joint_test = _run_joint_test(regressions, arms, predictors)
    return Balance(arm_labels, variables, joint_test, covariance_names[0], list(dict.fromkeys(notes)))


def _load_variables(
    source: Source, columns: Sequence[str] | None, keys: GroupKey, row_options: Mapping[str, Any]
) -> tuple[Sample, Bools, list[Node]]:
    """Return the sample, the mask of the rows that have `keys` and weights, and the variables, which may be missing."""
    spec = parse_variable_spec(CONSTANT_OUTCOME, source.names, **row_options)._replace(keys=keys)
    if columns is None:
        option_names = {node.value for node, _ in spec._replace(where=None).iter_column_uses()}
        columns = [name for name in source.names if name not in option_names]
    nodes = list(dict.fromkeys(parse_variable(text, source.names, "columns") for text in columns))
    if not nodes or not all(node.find_column_nodes() for node in nodes):
        raise BetahatError(f'{OPERATION} needs columns to compare, such as ["age", "educ"].')
    sample = load_sample(spec._replace(required=tuple(nodes)), source)
    sample.require_in_memory(OPERATION)
    sample = fit_encodings(sample)
    sample = sample.replace_design(spec=sample.design.spec._replace(required=()))
    masks, statistics = sample.map_reduce(collect_row_masks, add, row_filter=RowFilter((), keys))
    check_rows_remain(statistics)
    return sample._replace(statistics=statistics), np.concatenate(masks), nodes


def _encode_factor(sample: Sample, node: Node, is_used: Bools) -> tuple[FactorLevels, Floats]:
    """Return the levels of `node` in the rows used, and each such row's level index, or NaN if it is missing."""
    groups = get_group_codes((node,), sample.rows)
    is_present = is_used if groups.present is None else is_used & groups.present
    if not is_present.any():
        raise node.build_error(f"{node.label} is missing in every row used. Leave it out.")
    observed = find_observed_levels(node, sample.rows, np.bincount(groups.codes[is_present], minlength=1) > 0)
    if len(observed) > limits.BALANCE_LEVELS:
        raise node.build_error(
            f"{node.label} has {len(observed):,} levels, and the limit is {limits.BALANCE_LEVELS:,}. "
            "by= names the arms, and columns= the variables to compare."
        )
    column = node.args[0] if node.is_call_to("C", "factor") else node
    levels = freeze_levels(node, observed, sample.source.labels.values.get(column.label, {}))
    indices = encode_levels(node, sample.rows._replace(encodings={node.code: levels}), is_present)
    return levels, np.where(is_present, indices, np.nan)[is_used]


def _encode_arms(sample: Sample, node: Node, reference: Any, is_used: Bools) -> tuple[list[str], list[Bools]]:
    """Return the label and the row mask of each arm, the reference first."""
    levels, indices = _encode_factor(sample, node, is_used)
    if len(levels.labels) < 2:
        raise node.build_error(f"{node.label} has one value in the rows used, so there are no arms to compare.")
    reference_index = levels.reference
    if reference is not None:
        matches = [index for index, value in enumerate(levels.values) if reference in (value, str(value))]
        matches += [index for index, label in enumerate(levels.labels) if label == str(reference)]
        if not matches:
            raise BetahatError(f"reference cannot be {reference!r}. Choose from {format_list(levels.labels, 12)}.")
        reference_index = matches[0]
    order = sorted(range(len(levels.labels)), key=lambda index: index != reference_index)
    return [levels.labels[index] for index in order], [indices == index for index in order]


def _build_regressions(
    sample: Sample, is_used: Bools, vcov: Vcov, cluster_keys: Sequence[GroupKey], strata_key: GroupKey
) -> _Regressions:
    spec = sample.design.spec
    keys = {format_key_label(key): key for key in cluster_keys}
    options: dict[str, Any] = {"vcov": vcov, "cluster": list(keys) or None}
    if strata_key:
        keys[".stratum"] = strata_key
    columns: dict[str, Any] = {name: get_group_codes(key, sample.rows).codes[is_used] for name, key in keys.items()}
    if spec.weights is not None:
        columns[".weight"] = evaluate_as_float64(spec.weights, sample.rows)[is_used]
        options["frequency_weights" if spec.has_frequency_weights else "weights"] = ".weight"
    return _Regressions(columns, options, bool(strata_key))


def _iter_vectors(sample: Sample, node: Node, is_used: Bools) -> Iterator[tuple[str, Floats]]:
    """Yield the variable with NaN where it is not finite, or for a factor the dummy of each level."""
    if infer_expression_kind(node, dict(sample.design.plan.kinds)) == "text":
        levels, indices = _encode_factor(sample, node, is_used)
        name = node.args[0].label if node.is_call_to("C", "factor") else node.label
        for index, label in enumerate(levels.labels):
            yield f"{name}[{label}]", np.where(np.isnan(indices), np.nan, indices == index)
        return
    values = evaluate_as_float64(node, sample.rows)[is_used]
    if not np.isfinite(values).any():
        raise node.build_error(f"{node.label} is missing in every row used. Leave it out.")
    yield node.label, np.where(np.isfinite(values), values, np.nan)


def _compare_arms(
    regressions: _Regressions, name: str, values: Floats, arms: Sequence[Bools], frequencies: Floats | None
) -> tuple[VariableBalance, FitResult]:
    """Return the comparison, and the regression that gives its differences."""
    dummies = [arm.astype(np.float64) for arm in arms]
    is_present = ~np.isnan(values)
    counts = [int((dummy if frequencies is None else dummy * frequencies)[is_present].sum()) for dummy in dummies]
    try:
        means = compute_coefficient_inference(regressions.fit_vectors(values, dummies, has_constant=False))
        result = regressions.fit_vectors(values, dummies[1:])
    except BetahatError as error:
        raise BetahatError(f"{name} cannot be compared across the arms. {error}") from None
    contrast_count = len(arms) - 1
    differences = np.array(compute_coefficient_inference(result))[:, -contrast_count:]
    # An arm that shares no stratum with the reference is in an alias, and its coefficient is another contrast.
    columns = [regressor.column for regressor in result.estimate.regressors[-contrast_count:]]
    for alias in result.estimate.solution.aliases.values():
        differences[:, np.abs(alias[columns]) > ALIAS_TOLERANCE] = np.nan
    padded = np.pad(differences, ((0, 0), (1, 0)), constant_values=np.nan)
    return VariableBalance(name, counts, means, Inference(*padded)), result


def _iter_variable_notes(name: str, values: Floats, result: FitResult) -> Iterator[str]:
    missing_count = int(np.isnan(values).sum())
    if missing_count:
        yield f"{name} is missing in {format_count(missing_count, 'row')}, which the joint test also omits."
    if singleton_count := len(values) - missing_count - result.estimate.scores.sample_statistics.used_count:
        yield f"The differences in {name} omit {format_count(singleton_count, 'row')} alone in a stratum."
    for label, count in result.covariance.clusters.items():
        if has_few_clusters(count) and isinstance(result.covariance_estimator, Clustered):
            yield describe_few_clusters(label, count)


def _run_joint_test(regressions: _Regressions, arms: Sequence[Bools], predictors: Sequence[Floats]) -> JointTest:
    """Regress each arm's dummy on all variables, in that arm and the reference, and test that all slopes are zero."""
    is_complete = ~np.isnan(predictors).any(0)
    counts = regressions.columns[".weight"] if "frequency_weights" in regressions.options else is_complete
    nobs = int(counts[is_complete].sum())
    reference, *other_arms = arms
    try:
        results = [
            regressions.fit_vectors(np.where(arm | reference, arm, np.nan), predictors, outcome_name=f".arm{index}")
            for index, arm in enumerate(other_arms)
        ]
    except BetahatError:  # too few complete rows or clusters
        return JointTest(None, 0, 0, None, nobs)
    slopes = list(map(_compute_slope_statistics, results))
    df = sum(map(len, slopes))
    df2 = min(result.covariance.df for result in results)
    t_statistics = np.array([statistic for statistics in slopes for statistic in statistics.values()])
    if not all(slopes) or np.isnan(t_statistics).any():
        return JointTest(None, df, df2, None, nobs)
    correlation = _compute_slope_correlation(results, list(map(list, slopes)))
    statistic = float(compute_wald_statistic(t_statistics, correlation, df))
    if np.isnan(statistic):
        return JointTest(None, df, df2, None, nobs)
    return JointTest(statistic, df, df2, compute_f_p_value(statistic, df, df2), nobs)


def _compute_slope_statistics(result: FitResult) -> dict[str, float]:
    """Map each slope that was not dropped as collinear to its t statistic."""
    inference = compute_coefficient_inference(result)
    slopes = zip(result.estimate.regressors, inference.estimate, inference.statistic, strict=True)
    return {slope.name: statistic for slope, estimate, statistic in slopes if slope.term and not np.isnan(estimate)}


def _compute_slope_correlation(results: Sequence[FitResult], terms: Sequence[Sequence[str]]) -> Floats:
    """One regression has its own covariance. Several are correlated through the reference arm, which they share."""
    if len(results) > 1:
        return compute_joint_correlation(results, terms, OPERATION)
    (result,) = results
    indices = [result.estimate.terms.index(term) for term in terms[0]]
    vcov = FitDistribution(result).compute_vcov()[np.ix_(indices, indices)]
    std_errors = np.sqrt(vcov.diagonal())
    return np.asarray(vcov / np.outer(std_errors, std_errors))
