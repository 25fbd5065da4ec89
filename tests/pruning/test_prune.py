"""Test `mlprune.prune` on trained models."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import qr
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from twins import assert_close, compute_reference_values, make_random_network

import mlprune
from mlprune.preparation import _raw_data

TRAINING_ROW_COUNT = 1600


@pytest.fixture(scope="module")
def regression_case():
    """Return a network trained on the first rows of X and y. Only columns 0, 1 and 3 affect y."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2400, 6)) * [1, 10, 100, 1, 1, 1] + [0, 5, 1e4, 0, 0, 0]
    y = 50 + 10 * (np.sin(X[:, 0]) + X[:, 3] * X[:, 1] / 10) + rng.normal(size=len(X))
    model = mlprune.MLPRegressor((48,), "relu", solver="adam", max_iter=40, random_state=0)
    model.fit(X[:TRAINING_ROW_COUNT], y[:TRAINING_ROW_COUNT])
    return model.network_, X, y


def compute_rmse(network, X, y):
    return np.sqrt(np.mean((network.predict(X).ravel() - y) ** 2))


def compute_pruned_rmse(result, X, y):
    return compute_rmse(result.network, X[:, result.kept_inputs], y)


def test_pruned_network_is_smaller_and_as_accurate_on_validation_data(regression_case):
    network, X, y = regression_case
    X_train, X_validation = np.split(X, [TRAINING_ROW_COUNT])
    y_train, y_validation = np.split(y, [TRAINING_ROW_COUNT])
    result = mlprune.prune(network, X_train, y_train, validation_data=(X_validation, y_validation))
    unpruned_rmse = compute_rmse(network, X_validation, y_validation)
    pruned_rmse = compute_pruned_rmse(result, X_validation, y_validation)
    assert result.kept_inputs.tolist() == [0, 1, 3]
    assert result.network.n_parameters < network.n_parameters / 2
    assert pruned_rmse <= 1.025 * unpruned_rmse
    scores = result.evaluation.scores
    assert scores["unpruned"].rmse == pytest.approx([unpruned_rmse], rel=1e-4)
    assert scores["pruned"].rmse == pytest.approx([pruned_rmse], rel=1e-4)
    assert scores["unpruned"].n_parameters == network.n_parameters


def test_evaluation_without_validation_data_reports_seen_rows(regression_case):
    network, X, y = regression_case
    assert mlprune.prune(network, X, y, retrain=False).evaluation.rows == "seen"


@pytest.mark.parametrize("retrain", [False, True])
@pytest.mark.parametrize("tolerance", [0.03, 0.15])
def test_tolerance_bounds_the_output_change_without_y(regression_case, tolerance, retrain):
    network, X, _ = regression_case
    outputs = network.predict(X).ravel()
    result = mlprune.prune(network, X, tolerance=tolerance, retrain=retrain)
    assert compute_pruned_rmse(result, X, outputs) <= tolerance * outputs.std() * 1.01
    assert result.network.n_parameters < network.n_parameters


def test_exactly_redundant_nodes_are_removed_without_changing_the_outputs(rng):
    minimal_network = make_random_network((5, 4, 2), scaled=True)
    hidden_weights, output_weights = minimal_network.weights
    hidden_biases, output_biases = minimal_network.biases
    split_output_weights = np.vstack([0.3 * output_weights, 0.7 * output_weights])
    network = minimal_network.replace(
        weights=[np.tile(hidden_weights, 2), split_output_weights],
        biases=[np.tile(hidden_biases, 2), output_biases],
    )
    X = rng.normal(size=(500, 5))
    X[:, 2] = 7
    X[:, 4] = X[:, 0] - X[:, 1]
    result = mlprune.prune(network, X, retrain=False, tolerance=0)
    assert result.network.layer_sizes == (3, 4, 2)
    assert_close(
        result.network.predict(X[:, result.kept_inputs]), compute_reference_values(network, X), 1e-8
    )
    reasons = sorted(verdict.reason for verdict in result.columns)
    assert reasons == ["carried", "constant", "kept", "kept", "kept"]


def test_unit_selection_without_retraining_is_more_accurate_than_pivoted_qr(regression_case):
    network, X, _ = regression_case
    result = mlprune.prune(network, X, retrain=False, n_units_to_keep=[12], n_features_to_select=6)
    activations = compute_reference_values(network, X, 1)
    outputs = network.predict(X).ravel()
    _, pivots = qr(activations - activations.mean(axis=0), mode="r", pivoting=True)
    design = np.column_stack([activations[:, pivots[:12]], np.ones(len(X))])
    qr_rmse = np.std(outputs - design @ np.linalg.lstsq(design, outputs, rcond=None)[0])
    assert result.network.layer_sizes == (6, 12, 1)
    assert compute_pruned_rmse(result, X, outputs) < 0.8 * qr_rmse

    # Each kept unit has the same activations as some unit of the original network.
    kept_activations = compute_reference_values(result.network, X, 1)
    distances = np.abs(kept_activations[:50, :, None] - activations[:50, None, :]).max(axis=0)
    assert distances.min(axis=1).max() < 1e-9


def test_feature_groups_always_keep_and_exact_sizes_are_respected(regression_case):
    network, X, y = regression_case
    options = {"feature_groups": [[1, 4]], "always_keep": [5], "n_units_to_keep": [9]}
    result = mlprune.prune(network, X, y, **options)
    assert result.kept_inputs.tolist() == [0, 1, 3, 4, 5]
    result = mlprune.prune(network, X, y, n_features_to_select=4, **options)
    assert result.kept_inputs.tolist() == [1, 3, 4, 5]
    assert result.network.layer_sizes == (4, 9, 1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_pipeline_is_pruned_on_raw_columns_and_is_not_modified(rng):
    X = pd.DataFrame(rng.normal(100, 20, size=(900, 4)), columns=list("abcd"))
    y = np.array(["low", "mid", "top"])[np.digitize(X.b + X.d, [185, 215])]
    classifier = MLPClassifier((20,), max_iter=60, learning_rate_init=0.02, random_state=0)
    pipeline = make_pipeline(StandardScaler(), classifier).fit(X, y)
    original_weights = copy.deepcopy(classifier.coefs_)
    X_reordered = X[list("dcba")]
    result = mlprune.prune(pipeline, X_reordered, y)
    assert result.network.input_names == ("b", "d")
    outputs = result.network.predict(X_reordered.to_numpy()[:, result.kept_inputs])
    predicted_labels = pipeline.classes_[outputs.argmax(axis=1)]
    assert (predicted_labels == y).mean() > 0.97
    for actual, expected in zip(classifier.coefs_, original_weights, strict=True):
        assert np.array_equal(actual, expected)


def test_pruned_torch_classifier_outputs_logits(rng):
    X = rng.normal(size=(800, 4)).astype(np.float32)
    y = np.count_nonzero(X[:, [0, 2]] > 0, axis=1)
    network = mlprune.MLPClassifier((16,), solver="adam", random_state=0).fit(X, y).network_
    module = mlprune.to_torch(network.replace(activations=["tanh", "identity"]))
    result = mlprune.prune(module, torch.from_numpy(X), torch.from_numpy(y))
    assert result.task == "classification"
    assert result.network.activations[-1] == "identity"
    assert result.kept_inputs.tolist() == [0, 2]
    assert result.network.dtype == np.float32


def test_stream_is_searched_on_a_sample_and_evaluated_on_all_rows(regression_case, monkeypatch):
    network, X, y = regression_case
    monkeypatch.setattr(_raw_data, "MAX_SAMPLE_ROWS", 700)
    chunks = list(zip(np.split(X, 4), np.split(y, 4), strict=True))
    result = mlprune.prune(network, chunks)
    assert result.evaluation.n_rows == len(X)
    expected_rmse = compute_pruned_rmse(result, X, y)
    assert result.evaluation.scores["pruned"].rmse == pytest.approx([expected_rmse], rel=1e-4)


def test_column_that_matters_only_outside_the_sample_is_kept(monkeypatch, rng):
    monkeypatch.setattr(_raw_data, "MAX_SAMPLE_ROWS", 200)
    network = mlprune.Network([np.ones((2, 1))], [np.zeros(1)], ["identity"])
    X = np.column_stack([rng.normal(size=20_000), np.zeros(20_000)])
    X[12_345, 1] = 500
    result = mlprune.prune(network, np.split(X, 4), retrain=False)
    assert result.kept_inputs.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_units_to_keep": [3, 3]}, "one entry for each"),
        ({"n_units_to_keep": [99]}, "at most 48"),
        ({"n_features_to_select": 7}, "n_features_to_select"),
        ({"always_keep": ["age"]}, "unknown column: 'age'"),
        ({"tolerance": -1}, "tolerance"),
        ({"method": "magic"}, "method"),
        ({"feature_groups": [[0, 1, 2], [3, 4, 5]], "n_features_to_select": 2}, "cannot be met"),
    ],
)
def test_invalid_options_raise_value_error(regression_case, options, message):
    network, X, y = regression_case
    with pytest.raises(ValueError, match=message):
        mlprune.prune(network, X, y, **options)


def test_missing_input_scaling_raises_value_error(regression_case):
    network, X, y = regression_case
    unscaled_network = network.replace(input_offset=None, input_scale=None)
    with pytest.raises(ValueError, match=r"worse than predicting the mean.*unscaled"):
        mlprune.prune(unscaled_network, X, y)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_overfitted_model_is_pruned_and_generalizes_better(rng):
    X = rng.normal(size=(2300, 8))
    y = X[:, 0] + X[:, 1] + rng.normal(size=2300)
    X_train, X_test = np.split(X, [300])
    y_train, y_test = np.split(y, [300])
    source = MLPRegressor(hidden_layer_sizes=(48, 24), solver="lbfgs", random_state=0)
    source.fit(X_train, y_train)
    result = mlprune.prune(source, X_train, y_train)
    assert result.network.n_parameters < 300
    assert result.diagnostics[0].code == "rows_memorized"
    assert compute_pruned_rmse(result, X_test, y_test) < 1.1
    assert np.std(source.predict(X_test) - y_test) > 1.1


def test_pruning_on_few_rows_preserves_the_accuracy_of_a_model_trained_on_many(rng):
    X = rng.uniform(-1, 1, size=(6000, 4))
    y = X[:, 0] + np.sin(5 * X[:, 1] + 4 * X[:, 2] - 4 * X[:, 3])
    source = mlprune.MLPRegressor((24,), solver="lm", max_iter=60, random_state=0).fit(X, y)
    result = mlprune.prune(source, X[:60], y[:60])
    source_error = np.std(source.predict(X) - y)
    assert compute_pruned_rmse(result, X, y) < 1.2 * source_error + 0.01


@pytest.mark.parametrize("has_attribute", [True, False])
def test_class_weights_of_the_source_are_kept(has_attribute, rng):
    X = rng.normal(size=(2000, 3))
    y = (2 * X[:, 1] + rng.logistic(size=2000) > 3.5).astype(int)
    source = mlprune.MLPClassifier((8,), class_weight="balanced", random_state=0).fit(X, y)
    result = mlprune.prune(source if has_attribute else source.model_, X, y, random_state=0)
    positives = X[y == 1]
    assert result.model.predict(positives).mean() > source.predict(positives).mean() - 0.08
    codes = [diagnostic.code for diagnostic in result.diagnostics]
    assert ("class_weights_inferred" in codes) != has_attribute


def test_slightly_overfitted_model_loses_its_noise_columns_on_its_training_rows(rng):
    X = rng.normal(size=(6000, 8))
    y = X[:, 0] + rng.normal(size=6000)
    source = MLPRegressor(hidden_layer_sizes=(32,), tol=1e-3, random_state=0).fit(
        X[:1000], y[:1000]
    )
    result = mlprune.prune(source, X[:1000], y[:1000])
    assert len(result.model.columns) <= 2
    source_error = np.std(source.predict(X[1000:]) - y[1000:])
    assert compute_pruned_rmse(result, X[1000:], y[1000:]) < source_error
