"""Compare the Muon kernel, and the training of knots, with plain NumPy implementations."""

import numpy as np
import pytest
from twins import add_random_knots, assert_close, make_random_network

from mlprune.training import SolverConfig, TrainingArrays, train_network

STEP_COUNT = 4


def orthogonalize(matrix, step_count):
    """Apply the Newton-Schulz polynomial to the singular values of `matrix`."""
    left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
    singular_values /= np.sum(singular_values**4) ** 0.25
    for _ in range(step_count):
        singular_values = np.polyval([2.0315, 0, -4.775, 0, 3.4445, 0], singular_values)
    return left * singular_values @ right


def compute_gradients(layers, functions, X, y):
    """Return the gradients of a tanh network's layers, and of the increments of its functions."""
    nodes = [X.copy()]
    for index, (positions, values) in functions.items():
        nodes[0][:, index] = np.interp(X[:, index], positions, values)
    for layer in layers[:-1]:
        nodes.append(np.tanh(nodes[-1] @ layer[:-1] + layer[-1]))
    deltas = (nodes[-1] @ layers[-1][:-1] + layers[-1][-1] - y) / len(X)
    layer_gradients = []
    for depth in reversed(range(len(layers))):
        layer_gradients.insert(0, np.vstack([nodes[depth].T @ deltas, deltas.sum(axis=0)]))
        deltas = deltas @ layers[depth][:-1].T
        if depth > 0:
            deltas *= 1 - nodes[depth] ** 2
    increment_gradients = {}
    for index, (positions, _) in functions.items():
        ramps = np.clip((X[:, [index]] - positions[:-1]) / np.diff(positions), 0, 1)
        ramp_means = np.arange(len(positions) - 1, 0, -1) / len(positions)
        increment_gradients[index] = deltas[:, index] @ (ramps - ramp_means)
    return layer_gradients, increment_gradients


def train_reference(network, X, y, config):
    """Take full-batch steps, and return the layers with their biases, and the functions."""
    layers = [np.vstack(pair) for pair in zip(network.weights, network.biases, strict=True)]
    functions = {
        index: (network.knot_positions[index, :count], network.knot_values[index, :count])
        for index, count in enumerate(network.knot_counts)
        if count
    }
    first_moments = {}
    second_moments = {}

    def compute_adam_update(key, gradient, step):
        first_moments[key] = 0.9 * first_moments.get(key, 0) + 0.1 * gradient
        second_moments[key] = 0.99 * second_moments.get(key, 0) + 0.01 * gradient**2
        root_mean_square = np.sqrt(second_moments[key] / (1 - 0.99**step))
        return first_moments[key] / (1 - 0.9**step) / (root_mean_square + config.epsilon)

    def compute_muon_update(key, gradient):
        first_moments[key] = 0.9 * first_moments.get(key, 0) + gradient
        direction = orthogonalize(gradient + 0.9 * first_moments[key], step_count=3)
        return 0.3 * np.sqrt(max(gradient.shape)) * direction

    for step in range(1, STEP_COUNT + 1):
        layer_gradients, increment_gradients = compute_gradients(layers, functions, X, y)
        for depth, gradient in enumerate(layer_gradients):
            if config.solver == "muon" and depth < len(layers) - 1:
                update = compute_muon_update(("layer", depth), gradient)
            else:
                update = compute_adam_update(("layer", depth), gradient, step)
            update[:-1] += config.weight_decay * layers[depth][:-1]
            layers[depth] = layers[depth] - config.learning_rate * update
        for index, (positions, values) in functions.items():
            update = compute_adam_update(("knots", index), increment_gradients[index], step)
            update = config.knot_rate_factor * update + config.knot_decay * np.diff(values)
            sums = np.cumsum([0, *np.diff(values) - config.learning_rate * update])
            functions[index] = (positions, sums - sums.mean() + values.mean())
    return layers, functions


@pytest.mark.parametrize("solver", ["muon", "adam"])
@pytest.mark.parametrize("has_knots", [False, True])
@pytest.mark.parametrize("sizes", [(5, 3), (3, 40, 9, 2), (70, 13, 14, 1), (15, 16, 2), (4, 1, 1)])
def test_training_steps_match_numpy(sizes, has_knots, solver, rng):
    network = make_random_network(sizes)
    if has_knots:
        network = add_random_knots(network, rng)
    # These rows span two micro-batches.
    X = rng.normal(size=(700, sizes[0]))
    y = rng.normal(size=(700, sizes[-1])) + X[:, :1] ** 2
    config = SolverConfig(
        solver=solver,
        max_iter=STEP_COUNT,
        batch_size=len(X),
        learning_rate=0.02,
        schedule="constant",
        weight_decay=0.3,
        knot_rate_factor=0.5,
        knot_decay=0.7,
        orthogonalization_step_count=3,
    )
    trained = train_network(network, TrainingArrays(X, y), config, thread_budget=2).network
    layers, functions = train_reference(network, X, y, config)
    for weights, biases, expected in zip(trained.weights, trained.biases, layers, strict=True):
        assert_close(np.vstack([weights, biases]), expected, 1e-7)
    for index, (_, expected) in functions.items():
        assert_close(trained.knot_values[index, : len(expected)], expected, 1e-7)


def test_muon_with_knots_is_bit_identical_for_any_thread_count(rng):
    network = add_random_knots(make_random_network((23, 150, 70, 3), "relu"), rng)
    arrays = TrainingArrays(rng.normal(size=(3000, 23)), rng.normal(size=(3000, 3)))
    config = SolverConfig(solver="muon", max_iter=2, batch_size=1300)
    networks = {
        train_network(network, arrays.astype(np.float32), config, thread_budget=count).network
        for count in (1, 2, 3, 7)
    }
    assert len(networks) == 1
