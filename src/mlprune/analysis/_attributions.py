"""Per-row attributions by integrated gradients: Sundararajan, Taly and Yan (2017)."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlprune._utils import OutputKind, Tabular, Task, check_number
from mlprune.analysis._integrated_gradients import GradientIntegrator
from mlprune.analysis._metadata import (
    AnalysisMetadata,
    format_output_kind,
    format_row_count,
    prepare_analysis,
    reduce_chunks,
)
from mlprune.data import Table, TableLike, as_numpy, concatenate_blocks, take_spaced_rows
from mlprune.interop import (
    ModelLike,
    as_reiterable,
    extract_raw_values,
    predict_decoded_outputs,
    sample_table,
)
from mlprune.model import Model

# The number of rows of X from which the default background and the calibration rows are drawn.
_SAMPLE_SIZE = 2048
_DEFAULT_BACKGROUND_SIZE = 64
_MAX_BACKGROUND_SIZE = 1000
# The number of rows on which the integration step count is calibrated.
_CALIBRATION_SIZE = 64
_MIN_CALIBRATION_SIZE = 2


@dataclass(frozen=True, eq=False, repr=False)
class Attributions(Tabular):
    """The contribution of each column to each row's outputs.

    A row's attributions sum, over the columns, to its output minus ``base``.

    Attributes
    ----------
    values : The attributions, with shape ``(n_rows, n_outputs, n_columns)``.
        They are on the scale of the outputs, and are NaN for a row that has no prediction.
    base : The mean of each output over the background rows.
    data : The explained rows as numbers, with shape ``(n_rows, n_columns)``.
        A categorical value is stored as its index in ``levels``.
    levels : The levels of each categorical column, by column name.
    n_steps : The number of integration steps on the path from each background row.
    """

    about: AnalysisMetadata
    values: np.ndarray
    base: np.ndarray
    data: np.ndarray
    levels: dict[str, tuple[str, ...]]
    n_steps: int

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the raw columns."""
        return self.about.input_names

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return self.about.output_names

    def importance(self) -> np.ndarray:
        """Return the mean absolute attributions, with shape ``(n_outputs, n_columns)``."""
        return np.nanmean(np.abs(self.values), axis=0)

    def cells(self, rows: Any = slice(None)) -> np.ndarray:
        """Return the selected ``rows`` of ``data``, with level indices replaced by their text."""
        values = np.atleast_2d(self.data[rows]).astype(object if self.levels else float)
        for column_name, levels in self.levels.items():
            column_index = self.input_names.index(column_name)
            # A missing value gets index -1, which selects the trailing None.
            level_indices = np.nan_to_num(values[:, column_index].astype(float), nan=-1).astype(int)
            values[:, column_index] = np.array([*levels, None], object)[level_indices]
        return values

    def to_shap(self) -> Any:
        """Convert to a ``shap.Explanation``. Select one of several outputs by ``[:, :, index]``."""
        import shap

        row_count = len(self.values)
        if len(self.base) == 1:
            values = self.values[:, 0]
            base_values = np.tile(self.base, row_count)
            output_names = None
        else:
            values = self.values.transpose(0, 2, 1)
            base_values = np.tile(self.base, (row_count, 1))
            output_names = list(self.output_names)
        return shap.Explanation(
            values=values,
            base_values=base_values,
            data=self.data,
            display_data=self.cells() if self.levels else None,
            feature_names=list(self.input_names),
            output_names=output_names,
        )

    def format_heading(self) -> str:
        output_kind = format_output_kind(self.about.output)
        heading = f"Attributions of the {output_kind} for {format_row_count(len(self.values))}"
        if len(self.base) == 1:
            heading += f", relative to a base value of {self.base[0]:.4g}"
        return heading

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each column and output, in decreasing importance.

        The table holds the attributions if one row was explained, and their means otherwise.
        """
        importance = self.importance()
        order = np.argsort(-importance, axis=None, kind="stable")
        output_indices, column_indices = np.unravel_index(order, importance.shape)
        table: dict[str, Any] = {
            "column": [self.input_names[index] for index in column_indices],
            "output": [self.output_names[index] for index in output_indices],
        }
        if len(self.values) == 1:
            table["value"] = self.cells()[0, column_indices]
            table["share"] = self.values[0, output_indices, column_indices]
        else:
            table["mean_abs"] = importance[output_indices, column_indices]
            table["mean"] = np.nanmean(self.values, axis=0)[output_indices, column_indices]
        return table


class AttributionExplainer:
    """Explains chunks of rows, all with the same background rows and integration step count."""

    def __init__(
        self,
        model: Model,
        metadata: AnalysisMetadata,
        X: TableLike,
        background: TableLike = None,
        n_steps: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        check_number("n_steps", n_steps, 1, integer=True, optional=True)
        self.model = model
        sample = sample_table(model, X, _SAMPLE_SIZE)
        self.metadata = metadata.with_column_names(model, sample.column_names)
        sample_inputs = model.encoding.encode(sample, n_jobs).inputs

        stored_background = model.encoding.background
        if background is not None:
            background_table = sample_table(model, _as_rows(background), _MAX_BACKGROUND_SIZE)
            background_inputs = model.encoding.encode(background_table, n_jobs).inputs
        elif stored_background is not None:
            background_inputs = stored_background
        elif sample.row_count == 1:
            raise ValueError(
                "X has a single row, which cannot be its own baseline: pass background, such as "
                "the training rows."
            )
        else:
            background_inputs = _select_background(model, sample_inputs, n_jobs)
        self.base_values = predict_decoded_outputs(model, background_inputs, n_jobs).mean(axis=0)

        self.integrator = GradientIntegrator(
            model=model, background=background_inputs, step_count=n_steps or 1
        )
        if n_steps is None:
            # With stored rows, a row's attributions do not depend on the rest of its batch.
            calibration_inputs = stored_background
            if calibration_inputs is None or len(calibration_inputs) < _MIN_CALIBRATION_SIZE:
                calibration_inputs = take_spaced_rows(sample_inputs, _CALIBRATION_SIZE)
            self.integrator = self.integrator.calibrate_step_count(calibration_inputs, n_jobs)

    def explain_table(self, rows: TableLike, n_jobs: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the attributions and the raw values of in-memory `rows`."""
        encoding = self.model.encoding
        table = Table(rows, len(encoding.column_names))
        encoded = encoding.encode(table, n_jobs)
        attribution_values = self.integrator.compute_attributions(encoded.inputs, n_jobs)
        if encoded.all_missing_mask is not None:
            attribution_values[encoded.all_missing_mask] = np.nan
        return attribution_values, extract_raw_values(encoding, table, encoded)


def _as_rows(background: TableLike) -> TableLike:
    """Convert a one-dimensional `background` to a table of one row. A table is returned as is."""
    is_flat_list = isinstance(background, list | tuple) and all(map(np.isscalar, background))
    if not is_flat_list and getattr(background, "ndim", None) != 1:
        return background
    if hasattr(background, "to_frame"):
        return background.to_frame().T.infer_objects()
    return [list(as_numpy(background))]


def _select_background(model: Model, inputs: np.ndarray, n_jobs: int | None) -> np.ndarray:
    """Select rows at evenly spaced quantiles of the first output, which preserves its mean."""
    outputs = predict_decoded_outputs(model, inputs, n_jobs)
    order = np.argsort(outputs[:, 0], kind="stable")
    background_size = min(_DEFAULT_BACKGROUND_SIZE, len(inputs))
    quantiles = (np.arange(background_size) + 0.5) / background_size
    ranks = (quantiles * len(inputs)).astype(int)
    return inputs[order[ranks]]


def _explain_chunk(
    _model: Model, explainer: AttributionExplainer, chunk: TableLike, n_jobs: int | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Explain `chunk`, and wrap the result in a list so that chunks merge by concatenation."""
    return [explainer.explain_table(chunk, n_jobs)]


def attributions(
    model: ModelLike,
    X: TableLike,
    background: TableLike = None,
    *,
    n_steps: int | None = None,
    output: OutputKind = "auto",
    task: Task = "auto",
    n_jobs: int | None = None,
) -> Attributions:
    """Attribute each row's outputs to its columns.

    The method is integrated gradients (Sundararajan, Taly and Yan, 2017), averaged over the
    ``background`` rows. Each path is straight in the inputs of the first layer, which follow the
    encoding and any piecewise-linear functions.

    Parameters
    ----------
    model
        Any model that :func:`as_model` accepts.
    X
        The rows to explain: in memory, in files, in chunks or in a Dask collection.
    background
        The baseline rows, or a single baseline row. If there are more than 1,000, a sample is used.
        The default is the summary of its training data that a fitted or pruned model stores, or
        else 64 rows of ``X``.
    n_steps
        The number of integration steps on each path. By default it is doubled until the
        attributions converge to 0.1% of the outputs' standard deviation. With any number of steps,
        the attributions sum to the output minus the base value.
    output, task, n_jobs
        See :func:`sensitivity`. A classifier's logits are explained, unless ``output`` is
        ``response``.

    Returns
    -------
    Attributions
        An attribution for each row, output and raw column.

    Examples
    --------
    >>> network = mlprune.Network([[[2.0], [-1.0]]], [[0.5]], ["identity"])
    >>> result = mlprune.attributions(network, [[3, 1]], background=[[1, 0]])
    >>> result.base, result.values
    (array([2.5]), array([[[ 4., -1.]]]))
    """
    model, metadata = prepare_analysis(model, X, task, output)
    X = as_reiterable(model, X)
    explainer = AttributionExplainer(model, metadata, X, background, n_steps, n_jobs)
    chunk_results = reduce_chunks(
        model, X, _explain_chunk, explainer, n_jobs=n_jobs, merge=operator.add
    )
    attribution_blocks, raw_value_blocks = zip(*chunk_results, strict=True)

    encoding = model.encoding
    name_by_column = dict(
        zip(encoding.used_columns.tolist(), explainer.metadata.input_names, strict=True)
    )
    levels = {name_by_column[column]: encoding.levels[column] for column in encoding.level_lookups}
    return Attributions(
        about=explainer.metadata,
        values=concatenate_blocks(list(attribution_blocks)),
        base=explainer.base_values,
        data=concatenate_blocks(list(raw_value_blocks)),
        levels=levels,
        n_steps=explainer.integrator.step_count,
    )
