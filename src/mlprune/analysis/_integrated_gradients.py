"""Numerical integration of a model's gradients along straight paths from background rows.

A path is straight in the input nodes: after the encoding and any piecewise-linear functions.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.special import exprel, log_softmax

from mlprune import _kernels
from mlprune.analysis._directions import find_run_starts
from mlprune.analysis._input_nodes import compute_input_nodes
from mlprune.encoding import differentiate_power_transforms
from mlprune.interop import predict_decoded_outputs
from mlprune.model import Model
from mlprune.network import split_activation

_ELEMENTS_PER_BLOCK = 2**22
_MIN_BLOCK_SIZE = 64
# The target RMS integration error, as a fraction of each output's standard deviation.
_RELATIVE_TOLERANCE = 1e-3
_MAX_STEP_COUNT = 256
# The change from doubling the step count, as a multiple of the remaining error. Doubling divides
# the error by 4, or by about 16 for a smooth network with Richardson extrapolation.
_CHANGE_TO_ERROR_RATIO = 3
_SMOOTH_CHANGE_TO_ERROR_RATIO = 12
_NON_SMOOTH_ACTIVATIONS = frozenset({"relu", "leaky_relu", "elu"})
# Below this relative step, a secant is dominated by rounding and the derivative replaces it.
_MIN_SECANT_STEP = 1e-9


@dataclass(frozen=True, eq=False)
class GradientIntegrator:
    """Computes integrated gradients by raw column, averaged over the encoded `background` rows."""

    model: Model
    background: np.ndarray
    step_count: int = 1

    def calibrate_step_count(self, inputs: np.ndarray, n_jobs: int | None) -> GradientIntegrator:
        """Return an integrator whose step count is doubled until it converges on `inputs`."""
        later_activations = set(self.model.network.activations[1:])
        if not self._has_output_transform and later_activations <= {"identity"}:
            # The kernels integrate the first layer exactly.
            return self
        outputs = predict_decoded_outputs(self.model, np.vstack([inputs, self.background]), n_jobs)
        ratio = _SMOOTH_CHANGE_TO_ERROR_RATIO if self._is_smooth else _CHANGE_TO_ERROR_RATIO
        max_change = ratio * _RELATIVE_TOLERANCE * outputs.std(axis=0)

        integrator = replace(self, step_count=2)
        coarse_values = integrator.compute_attributions(inputs, n_jobs)
        while integrator.step_count < _MAX_STEP_COUNT:
            integrator = replace(self, step_count=2 * integrator.step_count)
            fine_values = integrator.compute_attributions(inputs, n_jobs)
            rms_change = np.sqrt(np.square(fine_values - coarse_values).sum(axis=2).mean(axis=0))
            if (rms_change <= max_change).all():
                break
            coarse_values = fine_values
        return integrator

    @property
    def _is_softmax(self) -> bool:
        return self.model.network.activations[-1] == "softmax"

    @property
    def _has_output_transform(self) -> bool:
        """Whether the model ends in a function that the kernels do not integrate."""
        return self._is_softmax or bool(self.model.targets.transforms)

    @property
    def _is_smooth(self) -> bool:
        activations = self.model.network.activations
        activation_names = {split_activation(activation)[0] for activation in activations}
        return activation_names.isdisjoint(_NON_SMOOTH_ACTIVATIONS)

    def compute_attributions(self, inputs: np.ndarray, n_jobs: int | None) -> np.ndarray:
        """Compute the attributions of encoded rows, with shape (n_rows, n_outputs, n_columns)."""
        values = self._integrate_gradients(inputs, n_jobs)
        if self._is_smooth and self.step_count % 2 == 0:
            # Richardson extrapolation. Both estimates have the same sum, so the result does too.
            coarse_integrator = replace(self, step_count=self.step_count // 2)
            values += (values - coarse_integrator._integrate_gradients(inputs, n_jobs)) / 3
        return values

    def _integrate_gradients(self, inputs: np.ndarray, n_jobs: int | None) -> np.ndarray:
        """Integrate with `step_count` steps, and sum over each column's inputs."""
        network = self.model.network
        column_starts = find_run_starts(self.model.encoding.input_columns)
        values = np.empty((len(inputs), network.n_outputs, len(column_starts)))
        if len(column_starts) == 0:
            return values

        _, output_scale = network.get_scaling("output")
        # The kernels take a baseline as its input nodes, then its first-layer preactivations.
        background_nodes = compute_input_nodes(network, self.background)
        preactivations = background_nodes @ network.weights[0] + network.biases[0]
        baselines = np.hstack([background_nodes, preactivations])
        elements_per_row = network.n_outputs * network.n_inputs
        block_size = _MIN_BLOCK_SIZE + _ELEMENTS_PER_BLOCK // elements_per_row
        for start in range(0, len(inputs), block_size):
            block = inputs[start : start + block_size]
            if self._has_output_transform:
                block_values = self._integrate_output_transform(block, baselines, n_jobs)
            else:
                block_values = network.run_kernel(
                    _kernels.compute_integrated_gradients, block, n_jobs, baselines, self.step_count
                )
                block_values = block_values * output_scale[:, None]
            if len(column_starts) < network.n_inputs:
                block_values = np.add.reduceat(block_values, column_starts, axis=2)
            values[start : start + block_size] = block_values
        return values

    def _integrate_output_transform(
        self, block: np.ndarray, baselines: np.ndarray, n_jobs: int | None
    ) -> np.ndarray:
        """Integrate one step at a time, applying the secant of softmax or the target decoder."""
        network = self.model.network
        output_scale = network.get_scaling("output")[1][:, None]
        if self._is_softmax:
            network = network.with_logits().replace(output_offset=None, output_scale=None)
        total = np.zeros((len(block), network.n_outputs, network.n_inputs))
        baseline_outputs = network.run_kernel(_kernels.predict, self.background, n_jobs)
        baseline_outputs = baseline_outputs.astype(np.float64)
        for baseline, baseline_output in zip(baselines, baseline_outputs, strict=True):
            start_outputs = np.tile(baseline_output, (len(block), 1))
            for start, stop in pairwise(np.linspace(0, 1, self.step_count + 1)):
                step_values = network.run_kernel(
                    _kernels.compute_integrated_gradients,
                    block,
                    n_jobs,
                    baseline[None],
                    1,
                    start,
                    stop,
                )
                if self._is_softmax:
                    stop_outputs = start_outputs + step_values.sum(axis=2)
                    step_values = _apply_softmax_secant(step_values, start_outputs, stop_outputs)
                    total += step_values * output_scale
                else:
                    step_values = step_values * output_scale
                    stop_outputs = start_outputs + step_values.sum(axis=2)
                    secants = _compute_decoder_secants(self.model, start_outputs, stop_outputs)
                    total += step_values * secants[..., None]
                start_outputs = stop_outputs
        return total / len(baselines)


def _apply_softmax_secant(
    logit_attributions: np.ndarray, start_logits: np.ndarray, stop_logits: np.ndarray
) -> np.ndarray:
    """Convert one step's attributions of the logits to attributions of the probabilities.

    The softmax Jacobian is exact for a finite step if it is evaluated at the logarithmic means of
    the probabilities at the two ends.
    """
    log_start = log_softmax(start_logits, axis=1)
    log_stop = log_softmax(stop_logits, axis=1)
    max_probabilities = np.exp(np.maximum(log_start, log_stop))
    logarithmic_means = max_probabilities * exprel(-np.abs(log_stop - log_start))
    weights = logarithmic_means / logarithmic_means.sum(axis=1, keepdims=True)
    centered_attributions = logit_attributions - weights[:, None] @ logit_attributions
    return logarithmic_means[..., None] * centered_attributions


def _compute_decoder_secants(
    model: Model, start_outputs: np.ndarray, stop_outputs: np.ndarray
) -> np.ndarray:
    """Compute the secant slopes of the decoded targets with respect to the network outputs."""
    start_targets = model.targets.decode(start_outputs)
    stop_targets = model.targets.decode(stop_outputs)
    encoder_derivatives = [
        differentiate_power_transforms(transforms, targets)
        for transforms, targets in zip(model.targets.transforms, start_targets.T, strict=True)
    ]
    decoder_derivatives = 1 / np.column_stack(encoder_derivatives)
    steps = stop_outputs - start_outputs
    is_step_resolved = np.abs(steps) > _MIN_SECANT_STEP * (1 + np.abs(start_outputs))
    return np.divide(
        stop_targets - start_targets, steps, out=decoder_derivatives, where=is_step_resolved
    )
