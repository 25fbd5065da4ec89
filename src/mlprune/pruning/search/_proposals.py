"""Creation of proposals: untrained networks, and trained ones with more inputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlprune.network import Network
from mlprune.pruning.search._candidates import Hyperparameters, Proposal
from mlprune.pruning.search._problem import SearchProblem
from mlprune.training import create_initial_knots, initialize_network, repeat_inputs


def create_untrained_proposal(
    problem: SearchProblem,
    groups: Sequence[int],
    stage: str,
    hyperparameters: Hyperparameters,
    training_budget: float = 1.0,
    draw: int = 0,
) -> Proposal:
    """Create networks with random weights for `groups`. Each `draw` gives other weights."""
    template = problem.initial_network
    input_indices, knot_positions, knot_values = _create_inputs(problem, groups, hyperparameters)
    widths = hyperparameters.widths or template.layer_sizes[1:-1]
    activations = list(template.activations[:-1])
    if hyperparameters.widths or hyperparameters.activation:
        activations = [hyperparameters.activation or template.activations[0]] * len(widths)
    layer_sizes = (len(input_indices), *widths, template.n_outputs)

    networks = []
    for fold in range(len(problem.splits)):
        rng = problem.create_rng("initial weights", len(groups), draw, fold)
        network = initialize_network(layer_sizes, "identity", "identity", rng).replace(
            activations=[*activations, template.activations[-1]],
            knot_positions=knot_positions,
            knot_values=knot_values,
        )
        networks.append(network)
    return Proposal(
        tuple(sorted(groups)),
        input_indices,
        networks,
        stage,
        hyperparameters,
        training_budget,
        is_warm_start=False,
    )


def add_groups(problem: SearchProblem, source: Proposal, groups: Sequence[int]) -> Proposal:
    """Return `source` with the inputs of `groups` added, with weights of zero."""
    new_indices, new_positions, new_values = _create_inputs(problem, groups, source.hyperparameters)
    networks, input_indices = zip(
        *(
            add_inputs(network, source.input_indices, new_indices, new_positions, new_values)
            for network in source.networks
        ),
        strict=True,
    )
    return replace(
        source,
        group_indices=tuple(sorted([*source.group_indices, *groups])),
        input_indices=input_indices[0],
        networks=networks,
    )


def add_inputs(
    network: Network,
    input_indices: np.ndarray,
    new_indices: np.ndarray,
    new_positions: np.ndarray | None = None,
    new_values: np.ndarray | None = None,
) -> tuple[Network, np.ndarray]:
    """Add inputs with weights of zero and any knots. Return the network and its sorted inputs."""
    all_indices = np.concatenate([input_indices, new_indices])
    order = np.argsort(all_indices, kind="stable")
    new_weights = np.zeros((len(new_indices), network.layer_sizes[1]), network.dtype)
    widened_network = network.replace(
        weights=[np.vstack([network.weights[0], new_weights]), *network.weights[1:]],
        knot_positions=_stack_knots(network.knot_positions, new_positions, len(all_indices)),
        knot_values=_stack_knots(network.knot_values, new_values, len(all_indices)),
    )
    return widened_network.select_inputs(order), all_indices[order]


def _create_inputs(
    problem: SearchProblem, groups: Sequence[int], hyperparameters: Hyperparameters
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Return the input indices, knot positions and knot values of a new network for `groups`."""
    features = problem.features
    input_indices = features.get_inputs(groups)
    if features.knot_positions is None:
        # A pretrained network may bring functions of its own.
        positions = np.searchsorted(features.get_inputs(features.all_groups), input_indices)
        template = problem.initial_network.select_inputs(positions)
        return input_indices, template.knot_positions, template.knot_values
    input_indices = repeat_inputs(
        input_indices, features.knot_positions, hyperparameters.function_count
    )
    monotonic_mask = features.get_directions(input_indices) != 0
    return input_indices, *create_initial_knots(
        input_indices, features.knot_positions, monotonic_mask
    )


def _stack_knots(
    first_rows: np.ndarray | None, last_rows: np.ndarray | None, row_count: int
) -> np.ndarray:
    """Stack two NaN-padded matrices of any widths. None stands for rows without knots."""
    blocks = [block for block in (first_rows, last_rows) if block is not None]
    matrix = np.full((row_count, max((block.shape[1] for block in blocks), default=0)), np.nan)
    if first_rows is not None:
        matrix[: len(first_rows), : first_rows.shape[1]] = first_rows
    if last_rows is not None:
        matrix[row_count - len(last_rows) :, : last_rows.shape[1]] = last_rows
    return matrix
