"""Tests of map, reduce and sampling over Dask collections."""

import logging
import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_worker

import mlprune
from mlprune import Network
from mlprune._utils import show_progress
from mlprune.data import BadValueError, reduce_labelled_rows, reduce_rows, sample_rows
from mlprune.data._streams import open_labelled_chunks

X = np.random.default_rng(0).normal(size=(600, 3))
Y = np.arange(600.0)
NETWORK = Network([np.ones((3, 2))], [np.zeros(2)], ["tanh"], input_names=["a", "b", "c"])
EXPECTED_OUTPUTS = np.tanh(X @ np.ones((3, 2)))
COLLECTION_KINDS = ["array", "frame"]


def create_collection(kind, values=X):
    """Return `values` as a Dask array or frame whose first partition is empty."""
    if kind == "array":
        return da.from_array(values, chunks=((0, *[30] * 20), (2, 1)))
    padded_frame = pd.DataFrame(np.vstack([values[:50], values]), columns=["a", "b", "c"])
    frame = dd.from_pandas(padded_frame.assign(keep=padded_frame.index >= 50), npartitions=20)
    return frame[frame["keep"]][["a", "b", "c"]]


def predict_chunk(table, n_jobs):
    return NETWORK.predict(table, n_jobs=n_jobs)


def concatenate_pair(first, second):
    return np.concatenate([first, second])


@pytest.mark.parametrize("kind", COLLECTION_KINDS)
def test_partitioned_predictions_match_in_memory_predictions(kind):
    data = create_collection(kind)
    np.testing.assert_allclose(reduce_rows(data, predict_chunk, concatenate_pair), EXPECTED_OUTPUTS)
    lazy_outputs = NETWORK.predict(data)
    assert isinstance(lazy_outputs, da.Array)
    assert lazy_outputs.shape[1] == 2
    np.testing.assert_allclose(lazy_outputs.compute(), EXPECTED_OUTPUTS)


@pytest.mark.parametrize("kind", COLLECTION_KINDS)
@pytest.mark.parametrize(
    "y", [Y, da.from_array(Y, chunks=77), dd.from_pandas(pd.Series(Y), npartitions=7)]
)
def test_targets_are_aligned_with_their_rows(kind, y):
    def append_targets(table, y_chunk, n_jobs):
        return np.column_stack([table, y_chunk])

    data = create_collection(kind)
    rows = reduce_labelled_rows(data, y, append_targets, concatenate_pair)
    np.testing.assert_array_equal(rows, np.column_stack([X, Y]))
    sample = sample_rows(data, y, max_rows=25, seed=1)
    np.testing.assert_array_equal(sample.y, sample_rows(X, Y, max_rows=25, seed=1).row_indices)
    np.testing.assert_array_equal(sample.X, X[sample.row_indices])


def create_shuffled_frame(shuffle_method):
    """Return a shuffled frame whose column `y` equals its column `a`."""
    frame = pd.DataFrame({"a": Y, "y": Y, "key": Y % 17})
    return dd.from_pandas(frame, npartitions=4).shuffle("key", shuffle_method=shuffle_method)


@pytest.mark.parametrize("shuffle_method", ["disk", "p2p"])
def test_targets_from_another_run_of_a_shuffle_are_rejected(shuffle_method):
    frame = create_shuffled_frame(shuffle_method)
    for data, y in [
        (frame[["a"]].to_dask_array(), frame["y"].to_dask_array()),
        (frame[["a"]], frame["y"].to_dask_array()),
        (frame[["a"]], Y),
        (da.from_array(X), frame["y"]),
    ]:
        with pytest.raises(ValueError, match=r"cannot be paired.*persist"):
            open_labelled_chunks(data, y)


@pytest.mark.parametrize("inputs", [X[:, :1], [X[:, :1]]], ids=["array", "chunks"])
def test_shuffled_targets_are_rejected_for_rows_in_memory(inputs):
    with pytest.raises(ValueError, match="cannot be paired"):
        mlprune.MLPRegressor(max_iter=1).fit(inputs, create_shuffled_frame("disk")["y"])


def test_targets_with_a_provable_row_order_are_paired():
    frame = create_shuffled_frame("disk")
    matrix = frame.to_dask_array()
    persisted_frame = frame.persist()
    deterministic_frame = create_shuffled_frame("tasks")
    for data, y in [
        (frame, "y"),
        (frame[["a"]], frame["y"]),
        (matrix[:, :1], matrix[:, 1]),
        (persisted_frame[["a"]].to_dask_array(), persisted_frame["y"].to_dask_array()),
        (deterministic_frame[["a"]].to_dask_array(), deterministic_frame["y"].to_dask_array()),
    ]:
        sample = sample_rows(data, y, max_rows=100, seed=0)
        np.testing.assert_array_equal(np.asarray(sample.X)[:, 0], sample.y)


def test_named_target_supports_repeated_passes():
    chunks = open_labelled_chunks(create_collection("frame"), "b")
    for _ in range(2):
        np.testing.assert_array_equal(np.concatenate([y for _, y in chunks]), X[:, 1])


@pytest.mark.parametrize("kind", COLLECTION_KINDS)
def test_invalid_collections_raise_descriptive_errors(kind):
    values = X.copy()
    values[431, 1] = np.nan
    with pytest.raises(BadValueError, match="NaN at row index 431, column 'b'"):
        reduce_rows(create_collection(kind, values), predict_chunk, concatenate_pair)
    with pytest.raises(ValueError, match="599 rows"):
        sample_rows(create_collection(kind), Y[1:], max_rows=5, seed=0)
    with pytest.raises(ValueError, match="no rows"):
        reduce_rows(da.zeros((0, 3)), predict_chunk, concatenate_pair)


def test_concurrent_tasks_are_single_threaded():
    with dask.config.set(num_workers=8):
        assert reduce_rows(create_collection("array"), lambda _, n_jobs: n_jobs, max) == 1


def test_distributed_results_survive_a_worker_crash(tmp_path):
    # The workers cannot import this module, so the tasks are closures over local variables.
    network = NETWORK
    crash_marker = tmp_path / "crashed"

    def compute_gram_or_crash_once(table, n_jobs):
        assert n_jobs == 1
        assert get_worker().state.nthreads == 1
        if np.array_equal(table[0], X[300]) and not crash_marker.exists():
            crash_marker.touch()
            os._exit(1)
        outputs = network.predict(table, n_jobs=n_jobs)
        return outputs.T @ outputs

    def compute_outputs(table, n_jobs):
        return network.predict(table, n_jobs=n_jobs)

    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        local_directory=tmp_path,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster):
        with show_progress():
            gram = reduce_rows(create_collection("array"), compute_gram_or_crash_once, np.add)
        assert crash_marker.exists()
        np.testing.assert_allclose(gram, EXPECTED_OUTPUTS.T @ EXPECTED_OUTPUTS, rtol=1e-12)

        lazy_outputs = NETWORK.predict(create_collection("array"))
        np.testing.assert_allclose(lazy_outputs.compute(), EXPECTED_OUTPUTS)

        sample = sample_rows(create_collection("frame"), "c", max_rows=25, seed=1)
        expected_indices = sample_rows(X, Y, max_rows=25, seed=1).row_indices
        np.testing.assert_array_equal(sample.y, X[expected_indices, 2])

        values = X.copy()
        values[431, 1] = np.inf
        with pytest.raises(BadValueError, match="infinity at row index 431"):
            reduce_rows(create_collection("frame", values), compute_outputs, lambda first, _: first)
