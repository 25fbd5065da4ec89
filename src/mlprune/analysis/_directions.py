"""Conversion of derivatives by network inputs to directional derivatives by raw column.

A numeric column has one direction: its value. A categorical column has one direction for each
level: the first-order change when a row's level is replaced with that level. These do not depend on
the other rows, so results merge exactly. Weighted by the level frequencies, they give the effect of
swapping the level with that of a random row. The calendar features of a date have one direction:
the first-order change from the average date to the row's date.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from mlprune import _kernels
from mlprune.analysis._input_nodes import (
    compute_input_node,
    compute_input_nodes,
    differentiate_input_node,
)
from mlprune.analysis._summary_statistics import (
    SummaryStatistics,
    summarize_columns,
    summarize_nodes_and_outputs,
)
from mlprune.data import TableLike
from mlprune.encoding import EncodedRows, Encoding, LevelLookup, differentiate_power_transforms
from mlprune.model import Model
from mlprune.network import Network

# The kinds of direction. A column's primary directions are those of its lowest kind.
_NUMERIC, _LEVEL, _CALENDAR, _AUXILIARY = range(4)
# Swapping an indicator with another row's changes it by this many standard deviations, in RMS.
_SWAP_DISTANCE = np.sqrt(2)
_NO_FACTOR = -1


class _Term(NamedTuple):
    """One term of a kernel sum: a slot times an optional per-row factor times a coefficient.

    The slots hold the derivatives by the input nodes, followed by the sums. The factors are those
    nodes, followed by the columns of the factor matrix that `to_kernel_directions` builds.
    """

    slot_index: int
    factor_index: int
    coefficient: float


class _DirectionKey(NamedTuple):
    """Identifies a direction. `subindex` distinguishes a column's directions of the same kind."""

    column_index: int
    kind: int
    subindex: int = 0


class _KernelTerms(NamedTuple):
    """The terms of all sums, as arrays. A row of `indices` is (sum, slot, factor)."""

    sum_count: int
    indices: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def from_sums(cls, sums: list[list[_Term]]) -> _KernelTerms:
        rows = [(sum_index, *term) for sum_index, terms in enumerate(sums) for term in terms]
        table = np.array(rows).reshape(-1, 4)
        return cls(
            sum_count=len(sums),
            indices=table[:, :3].astype(np.intp),
            coefficients=table[:, 3].copy(),
        )


def find_run_starts(labels: np.ndarray) -> np.ndarray:
    """Return the start index of each run of equal, non-negative `labels`, for `ufunc.reduceat`."""
    return np.flatnonzero(np.diff(labels, prepend=-1))


@dataclass(frozen=True, eq=False)
class ColumnDirections:
    """The directions along which a model is differentiated, and their raw columns.

    Attributes
    ----------
    column_indices : The index of each direction's column among the model's used columns.
    kinds : The kind of each direction.
    input_indices : For each direction that is not a level, a network input that it changes.
    kernel_terms : The sums that define the directions, or None if they equal the inputs.
    """

    column_indices: np.ndarray
    kinds: np.ndarray
    input_indices: np.ndarray
    kernel_terms: _KernelTerms | None

    @classmethod
    def from_model(cls, model: Model, layer: int) -> ColumnDirections | None:
        """Build the directions, or return None if the derivatives by `layer`'s nodes suffice."""
        encoding = model.encoding
        has_plain_inputs = encoding.is_one_to_one and not _list_nonlinear_inputs(model)
        if (layer > 0 or has_plain_inputs) and not model.targets.transforms:
            return None
        if layer > 0:
            return cls._from_hidden_units(model.network.layer_sizes[layer])
        return cls._from_encoding(model)

    @classmethod
    def _from_hidden_units(cls, unit_count: int) -> ColumnDirections:
        """Build one direction for each unit, so that the kernels can apply target transforms."""
        sums = [
            [_Term(slot_index=unit_index, factor_index=_NO_FACTOR, coefficient=1.0)]
            for unit_index in range(unit_count)
        ]
        unit_indices = np.arange(unit_count)
        return cls(
            column_indices=unit_indices,
            kinds=np.full(unit_count, _NUMERIC),
            input_indices=unit_indices,
            kernel_terms=_KernelTerms.from_sums(sums),
        )

    @classmethod
    def _from_encoding(cls, model: Model) -> ColumnDirections:
        """Build the directions of the raw columns."""
        encoding = model.encoding
        input_count = model.network.n_inputs
        current_level_sums, terms_by_direction = _build_sums(model)
        are_directions_inputs = (
            len(terms_by_direction) == input_count
            and not current_level_sums
            and not _list_nonlinear_inputs(model)
            and not model.network.input_functions
            and not encoding.numeric_rules.period.any()
            and not model.targets.transforms
        )
        kernel_terms = None
        if not are_directions_inputs:
            sums = [*current_level_sums, *terms_by_direction.values()]
            kernel_terms = _KernelTerms.from_sums(sums)

        used_indices = {
            column: index for index, column in enumerate(encoding.used_columns.tolist())
        }
        first_slots = np.array([terms[0].slot_index for terms in terms_by_direction.values()], int)
        return cls(
            column_indices=np.array(
                [used_indices[key.column_index] for key in terms_by_direction], int
            ),
            kinds=np.array([key.kind for key in terms_by_direction], int),
            # A level's first slot is a sum, so any valid input index serves as a placeholder.
            input_indices=np.minimum(first_slots, input_count - 1),
            kernel_terms=kernel_terms,
        )

    def to_kernel_directions(
        self, model: Model, layer: int, encoded: EncodedRows, n_jobs: int | None
    ) -> _kernels.DirectionProgram | None:
        """Convert to the kernels' form for the rows in `encoded`, or None if none is needed.

        The resulting derivatives include every chain-rule factor except the output scale.
        """
        if self.kernel_terms is None:
            return None
        return _kernels.DirectionProgram(
            model.network.layer_sizes[layer],
            self.kernel_terms.sum_count,
            len(self.kinds),
            self.kernel_terms.indices,
            self.kernel_terms.coefficients,
            _compute_chain_rule_factors(model, layer, encoded, n_jobs),
        )

    def compute_statistics(
        self,
        model: Model,
        layer: int,
        encoded: EncodedRows,
        value_accumulators: np.ndarray,
        n_jobs: int | None,
    ) -> tuple[SummaryStatistics, SummaryStatistics]:
        """Compute the statistics of the directions and of the decoded outputs.

        The mean of a level's direction is the level's frequency.
        """
        nodes, outputs = summarize_nodes_and_outputs(
            model.network, layer, value_accumulators, encoded.inputs, n_jobs
        )
        statistics = np.array([nodes.mean, nodes.std, nodes.min, nodes.max])[:, self.input_indices]
        if layer == 0:
            self._set_raw_statistics(statistics, model.encoding, encoded)
        if model.targets.transforms:
            predictions = model.targets.decode(model.network.predict(encoded.inputs, n_jobs=n_jobs))
            outputs = summarize_columns(predictions, n_jobs)
        return SummaryStatistics(*statistics), outputs

    def _set_raw_statistics(
        self, statistics: np.ndarray, encoding: Encoding, encoded: EncodedRows
    ) -> None:
        """Overwrite the statistics of each direction that is not simply a network input.

        The rows of `statistics` are the mean, standard deviation, minimum and maximum.
        """
        for direction_index, input_index in enumerate(self.input_indices.tolist()):
            if self.kinds[direction_index] == _CALENDAR:
                # This derivative is already a change in the output, so its scale is 1.
                statistics[:, direction_index] = (0, 1, 0, 1)
            elif self.kinds[direction_index] == _NUMERIC:
                raw_values = _recover_raw_values(encoding, encoded, input_index)
                if raw_values is not None:
                    summary = _kernels.summarize_columns(raw_values[:, None], 1)
                    statistics[:, direction_index] = np.ravel(summary)
        direction_columns = encoding.used_columns[self.column_indices]
        for column_index, level_indices in encoded.level_indices.items():
            is_column_level = (direction_columns == column_index) & (self.kinds == _LEVEL)
            level_counts = np.bincount(level_indices, minlength=is_column_level.sum())
            statistics[0, is_column_level] = level_counts / len(level_indices)

    @property
    def _primary_mask(self) -> np.ndarray:
        """Whether each direction has the lowest kind of its column."""
        primary_kinds = self._reduce_by_column(self.kinds, np.minimum)
        return self.kinds == primary_kinds[self.column_indices]

    def _reduce_by_column(self, values: np.ndarray, operation: np.ufunc = np.add) -> np.ndarray:
        """Reduce `values` over each column's directions, which lie along the last axis."""
        return operation.reduceat(values, find_run_starts(self.column_indices), axis=-1)

    def compute_power_mean(
        self, values: np.ndarray, statistics: SummaryStatistics, exponent: float
    ) -> np.ndarray:
        """Compute the power mean of `values` over each column's primary directions.

        Levels are weighted by their frequencies.
        """
        weights = np.where(self.kinds == _LEVEL, statistics.mean, 1) * self._primary_mask
        if exponent == 1:
            return self._reduce_by_column(weights * values)
        values = values * (weights > 0)
        max_values = self._reduce_by_column(values, np.maximum)
        relative_values = values / np.where(max_values > 0, max_values, 1)[..., self.column_indices]
        mean_powers = self._reduce_by_column(weights * relative_values**exponent)
        return max_values * mean_powers ** (1 / exponent)

    def compute_secondary_effects(
        self, msa: np.ndarray, statistics: SummaryStatistics
    ) -> np.ndarray:
        """Compute the RMS output change due to each column's non-primary directions.

        An example is a numeric column's missing-value indicator, which `compute_power_mean` omits.
        """
        level_variances = statistics.mean / _SWAP_DISTANCE**2
        variances = np.where(self.kinds == _LEVEL, level_variances, statistics.std**2)
        return np.sqrt(self._reduce_by_column(msa**2 * variances * ~self._primary_mask))

    def pool_statistics(self, statistics: SummaryStatistics) -> SummaryStatistics:
        """Return the statistics of each column, given those of the directions.

        A categorical column is treated as an indicator that a level swap changes by 1. It is
        constant if the rows have a single level.
        """
        primary_indices = np.flatnonzero(self._primary_mask)
        _, first_indices = np.unique(self.column_indices[primary_indices], return_index=True)
        direction_indices = primary_indices[first_indices]
        is_categorical = self.kinds[direction_indices] == _LEVEL
        level_frequencies = statistics.mean * (self.kinds == _LEVEL)
        has_several_levels = self._reduce_by_column(level_frequencies, np.maximum) < 1
        level_range = has_several_levels.astype(float)
        level_std = level_range / _SWAP_DISTANCE
        return SummaryStatistics(
            mean=np.where(is_categorical, np.nan, statistics.mean[direction_indices]),
            std=np.where(is_categorical, level_std, statistics.std[direction_indices]),
            min=np.where(is_categorical, 0, statistics.min[direction_indices]),
            max=np.where(is_categorical, level_range, statistics.max[direction_indices]),
        )


def _list_nonlinear_inputs(model: Model) -> list[int]:
    """Return the indices of the inputs whose node's derivative by their column varies by row."""
    encoding = model.encoding
    interpolated_inputs = model.network.input_functions.keys() & encoding.numeric_features.keys()
    return sorted(
        {*encoding.transformed_features, *encoding.clipped_features, *interpolated_inputs}
    )


def _build_sums(model: Model) -> tuple[list[list[_Term]], dict[_DirectionKey, list[_Term]]]:
    """Return the kernel sums: one for each categorical column, and one for each direction.

    A categorical column's sum is the contribution of the row's current level. The directions of
    that column subtract it, so these sums take the first slots after the inputs.
    """
    network = model.network
    encoding = model.encoding
    input_offset, input_scale = network.get_scaling("input")
    first_factor_index = network.n_inputs + network.n_outputs
    factor_indices = {
        input_index: factor_index
        for factor_index, input_index in enumerate(
            _list_nonlinear_inputs(model), start=first_factor_index
        )
    }
    current_level_sums: list[list[_Term]] = []
    terms_by_direction: dict[_DirectionKey, list[_Term]] = {}
    for input_index, feature in enumerate(encoding.inputs):
        column_index = feature.column_index
        if feature.period:
            key = _DirectionKey(column_index=column_index, kind=_CALENDAR)
            terms = _build_change_terms(network, input_index, input_offset[input_index])
            terms_by_direction.setdefault(key, []).extend(terms)
        elif feature.is_auxiliary:
            key = _DirectionKey(column_index=column_index, kind=_AUXILIARY, subindex=input_index)
            terms_by_direction[key] = [_build_value_term(network, input_index, 1.0)]
        elif not feature.has_levels:
            key = _DirectionKey(column_index=column_index, kind=_NUMERIC)
            term = _Term(
                slot_index=input_index,
                factor_index=factor_indices.get(input_index, _NO_FACTOR),
                coefficient=1 / input_scale[input_index],
            )
            terms_by_direction.setdefault(key, []).append(term)
        elif _DirectionKey(column_index=column_index, kind=_LEVEL) not in terms_by_direction:
            lookup = encoding.level_lookups[column_index]
            removal_term = _Term(
                slot_index=network.n_inputs + len(current_level_sums),
                factor_index=_NO_FACTOR,
                coefficient=-1.0,
            )
            for level_index, terms in enumerate(_build_level_sums(lookup, network)):
                key = _DirectionKey(column_index=column_index, kind=_LEVEL, subindex=level_index)
                terms_by_direction[key] = [removal_term, *terms]
            current_level_sums.append(_build_current_level_sum(lookup, network))
    return current_level_sums, terms_by_direction


def _build_level_sums(lookup: LevelLookup, network: Network) -> list[list[_Term]]:
    """Return the terms that each level contributes, then those of unknown and missing values."""
    sums = []
    for entries in lookup.list_all_entries():
        # NaN marks a case that is an error.
        terms = [
            _build_value_term(network, index, value) for index, value in entries if abs(value) > 0
        ]
        sums.append(terms)
    return sums


def _build_current_level_sum(lookup: LevelLookup, network: Network) -> list[_Term]:
    """Return the terms that a row's current level contributes, from its input nodes."""
    return [
        term for index in lookup.input_indices for term in _build_change_terms(network, index, 0.0)
    ]


def _build_value_term(network: Network, input_index: int, value: float) -> _Term:
    """Return the term for the change of an input's node when the input goes from 0 to `value`."""
    start, stop = compute_input_node(network, input_index, np.array([0, value]))
    return _Term(slot_index=input_index, factor_index=_NO_FACTOR, coefficient=stop - start)


def _build_change_terms(network: Network, input_index: int, origin: float) -> list[_Term]:
    """Return the terms for the change of an input's node from the input `origin` to the row's."""
    terms = [_Term(slot_index=input_index, factor_index=input_index, coefficient=1.0)]
    origin_node = float(compute_input_node(network, input_index, origin))
    if origin_node != 0:
        terms.append(
            _Term(slot_index=input_index, factor_index=_NO_FACTOR, coefficient=-origin_node)
        )
    return terms


def _compute_chain_rule_factors(
    model: Model, layer: int, encoded: EncodedRows, n_jobs: int | None
) -> np.ndarray | None:
    """Compute each row's derivatives of the target decoders, then of the nonlinear input nodes.

    The latter exclude the input scaling. Returns None if all of them are linear.
    """
    network = model.network
    target_transforms = model.targets.transforms
    nonlinear_inputs = _list_nonlinear_inputs(model) if layer == 0 else []
    if not nonlinear_inputs and not target_transforms:
        return None
    factors = np.ones((len(encoded.inputs), network.n_outputs + len(nonlinear_inputs)), order="F")
    _, input_scale = network.get_scaling("input")
    node_derivatives = _iter_node_derivatives(model, encoded, nonlinear_inputs)
    for factor_index, (index, derivatives) in enumerate(node_derivatives, start=network.n_outputs):
        np.multiply(derivatives, input_scale[index], out=factors[:, factor_index])
    if target_transforms:
        predictions = model.targets.decode(network.predict(encoded.inputs, n_jobs=n_jobs))
        for index, transforms in enumerate(target_transforms):
            factors[:, index] /= differentiate_power_transforms(transforms, predictions[:, index])
    return factors


def _iter_node_derivatives(
    model: Model, encoded: EncodedRows, input_indices: list[int]
) -> Iterator[tuple[int, np.ndarray | float]]:
    """Yield each of `input_indices` with the derivative of its node by its raw column."""
    encoding = model.encoding
    for _, repeated_indices in groupby(input_indices, encoding.inputs.__getitem__):
        group = list(repeated_indices)
        feature_derivatives = _differentiate_feature(encoding, encoded, group[0])
        for index in group:
            slopes = differentiate_input_node(model, index, encoded.inputs[:, index])
            yield index, feature_derivatives * slopes


def _differentiate_feature(
    encoding: Encoding, encoded: EncodedRows, input_index: int
) -> np.ndarray | float:
    """Compute an input's derivative by its raw column. At a bound, the sides are averaged."""
    feature = encoding.inputs[input_index]
    if feature.transforms:
        values = encoded.untransformed_values[input_index]
        derivatives = differentiate_power_transforms(feature.transforms, values)
        # A root is not differentiable at the boundary of its domain.
        derivatives = np.nan_to_num(derivatives, posinf=0, neginf=0)
        is_unclipped = values == encoding.encoder.get_unclipped_values(encoded, input_index)
        return derivatives * is_unclipped
    if input_index not in encoding.clipped_features:
        return 1.0 if feature.is_plain_numeric else 0.0
    values = encoding.encoder.get_unclipped_values(encoded, input_index)
    knots = [
        bound
        for bound in (feature.low, feature.high)
        if feature.training_min < bound < feature.training_max
    ]
    is_within_bounds = (values >= feature.low) & (values <= feature.high)
    return is_within_bounds - np.isin(values, knots) / 2


def _recover_raw_values(
    encoding: Encoding, encoded: EncodedRows, input_index: int
) -> np.ndarray | None:
    """Return the winsorized values of an input's column, or None if the input equals them."""
    if input_index in encoded.untransformed_values:
        return encoded.untransformed_values[input_index]
    if input_index not in encoding.clipped_features:
        return None
    column_index = encoding.inputs[input_index].column_index
    bounds = [
        feature.winsorization_bounds or (feature.low, feature.high)
        for feature in encoding.clipped_features.values()
        if feature.column_index == column_index
    ]
    values = encoding.encoder.get_unclipped_values(encoded, input_index)
    return np.clip(values, np.min(bounds), np.max(bounds))


def compute_row_derivatives(model: Model, table: TableLike) -> np.ndarray:
    """Compute each row's derivatives by raw column, with shape (n_rows, n_outputs, n_columns).

    For a categorical column or a calendar feature, this is the first-order change when the value
    is replaced with that of the previous row.
    """
    encoding = model.encoding
    encoded = encoding.encode(table)
    network = model.network
    node_jacobian = network.run_kernel(_kernels.compute_jacobian, encoded.inputs, None)
    nodes = compute_input_nodes(network, encoded.inputs)
    tangents = np.roll(nodes, 1, axis=0) - nodes
    numeric_inputs = [
        index
        for index, feature in enumerate(encoding.inputs)
        if not feature.has_levels and not feature.period
    ]
    for index, node_derivatives in _iter_node_derivatives(model, encoded, numeric_inputs):
        tangents[:, index] = node_derivatives
    _, output_scale = network.get_scaling("output")
    derivatives = node_jacobian * tangents[:, None] * output_scale[:, None]
    predictions = model.targets.decode(network.predict(encoded.inputs))
    for index, transforms in enumerate(model.targets.transforms):
        transform_derivatives = differentiate_power_transforms(transforms, predictions[:, index])
        derivatives[:, index] /= transform_derivatives[:, None]
    return np.add.reduceat(derivatives, find_run_starts(encoding.input_columns), axis=2)
