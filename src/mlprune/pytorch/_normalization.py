"""Preservation of a layer norm's mean and variance when some of its units are removed.

Multiplying a unit by a factor before the normalization, and dividing its gain by the same factor,
adds no parameters. The factors are fitted so that the kept units have the mean and the variance
that all the units had.
"""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import nn

from mlprune._utils import limit_blas_threads
from mlprune.pytorch._batch_source import BatchSource
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._dense import DenseCall, DenseCallInterceptor, DenseLayer
from mlprune.pytorch._statistics import as_array

_SAMPLE_ROW_COUNT = 2000
_MAX_ITERATIONS = 60
_MAX_SIGN_FLIPS_PER_UNIT = 4
_MAX_LOG_FACTOR = 2
_RMS_EPSILON = 1e-30


def rebalance_normalization(
    module: nn.Module, block: Block, kept_units: np.ndarray, batch_source: BatchSource
) -> dict[str, torch.Tensor]:
    """Return rescaled parameters, by name, for the producer and the normalization of `block`.

    The result is empty unless a single producer feeds a single `LayerNorm` or `RMSNorm` directly.
    """
    if len(block.producers) > 1 or len(block.normalization_names) > 1:
        return {}
    (producer,) = block.producers
    (normalization_name,) = block.normalization_names
    gain_name = f"{normalization_name}.weight"
    gain_units = block.unit_indices_by_axis.get((gain_name, 0))
    if gain_units is None or not np.array_equal(gain_units, np.arange(block.width)):
        return {}
    normalization = module.get_submodule(normalization_name)
    rows = _sample_normalization_inputs(module, producer, normalization, batch_source)
    if rows is None or not isinstance(normalization, nn.LayerNorm | nn.RMSNorm):
        return {}

    subtracts_mean = isinstance(normalization, nn.LayerNorm)
    if subtracts_mean:
        rows = rows - rows.mean(1, keepdims=True)
    rows /= np.sqrt((rows**2).mean(1, keepdims=True)) + _RMS_EPSILON
    gains = module.get_parameter(gain_name)
    factors = gains.new_ones(block.width)
    with limit_blas_threads():
        factors[kept_units] = gains.new_tensor(_fit_factors(rows[:, kept_units], subtracts_mean))

    def rescale_parameter(name: str, unit_axis: int) -> torch.Tensor:
        parameter = module.get_parameter(name).movedim(unit_axis, -1)
        if subtracts_mean:
            parameter = parameter - parameter.mean(-1, keepdim=True)
        return (parameter * factors).movedim(-1, unit_axis)

    replacements = {
        gain_name: gains / factors,
        producer.weight_name: rescale_parameter(producer.weight_name, producer.output_axis),
    }
    if producer.bias_name is not None:
        replacements[producer.bias_name] = rescale_parameter(producer.bias_name, 0)
    return replacements


def _sample_normalization_inputs(
    module: nn.Module, producer: DenseLayer, normalization: nn.Module, batch_source: BatchSource
) -> np.ndarray | None:
    """Return sample inputs of `normalization`, or None unless they are `producer`'s outputs."""
    producer_outputs: list[torch.Tensor] = []
    normalization_inputs: list[torch.Tensor] = []

    def record_outputs(layer: DenseLayer, _: torch.Tensor, run_layer: DenseCall) -> torch.Tensor:
        outputs = run_layer()
        if layer == producer:
            producer_outputs.append(outputs.clone())
        return outputs

    def record_inputs(_: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if args:
            normalization_inputs.append(args[0].clone())

    with (
        normalization.register_forward_pre_hook(record_inputs),
        DenseCallInterceptor(module, record_outputs),
    ):
        for batch in batch_source.iter_low_discrepancy():
            batch.compute_heads(module)
            row_count = sum(outputs.shape[:-1].numel() for outputs in producer_outputs)
            if row_count >= _SAMPLE_ROW_COUNT:
                break
    if len(producer_outputs) != len(normalization_inputs):
        return None
    if not all(map(torch.equal, producer_outputs, normalization_inputs, strict=True)):
        return None
    rows = torch.cat([outputs.reshape(-1, outputs.shape[-1]) for outputs in producer_outputs])
    return as_array(rows[:_SAMPLE_ROW_COUNT])


def _fit_factors(rows: np.ndarray, subtracts_mean: bool) -> np.ndarray:
    """Return column factors that give every row a mean square near 1.

    With `subtracts_mean`, they give every row a mean near 0 and a variance near 1 instead.
    """
    row_count, width = rows.shape
    squared_rows = rows**2
    signs = _select_signs(rows) if subtracts_mean else np.ones(width)

    def compute_loss_and_gradient(log_factors: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the squared error of the normalized units, to second order, and its gradient."""
        factors = signs * np.exp(log_factors)
        means = rows @ factors / width if subtracts_mean else np.zeros(row_count)
        variance_errors = squared_rows @ factors**2 / width - means**2 - 1
        # An error in the mean reaches each unit divided by its factor.
        amplification = np.mean(factors**-2)
        mean_squared_mean = np.mean(means**2)
        loss = np.mean(variance_errors**2) / 4 + mean_squared_mean * amplification

        mean_derivatives = (2 * amplification - variance_errors) * means
        factor_derivatives = factors * (variance_errors @ squared_rows) + mean_derivatives @ rows
        moment_gradient = factor_derivatives * factors / row_count
        amplification_gradient = 2 * mean_squared_mean * factors**-2
        return loss, (moment_gradient - amplification_gradient) / width

    solution = minimize(
        compute_loss_and_gradient,
        np.zeros(width),
        jac=True,
        bounds=[(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)] * width,
        options={"maxiter": _MAX_ITERATIONS, "ftol": 0, "gtol": 0},
    )
    return signs * np.exp(solution.x)


def _select_signs(rows: np.ndarray) -> np.ndarray:
    """Return column signs that minimize the squared row means, by greedy single flips.

    The gradient-based fit of the log factors cannot change a sign.
    """
    row_count, width = rows.shape
    gram = rows.T @ rows / row_count
    signs = np.ones(width)
    gram_times_signs = gram @ signs
    for _ in range(_MAX_SIGN_FLIPS_PER_UNIT * width):
        improvements = signs * gram_times_signs - gram.diagonal()
        unit = improvements.argmax()
        if improvements[unit] <= 0:
            break
        gram_times_signs -= 2 * signs[unit] * gram[unit]
        signs[unit] *= -1
    return signs
