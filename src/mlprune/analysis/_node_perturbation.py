"""A network's outputs when a few input nodes change, in a time that the others do not add to."""

import numpy as np

from mlprune.network import Network


class NodePerturbation:
    """Evaluates `network` near the rows `nodes`, which are its inputs as the first layer gets them.

    A change is made in the nodes or in the first layer's sums, whichever are fewer. `values` has
    those of the rows, and `tail` is the network that takes them.
    """

    def __init__(self, network: Network, nodes: np.ndarray) -> None:
        first_weights = network.weights[0]
        identity = np.eye(min(first_weights.shape), dtype=network.dtype)
        self._projection = first_weights
        if network.n_inputs == len(identity):
            self._projection = identity
        else:
            first_weights = identity
        self.values = nodes @ self._projection
        self.tail = Network(
            [first_weights, *network.weights[1:]],
            network.biases,
            network.activations,
            output_offset=network.output_offset,
            output_scale=network.output_scale,
        )

    def project(self, node_indices: np.ndarray | list[int], changes: np.ndarray) -> np.ndarray:
        """Return the change in `values` that `changes` of the nodes at `node_indices` cause."""
        # For a single node, `@` is several times slower.
        return np.dot(changes, self._projection[node_indices])

    def predict(self, value_changes: np.ndarray | float, n_jobs: int | None) -> np.ndarray:
        """Return the outputs for `values + value_changes`, which may have more leading axes."""
        values = self.values + value_changes
        rows = values.reshape(int(np.prod(values.shape[:-1])), self.tail.n_inputs)
        return self.tail.predict(rows, n_jobs=n_jobs).reshape(*values.shape[:-1], -1)
