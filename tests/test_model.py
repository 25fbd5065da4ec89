"""A model's predictions are preserved by importing, pruning, saving and exporting."""

import io
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from exports import EXPORT_RUNNERS
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sources import SOURCES, fit_source, make_shop_data
from twins import add_random_knots, compute_reference_values, make_random_network

import mlprune
from mlprune.cli import main
from mlprune.preparation import prepare_data

pytestmark = pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")


def import_source(source_name):
    source, _, _ = fit_source(source_name)
    return mlprune.as_model(source)


def predict_outputs(predictor, X):
    """Return the class probabilities or the regression targets, with one column for each."""
    if isinstance(predictor, mlprune.Model):
        has_probabilities = predictor.task == "classification"
    else:
        has_probabilities = hasattr(predictor, "classes_")
    outputs = predictor.predict_proba(X) if has_probabilities else predictor.predict(X)
    return outputs.reshape(len(X), -1)


def assert_same_predictions(predictor, reference, X):
    model = mlprune.as_model(predictor)
    tolerance = 1e-4 if model.network.dtype == np.float32 else 1e-8
    assert_allclose(
        predict_outputs(predictor, X), predict_outputs(reference, X), rtol=tolerance, atol=tolerance
    )
    if model.task == "classification":
        labels = predictor.predict(X)
        expected_labels = reference.predict(X)
        assert_array_equal(labels, expected_labels)
        assert labels.dtype.kind == expected_labels.dtype.kind


@pytest.fixture(scope="module", params=list(itertools.product(SOURCES, (False, True))), ids=str)
def model_case(request):
    """A fitted source or its pruning result, the corresponding `Model`, and new rows."""
    source_name, is_pruned = request.param
    source, X, y = fit_source(source_name)
    model_like = mlprune.prune(source, X, y, retrain=False) if is_pruned else source
    X_new, _ = make_shop_data(1, 120)
    return model_like, mlprune.as_model(model_like), X_new


@pytest.mark.parametrize("source_name", SOURCES)
def test_imported_model_matches_source_predictions(source_name):
    source, _, _ = fit_source(source_name)
    X, _ = make_shop_data(1)
    # Predicting puts a skorch net in evaluation mode, which changes its pickle.
    source.predict(X)
    original_pickle = pickle.dumps(source)
    model = mlprune.as_model(source)
    assert pickle.dumps(source) == original_pickle
    assert_same_predictions(model, source, X)
    assert_same_predictions(model.to_estimator(), source, X)
    assert model.to_estimator().predict(X).shape == source.predict(X).shape
    assert_array_equal(model.predict(X[model.columns[::-1]]), model.predict(X))


@pytest.mark.parametrize("source_name", SOURCES)
@pytest.mark.parametrize("retrain", [False, True])
def test_reported_errors_match_model_predictions(source_name, retrain):
    source, X, y = fit_source(source_name)
    X_validation, _ = make_shop_data(1)
    y_validation = source.predict(X_validation)
    result = mlprune.prune(
        source, X, y, validation_data=(X_validation, y_validation), retrain=retrain
    )
    assert [verdict.name for verdict in result.columns] == list(X.columns)
    assert result.model.columns == [verdict.name for verdict in result.columns if verdict.kept]
    for score_name, model in (("pruned", result.model), ("unpruned", result.model_at(0))):
        score = result.evaluation.scores[score_name]
        predictions = model.predict(X_validation).reshape(y_validation.shape)
        if result.task == "classification":
            error_rate = np.mean(predictions != y_validation)
            assert score.error_rate == pytest.approx(error_rate, abs=0.004)
        else:
            rmse = np.sqrt(np.mean((predictions - y_validation) ** 2, axis=0))
            assert_allclose(score.rmse, rmse, rtol=1e-3, atol=1e-4)


def test_save_and_load_round_trip_preserves_model(model_case, tmp_path):
    model_like, model, X = model_case
    path = tmp_path / "model.npz"
    for saved_object in (model_like, model, model.to_estimator()):
        mlprune.save(saved_object, path)
        loaded_model = mlprune.as_model(mlprune.load(path))
        assert_same_predictions(model, loaded_model, X)
    assert loaded_model == model
    assert pickle.loads(pickle.dumps(model)) == model


@pytest.mark.parametrize("run_export", EXPORT_RUNNERS)
def test_export_matches_model_on_raw_columns(model_case, run_export, tmp_path):
    model_like, model, X = model_case
    unread_columns = [
        X.columns[feature.column_index]
        for feature in model.encoding.inputs
        if not feature.is_column_read
    ]
    X = X.assign(**dict.fromkeys(unread_columns, 0.0))
    tolerance = 1e-4 if model.network.dtype == np.float32 else 1e-9
    expected = predict_outputs(model, X)[:, -model.network.n_outputs :]
    assert_allclose(run_export(model_like, X, tmp_path), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("model_path", ["model.npz", "model.onnx"])
def test_command_line_predictions_match_model(model_case, model_path, tmp_path, monkeypatch, capfd):
    model_like, model, X = model_case
    monkeypatch.chdir(tmp_path)
    X.to_csv("rows.csv", index=False)
    mlprune.save(model_like, "model.npz")
    assert main(["export", "model.npz", "--out", "model.onnx"]) == 0
    assert main(["predict", model_path, "rows.csv"]) == 0
    predictions = pd.read_csv(io.StringIO(capfd.readouterr().out)).to_numpy()
    expected = model.predict(X).reshape(len(X), -1)
    if model.task == "classification":
        assert_array_equal(predictions, expected)
    else:
        assert_allclose(predictions, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("run_export", EXPORT_RUNNERS)
@pytest.mark.parametrize("source_name", ["usual", "infrequent levels", "ordinal", "ours"])
def test_export_matches_model_on_unknown_levels_and_empty_rows(source_name, run_export, tmp_path):
    model = import_source(source_name)
    X, _ = make_shop_data(1, 4)
    X = X.astype({"open": float})
    X.loc[0, "site"] = "moon"
    X.loc[1, "floor"] = 3
    X.loc[3, "size"] = 50
    if source_name == "ours":
        X.loc[2, X.columns] = np.nan
        expected_nan_count = 1
    else:
        # The scikit-learn pipelines do not impute this column.
        X.loc[2, X.columns.difference(["income"])] = np.nan
        expected_nan_count = 0
    expected = model.predict(X)
    assert np.isnan(expected).sum() == expected_nan_count
    assert_allclose(run_export(model, X, tmp_path)[:, 0], expected, rtol=1e-9)


@pytest.mark.parametrize("run_export", EXPORT_RUNNERS)
def test_value_rejected_by_source_raises_in_model_and_is_nan_in_export(run_export, tmp_path):
    model = import_source("dropped levels")
    for column_name, value, description in (
        ("site", "moon", "unknown level 'moon'"),
        ("floor", 3, "unknown level '3'"),
        ("income", np.nan, "NaN"),
        ("income", -1, "-1, which its log"),
        ("income", -5, "-5, which its log"),
    ):
        X, _ = make_shop_data(1, 3)
        X.loc[1, column_name] = value
        with pytest.raises(ValueError, match=f"{description}.* index 1, column '{column_name}'"):
            model.predict(X)
        outputs = run_export(model, X, tmp_path)
        assert np.isnan(outputs[:, 0]).tolist() == [False, True, False]


def test_estimator_from_model_supports_scoring_and_refitting():
    source, X, y = fit_source("usual, words")
    estimator = mlprune.prune(source, X, y).model.to_estimator()
    assert is_classifier(estimator)
    assert list(estimator.feature_names_in_) == list(X.columns)
    assert estimator.score(X, y) > 0.9
    assert list(estimator.classes_) == ["low", "mid", "top"]
    refitted_estimator = clone(estimator).fit(X, y)
    assert refitted_estimator.network_.layer_sizes[1:] == estimator.network_.layer_sizes[1:]


def test_unnamed_columns_are_identified_by_index(rng):
    X = rng.normal(size=(200, 4))
    network = mlprune.Network([[[0.0], [2], [0], [1]]], [[0.0]], ["identity"])
    model = mlprune.prune(network, X, retrain=False).model
    assert model.columns == [1, 3]
    assert model.n_parameters == 3
    assert model.classes is None
    assert_allclose(model.predict(X), X @ [0, 2, 0, 1])
    assert_array_equal(model.predict(X[:, model.columns]), model.predict(X))
    with pytest.raises(ValueError, match="no probabilities"):
        model.predict_proba(X)


def test_target_encoding_values_count_as_parameters():
    one_hot_model = import_source("usual")
    assert one_hot_model.n_parameters == one_hot_model.network.n_parameters

    target_encoded_model = import_source("target encoder")
    level_value_count = 3 * (4 + 3 + 2)
    expected_count = target_encoded_model.network.n_parameters + level_value_count
    assert target_encoded_model.n_parameters == expected_count


def test_with_layers_takes_repeated_inputs_and_the_knots_of_the_layers(rng):
    source_network = add_random_knots(make_random_network((3, 2, 1), scaled=True), rng)
    source = mlprune.as_model(source_network)
    input_indices = np.array([0, 0, 2, 2])
    plain_layers = make_random_network((4, 5, 1))
    X = rng.normal(size=(20, 3))
    scaled_inputs = (X - source_network.input_offset) / source_network.input_scale
    for layers in (plain_layers, add_random_knots(plain_layers, rng)):
        outputs = compute_reference_values(layers, scaled_inputs[:, input_indices])
        expected = outputs * source_network.output_scale + source_network.output_offset
        assert_allclose(source.with_layers(layers, input_indices).predict(X), expected[:, 0])


def test_a_repeated_input_is_imputed_with_one_value(rng):
    network = add_random_knots(make_random_network((3, 4, 1), scaled=True), rng)
    model = mlprune.as_model(network.replace(input_names=["a", "a", "b"])).completed()
    assert model.columns == ["a", "b"]
    fill = network.input_offset[0]
    assert_allclose(model.encode([[np.nan, 2]]), [[fill, fill, 2]])


@pytest.mark.parametrize("sign", [1, -1])
def test_standardization_preserves_a_function_with_knots(sign, rng):
    network = add_random_knots(make_random_network((8, 4, 1), scaled=True), rng)
    network = network.replace(input_scale=sign * np.abs(network.input_scale))
    X = rng.normal(0.5, 3, size=(100, 8))
    X[:, 0] = 0.3
    source = mlprune.as_model(network)
    dataset = prepare_data(X, None, task="regression", seed=0, source_model=source).dataset
    assert_allclose(dataset.model.network.input_offset, X.mean(axis=0))
    assert_allclose(dataset.model.predict(X), compute_reference_values(network, X)[:, 0])
