"""Tests of block detection and of weight compensation in `prune_module`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_modules import (
    MODULE_FACTORIES,
    UNNORMALIZED_FACTORIES,
    CustomModule,
    build_block,
    build_mlp,
    compute_output_change,
    compute_outputs,
    count_parameters,
)

from mlprune import prune_module


def get_data_pointers(module):
    return {parameter.data_ptr() for parameter in module.parameters()}


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_block_is_pruned_in_independent_copy(name, x):
    module = MODULE_FACTORIES[name]()
    original_state = copy.deepcopy(module.state_dict())
    result = prune_module(module, x, keep=0.75)
    assert module.training
    assert result.module.training
    for key, tensor in module.state_dict().items():
        assert torch.equal(original_state[key], tensor)
    assert type(result.module) is type(module)
    assert list(result.module.state_dict()) == list(original_state)
    assert [(block.before, block.after) for block in result.blocks] == [(24, 18)]
    assert result.n_parameters_before == count_parameters(module)
    assert result.n_parameters == count_parameters(result.module)
    assert get_data_pointers(module).isdisjoint(get_data_pointers(result.module))
    for layer in result.module.modules():
        if isinstance(layer, nn.Linear):
            assert layer.weight.shape == (layer.out_features, layer.in_features)
    output_change = compute_output_change(module, result.module, torch.randn(2048, 6))
    assert output_change < 0.35
    assert result.change == pytest.approx(output_change, rel=0.3)


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_keeping_all_units_reproduces_outputs_exactly(name, x):
    module = MODULE_FACTORIES[name]()
    result = prune_module(module, x, keep=1)
    assert torch.equal(compute_outputs(result.module, x), compute_outputs(module, x))
    assert result.change == 0


@pytest.mark.parametrize("name", sorted(set(UNNORMALIZED_FACTORIES) - {"matmul", "encoder"}))
def test_duplicate_units_are_removed_without_output_change(name, x):
    module = MODULE_FACTORIES[name]()
    for key, tensor in module.state_dict().items():
        if key.startswith(("up", "gate", "norm", "activation")) and tensor.ndim > 0:
            tensor[1::2] = tensor[::2]
    result = prune_module(module, x, keep=0.5)
    assert compute_output_change(module, result.module, x) < 1e-3


def test_compensation_matches_least_squares_fit(x):
    """With a linear head of one column, all rows have equal weight."""
    module = build_mlp(6, 24, 1)
    result = prune_module(module, x, keep=0.25)
    kept_activations = compute_outputs(module[:2], x)[:, result.blocks[0].kept]
    design_matrix = np.c_[kept_activations, np.ones(len(x))]
    targets = compute_outputs(module, x).numpy()
    coefficients = np.linalg.lstsq(design_matrix, targets)[0]
    optimal_mse = np.square(design_matrix @ coefficients - targets).mean()
    pruned_mse = np.square(compute_outputs(result.module, x).numpy() - targets).mean()
    assert pruned_mse < 1.03 * optimal_mse


def test_units_that_feed_only_discarded_outputs_are_removed_first(x):
    """Layer-wise least squares would keep them, since their weights are the largest."""
    module = build_block(lambda m, x: m.down(m.up(x).relu())[:, :3])
    module.down.weight.data[:3, :12] = 0
    module.down.weight.data[3:, :12] *= 100
    result = prune_module(module, x, keep=0.5)
    assert list(result.blocks[0].kept) == list(range(12, 24))


def test_layer_norm_rebalancing_reduces_output_change(x, monkeypatch):
    module = MODULE_FACTORIES["layer norm"]()
    rebalanced = prune_module(module, x, keep=0.5)
    monkeypatch.setattr("mlprune.pytorch._compensation.rebalance_normalization", lambda *_: {})
    unbalanced = prune_module(module, x, keep=0.5)
    assert rebalanced.module.norm.normalized_shape == (12,)
    assert rebalanced.change < 0.9 * unbalanced.change


def test_consecutive_blocks_are_all_pruned(x):
    module = build_mlp(6, 24, 20, 16, 3)
    result = prune_module(module, x, keep=0.5)
    assert result.to_dict() == {
        "made by": ["0", "2", "4"],
        "read by": ["2", "4", "6"],
        "kind": ["units"] * 3,
        "before": [24, 20, 16],
        "after": [12, 10, 8],
    }
    assert compute_output_change(module, result.module, x) < 0.15


def test_two_blocks_with_shared_consumer_are_pruned(x):
    def forward(module, x):
        normalized_hidden = module.norm(module.branch(x)).tanh()
        return module.down(torch.cat([normalized_hidden, x, module.up(x).tanh()], -1))

    module = build_block(forward, down_width=50, branch=nn.Linear(6, 20), norm=nn.LayerNorm(20))
    result = prune_module(module, x, keep=0.75)
    assert result.module.down.in_features == 15 + 6 + 18
    assert compute_output_change(module, result.module, x) < 0.15


def add_first_hidden_unit(module, x):
    hidden = module.up(x).relu()
    return module.down(hidden) + hidden[:, :1]


def divide_by_hidden_width(module, x):
    hidden = module.up(x).relu()
    return module.down(hidden) / hidden.shape[1]


def return_hidden_units(module, x):
    hidden = module.up(x).relu()
    return module.down(hidden), hidden


@pytest.mark.parametrize(
    ("forward", "expected_reason"),
    [
        (lambda m, x: m.down(m.up(x).softmax(-1)), "softmax"),
        (lambda m, x: m.down(m.up(x).relu() + x.repeat(1, 4)), "residual_connection"),
        (lambda m, x: m.down(m.up(x).view(-1, 24).relu()), "hard_coded_width"),
        (lambda m, x: m.down(m.up(x).relu().flip(1)), "flip"),
        (lambda m, x: m.down(m.up(x).view(len(x), 4, -1).relu().flatten(1)), "split_into_heads"),
        (add_first_hidden_unit, "indexed_units"),
        (divide_by_hidden_width, "hard_coded_width"),
        (lambda m, x: m.down(F.normalize(m.up(x))), "norm"),
        (return_hidden_units, "output_layer"),
        (lambda m, x: m.down(m.up(x).relu()).detach() + x, "no_gradient"),
    ],
)
def test_unprunable_layer_is_excluded_with_reason(forward, expected_reason, x):
    module = CustomModule(
        lambda m, x: m.unprunable(m.prunable(x)),
        prunable=build_mlp(6, 24, 6),
        unprunable=build_block(forward),
    )
    result = prune_module(module, x, keep=0.5)
    diagnostic = result.diagnostics["unprunable.up"]
    if diagnostic.code == "unsupported_operation":
        assert expected_reason in diagnostic.values["operation"]
    else:
        assert diagnostic.code == expected_reason
    assert result.left_alone["unprunable.up"] in repr(result)
    assert result.module.prunable[0].out_features == 12
    assert result.module.unprunable.up.out_features == 24


def test_layer_that_is_never_called_is_excluded(x):
    module = build_block(lambda m, x: m.down(m.up(x).relu()), unused=nn.Linear(3, 3))
    result = prune_module(module, x, keep=0.5)
    assert result.diagnostics["unused"].code == "layer_not_run"


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_pruned_module_preserves_dtype_mode_and_requires_grad(dtype, x):
    module = build_mlp(6, 24, 3).to(dtype).eval()
    module[0].requires_grad_(False)
    pruned = prune_module(module, x.to(dtype), keep=0.5, retrain=True, n_steps=5).module
    for parameter, original in zip(pruned.parameters(), module.parameters(), strict=True):
        assert parameter.dtype == dtype
        assert parameter.requires_grad == original.requires_grad
        assert parameter.grad is None
    assert not pruned.training
    assert compute_output_change(module.float(), pruned.float(), x) < 0.15
