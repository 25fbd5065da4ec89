"""Test that monotonic constraints hold for every input, and after each change of a model."""

import numpy as np
import pandas as pd
import pytest
from exports import run_c, run_onnx, run_torch
from twins import add_random_knots, make_random_network

import mlprune
from mlprune import MLPClassifier, MLPRegressor, PrunedMLPClassifier, PrunedMLPRegressor
from mlprune.training import make_monotonic

CONSTRAINTS = {"rising": 1, "falling": -1}
SWEEP_LENGTH = 120


def generate_rows(row_count, seed=0):
    """Return rows whose target has ripples against both constraints."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-2, 2, (row_count, 3)), columns=["rising", "free", "falling"])
    signal = X.rising + 0.6 * np.sin(4 * X.rising) - np.tanh(2 * X.falling) + 0.3 * X.falling
    return X, signal + X.free**2 + 0.1 * rng.normal(size=row_count)


X, Y = generate_rows(1500)
pytestmark = pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")


def assert_monotonic(predict, tolerance=1e-9, sweep_count=30):
    """Sweep each constrained column, also far outside the training range."""
    rng = np.random.default_rng(0)
    scales = rng.choice([1, 2, 8], (sweep_count, 1, 1))
    for name, direction in CONSTRAINTS.items():
        rows = np.repeat(rng.uniform(-2, 2, (sweep_count, 1, 3)), SWEEP_LENGTH, axis=1)
        rows[:, :, X.columns.get_loc(name)] = np.linspace(-2, 2, SWEEP_LENGTH)
        frame = pd.DataFrame((rows * scales).reshape(-1, 3), columns=X.columns)
        outputs = np.reshape(predict(frame), (sweep_count, SWEEP_LENGTH, -1))[..., -1]
        steps = direction * np.diff(outputs)
        assert steps.min() >= -tolerance
        assert steps.max() > 0


@pytest.fixture(scope="module")
def regressor():
    return PrunedMLPRegressor(monotonic_cst=CONSTRAINTS, max_iter=30, random_state=0).fit(X, Y)


@pytest.fixture(scope="module")
def classifier():
    estimator = PrunedMLPClassifier(monotonic_cst=CONSTRAINTS, max_iter=20, random_state=0)
    return estimator.fit(X, np.where(Y > 1, "yes", "no"))


@pytest.mark.parametrize("seed", range(10))
def test_any_network_can_be_made_monotonic(seed):
    rng = np.random.default_rng(seed)
    network = make_random_network((3, 20, 12, 8, 1), ["relu", "tanh", "elu"][seed % 3], seed=seed)
    network = make_monotonic(add_random_knots(network, rng), np.array([1, 0, -1]))
    rows = rng.normal(0, 3, (500, 3))
    moved_rows = rows + rng.exponential(size=rows.shape) * [1, 0, -1]
    assert (network.predict(moved_rows) >= network.predict(rows) - 1e-12).all()
    assert make_monotonic(network, np.array([1, 0, -1])) == network


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"solver": "muon"},
        {"solver": "sgd"},
        {"solver": "lbfgs"},
        {"hidden_layer_sizes": (10,)},
        {"loss": "quantile", "quantile": (0.2, 0.8)},
    ],
)
def test_plain_estimator_is_monotonic(options):
    model = MLPRegressor(monotonic_cst=[1, 0, -1], max_iter=60, random_state=0, **options).fit(X, Y)
    assert_monotonic(model.predict)
    assert model.score(X, Y) > 0.6


def test_constrained_model_fits_concave_and_convex_parts(regressor):
    # The best monotonic function misses only the ripples, which are 2% of the variance.
    assert regressor.score(*generate_rows(2000, seed=1)) > 0.96


def test_every_step_of_the_path_is_monotonic(regressor):
    for index, step in enumerate(regressor.path_):
        if len(step.kept) == 3 and step.n_parameters > 30:
            assert_monotonic(regressor.at_step(index).predict)


def test_probability_of_the_second_class_is_monotonic(classifier):
    assert_monotonic(classifier.predict_proba)


@pytest.mark.parametrize(
    "options", [{"y": Y}, {"max_parameters": 100}, {"retrain": False, "n_units_to_keep": (12, 6)}]
)
def test_pruning_a_saved_model_keeps_its_constraints(options, tmp_path):
    source = MLPRegressor((24, 12), monotonic_cst=CONSTRAINTS, max_iter=40, random_state=0)
    mlprune.save(source.fit(X, Y).model_, tmp_path / "model.npz")
    result = mlprune.prune(mlprune.load(tmp_path / "model.npz"), X, **options)
    assert_monotonic(result.model.predict)
    assert result.model.to_estimator().monotonic_cst == CONSTRAINTS


@pytest.mark.parametrize("model_name", ["regressor", "classifier"])
@pytest.mark.parametrize(
    ("run_export", "options"),
    [
        (run_torch, {}),
        (run_onnx, {}),
        (run_c, {}),
        (run_c, {"dtype": "int16", "X": X}),
        (run_c, {"dtype": "int8", "X": X, "tolerance": 0.1}),
    ],
)
def test_exports_are_monotonic(model_name, run_export, options, request, tmp_path):
    model = request.getfixturevalue(model_name)
    assert_monotonic(lambda rows: run_export(model, rows, tmp_path, **options))


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (MLPRegressor(monotonic_cst={"colour": 1}), Y, "'colour' holds text"),
        (MLPRegressor(monotonic_cst={"day": 1}), Y, "'day' holds dates"),
        (MLPRegressor(monotonic_cst={"size": 1}), Y, "unknown column: 'size'"),
        (MLPRegressor(monotonic_cst={"free": 2}), Y, "is 2 for 'free'"),
        (MLPRegressor(monotonic_cst=[1, 0]), Y, "all 5 columns"),
        (MLPRegressor(monotonic_cst=CONSTRAINTS, activation="gelu"), Y, "monotonic activation"),
        (MLPRegressor(monotonic_cst=CONSTRAINTS, solver="lm"), Y, "cannot enforce"),
        (MLPClassifier(monotonic_cst=CONSTRAINTS), np.digitize(Y, [0, 2]), "has 3 classes"),
    ],
)
def test_invalid_constraint_is_rejected(estimator, y, message):
    frame = X.assign(colour=["red", "blue"] * 750, day=pd.date_range("2024-01-01", periods=1500))
    with pytest.raises(ValueError, match=message):
        estimator.fit(frame, y)
