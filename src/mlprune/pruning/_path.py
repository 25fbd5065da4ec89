"""Conversion of a search's history into the pruning path of a result."""

import numpy as np

from mlprune.network import Network
from mlprune.preparation import PreparedDataset
from mlprune.pruning._importances import compute_column_importances
from mlprune.pruning._result import Path, Step
from mlprune.pruning.search import (
    Candidate,
    CrossValidator,
    FeatureSpace,
    SearchResult,
    Trace,
    add_inputs,
    select_best_fold_network,
)


def build_path(
    validator: CrossValidator,
    dataset: PreparedDataset,
    result: SearchResult,
    final_network: Network,
) -> Path:
    """Build the path: the unpruned candidate, then the best candidate of each size, largest first.

    `final_network` is the refitted network of the selected candidate.
    """
    problem = validator.problem
    features = problem.features
    encoding = dataset.model.encoding
    unpruned = result.unpruned
    selected = result.selected
    trace_by_candidate = {unpruned: Trace(validator, [unpruned])}
    for trace in result.traces:
        trace_by_candidate |= dict.fromkeys(trace.candidates, trace)
    pruned_candidates = _select_best_per_size(
        features, list(trace_by_candidate), unpruned, selected
    )
    candidates = [unpruned, *pruned_candidates]
    selected_index = 1 + pruned_candidates.index(selected)

    def analyze_step(step_index: int) -> tuple[Network, np.ndarray, np.ndarray]:
        """Return the network of a step, its input indices and its column importances."""
        candidate = candidates[step_index]
        input_indices = candidate.input_indices
        if step_index == selected_index:
            network = final_network
        else:
            network = select_best_fold_network(trace_by_candidate[candidate].validator, candidate)
        if step_index == 0:
            network, input_indices = restore_constant_inputs(network, input_indices, dataset)
        n_jobs = validator.thread_pool.n_jobs
        importances = compute_column_importances(dataset, network, input_indices, n_jobs)
        return network, input_indices, importances

    def get_sorted_names(columns: set[int]) -> tuple[str, ...]:
        return tuple(encoding.column_names[column] for column in sorted(columns))

    steps = []
    previous_columns = set(encoding.input_columns.tolist())
    analyses = validator.thread_pool.map(analyze_step, range(len(candidates)))
    for step_index, (network, input_indices, importances) in enumerate(analyses):
        candidate = candidates[step_index]
        trace = trace_by_candidate[candidate]
        kept_columns = set(encoding.input_columns[input_indices].tolist())
        loss_estimate = trace.validator.test.compute_loss_difference(candidate)
        is_accepted = step_index == selected_index and problem.constraints.is_size_unconstrained
        step = Step(
            stage=candidate.stage,
            kept=np.array(sorted(kept_columns), int),
            inputs=input_indices,
            removed=get_sorted_names(previous_columns - kept_columns),
            added=get_sorted_names(kept_columns - previous_columns),
            error=candidate.error,
            standard_error=loss_estimate.standard_error,
            passed=is_accepted or trace.is_accepted(candidate),
            importances=importances,
            network=dataset.model.scaled(network, input_indices),
            n_values=int(features.encoding_parameter_counts[input_indices].sum()),
            price=None
            if features.group_costs is None
            else features.compute_cost(candidate.group_indices),
        )
        steps.append(step)
        previous_columns = kept_columns
    return Path(steps=tuple(steps), chosen=selected_index)


def _select_best_per_size(
    features: FeatureSpace, candidates: list[Candidate], unpruned: Candidate, selected: Candidate
) -> list[Candidate]:
    """Return the candidate with the lowest error for each size, in path order.

    `unpruned` and `selected` take precedence at their sizes. `unpruned` is then omitted, unless it
    is also `selected`.
    """

    def compute_size_key(candidate: Candidate) -> tuple[object, ...]:
        # Only the "units" stage removes individual inputs and knots of a column.
        parameter_count = candidate.parameter_count if candidate.stage == "units" else None
        column_count = features.count_columns(candidate.group_indices)
        feature_cost = features.compute_cost(candidate.group_indices)
        return column_count, feature_cost, candidate.widths, parameter_count

    def compute_sort_key(candidate: Candidate) -> tuple[bool, int, int]:
        is_feature_selection = candidate.stage != "units" and candidate.widths == unpruned.widths
        column_count = features.count_columns(candidate.group_indices)
        return is_feature_selection, column_count, candidate.parameter_count

    # A later candidate replaces an earlier one of the same size.
    worst_first = sorted(candidates, key=lambda candidate: -candidate.error)
    best_by_size = {
        compute_size_key(candidate): candidate for candidate in [*worst_first, unpruned, selected]
    }
    best_candidates = [
        candidate
        for candidate in best_by_size.values()
        if candidate is not unpruned or candidate is selected
    ]
    return sorted(best_candidates, key=compute_sort_key, reverse=True)


def restore_constant_inputs(
    network: Network, input_indices: np.ndarray, dataset: PreparedDataset
) -> tuple[Network, np.ndarray]:
    """Add the constant inputs, which the search omits, to `network` with zero weights.

    Returns the new network and its input indices.
    """
    constant_indices = np.setdiff1d(np.flatnonzero(dataset.constant_mask), input_indices)
    return add_inputs(network, input_indices, constant_indices)
