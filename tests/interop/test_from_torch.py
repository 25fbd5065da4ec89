"""Import of PyTorch modules, directly and through both of PyTorch's ONNX exporters."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mlprune.interop import from_model

torch = pytest.importorskip("torch")
nn = torch.nn
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")

# These are the imported activations of `create_all_activations_module`.
ALL_ACTIVATIONS = (
    "gelu",
    "silu",
    "gelu_tanh",
    ("elu", 0.7),
    ("softplus", 2.0),
    ("leaky_relu", 0.2),
    "tanh",
    "relu",
    "logistic",
    "softmax",
)


class CustomModule(nn.Module):
    """A module whose forward pass is ``forward_function(module, x)``."""

    def __init__(self, forward_function):
        super().__init__()
        torch.manual_seed(0)
        # The layers are declared out of order, and one of them is never used.
        self.output = nn.Linear(6, 3)
        self.unused = nn.Linear(9, 9)
        self.first = nn.Linear(4, 6)
        self.middle = nn.Linear(6, 6)
        self.scalar_output = nn.Linear(6, 1)
        self.register_buffer("mean", torch.tensor([1.0, -2.0, 0.5, 3.0]))
        self.forward_function = forward_function

    def forward(self, x):
        return self.forward_function(self, x)


def create_two_layer_module(activation):
    """Create a module that applies the function `activation` between two linear layers."""
    return CustomModule(lambda net, x: net.output(activation(net.first(x))))


def create_trained_batch_norm(width):
    """Create a batch normalization layer with non-default statistics and parameters."""
    batch_norm = nn.BatchNorm1d(width)
    batch_norm(torch.randn(8, width) * 3 + 1)
    nn.init.normal_(batch_norm.weight)
    nn.init.normal_(batch_norm.bias)
    return batch_norm


def create_all_activations_module():
    """Create a module with every supported activation, batch normalization and dropout."""
    torch.manual_seed(0)
    layers = [
        nn.Flatten(),
        create_trained_batch_norm(4),
        nn.Linear(4, 5),
        create_trained_batch_norm(5),
    ]
    for activation in (
        nn.GELU(),
        nn.SiLU(),
        nn.GELU("tanh"),
        nn.ELU(0.7),
        nn.Softplus(2),
        nn.LeakyReLU(0.2),
        nn.Tanh(),
        nn.ReLU(inplace=True),
        nn.Sigmoid(),
    ):
        layers += [activation, nn.Dropout(0.3), create_trained_batch_norm(5), nn.Linear(5, 5)]
    return nn.Sequential(*layers, nn.Softmax(dim=1))


def assert_outputs_match(network, module, rows):
    """Assert that `network` reproduces the outputs of `module` in evaluation mode."""
    evaluation_module = copy.deepcopy(module).eval()
    expected = evaluation_module(torch.tensor(rows, dtype=torch.float32))
    assert_allclose(network.predict(rows), expected.detach().reshape(len(rows), -1), atol=2e-5)


def test_import_uses_evaluation_mode_and_has_no_side_effects(rows):
    module = create_all_activations_module()
    original_state = copy.deepcopy(module.state_dict())
    original_rng_state = torch.get_rng_state()
    network = from_model(module)
    assert network.activations == ALL_ACTIVATIONS
    assert network.dtype == np.float32
    assert all(submodule.training for submodule in module.modules())
    for name, tensor in module.state_dict().items():
        assert torch.equal(tensor, original_state[name])
    assert torch.equal(torch.get_rng_state(), original_rng_state)
    assert_outputs_match(network, module, rows)
    with torch.inference_mode():
        assert from_model(module) == network


@pytest.mark.parametrize(
    ("function", "expected_activation"),
    [
        (F.relu, "relu"),
        (lambda x: x.relu_(), "relu"),
        (lambda x: x.clamp(min=0), "relu"),
        (lambda x: torch.where(x > 0, x, 0.1 * x), ("leaky_relu", 0.1)),
        (F.leaky_relu, "leaky_relu"),
        (lambda x: F.prelu(x, torch.tensor([0.25])), ("leaky_relu", 0.25)),
        (F.selu, ("elu", 1.673263242354)),
        (F.softplus, "softplus"),
        (lambda x: x * torch.sigmoid(x), "silu"),
        (lambda x: 1 / (1 + torch.exp(-x)), "logistic"),
        (lambda x: 1.7159 * torch.tanh(2 * x / 3), "tanh"),
        (lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), "gelu"),
        (lambda x: F.dropout(x, training=False), "identity"),
    ],
)
def test_functional_activation_is_identified(function, expected_activation, rows):
    module = create_two_layer_module(function)
    network = from_model(module)
    assert network.activations == (expected_activation, "identity")
    assert_outputs_match(network, module, rows)


def flatten_rows(x):
    return x.view(x.size(0), -1)


@pytest.mark.parametrize(
    "forward_function",
    [
        lambda net, x: net.scalar_output(net.first(flatten_rows(x).float()).tanh()).squeeze(-1),
        lambda net, x: net.scalar_output(net.first(x).relu())[:, 0],
        lambda net, x: net.output(net.first((x - net.mean) / net.mean).relu()) * 30 + 100,
        lambda net, x: net.output((x @ net.first.weight.T + net.first.bias).relu().tanh()),
        lambda net, x: net.output(net.middle(net.middle(net.first(x).relu()).relu()).relu()),
        lambda net, x: F.log_softmax(net.output(net.first(x).relu()), dim=1).exp(),
        lambda net, x: F.log_softmax(net.output(net.first(x).relu()), dim=1).softmax(-1),
        lambda net, x: net.first(x * torch.tensor([1.0, 0.0, 1.0, 1.0])),
    ],
)
def test_custom_forward_pass_is_imported(forward_function, rows):
    network = from_model(CustomModule(forward_function))
    assert_outputs_match(network, CustomModule(forward_function), rows)


def test_torchscript_dtype_and_weight_norm_variants_are_equivalent(rows):
    module = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Dropout(), nn.Linear(5, 2)).eval()
    network = from_model(module)
    # The latest PyTorch no longer has TorchScript.
    if hasattr(torch.jit, "script"):
        assert from_model(torch.jit.script(module)) == network
        assert from_model(torch.jit.trace(module, torch.zeros(2, 4))) == network
    assert from_model(copy.deepcopy(module).double()) == network.astype(np.float64)
    half_precision_network = from_model(copy.deepcopy(module).half())
    assert_allclose(half_precision_network.weights[0], network.weights[0], rtol=1e-3)
    nn.utils.weight_norm(module[0])
    assert_allclose(from_model(module).predict(rows), network.predict(rows), atol=1e-6)


def zero_first_column(x):
    x[:, 0] = 0
    return x


def apply_skip_connection(net, x):
    hidden = net.first(x)
    return net.output(hidden + net.middle(hidden).relu())


def apply_gate(net, x):
    hidden = net.first(x)
    return net.output(hidden * net.middle(hidden).sigmoid())


def branch_on_values(net, x):
    if x.abs().max() < 1e6:
        return net.first(x)
    return -net.first(x)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (CustomModule(apply_skip_connection), "skip connection"),
        (CustomModule(apply_gate), "gate"),
        (CustomModule(lambda net, x: net.first(x).log_softmax(1)), "log_softmax.*nn.Softmax"),
        (CustomModule(lambda net, x: net.first(x).softmax(0)), "across rows"),
        (CustomModule(lambda net, x: net.first(x).argmax(1)), "argmax"),
        (CustomModule(lambda net, x: (net.first(x), x)), "concatenation"),
        (CustomModule(lambda net, x: (net.first(x), None)), "NoneType"),
        (CustomModule(branch_on_values), "Python code"),
        (CustomModule(lambda net, x: net.first(x) * float(x.numpy().std())), "probe rows"),
        (create_two_layer_module(lambda x: x.softmax(1)), "softmax before"),
        (create_two_layer_module(lambda x: x - x.mean(0)), "mean"),
        (create_two_layer_module(torch.nan_to_num), "nan_to_num"),
        (create_two_layer_module(torch.sin), "sin"),
        (create_two_layer_module(F.dropout), "training=self.training"),
        (create_two_layer_module(lambda x: x.clamp(0, 5e11)), "clamp with the bound 5e"),
        (create_two_layer_module(lambda x: x.masked_fill(x == -999, 0)), "eq.*masked_fill"),
        (create_two_layer_module(lambda x: torch.where((x - 99).abs() < 0.1, 0, x)), "where"),
        (create_two_layer_module(lambda x: torch.div(1, x)), "unknown activation: div"),
        (create_two_layer_module(lambda x: x.long().float()), "int64"),
        (create_two_layer_module(zero_first_column), "slice"),
        (nn.Sequential(nn.Linear(4, 4), nn.Mish()), "Mish"),
        (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), "LayerNorm"),
        (
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=False)),
            "each batch",
        ),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 1)), "Conv2d"),
        (nn.Sequential(nn.LazyLinear(3)), "no values"),
        (nn.ReLU(), "no linear layer"),
        (nn.Bilinear(2, 2, 2), "no linear layer"),
    ],
)
def test_error_names_the_unsupported_operation(module, message):
    with pytest.raises(ValueError, match=message):
        from_model(module)


def export_to_onnx(module, directory, *, dynamo=False, opset=17, batch_size=1, is_dynamic=False):
    """Export `module` to model.onnx in `directory`, and return the file's path."""
    pytest.importorskip("onnxscript" if dynamo else "onnxruntime")
    options = {"dynamo": dynamo, "opset_version": opset, "input_names": ["x"], "verbose": False}
    if is_dynamic and dynamo:
        options["dynamic_shapes"] = ({0: "rows"},)
    elif is_dynamic:
        options["dynamic_axes"] = {"x": {0: "rows"}}
    example_batch = torch.zeros(batch_size, 4, dtype=next(module.parameters()).dtype)
    path = directory / "model.onnx"
    torch.onnx.export(module.eval(), (example_batch,), path, **options)
    return path


@pytest.mark.parametrize(
    ("dynamo", "opset", "batch_size", "is_dynamic"),
    [
        (False, 9, 1, False),
        (False, 11, 5, False),
        (False, 14, 1, True),
        (False, 20, 2, True),
        (True, 18, 1, False),
        (True, 21, 2, True),
    ],
)
def test_onnx_export_keeps_all_activations(dynamo, opset, batch_size, is_dynamic, rows, tmp_path):
    module = create_all_activations_module()
    path = export_to_onnx(
        module, tmp_path, dynamo=dynamo, opset=opset, batch_size=batch_size, is_dynamic=is_dynamic
    )
    network = from_model(path)
    assert network.activations == ALL_ACTIVATIONS
    assert_outputs_match(network, module, rows)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_of_custom_forward_pass_is_imported(dynamo, rows, tmp_path):
    def compute_output(net, x):
        hidden = net.first(flatten_rows(x) - net.mean).relu()
        return net.scalar_output(hidden).squeeze(-1) * 3

    module = CustomModule(compute_output)
    path = export_to_onnx(module, tmp_path, dynamo=dynamo, opset=18, batch_size=2, is_dynamic=True)
    assert_outputs_match(from_model(path), module, rows)


def test_onnx_export_keeps_float64(rows, tmp_path):
    module = create_all_activations_module().double()
    network = from_model(export_to_onnx(module, tmp_path))
    assert network.activations == ALL_ACTIVATIONS
    assert network.dtype == np.float64
    assert_allclose(network.predict(rows), module(torch.tensor(rows)).detach(), atol=1e-6)


def test_verification_tolerates_rounding_in_an_ill_conditioned_module(rows):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2), nn.BatchNorm1d(2))
    module[2].weight.data *= 1e-3
    module[2].bias.data += 1000
    module[3].running_mean.copy_(module[2].bias.data)
    module.extend([nn.Tanh(), nn.Linear(2, 1)])
    float64_module = copy.deepcopy(module).double().eval()
    expected = float64_module(torch.tensor(rows)).detach()
    assert_allclose(from_model(module).predict(rows), expected, atol=1e-6)


def test_external_data_of_the_default_exporter_is_read(tmp_path):
    module = nn.Sequential(nn.Linear(4, 300), nn.ReLU(), nn.Linear(300, 2))
    path = export_to_onnx(module, tmp_path, dynamo=True, opset=None)
    assert (tmp_path / "model.onnx.data").stat().st_size > 0
    assert from_model(str(path)) == from_model(module)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (CustomModule(apply_skip_connection), "skip connection"),
        (CustomModule(lambda net, x: torch.cat([net.first(x).relu(), x], 1)), "concatenation"),
        (CustomModule(lambda net, x: net.first(x).log_softmax(1)), "log_softmax"),
        (CustomModule(lambda net, x: net.first(x).argmax(1)), "ArgMax"),
        (CustomModule(lambda net, x: (net.first(x).tanh(), net.output(net.first(x)))), "heads"),
        (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), "LayerNormalization"),
        (nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 1, 2)), "Conv"),
    ],
)
def test_error_names_the_unsupported_onnx_operator(module, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_model(export_to_onnx(module, tmp_path))


UNIT_BOUNDS = torch.tensor([0.5, 1.0, 2.0, 3.0])


@pytest.mark.parametrize("is_onnx", [False, True])
@pytest.mark.parametrize(
    "forward_function",
    [
        lambda net, x: net.output(F.elu(net.first(x))).clamp(-1, 2),
        lambda net, x: net.output(net.first(x).relu()).clamp(max=0.5) * 3,
        lambda net, x: net.output(net.first(x).relu()).clamp(-1e7, 1e7),
        lambda net, x: net.output(F.relu6(net.first(x))),
        lambda net, x: net.output(F.hardtanh(net.first(x))),
        lambda net, x: net.first((x - net.mean).clamp(-5, 5)),
        lambda net, x: net.first(x.clamp(-UNIT_BOUNDS, UNIT_BOUNDS)),
        lambda net, x: net.first(torch.minimum(x, UNIT_BOUNDS)),
    ],
)
def test_clamp_is_imported_as_relu_layers(forward_function, is_onnx, rows, tmp_path):
    module = CustomModule(forward_function)
    network = from_model(export_to_onnx(module, tmp_path) if is_onnx else module)
    assert_outputs_match(network, module, 10 * rows)
