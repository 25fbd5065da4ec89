"""The records that pruning returns: the model, the pruning path, the verdicts and the scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from mlprune._utils import (
    MAX_DISPLAY_ROWS,
    Diagnostic,
    Tabular,
    Task,
    format_messages,
    format_with_standard_error,
)
from mlprune.analysis import ResponseCurves
from mlprune.encoding import Encoding
from mlprune.model import Model
from mlprune.network import Network
from mlprune.pruning._held_out import HeldOut

type VerdictReason = Literal[
    "kept", "constant", "carried", "no effect", "small effect", "over budget", "not used"
]

# The parts of an evaluation's heading, by `Evaluation.rows` and by `Evaluation.split`.
_ROW_DESCRIPTIONS = {
    "test": "used neither to train nor to select these models (test set{split})",
    "validation": "used to select but not to train these models (validation set{split})",
    "seen": "that may have trained the model (not held out{split})",
}
_SPLIT_DESCRIPTIONS = {
    "contiguous": ", split in contiguous blocks",
    "groups": ", split by group",
}


@dataclass(frozen=True, eq=False)
class Step:
    """Describes the best network that the search found at one size.

    Attributes
    ----------
    stage
        The stage of the search that proposed the network.
    kept
        The sorted indices of the columns that the network uses.
    inputs
        The index of each of its inputs in ``PruneResult.encoding``. An input is repeated for each
        of its piecewise-linear functions.
    removed, added
        The names of the columns that were removed or added since the previous step.
    error, standard_error
        The validation error, as in :class:`Score`, and its standard error.
        For a distilled student, this is the teacher's validation error plus the loss that the
        student adds on augmented samples.
    passed
        Whether the error is within the tolerance.
    importances
        The importance of each column to the network, as in :class:`Verdict`.
    network
        The network, which predicts from the inputs ``inputs``. It was trained on one fold's
        training rows, or on all the rows for the chosen step.
    n_values
        The number of parameters in the encoding of its inputs, such as target-encoded levels.
    price
        The total feature cost of its columns, or None if the columns have no costs.
    """

    stage: str
    kept: np.ndarray
    inputs: np.ndarray
    removed: tuple[str, ...]
    added: tuple[str, ...]
    error: float
    standard_error: float
    passed: bool
    importances: np.ndarray
    network: Network
    n_values: int = 0
    price: float | None = None

    def __post_init__(self) -> None:
        if self.kept.dtype.kind != "i" or self.kept.ndim != 1:
            raise ValueError(
                "Step.kept must be a 1-D array of integers; "
                f"got {self.kept.dtype} with shape {self.kept.shape}."
            )
        if self.inputs.dtype.kind != "i" or self.inputs.shape != (self.network.n_inputs,):
            raise ValueError(
                f"Step.inputs must hold an integer for each of the {self.network.n_inputs} inputs "
                f"of the network; got {self.inputs.dtype} with shape {self.inputs.shape}."
            )

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        """Return the number of inputs, followed by the number of units in each layer."""
        return self.network.layer_sizes

    @property
    def n_parameters(self) -> int:
        """Return the number of parameters in the network, plus ``n_values``."""
        return self.network.n_parameters + self.n_values


def _format_layer_sizes(step: Step) -> str:
    """Format the layer sizes of `step` as text such as "13-9-3"."""
    return "-".join(map(str, step.layer_sizes))


@dataclass(frozen=True, eq=False, repr=False)
class Path(Tabular):
    """Lists the :class:`Step` of each size that the search evaluated, unpruned network first.

    A path can be indexed and iterated. ``chosen`` is the index of the step that was selected.
    """

    steps: tuple[Step, ...]
    chosen: int

    def __post_init__(self) -> None:
        if not 0 <= self.chosen < len(self.steps):
            raise ValueError(
                f"Path.chosen must index one of the {len(self.steps)} steps; got {self.chosen}."
            )

    def __len__(self) -> int:
        return len(self.steps)

    @overload
    def __getitem__(self, index: int) -> Step: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Step, ...]: ...

    def __getitem__(self, index: int | slice) -> Step | tuple[Step, ...]:
        return self.steps[index]

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def format_heading(self) -> str:
        return f"Pruning path of {len(self)} networks; step {self.chosen} was selected"

    def to_dict(self) -> dict[str, Any]:
        """Return a table with one row for each step."""
        table: dict[str, Any] = {
            "step": list(range(len(self))),
            "stage": [step.stage for step in self],
            "n_columns": [len(step.kept) for step in self],
        }
        if self[0].price is not None:
            table["price"] = [step.price for step in self]
        table["layer_sizes"] = [_format_layer_sizes(step) for step in self]
        for attribute in ("n_parameters", "error", "standard_error", "passed", "removed"):
            table[attribute] = [getattr(step, attribute) for step in self]
        return table


@dataclass(frozen=True)
class Verdict:
    """States whether one column was kept or dropped, and why.

    Attributes
    ----------
    reason
        One of ``kept``, ``constant``, ``carried`` (redundant, because the columns ``carriers``
        reconstruct it), ``no effect``, ``small effect`` (significant, but within the tolerance),
        ``over budget`` (useful, but excluded by an exact size or a budget) and ``not used``.
    diagnostic
        The specific reason, as a :class:`Diagnostic`.
    importance
        The RMS change in the outputs when the column is permuted, over that when all the columns
        are. It is 0 for a dropped column.
    importance_before
        The column's importance in the unpruned network.
    cost, cost_error
        For a column that the search dropped, the increase in validation error and its standard
        error. It is measured by removing only this column from the last network that used it, with
        compensation but without retraining.
    """

    name: str
    reason: VerdictReason
    diagnostic: Diagnostic
    carriers: tuple[str, ...] = ()
    importance: float = 0.0
    importance_before: float = 0.0
    cost: float | None = None
    cost_error: float | None = None

    @property
    def kept(self) -> bool:
        """Return whether the pruned network uses the column."""
        return self.reason == "kept"

    @property
    def detail(self) -> str:
        """Return the message of ``diagnostic``, followed by ``cost`` if it was measured."""
        increase_text = _format_error_increase(self)
        if not increase_text:
            return self.diagnostic.message
        # Files that hold only messages depend on this wording to load with the same `detail`.
        return f"{self.diagnostic.message}; without it the error changed by {increase_text}"


def _format_error_increase(verdict: Verdict) -> str:
    """Format `verdict.cost` with its standard error. The text is empty if it was not measured."""
    if verdict.cost is None or verdict.cost_error is None:
        return ""
    return format_with_standard_error(verdict.cost, verdict.cost_error)


@dataclass(frozen=True)
class Score:
    """Holds the size of one model and its metrics on the evaluation rows.

    Attributes
    ----------
    error
        The RMSE on standardized targets, the log-loss, or else the mean deviance or pinball loss
        over that of a constant.
    rmse
        For the squared error, the RMSE of each target on its original scale.
    deviance
        For a Poisson, Gamma or Tweedie loss, the mean deviance of each target per unit of exposure.
    coverage
        For quantiles, the fraction of the targets that are at most each one.
    error_rate
        For classification, the fraction of labels that are predicted incorrectly.
    auc, average_precision
        For binary classification, the area under the ROC curve and the average precision. The
        second class is the positive class, and class weights do not apply.
    """

    error: float
    standard_error: float
    n_columns: int
    n_parameters: int | None
    rmse: tuple[float, ...] | None = None
    error_rate: float | None = None
    auc: float | None = None
    average_precision: float | None = None
    deviance: tuple[float, ...] | None = None
    coverage: tuple[float, ...] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Tabular):
    """Compares the pruned network with the unpruned network and baselines, on the same rows.

    Attributes
    ----------
    scores
        The :class:`Score` of each model, under the keys ``pruned`` and ``unpruned``. If baselines
        were fitted, their keys are ``linear``, ``single column`` (which uses only ``best_column``)
        and ``constant``. :func:`distill` with ``y`` adds ``teacher``, which has no parameter count.
    rows
        The role of the rows: ``test`` (used for neither training nor model selection),
        ``validation`` (used for model selection only) or ``seen`` (possibly used for training).
    split
        How the rows were held out: ``random``, ``contiguous``, ``groups``, ``cv``, ``given`` or
        ``none``.
    against_model
        Whether the errors are measured against the original model's outputs, because there was no
        ``y``.
    diagnostics
        One :class:`Diagnostic` if the test error is far above the validation error, otherwise none.
    held_out
        The pruned network's predictions compared with the targets, or None if the rows were
        streamed.
    is_class_weighted
        Whether class weights apply to the log-loss and the error rate.
    fidelity
        For :func:`distill`, the pruned network's score against the teacher's outputs. Its ``error``
        is the RMS deviation over their standard deviation, and its ``error_rate`` is the fraction
        of labels that differ.
    """

    scores: dict[str, Score]
    n_rows: int
    rows: str
    split: str
    best_column: str | None = None
    against_model: bool = False
    diagnostics: tuple[Diagnostic, ...] = ()
    held_out: HeldOut | None = None
    is_class_weighted: bool = False
    fidelity: Score | None = None

    @property
    def warning(self) -> str | None:
        """Return the message of the record in ``diagnostics``, or None if there is none."""
        return self.diagnostics[0].message if self.diagnostics else None

    def format_heading(self) -> str:
        quantity = "Deviations from the original outputs" if self.against_model else "Errors"
        split_description = _SPLIT_DESCRIPTIONS.get(self.split, "")
        row_description = _ROW_DESCRIPTIONS[self.rows].format(split=split_description)
        if self.is_class_weighted:
            quantity = "Class-weighted errors"
        return f"{quantity} on {self.n_rows:,} rows {row_description}"

    def _get_display_table(self) -> tuple[dict[str, Any], str]:
        return self.to_dict(), format_fidelity(self)

    def to_dict(self) -> dict[str, Any]:
        """Return a table with one row for each model."""
        scores = list(self.scores.values())
        task_metrics = [
            metric
            for metric in ("rmse", "deviance", "coverage", "error_rate", "auc", "average_precision")
            if getattr(scores[0], metric) is not None
        ]
        display_names = {"single column": f"{self.best_column} alone"}
        table: dict[str, Any] = {"model": [display_names.get(name, name) for name in self.scores]}
        for attribute in ("n_columns", "n_parameters", "error", "standard_error", *task_metrics):
            table[attribute] = [getattr(score, attribute) for score in scores]
        return table


def format_fidelity(evaluation: Evaluation) -> str:
    """Describe `evaluation.fidelity` in a sentence, which is empty if there is no teacher."""
    fidelity = evaluation.fidelity
    if fidelity is None:
        return ""
    text = f"Fidelity to the teacher: R² is {1 - fidelity.error**2:.4f}"
    if fidelity.error_rate is not None:
        text += f", and {1 - fidelity.error_rate:.1%} of the labels agree"
    return f"{text}."


@dataclass(frozen=True, eq=False, repr=False)
class PruneResult(Tabular):
    """Holds a pruned model, with the search's path, its verdict on each column and its errors.

    Attributes
    ----------
    model
        The pruned :class:`Model`, which takes the same columns as the data that was passed in.
    encoding
        The encoding of all the inputs that the search could use.
    kept_inputs
        For each input of the pruned network, the index of its column.
    path
        The :class:`Path` of the sizes that the search evaluated.
    columns
        A :class:`Verdict` for each column.
    evaluation
        The :class:`Evaluation` of the errors before and after pruning.
    diagnostics
        A :class:`Diagnostic` for each fact that affects how far the result can be trusted,
        starting with those of ``evaluation``.
    n_rows
        The number of rows that had a target.
    curves
        The :class:`ResponseCurves` of the 12 most important kept columns.
    """

    model: Model
    encoding: Encoding
    kept_inputs: np.ndarray
    path: Path
    columns: tuple[Verdict, ...]
    evaluation: Evaluation
    diagnostics: tuple[Diagnostic, ...] = ()
    n_rows: int = 0
    curves: ResponseCurves | None = None

    def __post_init__(self) -> None:
        if self.kept_inputs.shape != (self.network.n_inputs,):
            raise ValueError(
                f"PruneResult.kept_inputs needs a column for each of the {self.network.n_inputs} "
                f"inputs of the network; got shape {self.kept_inputs.shape}."
            )
        column_count = len(self.columns)
        input_count = len(self.encoding.inputs)
        for step_index, step in enumerate(self.path):
            importances = step.importances
            if importances.shape != (column_count,) or importances.dtype.kind != "f":
                raise ValueError(
                    f"path[{step_index}].importances must hold a float for each of the "
                    f"{column_count} columns; got {importances.dtype} with shape "
                    f"{importances.shape}."
                )
            if not np.isin(step.inputs, range(input_count)).all():
                raise ValueError(
                    f"path[{step_index}].inputs must index the {input_count} inputs of the "
                    f"encoding; got values from {step.inputs.min()} to {step.inputs.max()}."
                )

    @property
    def notes(self) -> tuple[str, ...]:
        """Return the messages of ``diagnostics``."""
        return format_messages(self.diagnostics)

    @property
    def doubts(self) -> tuple[str, ...]:
        """Return the messages of the ``diagnostics`` whose severity is ``warning``."""
        return format_messages(
            diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "warning"
        )

    @property
    def network(self) -> Network:
        """Return the pruned network.

        It takes ``model.encode(X)``, which is ``X[:, kept_inputs]`` for plain numeric columns.
        """
        return self.model.network

    @property
    def task(self) -> Task:
        """Return ``regression`` or ``classification``, as specified or inferred."""
        return self.model.task

    @property
    def classes(self) -> np.ndarray | None:
        """Return a classifier's labels in output order. A single output is the second class."""
        return self.model.classes

    def model_at(self, index: int) -> Model:
        """Return the model of the step ``path[index]``."""
        step = self.path[index]
        if step is self.path[self.path.chosen]:
            return self.model
        return Model(
            encoding=self.encoding.select_inputs(step.inputs),
            network=step.network.astype(self.network.dtype),
            targets=self.model.targets,
        )

    @property
    def ranked_columns(self) -> list[Verdict]:
        """Return the verdicts with the kept columns first, in order of decreasing importance."""
        return sorted(
            self.columns,
            key=lambda verdict: (not verdict.kept, -verdict.importance, -verdict.importance_before),
        )

    @property
    def unpruned(self) -> Network:
        """Return the network that the search started from."""
        return self.path[0].network

    def format_heading(self) -> str:
        before = self.path[0]
        after = self.path[self.path.chosen]
        kept_columns = [verdict for verdict in self.columns if verdict.kept]
        clauses = [
            f"Kept {len(kept_columns)} of {len(self.columns)} columns",
            f"layer sizes {_format_layer_sizes(before)} -> {_format_layer_sizes(after)}",
            f"parameters {before.n_parameters:,} -> {after.n_parameters:,}",
        ]
        if after.price is not None:
            clauses.append(f"feature cost {before.price:g} -> {after.price:g}")
        return "; ".join(clauses)

    def to_dict(self) -> dict[str, Any]:
        """Return a table with one row for each column, in the order of ``ranked_columns``."""
        verdicts = self.ranked_columns
        return {
            "column": [verdict.name for verdict in verdicts],
            "kept": [verdict.kept for verdict in verdicts],
            "importance": [verdict.importance for verdict in verdicts],
            "reason": [verdict.detail for verdict in verdicts],
        }

    def _get_display_table(self) -> tuple[dict[str, Any], str]:
        """Return the table to print, and its footer.

        The error increases get a separate column, because a long reason is truncated.
        """
        table, footer = super()._get_display_table()
        verdicts = self.ranked_columns[:MAX_DISPLAY_ROWS]
        display_table = {
            "column": table["column"],
            "importance": table["importance"],
            "reason": [verdict.diagnostic.message for verdict in verdicts],
        }
        error_increases = [_format_error_increase(verdict) for verdict in verdicts]
        if any(error_increases):
            display_table["error increase"] = error_increases
        return display_table, footer

    def __repr__(self) -> str:
        notes = self.notes
        leading_count = len(self.evaluation.diagnostics)
        sections = [
            *notes[:leading_count],
            super().__repr__(),
            repr(self.evaluation),
            *notes[leading_count:],
        ]
        return "\n\n".join(sections)
