"""Setup shared by the analyses: option resolution, result metadata and reduction over chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, get_args

from mlprune._utils import OutputKind, Task, check_choice, check_number
from mlprune.data import TableLike, reduce_rows
from mlprune.interop import ModelLike, as_model, verify_import
from mlprune.model import Model


@dataclass(frozen=True)
class AnalysisMetadata:
    """Identifies the network, outputs and layer of an analysis.

    Two results can be merged only if their metadata compare equal. Names are not compared.
    """

    task: Task
    output: OutputKind
    layer: int
    checksum: int
    input_names: tuple[str, ...] = field(compare=False)
    output_names: tuple[str, ...] = field(compare=False)

    def with_column_names(
        self, model: Model, column_names: Sequence[str] | None
    ) -> AnalysisMetadata:
        """Return the metadata with a table's `column_names`, if `model` has no column names."""
        encoding = model.encoding
        if column_names is None or self.layer > 0 or encoding.has_column_names:
            return self
        if len(column_names) == len(encoding.column_names):
            column_names = [column_names[index] for index in encoding.used_columns]
        return replace(self, input_names=tuple(column_names))


def format_output_kind(output: str) -> str:
    """Return the plural noun that a heading uses for the analyzed `output`."""
    return "logits" if output == "logit" else "outputs"


def format_row_count(row_count: int) -> str:
    """Return `row_count` with its noun, as in `1 row` or `1,000 rows`."""
    return "1 row" if row_count == 1 else f"{row_count:,} rows"


def prepare_analysis(
    source: ModelLike,
    X: TableLike = None,
    task: Task = "auto",
    output: OutputKind = "auto",
    layer: int = 0,
) -> tuple[Model, AnalysisMetadata]:
    """Import `source`, verify it on any rows `X`, and resolve `auto` in `task` and `output`.

    The returned model's network computes the quantity to differentiate: for a classifier, either
    the logits or the probabilities.
    """
    check_choice("output", output, get_args(OutputKind))
    if output == "logit" and task == "auto":
        task = "classification"
    model = as_model(source, task=task)
    if X is not None:
        verify_import(source, model, X)
    # An analysis describes the rate, of which the exposure is no input.
    if model.encoding.exposure_column is not None:
        model = replace(model, encoding=replace(model.encoding, exposure_column=None))
    network = model.network
    check_number("layer", layer, 0, len(network.weights) - 1, integer=True)

    if model.task != "classification":
        if output == "logit":
            raise ValueError("output='logit' requires a classifier, but the task is regression.")
        output = "response"
    elif output == "response":
        model = replace(model, network=model.responses)
    else:
        output = "logit"
        model = replace(model, network=network.with_logits())

    if layer == 0:
        input_names = model.encoding.used_column_names
    else:
        input_names = tuple(f"unit {index}" for index in range(network.layer_sizes[layer]))
    output_names = network.output_names or [f"y{index}" for index in range(network.n_outputs)]
    metadata = AnalysisMetadata(
        task=model.task,
        output=output,
        layer=layer,
        checksum=model.network.checksum,
        input_names=input_names,
        output_names=tuple(output_names),
    )
    return model, metadata


def _merge_results(first: Any, second: Any) -> Any:
    return first.merge(second)


def reduce_chunks[Result](
    model: Model,
    X: TableLike,
    analyze_chunk: Callable[..., Result],
    *arguments: Any,
    n_jobs: int | None,
    merge: Callable[[Result, Result], Result] = _merge_results,
) -> Result:
    """Call `analyze_chunk(model, *arguments, chunk, n_jobs)` on each chunk of `X`, and merge."""
    encoding = model.encoding
    column_names = None
    if encoding.has_column_names:
        column_names = [encoding.column_names[index] for index in encoding.required_columns]
    return reduce_rows(
        model.opened(X),
        partial(analyze_chunk, model, *arguments),
        merge,
        columns=column_names,
        n_jobs=n_jobs,
    )
