"""The stability of a feature selection under subsampling of the rows and changes of seed."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from mlprune._utils import (
    Tabular,
    check_number,
    show_progress,
    show_progress_if,
    suppress_warnings,
    track_progress,
)
from mlprune.data import TableLike, take_rows
from mlprune.encoding import MAX_EXPANDED_ONE_HOT_LEVELS
from mlprune.estimators import NoSignalWarning, PrunedMLP
from mlprune.preparation import prepare_data

_SEED_LIMIT = 2**31


@dataclass(frozen=True, eq=False, repr=False)
class Stability(Tabular):
    """The results of repeating a feature selection on subsamples of the rows.

    Attributes
    ----------
    names : The column names.
    support : A mask of the columns that each run kept, with shape ``(n_resamples, n_columns)``.
    stand_ins : For each column, the kept columns that substituted for it when it was dropped.
        Each maps to the fraction of all runs in which it did so.
    """

    names: tuple[str, ...]
    support: np.ndarray
    stand_ins: dict[str, dict[str, float]]

    @property
    def frequency(self) -> np.ndarray:
        """The fraction of the runs that kept each column."""
        return self.support.mean(axis=0)

    def format_heading(self) -> str:
        return f"Selection frequency of each column in {len(self.support)} runs on subsampled rows"

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each column, in decreasing order of frequency."""
        order = np.argsort(-self.frequency, kind="stable")
        return {
            "column": [self.names[index] for index in order],
            "frequency": self.frequency[order],
            "stand_ins": [tuple(self.stand_ins[self.names[index]]) for index in order],
        }


def stability(
    estimator: PrunedMLP,
    X: TableLike,
    y: Any = None,
    *,
    n_resamples: int = 10,
    fraction: float = 0.8,
    groups: Any = None,
    sample_weight: Any = None,
    random_state: int | None = 0,
    verbose: bool = False,
) -> Stability:
    """Repeat a pruned estimator's feature selection, each time with a new subsample and seed.

    Each of the ``n_resamples`` runs takes ``fraction`` of the rows, in their original order. It
    takes whole groups, from ``groups``, the estimator's ``group_by`` or a repeating identifier.
    Sampling is without replacement, because a row that was drawn twice could be in both the
    training and the validation set.

    Returns
    -------
    Stability
    """
    if not isinstance(estimator, PrunedMLP):
        raise TypeError(
            "estimator must be a PrunedMLPRegressor or a PrunedMLPClassifier; "
            f"got {type(estimator).__name__}."
        )
    check_number("n_resamples", n_resamples, 1, integer=True)
    check_number("fraction", fraction, 0, 1, exclusive_low=True)
    rng = np.random.default_rng(random_state)
    prepared = prepare_data(
        X,
        y,
        seed=int(rng.integers(_SEED_LIMIT)),
        sample_weight=sample_weight,
        groups=groups,
        group_by=estimator.group_by,
        order_by=None,  # Contiguous subsamples would be the same in every run.
        always_keep=estimator.always_keep,
        max_level_count=MAX_EXPANDED_ONE_HOT_LEVELS,
        n_jobs=estimator.n_jobs,
        **estimator._get_target_options(),
    )
    raw_data = prepared.dataset.raw_data
    splitter = prepared.splitter
    if groups is not None:
        groups = splitter.sample_groups

    fit_arguments = (raw_data.table.data, raw_data.y, raw_data.sample_weights, groups)
    verdicts_by_run = []
    with (
        show_progress_if(verbose),
        track_progress(n_resamples, "Resampling", "runs") as advance_progress,
        show_progress(False),
        suppress_warnings(NoSignalWarning),
    ):
        for _ in range(n_resamples):
            row_indices = np.flatnonzero(splitter.draw_split_keys(rng) < fraction)
            run_estimator = clone(estimator).set_params(random_state=int(rng.integers(_SEED_LIMIT)))
            run_estimator.fit(*(take_rows(argument, row_indices) for argument in fit_arguments))
            verdicts_by_run.append(run_estimator.result_.columns)
            advance_progress()

    substitutes_by_column = {}
    for column_verdicts in zip(*verdicts_by_run, strict=True):
        run_counts = Counter(name for verdict in column_verdicts for name in verdict.carriers)
        substitutes_by_column[column_verdicts[0].name] = {
            name: run_count / n_resamples for name, run_count in run_counts.most_common()
        }
    support = np.array([[verdict.kept for verdict in verdicts] for verdicts in verdicts_by_run])
    return Stability(
        names=tuple(substitutes_by_column), support=support, stand_ins=substitutes_by_column
    )
