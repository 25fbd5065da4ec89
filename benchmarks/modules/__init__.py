"""Compare `prune_module` with Torch-Pruning and layer-wise least squares."""
