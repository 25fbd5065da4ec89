"""Shifts of a trained network's outputs, which balance rates and calibrate quantiles."""

import numpy as np

from mlprune.network import Network
from mlprune.preparation._arrays import visit_encoded_chunks
from mlprune.preparation._dataset import PreparedDataset
from mlprune.training import PinballLoss, TrainingArrays, TweedieLoss


def balance_rates(dataset: PreparedDataset, network: Network, input_indices: np.ndarray) -> Network:
    """Scale the predictions of a log link, so that they sum to the targets over all the rows.

    The rows are encoded again, because the training arrays have cross-fitted target encodings.
    """
    loss = dataset.arrays.loss
    if not isinstance(loss, TweedieLoss):
        return network
    target_sums = np.zeros(network.n_outputs)
    prediction_sums = np.zeros(network.n_outputs)

    def add_chunk(arrays: TrainingArrays) -> None:
        outputs = network.predict(arrays.inputs, n_jobs=dataset.thread_count).astype(np.float64)
        target_sums[:] += (arrays.cell_weights * arrays.targets).sum(axis=0, dtype=np.float64)
        prediction_sums[:] += (arrays.cell_weights * loss.to_targets(outputs)).sum(axis=0)

    model = dataset.model.with_layers(network, input_indices)
    visit_encoded_chunks(dataset.raw_data, model, network.dtype, add_chunk, dataset.thread_count)
    return _shift_outputs(network, np.log(target_sums / prediction_sums))


def calibrate_quantiles(
    network: Network, validation: TrainingArrays, validation_outputs: np.ndarray
) -> Network:
    """Shift each quantile so that its fraction of the validation targets lies below it.

    `validation_outputs` come from `network`, or from networks like it that did not see those rows.
    """
    if not isinstance(validation.loss, PinballLoss):
        return network
    residuals = validation.targets - validation_outputs
    shifts, _ = validation.loss.fit_constant_output(residuals, validation.weights, "identity")
    return _shift_outputs(network, shifts)


def _shift_outputs(network: Network, shifts: np.ndarray) -> Network:
    output_biases = (network.biases[-1] + shifts).astype(network.dtype)
    return network.replace(biases=[*network.biases[:-1], output_biases])
