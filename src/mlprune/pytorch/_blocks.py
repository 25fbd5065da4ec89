"""Extraction of blocks from a trace: hidden units that only dense layers produce and consume."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_matrix, csgraph
from torch import nn

from mlprune._utils import MAX_SQUARE_MATRIX_SIZE, Diagnostic, create_diagnostic
from mlprune.pytorch._dense import DenseLayer, TensorAxis
from mlprune.pytorch._tracing import SHARED_WEIGHT_REASON, DependencyTracer

# The reason why each dense layer is not pruned, by layer name.
ExclusionReasons = dict[str, Diagnostic]


@dataclass(frozen=True, eq=False)
class Block:
    """Describes a set of coupled nodes, and every tensor axis that pruning them shortens.

    A node is a hidden unit, or an attention head of `inputs_per_node` inputs to each consumer.
    `unit_indices_by_axis` maps an axis of a parameter or buffer to the block's node at each index
    along it, or to -1 where the index belongs to no node of this block. `normalization_names` are
    the submodules that normalize across the units.
    """

    width: int
    producers: tuple[DenseLayer, ...]
    consumers: tuple[DenseLayer, ...]
    unit_indices_by_axis: dict[TensorAxis, np.ndarray]
    normalization_names: tuple[str, ...] = ()
    inputs_per_node: int = 1

    @property
    def has_heads(self) -> bool:
        return self.inputs_per_node > 1

    @property
    def min_width(self) -> int:
        # Normalizing a single unit yields a constant.
        return 2 if self.normalization_names else 1

    @property
    def input_count(self) -> int:
        return self.width * self.inputs_per_node

    def get_input_indices(self, consumer: DenseLayer) -> np.ndarray:
        """Return the indices of the block's inputs to `consumer`, node by node."""
        unit_indices = self.unit_indices_by_axis[consumer.input_key]
        return np.argsort(unit_indices, kind="stable")[-self.input_count :]

    def get_input_positions(self, nodes: np.ndarray) -> np.ndarray:
        """Return the positions in `get_input_indices` that belong to `nodes`."""
        return np.arange(self.input_count).reshape(self.width, -1)[nodes].ravel()


def find_blocks(tracer: DependencyTracer) -> tuple[list[Block], ExclusionReasons]:
    """Return the blocks in execution order, and the reason why each other layer is excluded."""
    component_count, component_by_id = _find_connected_components(tracer)
    # An embedding runs first, but a shared weight is the least informative reason for excluding a
    # residual stream. All other reasons take precedence, in execution order.
    exclusions = sorted(
        tracer.exclusions, key=lambda exclusion: exclusion.reason == SHARED_WEIGHT_REASON
    )
    first_exclusion_indices = np.full(component_count, len(exclusions))
    for index, exclusion in reversed(list(enumerate(exclusions))):
        first_exclusion_indices[component_by_id[exclusion.unit_ids]] = index

    producer_groups = _group_producers(tracer, component_by_id)
    group_counts = np.zeros(component_count, int)
    for components, _ in producer_groups:
        group_counts[components] += 1

    blocks = []
    reasons: ExclusionReasons = {}
    for components, producers in producer_groups:
        outcome: Block | Diagnostic
        exclusion_index = first_exclusion_indices[components].min()
        if exclusion_index < len(exclusions):
            outcome = exclusions[exclusion_index].reason
        elif group_counts[components].max() > 1:
            outcome = create_diagnostic("partially_coupled_units")
        else:
            index_by_component = np.full(component_count, -1)
            index_by_component[components] = np.arange(len(components))
            index_by_id = index_by_component[component_by_id]
            outcome = _build_block(tracer, producers, len(components), index_by_id)
        if isinstance(outcome, Block):
            blocks.append(outcome)
        else:
            reasons |= {layer.name: outcome for layer in producers}
    _update_linear_reasons(tracer, reasons)
    return blocks, reasons


def build_exclusion_reasons(blocks: Sequence[Block], reason: Diagnostic) -> ExclusionReasons:
    """Return a mapping from the name of every producer of `blocks` to `reason`."""
    return {layer.name: reason for block in blocks for layer in block.producers}


def _find_connected_components(tracer: DependencyTracer) -> tuple[int, np.ndarray]:
    """Return the number of components of the coupling graph, and the component of each unit ID.

    A component is one hidden unit: a set of tensor slices that can only be removed together.
    """
    no_edges = np.zeros((2, 0), int)
    edges = np.hstack([no_edges, *map(np.array, tracer.couplings)])
    edge_weights = np.ones(edges.shape[1], bool)
    shape = (tracer.unit_id_count, tracer.unit_id_count)
    graph = coo_matrix((edge_weights, tuple(edges)), shape)
    return csgraph.connected_components(graph, directed=False)


def _group_producers(
    tracer: DependencyTracer, component_by_id: np.ndarray
) -> list[tuple[np.ndarray, list[DenseLayer]]]:
    """Return each distinct set of output components, with the dense layers that produce it."""
    producer_groups: dict[bytes, tuple[np.ndarray, list[DenseLayer]]] = {}
    for layer in tracer.layers:
        output_ids = tracer.unit_ids_by_axis[layer.output_key]
        components = np.unique(component_by_id[output_ids])
        _, producers = producer_groups.setdefault(components.tobytes(), (components, []))
        producers.append(layer)
    return list(producer_groups.values())


def _build_block(
    tracer: DependencyTracer, producers: Sequence[DenseLayer], width: int, index_by_id: np.ndarray
) -> Block | Diagnostic:
    """Return the block of units that `producers` output, or the reason why it is not prunable.

    `index_by_id` maps each unit ID to its unit's index in the block, or to -1 if it is outside.
    """
    if width == 1:
        return create_diagnostic("single_unit")
    if width > MAX_SQUARE_MATRIX_SIZE:
        return create_diagnostic("too_many_units", max_unit_count=MAX_SQUARE_MATRIX_SIZE)

    unit_indices_by_axis = {}
    for tensor_axis, unit_ids in tracer.unit_ids_by_axis.items():
        unit_indices = index_by_id[unit_ids]
        if (unit_indices >= 0).any():
            unit_indices_by_axis[tensor_axis] = unit_indices

    consumers = [layer for layer in tracer.layers if layer.input_key in unit_indices_by_axis]
    if not consumers:
        return create_diagnostic("no_consumer")
    for consumer in consumers:
        unit_indices = unit_indices_by_axis[consumer.input_key]
        occurrence_counts = np.bincount(unit_indices[unit_indices >= 0], minlength=width)
        if (occurrence_counts != 1).any():
            return create_diagnostic("irregular_consumer")
    weight_names = [layer.weight_name for layer in (*producers, *consumers)]
    if len(set(weight_names)) < len(weight_names):
        return create_diagnostic("recurrent_weight")

    normalization_names = []
    for normalization in tracer.normalizations:
        is_in_block = index_by_id[normalization.unit_ids] >= 0
        if is_in_block.all():
            normalization_names.append(normalization.module_name)
        elif is_in_block.any():
            return create_diagnostic("shared_normalization")
    return Block(
        width=width,
        producers=tuple(producers),
        consumers=tuple(consumers),
        unit_indices_by_axis=unit_indices_by_axis,
        normalization_names=tuple(dict.fromkeys(normalization_names)),
    )


def _update_linear_reasons(tracer: DependencyTracer, reasons: ExclusionReasons) -> None:
    """Add to `reasons` each `nn.Linear` that was not traced, or was traced under another name."""
    module = tracer.module
    traced_names = {
        id(module.get_parameter(layer.weight_name)): layer.name for layer in tracer.layers
    }
    for name, submodule in module.named_modules():
        if not isinstance(submodule, nn.Linear):
            continue
        traced_name = traced_names.get(id(submodule.weight))
        if traced_name is None:
            reasons[name] = _diagnose_untraced_layer(module, name, submodule)
        elif name and traced_name in reasons:
            # A tied weight is traced under the name of the first submodule that owns it.
            reasons[name] = reasons.pop(traced_name)


def _diagnose_untraced_layer(module: nn.Module, name: str, layer: nn.Linear) -> Diagnostic:
    """Return the reason why the submodule `name` did not appear in the trace."""
    if not isinstance(layer.weight, nn.Parameter):
        return create_diagnostic("computed_weight")
    parent_name, _, _ = name.rpartition(".")
    if isinstance(module.get_submodule(parent_name), nn.MultiheadAttention):
        return create_diagnostic("attention_layer")
    return create_diagnostic("layer_not_run")
