"""Training and validation splits that respect classes, groups, time order and duplicate rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlprune.data import take_rows
from mlprune.preparation._raw_data import RawData
from mlprune.training import TrainingArrays

# The indices of the training rows, and those of the validation rows.
Split = tuple[np.ndarray, np.ndarray]

_DEFAULT_FOLD_COUNT = 5
# With more rows, one validation set is precise enough. It has a tenth of them, within these limits.
MAX_CROSS_VALIDATED_ROWS = 35_000
_VALIDATION_FRACTION = 0.1
_VALIDATION_ROW_COUNT_RANGE = (10_000, 100_000)
_MAX_VALIDATION_FRACTION = 0.2
# If few targets differ from the usual one, only those rows count, while folds are affordable.
_MAX_RARE_EVENT_FRACTION = 0.15
_MAX_RARE_EVENT_ROWS = 1_000_000
_TIME_BLOCK_COUNT = 30  # contiguous blocks of ordered rows, which are treated as independent
# If a class spans a smaller fraction of the time order, the rows count as sorted by class.
_MIN_CLASS_TIME_SPAN = 0.6
_RANK_OFFSET_RANGE = (0.05, 0.95)

# Detection of duplicate rows.
_MIN_DISTINCT_ROWS = 50  # fewer distinct rows enumerate all possible cases, and are not a sample
_MIN_DUPLICATE_RATIO = 10  # observed duplicates per duplicate expected by chance
_SCREENING_COLUMN_COUNT = 4
_HASH_SHIFT = np.uint64(29)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Splitter:
    """A generator of training and validation splits for `row_count` rows.

    Attributes
    ----------
    class_indices : the class of each row, by which the splits are stratified.
    sample_groups : the group of each row. A group is never divided by a split.
    time_order : the sort key of each row. Validation rows are contiguous in this order.
    duplicate_ids : an id that identical rows share. They are never divided by a split.
    source_rows : the index of each row among those that the user passed, and their total count.
    """

    row_count: int
    class_indices: np.ndarray | None = None
    sample_groups: np.ndarray | None = None
    time_order: np.ndarray | None = None
    duplicate_ids: np.ndarray | None = None
    source_rows: tuple[np.ndarray, int] | None = None

    @classmethod
    def from_arrays(
        cls,
        arrays: TrainingArrays,
        sample_groups: np.ndarray | None = None,
        time_order: np.ndarray | None = None,
        raw_data: RawData | None = None,
    ) -> Splitter:
        """Create a splitter with the classes and, without groups, the duplicates of `arrays`."""
        duplicate_ids = _find_duplicate_ids(arrays) if sample_groups is None else None
        return cls(
            row_count=len(arrays),
            class_indices=arrays.loss.compute_class_indices(arrays.targets),
            sample_groups=sample_groups,
            time_order=None if time_order is None else _fill_missing_times(time_order),
            duplicate_ids=duplicate_ids,
            source_rows=(raw_data.row_indices, raw_data.total_row_count) if raw_data else None,
        )

    @property
    def strategy(self) -> str:
        """How the validation rows are chosen: "groups", "random" or "contiguous"."""
        if self.sample_groups is not None:
            return "groups"
        return "random" if self.time_order is None else "contiguous"

    def take_rows(self, row_indices: np.ndarray) -> Splitter:
        """Return the splitter for the subset of the rows in `row_indices`."""
        source_rows = None
        if self.source_rows is not None:
            source_indices, source_row_count = self.source_rows
            source_rows = (source_indices[row_indices], source_row_count)
        return Splitter(
            row_count=len(row_indices),
            class_indices=take_rows(self.class_indices, row_indices),
            sample_groups=take_rows(self.sample_groups, row_indices),
            time_order=take_rows(self.time_order, row_indices),
            duplicate_ids=take_rows(self.duplicate_ids, row_indices),
            source_rows=source_rows,
        )

    @property
    def clusters(self) -> np.ndarray | None:
        """An id shared by rows whose errors may be correlated, or None if all are independent."""
        if self.sample_groups is not None:
            return self.sample_groups
        if self.time_order is None:
            return self.duplicate_ids
        time_ranks = np.argsort(np.argsort(self.time_order, kind="stable"))
        return time_ranks * _TIME_BLOCK_COUNT // self.row_count

    def find_validation_clusters(self, splits: Sequence[Split]) -> np.ndarray | None:
        """Return the cluster of each validation row of `splits`, end to end, or None.

        A row that is validated in several splits forms one cluster.
        """
        validation_rows = np.concatenate([rows for _, rows in splits])
        distinct_rows, inverse_indices = np.unique(validation_rows, return_inverse=True)
        clusters = self.take_rows(distinct_rows).clusters
        if clusters is not None:
            return clusters[inverse_indices]
        return inverse_indices if len(distinct_rows) < len(validation_rows) else None

    def split_k_folds(
        self, rng: np.random.Generator, fold_count: int = _DEFAULT_FOLD_COUNT
    ) -> list[Split]:
        """Return at most `fold_count` splits, which together validate each row once."""
        fold_indices = (self.draw_split_keys(rng) * fold_count).astype(int)
        return [
            (np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
            for fold in np.unique(fold_indices)
        ]

    def split_for_cross_fitting(
        self, splits: Sequence[Split], rng: np.random.Generator
    ) -> list[Split]:
        """Return splits that validate every row, and end with `splits`.

        A statistic of the targets is then known for a validation row of `splits` only from the
        training rows of its split. The other rows are split among themselves.
        """
        is_unvalidated = np.ones(self.row_count, bool)
        for _, validation_rows in splits:
            is_unvalidated[validation_rows] = False
        rows = np.flatnonzero(is_unvalidated)
        splitter = self.take_rows(rows)
        has_one_group = (
            splitter.sample_groups is not None and len(np.unique(splitter.sample_groups)) < 2
        )
        if len(rows) < 2 or has_one_group:
            return list(splits)
        return [
            *((rows[first], rows[second]) for first, second in splitter.split_k_folds(rng)),
            *splits,
        ]

    def draw_split_keys(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a key in [0, 1) for each row, such that any interval is a valid validation set."""
        if self.duplicate_ids is not None:
            _, first_rows, inverse_indices = np.unique(
                self.duplicate_ids, return_index=True, return_inverse=True
            )
            distinct_splitter = replace(self, duplicate_ids=None).take_rows(first_rows)
            return distinct_splitter.draw_split_keys(rng)[inverse_indices]
        if self.sample_groups is not None:
            return self._draw_group_keys(self.sample_groups, rng)
        if self.time_order is None:
            return _draw_stratified_ranks(rng.permutation(self.row_count), self.class_indices, rng)
        keys = _draw_stratified_ranks(self.time_order, None, rng)
        if self.class_indices is not None and any(
            np.ptp(keys[self.class_indices == class_index]) < _MIN_CLASS_TIME_SPAN
            for class_index in np.unique(self.class_indices)
        ):
            # The rows are sorted by class, so one block could remove a whole class from training.
            return _draw_stratified_ranks(self.time_order, self.class_indices, rng)
        return keys

    def _draw_group_keys(self, sample_groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Divide [0, 1) among the shuffled groups by size, and return each row's group midpoint."""
        _, group_indices, group_sizes = np.unique(
            sample_groups, return_inverse=True, return_counts=True
        )
        group_count = len(group_sizes)
        if group_count < 2:
            raise ValueError(
                f"Splitting by groups or group_by requires at least two groups, got {group_count}."
            )
        # Groups are stratified by class, in the same way as single rows.
        group_classes = None
        if self.class_indices is not None:
            group_classes = np.zeros(group_count, int)
            group_classes[group_indices] = self.class_indices
        group_ranks = _draw_stratified_ranks(rng.permutation(group_count), group_classes, rng)
        order = np.argsort(group_ranks, kind="stable")
        ordered_sizes = group_sizes[order]
        midpoints = np.empty(group_count)
        midpoints[order] = (np.cumsum(ordered_sizes) - ordered_sizes / 2) / self.row_count
        return midpoints[group_indices]

    def split_validation(self, fraction: float, rng: np.random.Generator) -> Split:
        """Hold out `fraction` of the rows for validation: the latest, if there is a time order."""
        keys = self.draw_split_keys(rng)
        validation_mask = keys >= min(1 - fraction, keys.max())
        if self.class_indices is not None:
            # The only row of a class is needed for training.
            class_sizes = np.bincount(self.class_indices)
            validation_mask &= class_sizes[self.class_indices] > 1
        if validation_mask.all() or not validation_mask.any():
            raise ValueError(
                f"{self.row_count} samples are too few to hold out a fraction of {fraction}."
            )
        return np.flatnonzero(~validation_mask), np.flatnonzero(validation_mask)

    def split_folds(self, cv: Any, arrays: TrainingArrays, rng: np.random.Generator) -> list[Split]:
        """Return the cross-validation splits of `arrays`.

        `cv` is None, a number of folds, a scikit-learn splitter or an iterable of index pairs.
        Index pairs and a `PredefinedSplit` refer to the rows that the user passed.
        """
        is_predefined = hasattr(cv, "test_fold")
        y = arrays.targets[:, 0] if self.class_indices is None else self.class_indices
        # A stream has more rows than its sample.
        _, source_row_count = self.source_rows or (None, self.row_count)
        if cv is None and not _needs_folds(y, source_row_count):
            size = np.clip(_VALIDATION_FRACTION * source_row_count, *_VALIDATION_ROW_COUNT_RANGE)
            splits = [
                self.split_validation(min(size / self.row_count, _MAX_VALIDATION_FRACTION), rng)
            ]
        elif not is_custom_cv(cv):
            if cv is not None and not 2 <= cv <= self.row_count:
                raise ValueError(
                    f"cv must be between 2 and the number of rows, {self.row_count}, got {cv}."
                )
            splits = self.split_k_folds(rng, int(cv or _DEFAULT_FOLD_COUNT))
        elif hasattr(cv, "split") and not isinstance(cv, str) and not is_predefined:
            if self.sample_groups is None:
                splits = list(cv.split(arrays.inputs, y))
            else:
                splits = list(cv.split(arrays.inputs, y, self.sample_groups))
        elif is_predefined or (np.iterable(cv) and not isinstance(cv, str)):
            source_splits = cv.split() if is_predefined else cv
            splits = [
                (self._locate_source_rows(training_rows), self._locate_source_rows(validation_rows))
                for training_rows, validation_rows in source_splits
            ]
        else:
            raise ValueError(
                f"cv must be a number of folds, a splitter or index pairs, got {cv!r}."
            )
        has_empty_set = any(
            len(training_rows) == 0 or len(validation_rows) == 0
            for training_rows, validation_rows in splits
        )
        if not splits or has_empty_set:
            raise ValueError(
                f"Cannot split {self.row_count} samples with cv: "
                "each fold requires training rows and validation rows."
            )
        return splits

    def _locate_source_rows(self, selection: Any) -> np.ndarray:
        """Map indices or a mask of the user's rows to current indices, omitting dropped rows."""
        current_indices = np.arange(self.row_count)
        source_indices, source_row_count = self.source_rows or (current_indices, self.row_count)
        index_by_source_row = np.full(source_row_count, -1)
        index_by_source_row[source_indices] = current_indices
        try:
            row_indices = index_by_source_row[selection]
        except IndexError as error:
            raise ValueError(f"cv does not index the {source_row_count} rows: {error}") from None
        return row_indices[row_indices >= 0]


def _needs_folds(y: np.ndarray, source_row_count: int) -> bool:
    """Return whether one validation set would have too few rows, or too few of a rare event."""
    if len(y) <= MAX_CROSS_VALIDATED_ROWS:
        return True
    event_fraction = np.mean(y != np.median(y))
    return bool(
        event_fraction < _MAX_RARE_EVENT_FRACTION
        and event_fraction * source_row_count <= MAX_CROSS_VALIDATED_ROWS
        and source_row_count <= _MAX_RARE_EVENT_ROWS
    )


def is_custom_cv(cv: Any) -> bool:
    """Return whether `cv` chooses the rows of each fold, and not just the number of folds."""
    return not (cv is None or isinstance(cv, int | np.integer))


def _fill_missing_times(times: np.ndarray) -> np.ndarray:
    """Spread the rows without a time evenly over the order, in which NaN would come last."""
    missing_mask = np.isnan(times)
    if missing_mask.all() or not missing_mask.any():
        return times
    missing_count = np.count_nonzero(missing_mask)
    quantiles = (np.arange(missing_count) + 0.5) / missing_count
    filled_times = times.copy()
    filled_times[missing_mask] = np.quantile(times[~missing_mask], quantiles)
    return filled_times


def _draw_stratified_ranks(
    sort_keys: np.ndarray, class_indices: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the rank of each key within its class, randomly offset and normalized to [0, 1)."""
    if class_indices is None:
        class_indices = np.zeros(len(sort_keys), int)
    class_sizes = np.bincount(class_indices)
    ranks = np.empty(len(sort_keys))
    ranks[np.lexsort((sort_keys, class_indices))] = np.arange(len(sort_keys))
    random_offsets = rng.uniform(*_RANK_OFFSET_RANGE, len(class_sizes))
    class_starts = np.cumsum(class_sizes) - class_sizes - random_offsets
    return (ranks - class_starts[class_indices]) / class_sizes[class_indices]


def _find_duplicate_ids(arrays: TrainingArrays) -> np.ndarray | None:
    """Return an id for each row, shared by identical rows.

    Return None if there are no duplicates, or if low-cardinality columns explain them. The number
    of duplicates expected by chance is estimated by permuting each column independently.
    """
    row_count = len(arrays)
    columns = [*arrays.targets.T, *arrays.inputs.T]
    # In nearly every dataset, a few columns already distinguish all rows.
    duplicate_count, _ = _factorize_rows(columns[:_SCREENING_COLUMN_COUNT], row_count)
    if duplicate_count == 0:
        return None
    duplicate_count, row_ids = _factorize_rows(columns, row_count)
    if duplicate_count == 0 or row_count - duplicate_count < _MIN_DISTINCT_ROWS:
        return None
    rng = np.random.default_rng(0)
    chance_duplicate_count, _ = _factorize_rows(map(rng.permutation, columns), row_count)
    if duplicate_count > _MIN_DUPLICATE_RATIO * chance_duplicate_count:
        return row_ids
    return None


def _factorize_rows(columns: Iterable[np.ndarray], row_count: int) -> tuple[int, np.ndarray]:
    """Hash the rows, and return the number of duplicates and the id of each row's hash."""
    hashes = np.zeros(row_count, np.uint64)
    for column in columns:
        # Adding 0 turns -0.0 into 0.0, so that equal values have equal bits.
        bits = (column + 0).view(f"u{column.itemsize}").astype(np.uint64)
        hashes = (hashes ^ (hashes >> _HASH_SHIFT)) * _HASH_MULTIPLIER + bits
    distinct_hashes, row_ids = np.unique(hashes, return_inverse=True)
    return row_count - len(distinct_hashes), row_ids
