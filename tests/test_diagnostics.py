"""Diagnostic records: their templates, their documentation and their saved form."""

import ast
import dataclasses
import json
import pickle
import re
import string
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mlprune
from mlprune._utils import create_diagnostic, format_message
from mlprune._utils._diagnostic_templates import TEMPLATES
from mlprune.cli._console import format_note

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"


def get_value_names(code):
    parts = string.Formatter().parse(TEMPLATES[code].text)
    return {name for _, name, _, _ in parts} - {None, "option"}


def find_creation_calls():
    """Yield the code and the keywords of each `create_diagnostic` call that has a literal code."""
    for source_path in (ROOT / "src/mlprune").rglob("*.py"):
        for node in ast.walk(ast.parse(source_path.read_text("utf-8"))):
            if not isinstance(node, ast.Call) or ast.unparse(node.func) != "create_diagnostic":
                continue
            if isinstance(node.args[0], ast.Constant):
                yield node.args[0].value, {keyword.arg for keyword in node.keywords}


def read_description(path):
    with np.load(path) as archive:
        return json.loads(archive["description"].tobytes())


def replace_description(path, description):
    with np.load(path) as archive:
        arrays = dict(archive)
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    np.savez(path, **arrays)


@pytest.fixture(scope="module")
def training_data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 2)), columns=["signal", "noise"])
    X["row"] = np.arange(200)
    return X, X["signal"] + 0.3 * rng.normal(size=200)


@pytest.fixture(scope="module")
def result(training_data):
    """A pruning result with an evaluation warning, a note, another warning and a column's cost."""
    estimator = mlprune.PrunedMLPRegressor((3,), max_iter=10, random_state=0)
    fitted_result = estimator.fit(*training_data).result_
    shift = create_diagnostic("distribution_shift", test_error=0.9, validation_error=0.3)
    return dataclasses.replace(
        fitted_result,
        evaluation=dataclasses.replace(fitted_result.evaluation, diagnostics=(shift,)),
        diagnostics=(
            shift,
            create_diagnostic("linear_model_sufficient"),
            create_diagnostic("selection_bias"),
        ),
    )


def test_manual_lists_every_code_with_its_severity_and_values():
    page = (ROOT / "docs/diagnostics.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (info|warning) \|([^|]*)\|", page, re.MULTILINE)
    documented = {
        code: (severity, set(re.findall(r"\w+", values))) for code, severity, values in rows
    }
    expected = {
        code: (template.severity, get_value_names(code)) for code, template in TEMPLATES.items()
    }
    assert documented == expected


def test_source_passes_the_values_that_each_template_needs():
    calls = list(find_creation_calls())
    assert calls
    for code, keywords in calls:
        if None in keywords:  # the call unpacks a dictionary
            assert keywords - {None} <= get_value_names(code), code
        else:
            assert keywords == get_value_names(code), code


def test_numpy_values_become_json_types():
    diagnostic = create_diagnostic("carried", carriers=("a", "b"), r_squared=np.float32(0.5))
    assert diagnostic.values == {"carriers": ["a", "b"], "r_squared": 0.5}
    assert type(diagnostic.values["r_squared"]) is float
    assert len({diagnostic, pickle.loads(pickle.dumps(diagnostic))}) == 1


def test_message_truncates_a_long_list_but_values_keep_it():
    diagnostic = create_diagnostic("no_header", path="data.csv", columns=list("abcde"))
    assert "a, b, c and 2 more" in diagnostic.message
    assert diagnostic.values["columns"] == list("abcde")


def test_command_line_spells_options_as_flags_but_not_column_names():
    diagnostic = create_diagnostic("grouped_by_identifier", column="max_iter")
    assert "in always_keep" in format_message(diagnostic)
    assert "in --always-keep" in format_note(diagnostic)
    assert "max_iter" in format_note(diagnostic)


def test_extrapolation_warning_holds_its_record(result, training_data):
    X = training_data[0].head(3).assign(signal=[0, 1e6, 0])
    with pytest.warns(mlprune.ExtrapolationWarning) as caught_warnings:
        result.model.predict(X)
    diagnostic = caught_warnings[0].message.diagnostic
    assert diagnostic.code == "out_of_range_rows"
    assert diagnostic.values == {"row_count": 1, "columns": ["signal"], "first_row_index": 1}
    assert caught_warnings[0].filename == __file__


def test_string_attributes_are_derived_from_the_records(result):
    shift, note, bias = (diagnostic.message for diagnostic in result.diagnostics)
    assert result.notes == (shift, note, bias)
    assert result.doubts == (shift, bias)
    assert result.evaluation.warning == shift
    assert repr(result).startswith(shift)
    assert repr(result).endswith(bias)
    codes = [verdict.diagnostic.code for verdict in result.columns]
    assert codes == ["kept", "no_effect", "row_number_column"]


def test_records_survive_a_round_trip(result, tmp_path):
    mlprune.save(result, tmp_path / "result.npz")
    loaded = mlprune.load(tmp_path / "result.npz")
    assert loaded.diagnostics == result.diagnostics
    assert loaded.evaluation.diagnostics == result.evaluation.diagnostics
    assert loaded.columns == result.columns


def test_file_without_records_loads_with_its_exact_text(result, tmp_path):
    path = tmp_path / "result.npz"
    mlprune.save(result, path)
    description = read_description(path)
    saved_fields = description["value"]["fields"]
    del saved_fields["diagnostics"]
    del saved_fields["evaluation"]["fields"]["diagnostics"]
    for verdict in saved_fields["columns"]["tuple"]:
        del verdict["fields"]["diagnostic"]
    replace_description(path, description)

    loaded = mlprune.load(path)
    assert {diagnostic.code for diagnostic in loaded.diagnostics} == {"saved_text"}
    assert loaded.notes == result.notes
    assert loaded.doubts == result.doubts
    assert loaded.evaluation.warning == result.evaluation.warning
    assert loaded.to_dict() == result.to_dict()
    assert repr(loaded) == repr(result)

    mlprune.save(loaded, path)
    assert mlprune.load(path).diagnostics == loaded.diagnostics


@pytest.mark.parametrize("version", [1, 2])
def test_released_files_load_with_their_stored_notes(version):
    path = FIXTURES / f"version{version}_result.npz"
    stored_notes = read_description(path)["value"]["fields"]["notes"]["tuple"]
    assert list(mlprune.load(path).notes) == stored_notes


def test_plain_estimator_loads_with_or_without_records(training_data, tmp_path):
    path = tmp_path / "model.npz"
    model = mlprune.MLPRegressor((3,), max_iter=5, random_state=0).fit(*training_data)
    assert model.diagnostics_ == [
        create_diagnostic("column_not_used", column="row", reason_code="row_number_column")
    ]
    assert model.notes_ == ["The column 'row' is not used: it is a row number."]
    mlprune.save(model, path)
    assert mlprune.load(path).diagnostics_ == model.diagnostics_

    description = read_description(path)
    state = description["state"]
    state["dict"] = [item for item in state["dict"] if item[0] != "diagnostics_"]
    replace_description(path, description)
    loaded = mlprune.load(path)
    assert loaded.notes_ == model.notes_
    assert loaded.diagnostics_ == [create_diagnostic("saved_text", text=model.notes_[0])]


@pytest.mark.parametrize(
    "corrupt_fields", [{"code": "unknown"}, {"severity": "fatal"}, {"values": {"dict": []}}]
)
def test_corrupt_record_is_rejected_on_loading(corrupt_fields, result, tmp_path):
    path = tmp_path / "result.npz"
    mlprune.save(result, path)
    description = read_description(path)
    description["value"]["fields"]["diagnostics"]["tuple"][0]["fields"].update(corrupt_fields)
    replace_description(path, description)
    with pytest.raises(ValueError, match="damaged"):
        mlprune.load(path)
