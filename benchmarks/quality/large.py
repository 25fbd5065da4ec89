"""Compare a default fit on large tables with boosting and with a large unpruned network."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import geometric_mean

from benchmarks.datasets import Dataset
from benchmarks.quality.boosting import evaluate_catboost, evaluate_lightgbm
from benchmarks.quality.comparisons import SummaryRow
from benchmarks.reporting import print_row, print_table
from benchmarks.simulated_cores import trace_fit
from benchmarks.timing import measure_cpu_time, measure_wall_time

_PLAIN_PARAMETERS = {"hidden_layer_sizes": (256, 256, 128), "max_iter": 12, "random_state": 0}
_SIMULATED_CORE_COUNT = 16
# CatBoost's time grows with the product of the rows and the classes, to over 30 minutes.
_MAX_CATBOOST_CLASS_COUNT = 2


def compare_defaults(datasets: Sequence[Dataset], seed_count: int | None) -> Iterator[SummaryRow]:
    """Compare the loss and the CPU time of a default fit with those of the peers."""
    print_table(
        "Large tables",
        [
            "Dataset",
            "Test loss",
            "Plain network's",
            "LightGBM's",
            "CatBoost's",
            "Parameters",
            "CPU seconds",
            "Plain network's",
        ],
    )
    loss_ratios = []
    time_ratios = []
    for dataset in datasets:
        plain_model, plain_seconds = measure_cpu_time(
            dataset.make_plain_estimator(n_jobs=1, **_PLAIN_PARAMETERS).fit, dataset.X, dataset.y
        )
        peer_losses = [dataset.compute_test_loss(plain_model), evaluate_lightgbm(dataset)]
        if len(getattr(plain_model, "classes_", ())) <= _MAX_CATBOOST_CLASS_COUNT:
            peer_losses.append(evaluate_catboost(dataset))
        for seed in range(seed_count or 1):
            estimator = dataset.make_pruned_estimator(random_state=seed, n_jobs=1)
            model, seconds = measure_cpu_time(estimator.fit, dataset.X, dataset.y)
            loss = dataset.compute_test_loss(model)
            loss_ratios.append(dataset.compute_loss_ratio(loss, min(peer_losses)))
            time_ratios.append(seconds / plain_seconds)
            peer_cells = [*peer_losses, "not run"][:3]
            print_row(
                dataset.name, loss, *peer_cells, model.model_.n_parameters, seconds, plain_seconds
            )
    yield SummaryRow("test loss, worst dataset", "the best peer", max(loss_ratios), target=1.02)
    yield SummaryRow("CPU time, worst dataset", "the plain network", max(time_ratios), target=4.0)


def compare_thread_counts(
    datasets: Sequence[Dataset], seed_count: int | None
) -> Iterator[SummaryRow]:
    """Time a default fit on one thread and on two, and simulate it on many cores."""
    print_table(
        "Speed-up of a default fit over one thread",
        [
            "Dataset",
            "One thread, s",
            "Two threads, measured",
            "Two cores, simulated",
            f"{_SIMULATED_CORE_COUNT} cores, simulated",
        ],
    )
    measured_speedups = []
    simulated_speedups = []
    for dataset in datasets:
        estimator = dataset.make_pruned_estimator(random_state=0)
        trace = trace_fit(estimator, dataset.X, dataset.y)
        seconds = trace.simulate_seconds(1)
        estimator.set_params(n_jobs=2)
        _, parallel_seconds = measure_wall_time(partial(estimator.fit, dataset.X, dataset.y))
        measured_speedups.append(seconds / parallel_seconds)
        simulated_speedups.append(seconds / trace.simulate_seconds(_SIMULATED_CORE_COUNT))
        print_row(
            dataset.name,
            seconds,
            measured_speedups[-1],
            seconds / trace.simulate_seconds(2),
            simulated_speedups[-1],
        )
    yield SummaryRow(
        "time on two threads", "one thread", 1 / geometric_mean(measured_speedups), target=1 / 1.85
    )
    yield SummaryRow(
        metric=f"time on {_SIMULATED_CORE_COUNT} cores, simulated",
        reference="one thread",
        value=1 / geometric_mean(simulated_speedups),
        target=0.1,
    )
