"""Whether exact sizes and budgets can be met at all."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mlprune._utils import format_truncated_list
from mlprune.pruning.search._problem import FeatureSpace, GroupIndices, SearchProblem

_MAX_LISTED_COLUMNS = 5


def validate_limits(problem: SearchProblem, column_names: Sequence[str]) -> None:
    """Raise `ValueError` for a size or a budget that no selection can meet."""
    constraints = problem.constraints
    features = problem.features
    protected_groups = sorted(features.protected_groups)
    constraints.validate_unit_counts(problem.initial_network)
    if constraints.feature_count is not None:
        select_top_groups(features, features.all_groups, constraints.feature_count)

    if constraints.max_cost is not None and features.group_costs is not None:
        cheapest_groups = protected_groups or [int(features.group_costs.argmin())]
        min_cost = features.compute_cost(cheapest_groups)
        if min_cost > constraints.max_cost:
            columns = np.unique(features.column_indices[features.get_inputs(cheapest_groups)])
            names = [column_names[column] for column in columns]
            subject = "always_keep" if protected_groups else "the cheapest choice"
            raise ValueError(
                f"max_cost={constraints.max_cost:g} cannot be met: {subject} costs {min_cost:g} "
                f"({format_truncated_list(names, _MAX_LISTED_COLUMNS)})."
            )

    if constraints.max_parameters is not None:
        group_sizes = features.group_sizes
        if not features.can_prune_within_columns:
            parameter_counts = 1 + features.encoding_parameter_counts
            group_sizes = np.array(
                [parameter_counts[inputs].sum() for inputs in features.group_inputs]
            )
        input_count = group_sizes[protected_groups].sum() or group_sizes.min()
        network = problem.initial_network
        layer_sizes = [
            max(input_count, constraints.feature_count or 0),
            *[1] * (len(network.weights) - 1),
            network.n_outputs,
        ]
        validate_parameter_count(count_layer_parameters(layer_sizes), constraints.max_parameters)


def count_layer_parameters(layer_sizes: Sequence[int]) -> int:
    """Return the number of weights and biases in a network of `layer_sizes`."""
    return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(layer_sizes))


def validate_parameter_count(min_parameter_count: int, max_parameters: int) -> None:
    """Raise `ValueError` if the smallest possible network exceeds `max_parameters`."""
    if min_parameter_count > max_parameters:
        raise ValueError(
            f"max_parameters={max_parameters} cannot be met: with the fewest inputs and one unit "
            f"in each hidden layer, the network has {min_parameter_count} parameters."
        )


def select_top_groups(
    features: FeatureSpace, ranked_groups: Sequence[int], column_count: int
) -> GroupIndices:
    """Return the protected groups, and the first of `ranked_groups` that make `column_count`."""
    ranked_groups = features.list_removable_groups(ranked_groups)
    group_sizes = features.group_sizes.tolist()
    # Bit n of reachable_counts[i] says that the groups from rank i on can hold exactly n columns.
    reachable_counts = [1]
    mask = (2 << column_count) - 1
    for group in reversed(ranked_groups):
        counts = reachable_counts[-1]
        reachable_counts.append((counts | counts << group_sizes[group]) & mask)
    reachable_counts.reverse()

    selected_groups = sorted(features.protected_groups)
    missing_count = column_count - features.count_columns(selected_groups)
    if missing_count < 0 or not reachable_counts[0] >> missing_count & 1:
        raise ValueError(
            f"n_features_to_select={column_count} cannot be met by whole feature_groups"
            f"{' and always_keep' if selected_groups else ''}."
        )
    for group, later_counts in zip(ranked_groups, reachable_counts[1:], strict=True):
        remaining_count = missing_count - group_sizes[group]
        if remaining_count >= 0 and later_counts >> remaining_count & 1:
            selected_groups.append(group)
            missing_count = remaining_count
    return tuple(sorted(selected_groups))
