"""The piecewise-linear functions of a network's inputs, without their padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlprune.network import Network


class InputFunction(NamedTuple):
    """The knots of the piecewise-linear function of the input at `input_index`."""

    input_index: int
    positions: np.ndarray
    values: np.ndarray

    def interpolate(self, x: np.ndarray) -> np.ndarray:
        """Evaluate the function at the scaled inputs `x`."""
        return np.interp(x, self.positions, self.values)

    def compute_slopes(self) -> np.ndarray:
        """Compute the slope to the right of each knot, which is 0 for the last."""
        return np.append(np.diff(self.values) / np.diff(self.positions), 0)


class KnotTable(NamedTuple):
    """The concatenated knots of several functions.

    Those of the input `input_indices[i]` are in the slice from `starts[i]` to `starts[i + 1]`.
    """

    input_indices: np.ndarray
    starts: np.ndarray
    positions: np.ndarray
    values: np.ndarray

    @classmethod
    def from_functions(cls, functions: Sequence[InputFunction]) -> KnotTable:
        """Concatenate the knots of at least one function."""
        knot_counts = [len(function.positions) for function in functions]
        return cls(
            input_indices=np.array([function.input_index for function in functions]),
            starts=np.cumsum([0, *knot_counts]),
            positions=np.concatenate([function.positions for function in functions]),
            values=np.concatenate([function.values for function in functions]),
        )


def list_input_functions(network: Network) -> list[InputFunction]:
    """List the function of each input of `network` that has knots."""
    if network.knot_positions is None or network.knot_values is None:
        return []
    return [
        InputFunction(
            input_index=index,
            positions=network.knot_positions[index, :count],
            values=network.knot_values[index, :count],
        )
        for index, count in enumerate(network.knot_counts.tolist())
        if count
    ]


def pad_knots(functions: Sequence[InputFunction], input_count: int) -> dict[str, np.ndarray]:
    """Return the keyword arguments that give `functions` to a `Network` of `input_count` inputs."""
    max_knot_count = max((len(function.positions) for function in functions), default=0)
    positions = np.full((input_count, max_knot_count), np.nan)
    values = positions.copy()
    for function in functions:
        positions[function.input_index, : len(function.positions)] = function.positions
        values[function.input_index, : len(function.values)] = function.values
    return {"knot_positions": positions, "knot_values": values}
