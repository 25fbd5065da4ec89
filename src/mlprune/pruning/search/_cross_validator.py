"""Training and validation of proposals on every fold."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property

import numpy as np

from mlprune.pruning.search._acceptance import NonInferiorityTest, OutputDistanceTest
from mlprune.pruning.search._candidates import Candidate, Proposal, rank_for_pruning
from mlprune.pruning.search._executor import TrainingExecutor, TrainingJob
from mlprune.pruning.search._problem import SearchProblem
from mlprune.pruning.search._scoring import Scorer
from mlprune.pruning.search._solver_settings import build_solver_config
from mlprune.training import ArraySubset, make_monotonic

_SCREENING_ROW_COUNT = 1200  # This many validation rows can tell hyperparameters apart.


class CrossValidator:
    """Turns proposals into candidates. It keeps no history, so the order of calls has no effect."""

    def __init__(self, problem: SearchProblem, executor: TrainingExecutor) -> None:
        self.problem = problem
        self.executor = executor
        self.thread_pool = executor.thread_pool
        self.folds = range(len(problem.splits))
        self.scorer = Scorer(problem.arrays, problem.match_outputs)
        self.validation_indices = np.concatenate([rows for _, rows in problem.splits])
        features = problem.features
        validation_arrays = problem.arrays.take_subset(
            self.validation_indices, features.get_inputs(features.all_groups)
        )
        test_class = OutputDistanceTest if problem.match_outputs else NonInferiorityTest
        self.test = test_class(
            replace(validation_arrays, loss=self.scorer.loss),
            problem.constraints,
            problem.validation_clusters,
            # The folds share their columns, so each one's validation rows help to select them.
            available_group_count=len(features.all_groups) if len(self.folds) > 1 else 0,
        )
        if problem.constant_error is not None:
            self.test.constant_error = problem.constant_error

    @cached_property
    def screening_validator(self) -> CrossValidator:
        """A validator with just enough of the first folds to shortlist proposals."""
        problem = self.problem
        _, first_rows = problem.splits[0]
        splits = problem.splits[: math.ceil(_SCREENING_ROW_COUNT / len(first_rows))]
        if len(splits) == len(problem.splits):
            return self
        clusters = problem.validation_clusters
        if clusters is not None:
            clusters = clusters[: sum(len(rows) for _, rows in splits)]
        screening_problem = replace(problem, splits=splits, validation_clusters=clusters)
        return CrossValidator(screening_problem, self.executor)

    def get_training_rows(self, fold: int, input_indices: np.ndarray) -> ArraySubset:
        """Return some inputs of a fold's training rows."""
        training_rows, _ = self.problem.splits[fold]
        return ArraySubset(self.problem.arrays, training_rows, input_indices)

    def get_validation_rows(self, fold: int, input_indices: np.ndarray) -> ArraySubset:
        """Return some inputs of a fold's validation rows."""
        _, validation_rows = self.problem.splits[fold]
        return ArraySubset(self.problem.arrays, validation_rows, input_indices)

    def predict_out_of_fold(self, proposal: Proposal) -> np.ndarray:
        """Compute each fold's outputs on its validation rows, end to end."""

        def predict_fold(fold: int) -> np.ndarray:
            inputs = self.get_validation_rows(fold, proposal.input_indices).load().inputs
            return proposal.networks[fold].predict(inputs, n_jobs=self.thread_pool.n_jobs)

        return np.vstack(self.thread_pool.map(predict_fold, self.folds))

    def create_job(
        self, proposal: Proposal, fold: int, training_rows: ArraySubset | None = None
    ) -> TrainingJob:
        """Create the job for a fold's network, which by default trains on that fold's rows."""
        problem = self.problem
        if training_rows is None:
            training_rows = self.get_training_rows(fold, proposal.input_indices)
        config = None
        if proposal.training_budget and problem.constraints.retrain:
            config = build_solver_config(problem, proposal, len(training_rows))
        return TrainingJob(
            # Compensation for removed nodes ignores the constraints.
            network=make_monotonic(
                proposal.networks[fold], problem.features.get_directions(proposal.input_indices)
            ),
            config=config,
            training_rows=training_rows,
            validation_rows=self.get_validation_rows(fold, proposal.input_indices),
            scorer=self.scorer,
            whiten=proposal.hyperparameters.whiten,
            stops_early=proposal.hyperparameters.stops_early,
            # Without a trained network to fall back on, the user must learn of the divergence.
            ignores_divergence=proposal.stage != "start" or problem.is_pretrained,
        )

    def estimate_work(self, proposal: Proposal) -> float:
        """Estimate the work of training `proposal` for its full length on every fold."""
        job = self.create_job(replace(proposal, training_budget=1), 0)
        return len(self.folds) * job.work

    def evaluate_proposals(self, proposals: Sequence[Proposal]) -> list[Candidate]:
        """Train and validate each proposal on each fold."""
        jobs = [self.create_job(proposal, fold) for proposal in proposals for fold in self.folds]
        results = iter(self.executor.run_jobs(jobs))
        candidates = []
        for proposal in proposals:
            networks, fold_losses = zip(*(next(results) for _ in self.folds), strict=True)
            losses = np.concatenate(fold_losses) + self.problem.loss_offsets
            attributes = {field.name: getattr(proposal, field.name) for field in fields(Proposal)}
            candidate = Candidate(
                **attributes | {"networks": networks},
                losses=losses,
                error=self.test.compute_error(losses),
                parameter_count=self.problem.features.count_parameters(
                    networks[0], proposal.input_indices
                ),
            )
            candidates.append(candidate)
        return candidates

    def select_best_candidate(self, *proposals: Proposal) -> Candidate:
        """Evaluate `proposals`, and return the candidate with the lowest error."""
        return min(self.evaluate_proposals(proposals), key=rank_for_pruning)
