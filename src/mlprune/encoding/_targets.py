"""Conversion between the user's targets and a network's outputs."""

import datetime
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from mlprune._utils import MAX_CATEGORIES, LossName, LossOptions, check_limit, check_number
from mlprune.data import (
    BadValueError,
    CategoryMatcher,
    Table,
    factorize_labels,
    find_classes,
    format_names,
    to_level_name,
    to_numeric_targets,
    to_target_table,
)
from mlprune.encoding._power_transforms import (
    PowerTransform,
    apply_power_transforms,
    create_domain_error,
    invert_power_transforms,
)

LOG_LINK = (PowerTransform(power=0.0),)
_POWER_BY_LOSS_NAME = {"poisson": 1.0, "gamma": 2.0}
_ERROR_NAME_BY_LOSS_NAME = {
    "log_loss": "log-loss",
    "squared_error": "standardized RMSE",
    "poisson": "relative Poisson deviance",
    "gamma": "relative Gamma deviance",
    "tweedie": "relative Tweedie deviance",
    "quantile": "relative pinball loss",
}
_MULTILABEL_THRESHOLD = 0.5
_MAX_LISTED_LABELS = 5
# The label index of a row that has no prediction.
_NO_LABEL = -1


@dataclass(frozen=True, eq=False)
class TargetCodec:
    """The encoder of targets as network outputs, and the decoder of outputs as predictions.

    Attributes
    ----------
    names : the names of the target columns, if they have any.
    is_1d : whether a single target was passed as a vector.
    classes : the class labels, or None for a regression. Two classes may share one output.
    is_multilabel : whether each output is a separate binary target.
    transforms : the power transforms of each regression target, or empty if none has any.
    is_explicit : whether the task is known, and was not inferred from the network.
    tweedie_power : the power of a Poisson, Gamma or Tweedie loss. Its log link is in `transforms`.
    quantiles : the quantile of the one target that each output predicts, for the pinball loss.
    """

    names: tuple[str, ...] | None = None
    is_1d: bool = True
    classes: np.ndarray | None = None
    is_multilabel: bool = False
    transforms: tuple[tuple[PowerTransform, ...], ...] = ()
    is_explicit: bool = True
    tweedie_power: float | None = None
    quantiles: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.classes is not None and self.classes.ndim != 1:
            raise ValueError(
                f"classes must be a vector of labels, but has shape {self.classes.shape}."
            )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TargetCodec):
            return False
        attributes = dict(vars(self))
        other_attributes = dict(vars(other))
        has_same_classes = np.array_equal(
            attributes.pop("classes"), other_attributes.pop("classes")
        )
        return has_same_classes and attributes == other_attributes

    @classmethod
    def from_labels(cls, y: Any) -> TargetCodec:
        """Create the codec of a classifier from its labels. Several columns are multilabel."""
        table, is_1d = to_target_table(y)
        if table.column_count > 1:
            return cls(
                names=table.column_names,
                is_1d=False,
                classes=np.arange(table.column_count),
                is_multilabel=True,
            )
        if not is_1d and table.column_names is None:
            from sklearn.exceptions import DataConversionWarning

            # scikit-learn's estimator checks match this wording.
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=2)
        classes = find_classes(y)
        check_limit(len(classes), MAX_CATEGORIES, "classes")
        if classes.dtype.kind == "f" and (classes != np.floor(classes)).any():
            raise ValueError("Unknown label type: continuous. Use a regressor for a continuous y.")
        if len(classes) < 2:
            raise ValueError(f"The target has only one class, {classes.tolist()[0]!r}.")
        return cls(names=table.column_names, is_1d=True, classes=classes)

    @classmethod
    def from_loss_options(cls, y: Any, options: LossOptions) -> TargetCodec:
        """Create the codec of a regressor, and check that its `options` are consistent."""
        table, is_1d = to_target_table(y)
        codec = cls(names=table.column_names, is_1d=is_1d)
        power = _POWER_BY_LOSS_NAME.get(options.loss)
        if options.loss == "tweedie":
            power = float(options.tweedie_power)
        if options.exposure is not None and power is None:
            raise ValueError(
                f"exposure needs loss='poisson', 'gamma' or 'tweedie', not {options.loss!r}."
            )
        if options.quantile is not None and options.loss != "quantile":
            raise ValueError(f"quantile needs loss='quantile', not {options.loss!r}.")
        if power is not None:
            return replace(codec, transforms=(LOG_LINK,) * table.column_count, tweedie_power=power)
        if options.loss != "quantile":
            return codec
        if table.column_count > 1:
            raise ValueError(f"loss='quantile' needs one target, but y has {table.column_count}.")
        return replace(codec, quantiles=_validate_quantiles(options.quantile))

    @property
    def loss_name(self) -> LossName | Literal["log_loss"]:
        """The name of the loss that the outputs minimize."""
        if self.classes is not None:
            return "log_loss"
        if self.tweedie_power is None:
            return "quantile" if self.quantiles else "squared_error"
        if self.tweedie_power == 1:
            return "poisson"
        return "gamma" if self.tweedie_power == 2 else "tweedie"

    @property
    def output_names(self) -> tuple[str, ...] | None:
        """The name of each output of a regression, or None if they have none."""
        if len(self.quantiles) < 2:
            return self.names
        (name,) = self.names or ("y",)
        return tuple(f"{name} q{quantile:g}" for quantile in self.quantiles)

    @property
    def error_name(self) -> str:
        """The name of the error that a result reports."""
        return _ERROR_NAME_BY_LOSS_NAME[self.loss_name]

    @property
    def has_decoding(self) -> bool:
        """Whether a regression's predictions may differ from its network's outputs."""
        return bool(self.transforms) or len(self.quantiles) > 1

    def align_targets(self, y: Any) -> Any:
        """Return the columns of `y` in the order of `names`, if both have names.

        A single column is the target whatever its name.
        """
        table, _ = to_target_table(y)
        if not self.names or table.column_count == 1:
            return y
        table.name_columns_by_label(self.names)
        if table.column_names in (None, self.names):
            return y
        index_by_name = {name: index for index, name in enumerate(table.column_names or ())}
        if not all(name in index_by_name for name in self.names):
            raise ValueError(
                f"y has the columns {format_names(list(index_by_name))}, but the model's targets "
                f"are {format_names(self.names)}."
            )
        return table.take_columns([index_by_name[name] for name in self.names])

    def encode(self, y: Any, output_count: int | None = None) -> np.ndarray:
        """Encode `y` as one float64 column for each output, with NaN where a target is missing.

        By default, `output_count` is the minimum: two classes share one output. The targets of a
        Tweedie loss may be 0, so its link is not applied.
        """
        table, _ = to_target_table(self.align_targets(y))
        if self.classes is not None and not self.is_multilabel:
            _check_column_count(table, 1)
            return _one_hot_encode_labels(table, self.classes, output_count)

        if self.quantiles:
            _check_column_count(table, 1)
            return to_numeric_targets(table).repeat(len(self.quantiles), axis=1)
        if output_count:
            _check_column_count(table, output_count)
        targets = to_numeric_targets(table)
        if self.is_multilabel and not (np.isin(targets, (0, 1)) | np.isnan(targets)).all():
            raise ValueError(
                "y has several columns, so it is a multilabel target, and each value must be 0 "
                "or 1."
            )
        if self.tweedie_power is not None:
            self._validate_support(targets, table)
            return targets
        for target_index, transforms in enumerate(self.transforms):
            values = targets[:, target_index]
            transformed_values = apply_power_transforms(transforms, values)
            invalid_rows = np.flatnonzero(np.isfinite(values) & ~np.isfinite(transformed_values))
            if len(invalid_rows):
                column_label = table.column_names[target_index] if table.column_names else "y"
                raise create_domain_error(values, int(invalid_rows[0]), column_label)
            targets[:, target_index] = transformed_values
        return targets

    def _validate_support(self, targets: np.ndarray, table: Table) -> None:
        """Raise `BadValueError` for a target that the Tweedie distribution cannot take."""
        assert self.tweedie_power is not None
        allows_zero = self.tweedie_power < 2
        invalid_cells = np.argwhere(targets < 0 if allows_zero else targets <= 0)
        if len(invalid_cells):
            row_index, target_index = invalid_cells[0].tolist()
            requirement = "non-negative" if allows_zero else "positive"
            raise BadValueError(
                f"{targets[row_index, target_index]:g}, where loss={self.loss_name!r} needs a "
                f"{requirement} target,",
                row_index,
                table.column_names[target_index] if table.column_names else "y",
            )

    def compute_class_weights(
        self, class_weight: Any, encoded_targets: np.ndarray, sample_weights: np.ndarray | None
    ) -> np.ndarray | None:
        """Compute the weight of each class, normalized to a mean of 1 over the rows.

        `class_weight` is None, "balanced" or a mapping from labels to weights.
        """
        if class_weight is None or self.classes is None:
            return None
        if self.is_multilabel:
            raise ValueError("class_weight needs one column of labels; use sample_weight instead.")
        labels = self.classes.tolist()
        frequencies = np.average(self.decode(encoded_targets), axis=0, weights=sample_weights)

        if isinstance(class_weight, str) and class_weight == "balanced":
            # A class that does not occur is weighted like the rarest one that does.
            is_present = frequencies > 0
            weights = 1 / np.where(is_present, frequencies, frequencies[is_present].min())
        elif isinstance(class_weight, Mapping):
            unknown_labels = [label for label in class_weight if label not in labels]
            if unknown_labels:
                raise ValueError(
                    f"class_weight has the labels {unknown_labels}, but the classes are {labels}."
                )
            weights = np.array([class_weight.get(label, 1) for label in labels], float)
        else:
            raise ValueError(f"class_weight must be 'balanced' or a mapping, not {class_weight!r}.")

        is_valid = np.isfinite(weights) & (weights >= 0)
        if not is_valid.all() or weights @ frequencies == 0:
            raise ValueError(
                f"class_weight must be finite, non-negative and not all zero, not {class_weight!r}."
            )
        return weights / (weights @ frequencies)

    def decode(self, outputs: np.ndarray, exposures: np.ndarray | None = None) -> np.ndarray:
        """Convert `outputs` to one column for each target, in its own units, or for each class."""
        if exposures is not None:
            return self.decode(outputs) * exposures[:, None]
        if self.transforms:
            output_columns = outputs.T.astype(np.float64)
            target_columns = [
                invert_power_transforms(transforms, column)
                for transforms, column in zip(self.transforms, output_columns, strict=True)
            ]
            return np.column_stack(target_columns)
        if self.quantiles:
            # A running maximum uncrosses the quantiles, and preserves any monotonicity.
            return np.maximum.accumulate(outputs, axis=1)
        if self.classes is not None and outputs.shape[1] == 1:
            return np.concatenate([1 - outputs, outputs], axis=1)
        return outputs

    def select_label_indices(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the possible labels, and the index of the predicted one for each row and target.

        The index is -1 in a row whose probabilities are NaN.
        """
        if self.is_multilabel:
            labels = np.arange(2)
            label_indices = (probabilities > _MULTILABEL_THRESHOLD).astype(int)
        else:
            labels = np.asarray(self.classes)
            label_indices = probabilities.argmax(axis=1)[:, None]
        label_indices[np.isnan(probabilities[:, 0])] = _NO_LABEL
        return labels, label_indices

    def decode_labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Return each row's most probable label, or NaN or None if its probabilities are NaN."""
        labels, label_indices = self.select_label_indices(probabilities)
        if label_indices.min(initial=0) == _NO_LABEL:
            # The index -1 selects the appended placeholder.
            if labels.dtype.kind in "iuf":
                labels = np.append(labels, np.nan)
            else:
                labels = np.append(labels.astype(object), [None])
        if self.is_multilabel:
            return labels[label_indices]
        return labels[label_indices[:, 0]]


def _validate_quantiles(quantile: Any) -> tuple[float, ...]:
    """Return the option `quantile` as an increasing tuple. Its default is the median."""
    if quantile is None:
        return (0.5,)
    quantiles = tuple(quantile) if np.iterable(quantile) else (quantile,)
    for value in quantiles:
        check_number("quantile", value, -np.inf)
    if not quantiles or not all(low < high for low, high in pairwise((0, *quantiles, 1))):
        raise ValueError(
            f"quantile must be strictly between 0 and 1, and in increasing order; got {quantile!r}."
        )
    return tuple(map(float, quantiles))


def _check_column_count(table: Table, expected_count: int) -> None:
    if table.column_count != expected_count:
        raise ValueError(f"y has {table.column_count} columns, but {expected_count} are expected.")


def _find_class_indices(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index of each label's class, or at least `len(classes)` if it has none.

    A label that equals no class is matched by its spelling, because a file has no label types.
    """
    index_by_class = {label: index for index, label in enumerate(classes.tolist())}
    label_list = labels.tolist()
    if all(label in index_by_class for label in label_list):
        return np.array([index_by_class[label] for label in label_list], int)
    matcher = CategoryMatcher([_to_label_name(label) for label in classes])
    return np.array([matcher.find_index(_to_label_name(label)) for label in labels], int)


def _to_label_name(label: object) -> str:
    """Return the spelling of a label, which is the same for a date and for its midnight."""
    if isinstance(label, datetime.date | np.datetime64) and not getattr(label, "tzinfo", None):
        return str(np.datetime64(label, "us"))
    return to_level_name(label)


def _one_hot_encode_labels(
    table: Table, classes: np.ndarray, output_count: int | None
) -> np.ndarray:
    """Return the indicators of the last `output_count` classes, for one column of labels."""
    distinct_labels, codes = factorize_labels(table)
    class_count = len(classes)
    class_index_by_code = _find_class_indices(distinct_labels, classes)
    unknown_labels = distinct_labels[class_index_by_code >= class_count].tolist()
    if unknown_labels:
        raise ValueError(
            f"y has the labels {unknown_labels[:_MAX_LISTED_LABELS]}, which are not among the "
            "model's classes."
        )
    class_indices = class_index_by_code[codes]
    if not output_count:
        output_count = 1 if class_count == 2 else class_count
    output_classes = np.arange(class_count)[-output_count:]
    return (class_indices[:, None] == output_classes).astype(np.float64)
