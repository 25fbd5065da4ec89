"""Alpha curves: power means of the absolute derivatives, which reveal localized sensitivity."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mlprune import _kernels
from mlprune._utils import OutputKind, Task
from mlprune.analysis._directions import ColumnDirections
from mlprune.analysis._metadata import AnalysisMetadata, prepare_analysis, reduce_chunks
from mlprune.analysis._sensitivity import (
    DerivativeSummary,
    Scale,
    compute_chunk_sensitivity,
    compute_derivative_scale,
)
from mlprune.data import TableLike
from mlprune.interop import ModelLike
from mlprune.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class AlphaCurves(DerivativeSummary):
    """Power means of the absolute derivatives, on the scale of the raw data.

    Attributes
    ----------
    alphas : The exponents in ascending order. The last is infinity, which gives the maximum.
    values : The power means, with shape ``(n_outputs, n_inputs, n_alphas)``.
    """

    alphas: np.ndarray
    values: np.ndarray

    def importance(self, scale: Scale = "std") -> np.ndarray:
        """Return the dimensionless curves, with shape ``(n_inputs, n_alphas)``.

        Each value is the maximum over the outputs.
        """
        return (self.values * self._compute_normalization(scale)[..., None]).max(axis=0)

    def by_column(self, directions: ColumnDirections | None) -> Self:
        if directions is None:
            return self
        pooled_values = [
            directions.compute_power_mean(self.values[..., index], self.inputs, alpha)
            for index, alpha in enumerate(self.alphas)
        ]
        return replace(
            self,
            inputs=directions.pool_statistics(self.inputs),
            values=np.dstack(pooled_values),
            pooled_from=(self, directions),
        )

    def _merge_unpooled(self, other: Self) -> Self:
        merged_fields, other_fraction = self._merge_row_statistics(other)
        if not np.array_equal(self.alphas, other.alphas):
            raise ValueError(
                "Only curves with the same alphas can be merged; "
                f"got {self.alphas.tolist()} and {other.alphas.tolist()}."
            )
        # Dividing by the larger value keeps each base at most 1, so no power overflows.
        max_values = np.maximum(self.values, other.values)
        divisors = np.where(max_values > 0, max_values, 1)
        powers = (self.values / divisors) ** self.alphas
        other_powers = (other.values / divisors) ** self.alphas
        mean_powers = powers * (1 - other_fraction) + other_powers * other_fraction
        values = max_values * mean_powers ** (1 / self.alphas)
        return replace(self, values=values, **merged_fields)

    def format_heading(self) -> str:
        return self._format_heading("Power means of the scaled absolute derivatives")

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each input, in decreasing order of its maximum."""
        curves = self.importance()
        order = np.argsort(-curves[:, -1], kind="stable")
        table: dict[str, Any] = {"input": [self.input_names[index] for index in order]}
        for index, alpha in enumerate(self.alphas):
            table[f"alpha={alpha:g}"] = curves[order, index]
        return table


def alpha_curves(
    model: ModelLike,
    X: TableLike,
    *,
    alphas: Sequence[float] = (1, 2, 4, 8, 16, 32, 64),
    output: OutputKind = "auto",
    task: Task = "auto",
    layer: int = 0,
    n_jobs: int | None = None,
) -> AlphaCurves:
    """Compute ``mean(|derivative| ** alpha) ** (1 / alpha)`` for each of the ``alphas``.

    A curve rises from the mean absolute derivative, at ``alpha=1``, to the maximum. It is flat if
    an input has a uniform effect, and steep if the input matters only in a small region of the
    data. The other parameters are those of :func:`sensitivity`.

    Returns
    -------
    AlphaCurves
        A curve for each output and raw column.
    """
    exponents = np.unique(np.append(np.asarray(alphas, dtype=np.float64), np.inf))
    if len(exponents) < 2 or not (exponents > 0).all():
        raise ValueError(f"alphas must be positive, and at least one must be finite; got {alphas}.")
    model, metadata = prepare_analysis(model, X, task, output, layer)
    directions = ColumnDirections.from_model(model, layer)
    result = reduce_chunks(
        model, X, _compute_chunk_curves, metadata, directions, exponents, n_jobs=n_jobs
    )
    return result.by_column(directions)


def _compute_chunk_curves(
    model: Model,
    metadata: AnalysisMetadata,
    directions: ColumnDirections | None,
    alphas: np.ndarray,
    chunk: TableLike,
    n_jobs: int | None,
) -> AlphaCurves:
    """Compute the unpooled curves of an in-memory chunk.

    A first pass finds the maximum absolute derivatives. The second divides by them, so that no
    power overflows.
    """
    layer = metadata.layer
    encoded = model.encoding.encode(chunk, n_jobs)
    first_pass = compute_chunk_sensitivity(
        model, metadata, directions, {"max_abs"}, chunk, n_jobs, encoded
    )
    max_abs = first_pass.max_abs

    kernel_directions = None
    if directions is not None:
        kernel_directions = directions.to_kernel_directions(model, layer, encoded, n_jobs)
    derivative_scale = compute_derivative_scale(model, layer, kernel_directions is not None)
    factors = np.abs(derivative_scale) / np.where(max_abs > 0, max_abs, 1)
    finite_alphas = alphas[:-1]
    power_sums = model.network.run_kernel(
        _kernels.sum_jacobian_powers,
        encoded.inputs,
        n_jobs,
        layer,
        factors,
        finite_alphas,
        kernel_directions,
    )
    relative_means = (power_sums / first_pass.n_rows) ** (1 / finite_alphas)
    return AlphaCurves(
        about=first_pass.about,
        n_rows=first_pass.n_rows,
        inputs=first_pass.inputs,
        outputs=first_pass.outputs,
        alphas=alphas,
        values=max_abs[..., None] * np.dstack([relative_means, np.ones_like(max_abs)]),
    )
