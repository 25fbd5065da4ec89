"""Compare the Poisson, Tweedie and quantile losses, and monotonic constraints, with peers."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import geometric_mean
from typing import Any

import numpy as np
from scipy.stats import spearmanr
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance, roc_auc_score

from benchmarks.datasets import Dataset
from benchmarks.quality.boosting import encode_for_trees
from benchmarks.quality.comparisons import SummaryRow
from benchmarks.reporting import print_row, print_table
from mlprune import PrunedMLPRegressor

_POWER_BY_FAMILY = {"poisson": 1.0, "tweedie": 1.5}
_MAX_RATE_PARAMETERS = 500
_GLM_PENALTIES = (0, 1e-3, 1e-2, 0.1, 1, 10)
_QUANTILES = (0.05, 0.95)
_MIN_CONSTRAINED_CORRELATION = 0.05


def compare_rates(datasets: Sequence[Dataset], seed_count: int | None) -> Iterator[SummaryRow]:
    """Compare the deviance of rates, weighted by exposure, with LightGBM's and a GLM's."""
    print_table(
        "Mean deviance on the test rows",
        ["Dataset", "Parameters", "mlprune", "LightGBM", "GLM", "Constant", "Lowest prediction"],
    )
    for dataset in datasets:
        if "exposure" in dataset.metadata:
            yield from _compare_rates(dataset, seed_count or 1)


def _compare_rates(dataset: Dataset, seed_count: int) -> Iterator[SummaryRow]:
    exposure = dataset.metadata["exposure"]
    family = dataset.metadata["family"]
    test_exposures = dataset.X_test[exposure].to_numpy()

    def compute_deviance(rates: np.ndarray) -> float:
        return mean_tweedie_deviance(
            dataset.y_test / test_exposures,
            np.broadcast_to(rates, test_exposures.shape),
            sample_weight=test_exposures,
            power=_POWER_BY_FAMILY[family],
        )

    lightgbm, glm = map(compute_deviance, _predict_peer_rates(dataset))
    constant = compute_deviance(dataset.y.sum() / dataset.X[exposure].sum())
    deviances = []
    for seed in range(seed_count):
        model = PrunedMLPRegressor(
            loss=family, exposure=exposure, max_parameters=_MAX_RATE_PARAMETERS, random_state=seed
        )
        predictions = model.fit(dataset.X, dataset.y).predict(dataset.X_test)
        deviances.append(compute_deviance(predictions / test_exposures))
        cells = (f"{value:.5g}" for value in (deviances[-1], lightgbm, glm, constant))
        print_row(dataset.name, model.model_.n_parameters, *cells, predictions.min())
    deviance = float(np.mean(deviances))
    if family == "poisson":
        gain_ratio = (constant - lightgbm) / (constant - deviance)
        yield SummaryRow(f"{dataset.name}: LightGBM's gain", "mlprune's gain", gain_ratio, 1.0)
    else:
        yield SummaryRow(f"{dataset.name}: deviance", "glum's GLM", deviance / glm, 1.0)


def _predict_peer_rates(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the test rates of default LightGBM, and of glum's GLM with a cross-validated ridge."""
    from glum import GeneralizedLinearRegressorCV, TweedieDistribution
    from lightgbm import LGBMRegressor

    family = dataset.metadata["family"]
    exposures = dataset.X[dataset.metadata["exposure"]].to_numpy()
    exposure_label = str(dataset.X.columns.get_loc(dataset.metadata["exposure"]))
    X, X_test = (frame.drop(columns=exposure_label) for frame in encode_for_trees(dataset))
    glm = GeneralizedLinearRegressorCV(
        family=TweedieDistribution(_POWER_BY_FAMILY[family]),
        link="log",
        alphas=_GLM_PENALTIES[::-1],
        l1_ratio=0,
        scale_predictors=True,
        drop_first=True,
        cv=3,
    )
    lightgbm_rates, glm_rates = (
        peer.fit(X, dataset.y / exposures, sample_weight=exposures).predict(X_test)
        for peer in (LGBMRegressor(objective=family, verbose=-1), glm)
    )
    return lightgbm_rates, glm_rates


def compare_monotonic(datasets: Sequence[Dataset], seed_count: int | None) -> Iterator[SummaryRow]:
    """Constrain each numeric column of a binary task to the sign of its rank correlation."""
    from lightgbm import LGBMClassifier

    print_table(
        "Monotonic classifiers",
        ["Dataset", "Constraints", "Parameters", "Log-loss", "LightGBM's", "AUC", "LightGBM's"],
    )
    for dataset, seed in product(datasets, range(seed_count or 1)):
        if not dataset.is_classification or len(np.unique(dataset.y)) != 2:
            continue
        directions = _choose_directions(dataset)
        X, X_test = encode_for_trees(dataset)
        peer = LGBMClassifier(monotone_constraints=directions, verbose=-1).fit(X, dataset.y)
        model = dataset.make_pruned_estimator(monotonic_cst=directions, random_state=seed)
        model.fit(dataset.X, dataset.y)
        loss, auc = _score_classifier(dataset, model, dataset.X_test)
        peer_loss, peer_auc = _score_classifier(dataset, peer, X_test)
        cells = (f"{value:.4f}" for value in (loss, peer_loss, auc, peer_auc))
        print_row(dataset.name, np.count_nonzero(directions), model.model_.n_parameters, *cells)
        yield SummaryRow(f"{dataset.name}: log-loss", "monotone LightGBM", loss / peer_loss, 1.005)
        yield SummaryRow(f"{dataset.name}: LightGBM's lead in AUC", "", peer_auc - auc, 0.003)


def _choose_directions(dataset: Dataset) -> list[int]:
    is_positive = dataset.y == np.unique(dataset.y)[1]
    directions = []
    for _, column in dataset.X.items():
        correlation = 0
        if column.dtype.kind in "if":
            correlation = spearmanr(column, is_positive, nan_policy="omit").statistic
        is_constrained = abs(correlation) > _MIN_CONSTRAINED_CORRELATION
        directions.append(int(np.sign(correlation)) if is_constrained else 0)
    return directions


def _score_classifier(dataset: Dataset, model: Any, X_test: Any) -> tuple[float, float]:
    auc = roc_auc_score(dataset.y_test, model.predict_proba(X_test)[:, 1])
    return dataset.compute_test_loss(model, X_test), auc


def compare_quantiles(datasets: Sequence[Dataset], seed_count: int | None) -> Iterator[SummaryRow]:
    """Compare 90% prediction intervals with those of two default LightGBM models."""
    from lightgbm import LGBMRegressor

    print_table(
        "The 5% and 95% quantiles",
        ["Dataset", "Parameters", "Coverage", "LightGBM's", "Pinball loss / LightGBM's"],
    )
    loss_ratios = []
    coverages = []
    for dataset, seed in product(datasets, range(seed_count or 1)):
        if dataset.metadata["task"] != "regression" or dataset.y.ndim > 1:
            continue
        X, X_test = encode_for_trees(dataset)
        peer_bounds = [
            LGBMRegressor(objective="quantile", alpha=quantile, verbose=-1)
            .fit(X, dataset.y)
            .predict(X_test)
            for quantile in _QUANTILES
        ]
        model = PrunedMLPRegressor(loss="quantile", quantile=_QUANTILES, random_state=seed)
        bounds = model.fit(dataset.X, dataset.y).predict(dataset.X_test).T
        loss, coverage = _score_intervals(dataset.y_test, *bounds)
        peer_loss, peer_coverage = _score_intervals(dataset.y_test, *peer_bounds)
        loss_ratios.append(loss / peer_loss)
        coverages.append(coverage)
        print_row(dataset.name, model.model_.n_parameters, coverage, peer_coverage, loss_ratios[-1])
    if loss_ratios:
        yield SummaryRow("pinball loss", "default LightGBM", geometric_mean(loss_ratios), 0.95)
        worst_miss = float(np.abs(np.array(coverages) - 0.9).max())
        yield SummaryRow("distance of the coverage from 0.9, worst dataset", "", worst_miss, 0.02)


def _score_intervals(y: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> tuple[float, float]:
    """Return the summed pinball loss of the two bounds, and the fraction of `y` between them."""
    low_quantile, high_quantile = _QUANTILES
    loss = mean_pinball_loss(y, lower, alpha=low_quantile)
    loss += mean_pinball_loss(y, upper, alpha=high_quantile)
    return loss, float(np.mean((lower <= y) & (y <= upper)))
