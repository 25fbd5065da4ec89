"""Validation and atomic replacement of the directory of `--out`."""

import errno
import os
from pathlib import Path

import pytest

from mlprune.cli._output_paths import ResultDirectory

RESULT_FILE_NAMES = ("model.npz", "report.html", "result.json")


def write_result_files(directory, text, force=True):
    """Write a result to `directory` in which every file contains `text`."""
    with ResultDirectory(str(directory), force, input_paths=[]).stage_files() as staging_directory:
        for name in RESULT_FILE_NAMES:
            (staging_directory / name).write_text(text)


def read_visible_files(directory):
    """Return the text of each file in `directory` that is not hidden, by name."""
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


def test_overwrite_requires_force_and_preserves_unrelated_files(tmp_path):
    directory = tmp_path / "runs/first"
    write_result_files(directory, "old", force=False)
    with pytest.raises(ValueError, match="--force"):
        write_result_files(directory, "new", force=False)
    write_result_files(directory, "new")
    (directory / "notes.txt").write_text("unrelated")
    write_result_files(directory, "newer")
    expected = dict.fromkeys(RESULT_FILE_NAMES, "newer") | {"notes.txt": "unrelated"}
    assert read_visible_files(directory) == expected
    assert not list(tmp_path.rglob(".*"))


def test_empty_and_current_directories_do_not_require_force(tmp_path, monkeypatch):
    for name in ("empty", "current"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "current")
    for directory in (tmp_path / "empty", Path()):
        write_result_files(directory, "new", force=False)
        assert read_visible_files(directory) == dict.fromkeys(RESULT_FILE_NAMES, "new")


@pytest.mark.parametrize("has_unrelated_file", [False, True])
def test_no_intermediate_state_mixes_two_results(tmp_path, monkeypatch, has_unrelated_file):
    directory = tmp_path / "out"
    write_result_files(directory, "old")
    if has_unrelated_file:
        (directory / ".unrelated").write_text("unrelated")
    snapshots = []

    def add_snapshot_hook(function):
        def call_after_snapshot(*args, **kwargs):
            snapshots.append(read_visible_files(directory))
            return function(*args, **kwargs)

        return call_after_snapshot

    for method_name in ("rename", "unlink"):
        monkeypatch.setattr(Path, method_name, add_snapshot_hook(getattr(Path, method_name)))
    write_result_files(directory, "new")

    assert len(snapshots) > 2
    for snapshot in snapshots:
        assert len(set(snapshot.values())) <= 1
        is_partial = len(snapshot) not in (0, len(RESULT_FILE_NAMES))
        if is_partial:
            assert has_unrelated_file
            assert "result.json" not in snapshot


def test_full_disk_preserves_previous_result(cli, data_path, tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_result_files(tmp_path / "out", "old")
    monkeypatch.setattr("mlprune.report.write_report", raise_disk_full)
    flags = ["--target", "y", "--inputs", "a", "--out", "out", "--force"]
    cli("fit", data_path, *flags).assert_error("Cannot write out: No space left")
    assert read_visible_files(tmp_path / "out") == dict.fromkeys(RESULT_FILE_NAMES, "old")
    assert not list(tmp_path.rglob(".*"))


def test_output_directory_is_validated_before_data_is_read(cli, tmp_path):
    (tmp_path / "result.json").write_text("")
    arguments = ["fit", "result.json", "--target", "y", "--force"]
    cli(*arguments, "--out", ".").assert_error("is an input")
    cli(*arguments, "--out", "result.json/out").assert_error("is a file")
