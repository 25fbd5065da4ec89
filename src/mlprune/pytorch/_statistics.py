"""The calibration pass, which estimates the two matrices of the saliency for each consumer layer.

They are the covariance of the layer's inputs, and the Gram matrix of the gradients at those inputs.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from mlprune._utils import track_progress
from mlprune.pruning import Moments
from mlprune.pytorch._batch_source import Batch, BatchSource, HeadOutputs
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._dense import DenseCall, DenseCallInterceptor, DenseLayer
from mlprune.pytorch._objectives import Objective
from mlprune.pytorch._runner import get_non_padding_mask, promote_to_float32, require_finite

# Every row's weight includes this fraction of the mean gradient norm.
_BASE_ROW_WEIGHT_FRACTION = 0.1
_MIN_ROW_WEIGHT = 1e-20
# The ridge penalty, as a fraction of a unit's variance, when there are as many units as rows. It
# scales with the square of that ratio.
_RIDGE_STRENGTH = 0.3
# The penalty grows at this rate with the unexplained fraction, up to its full strength.
_RIDGE_RAMP_SLOPE = 10
_MIN_RIDGE_FRACTION = 1e-7
# For the penalty, this fraction of the mean variance is added to each unit's variance.
_MEAN_VARIANCE_FRACTION = 0.1
_JITTER = 1e-24  # Relative to the largest variance. It keeps the covariance invertible.
_GRAM_TILE_SIZE = 256


class MomentAccumulator:
    """Accumulates the weighted mean and covariance of rows.

    For numerical stability, the sums are taken about the mean of the first batch.
    """

    _pivot: torch.Tensor
    _sums: torch.Tensor
    _scatter: torch.Tensor

    def __init__(self) -> None:
        self.row_count = 0
        self.total_weight = 0.0

    def add_rows(self, rows: torch.Tensor, row_weights: torch.Tensor) -> None:
        """Add a batch of weighted rows to the sums."""
        if len(rows) == 0:
            return
        rows = rows.to(row_weights.dtype)
        if self.row_count == 0:
            column_count = rows.shape[1]
            dtype = _get_accumulator_dtype(rows)
            self._pivot = rows.mean(0)
            self._sums = rows.new_zeros(column_count, dtype=dtype)
            self._scatter = rows.new_zeros(column_count, column_count, dtype=dtype)
        sqrt_weights = row_weights.sqrt()
        weighted_rows = (rows - self._pivot).mul_(sqrt_weights[:, None])
        self._sums += sqrt_weights @ weighted_rows
        _accumulate_lower_gram(self._scatter, weighted_rows)
        self.row_count += len(rows)
        self.total_weight += float(row_weights.sum())

    def compute_moments(
        self, has_bias: bool, unexplained_fraction: float, regressor_count: int
    ) -> Moments:
        """Return the mean and the ridge-regularized covariance, for a least-squares regression.

        Without a bias to absorb the mean, the result holds uncentered second moments instead.
        A regression with a small `unexplained_fraction` has little noise, and is penalized less.
        """
        mean_offset = as_array(self._sums) / self.total_weight
        mean = as_array(self._pivot) + mean_offset
        covariance = _symmetrize_lower(as_array(self._scatter)) / self.total_weight
        covariance -= np.outer(mean_offset, mean_offset)
        variances = covariance.diagonal().clip(0)

        # The penalty keeps a unit that was active on few rows from being used to predict others.
        full_ridge_fraction = _RIDGE_STRENGTH * (regressor_count / self.row_count) ** 2
        ramp = min(_RIDGE_RAMP_SLOPE * unexplained_fraction, 1)
        ridge_fraction = full_ridge_fraction * ramp + _MIN_RIDGE_FRACTION
        smoothed_variances = variances + _MEAN_VARIANCE_FRACTION * variances.mean()
        jitter = _JITTER * (variances.max() or 1)
        ridge = ridge_fraction * smoothed_variances + jitter
        covariance[np.diag_indices(len(mean))] = variances + ridge
        if has_bias:
            return Moments(mean=mean, covariance=covariance)
        return Moments(mean=np.zeros_like(mean), covariance=covariance + np.outer(mean, mean))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return `tensor` as a float64 NumPy array."""
    return tensor.detach().cpu().double().numpy()


def _get_accumulator_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the widest floating-point dtype that the device of `tensor` supports."""
    return torch.float32 if tensor.is_mps else torch.float64


def _accumulate_lower_gram(gram: torch.Tensor, rows: torch.Tensor) -> None:
    """Add `rows.T @ rows` to the lower triangle of `gram`, at about half the full cost."""
    for start in range(0, rows.shape[1], _GRAM_TILE_SIZE):
        stop = start + _GRAM_TILE_SIZE
        gram[start:stop, :stop] += rows[:, start:stop].T @ rows[:, :stop]


def _symmetrize_lower(matrix: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix that has the lower triangle of `matrix`."""
    return np.tril(matrix) + np.tril(matrix, -1).T


@dataclass
class LayerCall:
    """Holds the inputs and output gradients of one dense layer call, on the rows in `row_mask`."""

    layer: DenseLayer
    inputs: torch.Tensor
    gradients: torch.Tensor
    row_weights: torch.Tensor
    row_mask: torch.Tensor


def record_layer_calls(
    module: nn.Module, batch: Batch, objective: Objective, layers: Collection[DenseLayer]
) -> list[LayerCall]:
    """Run one forward and one backward pass on `batch`, and return every call of `layers`."""
    recorded_inputs = []
    perturbations = []

    def record_call(layer: DenseLayer, inputs: torch.Tensor, run_layer: DenseCall) -> torch.Tensor:
        outputs = run_layer()
        if layer not in layers:
            return outputs
        # The gradient with respect to an added zero equals that with respect to the outputs, even
        # if they are later modified in place.
        perturbation = outputs.new_zeros(()).expand_as(outputs).requires_grad_()
        perturbations.append(perturbation)
        recorded_inputs.append((layer, inputs.detach().clone()))
        return outputs + perturbation

    with torch.enable_grad(), DenseCallInterceptor(module, record_call):
        heads = batch.compute_finite_heads(module, objective.uses_logits)
    gradients = _backpropagate_cotangents(heads, objective.sample_cotangents(heads), perturbations)
    row_masks = _compute_row_masks(batch, gradients)
    calls = []
    for (layer, inputs), gradient in zip(recorded_inputs, gradients, strict=True):
        row_mask = row_masks[gradient.shape[:-1]]
        input_rows = select_masked_rows(inputs, row_mask)
        gradient_rows = select_masked_rows(gradient, row_mask)
        require_finite(batch.inputs, [input_rows.sum(), gradient_rows.sum()], batch.index)
        call = LayerCall(
            layer=layer,
            inputs=input_rows,
            gradients=gradient_rows,
            row_weights=compute_row_weights(gradient_rows),
            row_mask=row_mask,
        )
        calls.append(call)
    return calls


def _backpropagate_cotangents(
    heads: HeadOutputs, cotangents: HeadOutputs, leaves: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return the vector-Jacobian product for each of `leaves`; zero if no head depends on it."""
    head_indices = [index for index, head in enumerate(heads) if head.requires_grad]
    if not head_indices:
        return [promote_to_float32(torch.zeros_like(leaf)) for leaf in leaves]
    gradients = torch.autograd.grad(
        outputs=[heads[index] for index in head_indices],
        inputs=leaves,
        grad_outputs=[cotangents[index] for index in head_indices],
        materialize_grads=True,
    )
    return [promote_to_float32(gradient) for gradient in gradients]


def _compute_row_masks(
    batch: Batch, gradients: Sequence[torch.Tensor]
) -> dict[torch.Size, torch.Tensor]:
    """Return a mask of the rows to use, for each leading shape among `gradients`.

    Padding has zero gradient. A row with a nonzero gradient in any layer is used in every layer
    with that shape.
    """
    row_masks: dict[torch.Size, torch.Tensor] = {}
    for gradient in gradients:
        row_shape = gradient.shape[:-1]
        row_mask = gradient.any(-1)
        # If the split is by rows, the batch's mask would also select the validation rows.
        if batch.batch_source.selects_validation_rows is None:
            non_padding_mask = get_non_padding_mask(batch.inputs, row_shape)
            if non_padding_mask is not None:
                row_mask = non_padding_mask | row_mask
        if row_shape in row_masks:
            row_mask = row_mask | row_masks[row_shape]
        row_masks[row_shape] = row_mask
    return row_masks


def compute_row_weights(gradients: torch.Tensor) -> torch.Tensor:
    """Return regression weights that favor the rows to which the outputs are most sensitive."""
    norms = gradients.norm(dim=1)
    return norms + _BASE_ROW_WEIGHT_FRACTION * norms.mean() + _MIN_ROW_WEIGHT


def select_masked_rows(tensor: torch.Tensor, row_mask: torch.Tensor) -> torch.Tensor:
    """Return the rows of `tensor` where `row_mask` is true, as a matrix."""
    if row_mask.all():
        return tensor.reshape(row_mask.numel(), -1)
    return tensor[row_mask]


class LayerStatistics:
    """Accumulates the moments and the gradient Gram matrix of a block's units, at one consumer."""

    def __init__(self, module: nn.Module, block: Block, layer: DenseLayer) -> None:
        self.layer = layer
        self.accumulator = MomentAccumulator()
        # Weights are held as (inputs, outputs).
        full_weight = module.get_parameter(layer.weight_name).movedim(layer.input_axis, 0)
        input_indices = block.get_input_indices(layer)
        self._input_indices = torch.as_tensor(input_indices, device=full_weight.device)
        self._is_identity_selection = np.array_equal(input_indices, np.arange(len(full_weight)))
        self.weight = promote_to_float32(full_weight[self._input_indices])
        # The Gram matrix is accumulated on whichever side of the layer is smaller.
        unit_count, output_count = self.weight.shape
        self._is_gram_of_inputs = unit_count < output_count
        gram_size = min(unit_count, output_count)
        gram_dtype = _get_accumulator_dtype(full_weight)
        self._gram = full_weight.new_zeros(gram_size, gram_size, dtype=gram_dtype)

    def add_call(self, call: LayerCall) -> None:
        """Add the rows of one call of the layer to the statistics."""
        activations = call.inputs
        if not self._is_identity_selection:
            activations = activations[:, self._input_indices]
        self.accumulator.add_rows(activations, call.row_weights)
        gradients = call.gradients
        if self._is_gram_of_inputs:
            gradients = gradients @ self.weight.T
        _accumulate_lower_gram(self._gram, gradients)

    @property
    def has_gradient(self) -> bool:
        return bool(self._gram.any())

    def compute_moments(self) -> Moments:
        """Return the moments of the block's units, with the full ridge penalty."""
        return self.accumulator.compute_moments(
            has_bias=self.layer.bias_name is not None,
            unexplained_fraction=1,
            regressor_count=len(self.weight),
        )

    def compute_jacobian_gram(self) -> np.ndarray:
        """Return the Gram matrix of the gradients with respect to the block's units.

        It is summed over the rows, not averaged, so that a block with more rows weighs more.
        """
        gram = _symmetrize_lower(as_array(self._gram))
        if self._is_gram_of_inputs:
            return gram
        weight = as_array(self.weight)
        return weight @ gram @ weight.T


def collect_statistics(
    module: nn.Module, blocks: Sequence[Block], batch_source: BatchSource, objective: Objective
) -> dict[Block, list[LayerStatistics]]:
    """Return the statistics of each consumer of each block, from one pass over the batches."""
    statistics_by_block = {
        block: [LayerStatistics(module, block, consumer) for consumer in block.consumers]
        for block in blocks
    }
    statistics_by_layer: dict[DenseLayer, list[LayerStatistics]] = {}
    for block_statistics in statistics_by_block.values():
        for statistics in block_statistics:
            statistics_by_layer.setdefault(statistics.layer, []).append(statistics)
    with track_progress(len(batch_source), "Calibrating", "batches") as advance:
        for batch in batch_source:
            for call in record_layer_calls(module, batch, objective, statistics_by_layer):
                for statistics in statistics_by_layer[call.layer]:
                    statistics.add_call(call)
            advance()
    return statistics_by_block
