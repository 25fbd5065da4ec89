"""Tests of the singular values and the rank of hidden layers."""

import numpy as np
import pytest
from scipy.linalg import svdvals
from twins import assert_close, compute_reference_values, make_random_network

import mlprune


def compute_reference_singular_values(network, X, layer):
    """Compute the singular values of a layer's centered activations, padded to its width."""
    activations = compute_reference_values(network, X, layer)
    values = svdvals(activations - activations.mean(axis=0))
    return np.pad(values, (0, activations.shape[1] - len(values)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-11)])
@pytest.mark.parametrize("row_count", [1, 20, 5000])
@pytest.mark.parametrize(
    ("layer_sizes", "activation"),
    [((2, 90, 1), "tanh"), ((30, 17, 50, 2), "relu"), ((4, 33, 1), "identity")],
)
def test_all_singular_values_match_lapack(
    layer_sizes, activation, row_count, dtype, tolerance, rng
):
    network = make_random_network(layer_sizes, activation, dtype=dtype, scaled=True)
    X = rng.normal(size=(row_count, layer_sizes[0])).astype(dtype)
    for data in (X, np.array_split(X, 3)):
        results = mlprune.hidden_rank(network, data)
        assert len(results) == len(layer_sizes) - 2
        for result in results:
            expected = compute_reference_singular_values(network, X, result.layer)
            assert_close(result.singular_values, expected, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row_count", [100, 20_000])
def test_duplicate_and_constant_units_are_redundant(row_count, dtype, rng):
    network = make_random_network((8, 10, 1), dtype=dtype)
    weights = network.weights[0].copy()
    biases = network.biases[0].copy()
    # Unit 7 is the negation of unit 2, and unit 4 is constant.
    weights[:, 7] = -weights[:, 2]
    biases[7] = -biases[2]
    weights[:, 4] = 0
    network = network.replace(
        weights=[weights, network.weights[1]], biases=[biases, network.biases[1]]
    )
    (result,) = mlprune.hidden_rank(network, rng.normal(size=(row_count, 8)).astype(dtype))
    assert result.rank == 8
    assert result.redundant.tolist() in ([2, 4], [4, 7])


def test_network_without_hidden_layers_returns_empty_list():
    assert mlprune.hidden_rank(make_random_network((3, 2)), np.ones((5, 3))) == []
