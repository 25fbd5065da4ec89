"""The options of the estimators and of `prune`, each declared once.

The signatures, the validation, the docstrings and the command-line flags are all generated from
these declarations. The first sentence of a description is also the help text of its flag.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from mlprune._utils._validation import check_choice, check_number

Task = Literal["auto", "regression", "classification"]
OutputKind = Literal["auto", "logit", "response"]
PruningMethod = Literal["auto", "gap", "svd"]
Solver = Literal["auto", "adam", "muon", "sgd", "lbfgs", "lm"]
LossName = Literal["squared_error", "poisson", "gamma", "tweedie", "quantile"]
ConnectionWeightMethod = Literal["olden", "garson"]
Auto = Literal["auto"]
ColumnKey = str | int

# The decay rate of a moving average must be strictly less than 1.
_MAX_DECAY_RATE = 1 - 1e-9
_DOCSTRING_WIDTH = 90


def define_option(
    default: Any,
    description: str,
    *,
    metavar: str = "",
    choices: Sequence[object] = (),
    is_positional: bool = False,
    **number_constraints: float,
) -> Any:
    """Create the dataclass field of an option.

    Parameters
    ----------
    metavar : the placeholder for the value in the command line's help, which also selects the
        value's parser. An option without one has no flag.
    choices : the valid values, if they are enumerated.
    is_positional : whether the constructor also accepts the option by position.
    number_constraints : keyword arguments for `check_number`, if the option is numeric.
    """
    metadata = {
        "about": description,
        "flag": metavar,
        "choices": choices,
        "number": number_constraints,
    }
    return field(default=default, kw_only=not is_positional, metadata=metadata)


@dataclass(eq=False, repr=False)
class BaseOptions:
    """The options that every estimator and `prune` accept."""

    error_goal: float | None = define_option(
        None,
        "The training error to reach, with no validation: the RMSE in the targets' units, or the "
        "mean loss. It is measured on all the rows. Training stops when it is reached, and pruning "
        "finds the smallest network that reaches it. With ``validation_data``, pruning measures it "
        "on those rows instead.",
        metavar="ERROR",
        low=0,
    )
    random_state: Any = define_option(
        None, "The random seed. A fixed seed gives the same network for any ``n_jobs``."
    )
    n_jobs: int | None = define_option(
        None, "The number of threads. By default, all that the process is allowed to use."
    )
    verbose: bool = define_option(False, "Whether to report progress on standard error.")

    def _check_options(self) -> None:
        """Raise `ValueError` if an option violates its declared choices or numeric constraints."""
        for option in fields(self):
            value = getattr(self, option.name)
            choices = option.metadata["choices"]
            number_constraints = option.metadata["number"]
            # The default of a numeric option may be None or "auto", so it is not checked.
            is_default = type(value) is type(option.default) and value == option.default
            if choices:
                check_choice(option.name, value, choices)
            elif number_constraints and not is_default:
                check_number(option.name, value, **number_constraints)


@dataclass(eq=False, repr=False)
class TrainingOptions(BaseOptions):
    """The options for the architecture and the solver."""

    hidden_layer_sizes: Sequence[int] | int | Auto = define_option(
        "auto",
        "The number of units in each hidden layer, before any pruning. With ``auto``, the widths, "
        "the depth and the length of training grow while the validation error falls, up to "
        "``(256, 256, 128)``. A plain estimator does so from 10,000 rows on. Otherwise ``auto`` is "
        "``(64, 32)``, or ``(12,)`` for the ``lm`` solver.",
        metavar="LAYERS",
        is_positional=True,
    )
    activation: str | tuple[str, float] = define_option(
        "auto",
        "The activation function of the hidden layers, such as tanh, relu, gelu or silu. "
        ":class:`Network` lists them all. ``auto`` is ``tanh`` for one hidden layer or for the "
        "``lm`` solver, and otherwise ``relu``. The default search also tries ``silu``.",
        metavar="NAME",
        is_positional=True,
    )
    monotonic_cst: Mapping[ColumnKey, int] | Sequence[int] | None = define_option(
        None,
        "Monotonic constraints on numeric columns: with 1 the prediction never falls as the column "
        "rises, and with -1 it never rises. Pass a mapping from columns, or a sequence with 1, 0 "
        "or -1 for every column. For a binary classifier, the prediction is the probability of the "
        "second class.",
        metavar="NAME=SIGN,...",
    )
    warm_start: bool = define_option(
        False,
        "Whether ``fit`` continues to train a fitted or loaded estimator on new rows. Its "
        "encoding, its kept columns and its layer sizes stay the same.",
    )
    solver: Solver = define_option(
        "auto",
        "The optimization algorithm. ``auto`` selects Levenberg-Marquardt (``lm``) for a small "
        "regression network, L-BFGS for a small classifier on few rows, and otherwise Adam or, "
        "where the layer sizes grow, Muon (``muon``).",
        metavar="CHOICE",
        choices=get_args(Solver),
    )
    alpha: float = define_option(
        0.0,
        "The strength of the L2 penalty, scaled as in scikit-learn.",
        metavar="PENALTY",
        low=0,
    )
    weight_decay: float = define_option(
        0.04, "The decoupled weight decay of ``adam`` and ``muon``, as in AdamW.", low=0
    )
    batch_size: int | Auto = define_option(
        "auto",
        "The number of rows in a minibatch. ``auto`` is between 32 and 4,096, depending on the "
        "number of rows and the length of training.",
        metavar="N",
        low=1,
        integer=True,
    )
    learning_rate: Literal["cosine", "constant"] = define_option(
        "cosine",
        "The learning rate schedule, ``cosine`` or ``constant``. ``cosine`` warms up for 20 steps "
        "and then decays to zero at ``max_iter``.",
        choices=("cosine", "constant"),
    )
    learning_rate_init: float | Auto = define_option(
        "auto",
        "The peak learning rate. ``auto`` is 0.01 for ``adam``, or less if a layer is wider than "
        "64 units, and 0.02 for ``muon`` and ``sgd``. The short runs of a search, or of growing "
        "layer sizes, double it for ``adam`` and ``muon``.",
        metavar="RATE",
        exclusive_low=True,
    )
    max_iter: int | Auto = define_option(
        "auto",
        "The maximum number of epochs, or of steps for ``lm`` and ``lbfgs``. A pruning search "
        "scales the length of its training runs by ``max_iter / 100``. ``auto`` is 100 epochs "
        "(more for few rows, fewer for many), 300 steps of ``lm`` or 2,000 steps of ``lbfgs``, "
        "and ten times as many with an ``error_goal``.",
        metavar="N",
        low=1,
        integer=True,
    )
    shuffle: bool = define_option(True, "Whether to shuffle the rows before each epoch.")
    momentum: float = define_option(0.9, "The momentum of ``sgd``.", high=_MAX_DECAY_RATE)
    nesterovs_momentum: bool = define_option(True, "Whether ``sgd`` uses Nesterov momentum.")
    beta_1: float = define_option(
        0.9,
        "The decay rate of the moving average of the gradient, in Adam and Muon.",
        high=_MAX_DECAY_RATE,
    )
    beta_2: float = define_option(
        0.99,
        "The decay rate of Adam's moving average of the squared gradient.",
        high=_MAX_DECAY_RATE,
    )
    epsilon: float = define_option(
        1e-8,
        "The constant added to the denominator of Adam's update, for numerical stability.",
        exclusive_low=True,
    )


@dataclass(eq=False, repr=False)
class ClassWeightOptions(BaseOptions):
    """The options that only classifiers accept."""

    class_weight: Any = define_option(
        None,
        "The class weights: ``balanced`` gives every class the same total weight. A mapping from "
        "labels to weights is also accepted.",
        metavar="balanced",
    )


@dataclass(eq=False, repr=False)
class LossOptions(BaseOptions):
    """The options that only regressors accept."""

    loss: LossName = define_option(
        "squared_error",
        "The loss to minimize: poisson for counts, gamma for positive amounts, tweedie for amounts "
        "that may be zero, or quantile. The first three have a log link, so predictions are "
        "positive, and they are balanced to sum to the training targets.",
        metavar="CHOICE",
        choices=get_args(LossName),
    )
    exposure: ColumnKey | None = define_option(
        None,
        "The column, such as a duration, to which the expected target is proportional. The network "
        "predicts the rate, and ``predict`` multiplies it by this column. It needs a loss with a "
        "log link.",
        metavar="COLUMN",
    )
    tweedie_power: float = define_option(
        1.5,
        "The power of the tweedie loss, whose variance is proportional to that power of the mean. "
        "1 is ``poisson`` and 2 is ``gamma``.",
        metavar="POWER",
        low=1,
        high=3,
    )
    quantile: float | Sequence[float] | None = define_option(
        None,
        "The quantiles that the quantile loss predicts, in increasing order. The default is the "
        "median. With several, ``predict`` returns a column for each, and they never cross.",
        metavar="Q,Q",
    )


@dataclass(eq=False, repr=False)
class StoppingOptions(BaseOptions):
    """The options that decide when the training of a plain estimator stops."""

    early_stopping: bool | Auto = define_option(
        "auto",
        "Whether to hold out a validation set and keep the weights with the lowest validation "
        "loss. ``auto`` does so for 100 or more rows in memory, unless there is an "
        "``error_goal``. If some columns are nearly collinear, Adam is also run on whitened "
        "inputs, and the better run is kept. With False, ``adam`` and ``sgd`` run exactly "
        "``max_iter`` epochs on all the rows.",
        choices=("auto", True, False),
    )
    validation_fraction: float = define_option(
        0.1,
        "The fraction of the rows to hold out for early stopping.",
        high=0.9,
        exclusive_low=True,
    )
    n_iter_no_change: int | Auto = define_option(
        "auto",
        "The number of iterations without an improvement in the validation loss after which "
        "training stops.",
        low=1,
        integer=True,
    )
    tol: float = define_option(
        1e-6,
        "The convergence threshold: on the magnitude of the gradient for ``lbfgs``, and on the "
        "relative decrease in the loss for ``lm``.",
        low=0,
    )
    callback: Callable[[float, Any], object] | None = define_option(
        None,
        "A function that is called as ``callback(iteration, network)`` after each iteration. "
        "Training stops if it returns True.",
    )


@dataclass(eq=False, repr=False)
class PruningOptions(BaseOptions):
    """The options for the objective, the constraints and the method of pruning."""

    tolerance: float | None = define_option(
        0.02,
        "The largest relative increase in the validation error that pruning may cause. None "
        "disables the check, and is valid only for the methods ``gap`` and ``svd``.",
        metavar="TOLERANCE",
        optional=True,
    )
    n_features_to_select: int | None = define_option(
        None, "The exact number of columns to keep.", metavar="N", low=1, integer=True
    )
    n_units_to_keep: Sequence[int] | int | None = define_option(
        None, "The exact number of units to keep in each hidden layer.", metavar="N,N"
    )
    max_parameters: int | None = define_option(
        None,
        "Find the most accurate model that has at most this many parameters. A knot counts as "
        "two parameters, and the encoded value of a categorical level as one.",
        metavar="N",
        low=1,
        integer=True,
    )
    feature_costs: Mapping[ColumnKey, float] | Sequence[float] | None = define_option(
        None,
        "The cost of each column, to find the cheapest set of columns within the tolerance. A "
        "column that is not listed costs 1. A feature group costs as much as its most expensive "
        "listed column.",
        metavar="NAME=PRICE,...",
    )
    max_cost: float | None = define_option(
        None,
        "Find the most accurate set of columns whose total cost is at most this.",
        metavar="PRICE",
        low=0,
    )
    feature_groups: Sequence[Sequence[ColumnKey]] | None = define_option(
        None,
        "Groups of columns, each of which is kept or removed as a whole.",
        metavar="COLUMNS",
    )
    always_keep: Sequence[ColumnKey] | None = define_option(
        None, "Columns that are never removed.", metavar="COLUMNS"
    )
    cv: Any = define_option(
        None,
        "The number of cross-validation folds. A scikit-learn splitter, or pairs of training and "
        "validation indices, is also accepted. The indices refer to the rows as they were passed. "
        "By default there are five folds, or one validation set for more than 35,000 rows. For a "
        "rare class or mostly zero targets, that limit applies to the other rows.",
        metavar="N",
    )
    method: PruningMethod = define_option(
        "auto",
        "The pruning method: ``auto`` is the default search, and ``gap`` and ``svd`` are the "
        "procedures of the two papers.",
        metavar="CHOICE",
        choices=get_args(PruningMethod),
    )


@dataclass(eq=False, repr=False)
class SplittingOptions(BaseOptions):
    """The options for splitting the rows and for expanding the columns."""

    order_by: ColumnKey | None = define_option(
        "auto",
        "Validate on contiguous blocks of rows, sorted by this column (or ``rows``, ``auto`` or "
        "None). ``rows`` uses the existing row order. ``auto`` uses blocks if there is a date "
        "column, or if the errors of adjacent rows are correlated. None declares that the rows "
        "are independent.",
        metavar="COLUMN",
    )
    group_by: ColumnKey | None = define_option(
        None,
        "Keep rows with the same value in this column on the same side of every split. By default "
        "an identifier with repeated values, such as ``patient_id``, is used, unless it is listed "
        "in ``always_keep``.",
        metavar="COLUMN",
    )
    knots: int | Auto = define_option(
        "auto",
        "The maximum number of segments in the piecewise-linear functions that are learned for a "
        "numeric column; 0 disables them, and also excludes date columns. If "
        "``hidden_layer_sizes``, ``activation``, ``solver`` and ``method`` are all ``auto``, then "
        "``auto`` is 48, or up to 128 for a large table. Otherwise it is 0. It also learns no "
        "functions for a wide table: one with over 200 numeric columns, or under five rows for "
        "each.",
        metavar="N",
        low=0,
        integer=True,
    )
    test_fraction: float = define_option(
        0.0,
        "The fraction of the rows to hold out as a test set, which takes no part in model "
        "selection and gives the reported errors. The final training run includes these rows.",
        metavar="FRACTION",
        high=0.9,
    )


def document_options[Documented](
    *options_classes: type[BaseOptions],
) -> Callable[[Documented], Documented]:
    """Return a decorator that documents the fields of `options_classes` on a class or a function.

    Their descriptions replace ``{options}`` in the docstring. In the signature of a function, the
    options also replace ``**options``.
    """

    def add_documentation(documented: Any) -> Any:
        entries = []
        options = {
            option.name: option
            for options_class in options_classes
            for option in fields(options_class)
        }
        for option in options.values():
            description = textwrap.fill(option.metadata["about"], _DOCSTRING_WIDTH)
            entries.append(f"{option.name}\n{textwrap.indent(description, '    ')}")
        docstring = inspect.getdoc(documented) or ""
        documented.__doc__ = docstring.replace("{options}", "\n".join(entries))
        if inspect.isfunction(documented):
            vars(documented)["__signature__"] = _expand_signature(documented, *options_classes)
        return documented

    return add_documentation


def _expand_signature(
    function: Callable[..., Any], options_class: type[BaseOptions]
) -> inspect.Signature:
    """Return the signature of `function`, with ``**options`` replaced by the individual options."""
    signature = inspect.signature(function)
    parameters = dict(inspect.signature(options_class).parameters) | dict(signature.parameters)
    del parameters["options"]
    sorted_parameters = sorted(parameters.values(), key=lambda parameter: parameter.kind)
    return signature.replace(parameters=sorted_parameters)
