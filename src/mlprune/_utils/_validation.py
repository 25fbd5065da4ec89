"""Validation of user arguments, and the size limits that are checked before memory is allocated.

NumPy is not imported, so that `mlprune --help` starts quickly.
"""

import math
from collections.abc import Collection, Hashable
from numbers import Integral, Real
from typing import Any

MAX_COLUMNS = 100_000
MAX_CATEGORIES = 10_000
MAX_LAYER_WIDTH = 100_000
MAX_LAYERS = 1_000
MAX_PARAMETERS = 500_000_000
# The uncompressed size of a model file.
MAX_FILE_BYTES = 8_000_000_000
# Pruning and rank analysis allocate square matrices whose side is a hidden layer's width.
MAX_SQUARE_MATRIX_SIZE = 20_000
MAX_SECOND_DERIVATIVES = 20_000_000


def check_limit(size: int, limit: int, description: str) -> None:
    """Raise `ValueError` if `size` exceeds `limit`. `description` is a plural noun phrase."""
    if size > limit:
        raise ValueError(f"{size:,} {description} are more than the limit of {limit:,}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `ValueError` unless `value`, of the parameter `name`, is one of `choices`."""
    if not isinstance(value, Hashable) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")


def check_number(
    name: str,
    value: Any,
    low: float = 0,
    high: float = math.inf,
    *,
    integer: bool = False,
    exclusive_low: bool = False,
    optional: bool = False,
) -> None:
    """Raise `ValueError` unless `value`, of the parameter `name`, is finite and in [low, high].

    `integer` requires an integer, `exclusive_low` excludes `low`, and `optional` accepts None.
    """
    if value is None and optional:
        return
    # bool() keeps mypy from narrowing `value` to an abstract type that it cannot compare.
    has_expected_type = bool(isinstance(value, Integral if integer else Real))
    if has_expected_type:
        satisfies_low = value > low if exclusive_low else value >= low
        if satisfies_low and value <= high and value < math.inf:
            return

    type_description = "an integer" if integer else "a number"
    range_description = f"greater than {low}" if exclusive_low else f"of at least {low}"
    if high < math.inf:
        range_description += f" and at most {high}"
    raise ValueError(f"{name} must be {type_description} {range_description}, not {value!r}.")
