"""Access to tabular data as typed chunks: arrays, data frames, files, iterables and Dask."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.data._arrays import (
        BadValueError,
        TableLike,
        as_frame,
        as_numpy,
        fill_masked_with_nan,
        get_column_names,
        is_float_matrix,
        is_frame,
        raise_non_finite_error,
        require_finite,
        to_skl2onnx_name,
    )
    from mlprune.data._blocks import concatenate_blocks, map_blocks
    from mlprune.data._categories import (
        BOOLEAN_VALUES,
        MISSING_MARKERS,
        CategoryMatcher,
        fold_characters,
        is_missing,
        normalize_text,
        to_level_name,
    )
    from mlprune.data._chunks import (
        Chunk,
        is_dask_collection,
        locate_cell_errors,
        prefetch_items,
        split_target,
        take_rows,
    )
    from mlprune.data._conversion import convert_numbers
    from mlprune.data._memory_maps import iter_row_blocks, open_npy_table, release_pages
    from mlprune.data._missing_codes import (
        MissingCode,
        detect_missing_codes,
        find_candidate_codes,
        is_consistent_with_target_trend,
        parse_missing_markers,
    )
    from mlprune.data._paths import (
        PARQUET_SUFFIXES,
        expand_paths,
        expand_user_paths,
        get_suffix,
        is_path_or_paths,
        parse_hive_partition,
    )
    from mlprune.data._sampling import sample_by_weight, take_spaced_rows
    from mlprune.data._schema import (
        CATEGORICAL,
        DATE,
        DURATION,
        NUMBER,
        NUMERIC,
        TEXT,
        TIME_OF_DAY,
        TIMESTAMP,
        UTC,
        ColumnSchema,
        ExpectedSchemas,
        TableSchema,
    )
    from mlprune.data._sources import (
        is_files_instance,
        is_stream,
        open_source,
        read_chunks,
        resolve_target_names,
    )
    from mlprune.data._streams import (
        locate_row_in_files,
        map_rows,
        reduce_labelled_rows,
        reduce_rows,
        sample_rows,
        visit_labelled_chunks,
    )
    from mlprune.data._table import Table, format_names, take_cells
    from mlprune.data._targets import (
        compute_cell_weights,
        compute_labelled_mask,
        factorize_labels,
        find_classes,
        to_numeric_targets,
        to_target_table,
        validate_sample_weight,
    )
else:
    export_lazily(globals())
