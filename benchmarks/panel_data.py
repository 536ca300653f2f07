"""Generate a shuffled firm panel with numeric, text and nullable columns, and write it in each file format."""

import numpy as np
import polars as pl
import pyreadstat

FORMULA_COLUMNS = ["y", "x1", "x2", "x3", "x4", "x5"]
MAX_EXCEL_ROWS = 100_000


def generate_panel(row_count, seed):
    """Generate correlated regressors, and heteroskedastic errors with a firm effect."""
    rng = np.random.default_rng(seed)
    year_count = 25 if row_count < 1000 else 50
    firm_count = row_count // year_count
    time_index = rng.permutation(row_count)
    firm, year = np.divmod(time_index, year_count)
    common_factor = rng.normal(size=row_count)
    regressors = {
        f"x{index}": rng.normal(rng.uniform(0, 20), rng.uniform(1, 3), row_count) + common_factor
        for index in range(1, 6)
    }
    errors = rng.normal(size=row_count) * (1 + abs(common_factor)) + rng.normal(size=firm_count)[firm]
    outcome = sum(regressors.values()) + errors
    standardized_outcome = (outcome - outcome.mean()) / outcome.std()
    data = pl.DataFrame({"y": outcome, **regressors, "t": time_index, "firm": firm, "year": year + 1970})
    return data.with_columns(
        z=regressors["x5"] + rng.normal(size=row_count),
        w=rng.uniform(0.5, 2, row_count),
        x1_float32=pl.col("x1").cast(pl.Float32),
        x2_float32=pl.col("x2").cast(pl.Float32),
        age=rng.integers(18, 80, row_count, np.int8),
        hours=rng.integers(0, 3000, row_count, np.int32),
        sales=pl.Series(rng.lognormal(size=row_count)).scatter(rng.integers(0, row_count, row_count // 20), None),
        ticker=pl.format("F{}", "firm"),
        sector=pl.format("S{}", pl.col("firm") % 8),
        state=rng.integers(0, 50, row_count),
        lat=rng.uniform(25, 49, firm_count)[firm],
        lon=rng.uniform(-125, -70, firm_count)[firm],
        count=rng.poisson(np.exp(0.5 * standardized_outcome)),
        binary=(rng.logistic(size=row_count) < standardized_outcome).astype(np.int64),
        cohort=np.array([0, 0, 1976, 1982, 1988])[firm % 5],
        treated=firm % 2,
        score=rng.uniform(-1, 1, row_count),
        market=rng.normal(size=year_count)[year],
    )


def write_data_files(directory, row_count, seed):
    data = generate_panel(row_count, seed)
    data.write_parquet(directory / "data.parquet")
    model_data = data.select(FORMULA_COLUMNS)
    model_data.write_csv(directory / "data.csv")
    pyreadstat.write_dta(model_data, str(directory / "data.dta"))
    if row_count <= MAX_EXCEL_ROWS:
        model_data.write_excel(directory / "data.xlsx")
