"""Compare mlprune with the interpolative decomposition at pruning units without retraining.

The networks must have one hidden layer, linear outputs and no scaling.
"""

import numpy as np
from scipy import linalg

import mlprune
from benchmarks.numpy_network import compute_activations
from mlprune import Network


def prune_hidden_units(network: Network, X: np.ndarray, unit_count: int) -> Network:
    """Prune `network` to `unit_count` hidden units with mlprune, keeping every input."""
    pruned_network = mlprune.prune(
        network, X, retrain=False, n_units_to_keep=[unit_count], n_features_to_select=X.shape[1]
    ).network
    if pruned_network.layer_sizes[1] > unit_count:
        raise RuntimeError(f"prune returned {pruned_network}, which exceeds {unit_count=}.")
    return pruned_network


def select_units_by_pivoted_qr(network: Network, X: np.ndarray, unit_count: int) -> np.ndarray:
    """Return the first `unit_count` pivots of a QR decomposition of the centred activations."""
    hidden = np.asfortranarray(compute_activations(network, X, layer_count=1)[1])
    hidden -= hidden.mean(axis=0)
    _, _, pivots = linalg.qr(
        hidden, overwrite_a=True, mode="raw", pivoting=True, check_finite=False
    )
    return pivots[:unit_count]


def compute_pruning_errors(
    network: Network, X: np.ndarray, X_test: np.ndarray, unit_count: int
) -> tuple[float, float]:
    """Return the test errors of mlprune and of pivoted QR with a least-squares refit.

    The error is the RMS change of the outputs, each divided by its standard deviation on `X`.
    """
    mlprune_predictions = prune_hidden_units(network, X, unit_count).predict(X_test)

    kept_units = select_units_by_pivoted_qr(network, X, unit_count)
    _, hidden, outputs = compute_activations(network, X)
    _, test_hidden, test_outputs = compute_activations(network, X_test)
    hidden_mean = hidden.mean(axis=0)
    output_mean = outputs.mean(axis=0)
    coefficients = linalg.lstsq((hidden - hidden_mean)[:, kept_units], outputs - output_mean)[0]
    qr_predictions = (test_hidden - hidden_mean)[:, kept_units] @ coefficients + output_mean

    def compute_error(predictions: np.ndarray) -> float:
        residuals = (predictions - test_outputs) / outputs.std(axis=0)
        return float(np.sqrt(np.mean(residuals**2)))

    return compute_error(mlprune_predictions), compute_error(qr_predictions)
