"""Load a saved fit."""

from betahat import serialization
from betahat.fit import Fit
from betahat.io.output import PathLike


def load(path: PathLike) -> Fit:
    """Load a file that `Fit.save` wrote. The file is JSON, and nothing in it is executed.

    The fit supports its summary, `tidy`, `glance`, tests, tables and predictions for new data. It has no rows, so
    operations that need them, such as `residuals` or `with_vcov`, raise a `BetahatError`.

    Args:
        path: The path of the file.
    """
    return Fit(serialization.load_fit(path))
