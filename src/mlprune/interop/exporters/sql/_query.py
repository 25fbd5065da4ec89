"""The stages of a network's layers and of its outputs."""

import math
from collections.abc import Sequence

import numpy as np
from sqlglot import exp

from mlprune.data import to_level_name
from mlprune.interop.common import InputFunction, list_input_functions
from mlprune.interop.exporters.sql._expressions import (
    Expression,
    Operand,
    add,
    call,
    cast,
    clip,
    combine_terms,
    compute_maximum,
    divide,
    exponentiate,
    is_less,
    multiply,
    select_case,
    select_interval,
    subtract,
    to_expression,
)
from mlprune.interop.exporters.sql._inputs import add_encoding_stages, add_transform_stages
from mlprune.interop.exporters.sql._stages import StagedQuery
from mlprune.model import Model
from mlprune.network import Activation, Network, split_activation

# Formula 26.2.17 of Abramowitz and Stegun gives the normal distribution function within 7.5e-8.
_NORMAL_TAIL_SCALE = 0.2316419
_NORMAL_TAIL_COEFFICIENTS = (0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
_GELU_CUBIC_COEFFICIENT = 0.044715


def build_query(
    model: Model, table_parts: Sequence[str], key_names: Sequence[str], dialect: str
) -> str:
    """Return the query that selects `key_names` and the outputs of `model` from a table."""
    query = StagedQuery(table_parts, key_names, dialect)
    network = model.network
    nodes, exposures = add_encoding_stages(query, model.encoding)

    def add_stage(expressions: Sequence[Expression]) -> list[Expression]:
        nonlocal exposures
        columns = query.add_stage([*expressions, *exposures])
        exposures = columns[len(expressions) :]
        return columns[: len(expressions)]

    nodes = add_stage(_scale_inputs(network, nodes))
    if functions := list_input_functions(network):
        for function in functions:
            nodes[function.input_index] = _interpolate(nodes[function.input_index], function)
        nodes = add_stage(nodes)
    layers = zip(network.weights, network.biases, network.activations, strict=True)
    for weights, biases, activation in layers:
        units = zip(weights.T, biases, strict=True)
        nodes = add_stage([_sum_inputs(nodes, *unit) for unit in units])
        if activation == "softmax":
            maximum = compute_maximum(*nodes) if len(nodes) > 1 else nodes[0]
            *nodes, maximum = add_stage([*nodes, maximum])
            nodes = add_stage([exponentiate(subtract(node, maximum)) for node in nodes])
            *nodes, total = add_stage([*nodes, combine_terms(exp.Add, nodes)])
            nodes = add_stage([divide(node, total) for node in nodes])
        elif activation != "identity":
            nodes = add_stage([_activate(node, activation) for node in nodes])

    offsets, scales = network.get_scaling("output")
    if network.output_scale is not None or network.output_offset is not None:
        scalings = zip(nodes, scales, offsets, strict=True)
        nodes = add_stage([add(multiply(node, scale), offset) for node, scale, offset in scalings])
    columns = add_transform_stages(query, nodes + exposures, model.targets.transforms, inverse=True)
    outputs = columns[: len(nodes)]
    for index in range(1, len(model.targets.quantiles)):
        outputs[index] = compute_maximum(*columns[: index + 1])
    if exposures:
        outputs = [multiply(output, columns[-1]) for output in outputs]
    return query.render(_name_outputs(model, key_names), outputs)


def _name_outputs(model: Model, key_names: Sequence[str]) -> list[str]:
    """Return the names that `mlprune predict` gives to the outputs, distinct from `key_names`."""
    codec = model.targets
    output_count = model.network.n_outputs
    names = codec.output_names or model.network.output_names
    if codec.classes is not None and not codec.is_multilabel:
        names = tuple(map(to_level_name, codec.classes[-output_count:].tolist()))
    if names is None:
        suffixes = [f" {index + 1}" for index in range(output_count)] if output_count > 1 else [""]
        names = tuple(f"prediction{suffix}" for suffix in suffixes)
    if codec.classes is not None:
        prefix = "logit" if model.network.activations[-1] == "identity" else "P"
        names = tuple(f"{prefix}({name})" for name in names)
    folded_keys = {name.lower() for name in key_names}
    return [f"predicted {name}" if name.lower() in folded_keys else name for name in names]


def _scale_inputs(network: Network, inputs: Sequence[Expression]) -> list[Expression]:
    offsets, scales = network.get_scaling("input")
    unbounded = np.full(len(inputs), np.inf)
    lows = -unbounded if network.input_low is None else network.input_low
    highs = unbounded if network.input_high is None else network.input_high
    return [
        divide(subtract(clip(x, low, high), offset), scale)
        for x, low, high, offset, scale in zip(inputs, lows, highs, offsets, scales, strict=True)
    ]


def _interpolate(x: Expression, function: InputFunction) -> Expression:
    knots = zip(function.positions, function.values, function.compute_slopes(), strict=True)
    segments: list[Operand] = [
        add(value, multiply(slope, subtract(x, position))) if slope else value
        for position, value, slope in knots
    ]
    return select_interval(x, function.positions.tolist(), [function.values[0], *segments])


def _sum_inputs(nodes: Sequence[Expression], weights: np.ndarray, bias: float) -> Expression:
    products = [
        exp.Mul(this=to_expression(weight), expression=node)
        for node, weight in zip(nodes, weights, strict=True)
        if weight
    ]
    return combine_terms(exp.Add, [cast(bias, "double"), *products])


def _activate(x: Expression, activation: Activation) -> Expression:
    name, parameter = split_activation(activation)
    match name:
        case "relu":
            return compute_maximum(x, 0.0)
        case "leaky_relu":
            return select_case([(is_less(x, 0), multiply(x, parameter))], x)
        case "elu":
            return select_case(
                [(is_less(x, 0), multiply(subtract(exponentiate(x), 1), parameter))], x
            )
        case "tanh":
            # Not every database has TANH.
            return subtract(multiply(2, _apply_logistic(multiply(2, x))), 1)
        case "logistic":
            return _apply_logistic(x)
        case "silu":
            return multiply(x, _apply_logistic(x))
        case "softplus":
            scaled = multiply(x, parameter)
            excess = exp.Ln(this=add(1, exponentiate(subtract(0, call("ABS", scaled)))))
            return divide(add(compute_maximum(scaled, 0.0), excess), parameter)
        case "gelu_tanh":
            cubic = multiply(x, add(1, multiply(_GELU_CUBIC_COEFFICIENT, multiply(x, x))))
            return multiply(x, _apply_logistic(multiply(2 * math.sqrt(2 / math.pi), cubic)))
    assert name == "gelu"
    magnitude = call("ABS", x)
    tail = _compute_normal_tail(magnitude)
    return subtract(compute_maximum(x, 0.0), multiply(magnitude, tail))


def _apply_logistic(x: Expression) -> Expression:
    return divide(1.0, add(1, exponentiate(subtract(0, x))))


def _compute_normal_tail(x: Expression) -> Expression:
    """Approximate the probability that a standard normal variable exceeds `x`, which is >= 0."""
    denominator = add(1, multiply(_NORMAL_TAIL_SCALE, x))
    polynomial: Operand = 0
    for coefficient in reversed(_NORMAL_TAIL_COEFFICIENTS):
        polynomial = divide(add(polynomial, coefficient), denominator)
    density = divide(exponentiate(multiply(-0.5, multiply(x, x))), math.sqrt(2 * math.pi))
    return multiply(density, polynomial)
