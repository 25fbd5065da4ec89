"""Scoring of networks on rows in memory or in a stream, and diagnostics based on the scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.data import reduce_labelled_rows
from mlprune.model import Model
from mlprune.network import Network
from mlprune.preparation import PreparedDataset, encode_chunk, visit_encoded_chunks
from mlprune.pruning._result import Score
from mlprune.pruning.search import LossAccumulator, Scorer
from mlprune.training import TrainingArrays

# Target leakage is suspected if a single column predicts the target with errors below these.
_MAX_LEAKAGE_RMSE = 0.03
_MAX_LEAKAGE_LOG_LOSS = 0.05
_MAX_LEAKAGE_ERROR_RATE = 0.002
_MAX_LEAKAGE_VALIDATION_ERROR = 0.05
# A distribution shift is reported if the test error exceeds the validation error by all of these.
_MIN_SHIFT_RELATIVE_INCREASE = 0.2
_MIN_SHIFT_ERROR_INCREASE = 0.02
_MIN_SHIFT_Z_SCORE = 2

# A network, and the rows on which to evaluate it.
type EvaluationFold = tuple[Network, TrainingArrays]
# A network, and the indices of the inputs that it takes.
type NetworkWithInputs = tuple[Network, np.ndarray]


def score_networks(
    scorer: Scorer,
    folds: Sequence[EvaluationFold],
    column_count: int,
    parameter_count: int | None,
    n_jobs: int,
    clusters: np.ndarray | None = None,
    class_weights: np.ndarray | None = None,
) -> Score:
    """Compute one score from the pooled predictions of each fold's network on that fold's rows.

    `clusters` holds the cluster of each of those rows, or is None if the rows are independent.
    """
    accumulators = [scorer.accumulate_losses(network, arrays, n_jobs) for network, arrays in folds]
    pooled_accumulator = sum(accumulators[1:], start=accumulators[0])
    score = scorer.compute_score(pooled_accumulator, column_count, parameter_count)

    if clusters is not None:
        fold_losses = [scorer.compute_losses(network, arrays, n_jobs) for network, arrays in folds]
        losses = np.vstack(fold_losses)
        row_losses = losses.sum(axis=1, dtype=np.float64)
        total_loss = losses.sum(dtype=np.float64) or 1
        relative_error = compute_clustered_standard_error(row_losses, clusters) / total_loss
        standard_error = score.error * scorer.loss.error_exponent * relative_error
        score = replace(score, standard_error=standard_error)

    targets = np.vstack([arrays.targets for _, arrays in folds])
    labels = targets[:, -1]
    if scorer.loss.is_binary(targets.shape[1]) and np.ptp(labels) != 0:
        folds = [(network, arrays.remove_class_weights(class_weights)) for network, arrays in folds]
        auc, average_precision = _compute_ranking_metrics(folds, labels, n_jobs)
        score = replace(score, auc=auc, average_precision=average_precision)
    return score


def _compute_ranking_metrics(
    folds: Sequence[EvaluationFold], labels: np.ndarray, n_jobs: int
) -> tuple[float, float]:
    """Compute the ROC AUC and the average precision of a binary classifier's pooled predictions."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    outputs = [network.predict(arrays.inputs, n_jobs=n_jobs) for network, arrays in folds]
    predictions = np.vstack(outputs)[:, -1]
    first_network, _ = folds[0]
    if first_network.n_inputs == 0:
        # Each fold predicts a different constant, which must not count as a ranking of the rows.
        predictions[:] = 0
    fold_weights = [
        np.ones(len(arrays)) if arrays.weights is None else arrays.weights[:, -1]
        for _, arrays in folds
    ]
    weights = np.concatenate(fold_weights)
    auc = roc_auc_score(labels, predictions, sample_weight=weights)
    average_precision = average_precision_score(labels, predictions, sample_weight=weights)
    return float(auc), float(average_precision)


def compute_clustered_standard_error(values: np.ndarray, clusters: np.ndarray) -> float:
    """Compute the cluster-robust standard error of the sum of `values`.

    `clusters` holds the cluster of each value. Only different clusters are assumed independent.
    """
    _, cluster_indices = np.unique(clusters, return_inverse=True)
    cluster_sums = np.bincount(cluster_indices, values - values.mean())
    cluster_count = len(cluster_sums)
    variance = cluster_sums @ cluster_sums * cluster_count / max(1, cluster_count - 1)
    return float(np.sqrt(variance))


def evaluate_on_stream(
    dataset: PreparedDataset,
    n_jobs: int | None,
    scorer: Scorer,
    networks: Sequence[NetworkWithInputs],
) -> list[LossAccumulator]:
    """Accumulate each network's losses in one pass over the stream that `dataset` samples."""
    assert dataset.raw_data.stream is not None
    dtype = dataset.arrays.inputs.dtype
    accumulate = partial(_accumulate_losses, scorer, networks, dataset.class_weights)
    if dataset.raw_data.all_weights is None:
        evaluate_chunk = partial(_evaluate_chunk, dataset.model, dtype, accumulate)
        X, y = dataset.raw_data.stream
        return reduce_labelled_rows(X, y, evaluate_chunk, _merge_accumulators, n_jobs=n_jobs)

    # A row's weight is found by its index in the stream, so the chunks are read in order.
    chunk_accumulators = []

    def evaluate_arrays(arrays: TrainingArrays) -> None:
        chunk_accumulators.append(accumulate(arrays, n_jobs))

    visit_encoded_chunks(dataset.raw_data, dataset.model, dtype, evaluate_arrays, n_jobs)
    return reduce(_merge_accumulators, chunk_accumulators)


def _evaluate_chunk(
    model: Model,
    dtype: np.dtype,
    accumulate: Callable[[TrainingArrays, int | None], list[LossAccumulator]],
    table: Any,
    y: Any,
    n_jobs: int | None,
) -> list[LossAccumulator]:
    """Accumulate each network's losses on one chunk. The list is empty if no row has a target."""
    arrays = encode_chunk(model, dtype, table, y, None, n_jobs)
    if arrays is None:
        return []
    return accumulate(arrays, n_jobs)


def _accumulate_losses(
    scorer: Scorer,
    networks: Sequence[NetworkWithInputs],
    class_weights: np.ndarray | None,
    arrays: TrainingArrays,
    n_jobs: int | None,
) -> list[LossAccumulator]:
    arrays = arrays.apply_class_weights(class_weights)
    return [
        scorer.accumulate_losses(network, arrays.select_inputs(input_indices), n_jobs)
        for network, input_indices in networks
    ]


def _merge_accumulators(
    first_chunk: list[LossAccumulator], second_chunk: list[LossAccumulator]
) -> list[LossAccumulator]:
    """Add the accumulators of two chunks, network by network. Either list may be empty."""
    if not first_chunk:
        return second_chunk
    if not second_chunk:
        return first_chunk
    return [first + second for first, second in zip(first_chunk, second_chunk, strict=True)]


def detect_distribution_shift(test_score: Score, validation_error: float) -> Diagnostic | None:
    """Return a diagnostic if the test error is far above `validation_error`, otherwise None."""
    max_increase = max(
        _MIN_SHIFT_RELATIVE_INCREASE * validation_error,
        _MIN_SHIFT_ERROR_INCREASE,
        _MIN_SHIFT_Z_SCORE * test_score.standard_error,
    )
    if test_score.error - validation_error <= max_increase:
        return None
    return create_diagnostic(
        "distribution_shift", test_error=test_score.error, validation_error=validation_error
    )


def detect_target_leakage(
    scores: dict[str, Score], column_name: str, validation_error: float
) -> Diagnostic | None:
    """Return a diagnostic if one of several columns determines the target, otherwise None.

    `column_name` and `validation_error` are those of the single-column baseline.
    """
    score = scores["single column"]
    if score.error_rate is None:
        is_near_exact = score.error < _MAX_LEAKAGE_RMSE
    else:
        is_near_exact = (
            score.error < _MAX_LEAKAGE_LOG_LOSS and score.error_rate <= _MAX_LEAKAGE_ERROR_RATE
        )
    # A small test set can be predicted exactly by chance, so the validation rows must agree.
    is_confirmed = validation_error < _MAX_LEAKAGE_VALIDATION_ERROR
    has_other_columns = scores["linear"].n_columns > score.n_columns
    if is_near_exact and is_confirmed and has_other_columns:
        return create_diagnostic("target_leakage", column=column_name)
    return None


def detect_linear_sufficiency(scores: dict[str, Score]) -> Diagnostic | None:
    """Return a diagnostic if the linear baseline is as accurate as the network, otherwise None."""
    pruned_score = scores["pruned"]
    if scores["linear"].error <= pruned_score.error and pruned_score.n_columns > 0:
        return create_diagnostic("linear_model_sufficient")
    return None
