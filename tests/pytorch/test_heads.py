"""Tests of head pruning, of FLOP budgets and of `load_module`, on tiny random transformers."""

__lazy_modules__ = ["onnxruntime"]

import os

import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_modules import MODULE_FACTORIES, build_mlp, compute_outputs

from mlprune import load_module, prune_module
from mlprune.pytorch import _calibration

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 30}
MODEL_FACTORIES = {
    "bert": lambda **options: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, intermediate_size=48, **options)
    ),
    "gpt2": lambda **options: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**SIZES, **options)
    ),
    "neox": lambda **options: transformers.GPTNeoXForCausalLM(
        transformers.GPTNeoXConfig(**SIZES, intermediate_size=48, **options)
    ),
    "llama": lambda **options: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=48, num_key_value_heads=2, **options)
    ),
}


class Attention(nn.Module):
    """Fused attention that states its head count, as in timm."""

    def __init__(self, head_count=4, head_size=3):
        super().__init__()
        self.num_heads = head_count
        self.qkv = nn.Linear(6, 3 * head_count * head_size)
        self.projection = nn.Linear(head_count * head_size, 6)

    def forward(self, x):
        projections = self.qkv(x).reshape(*x.shape[:2], 3, self.num_heads, -1)
        queries, keys, values = projections.permute(2, 0, 3, 1, 4)
        mixed_values = (queries @ keys.mT).softmax(-1) @ values
        return self.projection(mixed_values.transpose(1, 2).flatten(2))


@pytest.fixture
def batches():
    return [{"input_ids": torch.randint(30, (4, 10 + index % 2))} for index in range(8)]


def count_flops(module, batches):
    with FlopCounterMode(display=False) as counter:
        for batch in batches:
            module(**batch)
    counts = counter.get_flop_counts()["Global"]
    return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)


def list_head_blocks(result):
    return [block for block in result.blocks if block.kind == "heads"]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_result_meets_the_budget_reloads_and_generates(name, implementation, batches, tmp_path):
    model = MODEL_FACTORIES[name](attn_implementation=implementation).eval()
    result = prune_module(model, batches, max_flops=0.42, follow_config=False)
    head_count = 2 if name == "llama" else 4
    assert [block.before for block in list_head_blocks(result)] == [head_count] * 2
    assert any(block.after < head_count for block in list_head_blocks(result))
    assert result.flops_before == count_flops(model, batches)
    assert result.flops == count_flops(result.module, batches)
    assert 0.33 < result.flops / result.flops_before <= 0.42

    expected_logits = result.module(**batches[0]).logits
    result.module.save_pretrained(tmp_path, save_original_format=False)
    for weights in (result.module.state_dict(), tmp_path / "model.safetensors"):
        fresh_model = MODEL_FACTORIES[name](attn_implementation=implementation).eval()
        assert torch.equal(load_module(fresh_model, weights)(**batches[0]).logits, expected_logits)
    if name != "bert":
        options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, **batches[0]}
        cached_tokens = result.module.generate(use_cache=True, **options)
        assert torch.equal(cached_tokens, result.module.generate(use_cache=False, **options))


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_default_result_survives_from_pretrained(name, batches, tmp_path):
    model = MODEL_FACTORIES[name]().eval()
    result = prune_module(model, batches, max_flops=0.45 if name == "llama" else 0.7)
    # Only Llama's config states the size of a head.
    assert [block.after for block in list_head_blocks(result)] == [1, 1] * (name == "llama")
    assert result.flops_without_config <= 1.05 * result.flops
    result.module.save_pretrained(tmp_path)
    loaded_logits = type(model).from_pretrained(tmp_path)(**batches[0]).logits
    assert torch.allclose(loaded_logits, result.module(**batches[0]).logits, atol=1e-6)


def test_duplicate_and_unused_heads_are_removed_without_output_change():
    module = Attention()
    for tensor in module.qkv.parameters():
        heads = tensor.data.unflatten(0, (3, 4, 3))
        heads[:, 2] = heads[:, 0]
    module.projection.weight.data[:, 3:6] = 0
    x = torch.randn(64, 8, 6)
    result = prune_module(module, x, tolerance=0.002)
    assert result.blocks[0].kept.tolist() in ([0, 3], [2, 3])
    assert result.module.num_heads == 2
    assert torch.allclose(result.module(x), module(x), atol=1e-3)


def test_keep_removes_no_heads(batches):
    result = prune_module(MODEL_FACTORIES["llama"](), batches, keep=0.5, follow_config=False)
    assert [(block.kind, block.after) for block in result.blocks] == [("units", 24)] * 2


def test_heads_that_share_a_position_bias_are_not_pruned(batches):
    config = transformers.T5Config(d_model=24, d_kv=6, d_ff=48, num_layers=2, num_heads=4)
    config.vocab_size = 30
    result = prune_module(
        transformers.T5EncoderModel(config), batches, max_flops=0.7, follow_config=False
    )
    assert [block.kind for block in result.blocks] == ["units"] * 2


def test_excluded_layers_keep_their_weights_even_in_retraining(batches):
    model = MODEL_FACTORIES["gpt2"]()
    options = {"max_flops": 0.8, "follow_config": False, "retrain": True, "n_steps": 5}
    result = prune_module(model, batches, exclude=["transformer.h.0", "*.1.attn*"], **options)
    assert [block.makers for block in result.blocks] == [("transformer.h.1.mlp.c_fc",)]
    assert result.diagnostics["transformer.h.0.mlp.c_fc"].code == "excluded_layer"
    torch.testing.assert_close(
        result.module.transformer.h[0].state_dict(),
        model.transformer.h[0].state_dict(),
        rtol=0,
        atol=0,
    )
    with pytest.raises(ValueError, match=r"'h\.0', which matches no layer"):
        prune_module(model, batches, exclude="h.0")
    with pytest.raises(ValueError, match=r"max_flops=0\.2 cannot be met.*follow_config=False"):
        prune_module(model, batches, max_flops=0.2)


def test_one_block_for_each_pass_gives_the_same_result(x, monkeypatch):
    """With one output, the signs of the cotangents do not affect the statistics."""
    module = build_mlp(6, 24, 20, 1)
    expected = prune_module(module, x, max_flops=0.4)
    monkeypatch.setattr(_calibration, "_MAX_BYTES_PER_PASS", 1)
    block_counts = []
    collect_statistics = _calibration.collect_statistics

    def record_pass(module, blocks, *arguments):
        block_counts.append(len(blocks))
        return collect_statistics(module, blocks, *arguments)

    monkeypatch.setattr(_calibration, "collect_statistics", record_pass)
    actual = prune_module(module, x, max_flops=0.4)
    assert block_counts == [1, 1]
    torch.testing.assert_close(actual.module.state_dict(), expected.module.state_dict())


def test_pruned_heads_export_to_onnx(tmp_path):
    x = torch.randn(64, 8, 6)
    pruned = prune_module(Attention().eval(), x, max_flops=0.5).module
    torch.onnx.export(pruned, (x,), tmp_path / "m.onnx", verbose=False)
    (outputs,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})
    assert torch.allclose(torch.tensor(outputs), pruned(x), atol=1e-5)


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_load_module_restores_every_kind_of_block(name, x, tmp_path):
    pruned = prune_module(MODULE_FACTORIES[name](), x, keep=0.5).module
    torch.save(pruned.state_dict(), tmp_path / "weights.pt")
    loaded = load_module(MODULE_FACTORIES[name](), tmp_path / "weights.pt")
    assert repr(loaded) == repr(pruned)
    assert torch.equal(compute_outputs(loaded, x), compute_outputs(pruned, x))


def test_load_module_rejects_other_weights_and_pickled_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save(DirectoryCreator(), tmp_path / "code.pt")
    module = build_mlp(6, 24, 3)
    for weights, message in [
        (tmp_path / "code.pt", "pickled module is not loaded"),
        (build_mlp(6, 12, 12, 3).state_dict(), "2 unexpected"),
        (build_mlp(6, 12, 4).state_dict(), r"shape \(4, 12\) for 2.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_module(module, weights)
    assert module[0].weight.shape == (24, 6)
    assert not (tmp_path / "created").exists()
