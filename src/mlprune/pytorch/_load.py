"""The `load_module` entry point, which imports PyTorch only when it is called."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlprune.interop import require_extra


def load_module(module: Any, weights: Mapping[str, Any] | str | os.PathLike[str]) -> Any:
    """Resize a fresh instance of a module to the weights of its pruned copy, and load them.

    Parameters
    ----------
    module
        A ``torch.nn.Module``, constructed as the original was. It is modified and returned. Its
        device, dtype and training mode stay the same, and so does a Hugging Face config.
    weights
        The ``state_dict()`` of a result of :func:`prune_module`, or the path of a ``.safetensors``
        file or of a state dict written by ``torch.save``. No pickled code is run.

    Examples
    --------
    >>> import torch
    >>> from torch import nn
    >>> def build():
    ...     return nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 2))
    >>> result = mlprune.prune_module(build(), torch.randn(500, 4), keep=0.25)
    >>> mlprune.load_module(build(), result.module.state_dict())[0]
    Linear(in_features=4, out_features=16, bias=True)
    """
    require_extra("torch")
    import torch

    from mlprune.pytorch._resizing import resize_module

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not a {type(module).__name__}.")
    if isinstance(weights, str | os.PathLike):
        weights = _read_state_dict(Path(weights))
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a state dict or a path, not a {type(weights).__name__}.")
    resize_module(module, weights)
    return module


def _read_state_dict(path: Path) -> Any:
    import torch
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # The two readers' errors have no narrower base class.
        raise ValueError(
            f"{path} is not a safetensors file or a state dict of plain tensors "
            f"({type(error).__name__}). A whole pickled module is not loaded, since that runs code."
        ) from error
