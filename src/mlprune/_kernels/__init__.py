"""The kernels are compiled loops over numeric arrays. They use no column names or tables."""

from mlprune._kernels.active_pairs import count_active_pairs
from mlprune._kernels.arrow_strings import factorize_arrow_strings
from mlprune._kernels.backprop import BackpropTrainer
from mlprune._kernels.columns import standardize_columns, summarize_columns
from mlprune._kernels.directions import DirectionProgram
from mlprune._kernels.gather import gather_submatrix
from mlprune._kernels.gram import compute_gauss_newton_matrix, compute_node_grams
from mlprune._kernels.hessian_statistics import summarize_hessian
from mlprune._kernels.integrated_gradients import compute_integrated_gradients
from mlprune._kernels.jacobian_statistics import sum_jacobian_powers, summarize_jacobian
from mlprune._kernels.layers import PackedLayers
from mlprune._kernels.losses import Loss, LossKind
from mlprune._kernels.passes import NonFiniteError
from mlprune._kernels.per_row import (
    compute_jacobian,
    compute_node_values,
    compute_row_losses,
    predict,
)
from mlprune._kernels.products import add_product, mirror_lower_triangle
from mlprune._kernels.runtime import has_openmp, instruction_set, instruction_sets
from mlprune._kernels.table_encoding import CellFlag, EncodingRules, TableEncoder, predict_table
from mlprune._kernels.threads import resolve_thread_count

__all__ = [
    "BackpropTrainer",
    "CellFlag",
    "DirectionProgram",
    "EncodingRules",
    "Loss",
    "LossKind",
    "NonFiniteError",
    "PackedLayers",
    "TableEncoder",
    "add_product",
    "compute_gauss_newton_matrix",
    "compute_integrated_gradients",
    "compute_jacobian",
    "compute_node_grams",
    "compute_node_values",
    "compute_row_losses",
    "count_active_pairs",
    "factorize_arrow_strings",
    "gather_submatrix",
    "has_openmp",
    "instruction_set",
    "instruction_sets",
    "mirror_lower_triangle",
    "predict",
    "predict_table",
    "resolve_thread_count",
    "standardize_columns",
    "sum_jacobian_powers",
    "summarize_columns",
    "summarize_hessian",
    "summarize_jacobian",
]
