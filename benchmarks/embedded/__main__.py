"""Measure the loss, flash size and instruction count of int8 C on an emulated Cortex-M0."""

import argparse
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd

import mlprune
from benchmarks.datasets import Dataset, read_index
from benchmarks.embedded import cortex
from benchmarks.reporting import print_environment, print_row, print_table, resolve_names
from benchmarks.synthetic import format_layer_sizes

MAX_PARAMETERS = 600
_SELF_TEST_SOURCE = '#include "m.h"\nint main(void) { return m_self_test(); }'


class Footprint(NamedTuple):
    """The size and the executed instructions of a program that predicts one row."""

    flash_bytes: int
    instruction_count: int


class DatasetResult(NamedTuple):
    """The measurements on one dataset that the summary aggregates."""

    loss_ratio: float  # Quantized / floating-point.
    flash_bytes: float
    flash_ratio: float  # mlprune / emlearn.
    instruction_ratio: float  # mlprune / emlearn.


def _measure_footprint(program: Path) -> Footprint:
    return Footprint(
        flash_bytes=cortex.measure_flash_bytes(program),
        instruction_count=cortex.count_instructions(program),
    )


def _measure_mlprune(
    build_directory: Path, export: mlprune.IntegerExport, row: pd.DataFrame
) -> Footprint:
    """Check that the device matches the host bit for bit, and measure the exported C."""
    self_test = cortex.build_program(build_directory, _SELF_TEST_SOURCE, "m.c")
    exit_status = cortex.run_program(self_test)
    if exit_status != 0:
        raise SystemExit(f"m_self_test returned {exit_status} on the emulated device; expected 0.")
    input_literals = ", ".join(map(str, export.integers(row)[0]))
    main_source = f"""#include "m.h"
        const int16_t row[] = {{{input_literals}}};
        int main(void) {{ int16_t out[M_N_OUTPUTS]; m_predict_fixed(row, out); return 0; }}"""
    return _measure_footprint(cortex.build_program(build_directory, main_source, "m.c"))


def _measure_emlearn(build_directory: Path, model: mlprune.Model, row: pd.DataFrame) -> Footprint:
    """Measure the same layers in emlearn's `loadable` format, which accepts any of them.

    emlearn has no scaling, splines or categorical encoding, so `row` is encoded on the host.
    """
    with np.errstate():  # Importing emlearn turns NumPy's floating-point warnings into errors.
        import emlearn
        from emlearn.net import c_generate_net_loadable

    network = model.network
    network_source = c_generate_net_loadable(
        network.activations, network.weights, network.biases, "net"
    )
    offset, scale = network.scaling("input")
    scaled_inputs = (model.encode(row)[0] - offset) / scale
    input_literals = ", ".join(f"{value:.8e}f" for value in scaled_inputs)
    main_source = f"""{network_source}
        const float row[] = {{{input_literals}}};
        int main(void) {{ return eml_net_infer(&net, row, {network.n_inputs}); }}"""
    program = cortex.build_program(
        build_directory,
        main_source,
        f"-I{emlearn.includedir}",
        "-w",
        libraries=["-lm", "-lc", "-lgcc", "-lnosys"],
    )
    return _measure_footprint(program)


def benchmark_dataset(dataset: Dataset, build_directory: Path) -> DatasetResult:
    """Fit, quantize and measure a model of `dataset`, and print its table row."""
    estimator = dataset.make_pruned_estimator(max_parameters=MAX_PARAMETERS, random_state=0)
    estimator.fit(dataset.X, dataset.y)
    model: mlprune.Model = estimator.model_
    export = mlprune.to_c(estimator, build_directory / "m.c", prefix="m", dtype="int8", X=dataset.X)
    assert export is not None
    quantized_outputs = export.predict(dataset.X_test)
    quantized_estimator = SimpleNamespace(
        predict=lambda _: quantized_outputs.reshape(dataset.y_test.shape),
        predict_proba=lambda _: model.targets.decode(quantized_outputs),
        classes_=model.classes,
    )
    float_loss = dataset.compute_test_loss(estimator)
    footprint = _measure_mlprune(build_directory, export, dataset.X_test[:1])
    emlearn_footprint = _measure_emlearn(build_directory, model, dataset.X_test[:1])
    result = DatasetResult(
        loss_ratio=dataset.compute_test_loss(quantized_estimator) / float_loss,
        flash_bytes=footprint.flash_bytes,
        flash_ratio=footprint.flash_bytes / emlearn_footprint.flash_bytes,
        instruction_ratio=footprint.instruction_count / emlearn_footprint.instruction_count,
    )
    print_row(
        dataset.name,
        format_layer_sizes(estimator.network_.layer_sizes),
        model.n_parameters,
        " ".join(map(str, export.bits)),
        float_loss,
        f"{result.loss_ratio:.3f}",
        footprint.flash_bytes,
        export.flash_bytes,
        footprint.instruction_count,
        result.flash_ratio,
        result.instruction_ratio,
    )
    return result


def _print_summary_row(label: str, summary: DatasetResult) -> None:
    print_row(
        label,
        *[""] * 4,
        f"{summary.loss_ratio:.3f}",
        round(summary.flash_bytes),
        *[""] * 2,
        summary.flash_ratio,
        summary.instruction_ratio,
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.embedded", description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="contains index.json and a .csv.gz for each dataset"
    )
    parser.add_argument("tables", nargs="*", help="dataset names (default: all)")
    arguments = parser.parse_args()
    index = read_index(arguments.data_directory)
    dataset_names = resolve_names(parser, arguments.tables, index)
    print_environment()
    print_table(
        f"int8 with max_parameters={MAX_PARAMETERS}",
        [
            "Dataset",
            "Layers",
            "Parameters",
            "Bits",
            "Test loss",
            "Loss, int8 / float",
            "Flash, bytes",
            "Estimated flash, bytes",
            "Instructions",
            "Flash / emlearn",
            "Instructions / emlearn",
        ],
    )
    results = []
    with tempfile.TemporaryDirectory() as build_directory, warnings.catch_warnings(action="ignore"):
        for name in dataset_names:
            dataset = Dataset.read(arguments.data_directory, index[name])
            results.append(benchmark_dataset(dataset, Path(build_directory)))
    _print_summary_row("geometric mean", DatasetResult(*np.exp(np.log(results).mean(axis=0))))
    _print_summary_row("worst", DatasetResult(*np.max(results, axis=0)))


if __name__ == "__main__":
    main()
