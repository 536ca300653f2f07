"""Time cases of cases.toml with one Python library: python worker.py LIBRARY.

Each input line is a JSON array [setup, expression], and each output line a JSON result. This file also runs under the
peers' interpreter, which may be older than betahat's and lack some libraries, so optional imports are local.
"""

import json
import sys
import warnings
from contextlib import redirect_stdout
from io import StringIO
from statistics import median
from time import perf_counter

import numpy as np
import polars as pl

REGRESSORS = ["x1", "x2", "x3", "x4", "x5"]
TERMS = " + ".join(REGRESSORS)
FORMULA = f"y ~ {TERMS}"
MIN_TOTAL_SECONDS = 0.5
MAX_WARMUP_SECONDS = 10
POLARS_LIBRARIES = ("betahat", "polars", "polars_ds", "fereg_polars")
IMPORTS = {
    "betahat": "import betahat as bh",
    "betahat_pandas": "import betahat as bh",
    "fereg": "import fereg",
    "fereg_polars": "import fereg",
    "polars_ds": "import polars_ds as pds",
    "statsmodels": "import pandas as pd, statsmodels.api as sm, statsmodels.formula.api as smf",
    "pyfixest": "import pyfixest as pf",
    "linearmodels": "import linearmodels as lm, linearmodels.asset_pricing",
    "diff_diff": "import diff_diff",
    "rdrobust": "from rdrobust import rdrobust",
    "sklearn": "from sklearn.linear_model import LinearRegression",
    "seaborn": "import seaborn",
}


def compute_std_error(fit):
    """Build the full coefficient table of a betahat fit, and return the standard error of the first slope."""
    table = fit.tidy()
    slope_index = 1 if table["term"][0] == "(Intercept)" else 0
    return table["std_error"][slope_index]


def compute_polars_ds_std_error(data, regressors, **options):
    """Fit with polars-ds, and return the standard error of the first slope."""
    import polars_ds as pds

    table = data.select(pds.lin_reg_report(*regressors, target="y", add_bias=True, **options))
    std_errors = table.to_series().struct[2]  # the field's name depends on the covariance estimator
    return std_errors[0]


def split_into_chunks(data):
    """Copy the model's columns into a frame of the same library, with about seven Arrow chunks."""
    is_polars = isinstance(data, pl.DataFrame)
    frame = data if is_polars else pl.from_pandas(data)
    chunks = frame.select("y", *REGRESSORS).iter_slices(len(data) // 7)
    chunked_frame = pl.concat([chunk.rechunk() for chunk in chunks], rechunk=False)
    return chunked_frame if is_polars else chunked_frame.to_pandas(use_pyarrow_extension_array=True)


def run_statsmodels_diagnostics(fit):
    from statsmodels.stats import diagnostic, outliers_influence, stattools

    residuals = fit.resid
    design_matrix = fit.model.exog
    slope_indices = range(1, design_matrix.shape[1])
    return [
        *(test(residuals, design_matrix) for test in (diagnostic.het_breuschpagan, diagnostic.het_white)),
        *(test(residuals) for test in (stattools.durbin_watson, stattools.jarque_bera, stattools.omni_normtest)),
        *(outliers_influence.variance_inflation_factor(design_matrix, index) for index in slope_indices),
        diagnostic.linear_reset(fit, use_f=True),
        diagnostic.acorr_breusch_godfrey(fit, 1),
    ]


def fit_statsmodels_fgls(y, design_matrix):
    import statsmodels.api as sm

    log_variances = sm.OLS(np.log(sm.OLS(y, design_matrix).fit().resid ** 2), design_matrix).fit().fittedvalues
    return sm.WLS(y, design_matrix, np.exp(-log_variances)).fit()


def sort_deciles_in_polars(data):
    """Return the mean of y by year and decile of last year's x1. The panel has no gaps."""
    lagged = data.lazy().select("firm", "year", "y", "x1").sort("firm", "year")
    lagged = lagged.with_columns(pl.when(pl.col("firm") == pl.col("firm").shift()).then(pl.col("x1").shift()))
    decile = ((pl.col("x1").rank("ordinal") - 1) * 10 // pl.len()).over("year")
    return lagged.drop_nulls().group_by("year", decile).agg(pl.col("y").mean()).collect()


def save_figure(axes):
    from matplotlib import pyplot

    axes.figure.savefig("out.png", dpi=100)
    pyplot.close("all")


def time_expression(code, namespace):
    """Return the median time of the runs after a warm-up, or the warm-up's if it reaches `MAX_WARMUP_SECONDS`."""
    start = perf_counter()
    value = eval(code, namespace)
    warmup_seconds = perf_counter() - start
    durations = []
    while warmup_seconds < MAX_WARMUP_SECONDS and sum(durations) < MIN_TOTAL_SECONDS:
        start = perf_counter()
        value = eval(code, namespace)
        durations.append(perf_counter() - start)
    return {"seconds": median(durations or [warmup_seconds]), "value": value if isinstance(value, float) else None}


def build_namespace(library):
    """Build the variables that cases.toml documents, and import `library` into them."""
    data = pl.read_parquet("data.parquet").rechunk()
    namespace = globals() | {
        "y": data["y"].to_numpy(),
        "design_matrix": np.column_stack([np.ones(len(data)), data[REGRESSORS]]),
        "data": data if library in POLARS_LIBRARIES else data.to_pandas(),
    }
    exec(IMPORTS.get(library, ""), namespace)
    return namespace


def serve_cases(library):
    warnings.simplefilter("ignore")
    namespace = build_namespace(library)
    print("{}", flush=True)  # signals that start-up is complete
    for line in sys.stdin:
        setup, expression = json.loads(line)
        with redirect_stdout(StringIO()):
            exec(setup, namespace)
            result = time_expression(compile(expression, library, "eval"), namespace)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    serve_cases(sys.argv[1])
