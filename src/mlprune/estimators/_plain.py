"""The estimators that train a network without pruning it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mlprune._utils import (
    ClassWeightOptions,
    Diagnostic,
    LossOptions,
    StoppingOptions,
    create_diagnostic,
    document_options,
    format_messages,
    is_progress_enabled,
    limit_blas_threads,
    show_progress_if,
    track_progress,
)
from mlprune.analysis import attach_distributions
from mlprune.data import TableLike, take_spaced_rows
from mlprune.estimators._base import (
    FULL_BATCH_SOLVERS,
    BaseMLP,
    BaseMLPClassifier,
    BaseMLPRegressor,
    collect_target_parameters,
    draw_seed,
)
from mlprune.model import Model
from mlprune.network import Network
from mlprune.preparation import (
    PreparedData,
    PreparedDataset,
    append_stream_rows,
    attach_background,
    balance_rates,
    calibrate_quantiles,
    encode_validation_data,
    expand_features,
    prepare_data,
)
from mlprune.pruning import Moments, compute_column_importances
from mlprune.training import (
    MAX_WHITENING_ROWS,
    MIN_CAPACITY_GAIN,
    ArraySubset,
    Capacity,
    PinballLoss,
    SolverConfig,
    TrainingArrays,
    TrainingResult,
    Whitening,
    can_whiten,
    choose_learning_rate,
    choose_max_iter,
    choose_run_batch_size,
    choose_sample_count,
    choose_solver,
    grow_capacity,
    list_capacities,
    remap_inputs,
    train_network,
)

_MIN_ROWS_FOR_EARLY_STOPPING = 100
_MAX_VALIDATION_ROWS = 50_000
# With fewer rows, the validation set is too small to tell layer sizes apart.
MIN_ROWS_FOR_GROWTH = 10_000
_GROWTH_RATE_FACTOR = 2  # The runs are short.
_ERROR_GOAL_ITERATION_FACTOR = 10
_FULL_BATCH_N_ITER_NO_CHANGE = 50
_MIN_N_ITER_NO_CHANGE = 10
_MAX_N_ITER_NO_CHANGE = 200


@dataclass(frozen=True)
class _Run:
    """One training run of a plain estimator, with the network from which it started."""

    initial_network: Network
    config: SolverConfig
    seed: int
    result: TrainingResult


@dataclass(eq=False, repr=False)
class PlainMLP(StoppingOptions, BaseMLP):
    """The training procedure of `MLPRegressor` and `MLPClassifier`."""

    def fit(
        self, X: TableLike, y: Any = None, sample_weight: Any = None, validation_data: Any = None
    ) -> Self:
        """Train on an array, a data frame, files or chunks. ``y`` may name columns of ``X``.

        If ``validation_data``, a pair ``(X, y)``, is given, early stopping monitors it and no
        training rows are held out.
        """
        self._check_options()
        source_model = self._get_warm_start_model()
        seed = draw_seed(self.random_state)
        rng = np.random.default_rng(seed)
        with show_progress_if(self.verbose), limit_blas_threads():
            prepared = prepare_data(
                X,
                y,
                seed=seed,
                source_model=source_model,
                is_warm_start=source_model is not None,
                sample_weight=sample_weight,
                selects_features=False,
                dtype=None,
                n_jobs=self.n_jobs,
                **self._get_target_options(),
            )
            dataset = prepared.dataset
            if source_model is None and dataset.model.encoding.high_cardinality_columns:
                splits = prepared.splitter.split_k_folds(rng)
                dataset = expand_features(dataset, np.arange(len(dataset.arrays)), splits)

            train = self._train_network if source_model is None else self._continue_training
            run = train(prepared, dataset, validation_data, rng)
            result = run.result
            input_indices = np.arange(len(dataset.constant_mask))
            network = balance_rates(dataset, result.network, input_indices)
            importances = compute_column_importances(
                dataset, network, input_indices, dataset.thread_count
            )
            dataset = attach_background(dataset, network, input_indices, importances)
            diagnostics = prepared.diagnostics + _diagnose_skipped_columns(dataset)
            model = dataset.model.with_layers(network, input_indices)
            self._set_fitted_state(
                attach_distributions(model, dataset.raw_data.table.data, dataset.thread_count),
                feature_importances_=importances,
                n_rows_=dataset.row_count,
                diagnostics_=diagnostics,
                notes_=list(format_messages(diagnostics)),
                solver_=run.config.solver,
                n_iter_=math.ceil(result.iteration_count),
                loss_curve_=result.loss_curve,
                validation_errors_=result.validation_curve,
            )
        return self

    def _train_network(
        self,
        prepared: PreparedData,
        dataset: PreparedDataset,
        validation_data: Any,
        rng: np.random.Generator,
    ) -> _Run:
        """Train one network, or growing ones. If whitening may help, also try that."""
        network = self._initialize_masked_network(dataset, rng)
        arrays, _ = append_stream_rows(dataset, dataset.arrays)
        can_grow = (
            isinstance(self.hidden_layer_sizes, str)
            and self.solver in ("auto", "adam", "muon")
            and len(arrays) >= MIN_ROWS_FOR_GROWTH
            and self.error_goal is None
            and not self.callback
        )
        rows, validation = self._split_validation(
            prepared, dataset, arrays, validation_data, can_grow, rng
        )
        train = partial(self._run_solver, dataset, rows, validation)

        def compute_error(run: _Run) -> float:
            assert validation is not None
            return validation.compute_error(run.result.network, dataset.thread_count)

        def train_capacity(capacity: Capacity) -> _Run:
            network = self._initialize_masked_network(dataset, rng, capacity.widths)
            config = self._resolve_capacity_config(dataset, network, len(rows), capacity)
            return train(network, config, int(rng.integers(2**63)))

        if can_grow and validation:
            first, *others = list_capacities(len(rows), network.n_inputs, network.n_outputs)
            run = grow_capacity(
                train_capacity(first),
                others,
                train_capacity,
                lambda new, old: compute_error(new) < (1 - MIN_CAPACITY_GAIN) * compute_error(old),
            )
        else:
            config = self._resolve_solver_config(dataset, network, rows, self.solver)
            run = train(network, config, int(rng.integers(2**63)))

        whitening = self._find_whitening(dataset, run.config) if validation else None
        if whitening is None:
            return run
        remapped_network = remap_inputs(run.initial_network, whitening.matrix)
        return min(run, train(remapped_network, run.config, run.seed, whitening), key=compute_error)

    def _continue_training(
        self,
        prepared: PreparedData,
        dataset: PreparedDataset,
        validation_data: Any,
        rng: np.random.Generator,
    ) -> _Run:
        """Train the network of `dataset` further. Early stopping limits how much it forgets."""
        network = dataset.unscaled_network
        arrays, _ = append_stream_rows(dataset, dataset.arrays)
        can_validate = len(arrays) * self.validation_fraction >= 1
        rows, validation = self._split_validation(
            prepared, dataset, arrays, validation_data, can_validate, rng
        )
        solver = "adam" if self.solver == "auto" else self.solver
        config = self._resolve_solver_config(dataset, network, rows, solver)
        return self._run_solver(
            dataset, rows, validation, network, config, int(rng.integers(2**63))
        )

    def _initialize_masked_network(
        self,
        dataset: PreparedDataset,
        rng: np.random.Generator,
        widths: Sequence[int] | None = None,
    ) -> Network:
        """Return a random network. Constant inputs get no gradient, so their weights are zero."""
        network = self._initialize_network(len(dataset.constant_mask), dataset, rng, widths)
        first_weights = network.weights[0] * ~dataset.constant_mask[:, None]
        return network.replace(weights=[first_weights, *network.weights[1:]])

    def _run_solver(
        self,
        dataset: PreparedDataset,
        rows: ArraySubset,
        validation: TrainingArrays | None,
        network: Network,
        config: SolverConfig,
        seed: int,
        whitening: Whitening | None = None,
    ) -> _Run:
        """Train `network` once, and report each iteration to the progress bar and the callback."""
        config = replace(config, input_directions=dataset.model.encoding.input_directions)
        description = f"Training {'-'.join(map(str, network.layer_sizes))}"
        with track_progress(config.max_iter, description, "iterations") as advance_progress:

            def report_iteration(iteration: float, current_network: Network) -> Any:
                advance_progress()
                if not self.callback:
                    return None
                scaled_network = dataset.model.scaled(current_network, rows.input_indices)
                return self.callback(iteration, scaled_network)

            is_observed = self.callback or is_progress_enabled()
            result = train_network(
                network,
                rows,
                config,
                seed=seed,
                validation=validation,
                callback=report_iteration if is_observed else None,
                whitening=whitening,
                thread_budget=dataset.thread_count,
            )
        if validation and isinstance(validation.loss, PinballLoss):
            outputs = result.network.predict(validation.inputs, n_jobs=dataset.thread_count)
            result = replace(
                result, network=calibrate_quantiles(result.network, validation, outputs)
            )
        return _Run(network, config, seed, result)

    def _find_whitening(self, dataset: PreparedDataset, config: SolverConfig) -> Whitening | None:
        """Return a whitening transform if inputs are nearly collinear, otherwise None.

        A callback observes a single run, so it rules out a second one.
        """
        inputs = take_spaced_rows(dataset.arrays.inputs, MAX_WHITENING_ROWS)
        row_count, input_count = inputs.shape
        if (
            config.solver not in ("adam", "muon")
            or self.callback
            or dataset.model.encoding.input_directions.any()
            or not can_whiten(input_count, row_count)
        ):
            return None
        # Unit variance for a constant input leaves its zero weights unchanged.
        covariance = Moments.from_inputs(inputs).covariance + np.diag(dataset.constant_mask)
        whitening = Whitening.from_covariance(covariance)
        has_levels = int(np.bincount(dataset.model.encoding.input_columns).max()) > 2
        return whitening if whitening.has_near_collinear_inputs(has_levels) else None

    def _split_validation(
        self,
        prepared: PreparedData,
        dataset: PreparedDataset,
        arrays: TrainingArrays,
        validation_data: Any,
        needs_validation: bool,
        rng: np.random.Generator,
    ) -> tuple[ArraySubset, TrainingArrays | None]:
        """Return the training rows, and the rows held out for early stopping if it is used."""
        rows = ArraySubset.from_arrays(arrays)
        if validation_data is not None:
            return rows, encode_validation_data(dataset, validation_data)
        is_sampled = prepared.dataset.raw_data.stream is not None
        uses_early_stopping = self.early_stopping
        if uses_early_stopping == "auto":
            uses_early_stopping = needs_validation or (
                len(rows) >= _MIN_ROWS_FOR_EARLY_STOPPING
                and self.error_goal is None
                and not is_sampled
            )
        if not uses_early_stopping:
            return rows, None
        # The splitter knows only the sample of a stream, which is the first part of `rows`.
        splitter = prepared.splitter
        validation_count = min(self.validation_fraction * len(rows), _MAX_VALIDATION_ROWS)
        fraction = min(validation_count / splitter.row_count, max(0.5, self.validation_fraction))
        _, validation_indices = splitter.split_validation(fraction, rng)
        validation = replace(rows, row_indices=validation_indices).load()
        return replace(
            rows, row_indices=np.delete(rows.row_indices, validation_indices)
        ), validation

    def _resolve_capacity_config(
        self, dataset: PreparedDataset, network: Network, row_count: int, capacity: Capacity
    ) -> SolverConfig:
        """Return the solver config for one of the growing layer sizes."""
        config = self._build_solver_config(network, row_count)
        solver = "muon" if self.solver == "auto" else self.solver
        max_iter: Any = self.max_iter
        if max_iter == "auto":
            max_iter = math.ceil(
                capacity.length_factor * choose_sample_count(row_count) / row_count
            )
        config = replace(config, solver=solver, max_iter=max_iter)
        if self.batch_size == "auto":
            config = replace(
                config, batch_size=choose_run_batch_size(network, max_iter * row_count, row_count)
            )
        if self.learning_rate_init == "auto":
            learning_rate = _GROWTH_RATE_FACTOR * choose_learning_rate(solver, network)
            config = replace(config, learning_rate=learning_rate)
        if self.n_iter_no_change != "auto":
            config = replace(config, n_iter_no_change=self.n_iter_no_change)
        return self._apply_l2_penalty(config, dataset, row_count)

    def _resolve_solver_config(
        self, dataset: PreparedDataset, network: Network, rows: ArraySubset, solver: str
    ) -> SolverConfig:
        """Return the solver config, with a value for every parameter that is `auto`."""
        row_count = len(rows)
        config = self._build_solver_config(network, row_count)
        if solver == "auto":
            solver = choose_solver(network, rows.arrays.loss, row_count)
        if solver == "lm" and dataset.model.encoding.input_directions.any():
            solver = "lbfgs"
        max_iter: Any = self.max_iter
        if max_iter == "auto":
            max_iter = choose_max_iter(solver, row_count, config.batch_size)
            if self.error_goal is not None:
                max_iter *= _ERROR_GOAL_ITERATION_FACTOR
        n_iter_no_change: Any = self.n_iter_no_change
        if n_iter_no_change == "auto":
            n_iter_no_change = _choose_n_iter_no_change(solver, max_iter)
        config = replace(
            config,
            solver=solver,
            max_iter=max_iter,
            n_iter_no_change=n_iter_no_change,
            tol=self.tol,
        )
        return self._apply_l2_penalty(config, dataset, row_count)


def _choose_n_iter_no_change(solver: str, max_iter: int) -> int:
    if solver in FULL_BATCH_SOLVERS:
        return _FULL_BATCH_N_ITER_NO_CHANGE
    # With a decaying learning rate the best weights come late, so half of the run is allowed.
    return max(_MIN_N_ITER_NO_CHANGE, min(max_iter // 2, _MAX_N_ITER_NO_CHANGE))


def _diagnose_skipped_columns(dataset: PreparedDataset) -> list[Diagnostic]:
    table = dataset.raw_data.table
    return [
        create_diagnostic(
            "column_not_used", column=table.get_column_label(column_index), reason_code=reason.code
        )
        for column_index, reason in dataset.skipped_columns.items()
        if reason.code not in ("exposure_column", "not_model_input")
    ]


@document_options(PlainMLP, LossOptions)
@dataclass(eq=False, repr=False)
class MLPRegressor(LossOptions, BaseMLPRegressor, PlainMLP):
    """A multilayer perceptron for regression that encodes and scales the columns itself.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    model_ : Model
    network_ : Network
        The trained network, whose input is ``encode(X)``.
    input_columns_ : ndarray
        For each input of the network, the index of the column that it encodes.
    feature_importances_ : ndarray
        The effect of permuting each column, as in :class:`Verdict`.
    solver_, n_iter_, loss_curve_, validation_errors_, n_rows_
        The solver, the iteration count, the training and validation curves, and the row count.
    diagnostics_ : list of Diagnostic
        The rows, cells and columns that were excluded from training, with the reasons.
    notes_ : list of str
        The messages of ``diagnostics_``.

    Examples
    --------
    >>> X = [[x / 20] for x in range(40)]
    >>> model = mlprune.MLPRegressor((3,), random_state=0).fit(X, [x * x for (x,) in X])
    >>> model.predict([[1.5]]).round(2)
    array([2.25])
    """


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassWeightOptions, BaseMLPClassifier, PlainMLP):
    """A multilayer perceptron for binary, multiclass or multilabel classification.

    It has the parameters of :class:`MLPRegressor` except those of the loss, its attributes, and
    ``classes_``.
    ``class_weight`` is described under :class:`PrunedMLPClassifier`.
    """


def create_estimator_from_model(model: Model) -> PlainMLP:
    """Return a fitted estimator that holds `model`, with parameters that match its layers."""
    network = model.responses
    estimator_class = MLPRegressor if model.task == "regression" else MLPClassifier
    activation = network.activations[0] if len(network.weights) > 1 else "auto"
    estimator = estimator_class(hidden_layer_sizes=network.layer_sizes[1:-1], activation=activation)
    estimator.set_params(**collect_target_parameters(model))
    estimator._set_fitted_state(model)
    return estimator
