"""Compare the speed of analysis, training and prediction on in-memory arrays.

A FLOP budget sets the row count of each case, so that all networks take a similar time.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.base import BaseEstimator

import mlprune
from benchmarks import synthetic
from benchmarks.reporting import print_row, print_table
from benchmarks.simulated_cores import trace_fit
from benchmarks.speed import adam_peers, forward_peers, jacobian_peers, parallelism
from benchmarks.speed.cases import FIXED_SHAPES, RunConfig
from benchmarks.speed.jacobian_peers import SensitivityTask
from benchmarks.speed.summary import PeerComparison, SpeedSummary, SpeedTarget
from benchmarks.timing import time_interleaved
from benchmarks.workloads import compute_hidden_ranks

_HAND_DERIVED_PEERS = {
    "jax": jacobian_peers.make_jax_variants,
    "torch": jacobian_peers.make_torch_variants,
    "numpy": jacobian_peers.make_numpy_variants,
}
_ALL_MEASURES = ("msa", "mean_abs", "max_abs", "mean", "std")
# Many inputs and few hidden units, a typical result of pruning.
_NARROW_SHAPES = ("420-12-3", "900-24-1", "150-8-2", "556-10-6")
_ADAM_ROW_COUNT = 2**12
_TWO_THREAD_SPEEDUP = 1.8


def _compute_measures(
    network: mlprune.Network, X: np.ndarray, measure_names: tuple[str, ...]
) -> list[np.ndarray]:
    result = mlprune.sensitivity(network, X, measures=measure_names)
    return [getattr(result, name) for name in measure_names]


def _compute_mean_sensitivity(network: mlprune.Network, X: np.ndarray) -> np.ndarray:
    return mlprune.sensitivity(network, X).mean


def _fit_network(estimator: BaseEstimator, X: np.ndarray, y: np.ndarray) -> mlprune.Network:
    return estimator.fit(X, y).network_


def _fit_with_threads(estimator: BaseEstimator, X: np.ndarray, y: np.ndarray, n_jobs: int) -> None:
    estimator.set_params(n_jobs=n_jobs).fit(X, y)


def _standardize_columns(array: np.ndarray) -> np.ndarray:
    return (array - array.mean(axis=0)) / array.std(axis=0)


def compare_sensitivity(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare all five sensitivity measures with hand-derived code and with `torch.func`."""
    workload = "sensitivity, all measures"
    targets = [
        SpeedTarget(
            workload=workload,
            reference="fastest hand-derived peer",
            mean_ratio=2,
            worst_ratio=1.2,
            peer_names=tuple(_HAND_DERIVED_PEERS),
        ),
        SpeedTarget(
            workload=workload,
            reference="`torch.func`",
            mean_ratio=20,
            worst_ratio=10,
            peer_names=("torch.func",),
        ),
    ]
    peers = _HAND_DERIVED_PEERS | {"torch.func": jacobian_peers.make_torch_func_variants}
    comparison = PeerComparison(summary, targets, peers)
    for case in config.generate_cases():
        row_count = config.choose_row_count(2e9 / case.jacobian_flops, 2**11, 2**17)
        X = case.make_inputs(row_count)
        task = SensitivityTask(
            network=case.network, X=X, use_torch_compile=config.use_torch_compile
        )
        comparison.run_case(
            case,
            row_count=row_count,
            flops=row_count * case.jacobian_flops,
            mlprune_call=partial(_compute_measures, case.network, X, _ALL_MEASURES),
            peer_arguments=[task],
            input_array=X,
        )


def compare_with_neuralsens(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare the sensitivity of single-output networks with NeuralSens."""
    target = SpeedTarget(
        workload="sensitivity, one output",
        reference="`neuralsens`",
        mean_ratio=100,
        peer_names=("neuralsens",),
    )
    peers = {"neuralsens": jacobian_peers.make_neuralsens_variants}
    comparison = PeerComparison(summary, [target], peers)
    for case in config.generate_cases(("32-64-1", "10-10-1"), output_counts=range(1, 2)):
        row_count = config.choose_row_count(3e7 / max(case.layer_sizes) ** 2, 2**8, 2**14)
        X = case.make_inputs(row_count)
        comparison.run_case(
            case,
            row_count=row_count,
            flops=row_count * case.jacobian_flops,
            mlprune_call=partial(_compute_mean_sensitivity, case.network, X),
            peer_arguments=[SensitivityTask(network=case.network, X=X)],
        )


def compare_msa(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare the MSA alone with hand-derived code, for one hidden layer and many outputs.

    mlprune's FLOPs are those of the Gram matrix of the activation derivatives and its quadratic
    forms, or those of the Jacobians if that is less.
    """
    target = SpeedTarget(
        workload="MSA alone, 8 outputs or more",
        reference="fastest hand-derived peer",
        mean_ratio=5,
        peer_names=tuple(_HAND_DERIVED_PEERS),
    )
    comparison = PeerComparison(summary, [target], _HAND_DERIVED_PEERS)
    for case in config.generate_cases(
        ("100-64-8", "784-256-10"), max_hidden_layers=1, output_counts=range(8, 11)
    ):
        row_count = config.choose_row_count(4e9 / case.jacobian_flops, 2**13, 2**17)
        X = case.make_inputs(row_count)
        task = SensitivityTask(
            network=case.network, X=X, msa_only=True, use_torch_compile=config.use_torch_compile
        )
        input_count, width, output_count = case.layer_sizes
        gram_flops = row_count * case.forward_flops + 2 * input_count * output_count * width**2
        if case.activation != "relu":  # For ReLU, the Gram matrix is a population count.
            gram_flops += row_count * width**2
        comparison.run_case(
            case,
            row_count=row_count,
            flops=min(gram_flops, row_count * case.jacobian_flops),
            mlprune_call=partial(_compute_measures, case.network, X, ("msa",)),
            peer_arguments=[task],
        )


def compare_adam(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare Adam. mlprune's time is all of `fit`, with validation, scaling and importances."""
    workload = "Adam, same batches and epochs"
    targets = [
        SpeedTarget(
            workload=workload,
            reference="a JAX `scan`",
            mean_ratio=2,
            worst_ratio=1.1,
            peer_names=("jax",),
        ),
        SpeedTarget(
            workload=workload, reference="scikit-learn", mean_ratio=5, peer_names=("sklearn",)
        ),
        SpeedTarget(
            workload=workload, reference="eager PyTorch", mean_ratio=5, peer_names=("torch",)
        ),
    ]
    peers = {
        "jax": adam_peers.make_jax_variants,
        "sklearn": adam_peers.make_sklearn_variants,
        "torch": adam_peers.make_torch_variants,
    }
    comparison = PeerComparison(summary, targets, peers)
    for case in config.generate_cases():
        row_count = config.choose_row_count(_ADAM_ROW_COUNT, 1, _ADAM_ROW_COUNT)
        X = case.make_inputs(row_count)
        y = case.network.predict(X)
        y += y.std() * synthetic.make_inputs(row_count, y.shape[1], case.dtype, seed=2)
        X = _standardize_columns(X)
        y = _standardize_columns(y)
        epoch_flops = row_count * case.training_flops
        epoch_count = 4 if config.quick else int(np.clip(2e10 / epoch_flops, 16, 64))
        estimator = adam_peers.make_mlprune_estimator(case.network, epoch_count)
        task = adam_peers.TrainingTask(
            initial_network=adam_peers.compute_initial_network(estimator, X, y),
            X=X,
            y=y,
            epoch_count=epoch_count,
        )
        comparison.run_case(
            case,
            row_count=row_count * epoch_count,
            flops=epoch_flops * epoch_count,
            mlprune_call=partial(_fit_network, estimator, X, y),
            peer_arguments=[task],
            to_comparable=task.compute_error_reduction,
            # scikit-learn adds epsilon before the bias correction, so its trajectory differs.
            tolerance=0.2,
        )


def compare_hidden_rank(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare `hidden_rank` with NumPy activations followed by SciPy's `svdvals`."""
    target = SpeedTarget(
        workload="`hidden_rank`",
        reference="activations, then `svdvals`",
        mean_ratio=5,
        worst_ratio=2,
        peer_names=("scipy",),
    )
    comparison = PeerComparison(summary, [target], {"scipy": forward_peers.make_scipy_variants})
    for case in config.generate_cases((*FIXED_SHAPES, _NARROW_SHAPES[-1])):
        row_count = config.choose_row_count(1e9 / case.gram_flops, 100_000, 2**19)
        X = case.make_inputs(row_count)
        comparison.run_case(
            case,
            row_count=row_count,
            flops=row_count * case.gram_flops,
            mlprune_call=partial(compute_hidden_ranks, case.network, X),
            peer_arguments=[case.network, X],
            input_array=X,
        )


def compare_prediction(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare `predict` with ONNX Runtime, on five batch sizes from 1 to 20,000 rows."""
    target = SpeedTarget(
        workload="`predict`",
        reference="ONNX Runtime",
        mean_ratio=1.7,
        worst_ratio=0.95,
        peer_names=("onnxruntime",),
    )
    peers = {"onnxruntime": forward_peers.make_onnxruntime_variants}
    comparison = PeerComparison(summary, [target], peers)
    rng = np.random.default_rng(config.seed)
    for case in config.generate_cases((*FIXED_SHAPES, *_NARROW_SHAPES)):
        # Random sizes cover small batches, and batches that do not divide into whole tiles.
        random_row_counts = rng.integers(low=[2, 30, 131], high=[30, 131, 2000]).tolist()
        for row_count in (1, *random_row_counts, 20_000):
            X = case.make_inputs(row_count)
            comparison.run_case(
                case,
                row_count=row_count,
                flops=row_count * case.forward_flops,
                mlprune_call=partial(case.network.predict, X),
                peer_arguments=[case.network, X],
                input_array=X,
            )


def compare_thread_counts(config: RunConfig, summary: SpeedSummary) -> None:
    """Measure the speed-up from a second thread, and simulate a default fit on 16 cores."""
    make_target = partial(SpeedTarget, reference="one thread", mean_ratio=_TWO_THREAD_SPEEDUP)
    if parallelism.CORE_COUNT < 2:
        summary.record_skip(make_target(workload="two threads"), "needs two cores")
        return
    print_table(
        "Two threads", ["Workload", "Case", "One thread, ms", "Two threads, ms", "Speed-up"]
    )

    def measure_speedup(workload: str, case_label: str, call: Callable[..., object]) -> None:
        calls = {"serial": partial(call, n_jobs=1), "parallel": partial(call, n_jobs=2)}
        seconds = time_interleaved(calls, config.round_count).seconds
        speedup = seconds["serial"] / seconds["parallel"]
        summary.record_ratio(make_target(workload=f"two threads: {workload}"), case_label, speedup)
        print_row(workload, case_label, 1e3 * seconds["serial"], 1e3 * seconds["parallel"], speedup)

    for case in config.generate_cases():
        for operation in case.operations:
            min_rows = 100_000 if operation.name == "rank" else 2**12
            row_count = config.choose_row_count(3e9 / operation.flops_per_row, min_rows, 2**20)
            X = case.make_inputs(row_count)
            call = partial(operation.function, case.network, X)
            measure_speedup(operation.name, f"{case}, {row_count:,} rows", call)

    max_iter = 5 if config.quick else "auto"
    estimator = mlprune.PrunedMLPRegressor(max_iter=max_iter, random_state=config.seed)
    data_shapes = [(200, 6)] if config.quick else [(1000, 10), (8000, 30)]
    simulated_rows = []
    for row_count, column_count in data_shapes:
        X, y = synthetic.make_regression(row_count, column_count, config.seed)
        case_label = f"{row_count:,} by {column_count}"
        measure_speedup("search", case_label, partial(_fit_with_threads, estimator, X, y))
        trace = trace_fit(estimator, X, y)
        seconds = trace.simulate_seconds(1)
        simulated_rows.append((case_label, seconds, seconds / trace.simulate_seconds(16)))
    print_table(
        "A default fit on 16 cores, simulated",
        ["Dataset", "One thread, s", "Speed-up"],
        simulated_rows,
    )
