"""Tests of scheduled scoring: key columns, status, drift, `evaluate`, SQL and warm starts."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import mlprune
from mlprune.data.files import _readers

KEYS = ["007", "1e3", "1.50", " a b ", "NA", "", "-x7", "+1 (555) 0100", "12345678901234567890"]


def draw_table(seed, row_count=400):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"debt": rng.normal(size=row_count).round(4)})
    table["plan"] = rng.choice(["basic", "gold"], row_count)
    risk = table.debt + (table.plan == "gold") + rng.normal(size=row_count)
    return table.assign(risk=risk, claims=rng.poisson(np.exp(risk / 2)), churn=risk > 1)


def save_model(path, estimator_class=mlprune.MLPClassifier, target="churn", seed=0, **options):
    table = draw_table(seed)
    estimator = estimator_class((4,), max_iter=30, random_state=0, **options)
    mlprune.save(estimator.fit(table[["debt", "plan"]], table[target]), path)
    return estimator


@pytest.fixture
def model(cli):
    draw_table(1).to_csv("new.csv", index=False)
    return save_model("m.npz")


def test_csv_keys_pass_unchanged_even_if_they_are_inputs(cli, model):
    table = draw_table(1, len(KEYS)).assign(id=KEYS, debt=["0.50", "01"] * 4 + ["1e0"])
    table.to_csv("keys.csv", index=False)
    flags = ["--keep-columns", "ID,debt", "--keep-columns", "churn", "--proba"]
    output = cli("predict", "m.npz", "keys.csv", *flags).parse_csv(dtype=str, keep_default_na=False)
    assert list(output)[:4] == ["id", "debt", "churn", "predicted churn"]
    assert output.id.tolist() == KEYS
    assert output.debt.tolist() == table.debt.tolist()
    expected = model.predict_proba(table[["debt", "plan"]].astype({"debt": float}))[:, 1]
    assert_allclose(output["P(True)"].astype(float), expected)


def test_formula_in_a_key_is_escaped_in_csv_only(cli, model):
    formulas = ["=1+1", "@SUM(A1)", "-2+cmd|' /C calc'!A0"]
    draw_table(1, 3).assign(id=formulas).to_csv("keys.csv", index=False)
    result = cli("predict", "m.npz", "keys.csv", "--keep-columns", "id")
    assert result.parse_csv().id.tolist() == [f"'{formula}" for formula in formulas]
    assert "prefixed with an apostrophe" in result.stderr
    cli("predict", "m.npz", "keys.csv", "--keep-columns", "id", "--out", "o.pq").assert_success()
    assert pd.read_parquet("o.pq").id.tolist() == formulas


def test_parquet_keys_keep_their_types_across_chunks(cli, model, monkeypatch):
    monkeypatch.setattr(_readers, "BATCH_BYTES", 2000)
    table = draw_table(1).assign(
        big=pd.array([None, *range(2**62, 2**62 + 399)], "Int64"),
        day=pd.date_range("2026-01-01", periods=400, tz="Europe/Paris"),
        code=[f"{index:03}" for index in range(400)],
    )
    table.set_index("code").to_parquet("new.parquet")
    flags = ["--keep-columns", "code,big,day", "--proba", "--out", "out.parquet"]
    cli("predict", "m.npz", "new.parquet", *flags).assert_success()
    assert pq.ParquetFile("out.parquet").num_row_groups > 1
    output = pq.read_table("out.parquet")
    for name in ("code", "big", "day"):
        assert output[name].equals(pq.read_table("new.parquet")[name])
    assert output["churn"].type == pa.bool_()
    assert_allclose(output["P(True)"], model.predict_proba(table[["debt", "plan"]])[:, 1])


def test_key_is_no_input_of_a_model_without_names(cli):
    mlprune.save(mlprune.Network([[[2.0]]], [[0.0]], ["identity"]), "m.npz")
    Path("new.csv").write_text("id,x\n007,1\n008,2\n")
    output = cli("predict", "m.npz", "new.csv", "--keep-columns", "id").parse_csv(dtype=str)
    assert output.to_numpy().tolist() == [["007", "2"], ["008", "4"]]
    cli("predict", "m.npz", "new.csv", "--ignore", "id", "--strict").assert_error("distributions")


def test_status_lists_each_problem_of_a_row(cli, model):
    Path("rows.csv").write_text("debt,plan,note\n0,gold,\n,gold,\n0,tin,\n99,gold,\n99,tin,\n,,a\n")
    output = cli("predict", "m.npz", "rows.csv", "--status").parse_csv()
    expected = ["ok", "missing", "unseen level", "out of range", "unseen level; out of range"]
    assert output.status.tolist() == [*expected, "missing"]


def test_strict_writes_nothing_only_if_the_rows_drifted(cli, model):
    flags = ["--strict", "--json", "--force", "--out", "out.csv"]
    record = cli("predict", "m.npz", "new.csv", *flags).parse_json()
    assert (record["rows"], record["written"], record["drifted"]) == (400, True, [])
    previous_output = Path("out.csv").read_text()
    assert cli("predict", "m.npz", "new.csv", "--strict").stdout == previous_output

    draw_table(1).assign(debt=lambda table: table.debt + 1).to_csv("shifted.csv", index=False)
    result = cli("predict", "m.npz", "shifted.csv", *flags)
    record = json.loads(result.stdout)
    assert (result.exit_code, record["written"]) == (3, False)
    assert record["drifted"] == ["debt", "P(True)"]
    assert [item["code"] for item in record["diagnostics"]] == ["column_drift", "prediction_drift"]
    assert Path("out.csv").read_text() == previous_output
    assert not list(Path().glob(".*"))

    result = cli("predict", "m.npz", "shifted.csv", "--strict")
    assert (result.exit_code, result.stdout) == (3, "")
    result = cli("predict", "m.npz", "shifted.csv")
    assert len(result.parse_csv()) == 400
    assert "The column debt has drifted" in result.stderr
    cli("predict", "m.npz", "new.csv", "--json").assert_error("--out must name", exit_code=2)


def evaluate_models(cli, *arguments):
    record = cli("evaluate", *arguments, "--json").parse_json()
    return pd.DataFrame(record["metrics"]).set_index(["metric", "model"])


def test_evaluate_equals_scikit_learn_and_its_standard_errors_equal_the_bootstraps(cli, model, rng):
    other = save_model("other.npz", seed=2)
    table = draw_table(1).assign(weight=rng.uniform(0.5, 2, 400))
    table.to_csv("new.csv", index=False)
    scores = evaluate_models(cli, "m.npz", "other.npz", "new.csv", "--sample-weight", "weight")
    y = table.churn.to_numpy()
    weights = table.weight.to_numpy()
    probabilities = [item.predict_proba(table[["debt", "plan"]])[:, 1] for item in (model, other)]
    for name, metric in {"log-loss": metrics.log_loss, "AUC": metrics.roc_auc_score}.items():
        samples = [np.arange(400), *rng.integers(400, size=(150, 400))]
        values = np.array(
            [
                [metric(y[rows], item[rows], sample_weight=weights[rows]) for item in probabilities]
                for rows in samples
            ]
        )
        assert_allclose(scores.value[name], values[0], rtol=1e-6)
        assert_allclose(scores.standard_error[name], values[1:].std(axis=0), rtol=0.2)
        row = scores.loc[name, "other.npz"]
        assert_allclose(row.difference, values[0, 1] - values[0, 0], atol=1e-6)
        assert_allclose(row.difference_standard_error, np.diff(values[1:]).std(), rtol=0.2)
    assert "±" in cli("evaluate", "m.npz", "other.npz", "new.csv").stdout


def test_evaluate_uses_the_loss_of_the_first_model(cli, model):
    table = draw_table(1)
    X = table[["debt", "plan"]]
    poisson = save_model("poisson.npz", mlprune.MLPRegressor, "claims", loss="poisson")
    squared = save_model("squared.npz", mlprune.MLPRegressor, "claims")
    values = evaluate_models(cli, "poisson.npz", "squared.npz", "new.csv").value
    deviance = metrics.mean_poisson_deviance(table.claims, poisson.predict(X))
    assert_allclose(values["deviance", "poisson.npz"], deviance)
    rmse = metrics.root_mean_squared_error(table.claims, squared.predict(X))
    assert_allclose(values["RMSE", "squared.npz"], rmse)

    upper = save_model("upper.npz", mlprune.MLPRegressor, "risk", loss="quantile", quantile=0.9)
    pinball_loss = metrics.mean_pinball_loss(table.risk, upper.predict(X), alpha=0.9)
    assert_allclose(
        evaluate_models(cli, "upper.npz", "new.csv").value["pinball loss"], pinball_loss
    )
    cli("evaluate", "m.npz", "squared.npz", "new.csv").assert_error("cannot be compared")
    cli("evaluate", "m.npz", "squared.npz").assert_error("must be labelled data")


def test_evaluate_counts_groups_and_skips_unlabelled_rows(cli, model):
    table = draw_table(1).assign(customer=range(400))
    pd.concat([table] * 4 + [table[:7].assign(churn=None)]).to_csv("copies.csv", index=False)
    grouped = evaluate_models(cli, "m.npz", "copies.csv", "--group-by", "customer")
    assert_allclose(grouped.standard_error, evaluate_models(cli, "m.npz", "new.csv").standard_error)
    assert "7 of 1,607 rows were skipped" in cli("evaluate", "m.npz", "copies.csv").stdout


def test_export_writes_a_query(cli, model):
    flags = ["--table", "rows", "--dialect", "sqlite", "--keep-columns", "risk", "--out", "m.sql"]
    cli("export", "m.npz", *flags).assert_success()
    table = draw_table(1)
    with closing(sqlite3.connect(":memory:")) as connection:
        table.to_sql("rows", connection)
        output = pd.read_sql(Path("m.sql").read_text(), connection)
    assert output.risk.equals(table.risk)
    assert_allclose(output["P(True)"], model.predict_proba(table[["debt", "plan"]])[:, 1])
    cli("export", "m.npz", "--table", "t", "--out", "m.c").assert_error("applies to a .sql file")


def test_warm_start_keeps_the_columns_and_the_layer_sizes(cli):
    draw_table(0).to_csv("old.csv", index=False)
    flags = ["--target", "risk", "--ignore", "claims,churn", "--json", "--out", "old"]
    old = cli("fit", "old.csv", *flags).parse_json()
    table = draw_table(1).assign(risk=lambda table: table.risk + 2)
    table.to_csv("new.csv", index=False)
    new = cli(
        "fit", "new.csv", "--warm-start", "old/model.npz", "--json", "--out", "new"
    ).parse_json()
    assert new["kept"] == old["kept"]
    assert new["after"]["layer_sizes"] == old["after"]["layer_sizes"]
    scores = evaluate_models(cli, "old/model.npz", "new/model.npz", "new.csv")
    assert scores.difference["RMSE", "new/model.npz"] < -0.8
    result = cli("fit", "new.csv", "--warm-start", "old/model.npz", "--max-parameters", 9)
    result.assert_error("--max-parameters cannot change")
