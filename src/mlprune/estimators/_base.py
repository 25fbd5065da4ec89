"""The base classes of the four estimators: fitted state, prediction and the setup of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state

from mlprune._utils import (
    ColumnKey,
    LossOptions,
    Task,
    TrainingOptions,
    check_choice,
    check_number,
    show_progress_if,
)
from mlprune.data import TableLike
from mlprune.model import Model, Postprocessor
from mlprune.network import Activation, Network
from mlprune.preparation import PreparedDataset, RawData, visit_encoded_chunks
from mlprune.training import (
    SolverConfig,
    TrainingArrays,
    choose_batch_size,
    choose_learning_rate,
    initialize_network,
    is_monotonic_activation,
)

if TYPE_CHECKING:
    from mlprune.data.files import Files

FULL_BATCH_SOLVERS = ("lm", "lbfgs")
_DEFAULT_WIDTHS = (64, 32)
_LEVENBERG_MARQUARDT_WIDTHS = (12,)
# These determine the structure of a model, so a warm start cannot change them.
_STRUCTURAL_PARAMETERS = (
    "hidden_layer_sizes",
    "activation",
    "monotonic_cst",
    "loss",
    "exposure",
    "tweedie_power",
    "quantile",
    "n_features_to_select",
    "n_units_to_keep",
    "max_parameters",
    "max_cost",
)


def draw_seed(random_state: Any) -> int:
    """Draw the seed of one fit from a `Generator`, or from any scikit-learn `random_state`."""
    if not isinstance(random_state, np.random.Generator):
        random_state = np.random.default_rng(check_random_state(random_state).randint(2**31 - 1))
    return int(random_state.integers(2**31))


def collect_target_parameters(model: Model) -> dict[str, Any]:
    """Return the parameters that give an estimator the loss and the constraints of `model`."""
    encoding = model.encoding
    codec = model.targets
    keys: Sequence[ColumnKey] = range(len(encoding.column_names))
    if encoding.has_column_names:
        keys = encoding.column_names
    directions = {
        keys[feature.column_index]: feature.direction
        for feature in encoding.inputs
        if feature.direction
    }
    parameters: dict[str, Any] = {"monotonic_cst": directions or None}
    if model.task == "regression":
        parameters["loss"] = codec.loss_name
        parameters["quantile"] = codec.quantiles or None
    if codec.loss_name == "tweedie":
        parameters["tweedie_power"] = codec.tweedie_power
    if encoding.exposure_column is not None:
        parameters["exposure"] = keys[encoding.exposure_column]
    return parameters


@dataclass(eq=False, repr=False)
class BaseMLP(TrainingOptions, BaseEstimator):
    """A scikit-learn estimator that holds one fitted `Model`."""

    _task: ClassVar[Task]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    @property
    def model_(self) -> Model:
        """The fitted :class:`Model`."""
        if not hasattr(self, "_state"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted: call fit first.")
        return self._state["model"]

    @property
    def column_kinds_(self) -> dict[str, str]:
        """The kind of each training column: ``numeric``, ``categorical`` or ``date``."""
        encoding = self.model_.encoding
        return dict(zip(encoding.column_names, encoding.column_kinds, strict=True))

    @property
    def target_names_(self) -> tuple[str, ...] | None:
        """The column names of the targets, or None if they had none."""
        return self.model_.targets.names

    def encode(self, X: TableLike) -> np.ndarray:
        """Convert rows in memory to the input matrix of ``network_``.

        The values are imputed, clipped and one-hot encoded, but not scaled.
        """
        return self.model_.encoding.encode(X, self.n_jobs, type(self).__name__).inputs

    def outside_range(self, X: TableLike) -> dict[str, np.ndarray]:
        """Return the indices of the rows that are far outside the training range, by column name.

        A value is far outside if its distance from the range exceeds the width of the range.
        Columns that are not used, or that have no such rows, are omitted.
        """
        return self.model_.outside_range(X)

    def open(self, paths: Any, **options: Any) -> Files:
        """Open data files with the column types and missing-value codes of the training data."""
        return self.model_.open(paths, **options)

    def _set_fitted_state(self, model: Model, **attributes: Any) -> None:
        """Replace the fitted attributes with `attributes` and those derived from `model`.

        `save` stores the arguments, so their names are part of the file format.
        """
        stale_names = [name for name in vars(self) if name.endswith("_")]
        for name in stale_names:
            delattr(self, name)
        self._state: dict[str, Any] = {"model": model, **attributes}
        self._fitted_structure = self._describe_structure()
        encoding = model.encoding
        self.network_ = model.network
        self.n_features_in_ = len(encoding.column_names)
        self.n_outputs_ = model.network.n_outputs
        self.input_columns_ = encoding.input_columns.copy()
        if encoding.has_column_names:
            self.feature_names_in_ = np.array(encoding.column_names, dtype=object)
        if model.task != self._task:
            raise ValueError(
                f"{type(self).__name__} needs a model for {self._task}, not for {model.task}."
            )
        if model.classes is not None:
            self.classes_ = model.classes
        for name, value in attributes.items():
            setattr(self, name, value)

    def _describe_structure(self) -> dict[str, Any]:
        """Return a copy of the structural parameters, as values that can be compared."""
        values: dict[str, Any] = {name: vars(self).get(name) for name in _STRUCTURAL_PARAMETERS}
        return {
            name: dict(value.items()) if hasattr(value, "items") else np.ravel(value).tolist()
            for name, value in values.items()
        }

    def _get_warm_start_model(self) -> Model | None:
        """Return the model that `fit` continues to train, or None if it starts a new one."""
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return None
        for name, value in self._describe_structure().items():
            if value != self._fitted_structure[name]:
                raise ValueError(
                    f"warm_start keeps the structure of the fitted model, so {name} cannot change "
                    f"to {getattr(self, name)!r}."
                )
        return self.model_

    def _predict_rows(self, X: TableLike, postprocess: Postprocessor) -> np.ndarray:
        # The context manager is skipped when possible, since it slows one-row predictions.
        if not self.verbose:
            return self.model_.map(X, postprocess, self.n_jobs, type(self).__name__)
        with show_progress_if(True):
            return self.model_.map(X, postprocess, self.n_jobs, type(self).__name__)

    def _get_default_widths(self) -> Sequence[int]:
        return _LEVENBERG_MARQUARDT_WIDTHS if self.solver == "lm" else _DEFAULT_WIDTHS

    def _resolve_hidden_widths(self) -> list[int]:
        """Return `hidden_layer_sizes` as a validated list."""
        requested: Any = self.hidden_layer_sizes
        if isinstance(requested, str):
            check_choice("hidden_layer_sizes", requested, ("auto",))
            requested = self._get_default_widths()
        widths = list(requested) if np.iterable(requested) else [requested]
        for width in widths:
            check_number("hidden_layer_sizes", width, 1, integer=True)
        return widths

    def _initialize_network(
        self,
        input_count: int,
        dataset: PreparedDataset,
        rng: np.random.Generator,
        widths: Sequence[int] | None = None,
    ) -> Network:
        """Return a network with random weights and the outputs that `dataset` needs."""
        widths = widths or self._resolve_hidden_widths()
        hidden_activation = self.activation
        if hidden_activation == "auto":
            hidden_activation = "tanh" if self.solver == "lm" or len(widths) == 1 else "relu"
        if dataset.model.encoding.input_directions.any():
            self._check_monotonic_options(hidden_activation)
        template = dataset.model.network
        layer_sizes = (input_count, *widths, template.n_outputs)
        dtype = dataset.arrays.inputs.dtype
        return initialize_network(
            layer_sizes, hidden_activation, template.activations[-1], rng, dtype
        )

    def _check_monotonic_options(self, activation: Activation) -> None:
        # This also rejects an unknown activation, which has no properties to test.
        (activation,) = Network([np.ones((1, 1))], [np.zeros(1)], [activation]).activations
        if not is_monotonic_activation(activation):
            raise ValueError(f"monotonic_cst needs a monotonic activation, not {activation!r}.")
        if self.solver == "lm":
            raise ValueError("solver='lm' cannot enforce monotonic_cst. Use 'lbfgs' or 'adam'.")

    def _check_options(self) -> None:
        super()._check_options()
        loss_name = vars(self).get("loss", "squared_error")
        if loss_name == "quantile" and self.solver == "lm":
            raise ValueError("solver='lm' needs a smooth loss, not 'quantile'.")
        if loss_name != "squared_error" and vars(self).get("method") == "svd":
            raise ValueError(f"method='svd' needs loss='squared_error', not {loss_name!r}.")

    def _get_target_options(self) -> dict[str, Any]:
        """Return the arguments of `prepare_data` that define the loss and the constraints."""
        return {
            "task": self._task,
            "class_weight": vars(self).get("class_weight"),
            "loss_options": self if isinstance(self, LossOptions) else None,
            "monotonic_cst": self.monotonic_cst,
        }

    def _build_solver_config(self, initial_network: Network, row_count: int) -> SolverConfig:
        """Convert the parameters to a config. The caller resolves `solver` and `max_iter`."""
        if self.batch_size == "auto":
            batch_size = choose_batch_size(row_count)
        else:
            batch_size = int(self.batch_size)
        learning_rate = self.learning_rate_init
        if learning_rate == "auto":
            learning_rate = choose_learning_rate(self.solver, initial_network)
        return SolverConfig(
            solver=self.solver,
            batch_size=min(batch_size, row_count),
            learning_rate=learning_rate,
            schedule=self.learning_rate,
            weight_decay=0.0 if self.solver == "sgd" else self.weight_decay,
            error_goal=self.error_goal,
            shuffle=self.shuffle,
            momentum=self.momentum,
            nesterovs_momentum=self.nesterovs_momentum,
            beta_1=self.beta_1,
            beta_2=self.beta_2,
            epsilon=self.epsilon,
        )

    def _apply_l2_penalty(
        self, config: SolverConfig, dataset: PreparedDataset, row_count: int
    ) -> SolverConfig:
        """Add `alpha` to `config`, divided by the total weight of a batch as in scikit-learn."""
        batch_size = row_count if config.solver in FULL_BATCH_SOLVERS else config.batch_size
        sample_weights = dataset.raw_data.weights
        mean_weight = 1 if sample_weights is None else sample_weights.mean()
        return replace(config, l2=self.alpha / (batch_size * mean_weight))


class BaseMLPRegressor(RegressorMixin, BaseMLP):
    """The prediction methods for numeric targets."""

    _task = "regression"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: TableLike) -> np.ndarray:
        """Predict the targets, or their quantiles.

        A row that misses every used column gets NaN, unless the model learned from such cells.
        """
        if self.model_.targets.is_1d and self.n_outputs_ == 1:
            return self._predict_rows(X, lambda outputs: outputs.ravel())
        return self._predict_rows(X, np.asarray)

    def score(self, X: TableLike, y: Any, sample_weight: Any = None) -> float:
        """Return R² or, for another loss, the fraction of it that the model explains, D².

        Several targets are matched by name.
        """
        model = self.model_
        if model.targets.loss_name == "squared_error":
            return super().score(X, model.targets.align_targets(y), sample_weight)
        raw_data = RawData.read_for_model(model, X, y, sample_weight, seed=0)
        chunks: list[TrainingArrays] = []
        visit_encoded_chunks(raw_data, model, np.float64, chunks.append, self.n_jobs)
        arrays = reduce(TrainingArrays.concatenate_rows, chunks)
        error = arrays.compute_error(model.network.remove_scaling(), self.n_jobs)
        return 1 - error / arrays.loss.compute_baseline_error(arrays.targets, arrays.weights)


class BaseMLPClassifier(ClassifierMixin, BaseMLP):
    """The prediction methods for class labels."""

    _task = "classification"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Predict the probability of each class in ``classes_``.

        A row that misses every used column gets NaN, unless the model learned from such cells.
        """
        return self._predict_rows(X, np.asarray)

    def predict_log_proba(self, X: TableLike) -> np.ndarray:
        """Return the natural logarithm of :meth:`predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def labels_of(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert the output of :meth:`predict_proba` to the labels that :meth:`predict` gives."""
        return self.model_.targets.decode_labels(probabilities)

    def predict(self, X: TableLike) -> np.ndarray:
        """Predict the most probable class.

        A row that misses every used column gets NaN or None, unless the model learned from such
        cells.
        """
        return self._predict_rows(X, self.model_.targets.decode_labels)

    def score(self, X: TableLike, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of the predictions. Several targets are matched by name."""
        return super().score(X, self.model_.targets.align_targets(y), sample_weight)
