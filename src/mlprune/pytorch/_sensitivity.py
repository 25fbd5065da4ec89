"""Sensitivity analysis by autograd, for a PyTorch module that cannot be imported as a `Network`."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import nn

from mlprune._utils import OutputKind, Task, check_limit, track_progress
from mlprune.analysis import AnalysisMetadata, Sensitivity, SummaryStatistics
from mlprune.data import (
    TableLike,
    as_frame,
    get_column_names,
    is_dask_collection,
    is_frame,
    is_path_or_paths,
    read_chunks,
)
from mlprune.interop import create_frozen_copy, isolate_torch_state
from mlprune.pytorch._batches import (
    BATCH_SIZE,
    TensorTree,
    list_named_tensors,
    map_tensors,
    open_batches,
)
from mlprune.pytorch._runner import ForwardFunction, ModuleRunner, require_finite

_SAMPLED_BATCH_COUNT = 32  # The batches from which non-differentiable columns are resampled.
_MAX_OUTPUT_COUNT = 4096  # Each output needs one backward pass.


def compute_module_sensitivity(
    module: nn.Module,
    X: Any,
    forward: ForwardFunction | None,
    measures: set[str],
    output: OutputKind,
    task: Task,
) -> Sensitivity:
    """Compute the sensitivity `measures` of `module`, one batch at a time on its own device."""
    column_names: list[str] = []
    with isolate_torch_state(), open_batches(_as_batches(X, column_names)) as batches:
        analyzer = _AutogradAnalyzer(create_frozen_copy(module), forward, batches, output, task)
        metadata = analyzer.build_metadata(column_names)
        with track_progress(len(batches), "Sensitivity", "batches") as advance:

            def summarize_batch(batch_index: int) -> Sensitivity:
                advance()
                return analyzer.summarize_batch(batch_index, metadata, measures)

            return reduce(Sensitivity.merge, map(summarize_batch, range(len(batches))))


def _as_batches(X: Any, column_names: list[str]) -> Any:
    """Return a data frame, files or a nested list as an iterator of arrays, and other `X` as is.

    Consuming the iterator stores the table's column names in `column_names`.
    """

    def iter_arrays(tables: Iterable[TableLike]) -> Iterator[np.ndarray]:
        for table in tables:
            column_names[:] = get_column_names(table) or ()
            array = np.asarray(table)
            if array.dtype == object:
                array = array.astype(float)
            yield from np.split(array, range(BATCH_SIZE, len(array), BATCH_SIZE))

    if is_path_or_paths(X) or is_dask_collection(X):
        return iter_arrays(chunk.table for chunk in read_chunks(X))
    table = as_frame(X)
    if is_frame(table) or _is_nested_number_list(X):
        return iter_arrays([table])
    return X


def _is_nested_number_list(X: object) -> bool:
    """Return whether `X` is a list of rows, each of which is a list of numbers."""
    if not isinstance(X, list) or not X:
        return False
    first_row = X[0]
    return isinstance(first_row, list) and len(first_row) > 0 and isinstance(first_row[0], Number)


class _AutogradAnalyzer:
    """Computes the Jacobian of a module's outputs with respect to its input columns.

    The columns are the flattened elements of every input tensor except masks and labels. For a
    column whose derivative is always zero, such as an embedding index, the derivative is replaced
    by the change in the outputs when the column is resampled from other rows.
    """

    def __init__(
        self,
        module: nn.Module,
        forward: ForwardFunction | None,
        batches: Sequence[TensorTree],
        output: OutputKind,
        task: Task,
    ) -> None:
        self._module = module
        self._batches = batches
        self._runner = ModuleRunner.from_module(module, forward).make_deterministic(
            module, batches[0]
        )
        heads = self._runner.run_batch(module, batches[0])
        if output == "logit" and task == "regression":
            raise ValueError("output='logit' requires a classifier, but task='regression'.")
        has_named_logits = all(
            name.endswith("logits") and _count_columns(head) > 1 for name, head in heads.items()
        )
        if task == "auto":
            task = "classification" if has_named_logits or output == "logit" else "regression"
        self._task: Task = task
        self._output_kind: OutputKind = "response"
        if task == "classification" and output != "response":
            self._output_kind = "logit"

        row_count = len(next(iter(heads.values())))
        first_inputs = self._runner.filter_inputs(self._load_inputs(0))
        self._input_shapes = {
            name: tensor.shape[1:]
            for name, tensor in list_named_tensors(first_inputs)
            if tensor.shape[:1] == (row_count,) and not name.endswith(("mask", "labels"))
        }
        if not self._input_shapes:
            raise ValueError(
                "The module's outputs must have one row for each row of its inputs, but they have "
                f"{row_count:,} rows on batch 0 and no input tensor does."
            )
        self._output_shapes = {name: head.shape[1:] for name, head in heads.items()}
        output_count = sum(map(_count_columns, heads.values()))
        check_limit(output_count, _MAX_OUTPUT_COUNT, "outputs (pass `forward` to select fewer)")

        evenly_spaced_positions = np.linspace(0, len(batches) - 1, _SAMPLED_BATCH_COUNT)
        sampled_indices = np.unique(evenly_spaced_positions.astype(int))
        self._sampled_rows = torch.cat([self._load_input_matrix(i) for i in sampled_indices])
        self._resampled_columns = self._find_columns_without_gradient(sampled_indices)

    def build_metadata(self, column_names: Sequence[str]) -> AnalysisMetadata:
        """Return the result's metadata, with generated input names if `column_names` is empty."""
        parameter_sums = np.array([float(weight.sum()) for weight in self._module.parameters()])
        return AnalysisMetadata(
            task=self._task,
            output=self._output_kind,
            layer=0,
            checksum=zlib.crc32(parameter_sums.tobytes()),
            input_names=tuple(column_names) or _generate_column_names(self._input_shapes, "x"),
            output_names=_generate_column_names(self._output_shapes, "y"),
        )

    def summarize_batch(
        self, batch_index: int, metadata: AnalysisMetadata, measures: set[str]
    ) -> Sensitivity:
        """Return the sensitivity `measures` on one batch."""
        outputs, jacobian = self._compute_jacobian(batch_index)
        input_matrix = self._load_input_matrix(batch_index)
        input_statistics = _summarize_columns(input_matrix.numpy())
        for column in self._resampled_columns:
            jacobian[..., column] = self._compute_resampled_outputs(batch_index, column) - outputs
            # Resampling counts as a step of 1, and moves a value by √2 standard deviations.
            input_statistics.mean[column] = 0
            input_statistics.std[column] = 0.5**0.5
            input_statistics.min[column] = 0
            input_statistics.max[column] = 1
        require_finite(input_matrix, jacobian, batch_index)
        derivatives = jacobian.numpy()
        values_by_measure = {
            "msa": np.sqrt(np.square(derivatives).mean(0)),
            "mean_abs": np.abs(derivatives).mean(0),
            "max_abs": np.abs(derivatives).max(0),
            "mean": derivatives.mean(0),
            "std": derivatives.std(0),
        }
        return Sensitivity(
            metadata,
            n_rows=len(derivatives),
            inputs=input_statistics,
            outputs=_summarize_columns(outputs.numpy()),
            **{name: values_by_measure[name] for name in measures},
        )

    def _load_inputs(self, batch_index: int) -> TensorTree:
        inputs, _ = self._runner.load_batch(self._batches[batch_index])
        return inputs

    def _load_input_matrix(self, batch_index: int) -> torch.Tensor:
        """Return the input columns of one batch, as a float64 matrix."""
        inputs = self._load_inputs(batch_index)
        return _to_float64_matrix(self._select_input_tensors(inputs, batch_index))

    def _select_input_tensors(self, inputs: TensorTree, batch_index: int) -> list[torch.Tensor]:
        """Return the tensors that hold the input columns, which must match those of batch 0."""
        tensors_by_name = dict(list_named_tensors(inputs))
        for name, shape in self._input_shapes.items():
            if name not in tensors_by_name or tensors_by_name[name].shape[1:] != shape:
                raise ValueError(
                    f"Batch {batch_index} has different columns from batch 0: expected an input "
                    f"tensor {name!r} with rows of shape {tuple(shape)}."
                )
        return [tensors_by_name[name] for name in self._input_shapes]

    def _find_columns_without_gradient(self, batch_indices: Iterable[int]) -> list[int]:
        """Return the input columns whose derivatives are zero on all of these batches."""
        has_gradient = torch.zeros(self._sampled_rows.shape[1], dtype=torch.bool)
        for batch_index in batch_indices:
            if has_gradient.all():
                break
            _, jacobian = self._compute_jacobian(batch_index)
            has_gradient |= jacobian.any(0).any(0)
        return (~has_gradient).nonzero()[:, 0].tolist()

    def _compute_outputs(self, inputs: TensorTree, batch_index: int) -> torch.Tensor:
        """Return the outputs to differentiate, as one matrix."""
        # The module may modify its inputs in place.
        input_copies = map_tensors(torch.clone, inputs)
        heads = self._runner.compute_outputs(self._module, input_copies, batch_index).values()
        outputs = torch.hstack([_flatten_rows(self._transform_head(head)) for head in heads])
        require_finite(inputs, outputs, batch_index)
        return outputs

    def _transform_head(self, head: torch.Tensor) -> torch.Tensor:
        """Convert a classifier's logits to probabilities, or center them, as `output` requests."""
        if self._task != "classification":
            return head
        is_multiclass = _count_columns(head) > 1
        if self._output_kind == "response":
            return head.softmax(-1) if is_multiclass else head.sigmoid()
        return head - head.mean(-1, keepdim=True) if is_multiclass else head

    def _compute_jacobian(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one batch's outputs, and their Jacobian of shape (rows, outputs, columns)."""
        inputs = self._load_inputs(batch_index)
        tensors = self._select_input_tensors(inputs, batch_index)
        leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        output_gradients = []
        with torch.enable_grad():
            outputs = self._compute_outputs(inputs, batch_index)
            for output_sum in outputs.sum(0):
                if leaves and output_sum.requires_grad:
                    for leaf in leaves:
                        leaf.grad = None
                    output_sum.backward(inputs=leaves, retain_graph=True)
                gradients = [
                    torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                    for tensor in tensors
                ]
                output_gradients.append(_to_float64_matrix(gradients))
        return _to_float64_matrix([outputs]), torch.stack(output_gradients, dim=1)

    def _compute_resampled_outputs(self, batch_index: int, column: int) -> torch.Tensor:
        """Return one batch's outputs, with `column` resampled from random other rows."""
        inputs = self._load_inputs(batch_index)
        flat_index = column
        for tensor in self._select_input_tensors(inputs, batch_index):
            if 0 <= flat_index < _count_columns(tensor):
                row_indices = torch.randint(len(self._sampled_rows), (len(tensor),))
                values = self._sampled_rows[row_indices, column]
                coordinates = np.unravel_index(flat_index, tensor.shape[1:])
                column_index: list[slice | int] = [slice(None), *map(int, coordinates)]
                tensor[tuple(column_index)] = values.to(tensor)
            flat_index -= _count_columns(tensor)
        return _to_float64_matrix([self._compute_outputs(inputs, batch_index)])


def _count_columns(tensor: torch.Tensor) -> int:
    """Return the number of elements in one row of `tensor`."""
    return tensor[0].numel()


def _flatten_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(len(tensor), -1)


def _to_float64_matrix(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate the flattened rows of `tensors` into one float64 matrix on the CPU."""
    return torch.hstack([_flatten_rows(tensor.detach().cpu().double()) for tensor in tensors])


def _summarize_columns(rows: np.ndarray) -> SummaryStatistics:
    return SummaryStatistics(mean=rows.mean(0), std=rows.std(0), min=rows.min(0), max=rows.max(0))


def _generate_column_names(row_shapes: Mapping[str, torch.Size], prefix: str) -> tuple[str, ...]:
    """Return a name for each column of the tensors whose paths and row shapes are `row_shapes`.

    With `prefix` "x", the columns of a single unnamed tensor are `x0`, `x1` and so on. Other
    columns are named by their tensor's key or position, as in `numbers[1]` or `x0[1]`.
    """
    if list(row_shapes) in ([""], ["0"]):
        (shape,) = row_shapes.values()
        return tuple(f"{prefix}{index}" for index in range(shape.numel()))
    column_names = []
    for path, shape in row_shapes.items():
        tensor_name = prefix + path if path[0].isdigit() else path
        if shape:
            column_names += [f"{tensor_name}[{index}]" for index in range(shape.numel())]
        else:
            column_names.append(tensor_name)
    return tuple(column_names)
