"""This module evaluates and differentiates the piecewise-linear functions of a network's inputs.

A function interpolates between its knots, and is constant beyond the first and the last. It is
trained on the increments between consecutive values, so weight decay makes it smooth. That equals
a linear layer on the ramp encoding of Gorishniy, Rubachev and Babenko (2022).
"""

from cython cimport floating
from libc.math cimport isfinite
from libc.string cimport memcmp, memcpy

from mlprune._kernels.tile cimport TILE_ROW_BYTES

cdef enum:
    MAX_TILE_SAMPLES = TILE_ROW_BYTES // 4


cdef inline floating clip_fraction(floating fraction) noexcept nogil:
    fraction = fraction if fraction > 0 else 0
    return fraction if fraction < 1 else 1


cdef inline floating interpolate(const floating* values, floating fraction) noexcept nogil:
    return values[0] + fraction * (values[1] - values[0])


cdef void find_segments(
    const floating* positions, Py_ssize_t knot_count, const floating* samples, int* segments,
    Py_ssize_t sample_count,
) noexcept nogil:
    """Run a branchless binary search for all the samples at once, which hides its latency."""
    cdef int remaining_count = <int>knot_count - 1
    cdef int step, middle
    cdef Py_ssize_t sample
    for sample in range(sample_count):
        segments[sample] = 0
    while remaining_count > 1:
        step = remaining_count // 2
        remaining_count -= step
        for sample in range(sample_count):
            middle = segments[sample] + step
            segments[sample] = middle if samples[sample] >= positions[middle] else middle - step


cdef void interpolate_inputs(
    const Net* net, floating* inputs, floating* coordinates, Py_ssize_t sample_count
) noexcept nogil:
    cdef int segments[MAX_TILE_SAMPLES]
    cdef floating fractions[MAX_TILE_SAMPLES]
    cdef floating searched_samples[MAX_TILE_SAMPLES]
    cdef const floating* searched_positions = NULL
    cdef const floating* positions
    cdef const floating* inverse_widths
    cdef const floating* values
    cdef floating* samples
    cdef Py_ssize_t index, sample, segment
    for index in range(net.input_count):
        if net.knot_counts[index] == 0:
            continue
        samples = inputs + index * net.tile_samples
        positions = <const floating*>net.knot_positions + index * net.knot_stride
        inverse_widths = <const floating*>net.knot_inverse_widths + index * net.knot_stride
        values = <const floating*>net.knot_values + index * net.knot_stride
        # The functions of one column usually have the same knots, and so can share one search.
        if (
            searched_positions == NULL
            or net.knot_counts[index] != net.knot_counts[index - 1]
            or memcmp(samples, searched_samples, sample_count * sizeof(floating))
            or memcmp(positions, searched_positions, net.knot_stride * sizeof(floating))
        ):
            searched_positions = positions
            memcpy(searched_samples, samples, sample_count * sizeof(floating))
            find_segments(positions, net.knot_counts[index], samples, segments, sample_count)
            for sample in range(sample_count):
                segment = segments[sample]
                fractions[sample] = (samples[sample] - positions[segment]) * inverse_widths[segment]
            for sample in range(sample_count):
                fractions[sample] = clip_fraction(fractions[sample])
        for sample in range(sample_count):
            samples[sample] = interpolate(values + segments[sample], fractions[sample])
        if coordinates:
            for sample in range(sample_count):
                coordinates[index * net.tile_samples + sample] = (
                    segments[sample] + fractions[sample])


cdef void interpolate_tile(
    const Net* net, TileRow* inputs, TileRow* coordinates, Py_ssize_t sample_count
) noexcept nogil:
    """Apply each input's function in place.

    Unless `coordinates` is null, it receives each sample's fractional index among the knots.
    """
    if net.knot_counts == NULL:
        return
    if net.itemsize == 4:
        interpolate_inputs(net, <float*>inputs, <float*>coordinates, sample_count)
    else:
        interpolate_inputs(net, <double*>inputs, <double*>coordinates, sample_count)


cdef void interpolate_row(const Net* net, floating* row) noexcept nogil:
    cdef const floating* positions = <const floating*>net.knot_positions
    cdef const floating* inverse_widths = <const floating*>net.knot_inverse_widths
    cdef Py_ssize_t index, segment
    cdef int local_segment
    cdef floating fraction
    for index in range(net.input_count):
        # A non-finite value must reach the caller's check.
        if net.knot_counts[index] == 0 or not isfinite(row[index]):
            continue
        segment = index * net.knot_stride
        find_segments(positions + segment, net.knot_counts[index], row + index, &local_segment, 1)
        segment += local_segment
        fraction = clip_fraction((row[index] - positions[segment]) * inverse_widths[segment])
        row[index] = interpolate(<const floating*>net.knot_values + segment, fraction)


cdef void interpolate_rows(const Net* net, char* rows, Py_ssize_t row_count) noexcept nogil:
    """Apply each input's function in place to contiguous rows."""
    cdef Py_ssize_t row
    if net.knot_counts == NULL:
        return
    for row in range(row_count):
        if net.itemsize == 4:
            interpolate_row(net, <float*>rows + row * net.input_count)
        else:
            interpolate_row(net, <double*>rows + row * net.input_count)


cdef void scatter_deltas(
    floating* gradient, const floating* coordinates, const floating* deltas, Py_ssize_t sample_count
) noexcept nogil:
    cdef Py_ssize_t sample
    cdef int knot
    cdef floating upper_part
    for sample in range(sample_count):
        knot = <int>coordinates[sample]
        upper_part = deltas[sample] * (coordinates[sample] - knot)
        gradient[knot] += deltas[sample] - upper_part
        # At the last knot this adds 0 to the padding.
        gradient[knot + 1] += upper_part


cdef void add_knot_gradient(
    const Net* net, char* gradient, const TileRow* coordinates, const TileRow* deltas,
    Py_ssize_t sample_count,
) noexcept nogil:
    """Add one tile's gradient for the values of one function, given the deltas of its result."""
    if net.itemsize == 4:
        scatter_deltas(
            <float*>gradient, <const float*>coordinates, <const float*>deltas, sample_count)
    else:
        scatter_deltas(
            <double*>gradient, <const double*>coordinates, <const double*>deltas, sample_count)


cdef void sum_centered_suffixes(floating* gradient, Py_ssize_t knot_count) noexcept nogil:
    cdef floating suffix_sum = 0
    cdef int knot
    for knot in range(<int>knot_count - 1, -1, -1):
        suffix_sum += gradient[knot]
        gradient[knot] = suffix_sum
    cdef floating mean = suffix_sum / knot_count
    for knot in range(<int>knot_count):
        gradient[knot] -= (<int>knot_count - knot) * mean
    gradient[0] = 0


cdef void convert_to_increment_gradient(
    const Net* net, char* gradient, Py_ssize_t knot_count
) noexcept nogil:
    """Backpropagate the gradient of a function's values through `accumulate_increments`."""
    if net.itemsize == 4:
        sum_centered_suffixes(<float*>gradient, knot_count)
    else:
        sum_centered_suffixes(<double*>gradient, knot_count)


cdef void sum_prefixes(
    floating* values, const floating* increments, Py_ssize_t knot_count
) noexcept nogil:
    cdef floating prefix_sum = 0
    cdef floating shift = 0
    cdef Py_ssize_t knot
    for knot in range(knot_count):
        prefix_sum += increments[knot]
        shift += values[knot] - prefix_sum
        values[knot] = prefix_sum
    shift /= knot_count
    for knot in range(knot_count):
        values[knot] += shift


cdef void accumulate_increments(
    const Net* net, char* values, const char* increments, Py_ssize_t knot_count
) noexcept nogil:
    """Set a function's values to the cumulative sums of `increments`, preserving their mean."""
    if net.itemsize == 4:
        sum_prefixes(<float*>values, <const float*>increments, knot_count)
    else:
        sum_prefixes(<double*>values, <const double*>increments, knot_count)
