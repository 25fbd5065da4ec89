"""The commands `sensitivity`, `prune`, `predict` and `export`, on trained models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlprune

INPUT_COLUMNS = ["p", "q", "r"]
# This computes 2p - r. The input q is unused, and the first two hidden units are identical.
LINEAR_NETWORK = mlprune.Network(
    [[[1.0, 1, 0], [0, 0, 0], [0, 0, 1]], [[1.0], [1], [-1]]],
    [np.zeros(3), np.zeros(1)],
    ["identity", "identity"],
)
# This returns the logits of three classes: p below -0.5, between -0.5 and 0.5, and above 0.5.
LOGIT_NETWORK = mlprune.Network([[[-8.0, 0, 8], [0, 0, 0], [0, 0, 0]]], [[0.0, 4, 0]], ["identity"])


@pytest.fixture
def linear_table(cli):
    """Return rows labeled by `LINEAR_NETWORK`, and write them and the network to files.

    The files are data.csv, model.onnx and model.npz, in the working directory of `cli`.
    """
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(200, 3)), columns=INPUT_COLUMNS)
    frame.insert(0, "y", 2 * frame.p - frame.r)
    frame.insert(0, "id", [f"row {index}" for index in range(200)])
    frame.to_csv("data.csv", index=False)
    mlprune.to_onnx(LINEAR_NETWORK, "model.onnx")
    mlprune.save(LINEAR_NETWORK, "model.npz")
    return frame


@pytest.mark.parametrize("model_file", ["model.onnx", "model.npz"])
def test_network_without_names_matches_columns_by_position(cli, linear_table, model_file):
    cli("sensitivity", model_file, "data.csv").assert_error("takes 3 columns in order")
    arguments = [model_file, "data.csv", "--target", "y", "--ignore", "id"]
    record = cli("sensitivity", *arguments, "--json", "--rank", "--interactions").parse_json()
    assert record["inputs"] == INPUT_COLUMNS
    assert record["outputs"] == ["y"]
    assert record["rows"] == 200
    assert_allclose(record["mean"], [[2, 0, -1]], atol=1e-12)
    assert record["ranks"][0]["rank"] == 2
    predictions = cli("predict", *arguments).parse_csv()
    assert_allclose(predictions.y, linear_table.y, atol=1e-12)


def test_npy_files_are_read_from_glob(cli, linear_table):
    np.save("1.npy", linear_table[INPUT_COLUMNS][:50])
    np.save("2.npy", linear_table[INPUT_COLUMNS][50:])
    flags = ["--measures", "msa", "--json", "--out", "out"]
    record = cli("sensitivity", "model.npz", "*.npy", *flags).parse_json()
    assert record["inputs"] == ["1", "2", "3"]
    assert record["rows"] == 200
    assert "std" not in record
    assert_allclose(record["msa"], [[2, 0, 1]], atol=1e-7)
    assert {path.name for path in Path("out").iterdir()} == {"result.json", "report.html"}
    predictions = cli("predict", "model.npz", "*.npy").parse_csv()
    assert_allclose(predictions.prediction, linear_table.y, atol=1e-12)


def test_sensitivity_of_fitted_model_is_on_raw_data_scale(cli, model_path, data_path):
    record = cli("sensitivity", model_path, data_path, "--json").parse_json()
    assert record["inputs"][:2] == ["a", "b"]
    assert_allclose(record["mean"][0][:2], [3, -2], atol=0.1)
    assert "over 300 rows" in cli("sensitivity", model_path, data_path).stdout


def test_pruned_model_and_its_export_predict_from_original_file(cli, linear_table):
    linear_table[:80].iloc[:, ::-1].to_csv("validation.csv", index=False)
    flags = ["--target", "y", "--ignore", "id", "--no-retrain", "--validation", "validation.csv"]
    record = cli("prune", "model.onnx", "data.csv", *flags, "--out", "out", "--json").parse_json()
    assert record["kept"] == ["p", "r"]
    assert record["split"] == "given"
    assert record["evaluated_rows"] == 80
    cli("export", "out/model.npz", "--out", "pruned.onnx").assert_success()
    for model_file in ("out/model.npz", "pruned.onnx"):
        predictions = cli("predict", model_file, "data.csv").parse_csv()
        assert_allclose(predictions.y, linear_table.y, atol=1e-6)


def test_pruned_classifier_predicts_original_labels(cli, linear_table, report_stub):
    classes = np.array(["a: low", "b: middle", "c: high"])
    labels = classes[np.digitize(linear_table.p, [-0.5, 0.5])]
    linear_table[INPUT_COLUMNS].assign(band=labels).to_csv("data.csv", index=False)
    mlprune.save(LOGIT_NETWORK, "model.npz")
    flags = ["--target", "band", "--no-retrain", "--out", "out", "--json"]
    record = cli("prune", "model.npz", "data.csv", *flags).parse_json()
    assert record["kept"] == ["p"]
    predictions = cli("predict", "out/model.npz", "data.csv", "--proba").parse_csv()
    assert predictions.band.tolist() == labels.tolist()
    assert_allclose(predictions.iloc[:, 1:].sum(axis=1), 1)


@pytest.mark.parametrize("target_flags", [["--target", "y"], []])
def test_fitted_model_can_be_pruned_further(
    cli, model_path, data_path, table, report_stub, target_flags
):
    flags = [*target_flags, "--n-features-to-select", "2", "--always-keep", "color", "--no-retrain"]
    record = cli("prune", model_path, data_path, *flags, "--out", "out", "--json").parse_json()
    assert record["kept"] == ["a", "color"]
    assert record["rows"] == 300
    predictions = cli("predict", "out/model.npz", data_path).parse_csv()
    target_without_b = table.y + 2 * table.b
    assert abs(predictions.y - target_without_b).mean() < 0.5


def test_predict_accepts_prune_result_saved_from_python(cli, linear_table):
    result = mlprune.prune(LINEAR_NETWORK, linear_table[INPUT_COLUMNS].to_numpy(), retrain=False)
    mlprune.save(result, "result.npz")
    predictions = cli("predict", "result.npz", "data.csv", "--ignore", "id,y").parse_csv()
    assert_allclose(predictions.prediction, linear_table.y, atol=1e-6)


def test_export_applies_prefix_and_overwrites_only_with_force(cli, linear_table):
    arguments = ["export", "model.npz", "--out", "model.c"]
    cli(*arguments, "--prefix", "line").assert_success()
    assert "void line_predict(" in Path("model.c").read_text()
    cli(*arguments).assert_error("--force")
    cli(*arguments, "--force").assert_success()
    assert "void mlprune_predict(" in Path("model.c").read_text()


def test_export_rejects_unknown_suffix_and_missing_model(cli, linear_table):
    cli("export", "model.npz", "--out", "model.txt").assert_error(".c, .onnx or .sql")
    cli("export", "absent.npz", "--out", "model.c").assert_error("absent.npz: No such file")


@pytest.mark.parametrize(
    ("flags", "expected_split"), [([], "contiguous"), (["--order-by", "none"], "random")]
)
def test_prune_splits_by_a_date_that_is_not_an_input(cli, rng, tmp_path, flags, expected_split):
    table = pd.DataFrame({"day": pd.date_range("2024", periods=200), "x": rng.normal(size=200)})
    table["y"] = table.x + 0.1 * rng.normal(size=200)
    table.to_csv(tmp_path / "dated.csv", index=False)
    source = mlprune.MLPRegressor((4,), max_iter=10, random_state=0).fit(table[["x"]], table.y)
    mlprune.save(source, tmp_path / "source.npz")
    paths = [tmp_path / "source.npz", tmp_path / "dated.csv"]
    record = cli("prune", *paths, "--target", "y", "--json", *flags).parse_json()
    assert record["split"] == expected_split
    assert record["dropped"]["day"]["reason"] == "not used"


def test_sensitivity_includes_the_slopes_of_knots(cli, linear_table):
    knots = np.array([[np.nan, np.nan], [-9, 9], [-9, 9]])
    network = mlprune.Network(
        [[[1.0], [1], [1]]],
        [[0.0]],
        ["identity"],
        knot_positions=knots,
        knot_values=knots * [[1], [2], [-4]],
        input_names=["p", "p", "r"],
    )
    mlprune.save(network, "knots.npz")
    record = cli("sensitivity", "knots.npz", "data.csv", "--interactions", "--json").parse_json()
    assert record["inputs"] == ["p", "r"]
    assert_allclose(record["mean"], [[3, -4]])
