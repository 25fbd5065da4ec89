"""PyTorch helpers that the importer and the module pruner share."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload

HALF_PRECISION_DTYPES = (torch.float16, torch.bfloat16)
# Some PyTorch releases do not tag these elementwise operators as pointwise.
_UNTAGGED_POINTWISE_OPERATORS = {
    "_prelu_kernel",
    "celu",
    "elu",
    "gelu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_sigmoid_forward",
    "masked_fill",
    "mish",
    "relu",
    "rrelu_with_noise",
    "rsub",
    "silu",
    "softplus",
    "softshrink",
    "threshold",
    "where",
}


@contextmanager
def seed_generators(seed: int, device: torch.device | None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their states on exit."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


@contextmanager
def isolate_torch_state(seed: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Disable gradients and seed the generators, restoring the caller's state on exit.

    Inference mode is turned off, so that code in the block can enable gradients again.
    """
    with torch.inference_mode(False), torch.no_grad(), seed_generators(seed, device):
        yield


def copy_module(
    module: nn.Module, convert_tensor: Callable[[str, torch.Tensor], torch.Tensor]
) -> nn.Module:
    """Deep-copy `module`, replacing each parameter and buffer by `convert_tensor(name, tensor)`."""
    parameters = dict(module.named_parameters())
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"The model's parameter {name!r} has no values: it is lazy or on the meta device."
            )

    memo: dict[int, torch.Tensor] = {}
    # weight_norm, torch.nn.utils.prune and cached activations leave non-leaf tensors in a module's
    # attributes, and deepcopy rejects those.
    for submodule in module.modules():
        for attribute in vars(submodule).values():
            if isinstance(attribute, torch.Tensor) and not attribute.is_leaf:
                memo[id(attribute)] = attribute.detach().clone()
    for name, buffer in module.named_buffers():
        memo[id(buffer)] = convert_tensor(name, buffer.detach())
    for name, parameter in parameters.items():
        values = convert_tensor(name, parameter.detach())
        memo[id(parameter)] = nn.Parameter(values, requires_grad=parameter.requires_grad)
    try:
        return copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"The model cannot be copied ({error}).") from error


def create_frozen_copy(module: nn.Module) -> nn.Module:
    """Return a copy of `module` in evaluation mode, with gradients disabled.

    The copy shares the memory of the weight matrices, except that half-precision tensors on the
    CPU are converted to float32.
    """

    def share_or_copy_tensor(_name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype in HALF_PRECISION_DTYPES and tensor.is_cpu:
            return tensor.float()
        if tensor.ndim > 1 and not tensor.is_inference():
            return tensor
        return tensor.clone()

    frozen_module = copy_module(module, share_or_copy_tensor)
    for parameter in frozen_module.parameters():
        parameter.requires_grad = False
    # A module from torch.export cannot change its mode.
    with suppress(NotImplementedError):
        frozen_module.eval()
    return frozen_module


def get_operator_argument(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], name: str
) -> Any:
    """Return the argument `name` of an ATen call, or None if `operator` has no such argument.

    The dispatcher omits an argument that has its default value, so that is read from the schema.
    """
    for index, argument in enumerate(operator._schema.arguments):
        if argument.name != name:
            continue
        if index < len(args):
            return args[index]
        return kwargs.get(name, argument.default_value)
    return None


def get_operator_name(operator: OpOverload) -> str:
    """Return the name of an ATen operator, without the suffix of an in-place variant."""
    return operator.overloadpacket.__name__.removesuffix("_")


def is_pointwise(operator: OpOverload) -> bool:
    """Return whether an ATen operator is applied to each element independently."""
    return (
        torch.Tag.pointwise in operator.tags
        or get_operator_name(operator) in _UNTAGGED_POINTWISE_OPERATORS
    )
