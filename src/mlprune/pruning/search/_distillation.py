"""Knowledge distillation (Hinton et al., 2015) of a teacher into one network.

A student's distance from its teacher, on rows that it has not seen, estimates the loss that it adds
with almost no sampling error. A second validator, whose targets are the teacher's outputs, can thus
run the same pruning as on the real rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from mlprune.pruning.search._augmentation import augment_rows
from mlprune.pruning.search._candidates import Candidate, Hyperparameters, Proposal
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._teacher import Teacher


@dataclass(frozen=True)
class DistillationConfig:
    """The numbers that steer distillation."""

    # The distillation set must have more samples than a student can memorize.
    samples_per_row: int = 8
    sample_count_range: tuple[int, int] = (12_000, 40_000)
    min_sample_count: int = 2000  # however small `max_iter` is
    max_real_row_count: int = 200_000
    validation_fraction: float = 1 / 6
    rate_factor: float = 0.5
    decay_factor: float = 0.25  # The teacher's labels have no noise to overfit.
    training_budget: float = 1.0
    # A student must train this long on one fold's teacher to forget what the others taught it.
    fold_training_budget: float = 1.0


DISTILLATION = DistillationConfig()
_EPSILON = 1e-30


@dataclass(frozen=True, eq=False)
class Distillation:
    """The validator of the distillation set, and the unpruned student.

    `fold_targets` holds the labels of each fold's teacher, with shape (fold, sample, output).
    """

    validator: CrossValidator
    student: Candidate
    fold_targets: np.ndarray


def distill(validator: CrossValidator, teacher: Teacher) -> Distillation:
    """Label augmented samples with `teacher`, and train its best member on them."""
    problem = validator.problem
    best_member = teacher.best_member
    sample_count = _choose_sample_count(validator)
    arrays = augment_rows(validator, best_member.group_indices, sample_count)
    loss = arrays.loss
    fold_targets = loss.to_targets(teacher.label_rows(validator, arrays))
    arrays = replace(arrays, targets=fold_targets.mean(axis=0))
    training_count = round(sample_count * (1 - DISTILLATION.validation_fraction))
    training_rows, validation_rows = np.split(np.arange(sample_count), [training_count])

    # These offsets give a perfect student the teacher's loss on the real rows.
    validation = arrays.take_rows(validation_rows)
    output_weights = np.maximum(validator.test.output_weights, _EPSILON)
    teacher_losses = teacher.losses.sum(axis=0) / output_weights * validation.cell_weights
    loss_offsets = teacher_losses - validation.compute_losses_from_outputs(
        loss.to_outputs(validation.targets)
    )

    solver_config = replace(problem.settings.solver_config, l2=0.0)
    distillation_problem = replace(
        problem,
        arrays=arrays,
        splits=[(training_rows, validation_rows)],
        validation_clusters=None,
        settings=replace(problem.settings, solver_config=solver_config),
        is_distillation_set=True,
        loss_offsets=loss_offsets.astype(arrays.targets.dtype),
        constant_error=validator.test.constant_error,
    )
    distillation_validator = CrossValidator(distillation_problem, validator.executor)
    hyperparameters = Hyperparameters(
        solver="muon" if solver_config.solver == "auto" else solver_config.solver,
        rate_factor=DISTILLATION.rate_factor,
        decay_factor=DISTILLATION.decay_factor,
    )
    untrained = Proposal(
        group_indices=best_member.group_indices,
        input_indices=best_member.input_indices,
        networks=best_member.networks[:1],
        stage="units",
        hyperparameters=hyperparameters,
    )
    student = distillation_validator.select_best_candidate(
        untrained, replace(untrained, training_budget=DISTILLATION.training_budget)
    )
    return Distillation(distillation_validator, student, fold_targets)


def _choose_sample_count(validator: CrossValidator) -> int:
    problem = validator.problem
    row_count = len(problem.arrays)
    count = np.clip(DISTILLATION.samples_per_row * row_count, *DISTILLATION.sample_count_range)
    count = max(count, min(row_count, DISTILLATION.max_real_row_count))
    return max(int(count * min(1, problem.settings.training_budget)), DISTILLATION.min_sample_count)


def cross_validate_student(
    validator: CrossValidator, distillation: Distillation, student: Candidate
) -> Candidate:
    """Score `student` on the real rows, after each fold's teacher has retrained a copy of it.

    The student itself has learned from teachers that were trained on every fold's validation rows.
    """
    networks = list(student.networks) * len(validator.folds)
    if len(distillation.fold_targets) > 1:
        proposal = replace(student, training_budget=DISTILLATION.fold_training_budget)
        job = distillation.validator.create_job(proposal, 0)
        rows = job.training_rows
        jobs = [
            replace(job, training_rows=replace(rows, arrays=replace(rows.arrays, targets=targets)))
            for targets in distillation.fold_targets
        ]
        networks = [network for network, _ in validator.executor.run_jobs(jobs)]
    return validator.select_best_candidate(replace(student, networks=networks, training_budget=0))
