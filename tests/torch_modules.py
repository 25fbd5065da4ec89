"""Small PyTorch modules that cover common architectures and coding styles, and test helpers."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F


class CustomModule(nn.Module):
    """Holds `attributes`, and runs `forward_function(module, x)` as its forward pass."""

    def __init__(self, forward_function, **attributes):
        super().__init__()
        self.forward_function = forward_function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.forward_function(self, x)


def build_block(forward_function, up_width=24, down_width=24, bias=True, **attributes):
    """Return a module with the layers `up`, from 6 inputs, and `down`, to 6 outputs."""
    up = nn.Linear(6, up_width, bias)
    down = nn.Linear(down_width, 6, bias)
    return CustomModule(forward_function, up=up, down=down, **attributes)


def build_mlp(*layer_sizes):
    """Return an `nn.Sequential` of linear layers with tanh between them."""
    layers = []
    for input_size, output_size in pairwise(layer_sizes):
        layers += [nn.Linear(input_size, output_size), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def build_batch_norm_block():
    norm = nn.BatchNorm1d(24)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return build_block(lambda m, x: m.down(m.norm(m.up(x)).relu()), norm=norm)


def build_transformer_encoder():
    layer = nn.TransformerEncoderLayer(d_model=6, nhead=2, dim_feedforward=24, batch_first=True)
    return CustomModule(lambda m, x: m.layer(x.reshape(-1, 4, 6)).reshape(-1, 6), layer=layer)


def build_matmul_block():
    first = nn.Parameter(torch.randn(6, 24) / 3)
    second = nn.Parameter(torch.randn(6, 24) / 3)
    return CustomModule(lambda m, x: (x @ m.first).tanh() @ m.second.T, first=first, second=second)


def apply_convolution_block(module, x):
    features = module.convolution(x[:, None]).flatten(1)
    return module.down(module.up(features).relu())


def apply_embedding_block(module, x):
    embeddings = module.embedding((x[:, 0] > 0).long())
    return module.down(module.up(x + embeddings).relu())


def apply_two_heads(module, x):
    hidden = module.up(x).relu()
    return {"first": module.down(hidden), "second": module.second_head(hidden)}


def apply_fused_gate(module, x):
    gates, values = module.up(x).chunk(2, -1)
    return module.down(F.silu(gates) * values)


def apply_block_twice(module, x):
    first_outputs = module.down(module.up(x).tanh())
    return module.down(module.up(first_outputs).tanh())


def apply_manual_rms_norm(module, x):
    hidden = module.up(x).relu()
    inverse_rms = (hidden.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return module.down(hidden * inverse_rms * module.gain)


# Each of these factories builds a module with 6 inputs and one prunable block of 24 units.
UNNORMALIZED_FACTORIES = {
    "residual": lambda: build_block(lambda m, x: x + m.down(F.gelu(m.up(x)))),
    "no bias": lambda: build_block(lambda m, x: m.down(m.up(x).relu()), bias=False),
    "in place": lambda: build_block(lambda m, x: m.down(m.up(x).relu_().mul_(2)).add_(x)),
    "dropout": lambda: build_block(
        lambda m, x: m.down(m.dropout(m.up(x).relu())), dropout=nn.Dropout(0.5)
    ),
    "prelu": lambda: build_block(
        lambda m, x: m.down(m.activation(m.up(x))), activation=nn.PReLU(24)
    ),
    "gated": lambda: build_block(
        lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), gate=nn.Linear(6, 24)
    ),
    "fused gate": lambda: build_block(apply_fused_gate, up_width=48),
    "glu": lambda: build_block(lambda m, x: m.down(F.glu(m.up(x))), up_width=48),
    "batch norm": build_batch_norm_block,
    "two heads": lambda: build_block(apply_two_heads, second_head=nn.Linear(24, 2)),
    "concatenation": lambda: build_block(
        lambda m, x: m.down(torch.cat([x, m.up(x).relu()], 1)), down_width=30
    ),
    "called twice": lambda: build_block(apply_block_twice),
    "matmul": build_matmul_block,
    "encoder": build_transformer_encoder,
    "convolution": lambda: build_block(apply_convolution_block, convolution=nn.Conv1d(1, 2, 4)),
    "embedding": lambda: build_block(apply_embedding_block, embedding=nn.Embedding(2, 6)),
}
# In these, the block is normalized across its units.
NORMALIZED_FACTORIES = {
    "layer norm": lambda: build_block(
        lambda m, x: m.down(m.norm(m.up(x)).relu()), norm=nn.LayerNorm(24)
    ),
    "norm after activation": lambda: build_block(
        lambda m, x: m.down(m.norm(m.up(x).relu())), norm=nn.LayerNorm(24)
    ),
    "rms norm": lambda: build_block(
        lambda m, x: m.down(m.norm(m.up(x)).relu()), norm=nn.RMSNorm(24)
    ),
    "manual rms norm": lambda: build_block(
        apply_manual_rms_norm, gain=nn.Parameter(torch.rand(24) + 0.5)
    ),
}
MODULE_FACTORIES = UNNORMALIZED_FACTORIES | NORMALIZED_FACTORIES


@torch.no_grad()
def compute_outputs(module, x):
    """Switch `module` to evaluation mode, and return its outputs as one tensor."""
    outputs = module.eval()(x)
    return torch.hstack(list(outputs.values())) if isinstance(outputs, dict) else outputs


def compute_output_change(original, pruned, x):
    """Return the RMS change of the outputs, relative to their standard deviation."""
    original_outputs = compute_outputs(original, x)
    pruned_outputs = compute_outputs(pruned, x)
    scaled_changes = (pruned_outputs - original_outputs) / original_outputs.std(0)
    return float(scaled_changes.square().mean().sqrt())


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())
