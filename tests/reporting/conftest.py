"""Matplotlib fixtures."""

import matplotlib
import pytest
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture
def pyplot():
    """Yield pyplot with the Agg backend, for plots that create a figure, and close all figures afterwards."""
    matplotlib.use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")
