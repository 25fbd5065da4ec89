"""The `Model` class, which maps raw columns to predictions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from mlprune import _kernels
from mlprune._utils import (
    DiagnosticWarning,
    Task,
    check_choice,
    create_diagnostic,
    emit_warning,
    format_truncated_list,
)
from mlprune.data import (
    CATEGORICAL,
    MISSING_MARKERS,
    Table,
    TableLike,
    concatenate_blocks,
    expand_paths,
    get_suffix,
    is_files_instance,
    is_path_or_paths,
    is_stream,
    map_blocks,
    map_rows,
)
from mlprune.encoding import (
    EncodedFeature,
    EncodedRows,
    Encoding,
    NumericFeature,
    RowAnnotations,
    TargetCodec,
    TrainingDistributions,
    invert_power_transforms,
)
from mlprune.network import Network

if TYPE_CHECKING:
    from mlprune.data.files import Files

# For each diagnostic code and column name, the indices of the affected rows.
FlaggedRows = dict[tuple[str, str], np.ndarray]
# Converts decoded targets or probabilities to the array that the caller returns.
Postprocessor = Callable[[np.ndarray], np.ndarray]

OUT_OF_RANGE_CODE = "out_of_range_rows"
UNSEEN_LEVEL_CODE = "unseen_level_rows"

# The depth of the user's frame, seen from the function nested in `map`.
_MODEL_STACKLEVEL = 4
_ESTIMATOR_STACKLEVEL = 5
_MAX_REPR_COLUMNS = 8


class ExtrapolationWarning(DiagnosticWarning):
    """Warns that rows lie far outside the training range, or have levels unseen in training."""


@dataclass(frozen=True, repr=False)
class Model:
    """An immutable network, with the encoding of its columns and the decoding of its outputs.

    :func:`as_model` creates one. A fitted estimator holds one as ``model_``, and a
    :class:`PruneResult` as ``model``.

    ``X`` may be an array, a data frame, a dict of one row, a list of such dicts, files, an iterable
    of chunks or a Dask collection. Columns are matched by name if both ``X`` and the model have
    names. Otherwise ``X`` must have either all the original columns or only :attr:`columns`.

    Attributes
    ----------
    network : takes ``encode(X)``, and outputs the transformed value of a transformed target.

    Examples
    --------
    >>> network = mlprune.Network([[[2.0], [-1.0]]], [[0.5]], ["identity"], input_names="ab")
    >>> model = mlprune.as_model(network)
    >>> model.columns, model.predict([[1, 1], [2, 0]])
    (['a', 'b'], array([1.5, 4.5]))
    """

    encoding: Encoding
    network: Network
    targets: TargetCodec
    distributions: TrainingDistributions | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.network.n_inputs != len(self.encoding.inputs):
            raise ValueError(
                f"network has {self.network.n_inputs} inputs, but encoding has "
                f"{len(self.encoding.inputs)}."
            )
        output_count = self.network.n_outputs
        transforms = self.targets.transforms
        if transforms and len(transforms) != output_count:
            raise ValueError(
                f"network has {output_count} outputs, but targets has transforms for "
                f"{len(transforms)}."
            )
        quantiles = self.targets.quantiles
        if quantiles and len(quantiles) != output_count:
            raise ValueError(
                f"network has {output_count} outputs, but there are {len(quantiles)} quantiles."
            )
        classes = self.targets.classes
        if classes is not None and len(classes) != max(2, output_count):
            raise ValueError(
                f"network has {output_count} outputs, but there are {len(classes)} classes."
            )

    @classmethod
    def of(cls, network: Network, classes: Any = None) -> Model:
        """Create a model whose columns are the inputs of `network`.

        Without `classes`, the task is inferred from the output activation.
        """
        model = cls(
            encoding=_infer_encoding(network),
            network=network,
            targets=TargetCodec(is_explicit=False),
        )
        if classes is None:
            outputs_probabilities = network.can_classify and network.activations[-1] != "identity"
            return model.for_task("classification") if outputs_probabilities else model
        model = model.for_task("classification")
        targets = replace(model.targets, classes=np.array(classes), is_explicit=True)
        return replace(model, targets=targets)

    @property
    def columns(self) -> list[Any]:
        """The raw columns that the model uses, in order: their names, or else their indices."""
        if self.encoding.has_column_names:
            return list(self.encoding.used_column_names)
        return self.encoding.used_columns.tolist()

    @property
    def classes(self) -> np.ndarray | None:
        """The class labels in the order of :meth:`predict_proba`, or None for a regression."""
        return None if self.targets.classes is None else self.targets.classes.copy()

    @property
    def task(self) -> Task:
        """The model's task, ``regression`` or ``classification``."""
        return "regression" if self.targets.classes is None else "classification"

    @property
    def n_parameters(self) -> int:
        """The number of weights, biases, knots, and encoded level values that are not one-hot."""
        return self.network.n_parameters + int(self.encoding.parameter_counts.sum())

    @cached_property
    def responses(self) -> Network:
        """The network, with a classifier's logits converted to probabilities."""
        return self.network if self.task == "regression" else self.network.with_probabilities()

    def predict(self, X: TableLike, *, n_jobs: int | None = None) -> np.ndarray:
        """Predict class labels, or regression targets in their original units.

        The result is a vector for one target, and otherwise has a column for each target or
        quantile.
        """
        if self.task == "classification":
            return self.map(X, self.targets.decode_labels, n_jobs)
        return self.map(X, _squeeze_single_target, n_jobs)

    def predict_proba(self, X: TableLike, *, n_jobs: int | None = None) -> np.ndarray:
        """Predict the probability of each of :attr:`classes`, with shape ``(n, n_classes)``."""
        if self.task == "regression":
            raise ValueError(
                "A regression model has no probabilities. If its outputs are logits, pass "
                "task='classification' to as_model."
            )
        return self.map(X, np.asarray, n_jobs)

    def encode(self, X: TableLike, *, n_jobs: int | None = None) -> np.ndarray:
        """Encode in-memory rows as the unscaled input matrix of ``network``."""
        return self.encoding.encode(X, n_jobs).inputs

    def outside_range(self, X: TableLike) -> dict[str, np.ndarray]:
        """Return the indices of the out-of-range rows, for each column that has any.

        A value is out of range if it is outside the column's training range by more than the width
        of that range.
        """
        return self.encoding.encode(X).out_of_range_rows

    def to_estimator(self) -> Any:
        """Return a fitted :class:`MLPRegressor` or :class:`MLPClassifier` that wraps this model.

        It accepts the same columns as the source model. Fitting it again trains hidden layers of
        the same sizes from scratch, on the columns that are then passed.
        """
        from mlprune.estimators import create_estimator_from_model

        return create_estimator_from_model(self)

    def open(self, paths: Any, **options: Any) -> Files:
        """Open files with the column types, formats and missing-value codes of the training data.

        ``options`` are passed to ``Files``, and override those settings.
        """
        from mlprune.data.files import Files

        encoding = self.encoding
        files = Files(paths, **(self._collect_file_options() | options))
        if not encoding.has_column_names:
            return files
        return files.select([encoding.column_names[index] for index in encoding.required_columns])

    def opened(self, X: TableLike) -> TableLike:
        """Return `X` as files that are read by the model's schema, or itself if it is not files."""
        if is_files_instance(X):
            needs_schema = X.stored_schema is None and self.encoding.schema.columns
            return X.reopen(self._collect_file_options()) if needs_schema else X
        if not is_path_or_paths(X) or all(get_suffix(path) == ".npy" for path in expand_paths(X)):
            return X
        return self.open(X)

    def _collect_file_options(self) -> dict[str, Any]:
        """Return the options with which `Files` reads new data as the training data was read."""
        encoding = self.encoding
        schema = encoding.schema
        text_columns = [
            name
            for name, kind in zip(encoding.column_names, encoding.column_kinds, strict=True)
            if kind == CATEGORICAL
        ]
        # A level such as "NA" must not be parsed as a missing value.
        marker_levels = [
            level for levels in encoding.levels.values() for level in MISSING_MARKERS & set(levels)
        ]
        if self.targets.classes is not None:
            marker_levels += MISSING_MARKERS & set(self.targets.classes.tolist())
        # A column that the model does not read may have any form.
        names = [encoding.column_names[index] for index in encoding.required_columns]
        names += self.targets.names or ()
        column_schemas = {name: schema.columns[name] for name in names if name in schema.columns}
        return {
            "text_columns": text_columns,
            "missing": None if encoding.is_identity else list(schema.missing_markers),
            "not_missing": marker_levels,
            "hundred": schema.percent_divisor,
            "expected": encoding.column_names if encoding.has_column_names else None,
            "schema": replace(schema, columns=column_schemas),
        }

    def for_task(self, task: Task) -> Model:
        """Return a model that interprets the same network as a regressor or as a classifier."""
        check_choice("task", task, get_args(Task))
        if task in ("auto", self.task):
            return self
        if task == "regression":
            return replace(self, targets=replace(self.targets, classes=None, is_multilabel=False))

        output_activation = self.network.activations[-1]
        if not self.network.can_classify or self.targets.transforms:
            raise ValueError(
                "A classifier must end in softmax, logistic or identity (logits), with no output "
                f"scaling; this network ends in {output_activation!r}, or its outputs are scaled."
            )
        output_count = self.network.n_outputs
        targets = replace(
            self.targets,
            classes=np.arange(max(2, output_count)),
            is_multilabel=output_activation == "logistic" and output_count > 1,
        )
        return replace(self, targets=targets)

    def with_layers(self, layers: Network, inputs: np.ndarray) -> Model:
        """Return a copy with new `layers`, which take the scaled input indices `inputs`.

        An index may be repeated, as long as the inputs of each column stay adjacent.
        """
        return Model(
            encoding=self.encoding.select_inputs(inputs),
            network=self.scaled(layers, inputs),
            targets=self.targets,
        )

    def scaled(self, layers: Network, inputs: np.ndarray) -> Network:
        """Combine `layers` with this model's scaling and names, for the input indices `inputs`.

        The knots are those of `layers`. A classifier keeps its own output activation.
        """
        activations = list(layers.activations)
        if self.task == "classification":
            activations[-1] = self.network.activations[-1]
        return self.network.select_inputs(inputs).replace(
            weights=layers.weights,
            biases=layers.biases,
            activations=activations,
            knot_positions=layers.knot_positions,
            knot_values=layers.knot_values,
        )

    def completed(self) -> Model:
        """Return a copy that imputes missing values and outputs probabilities, as after `fit`.

        An input that has no fill value is imputed with its offset, or with that of its first
        occurrence if it is repeated.
        """
        if self.encoding.requires_observed_value:
            return self
        offsets, _ = self.network.get_scaling("input")
        inputs: list[EncodedFeature] = []
        for index, feature in enumerate(self.encoding.inputs):
            if index > 0 and feature == self.encoding.inputs[index - 1]:
                inputs.append(inputs[-1])
            elif feature.fill is None:
                fill = float(invert_power_transforms(feature.transforms, offsets[index]))
                inputs.append(replace(feature, fill=fill))
            else:
                inputs.append(feature)
        # A model that already imputes keeps predicting for rows in which every column is missing.
        has_imputation = any(feature.fill is not None for feature in self.encoding.inputs)
        encoding = replace(
            self.encoding, inputs=tuple(inputs), requires_observed_value=not has_imputation
        )
        return replace(self, encoding=encoding, network=self.responses)

    def answer(
        self,
        table: TableLike,
        finish: Postprocessor,
        n_jobs: int | None,
        owner: str | None = None,
        observe: Callable[[EncodedRows, np.ndarray], None] | None = None,
    ) -> tuple[np.ndarray, FlaggedRows]:
        """Predict in-memory rows, and flag those that are out of range or have unseen levels.

        `finish` is applied to the decoded targets or probabilities. An estimator passes its class
        name as `owner`, for error messages. `observe` receives each block of rows, on any thread.
        """

        def predict_block(block: TableLike, n_jobs: int | None) -> tuple[np.ndarray, FlaggedRows]:
            block_table = Table(block, len(self.encoding.column_names))
            encoder = self.encoding.encoder
            annotations: RowAnnotations
            if observe is None:
                run_kernel = self.responses.run_kernel
                outputs, annotations = encoder.predict(block_table, run_kernel, n_jobs, owner)
                predictions = _decode_outputs(self, outputs, annotations)
            else:
                annotations = encoder.encode(block_table, n_jobs, owner)
                predictions = predict_encoded_rows(self, annotations, n_jobs)
                observe(annotations, predictions)
            flagged_rows = {}
            for name, row_indices in annotations.out_of_range_rows.items():
                flagged_rows[OUT_OF_RANGE_CODE, name] = row_indices
            for name, row_indices in encoder.find_unseen_levels(block_table, annotations).items():
                flagged_rows[UNSEEN_LEVEL_CODE, name] = row_indices
            return finish(predictions), flagged_rows

        block_results = map_blocks(table, predict_block, self.network.n_inputs, n_jobs)
        prediction_blocks = []
        flagged_blocks: dict[tuple[str, str], list[np.ndarray]] = {}
        for block_start, (predictions, block_flagged_rows) in block_results.items():
            prediction_blocks.append(predictions)
            for key, row_indices in block_flagged_rows.items():
                flagged_blocks.setdefault(key, []).append(block_start + row_indices)
        flagged_rows = {key: concatenate_blocks(blocks) for key, blocks in flagged_blocks.items()}
        return concatenate_blocks(prediction_blocks), flagged_rows

    def map(
        self,
        X: TableLike,
        finish: Postprocessor,
        n_jobs: int | None,
        owner: str | None = None,
    ) -> Any:
        """Apply `answer` to rows from any source, and warn about the flagged rows.

        The result is a NumPy array, or a lazy Dask array if `X` is a Dask collection.
        """

        def predict_chunk(chunk: TableLike, n_jobs: int | None) -> np.ndarray:
            predictions, flagged_rows = self.answer(chunk, finish, n_jobs, owner)
            for code, (names, row_indices) in group_flagged_rows_by_code(flagged_rows).items():
                diagnostic = create_diagnostic(
                    code, row_count=len(row_indices), columns=names, first_row_index=row_indices[0]
                )
                stacklevel = _ESTIMATOR_STACKLEVEL if owner else _MODEL_STACKLEVEL
                emit_warning(diagnostic, ExtrapolationWarning, stacklevel=stacklevel)
            return predictions

        if type(X) is np.ndarray or not is_stream(X):
            return predict_chunk(X, n_jobs)
        return map_rows(self.opened(X), predict_chunk, n_jobs=n_jobs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.encoding, self.network, self.targets, self.distributions)

    def __hash__(self) -> int:
        return hash(self.network)

    def __repr__(self) -> str:
        column_list = format_truncated_list(self.encoding.used_column_names, _MAX_REPR_COLUMNS)
        return f"Model({self.task} from {column_list}; {self.network})"


def predict_encoded_rows(model: Model, encoded: EncodedRows, n_jobs: int | None) -> np.ndarray:
    """Return the decoded targets or probabilities, which are NaN for a row without a prediction."""
    outputs = model.responses.run_kernel(_kernels.predict, encoded.inputs, n_jobs)
    return _decode_outputs(model, outputs, encoded)


def _decode_outputs(model: Model, outputs: np.ndarray, annotations: RowAnnotations) -> np.ndarray:
    if annotations.all_missing_mask is not None:
        outputs[annotations.all_missing_mask] = np.nan
    return model.targets.decode(outputs, annotations.exposures)


def group_flagged_rows_by_code(
    flagged_rows: FlaggedRows,
) -> dict[str, tuple[list[str], np.ndarray]]:
    """Return the column names and the sorted, distinct row indices of each diagnostic code."""
    column_names_by_code: dict[str, list[str]] = {}
    for code, column_name in flagged_rows:
        column_names_by_code.setdefault(code, []).append(column_name)
    grouped_rows = {}
    for code, column_names in column_names_by_code.items():
        row_indices = np.concatenate([flagged_rows[code, name] for name in column_names])
        grouped_rows[code] = (column_names, np.unique(row_indices))
    return grouped_rows


def _squeeze_single_target(predictions: np.ndarray) -> np.ndarray:
    """Return `predictions` as a vector if it has one column, and otherwise unchanged."""
    return predictions[:, 0] if predictions.shape[1] == 1 else predictions


def _infer_encoding(network: Network) -> Encoding:
    """Return the encoding in which each input of `network` is a numeric column.

    If the network has knots or clips its inputs, adjacent inputs of the same name are one column.
    """
    names = None if network.input_names is None else tuple(network.input_names)
    if network.input_low is None and network.knot_positions is None:
        return Encoding.create_identity(network.n_inputs, names)

    column_indices = list(range(network.n_inputs))
    if names:
        starts_column = [name != previous_name for previous_name, name in pairwise(names)]
        column_indices = np.cumsum([0, *starts_column]).tolist()
        names = tuple(name for name, _ in groupby(names))
    lows = [-np.inf] * network.n_inputs
    highs = [np.inf] * network.n_inputs
    if network.input_low is not None and network.input_high is not None:
        lows = network.input_low.tolist()
        highs = network.input_high.tolist()
    inputs = tuple(
        NumericFeature(column_index=column_index, low=low, high=high)
        for column_index, low, high in zip(column_indices, lows, highs, strict=True)
    )
    column_count = column_indices[-1] + 1
    return replace(Encoding.create_identity(column_count, names), inputs=inputs)
