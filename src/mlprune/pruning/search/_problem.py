"""The immutable description of a search: its rows, its features and its training settings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from zlib import crc32

import numpy as np

from mlprune.network import Network
from mlprune.preparation import Split
from mlprune.pruning.search._constraints import PruningConstraints
from mlprune.training import SolverConfig, TrainingArrays

type GroupIndices = tuple[int, ...]

_COST_DECIMALS = 9  # Sums of equal costs must compare equal.


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """The feature groups among which a search selects. A group is kept or removed as a whole.

    Attributes
    ----------
    group_inputs : the inputs of each group.
    group_sizes, group_costs : the column count of each group, and its feature cost if any.
    column_indices : the column of each input.
    encoding_parameter_counts : the number of parameters that each input's encoding stores.
    input_directions : the monotonic constraint on each input, or None if there are none.
    knot_positions : the knots of the functions that may be learned for each input, or None.
    can_prune_within_columns : whether a kept column may lose some of its inputs.
    """

    group_inputs: Sequence[np.ndarray]
    group_sizes: np.ndarray
    column_indices: np.ndarray
    encoding_parameter_counts: np.ndarray
    protected_groups: frozenset[int] = frozenset()
    group_costs: np.ndarray | None = None
    input_directions: np.ndarray | None = None
    knot_positions: np.ndarray | None = None
    can_prune_within_columns: bool = False

    @property
    def all_groups(self) -> GroupIndices:
        """The index of every group."""
        return tuple(range(len(self.group_inputs)))

    @cached_property
    def group_by_input(self) -> np.ndarray:
        """The group of each input, or -1 for an input that is not searched."""
        group_indices = np.full(len(self.column_indices), -1)
        for group, input_indices in enumerate(self.group_inputs):
            group_indices[input_indices] = group
        return group_indices

    def get_inputs(self, groups: Sequence[int]) -> np.ndarray:
        """Return the sorted inputs of `groups`."""
        return np.flatnonzero(np.isin(self.group_by_input, groups))

    def get_directions(self, input_indices: np.ndarray) -> np.ndarray:
        """Return the monotonic constraint on each of `input_indices`."""
        if self.input_directions is None:
            return np.zeros(len(input_indices), int)
        return self.input_directions[input_indices]

    def find_groups(self, input_indices: np.ndarray) -> GroupIndices:
        """Return the sorted groups that have any of `input_indices`."""
        return tuple(np.unique(self.group_by_input[input_indices]).tolist())

    def locate_groups(self, groups: Sequence[int], input_indices: np.ndarray) -> list[np.ndarray]:
        """Return the positions in `input_indices` of the inputs of each of `groups`."""
        input_groups = self.group_by_input[input_indices]
        order = np.argsort(input_groups, kind="stable")
        starts = np.searchsorted(input_groups[order], groups)
        stops = np.searchsorted(input_groups[order], groups, side="right")
        return [order[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def list_removable_groups(self, groups: Iterable[int]) -> list[int]:
        """Return those of `groups` that are not protected."""
        return [group for group in groups if group not in self.protected_groups]

    def count_columns(self, groups: Sequence[int]) -> int:
        """Return the number of columns in `groups`."""
        return int(self.group_sizes[list(groups)].sum())

    def compute_cost(self, groups: Sequence[int]) -> float:
        """Return the total feature cost of `groups`, which is 0 if there are no costs."""
        if self.group_costs is None:
            return 0.0
        return round(float(self.group_costs[list(groups)].sum()), _COST_DECIMALS)

    def count_parameters(self, network: Network, input_indices: np.ndarray) -> int:
        """Return the parameter count of `network` plus that of the encoding of its inputs."""
        return network.n_parameters + int(self.encoding_parameter_counts[input_indices].sum())


def exclude_groups(groups: Iterable[int], excluded_groups: Iterable[int]) -> GroupIndices:
    """Return the sorted `groups` that are not in `excluded_groups`."""
    return tuple(sorted(set(groups) - set(excluded_groups)))


@dataclass(frozen=True, eq=False)
class TrainingSettings:
    """The user's settings for training. None leaves a value to the search.

    Attributes
    ----------
    solver_config : the remaining settings. Its `solver` may be "auto".
    training_budget : a factor on the length of every training run.
    can_change_widths, can_change_activation : whether those of the initial network may change.
    """

    solver_config: SolverConfig = field(default_factory=lambda: SolverConfig("auto"))
    batch_size: int | None = None
    learning_rate: float | None = None
    training_budget: float = 1.0
    can_change_widths: bool = False
    can_change_activation: bool = False


@dataclass(frozen=True, eq=False)
class SearchProblem:
    """The scaled rows of a search, and the network without scaling from which it starts.

    Attributes
    ----------
    splits : the training and the validation rows of each fold.
    validation_clusters : for the validation rows of all the folds, end to end, an id that dependent
        rows share. It is None if they are all independent.
    initial_network : takes the inputs of all the groups. `is_pretrained` says if it is trained.
    may_be_training_set : whether it may have been trained on about these rows, and no others.
    match_outputs : whether the targets are the outputs of `initial_network`.
    refit : whether the validation rows may train the final network.
    is_distillation_set : whether the rows are augmented samples that a teacher has labelled.
    loss_offsets : is added to the loss of each validation row and output.
    constant_error : the error of a constant with those offsets, or None if there are none.
    """

    arrays: TrainingArrays
    splits: Sequence[Split]
    features: FeatureSpace
    constraints: PruningConstraints
    initial_network: Network
    validation_clusters: np.ndarray | None = None
    settings: TrainingSettings = field(default_factory=TrainingSettings)
    is_pretrained: bool = False
    may_be_training_set: bool = False
    match_outputs: bool = False
    refit: bool = True
    is_distillation_set: bool = False
    loss_offsets: np.ndarray | int = 0
    constant_error: float | None = None
    seed: int = 0

    @property
    def training_row_count(self) -> int:
        """The number of training rows in the first fold."""
        training_rows, _ = self.splits[0]
        return len(training_rows)

    @property
    def can_tune_hyperparameters(self) -> bool:
        """Whether the search trains on noisy labels, and chooses the regularization itself."""
        return (
            self.settings.solver_config.solver in ("auto", "adam", "muon")
            and self.constraints.retrain
            and self.constraints.error_goal is None
            and not self.match_outputs
        )

    @property
    def allows_constant_model(self) -> bool:
        """Whether a target without signal may get a model that has no columns."""
        requires_columns = self.is_pretrained or self.features.protected_groups
        return self.constraints.is_size_unconstrained and not requires_columns

    def create_rng(self, *key: str | float) -> np.random.Generator:
        """Return a generator that depends only on `seed` and `key`, and not on earlier draws."""
        return np.random.default_rng([self.seed, crc32("/".join(map(str, key)).encode())])
