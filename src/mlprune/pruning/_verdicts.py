"""The reason why each column was kept or dropped, including redundancy with the kept columns."""

import numpy as np

from mlprune import _kernels
from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.data import take_spaced_rows
from mlprune.preparation import PreparedDataset
from mlprune.pruning._binning import compute_binned_r2
from mlprune.pruning._moments import compute_input_moments
from mlprune.pruning._result import Verdict, VerdictReason

_MAX_SAMPLE_SIZE = 5000
_MIN_REDUNDANT_R2 = 0.8  # A dropped column is redundant if the kept columns reach this R².
_MIN_NONLINEAR_R2_GAIN = 0.02  # The margin by which a binned fit must exceed the linear fit.
_MAX_BINNED_COLUMN_COUNT = 50
_MAX_CARRIER_COUNT = 6
_MAX_CANDIDATE_COUNT = _MAX_CARRIER_COUNT + 2
# Forward selection stops when the unexplained variance is at most this multiple of that with all
# the kept columns, plus this tolerance.
_MAX_RESIDUAL_RATIO = 2
_R2_TOLERANCE = 1e-3
# An error increase is significant above this many standard errors, plus a bound on rounding errors.
_SIGNIFICANT_Z_SCORE = 2
_ROUNDING_TOLERANCE = 1e-5


class RedundancyAnalyzer:
    """Finds the carriers of a dropped column: the few kept columns that reconstruct it.

    `inputs` is a sample of the scaled inputs, and `column_indices` holds the column of each input.
    """

    def __init__(
        self, column_indices: np.ndarray, inputs: np.ndarray, kept_input_indices: np.ndarray
    ) -> None:
        self._row_count = len(inputs)
        self._moments = compute_input_moments(inputs)
        self._variances = self._moments.variances
        self._kept_inputs = kept_input_indices
        self._kept_input_columns = column_indices[kept_input_indices]
        self._explained_variances = self._compute_explained_variances(
            kept_input_indices, np.arange(len(column_indices))
        )

        input_counts = np.bincount(column_indices)
        inputs_in_column_order = np.argsort(column_indices, kind="stable")
        self._inputs_by_column = np.split(inputs_in_column_order, input_counts.cumsum())

        # Nonlinear dependence is tested only for kept columns that have a single input.
        is_single_input = input_counts[self._kept_input_columns] == 1
        binned_inputs = kept_input_indices[is_single_input][:_MAX_BINNED_COLUMN_COUNT]
        binned_r2 = compute_binned_r2(inputs[:, binned_inputs], inputs)
        self._binned_r2_by_column = dict(zip(column_indices[binned_inputs], binned_r2, strict=True))

    def _compute_explained_variances(
        self, predictors: np.ndarray, target_inputs: np.ndarray
    ) -> np.ndarray:
        """Compute the variance of each of `target_inputs` that the inputs `predictors` explain.

        As in the adjusted R², the variance that chance would explain is subtracted.
        """
        cross_covariance = self._moments.compute_covariance_block(predictors, target_inputs)
        coefficients = self._moments.solve_regression(predictors, cross_covariance)
        variances = self._variances[target_inputs]
        residual_variances = variances - np.einsum("ij,ij->j", coefficients, cross_covariance)
        degrees_of_freedom = max(1, self._row_count - len(predictors))
        return variances - residual_variances * self._row_count / degrees_of_freedom

    def find_carriers(self, column: int) -> tuple[list[int], float]:
        """Return the carriers of `column` and their R². There are none if it is not redundant."""
        target_inputs = self._inputs_by_column[column]
        total_variance = self._variances[target_inputs].sum()
        linear_r2 = self._explained_variances[target_inputs].sum() / total_variance
        nonlinear_r2_by_column = {
            kept_column: input_r2[target_inputs] @ self._variances[target_inputs] / total_variance
            for kept_column, input_r2 in self._binned_r2_by_column.items()
        }
        if nonlinear_r2_by_column:
            best_column, nonlinear_r2 = max(
                nonlinear_r2_by_column.items(), key=lambda item: item[1]
            )
            if nonlinear_r2 > max(linear_r2 + _MIN_NONLINEAR_R2_GAIN, _MIN_REDUNDANT_R2):
                return [best_column], nonlinear_r2
        if linear_r2 < _MIN_REDUNDANT_R2:
            return [], linear_r2
        sufficient_r2 = 1 - _MAX_RESIDUAL_RATIO * (1 - linear_r2) - _R2_TOLERANCE
        return self._select_carriers(target_inputs, max(_MIN_REDUNDANT_R2, sufficient_r2))

    def _select_carriers(
        self, target_inputs: np.ndarray, sufficient_r2: float
    ) -> tuple[list[int], float]:
        """Run forward selection up to `sufficient_r2`, and return the columns and their R²."""
        total_variance = self._variances[target_inputs].sum()

        def compute_r2(columns: list[int]) -> float:
            predictors = self._kept_inputs[np.isin(self._kept_input_columns, columns)]
            explained_variances = self._compute_explained_variances(predictors, target_inputs)
            return float(explained_variances.sum() / total_variance)

        candidates = self._rank_kept_columns(target_inputs)[:_MAX_CANDIDATE_COUNT]
        carriers: list[int] = []
        r2 = 0.0
        while r2 < sufficient_r2 and candidates and len(carriers) < _MAX_CARRIER_COUNT:
            r2, best_column = max(
                (compute_r2([*carriers, column]), column) for column in candidates
            )
            carriers.append(best_column)
            candidates.remove(best_column)
        return carriers, r2

    def _rank_kept_columns(self, target_inputs: np.ndarray) -> list[int]:
        """Sort the kept columns by decreasing squared coefficients for `target_inputs`."""
        cross_covariance = self._moments.compute_covariance_block(self._kept_inputs, target_inputs)
        coefficients = self._moments.solve_regression(self._kept_inputs, cross_covariance)
        squared_norms = np.bincount(self._kept_input_columns, (coefficients**2).sum(axis=1))
        kept_columns = np.unique(self._kept_input_columns).tolist()
        return sorted(kept_columns, key=lambda column: -squared_norms[column])


def build_redundancy_analyzer(
    dataset: PreparedDataset, kept_input_indices: np.ndarray
) -> RedundancyAnalyzer | None:
    """Build an analyzer from a sample of the scaled inputs, without those that repeat a column.

    Returns None if every dropped column is constant, or if redundancy cannot be estimated.
    """
    inputs = dataset.arrays.inputs
    encoding = dataset.model.encoding
    column_indices = encoding.input_columns
    is_column_kept = np.isin(column_indices, column_indices[kept_input_indices])
    if (is_column_kept | dataset.constant_mask).all():
        return None

    plain_inputs = np.flatnonzero(~encoding.knot_mask)
    predictors = np.flatnonzero(is_column_kept[plain_inputs])
    row_indices = take_spaced_rows(np.arange(len(inputs)), _MAX_SAMPLE_SIZE)
    # With as many predictors as rows, a regression fits any column exactly.
    if not 0 < len(predictors) < len(row_indices):
        return None
    sample = _kernels.gather_submatrix(inputs, row_indices, plain_inputs)
    return RedundancyAnalyzer(column_indices[plain_inputs], sample, predictors)


def build_verdicts(
    dataset: PreparedDataset,
    *,
    kept_input_indices: np.ndarray,
    redundancy_analyzer: RedundancyAnalyzer | None,
    pruned_importances: np.ndarray,
    unpruned_importances: np.ndarray,
    required_columns: set[int],
    error_increases: dict[int, tuple[float, float]],
) -> tuple[Verdict, ...]:
    """Build the verdict on each column of `dataset`.

    `required_columns` are needed to stay within the tolerance, so any of them that was dropped is
    over budget. `error_increases` maps a dropped column to an estimate and its standard error.
    """
    encoding = dataset.model.encoding
    column_names = encoding.column_names
    kept_columns = set(encoding.input_columns[kept_input_indices])
    varying_columns = set(encoding.input_columns[~dataset.constant_mask])

    def determine_reason(column: int) -> tuple[VerdictReason, Diagnostic]:
        if column in kept_columns:
            return "kept", create_diagnostic("kept")
        if column == encoding.exposure_column:
            return "kept", dataset.skipped_columns[column]
        if column in dataset.skipped_columns:
            return "not used", dataset.skipped_columns[column]
        if column not in varying_columns:
            return "constant", create_diagnostic("constant")
        if redundancy_analyzer is not None:
            carriers, r2 = redundancy_analyzer.find_carriers(column)
            if carriers:
                carrier_names = [column_names[carrier] for carrier in carriers]
                return "carried", create_diagnostic(
                    "carried", carriers=carrier_names, r_squared=min(r2, 1.0)
                )
        if column in required_columns:
            return "over budget", create_diagnostic("over_budget")
        increase, standard_error = error_increases.get(column, (0, 0))
        if increase > _SIGNIFICANT_Z_SCORE * standard_error + _ROUNDING_TOLERANCE:
            return "small effect", create_diagnostic("small_effect")
        return "no effect", create_diagnostic("no_effect")

    def build_verdict(column: int) -> Verdict:
        reason, diagnostic = determine_reason(column)
        increase, standard_error = error_increases.get(column, (None, None))
        return Verdict(
            name=column_names[column],
            reason=reason,
            diagnostic=diagnostic,
            carriers=tuple(diagnostic.values.get("carriers", ())),
            importance=float(pruned_importances[column]),
            importance_before=float(unpruned_importances[column]),
            cost=increase,
            cost_error=standard_error,
        )

    return tuple(build_verdict(column) for column in range(len(column_names)))
