"""The severity and the message template of every diagnostic code.

Codes and the names of their values are stored in saved files and in result.json, so they never
change. The wording may. docs/diagnostics.md lists every code.
"""

from dataclasses import dataclass
from typing import Literal

type Severity = Literal["info", "warning"]


@dataclass(frozen=True)
class MessageTemplate:
    """The severity of one code, and how its values are displayed.

    Attributes
    ----------
    text : a `str.format` template over the values. `{option:NAME}` is a parameter's name, which
        the command line shows as a flag. `{reason_code}` is replaced by the message of that code.
    severity : the severity of every record that is created with this code.
    item_format : the template for each item of a value that is a list.
    max_item_count : the number of items that are shown, or None for all of them.
    """

    text: str
    severity: Severity = "info"
    item_format: str = "{}"
    max_item_count: int | None = None


_FILE_TEMPLATES = {
    "title_rows_skipped": MessageTemplate(
        "Skipped {row_count} row(s) above the table in {path}, starting with {title!r}."
    ),
    "units_row_skipped": MessageTemplate(
        "Skipped a row of measurement units below the header in {path}."
    ),
    "totals_row_skipped": MessageTemplate("Skipped a row of totals at the end of {path}."),
    "repeated_header_skipped": MessageTemplate(
        "Skipped each repetition of the header among the rows of {path}."
    ),
    "row_labels_inferred": MessageTemplate(
        "The header of {path} has one name too few, so the first field is read as row labels."
    ),
    "no_header": MessageTemplate(
        "{path} has no header, so its columns are named {columns}.", max_item_count=3
    ),
    "first_sheet_read": MessageTemplate(
        "Read only the first sheet of {path}, {sheet!r}. Its other sheets are {other_sheets}.",
        item_format="{!r}",
    ),
    "file_notes_omitted": MessageTemplate(
        "{note_count:,} more note(s) on the layout of the files are omitted."
    ),
    "ambiguous_date_order": MessageTemplate(
        "The dates in column {column!r} could have the day or the month first. "
        "They are parsed with the {first_field} first."
    ),
    "missing_code_inferred": MessageTemplate(
        "The value {value:g} repeats far outside the range of the other values, so it is read as "
        "missing in {column_count} column(s). To override this, list the missing-value codes in "
        "{option:missing}."
    ),
    "missing_cells": MessageTemplate(
        "{cell_count:,} cell(s) are empty or marked as missing: {columns}.",
        item_format="{0[column]} ({0[cell_count]:,})",
        max_item_count=8,
    ),
    "text_read_as_missing": MessageTemplate(
        "In text columns, the missing cells include {markers}. If such a marker is a real "
        "category, list it in {option:not_missing}.",
        item_format="{0[marker]!r} {0[cell_count]:,} times in {0[column]}",
        max_item_count=5,
    ),
}

_PREPARATION_TEMPLATES = {
    "zero_weight_rows": MessageTemplate(
        "Skipped {row_count:,} of the {total_row_count:,} rows in the {scope}, because their "
        "weight is 0."
    ),
    "missing_target_rows": MessageTemplate(
        "Skipped {row_count:,} of the {total_row_count:,} rows in the {scope}, because their "
        "target is missing."
    ),
    "target_outliers_removed": MessageTemplate(
        "Removed {row_count} row(s) whose targets are extreme outliers that no column explains: "
        "{outliers}.",
        item_format="{0[value]:g} at row index {0[row_index]}",
        max_item_count=5,
    ),
    "grouped_by_identifier": MessageTemplate(
        "The identifier {column} has repeated values, so rows that share one are never split "
        "between training and validation, and the errors are those for unseen identifiers. To use "
        "it as an input, list it in {option:always_keep}."
    ),
    "split_by_date": MessageTemplate(
        "The column {column} holds dates, so contiguous blocks of time are held out instead of "
        "a random split."
    ),
    "split_by_autocorrelation": MessageTemplate(
        "The errors of adjacent rows are correlated, so contiguous blocks of rows are held out "
        "instead of a random split."
    ),
    "column_not_used": MessageTemplate("The column {column!r} is {reason_code}."),
    "column_not_tested": MessageTemplate(
        "The column {column!r} is not tested, because it is {reason_code}."
    ),
}

_TASK_TEMPLATES = {
    "task_inferred": MessageTemplate(
        "The model does not state its task, so {task} was assumed. To override this, set "
        "{option:task}."
    ),
    "class_order_assumed": MessageTemplate(
        "The model's outputs were assumed to correspond to the class labels in sorted order."
    ),
    "text_target": MessageTemplate("The task is {task}, because {targets} holds text."),
    "binary_target": MessageTemplate(
        "The task is {task}, because {targets} holds two distinct values."
    ),
    "multilabel_targets": MessageTemplate(
        "The task is {task}, because the targets {targets} hold only 0 and 1.", max_item_count=5
    ),
    "numeric_targets": MessageTemplate(
        "The task is {task}, because the values of {targets} are numeric.", max_item_count=5
    ),
    "count_target": MessageTemplate(
        "The task is {task}, because {targets} holds integers from {minimum:g} to {maximum:g} "
        "whose frequencies decay as those of counts do. To override this, set {option:task} to "
        "classification."
    ),
    "poisson_loss_suggested": MessageTemplate(
        "The values of {targets} look like counts. With {option:loss} poisson, predictions are "
        "never negative, and {option:exposure} can name a column of durations."
    ),
    "class_index_target": MessageTemplate(
        "The task is {task}, because {targets} holds every integer from {minimum:g} to "
        "{maximum:g}, as class indices do. To override this, set {option:task} to regression."
    ),
    "integer_target": MessageTemplate(
        "The task is {task}, because {targets} holds integers from {minimum:g} to {maximum:g} "
        "that are not consecutive class indices starting at 0 or 1. To override this, set "
        "{option:task} to classification."
    ),
}

_PRUNING_TEMPLATES = {
    "distribution_shift": MessageTemplate(
        "The test error, {test_error:.3g}, is far above the validation error that guided the "
        "search, {validation_error:.3g}. The test rows differ from the others, as after a "
        "distribution shift, and new rows may too. Rely on the test error, and treat the selection "
        "of columns with caution.",
        severity="warning",
    ),
    "no_signal": MessageTemplate(
        "No column predicts the target better than a constant does on held-out rows. On these "
        "data, the target cannot be distinguished from noise.",
        severity="warning",
    ),
    "target_leakage": MessageTemplate(
        "The column {column} alone determines the target, which suggests target leakage. Exclude "
        "it if it is derived from the target or is unknown at prediction time.",
        severity="warning",
    ),
    "selection_bias": MessageTemplate(
        "There are many columns for the number of rows, so the errors on the rows that selected "
        "them may be optimistic. For an unbiased estimate, set {option:test_fraction}.",
        severity="warning",
    ),
    "error_goal_not_reached": MessageTemplate(
        "No network reached the {option:error_goal} of {error_goal:g}.", severity="warning"
    ),
    "rows_memorized": MessageTemplate(
        "The model's error on these rows is below the validation error of new networks trained "
        "on them. It was assumed to have memorized their noise, and that error is optimistic. The "
        "result was trained from scratch. If the model was trained on many more rows than these, "
        "pass {option:validation_data}.",
        severity="warning",
    ),
    "teacher_error_optimistic": MessageTemplate(
        "If the teacher was trained on these rows, its error on them is optimistic, and so is the "
        "student's to a lesser degree. For a fair comparison, pass other rows as "
        "{option:validation_data}.",
        severity="warning",
    ),
    "gap_cut_reverted": MessageTemplate(
        "Cutting at the largest gap would keep {column_count} column(s), but it raises the error "
        "too much, so the cut was reverted.",
        severity="warning",
    ),
    "linear_model_sufficient": MessageTemplate(
        "A linear model on all the columns is at least as accurate as the network."
    ),
    "class_weights_inferred": MessageTemplate(
        "The model's probabilities imply class weights that differ by a factor of "
        "{weight_ratio:.2g}. They were preserved, and the errors are weighted by them."
    ),
    "larger_network_kept": MessageTemplate(
        "The network selected on a sample exceeded the tolerance on all the rows, so a larger one "
        "was kept."
    ),
    "initial_weight_range": MessageTemplate(
        "The best range for the initial weights was ±{scale:g} / sqrt(fan-in)."
    ),
}

# Each message starts with the `Verdict.reason` that it explains.
_COLUMN_TEMPLATES = {
    "kept": MessageTemplate("kept"),
    "exposure_column": MessageTemplate("kept: it is the exposure, which multiplies the rate"),
    "constant": MessageTemplate("constant"),
    "carried": MessageTemplate("carried by {carriers} (redundant, R² {r_squared:.3f})"),
    "no_effect": MessageTemplate("no effect detected, given the kept columns"),
    "small_effect": MessageTemplate("small effect, within the tolerance"),
    "over_budget": MessageTemplate("over budget: useful, but less so than the kept columns"),
    "datetime_column": MessageTemplate(
        "not used: it is a date or time, and future values lie outside the training range"
    ),
    "unstable_trend": MessageTemplate(
        "not used: its trend explains {r_squared:.0%} of the residual variance, but does not "
        "predict later rows"
    ),
    "numeric_date_column": MessageTemplate(
        "not used: it holds dates as numbers, and future values lie outside the training range"
    ),
    "unique_text_column": MessageTemplate(
        "not used: it is an identifier, with a distinct value in nearly every row"
    ),
    "named_identifier_column": MessageTemplate(
        "not used: it is named as an identifier, and its values rarely repeat"
    ),
    "row_number_column": MessageTemplate("not used: it is a row number"),
    "group_identifier_column": MessageTemplate(
        "not used: it is an identifier that groups the rows"
    ),
    "group_by_column": MessageTemplate("not used: it groups the rows"),
    "order_by_column": MessageTemplate("not used: it orders the rows"),
    "sample_weight_column": MessageTemplate("not used: it holds the sample weights"),
    "not_model_input": MessageTemplate("not used: it is not an input of the model"),
    "ignored_column": MessageTemplate("not used: it is listed in --ignore"),
    "unlisted_column": MessageTemplate("not used: it is not listed in --inputs"),
    "excluded_by_caller": MessageTemplate("not used: {text}"),
}

_PREDICTION_TEMPLATES = {
    "out_of_range_rows": MessageTemplate(
        "{row_count} row(s) lie far outside the training range of {columns}, the first at index "
        "{first_row_index}; their predictions are unreliable. outside_range(X) lists them.",
        severity="warning",
        item_format="{!r}",
        max_item_count=5,
    ),
    "unseen_level_rows": MessageTemplate(
        "{row_count} row(s) have a level that was not learned in {columns}, the first at index "
        "{first_row_index}; their predictions are unreliable.",
        severity="warning",
        item_format="{!r}",
        max_item_count=5,
    ),
    "out_of_range_file_rows": MessageTemplate(
        "{row_count:,} of {total_row_count:,} rows lie far outside the training range of "
        "{columns}, so their predictions are unreliable. The first is data row "
        "{first_row_number:,} of {path}.",
        severity="warning",
        max_item_count=5,
    ),
    "unseen_level_file_rows": MessageTemplate(
        "{row_count:,} of {total_row_count:,} rows have a level that was not learned in "
        "{columns}, so their predictions are unreliable. The first is data row "
        "{first_row_number:,} of {path}.",
        severity="warning",
        max_item_count=5,
    ),
    "column_drift": MessageTemplate(
        "The column {name} has drifted: it {condition} in {fraction:.1%} of the rows, against "
        "{training_fraction:.1%} in training.",
        severity="warning",
    ),
    "prediction_drift": MessageTemplate(
        "The predictions have drifted: the predicted {name} {condition} in {fraction:.1%} of the "
        "rows, against {training_fraction:.1%} in training.",
        severity="warning",
    ),
    "key_formula_escaped": MessageTemplate(
        "The column {column} has values that a spreadsheet would run as formulas, so they were "
        "prefixed with an apostrophe. Parquet output leaves them unchanged.",
        severity="warning",
    ),
    "unscored_rows": MessageTemplate(
        "{row_count:,} of {total_row_count:,} rows were skipped, because they have no target, no "
        "weight, or no prediction from one of the models."
    ),
    "empty_file_rows": MessageTemplate(
        "{row_count:,} of {total_row_count:,} rows have no prediction, because every column that "
        "the model uses is missing. The first is data row {first_row_number:,} of {path}."
    ),
}

# Each message explains why `prune_module` does not prune a dense layer.
_LAYER_TEMPLATES = {
    "shared_weight": MessageTemplate(
        "its weight is also used elsewhere, such as in a tied embedding"
    ),
    "output_layer": MessageTemplate("its units are the module's outputs"),
    "residual_connection": MessageTemplate(
        "its units are added to other values, as in a residual connection"
    ),
    "split_into_heads": MessageTemplate("its units are split into heads"),
    "indexed_units": MessageTemplate("individual units are selected by index"),
    "unsupported_operation": MessageTemplate(
        "its units are inputs to {operation}, which cannot be pruned"
    ),
    "partially_coupled_units": MessageTemplate(
        "its units are coupled to only some units of another layer"
    ),
    "single_unit": MessageTemplate("it has one unit"),
    "too_many_units": MessageTemplate("it has more than {max_unit_count:,} units"),
    "no_consumer": MessageTemplate("no dense layer reads its units"),
    "irregular_consumer": MessageTemplate(
        "a layer reads only some of its units, or reads them more than once"
    ),
    "mixed_consumer_inputs": MessageTemplate(
        "the layer that reads its units also reads other values"
    ),
    "recurrent_weight": MessageTemplate("the same weight both produces and reads its units"),
    "shared_normalization": MessageTemplate("its units are normalized together with other values"),
    "computed_weight": MessageTemplate(
        "its weight is computed, such as by a parametrization or a mask"
    ),
    "attention_layer": MessageTemplate(
        "it is part of nn.MultiheadAttention, whose sizes are fixed"
    ),
    "layer_not_run": MessageTemplate("the first batch does not run it as a dense layer"),
    "hard_coded_width": MessageTemplate("its width is hard-coded in the forward pass"),
    "no_config_field": MessageTemplate("no field of the model's config sets its width alone"),
    "shared_config_field": MessageTemplate(
        "it shares its width in the config with a layer that is not pruned"
    ),
    "training_mode_consumer": MessageTemplate(
        "in training mode, a layer or an operation needs all of its units"
    ),
    "excluded_layer": MessageTemplate("it, or a layer that reads its units, is in exclude"),
    "too_few_layer_rows": MessageTemplate("it has more units than its {row_count:,} rows"),
    "no_gradient": MessageTemplate("no gradient reaches it from the preserved outputs"),
}

_OTHER_TEMPLATES = {
    "single_row": MessageTemplate(
        "Importance is undefined for a single row, which has no variance. To explain its output, "
        "use {option:attributions} with other rows as {option:background}."
    ),
    "different_step": MessageTemplate(
        "This estimator uses step {step} of the path. The report describes step {chosen_step}, "
        "which the search selected."
    ),
    "no_openmp": MessageTemplate("This build has no OpenMP, so it runs on one thread."),
    "no_target": MessageTemplate(
        "Without --target, the errors measure the change from the source model's outputs."
    ),
    "no_validation_data": MessageTemplate(
        "If the model was trained on these rows, pass new rows in --validation for a more "
        "reliable evaluation."
    ),
    "logits_converted": MessageTemplate(
        "The pruned model returns probabilities, whereas the source model returned logits."
    ),
    "python_warning": MessageTemplate("{text}", severity="warning"),
    "saved_text": MessageTemplate("{text}"),
}

TEMPLATES = {
    **_FILE_TEMPLATES,
    **_PREPARATION_TEMPLATES,
    **_TASK_TEMPLATES,
    **_PRUNING_TEMPLATES,
    **_COLUMN_TEMPLATES,
    **_PREDICTION_TEMPLATES,
    **_LAYER_TEMPLATES,
    **_OTHER_TEMPLATES,
}
