"""The public import functions, which select an importer by the type of the model."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mlprune._utils import Task
from mlprune.data import TableLike
from mlprune.interop.common import is_instance_by_name, require_extra
from mlprune.interop.importers._refusals import format_refusal
from mlprune.model import Model
from mlprune.network import Network

if TYPE_CHECKING:
    from mlprune.interop.importers._verification import SourcePredictor

# These are not unions of the frameworks' classes, because the frameworks are slow to import.
type ModelLike = Any
type ScalerLike = Any


class _Importer(NamedTuple):
    """The functions for one framework. `create_predictor` returns None for mlprune's exports."""

    import_model: Callable[[ModelLike], Model]
    create_predictor: Callable[[ModelLike, Model], SourcePredictor | None]


def as_model(
    model: ModelLike,
    *,
    task: Task = "auto",
    x_scaler: ScalerLike = None,
    y_scaler: ScalerLike = None,
) -> Model:
    """Import a trained model, together with its columns, their encoding and its class labels.

    The result is verified against `model` on probe rows, and `model` is not modified.
    A step that cannot be imported raises a ValueError that names the step.

    Parameters
    ----------
    model
        A :class:`Model`, :class:`Network` or :class:`PruneResult`; a fitted mlprune, scikit-learn
        or skorch estimator or pipeline; a PyTorch module; an ONNX ``ModelProto`` or file.
    task
        With ``auto``, a network without class labels is treated as a classifier if its last
        activation is softmax or logistic.
    x_scaler, y_scaler : fitted scikit-learn transformer or ``(mean, scale)``, optional
        The transformations that were applied to the columns and to the targets before training.

    Returns
    -------
    Model
        A model that takes raw columns, and returns class labels or targets on their original scale.

    Examples
    --------
    >>> logit = mlprune.Network([[[3.0]]], [[0.0]], ["identity"])
    >>> mlprune.as_model(logit, task="classification", x_scaler=(10, 2)).predict([[9], [11]])
    array([0, 1])
    """
    imported_model = _get_native_model(model)
    if imported_model is None:
        imported_model = _select_importer(model).import_model(model)
    if x_scaler is not None or y_scaler is not None:
        from mlprune.interop.importers._from_sklearn import attach_scalers

        imported_model = attach_scalers(imported_model, x_scaler, y_scaler)
    return imported_model.for_task(task)


def from_model(
    model: ModelLike, *, x_scaler: ScalerLike = None, y_scaler: ScalerLike = None
) -> Network:
    """Import a trained model as :func:`as_model` does, and return only its :class:`Network`.

    The network's input is the imported model's ``encode(X)``. A ValueError is raised if the network
    would also accept the raw columns, but silently return different outputs than `model`.
    """
    imported_model = as_model(model, x_scaler=x_scaler, y_scaler=y_scaler)
    encoding = imported_model.encoding
    has_level_values = any(feature.has_level_values for feature in encoding.inputs)
    is_clipping_lost = bool(encoding.clipped_features) and imported_model.network.input_low is None
    has_missing_codes = encoding.numeric_rules.missing_codes.size > 0
    is_converted = _get_native_model(model) is None
    # A network finds the column of a repeated input by its name.
    is_plain_numeric = all(feature.is_plain_numeric for feature in encoding.inputs)
    accepts_columns = encoding.is_one_to_one or (is_plain_numeric and encoding.has_column_names)
    if (
        imported_model.targets.has_decoding
        or (is_converted and accepts_columns and (is_clipping_lost or has_missing_codes))
        or encoding.transformed_features
        or (has_level_values and not encoding.has_column_names)
    ):
        raise ValueError(
            "A Network cannot represent the model's log transform, power transform, clipping, "
            "quantiles, missing-value code or categorical encoding: use as_model."
        )
    return imported_model.network


def class_labels(model: ModelLike) -> np.ndarray | None:
    """Return the class labels in output order, or None if `model` does not store them.

    A model with one logistic output has two labels. Its output is the probability of the second.
    """
    imported_model = as_model(model)
    return imported_model.classes if imported_model.targets.is_explicit else None


def verify_import(source: ModelLike, model: Model, X: TableLike) -> None:
    """Compare `model`, which is ``as_model(source)``, with `source` on a sample of `X`.

    A ValueError names the first sampled row on which they differ, and both outputs. Nothing is
    compared for mlprune's own models and exports, for an iterator, a data loader or a Dask
    collection, or for rows that either model rejects. Only the first chunk of a stream is read.
    """
    if _get_native_model(source) is not None:
        return
    from mlprune.interop.importers._row_verification import read_leading_rows, verify_rows

    selection = read_leading_rows(model, X)
    if selection is None:
        return
    predictor = _select_importer(source).create_predictor(source, model)
    if predictor is not None:
        verify_rows(model, selection, predictor)


def _get_native_model(model: ModelLike) -> Model | None:
    """Return the `Model` of one of mlprune's own objects, or None for any other object."""
    if isinstance(model, Model):
        return model
    if isinstance(model, Network):
        return Model.of(model)
    # PruneResult and the mlprune estimators are in higher layers, so they are duck-typed.
    if isinstance(getattr(model, "model", None), Model):
        return model.model
    if isinstance(getattr(type(model), "model_", None), property):
        return model.model_
    return None


def _select_importer(model: ModelLike) -> _Importer:
    """Return the importer for the type of `model`. Only that importer's framework is loaded."""
    if isinstance(model, str | os.PathLike) or is_instance_by_name(model, "onnx", "ModelProto"):
        require_extra("onnx")
        from mlprune.interop.importers._from_onnx import create_onnx_predictor, from_onnx

        return _Importer(from_onnx, create_onnx_predictor)

    # This precedes the PyTorch check, because a Keras model on that backend is also a Module.
    if is_instance_by_name(model, "keras", "Model"):
        raise TypeError(
            format_refusal(
                "export it first, with model.export('model.onnx', format='onnx').", "a Keras model"
            )
        )

    is_module = is_instance_by_name(model, "torch.nn", "Module")
    if is_module or is_instance_by_name(model, "torch.export", "ExportedProgram"):
        from mlprune.interop.importers._from_torch import create_torch_predictor, from_torch

        return _Importer(from_torch, create_torch_predictor)

    is_estimator = is_instance_by_name(model, "sklearn.base", "BaseEstimator")
    if is_estimator or is_instance_by_name(model, "skorch", "NeuralNet"):
        from mlprune.interop.importers._from_sklearn import create_sklearn_predictor, from_sklearn

        return _Importer(from_sklearn, create_sklearn_predictor)

    raise TypeError(
        format_refusal(
            "model must be a Network, a fitted mlprune or scikit-learn MLP, a PyTorch "
            "module, or an ONNX model or its path.",
            f"a {type(model).__name__}",
        )
    )
