"""Compare mlprune with gradient boosting, with default parameters and at equal model size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean, geometric_mean, median
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.datasets import Dataset
from benchmarks.quality.comparisons import PrunedEstimator, SummaryRow
from benchmarks.reporting import print_row, print_table
from benchmarks.timing import measure_cpu_time

PLOT_PATH = "loss_by_size.svg"
_METHOD_NAMES = ("mlprune", "LightGBM", "CatBoost")
_TOLERANCES = (0.02, 0.1, 0.3, 1.0)
_TREE_DEPTHS = (1, 2, 4, 6)
_LEARNING_RATES = (0.1, 0.3, 0.8)
_STUMP_SIZE = 3  # One split and two leaf values.


def encode_for_trees(dataset: Dataset) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and test inputs with text columns as categories, missing included."""
    frame = pd.concat([dataset.X, dataset.X_test])
    frame = frame.set_axis([str(index) for index in range(frame.shape[1])], axis=1)
    text_columns = frame.select_dtypes(exclude=["number", "bool"]).columns
    frame[text_columns] = frame[text_columns].fillna("").astype(str).astype("category")
    return frame[: len(dataset.X)], frame[len(dataset.X) :]


def fit_catboost(dataset: Dataset, X: pd.DataFrame, **params: Any) -> Any:
    """Fit CatBoost with `params` on `X`, the encoded training inputs."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    estimator_class = CatBoostClassifier if dataset.is_classification else CatBoostRegressor
    categorical_columns = list(X.select_dtypes("category").columns)
    model = estimator_class(
        cat_features=categorical_columns, verbose=0, allow_writing_files=False, **params
    )
    return model.fit(X, dataset.y)


def fit_lightgbm(dataset: Dataset, X: pd.DataFrame, **params: Any) -> Any:
    """Fit LightGBM with `params` on `X`, the encoded training inputs."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    estimator_class = LGBMClassifier if dataset.is_classification else LGBMRegressor
    return estimator_class(verbose=-1, **params).fit(X, dataset.y)


def evaluate_catboost(dataset: Dataset, **params: Any) -> float:
    """Fit CatBoost with `params`, and return its test loss."""
    X, X_test = encode_for_trees(dataset)
    return dataset.compute_test_loss(fit_catboost(dataset, X, **params), X_test)


def evaluate_lightgbm(dataset: Dataset, **params: Any) -> float:
    """Fit LightGBM with `params`, and return its test loss."""
    X, X_test = encode_for_trees(dataset)
    return dataset.compute_test_loss(fit_lightgbm(dataset, X, **params), X_test)


def _fit_pruned_estimator(dataset: Dataset, **params: Any) -> PrunedEstimator:
    return dataset.make_pruned_estimator(**params).fit(dataset.X, dataset.y)


def compare_defaults(datasets: Sequence[Dataset], seed_count: int | None) -> Iterator[SummaryRow]:
    """Compare mlprune, CatBoost and LightGBM in the same run, all with default parameters.

    Times are CPU times, so that they do not depend on the number of threads.
    """
    print_table(
        "Comparison with gradient boosting",
        [
            "Dataset",
            "Test loss",
            "Loss / CatBoost",
            "Loss / LightGBM",
            "Parameters",
            "Columns kept",
            "CPU seconds",
            "CatBoost CPU seconds",
            "Worst loss / unpruned",
        ],
    )
    catboost_ratios = []
    lightgbm_ratios = []
    parameter_counts = []
    kept_fractions = []
    time_ratios = []
    all_unpruned_ratios = []
    for dataset in datasets:
        catboost_loss, catboost_seconds = measure_cpu_time(evaluate_catboost, dataset)
        fits = [
            measure_cpu_time(_fit_pruned_estimator, dataset, random_state=seed)
            for seed in range(seed_count or 5)
        ]
        models, fit_seconds = zip(*fits, strict=True)
        losses = [dataset.compute_test_loss(model) for model in models]
        unpruned_losses = [dataset.compute_test_loss(model.at_step(0)) for model in models]
        unpruned_ratios = list(
            map(dataset.compute_loss_ratio, losses, unpruned_losses, strict=True)
        )
        mean_loss = fmean(losses)
        kept_count = fmean(model.get_support().sum() for model in models)
        column_count = dataset.X.shape[1]

        catboost_ratios.append(dataset.compute_loss_ratio(mean_loss, catboost_loss))
        lightgbm_ratios.append(dataset.compute_loss_ratio(mean_loss, evaluate_lightgbm(dataset)))
        parameter_counts.append(fmean(model.model_.n_parameters for model in models))
        kept_fractions.append(kept_count / column_count)
        time_ratios.append(fmean(fit_seconds) / catboost_seconds)
        all_unpruned_ratios += unpruned_ratios
        print_row(
            dataset.name,
            mean_loss,
            catboost_ratios[-1],
            lightgbm_ratios[-1],
            round(parameter_counts[-1]),
            f"{kept_count:.3g} of {column_count}",
            fmean(fit_seconds),
            catboost_seconds,
            max(unpruned_ratios),
        )

    yield SummaryRow(
        metric="test loss",
        reference="default CatBoost",
        value=geometric_mean(catboost_ratios),
        target=0.92,
    )
    yield SummaryRow(
        metric="test loss, worst dataset",
        reference="default CatBoost",
        value=max(catboost_ratios),
        target=1.07,
    )
    yield SummaryRow(
        metric="test loss",
        reference="default LightGBM",
        value=geometric_mean(lightgbm_ratios),
        target=1.0,
    )
    yield SummaryRow(
        metric="parameters, median", reference="", value=median(parameter_counts), target=1000.0
    )
    yield SummaryRow(
        metric="columns kept, median",
        reference="all columns",
        value=median(kept_fractions),
        target=0.70,
    )
    yield SummaryRow(
        metric="CPU time",
        reference="default CatBoost",
        value=geometric_mean(time_ratios),
        target=0.5,
    )
    yield SummaryRow(
        metric="fraction of fits with a loss ratio above 1.05",
        reference="the same fit before pruning",
        value=fmean(ratio > 1.05 for ratio in all_unpruned_ratios),
        target=0.10,
    )


def _tune_peers_within_size(dataset: Dataset, max_size: int) -> tuple[float, float]:
    """Return the lowest test losses of LightGBM and CatBoost over a hyperparameter grid.

    Each model has at most `max_size` splits and leaf values in total.
    """
    class_count = len(np.unique(dataset.y)) if dataset.is_classification else 0
    output_count = class_count if class_count > 2 else 1
    lightgbm_loss = np.inf
    catboost_loss = np.inf
    for depth, learning_rate in product(_TREE_DEPTHS, _LEARNING_RATES):
        leaf_count = 2**depth
        # LightGBM grows one tree for each output in each round.
        round_count = max_size // (output_count * (2 * leaf_count - 1))
        if round_count > 0:
            loss = evaluate_lightgbm(
                dataset,
                n_estimators=round_count,
                num_leaves=leaf_count,
                learning_rate=learning_rate,
            )
            lightgbm_loss = min(lightgbm_loss, loss)
        # CatBoost's oblivious trees have one split for each level, and vector-valued leaves.
        round_count = max_size // (output_count * leaf_count + depth)
        if round_count > 0:
            loss = evaluate_catboost(
                dataset, iterations=round_count, depth=depth, learning_rate=learning_rate
            )
            catboost_loss = min(catboost_loss, loss)
    return lightgbm_loss, catboost_loss


def compare_at_equal_size(
    datasets: Sequence[Dataset], seed_count: int | None
) -> Iterator[SummaryRow]:
    """Fit with increasing tolerances, and compare with the best boosted trees of each size."""
    print_table(
        "Test loss relative to default CatBoost",
        ["Dataset", "Tolerance", "Parameters", *_METHOD_NAMES],
    )
    rows_by_tolerance = defaultdict(list)
    for dataset in datasets:
        reference_loss = evaluate_catboost(dataset)
        for tolerance, seed in product(_TOLERANCES, range(seed_count or 1)):
            model = _fit_pruned_estimator(dataset, tolerance=tolerance, random_state=seed)
            parameter_count = model.model_.n_parameters
            # The smallest model of either peer is one stump for each output.
            max_size = max(parameter_count, _STUMP_SIZE * model.n_outputs_)
            losses = [dataset.compute_test_loss(model), *_tune_peers_within_size(dataset, max_size)]
            loss_ratios = [dataset.compute_loss_ratio(loss, reference_loss) for loss in losses]
            rows_by_tolerance[tolerance].append([parameter_count, *loss_ratios])
            print_row(dataset.name, tolerance, parameter_count, *loss_ratios)

    means = np.exp([np.log(rows).mean(axis=0) for rows in rows_by_tolerance.values()])
    _plot_loss_by_size(sizes=means[:, 0], loss_ratios=means[:, 1:])
    for tolerance, (size, mlprune_ratio, *peer_ratios) in zip(_TOLERANCES, means, strict=True):
        yield SummaryRow(
            metric=(
                f"tolerance {tolerance:g}: {size:.0f} parameters, "
                f"{mlprune_ratio:.2f} of CatBoost's loss"
            ),
            reference="the better peer of that size",
            value=mlprune_ratio / min(peer_ratios),
            target=1.0,
        )


def _plot_loss_by_size(sizes: np.ndarray, loss_ratios: np.ndarray) -> None:
    """Write `PLOT_PATH`. `loss_ratios` has a row per tolerance and a column per method."""
    from matplotlib.figure import Figure

    figure = Figure((6, 3.6), layout="constrained")
    ax = figure.subplots()
    ax.axhline(1, color="0.6", lw=1, ls=":", label="default CatBoost")
    for name, method_ratios in zip(_METHOD_NAMES, loss_ratios.T, strict=True):
        ax.plot(sizes, method_ratios, "o-", label=name)
    for tolerance, x, y in zip(_TOLERANCES, sizes, loss_ratios[:, 0], strict=True):
        ax.annotate(f"{tolerance:g}", (x, y), (-6, -12), textcoords="offset points", ha="right")
    ax.set(xscale="log", xlabel="parameters", ylabel="test loss over default CatBoost's")
    ax.margins(0.12)
    ax.legend(frameon=False)
    figure.savefig(PLOT_PATH, metadata={"Date": None})
