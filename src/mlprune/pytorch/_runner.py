"""Execution of an arbitrary PyTorch module on user-supplied batches, without modifying them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mlprune.interop import seed_generators
from mlprune.pytorch._batches import TensorTree, list_named_tensors, list_tensors, map_tensors

ForwardFunction = Callable[[nn.Module, TensorTree], TensorTree]
# The keys of padding masks in a dict batch, in order of precedence, and their values at padding.
_PADDING_MASK_VALUES = {
    "decoder_attention_mask": False,
    "attention_mask": False,
    "tgt_key_padding_mask": True,
    "src_key_padding_mask": True,
}
_MIN_EPSILON = 1e-7  # Comparisons in float64 are no stricter than those in float32.


@dataclass(frozen=True)
class ModuleRunner:
    """Calls a module on a batch, and selects the outputs to preserve.

    `keyword_names` are the keys of a dict batch that the module receives. If `seed` is set, the
    module samples random numbers, which are then the same in every call for one batch.
    """

    forward: ForwardFunction | None
    device: torch.device
    dtypes: frozenset[torch.dtype]
    signature: inspect.Signature
    keyword_names: frozenset[str]
    seed: int | None = None

    @classmethod
    def from_module(cls, module: nn.Module, forward: ForwardFunction | None) -> ModuleRunner:
        """Return a runner for `module` and its pruned copies."""
        device = next(module.parameters(), torch.empty(0)).device
        dtypes = frozenset(
            parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()
        )
        signature = _get_signature(module)
        # A wrapper passes its **kwargs on to the modules in it.
        is_wrapper = any(item.kind == item.VAR_KEYWORD for item in signature.parameters.values())
        recipients = {type(item): item for item in module.modules()} if is_wrapper else {}
        keyword_names = frozenset(signature.parameters).union(
            *(_get_signature(recipient).parameters for recipient in recipients.values())
        )
        return cls(forward, device, dtypes, signature, keyword_names)

    def copy_to_device(self, batch: TensorTree) -> TensorTree:
        """Copy `batch` to the module's device, since a module may modify its input in place."""

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            # NumPy defaults to float64, and a half-precision module runs in float32 on a CPU.
            dtype = None
            if tensor.is_floating_point() and len(self.dtypes) == 1:
                (dtype,) = self.dtypes
            return tensor.detach().to(self.device, dtype, copy=True)

        return map_tensors(copy_tensor, batch)

    def load_batch(self, batch: TensorTree) -> tuple[TensorTree, TensorTree | None]:
        """Copy `batch` to the device, and return its inputs and its targets.

        The targets are the last element of a tuple that has exactly one element more than the
        module has required arguments. Other batches have None.
        """
        batch = self.copy_to_device(batch)
        if self.forward is not None or not isinstance(batch, tuple | list):
            return batch, None
        inputs: TensorTree
        if batch and isinstance(batch[0], Mapping):
            input_count = 1
            inputs = batch[0]
        else:
            input_count = max(self._count_required_arguments(), 1)
            inputs = batch[:input_count]
        targets = batch[input_count] if len(batch) == input_count + 1 else None
        return inputs, targets

    def filter_inputs(self, inputs: TensorTree) -> TensorTree:
        """Drop the keyword arguments that the module does not declare, unless none would remain."""
        if not self._is_keyword_arguments(inputs):
            return inputs
        declared_inputs = {
            name: value for name, value in inputs.items() if name in self.keyword_names
        }
        return declared_inputs or inputs

    def compute_outputs(
        self, module: nn.Module, inputs: TensorTree, batch_index: int
    ) -> dict[str, torch.Tensor]:
        """Return the outputs to preserve, by name: the logits if any are named, else all."""
        seeding = (
            nullcontext()
            if self.seed is None
            else seed_generators(self.seed + batch_index, self.device)
        )
        try:
            with seeding:
                result = self._call_module(module, inputs)
        except Exception as error:  # The forward pass is user code, and may raise anything.
            message = f"The module rejects batch {batch_index} ({type(error).__name__}: {error})."
            if self.forward is None:
                message += " If it has another calling convention, pass `forward`."
            raise ValueError(message) from error
        outputs = {
            name: tensor
            for name, tensor in list_named_tensors(result)
            if tensor.is_floating_point() and tensor.ndim > 0
        }
        if not outputs:
            raise ValueError(
                f"The forward pass returns a {type(result).__name__} with no rows of "
                "floating-point numbers. Pass a `forward(module, batch)` that returns the tensor "
                "to preserve."
            )
        logits = {name: tensor for name, tensor in outputs.items() if name.endswith("logits")}
        return logits or outputs

    def run_batch(
        self, module: nn.Module, batch: TensorTree, batch_index: int = 0
    ) -> dict[str, torch.Tensor]:
        """Return the outputs to preserve for a whole batch, which may have targets."""
        inputs, _ = self.load_batch(batch)
        return self.compute_outputs(module, inputs, batch_index)

    def make_deterministic(self, module: nn.Module, first_batch: TensorTree) -> ModuleRunner:
        """Return a runner that repeats the module's outputs, or raise ValueError if none can."""

        def is_repeatable(runner: ModuleRunner) -> bool:
            outputs = runner.run_batch(module, first_batch).values()
            repeated_outputs = runner.run_batch(module, first_batch).values()
            return all(map(is_close, outputs, repeated_outputs, strict=True))

        if is_repeatable(self):
            return self
        seeded_runner = replace(self, seed=int(torch.randint(2**31, ())))
        with _DropoutDetector() as detector:
            is_seedable = is_repeatable(seeded_runner)
        if detector.has_dropout:
            raise ValueError(
                "The module's outputs are random, because it calls a functional dropout even in "
                "evaluation mode. Pass training=self.training to that call."
            )
        if not is_seedable:
            raise ValueError(
                "The module's outputs differ between two calls on the same batch, even with the "
                "same PyTorch seed. It must keep no state, and use no other random generator."
            )
        return seeded_runner

    def _count_required_arguments(self) -> int:
        required_parameters = [
            parameter
            for parameter in self.signature.parameters.values()
            if parameter.default is parameter.empty
            and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        return len(required_parameters)

    def _call_module(self, module: nn.Module, inputs: TensorTree) -> TensorTree:
        if self.forward is not None:
            return self.forward(module, inputs)
        if isinstance(inputs, tuple | list):
            return module(*inputs)
        if self._is_keyword_arguments(inputs):
            return module(**self.filter_inputs(inputs))
        return module(inputs)

    def _is_keyword_arguments(self, inputs: TensorTree) -> bool:
        """Return whether `inputs` is a dict of keyword arguments, as opposed to one argument."""
        if self.forward is not None or not isinstance(inputs, Mapping):
            return False
        first_parameter = next(iter(self.signature.parameters.values()))
        has_default = first_parameter.default is not first_parameter.empty
        if has_default or first_parameter.kind >= first_parameter.VAR_POSITIONAL:
            return True
        return any(key in self.signature.parameters for key in inputs)


class _DropoutDetector(TorchFunctionMode):
    """Records whether a dropout function is called in training mode."""

    has_dropout = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (
            "dropout" in getattr(func, "__name__", "")
            and kwargs.get("training")
            and kwargs.get("p")
        ):
            self.has_dropout = True
        return func(*args, **kwargs)


def _get_signature(module: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(module.forward)
    except ValueError, AttributeError:  # A TorchScript module has no signature.
        return inspect.signature(lambda x: x)


def is_close(expected: torch.Tensor, actual: torch.Tensor, epsilon: float = 0.0) -> bool:
    """Return whether two tensors differ only by rounding error. Non-finite values count as zero.

    `epsilon` is the precision of the computation, if that is below the tensors' own.
    """
    if expected.shape != actual.shape:
        return False
    expected = expected.nan_to_num(nan=0, posinf=0, neginf=0)
    actual = actual.nan_to_num(nan=0, posinf=0, neginf=0)
    relative_tolerance = max(torch.finfo(expected.dtype).eps, epsilon, _MIN_EPSILON) ** 0.5
    return bool((expected - actual).norm() <= relative_tolerance * expected.norm())


def _iter_token_masks(inputs: TensorTree) -> Iterator[torch.Tensor]:
    """Yield each mask of the tokens that are not padding, of shape (sequences, positions)."""
    if not isinstance(inputs, Mapping):
        return
    has_decoder = "decoder_input_ids" in inputs
    for key, padding_value in _PADDING_MASK_VALUES.items():
        mask = inputs.get(key)
        is_applicable = "decoder" in key or not has_decoder
        if is_applicable and isinstance(mask, torch.Tensor) and mask.ndim == 2:
            yield mask.bool() != padding_value


def get_non_padding_mask(inputs: TensorTree, row_shape: tuple[int, ...]) -> torch.Tensor | None:
    """Return which rows are not padding, in a tensor whose leading dimensions are `row_shape`.

    The result is None if `inputs` has no padding mask that fits that shape.
    """
    for is_token in _iter_token_masks(inputs):
        # Next-token logits often omit the last position.
        has_next_token = is_token[:, :-1] & is_token[:, 1:]
        for candidate in (is_token, is_token.T, has_next_token):
            if row_shape in (candidate.shape, (candidate.numel(),)):
                return candidate.reshape(row_shape)
    return None


def find_pooled_outputs(runner: ModuleRunner, module: nn.Module, batch: TensorTree) -> set[int]:
    """Return the indices of the outputs whose shape stays the same if the sequences are shortened.

    No padding mask applies to those, even if one of their axes happens to have its length.
    """
    inputs, _ = runner.load_batch(batch)
    mask_shapes = {mask.shape for mask in _iter_token_masks(inputs)}
    if not mask_shapes:
        return set()

    def shorten_sequences(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:, :-1].contiguous() if tensor.shape[:2] in mask_shapes else tensor

    outputs = runner.run_batch(module, batch).values()
    try:
        shortened_outputs = runner.compute_outputs(
            module, map_tensors(shorten_sequences, inputs), 0
        )
    except ValueError:  # The module takes sequences of one length only.
        return set()
    pairs = enumerate(zip(outputs, shortened_outputs.values(), strict=True))
    return {index for index, (output, shortened) in pairs if output.shape == shortened.shape}


def require_finite(inputs: TensorTree, outputs: TensorTree, batch_index: int) -> None:
    """Raise `ValueError` if `outputs` has NaN or infinity, stating whether `inputs` has too."""
    if _is_finite(outputs):
        return
    if _is_finite(inputs):
        raise ValueError(
            f"The module returns NaN or infinity on batch {batch_index}, whose inputs are finite."
        )
    raise ValueError(f"Batch {batch_index} has NaN or infinity, and so do the module's outputs.")


def _is_finite(tree: TensorTree) -> bool:
    return all(tensor.isfinite().all() for tensor in list_tensors(tree))


def promote_to_float32(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` with at least the precision of float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
