"""Tests of `prune_module` on Hugging Face models with random weights, and of ONNX export."""

__lazy_modules__ = ["onnxruntime"]

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch_modules import MODULE_FACTORIES, compute_outputs

from mlprune import prune_module

CONFIG_OPTIONS = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 50,
}
MODEL_FACTORIES = {
    "bert": lambda: transformers.BertForSequenceClassification(
        transformers.BertConfig(**CONFIG_OPTIONS, intermediate_size=64)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**CONFIG_OPTIONS)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**CONFIG_OPTIONS, intermediate_size=64)
    ),
    "distilbert": lambda: transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(**CONFIG_OPTIONS, hidden_dim=64)
    ),
}


def build_token_batch(padded_length):
    """Return 8 sequences of random length, with random token IDs in their padding."""
    input_ids = torch.randint(50, (8, padded_length))
    sequence_lengths = torch.randint(4, 20, (8, 1))
    attention_mask = (torch.arange(padded_length) < sequence_lengths).long()
    return {"input_ids": input_ids, "attention_mask": attention_mask}


@pytest.fixture
def batches():
    return [build_token_batch(padded_length) for padded_length in range(12, 22)]


@pytest.mark.parametrize("name", MODEL_FACTORIES)
@pytest.mark.parametrize(
    "options", [{"keep": 0.5}, {"tolerance": 0.3, "retrain": True, "n_steps": 3}]
)
def test_pruned_model_round_trips_through_save_pretrained(name, options, batches, tmp_path):
    model = MODEL_FACTORIES[name]().eval()
    original_config = model.config.to_dict()
    result = prune_module(model, batches, **options)
    assert model.config.to_dict() == original_config
    assert result.task == "classification"
    blocks = [block for block in result.blocks if block.kind == "units"]
    assert [block.before for block in blocks] == [64, 64]
    assert blocks[0].after == blocks[1].after
    assert blocks[0].after < 64
    result.module.save_pretrained(tmp_path)
    loaded_model = type(model).from_pretrained(tmp_path)
    assert loaded_model.num_parameters() == result.n_parameters
    actual_logits = loaded_model(**batches[0]).logits
    expected_logits = result.module(**batches[0]).logits
    assert torch.allclose(actual_logits, expected_logits, atol=1e-6)


def test_block_without_config_field_is_excluded(batches):
    result = prune_module(MODEL_FACTORIES["distilbert"](), batches, keep=0.5)
    assert result.diagnostics["pre_classifier"].code == "no_config_field"


def test_tied_head_is_reported_under_its_layer_name(batches):
    diagnostics = prune_module(MODEL_FACTORIES["gpt2"](), batches, keep=0.5).diagnostics
    assert diagnostics["lm_head"].code == "output_layer"
    assert "transformer.wte" not in diagnostics
    assert diagnostics["transformer.h.0.mlp.c_proj"].code == "residual_connection"


def test_width_configured_as_ratio_remains_integer_multiple(tmp_path):
    config = transformers.Dinov2Config(**CONFIG_OPTIONS, mlp_ratio=4, image_size=8, patch_size=2)
    result = prune_module(transformers.Dinov2Model(config), torch.randn(64, 3, 8, 8), keep=0.55)
    result.module.save_pretrained(tmp_path)
    loaded_model = transformers.AutoModel.from_pretrained(tmp_path)
    assert loaded_model.encoder.layer[1].mlp.fc1.out_features == 32


def test_masked_token_ids_do_not_affect_result(batches):
    model = MODEL_FACTORIES["gpt2"]()
    zero_padded_batches = [
        batch | {"input_ids": batch["input_ids"] * batch["attention_mask"]} for batch in batches
    ]
    expected_parameters = prune_module(model, batches, keep=0.5).module.parameters()
    actual_parameters = prune_module(model, zero_padded_batches, keep=0.5).module.parameters()
    for expected, actual in zip(expected_parameters, actual_parameters, strict=True):
        assert torch.allclose(expected, actual, atol=1e-5)


def test_pruned_module_exports_to_onnx(x, tmp_path):
    pruned = prune_module(MODULE_FACTORIES["layer norm"]().eval(), x, keep=0.5).module
    onnx_path = tmp_path / "pruned.onnx"
    torch.onnx.export(pruned, (x,), onnx_path, verbose=False)
    (onnx_outputs,) = onnxruntime.InferenceSession(onnx_path).run(None, {"x": x.numpy()})
    assert np.allclose(onnx_outputs, compute_outputs(pruned, x), atol=1e-4)
