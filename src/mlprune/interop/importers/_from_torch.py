"""Import a PyTorch module by tracing a copy of it."""

import math
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from mlprune._utils import MAX_PARAMETERS, check_limit
from mlprune.data import TableLike
from mlprune.interop.common import (
    HALF_PRECISION_DTYPES,
    create_frozen_copy,
    deserialize_model_spec,
    isolate_torch_state,
)
from mlprune.interop.importers._graph import GraphNode, UnsupportedModelError
from mlprune.interop.importers._network_builder import to_network
from mlprune.interop.importers._refusals import format_refusal
from mlprune.interop.importers._torch_tracing import OutputSelector, trace_module
from mlprune.interop.importers._verification import (
    SourcePredictor,
    generate_export_columns,
    generate_probe_rows,
    verify_export_outputs,
    verify_outputs,
)
from mlprune.model import Model
from mlprune.network import Network

_UNSUPPORTED_MODULE_TYPES = (
    nn.modules.conv._ConvNd,
    nn.RNNBase,
    nn.Embedding,
    nn.EmbeddingBag,
    nn.MultiheadAttention,
)
_MAX_CANDIDATE_WIDTHS = 16
_TRACE_BATCH_SIZE = 7
_PROBE_ROW_COUNT = 21


def from_torch(
    source: nn.Module | torch.export.ExportedProgram, first_output_only: bool = False
) -> Model:
    """Import a module as it behaves in evaluation mode, or import an exported program.

    With `first_output_only`, any further tensors that the forward pass returns are ignored.
    """
    module = source if isinstance(source, nn.Module) else source.module()

    def select_outputs(result: object) -> list[torch.Tensor]:
        tensors = _flatten_outputs(result)
        return tensors[:1] if first_output_only else tensors

    # `to_torch` records the model's specification, and which of its submodules are the layers.
    export_record = vars(module).get("_mlprune")
    if export_record is not None:
        spec_json, submodule_count, layers_start, layers_stop = export_record
        export = cast(nn.Sequential, module)
        # The record is obsolete if submodules have since been added or removed.
        if len(export) == submodule_count:
            if export.levels:
                raise UnsupportedModelError(
                    "categorical inputs that are passed as level indices",
                    "Pass the model from which it was exported.",
                )
            # With an exposure, they are nested in the module that multiplies by it.
            layers = getattr(export[0], "layers", export)[layers_start:layers_stop]
            network = _import_network(layers, select_outputs)
            model = deserialize_model_spec(spec_json, _attach_names(network, module))
            # The record has the knots and their scaling, which `load_state_dict` may have replaced.
            if model.network.knot_positions is not None:
                _verify_full_export(export, model)
            return model

    network = _attach_names(_import_network(module, select_outputs), module)
    return Model.of(network, getattr(module, "classes_", None))


def create_torch_predictor(
    source: nn.Module | torch.export.ExportedProgram, model: Model
) -> SourcePredictor | None:
    """Return a predictor that runs a copy of `source`, or None if `to_torch` created `source`."""
    module = source if isinstance(source, nn.Module) else source.module()
    if "_mlprune" in vars(module):
        return None
    with isolate_torch_state():
        module, dtype = _create_evaluation_copy(module)
    declared_shape = _get_declared_shape(module)

    def predict_table(table: TableLike) -> np.ndarray:
        rows = torch.tensor(model.encode(table), dtype=dtype)
        with isolate_torch_state():
            return _run_batches(module, rows, declared_shape or rows.shape, _flatten_outputs)

    return SourcePredictor(predict=predict_table)


def _import_network(module: nn.Module, select_outputs: OutputSelector) -> Network:
    """Trace a copy of `module`, and verify the resulting network against that copy."""
    with isolate_torch_state():
        module, dtype = _create_evaluation_copy(module)
        output, input_shape = _trace_with_inferred_shape(module, dtype, select_outputs)
        network = to_network(output)

        rows = torch.from_numpy(generate_probe_rows(network, _PROBE_ROW_COUNT)).to(dtype)
        source_outputs = _run_batches(module, rows, input_shape, select_outputs)
        verify_outputs(network, rows.numpy(), source_outputs, np.float32)
    return network


def _verify_full_export(export: nn.Module, model: Model) -> None:
    """Verify `model` against an mlprune export, including its preprocessing and target decoding."""
    columns = generate_export_columns(model)
    used_columns = np.column_stack([columns[index] for index in model.encoding.used_columns])
    with isolate_torch_state():
        export, dtype = _create_evaluation_copy(export)
        outputs = export(torch.tensor(used_columns, dtype=dtype))
    verify_export_outputs(model, columns, outputs.numpy())


def _run_batches(
    module: nn.Module,
    rows: torch.Tensor,
    input_shape: tuple[int, ...],
    select_outputs: OutputSelector,
) -> np.ndarray:
    """Return the concatenated outputs of `module` for `rows`, in batches of `input_shape`."""
    batch_size = input_shape[0]
    batch_count = math.ceil(len(rows) / batch_size)
    # Indexing fills the last batch, and copies the rows, which the module may modify in place.
    padded_rows = rows[torch.arange(batch_count * batch_size) % len(rows)]
    batch_outputs = []
    for batch in padded_rows.reshape(batch_count, *input_shape):
        heads = [head.reshape(batch_size, -1).double() for head in select_outputs(module(batch))]
        batch_outputs.append(torch.hstack(heads))
    return torch.vstack(batch_outputs)[: len(rows)].numpy()


def _attach_names(network: Network, module: nn.Module) -> Network:
    """Return `network` with the input and output names that `module` stores as attributes."""
    return network.replace(
        input_names=_get_names(module, "input_names", network.n_inputs),
        output_names=_get_names(module, "output_names", network.n_outputs),
    )


def _get_names(module: nn.Module, attribute: str, expected_count: int) -> tuple[str, ...] | None:
    names = getattr(module, attribute, None)
    return names if isinstance(names, tuple) and len(names) == expected_count else None


def _collect_weights(module: nn.Module) -> list[torch.Tensor]:
    """Return the parameters, or the constants that replace them in frozen TorchScript."""
    parameters: list[torch.Tensor] = list(module.parameters())
    if parameters or not hasattr(module, "inlined_graph"):
        return parameters
    graph: Any = module.graph  # The stubs of torch.Graph lack findAllNodes.
    constants = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    return [constant for constant in constants if isinstance(constant, torch.Tensor)]


def _create_evaluation_copy(module: nn.Module) -> tuple[nn.Module, torch.dtype]:
    """Return a frozen CPU copy of `module`, and the floating-point type of its input."""
    weights = _collect_weights(module)
    weight_count = sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))
    check_limit(weight_count, MAX_PARAMETERS, "weights")
    module = create_frozen_copy(module).cpu()
    dtypes = {weight.dtype for weight in weights}
    if dtypes.intersection(HALF_PRECISION_DTYPES):
        return module.float(), torch.float32
    return module, torch.float64 if torch.float64 in dtypes else torch.float32


def _get_declared_shape(module: nn.Module) -> tuple[int, ...] | None:
    """Return the input shape of an exported program, or None for any other module."""
    if isinstance(module, torch.fx.GraphModule):
        for node in module.graph.nodes:
            if node.op == "placeholder" and isinstance(node.meta.get("val"), torch.Tensor):
                sizes = node.meta["val"].shape
                return tuple(size if isinstance(size, int) else size.node.hint for size in sizes)
    return None


def _list_candidate_shapes(module: nn.Module) -> list[tuple[int, ...]]:
    """Return the input shapes to try, starting with the most likely.

    An exported program declares its shape. Otherwise the width is inferred from weight matrices.
    """
    declared_shape = _get_declared_shape(module)
    if declared_shape is not None:
        return [declared_shape]

    tensors = [*_collect_weights(module), *module.buffers()]
    matrices = [tensor for tensor in tensors if tensor.ndim == 2]
    # nn.Linear stores its weight with the shape (outputs, inputs).
    input_widths = [matrix.shape[1] for matrix in matrices]
    output_widths = [matrix.shape[0] for matrix in matrices]
    distinct_widths = list(dict.fromkeys(input_widths + output_widths))
    # Parallel branches may each take a slice of the columns, so their widths are also summed.
    branch_widths = [width for width in input_widths if width not in output_widths]
    summed_widths = list(accumulate(branch_widths))
    widths = distinct_widths[:_MAX_CANDIDATE_WIDTHS] + summed_widths[1:_MAX_CANDIDATE_WIDTHS]
    return [(_TRACE_BATCH_SIZE, width) for width in widths]


def _trace_with_inferred_shape(
    module: nn.Module, dtype: torch.dtype, select_outputs: OutputSelector
) -> tuple[GraphNode, tuple[int, ...]]:
    """Trace `module` with the first input shape that works, and return the node and that shape."""
    errors: list[Exception] = []
    for input_shape in _list_candidate_shapes(module):
        try:
            return trace_module(module, input_shape, dtype, select_outputs), input_shape
        except Exception as error:  # The forward pass is user code, and may raise anything.
            errors.append(error)

    # Every shape failed, so the most specific cause is reported.
    for submodule in module.modules():
        if isinstance(submodule, _UNSUPPORTED_MODULE_TYPES):
            raise UnsupportedModelError(type(submodule).__name__)
    if not errors:
        raise UnsupportedModelError("no linear layer")
    for trace_error in errors:
        if isinstance(trace_error, UnsupportedModelError):
            raise trace_error
    first_error = errors[0]
    raise ValueError(
        format_refusal(
            "its forward pass must accept one tensor of shape "
            f"(rows, columns), but it raised {type(first_error).__name__}: {first_error}"
        )
    ) from first_error


def _flatten_outputs(result: object) -> list[torch.Tensor]:
    """Return, in order, the tensors in the possibly nested result of a forward pass."""
    if isinstance(result, dict | tuple | list) and result:
        items = result.values() if isinstance(result, dict) else result
        return [tensor for item in items for tensor in _flatten_outputs(item)]
    if not isinstance(result, torch.Tensor):
        raise UnsupportedModelError(
            f"a forward pass that returns a {type(result).__name__} instead of tensors",
            "Wrap it in a module that returns only the output tensors.",
        )
    return [result]
