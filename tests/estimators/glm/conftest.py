"""The fixture that selects how a small sample's likelihood is maximised."""

import pytest

from betahat.estimators.glm import dense


@pytest.fixture(params=["dense", "passes"])
def solver_route(request, monkeypatch):
    """Run a test with an explicit design matrix, and with the passes that large samples take."""
    if request.param == "passes":
        monkeypatch.setattr(dense, "MAX_DENSE_ROWS", 0)
