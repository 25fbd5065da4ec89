"""Each block's curve of loss against width, corrected by a measurement on held-out rows.

The saliency is too low in two cases, by a factor that differs among the blocks. It treats the rows
of a layer as independent, but the errors of pooled tokens add up. And where few rows decide the
outputs, as a class token does, the ranking and the compensation overfit them.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from mlprune._utils import show_progress, track_progress
from mlprune.pytorch._batch_source import BatchSource
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._compensation import WeightCompensator

# A cut with less than this fraction of a block's saliency says little about the scale of the rest.
_NEGLIGIBLE_SALIENCY_FRACTION = 1e-3
# A few batches may hardly use a block, such as one expert of a mixture.
_MIN_SCALE = 0.25


@torch.no_grad()
def measure_loss_curves(
    compensator: WeightCompensator, blocks: Sequence[Block], validation_batches: BatchSource
) -> dict[Block, np.ndarray]:
    """Halve each block alone, and correct its saliencies by the divergence of the outputs.

    Together, the measurements take about as long as one forward pass over the training batches, or
    over one batch for each block if that is more.
    """
    rankings = compensator.calibration.rankings
    curves = {block: rankings[block].loss_increases for block in blocks}
    if len(blocks) < 2:
        return curves
    training_batches = compensator.batch_source
    batch_count = max(1, len(training_batches) // len(blocks))
    batches = list(islice(validation_batches.iter_low_discrepancy(), batch_count))
    reference_heads = [batch.compute_heads(compensator.module) for batch in batches]
    # The saliencies are sums over the training rows.
    row_ratio = len(training_batches) * training_batches.row_fraction
    row_ratio /= len(batches) * validation_batches.row_fraction
    with track_progress(len(blocks), "Measuring", "blocks") as advance:
        for block in blocks:
            width = max(block.min_width, (block.width + 1) // 2)
            if width < block.width:
                with show_progress(False):
                    module = compensator.build_pruned_module({block: width})
                divergence = sum(
                    compensator.objective.compute_divergence(heads, batch.compute_heads(module))
                    for batch, heads in zip(batches, reference_heads, strict=True)
                )
                curves[block] = correct_curve(curves[block], width, row_ratio * float(divergence))
            advance()
    return curves


def correct_curve(saliencies: np.ndarray, width: int, measured_loss: float) -> np.ndarray:
    """Scale the `saliencies` of each width, so that they reach `measured_loss` at `width`."""
    prior = _NEGLIGIBLE_SALIENCY_FRACTION * saliencies[0] + np.finfo(float).tiny
    curve = saliencies * max(_MIN_SCALE, (measured_loss + prior) / (saliencies[width] + prior))
    # No scale can lift the saliency of an overfitted block, which is nearly zero.
    removed_counts = np.arange(len(curve))[::-1]
    unexplained_loss = max(0, measured_loss - curve[width])
    return curve + unexplained_loss * (removed_counts / removed_counts[width]) ** 2
