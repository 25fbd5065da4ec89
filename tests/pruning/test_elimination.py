"""Test the elimination loop, the growth of capacity and the ranking of knots in isolation."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

from mlprune import Network
from mlprune.pruning.search._elimination import (
    LimitRule,
    Schedule,
    ToleranceRule,
    run_backward_elimination,
)
from mlprune.pruning.search._knot_ranking import keep_knots, rank_knots
from mlprune.training import grow_capacity, list_capacities


@dataclass(frozen=True)
class SizedCandidate:
    size: int
    error: float


@dataclass
class StepRanker:
    """Returns candidates whose error is 1 from `required_size` on, and 2 below it."""

    required_size: int

    def get_size(self, candidate):
        return candidate.size

    def prune(self, source, max_size):
        size = min(int(max_size), source.size - 1)
        return SizedCandidate(size, 1 + (size < self.required_size)) if size > 0 else None


class ExactTest:
    def is_accepted(self, candidate, references, margin_fraction):
        return candidate.error == 1

    def is_significantly_worse(self, candidate, references, margin_multiple=1):
        return candidate.error > 1


HALVING_SCHEDULE = Schedule(lambda _: 0.5, resolution=0)


@pytest.mark.parametrize("required_size", [1, 2, 3, 37, 500, 999, 1000])
def test_elimination_finds_the_smallest_accepted_size_in_logarithmic_steps(required_size):
    elimination = run_backward_elimination(
        SizedCandidate(1000, 1),
        StepRanker(required_size),
        HALVING_SCHEDULE,
        ToleranceRule(ExactTest()),
    )
    assert elimination.selected.size == required_size
    assert len(elimination.candidates) < 2.5 * math.log2(1000)


def test_limit_rule_selects_a_rejected_size():
    rule = LimitRule(lambda candidate: candidate.size <= 125)
    start = SizedCandidate(1000, 1)
    elimination = run_backward_elimination(start, StepRanker(600), HALVING_SCHEDULE, rule)
    assert [candidate.size for candidate in elimination.candidates] == [1000, 500, 250, 125]
    assert elimination.selected.size == 125


def test_capacity_grows_only_until_the_error_stops_falling():
    errors = iter([0.8, 0.9, 0.1])
    best_error = grow_capacity(1.0, range(3), lambda _: next(errors), lambda new, old: new < old)
    assert best_error == 0.8
    assert list(errors) == [0.1]


def test_more_rows_afford_a_larger_capacity():
    small_table_widths = list_capacities(500, 20, 1, run_count=5)[-1].widths
    large_table_widths = list_capacities(500_000, 20, 1)[-1].widths
    assert sum(small_table_widths) < sum(large_table_widths)
    assert large_table_widths == (256, 256, 128)


def test_collinear_knots_are_removed_first_without_changing_the_outputs(rng):
    positions = np.arange(-3.0, 4.0)
    network = Network(
        [np.ones((1, 1))],
        [np.zeros(1)],
        ["identity"],
        knot_positions=positions[None],
        knot_values=np.abs(positions - 1)[None],
    )
    inputs = rng.uniform(-3, 3, size=(500, 1))
    *collinear, (corner_saliency, _, corner_index) = rank_knots(network, inputs, np.ones(1))
    assert [saliency for saliency, _, _ in collinear] == pytest.approx([0] * 4)
    assert positions[corner_index] == 1
    # The line between the end points is 8/3 above the corner.
    assert corner_saliency == pytest.approx((8 / 3) ** 2 / 3)

    pruned = keep_knots(network, np.isin(positions, [-3, 1, 3])[None])
    assert pruned.knot_counts.tolist() == [3]
    np.testing.assert_allclose(pruned.predict(inputs), np.abs(inputs - 1))
