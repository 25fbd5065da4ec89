"""`method="auto"`: the stages of the default search, in order. docs/search.md describes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from mlprune._utils import create_diagnostic
from mlprune.pruning.search._baseline import Baseline, fit_baseline, fit_from_scratch
from mlprune.pruning.search._candidates import Candidate
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._distillation import Distillation, cross_validate_student, distill
from mlprune.pruning.search._elimination import Elimination, ToleranceRule
from mlprune.pruning.search._error_goal import fit_tanh_network
from mlprune.pruning.search._feature_selection import FEATURE_SELECTION, select_features
from mlprune.pruning.search._memorization import (
    has_memorized_rows,
    has_small_lead,
    is_lead_due_to_size,
)
from mlprune.pruning.search._problem import SearchProblem
from mlprune.pruning.search._progress import report_stage
from mlprune.pruning.search._reference_models import fit_constant_model
from mlprune.pruning.search._result import SearchResult, Trace
from mlprune.pruning.search._signal import has_signal
from mlprune.pruning.search._teacher import build_teacher
from mlprune.pruning.search._unit_pruning import prune_units


@dataclass(frozen=True)
class PipelineConfig:
    """The numbers that choose among the stages."""

    # With more training rows, their labels are worth more than an ensemble's augmented samples.
    max_distilled_rows: int = 28_000
    # The exception is a table so noisy that its baseline stays small, unless it is huge.
    max_parameters_per_row: float = 0.1
    max_noisy_rows: int = 200_000
    unit_margin_fraction: float = 0.25  # The rest allows for the noise in the labels.
    budget_tolerance_factor: float = 0.2
    max_checked_students: int = 3
    # With more weights between hidden layers, units are pruned first, which speeds up the rest.
    max_hidden_weights: int = 200_000


PIPELINE = PipelineConfig()


def run_default_search(validator: CrossValidator) -> SearchResult:
    """Fit a baseline, select its features, and prune it or the student of an ensemble."""
    problem = validator.problem
    baseline = fit_baseline(validator)
    if problem.is_pretrained and problem.can_tune_hyperparameters:
        return _search_from_source(validator, baseline.candidate)
    return _search_from_baseline(validator, baseline)


def _search_from_baseline(validator: CrossValidator, baseline: Baseline) -> SearchResult:
    problem = validator.problem
    unpruned = baseline.candidate
    if not _can_distill(problem, unpruned):
        pruning = _prune_columns_and_units(validator, unpruned)
        return SearchResult.from_candidates(validator, pruning.candidates, pruning.selected)

    report_stage(validator, "Selecting features", unpruned)
    selection = select_features(_limit_tolerance(validator), unpruned)
    if problem.allows_constant_model:
        constant = fit_constant_model(validator)
        if not has_signal(validator.test, selection.candidates, constant):
            # There is nothing to distill, and the constant model will replace this selection.
            return SearchResult.from_candidates(validator, selection.candidates, selection.selected)
    report_stage(validator, "Training the teacher", selection.selected)
    teacher = build_teacher(validator, selection.selected, baseline.ranked_hyperparameters)
    report_stage(validator, "Pruning units", teacher.best_member)
    if teacher.best_member.hyperparameters.whiten:
        # Augmented samples would break the near equalities on which the target depends.
        pruning = _prune_units_after(validator, selection, teacher.best_member)
        return SearchResult.from_candidates(validator, pruning.candidates, pruning.selected)

    distillation = distill(validator, teacher)
    pruning = prune_units(
        distillation.validator,
        distillation.student,
        margin_fraction=PIPELINE.unit_margin_fraction,
    )
    return _check_students(validator, selection, distillation, pruning)


def _limit_tolerance(validator: CrossValidator) -> CrossValidator:
    """Return the validator for feature selection.

    Under `max_parameters` the most accurate model is sought, so only useless columns go first.
    """
    problem = validator.problem
    constraints = problem.constraints
    if constraints.max_parameters is None or problem.features.group_costs is not None:
        return validator
    assert constraints.tolerance is not None
    constraints = replace(
        constraints, tolerance=PIPELINE.budget_tolerance_factor * constraints.tolerance
    )
    return CrossValidator(replace(problem, constraints=constraints), validator.executor)


def _can_distill(problem: SearchProblem, baseline: Candidate) -> bool:
    if problem.is_distillation_set:
        return False
    # The distance from a teacher estimates the added loss only to second order.
    if not problem.can_tune_hyperparameters or not problem.arrays.loss.is_smooth:
        return False
    row_count = problem.training_row_count
    is_noisy = baseline.parameter_count <= PIPELINE.max_parameters_per_row * min(
        row_count, PIPELINE.max_noisy_rows
    )
    return row_count <= PIPELINE.max_distilled_rows or is_noisy


def _prune_columns_and_units(validator: CrossValidator, start: Candidate) -> Elimination:
    """Select features and prune units, with every candidate trained on the validator's own rows."""
    constraints = validator.problem.constraints
    candidates: Sequence[Candidate] = [start]
    settings = validator.problem.settings
    can_change_architecture = settings.can_change_widths and settings.can_change_activation
    hidden_weight_count = sum(weights.size for weights in start.networks[0].weights[1:])
    is_large = hidden_weight_count > PIPELINE.max_hidden_weights and not constraints.limits_units
    has_final_widths = constraints.unit_counts is not None and not constraints.retrain
    if constraints.error_goal is not None or has_final_widths or (is_large and constraints.retrain):
        report_stage(validator, "Pruning units", start)
        pruning = prune_units(validator, start, margin_fraction=FEATURE_SELECTION.margin_fraction)
        if constraints.error_goal is not None and can_change_architecture:
            tanh_pruning = prune_units(validator, fit_tanh_network(validator, start))
            candidates = [*pruning.candidates, *tanh_pruning.candidates]
            rule = ToleranceRule(validator.test)
            pruning = Elimination(
                rule.select(candidates, lambda other: other.parameter_count), candidates
            )
        start = pruning.selected
        candidates = pruning.candidates

    report_stage(validator, "Selecting features", start)
    selection = select_features(_limit_tolerance(validator), start, candidates)
    selection = Elimination(selection.selected, [*candidates, *selection.candidates])
    report_stage(validator, "Pruning units", selection.selected)
    return _prune_units_after(validator, selection, selection.selected)


def _prune_units_after(
    validator: CrossValidator, selection: Elimination, start: Candidate
) -> Elimination:
    """Prune the units of `start`, within the tolerance that `selection` has left."""
    # A limit on the columns may already have exceeded the tolerance.
    references = [] if validator.problem.constraints.limits_columns else selection.candidates
    margin_fraction = (
        PIPELINE.unit_margin_fraction if validator.problem.can_tune_hyperparameters else 1
    )
    pruning = prune_units(validator, start, references, margin_fraction)
    return Elimination(pruning.selected, [*selection.candidates, *pruning.candidates])


def _check_students(
    validator: CrossValidator,
    selection: Elimination,
    distillation: Distillation,
    pruning: Elimination,
) -> SearchResult:
    """Select the smallest student that the real rows do not contradict."""
    problem = validator.problem
    test = validator.test
    unpruned = selection.candidates[0]
    traces = [
        Trace(validator, selection.candidates),
        Trace(distillation.validator, pruning.candidates),
    ]
    larger_students = [
        student
        for student in pruning.candidates
        if student.parameter_count > pruning.selected.parameter_count
    ]
    larger_students.sort(key=lambda student: student.parameter_count)
    for student in [pruning.selected, *larger_students][: PIPELINE.max_checked_students]:
        scored = cross_validate_student(validator, distillation, student)
        if problem.is_pretrained and not problem.refit and not problem.constraints.limits_columns:
            # The tolerance is promised against the user's model, on the user's validation rows.
            is_contradicted = scored.error - unpruned.error > test.compute_margin(unpruned.error)
        else:
            is_contradicted = test.is_significantly_worse(scored, [selection.selected])
        if problem.constraints.limits_units or not is_contradicted:
            return SearchResult(unpruned, student, scored, traces)
    return SearchResult.from_candidates(validator, selection.candidates, selection.selected)


def _search_from_source(validator: CrossValidator, source: Candidate) -> SearchResult:
    """Prune a pretrained network, or replace it with new ones.

    It may know more than these rows can teach, so it is replaced only if new ones are as accurate,
    or if it owes its lower error to having been trained on these rows.
    """
    problem = validator.problem
    test = validator.test
    baseline = fit_from_scratch(validator)
    new = baseline.candidate

    @cache
    def search_from_scratch() -> SearchResult:
        return replace(_search_from_baseline(validator, baseline), unpruned=source)

    if test.compute_loss_difference(new, source).upper_bound < 0:
        return search_from_scratch()
    may_be_overfitted = problem.may_be_training_set and has_small_lead(source, new)
    if may_be_overfitted and test.is_accepted(search_from_scratch().cross_validated, [source]):
        return search_from_scratch()

    # Few validation rows would flatter the checkpoint that they select.
    start = replace(source, hyperparameters=replace(source.hyperparameters, stops_early=False))
    result = _search_from_baseline(validator, replace(baseline, candidate=start))
    pruned = result.cross_validated
    if may_be_overfitted:
        is_replaced = is_lead_due_to_size(validator, pruned, search_from_scratch().cross_validated)
    else:
        is_replaced = problem.refit and has_memorized_rows(
            validator, source, new, pruned.parameter_count
        )
    if not is_replaced:
        return result
    return replace(search_from_scratch(), diagnostics=[create_diagnostic("rows_memorized")])
