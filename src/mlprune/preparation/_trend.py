"""The trend of the targets over a date column, validated on later rows.

Cross-validation cannot decide whether to use a trend: its inner blocks interpolate between earlier
and later dates, whereas new rows lie beyond the last one. A ridge regression on the other inputs is
therefore validated with a rolling origin, with and without the date.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.special import chdtrc

from mlprune.data import take_spaced_rows
from mlprune.encoding import NumericFeature, ScaledFeature, fit_numeric_feature
from mlprune.training import TrainingArrays

_MIN_ROW_COUNT = 40
_MAX_ROW_COUNT = 10_000
_MAX_INPUT_COUNT = 300
_RIDGE_PENALTY = 3.0
# The validation windows lie between these quantiles of the dates.
_WINDOW_QUANTILES = (0.55, 0.7, 0.85, 1.0)
# A trend must explain this fraction of the squared error, and be significant.
_MIN_EXPLAINED_FRACTION = 0.02
_MIN_Z_SCORE = 3
_MAX_P_VALUE = 0.001
_TIME_BIN_COUNT = 8


class TrendAnalysis:
    """The dependence of the targets on one date column, given the inputs of `arrays`.

    `timestamps` has the date of each row of `arrays` in seconds, or NaN.
    """

    def __init__(self, column_index: int, timestamps: np.ndarray, arrays: TrainingArrays) -> None:
        observed_mask = ~np.isnan(timestamps)
        self._scaled_feature = fit_numeric_feature(
            column_index, timestamps.copy(), observed_mask, arrays.targets, weights=None
        )
        feature, offset, scale = self._scaled_feature
        row_indices = take_spaced_rows(np.flatnonzero(observed_mask), _MAX_ROW_COUNT)
        row_indices = row_indices[np.argsort(timestamps[row_indices], kind="stable")]
        self._times = (timestamps[row_indices].clip(feature.low, feature.high) - offset) / scale
        self._arrays = arrays.take_rows(row_indices)
        self._has_enough_rows = len(row_indices) >= _MIN_ROW_COUNT and np.ptp(self._times) > 0

    def fit_feature(self) -> ScaledFeature | None:
        """Return a feature for the date itself if its trend predicts later rows, otherwise None.

        The feature is constant after the last date, unless extrapolation is always more accurate.
        """
        if not self._has_enough_rows:
            return None
        baseline_losses, clipped_losses, linear_losses = self._compute_window_losses()
        window_count = len(baseline_losses)
        if all(
            _is_better(linear_losses, reference_losses, window_count)
            for reference_losses in (baseline_losses, clipped_losses)
        ):
            return self._scaled_feature
        if not _is_better(clipped_losses, baseline_losses, window_count - 1):
            return None
        feature = self._scaled_feature.feature
        assert isinstance(feature, NumericFeature)
        low = max(feature.low, feature.training_min)
        high = min(feature.high, feature.training_max)
        return self._scaled_feature._replace(feature=replace(feature, low=low, high=high))

    def compute_explained_fraction(self) -> float:
        """Compute the fraction of the residual variance that time explains, or 0 if negligible."""
        if not self._has_enough_rows:
            return 0.0
        inputs = _select_relevant_inputs(self._arrays)
        residuals = self._arrays.targets - inputs @ _solve_ridge(inputs, self._arrays)
        edges = np.quantile(self._times, np.linspace(0, 1, _TIME_BIN_COUNT + 1)[1:-1])
        bin_indices = np.searchsorted(edges, self._times)
        bin_indicators = bin_indices[:, None] == np.unique(bin_indices)
        weighted_residuals = residuals * np.sqrt(self._arrays.cell_weights)
        bin_sums = bin_indicators.T @ weighted_residuals
        explained_squares = (bin_sums**2 / bin_indicators.sum(axis=0)[:, None]).sum()
        fraction = explained_squares / ((weighted_residuals**2).sum() or 1)
        p_value = chdtrc(_TIME_BIN_COUNT - 1, fraction * len(residuals))
        is_relevant = fraction > _MIN_EXPLAINED_FRACTION and p_value < _MAX_P_VALUE
        return float(fraction) if is_relevant else 0.0

    def _compute_window_losses(self) -> tuple[list[np.ndarray], ...]:
        """Return each window's row losses: with no trend, a clipped trend and a linear trend."""
        inputs = _select_relevant_inputs(self._arrays)
        inputs_with_time = np.column_stack([inputs, self._times])
        edges = np.quantile(self._times, _WINDOW_QUANTILES)
        boundaries = np.unique(np.searchsorted(self._times, edges, side="right"))
        baseline_losses = []
        clipped_losses = []
        linear_losses = []
        for start, end in pairwise(boundaries):
            training_arrays = self._arrays.take_rows(slice(start))
            window_arrays = self._arrays.take_rows(slice(start, end))
            coefficients = _solve_ridge(inputs[:start], training_arrays)
            baseline_losses.append(_compute_losses(inputs[start:end] @ coefficients, window_arrays))

            coefficients = _solve_ridge(inputs_with_time[:start], training_arrays)
            window_inputs = inputs_with_time[start:end].copy()
            linear_losses.append(_compute_losses(window_inputs @ coefficients, window_arrays))
            window_inputs[:, -1] = self._times[start - 1]
            clipped_losses.append(_compute_losses(window_inputs @ coefficients, window_arrays))
        return baseline_losses, clipped_losses, linear_losses


def _select_relevant_inputs(arrays: TrainingArrays) -> np.ndarray:
    """Return a column of ones, and the inputs that covary most with the targets."""
    covariances = arrays.inputs.T @ (arrays.targets - arrays.targets.mean(axis=0))
    input_indices = np.argsort(-np.abs(covariances).max(axis=1), kind="stable")[:_MAX_INPUT_COUNT]
    return np.column_stack([np.ones(len(arrays)), arrays.inputs[:, input_indices]])


def _solve_ridge(inputs: np.ndarray, arrays: TrainingArrays) -> np.ndarray:
    """Regress the targets of `arrays` on `inputs`, whose first column is not penalized."""
    weighted_inputs = inputs * arrays.cell_weights.mean(axis=1)[:, None]
    penalties = np.full(inputs.shape[1], _RIDGE_PENALTY)
    penalties[0] = np.finfo(np.float32).eps
    gram_matrix = weighted_inputs.T @ inputs + np.diag(penalties)
    return np.linalg.solve(gram_matrix, weighted_inputs.T @ arrays.targets)


def _compute_losses(predictions: np.ndarray, arrays: TrainingArrays) -> np.ndarray:
    """Compute each row's weighted squared error, which for a classifier is the Brier score."""
    if arrays.loss.task == "classification":
        predictions = predictions.clip(0, 1)
    return ((predictions - arrays.targets) ** 2 * arrays.cell_weights).sum(axis=1)


def _is_better(
    losses: list[np.ndarray], reference_losses: list[np.ndarray], min_window_count: int
) -> bool:
    """Return whether `losses` are lower overall, in the last window and in enough windows."""
    gains = [reference - loss for loss, reference in zip(losses, reference_losses, strict=True)]
    is_window_better = [window_gains.sum() > 0 for window_gains in gains]
    if sum(is_window_better) < max(1, min_window_count) or not is_window_better[-1]:
        return False
    row_gains = np.concatenate(gains)
    min_gain = max(
        _MIN_EXPLAINED_FRACTION * np.concatenate(reference_losses).mean(),
        _MIN_Z_SCORE * row_gains.std() / np.sqrt(len(row_gains)),
    )
    return bool(row_gains.mean() > min_gain)
