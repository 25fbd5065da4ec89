"""The attributes that state the sizes of a module's tensors, and `load_module`'s resizing.

They are derived from the shapes alone, so that a state dict suffices to restore a pruned module.
"""

import re
from collections.abc import Mapping
from fractions import Fraction

import torch
from torch import nn

type TensorShapes = Mapping[str, torch.Size]

# The attributes of nn.Linear, Hugging Face's Conv1D and nn.PReLU that state the size of an axis of
# `weight`, with that axis.
_AXIS_BY_WEIGHT_ATTRIBUTE = {
    "out_features": 0,
    "in_features": 1,
    "nx": 0,
    "nf": 1,
    "num_parameters": 0,
}
_QUERY_LAYER_PATTERN = re.compile(r"(?i)(^|_)(w?q(kv)?|query|queries|c_attn|in_proj)(_|$)")
HEAD_COUNT_PATTERN = re.compile(r"(?i)(^|_)(heads|n_?heads?|num_head)(_kv)?$")
_TOTAL_SIZE_PATTERN = re.compile(
    r"(?i)^(dim|d_model|d_out|n_embd|(all_head|split|inner|embed|attn|hidden|q|kv)_(size|dim))$"
)


def get_tensor_shapes(module: nn.Module) -> dict[str, torch.Size]:
    """Return the shape of each parameter and buffer, under every name that it has."""
    named_tensors = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    return {name: tensor.shape for name, tensor in named_tensors}


def update_size_attributes(module: nn.Module, original_shapes: TensorShapes) -> None:
    """Update the attributes, such as `in_features`, that state one of `original_shapes`."""
    original_width = None
    width = None
    for prefix, layer in module.named_modules():
        prefix = f"{prefix}." if prefix else ""
        if isinstance(layer, nn.Linear) and f"{prefix}weight" in original_shapes:
            original_width = original_shapes[f"{prefix}weight"][0]
            width = len(layer.weight)
        # A normalization without a gain is taken to follow the linear layer declared before it.
        has_no_gain = getattr(layer, "weight", None) is None
        if has_no_gain and getattr(layer, "normalized_shape", None) == (original_width,):
            layer.normalized_shape = (width,)  # type: ignore[assignment]
        for name, tensor in (*layer.named_parameters("", False), *layer.named_buffers("", False)):
            _update_layer_sizes(layer, name, original_shapes[prefix + name], tensor.shape)
        for name, child in layer.named_children():
            if _QUERY_LAYER_PATTERN.search(name):
                fraction = _get_output_fraction(child, f"{prefix}{name}.", original_shapes)
                if fraction != 1:
                    _update_attention_sizes(layer, prefix, fraction, original_shapes)
                    break


def _update_layer_sizes(
    layer: nn.Module, tensor_name: str, original_shape: torch.Size, shape: torch.Size
) -> None:
    if shape == original_shape:
        return
    # A batch norm may have running statistics but no weight.
    axis_by_attribute = {"num_features": 0}
    if tensor_name == "weight":
        axis_by_attribute |= _AXIS_BY_WEIGHT_ATTRIBUTE
        if getattr(layer, "normalized_shape", None) == tuple(original_shape):
            layer.normalized_shape = tuple(shape)  # type: ignore[assignment]
    for attribute, axis in axis_by_attribute.items():
        if axis < len(shape) and getattr(layer, attribute, None) == original_shape[axis]:
            setattr(layer, attribute, shape[axis])


def _get_output_fraction(layer: nn.Module, prefix: str, original_shapes: TensorShapes) -> Fraction:
    """Return the fraction of its outputs that a dense layer, or a wrapper of one, still has."""
    for name, weight in layer.named_parameters():
        if weight.ndim == 2:
            is_transposed = hasattr(layer.get_submodule(name.rpartition(".")[0]), "nf")
            axis = 1 if is_transposed else 0
            return Fraction(weight.shape[axis], original_shapes[prefix + name][axis] or 1)
    return Fraction(1)


def _update_attention_sizes(
    attention: nn.Module, prefix: str, fraction: Fraction, original_shapes: TensorShapes
) -> None:
    """Multiply the head counts and the total sizes of the heads by `fraction`."""
    scaled_sizes = {
        original_size
        for name, shape in get_tensor_shapes(attention).items()
        for size, original_size in zip(shape, original_shapes[prefix + name], strict=True)
        if size == original_size * fraction
    }
    for name, value in list(vars(attention).items()):
        if type(value) is not int:
            continue
        is_total_size = value in scaled_sizes and _TOTAL_SIZE_PATTERN.search(name)
        if is_total_size or HEAD_COUNT_PATTERN.search(name):
            setattr(attention, name, int(value * fraction))


def resize_module(module: nn.Module, state_dict: Mapping[str, torch.Tensor]) -> None:
    """Shrink the tensors of `module` to the shapes in `state_dict`, and load their values."""
    tensors = module.state_dict(keep_vars=True)
    # A safetensors file has only one name of a tied tensor.
    values_by_id = {id(tensors[name]): state_dict[name] for name in tensors if name in state_dict}
    missing_names = [name for name in tensors if id(tensors[name]) not in values_by_id]
    unexpected_names = [name for name in state_dict if name not in tensors]
    if missing_names or unexpected_names:
        raise ValueError(
            f"The weights are not those of a {type(module).__name__}: they lack "
            f"{len(missing_names)} tensors {missing_names[:3]}, and have {len(unexpected_names)} "
            f"unexpected ones {unexpected_names[:3]}."
        )
    complete_state = {name: values_by_id[id(tensor)] for name, tensor in tensors.items()}
    resized_tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor) and tensor.shape != complete_state[name].shape
    }
    for name, tensor in resized_tensors.items():
        shape = complete_state[name].shape
        if len(shape) != tensor.ndim or any(map(int.__gt__, shape, tensor.shape, strict=True)):
            raise ValueError(
                f"The weights have shape {tuple(shape)} for {name}, which pruning cannot produce "
                f"from the module's {tuple(tensor.shape)}."
            )

    original_shapes = get_tensor_shapes(module)
    for name, tensor in resized_tensors.items():
        tensor.grad = None
        tensor.data = tensor.new_empty(complete_state[name].shape)
    update_size_attributes(module, original_shapes)
    module.load_state_dict(complete_state)
