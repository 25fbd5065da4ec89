"""Trace a PyTorch module at the level of ATen operators.

Modules, functional calls, tensor methods and TorchScript all dispatch to the same few operators.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mlprune.interop.common import get_operator_argument, get_operator_name, is_pointwise
from mlprune.interop.importers._graph import (
    GraphNode,
    UnsupportedModelError,
    concatenate_nodes,
    create_input_node,
)
from mlprune.interop.importers._traced_tensor import (
    Operand,
    TracedTensor,
    apply_arithmetic,
    apply_batch_norm,
    apply_celu,
    apply_clamp,
    apply_matmul,
    apply_pointwise,
    concatenate_tensors,
    has_per_unit_bounds,
)

# Extracts the tensors to import from the result of a forward pass.
type OutputSelector = Callable[[object], list[torch.Tensor]]
type _StorageContent = GraphNode | UnsupportedModelError

_ARITHMETIC_OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_COPY_OPERATORS = {"clone", "_to_copy", "_unsafe_view", "lift_fresh_copy"}
_SOFTMAX_OPERATORS = {
    "_softmax": "softmax",
    "_safe_softmax": "softmax",
    "_log_softmax": "log_softmax",
}
# Imputation with these leaves finite values unchanged, so it would be mistaken for the identity.
_IMPUTATION_OPERATORS = {"isnan", "nan_to_num"}


def trace_module(
    module: nn.Module,
    input_shape: tuple[int, ...],
    dtype: torch.dtype,
    select_outputs: OutputSelector,
) -> GraphNode:
    """Run `module` on random rows, and return the node that concatenates the selected outputs."""
    rows = torch.from_numpy(np.random.default_rng(0).normal(size=input_shape)).to(dtype)
    tracer = _OperatorTracer()
    tracer.record_content(rows, create_input_node(math.prod(input_shape[1:])))
    with ExitStack() as hooks:
        for submodule in module.modules():
            if not isinstance(submodule, torch.jit.ScriptModule):
                hooks.enter_context(submodule.register_forward_pre_hook(tracer.push_module))
                hooks.enter_context(submodule.register_forward_hook(tracer.pop_module))
        with tracer:
            result = module(rows)

    outputs = [tracer.to_operand(tensor) for tensor in select_outputs(result)]
    nodes = [output.node for output in outputs if isinstance(output, TracedTensor)]
    if len(nodes) < len(outputs):
        raise UnsupportedModelError(
            "an output that PyTorch operations do not compute from its input"
        )
    return concatenate_nodes(nodes)


def _get_storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _is_full_view(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Return whether `view` holds every element of `base`, in the same order."""
    return view.numel() == base.numel() and view.is_contiguous()


def _is_random(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether an ATen call draws random numbers."""
    if get_operator_name(operator).startswith("rrelu"):
        return bool(get_operator_argument(operator, args, kwargs, "training"))
    return torch.Tag.nondeterministic_seeded in operator.tags


class _StorageRecord(NamedTuple):
    """The content of a storage. Holding `base` prevents the reuse of the storage's address."""

    base: torch.Tensor
    content: _StorageContent


class _OperatorTracer(TorchDispatchMode):
    """Records the graph node in each storage, so views and in-place operators need no rules.

    The error of an unsupported operator is recorded as its result's content, and is raised only if
    an output depends on that result.
    """

    def __init__(self) -> None:
        super().__init__()
        self._record_by_storage: dict[int, _StorageRecord] = {}
        self._module_name_stack: list[str] = []

    def push_module(self, module: nn.Module, _args: object) -> None:
        """Record that a forward pass of `module` has started, for use in error messages."""
        self._module_name_stack.append(type(module).__name__)

    def pop_module(self, _module: nn.Module, _args: object, _output: object) -> None:
        """Record that the innermost forward pass has finished."""
        self._module_name_stack.pop()

    def record_content(self, tensor: torch.Tensor, content: _StorageContent) -> None:
        """Record that `content` was written to `tensor`, which must span its whole storage."""
        storage_id = _get_storage_id(tensor)
        previous_record = self._record_by_storage.get(storage_id)
        base = tensor if previous_record is None else previous_record.base
        if not _is_full_view(tensor, base) or tensor.nbytes != tensor.untyped_storage().nbytes():
            content = UnsupportedModelError(
                "a write into a slice or a transpose of its activations"
            )
        self._record_by_storage[storage_id] = _StorageRecord(base=base, content=content)

    def is_traced(self, value: object) -> bool:
        """Return whether `value` is a tensor that depends on the module's input."""
        return isinstance(value, torch.Tensor) and _get_storage_id(value) in self._record_by_storage

    def to_operand(self, tensor: torch.Tensor) -> Operand:
        """Convert `tensor` to a traced tensor if it depends on the input, or else to an array."""
        if not self.is_traced(tensor):
            return tensor.detach().numpy().copy()
        base, content = self._record_by_storage[_get_storage_id(tensor)]
        if isinstance(content, UnsupportedModelError):
            raise content
        if _is_full_view(tensor, base):
            return TracedTensor(node=content, shape=tuple(tensor.shape))

        # The view's offset and strides are applied to the indices of the base's elements.
        traced_base = TracedTensor(node=content, shape=tuple(base.shape))
        base_indices = traced_base.get_flat_indices().ravel()
        start = tensor.storage_offset() - base.storage_offset()
        byte_strides = [base_indices.itemsize * stride for stride in tensor.stride()]
        view_indices = as_strided(base_indices[start:], tensor.shape, byte_strides)
        return traced_base.gather_elements(view_indices, "a slice or a transpose")

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = {} if kwargs is None else kwargs
        if not self._needs_tracing(func, args, kwargs):
            return func(*args, **kwargs)

        # The operands are converted first, because an in-place operator overwrites them.
        content: _StorageContent
        try:
            content = self._trace_call(func, args, kwargs)
        except UnsupportedModelError as error:
            content = error
        result = func(*args, **kwargs)
        if isinstance(result, int | float):
            # Python code could branch on the scalar, and probe rows cannot cover every branch.
            raise UnsupportedModelError(
                "Python code that reads tensor values (if, assert or .item())"
            )
        is_copy = get_operator_name(func) in _COPY_OPERATORS
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor):
                if is_copy and not output.is_floating_point():
                    content = UnsupportedModelError(f"a conversion to {output.dtype}")
                self.record_content(output, content)
        return result

    def _needs_tracing(
        self, operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> bool:
        """Return whether a call computes values that are random or depend on the input."""
        if operator.is_view:
            return False
        if _is_random(operator, args, kwargs):
            return True
        # Operators such as empty_like read only the shape of their operand.
        if get_operator_name(operator).endswith("_like"):
            return False
        return any(map(self.is_traced, tree_leaves((args, kwargs))))

    def _trace_call(
        self, operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> GraphNode:
        """Return the node for the result of an ATen call on PyTorch tensors."""
        description = get_operator_name(operator)
        if self._module_name_stack:
            description += f" (in {self._module_name_stack[-1]})"
        if _is_random(operator, args, kwargs):
            raise UnsupportedModelError(
                f"the random operation {description}, even in evaluation mode",
                "Pass training=self.training to a functional dropout.",
            )
        args, kwargs = tree_map_only(torch.Tensor, self.to_operand, (args, kwargs))
        return _trace_operator(operator, args, kwargs, description).node


def _trace_operator(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], description: str
) -> TracedTensor:
    """Trace an ATen call whose tensor arguments have been converted to operands."""
    name = get_operator_name(operator)
    if name in _COPY_OPERATORS:
        return args[0]
    if name in ("mm", "mv"):
        rows, weight = args
        return apply_matmul(rows, weight, description)
    if name == "addmm" and not kwargs:
        bias, rows, weight = args
        return apply_arithmetic(np.add, apply_matmul(rows, weight, description), bias, description)
    if name in _ARITHMETIC_OPERATORS and not kwargs and len(args) == 2:
        left, right = args
        return apply_arithmetic(_ARITHMETIC_OPERATORS[name], left, right, description)
    if name == "cat":
        axis = get_operator_argument(operator, args, kwargs, "dim")
        return concatenate_tensors(args[0], axis, description)
    if name == "celu":
        return apply_celu(args[0], get_operator_argument(operator, args, kwargs, "alpha"))
    # A uniform clamp is traced as a pointwise operator, since it may be part of an activation.
    if name in ("clamp", "clamp_min", "maximum") and has_per_unit_bounds(args):
        high = args[2] if len(args) > 2 else None
        return apply_clamp(args[0], description, low=args[1], high=high)
    if name in ("clamp_max", "minimum") and has_per_unit_bounds(args):
        return apply_clamp(args[0], description, low=None, high=args[1])
    if name.startswith("rrelu"):
        return _trace_rrelu(operator, args, kwargs)
    if name in _SOFTMAX_OPERATORS:
        logits: TracedTensor = args[0]
        return logits.apply_activation(_SOFTMAX_OPERATORS[name], axis=args[1])
    if "batch_norm" in name:
        return _trace_batch_norm(name, args, description)
    if is_pointwise(operator) and name not in _IMPUTATION_OPERATORS:
        return _trace_pointwise(operator, args, kwargs, description)
    raise UnsupportedModelError(description)


def _trace_rrelu(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TracedTensor:
    """Trace RReLU, which in evaluation mode is a leaky ReLU with the mean of its slope range."""
    tensor: TracedTensor = args[0]
    min_slope = get_operator_argument(operator, args, kwargs, "lower")
    max_slope = get_operator_argument(operator, args, kwargs, "upper")
    node = tensor.node.apply_activation(("leaky_relu", (min_slope + max_slope) / 2))
    return TracedTensor(node=node, shape=tensor.shape)


def _trace_batch_norm(name: str, args: Sequence[Any], description: str) -> TracedTensor:
    """Trace any variant of batch normalization that uses running statistics."""
    tensor, gain, shift, mean, variance, *options = args
    # The options end with epsilon, and start with the training flag if the variant has one.
    is_evaluation_mode = name.endswith(("no_training", "no_update")) or options[0] is False
    has_running_statistics = isinstance(mean, np.ndarray) and isinstance(variance, np.ndarray)
    if not (is_evaluation_mode and has_running_statistics):
        raise UnsupportedModelError(f"{description} with the statistics of each batch")
    return apply_batch_norm(
        tensor,
        gain=gain,
        shift=shift,
        mean=mean,
        variance=variance,
        epsilon=options[-1],
        description=description,
    )


def _trace_pointwise(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], description: str
) -> TracedTensor:
    """Trace a pointwise operator as a function that calls PyTorch on float64 values."""
    if any(isinstance(value, TracedTensor | np.ndarray) for value in kwargs.values()):
        raise UnsupportedModelError(description)
    operand_indices = [
        index for index, value in enumerate(args) if isinstance(value, TracedTensor | np.ndarray)
    ]

    def evaluate_arrays(*arrays: np.ndarray) -> np.ndarray:
        arguments = list(args)
        for index, array in zip(operand_indices, np.broadcast_arrays(*arrays), strict=True):
            dtype = torch.bool if array.dtype == bool else torch.float64
            arguments[index] = torch.tensor(array, dtype=dtype)
        return operator(*arguments, **kwargs).numpy()

    operands = [args[index] for index in operand_indices]
    return apply_pointwise(evaluate_arrays, operands, description)
