/* Kernels that rely on the derivative of a ReLU unit being 0 or 1. */

enum {
    SUBSET_COUNT = 1 << UNITS_PER_CODE,
    ENTRY_BYTES = LOOKUP_VECTORS * VECTOR_BYTES,
    /* The tables that are in use at one time must fit in the L1 cache. */
    MAX_TABLE_BYTES = 16384,
    MAX_TABLES = MAX_TABLE_BYTES / (SUBSET_COUNT * ENTRY_BYTES),
    LOOKUP_SAMPLES = 2, /* accumulated at one time */
};

/* A code is the byte offset of a subset's entry in its lookup table. */
static void encode_active_units(void *codes, const void *derivatives, ptrdiff_t unit_count) {
    for (ptrdiff_t first_unit = 0; first_unit < unit_count; first_unit += UNITS_PER_CODE) {
        UNROLL for (ptrdiff_t sample = 0; sample < TILE_SAMPLES; sample += LANES) {
            mask code = {0};
            UNROLL for (int bit = 0; bit < UNITS_PER_CODE; bit++) {
                if (first_unit + bit >= unit_count) {
                    break;
                }
                const vec derivative =
                    load((const real *)derivatives + (first_unit + bit) * TILE_SAMPLES + sample);
                code |= (derivative > 0) & (ENTRY_BYTES << bit);
            }
            memcpy((lane_int *)codes + first_unit / UNITS_PER_CODE * TILE_SAMPLES + sample, &code,
                   sizeof code);
        }
    }
}

typedef vec LookupTable[SUBSET_COUNT][LOOKUP_VECTORS];

/* Tabulate the sum of a[k] * b[k] over each non-empty subset of the units from `first_unit` on. */
INLINE void fill_lookup_table(LookupTable table, const MatrixProduct *product, ptrdiff_t first_unit,
                              const int vector_count) {
    real a_values[UNITS_PER_CODE];
    const real *b_rows[UNITS_PER_CODE];
    UNROLL for (int bit = 0; bit < UNITS_PER_CODE; bit++) {
        const ptrdiff_t k = first_unit + bit < product->depth ? first_unit + bit : first_unit;
        a_values[bit] = ((const real *)product->a)[k];
        b_rows[bit] = (const real *)product->b + k * product->b_stride;
    }
    UNROLL for (int v = 0; v < vector_count; v++) {
        vec sums[SUBSET_COUNT] = {0};
        UNROLL for (int bit = 0; bit < UNITS_PER_CODE; bit++) {
            const vec term = a_values[bit] * load(b_rows[bit] + v * LANES);
            UNROLL for (int lower_bits = 0; lower_bits < 1 << bit; lower_bits++) {
                const int subset = (1 << bit) + lower_bits;
                sums[subset] = lower_bits ? sums[lower_bits] + term : term;
                table[subset][v] = sums[subset];
            }
        }
    }
}

/* Add each sample's entry of each table to `c`. With `overwrite`, start from zero. */
INLINE void add_table_entries(const MatrixProduct *product, LookupTable *tables,
                              const lane_int *codes, int table_count, const int overwrite,
                              const int vector_count) {
    const int row_count = LOOKUP_SAMPLES;
    real *c = product->c;
    for (ptrdiff_t remaining_rows = product->row_count; remaining_rows > 0;
         remaining_rows -= row_count, codes += row_count) {
        vec sums[LOOKUP_SAMPLES][LOOKUP_VECTORS];
        FOR_EACH_ACCUMULATOR {
            sums[r][v] = overwrite ? broadcast(0) : load(c + (r * LOOKUP_VECTORS + v) * LANES);
        }
        UNROLL for (int table = 0; table < MAX_TABLES; table++) {
            if (table >= table_count) {
                break;
            }
            FOR_EACH_ACCUMULATOR {
                const char *entry = (const char *)tables[table] + codes[table * TILE_SAMPLES + r];
                sums[r][v] += ((const vec *)entry)[v];
                KEEP_IN_REGISTER(sums[r][v]);
            }
        }
        FOR_EACH_ACCUMULATOR {
            store(c + (r * LOOKUP_VECTORS + v) * LANES, sums[r][v]);
        }
        c += row_count * LOOKUP_VECTORS * LANES;
    }
}

/* Multiply by the method of the Four Russians (Arlazarov, Dinic, Kronrod and Faradzev, 1970). */
INLINE void multiply_vectors_by_lookup(const MatrixProduct *restrict product, const lane_int *codes,
                                       const int vector_count) {
    LookupTable tables[MAX_TABLES] __attribute__((aligned(CACHE_LINE_BYTES)));
    const ptrdiff_t code_count = (product->depth + UNITS_PER_CODE - 1) / UNITS_PER_CODE;
    for (int table = 0; table < MAX_TABLES; table++) {
        UNROLL for (int v = 0; v < vector_count; v++) {
            tables[table][0][v] = broadcast(0);
        }
    }
    for (ptrdiff_t first_code = 0; first_code < code_count;
         first_code += MAX_TABLES, codes += MAX_TABLES * TILE_SAMPLES) {
        const int table_count =
            code_count - first_code < MAX_TABLES ? code_count - first_code : MAX_TABLES;
        for (int table = 0; table < table_count; table++) {
            fill_lookup_table(tables[table], product, (first_code + table) * UNITS_PER_CODE,
                              vector_count);
        }
        /* A constant count specializes the inlined loop. */
        if (table_count == MAX_TABLES) {
            add_table_entries(product, tables, codes, MAX_TABLES, first_code == 0, vector_count);
        } else {
            add_table_entries(product, tables, codes, table_count, first_code == 0, vector_count);
        }
    }
}

static void multiply_by_lookup(const MatrixProduct *product, const void *codes) {
    switch ((product->column_count + LANES - 1) / LANES) {
    case 1:
        multiply_vectors_by_lookup(product, codes, 1);
        break;
    case 2:
        multiply_vectors_by_lookup(product, codes, 2);
        break;
    case 3:
        multiply_vectors_by_lookup(product, codes, 3);
        break;
    default:
        multiply_vectors_by_lookup(product, codes, LOOKUP_VECTORS);
    }
}

enum { BITSET_VECTORS = sizeof(ActivityBitset) / VECTOR_BYTES };

/* The bits are only counted, so their order is arbitrary if it is the same for all units. */
static void record_activity(ActivityBitset *bitsets, const void *derivatives, ptrdiff_t unit_count,
                            ptrdiff_t sample_count) {
    const real *source = derivatives;
    mask sample_masks[TILE_ROW_VECTORS];
    for (int v = 0; v < TILE_ROW_VECTORS; v++) {
        sample_masks[v] = make_prefix_mask(sample_count - v * LANES);
    }
    for (ptrdiff_t unit = 0; unit < unit_count; unit++, source += TILE_SAMPLES) {
        uint_vec words[BITSET_VECTORS];
        memcpy(words, bitsets + unit, sizeof words);
        UNROLL for (int v = 0; v < TILE_ROW_VECTORS; v++) {
            uint_vec *word = words + v % BITSET_VECTORS;
            /* A true lane is -1, so this shifts the word left and sets its lowest bit. */
            *word += *word - (uint_vec)((load(source + v * LANES) > 0) & sample_masks[v]);
        }
        memcpy(bitsets + unit, words, sizeof words);
    }
}

static void add_pair_counts(double *counts, const ActivityBitset *bitsets, ptrdiff_t unit_count) {
    for (ptrdiff_t row = 0; row < unit_count; row++) {
        const ActivityBitset row_bits = bitsets[row];
        for (ptrdiff_t column = 0; column <= row; column++) {
            int count = 0;
            UNROLL for (size_t word = 0; word < sizeof row_bits / sizeof *row_bits.words; word++) {
                count += __builtin_popcountll(row_bits.words[word] & bitsets[column].words[word]);
            }
            *counts++ += count;
        }
    }
}
