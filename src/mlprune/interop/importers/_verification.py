"""Generate probe data, and verify on it that an imported model matches its source."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlprune.data import CATEGORICAL, TIMESTAMP, ColumnSchema, TableLike, TableSchema
from mlprune.encoding import (
    SECONDS_PER_DAY,
    CategoricalFeature,
    NumericFeature,
    apply_power_transforms,
    invert_power_transforms,
)
from mlprune.interop.importers._pipeline_features import (
    UNKNOWN_NUMERIC_LEVEL_OFFSET,
    UNKNOWN_TEXT_LEVEL,
    CellValue,
    PipelineFeature,
    is_number,
)
from mlprune.interop.importers._refusals import format_refusal
from mlprune.model import Model
from mlprune.network import Network

# Probe rows cycle through these standard deviations. Small ones avoid saturating the activations,
# and large ones test extrapolation.
_ROW_SCALES = (1.0, 0.3, 3.0, 1.0, 0.1, 10.0, 1.0, 0.01)
_PROBE_ROW_COUNT = 32
# Unknown levels are staggered over the first this many rows, and missing values over the next.
_STAGGER_ROW_COUNT = 7
# The tolerance is this multiple of the estimated rounding error.
_SAFETY_FACTOR = 16
# Fewer rows are repeated, so that their random perturbations are unlikely to cancel every time.
_MIN_PERTURBED_ROW_COUNT = 14


class SourcePredictor(NamedTuple):
    """Runs a source model on raw rows. `precision` is the type whose rounding error it may have."""

    predict: Callable[[TableLike], np.ndarray]
    precision: type[np.floating] = np.float32


class Mismatch(NamedTuple):
    """An output whose `actual` value in an imported model is not the source's `expected` value."""

    row_index: int
    output_index: int
    expected: float
    actual: float


def _generate_standard_rows(row_count: int, column_count: int) -> np.ndarray:
    """Generate deterministic, zero-mean normal rows at several scales."""
    rows = np.random.default_rng(0).normal(size=(row_count, column_count))
    return rows * np.resize(_ROW_SCALES, row_count)[:, None]


def generate_probe_rows(network: Network, row_count: int) -> np.ndarray:
    """Generate rows that are centered on the input offset of `network`, in its input scale."""
    offset, scale = network.get_scaling("input")
    return _generate_standard_rows(row_count, network.n_inputs) * scale + offset


def generate_export_columns(model: Model) -> list[np.ndarray]:
    """Generate every raw column of `model`, to probe one of mlprune's own exports of it."""
    column_count = len(model.encoding.column_names)
    features = _to_pipeline_features(model)
    columns = generate_probe_columns(features, column_count, include_missing=True)
    if model.encoding.exposure_column is not None:
        columns[model.encoding.exposure_column] = np.linspace(0.5, 2, len(columns[0]))
    # Numbers are rounded to the export's input type, so that both sides get the same values.
    dtype = model.network.dtype
    return [
        column if column.dtype == object else column.astype(dtype).astype(float)
        for column in columns
    ]


def verify_export_outputs(
    model: Model, columns: Sequence[np.ndarray], export_outputs: ArrayLike
) -> None:
    """Raise ValueError unless `model` reproduces the outputs of its export for `columns`."""
    # Without a schema, a temporal column accepts any number of seconds, as the export does.
    model = replace(model, encoding=replace(model.encoding, schema=TableSchema()))
    verify_outputs(model, build_table(columns, names=None), export_outputs, np.float32)


def _to_pipeline_features(model: Model) -> list[PipelineFeature]:
    """Describe each input of `model`, with its scaling and its levels, as a pipeline feature."""
    encoding = model.encoding
    levels_by_column: dict[int, tuple[CellValue, ...]] = {}
    for column_index, level_names in encoding.levels.items():
        if encoding.column_kinds[column_index] == CATEGORICAL:
            levels_by_column[column_index] = level_names
        else:
            levels_by_column[column_index] = tuple(map(float, level_names))
    offsets, scales = model.network.get_scaling("input")
    return [
        PipelineFeature(
            encoded_feature=feature,
            offset=offset,
            scale=scale,
            levels=levels_by_column.get(feature.column_index, ()),
        )
        for feature, offset, scale in zip(encoding.inputs, offsets, scales, strict=True)
    ]


def generate_probe_columns(
    features: Sequence[PipelineFeature], column_count: int, include_missing: bool
) -> list[np.ndarray]:
    """Generate raw columns whose values are valid for `features`.

    With `include_missing`, columns also get a missing value and an unknown level where accepted.
    """
    columns = list(_generate_standard_rows(_PROBE_ROW_COUNT, column_count).T)
    rng = np.random.default_rng(0)
    features_by_column: dict[int, list[PipelineFeature]] = {}
    for feature in features:
        features_by_column.setdefault(feature.column_index, []).append(feature)

    for column_index, column_features in features_by_column.items():
        feature = max(column_features, key=_rank_restrictiveness)
        if feature.levels:
            levels = np.array(feature.levels, float if _has_numeric_levels(feature) else object)
            values = np.resize(rng.permutation(levels), _PROBE_ROW_COUNT)
        else:
            values = _to_raw_numbers(columns[column_index], feature)
        if include_missing:
            _insert_unknown_and_missing(values, feature)
        columns[column_index] = values
    return columns


def convert_probe_column(values: np.ndarray, schema: ColumnSchema | None) -> np.ndarray:
    """Convert seconds to the temporal objects that `schema` requires, if it requires any."""
    if schema is None or not schema.is_temporal:
        return values
    # A duration of less than a day is also a valid time of day.
    seconds = np.nan_to_num(values) % SECONDS_PER_DAY
    durations = [datetime.timedelta(seconds=value) for value in seconds.tolist()]
    if schema.value_type != TIMESTAMP:
        return np.array(durations, object)
    start_seconds, _ = schema.timestamp_range or (0, 0)
    time_zone = None if schema.time_zone is None else datetime.UTC
    start = datetime.datetime.fromtimestamp(start_seconds, time_zone)
    return np.array([start + duration for duration in durations], object)


def _rank_restrictiveness(feature: PipelineFeature) -> tuple[int, int, bool]:
    """Return a sort key that is greatest for the feature that most constrains its column."""
    encoded_feature = feature.encoded_feature
    is_numeric = isinstance(encoded_feature, NumericFeature)
    return len(feature.levels), len(encoded_feature.transforms), is_numeric


def _has_numeric_levels(feature: PipelineFeature) -> bool:
    return all(map(is_number, feature.levels))


def _to_raw_numbers(scaled_values: np.ndarray, feature: PipelineFeature) -> np.ndarray:
    """Map values of `feature` back to its raw column, replacing any outside its domain."""
    transforms = feature.encoded_feature.transforms
    values = invert_power_transforms(transforms, scaled_values * feature.scale + feature.offset)
    if not transforms:
        return values
    # The source may receive the values as float32, so they must remain valid after rounding.
    with np.errstate(over="ignore"):
        rounded_values = values.astype(np.float32).astype(float)
        is_valid = np.isfinite(apply_power_transforms(transforms, rounded_values))
    if not is_valid.any():
        return np.ones(len(values))
    return np.resize(values[is_valid], len(values))


def _insert_unknown_and_missing(values: np.ndarray, feature: PipelineFeature) -> None:
    """Write an unknown level and a missing value into `values`, if `feature` accepts them."""
    encoded_feature = feature.encoded_feature
    unknown_row = encoded_feature.column_index % _STAGGER_ROW_COUNT
    missing_row = unknown_row + _STAGGER_ROW_COUNT
    accepts_unknown = (
        isinstance(encoded_feature, CategoricalFeature) and encoded_feature.unknown_fill is not None
    )
    if feature.levels and accepts_unknown:
        if _has_numeric_levels(feature):
            values[unknown_row] = values.max() + UNKNOWN_NUMERIC_LEVEL_OFFSET
        else:
            values[unknown_row] = UNKNOWN_TEXT_LEVEL
    if encoded_feature.fill is not None:
        if encoded_feature.missing_code is None:
            values[missing_row] = feature.missing_marker
        else:
            values[missing_row] = encoded_feature.missing_code


def build_frame(columns: Sequence[np.ndarray], names: Sequence[Any]) -> TableLike:
    """Copy `columns` into a pandas data frame, or into a Polars one if pandas is not installed."""
    try:
        import pandas
    except ImportError:
        import polars

        return polars.DataFrame([column.tolist() for column in columns], list(names), strict=False)
    rows = np.column_stack(columns)
    frame = pandas.DataFrame(rows, columns=names, dtype=rows.dtype)
    dtype_by_name = {name: column.dtype for name, column in zip(names, columns, strict=True)}
    return frame.astype(dtype_by_name) if rows.dtype == object else frame


def build_table(columns: Sequence[np.ndarray], names: Sequence[str] | None) -> TableLike:
    """Copy `columns` into a data frame, or into an array if `names` is None."""
    return np.column_stack(columns) if names is None else build_frame(columns, names)


def verify_outputs(
    model: Model | Network,
    table: TableLike,
    source_outputs: ArrayLike,
    precision: type[np.floating],
) -> None:
    """Raise ValueError unless `model` reproduces `source_outputs` on the probe rows `table`."""
    if isinstance(model, Network):
        model = Model.of(model)
    mismatch = find_mismatch(model, table, source_outputs, precision)
    if mismatch is not None:
        raise ValueError(
            format_refusal(
                "it is not equivalent to its chain of layers (on probe rows it returns "
                f"{mismatch.expected:.8g} where its layers return {mismatch.actual:.8g})."
            )
        )


def find_mismatch(
    model: Model, table: TableLike, source_outputs: ArrayLike, precision: type[np.floating]
) -> Mismatch | None:
    """Return the first output of `model` on `table` that differs from `source_outputs`, if any.

    The tolerance is the rounding error of the floating-point type `precision`. The network's
    outputs are compared, after any target transform is inverted.
    """
    encoded = model.encoding.encode(table)
    inputs = encoded.inputs.astype(np.float64)
    actual = model.network.predict(inputs)
    expected = np.asarray(source_outputs, dtype=np.float64)
    if expected.size != actual.size:
        raise ValueError(
            format_refusal(
                f"it returns shape {expected.shape} for {len(inputs)} rows, "
                f"but its layers return shape {actual.shape}."
            )
        )

    expected = expected.reshape(actual.shape)
    tolerance = _estimate_tolerance(model.network, inputs, actual, precision)
    with np.errstate(all="ignore"):
        if model.targets.has_decoding:
            actual, tolerance = _decode_with_tolerance(model, actual, tolerance, precision)
        if encoded.exposures is not None:
            expected = expected / encoded.exposures[:, None]
        error = np.abs(expected - actual)

    # The inverse of a target transform may be undefined for extreme outputs.
    is_skipped = np.isnan(tolerance)
    if encoded.all_missing_mask is not None:
        is_skipped = is_skipped | encoded.all_missing_mask[:, None]
    mismatch_indices = np.argwhere(~((error <= tolerance) | is_skipped))
    if not len(mismatch_indices):
        return None
    row_index, output_index = mismatch_indices[0].tolist()
    return Mismatch(
        row_index=row_index,
        output_index=output_index,
        expected=float(expected[row_index, output_index]),
        actual=float(actual[row_index, output_index]),
    )


def _estimate_tolerance(
    network: Network, inputs: np.ndarray, outputs: np.ndarray, precision: type[np.floating]
) -> np.ndarray:
    """Return, for each output, the absolute difference that rounding to `precision` can explain.

    Cancellation can amplify rounding error, so its effect is measured by perturbing the inputs and
    the biases by one machine epsilon.
    """
    epsilon = float(np.finfo(precision).eps)
    rng = np.random.default_rng(1)

    def perturb_values(values: np.ndarray) -> np.ndarray:
        return values * (1 + epsilon * rng.choice([-1.0, 1.0], size=values.shape))

    perturbed_network = network.replace(biases=[perturb_values(bias) for bias in network.biases])
    row_indices = np.arange(max(len(inputs), _MIN_PERTURBED_ROW_COUNT)) % len(inputs)
    perturbed_outputs = perturbed_network.predict(perturb_values(inputs[row_indices]))
    propagated_error = np.abs(perturbed_outputs - outputs[row_indices]).max(axis=0)

    offset, scale = network.get_scaling("output")
    representation_error = epsilon * (np.abs(outputs).max(axis=0) + np.abs(scale))
    max_deviation = np.abs(outputs - offset).max(axis=0)
    return _SAFETY_FACTOR * (propagated_error + representation_error) + epsilon**0.5 * max_deviation


def _decode_with_tolerance(
    model: Model, outputs: np.ndarray, tolerance: np.ndarray, precision: type[np.floating]
) -> tuple[np.ndarray, np.ndarray]:
    """Map `outputs` and their `tolerance` through the inverse of the target transforms.

    The tolerance becomes NaN where the decoded value is undefined or would overflow `precision`.
    """
    float_info = np.finfo(precision)
    decoded = model.targets.decode(outputs)
    bounds = [model.targets.decode(outputs - tolerance), model.targets.decode(outputs + tolerance)]
    propagated_error = np.abs(np.subtract(bounds, decoded)).max(axis=0)
    decoded_tolerance = propagated_error + _SAFETY_FACTOR * float(float_info.eps) * np.abs(decoded)
    is_representable = np.abs(decoded) + decoded_tolerance < float_info.max
    decoded_tolerance[~is_representable] = np.nan
    return decoded, decoded_tolerance
