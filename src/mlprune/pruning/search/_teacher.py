"""The teacher: an ensemble of the folds' networks, which labels any rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

import numpy as np

from mlprune.network import Network
from mlprune.pruning.search._candidates import Candidate, Hyperparameters
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._proposals import create_untrained_proposal
from mlprune.training import TrainingArrays


@dataclass(frozen=True)
class TeacherConfig:
    """The numbers that steer the construction of the ensemble."""

    # Over all the folds, about this many more networks are trained on the selected columns.
    new_network_count: int = 5
    max_entry_count: int = 3  # of the grid
    lasso_factor: float = 0.3  # Once the columns are selected, the lasso mostly adds bias.
    selection_round_count: int = 6  # So few rounds give weights too coarse to overfit.


TEACHER = TeacherConfig()


@dataclass(frozen=True, eq=False)
class Teacher:
    """A weighted mean of candidates on the same columns, and its out-of-fold losses.

    The first member is the most accurate one.
    """

    weight_by_member: dict[Candidate, float]
    losses: np.ndarray

    @classmethod
    def from_candidates(cls, validator: CrossValidator, candidates: Sequence[Candidate]) -> Teacher:
        """Weight `candidates` by greedy ensemble selection (Caruana et al., 2004)."""
        arrays = validator.test.arrays
        outputs = [validator.predict_out_of_fold(candidate) for candidate in candidates]
        members = []
        output_sums = np.zeros_like(arrays.targets)
        for member_count in range(1, TEACHER.selection_round_count + 1):
            losses = [
                arrays.compute_losses_from_outputs((output_sums + candidate_outputs) / member_count)
                for candidate_outputs in outputs
            ]
            best_index = int(np.argmin([loss.sum(dtype=np.float64) for loss in losses]))
            members.append(candidates[best_index])
            output_sums += outputs[best_index]
        weights = {member: members.count(member) / len(members) for member in members}
        return cls(weights, losses[best_index])

    @property
    def best_member(self) -> Candidate:
        """The member with the lowest error."""
        return next(iter(self.weight_by_member))

    def label_rows(self, validator: CrossValidator, arrays: TrainingArrays) -> np.ndarray:
        """Compute the outputs of each fold's ensemble, with shape (fold, row, output)."""
        fold_count = len(self.best_member.networks)
        outputs = np.zeros((fold_count, *arrays.targets.shape), arrays.targets.dtype)
        for member, weight in self.weight_by_member.items():
            inputs = arrays.select_inputs(member.input_indices).inputs
            predict = partial(_predict, validator, inputs)
            outputs += weight * np.array(validator.thread_pool.map(predict, member.networks))
        return outputs


def _predict(validator: CrossValidator, inputs: np.ndarray, network: Network) -> np.ndarray:
    return network.predict(inputs, n_jobs=validator.thread_pool.n_jobs)


def build_teacher(
    validator: CrossValidator, selected: Candidate, grid: Sequence[Hyperparameters]
) -> Teacher:
    """Blend `selected` with new networks on its columns, for the first entries of `grid`."""
    member_count = max(1, TEACHER.new_network_count // len(validator.folds))
    entries = islice(cycle(grid[: TEACHER.max_entry_count]), member_count)
    proposals = [
        create_untrained_proposal(
            validator.problem,
            selected.group_indices,
            "teacher",
            replace(hyperparameters, lasso=TEACHER.lasso_factor * hyperparameters.lasso),
            draw=draw,
        )
        for draw, hyperparameters in enumerate(entries, 1)
    ]
    return Teacher.from_candidates(validator, [selected, *validator.evaluate_proposals(proposals)])
