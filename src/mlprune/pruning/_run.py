"""Orchestration of one pruning run: search, refit, evaluate and explain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from mlprune._utils import (
    Diagnostic,
    ThreadPool,
    create_diagnostic,
    limit_blas_threads,
    track_progress,
)
from mlprune.analysis import (
    ResponseCurves,
    attach_distributions,
    response_curves,
    validate_layer_widths,
)
from mlprune.data import take_rows
from mlprune.model import Model
from mlprune.network import Network
from mlprune.preparation import (
    PreparedDataset,
    attach_background,
    balance_rates,
    calibrate_quantiles,
)
from mlprune.pruning._evaluation import (
    EvaluationFold,
    NetworkWithInputs,
    detect_distribution_shift,
    detect_linear_sufficiency,
    detect_target_leakage,
    score_networks,
)
from mlprune.pruning._held_out import HeldOut, summarize_held_out
from mlprune.pruning._path import build_path, restore_constant_inputs
from mlprune.pruning._result import Evaluation, Path, PruneResult, Score
from mlprune.pruning._teacher_evaluation import evaluate_against_teacher
from mlprune.pruning._verdicts import build_redundancy_analyzer, build_verdicts
from mlprune.pruning.papers import run_gap_search, run_svd_search
from mlprune.pruning.search import (
    Candidate,
    CrossValidator,
    LossAccumulator,
    Scorer,
    SearchProblem,
    SearchResult,
    TrainingExecutor,
    fit_constant_model,
    fit_linear_model,
    fit_single_column_model,
    has_signal,
    measure_loss_increases,
    refit_network,
    report_stage,
    run_default_search,
    run_fine_tuning,
    select_best_fold_network,
    validate_limits,
)
from mlprune.training import ArraySubset, PinballLoss, TrainingArrays

_MAX_RESPONSE_CURVE_COUNT = 12
_RESPONSE_CURVE_SAMPLE_SIZE = 2000
_MAX_FALLBACK_COUNT = 4  # The number of larger candidates that are also evaluated on a stream.

_SEARCH_METHODS = {"auto": run_default_search, "gap": run_gap_search, "svd": run_svd_search}
_BASELINE_FITTERS = {
    "linear": fit_linear_model,
    "single column": fit_single_column_model,
    "constant": fit_constant_model,
}

type StreamEvaluator = Callable[[Scorer, Sequence[NetworkWithInputs]], list[LossAccumulator]]


@dataclass(frozen=True, eq=False)
class EvaluationData:
    """Describes the validation rows of a search, and provides the rows that it does not use.

    Attributes
    ----------
    validation_kind, split_kind
        The values of `Evaluation.rows` and `Evaluation.split` for the folds' validation rows.
    test_arrays, test_clusters
        The test rows, which are not used for model selection, and the cluster of each.
    teacher_arrays
        In distillation, the test rows with the teacher's outputs as targets. `test_arrays` is then
        None if they have no true targets, and `validation_kind` describes these rows.
    reserved_rows
        The rows of the problem's arrays that only the final refit may use, such as the test rows.
    stream_evaluator
        If the search uses a sample, accumulates the losses of networks over all the rows.
    times
        The time of each test row, or of each row of the search if there are no test rows.
    """

    validation_kind: str
    split_kind: str
    test_arrays: TrainingArrays | None = None
    test_clusters: np.ndarray | None = None
    teacher_arrays: TrainingArrays | None = None
    reserved_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    stream_evaluator: StreamEvaluator | None = None
    times: np.ndarray | None = None


def run_pruning(
    problem: SearchProblem,
    dataset: PreparedDataset,
    evaluation_data: EvaluationData,
    diagnostics: Sequence[Diagnostic],
) -> PruneResult:
    """Prune with the method `problem.constraints.method`. The result includes `diagnostics`."""
    network = problem.initial_network
    validate_layer_widths(network, range(1, len(network.weights)))
    if not problem.features.group_inputs:
        raise ValueError(
            "Every column of X is constant or left out, so there is no feature to select."
        )
    validate_limits(problem, dataset.model.encoding.column_names)
    with (
        limit_blas_threads(),
        ThreadPool(dataset.thread_count) as thread_pool,
        track_progress(None, "Choosing hyperparameters", "GFLOP") as advance_progress,
    ):
        validator = CrossValidator(problem, TrainingExecutor(thread_pool, advance_progress))
        return _PruningRun(validator, dataset, evaluation_data, diagnostics).execute()


class _PruningRun:
    """Holds the state that the stages of one pruning run share."""

    def __init__(
        self,
        validator: CrossValidator,
        dataset: PreparedDataset,
        evaluation_data: EvaluationData,
        diagnostics: Sequence[Diagnostic],
    ) -> None:
        self.validator = validator
        self.problem = validator.problem
        self.test = validator.test
        self.dataset = dataset
        self.encoding = dataset.model.encoding
        self.evaluation_data = evaluation_data
        self.diagnostics = list(diagnostics)

    def execute(self) -> PruneResult:
        """Run the search, evaluate its selection, and refit that on every available row."""
        result, baselines = self._run_search()
        report_stage(self.validator, "Refitting", result.cross_validated)
        network = result.selected.networks[0]
        if not result.is_distilled:
            network = self._refit_on_search_rows(result.selected, result)

        stream_evaluator = self.evaluation_data.stream_evaluator
        if stream_evaluator is not None:
            result, network, evaluation = self._verify_on_stream(stream_evaluator, result, network)
            self.dataset.row_count = evaluation.n_rows
        if self.problem.is_distillation_set:
            evaluation = self._evaluate_student(result, network)
        elif stream_evaluator is None or self.evaluation_data.split_kind == "given":
            evaluation = self._evaluate_models(result, self._calibrate(result, network), baselines)

        network = self._calibrate(result, self._refit_with_reserved_rows(result, network))
        if self.problem.constraints.retrain:
            network = balance_rates(self.dataset, network, result.selected.input_indices)
        return self._build_result(result, network, evaluation)

    def _run_search(self) -> tuple[SearchResult, dict[str, Candidate]]:
        """Return the result of the search, and the baselines by name.

        A pretrained model and a teacher have no baselines. If the target has no signal, the
        constant baseline is selected, unless the constraints require columns or units.
        """
        validator = self.validator
        constraints = self.problem.constraints
        search = run_fine_tuning if constraints.keeps_size else _SEARCH_METHODS[constraints.method]
        result = search(validator)
        selected = result.cross_validated
        self.diagnostics += result.diagnostics
        error_goal = constraints.error_goal
        if error_goal is not None and not self.test.has_reached_error_goal(selected):
            self.diagnostics.append(
                create_diagnostic("error_goal_not_reached", error_goal=float(error_goal))
            )
        if self.problem.is_pretrained or self.problem.is_distillation_set:
            return result, {}

        baselines = {name: fit_model(validator) for name, fit_model in _BASELINE_FITTERS.items()}
        if not self.evaluation_data.test_arrays:
            selection_bias = self.test.estimate_selection_bias(selected)
            if selection_bias > self.test.compute_margin(selected.error):
                self.diagnostics.append(create_diagnostic("selection_bias"))

        is_held_out = self.evaluation_data.validation_kind != "seen"
        candidates = result.traces[0].candidates
        constant = baselines["constant"]
        if is_held_out and not has_signal(self.test, [*candidates, baselines["linear"]], constant):
            self.diagnostics.append(create_diagnostic("no_signal"))
            if self.problem.allows_constant_model:
                result = SearchResult.from_candidates(validator, candidates, constant)
        return result, baselines

    def _find_search_rows(self) -> np.ndarray:
        """Return a mask of the rows that may train a network which the test rows then score."""
        row_mask = np.ones(len(self.problem.arrays), bool)
        row_mask[self.evaluation_data.reserved_rows] = False
        if self.evaluation_data.validation_kind != "seen" and not self.problem.refit:
            row_mask[self.validator.validation_indices] = False
        return row_mask

    def _refit_on_search_rows(self, candidate: Candidate, result: SearchResult) -> Network:
        """Return one network for `candidate`, trained on all the search's rows if refits are on."""
        network = select_best_fold_network(self.validator, candidate)
        is_source_model = self.problem.is_pretrained and candidate is result.unpruned
        if is_source_model or not self.problem.refit:
            return network
        row_indices = np.flatnonzero(self._find_search_rows())
        rows = ArraySubset(self.problem.arrays, row_indices, candidate.input_indices)
        return refit_network(self.validator, candidate, network, rows)

    def _refit_with_reserved_rows(self, result: SearchResult, network: Network) -> Network:
        """Continue training `network` with the rows that the search did not use, if any."""
        reserved_rows = self.evaluation_data.reserved_rows
        if not len(reserved_rows):
            return network
        arrays = self.problem.arrays
        input_indices = result.selected.input_indices
        row_mask = self._find_search_rows()
        if result.is_distilled:
            # The distillation set stands for the search's rows, whose noise the teacher removed.
            samples = result.traces[-1].validator.problem.arrays.select_inputs(input_indices)
            reserved = arrays.take_subset(reserved_rows, input_indices)
            weights = reserved.cell_weights * (len(samples) / int(row_mask.sum()))
            rows = ArraySubset.from_arrays(
                samples.concatenate_rows(replace(reserved, weights=weights))
            )
        else:
            row_mask[reserved_rows] = True
            rows = ArraySubset(arrays, np.flatnonzero(row_mask), input_indices)
        return refit_network(self.validator, result.selected, network, rows)

    def _calibrate(self, result: SearchResult, network: Network) -> Network:
        """Calibrate any quantiles of `network` on the out-of-fold residuals of its candidate."""
        if (
            not isinstance(self.test.arrays.loss, PinballLoss)
            or not self.problem.constraints.retrain
        ):
            return network
        outputs = self.validator.predict_out_of_fold(result.cross_validated)
        return calibrate_quantiles(network, self.test.arrays, outputs)

    def _evaluate_models(
        self, result: SearchResult, pruned_network: Network, baselines: dict[str, Candidate]
    ) -> Evaluation:
        """Score the pruned, unpruned and baseline models on the test rows, or else out of fold."""
        test_arrays = self.evaluation_data.test_arrays
        selected = result.cross_validated
        pruned_folds = self._build_evaluation_folds(selected, result, pruned_network)
        scores = {"pruned": self._score_candidate(selected, result, pruned_folds)}
        held_out = self._summarize_predictions(pruned_folds)
        del pruned_folds  # Frees a copy of the evaluation rows.
        for name, candidate in {"unpruned": result.unpruned, **baselines}.items():
            folds = self._build_evaluation_folds(candidate, result)
            scores[name] = self._score_candidate(candidate, result, folds)

        best_column = None
        if baselines:
            single_column = baselines["single column"]
            columns = np.unique(self.encoding.input_columns[single_column.input_indices])
            best_column = " + ".join(self.encoding.column_names[column] for column in columns)
            diagnostic = detect_target_leakage(scores, best_column, single_column.error)
            if diagnostic is None:
                diagnostic = detect_linear_sufficiency(scores)
            if diagnostic is not None:
                self.diagnostics.append(diagnostic)

        if test_arrays:
            row_count = len(test_arrays)
            row_kind = "test"
            shift_diagnostic = detect_distribution_shift(scores["pruned"], selected.error)
        else:
            row_count = len(self.test.arrays)
            row_kind = self.evaluation_data.validation_kind
            shift_diagnostic = None
        return Evaluation(
            scores=scores,
            n_rows=row_count,
            rows=row_kind,
            split=self.evaluation_data.split_kind,
            best_column=best_column,
            against_model=self.problem.match_outputs,
            diagnostics=() if shift_diagnostic is None else (shift_diagnostic,),
            held_out=held_out,
            is_class_weighted=self.dataset.class_weights is not None,
        )

    def _evaluate_student(self, result: SearchResult, pruned_network: Network) -> Evaluation:
        data = self.evaluation_data
        assert data.teacher_arrays is not None
        return evaluate_against_teacher(
            self.dataset,
            {
                "pruned": replace(result.selected, networks=[pruned_network]),
                "unpruned": result.unpruned,
            },
            data.teacher_arrays,
            data.test_arrays,
            data.validation_kind,
            data.split_kind,
        )

    def _build_evaluation_folds(
        self, candidate: Candidate, result: SearchResult, refitted_network: Network | None = None
    ) -> list[EvaluationFold]:
        """Pair each fold's network with its validation rows, or one network with the test rows.

        That one network is `refitted_network`, or a new refit of `candidate` if that is None.
        """
        test_arrays = self.evaluation_data.test_arrays
        if test_arrays is None:
            validation_arrays = [
                self.validator.get_validation_rows(fold, candidate.input_indices).load()
                for fold in self.validator.folds
            ]
            return list(zip(candidate.networks, validation_arrays, strict=True))
        if refitted_network is None:
            refitted_network = self._refit_on_search_rows(candidate, result)
        return [(refitted_network, test_arrays.select_inputs(candidate.input_indices))]

    def _score_candidate(
        self, candidate: Candidate, result: SearchResult, folds: Sequence[EvaluationFold]
    ) -> Score:
        """Score `candidate` on `folds`, with a clustered standard error if the rows need one."""
        if self.evaluation_data.test_arrays is not None:
            clusters = self.evaluation_data.test_clusters
        else:
            clusters = self.problem.validation_clusters
        column_count, parameter_count = self._compute_model_size(candidate, result)
        return score_networks(
            self.validator.scorer,
            folds,
            column_count,
            parameter_count,
            self.validator.thread_pool.n_jobs,
            clusters,
            self.dataset.class_weights,
        )

    def _summarize_predictions(self, folds: Sequence[EvaluationFold]) -> HeldOut:
        """Summarize the pooled predictions of each fold's network on that fold's rows."""
        n_jobs = self.dataset.thread_count
        outputs = [network.predict(arrays.inputs, n_jobs=n_jobs) for network, arrays in folds]
        fold_targets = [arrays.select_inputs(np.zeros(0, int)) for _, arrays in folds]
        targets = reduce(TrainingArrays.concatenate_rows, fold_targets)
        times = self.evaluation_data.times
        if times is not None and self.evaluation_data.test_arrays is None:
            times = times[self.validator.validation_indices]
        return summarize_held_out(self.dataset, targets, np.vstack(outputs), times)

    def _compute_model_size(self, candidate: Candidate, result: SearchResult) -> tuple[int, int]:
        """Return the numbers of columns and parameters. The unpruned size has constant columns."""
        network = candidate.networks[0]
        input_indices = candidate.input_indices
        if candidate is result.unpruned:
            network, input_indices = restore_constant_inputs(network, input_indices, self.dataset)
        column_count = len(np.unique(self.encoding.input_columns[input_indices]))
        return column_count, self.problem.features.count_parameters(network, input_indices)

    def _verify_on_stream(
        self, stream_evaluator: StreamEvaluator, result: SearchResult, pruned_network: Network
    ) -> tuple[SearchResult, Network, Evaluation]:
        """Return the result to keep, its network and its evaluation on all of a stream's rows.

        The selection stays if it is within the tolerance on those rows. Otherwise it becomes the
        smallest fallback that is, or the unpruned candidate.
        """
        validator = self.validator
        fallbacks = [*_list_fallback_candidates(result), result.unpruned]
        candidates = [result.selected, *fallbacks]
        networks = [pruned_network]
        networks += [select_best_fold_network(validator, candidate) for candidate in fallbacks]
        input_indices = [candidate.input_indices for candidate in candidates]
        networks_with_inputs = list(zip(networks, input_indices, strict=True))
        accumulators = stream_evaluator(validator.scorer, networks_with_inputs)
        scores = [
            validator.scorer.compute_score(
                accumulator, *self._compute_model_size(candidate, result)
            )
            for accumulator, candidate in zip(accumulators, candidates, strict=True)
        ]

        unpruned_score = scores[-1]
        constraints = self.problem.constraints
        kept_index = 0
        if constraints.is_size_unconstrained and constraints.uses_validation:
            margin = self.test.compute_margin(unpruned_score.error)
            max_error = unpruned_score.error + margin
            passing = [index for index, score in enumerate(scores) if score.error <= max_error]
            kept_index = min(passing, default=len(scores) - 1)
        if kept_index > 0:
            self.diagnostics.append(create_diagnostic("larger_network_kept"))
            fallback = candidates[kept_index]
            cross_validated = fallback
            if result.is_distilled and fallback is not result.unpruned:
                cross_validated = replace(
                    fallback, networks=[networks[kept_index]] * len(validator.folds)
                )
            result = replace(result, selected=fallback, cross_validated=cross_validated)
        evaluation = Evaluation(
            scores={"pruned": scores[kept_index], "unpruned": unpruned_score},
            n_rows=accumulators[0].row_count,
            rows="seen",
            split="none",
            against_model=self.problem.match_outputs,
            is_class_weighted=self.dataset.class_weights is not None,
        )
        return result, networks[kept_index], evaluation

    def _build_result(
        self, result: SearchResult, network: Network, evaluation: Evaluation
    ) -> PruneResult:
        """Build the final model from `network`, with its path, verdicts and response curves."""
        dataset = self.dataset
        features = self.problem.features
        input_indices = result.selected.input_indices
        path = build_path(self.validator, dataset, result, network)
        dataset = attach_background(dataset, network, input_indices, path[path.chosen].importances)
        model = dataset.model.with_layers(network.astype(dataset.dtype), input_indices)
        model = attach_distributions(model, dataset.raw_data.table.data, dataset.thread_count)
        increases_by_column = {
            column: (increase.estimate, increase.standard_error)
            for group, increase in measure_loss_increases(result).items()
            for column in features.column_indices[features.group_inputs[group]].tolist()
        }
        verdicts = build_verdicts(
            dataset,
            kept_input_indices=input_indices,
            redundancy_analyzer=build_redundancy_analyzer(dataset, np.unique(input_indices)),
            pruned_importances=path[path.chosen].importances,
            unpruned_importances=path[0].importances,
            required_columns=self._find_required_columns(path),
            error_increases=increases_by_column,
        )
        return PruneResult(
            model=model,
            encoding=dataset.model.encoding,
            kept_inputs=self.encoding.input_columns[input_indices],
            path=path,
            columns=verdicts,
            evaluation=evaluation,
            diagnostics=(*evaluation.diagnostics, *self.diagnostics),
            n_rows=dataset.row_count,
            curves=self._compute_response_curves(model, path[path.chosen].importances),
        )

    def _find_required_columns(self, path: Path) -> set[int]:
        """Return the smallest set of columns within the tolerance, if a size or budget applies."""
        if self.problem.constraints.is_size_unconstrained:
            return set()
        column_sets = [
            set(step.kept.tolist()) for step in path if step.passed and step.stage != "units"
        ]
        return min(column_sets, key=len, default=set())

    def _compute_response_curves(self, model: Model, importances: np.ndarray) -> ResponseCurves:
        """Compute the response curves of the most important kept columns on a sample of rows."""
        table = self.dataset.raw_data.table
        row_indices = self.dataset.draw_representative_rows(_RESPONSE_CURVE_SAMPLE_SIZE)
        sample = take_rows(table.data, row_indices)
        input_columns = list(dict.fromkeys(model.encoding.input_columns.tolist()))
        ranking = np.argsort(-importances[input_columns], kind="stable")
        columns = np.sort(ranking[:_MAX_RESPONSE_CURVE_COUNT]).tolist()
        return response_curves(
            model, sample, columns=columns, n_pairs=0, n_jobs=self.dataset.thread_count
        )


def _list_fallback_candidates(result: SearchResult) -> list[Candidate]:
    """Return a few accepted candidates that are larger than the selected one, smallest first."""
    trace = result.traces[-1]
    fallbacks = [
        candidate
        for candidate in trace.candidates[1:]
        if candidate.parameter_count > result.selected.parameter_count
        and trace.is_accepted(candidate)
    ]
    fallbacks.sort(key=lambda candidate: candidate.parameter_count)
    return fallbacks[:: 1 + len(fallbacks) // _MAX_FALLBACK_COUNT]
