"""Compare mlprune with other feature selectors, with pivoted QR and with unpruned networks.

Each comparison prints a table of its cases and yields its rows of the summary. If `seed_count` is
None, the comparison uses its default.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from statistics import fmean, geometric_mean, median
from time import perf_counter
from typing import Any, NamedTuple

from sklearn.base import BaseEstimator

from benchmarks.datasets import Dataset
from benchmarks.interpolative_decomposition import compute_pruning_errors
from benchmarks.reporting import is_installed, print_row, print_table
from mlprune import Network, PrunedMLPClassifier, PrunedMLPRegressor

PrunedEstimator = PrunedMLPClassifier | PrunedMLPRegressor


class SummaryRow(NamedTuple):
    """A result, which meets its target if `value <= target`."""

    metric: str
    reference: str  # What `value` is relative to, or empty if it is absolute.
    value: float | str  # A string says why nothing was measured.
    target: float


class PeerSelector(NamedTuple):
    """A feature selector with recorded selections, and the target for mlprune's error ratio."""

    label: str
    target: float


# By their keys under `peer_selections` in index.json.
_PEER_SELECTORS = {
    "lassonet": PeerSelector(label="LassoNet", target=0.75),
    "permutation": PeerSelector(label="permutation importance", target=0.70),
    "lightgbm_rfe": PeerSelector(label="LightGBM elimination", target=0.90),
}


def _filter_numeric(datasets: Sequence[Dataset]) -> list[Dataset]:
    return [dataset for dataset in datasets if dataset.is_numeric]


def _compute_mean_error(dataset: Dataset, models: Iterable[BaseEstimator]) -> float:
    return fmean(dataset.compute_test_error(model.predict(dataset.X_test)) for model in models)


def _time_pruned_fit(dataset: Dataset, **params: Any) -> tuple[PrunedEstimator, float]:
    """Fit a pruning estimator with `params`, and return it with the wall time in seconds."""
    model = dataset.make_pruned_estimator(**params)
    start_time = perf_counter()
    model.fit(dataset.X, dataset.y)
    return model, perf_counter() - start_time


def _evaluate_selection(dataset: Dataset, selected_columns: frozenset[str]) -> float:
    """Return the mean test error of three (64, 32) networks trained on `selected_columns`."""
    columns = [column for column in dataset.X if column in selected_columns]
    errors = []
    for seed in range(3):
        model = dataset.make_plain_estimator(
            hidden_layer_sizes=(64, 32), solver="adam", random_state=seed
        )
        model.fit(dataset.X[columns], dataset.y)
        errors.append(dataset.compute_test_error(model.predict(dataset.X_test[columns])))
    return fmean(errors)


def compare_feature_selection(
    datasets: Sequence[Dataset], seed_count: int | None
) -> Iterator[SummaryRow]:
    """Train the same network on mlprune's columns and on each peer's recorded columns."""
    peer_labels = [selector.label for selector in _PEER_SELECTORS.values()]
    print_table(
        "Feature selection: test error",
        ["Dataset", "Columns", "mlprune", *peer_labels, "mlprune / best peer", "Seconds"],
    )
    ratios_by_peer = defaultdict(list)
    best_peer_ratios = []
    for dataset in datasets:
        evaluate_selection = cache(partial(_evaluate_selection, dataset))
        for size_key, peer_selections in dataset.metadata.get("peer_selections", {}).items():
            selection_size = int(size_key)
            fits = [
                _time_pruned_fit(dataset, n_features_to_select=selection_size, random_state=seed)
                for seed in range(seed_count or 1)
            ]
            models, fit_seconds = zip(*fits, strict=True)
            selections = [frozenset(model.get_feature_names_out()) for model in models]
            max_kept_count = max(map(len, selections))
            if max_kept_count > selection_size:
                raise RuntimeError(
                    f"A fit on {dataset.name} kept {max_kept_count} columns, "
                    f"with n_features_to_select={selection_size}."
                )
            error = fmean(map(evaluate_selection, selections))
            peer_errors = []
            for peer in _PEER_SELECTORS:
                peer_error = evaluate_selection(frozenset(peer_selections[peer]))
                peer_errors.append(peer_error)
                ratios_by_peer[peer].append(dataset.compute_error_ratio(error, peer_error))
            ratio = dataset.compute_error_ratio(error, min(peer_errors))
            best_peer_ratios.append(ratio)
            print_row(dataset.name, selection_size, error, *peer_errors, ratio, fmean(fit_seconds))
    if not best_peer_ratios:
        return

    metric = "test error with the same number of columns"
    for peer, selector in _PEER_SELECTORS.items():
        yield SummaryRow(
            metric=metric,
            reference=selector.label,
            value=geometric_mean(ratios_by_peer[peer]),
            target=selector.target,
        )
    yield SummaryRow(
        metric=metric,
        reference="the best of the three peers",
        value=geometric_mean(best_peer_ratios),
        target=0.95,
    )
    yield SummaryRow(
        metric=metric,
        reference="the best of the three peers, worst case",
        value=max(best_peer_ratios),
        target=1.25,
    )


def _train_single_layer_network(dataset: Dataset, activation: str, seed: int) -> Network:
    """Train 128 hidden units, and return a network with linear outputs and no scaling.

    It maps the standardized inputs to standardized targets or to logits.
    """
    model = dataset.make_plain_estimator(
        hidden_layer_sizes=(128,), activation=activation, solver="adam", random_state=seed
    )
    X, _ = dataset.standardize_inputs()
    network = model.fit(X, dataset.standardize_targets()).network_
    hidden_weight, output_weight = network.weights
    hidden_bias, output_bias = network.biases
    hidden_weight = hidden_weight / network.input_scale[:, None]
    hidden_bias = hidden_bias - network.input_offset @ hidden_weight
    if network.activations[-1] == "softmax":
        # Softmax is invariant to a common shift of the logits, so a shift is not an error.
        output_weight = output_weight - output_weight.mean(axis=1, keepdims=True)
        output_bias = output_bias - output_bias.mean()
    return Network(
        weights=[hidden_weight, output_weight],
        biases=[hidden_bias, output_bias],
        activations=[activation, "identity"],
    )


def compare_unit_pruning(
    datasets: Sequence[Dataset], seed_count: int | None
) -> Iterator[SummaryRow]:
    """Prune a trained layer of 128 units without retraining, by mlprune and by pivoted QR."""
    print_table(
        "Pruning 128 units: output error on the test rows",
        ["Dataset", "Activation", "Units kept", "mlprune", "Pivoted QR", "Ratio"],
    )
    ratios = []
    for dataset in _filter_numeric(datasets):
        X, X_test = dataset.standardize_inputs()
        for activation in ("relu", "tanh"):
            networks = [
                _train_single_layer_network(dataset, activation, seed)
                for seed in range(seed_count or 1)
            ]
            for unit_count in (32, 16):
                errors = [
                    compute_pruning_errors(network, X, X_test, unit_count) for network in networks
                ]
                mlprune_error, qr_error = map(fmean, zip(*errors, strict=True))
                ratio = mlprune_error / qr_error
                ratios.append(ratio)
                print_row(dataset.name, activation, unit_count, mlprune_error, qr_error, ratio)
    if ratios:
        yield SummaryRow(
            metric="output error, 128 units pruned to 32 and 16",
            reference="pivoted QR with a least-squares refit",
            value=geometric_mean(ratios),
            target=0.57,
        )


def _summarize_madelon(
    dataset: Dataset, models: Sequence[PrunedEstimator], error: float
) -> list[SummaryRow]:
    """Return the summary rows for `madelon`, whose relevant columns are known."""
    relevant_columns = set(re.findall(r"V\d+", dataset.metadata["notes"]))
    noise_counts = [len(set(model.get_feature_names_out()) - relevant_columns) for model in models]
    return [
        SummaryRow(metric="madelon: test error", reference="", value=error, target=0.11),
        SummaryRow(
            metric="madelon: noise columns kept, worst seed",
            reference="",
            value=float(max(noise_counts)),
            target=0.0,
        ),
    ]


def compare_defaults(datasets: Sequence[Dataset], seed_count: int | None) -> Iterator[SummaryRow]:
    """Compare default fits with scikit-learn's recorded MLP and mlprune's unpruned estimator."""
    print_table(
        "Default parameters",
        [
            "Dataset",
            "Test error",
            "scikit-learn",
            "Unpruned",
            "Error / scikit-learn",
            "Error / unpruned",
            "Parameters",
            "Columns kept",
            "Slowest fit, s",
        ],
    )
    seeds = range(seed_count or 5)
    sklearn_ratios = []
    unpruned_ratios = []
    size_ratios = []
    kept_fractions = []
    numeric_fit_seconds: list[float] = []
    madelon_rows = []
    for dataset in datasets:
        fits = [_time_pruned_fit(dataset, random_state=seed) for seed in seeds]
        models, fit_seconds = zip(*fits, strict=True)
        error = _compute_mean_error(dataset, models)
        unpruned_models = (
            dataset.make_plain_estimator(random_state=seed).fit(dataset.X, dataset.y)
            for seed in seeds
        )
        unpruned_error = _compute_mean_error(dataset, unpruned_models)
        sklearn_result = dataset.metadata["sklearn_mlp"]
        parameter_count = fmean(model.model_.n_parameters for model in models)
        kept_count = fmean(model.get_support().sum() for model in models)
        column_count = dataset.X.shape[1]

        sklearn_ratios.append(dataset.compute_error_ratio(error, sklearn_result["error"]))
        unpruned_ratios.append(dataset.compute_error_ratio(error, unpruned_error))
        size_ratios.append(parameter_count / sklearn_result["parameters"])
        kept_fractions.append(kept_count / column_count)
        if dataset.is_numeric:
            numeric_fit_seconds += fit_seconds
        if dataset.name == "madelon":
            madelon_rows = _summarize_madelon(dataset, models, error)
        print_row(
            dataset.name,
            error,
            sklearn_result["error"],
            unpruned_error,
            sklearn_ratios[-1],
            unpruned_ratios[-1],
            round(parameter_count),
            f"{kept_count:.3g} of {column_count}",
            max(fit_seconds),
        )

    metric = "test error with default parameters"
    sklearn_label = "scikit-learn's default MLP"
    yield SummaryRow(
        metric=metric, reference=sklearn_label, value=geometric_mean(sklearn_ratios), target=0.80
    )
    yield SummaryRow(
        metric=metric,
        reference="mlprune's unpruned estimator",
        value=geometric_mean(unpruned_ratios),
        target=1.00,
    )
    yield SummaryRow(
        metric=metric,
        reference="mlprune's unpruned estimator, worst dataset",
        value=max(unpruned_ratios),
        target=1.15,
    )
    yield SummaryRow(
        metric="parameters, median", reference=sklearn_label, value=median(size_ratios), target=0.10
    )
    yield SummaryRow(
        metric="columns kept, median",
        reference="all columns",
        value=median(kept_fractions),
        target=0.50,
    )
    if numeric_fit_seconds:
        yield SummaryRow(
            metric="slowest fit on a numeric dataset, s",
            reference="",
            value=max(numeric_fit_seconds),
            target=15.0,
        )
    yield from madelon_rows


def compare_fit_time(datasets: Sequence[Dataset], seed_count: int | None) -> Iterator[SummaryRow]:
    """Compare the time of a default fit with that of LassoNet's default regularization path."""
    make_summary_row = partial(
        SummaryRow, metric="fit time", reference="LassoNet's path", target=0.10
    )
    if not is_installed("lassonet"):
        yield make_summary_row(value="lassonet is not installed")
        return
    from lassonet import LassoNetClassifier, LassoNetRegressor

    print_table("Fit time, s", ["Dataset", "Seed", "mlprune", "LassoNet's path", "Ratio"])
    ratios = []
    for dataset in _filter_numeric(datasets):
        X, _ = dataset.standardize_inputs()
        y = dataset.standardize_targets()
        lassonet_class = LassoNetClassifier if dataset.is_classification else LassoNetRegressor
        for seed in range(seed_count or 1):
            _, mlprune_seconds = _time_pruned_fit(dataset, random_state=seed)
            start_time = perf_counter()
            lassonet_class(verbose=0, random_state=seed, torch_seed=seed).path(X, y)
            lassonet_seconds = perf_counter() - start_time
            ratio = mlprune_seconds / lassonet_seconds
            ratios.append(ratio)
            print_row(dataset.name, seed, mlprune_seconds, lassonet_seconds, ratio)
    if ratios:
        yield make_summary_row(value=geometric_mean(ratios))
