"""The stages of a search as a progress report names them, and the work that each has ahead."""

from mlprune.pruning.search._candidates import Proposal
from mlprune.pruning.search._cross_validator import CrossValidator

# For each stage, the work from its start to the end of the search, over that of the baseline.
_REMAINING_WORK_FACTORS = {
    "Choosing hyperparameters": 10.0,
    "Growing the network": 4.0,
    "Fine-tuning": 3.5,
    "Selecting features": 3.0,
    "Training the teacher": 3.0,
    "Pruning units": 1.5,
    "Refitting": 0.3,
}


def report_stage(validator: CrossValidator, description: str, proposal: Proposal) -> None:
    """Report the start of a stage, whose networks are about as large as those of `proposal`."""
    remaining_work = _REMAINING_WORK_FACTORS[description] * validator.estimate_work(proposal)
    validator.executor.start_stage(description, remaining_work)
