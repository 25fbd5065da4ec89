"""PyTorch modules with several heads, frozen and exported programs, and PyTorch input types."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import mlprune

pytestmark = pytest.mark.filterwarnings("ignore")
requires_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="This PyTorch version has no TorchScript"
)


class MultiHeadModule(nn.Module):
    """A module of six inputs whose forward pass is ``forward_function(module, x)``."""

    def __init__(self, forward_function):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Linear(6, 5)
        self.second_trunk = nn.Linear(6, 5)
        self.left_tower = nn.Linear(2, 5)
        self.right_tower = nn.Linear(4, 5)
        self.middle = nn.Linear(5, 5)
        self.vector_head = nn.Linear(5, 2)
        self.scalar_head = nn.Linear(5, 1)
        self.tower_head = nn.Linear(10, 3)
        self.forward_function = forward_function

    def forward(self, x):
        return self.forward_function(self, x)


def apply_shared_trunk(net, x):
    hidden = net.trunk(x).tanh()
    return net.vector_head(hidden), net.scalar_head(hidden).squeeze(1)


def apply_named_heads(net, x):
    hidden = net.trunk(x).relu()
    return {"value": 3 * net.scalar_head(hidden) + 1, "action": net.vector_head(hidden)}


def apply_parallel_trunks(net, x):
    return net.vector_head(net.trunk(x).tanh()), net.scalar_head(net.second_trunk(x / 3).tanh())


def concatenate_heads(net, x):
    hidden = net.trunk(x).tanh()
    return [torch.cat([net.vector_head(hidden), net.scalar_head(hidden)], 1)]


def apply_heads_of_unequal_depth(net, x):
    hidden = net.trunk(x).relu()
    return net.vector_head(hidden), net.scalar_head(net.middle(hidden).relu())


def reverse_output_chunks(net, x):
    chunks = net.vector_head(net.trunk(x).tanh()).chunk(2, -1)
    return chunks[::-1]


def apply_towers(net, x):
    hidden = torch.cat([net.left_tower(x[:, :2]), net.right_tower(x[:, 2:])], 1)
    return [net.tower_head(hidden.relu())]


def concatenate_outputs(result):
    """Concatenate the tensors that a forward pass returned into one matrix."""
    tensors = result.values() if isinstance(result, dict) else result
    return torch.hstack([tensor.reshape(len(tensor), -1) for tensor in tensors]).detach()


def import_module(module, X, via_onnx, directory):
    """Import `module` directly or, with `via_onnx`, from an ONNX export in `directory`."""
    if not via_onnx:
        return mlprune.from_model(module)
    path = directory / "model.onnx"
    torch.onnx.export(module, (X,), path, dynamo=False)
    return mlprune.from_model(path)


@pytest.mark.parametrize("via_onnx", [False, True])
@pytest.mark.parametrize(
    ("forward_function", "expected_layer_sizes"),
    [
        (apply_shared_trunk, (6, 5, 3)),
        (apply_named_heads, (6, 5, 3)),
        (apply_parallel_trunks, (6, 10, 3)),
        (concatenate_heads, (6, 5, 3)),
        (apply_heads_of_unequal_depth, (6, 5, 9, 3)),
        (reverse_output_chunks, (6, 5, 2)),
        (apply_towers, (6, 10, 3)),
    ],
)
def test_heads_are_concatenated_in_order(
    forward_function, expected_layer_sizes, via_onnx, tmp_path
):
    X = torch.randn(20, 6)
    module = MultiHeadModule(forward_function).eval()
    network = import_module(module, X, via_onnx, tmp_path)
    assert network.layer_sizes == expected_layer_sizes
    assert_allclose(network.predict(X), concatenate_outputs(module(X)), atol=1e-5)


def test_heads_with_different_activations_are_rejected():
    def apply_softmax_and_linear_heads(net, x):
        hidden = net.trunk(x).tanh()
        return net.vector_head(hidden).softmax(1), net.scalar_head(hidden)

    with pytest.raises(ValueError, match=r"heads.*returns one head"):
        mlprune.from_model(MultiHeadModule(apply_softmax_and_linear_heads))


def create_flattening_module(activation):
    """Create a two-layer module that flattens each row to six inputs."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(6, 8), activation, nn.Linear(8, 2)).eval()


@pytest.mark.parametrize("via_onnx", [False, True])
@pytest.mark.parametrize(
    "activation", [nn.RReLU(), nn.RReLU(0.1, 0.5, inplace=True), nn.CELU(), nn.CELU(0.3)]
)
def test_rrelu_and_celu_are_imported(activation, via_onnx, tmp_path):
    module = create_flattening_module(activation)
    X = torch.randn(20, 6)
    network = import_module(module, X, via_onnx, tmp_path)
    assert_allclose(network.predict(X), module(X).detach(), atol=1e-5)


def freeze_scripted_module(module, X):
    return torch.jit.freeze(torch.jit.script(module))


def freeze_traced_module(module, X):
    return torch.jit.freeze(torch.jit.trace(module, X))


def export_program(module, X):
    return torch.export.export(module, (X,))


def export_single_row_module(module, X):
    return torch.export.export(module, (X[:1],)).module()


def export_decomposed_dynamic_program(module, X):
    dynamic_shapes = [{0: torch.export.Dim("rows")}]
    return torch.export.export(module, (X,), dynamic_shapes=dynamic_shapes).run_decompositions()


@pytest.mark.parametrize(
    "convert_module",
    [
        pytest.param(freeze_scripted_module, marks=requires_torchscript),
        pytest.param(freeze_traced_module, marks=requires_torchscript),
        export_program,
        export_single_row_module,
        export_decomposed_dynamic_program,
    ],
)
def test_frozen_and_exported_programs_are_imported(convert_module):
    module = create_flattening_module(nn.Sequential(nn.BatchNorm1d(8), nn.GELU()))
    X = torch.randn(5, 2, 3)
    network = mlprune.from_model(convert_module(module, X))
    assert_allclose(network.predict(X), module(X).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "wrap_data",
    [
        lambda X, y: X,
        lambda X, y: X.numpy(),
        lambda X, y: X.bfloat16(),
        lambda X, y: TensorDataset(X),
        lambda X, y: TensorDataset(X, y),
        lambda X, y: Subset(TensorDataset(X, y), range(len(X))),
        lambda X, y: DataLoader(TensorDataset(X), batch_size=32),
        lambda X, y: DataLoader(TensorDataset(X.bfloat16(), y), batch_size=7),
        lambda X, y: DataLoader(X, batch_size=32),
    ],
)
def test_tensors_datasets_and_loaders_are_accepted_as_rows(wrap_data):
    module = create_flattening_module(nn.Tanh())
    X = torch.randn(100, 2, 3).bfloat16().float()
    y = module(X).detach()
    rows = wrap_data(X, y)

    expected_msa = mlprune.sensitivity(module, X.flatten(1).numpy()).msa
    assert_allclose(mlprune.sensitivity(module, rows).msa, expected_msa, rtol=1e-5)
    assert_allclose(mlprune.as_model(module).predict(rows), y, atol=1e-5)
    result = mlprune.prune(module, rows, validation_data=wrap_data(X, y), retrain=False)
    assert result.n_rows == 100
    assert result.evaluation.n_rows == 100
    assert_allclose(result.model.predict(rows), y, atol=0.03)
