"""Test the quantized and float32 C exports, on the host and on an emulated Cortex-M0."""

import subprocess

import numpy as np
import pandas as pd
import pytest
from exports import run_c
from sklearn.compose import TransformedTargetRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer
from twins import HIDDEN_ACTIVATIONS, add_random_knots, make_random_network

import mlprune
from benchmarks.embedded import cortex
from mlprune.interop.exporters.quantization._rounding import (
    compute_damped_covariance,
    round_weights,
)

requires_emulator = pytest.mark.skipif(
    not cortex.is_available(), reason="needs gcc-arm-none-eabi and qemu-system-arm"
)
# Reads int16 rows from stdin, and writes their int16 predictions to stdout.
PIPE_SOURCE = """#include <stdio.h>
#include "m.h"
int main(void) {
    int16_t inputs[M_N_INPUTS];
    int16_t outputs[M_N_OUTPUTS];
    while (fread(inputs, sizeof inputs, 1, stdin)) {
        m_predict_fixed(inputs, outputs);
        fwrite(outputs, sizeof outputs, 1, stdout);
    }
    return m_self_test();
}"""
SELF_TEST_SOURCE = '#include "m.h"\nint main(void) { return m_self_test(); }'
PREDICT_SOURCE = """#include "m.h"
int16_t buffer[99];
int main(void) {
    m_predict_fixed(buffer, buffer);
    return 0;
}"""
UBSAN_FLAGS = (
    "-std=c99 -Wall -Wextra -pedantic -Werror -fsanitize=undefined -fno-sanitize-recover=all"
)


def export_model(model, X, directory, dtype="int8", **options) -> mlprune.IntegerExport | None:
    """Write `model` to m.c and m.h in `directory`."""
    return mlprune.to_c(model, directory / "m.c", prefix="m", dtype=dtype, X=X, **options)


def assert_bit_exact_under_ubsan(export: mlprune.IntegerExport, X, directory):
    """Check that the C code equals `predict_fixed` on `X`, random integers and extreme values."""
    rng = np.random.default_rng(0)
    data_rows = export.integers(X)
    shape = (2000, data_rows.shape[1])
    random_rows = rng.integers(-(2**15), 2**15, shape)
    extreme_rows = rng.choice([-32768, -32767, -1, 0, 1, 32767, -32767, 32767], shape)
    rows = np.vstack([data_rows, random_rows, extreme_rows]).astype(np.int16)
    (directory / "pipe.c").write_text(PIPE_SOURCE)
    command = ["cc", *UBSAN_FLAGS.split(), "pipe.c", "m.c", "-o", "pipe", "-lm"]
    subprocess.run(command, cwd=directory, check=True)
    output_bytes = subprocess.check_output(directory / "pipe", input=rows.tobytes())
    actual = np.frombuffer(output_bytes, np.int16)
    assert np.array_equal(actual, export.predict_fixed(rows).ravel())


def compute_normalized_rmse(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2) / expected.var(axis=0).mean())


@pytest.fixture(scope="module")
def mixed_type_fit():
    """A frame and its model, with splines, missing values, datetimes and two categorical columns.

    One of the categorical columns has high cardinality.
    """
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"ppm": rng.lognormal(size=2000), "wind": rng.choice(["N/E", "n e", "S"], 2000)}
    )
    site_numbers = rng.integers(40, size=2000)
    X["site"] = site_numbers.astype(str).astype(object) + "a"
    X["when"] = pd.Timestamp("2020") + pd.to_timedelta(np.arange(2000) * 5, "h")
    wind_effect = np.where(X.wind == "S", 1, 0)
    hour_effect = np.where(X.when.dt.hour > 11, 1, 0)
    month_effect = np.where(X.when.dt.month > 6, 2, 0)
    y = abs(np.log(X.ppm)) + wind_effect + site_numbers % 3
    y += hour_effect + month_effect + rng.normal(0, 0.2, 2000)
    X.loc[::40, "ppm"] = np.nan
    model = mlprune.PrunedMLPRegressor(max_parameters=400, max_iter=20, random_state=0)
    return X, model.fit(X, y)


@pytest.mark.parametrize("case_index", range(len(HIDDEN_ACTIVATIONS)))
def test_quantized_network_is_accurate_and_has_no_undefined_behavior(case_index, rng, tmp_path):
    output_activation = ["identity", "softmax", "logistic"][case_index % 3]
    dtype, tolerance = [("int8", 0.013), ("int16", 0.002)][case_index % 2]
    network = make_random_network(
        (7, 12, 9, 3),
        HIDDEN_ACTIVATIONS[case_index],
        output_activation,
        scaled=output_activation == "identity",
    )
    X, X_test = rng.normal(size=(2, 1000, 7))
    export = export_model(network, X, tmp_path, dtype)
    assert compute_normalized_rmse(export.predict(X_test), network.predict(X_test)) < tolerance
    assert_bit_exact_under_ubsan(export, X_test, tmp_path)


def test_quantized_knots_are_accurate_and_have_no_undefined_behavior(rng, tmp_path):
    network = add_random_knots(make_random_network((7, 12, 3), "relu", scaled=True), rng)
    positions = network.knot_positions.copy()
    values = network.knot_values.copy()
    # One segment spans every integer, and the knots of another are rounded to the same integer.
    positions[1:3] = np.nan
    values[1:3] = np.nan
    positions[1, :2] = [-1e3, 1e3]
    values[1, :2] = [1e3, -1e3]
    positions[2, :4] = [-1, 0, 1e-9, 1]
    values[2, :4] = [0, 1, -1, 0]
    network = network.replace(knot_positions=positions, knot_values=values)
    X, X_test = rng.normal(size=(2, 1000, 7))
    export = export_model(network, X, tmp_path, "int16")
    assert compute_normalized_rmse(export.predict(X_test), network.predict(X_test)) < 0.003
    assert_bit_exact_under_ubsan(export, X_test, tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_accumulator_does_not_overflow_in_a_wide_layer_of_equal_weights(dtype, rng, tmp_path):
    network = mlprune.Network([np.ones((1500, 1))], [[0.0]], ["identity"])
    X = rng.normal(size=(200, 1500))
    export = export_model(network, X, tmp_path, dtype, tolerance=0.03)
    outputs = export.predict_fixed([[32767] * 1500, [-32767] * 1500])
    assert list(outputs[:, 0]) == [32767, -32767]


@pytest.mark.parametrize("output_activation", ["logistic", "softmax"])
def test_large_weights_do_not_saturate_before_a_lookup_table(output_activation, rng, tmp_path):
    network = make_random_network((3, 6, 3), "tanh", output_activation)
    network = network.replace(weights=[3000 * weights for weights in network.weights])
    X = rng.normal(size=(200, 3))
    export = export_model(network, X, tmp_path, "int16", tolerance=1)
    assert np.mean(abs(export.predict(X) - network.predict(X)) < 1e-3) > 0.98
    assert_bit_exact_under_ubsan(export, X, tmp_path)


def test_export_counts_and_limits_the_labels_that_change(rng, tmp_path):
    # 16 bits cannot resolve the sign of the first rows, whose probabilities are almost 0.5.
    network = mlprune.Network([[[1.0]]], [[0.0]], ["logistic"])
    X = rng.normal(size=(1000, 1))
    X[:6, 0] = [1e-9, -1e-9] * 3
    export = export_model(network, X, tmp_path, "int16")
    assert export.changed_label_count == 3
    assert np.count_nonzero((export.predict(X) > 0.5) != (X > 0)) == 3
    assert "label changes: 3" in str(export)
    with pytest.raises(ValueError, match=r"0\.03 of the labels change"):
        export_model(network, X[:100], tmp_path, "int16")


def test_quantized_export_encodes_every_column_type(mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    export = export_model(model, X, tmp_path)
    assert model.model_.columns == list(X)
    assert model.model_.n_parameters <= 400
    assert_bit_exact_under_ubsan(export, X, tmp_path)

    # Add missing values to "wind", and an unseen category to "site".
    X_test = X.assign(wind=X.wind.where(X.index % 7 > 0), site=X.site.where(X.index % 5 > 0, "new"))
    with pytest.warns(mlprune.ExtrapolationWarning):
        assert compute_normalized_rmse(export.predict(X_test)[:, 0], model.predict(X_test)) < 0.03
    all_missing_row = X.reindex([-1])
    assert np.isnan(export.predict(all_missing_row)).all()
    X_epoch_seconds = X_test.assign(when=(X_test.when - pd.Timestamp(0)).dt.total_seconds())
    c_predictions = run_c(model, X_epoch_seconds, tmp_path, dtype="int8", X=X)
    assert np.allclose(c_predictions, export.predict(X_test))


def test_header_defines_macros_for_columns_and_categories(mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    export_model(model, X, tmp_path)
    header = (tmp_path / "m.h").read_text()
    for definition in ("M_COLUMN_WIND 1", "M_WIND_N_SLASH_E 0", "M_WIND_S 1"):
        assert f"#define {definition}\n" in header


def test_user_written_header_is_not_overwritten(tmp_path):
    (tmp_path / "m.h").write_text("mine")
    with pytest.warns(UserWarning, match="not mlprune's"):
        mlprune.to_c(make_random_network((2, 1)), tmp_path / "m.c")
    assert (tmp_path / "m.h").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:Stochastic")
def test_floating_point_wrapper_applies_log_and_power_transforms(rng, tmp_path):
    X = rng.lognormal(size=(300, 3))
    pipeline = make_pipeline(PowerTransformer(), MLPRegressor(hidden_layer_sizes=8, random_state=0))
    model = TransformedTargetRegressor(pipeline, func=np.log, inverse_func=np.exp).fit(X, X[:, 0])
    c_predictions = run_c(model, X, tmp_path, dtype="int16", X=X)
    assert np.allclose(c_predictions[:, 0], model.predict(X), rtol=2e-3)


def test_layers_use_16_bits_only_where_the_tolerance_requires_it(rng, tmp_path):
    network = make_random_network((6, 10, 8, 2))
    X = rng.normal(size=(1000, 6))
    loose_export = export_model(network, X, tmp_path, tolerance=0.05)
    tight_export = export_model(network, X, tmp_path, tolerance=0.9 * loose_export.change)
    assert loose_export.bits == (8, 8, 8)
    assert sorted(tight_export.bits) == [8, 8, 16]
    assert tight_export.change <= 0.9 * loose_export.change
    assert tight_export.flash_bytes > loose_export.flash_bytes
    with pytest.warns(UserWarning, match="Even with 16-bit"):
        assert export_model(network, X, tmp_path, tolerance=1e-9).bits == (16, 16, 16)
    with pytest.raises(ValueError, match="needs X"):
        export_model(network, None, tmp_path)


def test_export_raises_if_the_output_is_below_16_bit_input_resolution(rng, tmp_path):
    network = mlprune.Network([[[1.0], [-1.0]]], [[0.0]], ["identity"])
    X = rng.normal(size=(500, 1)) + 1e-5 * rng.normal(size=(500, 2))
    with pytest.raises(ValueError, match="Export as float32"):
        export_model(network, X, tmp_path)
    assert not list(tmp_path.iterdir())


def test_error_compensation_reduces_the_rounding_error_of_the_outputs(rng):
    low_rank_inputs = rng.normal(size=(2000, 4)) @ rng.normal(size=(4, 30))
    inputs = 1000 * (low_rank_inputs + 0.05 * rng.normal(size=(2000, 30)))
    weights = 30 * rng.normal(size=(30, 12))
    next_weights = rng.normal(size=(12, 2))

    def compute_output_error(integer_weights):
        return np.var(inputs @ (integer_weights - weights) @ next_weights)

    input_covariance = compute_damped_covariance(inputs)
    limits = np.full(weights.shape, 127)
    input_compensated = round_weights(weights, input_covariance, np.eye(12), -limits, limits)
    gram = next_weights @ next_weights.T
    fully_compensated = round_weights(weights, input_covariance, gram, -limits, limits)
    assert compute_output_error(fully_compensated) < compute_output_error(input_compensated)
    assert compute_output_error(input_compensated) < compute_output_error(weights.round()) / 3


def test_error_compensation_does_not_accumulate_in_a_saturated_unit(rng):
    weights = 30 * rng.normal(size=(5, 3))
    jacobian = rng.normal(size=(100, 1)) * [1, 1, 1e-4]
    limits = np.full(weights.shape, 127)
    integer_weights = round_weights(weights, np.eye(5), jacobian.T @ jacobian, -limits, limits)
    assert np.abs(integer_weights - weights).max() < 2


@requires_emulator
@pytest.mark.parametrize("model_kind", ["mixed_types", "softmax", "knots"])
def test_device_is_bit_exact_without_libraries(model_kind, mixed_type_fit, rng, tmp_path):
    if model_kind == "softmax":
        X = rng.normal(size=(300, 9))
        model = make_random_network((9, 20, 4), "tanh", "softmax")
    elif model_kind == "knots":
        X = rng.normal(size=(300, 6))
        model = add_random_knots(make_random_network((6, 4, 1), "relu"), rng)
    else:
        X, model = mixed_type_fit
    export = export_model(model, X, tmp_path)
    self_test = cortex.build_program(tmp_path, SELF_TEST_SOURCE, "m.c")
    assert cortex.run_program(self_test) == 0

    stack_usage_lines = next(tmp_path.glob("*m.su")).read_text().splitlines()
    stack_bytes = sum(
        int(line.split()[1])
        for line in stack_usage_lines
        if "_fixed" in line or "_interpolate" in line
    )
    assert export.stack_bytes == pytest.approx(stack_bytes, rel=0.3)
    program = cortex.build_program(tmp_path, PREDICT_SOURCE, "m.c")
    assert cortex.measure_flash_bytes(program) == pytest.approx(export.flash_bytes, rel=0.2)

    # The self-test must detect a corrupted shift.
    source = (tmp_path / "m.c").read_text()
    (tmp_path / "m.c").write_text(source.replace("x >>= ", "x >>= 1 + "))
    corrupted_self_test = cortex.build_program(tmp_path, SELF_TEST_SOURCE, "m.c")
    assert cortex.run_program(corrupted_self_test) > 0


@requires_emulator
def test_float32_export_links_no_double_precision_routines(rng, tmp_path):
    X = pd.DataFrame({"a": rng.normal(50, 9, 300), "b": rng.choice(["x", "y"], 300)})
    model = mlprune.MLPRegressor((4,), max_iter=5).fit(X, X.a)
    export_model(model, X, tmp_path, "float32")
    program = cortex.build_program(
        tmp_path, SELF_TEST_SOURCE, "m.c", libraries=["-lm", "-lc", "-lgcc"]
    )
    assert cortex.run_program(program) == 0
    symbols = cortex.list_symbols(program)
    assert not [name for name in symbols if "aeabi_d" in name or "2d" in name]


@pytest.mark.parametrize("export_function", [mlprune.to_c, mlprune.to_onnx])
def test_float32_export_raises_if_an_offset_exceeds_its_precision(export_function, tmp_path):
    def make_offset_network(offset, side="input"):
        scaling = {f"{side}_offset": [0, offset], f"{side}_scale": [1, 100]}
        return make_random_network((2, 3, 2)).replace(
            input_names="at", output_names="yz", **scaling
        )

    export_function(make_offset_network(1e6), tmp_path / "m", dtype="float32")
    with pytest.raises(ValueError, match="cannot hold the column 't'"):
        export_function(make_offset_network(1.7e9), tmp_path / "m", dtype="float32")
    with pytest.raises(ValueError, match="cannot hold the output 'z'"):
        export_function(make_offset_network(1.7e9, "output"), tmp_path / "m", dtype="float32")
