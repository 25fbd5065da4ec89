"""The scikit-learn estimators, each of which holds one fitted `Model`."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.estimators._base import BaseMLP, draw_seed
    from mlprune.estimators._distill import distill
    from mlprune.estimators._plain import (
        MLPClassifier,
        MLPRegressor,
        PlainMLP,
        create_estimator_from_model,
    )
    from mlprune.estimators._pruned import (
        NoSignalWarning,
        PrunedMLP,
        PrunedMLPClassifier,
        PrunedMLPRegressor,
        create_estimator_from_result,
        create_warm_start_estimator,
    )
else:
    export_lazily(globals())
