"""Detection of dense layers: products of rows with a parameter matrix, wherever they occur."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_MATMUL_FUNCTIONS = {"matmul", "__matmul__", "mm"}

# A parameter's or buffer's name, and one of its axes.
TensorAxis = tuple[str, int]


@dataclass(frozen=True)
class DenseLayer:
    """Identifies a dense layer by its parameter names. `input_axis` is an axis of the weight."""

    weight_name: str
    bias_name: str | None
    input_axis: int

    @property
    def name(self) -> str:
        return self.weight_name.removesuffix(".weight")

    @property
    def output_axis(self) -> int:
        return 1 - self.input_axis

    @property
    def input_key(self) -> TensorAxis:
        return self.weight_name, self.input_axis

    @property
    def output_key(self) -> TensorAxis:
        return self.weight_name, self.output_axis


# Runs the intercepted call, and returns the layer's outputs.
DenseCall = Callable[[], torch.Tensor]
DenseCallback = Callable[[DenseLayer, torch.Tensor, DenseCall], torch.Tensor]


class DenseCallInterceptor(TorchFunctionMode):
    """Replaces each call of a dense layer with `callback(layer, inputs, run_layer)`.

    Like any `TorchFunctionMode`, it also disables the fused path of PyTorch's transformer layers.
    """

    def __init__(self, module: nn.Module, callback: DenseCallback) -> None:
        super().__init__()
        self._names_by_id = {id(parameter): name for name, parameter in module.named_parameters()}
        self._parameters_by_transpose = {
            _get_view_key(parameter.T): parameter
            for parameter in module.parameters()
            if parameter.ndim == 2
        }
        self._callback = callback

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        function_name = getattr(func, "__name__", "")
        layer = None
        if function_name == "linear":
            arguments = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            inputs = arguments["input"]
            layer = self._find_layer(arguments["weight"], arguments.get("bias"), input_axis=1)
        elif function_name == "addmm" and len(args) == 3 and not kwargs:
            bias, inputs, weight = args
            layer = self._find_layer(weight, bias, input_axis=0)
        elif function_name in _MATMUL_FUNCTIONS and len(args) == 2 and not kwargs:
            inputs, weight = args
            layer = self._find_layer(weight, bias=None, input_axis=0)
        if layer is None:
            return func(*args, **kwargs)
        return self._callback(layer, inputs, lambda: func(*args, **kwargs))

    def _find_layer(
        self, weight: object, bias: torch.Tensor | None, input_axis: int
    ) -> DenseLayer | None:
        """Return the layer with these operands, or None if they are not the module's parameters."""
        if not isinstance(weight, torch.Tensor) or weight.ndim != 2:
            return None
        if id(weight) not in self._names_by_id:
            weight = self._parameters_by_transpose.get(_get_view_key(weight))
            if weight is None:
                return None
            input_axis = 1 - input_axis
        if bias is not None and (id(bias) not in self._names_by_id or bias.ndim != 1):
            return None
        return DenseLayer(
            weight_name=self._names_by_id[id(weight)],
            bias_name=self._names_by_id.get(id(bias)),
            input_axis=input_axis,
        )


def _get_view_key(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for identical views of the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()
