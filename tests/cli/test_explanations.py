"""Attributions, the additional analyses of `sensitivity`, and the report that commands write."""

from pathlib import Path

import numpy as np


def test_attributions_and_base_value_sum_to_prediction(cli, model_path, data_path, table):
    predictions = cli("predict", model_path, data_path, "--attributions").parse_csv()
    assert list(predictions) == ["y", "base value", "share of a", "share of b", "share of color"]
    assert np.allclose(predictions.iloc[:, 1:].sum(axis=1), predictions.y)

    table[:1].to_csv("single_row.csv", index=False)
    arguments = ["predict", model_path, "single_row.csv", "--attributions"]
    assert np.allclose(cli(*arguments).parse_csv(), predictions[:1])
    single_prediction = cli(*arguments, "--background", data_path).parse_csv()
    assert np.allclose(single_prediction.y, predictions.y[0])


def test_sensitivity_includes_each_requested_analysis(cli, model_path, data_path):
    flags = ["--attributions", "--response-curves", "--connection-weights", "--significance"]
    flags += ["--fdr", "0.001", "--json", "--out", "out"]
    record = cli("sensitivity", model_path, data_path, *flags).parse_json()
    selected_columns = {row["column"] for row in record["significance"] if row["selected"]}
    assert selected_columns == {"a", "b", "color"}
    assert "noise" in [row["column"] for row in record["significance"]]
    assert record["attributions"][0]["column"] == "a"
    assert record["curves"][0]["column"] == "a"
    assert len(record["weights"]) == 3
    assert Path("out/report.html").read_text("utf-8").count("<h2>") == 5


def test_fdr_requires_significance(cli, model_path, data_path):
    result = cli("sensitivity", model_path, data_path, "--fdr", "0.1")
    result.assert_error("require --significance", exit_code=2)


def test_single_row_sensitivity_suggests_attributions(cli, model_path, table):
    table[:1].to_csv("single_row.csv", index=False)
    assert "--attributions" in cli("sensitivity", model_path, "single_row.csv").stdout


def test_report_and_summary_both_count_ignored_columns(cli, data_path):
    summary = cli("fit", data_path, "--target", "y", "--ignore", "noise", "--out", "out").stdout
    page = Path("out/report.html").read_text("utf-8")
    assert "Kept 3 of 5 columns" in summary
    assert "Keep 3 of 5 columns" in page
    assert "RMSE of y" in page
    assert "The task is" in page
    assert 'class="alert"' not in page
