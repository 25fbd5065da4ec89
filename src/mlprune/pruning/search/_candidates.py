"""The records that the stages of a search pass to each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlprune.network import Activation, Network
from mlprune.pruning.search._problem import GroupIndices


@dataclass(frozen=True)
class Hyperparameters:
    """The shape of a new network, and how it is trained.

    Attributes
    ----------
    widths, activation : those of the hidden layers, or None for those of the initial network.
    function_count : the number of piecewise-linear functions for each numeric column.
    length_factor, rate_factor, decay_factor : factors on the default training length, learning
        rate and weight decay.
    lasso : the group lasso on each input's weights, as a fraction of the penalty that would remove
        every irrelevant input.
    ridge : the weight of the squared weights, against one row's loss.
    whiten : whether the solver works on whitened inputs.
    stops_early : whether the validation rows select the best checkpoint.
    """

    solver: str = "adam"
    widths: tuple[int, ...] | None = None
    activation: Activation | None = None
    function_count: int = 0
    length_factor: float = 1.0
    rate_factor: float = 1.0
    decay_factor: float = 1.0
    lasso: float = 0.0
    ridge: float = 0.0
    whiten: bool = False
    stops_early: bool = False


@dataclass(frozen=True, eq=False)
class Proposal:
    """A network for each fold, which is yet to be trained and validated.

    Attributes
    ----------
    input_indices : the sorted inputs of the networks. An input repeats for each of its functions.
    stage : the label of its step in the pruning path.
    training_budget : a factor on the length of its training, or 0 if it is only validated.
    is_warm_start : whether the networks have been trained. A short run then gets a learning rate
        that is lower in proportion, since it could not recover from larger steps.
    """

    group_indices: GroupIndices
    input_indices: np.ndarray
    networks: Sequence[Network]
    stage: str
    hyperparameters: Hyperparameters
    training_budget: float = 0.0
    is_warm_start: bool = True

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of units in each hidden layer."""
        return self.networks[0].layer_sizes[1:-1]


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate(Proposal):
    """A validated proposal. `losses` has the validation rows of all the folds, end to end."""

    losses: np.ndarray
    error: float
    parameter_count: int


def get_error(candidate: Candidate) -> float:
    """Return the validation error of `candidate`, as a sort key."""
    return candidate.error


def rank_for_pruning(candidate: Candidate) -> tuple[bool, float]:
    """Return a sort key by error, in which networks that the lasso has emptied come last.

    Such a network may have the lowest error, but it cannot rank its inputs.
    """
    empty_count = sum(not network.weights[0].any() for network in candidate.networks)
    return 2 * empty_count > len(candidate.networks), candidate.error
