"""The `mlprune predict` command, on models that `mlprune fit` saved."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlprune


def test_kept_columns_are_matched_in_any_order_and_case(cli, model_path, table):
    new_table = table[["color", "b", "a"]].rename(columns=str.upper)
    new_table.to_csv("new.csv", index=False, sep=";")
    cli("predict", model_path, "new.csv", "--out", "predictions.csv").assert_success()
    predictions = pd.read_csv("predictions.csv")
    assert list(predictions) == ["y"]
    assert_allclose(predictions.y, mlprune.load(model_path).predict(table))
    assert abs(predictions.y - table.y).mean() < 0.3


def test_empty_and_out_of_range_rows_keep_their_position_and_are_reported(cli, model_path):
    Path("new.csv").write_text("a,b,color\n0,0,blue\n?,?,?\n500,0,red\n1,0,blue\n")
    result = cli("predict", model_path, "new.csv")
    predictions = result.parse_csv()
    assert_allclose(predictions.y[[0, 1, 3]], [100, np.nan, 103], atol=0.3)
    missing_cell_note, *_, out_of_range_note, empty_row_note = result.stderr.splitlines()
    assert "3 cell(s) are empty or marked as missing" in missing_cell_note
    assert "1 of 4 rows lie far outside the training range of a" in out_of_range_note
    assert "data row 3" in out_of_range_note
    assert "1 of 4 rows have no prediction" in empty_row_note
    assert "data row 2" in empty_row_note


@pytest.mark.parametrize(
    ("labels", "expected_cells"),
    [([3, 8], ["3", "8"]), (["=1+1", "b"], ["'=1+1", "b"]), ([0.5, 1.5], ["0.5", "1.5"])],
)
def test_class_labels_keep_their_format(cli, table, report_stub, labels, expected_cells):
    frame = table[["a"]].assign(kind=np.where(table.a < 0, *labels))
    frame.to_csv("train.csv", index=False)
    cli("fit", "train.csv", "--target", "kind", "--out", "out").assert_success()
    Path("new.csv").write_text("a\n-1\nNA\n1\n")
    predictions = cli("predict", "out/model.npz", "new.csv", "--proba").parse_csv(
        dtype={"kind": str}
    )
    assert predictions.kind.fillna("").tolist() == [expected_cells[0], "", expected_cells[1]]
    assert list(predictions)[1:] == [f"P({label})" for label in labels]
    assert_allclose(predictions.iloc[[0, 2], 1:], np.eye(2), atol=0.1)


def test_multilabel_model_predicts_each_target(cli, table, report_stub):
    frame = table[["a", "b"]].assign(u=(table.a > 0).astype(int), v=(table.b > 0).astype(int))
    frame.to_csv("train.csv", index=False)
    record = cli("fit", "train.csv", "--target", "u,v", "--out", "out", "--json").parse_json()
    assert record["rows"] == 300
    predictions = cli("predict", "out/model.npz", "train.csv").parse_csv()
    assert (predictions == frame[["u", "v"]]).mean(axis=None) > 0.95


def test_headerless_file_must_have_training_column_positions(cli, table, report_stub):
    frame = table[["noise", "y", "a", "b", "flat"]]
    frame.to_csv("train.csv", index=False, header=False)
    flags = ["--target", "2", "--ignore", "1,5", "--out", "out", "--json"]
    record = cli("fit", "train.csv", *flags).parse_json()
    assert record["kept"] == ["3", "4"]

    np.save("train.npy", frame.to_numpy())
    npy_predictions = cli("predict", "out/model.npz", "train.npy").parse_csv()
    csv_predictions = cli("predict", "out/model.npz", "train.csv").parse_csv()
    pd.testing.assert_frame_equal(npy_predictions, csv_predictions)

    frame.drop(columns="y").to_csv("shifted.csv", index=False, header=False)
    cli("predict", "out/model.npz", "shifted.csv").assert_error("cannot be matched")


def test_failed_prediction_writes_no_file(cli, model_path, table, tmp_path):
    arguments = ["predict", model_path, "new.csv"]
    table.drop(columns="b").to_csv("new.csv", index=False)
    cli(*arguments, "--out", "predictions.csv").assert_error("no column 'b'")

    infinite_table = table.copy()
    infinite_table.loc[7, "a"] = np.inf
    infinite_table.to_csv("new.csv", index=False)
    cli(*arguments, "--out", "predictions.csv").assert_error("data row 8, column 'a'")
    cli(*arguments, "--out", "new.csv", "--force").assert_error("is an input")
    cli("predict", "new.csv", "new.csv").assert_error("not an mlprune model")
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]


def test_target_named_like_an_attribution_column_keeps_its_own_column(cli, table):
    X = table[["a"]]
    model = mlprune.MLPRegressor((2,), max_iter=5).fit(X, table.y.rename("base value"))
    mlprune.save(model, "model.npz")
    X.to_csv("new.csv", index=False)
    output = cli("predict", "model.npz", "new.csv", "--attributions").parse_csv()
    assert list(output) == ["base value", "base value.1", "share of a"]
    assert_allclose(output["base value"], model.predict(X))
