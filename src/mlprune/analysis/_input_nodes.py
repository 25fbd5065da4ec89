"""The input nodes of a network: its inputs after scaling and any piecewise-linear function.

The kernels differentiate by these nodes, so the analyses apply the rest of the chain rule.
"""

import numpy as np

from mlprune.encoding import Encoding
from mlprune.model import Model
from mlprune.network import Network


def compute_input_node(
    network: Network, input_index: int, samples: np.ndarray | float
) -> np.ndarray:
    """Compute one input's node, in float64, from unscaled `samples` of that input."""
    if function := network.input_functions.get(input_index):
        return function.evaluate(samples)
    offset = 0.0 if network.input_offset is None else network.input_offset[input_index]
    scale = 1.0 if network.input_scale is None else network.input_scale[input_index]
    return (np.asarray(samples, np.float64) - offset) / scale


def compute_input_nodes(network: Network, inputs: np.ndarray) -> np.ndarray:
    """Compute all the input nodes, in float64, from the unscaled matrix `inputs`."""
    offset, scale = network.get_scaling("input")
    nodes = (inputs - offset) / scale
    for input_index, function in network.input_functions.items():
        nodes[:, input_index] = function.evaluate(inputs[:, input_index])
    return nodes


def differentiate_input_node(
    model: Model, input_index: int, samples: np.ndarray
) -> np.ndarray | float:
    """Compute the derivative of one input's node by that unscaled input, at `samples`."""
    network = model.network
    function = network.input_functions.get(input_index)
    if function is None:
        return 1.0 if network.input_scale is None else 1 / network.input_scale[input_index]
    feature = model.encoding.inputs[input_index]
    if not feature.is_plain_numeric:
        return function.differentiate(samples)
    low = max(feature.low, feature.training_min)
    high = min(feature.high, feature.training_max)
    return function.differentiate(samples, low, high)


def group_repeated_inputs(encoding: Encoding) -> list[list[int]]:
    """Return the input indices of each distinct input, in order of first occurrence."""
    groups: dict[object, list[int]] = {}
    for input_index in range(len(encoding.inputs)):
        key = encoding.numeric_features.get(input_index, input_index)
        groups.setdefault(key, []).append(input_index)
    return list(groups.values())


def linearize_input_weights(model: Model, weights: np.ndarray) -> np.ndarray:
    """Convert `weights`, with a row for each input node, to weights of the scaled inputs.

    The weighted nodes of a repeated input sum to one function. Its weight is its standard deviation
    over the knots divided by that of the scaled input, with the sign of their covariance. That is
    the slope, if the function is linear. The input's first row holds it, and its other rows are 0.
    """
    network = model.network
    _, input_scale = network.get_scaling("input")
    linear_weights = np.zeros(weights.shape)
    for group in group_repeated_inputs(model.encoding):
        first_index = group[0]
        functions = filter(None, map(network.input_functions.get, group))
        position_arrays = [function.positions for function in functions]
        if not position_arrays:
            linear_weights[first_index] = (
                input_scale[first_index] / input_scale[group] @ weights[group]
            )
            continue
        positions = np.unique(np.concatenate(position_arrays))
        nodes = np.column_stack([compute_input_node(network, index, positions) for index in group])
        sums = nodes @ weights[group]
        scaled_positions = (positions - positions.mean()) / input_scale[first_index]
        magnitudes = sums.std(axis=0) / scaled_positions.std()
        linear_weights[first_index] = np.copysign(magnitudes, scaled_positions @ sums)
    return linear_weights
