"""Plots of estimates and intervals."""

import numpy as np
import polars as pl
import pytest
from support import assert_allclose, load_wooldridge

import betahat as bh
from betahat.reporting.plots.coefficient_paths import plot_coefficient_paths
from betahat.reporting.plots.contour import plot_sensitivity_contours
from betahat.reporting.plots.sampling import plot_interval_coverage, plot_sampling_distribution
from betahat.reporting.plots.specifications import plot_specification_curve


def get_texts(items):
    return [item.get_text() for item in items]


def test_coefficient_plot_shows_estimates_and_intervals_per_model(ax):
    short, long = (bh.ols(formula, load_wooldridge("wage2")) for formula in ("wage ~ educ", "wage ~ educ + IQ"))
    bh.plot_coefficients({"Short": short, "_long": long}, rename={"educ": "Education"}, level=0.9, ax=ax)
    assert_allclose(ax.lines[0].get_xdata(), [60.214], 1e-4)
    assert_allclose(ax.lines[1].get_xdata(), [42.058, 5.138], 1e-4)
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], 60.214 + 1.6465 * 5.695 * np.array([-1, 1]), 1e-4)
    assert get_texts(ax.get_yticklabels()) == ["Education", "IQ"]
    assert get_texts(ax.get_legend().get_texts()) == ["Short", "_long"]
    assert "90%" in ax.get_xlabel()


def test_terms_are_chosen_as_in_tables_and_dropped_ones_are_named(ax):
    fit = bh.ols("wage ~ educ + I(2 * educ) + exper", load_wooldridge("wage1"))
    fit.plot("coefficients", keep=["*educ*", "(Intercept)"], ax=ax)
    assert get_texts(ax.get_yticklabels()) == ["educ", "I(2 * educ) (dropped)", "(Intercept)"]


def test_fama_macbeth_is_plotted_with_ols(ax):
    x = np.tile([0.0, 1, 2], 3)
    data = {"t": np.repeat([1, 2, 3], 3), "x": x, "y": x * np.repeat([1, 2, 6], 3)}
    bh.plot_coefficients(bh.fama_macbeth("y ~ x", data, time="t"), bh.ols("y ~ x", data), ax=ax)
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], 3 + 4.302653 * (7 / 3) ** 0.5 * np.array([-1, 1]), 1e-6)
    assert get_texts(ax.get_legend().get_texts()) == ["(1) y ~ x", "(2) y ~ x"]


def test_event_study_shows_the_reference_and_the_pooled_ends(ax):
    since = np.repeat([-4.0, -3, -2, -1, 0, 1, 2, np.nan], 2)
    y = np.repeat([1, 3, 5, 6, 9, 10, 12, 5], 2) + np.tile([-1, 1], 8)
    bh.ols("y ~ event(since, ref=-2, window=[-3, 1])", {"y": y, "since": since}).plot("event", ax=ax)
    assert_allclose(ax.lines[0].get_data(), [[-3, -1, 0, 1], [-3, 1, 4, 6]])
    assert_allclose(ax.lines[1].get_data(), [[-2], [0]])
    assert get_texts(ax.get_xticklabels()) == ["≤−3", "−2", "−1", "0", "≥1"]


def test_each_interaction_of_an_event_is_a_series(ax):
    since = np.tile([-1, 0, 1], 4)
    group = np.repeat(["a", "b"], 6)
    y = (since + 1) * np.where(group == "a", 1, 5)
    bh.ols("y ~ group + event(since):group", {"y": y, "since": since, "group": group}).plot("event", ax=ax)
    assert_allclose([line.get_ydata() for line in ax.lines[:2]], [[1, 2], [5, 10]])
    assert get_texts(ax.get_legend().get_texts())[:2] == ["group[a]", "group[b]"]


def test_sampling_distribution_marks_true_value_and_mean(ax):
    plot_sampling_distribution(np.array([1, 2, np.nan, 6]), 2.5, term="x", ax=ax)
    heights, edges, _ = ax.patches[0].get_data()
    assert_allclose([heights @ np.diff(edges), *(line.get_xdata()[0] for line in ax.lines[1:])], [1, 2.5, 3])


def test_coverage_plot_counts_noncovering_intervals(ax):
    plot_interval_coverage(np.array([0, 3, np.nan, 1]), np.array([3, 4, np.nan, 2]), 2, term="x", ax=ax)
    assert get_texts(ax.get_legend().get_texts())[1:] == ["Covers it (2)", "Misses it (1)"]


def test_paths_are_sorted_in_time_and_broken_at_nulls(ax):
    frame = pl.DataFrame({"time": [3, 1, 2], "estimate": [5, 4, None], "conf_low": 0, "conf_high": 9})
    plot_coefficient_paths({"a": frame}, xlabel="t", ylabel="b", ax=ax)
    assert_allclose(ax.lines[0].get_data(), [[1, 2, 3], [4, np.nan, 5]])
    with pytest.raises(bh.BetahatError, match="Choose the ones"):
        plot_coefficient_paths(dict.fromkeys("abcdefghijklm", frame), xlabel="t", ylabel="b", ax=ax)


def test_specification_markers_are_sorted_with_estimates(ax):
    frame = pl.DataFrame({"estimate": [3, None, 1, 2], "conf_low": 0.5, "conf_high": 4})
    plot_specification_curve(frame, {"a": [True, True, False, False], "b": [False, True, True, False]}, term="x", ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), [1, 2, 3])
    assert_allclose(ax.figure.axes[1].lines[0].get_data(), [[3, 1], [0, 1]])


def test_critical_contour_is_where_the_estimate_vanishes(ax):
    plot_sensitivity_contours(lambda a, b: 0.3 - a - 2 * b, {"1× z": (0.02, 0.05)}, term="x", outcome="y", ax=ax)
    assert_allclose(ax.collections[1].get_paths()[0].vertices @ [1, 2], 0.3)
    assert "1× z (0.180)" in get_texts(ax.texts)
