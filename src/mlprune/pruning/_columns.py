"""Column-level views of the inputs: feature groups and feature costs."""

import numpy as np

from mlprune._utils import PruningOptions, check_number
from mlprune.data import Table
from mlprune.preparation import PreparedDataset
from mlprune.pruning.search import FeatureSpace

_DEFAULT_FEATURE_COST = 1

type _ColumnGroup = tuple[int, ...]


def build_feature_space(
    dataset: PreparedDataset, options: PruningOptions, is_sampled: bool = False
) -> FeatureSpace:
    """Return the feature groups of `dataset`, with the protection and the costs of `options`.

    Constant columns are dropped before the search, unless `options` requires them. If `is_sampled`,
    no column counts as constant, because it may vary outside the sample.
    """
    table = dataset.raw_data.table
    encoding = dataset.model.encoding
    column_indices = encoding.input_columns
    protected_columns = table.resolve_columns(options.always_keep, "always_keep")

    inputs_by_column: dict[int, list[int]] = {}
    for input_index, column in enumerate(column_indices.tolist()):
        inputs_by_column.setdefault(column, []).append(input_index)

    varying_columns = column_indices if is_sampled else column_indices[~dataset.constant_mask]
    searched_columns = {*varying_columns.tolist(), *protected_columns}
    all_groups = _partition_columns(table, options, list(inputs_by_column))
    column_groups = [group for group in all_groups if searched_columns.intersection(group)]

    requested_count = options.n_features_to_select
    if requested_count is not None:
        if not len(protected_columns) <= requested_count <= len(inputs_by_column):
            # scikit-learn's estimator checks match "1 feature(s)".
            raise ValueError(
                f"n_features_to_select is {requested_count}, but must be between the "
                f"{len(protected_columns)} columns in always_keep and the "
                f"{len(inputs_by_column)} feature(s) that can be used."
            )
        constant_groups = [group for group in all_groups if searched_columns.isdisjoint(group)]
        while sum(map(len, column_groups)) < requested_count:
            column_groups.append(constant_groups.pop(0))
        column_groups.sort()

    input_groups = [
        np.concatenate([inputs_by_column[column] for column in group]) for group in column_groups
    ]
    protected_groups = frozenset(
        index for index, group in enumerate(column_groups) if set(protected_columns) & set(group)
    )
    return FeatureSpace(
        group_inputs=input_groups,
        group_sizes=np.array([len(group) for group in column_groups], int),
        column_indices=column_indices,
        encoding_parameter_counts=encoding.parameter_counts,
        input_directions=encoding.input_directions if encoding.input_directions.any() else None,
        protected_groups=protected_groups,
        group_costs=_resolve_group_costs(table, options, column_groups),
    )


def _partition_columns(
    table: Table, options: PruningOptions, columns: list[int]
) -> list[_ColumnGroup]:
    """Partition `columns` into `options.feature_groups` and singletons, in sorted order."""
    group_by_column: dict[int, _ColumnGroup] = {column: (column,) for column in columns}
    for members in table.resolve_feature_groups(options.feature_groups):
        group = tuple(sorted(group_by_column.keys() & members))
        for column in group:
            if len(group_by_column[column]) > 1:
                raise ValueError(
                    f"Column {table.get_column_label(column)!r} is in several feature_groups, but "
                    "may be in only one."
                )
            group_by_column[column] = group
    return sorted(set(group_by_column.values()))


def _resolve_group_costs(
    table: Table, options: PruningOptions, column_groups: list[_ColumnGroup]
) -> np.ndarray | None:
    """Return each group's feature cost, or None if `options` has no costs and no `max_cost`.

    The cost of a group is the highest that `feature_costs` specifies for any of its columns.
    """
    feature_costs = options.feature_costs
    if feature_costs is None and options.max_cost is None:
        return None

    cost_by_key = {} if feature_costs is None else table.to_column_mapping(feature_costs)
    if cost_by_key is None:
        raise ValueError(
            "feature_costs must map columns to costs, or list the costs of all "
            f"{table.column_count} columns in order; got shape {np.shape(feature_costs)}."
        )
    for key, cost in cost_by_key.items():
        check_number(f"The cost of {key!r} in feature_costs", cost)

    columns = table.resolve_columns(cost_by_key, "feature_costs")
    cost_by_column = dict(zip(columns, cost_by_key.values(), strict=True))
    group_costs = []
    for group in column_groups:
        column_costs = [cost_by_column[column] for column in group if column in cost_by_column]
        group_costs.append(max(column_costs, default=_DEFAULT_FEATURE_COST))
    return np.array(group_costs, float)
