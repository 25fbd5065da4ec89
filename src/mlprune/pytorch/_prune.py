"""The `prune_module` entry point, which imports PyTorch only when it is called."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any, get_args

from mlprune._utils import Task, check_choice, check_number, show_progress_if
from mlprune.interop import require_extra
from mlprune.pytorch._result import ModuleResult

_DEFAULT_TOLERANCE = 0.02


# PyTorch's types are annotated as `Any`, so that the signature can be inspected without PyTorch.
def prune_module(
    module: Any,
    batches: Any,
    *,
    keep: float | None = None,
    max_parameters: int | None = None,
    max_flops: float | None = None,
    tolerance: float | None = None,
    follow_config: bool = True,
    exclude: str | Sequence[str] = (),
    forward: Callable[[Any, Any], Any] | None = None,
    task: Task = "auto",
    retrain: bool = False,
    n_steps: int | None = None,
    multiple_of: int | None = None,
    random_state: int = 0,
    verbose: bool = False,
) -> ModuleResult:
    """Remove hidden units and attention heads from any PyTorch module, by structured pruning.

    The result is a copy; ``module`` is not modified. At most one of ``keep``, ``max_parameters``,
    ``max_flops`` and ``tolerance`` may be set.

    Parameters
    ----------
    module
        A ``torch.nn.Module``. It is run in evaluation mode, on its own device.
    batches
        The calibration data: a list, a ``DataLoader`` or any other iterable of tensors, of tuples
        such as ``(inputs, targets)``, or of dicts of keyword arguments. A single tensor or a
        ``Dataset`` is split into batches. One eighth is held out to validate the result.
    keep
        The fraction of each block's hidden units to keep. Only the other limits remove heads.
    max_parameters
        The maximum number of parameters in the whole pruned module.
    max_flops
        The maximum fraction of the module's floating-point operations on ``batches``.
    tolerance
        The maximum relative increase in the error on the targets. Without targets, it bounds the
        RMS change of the outputs, relative to their standard deviation. If none of the four
        limits is set, it is 0.02.
    follow_config
        Whether to make only cuts that a Hugging Face config can state, so that ``from_pretrained``
        loads the result. :func:`load_module` loads any result.
    exclude
        The names of layers or submodules to leave unchanged. ``*`` matches any text.
    forward
        A function ``forward(module, batch)`` that receives each whole batch and returns the tensor
        to preserve. By default, the outputs named ``logits`` are preserved, or all outputs if none
        has that name.
    task
        With ``classification``, the outputs are treated as logits along their last axis. With
        ``auto``, they are if they are named ``logits``, if the targets are their class indices,
        or if their probabilities fit targets of 0 and 1.
    retrain
        Whether to train the pruned module to match the original's outputs, by distillation.
    n_steps
        The number of distillation steps, of one batch each. The default is 3,000, decreasing to
        200 for a large module, and always at least two epochs.
    multiple_of
        Numbers of units are rounded to a multiple of this. The default is 8 for a block of 32 to
        512 units, 32 for a larger block, and 1 for a smaller one.
    random_state
        The random seed. PyTorch's global random state is left unchanged.
    verbose
        Whether to show progress on standard error.

    Returns
    -------
    ModuleResult
        Its ``module`` has the same class as the original, and does not depend on mlprune.

    Examples
    --------
    >>> import torch
    >>> from torch import nn
    >>> module = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 2))
    >>> mlprune.prune_module(module, torch.randn(500, 4), keep=0.25).module[2]
    Linear(in_features=16, out_features=2, bias=True)
    """
    limits = {
        "keep": keep,
        "max_parameters": max_parameters,
        "max_flops": max_flops,
        "tolerance": tolerance,
    }
    specified_limits = [f"{name}={value!r}" for name, value in limits.items() if value is not None]
    if len(specified_limits) > 1:
        raise ValueError(
            "Pass only one of keep, max_parameters, max_flops and tolerance; "
            f"got {' and '.join(specified_limits)}."
        )
    check_number("keep", keep, high=1, exclusive_low=True, optional=True)
    check_number("max_flops", max_flops, high=1, exclusive_low=True, optional=True)
    check_choice("follow_config", follow_config, (True, False))
    check_number("tolerance", tolerance, optional=True)
    check_number("max_parameters", max_parameters, low=1, integer=True, optional=True)
    check_number("n_steps", n_steps, low=1, integer=True, optional=True)
    check_number("multiple_of", multiple_of, low=1, integer=True, optional=True)
    check_number("random_state", random_state, integer=True)
    check_choice("task", task, get_args(Task))
    require_extra("torch")
    from mlprune.interop import isolate_torch_state
    from mlprune.pytorch._batches import open_batches
    from mlprune.pytorch._pruner import ModulePruner, unwrap_module

    module = unwrap_module(module)
    device = next((parameter.device for parameter in module.parameters()), None)
    with (
        show_progress_if(verbose),
        isolate_torch_state(random_state, device),
        open_batches(batches) as batch_sequence,
        tempfile.TemporaryFile() as moments_file,
    ):
        pruner = ModulePruner(
            module,
            batch_sequence,
            moments_file,
            includes_heads=keep is None,
            follow_config=follow_config,
            exclude=[exclude] if isinstance(exclude, str) else list(exclude),
            forward=forward,
            task=task,
            multiple_of=multiple_of,
            retrain=retrain,
            n_steps=n_steps,
        )
        if keep is not None:
            return pruner.prune_to_fraction(keep)
        if max_parameters is not None:
            return pruner.prune_to_parameter_count(max_parameters)
        if max_flops is not None:
            return pruner.prune_to_flops(max_flops)
        return pruner.prune_within_tolerance(_DEFAULT_TOLERANCE if tolerance is None else tolerance)
