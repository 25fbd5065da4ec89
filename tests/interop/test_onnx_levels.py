"""Test how the ONNX export matches and looks up levels."""

__lazy_modules__ = ["onnxruntime"]

import unicodedata

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from exports import list_fixed_axis_sizes, run_onnx
from numpy.testing import assert_allclose, assert_array_equal

import mlprune
from mlprune.encoding import CategoricalFeature, Encoding, TargetCodec

pytestmark = pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")

UNKNOWN = -1
MISSING = -2
LEVELS = (
    *("red", "Blue", "blue", "Schlossstraße", "École", "ΟΔΟΣ", "서울", "Việt", "a|b*[c]", "x y"),
    *("1", "0", "-2.5", "100000", "1e-05", "9007199254740993", "7", "07", "12", "NULL"),
)
# None stands for an unknown level.
LEVEL_BY_SPELLING = {
    **dict.fromkeys(["RED", " red\r\n", "\u3000Red\0", "\uff32\uff25\uff24"], "red"),
    **dict.fromkeys(["SCHLOSSSTRASSE", "schloßstraße", "Schlosßtrasse"], "Schlossstraße"),
    **dict.fromkeys(["ÉCOLE", "e\u0301cole"], "École"),
    **dict.fromkeys(["1.0", "TRUE", "+01", "1.", "1e0", "\uff11"], "1"),
    **dict.fromkeys(["-0.0", "False", ".0", "000"], "0"),
    **dict.fromkeys(["BLUE", "re d", "Ecole", "a", "1_2", "2.5", "007", "9007199254740992"], None),
    "blue": "blue",
    "οδος": "ΟΔΟΣ",
    unicodedata.normalize("NFD", "서울"): "서울",
    "VIỆT": "Việt",
    "A|B*[C]": "a|b*[c]",
    "X\xa0Y": "x y",
    "-02.50": "-2.5",
    "1E+05": "100000",
    "0.00001": "1e-05",
    " 9007199254740993": "9007199254740993",
    " 7": "7",
    "null": "NULL",
}


def create_index_model(levels, matches_exactly=False, column_name="text"):
    """Create a model that predicts the index of its one column's level, `UNKNOWN` or `MISSING`."""
    feature = CategoricalFeature(
        column_index=0,
        fill=MISSING,
        unknown_fill=UNKNOWN,
        level_values={level: float(index) for index, level in enumerate(levels)},
        matches_exactly=matches_exactly,
    )
    encoding = Encoding(
        column_names=(column_name,),
        has_column_names=True,
        column_kinds=("categorical",),
        inputs=(feature,),
        levels={0: tuple(levels)},
    )
    network = mlprune.Network([[[1.0]]], [[0.0]], ["identity"])
    return mlprune.Model(encoding=encoding, network=network, targets=TargetCodec())


def match_spellings(model, spellings, output_directory):
    """Return the level indices of `spellings` in Python and in ONNX."""
    X = pd.DataFrame({"text": spellings}, dtype=object)
    return model.encode(X)[:, 0], run_onnx(model, X, output_directory)[:, 0]


def test_fitted_model_matches_equivalent_spellings(tmp_path):
    spellings = [*LEVEL_BY_SPELLING, "", " NA ", "#N/A", "na"]
    expected = [
        UNKNOWN if level is None else LEVELS.index(level) for level in LEVEL_BY_SPELLING.values()
    ]
    expected += [MISSING, MISSING, MISSING, UNKNOWN]
    python_indices, onnx_indices = match_spellings(create_index_model(LEVELS), spellings, tmp_path)
    assert python_indices.tolist() == expected
    assert onnx_indices.tolist() == expected


def test_imported_model_matches_only_exact_spellings_at_opset_15(tmp_path):
    model = create_index_model(["1", "red"], matches_exactly=True)
    for indices in match_spellings(model, ["red", "RED", " red", "1.0", "NA", None], tmp_path):
        assert indices.tolist() == [1, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, MISSING]
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 15


@pytest.mark.parametrize("level_count", [10, 1000])
def test_ordinary_unseen_text_is_unknown(level_count, tmp_path):
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyzSKßéüμθιя서 -1")
    words = sorted({"".join(rng.choice(letters, 8)) for _ in range(2 * level_count)})
    model = create_index_model(words[::2])
    _, onnx_indices = match_spellings(model, words[1::2], tmp_path)
    assert (onnx_indices == UNKNOWN).all()


def test_spelling_without_a_pattern_gives_nan(tmp_path):
    levels = ["red", "10", "0.1", "Việt", "long " * 60]
    spellings = ["\U0001d42bed", "0.1e2", "0.10000000000000001", "Viê\u0323t", "LONG " * 60]
    python_indices, onnx_indices = match_spellings(create_index_model(levels), spellings, tmp_path)
    assert python_indices.tolist() == [0, 1, 2, 3, 4]
    assert np.isnan(onnx_indices).all()


@pytest.mark.parametrize("seed", range(3))
def test_random_spellings_never_get_another_level(seed, tmp_path):
    rng = np.random.default_rng(seed)
    tokens = [*"sSßẞſfﬀiIİıeEéÉêệ\u0301\u0302\u0323ΐϊ´ \t\xa0\0012.-+_²⑩١１", "true", "NA"]

    def draw_strings(count):
        return [
            "".join(rng.choice(np.array(tokens, object), rng.integers(1, 5))) for _ in range(count)
        ]

    levels = sorted(set(draw_strings(300)))
    model = create_index_model(levels)
    python_indices, onnx_indices = match_spellings(model, draw_strings(10_000), tmp_path)
    decided_mask = ~np.isnan(onnx_indices)
    assert (python_indices[decided_mask] >= 0).sum() > 1000
    assert_array_equal(onnx_indices[decided_mask], python_indices[decided_mask])


def test_level_of_a_row_does_not_depend_on_its_batch():
    model = create_index_model(["1", "true"])
    spellings = ["true", "TRUE", "1", "1.0"]
    assert model.predict(pd.DataFrame({"text": spellings})).tolist() == [1, 1, 0, 0]
    for spelling, expected in zip(spellings, [1, 1, 0, 0], strict=True):
        assert model.predict(pd.DataFrame({"text": [spelling]})).tolist() == [expected]


@pytest.mark.parametrize("levels", [[], ["", "a"], [" ", "none"]])
def test_export_with_blank_or_no_levels_round_trips(levels, tmp_path):
    model = create_index_model(levels)
    python_indices, onnx_indices = match_spellings(model, ["", " ", "b", np.nan], tmp_path)
    assert_array_equal(onnx_indices, python_indices)
    if levels:
        assert mlprune.as_model(tmp_path / "m.onnx") == model


def test_export_accepts_an_empty_batch(tmp_path):
    X = pd.DataFrame({"text": []}, dtype=object)
    assert run_onnx(create_index_model(["a", "b"]), X, tmp_path).shape == (0, 1)


def test_tensor_widths_do_not_grow_with_the_level_count(tmp_path):
    levels = [f"p{index}" for index in range(5000)]
    spellings = [level.upper() for level in levels]
    _, onnx_indices = match_spellings(create_index_model(levels), spellings, tmp_path)
    assert_array_equal(onnx_indices, np.arange(5000))
    assert max(list_fixed_axis_sizes(tmp_path / "m.onnx")) < 100


@pytest.mark.parametrize(
    ("column_name", "input_name"),
    [
        ("", "__"),
        ("mlprune/encoded", "mlprune/encoded_"),
        ("mlprune/raw_output", "mlprune/raw_output_"),
        ("mlprune/constant_0", "mlprune/constant_0"),
        ("mlprune/labelencoder_0", "mlprune/labelencoder_0"),
        ("output", "output"),
    ],
)
def test_export_is_valid_for_any_column_name(column_name, input_name, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({column_name: rng.choice(["a", "b"], 50), "_": rng.normal(size=50)})
    model = mlprune.MLPRegressor((2,), max_iter=1, random_state=0).fit(X, X["_"])
    assert_allclose(run_onnx(model, X, tmp_path)[:, 0], model.predict(X))
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [graph_input.name for graph_input in session.get_inputs()] == [input_name, "_"]
    assert mlprune.as_model(tmp_path / "m.onnx") == model.model_
