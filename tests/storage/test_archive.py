"""Round trips, files from earlier releases, and damaged files."""

import datetime as dt
import json
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold
from twins import add_random_knots, make_random_case, make_random_network

import mlprune

# The files in this directory were written by releases, and are never regenerated.
FIXTURE_DIRECTORY = Path(__file__).parent.parent / "fixtures"
VERSION_1_REGRESSOR = FIXTURE_DIRECTORY / "version1_regressor.npz"


def read_expected_values(version):
    return json.loads((FIXTURE_DIRECTORY / f"version{version}.json").read_text())


def copy_with_modification(source_path, target_path, modify_content):
    """Copy a saved file, calling `modify_content(description, arrays)` on its content."""
    with np.load(source_path) as archive:
        arrays = dict(archive)
    description = json.loads(arrays["description"].tobytes())
    modify_content(description, arrays)
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    with open(target_path, "wb") as file:
        np.savez(file, **arrays)


def check_load_outcome(path, X):
    """Assert that loading gives a working model or an error with the path, and return which."""
    try:
        model = mlprune.load(path)
    except ValueError as error:
        assert str(path) in str(error)
        return "rejected"
    assert model.predict(X).shape == (len(X),)
    assert repr(model.result_)
    assert model.at_step(0).predict(X).shape == (len(X),)
    return "loaded"


def iter_json_entries(node):
    """Yield `(container, key)` for every value nested in `node`."""
    keys = list(node) if isinstance(node, dict) else range(len(node))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iter_json_entries(node[key])


@pytest.fixture(scope="module")
def training_data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"é": rng.normal(size=200), "kind": rng.choice(list("abc"), 200), "n": 1})
    y = X["é"] + np.where(X.kind == "a", 1.0, 0.0)
    return X, y


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def version_1_rows():
    return pd.DataFrame(read_expected_values(1)["rows"])


@pytest.mark.parametrize("seed", range(13))
def test_network_round_trip(seed, model_path):
    dtype = np.float64 if seed % 3 == 0 else np.float32
    network, _ = make_random_case(seed, dtype)
    mlprune.save(network, model_path)
    assert mlprune.load(model_path) == network
    assert list(model_path.parent.iterdir()) == [model_path]


@pytest.mark.parametrize(
    "class_name", ["MLPRegressor", "MLPClassifier", "PrunedMLPRegressor", "PrunedMLPClassifier"]
)
def test_estimator_round_trip(class_name, training_data, model_path):
    X, y = training_data
    if "Classifier" in class_name:
        y = (y > 0).map({True: "yes", False: "no"})
    model = getattr(mlprune, class_name)((6,), max_iter=20, random_state=3).fit(X, y)
    mlprune.save(model, model_path)
    loaded = mlprune.load(model_path)
    assert type(loaded) is type(model)
    assert loaded.get_params() == model.get_params()
    assert vars(loaded).keys() == vars(model).keys()
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_array_equal(loaded.feature_importances_, model.feature_importances_)
    if "Pruned" in class_name:
        assert repr(loaded.result_) == repr(model.result_)
        assert [step.network for step in loaded.path_] == [step.network for step in model.path_]
    with np.load(model_path, allow_pickle=False) as archive:
        assert all(archive[name].dtype != object for name in archive)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["a", "b"], np.dtypes.StringDType()),
        np.array([dt.date(2020, 1, 1), dt.date(2021, 1, 1)]),
        np.array([dt.datetime(2020, 1, 1, hour, tzinfo=dt.UTC) for hour in (1, 2)]),
        np.array([dt.time(6), dt.time(18)]),
        np.array([dt.timedelta(hours=1), dt.timedelta(days=2)]),
        np.array([Decimal("0.1"), Decimal("0.25")]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_class_labels_keep_their_values_and_type(labels, model_path):
    X = np.arange(20.0)[:, None] % 2
    model = mlprune.PrunedMLPClassifier((2,), max_iter=2, cv=2, random_state=0)
    model.fit(X, labels[np.arange(20) % 2])
    mlprune.save(model, model_path)
    loaded = mlprune.load(model_path)
    assert loaded.classes_.tolist() == labels.tolist()
    assert loaded.classes_.dtype == model.classes_.dtype


def test_feature_costs_series_keeps_its_index(training_data, model_path):
    feature_costs = pd.Series({"n": 1, "kind": 100, "é": 5})
    model = mlprune.PrunedMLPRegressor(feature_costs=feature_costs, max_iter=2, random_state=0)
    mlprune.save(model.fit(*training_data), model_path)
    assert mlprune.load(model_path).feature_costs == {"é": 5, "kind": 100, "n": 1}


def test_estimator_with_a_cv_splitter_can_be_saved(training_data, model_path):
    model = mlprune.PrunedMLPRegressor(cv=KFold(2), max_iter=5, random_state=0).fit(*training_data)
    mlprune.save(model, model_path)
    assert mlprune.load(model_path).network_ == model.network_


@pytest.mark.parametrize("name", ["regressor", "classifier", "result", "network"])
def test_version_1_file_predicts_as_recorded(name, version_1_rows):
    expected = read_expected_values(1)
    loaded = mlprune.load(FIXTURE_DIRECTORY / f"version1_{name}.npz")
    if name == "classifier":
        outputs = loaded.predict_proba(version_1_rows)
    elif name == "result":
        outputs = loaded.network.predict(version_1_rows)
    else:
        outputs = loaded.predict(version_1_rows)
    np.testing.assert_allclose(outputs, expected[name], rtol=1e-9)
    if name == "regressor":
        assert loaded.reasons_ == expected["reasons"]
        assert [step.error for step in loaded.path_] == expected["path"]


@pytest.mark.parametrize("name", ["regressor", "classifier", "result", "model"])
def test_version_2_file_predicts_as_recorded(name):
    expected = read_expected_values(2)
    X = pd.DataFrame(expected["rows"]).astype({"when": "datetime64[s]"})
    loaded = mlprune.load(FIXTURE_DIRECTORY / f"version2_{name}.npz")
    model = mlprune.as_model(loaded)
    outputs = model.predict(X) if model.task == "regression" else model.predict_proba(X)
    np.testing.assert_allclose(outputs, expected[name], rtol=1e-9, atol=1e-15)
    if name == "regressor":
        assert loaded.reasons_ == expected["reasons"]
        assert [step.error for step in loaded.path_] == expected["path"]


@pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")
@pytest.mark.parametrize("name", ["regressor", "classifier", "result", "model"])
def test_version_3_file_predicts_as_recorded(name, tmp_path):
    expected = read_expected_values(3)
    X = pd.DataFrame(expected["rows"]).astype({"day": "datetime64[s]"})
    loaded = mlprune.load(FIXTURE_DIRECTORY / f"version3_{name}.npz")
    model = mlprune.as_model(loaded)
    outputs = model.predict(X) if model.task == "regression" else model.predict_proba(X)
    np.testing.assert_allclose(outputs, expected[name], rtol=1e-9)
    if name == "classifier":
        assert loaded.classes_.tolist() == [dt.date(2020, 1, 1), dt.date(2021, 1, 1)]
    if name == "regressor":
        reason_codes = [verdict.diagnostic.code for verdict in loaded.result_.columns]
        assert reason_codes == expected["reason_codes"]
        assert [step.error for step in loaded.path_] == expected["path"]
        # Only the saved schema determines the dates and the numbers in this file.
        (tmp_path / "rows.csv").write_text(expected["csv"])
        np.testing.assert_allclose(model.predict(tmp_path / "rows.csv"), outputs, rtol=1e-9)


def test_version_2_model_infers_formats_from_each_file(tmp_path):
    model = mlprune.load(FIXTURE_DIRECTORY / "version2_regressor.npz")
    X = pd.DataFrame(read_expected_values(2)["rows"]).astype({"when": "datetime64[s]"})
    # A model with a schema would reject these dates, whose day and month could be swapped.
    X["when"] = pd.date_range("2020-02-01", periods=len(X))
    X.to_csv(tmp_path / "rows.csv", index=False, date_format="%d/%m/%Y")
    np.testing.assert_allclose(model.predict(tmp_path / "rows.csv"), model.predict(X), rtol=1e-9)


def test_version_1_model_does_not_divide_percentages(version_1_rows, tmp_path):
    model = mlprune.load(VERSION_1_REGRESSOR)
    X = version_1_rows.dropna()
    column = next(name for name in model.model_.columns if model.column_kinds_[name] == "numeric")
    csv_path = tmp_path / "percentages.csv"
    X.assign(**{column: X[column].map("{:.12f}%".format)}).to_csv(csv_path, index=False)
    np.testing.assert_allclose(model.predict(csv_path), model.predict(X), rtol=1e-7)


def test_failed_save_preserves_the_existing_file(model_path, monkeypatch):
    existing_network, _ = make_random_case(0)
    new_network, _ = make_random_case(1)
    mlprune.save(existing_network, model_path)

    def raise_disk_full(file_descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        mlprune.save(new_network, model_path)
    assert mlprune.load(model_path) == existing_network
    assert list(model_path.parent.iterdir()) == [model_path]


def test_file_of_another_format_is_rejected(model_path):
    model_path.write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="not an mlprune model"):
        mlprune.load(model_path)
    np.savez(model_path, weights=np.ones(3))
    with pytest.raises(ValueError, match="not an mlprune model"):
        mlprune.load(model_path.with_suffix(".npz"))


def test_file_of_a_newer_version_is_rejected(model_path):
    copy_with_modification(
        FIXTURE_DIRECTORY / "version1_network.npz",
        model_path,
        lambda description, arrays: description.update(version=99),
    )
    with pytest.raises(ValueError, match="version 99"):
        mlprune.load(model_path)


def test_oversized_array_header_is_rejected_before_allocation(model_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    with zipfile.ZipFile(model_path, "w") as archive, archive.open("description.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="declares a shape"):
        mlprune.load(model_path)


def test_random_bit_flips_and_truncation_are_reported(model_path, rng, version_1_rows):
    original_bytes = VERSION_1_REGRESSOR.read_bytes()
    outcomes = []
    for _ in range(150):
        content = bytearray(original_bytes)
        if rng.random() < 0.2:
            del content[rng.integers(len(content)) :]
        for byte_index in rng.integers(len(content), size=3):
            content[byte_index] ^= 1 << rng.integers(8)
        model_path.write_bytes(content)
        outcomes.append(check_load_outcome(model_path, version_1_rows))
    assert outcomes.count("loaded") < 30


@pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")
def test_random_inconsistent_content_is_reported(model_path, rng, version_1_rows):
    def corrupt_content(description, arrays):
        if rng.random() < 0.5:
            name = f"array{rng.integers(len(arrays) - 1)}"
            array = arrays.pop(name)
            replacements = [{}, {name: array[1:]}, {name: array[None]}, {name: array.astype(str)}]
            arrays.update(replacements[rng.integers(len(replacements))])
        else:
            entries = list(iter_json_entries(description["state"]))
            container, key = entries[rng.integers(len(entries))]
            invalid_values = [None, -7, {"tuple": []}, [], {"array": "array0"}]
            container[key] = invalid_values[rng.integers(len(invalid_values))]

    outcomes = []
    for _ in range(150):
        copy_with_modification(VERSION_1_REGRESSOR, model_path, corrupt_content)
        outcomes.append(check_load_outcome(model_path, version_1_rows))
    assert outcomes.count("loaded") < 50


@pytest.fixture
def knot_network(rng):
    network = add_random_knots(make_random_network((3, 4, 1), scaled=True), rng)
    return network.replace(input_names=["a", "a", "b"])


def test_knots_round_trip(knot_network, model_path):
    for value in (knot_network, mlprune.as_model(knot_network).completed()):
        mlprune.save(value, model_path)
        assert mlprune.load(model_path) == value


@pytest.mark.parametrize(
    "corrupt_array",
    [
        np.negative,
        np.ravel,
        np.nan_to_num,
        lambda array: array[1:],
        lambda array: array.astype(str),
    ],
)
def test_corrupt_knots_are_reported_by_field_name(corrupt_array, knot_network, model_path):
    def corrupt_content(description, arrays):
        name = description["value"]["fields"]["knot_positions"]["array"]
        arrays[name] = corrupt_array(arrays[name])

    mlprune.save(knot_network, model_path)
    copy_with_modification(model_path, model_path, corrupt_content)
    with pytest.raises(ValueError, match=r"is truncated or damaged: .*knot_positions"):
        mlprune.load(model_path)
