"""The saved file: a versioned `.npz` archive of arrays and one JSON description, with no pickle."""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from tokenize import TokenError
from typing import Any

import numpy as np

from mlprune import estimators
from mlprune._utils import (
    CORRUPTION_ERRORS,
    MAX_FILE_BYTES,
    atomic_write,
    check_limit,
    deserialize_value,
    serialize_value,
)
from mlprune.interop import ModelLike, as_model
from mlprune.model import Model
from mlprune.network import Network
from mlprune.pruning import PruneResult
from mlprune.storage import _saved_text, _version1
from mlprune.storage._formats import RECORD_FORMATS

_FORMAT_NAME = "mlprune"
_FORMAT_VERSION = 3
# These are names and not classes, because importing an estimator imports scikit-learn.
_ESTIMATOR_NAMES = ("MLPRegressor", "MLPClassifier", "PrunedMLPRegressor", "PrunedMLPClassifier")
_ARCHIVE_ERRORS = (
    *CORRUPTION_ERRORS,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    SyntaxError,
    TokenError,
    OSError,
)
_ZIP_SIGNATURE = b"PK"
_FOREIGN_FILE_MESSAGE = "is not an mlprune model file."

# Receives the class name, the parameters and the fitted state of a saved estimator.
type _EstimatorFactory = Callable[[str, dict[str, Any], dict[str, Any]], Any]


class _UnsupportedFileError(ValueError):
    """The file is intact, but this release cannot read it. The message follows the path."""


def save(model: ModelLike, path: str | os.PathLike[str]) -> None:
    """Write an estimator, a :class:`PruneResult` or any model to ``path``, atomically.

    No suffix is added to ``path``. A model from another library is saved as a :class:`Network` if
    that describes it completely, and otherwise as a :class:`Model`. Parameters of an estimator that
    are code or state (a splitter, a callback, a random generator) are saved as None.
    """
    arrays: dict[str, Any] = {}
    description = {"format": _FORMAT_NAME, "version": _FORMAT_VERSION}
    for key, value in _collect_content(model).items():
        description[key] = serialize_value(value, RECORD_FORMATS, arrays)
    description_bytes = np.frombuffer(json.dumps(description).encode(), np.uint8)
    with atomic_write(path) as file:
        np.savez_compressed(file, description=description_bytes, **arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a file that :func:`save` wrote, in this or any earlier release.

    Loading runs no code from the file.
    """
    return _load_file(path, _restore_estimator)


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read the `Model` in a saved file, without importing scikit-learn."""
    return as_model(_load_file(path, lambda class_name, parameters, state: state["model"]))


def _collect_content(source: ModelLike) -> dict[str, Any]:
    """Return the values to save for `source`, by their keys in the description."""
    model = as_model(source)  # This also rejects an estimator that is not fitted.
    if class_name := _find_estimator_name(source):
        parameters = {
            name: value if _is_serializable(value) else None
            for name, value in source.get_params().items()
        }
        return {"estimator": class_name, "settings": parameters, "state": source._state}
    if isinstance(source, Model | Network | PruneResult):
        return {"value": source}
    return {"value": model.network if _is_bare_network(model) else model}


def _find_estimator_name(source: ModelLike) -> str | None:
    """Return the name of the mlprune estimator class of which `source` is an instance, if any."""
    for base_class in type(source).__mro__:
        if base_class.__module__.startswith(f"{estimators.__name__}."):
            return base_class.__name__
    return None


def _is_bare_network(model: Model) -> bool:
    """Return whether `model` can be rebuilt from its network alone."""
    rebuilt_model = Model.of(model.network)
    is_classifier = "classification" in (model.task, rebuilt_model.task)
    if model.targets.has_decoding or (model.targets.is_explicit and is_classifier):
        return False
    return model.encoding == rebuilt_model.encoding


def _is_serializable(value: object) -> bool:
    try:
        serialize_value(value, (), {})
    except TypeError:
        return False
    return True


def _restore_estimator(class_name: str, parameters: dict[str, Any], state: dict[str, Any]) -> Any:
    estimator = getattr(estimators, class_name)(**parameters)
    estimator._set_fitted_state(**state)
    return estimator


def _load_file(path: str | os.PathLike[str], create_estimator: _EstimatorFactory) -> Any:
    """Read the archive at `path`, and report any failure as a ValueError that names the file."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive, create_estimator)
        except _UnsupportedFileError as error:
            raise ValueError(f"{path} {error}") from None
        except _ARCHIVE_ERRORS as error:
            file.seek(0)
            signature = file.read(len(_ZIP_SIGNATURE))
            if isinstance(error, zipfile.BadZipFile) and signature != _ZIP_SIGNATURE:
                raise ValueError(f"{path} {_FOREIGN_FILE_MESSAGE}") from None
            raise ValueError(f"The model file {path} is truncated or damaged: {error}") from error


def _read_archive(archive: zipfile.ZipFile, create_estimator: _EstimatorFactory) -> Any:
    description = _read_description(archive)
    is_version_1 = description["version"] == 1
    formats = RECORD_FORMATS + _version1.MIGRATIONS if is_version_1 else RECORD_FORMATS
    read_value = partial(
        deserialize_value, formats=formats, read_array=partial(_read_array, archive)
    )
    if "value" in description:
        value = read_value(description["value"])
        if not isinstance(value, Model | Network | PruneResult):
            raise ValueError(f"its value has the type {type(value).__name__}, which is no model")
        return value

    class_name = description["estimator"]
    if class_name not in _ESTIMATOR_NAMES:
        raise ValueError(f"it names the unknown estimator {class_name!r}")
    state = read_value(description["state"])
    if is_version_1:
        state = _version1.migrate_estimator_state(state)
    state = _saved_text.migrate_estimator_state(state)
    return create_estimator(class_name, read_value(description["settings"]), state)


def _read_description(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Parse the JSON description, and check that this release reads its format and version."""
    if "description.npy" not in archive.namelist():
        raise _UnsupportedFileError(_FOREIGN_FILE_MESSAGE)
    check_limit(sum(entry.file_size for entry in archive.infolist()), MAX_FILE_BYTES, "bytes")
    description = json.loads(_read_array(archive, "description").tobytes())
    if description["format"] != _FORMAT_NAME:
        raise _UnsupportedFileError(_FOREIGN_FILE_MESSAGE)
    if description["version"] not in range(1, _FORMAT_VERSION + 1):
        raise _UnsupportedFileError(
            f"has format version {description['version']}, and this release reads up to "
            f"{_FORMAT_VERSION}: upgrade mlprune."
        )
    return description


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read the array `name`, after checking its declared shape against the size of its entry.

    NumPy allocates whatever the header declares, so the check must come first.
    """
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as file:
        header_version = np.lib.format.read_magic(file)
        if header_version != (1, 0):
            raise ValueError(f"the array {name} has the unknown header version {header_version}")
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if file.tell() + math.prod(shape) * dtype.itemsize != entry.file_size:
            raise ValueError(
                f"the array {name} declares a shape, {shape}, that does not match its "
                f"{entry.file_size} bytes"
            )
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
