"""Random networks, and PyTorch reference implementations that share no code with the kernels."""

from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from mlprune import Network

HIDDEN_ACTIVATIONS = [
    "identity", "tanh", "logistic", "relu", "leaky_relu", ("leaky_relu", 0.3), "elu", ("elu", 0.7),
    "softplus", ("softplus", 2.5), "gelu", "gelu_tanh", "silu",
]  # fmt: skip
OUTPUT_ACTIVATIONS = ["identity", "softmax", "logistic", "tanh", "identity"]
TOLERANCE = {np.float32: 1e-4, np.float64: 1e-10}


def make_random_network(
    sizes, hidden="tanh", output="identity", dtype=np.float64, seed=0, scaled=False
):
    """Return a network with random weights and, if `scaled`, random input and output scaling."""
    rng = np.random.default_rng(seed)
    scaling = {}
    if scaled:
        for side, size in ("input", sizes[0]), ("output", sizes[-1]):
            scaling[f"{side}_offset"] = rng.normal(size=size)
            scaling[f"{side}_scale"] = rng.uniform(0.5, 2, size) * rng.choice([-1, 1], size)
    shapes = list(pairwise(sizes))
    weights = [
        (rng.normal(size=shape) / np.sqrt(max(1, shape[0]))).astype(dtype) for shape in shapes
    ]
    biases = [rng.normal(0, 0.3, shape[1]).astype(dtype) for shape in shapes]
    activations = [hidden] * (len(shapes) - 1) + [output]
    return Network(weights, biases, activations, **scaling)


def add_random_knots(network, rng):
    """Give the first input, and about two thirds of the others, a piecewise-linear function."""
    shape = (network.n_inputs, 19)
    counts = rng.integers(2, shape[1] + 1, shape[0]) * (rng.random(shape[0]) < 2 / 3)
    counts[0] = 8
    is_knot = np.arange(shape[1]) < counts[:, None]
    positions = np.sort(np.where(is_knot, rng.normal(size=shape), np.nan))
    values = np.where(is_knot, rng.normal(0, 0.5, shape).cumsum(axis=1), np.nan)
    return network.replace(knot_positions=positions, knot_values=values)


def make_random_case(seed, dtype=np.float64, width_limit=40):
    """Return a network with random depth, widths, activations and scaling, and inputs for it."""
    rng = np.random.default_rng(seed)
    layer_count = rng.integers(1, 5)
    input_widths = rng.integers(1, width_limit, layer_count)
    output_count = rng.integers(1, 8)
    sizes = [*input_widths, output_count]
    hidden = HIDDEN_ACTIVATIONS[seed % len(HIDDEN_ACTIVATIONS)]
    output = OUTPUT_ACTIVATIONS[seed % len(OUTPUT_ACTIVATIONS)]
    if output == "softmax" and output_count == 1:
        output = "identity"
    network = make_random_network(sizes, hidden, output, dtype, seed, scaled=seed % 2 == 1)
    row_count = rng.choice([1, 3, 17, 64, 333])
    return network, rng.normal(size=(row_count, sizes[0])).astype(dtype)


def to_tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float64)


def apply_activation(activation, z):
    """Apply an activation, which is a name or a (name, parameter) pair, to the tensor `z`."""
    if isinstance(activation, str):
        activation = (activation, None)
    name, parameter = activation
    functions = {
        "identity": lambda: z,
        "tanh": lambda: torch.tanh(z),
        "logistic": lambda: torch.sigmoid(z),
        "relu": lambda: torch.relu(z),
        "softmax": lambda: torch.softmax(z, -1),
        "leaky_relu": lambda: functional.leaky_relu(z, 0.01 if parameter is None else parameter),
        "elu": lambda: functional.elu(z, 1.0 if parameter is None else parameter),
        "softplus": lambda: functional.softplus(z, 1.0 if parameter is None else parameter, 50),
        "gelu": lambda: functional.gelu(z),
        "gelu_tanh": lambda: functional.gelu(z, approximate="tanh"),
        "silu": lambda: z * torch.sigmoid(z),
    }
    return functions[name]()


def apply_knots(network, x):
    """Apply the functions of the scaled inputs `x`, each as a sum of ramps."""
    columns = list(x.unbind(-1))
    for index in np.flatnonzero(network.knot_counts):
        positions = to_tensor(network.knot_positions[index, : network.knot_counts[index]])
        values = to_tensor(network.knot_values[index, : network.knot_counts[index]])
        ramps = ((columns[index][..., None] - positions[:-1]) / positions.diff()).clamp(0, 1)
        columns[index] = values[0] + ramps @ values.diff()
    return torch.stack(columns, -1)


def to_torch_function(network, start=0, stop=None):
    """Return the network, or its layers from `start` to `stop`, as a float64 PyTorch function."""

    def convert_scaling(vector, default):
        return default if vector is None else to_tensor(vector)

    layers = [
        (to_tensor(weight), to_tensor(bias), activation)
        for weight, bias, activation in zip(
            network.weights, network.biases, network.activations, strict=True
        )
    ]
    input_offset = convert_scaling(network.input_offset, 0)
    input_scale = convert_scaling(network.input_scale, 1)
    output_offset = convert_scaling(network.output_offset, 0)
    output_scale = convert_scaling(network.output_scale, 1)

    def forward(x):
        if start == 0:
            x = (x - input_offset) / input_scale
            if network.knot_positions is not None:
                x = apply_knots(network, x)
        for weight, bias, activation in layers[start:stop]:
            x = apply_activation(activation, x @ weight + bias)
        if stop is None:
            x = x * output_scale + output_offset
        return x

    return forward


def compute_reference_values(network, X, stop=None):
    """Return the reference outputs or, with `stop`, the inputs of that layer."""
    return to_torch_function(network, 0, stop)(to_tensor(X)).numpy()


def compute_reference_jacobian(network, X, layer=0):
    """Return each row's reference Jacobian with respect to the inputs of `layer`."""
    nodes = to_tensor(compute_reference_values(network, X, layer) if layer else X)
    compute_jacobians = torch.func.vmap(torch.func.jacrev(to_torch_function(network, layer)))
    return compute_jacobians(nodes).numpy()


def assert_close(actual, expected, tolerance=1e-10):
    """Assert equality to within `tolerance` times the largest expected magnitude."""
    assert np.shape(actual) == np.shape(expected)
    scale = max(np.abs(expected).max(initial=0), 1e-3)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
