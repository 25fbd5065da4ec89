"""Detection of serial dependence between adjacent rows, from the residuals of a pilot network."""

import numpy as np

from mlprune.preparation._dataset import PreparedDataset
from mlprune.training import SolverConfig, initialize_network, train_network

_MIN_PILOT_ROWS = 100
_MAX_PILOT_ROWS = 20_000
_MAX_PILOT_EPOCHS = 30
_MAX_PILOT_SAMPLES = 40_000  # rows times epochs
_PILOT_BATCH_SIZE = 64
_PILOT_WIDTHS = (64, 32)
_MIN_AUTOCORRELATION = 0.25
_MIN_AUTOCORRELATION_Z_SCORE = 4
_NOISE_FREE_AUTOCORRELATION = 0.9
_MIN_RESIDUAL_STD = 0.03


def has_autocorrelated_residuals(dataset: PreparedDataset) -> bool:
    """Return whether a network that is trained briefly on the central rows has serial errors."""
    row_count, input_count = dataset.arrays.inputs.shape
    if row_count < _MIN_PILOT_ROWS or input_count == 0:
        return False
    start = max(0, (row_count - _MAX_PILOT_ROWS) // 2)
    sample = dataset.arrays.take_rows(slice(start, start + _MAX_PILOT_ROWS))
    class_indices = sample.loss.compute_class_indices(sample.targets)
    threshold = max(_MIN_AUTOCORRELATION, _MIN_AUTOCORRELATION_Z_SCORE / np.sqrt(len(sample)))
    # The targets alone identify shuffled rows, the usual case, so no training is needed.
    if _compute_autocorrelation(sample.targets) < threshold / 2:
        return False
    if class_indices is None and _has_monotonic_column(sample.targets):
        return False

    template = dataset.model.responses
    network = initialize_network(
        (input_count, *_PILOT_WIDTHS, template.n_outputs),
        "relu",
        template.activations[-1],
        np.random.default_rng(0),
        sample.inputs.dtype,
    )
    config = SolverConfig(
        max_iter=min(_MAX_PILOT_EPOCHS, _MAX_PILOT_SAMPLES / len(sample)),
        batch_size=_PILOT_BATCH_SIZE,
        check_count=1,
    )
    network = train_network(network, sample, config, thread_budget=dataset.thread_count).network
    outputs = network.predict(sample.inputs, n_jobs=dataset.thread_count)
    residuals = sample.loss.to_targets(outputs) - sample.targets
    if sample.weights is not None:
        residuals *= sample.weights > 0
    if class_indices is not None:
        # Rows sorted by class share the bias of that class, which is not serial dependence.
        for class_index in np.unique(class_indices):
            class_mask = class_indices == class_index
            residuals[class_mask] -= residuals[class_mask].mean(axis=0)

    autocorrelation = _compute_autocorrelation(residuals)
    if autocorrelation < threshold or residuals.std() < _MIN_RESIDUAL_STD:
        return False
    # If noise-free data is sorted by an input, the residuals of a smooth fit are also smooth.
    is_smooth = autocorrelation > _NOISE_FREE_AUTOCORRELATION
    return not (is_smooth and _has_monotonic_column(sample.inputs))


def _compute_autocorrelation(values: np.ndarray) -> float:
    """Compute the lag-1 autocorrelation along the rows of `values`, pooled over the columns."""
    centered = values - values.mean(axis=0, dtype=np.float64)
    return float(np.vdot(centered[1:], centered[:-1]) / (np.vdot(centered, centered) or 1))


def _has_monotonic_column(values: np.ndarray) -> bool:
    """Return whether any column of `values` is monotonic and not constant."""
    differences = np.diff(values, axis=0)
    is_monotonic = (differences >= 0).all(axis=0) | (differences <= 0).all(axis=0)
    return bool((is_monotonic & differences.any(axis=0)).any())
