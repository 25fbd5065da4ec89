"""Simple models that an evaluation shows beside the network: constant, linear and one column."""

import numpy as np

from mlprune.network import Activation, Network
from mlprune.pruning import compute_binned_r2
from mlprune.pruning.search._candidates import Candidate, Hyperparameters, Proposal
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._proposals import create_untrained_proposal
from mlprune.pruning.search._solver_settings import compute_max_lm_parameters
from mlprune.training import SquaredError, TrainingArrays, choose_sample_count

# These models have few parameters, so a sample of a large table determines them.
_MAX_ROW_COUNT = 200_000
_MAX_LINEAR_CELLS = 4_000_000
_RIDGES = (1e-4, 20.0)
_FULL_BATCH_TRAINING_BUDGET = 0.4
_LM_SIZE_FRACTION = 0.3  # of the affordable size, since this model is only a reference
_SINGLE_COLUMN_HYPERPARAMETERS = Hyperparameters("muon", (24,), "relu", stops_early=True)
_SINGLE_COLUMN_COUNT = 2  # The groups with the highest binned R² are tried.
_MIN_BINNED_ROW_COUNT = 1000
_BINNED_CELL_COUNT = 1_000_000
_EPSILON = 1e-30


def build_constant_network(
    arrays: TrainingArrays, output_activation: Activation, dtype: np.dtype
) -> Network:
    """Return the network without inputs that has the lowest loss."""
    biases, activation = arrays.loss.fit_constant_output(
        arrays.targets, arrays.weights, output_activation
    )
    return Network([np.zeros((0, len(biases)), dtype)], [biases.astype(dtype)], [activation])


def fit_constant_model(validator: CrossValidator) -> Candidate:
    """Fit a constant to each fold's training targets."""
    template = validator.problem.initial_network
    no_inputs = np.zeros(0, int)
    networks = [
        build_constant_network(
            validator.get_training_rows(fold, no_inputs).load_sample(_MAX_ROW_COUNT),
            template.activations[-1],
            template.dtype,
        )
        for fold in validator.folds
    ]
    proposal = Proposal((), no_inputs, networks, "constant", Hyperparameters())
    return validator.select_best_candidate(proposal)


def fit_linear_model(validator: CrossValidator) -> Candidate:
    """Fit a generalized linear model on all the columns, with the better of two penalties."""
    problem = validator.problem
    template = problem.initial_network
    groups = problem.features.all_groups
    input_indices = problem.features.get_inputs(groups)
    proposals = []
    for ridge in _RIDGES:
        if isinstance(problem.arrays.loss, SquaredError):
            networks = _fit_ridge_regressions(validator, input_indices, ridge)
            proposals.append(Proposal(groups, input_indices, networks, "linear", Hyperparameters()))
            continue
        weights = np.zeros((len(input_indices), template.n_outputs), template.dtype)
        sample = validator.get_training_rows(0, input_indices[:0]).load_sample(_MAX_ROW_COUNT)
        constant = build_constant_network(sample, template.activations[-1], template.dtype)
        network = constant.replace(weights=[weights])
        is_small = network.n_parameters < _LM_SIZE_FRACTION * compute_max_lm_parameters(problem)
        full_batch_solver = "lm" if problem.arrays.loss.is_smooth else "lbfgs"
        hyperparameters = Hyperparameters(
            full_batch_solver if is_small else "adam",
            ridge=ridge,
            stops_early=True,
        )
        budget = _FULL_BATCH_TRAINING_BUDGET if is_small else 1
        networks = [network] * len(validator.folds)
        proposals.append(
            Proposal(groups, input_indices, networks, "linear", hyperparameters, budget)
        )
    return validator.select_best_candidate(*proposals)


def _fit_ridge_regressions(
    validator: CrossValidator, input_indices: np.ndarray, ridge: float
) -> list[Network]:
    """Solve each fold's ridge regression exactly."""
    from sklearn.linear_model import ridge_regression

    def fit_fold(fold: int) -> Network:
        rows = validator.get_training_rows(fold, input_indices)
        arrays = rows.load_sample(_MAX_LINEAR_CELLS // len(input_indices)).astype(np.float64)
        weights = np.zeros((len(input_indices), arrays.targets.shape[1]))
        biases = np.zeros(arrays.targets.shape[1])
        # Targets that are missing in the same rows share one factorization.
        outputs_by_weights: dict[bytes, list[int]] = {}
        for output, row_weights in enumerate(arrays.cell_weights.T):
            outputs_by_weights.setdefault(row_weights.tobytes(), []).append(output)
        for outputs in outputs_by_weights.values():
            row_weights = arrays.cell_weights[:, outputs[0]] + _EPSILON
            input_means = np.average(arrays.inputs, axis=0, weights=row_weights)
            target_means = np.average(arrays.targets[:, outputs], axis=0, weights=row_weights)
            coefficients = ridge_regression(
                arrays.inputs - input_means,
                arrays.targets[:, outputs] - target_means,
                ridge,
                sample_weight=row_weights,
                check_input=False,
            )
            weights[:, outputs] = coefficients.reshape(len(outputs), -1).T
            biases[outputs] = target_means - input_means @ weights[:, outputs]
        return Network([weights], [biases], ["identity"]).astype(np.float32)

    return validator.thread_pool.map(fit_fold, validator.folds)


def fit_single_column_model(validator: CrossValidator) -> Candidate:
    """Fit a small network on the one feature group that predicts best by itself."""
    problem = validator.problem
    features = problem.features
    input_indices = features.get_inputs(features.all_groups)
    sample = validator.get_training_rows(0, input_indices).load_sample(
        max(_MIN_BINNED_ROW_COUNT, _BINNED_CELL_COUNT // len(input_indices))
    )
    input_r2 = compute_binned_r2(sample.inputs, sample.targets).sum(axis=1).clip(0)
    group_r2 = np.bincount(features.group_by_input[input_indices], input_r2)
    budget = min(1, _MAX_ROW_COUNT / choose_sample_count(problem.training_row_count))
    proposals = [
        create_untrained_proposal(
            problem, [group], "single", _SINGLE_COLUMN_HYPERPARAMETERS, budget
        )
        for group in np.argsort(group_r2)[-_SINGLE_COLUMN_COUNT:].tolist()
    ]
    return validator.select_best_candidate(*proposals)
