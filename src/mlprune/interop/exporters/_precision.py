"""Checks of whether float32 has enough precision for a model's raw inputs and outputs."""

from collections.abc import Sequence

import numpy as np

from mlprune.encoding import (
    NumericFeature,
    PowerTransform,
    apply_power_transforms,
    invert_power_transforms,
)
from mlprune.interop.common import list_input_functions
from mlprune.model import Model

_MAX_RELATIVE_ROUNDING_ERROR = 1e-3  # relative to the scale of the network's input or output
_TYPICAL_TIMESTAMP = 2e9  # seconds since 1970
_MAX_FLOAT32_MAGNITUDE = 3e38
# The scaled inputs and outputs that stand in for the training data.
_PROBE_RADIUS = 3
_SCALED_PROBES = np.linspace(-_PROBE_RADIUS, _PROBE_RADIUS, 49)
# Each segment between knots is probed at these fractions, which float32 does not represent exactly.
_SEGMENT_FRACTIONS = np.arange(1, 7) / 7


def describe_float32_precision_loss(
    model: Model, raw_values: np.ndarray | None = None
) -> str | None:
    """Describe the first column or output for which float32 lacks precision, or return None.

    `raw_values`, from `extract_raw_values`, gives the actual rounding error of datetime columns.
    Without it, they are assumed to contain timestamps.
    """
    return (
        _describe_input_precision_loss(model, raw_values)
        or _describe_interpolation_loss(model, np.float64)
        or _describe_output_precision_loss(model)
    )


def describe_float32_transform_loss(
    model: Model, raw_values: np.ndarray | None = None
) -> str | None:
    """Describe the first power transform or interpolation that fails in float32, or return None.

    The transforms are evaluated in float32, on probes and on any `raw_values`.
    """
    encoding = model.encoding
    offsets, scales = model.network.get_scaling("input")
    positions = {column: position for position, column in enumerate(encoding.used_columns.tolist())}
    for input_index, feature in encoding.transformed_features.items():
        offset = float(offsets[input_index])
        scale = float(scales[input_index])
        values = _generate_raw_probes(feature.transforms, offset, scale)
        if raw_values is not None:
            values = np.append(values, raw_values[:, positions[feature.column_index]])
        values = values.clip(feature.low, feature.high)
        failing_value = _find_forward_failure(feature.transforms, offset, scale, values)
        if failing_value is not None:
            subject = f"the column {encoding.column_names[feature.column_index]!r}"
            return _format_transform_loss(subject, feature.transforms, failing_value)

    offsets, scales = model.network.get_scaling("output")
    for name, transforms, offset, scale in zip(
        _get_output_names(model), model.targets.transforms, offsets, scales, strict=False
    ):
        failing_value = _find_inverse_failure(transforms, float(offset), float(scale))
        if transforms and failing_value is not None:
            return _format_transform_loss(f"the output {name!r}", transforms, failing_value)
    return _describe_interpolation_loss(model, np.float32)


def is_fitted_on_float32(model: Model) -> bool:
    """Return whether the training data was already float32, so that an export loses nothing.

    This is inferred from the training ranges or, if there are none, from the input offsets.
    """
    features = model.encoding.inputs
    if any(feature.period for feature in features):
        return False
    bounds = np.array([(feature.training_min, feature.training_max) for feature in features], float)
    values = bounds[np.isfinite(bounds)]
    if len(values) == 0:
        values = model.network.get_scaling("input")[0]
    return bool((values.astype(np.float32) == values).all())


def _describe_input_precision_loss(model: Model, raw_values: np.ndarray | None) -> str | None:
    encoding = model.encoding
    offsets, scales = model.network.get_scaling("input")
    nonzero_weight_counts = np.count_nonzero(model.network.weights[0], axis=1)
    for feature, offset, scale, nonzero_weight_count in zip(
        encoding.inputs, offsets, scales, nonzero_weight_counts, strict=True
    ):
        subject = f"the column {encoding.column_names[feature.column_index]!r}"
        lookup = encoding.level_lookups.get(feature.column_index)
        if lookup and lookup.numeric_levels is not None:
            if len(set(lookup.numeric_levels.astype(np.float32))) < len(lookup.numeric_levels):
                return f"float32 cannot distinguish the levels of {subject}."
            continue
        if not isinstance(feature, NumericFeature) or nonzero_weight_count == 0:
            continue

        raw_center, raw_neighbor = invert_power_transforms(
            feature.transforms, np.array([offset, offset + abs(scale)])
        )
        raw_scale = abs(raw_neighbor - raw_center)
        magnitude = _TYPICAL_TIMESTAMP if feature.period else abs(float(raw_center))
        extent = magnitude if feature.transforms else magnitude + _PROBE_RADIUS * raw_scale
        if extent > _MAX_FLOAT32_MAGNITUDE:
            return _format_overflow(subject, extent)
        rounding_error = float(np.spacing(np.float32(magnitude))) / 2
        if feature.period and raw_values is not None:
            values = raw_values[:, encoding.used_columns.tolist().index(feature.column_index)]
            rounding_error = float(np.nanmax(np.abs(values.astype(np.float32) - values), initial=0))
        elif feature.period:
            subject += ", unless the X passed to to_c shows that it is a time of day"
        if rounding_error > _MAX_RELATIVE_ROUNDING_ERROR * raw_scale:
            return _format_precision_loss(subject, magnitude, raw_scale)
    return None


def _describe_interpolation_loss(model: Model, dtype: type[np.floating]) -> str | None:
    """Describe the first input whose function is too steep for a float32 column, or return None.

    `dtype` is the type in which the export transforms, scales and interpolates that column.
    """
    encoding = model.encoding
    offsets, scales = model.network.get_scaling("input")
    for function in list_input_functions(model.network):
        index = function.input_index
        feature = encoding.numeric_features.get(index)
        if feature is None or not model.network.weights[0][index].any():
            continue
        widths = np.diff(function.positions)
        probes = (function.positions[:-1, None] + widths[:, None] * _SEGMENT_FRACTIONS).ravel()
        with np.errstate(all="ignore"):
            unscaled_probes = offsets[index] + scales[index] * probes
            values = invert_power_transforms(feature.transforms, unscaled_probes)
            rounded_values = values.astype(np.float32).astype(dtype)
            transforms = _to_float32_transforms(feature.transforms)
            inputs = apply_power_transforms(transforms, rounded_values)
            inputs = (inputs - dtype(offsets[index])) / dtype(scales[index])
            actual = np.interp(inputs, function.positions.astype(dtype), function.values)
        is_reachable = np.isfinite(values) & (values >= feature.low) & (values <= feature.high)
        expected = np.where(is_reachable, function.interpolate(probes), np.nan)
        failing_value = _find_inaccurate_value(values, actual, expected)
        if failing_value is not None:
            return (
                f"float32 cannot hold the column {encoding.column_names[feature.column_index]!r}: "
                f"its piecewise-linear function is too steep near the value {failing_value:.6g}."
            )
    return None


def _describe_output_precision_loss(model: Model) -> str | None:
    offsets, scales = model.network.get_scaling("output")
    for name, offset, scale in zip(_get_output_names(model), offsets, scales, strict=False):
        extent = abs(offset) + _PROBE_RADIUS * abs(scale)
        if extent > _MAX_FLOAT32_MAGNITUDE:
            return _format_overflow(f"the output {name!r}", extent)
        rounding_error = np.spacing(np.float32(abs(offset))) / 2
        if rounding_error > _MAX_RELATIVE_ROUNDING_ERROR * abs(scale) > 0:
            return _format_precision_loss(f"the output {name!r}", abs(offset), abs(scale))
    return None


def _get_output_names(model: Model) -> Sequence[str | int]:
    return model.network.output_names or model.targets.names or range(model.network.n_outputs)


def _generate_raw_probes(
    transforms: Sequence[PowerTransform], offset: float, scale: float
) -> np.ndarray:
    """Return the finite float32 values that `transforms` map to the scaled probes, as float64."""
    with np.errstate(all="ignore"):
        values = invert_power_transforms(transforms, offset + scale * _SCALED_PROBES)
        values = values.astype(np.float32)
    return values[np.isfinite(values)].astype(np.float64)


def _to_float32_transforms(transforms: Sequence[PowerTransform]) -> list[PowerTransform]:
    """Return `transforms` with Python floats, which do not promote a float32 array to float64."""
    return [
        PowerTransform(
            power=float(transform.power),
            offset=float(transform.offset),
            scale=float(transform.scale),
            is_yeo_johnson=transform.is_yeo_johnson,
        )
        for transform in transforms
    ]


def _find_forward_failure(
    transforms: Sequence[PowerTransform], offset: float, scale: float, values: np.ndarray
) -> float | None:
    """Return one of the raw `values` whose scaled input is inaccurate in float32, or None."""
    with np.errstate(all="ignore"):
        expected = (apply_power_transforms(transforms, values) - offset) / scale
        actual = apply_power_transforms(
            _to_float32_transforms(transforms), values.astype(np.float32)
        )
        return _find_inaccurate_value(values, (actual - offset) / scale, expected)


def _find_inverse_failure(
    transforms: Sequence[PowerTransform], offset: float, scale: float
) -> float | None:
    """Return a target value that float32 decodes inaccurately from its scaled output, or None."""
    values = _generate_raw_probes(transforms, offset, scale)
    with np.errstate(all="ignore"):
        expected = (apply_power_transforms(transforms, values) - offset) / scale
        outputs = expected.astype(np.float32) * scale + offset
        decoded = invert_power_transforms(_to_float32_transforms(transforms), outputs)
        actual = (apply_power_transforms(transforms, decoded.astype(np.float64)) - offset) / scale
        return _find_inaccurate_value(values, actual, expected)


def _find_inaccurate_value(
    values: np.ndarray, actual: np.ndarray, expected: np.ndarray
) -> float | None:
    """Return the first of `values` at which `actual` differs from a finite `expected`, or None."""
    tolerances = _MAX_RELATIVE_ROUNDING_ERROR * np.maximum(np.abs(expected), 1)
    is_inaccurate = np.isfinite(expected) & ~(np.abs(actual - expected) <= tolerances)
    return float(values[is_inaccurate][0]) if is_inaccurate.any() else None


def _format_transform_loss(subject: str, transforms: Sequence[PowerTransform], value: float) -> str:
    powers = ", ".join(f"{transform.power:.3g}" for transform in transforms)
    return (
        f"float32 cannot compute the transform of {subject}, with power {powers}: it overflows or "
        f"loses precision at the value {value:.6g}."
    )


def _format_overflow(subject: str, magnitude: float) -> str:
    return f"float32 cannot hold {subject}: its values near {magnitude:.3g} would overflow."


def _format_precision_loss(subject: str, magnitude: float, scale: float) -> str:
    resolution = np.spacing(np.float32(magnitude))
    return (
        f"float32 cannot hold {subject}: its values near {magnitude:.3g} would be rounded to "
        f"multiples of {resolution:.3g}, and the model responds to changes of {scale:.3g}."
    )
