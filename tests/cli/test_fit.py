"""The `mlprune fit` command."""

import json

import numpy as np
import pandas as pd
import pytest

import mlprune
from mlprune.cli._task_detection import resolve_task
from mlprune.data.files import Files


def test_result_file_matches_json_output(cli, data_path, result_directory):
    file_names = {path.name for path in result_directory.iterdir()}
    assert file_names == {"model.npz", "result.json", "report.html"}
    record = cli("fit", data_path, "--target", "Y", "--json").parse_json()
    assert record == json.loads((result_directory / "result.json").read_text())
    assert record["rows"] == 300
    assert record["kept"] == ["a", "b", "color"]
    assert record["numeric"] == ["a", "b", "noise", "flat"]
    assert record["categorical"] == ["color"]
    reasons = {name: verdict["reason"] for name, verdict in record["dropped"].items()}
    assert reasons == {"noise": "no effect", "flat": "constant"}
    assert record["evaluated_on"] == "test"
    assert record["evaluated_rows"] == 60
    assert record["errors"]["pruned"]["rmse"][0] < 0.6  # The standard deviation of y is 4.
    assert "<li>color</li>" in (result_directory / "report.html").read_text()


def test_json_has_diagnostic_for_each_note_and_dropped_column(result_directory):
    record = json.loads((result_directory / "result.json").read_text())
    assert record["diagnostics"][0] == {
        "code": "numeric_targets",
        "severity": "info",
        "values": {"task": "regression", "targets": ["y"]},
    }
    messages = [mlprune.Diagnostic(**fields).message for fields in record["diagnostics"]]
    assert messages == record["notes"]
    codes = {name: verdict["diagnostic"]["code"] for name, verdict in record["dropped"].items()}
    assert codes == {"noise": "no_effect", "flat": "constant"}


def test_summary_names_columns_that_explain_redundant_column(cli, table):
    table.assign(copy=2 * table.a).to_csv("train.csv", index=False)
    summary = cli("fit", "train.csv", "--target", "y", "--always-keep", "a").stdout
    assert "redundant with kept columns (1)" in summary
    assert "copy is explained by a (R² 1.000)" in summary


def test_no_signal_warning_is_reported_once(cli, table):
    noise = np.random.default_rng(1).normal(size=len(table))
    table.assign(y=noise).to_csv("train.csv", index=False)
    record = cli("fit", "train.csv", "--target", "y", "--json").parse_json()
    codes = [diagnostic["code"] for diagnostic in record["diagnostics"]]
    assert codes.count("no_signal") == 1
    assert "python_warning" not in codes


def test_summary_lists_reasons_and_escapes_control_characters(cli, table):
    table.rename(columns={"flat": "fl\x1b[2Jat"}).to_csv("train.csv", index=False)
    summary = cli("fit", "train.csv", "--target", "y").stdout
    assert "Kept 3 of 5 columns" in summary
    assert r"constant (1): fl\x1b[2Jat" in summary
    assert "60 rows used neither to train nor to select" in summary
    assert "RMSE of y" in summary


def test_european_csv_with_missing_codes_and_dates_is_detected(cli, table):
    frame = table.rename(columns={"noise": "size, cm"})
    frame["Day"] = pd.date_range("2024-01-13", periods=300).strftime("%d/%m/%Y")
    frame.loc[::10, ["a", "b", "y"]] = -200
    frame.to_csv("train.csv", index=False, sep=";", decimal=",")
    flags = ["--target", "y", "--ignore", "SIZE, cm", "--ignore", "flat,color", "--json"]

    record = cli("fit", "train.csv", *flags).parse_json()
    assert record["rows"] == 270
    assert record["missing"] == [-200]
    assert record["split"] == "contiguous"
    assert record["numeric"] == ["a", "b", "size, cm", "flat"]
    assert record["categorical"] == ["color", "Day"]
    assert record["dates"] == ["Day"]
    assert record["kept"] == ["a", "b"]

    record = cli("fit", "train.csv", *flags, "--missing", "", "--order-by", "none").parse_json()
    assert record["rows"] == 300
    assert record["missing"] == []
    assert record["split"] == "random"


def test_flags_are_passed_to_estimator(cli, table, report_stub):
    frame = table.assign(weight=np.arange(300) % 3 + 1, site=np.arange(300) // 10)
    frame.to_csv("train.csv", index=False)
    arguments = (
        "train.csv --target y --inputs a,b,noise --always-keep NOISE --feature-groups a,b "
        "--n-units-to-keep 2 --sample-weight weight --group-by site --tolerance 0.1 --seed 3 "
        "--n-jobs 1 --cv 2 --out out --json"
    )
    record = cli("fit", *arguments.split()).parse_json()
    assert record["kept"] == ["a", "b", "noise"]
    assert record["split"] == "groups"
    assert record["after"]["layer_sizes"] == [3, 2, 1]
    assert set(record["dropped"]) == {"flat", "color", "weight", "site"}
    parameters = mlprune.load("out/model.npz").get_params()
    assert parameters["tolerance"] == 0.1
    assert parameters["random_state"] == 3
    assert parameters["feature_groups"] == [["a", "b"]]


def test_example_dataset_is_fitted(cli):
    record = cli("fit", "--example", "iris", "--json").parse_json()
    assert record["rows"] == 150
    assert record["classes"] == [0, 1, 2]
    assert record["errors"]["pruned"]["error_rate"] < 0.2


def test_build_without_openmp_is_reported(cli, data_path, monkeypatch):
    monkeypatch.setattr("mlprune._kernels.has_openmp", False)
    assert "no OpenMP" in cli("fit", data_path, "--target", "y", "--inputs", "a").stdout


@pytest.mark.parametrize(
    ("target_values", "expected_task"),
    [
        (["x", "y", "z"], "classification"),
        ([True, False], "classification"),
        ([-1, 1], "classification"),
        ([0.5, 1.5], "classification"),
        (range(10), "classification"),
        (range(1, 8), "classification"),
        (np.random.default_rng(0).poisson(0.7, 300), "regression"),
        (np.random.default_rng(0).poisson(4, 2000), "regression"),
        (np.repeat(range(5), [400, 20, 300, 30, 10]), "classification"),
        (range(3, 10), "regression"),
        (range(0, 101, 10), "regression"),
        (range(100), "regression"),
        ([0, 0.5, 1], "regression"),
    ],
)
def test_task_is_inferred_from_target_values(tmp_path, target_values, expected_task):
    path = tmp_path / "train.csv"
    pd.DataFrame({"x": 1.5, "y": list(target_values) * 2}).to_csv(path, index=False)
    task, diagnostic = resolve_task(Files(path), ["y"], "auto")
    assert task == expected_task
    assert diagnostic.values["task"] == expected_task
    assert f"is {expected_task}" in diagnostic.message


@pytest.mark.parametrize(
    ("flags", "message_fragment", "exit_code"),
    [
        ("", "--target", 2),
        ("--target y --tolerance none", "--method gap", 2),
        ("--target y --cv x", "--cv", 2),
        ("--target y --missing=-200,0", "decimal point", 2),
        ("--target y --encoding hex", "an encoding", 2),
        ("--target colr", "Did you mean 'color'", 1),
        ("--target flat", "constant", 1),
        ("--target flat --task classification", "one class", 1),
        ("--target color --task regression", "holds text", 1),
        ("--target y --ignore y", "both --target and --ignore", 1),
        ("--target y --ignore a --always-keep a", "not among the inputs", 1),
        ("--target y --sample-weight a", "negative", 1),
        ("--target y --n-features-to-select 9", "--n-features-to-select is 9", 1),
        ("--target y --ignore a,b,noise,flat,color --json", "No input column remains", 1),
    ],
)
def test_invalid_flags_are_rejected(cli, data_path, flags, message_fragment, exit_code):
    cli("fit", data_path, *flags.split()).assert_error(message_fragment, exit_code)


def test_text_in_numeric_column_is_located_and_can_be_ignored(cli, table, monkeypatch):
    monkeypatch.setattr("mlprune.data.files._readers.BATCH_BYTES", 300)
    table.to_parquet("1.parquet")
    invalid_table = table.assign(noise=table.noise.astype(str))
    invalid_table.loc[250, "noise"] = "broken"
    invalid_table.to_parquet("2.parquet")
    arguments = ["fit", "*.parquet", "--target", "y"]
    cli(*arguments).assert_error("2.parquet has the text 'broken' among numbers in data row 251")
    record = cli(*arguments, "--ignore", "noise", "--json").parse_json()
    assert record["rows"] == 600
