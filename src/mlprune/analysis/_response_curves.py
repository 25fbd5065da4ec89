"""Response curves and interaction surfaces, from accumulated local effects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from mlprune._utils import MAX_DISPLAY_ROWS, ColumnKey, OutputKind, Tabular, Task, check_number
from mlprune.analysis._local_effects import (
    EffectGrid,
    EffectVariable,
    LocalEffectEvaluator,
    average_surface,
)
from mlprune.analysis._metadata import format_output_kind, format_row_count, prepare_analysis
from mlprune.analysis._summary_statistics import invert_positive
from mlprune.data import TableLike, format_names
from mlprune.interop import ModelLike, sample_table

_SURFACE_BIN_COUNT = 10
# Surfaces are computed for all pairs of at least this many of the most interacting variables.
_MIN_CANDIDATE_COUNT = 8
# A weaker surface, relative to the outputs' standard deviation, is treated as rounding error.
_MIN_SURFACE_STRENGTH = 1e-4


@dataclass(frozen=True, eq=False)
class Response:
    """The effect of one column, or of one calendar cycle of a date column.

    Attributes
    ----------
    name : The column name. For a calendar cycle it has a suffix, as in ``when: hour``.
    grid : The levels, or the ascending numeric values, at which the effect is evaluated.
        Hours count from midnight, weekdays from Monday, and days of the year from January 1.
    effects : The effects on the scale of the outputs, with shape ``(n_outputs, n_points)``.
        They are centered on their mean over the rows.
    shares : The fraction of the rows at each grid point.
    strength : The effect's standard deviation divided by the output's, maximized over the outputs.
    """

    name: str
    grid: np.ndarray
    effects: np.ndarray
    shares: np.ndarray
    strength: float


@dataclass(frozen=True, eq=False)
class Surface:
    """The interaction effect of two columns, excluding their main effects.

    Attributes
    ----------
    names, grids, strength : See :class:`Response`.
    effects : The effects, with shape ``(n_outputs, len(grids[0]), len(grids[1]))``.
    counts : The number of rows in each grid cell. The effect in an empty cell is extrapolated.
    """

    names: tuple[str, str]
    grids: tuple[np.ndarray, np.ndarray]
    effects: np.ndarray
    counts: np.ndarray
    strength: float


@dataclass(frozen=True, eq=False, repr=False)
class ResponseCurves(Tabular):
    """The response curves of a model's columns.

    Indexing by a curve's name or position returns its :class:`Response`.

    Attributes
    ----------
    curves : The :class:`Response` of each column, in column order.
    surfaces : A :class:`Surface` for each of the most interacting pairs, in decreasing strength.
    output : The analyzed quantity, either ``logit`` or ``response``.
    """

    curves: tuple[Response, ...]
    surfaces: tuple[Surface, ...]
    output_names: tuple[str, ...]
    output: str
    n_rows: int

    def __len__(self) -> int:
        return len(self.curves)

    def __iter__(self) -> Iterator[Response]:
        return iter(self.curves)

    def __getitem__(self, column: ColumnKey) -> Response:
        if isinstance(column, str):
            return self._curves_by_name[column]
        return self.curves[column]

    @cached_property
    def _curves_by_name(self) -> dict[str, Response]:
        return {curve.name: curve for curve in self.curves}

    @property
    def ranked(self) -> list[Response]:
        """The curves in decreasing order of strength."""
        return sorted(self.curves, key=lambda curve: -curve.strength)

    def format_heading(self) -> str:
        output_kind = format_output_kind(self.output)
        return f"Effect of each column on the {output_kind} over {format_row_count(self.n_rows)}"

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each curve, output and grid point."""
        rows = []
        for curve in self.ranked:
            for output_name, effects in zip(self.output_names, curve.effects.tolist(), strict=True):
                for point in zip(curve.grid.tolist(), effects, curve.shares, strict=True):
                    rows.append((curve.name, output_name, *point))
        return _rows_to_table(("column", "output", "value", "effect", "share_of_rows"), rows)

    def _get_display_table(self) -> tuple[dict[str, Any], str]:
        """Return a row for each curve, with its extreme effects on the output it affects most."""
        nonempty_curves = [curve for curve in self.ranked if len(curve.grid) > 0]
        rows = []
        for curve in nonempty_curves[:MAX_DISPLAY_ROWS]:
            output_index = np.ptp(curve.effects, axis=1).argmax()
            effects = curve.effects[output_index]
            points = curve.grid.tolist()
            row = [curve.name, self.output_names[output_index], curve.strength]
            for point_index in (effects.argmin(), effects.argmax()):
                row += [effects[point_index], points[point_index]]
            rows.append(row)
        headers = ("column", "output", "strength", "min effect", "min at", "max effect", "max at")

        notes = []
        omitted_count = len(self) - len(rows)
        if omitted_count > 0:
            notes.append(f"... and {omitted_count:,} more columns.")
        if self.surfaces:
            pairs = "; ".join(
                f"{' and '.join(surface.names)} (strength {surface.strength:.2g})"
                for surface in self.surfaces
            )
            notes.append(f"Strongest interactions: {pairs}")
        return _rows_to_table(headers, rows), " ".join(notes)


def _rows_to_table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Transpose `rows` to a list of values for each header."""
    return {header: [row[index] for row in rows] for index, header in enumerate(headers)}


def response_curves(
    model: ModelLike,
    X: TableLike,
    *,
    columns: Sequence[ColumnKey] | None = None,
    n_bins: int = 24,
    n_pairs: int = 3,
    n_samples: int = 10_000,
    output: OutputKind = "auto",
    task: Task = "auto",
    n_jobs: int | None = None,
) -> ResponseCurves:
    """Estimate the effect of each column on the outputs, and of the most interacting pairs.

    Numeric columns get accumulated local effects (Apley and Zhu, 2020). A value is varied only
    within its bin, so correlated columns do not distort the curve. Categorical columns get the mean
    effect of each level.

    Parameters
    ----------
    model
        Any model that :func:`as_model` accepts.
    X
        The model's input rows: in memory, in files, in chunks or in a Dask collection.
    columns
        Column names, or indices into the model's columns. The default is all columns.
    n_bins
        The number of quantile bins of a numeric column. A categorical column is evaluated at its
        100 most frequent levels.
    n_pairs
        The maximum number of interaction surfaces.
    n_samples
        The maximum number of rows of ``X`` that are used.
    output, task, n_jobs
        See :func:`sensitivity`.

    Returns
    -------
    ResponseCurves

    Examples
    --------
    >>> network = mlprune.Network([[[2.0], [-1.0]]], [[0.0]], ["identity"], input_names="ab")
    >>> curve = mlprune.response_curves(network, [[0, 0], [1, 1], [2, 2]])["a"]
    >>> curve.grid, curve.effects
    (array([0., 1., 2.]), array([[-2.,  0.,  2.]]))
    """
    check_number("n_bins", n_bins, 1, integer=True)
    check_number("n_pairs", n_pairs, integer=True)
    check_number("n_samples", n_samples, 2, integer=True)
    model, metadata = prepare_analysis(model, X, task, output)
    table = sample_table(model, X, n_samples)
    evaluator = LocalEffectEvaluator(model, table, n_jobs)
    column_names = metadata.with_column_names(model, table.column_names).input_names

    variables: list[EffectVariable] = []
    for index in _resolve_columns(columns, column_names):
        variables.extend(evaluator.iter_variables(index, column_names[index]))
    inverse_output_std = invert_positive(evaluator.outputs.std(axis=0))
    curves = [
        _compute_curve(evaluator, variable, n_bins, inverse_output_std) for variable in variables
    ]
    surfaces = []
    if n_pairs > 0:
        surfaces = _find_strongest_surfaces(evaluator, variables, inverse_output_std, n_pairs)
    return ResponseCurves(
        curves=tuple(curves),
        surfaces=tuple(surfaces),
        output_names=metadata.output_names,
        output=metadata.output,
        n_rows=table.row_count,
    )


def _resolve_columns(
    columns: Sequence[ColumnKey] | None, column_names: tuple[str, ...]
) -> list[int]:
    """Convert the names or indices in `columns` to indices into `column_names`."""
    if columns is None:
        columns = column_names
    elif isinstance(columns, str):
        columns = [columns]
    index_by_key: dict[ColumnKey, int] = {}
    for index, name in enumerate(column_names):
        index_by_key[name] = index
        index_by_key[index] = index
    unknown_columns = [column for column in columns if column not in index_by_key]
    if unknown_columns:
        raise ValueError(
            f"columns contains {format_names(unknown_columns)}, which the model does not use."
        )
    return [index_by_key[column] for column in columns]


def _compute_curve(
    evaluator: LocalEffectEvaluator,
    variable: EffectVariable,
    bin_count: int,
    inverse_output_std: np.ndarray,
) -> Response:
    """Compute the response curve of `variable`."""
    grid, effects = evaluator.compute_effects(variable, bin_count)
    point_weights = grid.compute_point_weights()
    effect_std = np.sqrt(effects**2 @ point_weights)
    return Response(
        name=variable.name,
        grid=grid.labels,
        effects=effects,
        shares=point_weights,
        strength=float((effect_std * inverse_output_std).max()),
    )


def _compute_surface(
    evaluator: LocalEffectEvaluator,
    first: EffectGrid,
    second: EffectGrid,
    inverse_output_std: np.ndarray,
) -> Surface:
    """Compute the interaction surface of the variables of two grids."""
    effects, counts = evaluator.compute_surface(first, second)
    effect_std = np.sqrt(average_surface(np.moveaxis(effects, 0, 2) ** 2, counts))
    return Surface(
        names=(first.variable.name, second.variable.name),
        grids=(first.labels, second.labels),
        effects=effects,
        counts=counts,
        strength=float((effect_std * inverse_output_std).max()),
    )


def _find_strongest_surfaces(
    evaluator: LocalEffectEvaluator,
    variables: Sequence[EffectVariable],
    inverse_output_std: np.ndarray,
    max_surface_count: int,
) -> list[Surface]:
    """Screen `variables` by interaction strength, and return the strongest pairs' surfaces."""
    grids = [variable.build_grid(_SURFACE_BIN_COUNT) for variable in variables]
    grids = [grid for grid in grids if len(grid.points) > 1]
    candidate_count = max(_MIN_CANDIDATE_COUNT, 2 * max_surface_count)
    if len(grids) > candidate_count:
        strengths = [
            (evaluator.estimate_interaction_strength(grid) * inverse_output_std).max()
            for grid in grids
        ]
        order = np.argsort(-np.array(strengths), kind="stable")
        grids = [grids[index] for index in np.sort(order[:candidate_count])]

    surfaces = []
    for first, second in combinations(grids, 2):
        surface = _compute_surface(evaluator, first, second, inverse_output_std)
        if surface.strength > _MIN_SURFACE_STRENGTH:
            surfaces.append(surface)
    surfaces.sort(key=lambda surface: -surface.strength)
    return surfaces[:max_surface_count]
