"""Test the paths that large tables take, with the size thresholds lowered."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from mlprune import MLPRegressor, PrunedMLPRegressor
from mlprune._utils import _progress
from mlprune.estimators import _plain
from mlprune.preparation import _raw_data, _splitter
from mlprune.pruning.search import _executor, _pipeline
from mlprune.training import ArraySubset, TrainingArrays, _subsets, list_capacities


def generate_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, size=(row_count, 3))
    return X, np.sin(2 * X[:, 0]) * X[:, 1] + 0.05 * rng.normal(size=row_count)


X, Y = generate_rows(1000)
X_TEST, Y_TEST = generate_rows(2000, seed=1)


@pytest.fixture
def jobs(monkeypatch):
    """Return a list that records each job that trains a network."""
    recorded_jobs = []
    run_jobs = _executor.TrainingExecutor.run_jobs

    def record_jobs(executor, new_jobs):
        recorded_jobs.extend(job for job in new_jobs if job.config is not None)
        return run_jobs(executor, new_jobs)

    monkeypatch.setattr(_executor.TrainingExecutor, "run_jobs", record_jobs)
    return recorded_jobs


@pytest.mark.parametrize(("max_row_count", "expected_count"), [(1000, 1000), (999, 200)])
def test_one_validation_set_replaces_the_folds(max_row_count, expected_count, monkeypatch):
    monkeypatch.setattr(_splitter, "MAX_CROSS_VALIDATED_ROWS", max_row_count)
    model = PrunedMLPRegressor(max_iter=20, random_state=0).fit(X, Y)
    assert model.evaluation_.n_rows == expected_count
    assert model.get_support().tolist() == [True, True, False]
    assert model.score(X_TEST, Y_TEST) > 0.9


@pytest.mark.parametrize(
    ("max_row_count", "max_parameters_per_row", "is_distilled"),
    [(800, 0.1, True), (799, 0.1, False), (799, 100, True)],
)
def test_only_a_small_table_or_a_small_baseline_is_distilled(
    max_row_count, max_parameters_per_row, is_distilled, jobs, monkeypatch
):
    config = replace(
        _pipeline.PIPELINE,
        max_distilled_rows=max_row_count,
        max_parameters_per_row=max_parameters_per_row,
    )
    monkeypatch.setattr(_pipeline, "PIPELINE", config)
    model = PrunedMLPRegressor(max_iter=20, random_state=0).fit(X, Y)
    assert any(len(job.training_rows) > len(X) for job in jobs) == is_distilled
    assert model.score(X_TEST, Y_TEST) > 0.9


@pytest.mark.parametrize(("min_row_count", "expected_solver"), [(1000, "muon"), (1001, "adam")])
def test_plain_estimator_grows_only_with_enough_rows(min_row_count, expected_solver, monkeypatch):
    monkeypatch.setattr(_plain, "MIN_ROWS_FOR_GROWTH", min_row_count)
    model = MLPRegressor(random_state=0).fit(X, Y)
    assert model.solver_ == expected_solver
    assert model.score(X_TEST, Y_TEST) > 0.97


def test_plain_estimator_grows_for_a_complex_target_and_not_for_noise(rng):
    inputs = rng.uniform(-3, 3, size=(10_000, 3))
    complex_target = np.sin(inputs * np.roll(inputs, 1, axis=1)).sum(axis=1)
    complex_model = MLPRegressor(random_state=0).fit(inputs, complex_target)
    noise_model = MLPRegressor(random_state=0).fit(inputs, rng.normal(size=10_000))
    assert complex_model.network_.layer_sizes[1] > 64
    assert noise_model.network_.layer_sizes[1] == 64


@pytest.mark.parametrize("max_block_cells", [10**6, 1000])
def test_search_trains_on_the_rows_outside_a_streams_sample(max_block_cells, jobs, monkeypatch):
    monkeypatch.setattr(_raw_data, "MAX_SAMPLE_ROWS", 200)
    monkeypatch.setattr(_subsets, "MAX_BLOCK_CELLS", max_block_cells)
    chunks = list(zip(np.split(X, 4), np.split(Y, 4), strict=True))
    model = PrunedMLPRegressor(max_iter=20, random_state=0).fit(chunks)
    assert len(jobs[0].training_rows) + len(jobs[0].validation_rows) == len(X)
    assert model.n_rows_ == len(X)
    assert model.score(X_TEST, Y_TEST) > 0.9


def test_stream_rows_of_a_validation_group_do_not_leak(monkeypatch, rng):
    monkeypatch.setattr(_raw_data, "MAX_SAMPLE_ROWS", 400)
    patients = rng.integers(60, size=3000)
    frame = pd.DataFrame(rng.normal(size=(60, 5))[patients]).add_prefix("x")
    frame["patient"] = patients
    frame["y"] = rng.normal(size=60)[patients]
    chunks = [frame[start : start + 500] for start in range(0, len(frame), 500)]
    estimator = PrunedMLPRegressor(
        group_by="patient", n_features_to_select=5, max_iter=20, random_state=0
    )
    with pytest.warns(UserWarning, match="noise"):
        estimator.fit(chunks, "y")
    assert estimator.evaluation_.scores["unpruned"].error > 0.8


@pytest.mark.parametrize("shuffle", [False, True])
def test_blocks_of_an_epoch_have_each_row_once(shuffle, monkeypatch, rng):
    monkeypatch.setattr(_subsets, "MAX_BLOCK_CELLS", 1000)
    subset = ArraySubset(TrainingArrays(X, Y[:, None]), np.arange(3, 1000, 2), np.arange(3))
    blocks = subset.iter_blocks(32, rng if shuffle else None)
    for _ in range(2):
        row_indices = np.concatenate([next(blocks).row_indices for _ in range(3)])
        np.testing.assert_array_equal(np.sort(row_indices), subset.row_indices)


def test_progress_names_each_stage_and_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_SECONDS_BETWEEN_LINES", 0)
    model = PrunedMLPRegressor(max_iter=5, random_state=0, verbose=True).fit(X, Y)
    stages = re.findall(
        r"^([\w ]+): .* \(\d+%, \d:\d\d:\d\d left\)$", capsys.readouterr().err, re.M
    )
    assert {"Choosing hyperparameters", "Selecting features", "Pruning units"} < set(stages)
    assert model.network_ == PrunedMLPRegressor(max_iter=5, random_state=0).fit(X, Y).network_


def test_dask_cluster_that_loses_a_worker_gives_the_same_network(tmp_path, monkeypatch):
    run_on_worker = _executor._run_on_worker

    def run_or_crash_once(job):
        marker_path = Path(tmp_path, "crashed")
        if len(job.training_rows) > len(X) and not marker_path.exists():
            marker_path.touch()
            os._exit(1)
        return run_on_worker(job)

    estimator = PrunedMLPRegressor(max_iter=5, cv=2, random_state=0)
    expected = estimator.fit(X, Y).network_
    monkeypatch.setattr(_executor, "_run_on_worker", run_or_crash_once)
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        local_directory=tmp_path,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster), joblib.parallel_config(backend="dask"):
        actual = estimator.fit(X, Y).network_
    assert Path(tmp_path, "crashed").exists()
    assert actual == expected


def test_tiny_table_does_not_grow_a_network_wider_than_its_batches():
    widths = [capacity.widths for capacity in list_capacities(140, 13, 3, run_count=5)]
    assert widths == [(64, 32), (96, 48)]
    assert len(list_capacities(500_000, 13, 3)) == 4
