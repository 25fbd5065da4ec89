"""Reading and writing of tabular files. Requires ``mlprune[cli]``."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.data.files._column_names import deduplicate_names
    from mlprune.data.files._column_types import parse_text_cells
    from mlprune.data.files._files import Files as Files
    from mlprune.data.files._writers import write_csv, write_parquet
else:
    export_lazily(globals())
