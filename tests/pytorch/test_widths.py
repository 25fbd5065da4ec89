"""Tests of width selection and of retraining in `prune_module`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch_modules import (
    MODULE_FACTORIES,
    CustomModule,
    build_mlp,
    compute_output_change,
    compute_outputs,
    count_parameters,
)

from mlprune import prune_module
from mlprune.pytorch._loss_curves import correct_curve


@pytest.mark.parametrize(
    ("width", "multiple_of", "expected_width"),
    [(31, None, 9), (32, None, 8), (512, None, 152), (513, None, 160), (100, 1, 30), (100, 16, 32)],
)
def test_width_is_rounded_to_multiple(width, multiple_of, expected_width, x):
    result = prune_module(build_mlp(6, width, 2), x, keep=0.3, multiple_of=multiple_of)
    assert result.module[0].out_features == expected_width


def test_block_keeps_minimum_width(x):
    assert prune_module(build_mlp(6, 24, 2), x, keep=1e-6).blocks[0].after == 1
    assert prune_module(MODULE_FACTORIES["layer norm"](), x, keep=1e-6).blocks[0].after == 2


@pytest.mark.parametrize("max_parameters", [60, 200, 500, 10_000])
def test_parameter_count_is_just_within_max_parameters(max_parameters, x):
    module = build_mlp(6, 24, 20, 3)
    parameter_count = count_parameters(
        prune_module(module, x, max_parameters=max_parameters).module
    )
    assert parameter_count <= max_parameters
    assert parameter_count > min(max_parameters, count_parameters(module)) - 32


def test_budget_favors_the_block_whose_errors_add_up_when_tokens_are_pooled():
    torch.manual_seed(0)
    branch = build_mlp(6, 24, 3)
    # For one token, the second branch has 4 times the squared error. After pooling it has 4 / 64.
    module = CustomModule(
        lambda m, x: (m.shared(x[:, :1].expand_as(x)) + 2 * m.independent(x)).mean(1),
        shared=branch,
        independent=copy.deepcopy(branch),
    )
    batches = torch.randn(1024, 64, 6).split(64)
    shared, independent = prune_module(module, batches, max_parameters=160).blocks
    assert shared.after > independent.after


def test_corrected_curve_reaches_the_measured_loss():
    saliencies = np.array([8.0, 2.0, 1.0, 0.5, 0.0])
    np.testing.assert_allclose(correct_curve(saliencies, 2, 3.0), 3 * saliencies, rtol=0.01)
    overfitted_curve = correct_curve(np.array([8.0, 0.0, 0.0, 0.0, 0.0]), 2, 3.0)
    np.testing.assert_allclose(overfitted_curve[2:], [3, 0.75, 0])


def test_parameter_budget_is_allocated_to_more_salient_block(x):
    module = CustomModule(
        lambda m, x: 1e-3 * m.minor_branch(x) + m.major_branch(x),
        minor_branch=build_mlp(6, 24, 3),
        major_branch=build_mlp(6, 24, 3),
    )
    minor_block, major_block = prune_module(module, x, max_parameters=250).blocks
    assert minor_block.after < 8
    assert major_block.after > 16


def test_tolerance_bounds_output_change_without_targets(x):
    module = build_mlp(6, 30, 30, 3)
    parameter_counts = {}
    for tolerance in (0, 0.02, 0.1):
        result = prune_module(module, x, tolerance=tolerance)
        assert result.change <= tolerance
        assert result.error_rise is None
        assert compute_output_change(module, result.module, torch.randn(2000, 6)) <= 1.3 * tolerance
        parameter_counts[tolerance] = result.n_parameters
    assert parameter_counts[0] == count_parameters(module)
    assert parameter_counts[0.02] < parameter_counts[0]
    assert parameter_counts[0.1] < parameter_counts[0.02]
    assert prune_module(module, x).n_parameters == parameter_counts[0.02]


def test_tolerance_bounds_error_increase_with_targets(x):
    module = build_mlp(6, 30, 30, 1)
    noiseless_targets = compute_outputs(module, x)[:, 0]
    y = noiseless_targets + noiseless_targets.std() * torch.randn(len(x))

    def compute_rmse(model):
        return (compute_outputs(model, x)[:, 0] - y).square().mean().sqrt()

    result = prune_module(module, (x, y), tolerance=0.02)
    assert result.error_rise <= 0.02
    assert compute_rmse(result.module) < 1.03 * compute_rmse(module)
    assert result.n_parameters < prune_module(module, x, tolerance=0.02).n_parameters


@pytest.mark.parametrize(("output_count", "task"), [(1, "classification"), (4, "auto")])
def test_classifier_error_is_validation_log_loss(output_count, task, x):
    module = build_mlp(6, 30, output_count)
    module[2].weight.data *= 8
    validation_rows = slice(1024, 1280)

    def compute_class_logits(model):
        logits = compute_outputs(model, x)
        if output_count == 1:
            return torch.hstack([torch.zeros_like(logits), logits])
        return logits

    def compute_validation_loss(model):
        logits = compute_class_logits(model)
        return nn.functional.cross_entropy(logits[validation_rows], y[validation_rows])

    y = torch.distributions.Categorical(logits=compute_class_logits(module)).sample()
    result = prune_module(module, (x, y), keep=0.1, task=task)
    loss_ratio = compute_validation_loss(result.module) / compute_validation_loss(module)
    assert result.task == "classification"
    assert result.error_rise == pytest.approx(float(loss_ratio) - 1, abs=1e-4)


def test_retraining_is_reproducible_and_reduces_output_change(x):
    module = MODULE_FACTORIES["layer norm"]()
    rng_state = torch.get_rng_state()
    retrained = prune_module(module, x, keep=0.3, retrain=True, n_steps=300).module
    retrained_again = prune_module(module, x, keep=0.3, retrain=True, n_steps=300).module
    assert torch.equal(rng_state, torch.get_rng_state())
    assert torch.equal(compute_outputs(retrained, x), compute_outputs(retrained_again, x))
    compensated = prune_module(module, x, keep=0.3).module
    compensated_change = compute_output_change(module, compensated, x)
    assert compute_output_change(module, retrained, x) < 0.85 * compensated_change


def test_retraining_removes_more_parameters_within_tolerance(x):
    module = build_mlp(6, 30, 30, 3)
    retrained = prune_module(module, x, tolerance=0.05, retrain=True, n_steps=200)
    assert retrained.change <= 0.05
    assert retrained.n_parameters < prune_module(module, x, tolerance=0.05).n_parameters


def test_retraining_works_in_inference_mode(x):
    module = build_mlp(6, 24, 3)
    with torch.inference_mode():
        result = prune_module(module, x.clone(), keep=0.25, retrain=True, n_steps=100)
    assert result.change < prune_module(module, x, keep=0.25).change
