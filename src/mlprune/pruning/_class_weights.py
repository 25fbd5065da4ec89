"""The class weights with which a source model was trained, which its pruning must preserve."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.network import Network
from mlprune.preparation import PreparedDataset

# Weights are inferred if a class's predicted and actual row counts differ this significantly, and
# if the weights that explain the difference are this unequal.
_MIN_Z_SCORE = 4
_MIN_WEIGHT_RATIO = 2


def apply_source_class_weights(
    dataset: PreparedDataset, source: Any, network: Network
) -> tuple[PreparedDataset, list[Diagnostic]]:
    """Weight the rows by the `class_weight` of `source`, or by the weights that `network` implies.

    Otherwise retraining would restore the unweighted class priors, and lower a rare class's recall.
    """
    targets = dataset.model.targets
    if targets.classes is None or targets.is_multilabel or dataset.raw_data.y is None:
        return dataset, []
    estimator = source.steps[-1][1] if hasattr(source, "steps") else source
    diagnostics = []
    class_weight = getattr(estimator, "class_weight", None)
    if class_weight is None:
        weights = _infer_class_weights(dataset, network)
        if weights is None:
            return dataset, []
        class_weight = dict(zip(targets.classes.tolist(), weights.tolist(), strict=True))
        ratio = float(weights.max() / weights.min())
        diagnostics.append(create_diagnostic("class_weights_inferred", weight_ratio=ratio))
    class_weights = targets.compute_class_weights(
        class_weight, dataset.encoded_targets, dataset.raw_data.weights
    )
    arrays = dataset.arrays.apply_class_weights(class_weights)
    return replace(dataset, arrays=arrays, class_weights=class_weights), diagnostics


def _infer_class_weights(dataset: PreparedDataset, network: Network) -> np.ndarray | None:
    """Return the weights under which `network` is calibrated, or None if equal ones may suffice.

    At a minimum of the weighted log-loss, the gradient for the output biases is zero: each class
    receives as much weighted probability from the others as it loses to them.
    """
    arrays = dataset.arrays
    outputs = network.predict(arrays.inputs, n_jobs=dataset.thread_count).astype(np.float64)
    probabilities = dataset.model.targets.decode(outputs)
    class_count = probabilities.shape[1]
    class_indices = arrays.loss.compute_class_indices(arrays.targets)
    residuals = arrays.cell_weights[:, :1] * (probabilities - np.eye(class_count)[class_indices])
    is_miscalibrated = np.abs(residuals.sum(axis=0)) > _MIN_Z_SCORE * np.linalg.norm(
        residuals, axis=0
    )
    if not is_miscalibrated.any():
        return None
    flows = np.zeros((class_count, class_count))
    np.add.at(flows, class_indices, residuals)
    weights = np.abs(np.linalg.svd(flows).U[:, -1])
    # A class without rows, or one that is never confused, leaves the weights undetermined.
    is_determined = (
        np.linalg.matrix_rank(flows, rtol=1e-6) == class_count - 1 and weights.min() > 1e-6
    )
    return weights if is_determined and weights.max() > _MIN_WEIGHT_RATIO * weights.min() else None
