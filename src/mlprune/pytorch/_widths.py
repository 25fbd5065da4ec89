"""Selection of block widths, by a fraction or along a greedy path to the smallest module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlprune.pytorch._blocks import Block
from mlprune.pytorch._config_fields import ConfigField
from mlprune.pytorch._costs import CostModel

# By default, the widths of medium and large blocks are aligned for fast matrix products.
_MIN_MEDIUM_WIDTH = 32
_MAX_MEDIUM_WIDTH = 512
_MEDIUM_WIDTH_MULTIPLE = 8
_LARGE_WIDTH_MULTIPLE = 32

# A block that is not listed keeps its original width.
BlockWidths = dict[Block, int]


@dataclass(frozen=True, eq=False)
class CoupledLayers:
    """Groups blocks that must keep the same fraction of their nodes.

    `allowed_widths` has a column for each block, and its rows descend from the original widths.
    """

    blocks: tuple[Block, ...]
    allowed_widths: np.ndarray

    def get_widths(self, row_index: int) -> BlockWidths:
        """Return one row of `allowed_widths`, by block."""
        return dict(zip(self.blocks, self.allowed_widths[row_index].tolist(), strict=True))


class PathPoint(NamedTuple):
    """Holds one choice of widths on the pruning path, with its cost and its estimated loss."""

    cost: float
    loss_increase: float
    widths: BlockWidths


def find_coupled_layers(
    blocks: Sequence[Block], config_fields: Sequence[ConfigField], multiple_of: int | None
) -> list[CoupledLayers]:
    """Group the blocks that share a config field. Every other block is a group of its own."""
    coupled_layers = [
        _couple_blocks(field.blocks, np.array(field.allowed_steps), multiple_of)
        for field in config_fields
    ]
    configured_blocks = {block for field in config_fields for block in field.blocks}
    for block in blocks:
        if block not in configured_blocks:
            steps = np.arange(block.width, 0, -1)
            coupled_layers.append(_couple_blocks((block,), steps, multiple_of))
    return coupled_layers


def _couple_blocks(
    blocks: tuple[Block, ...], steps: np.ndarray, multiple_of: int | None
) -> CoupledLayers:
    """Group `blocks`, whose widths are proportional to the descending `steps`."""
    widths = np.outer(steps, [block.width for block in blocks]) // steps[0]
    multiples = [
        1 if block.has_heads else multiple_of or _get_default_multiple(block.width)
        for block in blocks
    ]
    min_widths = [block.min_width for block in blocks]
    is_allowed = ((widths % multiples == 0) & (widths >= min_widths)).all(axis=1)
    is_allowed[0] = True
    return CoupledLayers(blocks=blocks, allowed_widths=widths[is_allowed])


def _get_default_multiple(width: int) -> int:
    if width > _MAX_MEDIUM_WIDTH:
        return _LARGE_WIDTH_MULTIPLE
    if width >= _MIN_MEDIUM_WIDTH:
        return _MEDIUM_WIDTH_MULTIPLE
    return 1


def select_widths_by_fraction(
    coupled_layers: Sequence[CoupledLayers], keep_fraction: float
) -> BlockWidths:
    """Return the allowed widths nearest to `keep_fraction` of the originals, rounding ties down.

    Heads are all kept. Raises ValueError if a fraction below 1 would remove nothing.
    """
    coupled_layers = [group for group in coupled_layers if not group.blocks[0].has_heads]
    widths: BlockWidths = {}
    for group in coupled_layers:
        ascending_widths = group.allowed_widths[::-1, 0]
        distances = np.abs(ascending_widths - keep_fraction * ascending_widths[-1])
        widths |= group.get_widths(-1 - int(distances.argmin()))
    if keep_fraction < 1 and all(width == block.width for block, width in widths.items()):
        first_group = coupled_layers[0]
        raise ValueError(
            f"keep={keep_fraction:g} removes nothing, because the largest widths that multiple_of "
            f"and any config allow for {first_group.blocks[0].producers[0].name} are "
            f"{first_group.allowed_widths[:3, 0].tolist()}."
        )
    return widths


def select_min_widths(coupled_layers: Sequence[CoupledLayers]) -> BlockWidths:
    """Return the smallest allowed width of each block."""
    return {
        block: width for group in coupled_layers for block, width in group.get_widths(-1).items()
    }


def build_width_path(
    coupled_layers: Sequence[CoupledLayers],
    cost_model: CostModel,
    loss_curve_by_block: Mapping[Block, np.ndarray],
) -> list[PathPoint]:
    """Return a greedy path of widths, from the original module to the smallest one.

    Each step narrows the group with the lowest loss increase per unit of cost saved.
    """
    column_by_block = {block: index for index, block in enumerate(cost_model.blocks)}
    group_columns = [[column_by_block[block] for block in group.blocks] for group in coupled_layers]
    loss_curves: list[Any] = [
        sum(
            loss_curve_by_block[block][widths]
            for block, widths in zip(group.blocks, group.allowed_widths.T, strict=True)
        )
        for group in coupled_layers
    ]
    row_indices = [0] * len(coupled_layers)
    widths = np.array([block.width for block in cost_model.blocks])
    path = [PathPoint(cost=cost_model.compute_cost({}), loss_increase=0.0, widths={})]
    while group_indices := [
        index for index, curve in enumerate(loss_curves) if row_indices[index] + 1 < len(curve)
    ]:
        candidate_widths = np.tile(widths, (len(group_indices), 1))
        loss_increases = np.empty(len(group_indices))
        for position, index in enumerate(group_indices):
            next_row = row_indices[index] + 1
            next_widths = coupled_layers[index].allowed_widths[next_row]
            candidate_widths[position, group_columns[index]] = next_widths
            loss_increases[position] = (
                loss_curves[index][next_row] - loss_curves[index][next_row - 1]
            )
        costs = cost_model.compute_costs(candidate_widths)
        best_position = (loss_increases / (path[-1].cost - costs)).argmin()
        row_indices[group_indices[best_position]] += 1
        widths = candidate_widths[best_position]
        point = PathPoint(
            cost=costs[best_position],
            loss_increase=path[-1].loss_increase + loss_increases[best_position],
            widths=dict(zip(cost_model.blocks, widths.tolist(), strict=True)),
        )
        path.append(point)
    return path
