"""Compare cross-validation and distillation in the search with reference computations."""

import numpy as np
import pytest
from twins import compute_reference_values, make_random_network

from mlprune._utils import ThreadPool
from mlprune.preparation import Splitter
from mlprune.pruning.search import (
    CrossValidator,
    FeatureSpace,
    PruningConstraints,
    SearchProblem,
    TrainingExecutor,
    TrainingSettings,
    keep_groups,
)
from mlprune.pruning.search._candidates import Hyperparameters
from mlprune.pruning.search._distillation import distill
from mlprune.pruning.search._loss_increases import compute_losses_without_groups
from mlprune.pruning.search._proposals import create_untrained_proposal
from mlprune.pruning.search._teacher import Teacher
from mlprune.training import TrainingArrays


@pytest.fixture
def validator(rng):
    """Return a 3-fold validator for three columns, of which the last has two dependent inputs."""
    X = rng.normal(size=(600, 4)).astype(np.float32)
    X[:, 1] += X[:, 0]
    X[:, 3] = np.abs(X[:, 2]) - 0.8
    y = (X[:, :1] + X[:, 3:] + 0.3 * rng.normal(size=(600, 1))).astype(np.float32)
    arrays = TrainingArrays(inputs=X, targets=y)
    features = FeatureSpace(
        group_inputs=[np.array([0]), np.array([1]), np.array([2, 3])],
        group_sizes=np.ones(3, int),
        column_indices=np.array([0, 1, 2, 2]),
        encoding_parameter_counts=np.zeros(4, int),
    )
    problem = SearchProblem(
        arrays=arrays,
        splits=Splitter.from_arrays(arrays).split_folds(3, arrays, rng),
        features=features,
        constraints=PruningConstraints(method="auto", tolerance=0.02),
        initial_network=make_random_network((4, 8, 1)).astype(np.float32),
        settings=TrainingSettings(training_budget=0.3),
    )
    return CrossValidator(problem, TrainingExecutor(ThreadPool(1), lambda *_: None))


def train_candidate(validator, group_indices=(0, 1, 2), draw=0):
    proposal = create_untrained_proposal(
        validator.problem, group_indices, "start", Hyperparameters(), draw=draw
    )
    return validator.select_best_candidate(proposal)


def compute_out_of_fold_rmse(validator, networks, X):
    y = validator.problem.arrays.targets
    residuals = [
        compute_reference_values(network, X[validation_rows]) - y[validation_rows]
        for network, (_, validation_rows) in zip(networks, validator.problem.splits, strict=True)
    ]
    return np.sqrt(np.mean(np.vstack(residuals) ** 2))


def test_candidate_error_is_the_out_of_fold_rmse(validator):
    candidate = train_candidate(validator, group_indices=(0, 2))
    X = validator.problem.arrays.inputs[:, [0, 2, 3]]
    expected = compute_out_of_fold_rmse(validator, candidate.networks, X)
    assert candidate.error == pytest.approx(expected, rel=1e-4)


def test_fold_network_does_not_depend_on_its_validation_targets(validator):
    original = train_candidate(validator)
    _, validation_rows = validator.problem.splits[0]
    validator.problem.arrays.targets[validation_rows] += 1
    retrained = train_candidate(validator)
    assert original.networks[0] == retrained.networks[0]
    assert original.networks[1] != retrained.networks[1]


@pytest.mark.parametrize("group_index", range(3))
def test_dropped_group_is_replaced_by_its_least_squares_reconstruction(validator, group_index):
    source = train_candidate(validator)
    X = validator.problem.arrays.inputs.astype(float)
    dropped_inputs = validator.problem.features.group_inputs[group_index]
    design = np.column_stack([np.delete(X, dropped_inputs, axis=1), np.ones(len(X))])
    X[:, dropped_inputs] = design @ np.linalg.lstsq(design, X[:, dropped_inputs], rcond=None)[0]
    expected = pytest.approx(compute_out_of_fold_rmse(validator, source.networks, X), rel=0.02)

    losses = compute_losses_without_groups(validator, source, [group_index])
    assert validator.test.compute_error(losses) == expected

    proposal = keep_groups(validator, source, sorted({0, 1, 2} - {group_index}))
    assert validator.select_best_candidate(proposal).error == expected


def test_teacher_ensemble_excludes_an_inaccurate_candidate(validator):
    accurate = [train_candidate(validator, draw=draw) for draw in range(2)]
    inaccurate = train_candidate(validator, group_indices=(1,))
    teacher = Teacher.from_candidates(validator, [inaccurate, *accurate])
    assert inaccurate not in teacher.weight_by_member
    assert sum(teacher.weight_by_member.values()) == pytest.approx(1)
    min_error = min(candidate.error for candidate in accurate)
    assert validator.test.compute_error(teacher.losses) <= 1.001 * min_error


def test_distillation_set_reuses_real_column_values_and_adds_to_the_teacher_error(validator):
    source = train_candidate(validator)
    teacher = Teacher.from_candidates(validator, [source])
    distillation = distill(validator, teacher)
    distillation_validator = distillation.validator
    augmented = distillation_validator.problem.arrays
    real_inputs = validator.problem.arrays.inputs
    assert set(map(tuple, augmented.inputs[:, 2:])) <= set(map(tuple, real_inputs[:, 2:]))
    assert len(np.unique(augmented.inputs, axis=0)) > 2 * len(real_inputs)
    fold_outputs = [
        compute_reference_values(network, augmented.inputs) for network in source.networks
    ]
    teacher_outputs = np.mean(fold_outputs, axis=0)
    np.testing.assert_allclose(augmented.targets, teacher_outputs, atol=1e-4)

    student = distillation.student
    validation_rows = distillation_validator.validation_indices
    student_outputs = compute_reference_values(
        student.networks[0], augmented.inputs[validation_rows]
    )
    distillation_mse = np.mean((student_outputs - teacher_outputs[validation_rows]) ** 2)
    assert student.error == pytest.approx(np.sqrt(source.error**2 + distillation_mse), rel=1e-4)
