"""Sensitivity and error during training: Zurada, Malinowski and Usui (1997), figures 3 to 8."""

from typing import Any, NamedTuple

import numpy as np

from mlprune._utils import Tabular
from mlprune.analysis._sensitivity import Scale, Sensitivity, sensitivity
from mlprune.encoding import TargetCodec
from mlprune.network import Network


class _IterationRecord(NamedTuple):
    """The measurements after one training iteration. `error` is NaN if there are no targets."""

    iteration: float
    msa: np.ndarray
    importance: np.ndarray
    error: float


class TrainingProfile(Tabular):
    """A training callback that records the sensitivity and the error after each iteration.

    Pass it as the ``callback`` of :class:`MLPRegressor` or :class:`MLPClassifier`. A new training
    run discards the previous records.

    Parameters
    ----------
    X
        The network's inputs, in memory: numeric, with no missing values.
    y : optional
        The targets or class labels of the rows of ``X``.
    scale : {"std", "range", None}
        Passed to :meth:`Sensitivity.importance`.
    """

    def __init__(self, X: Any, y: Any = None, *, scale: Scale = "std") -> None:
        self._X = X
        self._y = y
        self._scale = scale
        self._targets: np.ndarray | None = None
        self._records: list[_IterationRecord] = []
        self.input_names: tuple[str, ...] = ()

    def __call__(self, iteration: float, network: Network) -> None:
        """Record the sensitivity and the error of ``network`` after ``iteration``."""
        result = sensitivity(network, self._X, measures="msa")
        is_new_run = not self._records or iteration <= self._records[-1].iteration
        if is_new_run:
            self._records = []
            self.input_names = result.input_names
            self._targets = None if self._y is None else self._encode_targets(result)
        error = np.nan
        if self._targets is not None:
            residuals = network.predict(self._X) - self._targets
            error = np.sqrt(np.nansum(residuals**2) / len(residuals))
        record = _IterationRecord(
            iteration=iteration,
            msa=result.msa,
            importance=result.importance(scale=self._scale),
            error=error,
        )
        self._records.append(record)

    def _encode_targets(self, result: Sensitivity) -> np.ndarray:
        """Encode `y` as network outputs, and validate its shape against `result`."""
        if result.task == "classification":
            targets = TargetCodec.from_labels(self._y).encode(self._y)
        else:
            targets = TargetCodec().encode(self._y)
        output_count = len(result.msa)
        if targets.shape[1] != output_count:
            raise ValueError(
                "The profile's y must contain every class or target of the model: y encodes "
                f"{targets.shape[1]} outputs, but the network has {output_count}."
            )
        if len(targets) != result.n_rows:
            raise ValueError(f"The profile's X has {result.n_rows} rows, but y has {len(targets)}.")
        return targets

    @property
    def iterations(self) -> np.ndarray:
        """The recorded iteration numbers, with shape ``(n_iterations,)``."""
        return np.array([record.iteration for record in self._records])

    @property
    def msa(self) -> np.ndarray:
        """The RMS derivatives, with shape ``(n_iterations, n_outputs, n_inputs)``.

        They are on the scale of the raw data. For a classifier, they are derivatives of the logits.
        """
        return np.array([record.msa for record in self._records])

    @property
    def importance(self) -> np.ndarray:
        """The dimensionless importances, with shape ``(n_iterations, n_inputs)``."""
        return np.array([record.importance for record in self._records])

    @property
    def errors(self) -> np.ndarray | None:
        """The RMS norm of a row's error vector at each iteration, or None without ``y``.

        This is equation (22) of Zurada, Malinowski and Usui (1997).
        """
        if self._y is None:
            return None
        return np.array([record.error for record in self._records])

    def format_heading(self) -> str:
        return (
            f"Importance of {len(self.input_names)} inputs over {len(self._records)} "
            "training iterations"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each iteration."""
        table = {"iteration": self.iterations}
        if self.errors is not None:
            table["error"] = self.errors
        for name, importance in zip(self.input_names, self.importance.T, strict=True):
            table[f"importance of {name}"] = importance
        return table
