"""A cross-validated conditional permutation test of each column, given the other columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import coo_matrix, csgraph
from scipy.special import stdtr, stdtrit
from sklearn.base import BaseEstimator, is_classifier
from sklearn.pipeline import Pipeline

from mlprune import _kernels
from mlprune._utils import (
    ColumnKey,
    LossOptions,
    ThreadPool,
    check_number,
    create_diagnostic,
    limit_blas_threads,
    show_progress,
    show_progress_if,
    suppress_warnings,
    track_progress,
)
from mlprune.data import Table, TableLike
from mlprune.encoding import MAX_EXPANDED_ONE_HOT_LEVELS, PERIOD_NAMES
from mlprune.estimators import NoSignalWarning, PrunedMLP, draw_seed
from mlprune.inference._conditional_sampling import (
    ConditionalSampler,
    StepwiseRegressor,
    find_correlated_pairs,
)
from mlprune.inference._fold_evaluation import FoldEvaluator, refit_estimator
from mlprune.inference._significance_result import Significance
from mlprune.interop import as_model
from mlprune.preparation import (
    PreparedDataset,
    SampleDependence,
    find_datetime_columns,
    prepare_data,
)
from mlprune.pruning import compute_clustered_standard_error

_MIN_CLUSTERS_PER_FOLD = 2
# Each fold's validation rows train the other folds' models, so the folds' gains are correlated.
_STANDARD_ERROR_INFLATION = 1.15
# The upper quantile of a two-sided 95% confidence interval.
_CONFIDENCE_QUANTILE = 0.975


def significance(
    estimator: Any,
    X: TableLike,
    y: Any = None,
    groups: Any = None,
    *,
    feature_groups: Sequence[Sequence[ColumnKey]] | None = None,
    fdr: float = 0.05,
    merge_above: float | None = 0.95,
    cv: int = 5,
    group_by: ColumnKey | None = None,
    order_by: ColumnKey | None = "auto",
    sample_weight: Any = None,
    random_state: Any = 0,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> Significance:
    """Test whether each column adds predictive power, given all the other columns.

    This is a cross-validated conditional permutation test. The estimator is refitted on each fold.
    In the fold's held-out rows, a column is resampled from rows that are similar in the other
    columns, and the increase in loss is measured.

    Parameters
    ----------
    estimator
        An mlprune or scikit-learn estimator or pipeline that :func:`as_model` accepts after
        fitting. For any other model, a network with the same architecture is trained. For a plain
        estimator, ``auto`` here means one layer of 100 ReLU units and ``n_iter_no_change=25``.
    X, y
        The data, as for ``fit``. Files and chunks are sampled down to 100,000 rows.
    groups
        A group label for each row, such as its subject. A group is never split across folds, and
        counts as one independent observation.
    feature_groups
        Groups of columns. The columns of a group are tested jointly.
    fdr
        The false discovery rate at which columns are selected.
    merge_above
        Columns with at least this rank correlation are tested jointly, because each would mask the
        other. None disables this merging.
    cv
        The number of folds.
    group_by, order_by
        See :class:`PrunedMLPRegressor`. These and ``feature_groups`` default to the estimator's.
    sample_weight, random_state, n_jobs, verbose
        See :func:`prune`.

    Returns
    -------
    Significance
        The gain of each column, with its confidence interval and p-value.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(300, 3))
    >>> y = X[:, 0] + np.random.default_rng(1).normal(size=300)
    >>> mlprune.significance(mlprune.MLPRegressor(), X, y, fdr=0.01).selected
    array([ True, False, False])
    """
    check_number("fdr", fdr, high=1, exclusive_low=True)
    check_number("merge_above", merge_above, high=1, exclusive_low=True, optional=True)
    check_number("cv", cv, 2, integer=True)
    if not isinstance(estimator, BaseEstimator):
        estimator = as_model(estimator).to_estimator()
    estimator_options = vars(estimator)
    if feature_groups is None:
        feature_groups = estimator_options.get("feature_groups")
    if group_by is None:
        group_by = estimator_options.get("group_by")
    if order_by == "auto":
        order_by = estimator_options.get("order_by", "auto")
    seed = draw_seed(random_state)
    rng = np.random.default_rng(seed)

    with (
        show_progress_if(verbose),
        limit_blas_threads(),
        ThreadPool(_kernels.resolve_thread_count(n_jobs)) as thread_pool,
    ):
        prepared = prepare_data(
            X,
            y,
            task="classification" if is_classifier(estimator) else "regression",
            seed=seed,
            sample_weight=sample_weight,
            loss_options=_get_loss_options(estimator),
            groups=groups,
            group_by=group_by,
            order_by=order_by,
            always_keep=estimator_options.get("always_keep"),
            max_level_count=MAX_EXPANDED_ONE_HOT_LEVELS,
            n_jobs=n_jobs,
        )
        dataset = prepared.dataset
        dependence = prepared.dependence
        splitter = prepared.splitter
        table = dataset.raw_data.table
        clusters = splitter.clusters
        cluster_count = len(dataset.arrays) if clusters is None else len(np.unique(clusters))
        if cluster_count < _MIN_CLUSTERS_PER_FOLD * cv:
            raise ValueError(
                f"{cluster_count} independent rows or groups are too few for cv={cv}: each fold "
                f"needs at least {_MIN_CLUSTERS_PER_FOLD}."
            )
        inputs, input_columns = _build_conditioning_inputs(dataset)
        column_sets = _group_columns(table, inputs, input_columns, feature_groups, merge_above)
        splits = splitter.split_folds(cv, dataset.arrays, rng)
        seeds = rng.integers(2**31, size=len(splits) + len(column_sets)).tolist()
        fold_seeds = seeds[: len(splits)]
        test_seeds = seeds[len(splits) :]

        folds = _fit_folds(estimator, dataset, dependence, splits, fold_seeds, thread_pool)
        input_importances = folds[0].compute_importances()[input_columns]
        permutation_test = _ConditionalPermutationTest(
            dataset=dataset,
            folds=folds,
            regressor=StepwiseRegressor(inputs, input_importances, clusters),
            input_columns=input_columns,
            clusters=clusters,
        )
        gains, standard_errors = permutation_test.run(column_sets, test_seeds, thread_pool)

    degrees_of_freedom = cluster_count - 1
    # An untested column has a statistic of minus infinity, and so a p-value of 1.
    t_statistics = np.full(table.column_count, -np.inf)
    np.divide(gains, standard_errors, out=t_statistics, where=standard_errors > 0)
    half_widths = stdtrit(degrees_of_freedom, _CONFIDENCE_QUANTILE) * standard_errors

    column_names = table.column_names or tuple(f"x{index}" for index in range(table.column_count))
    tested_columns = set(input_columns.tolist())
    if not isinstance(estimator, PrunedMLP):
        # Such an estimator ignores a date, which is no evidence that the date has no effect.
        tested_columns = {index for index in tested_columns if folds[0].has_any_column([index])}
    untested_diagnostics = [
        create_diagnostic("column_not_tested", column=column_names[index], reason_code=reason.code)
        for index, reason in dataset.skipped_columns.items()
        if index not in tested_columns and index != dataset.model.encoding.exposure_column
    ]
    return Significance(
        names=column_names,
        sets=column_sets,
        gain=gains,
        low=gains - half_widths,
        high=gains + half_widths,
        p_values=stdtr(degrees_of_freedom, -t_statistics),
        loss=float(np.concatenate([fold.losses for fold in folds]).mean()),
        task=dataset.model.task,
        loss_name=dataset.model.targets.loss_name,
        n_rows=table.row_count,
        fdr=fdr,
        diagnostics=(*prepared.diagnostics, *dependence.diagnostics, *untested_diagnostics),
    )


def _get_loss_options(estimator: BaseEstimator) -> LossOptions:
    """Return the loss of an mlprune regressor, or that of a scikit-learn MLP."""
    if isinstance(estimator, LossOptions):
        return estimator
    last_step = estimator.steps[-1][1] if isinstance(estimator, Pipeline) else estimator
    is_poisson = getattr(last_step, "loss", None) == "poisson"
    return LossOptions(loss="poisson" if is_poisson else "squared_error")


def _build_conditioning_inputs(dataset: PreparedDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs of the conditional regressions, sorted by column, and each one's column.

    These are the dataset's inputs, and the sine and cosine of each calendar cycle of each date.
    """
    table = dataset.raw_data.table
    input_blocks = [dataset.arrays.inputs]
    column_blocks = [dataset.model.encoding.input_columns]
    periods = np.array(list(PERIOD_NAMES))
    for column_index in find_datetime_columns(table):
        angles = 2 * np.pi * table.to_numeric([column_index]) / periods
        cyclic_inputs = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        input_blocks.append(cyclic_inputs.astype(np.float32))
        column_blocks.append(np.full(cyclic_inputs.shape[1], column_index))
    input_columns = np.concatenate(column_blocks)
    if len(input_columns) == 0:
        raise ValueError(
            f"All {table.column_count} columns of X are excluded, so there is nothing to test."
        )
    order = np.argsort(input_columns, kind="stable")
    return np.hstack(input_blocks)[:, order], input_columns[order]


def _group_columns(
    table: Table,
    inputs: np.ndarray,
    input_columns: np.ndarray,
    feature_groups: Sequence[Sequence[ColumnKey]] | None,
    merge_above: float | None,
) -> tuple[tuple[int, ...], ...]:
    """Return the column indices of each test.

    They are the connected components of a graph that links the columns of each feature group, and
    columns whose rank correlation is at least `merge_above`.
    """
    pairs = [
        (column_index, group[0])
        for group in table.resolve_feature_groups(feature_groups)
        for column_index in group
    ]
    if merge_above is not None:
        pairs += find_correlated_pairs(inputs, input_columns, merge_above)
    edges = np.array(pairs, int).reshape(-1, 2)
    graph_shape = (table.column_count, table.column_count)
    graph = coo_matrix((np.ones(len(edges)), edges.T), shape=graph_shape)
    _, component_labels = csgraph.connected_components(graph, directed=False)
    columns_by_component: dict[int, list[int]] = {}
    for column_index in np.unique(input_columns).tolist():
        columns_by_component.setdefault(component_labels[column_index], []).append(column_index)
    return tuple(tuple(column_indices) for column_indices in columns_by_component.values())


def _fit_folds(
    estimator: BaseEstimator,
    dataset: PreparedDataset,
    dependence: SampleDependence,
    splits: Sequence[tuple[np.ndarray, np.ndarray]],
    seeds: Sequence[int],
    thread_pool: ThreadPool,
) -> list[FoldEvaluator]:
    """Refit `estimator` on each split's training rows, and return an evaluator for each fold."""
    with track_progress(len(splits), "Refitting", "folds") as advance_progress:

        def fit_fold(fold_index: int) -> FoldEvaluator:
            training_rows, validation_rows = splits[fold_index]
            seed = seeds[fold_index]
            with (
                show_progress(False),
                suppress_warnings(NoSignalWarning),
                dataset.raw_data.locate_cell_errors(),
            ):
                model = refit_estimator(
                    estimator, dataset, dependence, training_rows, seed, thread_pool.n_jobs
                )
            advance_progress()
            return FoldEvaluator(model, dataset, validation_rows)

        return thread_pool.map(fit_fold, range(len(splits)))


@dataclass(frozen=True, eq=False)
class _ConditionalPermutationTest:
    """Estimates the gain of sets of columns by resampling them in each fold's validation rows.

    Attributes
    ----------
    input_columns : The table column of each input of `regressor`.
    clusters : A label that dependent rows share, or None if all rows are independent.
    """

    dataset: PreparedDataset
    folds: Sequence[FoldEvaluator]
    regressor: StepwiseRegressor
    input_columns: np.ndarray
    clusters: np.ndarray | None

    def run(
        self, column_sets: Sequence[tuple[int, ...]], seeds: Sequence[int], thread_pool: ThreadPool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each table column's gain and its standard error. Both are 0 if it is in no set."""
        row_count = len(self.dataset.arrays)
        clusters = np.arange(row_count) if self.clusters is None else self.clusters
        with track_progress(len(column_sets), "Testing", "columns") as advance_progress:

            def estimate_gain(set_index: int) -> tuple[float, float]:
                rng = np.random.default_rng(seeds[set_index])
                row_gains = self._compute_row_gains(column_sets[set_index], rng)
                advance_progress()
                standard_error = compute_clustered_standard_error(row_gains, clusters) / row_count
                return row_gains.mean(), standard_error

            estimates = thread_pool.map(estimate_gain, range(len(column_sets)))

        column_count = self.dataset.raw_data.table.column_count
        gains = np.zeros(column_count)
        standard_errors = np.zeros(column_count)
        for column_indices, (gain, standard_error) in zip(column_sets, estimates, strict=True):
            gains[list(column_indices)] = gain
            standard_errors[list(column_indices)] = _STANDARD_ERROR_INFLATION * standard_error
        return gains, standard_errors

    def _compute_row_gains(
        self, column_indices: Sequence[int], rng: np.random.Generator
    ) -> np.ndarray:
        """Compute each row's gain from the columns at `column_indices`.

        Resampling removes the columns' information and also adds the same amount of noise, so the
        gain is half of the loss increase.
        """
        row_gains = np.zeros(len(self.dataset.arrays))
        affected_folds = [fold for fold in self.folds if fold.has_any_column(column_indices)]
        if not affected_folds:
            return row_gains
        input_indices = np.flatnonzero(np.isin(self.input_columns, column_indices))
        sampler = ConditionalSampler.from_regressor(self.regressor, input_indices)
        numeric_features = self.dataset.model.encoding.numeric_features.values()
        numeric_columns = {feature.column_index for feature in numeric_features}

        for fold in affected_folds:
            row_indices = fold.row_indices
            neighbors = sampler.draw_donors(row_indices, self.clusters, rng)
            is_plausible = np.ones(neighbors.shape, bool)
            donors_by_column = {}
            for column_index in column_indices:
                value_indices = np.flatnonzero(self.input_columns[input_indices] == column_index)
                donors = neighbors
                if column_index in numeric_columns:
                    donors = sampler.match_shifted_residuals(row_indices, neighbors, value_indices)
                is_plausible &= sampler.is_plausible(row_indices, donors, value_indices)
                donors_by_column[column_index] = donors
            # After an implausible draw, a row keeps its values, so that draw adds no gain.
            identity_donors = np.arange(len(row_indices))
            donors_by_column = {
                column_index: np.where(is_plausible, donors, identity_donors)
                for column_index, donors in donors_by_column.items()
            }
            row_gains[row_indices] = fold.compute_loss_increase(donors_by_column) / 2
        return row_gains
