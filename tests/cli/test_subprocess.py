"""Behavior of the process as a whole: imports, configuration, signals and pipes."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import mlprune

# With these flags, Python writes the name of each imported module to standard error.
IMPORT_LOGGING_FLAGS = ("-X", "importtime")


def start_process(*arguments, python_flags=(), **popen_options):
    """Start `python -m mlprune`, with pipes for its standard output and standard error."""
    command = [sys.executable, *python_flags, "-m", "mlprune", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options
    )


def restore_default_sigint_handler():
    """Undo an inherited SIG_IGN, which a shell sets for a background job."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_do_not_import_numpy(flag):
    stdout, import_log = start_process(flag, python_flags=IMPORT_LOGGING_FLAGS).communicate()
    assert "mlprune" in stdout
    assert "argparse" in import_log
    assert "numpy" not in import_log


@pytest.mark.parametrize("command", ["predict", "sensitivity"])
def test_using_saved_estimator_does_not_import_sklearn(command, model_path, data_path):
    process = start_process(command, model_path, data_path, python_flags=IMPORT_LOGGING_FLAGS)
    _, import_log = process.communicate()
    assert process.returncode == 0
    assert "pandas" in import_log
    assert "sklearn" not in import_log


def test_config_prints_instruction_set(cli):
    assert "instruction set: " in cli("config").stdout


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_signal_stops_fit_without_writing_files(data_path, tmp_path, signal_number, exit_code):
    flags = ["--target", "y", "--max-iter", "1000", "--out", "out"]
    process = start_process(
        "fit", data_path, *flags, cwd=tmp_path, preexec_fn=restore_default_sigint_handler
    )
    assert process.stderr.readline().startswith("Fitting")
    process.send_signal(signal_number)
    stdout, stderr = process.communicate()
    assert process.returncode == exit_code
    assert stdout == ""
    assert "Traceback" not in stderr
    assert not list(tmp_path.iterdir())


def test_broken_pipe_exits_without_error_message(tmp_path):
    mlprune.save(mlprune.Network([[[1.0]]], [[0.0]], ["identity"]), tmp_path / "model.npz")
    np.save(tmp_path / "data.npy", np.linspace(0, 1, 100_000)[:, None])
    with start_process("predict", "model.npz", "data.npy", cwd=tmp_path) as process:
        assert process.stdout.readline() == '"prediction"\n'
        process.stdout.close()
        assert process.stderr.read() == ""
        assert process.wait() == 141
