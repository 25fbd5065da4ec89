"""Approximate sampling of some columns from their distribution given the other columns.

A regression predicts the columns from the others. Each row then takes the residuals of donor rows
with similar predictions, so no distribution is assumed for the residuals.
"""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy.linalg import lstsq
from scipy.spatial import cKDTree
from scipy.special import chdtri

from mlprune.analysis import find_run_starts
from mlprune.data import take_spaced_rows

# The number of rows on which regression terms are selected and correlations are estimated.
_SAMPLE_SIZE = 4000

# The number of most important inputs that also enter the regression as hinges and products.
_MAX_NONLINEAR_INPUTS = 24
_KNOT_QUANTILES = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
_MAX_TERM_COUNT = 60
_MIN_CLUSTERS_PER_TERM = 3
# A centered term with a smaller norm is treated as constant.
_MIN_TERM_NORM = 1e-3
# A term is treated as collinear if the selected terms leave less of its variance unexplained.
_MIN_UNEXPLAINED_FRACTION = 1e-4
# The significance level of a forward selection step, before the Bonferroni correction.
_SELECTION_ALPHA = 0.3
# A term that reduces a target's residual sum of squares by this fraction, plus the minimum
# reduction, is selected without a significance test.
_DOMINANT_TERM_FRACTION = 0.5
_DOMINANT_TERM_MIN_REDUCTION = 1e-3

_DRAW_COUNT = 8
# Donors are nearest neighbors in at most this many principal components of the predictions.
_MAX_EMBEDDING_SIZE = 8
_MIN_EIGENVALUE = 1e-9
_MIN_RESIDUAL_STD = 1e-3
_TIE_BREAK_JITTER = 1e-3
_CLUSTER_JITTER = 1e-2
# Added to a missing value, so that it sorts far from all observed values.
_MISSING_VALUE_OFFSET = 1e3
# The limit on a draw's squared residual, as a multiple of the largest observed one.
_MAX_SQUARED_RESIDUAL_RATIO = 2
# Allows for float32 rounding when a correlation is compared with its threshold.
_CORRELATION_TOLERANCE = 1e-6


class _Term(NamedTuple):
    """The regression term `max(inputs[first_index], knot) * inputs[second_index]`."""

    first_index: int
    second_index: int
    knot: float = -np.inf


def _list_candidate_terms(
    inputs: np.ndarray, sample_indices: np.ndarray, importance: np.ndarray
) -> list[_Term]:
    """List a linear term for each input, then hinges and products of the most important ones."""
    input_count = inputs.shape[1]
    # `StepwiseRegressor` appends a column of ones to the inputs.
    constant_index = input_count
    nonlinear_indices = np.argsort(-importance, kind="stable")[:_MAX_NONLINEAR_INPUTS].tolist()
    sample = inputs[np.ix_(sample_indices, nonlinear_indices)]
    knots_by_input = np.quantile(sample, _KNOT_QUANTILES, axis=0).T

    terms = [_Term(first_index=index, second_index=constant_index) for index in range(input_count)]
    for index, knots in zip(nonlinear_indices, knots_by_input, strict=True):
        for knot in set(knots):
            terms.append(_Term(first_index=index, second_index=constant_index, knot=knot))
    for first_index, second_index in product(nonlinear_indices, repeat=2):
        if first_index <= second_index:
            terms.append(_Term(first_index=first_index, second_index=second_index))
    return terms


class StepwiseRegressor:
    """Least-squares regression with forward selection from a fixed set of candidate terms.

    `clusters` labels the rows that are not independent of each other, or is None if all rows are.
    """

    def __init__(
        self, inputs: np.ndarray, importance: np.ndarray, clusters: np.ndarray | None
    ) -> None:
        row_count = len(inputs)
        self.inputs = np.column_stack([inputs, np.ones(row_count, inputs.dtype)])
        self._sample_indices = take_spaced_rows(np.arange(row_count), _SAMPLE_SIZE)
        self._sample_clusters = None
        self._cluster_count = len(self._sample_indices)
        if clusters is not None:
            labels, self._sample_clusters = np.unique(
                clusters[self._sample_indices], return_inverse=True
            )
            self._cluster_count = len(labels)

        terms = _list_candidate_terms(inputs, self._sample_indices, importance)
        self._first_indices = np.array([term.first_index for term in terms])
        self._second_indices = np.array([term.second_index for term in terms])
        self._knots = np.array([term.knot for term in terms])
        self._is_linear = np.arange(len(terms)) < inputs.shape[1]

        sample_terms = self._evaluate_terms(self._sample_indices, np.arange(len(terms)))
        sample_terms -= sample_terms.mean(axis=0)
        norms = np.linalg.norm(sample_terms, axis=0)
        self._is_varying = norms > _MIN_TERM_NORM
        self._normalized_terms = np.asfortranarray(
            sample_terms / np.where(self._is_varying, norms, np.inf)
        )

    def _evaluate_terms(self, rows: np.ndarray | slice, term_indices: np.ndarray) -> np.ndarray:
        inputs = self.inputs[rows]
        knots = self._knots[term_indices].astype(inputs.dtype)
        hinges = np.maximum(inputs[:, self._first_indices[term_indices]], knots)
        return hinges * inputs[:, self._second_indices[term_indices]]

    def fit_predict(self, targets: np.ndarray, excluded_inputs: np.ndarray) -> np.ndarray:
        """Regress `targets` on terms that use none of `excluded_inputs`, and return the fit."""
        is_eligible = (
            self._is_varying
            & ~np.isin(self._first_indices, excluded_inputs)
            & ~np.isin(self._second_indices, excluded_inputs)
        )
        term_indices = self._select_terms(targets[self._sample_indices], is_eligible)
        target_mean = targets.mean(axis=0)
        if len(term_indices) == 0:
            return np.broadcast_to(target_mean, targets.shape)
        design = self._evaluate_terms(slice(None), term_indices).astype(np.float64)
        design = design - design.mean(axis=0)
        coefficients = lstsq(design.T @ design, design.T @ (targets - target_mean))[0]
        return target_mean + design @ coefficients

    def _select_terms(self, targets: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
        """Run forward selection on the sample, until the best term is not significant."""
        terms = self._normalized_terms
        residuals = (targets - targets.mean(axis=0)).astype(terms.dtype)
        cross_products = terms.T @ residuals
        unexplained_fractions = is_eligible.astype(float)
        basis = np.zeros((len(residuals), 0), residuals.dtype)
        critical_values = self._compute_critical_values(is_eligible, targets.shape[1])
        max_term_count = min(_MAX_TERM_COUNT, self._cluster_count // _MIN_CLUSTERS_PER_TERM)

        selected_indices: list[int] = []
        while len(selected_indices) < max_term_count:
            is_candidate = unexplained_fractions > _MIN_UNEXPLAINED_FRACTION
            if not is_candidate.any():
                break
            divisors = np.where(is_candidate, unexplained_fractions, np.inf)
            error_reductions = np.square(cross_products).sum(axis=1) / divisors
            best_index = int((error_reductions / critical_values).argmax())

            # Gram-Schmidt orthogonalization against the selected terms.
            direction = terms[:, best_index] - basis @ (basis.T @ terms[:, best_index])
            direction /= np.linalg.norm(direction)
            coefficients = direction @ residuals
            if not self._is_term_accepted(
                direction, coefficients, residuals, critical_values[best_index]
            ):
                break
            projections = terms.T @ direction
            residuals = residuals - np.outer(direction, coefficients)
            cross_products = cross_products - np.outer(projections, coefficients)
            unexplained_fractions = unexplained_fractions - projections**2
            basis = np.column_stack([basis, direction])
            selected_indices.append(best_index)
        return np.array(selected_indices, int)

    def _compute_critical_values(self, is_eligible: np.ndarray, target_count: int) -> np.ndarray:
        """Compute each term's Bonferroni-corrected chi-squared critical value.

        A linear term is corrected only for the number of linear terms, so it needs less evidence.
        """
        linear_count = (is_eligible & self._is_linear).sum()
        linear_value = chdtri(target_count, _SELECTION_ALPHA / (linear_count + 1))
        nonlinear_value = chdtri(target_count, _SELECTION_ALPHA / (is_eligible.sum() + 1))
        return np.where(self._is_linear, linear_value, nonlinear_value)

    def _is_term_accepted(
        self,
        direction: np.ndarray,
        coefficients: np.ndarray,
        residuals: np.ndarray,
        critical_value: float,
    ) -> bool:
        """Return whether a term passes a cluster-robust score test, or dominates a target."""
        scores = direction * (residuals @ coefficients)
        if self._sample_clusters is not None:
            scores = np.bincount(self._sample_clusters, scores)
        # The statistic cannot exceed the number of clusters.
        threshold = min(critical_value, self._cluster_count / 2)
        if scores.sum() ** 2 > threshold * np.square(scores).sum():
            return True
        # Values that are missing in several columns at once can span too few clusters to be
        # significant, although their indicators predict each other exactly.
        squared_errors = np.square(residuals).sum(axis=0)
        min_reductions = _DOMINANT_TERM_FRACTION * squared_errors + _DOMINANT_TERM_MIN_REDUCTION
        return bool((coefficients**2 > min_reductions).any())


@dataclass(frozen=True, eq=False)
class ConditionalSampler:
    """Draws donor rows for some inputs, conditionally on all the other inputs.

    Attributes
    ----------
    values : The resampled inputs. The methods' `value_indices` select among its columns.
    predictions : The regression estimates of `values`.
    embeddings : Coordinates in which nearby rows have similar conditional distributions.
    """

    values: np.ndarray
    predictions: np.ndarray
    embeddings: np.ndarray

    @classmethod
    def from_regressor(
        cls, regressor: StepwiseRegressor, input_indices: np.ndarray
    ) -> ConditionalSampler:
        """Fit a sampler for the inputs of `regressor` at `input_indices`."""
        values = regressor.inputs[:, input_indices].astype(np.float64)
        predictions = regressor.fit_predict(values, input_indices)
        # A second regression models heteroscedasticity.
        residual_norms = np.linalg.norm(values - predictions, axis=1, keepdims=True)
        predicted_norms = regressor.fit_predict(residual_norms, input_indices)

        observed = np.hstack([values, residual_norms])
        fitted = np.hstack([predictions, predicted_norms])
        residual_std = (observed - fitted).std(axis=0) + _MIN_RESIDUAL_STD
        standardized = (fitted - fitted.mean(axis=0)) / residual_std
        covariance = standardized.T @ standardized / len(standardized)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        components = eigenvectors[:, eigenvalues > _MIN_EIGENVALUE][:, -_MAX_EMBEDDING_SIZE:]
        return cls(values=values, predictions=predictions, embeddings=standardized @ components)

    def draw_donors(
        self, row_indices: np.ndarray, clusters: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw similar rows from other clusters, with shape (n_draws, len(row_indices)).

        The donors are positions in `row_indices`.
        """
        row_count = len(row_indices)
        # The jitter breaks ties, so that identical rows do not all get the same donors.
        jitter = _TIE_BREAK_JITTER * rng.random(row_count)
        points = np.column_stack([self.embeddings[row_indices], jitter])
        # A single row has no neighbor, so it gets itself below, and adds no gain.
        if clusters is None and row_count > 1:
            # The nearest neighbor, of rank 1, is the row itself.
            neighbor_ranks = list(range(2, min(_DRAW_COUNT + 1, row_count) + 1))
            _, neighbors = cKDTree(points).query(points, neighbor_ranks)
            return neighbors.T

        row_clusters = row_indices if clusters is None else clusters[row_indices]
        labels, cluster_indices = np.unique(row_clusters, return_inverse=True)
        donors = np.tile(np.arange(row_count), (_DRAW_COUNT, 1))
        # Each random bisection of the clusters gives two draws, both from the opposite half.
        for draw_pair in np.split(donors, _DRAW_COUNT // 2):
            is_first_half = (rng.permutation(len(labels)) % 2 == 0)[cluster_indices]
            if is_first_half.all() or not is_first_half.any():
                continue
            for is_recipient in (is_first_half, ~is_first_half):
                candidates = np.flatnonzero(~is_recipient)
                jittered = points + _CLUSTER_JITTER * rng.standard_normal(points.shape)
                tree = cKDTree(jittered[candidates])
                _, neighbors = tree.query(jittered[is_recipient], [1, min(2, len(candidates))])
                draw_pair[:, is_recipient] = candidates[neighbors.T]
        return donors

    def match_shifted_residuals(
        self, row_indices: np.ndarray, donors: np.ndarray, value_indices: np.ndarray
    ) -> np.ndarray:
        """Return the rows whose value is nearest to each prediction plus its donor's residual.

        `value_indices` selects one numeric column: its value, then any missing-value indicator.
        """
        predictions = self.predictions[row_indices, value_indices[0]]
        indicators = self.values[np.ix_(row_indices, value_indices[1:])].sum(axis=1)
        values = self.values[row_indices, value_indices[0]] + _MISSING_VALUE_OFFSET * indicators
        resampled_values = (values - predictions)[donors] + predictions
        order = np.argsort(values, kind="stable")
        sorted_values = values[order]
        midpoints = (sorted_values[1:] + sorted_values[:-1]) / 2
        return order[np.searchsorted(midpoints, resampled_values)]

    def is_plausible(
        self, row_indices: np.ndarray, donors: np.ndarray, value_indices: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the draws whose residual is not far beyond every observed residual."""
        selection = np.ix_(row_indices, value_indices)
        values = self.values[selection]
        predictions = self.predictions[selection]
        max_squared_residual = np.square(values - predictions).sum(axis=1).max()
        squared_residuals = np.square(values[donors] - predictions).sum(axis=2)
        return squared_residuals <= _MAX_SQUARED_RESIDUAL_RATIO * max_squared_residual


def find_correlated_pairs(
    inputs: np.ndarray, input_columns: np.ndarray, threshold: float
) -> list[tuple[int, int]]:
    """Find the pairs of columns whose absolute Spearman correlation is at least `threshold`.

    For columns with several inputs, the correlation is a weighted mean over the first column's
    inputs, each matched with its most correlated input of the second column.
    """
    from scipy.stats import rankdata

    ranks = rankdata(take_spaced_rows(inputs, _SAMPLE_SIZE), axis=0).astype(np.float32)
    ranks -= ranks.mean(axis=0)
    norms = np.linalg.norm(ranks, axis=0)
    ranks /= np.where(norms > 0, norms, np.inf)
    starts = find_run_starts(input_columns)
    pairs = []
    for start, stop in pairwise([*starts, len(input_columns)]):
        # Weighting by variance gives a rare missing-value indicator less weight than its value.
        weights = norms[start:stop] ** 2
        if not weights.any():
            continue
        input_correlations = np.abs(ranks[:, start:stop].T @ ranks)
        correlations = np.maximum.reduceat(input_correlations, starts, axis=1)
        total_weight = weights.sum()
        min_weighted_sum = threshold * total_weight - _CORRELATION_TOLERANCE * total_weight
        is_correlated = weights @ correlations >= min_weighted_sum
        for other_column in input_columns[starts[is_correlated]]:
            pairs.append((input_columns[start], other_column))
    return pairs
