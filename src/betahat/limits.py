"""Maximum sizes. A larger request raises an error immediately, instead of exhausting time or memory."""

from betahat.errors import BetahatError

FORMULA_LENGTH = 100_000
"""Characters in a formula."""
NESTING_DEPTH = 50
"""Levels of nested parentheses and calls."""
TERMS = 5_000
"""Terms of an expanded formula."""
COLUMNS = 5_000
"""Columns of the design matrix, dummies included. Absorbed fixed effects do not count."""
EXPONENT = 30
"""The highest integer exponent computed in double-double, and the highest degree of `poly`."""
DENSE_ROWS = 5_000
"""Rows of a dense n × n matrix."""
ROW_ELEMENTS = 500_000_000
"""Elements of a per-row result: influence measures, the design matrix, a plot's points."""
SERIAL_LAGS = 1_000
"""Lags of a serial correlation test."""
DEPENDENCE_ELEMENTS = 100_000_000
"""Units × periods, for Pesaran's CD test."""
DEPENDENCE_OPERATIONS = 3 * 10**9
"""For that test: units × distinct sets of periods × (periods + 50)."""
SKIMMED_GROUPS = 10_000
BINS = 1_000
TABULATED_GROUPS = 1_000
"""Groups or windows of one grouped fit, or models of one frame, in a regression table."""
PLOTTED_TERMS = 200
PLOTTED_MODELS = 24
PLOTTED_PATHS = 12
PLOTTED_CHOICES = 60
"""Specification choices that differ between the models of a specification curve."""
SIMULATED_TERMS = 50
SIMULATED_ELEMENTS = 50_000_000
"""Elements of one sample, and of the table of estimates."""
SIMULATED_OPERATIONS = 10**11
"""Repetitions × rows × terms², which takes a few minutes."""
EFFECT_ELEMENTS = 1 << 29
"""Groups of absorbed effects × columns."""
LEVERAGE_ELEMENTS = 1 << 27
"""For exact leverages: the largest effect's groups × the others'."""
CLUSTER_DIMENSIONS = 6
"""Each subset of the dimensions takes a pass over the data."""
COVARIANCE_ELEMENTS = 1 << 28
"""Elements of any one array that a covariance estimator holds."""
MARGIN_ELEMENTS = 1 << 24
"""Groups of absorbed effects × mean responses, for the standard errors of marginal effects with a link function."""
DUMMY_EFFECTS = 2_000
"""Groups of absorbed effects for which CR2 needs dummies: those that cross clusters, or those in one cluster."""
REFITTED_ROWS = 2_000_000_000
"""Rows × clusters, where CR3 absorbs the effects again without each cluster."""
SATTERTHWAITE_PAIRS = 10**8
"""Estimates × clusters."""
SAVED_CLUSTER_ELEMENTS = 250_000
"""The sums by cluster that a saved CR2 fit keeps, for combinations of coefficients."""
DRAWS = 10_000_000
"""Bootstrap draws."""
LAGS = 10**9
"""Lags of a HAC covariance."""
BATCH_ELEMENTS = 10**9
"""Regressions × columns; regressions × columns² on a stream, which keeps every Gram matrix."""
BATCH_OPERATIONS = 10**13
"""Regressions × columns³."""
ROW_VISITS = 20_000_000_000
"""The total length of all windows, each row of which robust standard errors read."""
LOCAL_DEGREE = 4
"""The degree of a local polynomial. Selecting its bandwidth fits three degrees more, which is ill-conditioned."""
PERMUTATION_OPERATIONS = 10**13
"""Assignments × units × the treatment's columns × all columns, in a permutation test."""
BALANCE_LEVELS = 100
"""Arms, and levels of one factor, in a balance table."""
LINE_BYTES = 1 << 26
"""Bytes in one line of a text file."""
DID_ELEMENTS = 1 << 28
"""Elements of any one array of `did`, such as units × periods × variables."""
RETURN_ELEMENTS = 250_000_000
"""Assets × periods × terms of a factor model; periods × portfolios; events × periods of the event window."""
PORTFOLIOS = 1_000
EVENT_PERIODS = 2_000
"""Periods of an event window, each of which has a coefficient."""


def check_element_count(element_count: int, limit: int, subject: str, remedy: str) -> None:
    """Raise BetahatError above `limit`. `subject` names the array, as in "did needs an array of units × periods"."""
    if element_count > limit:
        raise BetahatError(f"{subject}, here {element_count:,} numbers, and the limit is {limit:,}. {remedy}")
