"""Monotonic constraints, as bounds on the signs of the weights and of the knots' increments.

Each node has a direction: 1 or -1 if it may only rise or fall as a constrained input moves in its
own direction, and 0 if it does not depend on those inputs. A unit's direction follows from its
weights. A falling ReLU unit with a negative outgoing weight is concave, so the network is not
limited to convex functions. The piecewise-linear functions of a constrained input never fall.
"""

import numpy as np

from mlprune.network import Activation, Network, split_activation

_NON_MONOTONIC_ACTIVATIONS = frozenset({"gelu", "gelu_tanh", "silu"})


def is_monotonic_activation(activation: Activation) -> bool:
    """Return whether `activation` never decreases."""
    name, parameter = split_activation(activation)
    return name not in _NON_MONOTONIC_ACTIVATIONS and parameter >= 0


def make_monotonic(network: Network, input_directions: np.ndarray) -> Network:
    """Return a similar network whose outputs follow `input_directions`, one for each input."""
    if not input_directions.any():
        return network
    weights = [
        layer_weights.clip(lower, upper).astype(network.dtype)
        for layer_weights, (lower, upper) in zip(
            network.weights, _compute_weight_bounds(network, input_directions), strict=True
        )
    ]
    knot_values = network.knot_values
    if knot_values is not None:
        # The running maximum propagates the padding, which is NaN.
        monotonic_values = np.maximum.accumulate(knot_values, axis=1)
        knot_values = np.where(input_directions[:, None] != 0, monotonic_values, knot_values)
    return network.replace(weights=weights, knot_values=knot_values)


def pack_monotonic_bounds(
    network: Network, input_directions: np.ndarray, dtype: np.dtype
) -> list[np.ndarray]:
    """Return the lower and upper bounds that keep `network` monotonic, in the kernels' layout."""
    weight_bounds = _compute_weight_bounds(network, input_directions)
    packed_bounds = []
    for side, sign in enumerate((-1, 1)):
        layers = network.pack_unscaled_layers(dtype, trainable=True)
        layers.parameters[:] = sign * np.inf
        for view, bounds in zip(
            layers.get_layer_views(layers.parameters), weight_bounds, strict=True
        ):
            view[:, :-1] = bounds[side].T
        if network.knot_values is not None and sign < 0:
            layers.knot_values[input_directions != 0] = 0
        packed_bounds.append(layers.parameters)
    return packed_bounds


def _compute_weight_bounds(
    network: Network, input_directions: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the bounds of each layer's weights, for the directions that most of them agree on."""
    directions = input_directions
    bounds = []
    for layer_index, weights in enumerate(network.weights, 1):
        unit_directions = np.sign(directions @ weights)
        if layer_index == len(network.weights):
            unit_directions = np.ones(network.n_outputs)
        signs = np.outer(directions, unit_directions)
        is_free = (directions == 0)[:, None]
        bounds.append(
            (
                np.where(is_free | (signs < 0), -np.inf, 0),
                np.where(is_free | (signs > 0), np.inf, 0),
            )
        )
        directions = unit_directions
    return bounds
