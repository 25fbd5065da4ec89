"""Metadata embedded in an export: a description for readers, and a specification for `as_model`."""

import json
from typing import Any

import numpy as np

from mlprune._utils import CORRUPTION_ERRORS, deserialize_value, serialize_value
from mlprune.encoding import ENCODING_FORMATS
from mlprune.interop.common._knot_table import InputFunction, list_input_functions, pad_knots
from mlprune.model import Model
from mlprune.network import Network


def collect_metadata(model: Model) -> dict[str, Any]:
    """Return the input names, the levels of text columns, the output names and the class labels.

    Every value is JSON-serializable. Names and labels that `model` does not record are None.
    """
    encoding = model.encoding
    return {
        "input_names": encoding.used_column_names if encoding.has_column_names else None,
        "levels": {
            encoding.column_names[column_index]: list(encoding.levels[column_index])
            for column_index in encoding.text_columns
        },
        "output_names": model.network.output_names,
        "class_labels": _serialize_class_labels(model),
    }


def _serialize_class_labels(model: Model) -> list[Any] | None:
    """Return the class labels as JSON-compatible values, or None if `model` records none."""
    labels = model.classes
    if labels is None or not model.targets.is_explicit:
        return None
    if labels.dtype.kind in "mM":
        labels = labels.astype(str)
    return json.loads(json.dumps(labels.tolist(), default=_to_json_scalar))


def _to_json_scalar(label: object) -> object:
    return label.item() if isinstance(label, np.generic) else str(label)


def format_description(model: Model, text_input_note: str) -> list[str]:
    """Return ASCII lines that document the inputs and outputs of an export.

    `text_input_note` explains how to pass a level. It is appended if `model` has text columns.
    """
    metadata = collect_metadata(model)
    encoding = model.encoding

    lines = [f"{len(encoding.used_columns)} input(s), unscaled:"]
    columns = zip(encoding.used_columns, encoding.used_column_names, strict=True)
    for input_index, (column_index, name) in enumerate(columns):
        label = json.dumps(name) if encoding.has_column_names else f"column {column_index}"
        lines.append(f"  input[{input_index}]  {label}")
        for level_index, level in enumerate(metadata["levels"].get(name, ())):
            lines.append(f"      {level_index}: {json.dumps(level)}")

    output_labels = _format_output_labels(model, metadata["class_labels"])
    punctuation = ":" if output_labels else "."
    lines.append(f"{model.network.n_outputs} output(s){punctuation}")
    for output_index, label in enumerate(output_labels):
        lines.append(f"  output[{output_index}]  {label}")

    if not encoding.is_identity:
        lines.append("Pass NaN for a missing number. The outputs of an invalid row are NaN.")
    if metadata["levels"]:
        lines.append(text_input_note)
    return lines


def _format_output_labels(model: Model, class_labels: list[Any] | None) -> list[str]:
    """Return a label for each output, or an empty list if there are no names or class labels."""
    network = model.network
    names = network.output_names or model.targets.names or ()
    if not class_labels or (model.targets.is_multilabel and names):
        return [json.dumps(name) for name in names]
    quantity = "logit" if network.activations[-1] == "identity" else "probability"
    # The single output of a binary classifier belongs to the second class.
    return [f"{quantity} of {json.dumps(label)}" for label in class_labels[-network.n_outputs :]]


def serialize_model_spec(model: Model) -> str:
    """Serialize as JSON the parts of `model` that an importer cannot trace.

    Those exclude the layers and the scaling, unless that scaling precedes knots.
    """
    network = model.network
    has_clip_bounds = network.input_low is not None
    spec: list[Any] = [model.encoding, model.targets, network.input_names, has_clip_bounds]
    if network.knot_positions is not None:
        functions = [tuple(function) for function in list_input_functions(network)]
        spec.append([network.input_offset, network.input_scale, functions])
    return json.dumps(serialize_value(spec, ENCODING_FORMATS))


def deserialize_model_spec(spec_json: str, network: Network) -> Model:
    """Rebuild a model from `network` and the result of `serialize_model_spec`."""
    try:
        spec = deserialize_value(json.loads(spec_json), ENCODING_FORMATS)
        encoding, targets, input_names, has_clip_bounds, *knot_spec = spec
        if knot_spec:
            ((input_offset, input_scale, functions),) = knot_spec
            knots = pad_knots([InputFunction(*fields) for fields in functions], network.n_inputs)
            network = network.replace(input_offset=input_offset, input_scale=input_scale, **knots)
        clip_bounds = encoding.clip_bounds if has_clip_bounds else {}
        network = network.replace(input_names=input_names, **clip_bounds)
        return Model(encoding=encoding, network=network, targets=targets)
    except CORRUPTION_ERRORS as error:
        raise ValueError(
            f"The export's metadata is corrupt or does not match its layers: {error}"
        ) from error
