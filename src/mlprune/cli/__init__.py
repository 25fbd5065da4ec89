"""The command-line interface.

The command NAME is the function `run_command(args)` of the module `_NAME`, which is imported only
when that command runs.
"""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.cli._main import main as main
else:
    export_lazily(globals())
