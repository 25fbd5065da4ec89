"""Test that generated C builds, or is rejected, under other compilers, and that its macros work."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from twins import add_random_knots, make_random_network

import mlprune

requires_avr = pytest.mark.skipif(not shutil.which("avr-gcc"), reason="needs gcc-avr and avr-libc")
requires_cpp = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

AVR_FLAGS = ["-mmcu=atmega2560", "-Os", "-Wall", "-Wextra", "-Werror"]
SELF_TEST_SOURCE = '#include "m.h"\nint main(void) { return m_self_test(); }\n'


def build_self_test(model, X, directory, dtype, command):
    """Export `model`, link it with a call of its self-test, and return the compiler's process."""
    mlprune.to_c(model, directory / "m.c", prefix="m", dtype=dtype, X=X)
    (directory / "main.c").write_text(SELF_TEST_SOURCE)
    arguments = [*command, "m.c", "main.c", "-lm", "-o", "program"]
    return subprocess.run(arguments, cwd=directory, capture_output=True, text=True)


def export_index_macros(model, directory):
    """Export `model`, and return the header's integer macros without their prefix."""
    mlprune.to_c(model, directory / "m.c", prefix="m")
    definitions = re.findall(r"#define M_(\w+) (\d+)\n", (directory / "m.h").read_text())
    macros = {name: int(value) for name, value in definitions}
    assert len(macros) == len(definitions)
    return macros


@pytest.fixture(scope="module")
def mixed_type_fit():
    """A frame with missing values, an outlier and text, and a classifier of it that has knots."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"])
    X["mode"] = rng.choice(["on", "off"], 200)
    y = np.digitize(X.a, [-0.5, 0.5])
    X.loc[::9, "a"] = np.nan
    X.loc[0, "b"] = 1e7
    model = mlprune.MLPClassifier((4,), "tanh", max_iter=20, random_state=0).fit(X, y).model_
    return X, replace(model, network=add_random_knots(model.network, rng))


@pytest.mark.parametrize("dtype", ["float64", "int8"])
@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_fast_math_is_a_compile_error(flag, dtype, mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    process = build_self_test(model, X, tmp_path, dtype, ["cc", flag])
    assert process.returncode != 0
    assert "remove the tests for NaN" in process.stderr


def test_fast_math_is_accepted_without_floating_point_code(mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    build_self_test(model, X, tmp_path, "int8", ["cc", "-Ofast", "-DM_NO_DOUBLE"])
    subprocess.run(tmp_path / "program", check=True)


@requires_cpp
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_source_links_when_compiled_as_cpp(dtype, mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    process = build_self_test(model, X, tmp_path, dtype, ["c++", "-Wall", "-Werror"])
    assert process.returncode == 0, process.stderr
    subprocess.run(tmp_path / "program", check=True)


@requires_avr
@pytest.mark.parametrize("dtype", ["float64", "float32", "int8"])
@pytest.mark.parametrize(
    "compiler", [["avr-gcc", "-std=c99"], ["avr-g++", "-std=gnu++11"]], ids=["c", "cpp"]
)
def test_source_builds_for_avr(compiler, dtype, mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    process = build_self_test(model, X, tmp_path, dtype, [*compiler, *AVR_FLAGS])
    assert process.returncode == 0, process.stderr


@requires_avr
@pytest.mark.parametrize("activation", ["elu", "softplus", "gelu"])
def test_avr_replacements_of_missing_math_functions_are_accurate(activation, rng, tmp_path):
    network = make_random_network((3, 20, 2), activation)
    X = 2 * rng.normal(size=(100, 3))
    process = build_self_test(network, X, tmp_path, "float32", ["avr-gcc", "-std=c99", *AVR_FLAGS])
    assert process.returncode == 0, process.stderr

    build_self_test(network, X, tmp_path, "float64", ["cc", "-D__AVR__"])
    subprocess.run(tmp_path / "program", check=True)


@requires_avr
def test_32_bit_double_is_not_used_for_timestamps(rng, tmp_path):
    network = make_random_network((1, 3, 1)).replace(input_offset=[1.7e9], input_scale=[100])
    X = rng.normal(1.7e9, 100, (100, 1))
    command = ["avr-gcc", "-std=c99", *AVR_FLAGS]
    assert "64-bit double" in build_self_test(network, X, tmp_path, "float64", command).stderr

    assert build_self_test(network, X, tmp_path, "int16", command).returncode == 0
    symbols = subprocess.check_output(["avr-nm", tmp_path / "program"], text=True).split()
    assert "m_predict_fixed" in symbols
    assert "m_predict" not in symbols


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ([-1, 0, 1], {"MINUS_1": 0, "0": 1, "1": 2}),
        (["<=50K", ">50K"], {"GT_50K": 0}),
        (["A", "A+", "A-", "b c"], {"A": 0, "A_PLUS": 1, "A_MINUS": 2, "B_C": 3}),
        (["Red", "red", "10-20"], {"Red": 0, "red": 1, "10_20": 2}),
        (["+", "é", ""], {"PLUS": 0, "U00E9": 1, "EMPTY": 2}),
        (["a_b", "a__b", "c"], {"AT_0": 0, "AT_1": 1, "C": 2}),
    ],
)
def test_class_macro_names_only_its_own_class(classes, expected, tmp_path):
    if len(classes) == 2:
        network = make_random_network((1, 1), output="logistic")
    else:
        network = make_random_network((1, len(classes)), output="softmax")
    macros = export_index_macros(mlprune.Model.of(network, classes), tmp_path)
    class_macros = {
        name.removeprefix("CLASS_"): value for name, value in macros.items() if "CLASS" in name
    }
    assert class_macros == expected


def test_level_macros_do_not_collide_with_class_or_size_macros(tmp_path):
    X = pd.DataFrame({"class": ["a", "b", "c"] * 20, "n": ["inputs", "other"] * 30})
    y = ["b", "c", "d"] * 20
    model = mlprune.MLPClassifier((2,), max_iter=1, random_state=0).fit(X, y)
    macros = export_index_macros(model, tmp_path)
    assert macros["class_b"] == 1
    assert macros["CLASS_b"] == 0
    assert "CLASS_B" not in macros
    assert macros["N_INPUTS"] == 2
    assert macros["n_inputs"] == 0
