"""The entry point for pruning a model that is already trained."""

import math
from functools import partial
from typing import Any

import numpy as np

from mlprune._utils import (
    ColumnKey,
    PruningOptions,
    Task,
    document_options,
    limit_blas_threads,
    show_progress_if,
)
from mlprune.data import TableLike
from mlprune.interop import ModelLike, as_model, verify_import
from mlprune.network import Network
from mlprune.preparation import Split, Splitter, append_validation_data, is_custom_cv, prepare_data
from mlprune.pruning._class_weights import apply_source_class_weights
from mlprune.pruning._columns import build_feature_space
from mlprune.pruning._evaluation import evaluate_on_stream
from mlprune.pruning._result import PruneResult
from mlprune.pruning._run import EvaluationData, run_pruning
from mlprune.pruning.search import (
    PruningConstraints,
    Scorer,
    SearchProblem,
    TrainingSettings,
    build_constant_network,
)
from mlprune.training import SolverConfig, TrainingArrays

_SEED_LIMIT = 2**31
_MAX_LOG_ROW_RATIO = 0.4  # This allows for a validation or test set that was held out.
# A model's outputs have no noise, so this many validation rows are sufficient.
_NOISE_FREE_VALIDATION_ROWS = 2000
# With fewer rows for each node of the widest layer, even compensation alone can overfit.
_MIN_ROWS_PER_NODE = 10
# A classifier with a worse log-loss than a constant is accepted below this relative error rate.
_MAX_ERROR_RATE_RATIO = 0.8


@document_options(PruningOptions)
def prune(
    model: ModelLike,
    X: TableLike,
    y: Any = None,
    *,
    retrain: bool = True,
    validation_data: Any = None,
    groups: Any = None,
    group_by: ColumnKey | None = None,
    order_by: ColumnKey | None = "auto",
    sample_weight: Any = None,
    task: Task = "auto",
    random_state: Any = 0,
    **options: Any,
) -> PruneResult:
    """Remove inputs and hidden units from a trained model while its error stays within a tolerance.

    Parameters
    ----------
    model
        Any model that :func:`as_model` accepts. It is not modified.
    X, y
        The data, in the form that the model takes. ``y`` may name columns of ``X``. For files,
        chunks and Dask collections, the search uses a sample, and its result is verified on all the
        rows. Without ``y``, ``tolerance`` bounds the root mean square change in the outputs, as a
        fraction of their standard deviation.
    retrain
        If False, removed nodes are only compensated by least squares, and no gradient step is
        taken.
    validation_data : (X, y), optional
        Rows that the model was not trained on. Without them, pruned networks are validated on rows
        of ``X``. A model that was trained on those rows has an optimistic error there, so less is
        pruned.
    groups, sample_weight
        One value for each row. The rows of a group are never split between training and validation.
    group_by, order_by
        As for :class:`PrunedMLPRegressor`. They may name columns of ``X`` that the model does not
        take. An identifier that the model takes is a feature, unless ``group_by`` names it.
        ``order_by="auto"`` detects only dates.
    task
        The task of a bare network, which does not specify one. ``result.task`` reports the task
        that was used.
    {options}

    Returns
    -------
    PruneResult
        Its ``model`` takes the same raw columns as the original, and predicts the same labels, or
        values on the same scale.

    Examples
    --------
    >>> network = mlprune.Network([[[2.0], [0.0]]], [[0.0]], ["identity"], input_names="ab")
    >>> mlprune.prune(network, [[0, 1], [1, 0], [2, 2]], retrain=False).model.columns
    ['a']
    """
    pruning_options = PruningOptions(**options)
    source = as_model(model)
    pruning_options._check_options()
    constraints = PruningConstraints.from_options(pruning_options, retrain)
    cv = pruning_options.cv
    if validation_data is not None and cv is not None:
        raise ValueError("Pass cv or validation_data, not both.")
    creates_folds = validation_data is None and constraints.uses_validation and not is_custom_cv(cv)
    if hasattr(random_state, "randint"):  # A legacy RandomState.
        random_state = random_state.randint(_SEED_LIMIT)
    rng = np.random.default_rng(random_state)

    with show_progress_if(pruning_options.verbose), limit_blas_threads():
        verify_import(model, source, X)
        prepared = prepare_data(
            X,
            y,
            task=task,
            seed=int(rng.integers(_SEED_LIMIT)),
            source_model=source,
            sample_weight=sample_weight,
            groups=groups,
            group_by=group_by,
            order_by=order_by,
            always_keep=pruning_options.always_keep,
            splits_rows=creates_folds,
            dtype=np.float32 if retrain else None,
            n_jobs=pruning_options.n_jobs,
        )
        dataset = prepared.dataset
        raw_data = dataset.raw_data
        network = dataset.unscaled_network
        match_outputs = raw_data.y is None
        dataset, weight_diagnostics = apply_source_class_weights(dataset, model, network)
        arrays = dataset.arrays
        if not match_outputs:
            _validate_against_constant(network, arrays, dataset.thread_count)

        if validation_data is None:
            splits, split_kind = _create_splits(
                network, arrays, prepared.splitter, constraints, cv, match_outputs, rng
            )
            clusters = prepared.splitter.find_validation_clusters(splits)
            validation_kind = "seen"
        else:
            arrays, splits = append_validation_data(dataset, validation_data)
            clusters = None
            split_kind = "given"
            validation_kind = "validation"

        is_sampled = raw_data.stream is not None
        features = build_feature_space(dataset, pruning_options, is_sampled=is_sampled)
        solver_config = SolverConfig(
            solver="auto", validates_error_goal=validation_data is not None
        )
        problem = SearchProblem(
            arrays=arrays,
            splits=splits,
            features=features,
            constraints=constraints,
            initial_network=network.select_inputs(features.get_inputs(features.all_groups)),
            validation_clusters=clusters,
            settings=TrainingSettings(solver_config),
            is_pretrained=True,
            may_be_training_set=validation_data is None
            and _matches_row_count(model, raw_data.total_row_count),
            match_outputs=match_outputs,
            refit=retrain and split_kind not in ("given", "none"),
            seed=int(rng.integers(_SEED_LIMIT)),
        )

        stream_evaluator = None
        if is_sampled:
            stream_evaluator = partial(evaluate_on_stream, dataset, pruning_options.n_jobs)
        evaluation_data = EvaluationData(
            validation_kind=validation_kind,
            split_kind=split_kind,
            stream_evaluator=stream_evaluator,
            times=prepared.times if validation_data is None else None,
        )
        diagnostics = prepared.diagnostics + weight_diagnostics
        if split_kind not in ("given", "none"):
            diagnostics = diagnostics + prepared.dependence.diagnostics
        return run_pruning(problem, dataset, evaluation_data, diagnostics)


def _matches_row_count(source: Any, row_count: int) -> bool:
    """Return False if `source` records a training row count far from `row_count`."""
    estimator = source.steps[-1][1] if hasattr(source, "steps") else source
    training_row_count = getattr(estimator, "n_rows_", None) or getattr(estimator, "n_rows", None)
    if getattr(estimator, "t_", 0):
        # scikit-learn counts the samples that all the epochs have visited.
        training_row_count = estimator.t_ / estimator.n_iter_
    return (
        not training_row_count or abs(math.log(training_row_count / row_count)) < _MAX_LOG_ROW_RATIO
    )


def _validate_against_constant(network: Network, arrays: TrainingArrays, thread_count: int) -> None:
    """Raise ValueError if `network` is less accurate on `arrays` than a constant prediction."""
    constant_network = build_constant_network(arrays, network.activations[-1], network.dtype)
    targets_only = arrays.select_inputs(np.zeros(0, int))
    error = arrays.compute_error(network, thread_count)
    constant_error = targets_only.compute_error(constant_network, thread_count)
    if error <= constant_error:
        return
    if arrays.loss.task == "classification":
        # An overconfident classifier has a high log-loss, but may still have a low error rate.
        scorer = Scorer(arrays, match_outputs=False)
        misclassified = scorer.accumulate_losses(network, arrays).metric_sums.sum()
        constant_accumulator = scorer.accumulate_losses(constant_network, targets_only)
        if misclassified < _MAX_ERROR_RATE_RATIO * constant_accumulator.metric_sums.sum():
            return
    raise ValueError(
        f"The model is worse than predicting the mean: its error on X and y is {error:.3g}, "
        f"against {constant_error:.3g}. The usual cause is unscaled data. If the model was trained "
        "on scaled columns or targets, pass as_model(model, x_scaler=..., y_scaler=...)."
    )


def _create_splits(
    network: Network,
    arrays: TrainingArrays,
    splitter: Splitter,
    constraints: PruningConstraints,
    cv: Any,
    match_outputs: bool,
    rng: np.random.Generator,
) -> tuple[list[Split], str]:
    """Return the training and validation rows of each fold, and the `Evaluation.split` value."""
    has_enough_rows = len(arrays) >= _MIN_ROWS_PER_NODE * max(network.layer_sizes)
    has_fixed_widths = constraints.unit_counts is not None
    needs_holdout = (
        constraints.retrain or cv is not None or not (has_enough_rows or has_fixed_widths)
    )
    if not (needs_holdout and constraints.uses_validation):
        all_rows = np.arange(len(arrays))
        return [(all_rows, all_rows)], "none"

    splits = splitter.split_folds(cv, arrays, rng)
    if cv is not None:
        return splits, "cv"
    if not constraints.retrain:
        splits = splits[:1]
    elif match_outputs:
        _, validation_rows = splits[0]
        splits = splits[: math.ceil(_NOISE_FREE_VALIDATION_ROWS / len(validation_rows))]
    return splits, splitter.strategy
