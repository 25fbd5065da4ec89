"""The entry point that distills any model: the default search, on rows that the model labels."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, get_args

import numpy as np

from mlprune import _kernels
from mlprune._utils import (
    Task,
    ThreadPool,
    check_choice,
    check_number,
    create_diagnostic,
    limit_blas_threads,
    show_progress_if,
    track_progress,
)
from mlprune.data import TableLike, take_cells, take_rows, to_target_table
from mlprune.estimators._base import draw_seed
from mlprune.estimators._pruned import PrunedMLP, PrunedMLPClassifier, PrunedMLPRegressor
from mlprune.interop import BlackBoxModel
from mlprune.preparation import (
    PreparedDataset,
    RawData,
    Splitter,
    encode_chunk,
    expand_features,
    find_datetime_columns,
    unpack_validation_data,
)
from mlprune.pruning import EvaluationData, PruneResult, run_pruning
from mlprune.pruning.search import AugmentationConfig, SearchProblem, draw_cell_swaps
from mlprune.training import RegressionLoss, TrainingArrays

# Far from the real rows, trees are irregular, and imitating them there wastes parameters.
_AUGMENTATION = AugmentationConfig(swapped_fraction=0.12, neighbor_fraction=1.0, pool_size=1024)
_SAMPLES_PER_ROW = 20
_SAMPLE_COUNT_RANGE = (40_000, 150_000)
_MIN_SAMPLE_COUNT = 2000
_MAX_SAMPLE_CELLS = 2**25
_ROWS_PER_QUERY = 20_000
_PROBE_ROW_COUNT = 2000
_HOLDOUT_FRACTION = 0.1
_MAX_HOLDOUT_ROWS = 10_000
_MIN_ROW_COUNT = 10
_UNSUPPORTED_OPTIONS = frozenset(
    [
        "class_weight",
        "cv",
        "error_goal",
        "group_by",
        "method",
        "order_by",
        "quantile",
        "test_fraction",
        "warm_start",
    ]
)


def distill(
    teacher: Any,
    X: TableLike,
    y: Any = None,
    *,
    validation_data: Any = None,
    sample_weight: Any = None,
    task: Task = "auto",
    n_samples: int | None = None,
    random_state: Any = 0,
    **options: Any,
) -> PruneResult:
    """Train a small network that imitates any model, and select the columns that it needs.

    The teacher labels the rows of ``X``, and copies of them in which some cells come from a similar
    row. The default search then trains and prunes a network on those labels.

    Parameters
    ----------
    teacher
        An object with ``predict_proba`` or ``predict``, a PyTorch module, or a function. It
        receives batches of rows with the type and the column types of ``X``, or pandas data frames
        if ``X`` is files.
    X, y
        Rows like those that the teacher will predict. Files and chunks are sampled. ``y`` may name
        columns of ``X``. It is never trained on: it gives the true errors of both models, and the
        level of noise to which ``tolerance`` is relative.
    validation_data : (X, y) or X, optional
        Rows that the teacher was not trained on, for the reported errors. By default, a tenth of
        ``X`` is held out for those until the final training run.
    sample_weight
        One value for each row.
    task
        With ``auto``, the teacher is a classifier if it has ``predict_proba`` or returns labels, or
        if it returns probabilities that match ``y`` or that sum to 1.
    n_samples
        The number of rows that the teacher labels, including those of ``X``. The default is 20 for
        each row, but between 40,000 and 150,000.
    **options
        Parameters of :class:`PrunedMLPRegressor`, such as ``max_parameters``, ``tolerance``,
        ``n_features_to_select``, ``feature_costs``, ``monotonic_cst``, ``loss``, ``n_jobs`` and
        ``verbose``. Those that split the rows do not apply.

    Returns
    -------
    PruneResult
        Its ``evaluation`` has the ``fidelity`` to the teacher and, with ``y``, a score for each of
        ``pruned`` and ``teacher``.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> mlprune.distill(lambda rows: np.abs(rows[:, 1]), X, max_iter=10).model.columns
    [1]
    """
    check_choice("task", task, get_args(Task))
    check_number("n_samples", n_samples, _MIN_ROW_COUNT, integer=True, optional=True)
    if unsupported := sorted(_UNSUPPORTED_OPTIONS.intersection(options)):
        raise TypeError(f"distill does not take the option {unsupported[0]}.")
    if options.get("loss") == "quantile":
        raise ValueError("distill imitates the teacher's outputs, so loss cannot be 'quantile'.")
    seed = draw_seed(random_state)
    with show_progress_if(options.get("verbose", False)):
        raw_data = RawData.read(X, y, sample_weight, seed)
        table = raw_data.table
        if table.row_count < _MIN_ROW_COUNT:
            raise ValueError(f"X has {table.row_count} rows, but distill needs {_MIN_ROW_COUNT}.")
        probe_rows = np.arange(table.row_count)
        if hasattr(teacher, "predict_proba"):
            probe_rows = probe_rows[:_PROBE_ROW_COUNT]
        model = BlackBoxModel(teacher, take_rows(table.data, probe_rows), raw_data.y, task)
        estimator_class = PrunedMLPRegressor if model.classes is None else PrunedMLPClassifier
        estimator = estimator_class(**options)
        estimator._check_options()
        distillation = _Distillation(model, estimator, raw_data, np.random.default_rng(seed))
        return distillation.run(validation_data, n_samples)


@dataclass(frozen=True, eq=False)
class _Distillation:
    """The steps of `distill`. `estimator` only holds the options."""

    teacher: BlackBoxModel
    estimator: PrunedMLP
    raw_data: RawData
    rng: np.random.Generator

    def run(self, validation_data: Any, sample_count: int | None) -> PruneResult:
        dataset = self._fit_dataset()
        row_count = len(dataset.arrays)
        search_rows = np.arange(row_count)
        test_rows = search_rows[:0]
        if validation_data is None:
            # Copies of a row stay together, but the teacher's labels have no classes to stratify.
            splitter = replace(Splitter.from_arrays(dataset.arrays), class_indices=None)
            fraction = min(_HOLDOUT_FRACTION, _MAX_HOLDOUT_ROWS / row_count)
            search_rows, test_rows = splitter.split_validation(fraction, self.rng)
            test_data = self.raw_data.exclude_rows(search_rows)
        else:
            test_X, test_y = unpack_validation_data(validation_data)
            test_data = RawData.read(dataset.model.opened(test_X), test_y, None, seed=0)
        real_arrays = dataset.arrays
        dates = find_datetime_columns(self.raw_data.table) if self.estimator._uses_knots else []
        # The teacher's labels have no noise that a target encoding could leak.
        positions = np.arange(len(search_rows))
        dataset = expand_features(dataset, search_rows, [(positions, positions)], dates)

        teacher_arrays = self._label_rows(
            dataset, self._align_columns(test_data), test_data.weights
        )
        true_arrays = _encode_true_targets(dataset, test_data)
        samples, is_reserved = self._draw_samples(dataset, real_arrays, test_rows, sample_count)
        problem = self._build_problem(dataset, samples, np.flatnonzero(~is_reserved))
        if true_arrays is not None:
            problem = _add_label_noise(problem, true_arrays, teacher_arrays)

        diagnostics = list(self.raw_data.diagnostics)
        if self.teacher.is_task_inferred:
            diagnostics.append(create_diagnostic("task_inferred", task=dataset.model.task))
        may_be_seen = validation_data is None and true_arrays is not None
        if may_be_seen:
            diagnostics.append(create_diagnostic("teacher_error_optimistic"))
        evaluation_data = EvaluationData(
            validation_kind="seen" if may_be_seen else "test",
            split_kind="random" if validation_data is None else "given",
            test_arrays=true_arrays,
            teacher_arrays=teacher_arrays,
            reserved_rows=np.flatnonzero(is_reserved),
        )
        return run_pruning(problem, dataset, evaluation_data, diagnostics)

    def _fit_dataset(self) -> PreparedDataset:
        """Fit the encoding to the real rows, with the teacher's outputs as their targets."""
        raw_data = self.raw_data
        all_rows = np.arange(raw_data.table.row_count)
        batches = np.array_split(all_rows, 1 + len(all_rows) // _ROWS_PER_QUERY)
        outputs = np.concatenate(
            [self.teacher.predict(take_rows(raw_data.table.data, rows)) for rows in batches]
        )
        if not np.ptp(outputs, axis=0).any():
            raise ValueError("The teacher returns the same outputs for every row of X.")
        options = self.estimator._get_target_options()
        with raw_data.locate_cell_errors(), limit_blas_threads():
            dataset = PreparedDataset.fit(
                replace(raw_data, y=self._to_labels(outputs), stream=None),
                thread_count=_kernels.resolve_thread_count(self.estimator.n_jobs),
                dtype=np.float32,
                required_columns=raw_data.table.resolve_columns(
                    self.estimator.always_keep, "always_keep"
                ),
                max_level_count=self.estimator._max_level_count,
                classes=self.teacher.classes,
                **options,
            )
        model = dataset.model
        names = self.teacher.names if self.teacher.classes is None else None
        if raw_data.y is not None:
            names = to_target_table(raw_data.y)[0].column_names or names
        if names and (model.classes is not None or len(names) == model.network.n_outputs):
            model = replace(model, targets=replace(model.targets, names=names))
        return replace(dataset, model=model, arrays=self._soften_labels(dataset.arrays, outputs))

    def _to_labels(self, outputs: np.ndarray) -> np.ndarray:
        classes = self.teacher.classes
        return outputs if classes is None else classes[outputs.argmax(axis=1)]

    def _soften_labels(self, arrays: TrainingArrays, outputs: np.ndarray) -> TrainingArrays:
        """Replace a classifier's one-hot targets by the teacher's probabilities."""
        if self.teacher.classes is None:
            return arrays
        probabilities = outputs[:, -arrays.targets.shape[1] :]
        return replace(arrays, targets=np.ascontiguousarray(probabilities, np.float32))

    def _align_columns(self, test_data: RawData) -> TableLike:
        """Return a copy of the test rows with the columns of X, in the same order."""
        names = self.raw_data.table.column_names
        table = test_data.table
        if names is None or table.column_names is None:
            return take_rows(table.data, np.arange(table.row_count))
        return table.take_columns(table.find_column_indices(names))

    def _label_rows(
        self, dataset: PreparedDataset, rows: TableLike, weights: np.ndarray | None
    ) -> TrainingArrays:
        """Encode `rows`, with the teacher's outputs as their targets."""
        # The teacher gets a copy, which it may modify.
        outputs = self.teacher.predict(take_rows(rows, np.arange(len(rows))))
        return self._soften_labels(
            _encode_rows(dataset, rows, self._to_labels(outputs), weights), outputs
        )

    def _draw_samples(
        self,
        dataset: PreparedDataset,
        real_arrays: TrainingArrays,
        test_rows: np.ndarray,
        sample_count: int | None,
    ) -> tuple[TrainingArrays, np.ndarray]:
        """Return the labelled samples, and a mask of those that have cells of `test_rows`."""
        table = self.raw_data.table
        row_count = table.row_count
        if sample_count is None:
            sample_count = self._choose_sample_count(len(dataset.constant_mask))
        order = self.rng.permutation(row_count)
        with ThreadPool(dataset.thread_count) as thread_pool, limit_blas_threads():
            donors, swap_mask = draw_cell_swaps(
                real_arrays.inputs[order],
                table.column_count,
                sample_count,
                self.rng,
                thread_pool,
                _AUGMENTATION,
            )
        for group in table.resolve_feature_groups(self.estimator.feature_groups):
            swap_mask[group] = swap_mask[group[:1]]
        base_rows = np.resize(order, sample_count)
        donor_rows = order[donors]

        batches = []
        with track_progress(sample_count, "Querying the teacher") as advance_progress:
            for start in range(0, sample_count, _ROWS_PER_QUERY):
                batch = slice(start, start + _ROWS_PER_QUERY)
                cell_rows = np.where(swap_mask[:, batch], donor_rows[batch], base_rows[batch])
                weights = take_rows(self.raw_data.weights, base_rows[batch])
                batches.append(self._label_rows(dataset, take_cells(table, cell_rows), weights))
                advance_progress(len(batches[-1]))
        samples = reduce(TrainingArrays.concatenate_rows, batches)
        if samples.weights is not None:
            samples = replace(samples, weights=samples.weights / samples.weights.mean())
        return samples, np.isin(base_rows, test_rows) | np.isin(donor_rows, test_rows)

    def _choose_sample_count(self, input_count: int) -> int:
        row_count = self.raw_data.table.row_count
        count = np.clip(_SAMPLES_PER_ROW * row_count, *_SAMPLE_COUNT_RANGE)
        count *= min(1, self.estimator._compute_training_budget())
        return max(row_count, _MIN_SAMPLE_COUNT, int(min(count, _MAX_SAMPLE_CELLS / input_count)))

    def _build_problem(
        self, dataset: PreparedDataset, samples: TrainingArrays, search_rows: np.ndarray
    ) -> SearchProblem:
        """Return the problem that validates on the end of `search_rows` and trains on the rest."""
        validation_count = min(_MAX_HOLDOUT_ROWS, 1 + len(search_rows) // 6)
        split = search_rows[:-validation_count], search_rows[-validation_count:]
        problem = self.estimator._build_problem(dataset, samples, [split], self.rng)
        settings = self.estimator._build_training_settings(dataset, problem, False)
        return replace(problem, settings=settings, is_distillation_set=True)


def _encode_rows(
    dataset: PreparedDataset, rows: TableLike, y: Any, weights: np.ndarray | None
) -> TrainingArrays:
    arrays = encode_chunk(dataset.model, np.float32, rows, y, weights, dataset.thread_count)
    assert arrays is not None
    arrays.inputs[:, dataset.constant_mask] = 0
    return replace(arrays, loss=dataset.arrays.loss)


def _encode_true_targets(dataset: PreparedDataset, test_data: RawData) -> TrainingArrays | None:
    if test_data.y is None:
        return None
    with test_data.locate_cell_errors():
        return _encode_rows(dataset, test_data.table.data, test_data.y, test_data.weights)


def _add_label_noise(
    problem: SearchProblem, true_arrays: TrainingArrays, teacher_arrays: TrainingArrays
) -> SearchProblem:
    """Add the teacher's own loss to the errors of a regression, so that they estimate true errors.

    A classifier's log-loss against probabilities already includes their entropy.
    """
    loss = problem.arrays.loss
    if not isinstance(loss, RegressionLoss):
        return problem
    teacher_losses = true_arrays.compute_losses_from_outputs(
        loss.to_outputs(teacher_arrays.targets)
    )
    mean_losses = teacher_losses.sum(axis=0) / np.maximum(true_arrays.sum_output_weights(), 1e-30)
    ((_, validation_rows),) = problem.splits
    validation = problem.arrays.take_subset(validation_rows, np.zeros(0, int))
    constant_loss = loss.compute_constant_loss(validation.targets, validation.weights)
    return replace(
        problem,
        loss_offsets=(mean_losses * validation.cell_weights).astype(np.float32),
        constant_error=loss.compute_error(constant_loss + mean_losses.mean(), np.ones(1)),
    )
