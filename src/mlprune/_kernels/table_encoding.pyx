"""This module encodes a table's columns as network inputs, one tile of rows at a time.

The inputs go either to a matrix, or directly through a network while they are in the cache.
"""

import numpy as np

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree
from cython cimport floating
from libc.math cimport floor, isnan
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy, memset

from mlprune._kernels.layers cimport (
    MatrixView, Net, PackedLayers, as_matrix_view, get_data_pointer,
)
from mlprune._kernels.passes cimport Chunk
from mlprune._kernels.per_row cimport PredictionPass
from mlprune._kernels.piecewise cimport interpolate_tile
from mlprune._kernels.runtime cimport DYNAMIC_SCHEDULE, run_tasks
from mlprune._kernels.tile cimport TILE_ROW_BYTES

from mlprune._kernels.passes import NonFiniteError

cdef enum:
    MAX_TILE_SAMPLES = TILE_ROW_BYTES // 4
    TILES_PER_TASK = 8
    MIN_VALUES_PER_THREAD = 1 << 15
    MULTIPLY_ADDS_PER_INPUT = 32  # the estimated time to encode and interpolate it

# The columns of `numeric_rules`.
cdef enum:
    FILL_VALUE, PERIOD, CLIP_MIN, CLIP_MAX, RANGE_MIN, RANGE_MAX, FIRST_MISSING_CODE

# The bits that report a cell.
cpdef enum CellFlag:
    OUT_OF_RANGE = 1  # or an unknown level
    UNFILLED = 2  # missing, with no fill value

cdef enum ElementType:
    FLOAT32, FLOAT64, INT64, UNSUPPORTED

cdef struct ColumnView:
    const char* data
    Py_ssize_t stride_bytes
    ElementType element_type
    bint has_flags


cdef class EncodingRules:
    """This class holds the rules that turn numeric columns and level indices into inputs.

    Each row of `column_map` holds the index of a numeric column and that of an input. The same row
    of `numeric_rules` holds the fill value, the period or 0, the two clipping bounds, the two
    bounds beyond which a value is out of range, and then any codes that denote a missing value.

    `level_entries` has, for each column of levels and each level index, the (input, value) pairs
    that it sets. The last two indices are those of an unknown level and of a missing cell.
    """

    cdef Py_ssize_t input_count
    cdef const Py_ssize_t[:, ::1] column_map
    cdef const double[:, ::1] numeric_rules
    # These form a sparse matrix in CSR format, with a row for each level index of each column.
    cdef const Py_ssize_t[::1] first_level_rows
    cdef const Py_ssize_t[::1] entry_starts
    cdef const Py_ssize_t[::1] entry_inputs
    cdef const double[::1] entry_values

    def __init__(self, Py_ssize_t input_count, column_map, numeric_rules, level_entries):
        self.input_count = input_count
        self.column_map = column_map
        self.numeric_rules = numeric_rules
        level_rows = [row for column_rows in level_entries for row in column_rows]
        self.first_level_rows = np.cumsum([0, *map(len, level_entries)], dtype=np.intp)
        self.entry_starts = np.cumsum([0, *map(len, level_rows)], dtype=np.intp)
        self.entry_inputs = np.array([index for row in level_rows for index, _ in row], np.intp)
        self.entry_values = np.array([value for row in level_rows for _, value in row], float)


cdef class TableEncoder:
    """This class applies `rules` to some rows, and records the cells that must be reported.

    `numeric_columns` and `level_columns` are vectors of numbers and of valid level indices. The
    inputs have the `dtype` float32 or float64.

    Attributes
    ----------
    observed_mask : the rows that have any cell which is not missing.
    """

    cdef EncodingRules rules
    cdef readonly object dtype
    cdef readonly object observed_mask
    cdef Py_ssize_t row_count
    cdef Py_ssize_t numeric_column_count
    cdef list arrays  # keeps alive the memory of `columns`
    cdef ColumnView* columns  # the numeric ones, and then those of levels
    cdef object flag_matrix
    cdef unsigned char* flags  # [column][row]
    cdef unsigned char* is_observed
    cdef MatrixView target

    def __init__(
        self, EncodingRules rules not None, list numeric_columns, list level_columns,
        Py_ssize_t row_count, dtype,
    ):
        cdef Py_ssize_t index
        self.rules = rules
        self.dtype = np.dtype(dtype)
        self.row_count = row_count
        self.numeric_column_count = len(numeric_columns)
        self.arrays = numeric_columns + level_columns
        self.columns = <ColumnView*>PyMem_RawCalloc(len(self.arrays) + 1, sizeof(ColumnView))
        if self.columns == NULL:
            raise MemoryError
        for index in range(len(self.arrays)):
            self.columns[index] = as_column_view(self.arrays[index], row_count)
            if index >= self.numeric_column_count and self.columns[index].element_type != INT64:
                raise TypeError(f"Level indices must be int64, not {self.arrays[index].dtype}.")
            if self.columns[index].element_type == UNSUPPORTED:
                self.arrays[index] = self.arrays[index].astype(np.float64)
                self.columns[index] = as_column_view(self.arrays[index], row_count)

        # Pages that are never written use no physical memory.
        self.flag_matrix = np.zeros((len(self.arrays) + 1, row_count), np.uint8)
        self.observed_mask = self.flag_matrix[len(self.arrays)].view(bool)
        self.flags = <unsigned char*>get_data_pointer(self.flag_matrix)
        self.is_observed = self.flags + len(self.arrays) * row_count

    def __dealloc__(self):
        PyMem_RawFree(self.columns)

    def get_flags(self):
        """Return each row's `CellFlag` bits, by the position of each column that has any."""
        return {
            index: self.flag_matrix[index]
            for index in range(len(self.arrays))
            if self.columns[index].has_flags
        }

    def encode(self, int thread_count):
        """Return the inputs as a Fortran-ordered matrix."""
        inputs = np.zeros((self.row_count, self.rules.input_count), self.dtype, order="F")
        self.target = as_matrix_view(inputs)
        cdef Py_ssize_t task_count = (
            (self.row_count - 1 + TILES_PER_TASK * MAX_TILE_SAMPLES)
            // (TILES_PER_TASK * MAX_TILE_SAMPLES))
        thread_count = min(thread_count, self.row_count * len(self.arrays) // MIN_VALUES_PER_THREAD)
        with nogil:
            run_tasks(run_encoding_task, <void*>self, task_count, thread_count, DYNAMIC_SCHEDULE)
        return inputs

    cdef void encode_tile(
        self, Py_ssize_t first_row, Py_ssize_t row_count, floating* target, Py_ssize_t stride
    ) noexcept nogil:
        """Write the inputs of some rows to `target`, a zeroed array of [input][stride]."""
        cdef double values[MAX_TILE_SAMPLES]
        cdef Py_ssize_t rule_bytes = self.rules.numeric_rules.shape[1] * sizeof(double)
        cdef Py_ssize_t loaded_column = -1
        cdef Py_ssize_t index, column
        cdef const double* rule
        cdef floating* inputs
        for index in range(self.rules.column_map.shape[0]):
            column = self.rules.column_map[index, 0]
            rule = &self.rules.numeric_rules[index, 0]
            inputs = target + self.rules.column_map[index, 1] * stride
            if column != loaded_column:
                load_values(self.columns + column, first_row, row_count, values)
                loaded_column = column
            elif not memcmp(rule, &self.rules.numeric_rules[index - 1, 0], rule_bytes):
                # The piecewise-linear functions of one column have equal inputs.
                memcpy(
                    inputs, target + self.rules.column_map[index - 1, 1] * stride,
                    row_count * sizeof(floating))
                continue
            self.apply_numeric_rule(rule, column, first_row, row_count, values, inputs)
        for index in range(self.rules.first_level_rows.shape[0] - 1):
            self.scatter_levels(index, first_row, row_count, target, stride)

    cdef void apply_numeric_rule(
        self, const double* rule, Py_ssize_t column, Py_ssize_t first_row, Py_ssize_t row_count,
        const double* values, floating* inputs,
    ) noexcept nogil:
        cdef Py_ssize_t rule_size = self.rules.numeric_rules.shape[1]
        cdef double period = rule[<int>PERIOD]
        cdef double clip_min = rule[<int>CLIP_MIN]
        cdef double clip_max = rule[<int>CLIP_MAX]
        cdef double range_min = rule[<int>RANGE_MIN]
        cdef double range_max = rule[<int>RANGE_MAX]
        cdef unsigned char* is_observed = self.is_observed + first_row
        cdef Py_ssize_t row, code_index
        cdef double value
        cdef bint is_missing
        cdef unsigned char flag

        # These loops are vectorized, and suffice unless the tile has an irregular cell.
        cdef double is_irregular = period
        for row in range(row_count):
            inputs[row] = <floating>min(max(values[row], clip_min), clip_max)
        for row in range(row_count):
            value = values[row]
            is_irregular = is_irregular if (value >= range_min) & (value <= range_max) else 1
        for code_index in range(<Py_ssize_t>FIRST_MISSING_CODE, rule_size):
            for row in range(row_count):
                is_irregular = 1 if values[row] == <floating>rule[code_index] else is_irregular
        if not is_irregular:
            memset(is_observed, True, row_count)
            return

        for row in range(row_count):
            value = values[row]
            is_missing = isnan(value) != 0
            for code_index in range(<Py_ssize_t>FIRST_MISSING_CODE, rule_size):
                is_missing |= value == <floating>rule[code_index]
            if is_missing:
                inputs[row] = <floating>rule[<int>FILL_VALUE]
                flag = UNFILLED if isnan(rule[<int>FILL_VALUE]) else 0
            else:
                flag = OUT_OF_RANGE if value < range_min or value > range_max else 0
                is_observed[row] = True
                if period:
                    value -= period * floor(value / period)
                    inputs[row] = <floating>min(max(value, clip_min), clip_max)
            if flag:
                self.set_flag(column, first_row + row, flag)

    cdef void scatter_levels(
        self, Py_ssize_t level_column, Py_ssize_t first_row, Py_ssize_t row_count, floating* target,
        Py_ssize_t stride,
    ) noexcept nogil:
        cdef Py_ssize_t column = self.numeric_column_count + level_column
        cdef ColumnView view = self.columns[column]
        cdef Py_ssize_t first_level_row = self.rules.first_level_rows[level_column]
        cdef Py_ssize_t unknown_level = (
            self.rules.first_level_rows[level_column + 1] - first_level_row - 2)
        cdef const Py_ssize_t* entry_starts = &self.rules.entry_starts[first_level_row]
        cdef const Py_ssize_t* entry_inputs = &self.rules.entry_inputs[0]
        cdef const double* entry_values = &self.rules.entry_values[0]
        cdef unsigned char* is_observed = self.is_observed + first_row
        cdef Py_ssize_t row, level, entry
        for row in range(row_count):
            level = (<const int64_t*>(view.data + (first_row + row) * view.stride_bytes))[0]
            is_observed[row] |= level <= unknown_level
            if level == unknown_level:
                self.set_flag(column, first_row + row, OUT_OF_RANGE)
            for entry in range(entry_starts[level], entry_starts[level + 1]):
                target[entry_inputs[entry] * stride + row] = <floating>entry_values[entry]

    cdef void set_flag(self, Py_ssize_t column, Py_ssize_t row, unsigned char flag) noexcept nogil:
        self.flags[column * self.row_count + row] |= flag
        self.columns[column].has_flags = True


cdef ColumnView as_column_view(array, Py_ssize_t row_count) except *:
    cdef Py_buffer buffer
    cdef ColumnView view
    PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO)
    try:
        if buffer.ndim != 1 or buffer.shape[0] != row_count:
            raise ValueError(f"A column must have shape ({row_count},), not {array.shape}.")
        view = ColumnView(
            data=<const char*>buffer.buf, stride_bytes=buffer.strides[0], element_type=UNSUPPORTED,
            has_flags=False)
        # The format of a byte-swapped or unaligned array starts with another character.
        if buffer.format[0] == b"f":
            view.element_type = FLOAT32
        elif buffer.format[0] == b"d":
            view.element_type = FLOAT64
        elif buffer.format[0] in b"lq" and buffer.itemsize == 8:
            view.element_type = INT64
    finally:
        PyBuffer_Release(&buffer)
    return view


cdef void load_values(
    const ColumnView* column, Py_ssize_t first_row, Py_ssize_t row_count, double* values
) noexcept nogil:
    cdef Py_ssize_t stride_bytes = column.stride_bytes
    cdef const char* data = column.data + first_row * stride_bytes
    cdef Py_ssize_t row
    if column.element_type == INT64:
        for row in range(row_count):
            values[row] = (<const int64_t*>(data + row * stride_bytes))[0]
    elif column.element_type == FLOAT32:
        for row in range(row_count):
            values[row] = (<const float*>(data + row * stride_bytes))[0]
    elif stride_bytes == sizeof(double):
        memcpy(values, data, row_count * sizeof(double))
    else:
        for row in range(row_count):
            values[row] = (<const double*>(data + row * stride_bytes))[0]


cdef void run_encoding_task(void* context, Py_ssize_t task, int thread_index) noexcept nogil:
    cdef MatrixView target = (<TableEncoder>context).target
    cdef Py_ssize_t first_row = task * TILES_PER_TASK * MAX_TILE_SAMPLES
    cdef Py_ssize_t stop = min(first_row + TILES_PER_TASK * MAX_TILE_SAMPLES, target.row_count)
    cdef Py_ssize_t row_count
    while first_row < stop:
        row_count = min(<Py_ssize_t>MAX_TILE_SAMPLES, stop - first_row)
        if target.itemsize == 4:
            (<TableEncoder>context).encode_tile(
                first_row, row_count, <float*>target.data + first_row, target.row_count)
        else:
            (<TableEncoder>context).encode_tile(
                first_row, row_count, <double*>target.data + first_row, target.row_count)
        first_row += row_count


cdef class TablePredictionPass(PredictionPass):
    """This pass encodes each tile in its scratch memory, instead of loading it from a matrix."""

    cdef TableEncoder encoder

    cdef bint load_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Py_ssize_t row_count = chunk.workspace.sample_count
        cdef Py_ssize_t itemsize = self.inputs.itemsize
        memset(chunk.extra, 0, net.input_count * row_count * itemsize)
        if itemsize == 4:
            self.encoder.encode_tile(chunk.first_row, row_count, <float*>chunk.extra, row_count)
        else:
            self.encoder.encode_tile(chunk.first_row, row_count, <double*>chunk.extra, row_count)
        if not net.simd.convert_columns(
            chunk.workspace.values, chunk.extra, row_count * itemsize, itemsize, net.input_count,
            row_count, net.input_offsets, net.input_factors,
        ):
            return False
        interpolate_tile(net, chunk.workspace.values, NULL, row_count)
        return True


def predict_table(PackedLayers layers, TableEncoder encoder not None, int thread_count):
    """Return what `predict` returns for `encoder.encode()`, or None if an input is not finite."""
    cdef const Net* net = &layers.net
    cdef Py_ssize_t itemsize = encoder.dtype.itemsize
    if encoder.rules.input_count != net.input_count or itemsize > net.itemsize:
        raise ValueError(
            f"encoder has {encoder.rules.input_count} inputs of {encoder.dtype}, but the network "
            f"has {net.input_count} of {layers.dtype}."
        )
    cdef TablePredictionPass data_pass = TablePredictionPass.__new__(TablePredictionPass)
    data_pass.encoder = encoder
    data_pass.bind_layers(layers)
    data_pass.multiply_adds_per_row += MULTIPLY_ADDS_PER_INPUT * net.input_count
    data_pass.inputs.row_count = encoder.row_count
    data_pass.inputs.itemsize = itemsize
    data_pass.extra_size = net.input_count
    try:
        return data_pass.compute_outputs(thread_count)
    except NonFiniteError:
        return None
