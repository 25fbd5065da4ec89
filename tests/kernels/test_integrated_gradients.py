"""These tests compare integrated gradients with a numerical integral of autograd's Jacobian."""

import numpy as np
import pytest
from twins import (
    HIDDEN_ACTIVATIONS,
    assert_close,
    compute_reference_jacobian,
    compute_reference_values,
    make_random_case,
    make_random_network,
)

import mlprune


def compute_attributions(network, X, background, **options):
    return mlprune.attributions(network, X, background, task="regression", **options)


def integrate_jacobian(network, X, background, point_count=400):
    """Return the integrated gradients by the midpoint rule, averaged over `background`."""
    input_count = X.shape[1]
    displacements = X[:, None] - background
    fractions = (np.arange(point_count) + 0.5) / point_count
    points = background + displacements * fractions.reshape(-1, 1, 1, 1)
    jacobians = compute_reference_jacobian(network, points.reshape(-1, input_count))
    # The axes are (point, row, background row, output, input).
    jacobians = jacobians.reshape(*points.shape[:3], -1, input_count)
    return (jacobians.mean(0) * displacements[:, :, None]).mean(1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(20))
def test_attributions_sum_to_the_output_for_any_step_count(seed, dtype):
    network, X = make_random_case(seed, dtype)
    background = np.vstack([X[:1], np.random.default_rng(1).normal(size=(2, X.shape[1]))])
    result = compute_attributions(network, X, background.astype(dtype), n_steps=1 + seed % 3)
    tolerance = 1e-4 if dtype == np.float32 else 1e-9
    assert_close(result.base, compute_reference_values(network, background).mean(0), tolerance)
    assert_close(
        result.values.sum(2) + result.base, compute_reference_values(network, X), tolerance
    )


@pytest.mark.parametrize("hidden", HIDDEN_ACTIVATIONS)
@pytest.mark.parametrize(
    ("sizes", "output"),
    [((5, 9, 2), "identity"), ((5, 12, 7, 3), "softmax"), ((5, 8, 8, 8, 2), "logistic")],
)
def test_attributions_match_the_path_integral(hidden, sizes, output, rng):
    network = make_random_network(sizes, hidden, output, scaled=output == "identity")
    X = rng.normal(size=(6, 5))
    background = rng.normal(size=(3, 5))
    actual = compute_attributions(network, X, background).values
    assert_close(actual, integrate_jacobian(network, X, background), 5e-3)


def test_attributions_are_independent_of_thread_count_and_chunking(rng):
    network = make_random_network((7, 30, 20, 2), "relu")
    X = rng.normal(size=(1000, 7))
    expected = mlprune.attributions(network, X, X[:9], n_steps=4, n_jobs=1).values
    chunks = iter(np.array_split(X, 3))
    actual = mlprune.attributions(network, chunks, X[:9], n_steps=4, n_jobs=3).values
    assert (actual == expected).all()
