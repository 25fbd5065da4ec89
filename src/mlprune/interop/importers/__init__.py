"""Conversion of scikit-learn, PyTorch and ONNX models to a `Model`."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.interop.importers._black_box import BlackBoxModel
    from mlprune.interop.importers._dispatch import (
        ModelLike,
        as_model,
        class_labels,
        from_model,
        verify_import,
    )
else:
    export_lazily(globals())
