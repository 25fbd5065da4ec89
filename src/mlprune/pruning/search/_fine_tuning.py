"""The search of a warm start: further training of a network, which keeps its inputs and units."""

from dataclasses import replace

from mlprune.pruning.search._baseline import fit_baseline
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._progress import report_stage
from mlprune.pruning.search._result import SearchResult

# A shorter run also has a lower learning rate, so it forgets less.
_TRAINING_BUDGETS = (0.03, 0.15, 0.6, 2.5)


def run_fine_tuning(validator: CrossValidator) -> SearchResult:
    """Train the pretrained network for the shortest length that no longer one clearly beats."""
    source = fit_baseline(validator).candidate
    report_stage(validator, "Fine-tuning", source)
    hyperparameters = replace(source.hyperparameters, stops_early=False)
    selected, *longer_runs = validator.evaluate_proposals(
        [
            replace(
                source, stage="warm start", hyperparameters=hyperparameters, training_budget=budget
            )
            for budget in _TRAINING_BUDGETS
        ]
    )
    for candidate in longer_runs:
        if validator.test.compute_loss_difference(candidate, selected).upper_bound < 0:
            selected = candidate
    return SearchResult.from_candidates(validator, [source], selected)
