"""Compare the Tweedie and pinball kernels with scikit-learn's metrics and with autograd."""

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance
from twins import assert_close, make_random_network, to_tensor

from mlprune.training import (
    PinballLoss,
    SolverConfig,
    TrainingArrays,
    TrainingMonitor,
    TweedieLoss,
)
from mlprune.training._second_order import PenalizedObjective

QUANTILES = (0.1, 0.5, 0.95)
LOSSES = [*(TweedieLoss(power=power) for power in (1, 1.3, 2, 3)), PinballLoss(quantiles=QUANTILES)]


def make_arrays(loss, rng, dtype=np.float64):
    targets = rng.gamma(1, size=(203, 3))
    if getattr(loss, "power", 2) < 2:
        targets *= rng.random(targets.shape) < 0.4
    weights = rng.uniform(0, 2, targets.shape)
    return TrainingArrays(rng.normal(size=(203, 4)), targets, weights, loss).astype(dtype)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_losses_match_scikit_learn(loss, dtype, tolerance, rng):
    arrays = make_arrays(loss, rng, dtype)
    network = make_random_network((4, 9, 3), dtype=dtype)
    outputs = network.predict(arrays.inputs)
    losses = arrays.compute_losses(network)
    assert_close(losses, arrays.compute_losses_from_outputs(outputs), tolerance)
    for index, (targets, weights) in enumerate(
        zip(arrays.targets.T, arrays.weights.T, strict=True)
    ):
        if isinstance(loss, TweedieLoss):
            means = np.exp(outputs[:, index])
            expected = mean_tweedie_deviance(
                targets, means, sample_weight=weights, power=loss.power
            )
            expected /= 2
        else:
            expected = mean_pinball_loss(
                targets, outputs[:, index], sample_weight=weights, alpha=QUANTILES[index]
            )
        assert losses[:, index].sum() / weights.sum() == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("loss", LOSSES)
def test_gradient_matches_autograd(loss, rng):
    arrays = make_arrays(loss, rng)
    network = make_random_network((4, 3))
    layer = to_tensor(np.column_stack([network.weights[0].T, network.biases[0]])).requires_grad_()
    outputs = to_tensor(arrays.inputs) @ layer[:, :-1].T + layer[:, -1]
    targets = to_tensor(arrays.targets)
    if isinstance(loss, PinballLoss):
        quantiles = to_tensor(np.array(QUANTILES))
        losses = torch.maximum(
            quantiles * (targets - outputs), (1 - quantiles) * (outputs - targets)
        )
    else:
        # These are the integrals of the mean's powers, without the terms in the target alone.
        first, second = (
            outputs if exponent == 0 else (exponent * outputs).exp() / exponent
            for exponent in (2 - loss.power, 1 - loss.power)
        )
        losses = first - targets * second
    (losses * to_tensor(arrays.weights)).sum().backward()

    objective = PenalizedObjective(TrainingMonitor(network, arrays, SolverConfig(), None, None, 2))
    _, gradient = objective(objective.parameters)
    assert_close(gradient * len(arrays), layer.grad.numpy().ravel())


def test_quantile_count_must_equal_the_output_count(rng):
    arrays = make_arrays(PinballLoss(quantiles=(0.5,)), rng)
    with pytest.raises(ValueError, match="1 quantiles for 3 outputs"):
        arrays.compute_losses(make_random_network((4, 3)))
