"""Statistical inference about models: significance, selection stability and paired errors."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.inference._model_comparison import ModelPredictions, compare_predictions
    from mlprune.inference._significance import significance
    from mlprune.inference._significance_result import Significance
    from mlprune.inference._stability import Stability, stability
else:
    export_lazily(globals())
