"""Derivative-based sensitivity: Zurada, Malinowski and Usui (1997), equations (8) to (15)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

import numpy as np

from mlprune import _kernels
from mlprune._utils import (
    Diagnostic,
    OutputKind,
    Tabular,
    Task,
    check_choice,
    create_diagnostic,
    format_messages,
)
from mlprune.analysis._derivative_gram import compute_msa_from_gram
from mlprune.analysis._directions import ColumnDirections
from mlprune.analysis._metadata import (
    AnalysisMetadata,
    format_output_kind,
    format_row_count,
    prepare_analysis,
    reduce_chunks,
)
from mlprune.analysis._summary_statistics import (
    SummaryStatistics,
    compute_mean_and_std,
    merge_means,
    merge_rms,
    merge_std,
    summarize_nodes_and_outputs,
)
from mlprune.data import TableLike, get_column_names
from mlprune.encoding import EncodedRows
from mlprune.interop import ModelLike, as_model, is_instance_by_name, verify_import
from mlprune.model import Model

MEASURES = ("msa", "mean_abs", "max_abs", "mean", "std")
SINGLE_ROW_DIAGNOSTIC = create_diagnostic("single_row")
Scale = Literal["std", "range"] | None

# The exponent of the power mean that pools each measure over a column's directions.
_POOLING_EXPONENTS = {"msa": 2, "mean_abs": 1, "max_abs": np.inf, "mean": 1}


@dataclass(frozen=True, eq=False, repr=False)
class DerivativeSummary(Tabular):
    """Base class of the results that summarize derivatives over a set of rows.

    If a raw column is not simply one network input, its entries are pooled from several. Pooling
    depends on the rows, so pooled results cannot be merged directly. `pooled_from` then holds
    the unpooled result and the argument of its `by_column`.

    `diagnostics` records the assumptions made about files, and how many cells were read as missing.
    """

    about: AnalysisMetadata
    n_rows: int
    inputs: SummaryStatistics
    outputs: SummaryStatistics
    pooled_from: tuple[Self, Any] | None = field(default=None, kw_only=True)
    diagnostics: tuple[Diagnostic, ...] = field(default=(), kw_only=True)

    @property
    def notes(self) -> tuple[str, ...]:
        """The messages of ``diagnostics``, which record how files were read."""
        return format_messages(self.diagnostics)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the analyzed raw columns or hidden units."""
        return self.about.input_names

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return self.about.output_names

    @property
    def task(self) -> str:
        """The task that was passed or inferred, either ``regression`` or ``classification``."""
        return self.about.task

    @property
    def output(self) -> str:
        """The quantity that was differentiated, either ``logit`` or ``response``."""
        return self.about.output

    def merge(self, other: Self) -> Self:
        """Return the result for the rows of this result and those of ``other`` together."""
        if self.about != other.about:
            raise ValueError(
                "Only results for the same network, output and layer can be merged: "
                f"{_format_metadata(self.about)} differs from {_format_metadata(other.about)}."
            )
        if self.pooled_from is None or other.pooled_from is None:
            merged = self._merge_unpooled(other)
        else:
            unpooled, layout = self.pooled_from
            other_unpooled, _ = other.pooled_from
            merged = unpooled._merge_unpooled(other_unpooled).by_column(layout)
        return replace(merged, diagnostics=self.diagnostics + other.diagnostics)

    def noting(self, rows: TableLike) -> Self:
        """Return a copy with the diagnostics of `rows`, if they are files that have been read."""
        if not hasattr(type(rows), "diagnostics"):
            return self
        return replace(self, diagnostics=tuple(rows.diagnostics))

    def by_column(self, layout: Any) -> Self:
        """Pool the entries into one for each raw column, according to `layout`."""
        raise NotImplementedError

    def _merge_unpooled(self, other: Self) -> Self:
        """Merge two results that have not been pooled by column."""
        raise NotImplementedError

    def _merge_row_statistics(self, other: Self) -> tuple[dict[str, Any], float]:
        """Return the merged base class fields by name, and `other`'s fraction of the rows."""
        row_count = self.n_rows + other.n_rows
        other_fraction = other.n_rows / row_count
        merged_fields = {
            "n_rows": row_count,
            "inputs": self.inputs.merge(other.inputs, other_fraction),
            "outputs": self.outputs.merge(other.outputs, other_fraction),
        }
        return merged_fields, other_fraction

    def _compute_normalization(self, scale: Scale) -> np.ndarray:
        """Return each input's scale over each output's, with shape (n_outputs, n_inputs)."""
        return np.outer(self.outputs.compute_inverse_scale(scale), self.inputs.compute_scale(scale))

    def _format_heading(self, title: str) -> str:
        output_kind = format_output_kind(self.output)
        return f"{title} of the {output_kind} over {format_row_count(self.n_rows)} ({self.task})"


def _format_metadata(metadata: AnalysisMetadata) -> str:
    """Return the fields that must match for a merge, as text for an error message."""
    return (
        f"(network checksum {metadata.checksum}, task={metadata.task!r}, "
        f"output={metadata.output!r}, layer={metadata.layer})"
    )


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(DerivativeSummary):
    """Statistics of the derivatives of a model's outputs with respect to its inputs.

    Each measure has shape ``(n_outputs, n_inputs)`` and is on the scale of the raw data. A measure
    that was not requested is None. For a categorical column, the derivative is the first-order
    change in the output when a row's level is replaced with the level of another row.

    Attributes
    ----------
    msa : The root mean square of the derivative, which the paper calls the mean square average.
    mean_abs, max_abs : The mean and the maximum of the absolute derivative.
    mean, std : The signed mean and the standard deviation of the derivative.
    inputs, outputs : The ``mean``, ``std``, ``min`` and ``max`` of each one over the rows.
    gaps : The root-mean-square effect on the outputs of whether a numeric value is missing.
        It is included in the importance that is computed from ``msa``.
    """

    # These are arrays or None. `Any` spares callers a None check for the measures they requested.
    msa: Any = None
    mean_abs: Any = None
    max_abs: Any = None
    mean: Any = None
    std: Any = None
    gaps: np.ndarray | None = None

    @property
    def measures(self) -> tuple[str, ...]:
        """The names of the measures that were computed."""
        return tuple(measure for measure in MEASURES if getattr(self, measure) is not None)

    def scaled(self, measure: str = "msa", scale: Scale = "std") -> np.ndarray:
        """Return a measure in dimensionless form.

        It is multiplied by each input's ``std`` or ``range``, and divided by each output's.
        """
        check_choice("measure", measure, MEASURES)
        if measure not in self.measures:
            raise ValueError(
                f"measure={measure!r} was not computed; the computed measures are {self.measures}."
            )
        values = getattr(self, measure) * self._compute_normalization(scale)
        if measure != "msa" or scale is None or self.gaps is None:
            return values
        missingness_effects = self.gaps * self.outputs.compute_inverse_scale(scale)[:, None]
        return np.hypot(values, missingness_effects)

    def importance(self, measure: str = "msa", scale: Scale = "std") -> np.ndarray:
        """Return each input's largest absolute :meth:`scaled` measure over the outputs.

        Zurada, Malinowski and Usui (1997) use ``scale="range"``.
        """
        return np.abs(self.scaled(measure, scale)).max(axis=0)

    def by_column(self, directions: ColumnDirections | None) -> Self:
        if directions is None:
            return self
        pooled: dict[str, Any] = {
            measure: directions.compute_power_mean(getattr(self, measure), self.inputs, exponent)
            for measure, exponent in _POOLING_EXPONENTS.items()
            if measure in self.measures
        }
        if self.std is not None:
            mean_differences = self.mean - pooled["mean"][:, directions.column_indices]
            rms_deviations = np.hypot(self.std, mean_differences)
            pooled["std"] = directions.compute_power_mean(rms_deviations, self.inputs, exponent=2)
        if self.msa is not None:
            pooled["gaps"] = directions.compute_secondary_effects(self.msa, self.inputs)
        return replace(
            self,
            inputs=directions.pool_statistics(self.inputs),
            pooled_from=(self, directions),
            **pooled,
        )

    def _merge_unpooled(self, other: Self) -> Self:
        merged_fields, other_fraction = self._merge_row_statistics(other)
        if self.measures != other.measures:
            raise ValueError(
                "Only results with the same measures can be merged; "
                f"got {self.measures} and {other.measures}."
            )
        for measure in self.measures:
            first = getattr(self, measure)
            second = getattr(other, measure)
            match measure:
                case "msa":
                    values = merge_rms(first, second, other_fraction)
                case "max_abs":
                    values = np.maximum(first, second)
                case "std":
                    values = merge_std(first, second, self.mean - other.mean, other_fraction)
                case _:
                    values = merge_means(first, second, other_fraction)
            merged_fields[measure] = values
        return replace(self, **merged_fields)

    def format_heading(self) -> str:
        return self._format_heading("Sensitivity")

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), *self.notes])

    def _get_display_table(self) -> tuple[dict[str, Any], str]:
        table, note = super()._get_display_table()
        if self.n_rows == 1:
            del table["importance"]
            note = f"{note} {SINGLE_ROW_DIAGNOSTIC.message}".strip()
        return table, note

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each input and output, in decreasing importance."""
        importance = np.abs(self.scaled(self.measures[0]))
        order = np.argsort(-importance, axis=None, kind="stable")
        output_indices, input_indices = np.unravel_index(order, importance.shape)
        table = {
            "input": [self.input_names[index] for index in input_indices],
            "output": [self.output_names[index] for index in output_indices],
            "importance": importance[output_indices, input_indices],
        }
        for measure in self.measures:
            table[measure] = getattr(self, measure)[output_indices, input_indices]
        return table


def sensitivity(
    model: ModelLike,
    X: TableLike,
    *,
    measures: Sequence[str] = MEASURES,
    output: OutputKind = "auto",
    task: Task = "auto",
    layer: int = 0,
    forward: Callable[[Any, Any], Any] | None = None,
    n_jobs: int | None = None,
) -> Sensitivity:
    """Summarize the derivatives of a model's outputs over the rows of ``X``.

    The measures extend those of Zurada, Malinowski and Usui (1997).

    Parameters
    ----------
    model
        Any model that :func:`as_model` accepts. Any other PyTorch module is differentiated with
        autograd.
    X
        The model's input rows: in memory, in files, in chunks or in a Dask collection. For a module
        that needs autograd, also the batches that :func:`prune_module` accepts.
    measures
        Any of ``msa``, ``mean_abs``, ``max_abs``, ``mean`` and ``std``. ``std`` implies ``mean``.
    output
        For a classifier, ``auto`` and ``logit`` differentiate the logits (centered, for softmax),
        because probabilities saturate. ``response`` differentiates the probabilities.
    task
        With ``auto``, a bare network with a softmax or logistic output is treated as a classifier.
    layer
        0 for the inputs, 1 for the units of the first hidden layer, and so on.
    forward
        For a PyTorch module, ``forward(module, batch)`` returns the outputs to analyze.
    n_jobs
        The number of threads. By default, all available threads are used.

    Returns
    -------
    Sensitivity
        An entry for each output and each of the model's raw columns.

    Examples
    --------
    >>> network = mlprune.Network([[[2.0], [-1.0]]], [[0.0]], ["identity"])
    >>> mlprune.sensitivity(network, [[0, 1], [1, 0], [2, 2]]).mean
    array([[ 2., -1.]])
    """
    requested_measures = _resolve_measures(measures)
    if is_instance_by_name(model, "torch.nn", "Module") and not layer:
        if forward is None:
            model = _try_import_module(model, X)
        if not isinstance(model, Model):
            from mlprune.pytorch import compute_module_sensitivity

            check_choice("output", output, get_args(OutputKind))
            check_choice("task", task, get_args(Task))
            return compute_module_sensitivity(model, X, forward, requested_measures, output, task)
    elif forward is not None:
        raise ValueError(
            "forward requires a PyTorch module and layer=0; "
            f"got a {type(model).__name__} and layer={layer!r}."
        )

    model, metadata = prepare_analysis(model, X, task, output, layer)
    directions = ColumnDirections.from_model(model, layer)
    X = model.opened(X)
    result = reduce_chunks(
        model, X, compute_chunk_sensitivity, metadata, directions, requested_measures, n_jobs=n_jobs
    )
    return result.by_column(directions).noting(X)


def _resolve_measures(measures: Sequence[str]) -> set[str]:
    """Validate `measures`, and return the set of measures to compute."""
    requested_measures = {measures} if isinstance(measures, str) else set(measures)
    if not requested_measures:
        raise ValueError(f"measures must be one or more of {MEASURES}; got {measures!r}.")
    for measure in requested_measures:
        check_choice("measures", measure, MEASURES)
    if "std" in requested_measures:
        # Merging standard deviations requires the means.
        requested_measures.add("mean")
    return requested_measures


def _try_import_module(module: ModelLike, X: TableLike) -> ModelLike:
    """Convert a PyTorch module to a `Model`, or return it unchanged if none equals it on `X`."""
    try:
        model = as_model(module)
        verify_import(module, model, X)
    except ValueError:
        return module
    return model


def compute_derivative_scale(model: Model, layer: int, has_kernel_directions: bool) -> np.ndarray:
    """Return the factors that convert the kernels' derivatives to the scale of the raw data."""
    if layer > 0 or has_kernel_directions:
        # Hidden units are not scaled, and kernel directions already include the input scale.
        _, output_scale = model.network.get_scaling("output")
        return output_scale[:, None]
    return model.network.derivative_units()


def compute_chunk_sensitivity(
    model: Model,
    metadata: AnalysisMetadata,
    directions: ColumnDirections | None,
    measures: set[str],
    chunk: TableLike,
    n_jobs: int | None,
    encoded: EncodedRows | None = None,
) -> Sensitivity:
    """Compute the sensitivity of an in-memory chunk, by direction and not yet pooled by column."""
    network = model.network
    layer = metadata.layer
    if encoded is None:
        encoded = model.encoding.encode(chunk, n_jobs)
    row_count = len(encoded.inputs)
    kernel_directions = None
    if directions is not None:
        kernel_directions = directions.to_kernel_directions(model, layer, encoded, n_jobs)
    derivative_scale = compute_derivative_scale(model, layer, kernel_directions is not None)
    absolute_scale = np.abs(derivative_scale)

    gram_result = None
    if measures == {"msa"} and layer == 0 and kernel_directions is None:
        gram_result = compute_msa_from_gram(network, encoded.inputs, n_jobs)
    if gram_result is not None:
        value_accumulators, msa = gram_result
        values_by_measure = {"msa": msa * absolute_scale}
    else:
        value_accumulators, derivative_accumulators = network.run_kernel(
            _kernels.summarize_jacobian, encoded.inputs, n_jobs, layer, kernel_directions
        )
        mean, std = compute_mean_and_std(derivative_accumulators, row_count)
        values_by_measure = {
            "msa": np.hypot(mean, std) * absolute_scale,
            "mean_abs": derivative_accumulators[..., 2] * absolute_scale / row_count,
            "max_abs": derivative_accumulators[..., 3] * absolute_scale,
            "mean": mean * derivative_scale,
            "std": std * absolute_scale,
        }

    if directions is None:
        input_statistics, output_statistics = summarize_nodes_and_outputs(
            network, layer, value_accumulators, encoded.inputs, n_jobs
        )
    else:
        input_statistics, output_statistics = directions.compute_statistics(
            model, layer, encoded, value_accumulators, n_jobs
        )
    return Sensitivity(
        about=metadata.with_column_names(model, get_column_names(chunk)),
        n_rows=row_count,
        inputs=input_statistics,
        outputs=output_statistics,
        **{measure: values_by_measure[measure] for measure in measures},
    )
