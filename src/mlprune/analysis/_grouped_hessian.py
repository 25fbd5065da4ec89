"""Second derivatives by the distinct inputs of a network that has knots or repeated inputs.

The Hessian kernels summarize each pair of input nodes separately. The nodes of a repeated input
change together, so their derivatives must be summed in each row, before they are summarized.
"""

from itertools import accumulate, chain

import numpy as np

from mlprune.analysis._input_nodes import (
    compute_input_node,
    compute_input_nodes,
    differentiate_input_node,
)
from mlprune.model import Model
from mlprune.network import Network

_ELEMENTS_PER_BLOCK = 2**20
_MIN_BLOCK_SIZE = 64
# The largest change of a node in the float64 differences that approximate exact derivatives.
_NODE_STEP = 1e-7


def summarize_grouped_hessian(
    model: Model,
    groups: list[list[int]],
    inputs: np.ndarray,
    steps: np.ndarray | None,
    n_jobs: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the RMS of the Hessians, with shape (n_outputs, n_groups, n_groups).

    `groups` holds the input indices of each distinct input, and `steps` its step for a central
    difference of the Jacobian. If `steps` is None, the derivatives are those at the rows.
    """
    network = model.network
    _, output_scale = network.get_scaling("output")
    layers = Network(
        network.weights, network.biases, network.activations, output_scale=output_scale
    )
    dtype = np.float64 if steps is None else np.result_type(network.dtype, inputs.dtype)
    sums = np.zeros((network.n_outputs, len(groups), len(groups)))
    square_sums = np.zeros_like(sums)
    block_size = _MIN_BLOCK_SIZE + _ELEMENTS_PER_BLOCK // (network.n_outputs * network.n_inputs)
    for start in range(0, len(inputs), block_size):
        block = _HessianBlock(
            model, layers, groups, inputs[start : start + block_size], np.dtype(dtype), n_jobs
        )
        for group_index, group in enumerate(groups):
            if steps is None:
                derivatives = block.differentiate_jacobian(group)
            else:
                derivatives = block.compute_central_difference(group, steps[group_index])
            sums[:, group_index] += derivatives.sum(axis=0)
            square_sums[:, group_index] += np.square(derivatives).sum(axis=0)
    return sums / len(inputs), np.sqrt(square_sums / len(inputs))


class _HessianBlock:
    """Computes differences of the Jacobian by the distinct inputs, for a block of rows.

    `layers` is the model's network as a function of its input nodes.
    """

    def __init__(
        self,
        model: Model,
        layers: Network,
        groups: list[list[int]],
        inputs: np.ndarray,
        dtype: np.dtype,
        n_jobs: int | None,
    ) -> None:
        self._model = model
        self._layers = layers
        self._inputs = inputs.astype(np.float64)
        self._n_jobs = n_jobs
        self._input_order = list(chain.from_iterable(groups))
        self._group_starts = list(accumulate(map(len, groups[:-1]), initial=0))
        self._nodes = compute_input_nodes(model.network, inputs).astype(dtype)
        self._slopes = np.empty(inputs.shape)
        for index, samples in enumerate(self._inputs.T):
            self._slopes[:, index] = differentiate_input_node(model, index, samples)

    def _compute_jacobian(self, nodes: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        jacobian = self._layers.jacobian(nodes, n_jobs=self._n_jobs) * slopes[:, None]
        return np.add.reduceat(jacobian[..., self._input_order], self._group_starts, axis=2)

    def _compute_shifted_jacobian(self, group: list[int], shift: float) -> np.ndarray:
        nodes = self._nodes.copy()
        slopes = self._slopes.copy()
        samples = self._inputs[:, group[0]] + shift
        for index in group:
            nodes[:, index] = compute_input_node(self._model.network, index, samples)
            slopes[:, index] = differentiate_input_node(self._model, index, samples)
        return self._compute_jacobian(nodes, slopes)

    def compute_central_difference(self, group: list[int], step: float) -> np.ndarray:
        """Compute each row's difference quotient of the Jacobian, by the input `group`."""
        upper_jacobian = self._compute_shifted_jacobian(group, step)
        lower_jacobian = self._compute_shifted_jacobian(group, -step)
        return (upper_jacobian - lower_jacobian) / (2 * step)

    def differentiate_jacobian(self, group: list[int]) -> np.ndarray:
        """Compute each row's derivative of the Jacobian by the input `group`, to about 7 digits."""
        max_slopes = np.abs(self._slopes[:, group]).max(axis=1, keepdims=True)
        steps = _NODE_STEP / np.where(max_slopes > 0, max_slopes, 1)
        node_steps = np.zeros_like(self._nodes)
        node_steps[:, group] = self._slopes[:, group] * steps
        jacobian = self._compute_jacobian(self._nodes, self._slopes)
        forward = self._compute_jacobian(self._nodes + node_steps, self._slopes) - jacobian
        backward = jacobian - self._compute_jacobian(self._nodes - node_steps, self._slopes)
        # A step across the kink of a ReLU would give a spike, so the smaller difference is used.
        differences = np.where(np.abs(forward) < np.abs(backward), forward, backward)
        return differences / steps[..., None]
