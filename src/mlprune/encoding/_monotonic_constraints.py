"""The option `monotonic_cst`, which an encoding stores in its numeric features."""

from dataclasses import replace
from typing import Any

from mlprune.data import CATEGORICAL, NUMERIC, Table
from mlprune.encoding._encoding import Encoding
from mlprune.encoding._features import NumericFeature
from mlprune.encoding._targets import TargetCodec


def apply_monotonic_constraints(
    encoding: Encoding, monotonic_cst: Any, table: Table, targets: TargetCodec
) -> Encoding:
    """Return `encoding` with the directions of `monotonic_cst`, for the columns of `table`."""
    direction_by_column = _resolve_directions(monotonic_cst, table)
    if not direction_by_column:
        return encoding
    if targets.is_multilabel or (targets.classes is not None and len(targets.classes) > 2):
        assert targets.classes is not None
        raise ValueError(
            "monotonic_cst needs a regression or one target with two classes, but y has "
            f"{len(targets.classes)} {'labels' if targets.is_multilabel else 'classes'}."
        )
    for column_index in direction_by_column:
        label = table.get_column_label(column_index)
        kind = encoding.column_kinds[column_index]
        if kind != NUMERIC:
            raise ValueError(
                f"monotonic_cst needs a numeric column, but {label!r} holds "
                f"{'text' if kind == CATEGORICAL else 'dates'}."
            )
        if column_index == encoding.exposure_column:
            raise ValueError(f"monotonic_cst names {label!r}, which is the exposure and no input.")
    inputs = tuple(
        replace(feature, direction=direction_by_column.get(feature.column_index, 0))
        if isinstance(feature, NumericFeature)
        else feature
        for feature in encoding.inputs
    )
    return replace(encoding, inputs=inputs)


def _resolve_directions(monotonic_cst: Any, table: Table) -> dict[int, int]:
    """Return the directions that are not 0, by column index."""
    if monotonic_cst is None:
        return {}
    direction_by_key = table.to_column_mapping(monotonic_cst)
    if direction_by_key is None:
        raise ValueError(
            "monotonic_cst must map columns to 1 or -1, or list 1, 0 or -1 for all "
            f"{table.column_count} columns in order; got {monotonic_cst!r}."
        )
    for key, direction in direction_by_key.items():
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst must be 1, 0 or -1, but is {direction!r} for {key!r}.")
    column_indices = table.resolve_columns(direction_by_key, "monotonic_cst")
    pairs = zip(column_indices, direction_by_key.values(), strict=True)
    return {column_index: int(direction) for column_index, direction in pairs if direction}
