"""Balance tables against SciPy's Welch test and statsmodels' regressions."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import assert_allclose, run_cli

import betahat as bh
from betahat.reporting.table import FORMAT_BY_EXTENSION


def simulate_trial(generator, row_count=360):
    village = np.arange(row_count) % 60
    return {
        "village": village,
        "block": village % 4,
        "arm": generator.permutation(np.repeat(["cash", "control", "voucher"], 20))[village],
        "treated": generator.integers(0, 2, row_count),
        "age": generator.normal(size=row_count) + generator.normal(size=60)[village],
        "income": generator.lognormal(size=row_count),
        "region": generator.choice(["north", "south", "west"], row_count),
        "w": generator.integers(1, 4, row_count),
    }


@pytest.fixture(scope="module")
def data():
    frame = pd.DataFrame(simulate_trial(np.random.default_rng(0)))
    return frame.assign(income=frame["income"].mask(frame.index % 11 == 0))


def test_default_is_welchs_standard_error(data):
    table = bh.tabulate_balance(data, ["age", "income"], by="treated")
    for row in table.frame.to_dicts():
        control, treated = (group.dropna() for _, group in data.groupby("treated")[row["variable"]])
        expected = [control.mean(), control.sem(), treated.mean(), treated.sem(), len(control), len(treated)]
        names = ["reference_mean", "reference_std_error", "mean", "mean_std_error", "reference_nobs", "nobs"]
        assert_allclose([row[name] for name in names], expected)
        assert row["statistic"] == pytest.approx(stats.ttest_ind(treated, control, equal_var=False).statistic)
    assert table.notes == ("income is missing in 33 rows, which the joint test also omits.",)


@pytest.mark.parametrize(("vcov", "cov_type"), [(None, "HC2"), ("classical", "nonrobust")])
def test_joint_test_regresses_the_arm_on_all_variables(data, vcov, cov_type):
    table = bh.tabulate_balance(data, ["age", "log(income)", "region"], by="treated", vcov=vcov)
    expected = smf.ols("treated ~ age + np.log(income) + region", data).fit(cov_type=cov_type, use_t=True)
    assert_allclose(table.joint_test, [expected.fvalue, 4, expected.df_resid, expected.f_pvalue, expected.nobs])
    assert table.frame["variable"].to_list()[2:] == ["region[north]", "region[south]", "region[west]"]


def test_several_arms_with_weights_clusters_and_strata(data):
    options = {"reference": "control", "weights": "w", "cluster": "village", "strata": "block"}
    frame = bh.tabulate_balance(data, "age", by="arm", **options).frame
    model = smf.wls("age ~ C(arm, Treatment('control')) + C(block)", data, weights=data["w"])
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": data["village"]}, use_t=True)
    assert frame["group"].to_list() == ["cash", "voucher"]
    assert_allclose(frame.select("difference", "std_error").to_numpy().T, [expected.params[1:3], expected.bse[1:3]])
    cash = data[data["arm"] == "cash"]
    assert frame["mean"][0] == pytest.approx(np.average(cash["age"], weights=cash["w"]))


def test_frequency_weights_repeat_rows(data):
    table = bh.tabulate_balance(data, ["age", "income"], by="arm", frequency_weights="w")
    expected = bh.tabulate_balance(data.loc[data.index.repeat(data["w"])], ["age", "income"], by="arm")
    assert_allclose(table.frame[:, 2:].to_numpy(), expected.frame[:, 2:].to_numpy())
    assert_allclose(table.joint_test, expected.joint_test)


def test_joint_test_of_several_arms_holds_its_size():
    generator = np.random.default_rng(1)
    samples = (simulate_trial(generator) for _ in range(60))
    p_values = [bh.tabulate_balance(sample, "age", by="region").joint_test.p_value for sample in samples]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_differences_are_null_without_reference_rows(data):
    frame = data.assign(age=data["age"].mask(data["arm"] == "cash"), constant=1.0)
    table = bh.tabulate_balance(frame, ["age", "constant"], by="arm")
    assert table.frame["difference"].to_list() == [None, None, 0, 0]
    assert table.frame["p_value"].null_count() == 4
    assert table.joint_test.p_value is None


def test_default_columns_are_those_that_can_be_compared(data):
    table = bh.tabulate_balance(
        data[["treated", "age", "w"]].assign(name="id" + data.index.astype(str)), by="treated", weights="w"
    )
    assert table.frame["variable"].to_list() == ["age"]
    assert table.notes[0].startswith("Left out name")


@pytest.mark.parametrize("extension", FORMAT_BY_EXTENSION)
def test_saves_in_every_format(data, tmp_path, extension):
    path = tmp_path / f"balance.{extension}"
    bh.tabulate_balance(data, ["age", "region"], by="arm").save(path)
    assert path.read_bytes().startswith(b"PK") or "Joint test" in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("agee", {}, "Did you mean 'age'"),
        ([], {}, "needs columns"),
        ("age", {"by": "age"}, "levels, and the limit"),
        ("age", {"where": "treated == 1"}, "no arms to compare"),
        ("age", {"reference": 2}, "reference cannot be"),
        ("age", {"vcov": "NeweyWest"}, "takes classical"),
        ("log(-income)", {}, "missing in every row"),
    ],
)
def test_rejects_invalid_options(data, columns, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.tabulate_balance(data, columns, **{"by": "treated", **options})


def test_command_matches_the_function(data, tmp_path):
    data.to_csv(path := tmp_path / "trial.csv", index=False)
    output = json.loads(run_cli("balance", path, "--by", "treated", "--reference", "1", "--format", "json"))
    expected = bh.tabulate_balance(data, by="treated", reference=1)
    assert_allclose([row["difference"] for row in output["tidy"]], expected.frame["difference"])
    assert output["joint_test"]["p_value"] == pytest.approx(expected.joint_test.p_value)
