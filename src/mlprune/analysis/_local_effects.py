"""Accumulated local effects (Apley and Zhu, 2020), computed on encoded rows.

A column is set to a grid value by copying its encoded inputs from a donor row that has that value.
No row is encoded twice, and every evaluated value occurs in the data.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlprune.analysis._directions import find_run_starts
from mlprune.analysis._input_nodes import compute_input_nodes
from mlprune.analysis._node_perturbation import NodePerturbation
from mlprune.data import DATE, Table
from mlprune.encoding import PERIOD_NAMES, SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_WEEK
from mlprune.interop import extract_raw_values, predict_decoded_outputs
from mlprune.model import Model

_MAX_LEVEL_COUNT = 100
# The maximum number of rows over which the effect of a level is averaged.
_MAX_ROWS_PER_LEVEL = 1000
# Weeks start on Monday, and the Unix epoch is a Thursday.
_EPOCH_WEEKDAY = 3
# An inlier lies within this multiple of the distance between these quantiles, beyond them.
_INLIER_MARGIN = 1.5
_INLIER_QUANTILES = (0.025, 0.975)


@dataclass(frozen=True, eq=False)
class EffectVariable:
    """A column, or one calendar cycle of a date column, whose effect is estimated.

    Attributes
    ----------
    input_indices : The network inputs that encode the variable.
    values : Each row's numeric value or level index, or NaN if it is missing.
    """

    name: str
    input_indices: np.ndarray
    values: np.ndarray
    levels: tuple[str, ...] | None = None
    is_date: bool = False

    def build_grid(self, bin_count: int) -> EffectGrid:
        """Build a grid of `bin_count + 1` quantiles or frequent levels, and the outer inliers."""
        observed_rows = np.flatnonzero(np.isfinite(self.values))
        unique_values, first_indices, counts = np.unique(
            self.values[observed_rows], return_index=True, return_counts=True
        )
        max_point_count = bin_count + 1
        covered_rows = observed_rows
        if len(unique_values) <= max_point_count:
            selected = np.arange(len(unique_values))
        elif self.levels is None:
            ranks = np.linspace(1, len(observed_rows), max_point_count)
            selected = np.unique(np.searchsorted(counts.cumsum(), ranks))
            # Otherwise the straight line to an outlier would replace the curve in the outer bin.
            low, high = compute_inlier_range(unique_values, counts)
            inlier_indices = np.flatnonzero((unique_values >= low) & (unique_values <= high))
            selected = np.union1d(selected, inlier_indices[[0, -1]])
        else:
            selected = np.sort(np.argsort(-counts, kind="stable")[:max_point_count])
            has_selected_level = np.isin(self.values[observed_rows], unique_values[selected])
            covered_rows = observed_rows[has_selected_level]
        points = unique_values[selected]
        point_indices = np.full(len(self.values), -1)
        point_indices[covered_rows] = np.searchsorted(points, self.values[covered_rows])
        return EffectGrid(
            variable=self,
            points=points,
            donor_indices=observed_rows[first_indices[selected]],
            point_indices=point_indices,
        )


@dataclass(frozen=True, eq=False)
class EffectGrid:
    """The values at which a variable's effect is evaluated. A bin lies between adjacent points.

    Attributes
    ----------
    donor_indices : For each point, the index of a row that has that value.
    point_indices : For each row, the index of the first point not below its value.
        It is -1 if the value is missing, or is a level outside the grid.
    """

    variable: EffectVariable
    points: np.ndarray
    donor_indices: np.ndarray
    point_indices: np.ndarray

    @property
    def bin_count(self) -> int:
        return len(self.points) - 1

    @property
    def bin_indices(self) -> np.ndarray:
        """The index of each row's bin, or -1 if it has none."""
        return np.where(self.point_indices < 0, -1, np.maximum(self.point_indices - 1, 0))

    @property
    def labels(self) -> np.ndarray:
        """The points as level names, dates or numbers."""
        if self.variable.levels is not None:
            return np.array(self.variable.levels, str)[self.points.astype(int)]
        if self.variable.is_date:
            return self.points.astype("datetime64[s]")
        return self.points

    def compute_point_weights(self) -> np.ndarray:
        """Compute each point's fraction of the rows, splitting a row linearly between two."""
        point_count = len(self.points)
        if point_count == 0:
            return np.zeros(0)
        is_covered = self.point_indices >= 0
        positions = np.interp(self.variable.values[is_covered], self.points, np.arange(point_count))
        lower_indices = positions.astype(int)
        upper_fractions = positions - lower_indices
        # A row at the last point adds weight 0 to one extra entry, which is dropped.
        lower_weights = np.bincount(lower_indices, 1 - upper_fractions, minlength=point_count + 1)
        upper_weights = np.bincount(lower_indices + 1, upper_fractions, minlength=point_count + 1)
        return (lower_weights + upper_weights)[:-1] / is_covered.sum()


class LocalEffectEvaluator:
    """Evaluates a model on the rows of a table, with some variables set to grid points."""

    def __init__(self, model: Model, table: Table, n_jobs: int | None) -> None:
        encoded = model.encoding.encode(table, n_jobs)
        self.model = model
        self.n_jobs = n_jobs
        dtype = np.result_type(model.network.dtype, encoded.inputs.dtype)
        self._nodes = compute_input_nodes(model.network, encoded.inputs).astype(dtype)
        self._perturbation = NodePerturbation(model.network, self._nodes)
        input_columns = model.encoding.input_columns
        self._input_groups = np.split(
            np.arange(len(input_columns)), find_run_starts(input_columns)[1:]
        )
        self.raw_values = extract_raw_values(model.encoding, table, encoded)
        self.outputs = predict_decoded_outputs(model, encoded.inputs, n_jobs)

    def iter_variables(self, used_index: int, column_name: str) -> Iterator[EffectVariable]:
        """Yield the variables of used column `used_index`. A date has one for each cycle."""
        encoding = self.model.encoding
        values = self.raw_values[:, used_index]
        column_index = int(encoding.used_columns[used_index])
        input_indices = self._input_groups[used_index]
        periods = np.array([encoding.inputs[index].period for index in input_indices])
        for period in np.unique(periods).tolist():
            if period:
                yield EffectVariable(
                    name=f"{column_name}: {PERIOD_NAMES.get(period, 'phase')}",
                    input_indices=input_indices[periods == period],
                    values=_compute_phases(values, period),
                )
            else:
                yield EffectVariable(
                    name=column_name,
                    input_indices=input_indices[periods == period],
                    values=values,
                    levels=encoding.levels.get(column_index),
                    is_date=encoding.column_kinds[column_index] == DATE,
                )

    def _predict_at_points(
        self, *assignments: tuple[EffectGrid, np.ndarray | int], row_stride: int = 1
    ) -> np.ndarray:
        """Predict every `row_stride`-th row, with each grid's variable set to the given points."""
        perturbation = self._perturbation
        values = perturbation.values[::row_stride]
        for grid, point_indices in assignments:
            input_indices = grid.variable.input_indices
            point_nodes = self._nodes[np.ix_(grid.donor_indices, input_indices)]
            changes = point_nodes[point_indices] - self._nodes[::row_stride, input_indices]
            values = values + perturbation.project(input_indices, changes)
        outputs = perturbation.tail.predict(values, n_jobs=self.n_jobs).astype(np.float64)
        return self.model.targets.decode(outputs) if self.model.targets.transforms else outputs

    def compute_effects(
        self, variable: EffectVariable, bin_count: int
    ) -> tuple[EffectGrid, np.ndarray]:
        """Return a variable's grid and its centered effects, with shape (n_outputs, n_points).

        `bin_count` applies only to a numeric variable.
        """
        is_numeric = variable.levels is None
        grid = variable.build_grid(bin_count if is_numeric else _MAX_LEVEL_COUNT - 1)
        point_count = len(grid.points)
        effects = np.zeros((point_count, self.outputs.shape[1]))
        if point_count < 2:
            return grid, effects.T
        if is_numeric:
            differences = self._compute_bin_differences(grid)
            local_effects = _average_by_bin(differences, grid.bin_indices, grid.bin_count)
            effects[1:] = local_effects.cumsum(axis=0)
        else:
            row_stride = 1 + len(self._nodes) // _MAX_ROWS_PER_LEVEL
            for point_index in range(point_count):
                outputs = self._predict_at_points((grid, point_index), row_stride=row_stride)
                effects[point_index] = outputs.mean(axis=0)
        mean_effect = grid.compute_point_weights() @ effects
        return grid, (effects - mean_effect).T

    def _compute_bin_differences(self, grid: EffectGrid) -> np.ndarray:
        """Compute the change in each row's outputs from the lower to the upper edge of its bin."""
        upper_outputs = self._predict_at_points((grid, grid.bin_indices + 1))
        lower_outputs = self._predict_at_points((grid, grid.bin_indices))
        return upper_outputs - lower_outputs

    def estimate_interaction_strength(self, grid: EffectGrid) -> np.ndarray:
        """Estimate, for each output, how strongly a variable interacts with all the others.

        The estimate is the within-bin standard deviation of the local effects, times the number of
        bins. It is 0 if the variable's effect is additive.
        """
        differences = self._compute_bin_differences(grid)
        bin_indices = grid.bin_indices
        bin_means = _average_by_bin(differences, bin_indices, grid.bin_count)
        residuals = differences - bin_means[bin_indices]
        return grid.bin_count * residuals[bin_indices >= 0].std(axis=0)

    def compute_surface(
        self, first: EffectGrid, second: EffectGrid
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the second-order effects of two variables, and the row count of each grid cell.

        The effects exclude both main effects, and have shape (n_outputs, n_points, n_points).
        """
        from scipy.ndimage import distance_transform_edt

        first_bins = first.bin_indices
        second_bins = second.bin_indices
        shape = (first.bin_count, second.bin_count)
        is_covered = (first_bins >= 0) & (second_bins >= 0)
        cell_indices = np.where(is_covered, first_bins * second.bin_count + second_bins, -1)
        cell_count = first.bin_count * second.bin_count
        counts = np.bincount(cell_indices[is_covered], minlength=cell_count).reshape(shape)

        def predict_corner(first_offset: int, second_offset: int) -> np.ndarray:
            return self._predict_at_points(
                (first, first_bins + first_offset), (second, second_bins + second_offset)
            )

        mixed_differences = predict_corner(1, 1) - predict_corner(1, 0)
        mixed_differences -= predict_corner(0, 1)
        mixed_differences += predict_corner(0, 0)
        cell_means = _average_by_bin(mixed_differences, cell_indices, cell_count)
        areas = np.outer(np.diff(first.points), np.diff(second.points))[..., None]
        mixed_derivatives = cell_means.reshape(*shape, -1) / areas
        # An empty cell takes the mixed derivative of the nearest non-empty cell.
        nearest_cells = distance_transform_edt(
            counts == 0, return_distances=False, return_indices=True
        )
        local_effects = mixed_derivatives[*nearest_cells] * areas
        effects = np.pad(local_effects.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0), (0, 0)))

        first_main_effect = _compute_main_effect(effects, counts)
        second_main_effect = _compute_main_effect(effects.swapaxes(0, 1), counts.T)
        effects = effects - first_main_effect[:, None] - second_main_effect
        return np.moveaxis(effects - average_surface(effects, counts), 2, 0), counts


def compute_inlier_range(
    values: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, float]:
    """Return the interval outside which `values` would dominate the axis of a plot."""
    low, high = np.quantile(values, _INLIER_QUANTILES, weights=weights, method="inverted_cdf")
    if low == high:
        return -np.inf, np.inf
    margin = _INLIER_MARGIN * (float(high) - float(low))
    return low - margin, high + margin


def _compute_phases(timestamps: np.ndarray, period: float) -> np.ndarray:
    """Compute each timestamp's position in its cycle: in hours for a day, and otherwise in days."""
    if period == SECONDS_PER_WEEK:
        timestamps = timestamps + _EPOCH_WEEKDAY * SECONDS_PER_DAY
    seconds_per_unit = SECONDS_PER_HOUR if period == SECONDS_PER_DAY else SECONDS_PER_DAY
    return (timestamps % period) / seconds_per_unit


def average_cell_corners(corners: np.ndarray) -> np.ndarray:
    """Return the mean of each grid cell's four corners. The grid is the first two axes."""
    return (corners[1:, 1:] + corners[1:, :-1] + corners[:-1, 1:] + corners[:-1, :-1]) / 4


def average_surface(corners: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a surface's mean over the rows, given the row `counts` of its grid cells."""
    return np.tensordot(counts, average_cell_corners(corners), axes=2) / max(counts.sum(), 1)


def _compute_main_effect(effects: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Compute the accumulated local effect of a surface's first variable."""
    edge_differences = np.diff(effects, axis=0)
    cell_differences = (edge_differences[:, 1:] + edge_differences[:, :-1]) / 2
    bin_sums = (cell_differences * counts[..., None]).sum(axis=1)
    bin_means = bin_sums / np.maximum(counts.sum(axis=1), 1)[:, None]
    return np.pad(bin_means.cumsum(axis=0), ((1, 0), (0, 0)))


def _average_by_bin(values: np.ndarray, bin_indices: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the mean of the rows of `values` in each bin. Rows with bin index -1 are ignored."""
    shifted_indices = bin_indices + 1
    sums = np.column_stack(
        [np.bincount(shifted_indices, column, minlength=bin_count + 1) for column in values.T]
    )
    counts = np.bincount(shifted_indices, minlength=bin_count + 1)
    means = sums / np.maximum(counts, 1)[:, None]
    return means[1:]
