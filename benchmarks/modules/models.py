"""Load or train the models to prune, each with its calibration batches and its test loss."""

import gzip
import io
import math
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import nn

import mlprune
from benchmarks.datasets import Dataset, read_index
from mlprune.interop import isolate_torch_state
from mlprune.pytorch._pruner import ModulePruner

CALIBRATION_TOKEN_COUNT = 20_000
TEST_TOKEN_COUNT = 10_000
_MIN_PARAGRAPH_LENGTH = 80
_MAX_PARAGRAPH_COUNT = 400
_SEQUENCE_LENGTH = 128
_SEQUENCES_PER_BATCH = 4
_SENTENCES_PER_BATCH = 16
_CALIBRATION_SENTENCE_COUNT = 768
_IMAGES_PER_BATCH = 4
_CALIBRATION_IMAGE_COUNT = 256
_TABULAR_BATCH_SIZE = 256
_EPOCH_COUNT = 30
_MAX_LEARNING_RATE = 2e-3

TextBatch = dict[str, torch.Tensor]
TabularBatch = tuple[torch.Tensor, torch.Tensor]
BatchFunction = Callable[[nn.Module, Any], torch.Tensor]


@dataclass(frozen=True)
class BenchmarkModel:
    """A trained module, with what is needed to prune it and to evaluate the result.

    `compute_batch_loss(module, batch)` is the function that Taylor pruning differentiates.
    `compute_test_loss(module)` evaluates on data that is not in `batches`. `forward` and `task`
    are passed to `prune_module`. A classifier also has `compute_test_accuracy(module)`.
    """

    module: nn.Module
    batches: Sequence[TextBatch | TabularBatch]
    compute_batch_loss: BatchFunction
    compute_test_loss: Callable[[nn.Module], float]
    forward: BatchFunction | None = None
    task: Literal["auto", "regression", "classification"] = "auto"
    compute_test_accuracy: Callable[[nn.Module], float] | None = None

    @property
    def is_tabular(self) -> bool:
        return isinstance(self.batches[0], tuple)

    def prune(self, **options: Any) -> mlprune.ModuleResult:
        """Call `prune_module` with `options`."""
        return mlprune.prune_module(
            self.module, self.batches, forward=self.forward, task=self.task, **options
        )

    @contextmanager
    def open_pruner(self, includes_heads: bool) -> Iterator[ModulePruner]:
        """Yield a pruner that follows no config, and calibrates once for all its results."""
        with isolate_torch_state(), tempfile.TemporaryFile() as moments_file:
            yield ModulePruner(
                self.module,
                self.batches,
                moments_file,
                includes_heads=includes_heads,
                follow_config=False,
                forward=self.forward,
                task=self.task,
            )

    def prune_to_fractions(self, keep_fractions: Sequence[float]) -> list[mlprune.ModuleResult]:
        """Return `prune(keep=fraction)` for each fraction."""
        with self.open_pruner(includes_heads=False) as pruner:
            return [pruner.prune_to_fraction(fraction) for fraction in keep_fractions]

    def run_first_batch(self, module: nn.Module) -> object:
        """Run the forward pass of `module` on the first batch."""
        batch = self.batches[0]
        return module(**batch) if isinstance(batch, dict) else module(batch[0])


@torch.no_grad()
def _compute_mean_loss(
    compute_batch_loss: BatchFunction,
    batches: Sequence[TextBatch | TabularBatch],
    module: nn.Module,
) -> float:
    return float(np.mean([float(compute_batch_loss(module, batch)) for batch in batches]))


def _read_paragraphs(data_directory: Path, split: str) -> list[str]:
    """Return the paragraphs of a WikiText-2 split, detokenized and shuffled."""
    path = data_directory / f"text/wikitext2_{split}.txt.gz"
    text = gzip.decompress(path.read_bytes()).decode()
    for punctuation in "-.,":
        text = text.replace(f" @{punctuation}@ ", punctuation)
    paragraphs = [line.strip() for line in text.splitlines() if len(line) > _MIN_PARAGRAPH_LENGTH]
    return [paragraphs[index] for index in np.random.default_rng(0).permutation(len(paragraphs))]


def load_language_model(model_id: str, data_directory: Path) -> BenchmarkModel:
    """Load a causal language model, whose loss is the next-token cross-entropy."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_id)
    module = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32).eval()
    module.config.use_cache = False  # Torch-Pruning cannot trace the key-value cache.

    def make_batches(split: str, max_token_count: int) -> list[TextBatch]:
        tokens = []
        for paragraph in _read_paragraphs(data_directory, split)[:_MAX_PARAGRAPH_COUNT]:
            tokens += tokenizer(paragraph).input_ids
        tokens_per_batch = _SEQUENCES_PER_BATCH * _SEQUENCE_LENGTH
        token_count = max_token_count // tokens_per_batch * tokens_per_batch
        batches = torch.tensor(tokens[:token_count])
        batches = batches.reshape(-1, _SEQUENCES_PER_BATCH, _SEQUENCE_LENGTH)
        return [{"input_ids": input_ids} for input_ids in batches]

    def compute_batch_loss(module: nn.Module, batch: TextBatch) -> torch.Tensor:
        return module(**batch, labels=batch["input_ids"]).loss

    test_batches = make_batches("test", TEST_TOKEN_COUNT)
    return BenchmarkModel(
        module=module,
        batches=make_batches("valid", CALIBRATION_TOKEN_COUNT),
        compute_batch_loss=compute_batch_loss,
        compute_test_loss=partial(_compute_mean_loss, compute_batch_loss, test_batches),
    )


def embed_sentences(module: nn.Module, batch: TextBatch) -> torch.Tensor:
    """Return mean-pooled, L2-normalized embeddings, as Sentence Transformers computes them."""
    token_embeddings = module(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return nn.functional.normalize(token_embeddings.sum(1), dim=1)


def load_sentence_model(model_id: str, data_directory: Path) -> BenchmarkModel:
    """Load a sentence encoder, whose loss is the cosine distance from the unpruned embedding."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_id)
    module = AutoModel.from_pretrained(model_id).eval()

    def make_batches(split: str, min_token_count: int) -> list[TextBatch]:
        paragraphs = _read_paragraphs(data_directory, split)
        sentences = [paragraph.split(" . ")[0] for paragraph in paragraphs]
        batches: list[TextBatch] = []
        token_count = 0
        while token_count < min_token_count:
            start = _SENTENCES_PER_BATCH * len(batches)
            batch = tokenizer(
                sentences[start : start + _SENTENCES_PER_BATCH],
                padding=True,
                truncation=True,
                max_length=64,
                return_tensors="pt",
            )
            batches.append(dict(batch))
            token_count += int(batch["attention_mask"].sum())
        return batches

    test_batches = make_batches("test", TEST_TOKEN_COUNT)

    @torch.no_grad()
    def embed_test_sentences(module: nn.Module) -> torch.Tensor:
        return torch.cat([embed_sentences(module, batch) for batch in test_batches])

    reference_embeddings = embed_test_sentences(module)

    def compute_test_loss(module: nn.Module) -> float:
        cosine_similarities = (embed_test_sentences(module) * reference_embeddings).sum(1)
        return float(1 - cosine_similarities.mean())

    def compute_batch_loss(module: nn.Module, batch: TextBatch) -> torch.Tensor:
        # The test loss has zero gradient at the unpruned module, so Taylor pruning differentiates
        # a random projection of the embeddings.
        embeddings = embed_sentences(module, batch)
        return (embeddings * torch.randn_like(embeddings)).sum()

    return BenchmarkModel(
        module=module,
        batches=make_batches("valid", CALIBRATION_TOKEN_COUNT),
        compute_batch_loss=compute_batch_loss,
        compute_test_loss=compute_test_loss,
        forward=embed_sentences,
    )


def _create_classifier(
    module: nn.Module,
    calibration_batches: Sequence[tuple[TextBatch, torch.Tensor]],
    test_batches: Sequence[tuple[TextBatch, torch.Tensor]],
) -> BenchmarkModel:
    """Wrap a Hugging Face classifier. Of the calibration labels, only Taylor pruning sees any."""
    labels_by_id = {id(batch): labels for batch, labels in calibration_batches}
    test_labels = torch.cat([labels for _, labels in test_batches])

    def compute_batch_loss(module: nn.Module, batch: TextBatch) -> torch.Tensor:
        return nn.functional.cross_entropy(module(**batch).logits, labels_by_id[id(batch)])

    @lru_cache(1)
    @torch.no_grad()
    def compute_test_logits(module: nn.Module) -> torch.Tensor:
        return torch.cat([module(**batch).logits for batch, _ in test_batches])

    def compute_test_loss(module: nn.Module) -> float:
        return float(nn.functional.cross_entropy(compute_test_logits(module), test_labels))

    def compute_test_accuracy(module: nn.Module) -> float:
        return float((compute_test_logits(module).argmax(1) == test_labels).float().mean())

    return BenchmarkModel(
        module=module.eval(),
        batches=[batch for batch, _ in calibration_batches],
        compute_batch_loss=compute_batch_loss,
        compute_test_loss=compute_test_loss,
        compute_test_accuracy=compute_test_accuracy,
    )


def load_sentiment_model(model_id: str, data_directory: Path) -> BenchmarkModel:
    """Load a classifier of SST-2, which is tested on the development sentences."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_id)

    def make_batches(split: str, max_count: int) -> list[tuple[TextBatch, torch.Tensor]]:
        frame = pd.read_csv(data_directory / f"text/sst2_{split}.csv.gz")
        frame = frame.sample(min(max_count, len(frame)), random_state=0)
        sentences = frame.select_dtypes(exclude="number").iloc[:, 0].tolist()
        labels = torch.tensor(frame.select_dtypes("number").iloc[:, 0].tolist())
        batches = []
        for start in range(0, len(frame), _SENTENCES_PER_BATCH):
            rows = slice(start, start + _SENTENCES_PER_BATCH)
            batch = tokenizer(sentences[rows], padding=True, return_tensors="pt")
            batches.append((dict(batch), labels[rows]))
        return batches

    return _create_classifier(
        AutoModelForSequenceClassification.from_pretrained(model_id),
        make_batches("train", _CALIBRATION_SENTENCE_COUNT),
        make_batches("dev", TEST_TOKEN_COUNT),
    )


def load_image_model(model_id: str, data_directory: Path) -> BenchmarkModel:
    """Load a ViT for ImageNet, which is calibrated on even classes and tested on the odd ones."""
    from PIL import Image
    from transformers import AutoModelForImageClassification

    with zipfile.ZipFile(data_directory / "images/imagenet_sample.zip") as archive:
        jpeg_by_class = {int(Path(name).stem): archive.read(name) for name in archive.namelist()}

    def read_pixels(class_index: int) -> torch.Tensor:
        pixels = np.array(Image.open(io.BytesIO(jpeg_by_class[class_index])).convert("RGB"))
        return torch.tensor(pixels).permute(2, 0, 1) / 127.5 - 1

    def make_batches(classes: torch.Tensor) -> list[tuple[TextBatch, torch.Tensor]]:
        return [
            ({"pixel_values": torch.stack([*map(read_pixels, labels.tolist())])}, labels)
            for labels in classes.split(_IMAGES_PER_BATCH)
        ]

    class_count = len(jpeg_by_class)
    even_classes = 2 * torch.tensor(np.random.default_rng(0).permutation(class_count // 2))
    return _create_classifier(
        AutoModelForImageClassification.from_pretrained(model_id),
        make_batches(even_classes[:_CALIBRATION_IMAGE_COUNT]),
        make_batches(torch.arange(1, class_count, 2)),
    )


class TabularResNet(nn.Module):
    """The tabular ResNet of Gorishniy et al. (2021), with layer normalization."""

    def __init__(
        self, input_count: int, output_count: int, width: int = 64, hidden_width: int = 256
    ) -> None:
        super().__init__()
        self.input_layer = nn.Linear(input_count, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, hidden_width),
                nn.GELU(),
                nn.Linear(hidden_width, width),
            )
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, output_count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.input_layer(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def make_layer_norm_mlp(input_count: int, output_count: int, width: int = 256) -> nn.Module:
    """Return an MLP with three hidden layers, each with layer normalization before its ReLU."""
    layers: list[nn.Module] = []
    for fan_in in (input_count, width, width):
        layers += [nn.Linear(fan_in, width), nn.LayerNorm(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, output_count))


def _train_module(
    module: nn.Module,
    compute_batch_loss: BatchFunction,
    training_data: TabularBatch,
    validation_data: TabularBatch,
) -> None:
    """Train `module` with AdamW, and restore the epoch with the lowest validation loss."""
    X, y = training_data
    optimizer = torch.optim.AdamW(
        module.parameters(), _MAX_LEARNING_RATE, weight_decay=0.01, fused=True
    )
    step_count = _EPOCH_COUNT * math.ceil(len(X) / _TABULAR_BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _MAX_LEARNING_RATE, step_count, pct_start=0.1
    )
    best_loss = math.inf
    best_state = {}
    for _ in range(_EPOCH_COUNT):
        for row_indices in torch.randperm(len(X)).split(_TABULAR_BATCH_SIZE):
            optimizer.zero_grad()
            compute_batch_loss(module, (X[row_indices], y[row_indices])).backward()
            optimizer.step()
            scheduler.step()
        validation_loss = _compute_mean_loss(compute_batch_loss, [validation_data], module)
        if validation_loss < best_loss:
            best_loss = validation_loss
            best_state = {key: value.clone() for key, value in module.state_dict().items()}
    module.load_state_dict(best_state)
    module.zero_grad()


def train_tabular_model(
    make_module: Callable[[int, int], nn.Module], dataset_name: str, data_directory: Path
) -> BenchmarkModel:
    """Train a network on a public dataset, with the mean squared error or the log-loss."""
    dataset = Dataset.read(data_directory, read_index(data_directory)[dataset_name])
    # The rows are ordered: training, validation, test.
    test_start = len(dataset.X)
    validation_start = test_start * 9 // 10

    frame = pd.get_dummies(pd.concat([dataset.X, dataset.X_test]), dtype=float)
    fit_frame = frame.iloc[:test_start]
    standardized_frame = (frame - fit_frame.mean()) / (fit_frame.std() + 1e-9)
    X = torch.tensor(standardized_frame.fillna(0).to_numpy("float32"))

    targets = np.concatenate([dataset.y, dataset.y_test])
    loss_function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    if dataset.is_classification:
        classes, class_indices = np.unique(targets, return_inverse=True)
        y = torch.tensor(class_indices)
        output_count = len(classes)
        loss_function = nn.functional.cross_entropy
    else:
        standardized_targets = (targets - dataset.y.mean(axis=0)) / dataset.y.std(axis=0)
        y = torch.tensor(standardized_targets.reshape(len(targets), -1)).float()
        output_count = y.shape[1]
        loss_function = nn.functional.mse_loss

    def compute_batch_loss(module: nn.Module, batch: TabularBatch) -> torch.Tensor:
        batch_inputs, batch_targets = batch
        return loss_function(module(batch_inputs), batch_targets)

    X_train, X_validation, X_test = X.tensor_split([validation_start, test_start])
    y_train, y_validation, y_test = y.tensor_split([validation_start, test_start])
    torch.manual_seed(0)
    module = make_module(X.shape[1], output_count)
    _train_module(module, compute_batch_loss, (X_train, y_train), (X_validation, y_validation))
    batches = zip(
        X_train.split(_TABULAR_BATCH_SIZE), y_train.split(_TABULAR_BATCH_SIZE), strict=True
    )
    return BenchmarkModel(
        module=module.eval(),
        batches=list(batches),
        compute_batch_loss=compute_batch_loss,
        compute_test_loss=partial(_compute_mean_loss, compute_batch_loss, [(X_test, y_test)]),
        task=dataset.metadata["task"],
    )


MODEL_LOADERS: dict[str, Callable[[Path], BenchmarkModel]] = {
    "MiniLM": partial(load_sentence_model, "sentence-transformers/all-MiniLM-L6-v2"),
    "distilgpt2": partial(load_language_model, "distilbert/distilgpt2"),
    "SmolLM2": partial(load_language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "DistilBERT": partial(
        load_sentiment_model, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ),
    "ViT": partial(load_image_model, "google/vit-base-patch16-224"),
    "residual-sarcos": partial(train_tabular_model, TabularResNet, "sarcos"),
    "layer-norm-sarcos": partial(train_tabular_model, make_layer_norm_mlp, "sarcos"),
    "residual-adult": partial(train_tabular_model, TabularResNet, "adult"),
    "layer-norm-adult": partial(train_tabular_model, make_layer_norm_mlp, "adult"),
}
