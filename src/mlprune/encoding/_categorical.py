"""Fitting of the one-hot encoding and the target encoding of categorical columns."""

from collections.abc import Sequence

import numpy as np

from mlprune._utils import MAX_CATEGORIES, check_limit
from mlprune.data import Table, normalize_text
from mlprune.encoding._features import CategoricalFeature, ScaledFeature, needs_missing_indicator

# With more rows than this, a level that occurs only once is treated as unknown.
_MAX_ROWS_WITH_SINGLETON_LEVELS = 100
# A spelling variant is merged into a level that is at least this many times as frequent.
_MIN_VARIANT_FREQUENCY_RATIO = 10
# More targets than this are projected onto their leading principal components.
_MIN_RELATIVE_SINGULAR_VALUE = 1e-5
_MAX_TARGET_COMPONENTS = 4
# The columns' effects have converged after this many passes.
_BACKFITTING_PASS_COUNT = 4
# Prevents division by zero.
_EPSILON = 1e-30


def fit_one_hot_features(
    table: Table, column_index: int, weights: np.ndarray | None, max_level_count: int
) -> tuple[list[ScaledFeature], tuple[str, ...]]:
    """Fit an indicator for each of a column's `max_level_count` most frequent levels.

    Returns the features, with a missing indicator if the column needs one, and the known levels.
    """
    codes, levels = table.factorize_levels(column_index)
    column_label = table.get_column_label(column_index)
    check_limit(len(levels), MAX_CATEGORIES, f"categories in column {column_label!r}")
    codes = _merge_spelling_variants(codes, levels)

    # A missing cell has the code -1, so it is counted in bin 0.
    bin_counts = np.bincount(codes + 1, minlength=len(levels) + 1)
    bin_weights = np.bincount(codes + 1, weights, minlength=len(levels) + 1).astype(np.float64)
    missing_count = int(bin_counts[0])
    missing_weight = bin_weights[0]
    level_counts = bin_counts[1:]
    level_weights = bin_weights[1:]

    if len(codes) > _MAX_ROWS_WITH_SINGLETON_LEVELS and level_counts.max(initial=0) > 1:
        known_codes = np.flatnonzero(level_counts > 1)
    else:
        known_codes = np.flatnonzero(level_counts)
    frequency_order = np.argsort(-level_counts[known_codes], kind="stable")
    one_hot_codes = np.sort(known_codes[frequency_order[:max_level_count]])

    varies_only_by_missingness = len(one_hot_codes) == 1 and missing_count > 1
    has_missing_indicator = (
        needs_missing_indicator(missing_count, len(codes)) or varies_only_by_missingness
    )
    total_weight = level_weights[known_codes].sum()
    if has_missing_indicator:
        total_weight += missing_weight

    features = []
    for code in one_hot_codes:
        frequency = level_weights[code] / total_weight
        # An unknown level is imputed with each indicator's mean, which is its level's frequency.
        indicator = _create_indicator(
            column_index,
            level=levels[code],
            frequency=frequency,
            fill=0 if has_missing_indicator else frequency,
            unknown_fill=frequency,
        )
        features.append(indicator)
    if has_missing_indicator:
        missing_frequency = missing_weight / total_weight
        features.append(_create_indicator(column_index, frequency=missing_frequency, fill=1.0))
    if not features:
        # A column without any level is encoded as a constant.
        features.append(_create_indicator(column_index, frequency=0.0, fill=0.0))
    return features, tuple(levels[code] for code in known_codes)


def _create_indicator(
    column_index: int,
    *,
    frequency: float,
    fill: float,
    level: str | None = None,
    unknown_fill: float = 0.0,
) -> ScaledFeature:
    """Create the indicator of `level`, centered on its `frequency`. None matches no level."""
    feature = CategoricalFeature(
        column_index=column_index,
        fill=fill,
        unknown_fill=unknown_fill,
        level_values={} if level is None else {level: 1.0},
        # An indicator whose frequency is 0 or 1 is constant.
        training_min=1.0 if frequency == 1 else 0.0,
        training_max=1.0 if frequency > 0 else 0.0,
    )
    return ScaledFeature(feature=feature, offset=frequency)


def _merge_spelling_variants(codes: np.ndarray, levels: list[str]) -> np.ndarray:
    """Recode each rare variant of a level, such as another letter case, as the frequent one."""
    level_counts = np.bincount(codes + 1, minlength=len(levels) + 1)[1:]
    normalized_levels = [normalize_text(level) for level in levels]
    # The codes are in ascending order of frequency, so the most frequent variant is stored last.
    dominant_code_by_text = {
        normalized_levels[code]: code for code in np.argsort(level_counts).tolist()
    }
    dominant_codes = np.array([dominant_code_by_text[text] for text in normalized_levels], int)
    is_rare_variant = _MIN_VARIANT_FREQUENCY_RATIO * level_counts <= level_counts[dominant_codes]
    merged_codes = np.where(is_rare_variant, dominant_codes, np.arange(len(levels)))
    # The appended entry keeps the code of a missing cell, -1.
    return np.append(merged_codes, -1)[codes]


def fit_target_encoding(
    columns: dict[int, tuple[tuple[str, ...], np.ndarray]],
    covariates: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    splits: Sequence[tuple[np.ndarray, np.ndarray]],
) -> list[tuple[ScaledFeature, np.ndarray]]:
    """Fit a target encoding: each level's additive effect on the targets, given the covariates.

    The effects of all the columns, and a ridge regression on the covariates, are fitted jointly by
    backfitting (Hastie and Tibshirani, 1990).

    Parameters
    ----------
    columns : by column index, the known levels and each row's level index, as in `LevelLookup`.
    covariates : the other inputs, centered.
    splits : pairs of the rows that estimate the effects, and the rows that get those effects.

    Returns
    -------
    For each column and target component, the feature and its values for training. Those values are
    cross-fitted: each fold's are estimated from the other folds, so that no row's target leaks.
    """
    weights = weights / weights.mean()
    centered_targets = targets - weights @ targets / len(targets)
    _, singular_values, components = np.linalg.svd(centered_targets, full_matrices=False)
    # Class indicators sum to 1, and quantiles repeat their target.
    is_independent = singular_values >= _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    components = components[is_independent][:_MAX_TARGET_COMPONENTS]
    residuals = centered_targets @ components.T
    gram_matrix = covariates.T @ (covariates * weights[:, None].astype(covariates.dtype))
    gram_matrix = gram_matrix + np.eye(covariates.shape[1])

    effects_by_column = {
        column_index: np.zeros((len(levels) + 2, len(components)))
        for column_index, (levels, _) in columns.items()
    }
    for _ in range(_BACKFITTING_PASS_COUNT):
        coefficients = np.linalg.solve(gram_matrix, covariates.T @ (residuals * weights[:, None]))
        residuals -= covariates @ coefficients
        for column_index, (levels, level_indices) in columns.items():
            residuals += effects_by_column[column_index][level_indices]
            effects = _estimate_level_effects(level_indices, residuals, weights, len(levels))
            residuals -= effects[level_indices]
            effects_by_column[column_index] = effects

    encoded_features = []
    for column_index, (levels, level_indices) in columns.items():
        effects = effects_by_column[column_index]
        partial_residuals = residuals + effects[level_indices]
        training_values = _cross_fit_level_effects(
            level_indices, partial_residuals, weights, len(levels), splits
        )
        for component_effects, values in zip(effects.T, training_values.T, strict=True):
            feature = CategoricalFeature(
                column_index=column_index,
                fill=0.0,
                unknown_fill=0.0,
                level_values=dict(zip(levels, component_effects.tolist(), strict=False)),
            )
            scale = float(component_effects[level_indices].std()) or 1.0
            scaled_feature = ScaledFeature(feature=feature, offset=0.0, scale=scale)
            encoded_features.append((scaled_feature, values))
    return encoded_features


def _cross_fit_level_effects(
    level_indices: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    level_count: int,
    splits: Sequence[tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Return the effect of each row's level, from the last split that assigns to that row."""
    row_effects = np.zeros_like(residuals)
    for source_rows, assigned_rows in splits:
        effects = _estimate_level_effects(
            level_indices[source_rows], residuals[source_rows], weights[source_rows], level_count
        )
        row_effects[assigned_rows] = effects[level_indices[assigned_rows]]
    return row_effects


def _estimate_level_effects(
    level_indices: np.ndarray, residuals: np.ndarray, weights: np.ndarray, level_count: int
) -> np.ndarray:
    """Return each level's mean residual, shrunk toward 0 by empirical Bayes.

    The shrinkage is the ratio of the variance within levels to the variance between them. The last
    two rows of the result, for unknown levels and missing cells, are 0.
    """
    row_count = len(level_indices)
    bin_count = level_count + 2
    level_weights = np.bincount(level_indices, weights, bin_count)[:, None]
    weighted_residuals = residuals * weights[:, None]
    level_sums = np.column_stack(
        [np.bincount(level_indices, component, bin_count) for component in weighted_residuals.T]
    )
    level_means = level_sums / np.maximum(level_weights, _EPSILON)
    observed_level_count = np.count_nonzero(level_weights)

    within_sum_of_squares = weights @ (residuals - level_means[level_indices]) ** 2
    within_variance = within_sum_of_squares / max(1, row_count - observed_level_count)
    between_sum_of_squares = (level_sums * level_means).sum(axis=0)
    excess_sum_of_squares = between_sum_of_squares - observed_level_count * within_variance
    between_variance = np.maximum(excess_sum_of_squares, within_variance) / row_count

    prior_weight = (within_variance + _EPSILON) / (between_variance + _EPSILON)
    effects = level_sums / (level_weights + prior_weight)
    effects[level_count:] = 0
    return effects
