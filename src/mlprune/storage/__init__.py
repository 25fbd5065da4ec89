"""The saved file: its archive, its map of field names and its migrations."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.storage._archive import load, load_model, save
else:
    export_lazily(globals())
