"""The result of `significance`, in a module that does not import scikit-learn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlprune._utils import Diagnostic, Tabular, check_number, format_messages, format_truncated_list

_DESCRIPTION_BY_LOSS_NAME = {"squared_error": "MSE / target variance", "log_loss": "log-loss"}


@dataclass(frozen=True, eq=False, repr=False)
class Significance(Tabular):
    """The results of a conditional permutation test of each column.

    Each array has an entry for each column. Columns that were tested jointly have equal entries.

    Attributes
    ----------
    names : The column names.
    sets : The column indices of each test. A column that was not tested has a p-value of 1.
    gain : The decrease in held-out loss with the column, compared with the loss without it.
    low, high : The bounds of the 95% confidence interval of ``gain``.
    p_values : The one-sided p-values for the null hypothesis of no gain.
    loss : The held-out log-loss or, for a regression, the loss divided by that of a constant.
    loss_name : ``log_loss``, or the regressor's ``loss``.
    fdr : The false discovery rate of :attr:`selected`.
    diagnostics : Records of the assumptions about the rows, and of the untested columns.
    """

    names: tuple[str, ...]
    sets: tuple[tuple[int, ...], ...]
    gain: np.ndarray
    low: np.ndarray
    high: np.ndarray
    p_values: np.ndarray
    loss: float
    task: str
    loss_name: str
    n_rows: int
    fdr: float
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """The messages of :attr:`diagnostics`."""
        return format_messages(self.diagnostics)

    @property
    def q_values(self) -> np.ndarray:
        """The lowest false discovery rate at which each column is selected.

        These are the adjusted p-values of Benjamini and Hochberg (1995).
        """
        from scipy.stats import false_discovery_control

        test_p_values = [self.p_values[column_indices[0]] for column_indices in self.sets]
        test_q_values = np.atleast_1d(false_discovery_control(test_p_values))
        q_values = np.ones(len(self.names))
        for column_indices, q_value in zip(self.sets, test_q_values, strict=True):
            q_values[list(column_indices)] = q_value
        return q_values

    def select(self, fdr: float) -> np.ndarray:
        """Return a mask of the columns that are significant at the false discovery rate ``fdr``."""
        check_number("fdr", fdr, high=1, exclusive_low=True)
        return self.q_values <= fdr

    @property
    def selected(self) -> np.ndarray:
        """A mask of the columns that are significant at :attr:`fdr`."""
        return self.select(self.fdr)

    def format_heading(self) -> str:
        loss_name = _DESCRIPTION_BY_LOSS_NAME.get(self.loss_name, f"relative {self.loss_name} loss")
        return (
            f"Each column's reduction of the held-out loss over {self.n_rows:,} rows "
            f"({loss_name}: {self.loss:.3g} with all columns); "
            f"selected at a false discovery rate of {self.fdr:g}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each test, in decreasing order of gain."""
        sorted_sets = sorted(self.sets, key=lambda column_indices: -self.gain[column_indices[0]])
        labels = []
        for column_indices in sorted_sets:
            names = [self.names[index] for index in column_indices]
            labels.append(format_truncated_list(names, len(names)))
        first_columns = [column_indices[0] for column_indices in sorted_sets]
        return {
            "column": labels,
            "gain": self.gain[first_columns],
            "low": self.low[first_columns],
            "high": self.high[first_columns],
            "p_value": self.p_values[first_columns],
            "q_value": self.q_values[first_columns],
            "selected": self.selected[first_columns].tolist(),
        }

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), *self.notes])
