"""Tests of map, reduce and sampling over chunked data sources."""

import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from mlprune import Network
from mlprune._utils import _progress, show_progress, track_progress
from mlprune.data import (
    BadValueError,
    Table,
    _memory_maps,
    is_stream,
    map_rows,
    prefetch_items,
    reduce_labelled_rows,
    reduce_rows,
    require_finite,
    sample_rows,
    visit_labelled_chunks,
)
from mlprune.data._streams import open_labelled_chunks
from mlprune.data.files import Files, _delimited, _readers

COLUMN_NAMES = ["a", "b", "c"]
X = np.random.default_rng(0).normal(size=(500, 3))
Y = np.arange(500.0)
FRAME = pd.DataFrame(X, columns=COLUMN_NAMES)
FILE_KINDS = ["npy", "parquet", "csv", "csv.gz"]
SOURCE_KINDS = ["arrays", "frames", "polars", "memmap", *FILE_KINDS]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_memory_maps, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(_readers, "BATCH_BYTES", 3000)
    monkeypatch.setattr(_delimited, "BLOCK_BYTES", 3000)


def to_matrix(rows):
    table = Table(rows)
    return table.to_numeric(range(table.column_count))


def to_finite_matrix(table, n_jobs=None):
    matrix = to_matrix(table)
    require_finite(matrix)
    return matrix


def concatenate_pair(first, second):
    return np.concatenate([first, second])


def create_source(kind, values, directory):
    """Return `values` as a chunked source of the kind `kind`, with any files in `directory`."""
    frame = pd.DataFrame(values, columns=COLUMN_NAMES)
    if kind == "arrays":
        return np.split(values, [0, 7, 7, 300])
    if kind == "frames":
        return [frame[:100], frame[100:][COLUMN_NAMES[::-1]]]
    if kind == "polars":
        return [pl.from_pandas(frame[:100]), pl.from_pandas(frame[100:])]
    if kind == "memmap":
        np.save(directory / "x.npy", np.asfortranarray(values))
        return np.load(directory / "x.npy", mmap_mode="r")
    for part_number, part in ((2, frame[:200]), (10, frame[200:])):
        path = directory / f"part{part_number}.{kind}"
        if kind == "npy":
            np.save(path, part.to_numpy())
        elif kind == "parquet":
            part.to_parquet(path)
        else:
            part.to_csv(path, index=False)
    return str(directory / f"part*.{kind}")


def test_is_stream_distinguishes_chunked_sources_from_tables(tmp_path):
    for data in ("x.csv", tmp_path, ["a.csv"], [X], (FRAME,), [(X, Y)], iter([X])):
        assert is_stream(data)
    for data in (X, FRAME, pl.from_pandas(FRAME), X.tolist(), list(X), [], sparse.eye(3), None):
        assert not is_stream(data)


def test_import_loads_no_optional_dependency():
    script = """
import sys
import mlprune.data._streams
print({"pandas", "pyarrow", "dask"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("kind", SOURCE_KINDS)
def test_every_source_yields_the_same_rows(kind, tmp_path):
    data = create_source(kind, X, tmp_path)
    np.testing.assert_array_equal(reduce_rows(data, to_finite_matrix, concatenate_pair), X)
    np.testing.assert_array_equal(map_rows(data, to_finite_matrix), X)

    np.save(tmp_path / "y.npy", Y)
    chunks = open_labelled_chunks(data, str(tmp_path / "y.npy"))
    for _ in range(2):
        rows = np.concatenate([np.column_stack(pair) for pair in chunks])
        np.testing.assert_array_equal(rows, np.column_stack([X, Y]))

    sample = sample_rows(data, Y, max_rows=40, seed=3)
    keys = np.random.default_rng(3).random(500)
    expected_indices = np.sort(np.argsort(keys)[:40])
    np.testing.assert_array_equal(sample.row_indices, expected_indices)
    np.testing.assert_array_equal(sample.X, X[expected_indices])
    np.testing.assert_array_equal(sample.y, expected_indices)
    assert sample.total_row_count == 500


@pytest.mark.parametrize("kind", SOURCE_KINDS)
def test_bad_value_error_identifies_file_row_and_column(kind, tmp_path):
    values = X.copy()
    values[431, 2] = np.nan
    with pytest.raises(BadValueError) as exception_info:
        reduce_rows(create_source(kind, values, tmp_path), to_finite_matrix, concatenate_pair)
    error = exception_info.value
    if kind in FILE_KINDS:
        assert error.file == str(tmp_path / f"part10.{kind}")
        assert error.row_index == 231
    else:
        assert error.file is None
        assert error.row_index == 431
    assert error.column == 2


@pytest.mark.parametrize("seed", range(20))
def test_sample_is_independent_of_chunking(seed):
    rng = np.random.default_rng(seed)
    split_indices = np.sort(rng.integers(0, 500, rng.integers(60)))
    max_rows = rng.integers(1, 700)
    chunks = zip(np.split(X, split_indices), np.split(Y, split_indices), strict=True)
    sample = sample_rows(chunks, None, max_rows, seed)
    expected_sample = sample_rows(X, Y, max_rows, seed)
    assert len(sample.row_indices) == min(max_rows, 500)
    np.testing.assert_array_equal(sample.X, X[expected_sample.row_indices])
    np.testing.assert_array_equal(sample.y, expected_sample.y)


def test_iterator_that_reuses_its_buffer_is_read_on_the_calling_thread():
    calling_thread = threading.current_thread()

    def generate_chunks():
        buffer = np.empty((100, 3))
        for part in np.split(X, 5):
            assert threading.current_thread() is calling_thread
            buffer[:] = part
            yield buffer

    sample = sample_rows(generate_chunks(), None, max_rows=1000, seed=0)
    np.testing.assert_array_equal(sample.X, X)


def test_sample_unifies_categories_and_rejects_mixed_types():
    chunks = [pd.DataFrame({"k": pd.Categorical(levels)}) for levels in ([1, 2], [2, 3])]
    column = sample_rows(chunks, None, max_rows=10, seed=0).X["k"]
    assert column.dtype == "category"
    assert column.tolist() == [1, 2, 2, 3]
    mixed_chunks = [pd.DataFrame({"k": [1]}), pd.DataFrame({"k": ["a"]})]
    with pytest.raises(ValueError, match="'k' holds numbers in some chunks"):
        sample_rows(mixed_chunks, None, max_rows=9, seed=0)


@pytest.mark.parametrize("kind", ["frames", "parquet", "csv"])
def test_targets_can_be_selected_by_column_name(kind, tmp_path):
    data = create_source(kind, X, tmp_path)
    sample = sample_rows(data, ["c", "a"], max_rows=1000, seed=0)
    assert list(sample.X) == ["b"]
    np.testing.assert_array_equal(sample.y, X[:, [2, 0]])
    dot_product = reduce_labelled_rows(
        data, "c", lambda table, y, n_jobs: table["a"] @ y, np.add, columns=["a"]
    )
    assert dot_product == pytest.approx(X[:, 0] @ X[:, 2])


def test_network_reads_only_its_input_columns(tmp_path):
    path = tmp_path / "x.csv"
    FRAME.assign(b="text").rename(columns=str.upper).to_csv(path, index=False)
    network = Network([[[1.0], [2.0]]], [[0.0]], ["identity"], input_names=["c", "a"])
    for data in (path, Files(path)):
        np.testing.assert_allclose(network.predict(data)[:, 0], X[:, 2] + 2 * X[:, 0])


def test_second_pass_over_an_iterator_raises():
    chunks = open_labelled_chunks(iter([(X, Y)]), None)
    assert len(list(chunks)) == 1
    with pytest.raises(ValueError, match="only once"):
        list(chunks)


@pytest.mark.parametrize(
    ("data", "y", "message"),
    [
        ([X[:0]], None, "no rows"),
        ([X], Y[:-1], "499 rows"),
        ([X[1:]], Y, "500 rows, but the data has 499"),
        ([(X, Y)], Y, "y must be None"),
        ([(X, Y[1:])], None, "different lengths"),
        ([(X, Y), X], None, "Only some"),
        ([X, X[:, :2]], None, "different columns"),
        ([X, Y], None, "2D"),
        ([X], "a", "no column names"),
        ([FRAME], "z", "no column 'z'"),
    ],
)
def test_invalid_streams_are_rejected(data, y, message):
    with pytest.raises(ValueError, match=message):
        list(open_labelled_chunks(data, y))


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_reading_preserves_modifications_to_a_memory_map(mode, tmp_path):
    np.save(tmp_path / "x.npy", X)
    array = np.load(tmp_path / "x.npy", mmap_mode=mode)
    array[:] = 7
    assert (map_rows(array, to_finite_matrix) == 7).all()
    assert (array == 7).all()


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's accounting of RSS")
def test_memory_mapped_pages_are_released(tmp_path, monkeypatch):
    psutil = pytest.importorskip("psutil")
    monkeypatch.setattr(_memory_maps, "CHUNK_BYTES", 2**22)
    array = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (2**21, 8))

    def measure_rss_after_reading(table, n_jobs):
        table.sum()  # Faults in every page of the chunk.
        return psutil.Process().memory_info().rss

    initial_rss = psutil.Process().memory_info().rss
    peak_rss = reduce_rows(array, measure_rss_after_reading, max)
    assert peak_rss - initial_rss < array.nbytes / 4


def test_progress_is_silent_unless_enabled(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_SECONDS_BETWEEN_LINES", 0)
    map_rows(np.split(X, 2), to_finite_matrix)
    assert capsys.readouterr() == ("", "")
    with show_progress():
        map_rows(np.split(X, 2), to_finite_matrix)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr.startswith("Reading: 250 rows (50%, ")
    assert "left" in stderr


def test_progress_bar_is_shown_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with show_progress(), track_progress(4, "Training", "epochs") as advance_progress:
        advance_progress()
    assert "\rTraining:   0%" in capsys.readouterr().err


def test_prefetch_generator_can_be_closed_from_its_background_thread():
    abandoned_event = threading.Event()
    closed_event = threading.Event()

    def generate_items():
        yield 1
        abandoned_event.wait()
        prefetcher.close()  # The garbage collector may do this on any thread.
        closed_event.set()

    prefetcher = prefetch_items(generate_items())
    assert next(prefetcher) == 1
    abandoned_event.set()
    assert closed_event.wait(timeout=10)


@pytest.mark.parametrize("n_jobs", [1, 2, 5])
def test_concurrent_file_chunks_preserve_row_order_and_error_locations(n_jobs, tmp_path):
    path = str(tmp_path / "rows.parquet")
    FRAME.to_parquet(path)

    def convert_with_random_delay(table, n_jobs):
        if table.iloc[0, 0] > 0:
            time.sleep(0.005)
        return to_matrix(table)

    np.testing.assert_array_equal(map_rows(path, convert_with_random_delay, n_jobs=n_jobs), X)
    FRAME.assign(b=FRAME.b.mask(np.isin(Y, (300, 450)))).to_parquet(path)
    with pytest.raises(BadValueError, match="data row 301"):
        Network([np.ones((3, 1))], [[0.0]], ["tanh"]).predict(path, n_jobs=n_jobs)


def test_visit_callback_runs_on_the_calling_thread(tmp_path):
    path = tmp_path / "rows.parquet"
    FRAME.to_parquet(path)
    callback_threads = []
    visit_labelled_chunks(path, "c", lambda *_: callback_threads.append(threading.current_thread()))
    assert len(callback_threads) > 2
    assert set(callback_threads) == {threading.current_thread()}
