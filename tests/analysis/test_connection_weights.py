"""Tests of the Olden and Garson connection-weight rankings."""

import numpy as np
import pytest
from twins import make_random_network

import mlprune


def test_olden_scores_equal_weight_product():
    network = make_random_network((4, 6, 2))
    hidden_weights, output_weights = network.weights
    result = mlprune.connection_weights(network)
    assert np.allclose(result.matrix, (hidden_weights @ output_weights).T)


def test_garson_scores_match_formula():
    network = make_random_network((4, 6, 2))
    hidden_weights, output_weights = network.weights
    scores = sum(
        np.outer(abs(outgoing), abs(incoming) / abs(incoming).sum())
        for incoming, outgoing in zip(hidden_weights.T, output_weights, strict=True)
    )
    result = mlprune.connection_weights(network, "garson")
    assert np.allclose(result.matrix, scores / scores.sum(axis=1, keepdims=True))


def test_scores_are_pooled_by_raw_column(sales_estimator):
    result = mlprune.connection_weights(sales_estimator, "garson")
    assert list(result.input_names) == sales_estimator.model_.columns
    assert result.matrix.sum() == pytest.approx(1)
