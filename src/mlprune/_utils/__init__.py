"""General utilities, which depend on no other package of mlprune."""

from typing import TYPE_CHECKING

from mlprune._utils._forks import is_forked_child
from mlprune._utils._lazy import export_lazily

if TYPE_CHECKING:
    from mlprune._utils._atomic import atomic_write
    from mlprune._utils._diagnostics import (
        Diagnostic,
        DiagnosticWarning,
        create_diagnostic,
        emit_warning,
        format_message,
        format_messages,
        suppress_warnings,
    )
    from mlprune._utils._display import (
        MAX_DISPLAY_ROWS,
        Tabular,
        format_cell,
        format_html_table,
        format_text_table,
        format_truncated_list,
        format_with_standard_error,
    )
    from mlprune._utils._options import (
        ClassWeightOptions,
        ColumnKey,
        ConnectionWeightMethod,
        LossName,
        LossOptions,
        OutputKind,
        PruningMethod,
        PruningOptions,
        SplittingOptions,
        StoppingOptions,
        Task,
        TrainingOptions,
        document_options,
    )
    from mlprune._utils._progress import (
        is_progress_enabled,
        show_progress,
        show_progress_if,
        track_progress,
    )
    from mlprune._utils._serialization import (
        CORRUPTION_ERRORS,
        RecordAdapter,
        RecordFormat,
        deserialize_value,
        serialize_value,
    )
    from mlprune._utils._thread_pool import ThreadPool
    from mlprune._utils._threads import check_interrupt, limit_blas_threads, set_interrupt_event
    from mlprune._utils._validation import (
        MAX_CATEGORIES,
        MAX_COLUMNS,
        MAX_FILE_BYTES,
        MAX_LAYER_WIDTH,
        MAX_LAYERS,
        MAX_PARAMETERS,
        MAX_SECOND_DERIVATIVES,
        MAX_SQUARE_MATRIX_SIZE,
        check_choice,
        check_limit,
        check_number,
    )
else:
    export_lazily(globals())
