"""Knowledge distillation of the original module into a pruned one (Hinton et al., 2015)."""

import math

import numpy as np
import torch
from torch import nn

from mlprune._utils import track_progress
from mlprune.interop import copy_module
from mlprune.pytorch._batch_source import Batch, BatchSource
from mlprune.pytorch._objectives import Objective
from mlprune.pytorch._runner import promote_to_float32

# Rows times parameters in a default training run: a minute or two on a small machine.
_DEFAULT_COMPUTE_BUDGET = 1e12
_MIN_STEP_COUNT = 200
_MAX_STEP_COUNT = 3000
_MIN_EPOCH_COUNT = 2
_WARMUP_STEP_COUNT = 20
_ADAM_BETAS = (0.9, 0.99)
_ADAM_EPSILON = 1e-12
# Learning rates are relative to each parameter's scale, which is its RMS value.
_PROBE_LEARNING_RATE = 1e-3
_MAX_LEARNING_RATE = 0.2
# A longer run can recover from larger steps, so the rate grows with a power of the step count.
_STEP_COUNT_EXPONENT = 0.75
_LEARNING_RATE_DIVISOR = 25
_MIN_VECTOR_SCALE = 0.02  # A bias may be zero, and must still be able to move.
_MIN_MATRIX_SCALE = 1e-6

ParametersByScale = dict[float, list[torch.Tensor]]


def compute_default_step_count(parameter_count: int, row_count: int, batch_count: int) -> int:
    """Return a step count that is lower for a large module, but covers at least two epochs."""
    compute_per_step = parameter_count * row_count / batch_count
    affordable_step_count = _DEFAULT_COMPUTE_BUDGET / compute_per_step
    step_count = int(np.clip(affordable_step_count, _MIN_STEP_COUNT, _MAX_STEP_COUNT))
    return max(step_count, _MIN_EPOCH_COUNT * batch_count)


def find_trainable_parameter_names(module: nn.Module) -> set[str]:
    """Return the names of the floating-point parameters that distillation updates.

    Embeddings are excluded, since the batches cover only some of their rows. Frozen parameters are
    excluded too, unless all are frozen.
    """
    embedding_ids = {
        id(submodule.weight)
        for submodule in module.modules()
        if isinstance(submodule, nn.Embedding | nn.EmbeddingBag)
    }
    candidates = {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter.is_floating_point() and id(parameter) not in embedding_ids
    }
    unfrozen_names = {name for name, parameter in candidates.items() if parameter.requires_grad}
    return unfrozen_names or set(candidates)


def distill_module(
    teacher: nn.Module,
    initial_student: nn.Module,
    trainable_names: set[str],
    batch_source: BatchSource,
    objective: Objective,
    step_count: int,
) -> nn.Module:
    """Return a copy of `initial_student`, trained with Adam to match the outputs of `teacher`.

    Each parameter's learning rate is proportional to its scale.
    """

    def copy_if_trainable(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if name in trainable_names else tensor

    def compute_schedule_factor(step: int) -> float:
        warmup_factor = min((step + 1) / _WARMUP_STEP_COUNT, 1)
        return warmup_factor * (1 - step / step_count)

    student = copy_module(initial_student, copy_if_trainable)
    parameters_by_scale: ParametersByScale = {}
    for name in sorted(trainable_names):
        parameter = student.get_parameter(name).requires_grad_()
        parameters_by_scale.setdefault(_compute_scale(parameter), []).append(parameter)

    first_batch = next(iter(batch_source))
    base_rate = _probe_learning_rate(teacher, student, parameters_by_scale, first_batch, objective)
    learning_rate = base_rate * step_count**_STEP_COUNT_EXPONENT / _LEARNING_RATE_DIVISOR
    learning_rate = min(learning_rate, _MAX_LEARNING_RATE)
    # In half precision, Adam's epsilon and its small steps would round to zero.
    master_weights = {
        parameter: promote_to_float32(parameter.detach())
        for parameters in parameters_by_scale.values()
        for parameter in parameters
    }
    parameter_groups = [
        {
            "params": [master_weights[parameter] for parameter in parameters],
            "lr": learning_rate * scale,
        }
        for scale, parameters in parameters_by_scale.items()
    ]
    optimizer = torch.optim.Adam(
        parameter_groups, betas=_ADAM_BETAS, eps=_ADAM_EPSILON, foreach=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_schedule_factor)

    epoch_count = math.ceil(step_count / len(batch_source))
    batch_order = torch.cat([torch.randperm(len(batch_source)) for _ in range(epoch_count)])
    with track_progress(step_count, "Retraining", "steps") as advance:
        for position in batch_order[:step_count].tolist():
            batch = batch_source.get_batch(batch_source.indices[position])
            teacher_heads = batch.compute_heads(teacher)
            with torch.enable_grad():
                objective.compute_divergence(teacher_heads, batch.compute_heads(student)).backward()
            for parameter, master_weight in master_weights.items():
                gradient = parameter.grad
                master_weight.grad = None if gradient is None else promote_to_float32(gradient)
            optimizer.step()
            for parameter, master_weight in master_weights.items():
                parameter.copy_(master_weight)
            student.zero_grad()
            scheduler.step()
            advance()
    return student


def _compute_scale(parameter: torch.Tensor) -> float:
    """Return the RMS value of `parameter`, bounded below and rounded to a power of two."""
    min_scale = _MIN_VECTOR_SCALE if parameter.ndim < 2 else _MIN_MATRIX_SCALE
    scale = max(float(parameter.square().mean().sqrt()), min_scale)
    return 2.0 ** round(np.log2(scale))


def _probe_learning_rate(
    teacher: nn.Module,
    student: nn.Module,
    parameters_by_scale: ParametersByScale,
    batch: Batch,
    objective: Objective,
) -> float:
    """Return the rate at which Adam's first step moves the outputs as far as they are in error.

    That rate differs 25-fold between a tabular network and a transformer. It is measured by one
    small sign-gradient step, which `student` retains.
    """
    teacher_heads = batch.compute_heads(teacher)
    with torch.enable_grad():
        initial_heads = batch.compute_heads(student)
        initial_divergence = objective.compute_divergence(teacher_heads, initial_heads)
        initial_divergence.backward()
    for scale, parameters in parameters_by_scale.items():
        for parameter in parameters:
            if parameter.grad is not None:
                parameter -= _PROBE_LEARNING_RATE * scale * parameter.grad.sign()
    student.zero_grad()
    step_divergence = objective.compute_divergence(initial_heads, batch.compute_heads(student))
    if step_divergence == 0:
        return 0.0
    divergence_ratio = abs(float(initial_divergence)) / abs(float(step_divergence))
    return _PROBE_LEARNING_RATE * divergence_ratio**0.5
