"""Test the search's non-inferiority test on synthetic losses."""

from math import comb, log

import numpy as np
import pytest
from scipy import stats

from mlprune.pruning.search import Candidate, PruningConstraints, has_signal
from mlprune.pruning.search._acceptance import NonInferiorityTest
from mlprune.pruning.search._candidates import Hyperparameters
from mlprune.pruning.search._selection_bias import compute_selection_bias_nats
from mlprune.training import LogLoss, TrainingArrays


def build_test(row_count, tolerance=0.02, inputs=None, targets=None, **options):
    """Build a non-inferiority test. It uses the log-loss if `targets` are all 0 or 1."""
    if inputs is None:
        inputs = np.arange(row_count, dtype=float)[:, None]
    if targets is None:
        # These targets are standardized, so the error of a constant is 1.
        arrays = TrainingArrays(inputs=inputs, targets=np.resize([-1.0, 1.0], (row_count, 1)))
    elif np.isin(targets, (0, 1)).all():
        arrays = TrainingArrays(inputs=inputs, targets=targets, loss=LogLoss())
    else:
        arrays = TrainingArrays(inputs=inputs, targets=targets)
    constraints = PruningConstraints(method="auto", tolerance=tolerance)
    return NonInferiorityTest(arrays, constraints, **options)


def build_candidate(test, losses, group_count=1):
    """Build a candidate that has the validation losses `losses`, and no networks."""
    losses = np.reshape(losses, (len(losses), -1))
    return Candidate(
        group_indices=tuple(range(group_count)),
        input_indices=np.arange(group_count),
        networks=[],
        stage="",
        hyperparameters=Hyperparameters(),
        training_budget=0,
        losses=losses,
        error=test.compute_error(losses),
        parameter_count=0,
    )


def build_regression_candidate(test, residuals, group_count=1):
    """Build a candidate whose losses are the squared-error losses of `residuals`."""
    return build_candidate(test, np.square(residuals) / 2, group_count)


def make_binary_targets(row_count, positive_count):
    """Return a column of targets in which the first `positive_count` rows are positive."""
    targets = np.zeros((row_count, 1))
    targets[:positive_count] = 1
    return targets


@pytest.mark.parametrize(("error_ratio", "expected"), [(0.9, True), (1.018, True), (1.022, False)])
def test_precisely_measured_increase_is_accepted_up_to_the_tolerance(error_ratio, expected, rng):
    test = build_test(5000)
    residuals = 0.5 * rng.normal(size=5000)
    reference = build_regression_candidate(test, residuals)
    candidate = build_regression_candidate(test, error_ratio * residuals)
    assert test.is_accepted(candidate, [reference]) == expected


def test_margin_fraction_limits_the_increase(rng):
    test = build_test(5000)
    residuals = 0.5 * rng.normal(size=5000)
    reference = build_regression_candidate(test, residuals)
    candidate = build_regression_candidate(test, 1.012 * residuals)
    assert test.is_accepted(candidate, [reference], 0.7)
    assert not test.is_accepted(candidate, [reference], 0.5)


@pytest.mark.parametrize(("row_count", "expected"), [(100, False), (100_000, True)])
def test_equal_error_is_accepted_only_with_enough_rows(row_count, expected, rng):
    test = build_test(row_count)
    residuals = 0.5 * rng.normal(size=row_count)
    reference = build_regression_candidate(test, residuals)
    candidate = build_regression_candidate(test, residuals[::-1])
    assert test.is_accepted(candidate, [reference]) == expected


@pytest.mark.parametrize("row_count", [30, 300, 3000])
def test_acceptance_rate_at_the_tolerance_is_low_for_any_sample_size(row_count, rng):
    test = build_test(row_count)
    decisions = []
    for _ in range(300):
        residuals, noise = 0.5 * rng.normal(size=(2, row_count))
        reference = build_regression_candidate(test, residuals)
        candidate = build_regression_candidate(test, residuals + np.sqrt(1.02**2 - 1) * noise)
        decisions.append(test.is_accepted(candidate, [reference]))
    assert np.mean(decisions) < 0.25


def test_standard_error_matches_a_paired_t_test(rng):
    test = build_test(400, targets=(rng.random((400, 1)) < 0.5).astype(float))
    candidate_losses, reference_losses = rng.exponential(size=(2, 400))
    difference = test.compute_loss_difference(
        build_candidate(test, candidate_losses), build_candidate(test, reference_losses)
    )
    expected_statistic = stats.ttest_rel(candidate_losses, reference_losses).statistic
    assert difference.estimate / difference.standard_error == pytest.approx(expected_statistic)
    assert difference.upper_bound == pytest.approx(
        difference.estimate + difference.standard_error, abs=0.01 * difference.standard_error
    )


def test_duplicate_rows_in_a_cluster_do_not_reduce_the_standard_error(rng):
    candidate_residuals, reference_residuals = 0.5 * rng.normal(size=(2, 40))

    def compute_difference(test, copy_count):
        candidate = build_regression_candidate(test, candidate_residuals.repeat(copy_count))
        reference = build_regression_candidate(test, reference_residuals.repeat(copy_count))
        return test.compute_loss_difference(candidate, reference)

    clusters = np.repeat(np.arange(40), 50)
    independent = compute_difference(build_test(40), copy_count=1)
    clustered = compute_difference(build_test(2000, clusters=clusters), copy_count=50)
    assert clustered.standard_error == pytest.approx(independent.standard_error)
    assert clustered.upper_bound == pytest.approx(independent.upper_bound)
    assert clustered.design_effect == pytest.approx(50, rel=0.05)


def test_variance_due_to_few_positives_widens_the_confidence_bound():
    targets = make_binary_targets(1000, positive_count=2)
    test = build_test(1000, targets=targets)
    reference_losses = np.full(1000, 0.01)
    candidate_losses = reference_losses + targets[:, 0]
    difference = test.compute_loss_difference(
        build_candidate(test, candidate_losses), build_candidate(test, reference_losses)
    )
    assert difference.upper_bound - difference.estimate > 1.1 * difference.standard_error


def test_error_floor_is_a_fraction_of_the_gain_on_an_imbalanced_target():
    test = build_test(1000, tolerance=0, targets=make_binary_targets(1000, positive_count=20))
    assert test.compute_margin(0.07) == pytest.approx(
        0.003 * (stats.entropy([0.02, 0.98]) - 0.07), abs=2e-5
    )


def test_margin_is_a_small_fraction_of_the_gain_over_a_constant():
    assert build_test(10).compute_margin(0.99) < 0.06 * 0.01


@pytest.mark.parametrize(("has_rare_input", "expected"), [(True, False), (False, True)])
def test_increase_on_the_rows_of_a_rare_input_is_rejected(has_rare_input, expected, rng):
    indicator = (np.arange(30_000) < 15).astype(float)
    residuals = 0.5 * rng.normal(size=30_000)
    test = build_test(30_000, inputs=indicator[:, None] if has_rare_input else None)
    reference = build_regression_candidate(test, residuals)
    candidate = build_regression_candidate(test, residuals + 3 * indicator)
    assert test.is_accepted(candidate, [reference]) == expected


def test_increase_on_the_target_with_the_lower_error_is_rejected(rng):
    test = build_test(2000, targets=rng.normal(size=(2000, 2)))
    residuals = rng.normal(size=(2000, 2)) * [0.02, 0.9]
    reference = build_regression_candidate(test, residuals)
    candidate = build_regression_candidate(test, residuals * [3, 1])
    assert not test.is_accepted(candidate, [reference])


def test_selection_bias_is_twice_the_information_in_the_selection():
    assert compute_selection_bias_nats(3, 300) == pytest.approx(2 * (log(comb(300, 3)) - 3))
    assert compute_selection_bias_nats(0, 50) == 0
    assert compute_selection_bias_nats(50, 50) == 0


def test_selection_bias_of_a_large_subset_matches_a_simulation(rng):
    """The bias is the gain of a weighted sum of the best-scoring 65% of noise columns."""
    mean_square = np.sort(rng.normal(size=200_000) ** 2)[-130_000:].mean()
    expected = 1300 * (mean_square - 1) ** 2 / (2 * mean_square)
    assert compute_selection_bias_nats(1300, 2000) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("available_group_count", "expected"), [(300, True), (0, False)])
def test_reference_error_is_corrected_for_selection_bias(available_group_count, expected, rng):
    test = build_test(100, available_group_count=available_group_count)
    residuals = 0.15 * rng.normal(size=100)
    references = [
        build_regression_candidate(test, 2 * residuals, group_count=300),
        build_regression_candidate(test, 0.9 * residuals, group_count=5),
    ]
    candidate = build_regression_candidate(test, residuals, group_count=3)
    assert test.is_accepted(candidate, references) == expected


@pytest.mark.parametrize(("error", "expected"), [(0.95, False), (0.3, True)])
def test_gain_over_all_columns_is_rejected_if_selection_bias_explains_it(error, expected):
    test = build_test(100, available_group_count=300)
    unpruned = build_regression_candidate(test, np.full(100, 1.01 * error), group_count=300)
    candidate = build_regression_candidate(test, np.full(100, error), group_count=3)
    assert test.is_accepted(candidate, [unpruned]) == expected


@pytest.mark.parametrize(("is_clustered", "expected"), [(False, True), (True, False)])
def test_signal_detection_accounts_for_clusters(is_clustered, expected, rng):
    clusters = np.repeat(np.arange(20), 100)
    residuals = rng.normal(size=20)[clusters]
    test = build_test(2000, inputs=np.ones((2000, 1)), clusters=clusters if is_clustered else None)
    constant = build_regression_candidate(test, residuals)
    candidate = build_regression_candidate(test, 0.9 * residuals)
    assert has_signal(test, [candidate], constant) == expected


@pytest.mark.parametrize(("effect_size", "expected_rate"), [(0, 0.0), (0.05, 1.0)])
def test_many_weak_effects_are_detected_without_a_gain_in_error(effect_size, expected_rate, rng):
    detections = []
    for _ in range(20):
        X = rng.normal(size=(300, 1)) + rng.normal(size=(300, 8))
        y = effect_size * X.sum(axis=1, keepdims=True) + rng.normal(size=(300, 1))
        test = build_test(300, inputs=X, targets=y)
        constant = build_regression_candidate(test, y)
        candidate = build_regression_candidate(test, y)
        detections.append(has_signal(test, [candidate], constant))
    assert np.mean(detections) == pytest.approx(expected_rate, abs=0.1)
