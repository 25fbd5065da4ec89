"""`method="svd"`: the hidden-unit pruning of Abid, Fnaiech and Najim (2002).

Each hidden layer is pruned to the numerical rank of its activations.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.network import Network
from mlprune.pruning.papers._alternating_training import (
    DEFAULT_RANK_THRESHOLD,
    INVERSE_ACTIVATIONS,
    compute_layer_ranks,
    prune_to_widths,
    train_alternating,
)
from mlprune.pruning.papers._shared import is_candidate_accepted, to_bipolar_targets
from mlprune.pruning.search import (
    ACCEPTANCE,
    Candidate,
    CrossValidator,
    Proposal,
    SearchResult,
    adapt_solver,
    build_solver_config,
    fit_baseline,
    get_default_hyperparameters,
    select_exact_feature_count,
)
from mlprune.training import DivergenceError, SquaredError

# The bounds of the initial weights, times sqrt(fan-in). Their text is part of a random seed.
_INITIAL_WEIGHT_RANGES = (0.1, 0.3, 1, 2, 4, 8, 16)
# Each range is tried up to this many times if none reaches an error goal that is known to be
# reachable.
_MAX_ATTEMPTS_PER_RANGE = 3
# Without a tolerance or an error goal, a range is acceptable within this factor of the best error.
_MAX_ERROR_RATIO = 1.1
_RANK_THRESHOLDS = (1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03)
_MAX_REJECTION_COUNT = 2
_TRAINING_BUDGET = 1.5
_ERROR_GOAL_TRAINING_BUDGET = 10
_LEARNING_RATE_FACTOR = 2  # Longer steps are stable when the output layer is solved exactly.
_LOGIT_SCALE = 5  # Maps ±0.55, the inverse tanh of the bipolar targets, to logits of about ±3.


def run_svd_search(validator: CrossValidator) -> SearchResult:
    """Run the search. Columns are removed only if the constraints specify their number."""
    constraints = validator.problem.constraints
    source = fit_baseline(validator).candidate
    selection_candidates: Sequence[Candidate] = [source]
    if constraints.feature_count is not None:
        selection = select_exact_feature_count(validator, source, constraints.feature_count)
        source = selection.selected
        selection_candidates = selection.candidates
    references = [source]
    diagnostics: list[Diagnostic] = []
    selected = _prune_hidden_layers(validator, source, references, diagnostics)
    candidates = [*selection_candidates, *references]
    return SearchResult.from_candidates(validator, candidates, selected, diagnostics)


def _prune_hidden_layers(
    validator: CrossValidator,
    source: Candidate,
    references: list[Candidate],
    diagnostics: list[Diagnostic],
) -> Candidate:
    """Return the selected candidate. Every candidate is appended to `references`."""
    problem = validator.problem
    constraints = problem.constraints
    if source.widths in ((), constraints.unit_counts):
        return source
    if constraints.unit_counts is not None:
        candidates = [_prune_and_retrain(validator, source, constraints.unit_counts)]
        if not problem.is_pretrained:
            candidates.append(_search_weight_ranges(validator, source, references, diagnostics))
        references.append(candidates[0])
        return min(candidates, key=lambda candidate: candidate.error)
    if problem.is_pretrained:
        return _prune_by_rank(validator, source, references)
    selected = _search_weight_ranges(validator, source, references, diagnostics)
    if constraints.tolerance is None:
        return selected
    return _prune_by_rank(validator, selected, references)


def _search_weight_ranges(
    validator: CrossValidator,
    source: Candidate,
    references: list[Candidate],
    diagnostics: list[Diagnostic],
) -> Candidate:
    """Train from each initial weight range, and return the smallest acceptable candidate.

    This is section 3 of the paper. Every candidate is appended to `references`.
    """
    problem = validator.problem
    test = validator.test
    fine_tune = problem.constraints.uses_validation or problem.arrays.loss.task == "classification"
    candidates: list[Candidate] = []
    for attempt in range(_MAX_ATTEMPTS_PER_RANGE):
        train_from_range = partial(_train_from_weight_range, validator, source, attempt)
        proposals = [
            _create_proposal(validator, source, networks, fine_tune=fine_tune)
            for networks in validator.thread_pool.map(train_from_range, _INITIAL_WEIGHT_RANGES)
        ]
        candidates += validator.evaluate_proposals(proposals)
        is_goal_reachable = test.has_reached_error_goal(source)
        if not is_goal_reachable or any(map(test.has_reached_error_goal, candidates)):
            break

    acceptable = _filter_acceptable_candidates(validator, candidates, references)
    references.extend(candidates)
    if not acceptable:
        return source
    selected = min(acceptable, key=lambda candidate: (candidate.parameter_count, candidate.error))
    range_index = candidates.index(selected) % len(_INITIAL_WEIGHT_RANGES)
    diagnostics.append(
        create_diagnostic("initial_weight_range", scale=_INITIAL_WEIGHT_RANGES[range_index])
    )
    return selected


def _filter_acceptable_candidates(
    validator: CrossValidator, candidates: list[Candidate], references: list[Candidate]
) -> list[Candidate]:
    """Return the candidates that are accurate enough to be compared by size.

    These are the non-inferior ones if the tolerance applies. Otherwise they are those that reach
    the error goal or, if none does, those whose error is close to the lowest.
    """
    constraints = validator.problem.constraints
    if constraints.tolerance is not None and constraints.unit_counts is None:
        return [
            candidate
            for candidate in candidates
            if is_candidate_accepted(validator, candidate, [*references, *candidates])
        ]
    within_goal = list(filter(validator.test.has_reached_error_goal, candidates))
    if within_goal:
        return within_goal
    min_error = min(candidate.error for candidate in candidates)
    max_error = np.hypot(_MAX_ERROR_RATIO * min_error, 2 * ACCEPTANCE.error_floor)
    return [candidate for candidate in candidates if candidate.error <= max_error]


def _train_from_weight_range(
    validator: CrossValidator, source: Candidate, attempt: int, weight_range: float
) -> list[Network]:
    """Train a network for each fold from new hidden weights.

    Unless the constraints specify the widths, the first fold determines them for all the folds.
    """
    widths = validator.problem.constraints.unit_counts
    networks = []
    for fold in validator.folds:
        rng = validator.problem.create_rng(
            "range", weight_range, fold + attempt * len(validator.folds)
        )
        network = _reinitialize_hidden_layers(source.networks[0], weight_range, rng)
        rank_threshold = DEFAULT_RANK_THRESHOLD if widths is None else None
        if widths is not None:
            inputs = validator.get_training_rows(fold, source.input_indices).load().inputs
            network = prune_to_widths(network, inputs, widths)
        networks.append(_train_fold(validator, source, network, fold, rank_threshold))
        widths = networks[0].layer_sizes[1:-1]
    return networks


def _reinitialize_hidden_layers(
    network: Network, weight_range: float, rng: np.random.Generator
) -> Network:
    """Draw new hidden weights and biases, uniformly within ±`weight_range` / sqrt(fan-in)."""
    weights = list(network.weights)
    biases = list(network.biases)
    for layer in range(len(weights) - 1):
        fan_in, fan_out = weights[layer].shape
        draws = rng.uniform(-weight_range, weight_range, (fan_in + 1, fan_out)) / np.sqrt(fan_in)
        weights[layer] = draws[:-1]
        biases[layer] = draws[-1]
    return network.replace(weights=weights, biases=biases).astype(network.dtype)


def _prune_by_rank(
    validator: CrossValidator, current: Candidate, references: list[Candidate]
) -> Candidate:
    """Prune each hidden layer to its numerical rank, until the widths no longer change.

    With a tolerance, each candidate is validated, so increasing thresholds are tried until
    `_MAX_REJECTION_COUNT` candidates are rejected. Every candidate is appended to `references`.
    """
    is_validated = validator.problem.constraints.tolerance is not None
    thresholds = _RANK_THRESHOLDS if is_validated else (DEFAULT_RANK_THRESHOLD,)
    rejected_widths: set[tuple[int, ...]] = set()
    for threshold in thresholds:
        while len(rejected_widths) < _MAX_REJECTION_COUNT:
            widths = _compute_max_ranks(validator, current, threshold)
            if widths == current.widths or widths in rejected_widths:
                break
            candidate = _prune_and_retrain(validator, current, widths)
            references.append(candidate)
            if is_candidate_accepted(validator, candidate, references):
                current = candidate
            else:
                rejected_widths.add(widths)
    return current


def _compute_max_ranks(
    validator: CrossValidator, candidate: Candidate, threshold: float
) -> tuple[int, ...]:
    """Compute the maximum over the folds of each hidden layer's numerical rank."""
    fold_ranks = []
    for fold, network in enumerate(candidate.networks):
        inputs = validator.get_training_rows(fold, candidate.input_indices).load().inputs
        fold_ranks.append(compute_layer_ranks(network, inputs, threshold))
    return tuple(np.max(fold_ranks, axis=0).tolist())


def _prune_and_retrain(
    validator: CrossValidator, source: Candidate, widths: Sequence[int]
) -> Candidate:
    """Prune `source` to `widths`, and retrain it.

    A regression without validation rows is retrained by the paper's alternating algorithm. Any
    other problem is retrained by the search's solver.
    """
    problem = validator.problem
    use_alternating_training = (
        problem.constraints.retrain
        and not problem.constraints.uses_validation
        and isinstance(problem.arrays.loss, SquaredError)
        and source.networks[0].activations[-1] in INVERSE_ACTIVATIONS
    )

    def prune_fold(fold: int) -> Network:
        arrays = validator.get_training_rows(fold, source.input_indices).load()
        network = prune_to_widths(source.networks[fold], arrays.inputs, widths)
        if not use_alternating_training:
            return network
        retrained_network = _train_fold(validator, source, network, fold, rank_threshold=None)
        return min(network, retrained_network, key=arrays.compute_error)

    networks = validator.thread_pool.map(prune_fold, validator.folds)
    proposal = _create_proposal(validator, source, networks, fine_tune=not use_alternating_training)
    return validator.select_best_candidate(proposal)


def _train_fold(
    validator: CrossValidator,
    source: Candidate,
    network: Network,
    fold: int,
    rank_threshold: float | None,
) -> Network:
    """Run `train_alternating` on `fold`, with the inputs of `source`.

    A classifier is trained on bipolar targets with a tanh output, which is then converted back to
    its original activation. If training diverges, `network` is returned unchanged.
    """
    problem = validator.problem
    hyperparameters = get_default_hyperparameters(validator.problem)
    if hyperparameters.solver != "sgd":
        hyperparameters = replace(hyperparameters, solver="adam")
    training_arrays = validator.get_training_rows(fold, source.input_indices).load()
    validation_arrays = validator.get_validation_rows(fold, source.input_indices).load()
    proposal = _create_proposal(validator, source, [network], fine_tune=True)
    proposal = replace(proposal, hyperparameters=hyperparameters)
    config = build_solver_config(problem, proposal, len(training_arrays))
    if hyperparameters.solver == "adam":
        config = replace(config, learning_rate=_LEARNING_RATE_FACTOR * config.learning_rate)

    initial_network = network
    is_classifier = problem.arrays.loss.task == "classification"
    if is_classifier:
        training_arrays = to_bipolar_targets(training_arrays)
        validation_arrays = to_bipolar_targets(validation_arrays)
        config = replace(config, error_goal=None)
        initial_network = network.replace(activations=[*network.activations[:-1], "tanh"])
    try:
        trained_network = train_alternating(
            initial_network,
            training_arrays,
            config,
            rank_threshold,
            validation_arrays=validation_arrays if problem.constraints.uses_validation else None,
        ).network
    except DivergenceError:
        return network
    if not is_classifier:
        return trained_network

    weights = [*trained_network.weights[:-1], _LOGIT_SCALE * trained_network.weights[-1]]
    biases = [*trained_network.biases[:-1], _LOGIT_SCALE * trained_network.biases[-1]]
    return trained_network.replace(weights=weights, biases=biases, activations=network.activations)


def _create_proposal(
    validator: CrossValidator, source: Candidate, networks: Sequence[Network], *, fine_tune: bool
) -> Proposal:
    """Create a proposal for `networks`, which take the inputs of `source`.

    Without `fine_tune`, its training budget is zero, so the networks are only evaluated.
    """
    training_budget: float
    if not fine_tune:
        training_budget = 0
    elif validator.problem.constraints.error_goal is None:
        training_budget = _TRAINING_BUDGET
    else:
        training_budget = _ERROR_GOAL_TRAINING_BUDGET
    return Proposal(
        group_indices=source.group_indices,
        input_indices=source.input_indices,
        networks=networks,
        stage="svd",
        hyperparameters=adapt_solver(validator.problem, source.hyperparameters, networks[0]),
        training_budget=training_budget,
    )
