"""Merge networks with a common input into one graph whose output concatenates theirs."""

from collections.abc import Sequence

import numpy as np

from mlprune._utils import MAX_PARAMETERS, check_limit
from mlprune.interop.importers._graph import GraphNode, UnsupportedModelError, concatenate_nodes
from mlprune.network import Activation, Network, split_activation

# The bytes of a head's input scaling and of its layers so far. Heads with equal keys share units.
type _PrefixKey = tuple[bytes, ...]

# For these activations f(x) - f(-x) is a multiple of x, so two units pass a value through a layer.
_PASSTHROUGH_ACTIVATIONS = (
    "identity",
    "relu",
    "leaky_relu",
    "softplus",
    "gelu",
    "gelu_tanh",
    "silu",
)


def merge_heads(input_node: GraphNode, heads: Sequence[Network]) -> GraphNode:
    """Return the node that concatenates the outputs of `heads` for `input_node`.

    Each merged layer is a block matrix. Leading layers that several heads share are computed once.
    """
    activations = max(heads, key=lambda head: len(head.weights)).activations
    heads = [_pad_head(head, activations) for head in heads]
    _validate_activations(heads, activations)

    keys: list[_PrefixKey] = [(np.array(head.get_scaling("input")).tobytes(),) for head in heads]
    head_by_key = dict(zip(keys, heads, strict=True))
    node = concatenate_nodes(
        [input_node.standardize(*head.get_scaling("input")) for head in head_by_key.values()]
    )
    # This maps a prefix to the index of its first unit in the merged layer where the prefix ends.
    start_by_key = {key: index * input_node.width for index, key in enumerate(head_by_key)}

    for layer, activation in enumerate(activations):
        keys = [
            (*key, head.weights[layer].tobytes() + head.biases[layer].tobytes())
            for key, head in zip(keys, heads, strict=True)
        ]
        head_by_key = dict(zip(keys, heads, strict=True))
        bias = np.concatenate([head.biases[layer] for head in head_by_key.values()])
        check_limit(node.width * len(bias), MAX_PARAMETERS, "weights")
        weight = np.zeros((node.width, len(bias)), bias.dtype)
        output_start = 0
        for key, head in head_by_key.items():
            block = head.weights[layer]
            input_start = start_by_key[key[:-1]]
            input_stop = input_start + block.shape[0]
            output_stop = output_start + block.shape[1]
            weight[input_start:input_stop, output_start:output_stop] = block
            start_by_key[key] = output_start
            output_start = output_stop
        node = node.apply_dense(weight, bias).apply_activation(activation)

    output_indices = [
        start_by_key[key] + np.arange(head.n_outputs) for key, head in zip(keys, heads, strict=True)
    ]
    offset, scale = np.hstack([head.get_scaling("output") for head in heads])
    return node.select_units(np.concatenate(output_indices)).unstandardize(offset, scale)


def _validate_activations(heads: Sequence[Network], activations: Sequence[Activation]) -> None:
    """Reject heads whose activations differ, and softmax, which would couple the merged heads."""
    if "softmax" not in activations and all(head.activations == activations for head in heads):
        return
    sequences = dict.fromkeys("-".join(map(str, head.activations)) for head in heads)
    raise UnsupportedModelError(
        "a skip connection, or heads with softmax or with different activations "
        f"({' and '.join(sequences)})",
        "A layer of a Network has one activation. Wrap the model so that it returns one head.",
    )


def _pad_head(head: Network, activations: Sequence[Activation]) -> Network:
    """Extend a head with a linear output to the depth of `activations`, preserving its outputs.

    Padding stops at the first activation that cannot pass a value through.
    """
    while len(head.weights) < len(activations) and head.activations[-1] == "identity":
        activation = activations[len(head.weights) - 1]
        name, parameter = split_activation(activation)
        if name not in _PASSTHROUGH_ACTIVATIONS:
            break
        # The gain is (f(x) - f(-x)) / x.
        gain = {"leaky_relu": 1 + parameter, "identity": 2}.get(name, 1)
        identity = np.eye(head.n_outputs)
        recovery_weight = np.vstack([identity, -identity]) / gain
        weight = head.weights[-1]
        bias = head.biases[-1]
        padded_head = head.replace(
            weights=[*head.weights[:-1], np.hstack([weight, -weight]), recovery_weight],
            biases=[*head.biases[:-1], np.hstack([bias, -bias]), np.zeros_like(bias)],
            activations=[*head.activations[:-1], activation, "identity"],
        )
        head = padded_head.astype(head.dtype)
    return head
