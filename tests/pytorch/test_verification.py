"""Tests that `prune_module` measures what it returns, on modules with unusual forward passes."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch_modules import CustomModule, build_block, build_mlp, compute_outputs

from mlprune import prune_module
from mlprune.pytorch._batch_source import BatchSource
from mlprune.pytorch._distillation import distill_module
from mlprune.pytorch._objectives import select_objective
from mlprune.pytorch._runner import ModuleRunner

BERT_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}


def build_classifier(**options):
    config = transformers.BertConfig(**BERT_SIZES, intermediate_size=32, **options)
    return transformers.BertForSequenceClassification(config).eval()


@pytest.fixture
def batches():
    mask = (torch.arange(12) < torch.randint(3, 8, (16, 1))).long()
    return [{"input_ids": torch.randint(30, (16, 12)), "attention_mask": mask} for _ in range(8)]


@pytest.mark.parametrize("label_count", [1, 3])
def test_logits_of_binary_targets_are_scored_by_their_log_loss(label_count, x):
    module = build_mlp(6, 30, label_count)
    module[2].weight.data *= 20
    y = torch.bernoulli(compute_outputs(module, x).sigmoid())
    result = prune_module(module, (x, y), keep=0.1)
    losses = [
        F.binary_cross_entropy_with_logits(compute_outputs(model, x[1024:1280]), y[1024:1280])
        for model in (module, result.module)
    ]
    assert result.error_rise == pytest.approx(float(losses[1] / losses[0]) - 1, abs=1e-4)
    assert prune_module(module.append(nn.Sigmoid()), (x, y), keep=0.5).task == "regression"


def test_lone_sequence_is_validated_on_some_of_its_rows(x):
    module = build_mlp(6, 30, 6)
    result = prune_module(module, [x[None]], tolerance=0.1)
    assert 0 < result.change <= 0.1
    assert (result.module(x) - module(x)).std() < 0.15 * module(x).std()
    pooled_module = build_block(lambda m, x: m.down(m.up(x).relu()).mean(1))
    with pytest.raises(ValueError, match="too few samples"):
        prune_module(pooled_module, [x[None]])


def test_padding_mask_does_not_apply_to_as_many_classes_as_positions(batches):
    assert prune_module(build_classifier(num_labels=12), batches, keep=0.5).task == "classification"


def test_wrapper_receives_the_keys_that_its_submodules_declare(batches):
    config = peft.LoraConfig(r=2, target_modules=["query"], task_type="SEQ_CLS")
    model = peft.get_peft_model(build_classifier(), config)
    received_segments = []
    model.get_base_model().bert.embeddings.register_forward_pre_hook(
        lambda _, args, kwargs: received_segments.append(kwargs["token_type_ids"]), with_kwargs=True
    )
    extras = {"token_type_ids": torch.ones(16, 12, dtype=torch.long), "text": ["unused"]}
    prune_module(model, [batch | extras for batch in batches], keep=0.5)
    assert all(segments is not None for segments in received_segments)


def test_forward_reads_the_attributes_of_a_batch_encoding(batches):
    encodings = map(transformers.BatchEncoding, batches)
    options = {"keep": 0.5, "forward": lambda module, batch: module(batch.input_ids).logits}
    assert prune_module(build_classifier(), encodings, **options).blocks[0].after == 16


def test_config_is_updated_if_the_constructor_has_more_arguments(batches):
    class Tagger(transformers.BertPreTrainedModel):
        def __init__(self, config, tag_count):
            super().__init__(config)
            self.bert = transformers.BertModel(config)
            self.head = nn.Linear(16, tag_count)
            self.post_init()

        def forward(self, input_ids):
            return self.head(self.bert(input_ids).last_hidden_state)

    pruned = prune_module(Tagger(build_classifier().config, 3), batches, keep=0.5).module
    assert pruned.config.intermediate_size == 16


def test_one_ratio_in_the_config_sets_blocks_of_different_widths():
    config = transformers.SwinConfig(
        image_size=16, patch_size=4, embed_dim=8, depths=[1, 1], num_heads=[2, 2], window_size=2
    )
    model = transformers.SwinModel(config)
    result = prune_module(model, torch.randn(32, 3, 16, 16), keep=0.5)
    assert [block.after for block in result.blocks] == [16, 32]
    assert result.module.config.mlp_ratio == 2
    with pytest.raises(ValueError, match=r"keep=0\.9 removes nothing"):
        prune_module(model, torch.randn(32, 3, 16, 16), keep=0.9)


def test_block_that_a_training_only_layer_reads_is_not_pruned(x):
    def forward(module, x):
        hidden = module.up(module.first(x)).relu()
        return module.down(hidden) + (module.auxiliary(hidden) if module.training else 0)

    module = build_block(forward, first=build_mlp(6, 24, 6), auxiliary=nn.Linear(24, 6))
    result = prune_module(module, x, keep=0.5)
    assert result.diagnostics["up"].code == "training_mode_consumer"
    assert result.module.train()(x).shape == x.shape


def test_sampling_module_is_compared_under_the_same_noise(x):
    module = CustomModule(
        lambda m, x: m.decoder(x + torch.randn_like(x)), decoder=build_mlp(6, 30, 6)
    )
    result = prune_module(module, x, tolerance=0.1)
    assert result.blocks[0].after < 30
    assert result.change <= 0.1


def test_hook_that_writes_to_the_original_is_rejected(x):
    module = CustomModule(None, backbone=build_mlp(6, 24, 6), head=build_mlp(6, 24, 2))
    module.features = {}
    module.backbone.register_forward_hook(lambda *call: module.features.update(last=call[2]))

    def forward(module, batch):
        module.backbone(batch)
        return module.head(module.features["last"])

    with torch.no_grad():
        forward(module, x[:256])
    with pytest.raises(ValueError, match="A copy of the module has other outputs"):
        prune_module(module, x, keep=0.5, forward=forward)
    assert module.training


def test_rounding_under_autocast_excludes_no_block(x):
    def run_with_autocast(module, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return module(batch).float()

    module = build_mlp(6, 96, 96, 96, 3)
    assert len(prune_module(module, x, keep=0.5, forward=run_with_autocast).blocks) == 3


def test_retraining_in_float16_stays_finite_without_a_gradient(x):
    """A module on a GPU is not converted to float32, as one on a CPU is."""
    teacher = build_mlp(6, 24, 3).half()
    student = build_mlp(6, 12, 3).half()
    student[0].bias.data[0] = -100  # This unit is never active.
    runner = ModuleRunner.from_module(teacher, None)
    source = BatchSource(runner, x[:256].split(32), range(8))
    with torch.no_grad():
        objective = select_objective(teacher, source, "auto")
        names = {name for name, _ in student.named_parameters()}
        trained = distill_module(
            teacher.requires_grad_(False), student, names, source, objective, 50
        )
    errors = [(model(x.half()) - teacher(x.half())).float().std() for model in (student, trained)]
    assert errors[1] < 0.8 * errors[0]
