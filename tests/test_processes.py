"""Threads, forks, signals and instruction sets, tested in subprocesses that have a timeout."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

from mlprune import _kernels
from mlprune._kernels import threads

TIMEOUT_SECONDS = 240
INACTIVE_INSTRUCTION_SETS = [
    name for name in _kernels.instruction_sets if name != _kernels.instruction_set
]
SETUP_CODE = """
import numpy as np
import mlprune

rng = np.random.default_rng(0)
X = rng.normal(size=(20_000, 8))
y = X[:, 0] * X[:, 1]
network = mlprune.Network(
    weights=[rng.normal(size=(8, 200)), rng.normal(size=(200, 2))],
    biases=[np.zeros(200), np.zeros(2)],
    activations=["tanh", "identity"],
)

def run_workload(task_index=None):
    estimator = mlprune.PrunedMLPRegressor(max_iter=3, random_state=0).fit(X[:500], y[:500])
    ranks = mlprune.hidden_rank(network, X)
    return mlprune.sensitivity(network, X).msa.tobytes(), ranks[0].rank, estimator.network_
"""


def run_python(code, **environment):
    """Run `code` in a new interpreter with extra `environment` variables, and return its output."""
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code)]
    process = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        env=os.environ | environment,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_results_are_identical_in_threads_forks_and_joblib_workers():
    code = """
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor

        import joblib
        import threadpoolctl

        expected = run_workload()
        original_thread_limits = threadpoolctl.threadpool_info()
        with ThreadPoolExecutor(4) as executor:
            results = list(executor.map(run_workload, range(4)))
        assert threadpoolctl.threadpool_info() == original_thread_limits
        with multiprocessing.get_context("fork").Pool(2) as pool:
            results += pool.map(run_workload, range(2))
        results += joblib.Parallel(2)(joblib.delayed(run_workload)() for _ in range(2))
        print(results.count(expected))
    """
    assert run_python(SETUP_CODE + textwrap.dedent(code)) == "8\n"


def test_sigint_interrupts_long_calls_and_stops_their_threads():
    code = """
        import os
        import signal
        import threading

        # A background job ignores SIGINT by default.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X_huge = np.broadcast_to(X[0], (10**11, 8))
        plain_estimator = mlprune.MLPRegressor((500, 500), max_iter=10**6, early_stopping=False)
        pruned_estimator = mlprune.PrunedMLPRegressor((900, 900), max_iter=10**6)
        for long_call in (
            lambda: mlprune.sensitivity(network, X_huge),
            lambda: plain_estimator.fit(X, y),
            lambda: pruned_estimator.fit(X, y),
        ):
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                long_call()
            except KeyboardInterrupt:
                thread_names = [thread.name for thread in threading.enumerate()]
                print(len([name for name in thread_names if name.startswith("mlprune")]))
    """
    assert run_python(SETUP_CODE + textwrap.dedent(code)).split() == ["0", "0", "0"]


def test_predict_handles_more_than_2_to_the_31_elements():
    code = """
        import numpy as np
        import mlprune

        # Pages that are never written take no physical memory.
        X = np.zeros((2**23 + 9, 256), np.float32)
        X[-1, -1] = 3
        network = mlprune.Network([np.ones((256, 1), "f")], [np.zeros(1, "f")], ["identity"])
        outputs = network.predict(X)
        print(outputs.argmax() == len(X) - 1, outputs.sum())
    """
    assert run_python(code) == "True 3.0\n"


@pytest.mark.parametrize("instruction_set", INACTIVE_INSTRUCTION_SETS)
def test_kernel_tests_pass_on_other_instruction_sets(instruction_set):
    test_directory = str(Path(__file__).parent / "kernels")
    code = f"""
        import sys

        import pytest
        import mlprune

        mlprune.show_config()
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", {test_directory!r}]))
    """
    output = run_python(code, MLPRUNE_SIMD=instruction_set)
    assert f"instruction set: {instruction_set}" in output


def test_unknown_instruction_set_is_reported():
    code = """
        import mlprune
        mlprune.Network
    """
    with pytest.raises(AssertionError, match="MLPRUNE_SIMD is 'mmx'"):
        run_python(code, MLPRUNE_SIMD="mmx")


def test_thread_count_respects_openmp_and_threadpoolctl_limits():
    code = """
        from mlprune._kernels import resolve_thread_count
        print(resolve_thread_count())
    """
    assert run_python(code, OMP_NUM_THREADS="1") == "1\n"
    with threadpool_limits(1):
        assert _kernels.resolve_thread_count() == 1
        assert _kernels.resolve_thread_count(-1) == 1


@pytest.mark.parametrize(
    ("file_contents", "expected_core_count"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, float("inf")),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_cgroup_cpu_quota_is_read(file_contents, expected_core_count, tmp_path):
    (tmp_path / "cpu").mkdir()
    for relative_path, text in file_contents.items():
        (tmp_path / relative_path).write_text(text)
    assert threads._read_cpu_quota(tmp_path, tmp_path / "nonexistent") == expected_core_count


@pytest.mark.parametrize(
    ("cgroup_membership", "controller_directory"),
    [("0::/batch/job/step", ""), ("7:memory:/x\n4:cpu,cpuacct:/batch/job/step", "cpu")],
    ids=["cgroup v2", "cgroup v1"],
)
def test_smallest_quota_of_ancestor_cgroups_applies(
    cgroup_membership, controller_directory, tmp_path
):
    core_counts = {"batch": 8, "batch/job": 3, "batch/job/step": None, "other": 1}
    period = 1000
    for cgroup_path, core_count in core_counts.items():
        directory = tmp_path / controller_directory / cgroup_path
        directory.mkdir(parents=True)
        v2_quota = "max" if core_count is None else core_count * period
        v1_quota = -1 if core_count is None else core_count * period
        (directory / "cpu.max").write_text(f"{v2_quota} {period}\n")
        (directory / "cpu.cfs_quota_us").write_text(f"{v1_quota}\n")
        (directory / "cpu.cfs_period_us").write_text(f"{period}\n")
    membership_path = tmp_path / "membership"
    membership_path.write_text(cgroup_membership + "\n")
    assert threads._read_cpu_quota(tmp_path, membership_path) == 3


def test_fork_is_detected_before_kernels_are_imported():
    code = """
        import os
        import mlprune

        if os.fork() == 0:
            from mlprune._kernels import resolve_thread_count
            os._exit(resolve_thread_count(4))
        _, wait_status = os.wait()
        print(os.waitstatus_to_exitcode(wait_status))
    """
    assert run_python(code) == "1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc and GNU OpenMP")
@pytest.mark.skipif(not threads.has_openmp, reason="requires OpenMP")
@pytest.mark.parametrize(
    ("parent_statement", "child_statement", "expected_thread_count"),
    [
        ("run_parallel_region()", "pass", 1),
        ("run_parallel_region()", "detach_from_parent()", 1),
        ("pass", "pass", 2),
        ("pass", "run_parallel_region()", 2),
    ],
)
def test_first_import_after_fork_uses_threads_unless_openmp_is_inherited(
    parent_statement, child_statement, expected_thread_count
):
    code = f"""
        import ctypes
        import os
        import signal
        import time

        def run_parallel_region():
            task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda argument: None)
            ctypes.CDLL("libgomp.so.1").GOMP_parallel(task, None, 2, 0)

        def detach_from_parent():
            parent_id = os.getpid()
            if os.fork() != 0:
                os._exit(0)
            while os.getppid() == parent_id:
                time.sleep(0.01)

        {parent_statement}
        if os.fork() == 0:
            {child_statement}
            signal.alarm(60)
            import numpy as np
            import mlprune

            network = mlprune.Network([np.ones((32, 256))], [np.zeros(256)], ["identity"])
            outputs = network.predict(np.ones((20_000, 32)), n_jobs=2)
            print(mlprune._kernels.resolve_thread_count(2), outputs.mean(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == f"{expected_thread_count} 32.0\n"
