"""This module factorizes a column of strings through the Arrow C stream interface.

The libraries' own methods take longer to start than a prediction of a thousand rows does.
"""

import numpy as np

from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy, memset, strcmp

from mlprune._kernels.runtime cimport hash_bits

# These three structures are those of the Arrow specification.
cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags
    int64_t n_children
    ArrowSchema** children
    ArrowSchema* dictionary
    void (*release)(ArrowSchema*) noexcept
    void* private_data

cdef struct ArrowArray:
    int64_t length
    int64_t null_count
    int64_t offset
    int64_t n_buffers
    int64_t n_children
    const void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept
    void* private_data

cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream*, ArrowSchema*) noexcept
    int (*get_next)(ArrowArrayStream*, ArrowArray*) noexcept
    const char* (*get_last_error)(ArrowArrayStream*) noexcept
    void (*release)(ArrowArrayStream*) noexcept
    void* private_data

cdef struct StringView:
    const char* data
    int64_t size

cdef enum Layout:
    OFFSETS_64, VIEWS

cdef enum:
    MAX_INLINE_BYTES = 12  # of a string that is stored inside its view of four int32
    MIN_CACHE_SIZE = 16
    MAX_CACHE_SIZE = 1 << 14
    MAX_PROBE_COUNT = 8


cdef inline StringView get_string(
    const ArrowArray* array, Layout layout, int64_t row
) noexcept nogil:
    cdef const int64_t* offsets = <const int64_t*>array.buffers[1] + array.offset + row
    if layout == OFFSETS_64:
        return StringView(<const char*>array.buffers[2] + offsets[0], offsets[1] - offsets[0])
    cdef const int32_t* view = <const int32_t*>array.buffers[1] + 4 * (array.offset + row)
    if view[0] <= MAX_INLINE_BYTES:
        return StringView(<const char*>(view + 1), view[0])
    return StringView(<const char*>array.buffers[2 + view[2]] + view[3], view[0])


cdef inline uint64_t hash_string(StringView text) noexcept nogil:
    cdef uint64_t bits = text.size
    cdef uint64_t word
    cdef int64_t index
    if text.size < 8:
        for index in range(text.size):
            bits = (bits << 8) | <uint8_t>text.data[index]
        return hash_bits(bits)
    for index in range(0, text.size - 8, 8):
        memcpy(&word, text.data + index, 8)
        bits = hash_bits(bits ^ word)
    memcpy(&word, text.data + text.size - 8, 8)
    return hash_bits(bits ^ word)


cdef Py_ssize_t factorize_chunk(
    const ArrowArray* array, Layout layout, int64_t first_code, int64_t* codes, int64_t* first_rows
) noexcept nogil:
    """Write each row's code and each new code's first row, and return the number of new codes."""
    cdef int32_t cache[MAX_CACHE_SIZE]  # holds an index into `first_rows`, or -1
    cdef uint64_t cache_size = MIN_CACHE_SIZE
    while cache_size < MAX_CACHE_SIZE and <int64_t>cache_size < 2 * array.length:
        cache_size *= 2
    memset(cache, -1, cache_size * sizeof(int32_t))
    cdef const uint8_t* validity = <const uint8_t*>array.buffers[0] if array.null_count else NULL
    cdef Py_ssize_t code_count = 0
    cdef StringView text, other
    cdef uint64_t first_slot
    cdef int32_t* slot
    cdef int64_t row, bit_index
    cdef int probe
    for row in range(array.length):
        bit_index = array.offset + row
        if validity and not (validity[bit_index >> 3] >> (bit_index & 7)) & 1:
            codes[row] = -1
            continue
        text = get_string(array, layout, row)
        first_slot = hash_string(text) >> 32
        for probe in range(<int>MAX_PROBE_COUNT):
            slot = cache + ((first_slot + probe) & (cache_size - 1))
            if slot[0] < 0:
                break
            other = get_string(array, layout, first_rows[slot[0]])
            if other.size == text.size and not memcmp(other.data, text.data, text.size):
                break
        else:
            slot[0] = -1
        if slot[0] < 0:
            first_rows[code_count] = row
            slot[0] = <int32_t>code_count
            code_count += 1
        codes[row] = first_code + slot[0]
    return code_count


def factorize_arrow_strings(column, Py_ssize_t row_count):
    """Return each row's index into a list of strings, or -1 if it is null, and that list.

    A string may be listed more than once. Returns None unless the `row_count` cells of `column`
    have the type `large_string` or `string_view`.
    """
    capsule = column.__arrow_c_stream__()
    cdef ArrowArrayStream* stream = <ArrowArrayStream*>PyCapsule_GetPointer(
        capsule, "arrow_array_stream")
    cdef ArrowSchema schema
    if stream.get_schema(stream, &schema):
        return None
    cdef Layout layout = OFFSETS_64 if strcmp(schema.format, "U") == 0 else VIEWS
    cdef bint is_supported = layout == OFFSETS_64 or strcmp(schema.format, "vu") == 0
    schema.release(&schema)
    if not is_supported:
        return None

    buffer = np.empty((2, row_count + 1), np.int64)
    cdef int64_t[:, ::1] rows = buffer  # the codes, and the first rows
    cdef list strings = []
    cdef ArrowArray array
    cdef StringView text
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t first_code, code_count, index
    while stream.get_next(stream, &array) == 0 and array.release != NULL:
        try:
            if start + array.length > row_count:
                raise ValueError(f"column has more than row_count={row_count} cells.")
            first_code = len(strings)
            with nogil:
                code_count = factorize_chunk(
                    &array, layout, first_code, &rows[0, start], &rows[1, 0])
            for index in range(code_count):
                text = get_string(&array, layout, rows[1, index])
                strings.append(PyUnicode_DecodeUTF8(text.data, text.size, NULL))
            start += array.length
        finally:
            array.release(&array)
    if start != row_count:
        raise ValueError(f"column has {start} readable cells, but row_count={row_count}.")
    return buffer[0, :row_count], strings
