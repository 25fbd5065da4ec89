import numpy as np
import pytest
import torch
from twins import TOLERANCE, apply_activation, assert_close, make_random_network, to_tensor

from mlprune.training import (
    LogLoss,
    SolverConfig,
    SquaredError,
    TrainingArrays,
    TrainingMonitor,
    TweedieLoss,
    train_network,
)
from mlprune.training._second_order import PenalizedObjective

OUTPUTS_AND_LOSSES = [
    ("identity", SquaredError()),
    ("tanh", SquaredError()),
    ("logistic", LogLoss()),
    ("softmax", LogLoss()),
    ("identity", TweedieLoss(power=1)),
]


def make_case(sizes, hidden, output, loss, row_count, dtype=np.float64):
    """Return a random network and weighted training arrays for it."""
    rng = np.random.default_rng(0)
    weights = rng.uniform(0, 2, (row_count, sizes[-1]))
    targets = rng.uniform(size=(row_count, sizes[-1]))
    if output == "softmax":
        weights[:] = weights[:, :1]
        targets[:, 1:] = np.where(targets[:, 1:] > 0.5, targets[:, 1:], 0)
        targets /= targets.sum(1, keepdims=True)
    inputs = rng.normal(size=(row_count, sizes[0]))
    arrays = TrainingArrays(inputs, targets, weights, loss)
    return make_random_network(sizes, hidden, output, dtype), arrays.astype(dtype)


def to_torch_parameters(network):
    """Return one tensor for each layer, with a row for each unit and the bias last."""
    return [
        to_tensor(np.column_stack([weight.T, bias])).requires_grad_()
        for weight, bias in zip(network.weights, network.biases, strict=True)
    ]


def compute_logits(parameters, network, arrays):
    """Return the output layer's pre-activations."""
    z = to_tensor(arrays.inputs)
    input_activations = ["identity", *network.activations[:-1]]
    for layer, activation in zip(parameters, input_activations, strict=True):
        z = apply_activation(activation, z) @ layer[:, :-1].T + layer[:, -1]
    return z


def compute_reference_loss(logits, network, arrays):
    targets = to_tensor(arrays.targets)
    output = network.activations[-1]
    if isinstance(arrays.loss, SquaredError):
        losses = (apply_activation(output, logits) - targets) ** 2 / 2
    elif isinstance(arrays.loss, TweedieLoss):
        losses = logits.exp() - targets + targets * (targets.log() - logits)
    elif output == "softmax":
        losses = -targets * torch.log_softmax(logits, 1)
    else:
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, targets, reduction="none"
        )
    return (losses * to_tensor(arrays.weights)).sum() / len(arrays)


def make_objective(network, arrays):
    return PenalizedObjective(TrainingMonitor(network, arrays, SolverConfig(), None, None, 2))


@pytest.mark.parametrize(("output", "loss"), OUTPUTS_AND_LOSSES)
@pytest.mark.parametrize("hidden", ["relu", "gelu"])
@pytest.mark.parametrize("sizes", [(5, 3), (7, 31, 14, 3), (300, 13, 2), (16, 35, 6, 32, 9)])
def test_loss_and_gradient_match_autograd(sizes, hidden, output, loss):
    network, arrays = make_case(sizes, hidden, output, loss, 1100)
    parameters = to_torch_parameters(network)
    logits = compute_logits(parameters, network, arrays)
    expected_loss = compute_reference_loss(logits, network, arrays)
    layer_gradients = torch.autograd.grad(expected_loss, parameters)
    expected_gradient = torch.cat([layer.ravel() for layer in layer_gradients]).numpy()

    objective = make_objective(network, arrays)
    value, gradient = objective(objective.parameters)
    assert value == pytest.approx(expected_loss.item(), rel=1e-10)
    assert arrays.compute_losses(network).sum() / len(arrays) == pytest.approx(value, rel=1e-10)
    assert_close(gradient, expected_gradient)


@pytest.mark.parametrize(("output", "loss"), OUTPUTS_AND_LOSSES)
def test_gauss_newton_matrix_matches_autograd(output, loss):
    network, arrays = make_case((3, 5, 4, 3), "tanh", output, loss, 45)
    parameters = to_torch_parameters(network)
    logits = compute_logits(parameters, network, arrays).detach()
    layer_jacobians = torch.func.jacrev(compute_logits)(parameters, network, arrays)
    jacobian = torch.cat([layer.reshape(logits.numel(), -1) for layer in layer_jacobians], 1)
    jacobian = jacobian.detach()
    if output == "tanh":
        # The Gauss-Newton approximation omits the output activation's second derivative.
        curvatures = to_tensor(arrays.weights) * (1 - logits.tanh() ** 2) ** 2
        output_hessian = torch.diag(curvatures.ravel()) / len(logits)
    else:
        compute_hessian = torch.func.jacrev(torch.func.jacrev(compute_reference_loss))
        output_hessian = compute_hessian(logits, network, arrays).reshape(logits.numel(), -1)
    expected = (jacobian.T @ output_hessian @ jacobian).numpy()
    assert_close(make_objective(network, arrays).compute_gauss_newton_matrix(), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("batch_size", [7, 200, 1100])
@pytest.mark.parametrize("solver", ["adam", "sgd", "nesterov"])
def test_optimizer_steps_match_pytorch(solver, batch_size, dtype):
    network, arrays = make_case((6, 20, 9, 3), "tanh", "softmax", LogLoss(), 1201, dtype)
    config = SolverConfig(
        "adam" if solver == "adam" else "sgd",
        max_iter=2,
        batch_size=batch_size,
        schedule="constant",
        shuffle=False,
        l2=0.01,
        weight_decay=0,
        nesterovs_momentum=solver == "nesterov",
    )
    parameters = to_torch_parameters(network)
    if solver == "adam":
        optimizer = torch.optim.Adam(parameters, lr=0.005, betas=(0.9, 0.99))
    else:
        optimizer = torch.optim.SGD(
            parameters, lr=0.005, momentum=0.9, nesterov=config.nesterovs_momentum
        )
    for _epoch in range(config.max_iter):
        for start in range(0, len(arrays), batch_size):
            batch = arrays.take_rows(slice(start, start + batch_size))
            logits = compute_logits(parameters, network, batch)
            penalty = config.l2 / 2 * sum((layer[:, :-1] ** 2).sum() for layer in parameters)
            objective = compute_reference_loss(logits, network, batch) + penalty
            optimizer.zero_grad()
            objective.backward()
            optimizer.step()

    trained_network = train_network(network, arrays, config).network
    for actual, expected in zip(to_torch_parameters(trained_network), parameters, strict=True):
        assert_close(actual.detach().numpy(), expected.detach().numpy(), TOLERANCE[dtype])


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs", "lm"])
def test_training_is_independent_of_thread_count(solver):
    sizes = (20, 15, 2) if solver == "lm" else (90, 70, 30, 2)
    network, arrays = make_case(sizes, "relu", "identity", SquaredError(), 1500, np.float32)
    config = SolverConfig(solver, max_iter=2, batch_size=200)
    results = [train_network(network, arrays, config, thread_budget=count) for count in (1, 2, 5)]
    assert results[0] == results[1] == results[2]
    assert results[0].network != network


@pytest.mark.parametrize("sizes", [(32, 64, 1), (7, 40, 3, 33, 2), (200, 130, 9)])
def test_thread_count_may_change_during_training(sizes):
    network, arrays = make_case(sizes, "tanh", "identity", SquaredError(), 2500, np.float32)
    config = SolverConfig(max_iter=6, batch_size=1100)
    thread_budget = np.ones(1, np.intc)

    def cycle_thread_count(*_):
        thread_budget[0] = thread_budget[0] % 4 + 1

    result = train_network(
        network, arrays, config, thread_budget=thread_budget, callback=cycle_thread_count
    )
    assert result == train_network(network, arrays, config, thread_budget=1)


def test_group_lasso_zeroes_whole_groups():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 6))
    arrays = TrainingArrays(inputs, np.tanh(inputs[:, :1] - inputs[:, 5:]))
    feature_groups = np.array([0, 0, 1, 1, 2, 3])
    penalties = np.full(4, 1.0)
    config = SolverConfig(batch_size=32, group_lasso=(feature_groups, penalties))
    result = train_network(make_random_network((6, 8, 1)), arrays, config)
    norms = np.linalg.norm(result.network.weights[0], axis=1)
    assert norms[[0, 5]].min() > 0.1
    assert norms[2:5].max() < 1e-3
