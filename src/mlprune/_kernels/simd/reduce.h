/* Reductions over samples. LANES nodes are reduced together, with one result in each lane. */

/* Shuffle rules for one level of a butterfly reduction of two vectors. Each result combines two
 * lanes that are `distance` apart. It comes from the first vector where that bit of its lane index
 * is clear, and from the second where it is set. */
#define SAME_LANE(lane, distance) (lane & distance ? lane + LANES : lane)
#define PARTNER_LANE(lane, distance) ((lane ^ distance) % LANES + (lane & distance ? LANES : 0))
#define REDUCE_LEVEL(distance)                                                              \
    UNROLL for (int i = 0; i + distance < LANES; i += 2 * distance) {                       \
        const vec same = SHUFFLE_BY_RULE(x[i], x[i + distance], SAME_LANE, distance);       \
        const vec partner = SHUFFLE_BY_RULE(x[i], x[i + distance], PARTNER_LANE, distance); \
        x[i] = use_maximum ? vector_max(same, partner) : same + partner;                    \
    }

/* Return a vector whose lane i is the sum or the maximum of the lanes of x[i]. Overwrites `x`. */
INLINE vec reduce_vectors(vec x[LANES], const int use_maximum) {
    REDUCE_LEVEL(1)
    REDUCE_LEVEL(2)
    REDUCE_LEVEL(4)
    REDUCE_LEVEL(8)
    return x[0];
}

/* Update the summaries of at most LANES nodes. */
INLINE void update_summary_block(const real *values, ptrdiff_t node_count, ptrdiff_t sample_count,
                                 const int use_magnitudes, const double *shifts, double *summaries,
                                 ptrdiff_t statistic_stride) {
    const ptrdiff_t tail_start = sample_count / LANES * LANES;
    const mask tail_mask = make_prefix_mask(sample_count - tail_start);
    vec sums[LANES];
    vec squares[LANES];
    vec minima_or_abs_sums[LANES];
    vec maxima[LANES];
    for (ptrdiff_t node = node_count; node < LANES; node++) {
        const vec zero = broadcast(0);
        maxima[node] = zero;
        minima_or_abs_sums[node] = zero;
        squares[node] = zero;
        sums[node] = zero;
    }

    /* Two nodes at a time hide the latency of the additions. An odd last node pairs with itself. */
    for (ptrdiff_t first_node = 0; first_node < node_count; first_node += 2) {
        const ptrdiff_t pair_offset = first_node + 1 < node_count ? 1 : 0;
        const ptrdiff_t nodes[2] = {first_node, first_node + pair_offset};
        vec shift[2];
        vec sum[2];
        vec square[2];
        vec min_or_abs_sum[2];
        vec maximum[2];
        UNROLL for (ptrdiff_t sample = 0; sample < TILE_SAMPLES; sample += LANES) {
            if (sample && sample >= sample_count) {
                break;
            }
            UNROLL for (int i = 0; i < 2; i++) {
                const real *row = values + nodes[i] * TILE_SAMPLES;
                if (!sample) {
                    shift[i] = broadcast(shifts[nodes[i]]);
                }
                vec x = load(row + sample);
                vec centered = x - shift[i];
                if (sample >= tail_start) {
                    x = select_lanes(tail_mask, x, broadcast(use_magnitudes ? 0 : *row));
                    centered = apply_mask(tail_mask, centered);
                }
                if (use_magnitudes) {
                    x = vector_abs(x);
                }
                sum[i] = sample ? sum[i] + centered : centered;
                square[i] = sample ? square[i] + centered * centered : centered * centered;
                vec updated;
                if (!sample) {
                    updated = x;
                } else if (use_magnitudes) {
                    updated = min_or_abs_sum[i] + x;
                } else {
                    updated = vector_min(min_or_abs_sum[i], x);
                }
                min_or_abs_sum[i] = updated;
                maximum[i] = sample ? vector_max(maximum[i], x) : x;
                KEEP_IN_REGISTER(sum[i]);
                KEEP_IN_REGISTER(square[i]);
                KEEP_IN_REGISTER(min_or_abs_sum[i]);
                KEEP_IN_REGISTER(maximum[i]);
            }
        }
        UNROLL for (int i = 0; i < 2; i++) {
            sums[nodes[i]] = sum[i];
            squares[nodes[i]] = square[i];
            maxima[nodes[i]] = maximum[i];
            minima_or_abs_sums[nodes[i]] = use_magnitudes ? min_or_abs_sum[i] : -min_or_abs_sum[i];
        }
    }

#define ACCUMULATE_STATISTIC(statistic, vectors, use_maximum)  \
    accumulate_lanes(summaries + statistic * statistic_stride, \
                     reduce_vectors(vectors, use_maximum), node_count, use_maximum)
    ACCUMULATE_STATISTIC(STATISTIC_SUM, sums, false);
    ACCUMULATE_STATISTIC(STATISTIC_SQUARES, squares, false);
    ACCUMULATE_STATISTIC(STATISTIC_MIN_OR_ABS_SUM, minima_or_abs_sums, !use_magnitudes);
    ACCUMULATE_STATISTIC(STATISTIC_MAX, maxima, true);
}

static void update_summaries(const void *tile, ptrdiff_t node_count, ptrdiff_t sample_count,
                             int use_magnitudes, int reset, double *shifts, double *summaries,
                             ptrdiff_t statistic_stride) {
    const real *values = tile;
    const double initial_maximum = use_magnitudes ? 0 : -__builtin_inf();
    for (ptrdiff_t node = 0; reset && node < node_count; node++) {
        const real *row = values + node * TILE_SAMPLES;
        vec deviations = broadcast(0);
        real total_deviation = 0;
        for (ptrdiff_t sample = 0; sample + LANES <= sample_count; sample += LANES) {
            deviations += load(row + sample) - *row;
        }
        for (int lane = 0; lane < LANES; lane++) {
            total_deviation += deviations[lane];
        }
        /* The shift is near the mean, and exact for a constant node. */
        shifts[node] = *row + total_deviation / (real)sample_count;
        summaries[STATISTIC_SQUARES * statistic_stride + node] = 0;
        summaries[STATISTIC_SUM * statistic_stride + node] = 0;
        summaries[STATISTIC_MAX * statistic_stride + node] = initial_maximum;
        summaries[STATISTIC_MIN_OR_ABS_SUM * statistic_stride + node] = initial_maximum;
    }

/* Constant arguments specialize the inlined loop. */
#define UPDATE_BLOCK(node_count, sample_count, use_magnitudes)                                   \
    update_summary_block(values + node * TILE_SAMPLES, node_count, sample_count, use_magnitudes, \
                         shifts + node, summaries + node, statistic_stride)
    for (ptrdiff_t node = 0; node < node_count; node += LANES) {
        const ptrdiff_t remaining_nodes = node_count - node;
        if (sample_count < TILE_SAMPLES) {
            UPDATE_BLOCK(remaining_nodes < LANES ? remaining_nodes : LANES, sample_count,
                         use_magnitudes);
        } else if (remaining_nodes < LANES && use_magnitudes) {
            UPDATE_BLOCK(remaining_nodes, TILE_SAMPLES, 1);
        } else if (remaining_nodes < LANES) {
            UPDATE_BLOCK(remaining_nodes, TILE_SAMPLES, 0);
        } else if (use_magnitudes) {
            UPDATE_BLOCK(LANES, TILE_SAMPLES, 1);
        } else {
            UPDATE_BLOCK(LANES, TILE_SAMPLES, 0);
        }
    }
}

INLINE void accumulate_dot_products(real *target, ptrdiff_t target_stride, const real *factors,
                                    const real *nodes, ptrdiff_t node_count, ptrdiff_t sample_count,
                                    int overwrite) {
    const ptrdiff_t tail_start = sample_count / LANES * LANES;
    const mask tail_mask = make_prefix_mask(sample_count - tail_start);
    for (ptrdiff_t first_node = 0; first_node < node_count;
         first_node += LANES, target += LANES * target_stride) {
        const ptrdiff_t block_size =
            node_count - first_node < LANES ? node_count - first_node : LANES;
        vec sums[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++) {
            sums[lane] = broadcast(0);
        }
        for (ptrdiff_t sample = 0; sample < sample_count; sample += LANES) {
            const vec factor = load(factors + sample);
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                const ptrdiff_t node = first_node + (lane < block_size ? lane : 0);
                const vec x = load(nodes + node * TILE_SAMPLES + sample);
                sums[lane] += sample < tail_start ? factor * x : apply_mask(tail_mask, factor * x);
            }
        }
        const vec totals = reduce_vectors(sums, false);
        if (target_stride == 1 && block_size == LANES) {
            store(target, overwrite ? totals : totals + load(target));
            continue;
        }
        for (int lane = 0; lane < block_size; lane++) {
            target[lane * target_stride] =
                overwrite ? totals[lane] : totals[lane] + target[lane * target_stride];
        }
    }
}

static void compute_dot_products(void *target, ptrdiff_t target_stride, const void *factors,
                                 const void *nodes, ptrdiff_t node_count, ptrdiff_t sample_count,
                                 int overwrite) {
    if (sample_count % LANES) {
        accumulate_dot_products(target, target_stride, factors, nodes, node_count, sample_count,
                                overwrite);
    } else {
        /* The rounding changes no value, but lets the compiler remove the masked tail. */
        accumulate_dot_products(target, target_stride, factors, nodes, node_count,
                                sample_count / LANES * LANES, overwrite);
    }
}
