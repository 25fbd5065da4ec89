"""Comparison of an imported model with its source on the user's rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.neural_network import MLPRegressor
from sources import SOURCES, create_mlp, fit_source
from torch import nn

import mlprune
from mlprune.interop import verify_import

pytestmark = pytest.mark.filterwarnings("ignore")

SENTINEL = -999
SENTINEL_ROW_INDEX = 17
MISMATCH_PATTERN = rf"row index {SENTINEL_ROW_INDEX} of X, its output 0 is 123, but the imported"


class SentinelRegressor(MLPRegressor):
    """Differs from its layers only for a value that no probe row contains."""

    def _predict(self, X):
        return np.where(np.asarray(X)[:, 0] == SENTINEL, 123, super()._predict(X))


@pytest.fixture
def frame(rows):
    rows[SENTINEL_ROW_INDEX, 0] = SENTINEL
    return pd.DataFrame(rows, columns=list("abcd"))


@pytest.fixture
def source(frame):
    return create_mlp(SentinelRegressor).fit(frame, frame.b)


@pytest.mark.parametrize(
    "convert_frame",
    [
        lambda frame: frame,
        lambda frame: frame.to_numpy(),
        lambda frame: frame[list("dcba")].assign(target="text"),
        lambda frame: pl.from_pandas(frame),
        lambda frame: [frame[:20], frame[20:]],
    ],
)
def test_error_names_the_row_and_both_outputs(convert_frame, source, frame):
    with pytest.raises(ValueError, match=MISMATCH_PATTERN):
        verify_import(source, mlprune.as_model(source), convert_frame(frame))


@pytest.mark.parametrize(
    "analyze",
    [
        mlprune.alpha_curves,
        mlprune.attributions,
        mlprune.hidden_rank,
        mlprune.interactions,
        mlprune.response_curves,
        mlprune.saliency,
        mlprune.sensitivity,
    ],
)
def test_analyses_verify_the_import_on_a_file(analyze, source, frame, tmp_path):
    frame.to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match=MISMATCH_PATTERN):
        analyze(source, tmp_path / "rows.parquet")


def test_rows_that_the_source_rejects_do_not_hide_a_mismatch(source, frame):
    frame.loc[0, "b"] = np.nan
    frame.loc[20:, "a"] = SENTINEL
    with pytest.raises(ValueError, match="is 123, but"):
        verify_import(source, mlprune.as_model(source), frame)


def test_iterator_is_not_consumed(source, frame):
    chunks = iter([frame])
    verify_import(source, mlprune.as_model(source), chunks)
    assert next(chunks) is frame


@pytest.mark.parametrize("name", [name for name in SOURCES if not name.startswith("ours")])
def test_exact_import_passes_and_a_changed_bias_fails(name):
    source, X, _ = fit_source(name)
    model = mlprune.as_model(source)
    verify_import(source, model, X)
    verify_import(source, model, X[:1])
    with pytest.raises(ValueError, match="row index"):
        verify_import(source, shift_first_biases(model), X)


@pytest.mark.parametrize("format_name", ["module", "program", "onnx"])
def test_pytorch_and_onnx_sources_are_run(format_name, rows, tmp_path):
    torch.manual_seed(0)
    source = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).eval()
    example = (torch.zeros(3, 4),)
    if format_name == "program":
        source = torch.export.export(source, example)
    elif format_name == "onnx":
        torch.onnx.export(source, example, tmp_path / "model.onnx", dynamo=False)
        source = tmp_path / "model.onnx"
    model = mlprune.as_model(source)
    verify_import(source, model, rows)
    with pytest.raises(ValueError, match="row index 0 of X"):
        verify_import(source, shift_first_biases(model), rows)


def shift_first_biases(model):
    first_bias, *other_biases = model.network.biases
    network = model.network.replace(biases=[first_bias + 0.5, *other_biases])
    return mlprune.Model(model.encoding, network, model.targets)
