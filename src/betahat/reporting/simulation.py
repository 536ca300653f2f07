"""The result of `simulate`: the sampling distribution, the bias and the coverage of the confidence intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from betahat.covariance.base import compute_t_interval
from betahat.diagnostics.simulation import Experiment, compute_true_coefficients, draw_first_sample, format_term_name
from betahat.display import Displayable, DisplaySection
from betahat.display.number_format import format_percent
from betahat.errors import UnknownNameError, format_count, suggest_choice, validate_choice
from betahat.formula.nodes import quote_column_name
from betahat.inference.batched import BatchStatistics
from betahat.inference.batched_notes import iter_note_counts, iter_regression_notes, merge_note_masks
from betahat.kernels.arrays import Bools, Floats
from betahat.reporting.frames import TermValues, build_frame, build_term_values
lazy from betahat.reporting.plots.sampling import plot_interval_coverage, plot_sampling_distribution

MAX_DISPLAYED_NOTES = 5


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Displayable):
    """The estimates from repeated samples. Print it for their bias and coverage."""

    experiment: Experiment
    level: float
    batch_statistics: BatchStatistics

    @property
    def truth(self) -> TermValues:
        """Each fitted term's coefficient in the stated model."""
        names = [regressor.name for regressor in self.experiment.list_regressors()]
        return build_term_values(names, compute_true_coefficients(self.experiment))

    @property
    def formula(self) -> str:
        """The regression that is run on each sample."""
        terms = [term.code if term.kind == "name" else format_term_name(term) for term in self.experiment.terms]
        return f"{quote_column_name(self.experiment.equation.outcome)} ~ {' + '.join(terms) or 1}"

    @property
    def seed(self) -> int:
        """Pass it again to repeat the simulation."""
        return self.experiment.seed

    @property
    def data(self) -> pl.DataFrame:
        """The first sample, with its errors u."""
        return build_frame(draw_first_sample(self.experiment))

    @property
    def estimates(self) -> pl.DataFrame:
        """A row for each repetition and a column for each term."""
        return build_frame(dict(zip(self.truth, self.batch_statistics.estimate, strict=True)))

    @property
    def std_errors(self) -> pl.DataFrame:
        """The standard errors that the samples report, laid out like `estimates`."""
        return build_frame(dict(zip(self.truth, self.batch_statistics.std_error, strict=True)))

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes that `ols` gives for the samples, each with the number of samples to which it applies."""
        statistics = self.batch_statistics
        is_solved = statistics.ss_residual >= 0
        regressors = self.experiment.list_regressors()
        notes = [
            ("A term or the error is not finite, or cannot be squared in floating point.", ~is_solved),
            *iter_regression_notes(regressors, statistics, self.experiment.sample_size, ~statistics.kept & is_solved),
        ]
        return tuple(iter_note_counts(merge_note_masks(notes), "sample"))

    def tidy(self) -> pl.DataFrame:
        """For each term: truth, mean, bias, bias_error (of simulation), sd, mean_std_error and coverage."""
        truth = self.truth
        true_values = np.array([*truth.values()])
        estimates, std_errors = self._select_complete_samples()
        sample_count = estimates.shape[1]
        mean = estimates.mean(1)
        sd = estimates.std(1, ddof=1) if sample_count > 1 else np.full(len(mean), np.nan)
        conf_low, conf_high = self._compute_intervals(estimates, std_errors)
        is_covered = (conf_low <= true_values[:, None]) & (true_values[:, None] <= conf_high)
        columns = {
            "term": [*truth],
            "truth": true_values,
            "mean": mean,
            "bias": mean - true_values,
            "bias_error": sd / sample_count**0.5,
            "sd": sd,
            "mean_std_error": std_errors.mean(1),
            "coverage": is_covered.mean(1),
        }
        return build_frame(columns)

    def plot(self, term: str | None = None, kind: str = "distribution", *, ax: Any = None) -> Any:
        """Draw a term's sampling "distribution" or its first "intervals"; by default, those of the first slope."""
        validate_choice("kind", kind, ("distribution", "intervals"))
        truth = self.truth
        names = [*truth]
        if term is None:
            term = names[1] if len(names) > 1 else names[0]
        if term not in names:
            raise UnknownNameError(f"There is no term {term!r}. {suggest_choice(str(term), names)}")
        index = names.index(term)
        estimates, std_errors = self._select_complete_samples()
        if kind == "distribution":
            return plot_sampling_distribution(estimates[index], truth[term], term=term, ax=ax)
        conf_low, conf_high = self._compute_intervals(estimates[index], std_errors[index])
        return plot_interval_coverage(conf_low, conf_high, truth[term], term=term, ax=ax)

    def build_sections(self) -> list[DisplaySection]:
        experiment = self.experiment
        equation = experiment.equation
        is_complete = mask_complete_samples(self.batch_statistics)
        options = {
            "correlation": experiment.correlation,
            "endogeneity": experiment.endogeneity,
            "heteroskedasticity": experiment.heteroskedasticity,
        }
        options_text = "".join(f", {name} {value:g}" for name, value in options.items() if value)
        sections: list[DisplaySection] = [
            f"{format_count(len(is_complete), 'sample')} of {experiment.sample_size:,} rows from {equation.outcome} = "
            f"{equation.right_hand_side.code}{options_text}; seed {self.seed}. "
            f"Each is fitted as {self.formula}, with {experiment.vcov} standard errors.",
            self.tidy(),
            "A bias smaller than twice bias_error may be simulation error. If the standard errors are valid, "
            f"mean_std_error is near sd, and without bias the coverage is near {format_percent(self.level)}.",
        ]
        if excluded_count := int(np.count_nonzero(~is_complete)):
            sections.append(
                f"Left out {format_count(excluded_count, 'sample')} with a null estimate or standard error."
            )
        return [*sections, *self.notes[:MAX_DISPLAYED_NOTES]]

    def _select_complete_samples(self) -> tuple[Floats, Floats]:
        """Return the estimates and the standard errors, each of shape (terms, complete samples)."""
        statistics = self.batch_statistics
        is_complete = mask_complete_samples(statistics)
        return statistics.estimate.compress(is_complete, axis=1), statistics.std_error.compress(is_complete, axis=1)

    def _compute_intervals(self, estimates: Floats, std_errors: Floats) -> tuple[Floats, Floats]:
        df_residual = self.experiment.sample_size - 1 - len(self.experiment.terms)
        return compute_t_interval(estimates, std_errors, df_residual, self.level)


def mask_complete_samples(statistics: BatchStatistics) -> Bools:
    """Return a mask of the samples in which every term has an estimate and a standard error."""
    return np.asarray((np.isfinite(statistics.estimate) & np.isfinite(statistics.std_error)).all(0))
