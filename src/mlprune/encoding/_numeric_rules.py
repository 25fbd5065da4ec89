"""The imputation and clipping rules of numeric inputs, as arrays for the kernel and exporters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlprune.data import parse_missing_markers
from mlprune.encoding._features import EncodedFeature

# A value is out of range if it is outside the training range by this multiple of that range.
_OUT_OF_RANGE_MARGIN = 1.0


class NumericRules(NamedTuple):
    """The rules for the inputs that are read as numbers, with one array entry for each input.

    Attributes
    ----------
    input_indices, column_indices : the network input, and its source column.
    fill : the value imputed for a missing cell, or NaN if a missing cell is an error.
    period : the modulus of a cyclic feature, or 0.
    low, high : the clipping bounds.
    in_range_low, in_range_high : the bounds outside which a value is reported as out of range.
    missing_codes : one row for each sentinel that means missing, NaN where it does not apply.
    """

    input_indices: np.ndarray
    column_indices: np.ndarray
    fill: np.ndarray
    period: np.ndarray
    low: np.ndarray
    high: np.ndarray
    in_range_low: np.ndarray
    in_range_high: np.ndarray
    missing_codes: np.ndarray

    def to_kernel_matrix(self) -> np.ndarray:
        """Return the rules in the layout of the encoding kernel, with one row for each input."""
        return np.column_stack(
            [
                self.fill,
                self.period,
                self.low,
                self.high,
                self.in_range_low,
                self.in_range_high,
                *self.missing_codes,
            ]
        )


def build_numeric_rules(
    inputs: Sequence[EncodedFeature], column_names: Sequence[str], missing_markers: Sequence[Any]
) -> NumericRules:
    """Collect the rules of those `inputs` that are read as numbers."""
    input_indices = [index for index, feature in enumerate(inputs) if feature.is_read_as_number]
    features = [inputs[index] for index in input_indices]

    training_min = np.array([feature.training_min for feature in features], float)
    training_max = np.array([feature.training_max for feature in features], float)
    # A constant column has no effect on the outputs, so no finite value of it is out of range.
    margin = np.where(
        training_max > training_min, _OUT_OF_RANGE_MARGIN * (training_max - training_min), np.inf
    )
    # The bounds are kept finite, so that infinity is always out of range.
    max_float = np.finfo(float).max

    return NumericRules(
        input_indices=np.array(input_indices, int),
        column_indices=np.array([feature.column_index for feature in features], int),
        fill=np.array([feature.fill for feature in features], float),
        period=np.array([feature.period for feature in features], float),
        low=np.array([feature.low for feature in features], float),
        high=np.array([feature.high for feature in features], float),
        in_range_low=np.clip(training_min - margin, -max_float, max_float),
        in_range_high=np.clip(training_max + margin, -max_float, max_float),
        missing_codes=_collect_missing_codes(features, column_names, missing_markers),
    )


def _collect_missing_codes(
    features: Sequence[EncodedFeature], column_names: Sequence[str], missing_markers: Sequence[Any]
) -> np.ndarray:
    """Return a row for the features' own sentinels, if any, and one for each numeric marker."""
    code_rows = []
    feature_codes = np.array([feature.missing_code for feature in features], float)
    if not np.isnan(feature_codes).all():
        code_rows.append(feature_codes)
    numeric_markers, _ = parse_missing_markers(missing_markers)
    for code, exempt_columns in numeric_markers:
        is_exempt = [column_names[feature.column_index] in exempt_columns for feature in features]
        code_rows.append(np.where(is_exempt, np.nan, code))
    return np.reshape(code_rows, (len(code_rows), len(features)))
