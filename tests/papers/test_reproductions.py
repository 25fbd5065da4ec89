"""Check that the experiments in benchmarks/papers reproduce the papers' results."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import mlprune.network  # Loads the kernels, so that threadpool_limits applies to them.
from benchmarks.papers import abid, problems, zurada


@pytest.fixture(autouse=True, scope="module")
def single_thread():
    """Use one thread, as the full run does. These networks are too small to benefit from more."""
    with threadpool_limits(1):
        yield


@pytest.mark.parametrize(
    ("column", "expected_ratio", "has_gap"),
    [("avg", 0.497, True), ("abs", 0.446, True), ("max", 0.995, False), ("cor", 0.878, False)],
)
def test_largest_gap_reproduces_table_1(column, expected_ratio, has_gap):
    cut = mlprune.largest_gap(problems.reconstruct_table_1(column))
    expected_inputs = [1, 3, 6, 8, 9] if has_gap else list(range(1, 21))
    assert cut.ratio == pytest.approx(expected_ratio, abs=5e-4)
    assert cut.found == has_gap
    assert list(cut.keep + 1) == expected_inputs


@pytest.mark.parametrize("seed", range(2))
def test_experiment_1_drops_only_x4_and_does_not_converge_without_x3(seed):
    metrics = zurada.run_experiment_1(seed)
    assert metrics["kept as published"] == (1, 2, 3)
    assert metrics["kept when validated"] == (1, 2, 3)
    assert metrics["kept per output"] == (1, 2, 3)
    assert metrics["error all inputs"] <= 0.001
    assert metrics["error without x4"] <= 0.001
    assert metrics["error without x3"] > 0.05


def test_experiment_2_selects_5_of_20_inputs():
    metrics = zurada.run_experiment_2(seed=0)
    for procedure in ("as published", "when validated", "by msa", "by mean_abs"):
        assert metrics[f"kept {procedure}"] == (1, 3, 6, 8, 9)


def test_iris_selection_keeps_the_petal_measurements():
    metrics = zurada.run_iris(seed=0)
    assert {3, 4} <= set(metrics["kept when validated"])
    assert metrics["least significant"] in [(1,), (2,)]
    assert metrics["gap in correlation"] == "False"
    assert metrics["test error rate without x1"] <= 0.1


def test_ishigami_mean_squared_derivatives_are_within_2_percent():
    assert zurada.run_ishigami(seed=0)["worst relative error"] < 0.02


@pytest.mark.parametrize(
    ("problem_name", "published_unit_count", "max_unit_count"),
    [("sine", 11, 5), ("patterns", 29, 10)],
)
def test_svd_reaches_the_published_size_and_auto_is_no_larger(
    problem_name, published_unit_count, max_unit_count
):
    max_rmse = 1.001 * abid.ERROR_GOAL
    svd_outcome = abid.run_pruning(problem_name, "svd as published", seed=0)
    assert svd_outcome.unit_count <= published_unit_count
    assert svd_outcome.rmse <= max_rmse
    for method_name, activation in [
        ("auto", "tanh"),
        ("auto", "logistic"),
        ("auto with default layer sizes", "auto"),
    ]:
        outcome = abid.run_pruning(problem_name, method_name, seed=0, activation=activation)
        assert outcome.unit_count <= min(max_unit_count, svd_outcome.unit_count)
        assert outcome.rmse <= max_rmse


def test_small_initial_weights_prune_more_units_but_miss_the_error_goal():
    narrow_result = abid.train_from_weight_range("sine", weight_range=0.1, seed=0)
    wide_result = abid.train_from_weight_range("sine", weight_range=8, seed=0)
    assert narrow_result.network.layer_sizes[1] < wide_result.network.layer_sizes[1]
    assert wide_result.reached_goal
    assert not narrow_result.reached_goal


def test_svd_needs_fewer_iterations_than_backprop():
    metrics, _ = abid.compare_with_backprop("sine", "adam", seed=0)
    assert metrics["adam: svd iterations"] < metrics["adam: backprop iterations"]


def test_glyphs_and_their_targets_are_distinct():
    X, y = problems.make_patterns()
    assert X.shape == (16, 49)
    assert len(np.unique(X, axis=0)) == 16
    assert len(np.unique(y, axis=0)) == 16
