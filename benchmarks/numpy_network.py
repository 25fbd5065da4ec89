"""Evaluate a ReLU or tanh network with linear outputs in plain NumPy."""

import numpy as np

from mlprune import Network


def compute_activations(
    network: Network, X: np.ndarray, layer_count: int | None = None
) -> list[np.ndarray]:
    """Return `X`, followed by the activations of the first `layer_count` layers (default: all)."""
    activations = [X]
    layers = zip(network.weights, network.biases, network.activations, strict=True)
    for weight, bias, activation_name in list(layers)[:layer_count]:
        values = activations[-1] @ weight
        values += bias
        if activation_name == "relu":
            np.maximum(values, 0, out=values)
        elif activation_name == "tanh":
            np.tanh(values, out=values)
        activations.append(values)
    return activations
