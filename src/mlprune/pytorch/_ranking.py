"""Ranking of each block's nodes by backward elimination on their saliency."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from mlprune._utils import check_interrupt, limit_blas_threads, set_interrupt_event, track_progress
from mlprune.pruning import Moments, NodeSaliency, SaliencyMatrices
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._statistics import LayerStatistics


@dataclass(frozen=True, eq=False)
class UnitRanking:
    """Ranks the units of a block, with the most important first in `order`.

    `loss_increases[k]` is the estimated increase in loss from keeping only the first k units.
    """

    order: np.ndarray
    loss_increases: np.ndarray

    def get_kept_units(self, width: int) -> np.ndarray:
        """Return the indices of the `width` most important units, ascending."""
        return np.sort(self.order[:width])

    def compute_unexplained_fraction(self, width: int) -> float:
        """Return the loss increase at `width`, as a fraction of that from removing every unit."""
        if self.loss_increases[0] == 0:
            return 0.0
        return float(self.loss_increases[width] / self.loss_increases[0])


def rank_units(
    statistics_by_block: Mapping[Block, Sequence[LayerStatistics]],
) -> dict[Block, UnitRanking]:
    """Return the ranking of each block's units.

    Blocks are ranked in parallel, which scales better than multithreaded BLAS within one block.
    """
    stop_event = threading.Event()
    rankings = {}
    with (
        limit_blas_threads(),
        ThreadPoolExecutor(
            torch.get_num_threads(), initializer=set_interrupt_event, initargs=(stop_event,)
        ) as executor,
        track_progress(len(statistics_by_block), "Ranking", "blocks") as advance,
    ):
        try:
            results = executor.map(
                _rank_block_units, statistics_by_block, statistics_by_block.values()
            )
            for block, ranking in zip(statistics_by_block, results, strict=True):
                rankings[block] = ranking
                advance()
        finally:
            stop_event.set()
    return rankings


def _rank_block_units(block: Block, block_statistics: Sequence[LayerStatistics]) -> UnitRanking:
    """Rank one block's units, pooling its consumers since a unit is removed from all of them."""
    check_interrupt()
    covariances = (statistics.compute_moments().covariance for statistics in block_statistics)
    covariance = np.asarray(sum(covariances) / len(block_statistics))
    gram = sum(statistics.compute_jacobian_gram() for statistics in block_statistics)
    moments = Moments(mean=np.zeros(0), covariance=covariance)  # The saliency ignores the mean.
    saliency = NodeSaliency(SaliencyMatrices(moments, np.asarray(gram)))
    node_inputs = np.arange(block.input_count).reshape(block.width, -1)
    removed_units, saliencies = zip(*saliency.eliminate_groups(node_inputs), strict=True)
    return UnitRanking(
        order=np.array(removed_units[::-1]), loss_increases=np.cumsum([0, *saliencies])[::-1]
    )
