"""The estimators that select features and prune hidden units while they train."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from mlprune._utils import (
    ClassWeightOptions,
    DiagnosticWarning,
    LossOptions,
    PruningOptions,
    SplittingOptions,
    document_options,
    emit_warning,
    limit_blas_threads,
    show_progress_if,
)
from mlprune.data import DATE, Table, TableLike, take_rows, take_spaced_rows
from mlprune.encoding import MAX_EXPANDED_ONE_HOT_LEVELS, MAX_ONE_HOT_LEVELS
from mlprune.estimators._base import (
    BaseMLP,
    BaseMLPClassifier,
    BaseMLPRegressor,
    collect_target_parameters,
    draw_seed,
)
from mlprune.interop import as_model
from mlprune.model import Model
from mlprune.preparation import (
    PreparedData,
    PreparedDataset,
    SampleDependence,
    Split,
    Splitter,
    append_stream_rows,
    append_validation_data,
    expand_features,
    find_datetime_columns,
    is_custom_cv,
    prepare_data,
)
from mlprune.pruning import (
    Evaluation,
    EvaluationData,
    Path,
    PruneResult,
    build_feature_space,
    run_pruning,
)
from mlprune.pruning.search import PruningConstraints, SearchProblem, TrainingSettings
from mlprune.training import TrainingArrays, compute_knot_positions

# The value of `max_iter` that corresponds to a training budget of 1.
_REFERENCE_ITERATIONS = {"lm": 50, "lbfgs": 300}
_REFERENCE_EPOCHS = 100
_MAX_TRAINING_BUDGET = 10.0
_MIN_ROWS_FOR_TEST_SET = 20
_MAX_TEST_ROWS = 50_000
_SEGMENT_COUNT_RANGE = (48, 128)
_ROWS_PER_SEGMENT = 2500
_MAX_COLUMNS_WITH_KNOTS = 200  # Each function costs as much as another column.
_MIN_ROWS_PER_COLUMN_WITH_KNOTS = 5
_KNOT_SAMPLE_SIZE = 50_000


class NoSignalWarning(DiagnosticWarning):
    """No column predicts the target."""


@dataclass(eq=False, repr=False)
class PrunedMLP(SplittingOptions, PruningOptions, TransformerMixin, BaseMLP):
    """The fitting and feature selection methods of the two pruned estimators."""

    result_: ClassVar[PruneResult]
    step_: ClassVar[int]

    def fit(
        self,
        X: TableLike,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        validation_data: Any = None,
    ) -> Self:
        """Train and prune on an array, a data frame, files or chunks.

        ``y`` may name columns of ``X``. Rows with the same label in ``groups`` are never split
        between training and validation. ``validation_data``, a pair ``(X, y)``, replaces
        cross-validation: it scores the candidate networks, and is never trained on.
        """
        if validation_data is not None and self.cv is not None:
            raise ValueError(f"Pass either cv or validation_data, not both; got cv={self.cv!r}.")
        self._check_options()
        source_model = self._get_warm_start_model()
        seed = draw_seed(self.random_state)
        creates_folds = (
            validation_data is None
            and self._constraints.uses_validation
            and not is_custom_cv(self.cv)
        )
        with show_progress_if(self.verbose), limit_blas_threads():
            prepared = prepare_data(
                X,
                y,
                seed=seed,
                source_model=source_model,
                is_warm_start=source_model is not None,
                sample_weight=sample_weight,
                groups=groups,
                group_by=self.group_by,
                order_by=self.order_by,
                always_keep=self.always_keep,
                splits_rows=creates_folds or bool(self.test_fraction),
                max_level_count=self._max_level_count,
                n_jobs=self.n_jobs,
                **self._get_target_options(),
            )
            result = self._run_search(prepared, validation_data, np.random.default_rng(seed))
        self._set_fitted_step(result, result.path.chosen)
        for diagnostic in result.diagnostics:
            if diagnostic.code == "no_signal":
                emit_warning(diagnostic, NoSignalWarning, stacklevel=2)
        return self

    @property
    def _constraints(self) -> PruningConstraints:
        if self._get_warm_start_model() is not None:
            return PruningConstraints(method="auto", tolerance=self.tolerance or 0, keeps_size=True)
        return PruningConstraints.from_options(self)

    @property
    def _max_level_count(self) -> int:
        return MAX_EXPANDED_ONE_HOT_LEVELS if self._uses_knots else MAX_ONE_HOT_LEVELS

    @property
    def _can_change_architecture(self) -> bool:
        # `hidden_layer_sizes` may be an array, whose comparison is elementwise.
        has_open_widths = isinstance(self.hidden_layer_sizes, str)
        return has_open_widths and self.activation == self.solver == "auto"

    @property
    def _uses_knots(self) -> bool:
        """Whether columns are expanded into piecewise-linear and calendar features."""
        constraints = self._constraints
        is_default_search = constraints.method == "auto" and constraints.uses_validation
        if self.knots == "auto":
            return (
                self._can_change_architecture and is_default_search and not constraints.unit_counts
            )
        if self.knots and not (is_default_search and self.solver in ("auto", "adam", "muon")):
            raise ValueError(
                "knots need method='auto', solver='auto', 'adam' or 'muon', and error_goal=None; "
                f"got knots={self.knots!r}, method={self.method!r}, solver={self.solver!r} and "
                f"error_goal={self.error_goal!r}."
            )
        return bool(self.knots)

    def _get_default_widths(self) -> Sequence[int]:
        """Return the default widths, or at least twice `n_units_to_keep` in each of its layers."""
        default_widths = super()._get_default_widths()
        unit_counts = self._constraints.unit_counts
        if unit_counts is None:
            return default_widths
        last_index = len(default_widths) - 1
        return [
            max(2 * unit_count, default_widths[min(layer_index, last_index)])
            for layer_index, unit_count in enumerate(unit_counts)
        ]

    def _find_calendar_columns(self, table: Table, dependence: SampleDependence) -> list[int]:
        """Return the columns that get calendar features."""
        if not self._uses_knots:
            return []
        return [
            column_index
            for column_index in find_datetime_columns(table)
            if column_index not in dependence.excluded_columns
        ]

    def _compute_knot_positions(self, dataset: PreparedDataset) -> np.ndarray | None:
        """Return the knots of each input's piecewise-linear functions, or None for none."""
        if not self._uses_knots:
            return None
        encoding = dataset.model.encoding
        is_numeric = [
            feature.is_plain_numeric and encoding.column_kinds[feature.column_index] != DATE
            for feature in encoding.inputs
        ]
        numeric_mask = np.array(is_numeric, bool) & ~dataset.constant_mask
        segment_count: Any = self.knots
        if segment_count == "auto":
            affordable_count = len(dataset.arrays) / _MIN_ROWS_PER_COLUMN_WITH_KNOTS
            max_column_count = min(_MAX_COLUMNS_WITH_KNOTS, affordable_count)
            if numeric_mask.sum() > max_column_count:
                return None
            segment_count = int(
                np.clip(dataset.row_count // _ROWS_PER_SEGMENT, *_SEGMENT_COUNT_RANGE)
            )
        inputs = take_spaced_rows(dataset.arrays.inputs, _KNOT_SAMPLE_SIZE)
        return compute_knot_positions(inputs, numeric_mask, segment_count)

    def _split_test_rows(
        self, splitter: Splitter, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the indices of the rows that the search may use, and of the test rows if any."""
        if not self.test_fraction or splitter.row_count < _MIN_ROWS_FOR_TEST_SET:
            return np.arange(splitter.row_count), None
        fraction = self.test_fraction
        if splitter.strategy == "random":
            fraction = min(fraction, _MAX_TEST_ROWS / splitter.row_count)
        return splitter.split_validation(fraction, rng)

    def _run_search(
        self, prepared: PreparedData, validation_data: Any, rng: np.random.Generator
    ) -> PruneResult:
        """Hold out the test rows, and run the search on the other rows.

        The problem's arrays have the search's rows, any `validation_data`, the test rows, and then
        the rows of a stream that are outside its sample.
        """
        dataset = prepared.dataset
        dependence = prepared.dependence
        search_indices, test_indices = self._split_test_rows(prepared.splitter, rng)
        splitter = prepared.splitter.take_rows(search_indices)
        splits = []
        if validation_data is None and self._constraints.uses_validation:
            search_arrays = dataset.arrays
            if test_indices is not None:
                search_arrays = search_arrays.take_rows(search_indices)
            splits = splitter.split_folds(self.cv, search_arrays, rng)
        if self._constraints.keeps_size:
            dataset = replace(dataset, arrays=dataset.arrays.take_rows(search_indices))
        else:
            dataset = expand_features(
                dataset,
                search_indices,
                splitter.split_for_cross_fitting(splits, rng),
                self._find_calendar_columns(dataset.raw_data.table, dependence),
            )

        arrays = dataset.arrays
        clusters = None
        held_out_indices = np.zeros(0, int)
        if splits:
            clusters = splitter.find_validation_clusters(splits)
            held_out_indices = search_indices[np.concatenate([rows for _, rows in splits])]
            split_kind = splitter.strategy if self.cv is None else "cv"
        elif validation_data is not None:
            arrays, splits = append_validation_data(dataset, validation_data)
            split_kind = "given"
        else:
            splits = [(np.arange(len(arrays)), np.arange(len(arrays)))]
            split_kind = "none"

        evaluation_data = EvaluationData(
            validation_kind="seen" if split_kind == "none" else "validation",
            split_kind=split_kind,
            times=None if split_kind == "given" else take_rows(prepared.times, search_indices),
        )
        if test_indices is not None:
            test_arrays = dataset.build_arrays(test_indices)
            evaluation_data = replace(
                evaluation_data,
                split_kind=splitter.strategy,
                test_arrays=test_arrays,
                test_clusters=take_rows(prepared.splitter.clusters, test_indices),
                reserved_rows=len(arrays) + np.arange(len(test_arrays)),
                times=take_rows(prepared.times, test_indices),
            )
            arrays = arrays.concatenate_rows(test_arrays)
            held_out_indices = np.append(held_out_indices, test_indices)

        if dataset.raw_data.stream is not None:
            # Only the default split knows which other rows are independent of its validation rows.
            can_train = self.cv is None and split_kind != "none" and splitter.duplicate_ids is None
            row_filter = dependence.create_independence_filter(dataset.raw_data, held_out_indices)
            first_stream_row = len(arrays)
            arrays, is_trainable = append_stream_rows(dataset, arrays, row_filter)
            is_trainable &= can_train
            stream_rows = first_stream_row + np.flatnonzero(is_trainable)
            splits = [(np.append(rows, stream_rows), held_out) for rows, held_out in splits]
            del stream_rows
            reserved_rows = first_stream_row + np.flatnonzero(~is_trainable)
            evaluation_data = replace(
                evaluation_data,
                reserved_rows=np.append(evaluation_data.reserved_rows, reserved_rows),
            )

        problem = self._build_problem(dataset, arrays, splits, rng)
        problem = replace(
            problem,
            validation_clusters=clusters,
            refit=split_kind not in ("none", "given"),
            settings=self._build_training_settings(dataset, problem, split_kind == "given"),
        )
        diagnostics = prepared.diagnostics + dependence.diagnostics
        return run_pruning(problem, dataset, evaluation_data, diagnostics)

    def _build_problem(
        self,
        dataset: PreparedDataset,
        arrays: TrainingArrays,
        splits: list[Split],
        rng: np.random.Generator,
    ) -> SearchProblem:
        """Return the search problem, with the features and the initial network of `dataset`."""
        if self._constraints.keeps_size:
            return SearchProblem(
                arrays=arrays,
                splits=splits,
                features=build_feature_space(dataset, PruningOptions()),
                constraints=self._constraints,
                initial_network=dataset.unscaled_network,
                is_pretrained=True,
                seed=int(rng.integers(2**31)),
            )
        features = replace(
            build_feature_space(dataset, self),
            knot_positions=self._compute_knot_positions(dataset),
            can_prune_within_columns=self._uses_knots,
        )
        input_count = len(features.get_inputs(features.all_groups))
        return SearchProblem(
            arrays=arrays,
            splits=splits,
            features=features,
            constraints=self._constraints,
            initial_network=self._initialize_network(input_count, dataset, rng),
            seed=int(rng.integers(2**31)),
        )

    def _build_training_settings(
        self, dataset: PreparedDataset, problem: SearchProblem, validates_error_goal: bool
    ) -> TrainingSettings:
        """Convert the parameters for training. Those that are `auto` are left to the search."""
        config = self._build_solver_config(problem.initial_network, problem.training_row_count)
        config = self._apply_l2_penalty(config, dataset, len(dataset.arrays))
        is_default_search = self.method == "auto"
        has_open_widths = (
            isinstance(self.hidden_layer_sizes, str) and not self._constraints.unit_counts
        )
        return TrainingSettings(
            solver_config=replace(config, validates_error_goal=validates_error_goal),
            batch_size=None if self.batch_size == "auto" else config.batch_size,
            learning_rate=None if self.learning_rate_init == "auto" else config.learning_rate,
            training_budget=self._compute_training_budget(),
            can_change_widths=is_default_search and has_open_widths,
            can_change_activation=is_default_search and self._can_change_architecture,
        )

    def _compute_training_budget(self) -> float:
        """Convert `max_iter` to a multiple of the search's default training length."""
        if self.max_iter == "auto":
            return 1.0
        reference_iterations = _REFERENCE_ITERATIONS.get(self.solver, _REFERENCE_EPOCHS)
        return min(self.max_iter / reference_iterations, _MAX_TRAINING_BUDGET)

    def _set_fitted_state(self, model: Model, **attributes: Any) -> None:
        super()._set_fitted_state(model, **attributes)
        self.n_rows_ = self.result_.n_rows
        self.n_iter_ = len(self.result_.path)
        self.feature_importances_ = self.result_.path[self.step_].importances

    def _set_fitted_step(self, result: PruneResult, step_index: int) -> None:
        model = result.model_at(step_index).completed()
        self._set_fitted_state(model, result_=result, step_=step_index)

    @property
    def _fitted_result(self) -> PruneResult:
        check_is_fitted(self)
        return self.result_

    @property
    def path_(self) -> Path:
        """Every network size that was evaluated, with its validation error; see :meth:`at_step`."""
        return self._fitted_result.path

    @property
    def evaluation_(self) -> Evaluation:
        """The errors of the pruned network, the unpruned network and simple baselines."""
        return self._fitted_result.evaluation

    @property
    def reasons_(self) -> dict[str, str]:
        """The reason for dropping each dropped column, by column name."""
        verdicts = self._fitted_result.columns
        return {verdict.name: verdict.detail for verdict in verdicts if not verdict.kept}

    def at_step(self, index: int) -> Self:
        """Return a fitted copy that uses the network of ``path_[index]``, without a new search.

        Except at the chosen step, that network may have been trained on one fold only. The copy's
        ``result_`` still describes the step that the search chose.
        """
        step_index = range(len(self.path_))[index]
        estimator = copy.copy(self)
        estimator._set_fitted_step(self._fitted_result, step_index)
        return estimator

    def get_support(self, indices: bool = False) -> np.ndarray:
        """Return a boolean mask of the kept columns or, if ``indices`` is true, their indices."""
        kept_indices = self.model_.encoding.used_columns
        if indices:
            return kept_indices.copy()
        return np.isin(np.arange(self.n_features_in_), kept_indices)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the kept columns."""
        encoding = self.model_.encoding
        names = encoding.column_names if input_features is None else tuple(input_features)
        if encoding.has_column_names and names != encoding.column_names:
            raise ValueError(f"input_features is not equal to feature_names_in_: got {names}.")
        if len(names) != len(encoding.column_names):
            raise ValueError(
                "input_features should have length equal to the "
                f"{len(encoding.column_names)} features, not {len(names)}."
            )
        return np.array(names, dtype=object)[encoding.used_columns]

    def transform(self, X: TableLike) -> Any:
        """Return the kept columns of ``X``, without encoding. A data frame stays a data frame."""
        encoding = self.model_.encoding
        table = Table(X)
        column_indices = encoding.locate_columns(table, type(self).__name__)
        return table.take_columns(column_indices[encoding.used_columns].tolist())


@document_options(PrunedMLP, LossOptions)
@dataclass(eq=False, repr=False)
class PrunedMLPRegressor(LossOptions, BaseMLPRegressor, PrunedMLP):
    """A multilayer perceptron for regression, with feature selection and pruning of hidden units.

    If ``hidden_layer_sizes``, ``activation`` and ``solver`` are all ``auto``, the search also
    learns piecewise-linear functions of the numeric columns, and adds calendar features of dates.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    model_ : Model
    network_ : Network
        The pruned network, whose input is ``encode(X)``.
    input_columns_ : ndarray
        For each input of the network, the index of the column that it encodes.
    feature_importances_ : ndarray
        The effect of permuting each column, as in :class:`Verdict`. It is 0 for a dropped one.
    result_ : PruneResult
        The complete result, with ``path_``, ``evaluation_``, ``reasons_`` and the diagnostics.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> mlprune.PrunedMLPRegressor(max_iter=10, random_state=0).fit(X, 2 * X[:, 1]).get_support()
    array([False,  True, False])
    """


@dataclass(eq=False, repr=False)
class PrunedMLPClassifier(ClassWeightOptions, BaseMLPClassifier, PrunedMLP):
    """A multilayer perceptron classifier, with feature selection and pruning of hidden units.

    It has the parameters of :class:`PrunedMLPRegressor` except those of the loss, its attributes,
    and ``classes_``.
    ``class_weight`` is ``balanced`` or a mapping from labels to weights. It multiplies the weight
    of each row, so the predicted probabilities are those of the reweighted classes.
    """


def create_estimator_from_result(result: PruneResult) -> PrunedMLP:
    """Return a fitted estimator that holds `result`, as if its `fit` had produced it."""
    estimator = PrunedMLPRegressor() if result.task == "regression" else PrunedMLPClassifier()
    estimator.set_params(**collect_target_parameters(result.model))
    estimator._set_fitted_step(result, result.path.chosen)
    return estimator


def create_warm_start_estimator(source: Any) -> PrunedMLP:
    """Return a pruned estimator whose `fit` continues to train `source`, which is any model."""
    if isinstance(source, PrunedMLP):
        return source.set_params(warm_start=True)
    model = as_model(source)
    estimator = PrunedMLPRegressor() if model.task == "regression" else PrunedMLPClassifier()
    estimator.set_params(warm_start=True, **collect_target_parameters(model))
    BaseMLP._set_fitted_state(estimator, model)
    return estimator
