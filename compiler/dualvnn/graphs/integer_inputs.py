"""Conversion of an integer image input to float32, because a blurred image has fractional pixel values."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx.helper import make_node

from dualvnn.graphs.runtime import GraphError
from dualvnn.graphs.structure import (
    RESHAPE_OPS,
    add_constant,
    copy_model,
    find_constant,
    get_attributes,
    list_operands,
    replace_nodes,
    set_attributes,
)

_FLOAT = onnx.TensorProto.FLOAT
# The integer types that contain every 8-bit pixel value.
INTEGER_INPUT_TYPES = {
    onnx.TensorProto.DataType.Value(name) for name in ("UINT8", "UINT16", "UINT32", "UINT64", "INT16", "INT32", "INT64")
}
_DATA_MOVEMENT_OPS = RESHAPE_OPS | {"Concat", "Expand", "Gather", "Identity", "Slice", "Split", "Tile", "Transpose"}


def convert_integer_input(source: onnx.ModelProto) -> onnx.ModelProto:
    """Return `source` with a float32 input, or `source` itself if it has one.

    Raises GraphError if the graph computes on the integers, because that has no meaning for fractional values.
    """
    if source.graph.input[0].type.tensor_type.elem_type == _FLOAT:
        return source
    model = copy_model(source)
    model.graph.input[0].type.tensor_type.elem_type = _FLOAT
    replace_nodes(model.graph, _convert_nodes(model.graph))
    return model


def _convert_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    integer_names = {graph.input[0].name}
    for node in graph.node:
        if integer_names.isdisjoint(list_operands(node)) or node.op_type in ("Shape", "Size"):
            yield node
        elif node.op_type == "DequantizeLinear":
            yield from _expand_dequantisation(node, graph)
        elif node.op_type == "Cast":
            if get_attributes(node)["to"] in INTEGER_INPUT_TYPES:
                set_attributes(node, to=_FLOAT)
                integer_names.update(node.output)
            yield node
        elif node.op_type in _DATA_MOVEMENT_OPS and node.input[0] in integer_names:
            integer_names.update(node.output)
            yield node
        else:
            raise GraphError(f"it applies {node.op_type} to the integer pixels before any Cast to float32")


def _expand_dequantisation(node: onnx.NodeProto, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield (x - zero_point) * scale for the DequantizeLinear `node`. Raises GraphError unless both are scalars."""
    x, scale_name, *zero_point_names = filter(None, node.input)
    scale = find_constant(graph, scale_name)
    zero_point = find_constant(graph, zero_point_names[0]) if zero_point_names else np.zeros(())
    if scale is None or zero_point is None or scale.size > 1:
        raise GraphError("its DequantizeLinear has no constant scalar scale and zero point")
    offset_name = add_constant(graph, f"{node.output[0]}/zero_point", zero_point.astype(np.float32))
    yield make_node("Sub", [x, offset_name], [centered_name := f"{node.output[0]}/centered"])
    yield make_node("Mul", [centered_name, scale_name], list(node.output))
