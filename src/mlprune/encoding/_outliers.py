"""Winsorization bounds for columns whose extreme values do not affect the targets."""

import numpy as np

_NO_BOUNDS = (-np.inf, np.inf)
_WINSORIZATION_QUANTILES = (0.02, 0.98)
_MAX_QUANTILE_SAMPLE_SIZE = 20_000
# A column is winsorized only if its tails inflate its standard deviation by this factor.
_MIN_STD_INFLATION = 1.5
# The effect of the tails on a target is significant above this many standard errors.
_SIGNIFICANT_Z_SCORE = 4
# With less noise in a scaled target, one row of a rare class would be a significant slope.
_MIN_NOISE_STD = 0.25


def compute_winsorization_bounds(values: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Return the bounds to which a column is clipped, which are infinite if it needs no clipping.

    The bounds lie beyond the 2% and 98% quantiles by the distance between those. They apply only
    if the values outside them dominate the variance. A tail that predicts the targets is signal,
    and is not clipped.
    """
    sample = values[:: 1 + len(values) // _MAX_QUANTILE_SAMPLE_SIZE]
    minimum = values.min()
    maximum = values.max()
    # The quantiles exclude the extremes, which may be sentinel codes that many rows hold.
    interior_values = sample[(sample > minimum) & (sample < maximum)]
    if 2 * len(interior_values) < len(sample):
        return _NO_BOUNDS
    lower_quantile, upper_quantile = np.quantile(interior_values, _WINSORIZATION_QUANTILES)
    quantile_range = upper_quantile - lower_quantile
    low = lower_quantile - quantile_range
    high = upper_quantile + quantile_range
    if quantile_range == 0 or (low <= minimum and maximum <= high):
        return _NO_BOUNDS

    # On this scale the quantiles are 0 and 1, and the bounds are -1 and 2.
    scaled_values = (values - lower_quantile) / quantile_range
    if not _is_std_inflated(scaled_values, -1, 2):
        return _NO_BOUNDS
    scaled_bounds = [-1.0, 2.0]
    if _is_upper_tail_predictive(1 - scaled_values, targets):
        low = scaled_bounds[0] = -np.inf
    if _is_upper_tail_predictive(scaled_values, targets):
        high = scaled_bounds[1] = np.inf
    return (low, high) if _is_std_inflated(scaled_values, *scaled_bounds) else _NO_BOUNDS


def _is_std_inflated(values: np.ndarray, low: float, high: float) -> bool:
    """Return whether the `values` outside `low` and `high` dominate the standard deviation."""
    return bool(values.std() >= _MIN_STD_INFLATION * np.clip(values, low, high).std())


def _is_upper_tail_predictive(scaled_values: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether some target follows the `scaled_values` that exceed the upper bound, 2."""
    tail_mask = scaled_values > 2
    if not tail_mask.any():
        return False
    clipped_values = np.clip(scaled_values, -1, 2)
    tail_excess = np.arcsinh(np.maximum(scaled_values - 2, 0))
    if _has_slope(tail_excess[tail_mask], targets[tail_mask], targets[~tail_mask].std(axis=0)):
        return True
    # The trend of all the rows is more precise, but for y = |x| only that of one half continues.
    half_mask = scaled_values >= np.median(scaled_values)
    return any(
        _does_trend_continue(clipped_values[rows], tail_excess[rows], targets[rows])
        for rows in (slice(None), half_mask)
    )


def _has_slope(values: np.ndarray, targets: np.ndarray, noise_std: np.ndarray) -> bool:
    """Return whether some target has a significant linear dependence on `values`."""
    if values.min() == values.max():
        return False
    centered_values = values - values.mean()
    projections = centered_values @ targets / np.linalg.norm(centered_values)
    thresholds = _SIGNIFICANT_Z_SCORE * np.maximum(noise_std, _MIN_NOISE_STD)
    return bool((np.abs(projections) > thresholds).any())


def _does_trend_continue(
    clipped_values: np.ndarray, tail_excess: np.ndarray, targets: np.ndarray
) -> bool:
    """Return whether some target's trend in the clipped values continues into the tail.

    Each target is regressed on both predictors. The coefficient of `tail_excess` must be
    significant, and have the same sign as that of `clipped_values`.
    """
    design_matrix = np.column_stack([clipped_values, tail_excess])
    design_matrix -= design_matrix.mean(axis=0)
    inverse_gram = np.linalg.pinv(design_matrix.T @ design_matrix)
    coefficients = inverse_gram @ (design_matrix.T @ targets)
    residuals = targets - design_matrix @ coefficients
    standard_errors = np.sqrt(inverse_gram[1, 1]) * residuals.std(axis=0)
    clipped_coefficients, tail_coefficients = coefficients
    aligned_coefficients = tail_coefficients * np.sign(clipped_coefficients)
    return bool((aligned_coefficients > _SIGNIFICANT_Z_SCORE * standard_errors).any())
