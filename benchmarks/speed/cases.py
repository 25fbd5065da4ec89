"""Define the networks to time, and the number of rows for each."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mlprune
from benchmarks import synthetic
from benchmarks.workloads import compute_hidden_ranks
from mlprune import Network

FIXED_SHAPES = ("20-10-4", "32-64-1", "100-64-8", "64-128-64-4", "784-256-10")
_MIN_RANDOM_WIDTH = 5
_MAX_RANDOM_HIDDEN_WIDTH = 512
_MAX_RANDOM_INPUT_COUNT = 800
_QUICK_ROW_COUNT = 512


class Operation(NamedTuple):
    """A pass over the rows, which is called as ``function(network, X, n_jobs=...)``."""

    name: str
    function: Callable[..., object]
    flops_per_row: int


def get_case_activation(case_index: int) -> str:
    """Return the hidden activation of the case at `case_index`: tanh and ReLU alternate."""
    return "tanh" if case_index % 2 == 0 else "relu"


@dataclass(frozen=True)
class Case:
    """A network with linear outputs. FLOP counts are per row, and cover only matrix products."""

    layer_sizes: tuple[int, ...]
    activation: str
    dtype: str

    def __str__(self) -> str:
        return f"{synthetic.format_layer_sizes(self.layer_sizes)} {self.activation} {self.dtype}"

    @cached_property
    def network(self) -> Network:
        return synthetic.make_network(self.layer_sizes, self.activation, self.dtype)

    @property
    def operations(self) -> list[Operation]:
        return [
            Operation(
                name="sensitivity", function=mlprune.sensitivity, flops_per_row=self.jacobian_flops
            ),
            Operation(name="predict", function=Network.predict, flops_per_row=self.forward_flops),
            Operation(name="rank", function=compute_hidden_ranks, flops_per_row=self.gram_flops),
        ]

    def make_inputs(self, row_count: int) -> np.ndarray:
        """Return `row_count` random input rows for the network."""
        return synthetic.make_inputs(row_count, self.layer_sizes[0], self.dtype)

    @property
    def layer_flops(self) -> list[int]:
        return [2 * weight.size for weight in self.network.weights]

    @property
    def forward_flops(self) -> int:
        return sum(self.layer_flops)

    @property
    def jacobian_flops(self) -> int:
        return self.forward_flops + self.layer_sizes[-1] * sum(self.layer_flops[:-1])

    @property
    def training_flops(self) -> int:
        return 3 * self.forward_flops - self.layer_flops[0]

    @property
    def gram_flops(self) -> int:
        return sum(self.layer_flops[:-1]) + sum(width**2 for width in self.layer_sizes[1:-1])


@dataclass(frozen=True)
class RunConfig:
    """The command-line options of a run, and the cases and sizes that follow from them."""

    seed: int
    random_shape_count: int
    dtypes: Sequence[str]
    quick: bool
    use_torch_compile: bool
    data_directory: Path | None

    @property
    def round_count(self) -> int:
        return 1 if self.quick else 5

    def generate_cases(
        self,
        fixed_shapes: Sequence[str] = FIXED_SHAPES,
        max_hidden_layers: int = 3,
        output_counts: range = range(1, 11),
    ) -> Iterator[Case]:
        """Yield `fixed_shapes`, then random shapes with log-uniform widths, in each dtype."""
        rng = np.random.default_rng(self.seed)

        def draw_width(max_width: int) -> int:
            return round(_MIN_RANDOM_WIDTH * (max_width / _MIN_RANDOM_WIDTH) ** rng.random())

        if self.quick:
            fixed_shapes = fixed_shapes[:1]
        architectures = [
            (synthetic.parse_layer_sizes(shape), get_case_activation(index))
            for index, shape in enumerate(fixed_shapes)
        ]
        for _ in range(self.random_shape_count):
            hidden_layer_count = rng.integers(max_hidden_layers) + 1
            hidden_sizes = [draw_width(_MAX_RANDOM_HIDDEN_WIDTH) for _ in range(hidden_layer_count)]
            input_count = draw_width(_MAX_RANDOM_INPUT_COUNT)
            output_count = int(rng.choice(output_counts))
            activation = str(rng.choice(["relu", "tanh"]))
            architectures.append(((input_count, *hidden_sizes, output_count), activation))
        for layer_sizes, activation in architectures:
            for dtype in self.dtypes:
                yield Case(layer_sizes=layer_sizes, activation=activation, dtype=dtype)

    def choose_row_count(self, requested: float, min_rows: int, max_rows: int) -> int:
        """Round `requested` to a power of two, and clip it to [`min_rows`, `max_rows`].

        A power of two divides into equal chunks, so no peer compiles its last chunk separately.
        """
        if self.quick:
            return _QUICK_ROW_COUNT
        power_of_two = 2 ** round(math.log2(requested))
        return min(max(power_of_two, min_rows), max_rows)
