"""Export of a `Model` to a PyTorch module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import fx, nn

from mlprune.interop.common import collect_metadata, serialize_model_spec
from mlprune.interop.exporters._tensor_operations import (
    OperatorEmitter,
    Tensor,
    emit_preprocessing,
    emit_scaling,
    emit_target_decoding,
    get_scaling_steps,
    requires_preprocessing,
)
from mlprune.model import Model
from mlprune.network import split_activation

# Each factory takes the activation's parameter.
_ACTIVATION_FACTORIES: dict[str, Callable[[float], nn.Module]] = {
    "tanh": lambda _: nn.Tanh(),
    "logistic": lambda _: nn.Sigmoid(),
    "relu": lambda _: nn.ReLU(),
    "softmax": lambda _: nn.Softmax(dim=-1),
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    # The default threshold of 20 causes an error above the resolution of float64.
    "softplus": lambda beta: nn.Softplus(beta, threshold=40),
    "gelu": lambda _: nn.GELU(),
    "gelu_tanh": lambda _: nn.GELU("tanh"),
    "silu": lambda _: nn.SiLU(),
}
# Every other operator is the `torch` function with the same name in lower case.
_OPERATOR_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "Min": torch.clamp_max,
    "Max": torch.clamp_min,
    "Not": torch.logical_not,
    "CountTrue": lambda x: x.double().sum(-1, keepdim=True),
    "ToIndex": lambda x: x.long(),
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "ToFloat64": lambda x: x.double(),
    "Concat": lambda *blocks: torch.cat(blocks, -1),
    "SelectRows": lambda table, indices: torch.embedding(table, indices.squeeze(-1).long()),
    "SelectElements": lambda table, indices: (
        table.gather(1, indices.reshape(-1, table.size(0)).t()).t().reshape_as(indices)
    ),
}
# Three 24-bit significands hold the 53 bits of a float64.
_FLOAT32_TERM_COUNT = 3
_MAX_UNSCALED_EXPONENT = 64


def build_torch_module(model: Model) -> nn.Sequential:
    """Build the module for `model`. It contains only PyTorch's built-in classes."""
    network = model.network
    has_decoding = model.targets.has_decoding
    dtype = getattr(torch, network.dtype.name)
    input_scaling, output_scaling = get_scaling_steps(network)
    has_preprocessing = requires_preprocessing(model)

    modules: list[nn.Module] = []
    if has_preprocessing:
        preprocess = partial(emit_preprocessing, model=model)
        modules.append(_trace_module(preprocess, dtype, casts_output=False))
    else:
        modules.append(_build_infinity_check())

    network_start = len(modules)
    if has_preprocessing or input_scaling:
        modules.append(_trace_module(partial(emit_scaling, steps=input_scaling), dtype))
    for weights, biases, activation in zip(
        network.weights, network.biases, network.activations, strict=True
    ):
        modules.append(_build_linear_module(weights, biases))
        activation_name, parameter = split_activation(activation)
        if activation_name != "identity":
            modules.append(_ACTIVATION_FACTORIES[activation_name](parameter))
    if output_scaling:
        scale_outputs = partial(emit_scaling, steps=output_scaling)
        modules.append(_trace_module(scale_outputs, dtype, casts_output=not has_decoding))
    network_stop = len(modules)

    if model.encoding.exposure_column is not None:
        modules = [_multiply_by_exposure(nn.Sequential(*modules), model, dtype)]
    elif has_decoding:
        decode = partial(emit_target_decoding, raw_values=None, model=model)
        modules.append(_trace_module(decode, dtype))

    attributes = collect_metadata(model)
    attributes["classes_"] = attributes.pop("class_labels")
    # The importer reads this to recover the encoding and to locate the network's modules.
    model_spec = serialize_model_spec(model)
    attributes["_mlprune"] = (model_spec, len(modules), network_start, network_stop)
    sequential = nn.Sequential(*modules).eval()
    vars(sequential).update(attributes)
    return sequential


def _multiply_by_exposure(rate_module: nn.Module, model: Model, dtype: torch.dtype) -> nn.Module:
    """Return a module that decodes the outputs of `rate_module`, which needs their inputs too."""

    def emit_operations(emit: OperatorEmitter, x: Tensor) -> Tensor:
        outputs = x.tracer.create_proxy("call_module", "layers", (x,), {})
        return emit_target_decoding(emit, outputs, x, model)

    return _trace_module(emit_operations, dtype, layers=rate_module)


def _trace_module(
    emit_operations: Callable[[OperatorEmitter, Tensor], Tensor],
    dtype: torch.dtype,
    casts_output: bool = True,
    layers: nn.Module | None = None,
) -> nn.Module:
    """Trace `emit_operations` into a module that computes in float64, beside layers of `dtype`.

    With `casts_output`, the module returns the type of those layers. It may call `layers`.
    """
    buffer_owner = nn.Module()
    buffer_owner.register_module("layers", layers)
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def add_buffer(tensor: torch.Tensor) -> Tensor:
        name = f"constant_{len(graph.nodes)}"
        buffer_owner.register_buffer(name, tensor)
        return fx.Proxy(graph.get_attr(name), tracer)

    def add_constant(value: ArrayLike) -> Tensor:
        # `module.float()` would round a float64 buffer, so the value is rebuilt from float32 ones.
        terms, exponents = _split_into_float32(np.array(value, np.float64))
        if terms[1:].any():
            constant = add_buffer(torch.tensor(terms)).double().sum(0)
        else:
            constant = add_buffer(torch.tensor(terms[0])).double()
        if exponents.any():
            constant = constant * 2.0 ** add_buffer(torch.tensor(exponents)).double()
        return constant

    def cast_to_layer_dtype(x: Tensor) -> Tensor:
        # `module.float()` and `module.double()` convert this empty buffer along with the layers.
        return x.to(add_buffer(torch.empty(0, dtype=dtype)))

    def emit(operator: str, *operands: Any) -> Tensor:
        if operator == "SelectColumns":
            x, column_indices = operands
            return x.index_select(-1, add_buffer(torch.tensor(column_indices, dtype=torch.int64)))
        proxies = [
            operand if isinstance(operand, fx.Proxy) else add_constant(operand)
            for operand in operands
        ]
        if operator == "RoundToInputType":
            return cast_to_layer_dtype(proxies[0]).double()
        function = _OPERATOR_FUNCTIONS.get(operator) or getattr(torch, operator.lower())
        return function(*proxies)

    x = fx.Proxy(graph.placeholder("x"), tracer).double()
    result = emit_operations(emit, x)
    if casts_output:
        result = cast_to_layer_dtype(result)
    graph.output(result.node)
    return fx.GraphModule(buffer_owner, graph)


def _split_into_float32(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 terms and exponents for which `terms.sum(0) * 2**exponents` is `values`.

    An exponent is 0 unless the terms of its value would overflow or underflow without it.
    """
    _, exponents = np.frexp(values)
    exponents = np.where(np.abs(exponents) > _MAX_UNSCALED_EXPONENT, exponents - 1, 0)
    remainders = np.ldexp(values, -exponents)
    terms = []
    for _ in range(_FLOAT32_TERM_COUNT):
        terms.append(remainders.astype(np.float32))
        with np.errstate(invalid="ignore"):
            remainders = np.nan_to_num(remainders - terms[-1])
    return np.array(terms), exponents.astype(np.float32)


def _build_infinity_check() -> nn.Module:
    """Build a module that replaces infinity by NaN, since an activation could make it finite."""
    graph = fx.Graph()
    x: Tensor = fx.Proxy(graph.placeholder("x"), fx.proxy.GraphAppendingTracer(graph))
    graph.output((x + x * 0).node)
    return fx.GraphModule(nn.Module(), graph)


def _build_linear_module(weights: np.ndarray, biases: np.ndarray) -> nn.Linear:
    """Build a linear layer from `weights` of shape (inputs, units)."""
    # On the meta device, initialization does not advance the caller's random number generator.
    layer = nn.Linear(1, 1, device="meta")
    layer.in_features, layer.out_features = weights.shape
    layer.weight = nn.Parameter(torch.from_numpy(weights.T.copy()))
    layer.bias = nn.Parameter(torch.tensor(biases))
    return layer
