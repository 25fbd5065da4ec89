"""Solvers, stopping rules, streams and input validation of the estimators."""

import numpy as np
import pytest
from sklearn.metrics import root_mean_squared_error

from mlprune import MLPClassifier, MLPRegressor, PrunedMLPClassifier, PrunedMLPRegressor
from mlprune.preparation import _raw_data

X = np.random.default_rng(0).uniform(-2, 2, size=(600, 3))
Y = 100 + 20 * np.sin(X[:, 0]) * X[:, 1]


def fit_and_compute_rmse(model):
    return root_mean_squared_error(Y, model.fit(X, Y).predict(X))


@pytest.mark.parametrize(
    ("solver", "max_rmse"), [("adam", 2), ("sgd", 3), ("lbfgs", 0.2), ("lm", 0.05)]
)
def test_solver_fits_a_regression(solver, max_rmse):
    models = [MLPRegressor((16,), solver=solver, random_state=seed) for seed in range(3)]
    assert np.median([fit_and_compute_rmse(model) for model in models]) < max_rmse


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs", "lm"])
def test_solver_fits_a_classification(solver):
    labels = np.digitize(Y, [95, 105])
    model = MLPClassifier((16,), solver=solver, random_state=0).fit(X, labels)
    assert model.score(X, labels) > 0.9


def test_adam_learns_the_difference_of_nearly_collinear_columns():
    inputs = np.column_stack([X[:, 0], X[:, 0] + 1e-3 * X[:, 1], np.ones(len(X))])
    model = MLPRegressor(max_iter=100, random_state=0).fit(inputs, X[:, 1])
    assert model.score(inputs, X[:, 1]) > 0.95
    assert model.feature_importances_[2] == 0


def test_auto_solver_depends_on_network_size_and_loss():
    assert MLPRegressor((5,), max_iter=1).fit(X, Y).solver_ == "lm"
    assert MLPClassifier((5,), max_iter=1).fit(X, Y > 100).solver_ == "lbfgs"
    assert MLPRegressor(max_iter=1).fit(X, Y).solver_ == "adam"


@pytest.mark.parametrize("solver", ["adam", "lbfgs", "lm"])
def test_training_stops_at_error_goal_on_the_target_scale(solver):
    model = MLPRegressor((16,), solver=solver, error_goal=4, random_state=0)
    assert 1 < fit_and_compute_rmse(model) <= 4


def test_every_epoch_runs_without_early_stopping():
    networks = []
    iterations = []

    def record_iteration(iteration, network):
        iterations.append(iteration)
        networks.append(network)

    model = MLPRegressor(solver="adam", early_stopping=False, max_iter=7, callback=record_iteration)
    model.fit(X, Y)
    assert model.n_iter_ == 7
    assert len(model.loss_curve_) == 7
    assert iterations == list(range(1, 8))
    assert networks[-1] == model.network_


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("estimator_class", [MLPRegressor, PrunedMLPRegressor])
def test_fit_keeps_the_dtype_and_accepts_read_only_arrays(estimator_class, dtype):
    inputs = X.astype(dtype)
    inputs.flags.writeable = False
    targets = Y.copy()
    targets.flags.writeable = False
    model = estimator_class(max_iter=3).fit(inputs, targets)
    predictions = model.predict(inputs)
    assert model.network_.dtype == dtype
    assert predictions.dtype == dtype
    np.testing.assert_array_equal(model.network_.predict(model.encode(inputs))[:, 0], predictions)


def test_search_result_is_independent_of_the_thread_count():
    serial_model = PrunedMLPRegressor(max_iter=10, random_state=0, n_jobs=1).fit(X, Y)
    parallel_model = PrunedMLPRegressor(max_iter=10, random_state=0, n_jobs=3).fit(X, Y)
    assert serial_model.network_ == parallel_model.network_


@pytest.mark.parametrize("estimator_class", [MLPClassifier, PrunedMLPClassifier])
def test_stream_fit_uses_all_rows_and_classes(estimator_class, monkeypatch):
    monkeypatch.setattr(_raw_data, "MAX_SAMPLE_ROWS", 150)
    labels = np.where(X[:, 0] > 0, "up", "down").astype(object)
    labels[7] = "rare"
    chunks = list(zip(np.split(X, 6), np.split(labels, 6), strict=True))
    model = estimator_class(max_iter=30, random_state=1).fit(chunks)
    assert model.n_rows_ == 600
    assert model.classes_.tolist() == ["down", "rare", "up"]
    assert (model.predict(np.split(X, 3)) == labels).mean() > 0.95


@pytest.mark.parametrize(
    ("model", "inputs", "targets", "message"),
    [
        (MLPRegressor(), X[:0], Y[:0], "too few"),
        (MLPRegressor(), X, Y[:-1], "600 rows, but y has 599"),
        (MLPRegressor(), X, Y * 0, "constant"),
        (MLPRegressor(), X, np.where(Y > 100, np.nan, Y), "NaN"),
        (MLPRegressor(), np.where(X > 1.99, np.inf, X), Y, "infinity"),
        (MLPClassifier(), X, Y * 0, "one class"),
        (MLPClassifier(), X, Y, "continuous"),
        (MLPRegressor(solver="sgd", learning_rate_init=50), X, Y, "diverged"),
        (PrunedMLPRegressor(solver="sgd", learning_rate_init=50), X, Y, "diverged"),
        (MLPRegressor(solver="newton"), X, Y, "solver must be"),
        (MLPRegressor(activation="softmax"), X, Y, "softmax"),
        (MLPRegressor((0,)), X, Y, "hidden_layer_sizes"),
        (MLPRegressor((10**5, 10**5)), X, Y, "limit"),
        (PrunedMLPRegressor(cv=1), X, Y, "cv must be"),
        (PrunedMLPRegressor(), X * 0, Y, "constant"),
    ],
)
def test_invalid_input_is_rejected(model, inputs, targets, message):
    with pytest.raises(ValueError, match=message):
        model.fit(inputs, targets)
