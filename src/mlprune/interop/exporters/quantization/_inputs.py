"""Quantization of raw columns to 16 bits, and feature encoding in integer arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlprune.encoding import (
    CategoricalFeature,
    EncodedFeature,
    Encoding,
    LevelLookup,
    MissingIndicator,
    NumericFeature,
    PowerTransform,
    apply_power_transforms,
)
from mlprune.interop.common import InputFunction, list_input_functions
from mlprune.interop.exporters.quantization._fixed_point import (
    HEADROOM,
    INT16_MAX,
    MISSING_SENTINEL,
    choose_table_step,
    saturate_to_int16,
)
from mlprune.interop.exporters.quantization._knots import interpolate_integers, quantize_function
from mlprune.model import Model

PHASE_BITS = 15
PHASE_ACCUMULATOR_BITS = 32
_PHASE_MODULUS = 2**PHASE_ACCUMULATOR_BITS
_MAX_EXACT_FLOAT64_INTEGER = 2**53


@dataclass(frozen=True, eq=False)
class QuantizationScale:
    """The affine quantization of a column or an output: `value = offset + step * integer`.

    The value is taken after clipping to [`low`, `high`] and applying `transforms`. Unless `period`
    is 0, the value is taken modulo that and the integer is rounded down, so that the last second of
    a cycle stays in it. For a categorical column, the integer is the level's index in `lookup`.
    """

    offset: float = 0.0
    step: float = 1.0
    transforms: tuple[PowerTransform, ...] = ()
    low: float = -np.inf
    high: float = np.inf
    period: float = 0.0
    lookup: LevelLookup | None = None

    @classmethod
    def from_period(cls, period: float) -> QuantizationScale:
        """Create the scale of the seconds within `period`. Its step is a whole number of them."""
        step = float(math.ceil(period / (2 * INT16_MAX)))
        return cls(offset=period // (2 * step) * step, step=step, period=period)

    @classmethod
    def from_values(cls, values: np.ndarray) -> QuantizationScale:
        """Calibrate a scale on already transformed `values`. Integers stay exact if they fit."""
        values = values[np.isfinite(values)]
        low = values.min() if len(values) else 0.0
        high = values.max() if len(values) else 0.0
        half_range = (high - low) / 2
        step = HEADROOM * (half_range or abs(high) or 1) / INT16_MAX
        offset = (low + high) / 2
        if not (values % 1).any() and high - low < _MAX_EXACT_FLOAT64_INTEGER:
            # Align the scale with the values' common spacing, such as an hour between timestamps.
            spacing = float(np.gcd.reduce((values - low).astype(np.int64))) or 1.0
            if step < spacing:
                offset = low + (half_range // spacing) * spacing
                step = spacing / 2 ** int(np.log2(spacing / step))
        return cls(offset=float(offset), step=float(step))

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """Convert raw `values` to saturated 16-bit integers."""
        if self.period:
            return saturate_to_int16(np.floor((values % self.period - self.offset) / self.step))
        values = apply_power_transforms(self.transforms, values.clip(self.low, self.high))
        return saturate_to_int16((values - self.offset) / self.step)


@dataclass(frozen=True)
class NumericInput:
    """A network input that is a source value clipped to [`low`, `high`], or `fill` if missing.

    The result is centered on `midpoint`, and shifted left by `shift` bits.
    """

    source_index: int
    low: int
    high: int
    fill: int
    shift: int = 0

    @property
    def midpoint(self) -> int:
        """The center of the clipping range, rounded down."""
        return (self.low + self.high) >> 1

    def compute_values(self, sources: np.ndarray) -> np.ndarray:
        """Compute this input for each row of `sources`."""
        column = sources[:, self.source_index]
        values = np.where(column == MISSING_SENTINEL, self.fill, column.clip(self.low, self.high))
        return (values - self.midpoint) << self.shift


@dataclass(frozen=True)
class CategoricalInput:
    """A network input that depends on a level index in `range(level_count)`.

    Its value is looked up in `level_values`. If that is empty, the input is one-hot: `active_value`
    at the index `active_level`, and 0 at the others. An index out of range gives `unknown_fill`,
    and a missing value gives `fill`.
    """

    source_index: int
    level_count: int
    unknown_fill: int
    fill: int
    active_level: int = -1
    active_value: int = 0
    level_values: tuple[int, ...] = ()

    def compute_values(self, sources: np.ndarray) -> np.ndarray:
        """Compute this input for each row of `sources`."""
        level_indices = sources[:, self.source_index]
        is_known = (level_indices >= 0) & (level_indices < self.level_count)
        values = np.where(level_indices == MISSING_SENTINEL, self.fill, self.unknown_fill)
        if self.level_values:
            values[is_known] = np.take(self.level_values, level_indices[is_known])
        else:
            is_active = level_indices[is_known] == self.active_level
            values[is_known] = np.where(is_active, self.active_value, 0)
        return values


@dataclass(frozen=True)
class PeriodicPhase:
    """The phase within a cycle that divides a column's period, as a `PHASE_BITS`-bit integer.

    One cycle is the range of a uint32, so wraparound computes the modulo without a division.
    """

    source_index: int
    increment: int
    initial_phase: int

    @classmethod
    def from_scale(
        cls, source_index: int, scale: QuantizationScale, period: float
    ) -> PeriodicPhase:
        """Create the phase within `period` of a column that is quantized with `scale`."""
        # Half a phase step is added, so that midnight does not round down into the previous day.
        start_time = scale.offset + period / 2 ** (PHASE_BITS + 1)
        return cls(
            source_index=source_index,
            increment=round(scale.step / period * _PHASE_MODULUS) % _PHASE_MODULUS,
            initial_phase=round(start_time / period * _PHASE_MODULUS) % _PHASE_MODULUS,
        )

    def compute_values(self, quantized_columns: np.ndarray) -> np.ndarray:
        """Compute the phase for each row of `quantized_columns`."""
        column = quantized_columns[:, self.source_index]
        accumulators = (column * self.increment + self.initial_phase) % _PHASE_MODULUS
        phases = accumulators >> (PHASE_ACCUMULATOR_BITS - PHASE_BITS)
        return np.where(column == MISSING_SENTINEL, MISSING_SENTINEL, phases)


@dataclass(frozen=True, eq=False)
class QuantizedEncoding:
    """The encoding of quantized columns into the integer inputs of the first layer.

    Attributes
    ----------
    scales : the quantization of each integer column. Each used column has one, at its own position.
        A date has further ones at the end if no single 16-bit value determines its features.
    raw_positions : for each integer column, the position of the used column that it represents.
    phases : derived values. The sources of the inputs are the integer columns, followed by these.
    inputs : the numeric inputs, then the one-hot inputs, then the inputs with a table of values.
    input_order : the index of each of `inputs` among the float network's inputs.
    functions : the int16 knots that are then applied to some of `inputs`, by their index there.
    step_sizes : the change in each input of the float model's first layer per integer step.
    required_columns : a row has no prediction if any of these columns is missing.
    known_level_columns : a row has no prediction if any of these has an unknown level. The values
        are their numbers of levels.
    requires_observed_value : whether a row has no prediction if all its columns are missing.
    """

    scales: list[QuantizationScale]
    raw_positions: list[int]
    phases: list[PeriodicPhase]
    inputs: list[NumericInput | CategoricalInput]
    input_order: np.ndarray
    functions: list[InputFunction]
    step_sizes: np.ndarray
    required_columns: list[int]
    known_level_columns: dict[int, int]
    requires_observed_value: bool

    def quantize_columns(self, raw_values: np.ndarray) -> np.ndarray:
        """Quantize `raw_values`, the result of `extract_export_inputs`."""
        columns = [
            scale.quantize(raw_values[:, position])
            for scale, position in zip(self.scales, self.raw_positions, strict=True)
        ]
        return _stack_integer_columns(columns, len(raw_values))

    def encode(self, quantized_columns: np.ndarray) -> np.ndarray:
        """Compute the integer inputs of the first layer."""
        phase_columns = [phase.compute_values(quantized_columns) for phase in self.phases]
        sources = np.column_stack([quantized_columns, *phase_columns])
        columns = [quantized_input.compute_values(sources) for quantized_input in self.inputs]
        for function in self.functions:
            index = function.input_index
            columns[index] = interpolate_integers(function, columns[index])
        return _stack_integer_columns(columns, len(quantized_columns))

    def compute_unpredictable_mask(self, quantized_columns: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that have no prediction, for a missing or unknown value."""
        is_missing = quantized_columns == MISSING_SENTINEL
        mask = is_missing[:, self.required_columns].any(axis=1)
        for position, level_count in self.known_level_columns.items():
            level_indices = quantized_columns[:, position]
            is_known = (level_indices >= 0) & (level_indices < level_count)
            mask |= ~is_known & ~is_missing[:, position]
        if self.requires_observed_value:
            mask |= is_missing.all(axis=1)
        return mask


class _QuantizedFeature(NamedTuple):
    """An integer input, which represents the unscaled feature `origin + step * integer`."""

    quantized_input: NumericInput | CategoricalInput
    origin: float
    step: float


def quantize_encoding(
    model: Model, raw_values: np.ndarray, target_steps: np.ndarray
) -> QuantizedEncoding:
    """Quantize the encoding of `model`, with column scales calibrated on `raw_values`.

    The step size of each input of the first layer is as close to `target_steps` as possible.
    """
    encoding = model.encoding
    input_offsets, input_scales = model.network.get_scaling("input")
    functions = list_input_functions(model.network)
    position_by_column = {column: i for i, column in enumerate(encoding.used_columns.tolist())}
    features_by_column: dict[int, list[NumericFeature]] = {
        column_index: [] for column_index in position_by_column
    }
    for numeric_feature in _clip_features_to_knots(model, functions):
        features_by_column[numeric_feature.column_index].append(numeric_feature)

    scales = []
    additional_scales = []
    raw_positions = list(position_by_column.values())
    for column_index, position in position_by_column.items():
        first_scale, *other_scales = _calibrate_column(
            encoding, column_index, features_by_column[column_index], raw_values[:, position]
        )
        scales.append(first_scale)
        additional_scales += other_scales
        raw_positions += [position] * len(other_scales)
    scales += additional_scales

    phases: list[PeriodicPhase] = []
    features = []
    unscaled_target_steps = target_steps * np.abs(input_scales)
    has_knots = model.network.knot_counts > 0
    # The target of an input with knots applies to the result of its function.
    unscaled_target_steps[has_knots] = 0
    for input_index, feature in enumerate(encoding.inputs):
        target_step = unscaled_target_steps[input_index]
        position = position_by_column[feature.column_index]
        scale = scales[position]
        if isinstance(feature, CategoricalFeature) and scale.lookup:
            features.append(_quantize_categorical(feature, position, scale.lookup, target_step))
            continue
        source_index = position
        if feature.period:
            source_index = _find_periodic_source(scales, raw_positions, position, feature.period)
            scale = scales[source_index]
        if feature.period not in (0, scale.period):
            phase = PeriodicPhase.from_scale(source_index, scale, feature.period)
            if phase not in phases:
                phases.append(phase)
            source_index = len(scales) + phases.index(phase)
            scale = QuantizationScale(step=feature.period / 2**PHASE_BITS)
        if has_knots[input_index] and isinstance(feature, NumericFeature):
            # Without a shift, the knots are rounded to the same integers as the column.
            target_step = scale.step
        features.append(_quantize_numeric(feature, source_index, scale, target_step))

    sort_keys = [_get_sort_key(feature.quantized_input) for feature in features]
    input_order = np.argsort(sort_keys, kind="stable")
    sorted_indices = np.argsort(input_order)
    steps = np.array([feature.step for feature in features], float) / input_scales
    quantized_functions = []
    for function in functions:
        index = function.input_index
        origin = (features[index].origin - input_offsets[index]) / input_scales[index]
        quantized_function, value_step = quantize_function(
            function, origin, steps[index], target_steps[index]
        )
        steps[index] = value_step
        sorted_index = int(sorted_indices[index])
        quantized_functions.append(quantized_function._replace(input_index=sorted_index))

    required_columns = {
        position_by_column[feature.column_index]
        for feature in encoding.inputs
        if feature.is_column_read and not _accepts_missing_value(feature)
    }
    known_level_columns = {
        position_by_column[column_index]: len(lookup.levels)
        for column_index, lookup in encoding.level_lookups.items()
        if any(feature.unknown_fill is None for feature in lookup.features)
    }
    return QuantizedEncoding(
        scales=scales,
        raw_positions=raw_positions,
        phases=phases,
        inputs=[features[index].quantized_input for index in input_order],
        input_order=input_order,
        functions=quantized_functions,
        step_sizes=steps[input_order],
        required_columns=sorted(required_columns),
        known_level_columns=known_level_columns,
        requires_observed_value=encoding.requires_observed_value and len(features) > 0,
    )


def _clip_features_to_knots(
    model: Model, functions: Sequence[InputFunction]
) -> list[NumericFeature]:
    """Return the numeric features, with bounds that exclude where their functions are constant."""
    features = dict(model.encoding.numeric_features)
    offsets, scales = model.network.get_scaling("input")
    for index, positions, _ in functions:
        if not model.encoding.inputs[index].is_plain_numeric:
            continue
        feature = features[index]
        raw_positions = offsets[index] + scales[index] * positions
        # Whole bounds keep a column of integers exact.
        bounds = [np.floor(raw_positions.min()), np.ceil(raw_positions.max())]
        low, high = np.clip(bounds, feature.low, feature.high).tolist()
        features[index] = replace(feature, low=low, high=high)
    return list(features.values())


def _accepts_missing_value(feature: EncodedFeature) -> bool:
    """Return whether `feature` has a fill value that is in the domain of its transforms."""
    fill = np.array(feature.fill, float)
    return bool(np.isfinite(apply_power_transforms(feature.transforms, fill)))


def _find_periodic_source(
    scales: Sequence[QuantizationScale], raw_positions: Sequence[int], position: int, period: float
) -> int:
    """Return the integer column that gives the phase in `period` of the column at `position`."""
    return next(
        index
        for index, scale in enumerate(scales)
        if raw_positions[index] == position and scale.period and scale.period % period == 0
    )


def _calibrate_column(
    encoding: Encoding, column_index: int, features: Sequence[NumericFeature], values: np.ndarray
) -> list[QuantizationScale]:
    """Choose the scales of one column, from its numeric `features` and its calibration `values`.

    A cycle gets its own scale unless it divides a longer one, as a day divides a week.
    """
    _check_column_support(encoding, column_index, features)
    lookup = encoding.level_lookups.get(column_index)
    if lookup:
        return [QuantizationScale(lookup=lookup)]
    if not features:
        return [QuantizationScale.from_values(values)]

    periods = sorted({feature.period for feature in features if feature.period})
    scales = [
        QuantizationScale.from_period(period)
        for period in periods
        if not any(other > period and other % period == 0 for other in periods)
    ]
    aperiodic_features = [feature for feature in features if not feature.period]
    if aperiodic_features:
        scales.insert(0, _calibrate_range(aperiodic_features, values))
    return scales


def _check_column_support(
    encoding: Encoding, column_index: int, features: Sequence[NumericFeature]
) -> None:
    """Raise a ValueError if 16 bits cannot represent what the model reads from a column."""
    name = encoding.column_names[column_index]
    lookup = encoding.level_lookups.get(column_index)
    if lookup and len(lookup.levels) > INT16_MAX:
        raise ValueError(
            f"The column {name!r} has {len(lookup.levels):,} levels, but dtype 'int8' and 'int16' "
            f"support at most {INT16_MAX:,}. Export as float32."
        )
    rules = encoding.numeric_rules
    codes = rules.missing_codes[:, rules.column_indices == column_index]
    if lookup:
        is_supported = not features and bool(np.isnan(codes).all())
    else:
        has_same_codes = ((codes == codes[:, :1]) | np.isnan(codes).all(axis=1)[:, None]).all()
        has_same_transforms = len({feature.transforms for feature in features}) <= 1
        is_supported = has_same_transforms and bool(has_same_codes)
    if not is_supported:
        raise ValueError(
            f"The column {name!r} is transformed in several ways, which dtype 'int8' and 'int16' "
            "do not support."
        )


def _calibrate_range(features: Sequence[NumericFeature], values: np.ndarray) -> QuantizationScale:
    """Choose a scale that covers `values`, and the training range and fills of `features`."""
    training_ranges = [(feature.training_min, feature.training_max) for feature in features]
    values = np.append(values, training_ranges)
    # No input changes beyond the outermost clipping bounds, so the range can exclude them.
    low = min(feature.low for feature in features)
    high = max(feature.high for feature in features)
    values = values[np.isfinite(values)].clip(low, high)
    fills = np.array([feature.fill for feature in features if feature.fill is not None])
    # A fractional fill within the range is omitted, so that a column of integers stays exact.
    is_within_range = (fills >= values.min(initial=np.inf)) & (fills <= values.max(initial=-np.inf))
    values = np.append(values, fills[(fills % 1 == 0) | ~is_within_range])

    transforms = features[0].transforms
    scale = QuantizationScale.from_values(apply_power_transforms(transforms, values))
    # Clipping may move a value into the domain of the transforms, so it must precede them.
    return replace(scale, transforms=transforms, low=low, high=high) if transforms else scale


def _quantize_categorical(
    feature: CategoricalFeature, source_index: int, lookup: LevelLookup, target_step: float
) -> _QuantizedFeature:
    """Quantize a categorical feature, with a step size as close to `target_step` as possible."""
    fallback_values = [feature.unknown_fill or 0, feature.fill or 0]
    values = np.append(lookup.get_level_values(feature), fallback_values)
    step = choose_table_step(values, target_step)
    *level_values, unknown_fill, fill = saturate_to_int16(values / step).tolist()
    categorical_input = CategoricalInput(
        source_index=source_index,
        level_count=len(level_values),
        unknown_fill=unknown_fill,
        fill=fill,
    )
    if np.count_nonzero(level_values) > 1:
        categorical_input = replace(categorical_input, level_values=tuple(level_values))
    else:
        padded_values = [*level_values, 0]  # the column may have no levels
        active_level = int(np.abs(padded_values).argmax())
        categorical_input = replace(
            categorical_input, active_level=active_level, active_value=padded_values[active_level]
        )
    return _QuantizedFeature(quantized_input=categorical_input, origin=0.0, step=step)


def _quantize_numeric(
    feature: EncodedFeature, source_index: int, scale: QuantizationScale, target_step: float
) -> _QuantizedFeature:
    """Quantize a numeric feature, missing-value indicator or unused feature.

    The result is shifted left until its step size approaches `target_step` or it would overflow.
    """
    if isinstance(feature, NumericFeature):
        numeric_input = _quantize_bounds(feature, source_index, scale)
        step = scale.step
        origin = scale.offset + step * numeric_input.midpoint
    else:
        # An indicator's value for an observed cell is its lower bound.
        origin = feature.low if isinstance(feature, MissingIndicator) else 0.0
        increment = 0.0
        if isinstance(feature, MissingIndicator) and feature.fill is not None:
            increment = feature.fill - origin
        fill = int(np.sign(increment))
        numeric_input = NumericInput(source_index=source_index, low=0, high=0, fill=fill)
        step = abs(increment) or 1.0
    midpoint = numeric_input.midpoint
    max_magnitude = max(numeric_input.high - midpoint, abs(numeric_input.fill - midpoint), 1)
    max_shift = (INT16_MAX // max_magnitude).bit_length() - 1
    target_shift = np.floor(np.log2(step / (target_step or 1e-300)))
    shift = int(np.clip(target_shift, 0, max_shift))
    return _QuantizedFeature(
        quantized_input=replace(numeric_input, shift=shift), origin=origin, step=step / 2**shift
    )


def _quantize_bounds(
    feature: NumericFeature, source_index: int, scale: QuantizationScale
) -> NumericInput:
    """Return an unshifted input with the quantized clipping bounds and fill value of `feature`."""
    values = np.array([feature.low, feature.high, np.nan if feature.fill is None else feature.fill])
    transformed_values = apply_power_transforms(feature.transforms, values)
    # A bound that is infinite, or outside the domain of the transforms, does not clip.
    direction = math.prod(np.sign(transform.scale) for transform in feature.transforms)
    defaults = [-direction * np.inf, direction * np.inf, np.nan]
    is_defined = np.isfinite(values) & np.isfinite(transformed_values)
    values = np.where(is_defined, transformed_values, defaults)
    low, high, fill = saturate_to_int16((values - scale.offset) / scale.step).tolist()
    low, high = sorted((low, high))
    midpoint = (low + high) >> 1
    if fill == MISSING_SENTINEL:
        fill = midpoint
    else:
        fill = int(np.clip(fill, midpoint - INT16_MAX, midpoint + INT16_MAX))
    return NumericInput(source_index=source_index, low=low, high=high, fill=fill)


def _get_sort_key(quantized_input: NumericInput | CategoricalInput) -> int:
    """Return a key that makes each kind of input contiguous, so that C can loop over it."""
    if isinstance(quantized_input, NumericInput):
        return 0
    return 2 if quantized_input.level_values else 1


def _stack_integer_columns(columns: list[np.ndarray], row_count: int) -> np.ndarray:
    """Stack `columns`, which may be an empty list, into an int64 matrix."""
    return np.array(columns, np.int64).reshape(len(columns), row_count).T
