"""Calibration and ranking of all the blocks, with the matrices of only a few in memory."""

from collections.abc import Iterator, Sequence
from typing import IO

from torch import nn

from mlprune.pytorch._batch_source import BatchSource
from mlprune.pytorch._batches import SpooledList
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._objectives import Objective
from mlprune.pytorch._ranking import UnitRanking, rank_units
from mlprune.pytorch._statistics import MomentAccumulator, collect_statistics

# One pass over the batches serves as many blocks as fit in this, but at least one.
_MAX_BYTES_PER_PASS = 2**30
_BYTES_PER_ELEMENT = 8


class Calibration:
    """Ranks the nodes of each block, and stores the moments for their compensation in `file`.

    Attributes
    ----------
    rankings : only for the blocks that a gradient reaches, and that have more rows than inputs.
    row_counts : the lowest number of rows that a consumer of each block received.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: Sequence[Block],
        batch_source: BatchSource,
        objective: Objective,
        file: IO[bytes],
    ) -> None:
        self.rankings: dict[Block, UnitRanking] = {}
        self.row_counts: dict[Block, int] = {}
        self.gradient_free_blocks: list[Block] = []
        self._accumulators = SpooledList[list[MomentAccumulator]](file)
        self._index_by_block: dict[Block, int] = {}
        for pass_blocks in _partition_blocks(module, blocks):
            self._run_pass(module, pass_blocks, batch_source, objective)

    def load_accumulators(self, block: Block) -> list[MomentAccumulator]:
        """Read the moments of the block's inputs to each of its consumers."""
        return self._accumulators[self._index_by_block[block]]

    def _run_pass(
        self,
        module: nn.Module,
        blocks: Sequence[Block],
        batch_source: BatchSource,
        objective: Objective,
    ) -> None:
        statistics_by_block = collect_statistics(module, blocks, batch_source, objective)
        usable_statistics = {}
        for block, statistics in statistics_by_block.items():
            accumulators = [item.accumulator for item in statistics]
            self.row_counts[block] = min(accumulator.row_count for accumulator in accumulators)
            if not any(item.has_gradient for item in statistics):
                self.gradient_free_blocks.append(block)
            elif self.row_counts[block] > block.input_count:
                usable_statistics[block] = statistics
                self._index_by_block[block] = len(self._accumulators)
                self._accumulators.append(accumulators)
        self.rankings |= rank_units(usable_statistics)


def _partition_blocks(module: nn.Module, blocks: Sequence[Block]) -> Iterator[list[Block]]:
    """Yield consecutive blocks whose covariance and Gram matrices fit in the limit together."""
    pass_blocks: list[Block] = []
    total_bytes = 0
    for block in blocks:
        byte_count = 0
        for layer in block.consumers:
            output_count = module.get_parameter(layer.weight_name).shape[layer.output_axis]
            element_count = block.input_count**2 + min(block.input_count, output_count) ** 2
            byte_count += _BYTES_PER_ELEMENT * element_count
        if pass_blocks and total_bytes + byte_count > _MAX_BYTES_PER_PASS:
            yield pass_blocks
            pass_blocks = []
            total_bytes = 0
        pass_blocks.append(block)
        total_bytes += byte_count
    yield pass_blocks
