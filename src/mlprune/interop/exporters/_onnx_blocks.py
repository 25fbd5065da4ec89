"""A loop that runs an ONNX graph on blocks of rows.

A runtime computes each node for the whole batch. In blocks, the intermediate tensors stay in the
cache, and their memory does not depend on the number of rows.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_MAX_BLOCK_ROW_COUNT = 4096


def wrap_in_block_loop(graph: onnx.GraphProto, create_name: Callable[[str], str]) -> None:
    """Move the nodes of `graph`, whose inputs and output are matrices, into the body of a loop.

    The blocks have equal sizes, so the output of the last is padded. `create_name` converts a stem
    to a tensor name that no graph input has.
    """
    nodes: list[onnx.NodeProto] = []
    node_numbers = count()

    def emit(operator: str, *operands: str | list[int], **attributes: Any) -> str:
        input_names = []
        for operand in operands:
            if isinstance(operand, list):
                name = create_name(f"constant_{len(graph.initializer)}")
                graph.initializer.append(numpy_helper.from_array(np.array(operand, np.int64), name))
                operand = name
            input_names.append(operand)
        name = create_name(f"loop_{operator.lower()}_{next(node_numbers)}")
        nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def emit_row_count(matrix: str) -> str:
        return emit("Shape", matrix, end=1)

    (output,) = graph.output
    row_count = emit_row_count(graph.input[0].name)
    block_count = emit("Add", emit("Div", row_count, [_MAX_BLOCK_ROW_COUNT]), [1])
    block_size = emit("Div", emit("Add", row_count, emit("Sub", block_count, [1])), block_count)
    body_start = len(nodes)

    iteration = helper.make_tensor_value_info(create_name("iteration"), TensorProto.INT64, [])
    condition = helper.make_tensor_value_info(create_name("condition"), TensorProto.BOOL, [])
    start = emit("Mul", iteration.name, block_size)
    stop = emit("Add", start, block_size)
    block_names = {info.name: emit("Slice", info.name, start, stop, [0]) for info in graph.input}
    block_names[output.name] = create_name("block_output")
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [block_names.get(name, name) for name in names]
        nodes.append(node)
    padding = emit("Sub", block_size, emit_row_count(block_names[output.name]))
    padded_output = emit("Pad", block_names[output.name], emit("Mul", padding, [0, 0, 1, 0]))
    output_type = output.type.tensor_type
    column_count = output_type.shape.dim[1].dim_value
    body_outputs = [
        helper.make_tensor_value_info(emit("Identity", condition.name), TensorProto.BOOL, []),
        helper.make_tensor_value_info(padded_output, output_type.elem_type, [None, column_count]),
    ]
    body = helper.make_graph(
        nodes[body_start:],
        "block",
        [iteration, condition],
        body_outputs,
        value_info=graph.value_info,
    )

    del nodes[body_start:]
    blocks = emit("Loop", emit("Squeeze", block_count), "", body=body)
    emit("Slice", emit("Flatten", blocks, axis=2), [0], row_count, [0])
    nodes[-1].output[0] = output.name
    del graph.node[:]
    del graph.value_info[:]
    graph.node.extend(nodes)
