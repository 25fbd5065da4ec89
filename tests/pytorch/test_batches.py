"""Tests of the batch formats that `prune_module` accepts, of padding, and of input validation."""

import weakref

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_modules import build_block, build_mlp, compute_outputs

from mlprune import prune_module

BATCH_CONVERTERS = {
    "array": lambda x: x.double().numpy(),
    "list": lambda x: list(x.split(256)),
    "tuple": lambda x: x.split(256),
    "generator": lambda x: (batch for batch in x.split(256)),
    "pairs": lambda x: [(batch, batch[:, :3]) for batch in x.split(256)],
    "single pair": lambda x: (x, x[:, :3]),
    "dicts": lambda x: [{"input": batch, "id": ["text"]} for batch in x.split(256)],
    "dataset": TensorDataset,
    "loader": lambda x: DataLoader(TensorDataset(x, x[:, 0]), batch_size=256),
}


@pytest.mark.parametrize("batch_format", BATCH_CONVERTERS)
def test_pruned_module_is_independent_of_batch_format(batch_format, x):
    module = build_mlp(6, 24, 3)
    batches = BATCH_CONVERTERS[batch_format](x)
    expected = prune_module(module, x, keep=0.5).module
    actual = prune_module(module, batches, keep=0.5).module
    assert torch.allclose(compute_outputs(actual, x), compute_outputs(expected, x), atol=1e-5)


def test_tuple_batch_is_split_into_arguments_and_targets(x):
    class TabularModule(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(5, 2)
            self.mlp = build_mlp(8, 24, 1)

        def forward(self, numbers, levels):
            return self.mlp(torch.hstack([numbers, self.embedding(levels)]))[:, 0]

    module = TabularModule()
    levels = torch.randint(5, (len(x),))
    targets = x[:, 0]
    result = prune_module(module, (x, levels, targets), keep=0.5)
    assert result.blocks[0].after == 12
    assert abs(result.error_rise) < 0.05


def test_forward_selects_outputs_to_preserve(x):
    module = build_mlp(6, 24, 3)

    def select_first_output(module, batch):
        return module(batch)[:, 0]

    def compute_first_output_error(pruned):
        return (compute_outputs(pruned, x) - compute_outputs(module, x))[:, 0].std()

    pruned_for_first = prune_module(module, x, keep=0.1, forward=select_first_output).module
    pruned_for_all = prune_module(module, x, keep=0.1).module
    assert compute_first_output_error(pruned_for_first) < compute_first_output_error(pruned_for_all)


@pytest.mark.parametrize("has_attention_mask", [True, False])
def test_padding_values_do_not_affect_result(has_attention_mask, x):
    """Padding is identified by the batch's mask, or else by its zero gradient."""
    module = build_mlp(6, 24, 3)
    is_token = (torch.arange(8) < 5).expand(256, 8)

    def sum_token_outputs(module, batch):
        sequences, mask = batch
        return (module(sequences) * mask[..., None]).sum(1)

    def prune_with_padding(padding_values):
        padded = torch.where(is_token[..., None], x.reshape(256, 8, 6), padding_values)
        pairs = list(zip(padded.split(16), is_token.split(16), strict=True))
        if has_attention_mask:
            batches = [{"input": sequences, "attention_mask": mask} for sequences, mask in pairs]
            return prune_module(module, batches, keep=0.25)
        return prune_module(module, pairs, keep=0.25, forward=sum_token_outputs)

    zero_padded = prune_with_padding(0)
    noise_padded = prune_with_padding(30 * torch.randn(256, 8, 6))
    assert torch.allclose(
        compute_outputs(zero_padded.module, x), compute_outputs(noise_padded.module, x), atol=1e-5
    )
    assert zero_padded.change == pytest.approx(noise_padded.change, rel=1e-3)


def test_generator_batches_are_not_retained_in_memory():
    batch_references = []
    live_batch_counts = []

    def generate_batches():
        for _ in range(30):
            batch = torch.randn(20, 6)
            batch_references.append(weakref.ref(batch))
            yield batch

    def forward(module, batch):
        batch_references.append(weakref.ref(batch))
        live_references = [reference for reference in batch_references if reference() is not None]
        live_batch_counts.append(len(live_references))
        return module(batch)

    prune_module(build_mlp(6, 24, 3), generate_batches(), keep=0.5, forward=forward)
    assert max(live_batch_counts) <= 4


def test_single_small_batch_is_sufficient():
    result = prune_module(build_mlp(6, 8, 3), [torch.randn(40, 6)], keep=0.75)
    assert 0 < result.change < 0.5


def test_verbose_prints_progress(x, capsys, monkeypatch):
    monkeypatch.setattr("mlprune._utils._progress._SECONDS_BETWEEN_LINES", 0)
    prune_module(build_mlp(6, 24, 3), x, keep=0.5, verbose=True)
    assert "Calibrating: 7 batches" in capsys.readouterr().err


def test_compiled_module_is_unwrapped(x):
    module = torch.compile(build_mlp(6, 24, 3), backend="eager")
    assert type(prune_module(module, x, keep=0.5).module) is nn.Sequential


@pytest.mark.parametrize("row_index", [0, 700, 1100, 2047])
def test_nan_is_rejected_in_any_batch(row_index, x):
    x[row_index, 2] = torch.nan
    with pytest.raises(ValueError, match=f"Batch {row_index // 256} has NaN"):
        prune_module(build_mlp(6, 24, 3), x, keep=0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": nn.Linear(6, 3)}, "nothing to prune.\n- weight: its units are the module's"),
        ({"module": nn.Tanh()}, "nothing to prune"),
        ({"module": build_mlp(5, 24, 3)}, "rejects batch 0 .*cannot be multiplied"),
        ({"batches": [torch.randn(99, 6), torch.randn(9, 5)]}, "rejects batch 1"),
        ({"batches": torch.randn(20, 6)}, "Too few rows: 0 has 24 units"),
        ({"batches": []}, "no batches"),
        ({"batches": pd.DataFrame({"a": [1]})}, "not a DataFrame"),
        ({"keep": 0}, "keep must be"),
        ({"keep": 0.5, "tolerance": 0.1}, "only one"),
        ({"max_parameters": 5}, "minimum width, the module has 13"),
        ({"forward": lambda module, batch: module(batch).argmax(1)}, "no rows of floating-point"),
        ({"module": build_block(lambda m, x: m.down(nn.functional.dropout(m.up(x))))}, "random"),
        (
            {"module": build_block(lambda m, x: m.down(m.up(x).log()))},
            "returns NaN or infinity on batch 0",
        ),
        (
            {"module": build_mlp(6, 24, 3).append(nn.Softmax(1)), "task": "classification"},
            "probabilities",
        ),
        ({"module": "model.pt"}, "must be a torch.nn.Module"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(arguments, message, x):
    valid_arguments = {"module": build_mlp(6, 24, 3), "batches": x}
    with pytest.raises((ValueError, TypeError), match=message):
        prune_module(**valid_arguments | arguments)
