"""Least-squares compensation of a layer's weights when some of its nodes are removed."""

import numpy as np

from mlprune.network import Network
from mlprune.pruning._moments import ImplicitMoments, Moments


def compensate_weights(
    weights: np.ndarray, kept_nodes: np.ndarray, moments: Moments | ImplicitMoments
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and the bias shifts of a layer that takes only the sorted `kept_nodes`.

    A removed node is replaced by its least-squares reconstruction from the kept nodes, which is
    exact for a constant, duplicated or collinear node.
    """
    removed_nodes = np.delete(np.arange(len(weights)), kept_nodes)
    removed_weights = weights[removed_nodes].astype(np.float64)
    added_weights = moments.compute_reconstruction(kept_nodes, removed_nodes, removed_weights)
    removed_mean = moments.mean[removed_nodes] @ removed_weights
    bias_shifts = removed_mean - moments.mean[kept_nodes] @ added_weights
    return weights[kept_nodes] + added_weights, bias_shifts


def compensate_network(
    network: Network, layer: int, kept_nodes: np.ndarray, moments: Moments | ImplicitMoments
) -> Network:
    """Return `network` with only the sorted `kept_nodes` of `layer`. Layer 0 is the inputs."""
    weights = list(network.weights)
    biases = list(network.biases)
    new_weights, bias_shifts = compensate_weights(weights[layer], kept_nodes, moments)
    weights[layer] = new_weights.astype(network.dtype)
    biases[layer] = (biases[layer] + bias_shifts).astype(network.dtype)
    if layer == 0:
        network = network.select_inputs(kept_nodes)
    else:
        weights[layer - 1] = weights[layer - 1][:, kept_nodes]
        biases[layer - 1] = biases[layer - 1][kept_nodes]
    return network.replace(weights=weights, biases=biases)
