"""Compare saliency, swap search and weight compensation with direct least-squares solutions."""

from itertools import combinations

import numpy as np
import pytest
from twins import (
    assert_close,
    compute_reference_jacobian,
    compute_reference_values,
    make_random_network,
)

from mlprune.analysis import compute_jacobian_gram
from mlprune.pruning import (
    ImplicitMoments,
    Moments,
    NodeSaliency,
    SaliencyMatrices,
    SwapSearch,
    compensate_network,
    compute_input_moments,
)


def make_correlated_layer(seed, width=9):
    """Return the values of `width` correlated nodes, and their weights to two linear outputs."""
    rng = np.random.default_rng(seed)
    nodes = rng.normal(size=(300, width)) @ rng.normal(size=(width, width)) + rng.normal(size=width)
    weights = rng.normal(size=(width, 2))
    return nodes, weights


def build_saliency(nodes, weights):
    """Build the saliency of `nodes` for the linear outputs `nodes @ weights`."""
    return NodeSaliency(build_matrices(nodes, weights))


def build_matrices(nodes, weights):
    return SaliencyMatrices(Moments.from_inputs(nodes), weights @ weights.T)


def compute_least_squares_error(nodes, weights, kept_indices):
    """Compute the mean squared residual of `nodes @ weights`, regressed on the kept nodes."""
    outputs = nodes @ weights
    design = np.column_stack([nodes[:, kept_indices], np.ones(len(nodes))])
    residuals = outputs - design @ np.linalg.lstsq(design, outputs, rcond=None)[0]
    return (residuals**2).sum() / len(nodes)


@pytest.mark.parametrize("seed", range(8))
def test_elimination_removes_the_group_with_the_lowest_least_squares_error(seed):
    nodes, weights = make_correlated_layer(seed)
    node_groups = [np.array(group) for group in ([0], [1, 5], [2], [3, 4, 8], [6], [7])]
    remaining_groups = set(range(len(node_groups)))

    def compute_error_without(group_index):
        kept_groups = remaining_groups - {group_index}
        kept_indices = [node for index in kept_groups for node in node_groups[index]]
        return compute_least_squares_error(nodes, weights, kept_indices)

    total_saliency = 0
    for removed_group, saliency in build_saliency(nodes, weights).eliminate_groups(node_groups):
        total_saliency += saliency
        assert removed_group == min(remaining_groups, key=compute_error_without)
        assert total_saliency == pytest.approx(compute_error_without(removed_group), rel=1e-6)
        remaining_groups.remove(removed_group)


@pytest.mark.parametrize("duplicate_count", [0, 40])
def test_saliency_stays_accurate_over_hundreds_of_removals(duplicate_count, rng):
    nodes = np.maximum(rng.normal(size=(900, 12)) @ rng.normal(size=(12, 400)), 0)
    nodes[:, :duplicate_count] = 2 * nodes[:, 400 - duplicate_count :] + 1
    weights = rng.normal(size=(400, 5))
    node_saliency = build_saliency(nodes, weights)
    removals = node_saliency.eliminate_groups(np.arange(400)[:, None])
    total_saliency = 0
    for removal_count, (_, saliency) in enumerate(removals, start=1):
        total_saliency += saliency
        if removal_count in (60, 96, 97, 250, 399):
            kept_indices = np.flatnonzero(node_saliency.is_kept)
            expected = compute_least_squares_error(nodes, weights, kept_indices)
            assert total_saliency == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_iterated_swap_search_finds_the_optimal_subset_of_a_small_layer(seed):
    nodes, weights = make_correlated_layer(seed)
    swap_search = SwapSearch(build_matrices(nodes, weights))
    min_error = min(
        compute_least_squares_error(nodes, weights, list(kept_indices))
        for kept_indices in combinations(range(9), 3)
    )
    subset = swap_search.improve_with_perturbations(np.arange(3), perturbation_count=30)
    assert subset.total_saliency == pytest.approx(min_error, rel=1e-6)


def test_forward_selection_matches_least_squares_and_survives_duplicates(rng):
    nodes = rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6))
    weights = rng.normal(size=(6, 2))
    centered = nodes - nodes.mean(axis=0)
    search = SwapSearch(build_matrices(nodes, weights))
    expected = []
    for count in range(1, 6):
        residuals = {
            node: np.linalg.lstsq(centered[:, [*expected, node]], centered @ weights)[1].sum()
            for node in set(range(6)) - set(expected)
        }
        expected.append(min(residuals, key=residuals.get))
        assert search.select_forward(count).tolist() == sorted(expected)

    copies = SwapSearch(build_matrices(np.tile(nodes[:, :2], 3), weights)).select_forward(4)
    assert len(set(copies)) == 4
    assert set(copies % 2) == {0, 1}


def test_swap_search_replaces_more_units_than_one_shortlist_holds(rng):
    nodes = rng.normal(size=(900, 400))
    weights = np.zeros((400, 4))
    weights[250:] = rng.normal(size=(150, 4))
    weights[:250] = 0.01 * rng.normal(size=(250, 4))
    subset = SwapSearch(build_matrices(nodes, weights)).improve_subset(np.arange(150))
    assert subset.kept_indices.tolist() == list(range(250, 400))
    expected = compute_least_squares_error(nodes, weights, subset.kept_indices)
    assert subset.total_saliency == pytest.approx(expected)


@pytest.mark.parametrize("kept_count", [5, 45])
def test_implicit_moments_match_explicit_moments(kept_count, rng):
    nodes = rng.normal(size=(30, 60)) + 3
    weights = rng.normal(size=(60 - kept_count, 2))
    kept, removed = np.split(rng.permutation(60), [kept_count])
    implicit = compute_input_moments(nodes)
    explicit = Moments.from_inputs(nodes)
    assert isinstance(implicit, ImplicitMoments)
    assert_close(implicit.mean, nodes.mean(axis=0))
    expected_block = np.cov(nodes.T, bias=True)[np.ix_(kept, removed)]
    assert_close(implicit.compute_covariance_block(kept, removed), expected_block)
    assert_close(implicit.select_nodes(kept).covariance, explicit.select_nodes(kept).covariance)
    expected_coefficients = explicit.compute_reconstruction(kept, removed, weights)
    assert_close(
        implicit.compute_reconstruction(kept, removed, weights), expected_coefficients, 1e-8
    )


@pytest.mark.parametrize(("row_count", "tolerance"), [(200, 1e-10), (3000, 0.03)])
@pytest.mark.parametrize("layer_sizes", [(6, 9, 40), (9, 6, 40)])
def test_jacobian_gram_matches_autograd(layer_sizes, row_count, tolerance, rng):
    """It is exact for few rows, and estimated from random projections of the outputs for many."""
    network = make_random_network(layer_sizes)
    X = rng.normal(size=(row_count, layer_sizes[0]))
    jacobians = compute_reference_jacobian(network, X)
    expected = np.einsum("rki,rkj->ij", jacobians, jacobians) / row_count
    assert_close(compute_jacobian_gram(network, X, 0, 2), expected, tolerance)


@pytest.mark.parametrize("seed", range(8))
def test_compensation_is_exact_for_constant_duplicate_and_collinear_inputs(seed):
    X, _ = make_correlated_layer(seed, width=7)
    X[:, 1] = 3.7
    X[:, 4] = X[:, 0]
    X[:, 6] = 2 * X[:, 2] - X[:, 3] + 5
    network = make_random_network((7, 6, 2), seed=seed)
    kept_inputs = np.array([0, 2, 3, 5])
    moments = Moments.from_inputs(X)
    pruned_network = compensate_network(network, 0, kept_inputs, moments)
    assert_close(
        pruned_network.predict(X[:, kept_inputs]), compute_reference_values(network, X), 1e-7
    )


@pytest.mark.parametrize("seed", range(8))
def test_compensation_of_hidden_units_attains_the_least_squares_error(seed, rng):
    network = make_random_network((5, 12, 2), seed=seed)
    X = rng.normal(size=(400, 5))
    kept_units = np.sort(rng.choice(12, 5, replace=False))
    moments = Moments.from_layer(network, X, layer=1)
    pruned_network = compensate_network(network, 1, kept_units, moments)
    error = ((pruned_network.predict(X) - compute_reference_values(network, X)) ** 2).sum() / len(X)
    activations = compute_reference_values(network, X, 1)
    expected = compute_least_squares_error(activations, network.weights[1], kept_units)
    assert error == pytest.approx(expected)
