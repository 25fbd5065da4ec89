"""Pairwise input interactions, measured by second derivatives."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from mlprune import _kernels
from mlprune._utils import MAX_SECOND_DERIVATIVES, OutputKind, Task, check_limit
from mlprune.analysis._directions import find_run_starts
from mlprune.analysis._grouped_hessian import summarize_grouped_hessian
from mlprune.analysis._input_nodes import group_repeated_inputs
from mlprune.analysis._metadata import AnalysisMetadata, prepare_analysis, reduce_chunks
from mlprune.analysis._mixed_differences import choose_row_count, summarize_mixed_differences
from mlprune.analysis._sensitivity import DerivativeSummary, Scale
from mlprune.analysis._summary_statistics import (
    SummaryStatistics,
    compute_mean_and_std,
    merge_means,
    merge_rms,
    summarize_columns,
    summarize_nodes_and_outputs,
)
from mlprune.data import TableLike, get_column_names
from mlprune.encoding import Encoding
from mlprune.interop import ModelLike, sample_table
from mlprune.model import Model
from mlprune.network import Network, split_activation

_FINITE_DIFFERENCE_ACTIVATIONS = frozenset({"relu", "leaky_relu", "softmax"})


@dataclass(frozen=True, eq=False, repr=False)
class Interactions(DerivativeSummary):
    """Statistics of the second derivatives of a model's outputs.

    Each has shape ``(n_outputs, n_inputs, n_inputs)`` and is on the scale of the raw data. A
    categorical or transformed column is measured in standard deviations of its encoded inputs, and
    its ``mean`` is NaN. A transformed target is measured on its transformed scale.

    Attributes
    ----------
    rms, mean : The root mean square and the signed mean of the second derivatives.
    step : Half the span of the finite difference for each distinct input,
        or None if the derivatives are exact.
    """

    rms: np.ndarray
    mean: np.ndarray
    step: np.ndarray | None

    def strength(self, scale: Scale = "std") -> np.ndarray:
        """Return the dimensionless ``rms`` of each pair of inputs, maximized over the outputs.

        The diagonal measures the curvature in each input.
        """
        normalization = self._compute_normalization(scale)[..., None]
        scaled_rms = self.rms * normalization * self.inputs.compute_scale(scale)
        return scaled_rms.max(axis=0)

    def by_column(self, encoding: Encoding) -> Self:
        if encoding.is_one_to_one:
            return self
        starts = find_run_starts(encoding.input_columns)
        is_plain_input = np.array([feature.is_plain_numeric for feature in encoding.inputs])
        is_value_input = np.array([not feature.is_auxiliary for feature in encoding.inputs])
        is_plain_column = is_plain_input[starts] & (np.add.reduceat(is_value_input, starts) == 1)

        # A plain column keeps its raw scale, and its auxiliary inputs get weight 0. The inputs of
        # any other column are weighted by their standard deviations.
        inputs_per_column = np.diff(starts, append=len(encoding.inputs))
        is_in_plain_column = is_plain_column.repeat(inputs_per_column)
        weights = np.where(is_in_plain_column, is_plain_input, self.inputs.std)
        squares = (self.rms * np.outer(weights, weights)) ** 2
        squares = np.add.reduceat(squares, starts, axis=1)
        squares = np.add.reduceat(squares, starts, axis=2)

        is_plain_pair = np.outer(is_plain_column, is_plain_column)
        column_statistics = SummaryStatistics(
            mean=np.where(is_plain_column, self.inputs.mean[starts], np.nan),
            std=np.where(is_plain_column, self.inputs.std[starts], 1),
            min=np.where(is_plain_column, self.inputs.min[starts], 0),
            max=np.where(is_plain_column, self.inputs.max[starts], 1),
        )
        return replace(
            self,
            inputs=column_statistics,
            rms=np.sqrt(squares),
            mean=np.where(is_plain_pair, self.mean[:, starts][:, :, starts], np.nan),
            pooled_from=(self, encoding),
        )

    def _merge_unpooled(self, other: Self) -> Self:
        merged_fields, other_fraction = self._merge_row_statistics(other)
        if not np.array_equal(np.asarray(self.step), np.asarray(other.step)):
            raise ValueError(
                f"Only results with the same step can be merged; got {self.step} and {other.step}. "
                "Pass the same step to both calls."
            )
        return replace(
            self,
            rms=merge_rms(self.rms, other.rms, other_fraction),
            mean=merge_means(self.mean, other.mean, other_fraction),
            **merged_fields,
        )

    def format_heading(self) -> str:
        return self._format_heading("Pairwise input interactions in the second derivatives")

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each pair of inputs, in decreasing strength."""
        first_indices, second_indices = np.triu_indices(len(self.input_names), 1)
        strengths = self.strength()[first_indices, second_indices]
        order = np.argsort(-strengths, kind="stable")
        return {
            "first": [self.input_names[index] for index in first_indices[order]],
            "second": [self.input_names[index] for index in second_indices[order]],
            "strength": strengths[order],
        }


def interactions(
    model: ModelLike,
    X: TableLike,
    *,
    step: Any = "auto",
    output: OutputKind = "auto",
    task: Task = "auto",
    n_jobs: int | None = None,
) -> Interactions:
    """Summarize the second derivatives of a model's outputs over the rows of ``X``.

    Parameters
    ----------
    model, X, output, task, n_jobs
        See :func:`sensitivity`.
    step
        None computes exact derivatives. A number, or one for each network input, is the step of a
        central difference of the Jacobian, on the scale of those inputs. A repeated input counts
        once. ``auto`` computes exact derivatives of a smooth network. For softmax probabilities,
        ReLU, leaky ReLU and knots, it takes mixed differences of the outputs over one standard
        deviation of each input, on a sample of the rows if they are very many.

    Returns
    -------
    Interactions
        An entry for each output and pair of raw columns.
    """
    model, metadata = prepare_analysis(model, X, task, output)
    network = model.network
    X = model.opened(X)
    groups = group_repeated_inputs(model.encoding)
    distinct_inputs = [group[0] for group in groups]
    check_limit(network.n_outputs * len(groups) ** 2, MAX_SECOND_DERIVATIVES, "second derivatives")
    activation_names = {split_activation(activation)[0] for activation in network.activations}
    if isinstance(step, str) and step == "auto":
        step = None
        if network.input_functions or activation_names & _FINITE_DIFFERENCE_ACTIVATIONS:
            result = _compute_mixed_differences(model, metadata, groups, X, n_jobs)
            return result.by_column(model.encoding.select_inputs(distinct_inputs)).noting(X)

    input_steps = None
    if step is not None:
        if np.shape(step) not in ((), (1,), (len(groups),)):
            raise ValueError(
                f"step must be a number, or have one for each of the {len(groups)} distinct "
                f"inputs; got shape {np.shape(step)}."
            )
        input_steps = np.broadcast_to(np.asarray(step, dtype=np.float64), len(groups)).copy()
        if not (np.isfinite(input_steps) & (input_steps > 0)).all():
            raise ValueError(f"step must be positive and finite; got {step!r}.")
    elif "softmax" in activation_names:
        raise ValueError(
            "step=None is not supported for softmax probabilities. Pass a step, or output='logit'."
        )
    result = reduce_chunks(
        model, X, _compute_chunk_interactions, metadata, groups, input_steps, n_jobs=n_jobs
    )
    return result.by_column(model.encoding.select_inputs(distinct_inputs)).noting(X)


def _compute_mixed_differences(
    model: Model,
    metadata: AnalysisMetadata,
    groups: list[list[int]],
    X: TableLike,
    n_jobs: int | None,
) -> Interactions:
    """Compute the interactions of a network whose second derivatives are zero or undefined."""
    table = sample_table(model, X, choose_row_count(model.network, len(groups)))
    inputs = model.encode(table, n_jobs=n_jobs)
    outputs = model.network.run_kernel(_kernels.predict, inputs, n_jobs)
    statistics = summarize_columns(inputs[:, [group[0] for group in groups]], n_jobs)
    spans = np.where(statistics.std > 0, statistics.std, 1)
    mean, rms = summarize_mixed_differences(
        model.network, groups, inputs, statistics.mean, spans, n_jobs
    )
    return Interactions(
        about=metadata.with_column_names(model, table.column_names),
        n_rows=len(inputs),
        inputs=statistics,
        outputs=summarize_columns(outputs, n_jobs),
        rms=rms,
        mean=mean,
        step=spans / 2,
    )


class _HessianSummary(NamedTuple):
    """The mean and the RMS of the Hessians, with the statistics of the inputs and the outputs."""

    mean: np.ndarray
    rms: np.ndarray
    inputs: SummaryStatistics
    outputs: SummaryStatistics


def _compute_chunk_interactions(
    model: Model,
    metadata: AnalysisMetadata,
    groups: list[list[int]],
    input_steps: np.ndarray | None,
    chunk: TableLike,
    n_jobs: int | None,
) -> Interactions:
    """Compute the interactions of an in-memory chunk, by distinct input and not yet pooled."""
    network = model.network
    inputs = model.encode(chunk, n_jobs=n_jobs)
    if network.input_functions or len(groups) < network.n_inputs:
        summary = _summarize_by_group(model, groups, inputs, input_steps, n_jobs)
    else:
        summary = _summarize_by_input(network, inputs, input_steps, n_jobs)
    # Finite differences are not symmetric, so each matrix is averaged with its transpose.
    return Interactions(
        about=metadata.with_column_names(model, get_column_names(chunk)),
        n_rows=len(inputs),
        inputs=summary.inputs,
        outputs=summary.outputs,
        rms=merge_rms(summary.rms, summary.rms.swapaxes(1, 2), second_fraction=0.5),
        mean=merge_means(summary.mean, summary.mean.swapaxes(1, 2), second_fraction=0.5),
        step=input_steps,
    )


def _summarize_by_group(
    model: Model,
    groups: list[list[int]],
    inputs: np.ndarray,
    input_steps: np.ndarray | None,
    n_jobs: int | None,
) -> _HessianSummary:
    """Summarize the Hessians of a network that has knots or repeated inputs."""
    # This comes first, because it rejects empty and non-finite inputs.
    outputs = summarize_columns(model.network.run_kernel(_kernels.predict, inputs, n_jobs), n_jobs)
    mean, rms = summarize_grouped_hessian(model, groups, inputs, input_steps, n_jobs)
    distinct_values = inputs[:, [group[0] for group in groups]]
    return _HessianSummary(
        mean=mean, rms=rms, inputs=summarize_columns(distinct_values, n_jobs), outputs=outputs
    )


def _summarize_by_input(
    network: Network, inputs: np.ndarray, input_steps: np.ndarray | None, n_jobs: int | None
) -> _HessianSummary:
    """Summarize the Hessians in one pass of the kernel."""
    _, input_scale = network.get_scaling("input")
    if input_steps is None:
        scaled_steps = None
        divisors = input_scale
    else:
        scaled_steps = input_steps / input_scale
        divisors = 2 * input_steps
    value_accumulators, hessian_accumulators = network.run_kernel(
        _kernels.summarize_hessian, inputs, n_jobs, scaled_steps
    )
    hessian_scale = network.derivative_units()[:, None, :] / divisors[:, None]
    unscaled_mean, unscaled_std = compute_mean_and_std(hessian_accumulators, len(inputs))
    input_statistics, output_statistics = summarize_nodes_and_outputs(
        network, 0, value_accumulators, inputs, n_jobs
    )
    return _HessianSummary(
        mean=unscaled_mean * hessian_scale,
        rms=np.hypot(unscaled_mean, unscaled_std) * np.abs(hessian_scale),
        inputs=input_statistics,
        outputs=output_statistics,
    )
