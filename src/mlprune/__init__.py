"""Find the inputs and hidden units a multilayer perceptron needs, and drop the rest."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune._config import show_config as show_config
    from mlprune._utils import Diagnostic as Diagnostic
    from mlprune.analysis import AlphaCurves as AlphaCurves
    from mlprune.analysis import Attributions as Attributions
    from mlprune.analysis import Drift as Drift
    from mlprune.analysis import GapCut as GapCut
    from mlprune.analysis import Interactions as Interactions
    from mlprune.analysis import LayerRank as LayerRank
    from mlprune.analysis import Ranking as Ranking
    from mlprune.analysis import Response as Response
    from mlprune.analysis import ResponseCurves as ResponseCurves
    from mlprune.analysis import Sensitivity as Sensitivity
    from mlprune.analysis import Surface as Surface
    from mlprune.analysis import alpha_curves as alpha_curves
    from mlprune.analysis import attributions as attributions
    from mlprune.analysis import connection_weights as connection_weights
    from mlprune.analysis import correlation as correlation
    from mlprune.analysis import detect_drift as detect_drift
    from mlprune.analysis import hidden_rank as hidden_rank
    from mlprune.analysis import interactions as interactions
    from mlprune.analysis import largest_gap as largest_gap
    from mlprune.analysis import response_curves as response_curves
    from mlprune.analysis import saliency as saliency
    from mlprune.analysis import sensitivity as sensitivity
    from mlprune.analysis.profile import TrainingProfile as TrainingProfile
    from mlprune.estimators import MLPClassifier as MLPClassifier
    from mlprune.estimators import MLPRegressor as MLPRegressor
    from mlprune.estimators import NoSignalWarning as NoSignalWarning
    from mlprune.estimators import PrunedMLPClassifier as PrunedMLPClassifier
    from mlprune.estimators import PrunedMLPRegressor as PrunedMLPRegressor
    from mlprune.estimators import distill as distill
    from mlprune.inference import Significance as Significance
    from mlprune.inference import Stability as Stability
    from mlprune.inference import significance as significance
    from mlprune.inference import stability as stability
    from mlprune.interop import IntegerExport as IntegerExport
    from mlprune.interop import as_model as as_model
    from mlprune.interop import from_model as from_model
    from mlprune.interop import to_c as to_c
    from mlprune.interop import to_onnx as to_onnx
    from mlprune.interop import to_sql as to_sql
    from mlprune.interop import to_torch as to_torch
    from mlprune.model import ExtrapolationWarning as ExtrapolationWarning
    from mlprune.model import Model as Model
    from mlprune.network import Network as Network
    from mlprune.pruning import Evaluation as Evaluation
    from mlprune.pruning import HeldOut as HeldOut
    from mlprune.pruning import Path as Path
    from mlprune.pruning import PruneResult as PruneResult
    from mlprune.pruning import Score as Score
    from mlprune.pruning import Step as Step
    from mlprune.pruning import Verdict as Verdict
    from mlprune.pruning import prune as prune
    from mlprune.pruning.papers import train_by_svd as train_by_svd
    from mlprune.pytorch import ModuleResult as ModuleResult
    from mlprune.pytorch import PrunedBlock as PrunedBlock
    from mlprune.pytorch import load_module as load_module
    from mlprune.pytorch import prune_module as prune_module
    from mlprune.storage import load as load
    from mlprune.storage import save as save
else:
    export_lazily(globals(), submodules=("interop", "plot", "report"))
