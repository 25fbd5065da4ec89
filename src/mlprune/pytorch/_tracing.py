"""Dependency tracing of hidden units through one forward pass.

Every index along an axis of a parameter or buffer gets a unit ID, and each intermediate tensor is
labeled with the IDs along one of its axes. An elementwise operation couples the IDs that it
combines, so that they can only be removed together. An unsupported operation excludes its IDs from
pruning, and records the reason.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.interop import get_operator_argument, is_pointwise
from mlprune.pytorch._batches import TensorTree, list_tensors
from mlprune.pytorch._dense import DenseCall, DenseCallInterceptor, DenseLayer, TensorAxis

_ADDITIVE_OPERATORS = {"add", "sub", "rsub", "lerp", "addcmul"}
_COPY_OPERATORS = {"clone", "_to_copy"}
_REDUCTION_OPERATORS = {"sum", "mean", "var", "std", "amax", "amin", "max", "min"}
_STATISTIC_OPERATORS = {"mean", "var", "std"}
_LAYER_NORM_OPERATORS = {"native_layer_norm", "_fused_rms_norm"}
SHARED_WEIGHT_REASON = create_diagnostic("shared_weight")
MODULE_OUTPUT_REASON = create_diagnostic("output_layer")
_RESIDUAL_STREAM_REASON = create_diagnostic("residual_connection")


@dataclass(frozen=True, eq=False)
class _UnitLabel:
    """Labels a tensor with the unit IDs along its `axis`.

    A `parameter` is a parameter or buffer with one non-singleton axis. A `matrix` has two, and
    carries the IDs of both. A `statistic` is a reduction over all of `unit_ids`, and has no axis.
    """

    unit_ids: np.ndarray
    axis: int
    kind: Literal["activation", "parameter", "statistic", "matrix"] = "activation"


class _StorageLabel(NamedTuple):
    """Locates a label in a storage: its units start at `offset`, `stride` elements apart."""

    label: _UnitLabel
    stride: int
    offset: int


class Exclusion(NamedTuple):
    """Records units that must not be pruned, and the reason."""

    unit_ids: np.ndarray
    reason: Diagnostic


@dataclass(frozen=True, eq=False)
class Normalization:
    """Records a normalization across `unit_ids`, and the submodule that computed it."""

    module_name: str
    unit_ids: np.ndarray


class DependencyTracer(TorchDispatchMode):
    """Records the couplings and exclusions of units while a module runs.

    Labels are attached to storages, so views and in-place operations need no rules of their own.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.unit_id_count = 0
        self.unit_ids_by_axis: dict[TensorAxis, np.ndarray] = {}
        self.couplings: list[tuple[np.ndarray, np.ndarray]] = []
        self.exclusions: list[Exclusion] = []
        self.normalizations: list[Normalization] = []
        self.layers: dict[DenseLayer, None] = {}  # An ordered set, in order of first call.
        self.epsilon = 0.0  # That of the least precise dense layer, which autocast may lower.
        self._storage_labels: dict[StorageWeakRef | None, _StorageLabel] = {}
        self._module_name_stack = [""]
        self._is_inside_dense_layer = False
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            self._register_tensor(name, tensor)

    @contextmanager
    def record_operations(self) -> Iterator[None]:
        """Trace the calls of the module that are made within the context."""
        with ExitStack() as stack:
            for name, submodule in self.module.named_modules():
                enter_submodule = partial(self._enter_submodule, name)
                stack.enter_context(submodule.register_forward_pre_hook(enter_submodule))
                stack.enter_context(submodule.register_forward_hook(self._exit_submodule))
            stack.enter_context(DenseCallInterceptor(self.module, self._trace_dense_layer))
            stack.enter_context(self)
            yield

    def exclude_units(self, tensors: TensorTree, reason: Diagnostic) -> None:
        """Exclude the units of every tensor in `tensors` from pruning."""
        for tensor in list_tensors(tensors):
            storage_label = self._storage_labels.get(_get_storage_key(tensor))
            if storage_label is not None:
                label = storage_label.label
                tensor_reason = SHARED_WEIGHT_REASON if label.kind == "matrix" else reason
                self._exclude_ids(label.unit_ids, tensor_reason)

    def _exclude_ids(self, unit_ids: np.ndarray, reason: Diagnostic) -> None:
        self.exclusions.append(Exclusion(unit_ids=unit_ids, reason=reason))

    def _record_normalization(self, unit_ids: np.ndarray) -> None:
        module_name = self._module_name_stack[-1]
        self.normalizations.append(Normalization(module_name=module_name, unit_ids=unit_ids))

    def _enter_submodule(self, name: str, submodule: nn.Module, inputs: TensorTree) -> None:
        self._module_name_stack.append(name)

    def _exit_submodule(
        self, submodule: nn.Module, inputs: TensorTree, outputs: TensorTree
    ) -> None:
        self._module_name_stack.pop()
        if submodule is self.module:
            self.exclude_units(outputs, MODULE_OUTPUT_REASON)

    def _allocate_ids(self, unit_count: int) -> np.ndarray:
        first_id = self.unit_id_count
        self.unit_id_count += unit_count
        return np.arange(first_id, self.unit_id_count)

    def _register_tensor(self, name: str, tensor: torch.Tensor) -> None:
        """Allocate unit IDs for a parameter or buffer that is a matrix or a broadcast vector."""
        non_singleton_axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
        is_vector = len(non_singleton_axes) == 1
        if tensor.layout != torch.strided or not (is_vector or tensor.ndim == 2):
            return
        axes = [0, 1] if tensor.ndim == 2 else non_singleton_axes
        for axis in axes:
            self.unit_ids_by_axis[name, axis] = self._allocate_ids(tensor.shape[axis])
        if is_vector:
            (axis,) = non_singleton_axes
            label = _UnitLabel(self.unit_ids_by_axis[name, axis], axis=axis, kind="parameter")
        else:
            unit_ids = np.concatenate([self.unit_ids_by_axis[name, axis] for axis in axes])
            label = _UnitLabel(unit_ids, axis=0, kind="matrix")
        self._attach_label(tensor, label)

    def _attach_label(self, tensor: torch.Tensor, label: _UnitLabel) -> None:
        stride = tensor.stride(label.axis) if tensor.ndim else 1
        self._storage_labels[_get_storage_key(tensor)] = _StorageLabel(
            label=label, stride=max(stride, 1), offset=int(tensor.storage_offset())
        )

    def _resolve_label(self, tensor: torch.Tensor) -> _UnitLabel | None:
        """Return the label of `tensor`, which may be any view of a labeled storage.

        If the units do not vary along exactly one axis, exclude them and return None.
        """
        storage_label = self._storage_labels.get(_get_storage_key(tensor))
        if storage_label is None:
            return None
        label = storage_label.label
        if label.kind == "statistic":
            return label
        view_offset = tensor.storage_offset() - storage_label.offset
        axis_labels = []
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            element_offsets = int(view_offset) + stride * np.arange(size)
            indices = element_offsets // storage_label.stride % len(label.unit_ids)
            if len(indices) and (indices != indices[0]).any():
                axis_labels.append(replace(label, unit_ids=label.unit_ids[indices], axis=axis))
        if len(axis_labels) == 1 and label.kind != "matrix":
            return axis_labels[0]
        reason = create_diagnostic("split_into_heads" if axis_labels else "indexed_units")
        self.exclude_units(tensor, reason)
        return None

    def _resolve_axis_ids(self, tensor: torch.Tensor, axis: int, reason: Diagnostic) -> np.ndarray:
        """Return the unit IDs along `axis`.

        If `tensor` has none there, exclude its units and return new IDs that are also excluded.
        """
        label = self._resolve_label(tensor)
        if label is not None and label.kind != "statistic" and label.axis == axis % tensor.ndim:
            return label.unit_ids
        self.exclude_units(tensor, reason)
        unit_ids = self._allocate_ids(tensor.shape[axis])
        self._exclude_ids(unit_ids, reason)
        return unit_ids

    def _trace_dense_layer(
        self, layer: DenseLayer, inputs: torch.Tensor, run_layer: DenseCall
    ) -> torch.Tensor:
        """Couple the inputs to the weight's input axis, and label the outputs with the other."""
        self._is_inside_dense_layer = True
        try:
            outputs = run_layer()
        finally:
            self._is_inside_dense_layer = False
        self.layers[layer] = None
        if outputs.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(outputs.dtype).eps)
        input_ids = self._resolve_axis_ids(inputs, -1, create_diagnostic("mixed_consumer_inputs"))
        self.couplings.append((input_ids, self.unit_ids_by_axis[layer.input_key]))
        output_ids = self.unit_ids_by_axis[layer.output_key]
        if len(output_ids) > 1:
            if layer.bias_name is not None:
                bias_ids = self.unit_ids_by_axis.get((layer.bias_name, 0), output_ids)
                self.couplings.append((output_ids, bias_ids))
            self._attach_label(outputs, _UnitLabel(output_ids, axis=outputs.ndim - 1))
        return outputs

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operator_name = func.overloadpacket.__name__.removesuffix("_")
        is_view = func.is_view or operator_name == "_unsafe_view"
        if self._is_inside_dense_layer or is_view or operator_name.startswith("new_"):
            return result
        operands = list_tensors([args, kwargs])
        operand_keys = [_get_storage_key(operand) for operand in operands]
        if not any(key in self._storage_labels for key in operand_keys):
            return result

        output = result[0] if isinstance(result, tuple | list) and result else result
        reason = _create_unsupported_reason(operator_name)
        dim = get_operator_argument(func, args, kwargs, "dim")
        label = None
        if (
            is_pointwise(func)
            or operator_name in _COPY_OPERATORS
            or operator_name.endswith("_like")
        ):
            label = self._trace_pointwise(operator_name, operands, output, reason)
        elif "batch_norm" in operator_name or operator_name in _LAYER_NORM_OPERATORS:
            label = self._trace_normalization(operator_name, operands, reason)
        elif operator_name == "cat":
            label = self._trace_concatenation(operands, dim % output.ndim, reason)
        elif operator_name == "glu":
            label = self._trace_glu(args[0], dim % output.ndim, reason)
        elif operator_name in _REDUCTION_OPERATORS and dim is not None:
            label = self._trace_reduction(operator_name, args[0], dim, output, reason)
        else:
            self.exclude_units(operands, reason)
        # The output of an in-place operation keeps the label of its storage.
        if label is not None and _get_storage_key(output) not in operand_keys:
            self._attach_label(output, label)
        return result

    def _trace_pointwise(
        self,
        operator_name: str,
        operands: Sequence[torch.Tensor],
        output: torch.Tensor,
        reason: Diagnostic,
    ) -> _UnitLabel | None:
        """Couple the units that an elementwise operation combines, and return the output's label.

        Combining units with a statistic of the same units is recorded as a normalization.
        """
        statistics = []
        broadcast_labels = []
        for operand in operands:
            label = self._resolve_label(operand)
            if label is None:
                continue
            if label.kind == "statistic":
                statistics.append(label)
            else:
                output_axis = label.axis + output.ndim - operand.ndim
                broadcast_labels.append(replace(label, axis=output_axis))

        if not broadcast_labels:
            if not statistics:
                return None
            unit_ids = statistics[0].unit_ids
            if not all(np.array_equal(statistic.unit_ids, unit_ids) for statistic in statistics):
                self.exclude_units(operands, reason)
            return statistics[0]

        # The output takes the label of the first activation, in preference to a parameter's.
        broadcast_labels.sort(key=lambda label: label.kind != "activation")
        output_label, *other_labels = broadcast_labels
        output_ids = output_label.unit_ids
        for statistic in statistics:
            if np.array_equal(statistic.unit_ids, output_ids):
                self._record_normalization(statistic.unit_ids)
            else:
                self._exclude_ids(statistic.unit_ids, reason)

        is_additive = operator_name in _ADDITIVE_OPERATORS
        unlabeled_reason = _RESIDUAL_STREAM_REASON if is_additive else reason
        negative_axis = output_label.axis - output.ndim
        for operand in operands:
            if operand.ndim >= -negative_axis and operand.shape[negative_axis] > 1:
                operand_ids = self._resolve_axis_ids(operand, negative_axis, unlabeled_reason)
                self.couplings.append((output_ids, operand_ids))
        for label in other_labels:
            if label.axis != output_label.axis:
                self._exclude_ids(label.unit_ids, reason)
            elif (
                is_additive and label.kind == "activation" and (label.unit_ids != output_ids).any()
            ):
                self._exclude_ids(output_ids, _RESIDUAL_STREAM_REASON)
        return output_label

    def _trace_normalization(
        self, operator_name: str, operands: Sequence[torch.Tensor], reason: Diagnostic
    ) -> _UnitLabel | None:
        """Couple the units to the parameters of a batch, layer or RMS normalization."""
        inputs, *parameters = operands
        is_across_units = operator_name in _LAYER_NORM_OPERATORS
        unit_axis = inputs.ndim - 1 if is_across_units else 1
        label = self._resolve_label(inputs)
        has_vector_parameters = all(parameter.ndim == 1 for parameter in parameters)
        if label is None or label.axis != unit_axis or not has_vector_parameters:
            self.exclude_units(operands, reason)
            return None
        for parameter in parameters:
            self.couplings.append((label.unit_ids, self._resolve_axis_ids(parameter, 0, reason)))
        if is_across_units:
            self._record_normalization(label.unit_ids)
        return label

    def _trace_concatenation(
        self, operands: Sequence[torch.Tensor], axis: int, reason: Diagnostic
    ) -> _UnitLabel:
        """Concatenate the operands' unit IDs if `axis` is their axis, and otherwise couple them."""
        operands = [operand for operand in operands if operand.numel() > 0]
        labels = map(self._resolve_label, operands)
        unit_axis = next((label.axis for label in labels if label is not None), axis)
        operand_ids = [self._resolve_axis_ids(operand, unit_axis, reason) for operand in operands]
        if unit_axis == axis:
            return _UnitLabel(np.concatenate(operand_ids), axis=unit_axis)
        first_ids, *other_ids = operand_ids
        self.couplings += [(first_ids, unit_ids) for unit_ids in other_ids]
        return _UnitLabel(first_ids, axis=unit_axis)

    def _trace_glu(self, inputs: torch.Tensor, axis: int, reason: Diagnostic) -> _UnitLabel:
        """Couple the two halves of the inputs of a gated linear unit."""
        value_ids, gate_ids = np.split(self._resolve_axis_ids(inputs, axis, reason), 2)
        self.couplings.append((value_ids, gate_ids))
        return _UnitLabel(value_ids, axis=axis)

    def _trace_reduction(
        self,
        operator_name: str,
        inputs: torch.Tensor,
        dim: int | Sequence[int],
        output: torch.Tensor,
        reason: Diagnostic,
    ) -> _UnitLabel | None:
        """Return the label of a reduction over other axes, or of a statistic over the unit axis."""
        label = self._resolve_label(inputs)
        reduced_axes = np.atleast_1d(dim).astype(int) % max(inputs.ndim, 1)
        if label is not None and label.kind == "activation":
            if len(reduced_axes) and label.axis not in reduced_axes:
                if output.ndim == inputs.ndim:
                    return label
                preceding_axis_count = int(np.count_nonzero(reduced_axes < label.axis))
                return replace(label, axis=label.axis - preceding_axis_count)
            if operator_name in _STATISTIC_OPERATORS and list(reduced_axes) == [label.axis]:
                return _UnitLabel(label.unit_ids, axis=0, kind="statistic")
        self.exclude_units(inputs, reason)
        return None


def _create_unsupported_reason(operator_name: str) -> Diagnostic:
    """Return the reason for excluding units that an ATen operator cannot be traced through."""
    if "attention" in operator_name:
        display_name = "attention"
    else:
        display_name = operator_name.strip("_").removeprefix("native_")
    return create_diagnostic("unsupported_operation", operation=display_name)


def _get_storage_key(tensor: torch.Tensor) -> StorageWeakRef | None:
    """Return a key for the storage of `tensor`, or None if it is not strided.

    A weak reference lets the storage's memory be freed, but prevents reuse of its address.
    """
    if tensor.layout != torch.strided:
        return None
    return StorageWeakRef(tensor.untyped_storage())
