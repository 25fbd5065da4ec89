"""Identify an activation from its values, regardless of the operations that implement it."""

from collections.abc import Sequence

import numpy as np

from mlprune.interop.importers._graph import GraphNode, UnsupportedModelError
from mlprune.network import ACTIVATIONS, Activation, Network

# The values at -1, 0 and 1 determine the parameter and the gain. Large magnitudes reveal clipping.
_MAGNITUDES = np.logspace(-6, 12, 145)
_PROBE_POINTS = np.concatenate(
    [[-1.0, 0.0, 1.0], np.linspace(-12, 12, 481), _MAGNITUDES, -_MAGNITUDES]
)
_ASCENDING_ORDER = np.argsort(_PROBE_POINTS)
# Exporters round constants such as sqrt(2) to float32, while gelu and gelu_tanh differ by 5e-4.
_TOLERANCE = 1e-6
_UNIT_GAIN_TOLERANCE = _TOLERANCE / 5
_MAX_OPERATION_COUNT = 40


def identify_activation(output: GraphNode) -> tuple[GraphNode, list[GraphNode]]:
    """Return a source node, and the steps that compute `output` from it.

    The steps are an activation and a gain, or else a clamp. The subgraph of elementwise operations
    grows backward from `output`. Whenever it has a single source, it is evaluated at the probe
    points and compared with the supported activations.
    """
    operations: list[GraphNode] = []  # In topological order.
    sources = {output}
    clamp = None
    while len(operations) < _MAX_OPERATION_COUNT:
        latest = max(sources, key=lambda node: node.creation_index)
        if latest.elementwise_function is None:
            break
        operations.insert(0, latest)
        sources.remove(latest)
        sources.update(latest.parents)
        if len(sources) > 1:
            continue
        (source,) = sources
        values = _evaluate_subgraph(source, operations)
        match = _match_activation(values)
        if match is not None:
            activation, gain = match
            activated = source.apply_activation(activation)
            steps = [] if activation == "identity" else [activated]
            return source, [*steps, activated.apply_arithmetic(np.multiply, gain)]
        # A clamp is a last resort, since it may belong to an activation, as in a clamped sigmoid.
        clamp = clamp or _match_clamp(source, values)

    if clamp is not None:
        return clamp.parents[0], [clamp]
    if len(sources) > 1:
        raise UnsupportedModelError(
            f"a skip connection or a gate: {output.description} joins two branches"
        )
    descriptions = dict.fromkeys(node.description for node in operations if node.description)
    supported_names = [name for name in ACTIVATIONS if name != "identity"]
    raise UnsupportedModelError(
        f"an unknown activation: {', '.join(descriptions)}",
        f"The supported activations are {', '.join(supported_names)}.",
    )


def _evaluate_subgraph(source: GraphNode, operations: Sequence[GraphNode]) -> np.ndarray:
    """Return the values of the last of `operations` when `source` takes the probe points."""
    values_by_node = {source: _PROBE_POINTS}
    for node in operations:
        assert node.elementwise_function is not None
        operands = [values_by_node[parent] for parent in node.parents]
        try:
            values_by_node[node] = node.elementwise_function(*operands)
        except TypeError, RuntimeError:
            # A subexpression may reject real operands even though the full expression takes them.
            return np.full_like(_PROBE_POINTS, np.nan)
        if values_by_node[node].dtype == bool and not _is_threshold(values_by_node[node]):
            # A condition such as x == -999 can hold between the probe points.
            return np.full_like(_PROBE_POINTS, np.nan)
    return np.asarray(values_by_node[operations[-1]], dtype=np.float64)


def _is_threshold(conditions: np.ndarray) -> bool:
    """Return whether `conditions` changes exactly once along the ascending probe points."""
    return np.count_nonzero(np.diff(conditions[_ASCENDING_ORDER])) == 1


def _match_clamp(source: GraphNode, values: np.ndarray) -> GraphNode | None:
    """Return the clamp of `source` that yields `values` at the probe points, or None."""
    low = values.min()
    high = values.max()
    if not low < high or not np.array_equal(values, np.clip(_PROBE_POINTS, low, high)):
        return None
    return source.apply_clamp(
        low=-np.inf if low == _PROBE_POINTS.min() else low,
        high=np.inf if high == _PROBE_POINTS.max() else high,
    )


def _match_activation(values: np.ndarray) -> tuple[Activation, float] | None:
    """Return the activation and gain that yield `values` at the probe points, or None."""
    if not np.isfinite(values).all():
        return None
    value_at_minus_one, value_at_zero, value_at_one = values[:3]
    estimated_parameters = {
        "leaky_relu": -value_at_minus_one / value_at_one,
        "elu": value_at_minus_one / value_at_one / np.expm1(-1),
        "softplus": np.log(2) * (value_at_one - value_at_minus_one) / value_at_zero,
    }
    for name, default_parameter in ACTIVATIONS.items():
        parameter = round_parameter(estimated_parameters.get(name, 1.0))
        if name == "softmax" or not np.isfinite(parameter):
            continue
        if name == "softplus" and parameter <= 0:
            continue
        is_default = default_parameter in (None, parameter)
        activation: Activation = name if is_default else (name, parameter)
        expected = _evaluate_activation(activation)
        _, _, expected_at_one = expected[:3]
        gain = value_at_one / expected_at_one
        if np.allclose(values / gain, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
            if abs(gain - 1) < _UNIT_GAIN_TOLERANCE:
                gain = 1.0
            return activation, gain
    return None


def _evaluate_activation(activation: Activation) -> np.ndarray:
    """Return the values of `activation` at the probe points, as `Network` computes them."""
    network = Network(weights=[np.ones((1, 1))], biases=[np.zeros(1)], activations=[activation])
    return network.predict(_PROBE_POINTS[:, None], n_jobs=1)[:, 0]


def round_parameter(parameter: float) -> float:
    """Remove rounding error from an estimated activation parameter.

    A float32 value becomes its shortest decimal, such as 0.01 for 0.009999999776. Any other value
    is rounded to 13 significant digits.
    """
    float32_value = np.float32(parameter)
    is_float32 = abs(float(float32_value) - parameter) <= 1e-13 * abs(parameter)
    if is_float32:
        return float(np.format_float_scientific(float32_value))
    return float(f"{parameter:.13g}")
