"""Track the time and memory of prediction and analysis on in-memory arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

import mlprune
from benchmarks import synthetic
from benchmarks.workloads import compute_hidden_ranks
from mlprune.network import ACTIVATIONS

_MULTIPLY_ADD_BUDGET = 3e8  # For one forward pass over all the rows.
_MIN_ROWS = 4000
_MAX_ROWS = 200_000
_INPUT_CONVERTERS: dict[str, Callable[[np.ndarray], Any]] = {
    "C order": np.ascontiguousarray,
    "Fortran order": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "float64 rows": lambda X: X.astype(np.float64),
    "data frame": synthetic.to_frame,
    "integers": lambda X: (100 * X).astype(np.int16),
    "one row": lambda X: X[:1],
}


class _NetworkBenchmark:
    """Base class for benchmarks of one network on one array."""

    def prepare_workload(
        self,
        shape: str,
        dtype: str = "float32",
        hidden_activation: str = "tanh",
        output_activation: str = "identity",
    ) -> None:
        """Set `network`, and `X` with a row count that gives every `shape` a similar run time."""
        layer_sizes = synthetic.parse_layer_sizes(shape)
        self.network = synthetic.make_network(
            layer_sizes, hidden_activation, dtype, output_activation
        )
        row_count = np.clip(_MULTIPLY_ADD_BUDGET / self.network.n_parameters, _MIN_ROWS, _MAX_ROWS)
        self.X = synthetic.make_inputs(int(row_count), self.network.n_inputs, dtype)
        mlprune.sensitivity(self.network, self.X[:8])  # Trigger the lazy imports before timing.


class _SensitivityAndPrediction(_NetworkBenchmark):
    def time_sensitivity(self, *_: object) -> None:
        mlprune.sensitivity(self.network, self.X, output="response")

    def time_predict(self, *_: object) -> None:
        self.network.predict(self.X)


class Shapes(_SensitivityAndPrediction):
    param_names = ("shape", "dtype")
    params = (["20-10-4", "64-128-64-4", "784-256-10"], ["float32", "float64"])

    def setup(self, shape: str, dtype: str) -> None:
        self.prepare_workload(shape, dtype)

    def time_msa(self, *_: object) -> None:
        mlprune.sensitivity(self.network, self.X, measures=("msa",))

    def time_rank(self, *_: object) -> None:
        compute_hidden_ranks(self.network, self.X)


class NarrowLayer(_NetworkBenchmark):
    """Time a network with many inputs and few hidden units, a typical result of pruning."""

    def setup(self) -> None:
        self.prepare_workload("556-10-6")

    def time_predict(self) -> None:
        self.network.predict(self.X)

    def time_predict_a_batch(self) -> None:
        self.network.predict(self.X[:100])

    def time_rank(self) -> None:
        compute_hidden_ranks(self.network, self.X)


class Rectified(Shapes):
    """Time ReLU networks, which have specialized kernels."""

    params = (["100-64-8", "64-128-64-4"], ["float32", "float64"])

    def setup(self, shape: str, dtype: str) -> None:
        self.prepare_workload(shape, dtype, hidden_activation="relu")


class Activations(_SensitivityAndPrediction):
    param_names = ("activation",)
    params = (list(ACTIVATIONS),)

    def setup(self, activation: str) -> None:
        if activation == "softmax":
            self.prepare_workload("32-64-4", hidden_activation="relu", output_activation="softmax")
        else:
            self.prepare_workload("32-64-4", hidden_activation=activation)


class Deep(_SensitivityAndPrediction):
    def setup(self) -> None:
        self.prepare_workload("30-32-32-32-32-32-32-32-32-2")


class Inputs(_SensitivityAndPrediction):
    param_names = ("form",)
    params = (list(_INPUT_CONVERTERS),)

    def setup(self, form: str) -> None:
        self.prepare_workload("32-64-1")
        self.X = _INPUT_CONVERTERS[form](self.X)


class Threads(_NetworkBenchmark):
    param_names = ("n_jobs",)
    params = ([1, 2],)

    def setup(self, n_jobs: int) -> None:
        self.prepare_workload("100-64-8")

    def time_sensitivity(self, n_jobs: int) -> None:
        mlprune.sensitivity(self.network, self.X, n_jobs=n_jobs)

    def time_predict(self, n_jobs: int) -> None:
        self.network.predict(self.X, n_jobs=n_jobs)

    def time_rank(self, n_jobs: int) -> None:
        compute_hidden_ranks(self.network, self.X, n_jobs)


class Interactions(_NetworkBenchmark):
    param_names = ("activation",)
    params = (["tanh", "relu"],)

    def setup(self, activation: str) -> None:
        self.prepare_workload("20-32-1", hidden_activation=activation)

    def time_interactions(self, activation: str) -> None:
        mlprune.interactions(self.network, self.X[:20_000])

    def peakmem_interactions(self, activation: str) -> None:
        self.time_interactions(activation)


class Explanations:
    def setup(self) -> None:
        self.network = synthetic.make_network((20, 64, 32, 1), "relu")
        self.X, self.y = synthetic.make_regression(2000, 20)

    def time_attributions(self) -> None:
        mlprune.attributions(self.network, self.X)

    def time_response_curves(self) -> None:
        mlprune.response_curves(self.network, self.X)

    def time_significance(self) -> None:
        mlprune.significance(mlprune.MLPRegressor(), self.X, self.y)


class Memory:
    """Detect materialized intermediates: the Jacobian would take 1.3 GB, the activations 200 MB."""

    def setup(self) -> None:
        self.many_output_network = synthetic.make_network((16, 16, 80))
        self.wide_network = synthetic.make_network((16, 200, 1))
        self.X = synthetic.make_inputs(250_000, 16)

    def peakmem_sensitivity(self) -> None:
        mlprune.sensitivity(self.many_output_network, self.X)

    def peakmem_msa(self) -> None:
        mlprune.sensitivity(self.many_output_network, self.X, measures=("msa",))

    def peakmem_predict(self) -> None:
        self.wide_network.predict(self.X)

    def peakmem_predict_integers(self) -> None:
        self.wide_network.predict(np.ones((2_000_000, 16), np.uint8))

    def peakmem_rank(self) -> None:
        compute_hidden_ranks(self.wide_network, self.X)
