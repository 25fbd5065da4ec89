"""Tests of sensitivity analysis by autograd, for modules that are not a chain of dense layers."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_modules import MODULE_FACTORIES, build_mlp

from mlprune import sensitivity


@pytest.mark.parametrize("name", ["residual", "layer norm"])
def test_measures_match_torch_func_jacobians(name, x):
    module = MODULE_FACTORIES[name]()
    jacobians = torch.func.vmap(torch.func.jacrev(module))(x).detach().numpy()
    result = sensitivity(module, x)
    assert np.allclose(result.msa, np.sqrt(np.square(jacobians).mean(0)), atol=1e-5)
    assert np.allclose(result.std, jacobians.std(0), atol=1e-5)
    assert np.allclose(result.max_abs, np.abs(jacobians).max(0), atol=1e-5)
    assert all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize("output_count", [1, 3])
@pytest.mark.parametrize("output", ["auto", "response"])
def test_autograd_matches_native_kernels(output_count, output, x):
    module = build_mlp(6, 8, output_count)
    options = {"task": "classification", "output": output}
    actual = sensitivity(module, x, forward=lambda module, batch: module(batch), **options)
    expected = sensitivity(module, x, **options)
    assert np.allclose(actual.scaled("mean"), expected.scaled("mean"), atol=1e-4)
    assert actual.input_names == expected.input_names
    assert actual.output == expected.output


def test_sensitivity_is_independent_of_input_container(x, tmp_path):
    module = MODULE_FACTORIES["residual"]()
    frame = pd.DataFrame(x.numpy(), columns=list("abcdef"))
    csv_path = tmp_path / "rows.csv"
    frame.to_csv(csv_path, index=False)
    loader = DataLoader(TensorDataset(x, x[:, 0]), batch_size=100)
    expected_msa = sensitivity(module, x).msa
    for rows in (x.tolist(), x.double().numpy(), loader, frame, csv_path):
        result = sensitivity(module, rows)
        assert np.allclose(result.msa, expected_msa, atol=1e-5)
    assert result.input_names == tuple("abcdef")


@pytest.mark.parametrize("is_single_tensor", [False, True])
def test_embedding_index_importance_is_comparable_to_numeric_inputs(is_single_tensor, x):
    """In a sum, each importance is that term's standard deviation over the output's."""
    embedding = nn.Embedding.from_pretrained(torch.tensor([[-2.0], [2.0]]))

    def forward(module, batch):
        if is_single_tensor:
            numbers = batch[:, :2]
            levels = batch[:, 2:].long()
        else:
            numbers, levels = batch.values()
        return numbers[:, :1] + module(levels[:, 0]) + 0 * module(levels[:, 1])

    # The levels are sorted, so that resampling within one batch would change nothing.
    levels = torch.randint(2, (len(x), 2)).sort(0).values
    if is_single_tensor:
        rows = torch.hstack([x[:, :2], levels])
        expected_name = "x2"
    else:
        rows = {"numbers": x[:, :2], "levels": levels}
        expected_name = "levels[0]"
    result = sensitivity(embedding, rows, forward=forward)
    assert np.allclose(result.importance(), np.array([1, 0, 2, 0]) / 5**0.5, atol=0.05)
    assert result.input_names[2] == expected_name


def test_invalid_arguments_raise_descriptive_errors(x):
    module = MODULE_FACTORIES["residual"]()
    with pytest.raises(ValueError, match="rejects batch 0"):
        sensitivity(module, x[:, :5])
    with pytest.raises(ValueError, match="Cannot import"):
        sensitivity(module, x, layer=1)
    with pytest.raises(ValueError, match="NaN"):
        sensitivity(module, x.log())
