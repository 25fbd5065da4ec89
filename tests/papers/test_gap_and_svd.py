"""Test the pruning methods "gap" (Zurada et al., 1997) and "svd" (Abid et al., 2002).

With `tolerance=None`, both run as published: they accept every step without validating it.
"""

import numpy as np
import pytest

import mlprune
from mlprune.pruning.papers._alternating_training import solve_output_layer

METHODS = ["gap", "svd"]
X = np.random.default_rng(0).uniform(-1, 1, (150, 6))
Y = np.sin(2 * X[:, 0]) + X[:, 1] - X[:, 2] + np.random.default_rng(1).normal(0, 0.05, len(X))


def build_regressor(method, widths=(8,), **options):
    options = {"cv": 2, "max_iter": 100, "random_state": 0, "n_jobs": 1, **options}
    return mlprune.PrunedMLPRegressor(widths, method=method, **options)


def build_redundant_network():
    """Build a 6-5-5-1 network with three unused inputs, and two duplicate units in each layer."""
    rng = np.random.default_rng(2)
    first_weights = np.vstack([np.eye(3) + rng.normal(0, 0.2, (3, 3)), np.zeros((3, 3))])
    second_weights = np.eye(5, 3) + rng.normal(0, 0.2, (5, 3))
    unit_indices = [0, 1, 2, 0, 1]
    return mlprune.Network(
        weights=[first_weights[:, unit_indices], second_weights[:, unit_indices], np.ones((5, 1))],
        biases=[np.zeros(5), np.zeros(5), np.zeros(1)],
        activations=["tanh", "tanh", "identity"],
    )


def test_gap_reverts_a_step_that_increases_the_error_unless_tolerance_is_none():
    y = X[:, 0] + 0.1 * X[:, 1:].sum(axis=1)
    validated_model = build_regressor("gap").fit(X, y)
    assert validated_model.get_support().all()
    codes = [diagnostic.code for diagnostic in validated_model.result_.diagnostics]
    assert "gap_cut_reverted" in codes
    unvalidated_model = build_regressor("gap", tolerance=None).fit(X, y)
    assert list(unvalidated_model.get_support(indices=True)) == [0]


def test_gap_respects_feature_groups_and_always_keep():
    model = build_regressor("gap", feature_groups=[[0, 3]], always_keep=[5]).fit(X, Y)
    assert list(model.get_support(indices=True)) == [0, 1, 2, 3, 5]


@pytest.mark.parametrize(("tolerance", "expected_width"), [(0.02, 2), (None, 1)])
def test_svd_keeps_an_important_low_variance_unit_only_if_validated(tolerance, expected_width):
    weights = [np.diag([1, 1e-3]), np.array([[1], [1e3]])]
    network = mlprune.Network(weights, [np.zeros(2), np.zeros(1)], ["tanh", "identity"])
    result = mlprune.prune(network, X[:, :2], method="svd", retrain=False, tolerance=tolerance)
    assert result.network.layer_sizes[1] == expected_width


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("tolerance", [0.02, None])
def test_exact_sizes_are_respected_with_two_hidden_layers(method, tolerance):
    model = build_regressor(
        method,
        widths=(8, 6),
        activation="tanh",
        tolerance=tolerance,
        n_features_to_select=4,
        feature_groups=[[0, 3]],
        n_units_to_keep=(5, 3),
    )
    model.fit(X, Y)
    assert model.network_.layer_sizes == (4, 5, 3, 1)
    assert list(model.get_support(indices=True)) == [0, 1, 2, 3]
    assert model.score(X, Y) > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_result_does_not_depend_on_the_thread_count(method):
    serial_model = build_regressor(method, n_jobs=1).fit(X, Y)
    parallel_model = build_regressor(method, n_jobs=2).fit(X, Y)
    assert serial_model.network_ == parallel_model.network_
    assert serial_model.score(X, Y) > 0.9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("class_count", "tolerance"), [(2, None), (3, 0.02)])
def test_classifier_predicts_accurate_probabilities(method, class_count, tolerance):
    class_boundaries = [-0.5, 0.5][: class_count - 1]
    labels = np.array(["a", "b", "c"])[np.digitize(Y, class_boundaries)]
    model = mlprune.PrunedMLPClassifier(
        (8,), method=method, tolerance=tolerance, cv=2, random_state=0
    )
    probabilities = model.fit(X, labels).predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    log_loss = -np.log(probabilities[labels[:, None] == model.classes_]).mean()
    assert log_loss < 0.3
    assert model.get_support()[:3].all()


@pytest.mark.parametrize(
    ("method", "expected_sizes"), [("gap", (3, 5, 5, 1)), ("svd", (6, 3, 3, 1))]
)
@pytest.mark.parametrize("retrain", [False, True])
@pytest.mark.parametrize("tolerance", [0.001, None])
def test_prune_removes_exactly_redundant_nodes(method, expected_sizes, retrain, tolerance):
    network = build_redundant_network()
    result = mlprune.prune(network, X, method=method, retrain=retrain, tolerance=tolerance)
    assert result.network.layer_sizes == expected_sizes
    outputs = result.network.predict(X[:, result.kept_inputs])
    np.testing.assert_allclose(outputs, network.predict(X), atol=1e-3 if retrain else 1e-7)


def test_output_layer_is_the_weighted_least_squares_solution():
    rng = np.random.default_rng(3)
    targets = rng.normal(size=(150, 2))
    repeat_counts = rng.integers(0, 3, (150, 2))
    solution = solve_output_layer(X, targets, cell_weights=repeat_counts.astype(float))
    for output in range(2):
        row_indices = np.repeat(np.arange(150), repeat_counts[:, output])
        design = np.column_stack([X[row_indices], np.ones(len(row_indices))])
        expected = np.linalg.solve(design.T @ design, design.T @ targets[row_indices, output])
        np.testing.assert_allclose(solution[output], expected)


@pytest.mark.parametrize("output_activation", ["identity", "tanh", "logistic"])
def test_train_by_svd_recovers_the_output_layer_without_gradient_steps(output_activation):
    initial_network = build_redundant_network().replace(
        activations=["tanh", "tanh", output_activation],
        input_scale=np.full(6, 2),
        output_offset=[3],
    )
    output_weights = np.linspace(-0.5, 0.5, 5)[:, None]
    target_network = initial_network.replace(weights=[*initial_network.weights[:2], output_weights])
    y = target_network.predict(X)
    result = mlprune.train_by_svd(initial_network, X, y, error_goal=1e-8)
    assert result.reached_goal
    assert result.n_iter == 0
    assert result.network.layer_sizes == (6, 3, 3, 1)
    np.testing.assert_allclose(result.network.predict(X), y, atol=1e-7)
