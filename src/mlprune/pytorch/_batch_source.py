"""The split of the batches into training and validation data, and the selection of output rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from mlprune.pytorch._batches import TensorTree
from mlprune.pytorch._runner import (
    ModuleRunner,
    get_non_padding_mask,
    promote_to_float32,
    require_finite,
)

# One batch in this many is held out for validation, or one row if there are fewer batches.
_VALIDATION_STRIDE = 8
_TARGET_VALIDATION_BATCH_COUNT = 64  # More batches would only slow down each validation.
_INVERSE_GOLDEN_RATIO = 0.6180339887

# One matrix for each output tensor (head) of a module, with a row for each sample or token.
HeadOutputs = list[torch.Tensor]


@dataclass(frozen=True)
class BatchSource:
    """Iterates over the subset of `batches` at `indices`.

    If `selects_validation_rows` is True, only the validation rows of each batch are used. If it is
    False, only the training rows are. If it is None, all rows are. `pooled_outputs` has the indices
    of the outputs to which no padding mask applies.
    """

    runner: ModuleRunner
    batches: Sequence[TensorTree]
    indices: Sequence[int]
    pooled_outputs: Collection[int] = ()
    selects_validation_rows: bool | None = None

    def split_validation(self) -> tuple[BatchSource, BatchSource]:
        """Return the training batches and the validation batches."""
        if len(self.indices) < _VALIDATION_STRIDE:
            training_batches = replace(self, selects_validation_rows=False)
            validation_batches = replace(self, selects_validation_rows=True)
            return training_batches, validation_batches
        stride = max(_VALIDATION_STRIDE, len(self.indices) // _TARGET_VALIDATION_BATCH_COUNT)
        offset = stride // 2
        training_indices = [index for index in self.indices if index % stride != offset]
        validation_indices = self.indices[offset::stride]
        return replace(self, indices=training_indices), replace(self, indices=validation_indices)

    @property
    def row_fraction(self) -> float:
        """The fraction of each batch's rows that is used."""
        if self.selects_validation_rows is None:
            return 1
        return (1 if self.selects_validation_rows else _VALIDATION_STRIDE - 1) / _VALIDATION_STRIDE

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.get_batch, self.indices)

    def iter_low_discrepancy(self) -> Iterator[Batch]:
        """Iterate in an order in which every prefix is representative, even of sorted data."""
        indices = sorted(self.indices, key=lambda index: index * _INVERSE_GOLDEN_RATIO % 1)
        return map(self.get_batch, indices)

    def get_batch(self, index: int) -> Batch:
        """Return a copy of `batches[index]` on the module's device."""
        inputs, targets = self.runner.load_batch(self.batches[index])
        return Batch(batch_source=self, index=index, inputs=inputs, targets=targets)


@dataclass(frozen=True)
class Batch:
    """Holds the inputs and the optional targets of one batch, on the module's device."""

    batch_source: BatchSource
    index: int
    inputs: TensorTree
    targets: TensorTree | None

    def select_rows(self, tensor: torch.Tensor, output_index: int) -> torch.Tensor:
        """Return an output as a matrix, without padding and without the rows of the other split."""
        source = self.batch_source
        inputs = None if output_index in source.pooled_outputs else self.inputs
        is_scalar_per_token = (
            tensor.ndim == 2 and get_non_padding_mask(inputs, tensor.shape) is not None
        )
        if tensor.ndim == 1 or is_scalar_per_token:
            tensor = tensor[..., None]
        row_shape = tensor.shape[:-1]
        row_mask = get_non_padding_mask(inputs, row_shape)
        if source.selects_validation_rows is not None:
            # Whole samples are held out or, if there is only one, some of its rows.
            is_lone_sample = len(source.batches) == len(tensor) == 1
            sample_count = row_shape.numel() if is_lone_sample else len(tensor)
            shifted_indices = torch.arange(sample_count, device=tensor.device) + self.index
            is_validation = shifted_indices % _VALIDATION_STRIDE == 1
            split_mask = is_validation == source.selects_validation_rows
            rows_per_sample = row_shape.numel() // max(1, sample_count)
            split_mask = split_mask.repeat_interleave(rows_per_sample).reshape(row_shape)
            row_mask = split_mask if row_mask is None else row_mask & split_mask
        if row_mask is None or row_mask.all():
            return tensor.flatten(0, -2)
        return tensor[row_mask]

    def select_target_rows(self) -> torch.Tensor | None:
        """Return the selected rows of the targets, or None unless they are a non-scalar tensor."""
        if isinstance(self.targets, torch.Tensor) and self.targets.ndim > 0:
            return self.select_rows(self.targets, 0)
        return None

    def compute_heads(self, module: nn.Module) -> HeadOutputs:
        """Run `module` on this batch, and return the selected rows of each output."""
        runner = self.batch_source.runner
        outputs = runner.compute_outputs(module, runner.copy_to_device(self.inputs), self.index)
        return [
            self.select_rows(promote_to_float32(output), index)
            for index, output in enumerate(outputs.values())
        ]

    def compute_finite_heads(self, module: nn.Module, are_logits: bool) -> HeadOutputs:
        """Return `compute_heads(module)`, and raise `ValueError` if it has NaN or infinity.

        With `are_logits`, minus infinity is allowed, since it marks an impossible class.
        """
        heads = self.compute_heads(module)
        # The row maximum propagates NaN, and avoids a copy of a language model's logits.
        checked_values = [head.amax(-1) for head in heads] if are_logits else heads
        require_finite(self.inputs, checked_values, self.index)
        return heads
