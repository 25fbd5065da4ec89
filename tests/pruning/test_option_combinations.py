"""Check that the search returns a consistent result for pairwise combinations of its options."""

import itertools

import numpy as np
import pandas as pd
import pytest

import mlprune

pytestmark = pytest.mark.filterwarnings("ignore::mlprune.NoSignalWarning")

FACTOR_LEVELS = {
    "task": ["regression", "multi-output regression", "binary", "multiclass", "multilabel"],
    "widths": ["auto", (5,), (160, 130), (6, 5, 4)],
    "shape": [(40, 3), (150, 9), (200, 55), (50, 130), (2500, 5)],
    "has_text": [False, True],
    "entry_point": ["fit", "prune", "prune without y", "prune without retraining"],
    "options": [
        {},
        {"n_features_to_select": 2},
        {"n_units_to_keep": 3},
        {"n_features_to_select": 2, "feature_groups": [["c0", "c1"]]},
        {"always_keep": ["c2"], "cv": 2},
        {"error_goal": 0.4},
        {"error_goal": 0.11},
        {"method": "gap"},
        {"method": "svd"},
        {"method": "gap", "n_features_to_select": 2, "n_units_to_keep": 2},
        {"method": "svd", "n_features_to_select": 2, "n_units_to_keep": 2},
        {"method": "svd", "tolerance": None},
    ],
}
COVERED_FACTOR_PAIRS = [
    ("options", "entry_point"),
    ("options", "widths"),
    ("options", "task"),
    ("task", "widths"),
    ("task", "entry_point"),
    ("shape", "widths"),
    ("shape", "entry_point"),
]
DEFAULT_HIDDEN_LAYER_COUNT = 2


def list_interactions(level_indices):
    """Return the combination of levels that a case has for each of `COVERED_FACTOR_PAIRS`."""
    index_by_factor = dict(zip(FACTOR_LEVELS, level_indices, strict=True))
    return {
        (first, second, index_by_factor[first], index_by_factor[second])
        for first, second in COVERED_FACTOR_PAIRS
    }


def generate_pairwise_cases():
    """Yield a small set of cases that covers every interaction, by randomized greedy selection."""
    rng = np.random.default_rng(0)
    all_cases = list(itertools.product(*(range(len(levels)) for levels in FACTOR_LEVELS.values())))
    uncovered = set().union(*map(list_interactions, all_cases))
    while uncovered:
        sampled_cases = [all_cases[index] for index in rng.integers(len(all_cases), size=300)]
        best_case = max(sampled_cases, key=lambda case: len(list_interactions(case) & uncovered))
        newly_covered = list_interactions(best_case) & uncovered
        if newly_covered:
            uncovered -= newly_covered
            level_by_factor = {
                factor: FACTOR_LEVELS[factor][index]
                for factor, index in zip(FACTOR_LEVELS, best_case, strict=True)
            }
            yield pytest.param(level_by_factor, id="-".join(map(str, best_case)))


def make_dataset(task, shape, has_text, rng):
    X = pd.DataFrame(rng.normal(size=shape)).add_prefix("c")
    signal = np.column_stack([X.c0 + X.c1, X.c0 - X.c1]) + 0.1 * rng.normal(size=(len(X), 2))
    if has_text:
        X["c2"] = rng.choice(list("abc"), len(X))
        X.loc[::5, X.columns[-1]] = None
    else:
        X["c2"] = X.c1 + 0.05 * X.c2  # A nearly collinear column enables whitening.
    targets_by_task = {
        "regression": signal[:, 0],
        "multi-output regression": signal,
        "binary": np.where(signal[:, 0] > 0, "up", "down"),
        "multiclass": np.digitize(signal[:, 0], [-0.5, 0.5]) + 7,
        "multilabel": (signal > 0).astype(int),
    }
    return X, targets_by_task[task]


def run_entry_point(case, X, y, options):
    is_regression = case["task"] in ("regression", "multi-output regression")
    if case["entry_point"] == "fit":
        pruned_class = mlprune.PrunedMLPRegressor if is_regression else mlprune.PrunedMLPClassifier
        estimator = pruned_class(case["widths"], max_iter=3, random_state=0)
        return estimator.set_params(**options).fit(X, y).result_

    source_class = mlprune.MLPRegressor if is_regression else mlprune.MLPClassifier
    source = source_class(case["widths"], max_iter=100, random_state=0)
    source.set_params(early_stopping=False).fit(X, y)
    return mlprune.prune(
        source,
        X,
        None if case["entry_point"] == "prune without y" else y,
        retrain=case["entry_point"] != "prune without retraining",
        **options,
    )


@pytest.mark.parametrize("case", list(generate_pairwise_cases()))
def test_search_result_is_consistent_with_its_options(case, rng):
    X, y = make_dataset(case["task"], case["shape"], case["has_text"], rng)
    options = dict(case["options"])
    if "n_units_to_keep" in options:
        widths = case["widths"]
        layer_count = DEFAULT_HIDDEN_LAYER_COUNT if widths == "auto" else len(widths)
        options["n_units_to_keep"] = [options["n_units_to_keep"]] * layer_count

    result = run_entry_point(case, X, y, options)

    kept_names = [verdict.name for verdict in result.columns if verdict.kept]
    assert kept_names == list(X.columns[np.unique(result.kept_inputs)])
    if "n_features_to_select" in options:
        assert len(kept_names) == options["n_features_to_select"]
    assert set(kept_names) >= set(options.get("always_keep", ()))
    if "n_units_to_keep" in options:
        assert list(result.network.layer_sizes[1:-1]) == options["n_units_to_keep"]
    assert result.network.n_parameters <= result.unpruned.n_parameters
    assert np.isfinite([step.error for step in result.path]).all()


@pytest.mark.parametrize(("shape", "widths"), [((300, 8), (160, 130)), ((60, 1300), "auto")])
def test_large_classifier_drops_most_irrelevant_columns(shape, widths, rng):
    """In networks of this size, the search may prune hidden units before it selects columns."""
    X = rng.normal(size=shape)
    X[:, 3] += np.sign(X[:, 3])
    model = mlprune.PrunedMLPClassifier(widths, max_iter=20, random_state=0).fit(X, X[:, 3] > 0)
    support = model.get_support()
    assert support[3]
    assert support.sum() < X.shape[1] / 2
