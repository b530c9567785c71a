"""Conversion of a model to the newest opset that verifiers support."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx.helper import make_node

from dualvnn.graphs.structure import STANDARD_DOMAINS, copy_model, get_opset, replace_nodes
from dualvnn.graphs.surgery import NameGenerator

MAX_IR_VERSION = 8
MAX_OPSET = 17


def convert_opset(model: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Convert `model` to `MAX_OPSET` with onnx's converter, which cannot downgrade Gelu, Split, Pad and others."""
    if get_opset(model) <= MAX_OPSET:
        return model
    return _remove_unknown_attributes(onnx.version_converter.convert_version(model, MAX_OPSET))


def override_opset(model: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return a copy of `model` that declares `MAX_OPSET`, with its Gelu and Reduce nodes lowered.

    Most later opsets add only data types or attributes, so this is usually enough. The caller must compare the outputs.
    """
    if get_opset(model) <= MAX_OPSET:
        return model
    result = copy_model(model)
    graph = result.graph
    replace_nodes(graph, (lowered_node for node in graph.node for lowered_node in _lower_node(node, graph)))
    for entry in result.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            entry.version = MAX_OPSET
    return _remove_unknown_attributes(result)


def _lower_node(node: onnx.NodeProto, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield the `MAX_OPSET` equivalent of `node`."""
    if node.op_type == "Gelu" and not node.domain:
        yield from _expand_gelu(node, graph)
        return
    if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":  # `axes` is an attribute in opset 17
        for axes in [tensor for tensor in graph.initializer if tensor.name in node.input[1:]]:
            node.attribute.append(onnx.helper.make_attribute("axes", onnx.numpy_helper.to_array(axes).tolist()))
            del node.input[1:]
    yield node


def _expand_gelu(node: onnx.NodeProto, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return elementary nodes that compute the Gelu `node`, and add their constants to `graph`.

    The formula is x (1 + erf(x / sqrt 2)) / 2, or x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2 for the tanh
    approximation.
    """
    nodes: list[onnx.NodeProto] = []

    def add_node(op: str, *operands: str | float) -> str:
        name = f"{node.output[0]}/gelu{len(nodes)}"
        input_names = [operand if isinstance(operand, str) else f"{name}/factor" for operand in operands]
        if not isinstance(operands[-1], str):
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(operands[-1], np.float32), input_names[-1]))
        nodes.append(make_node(op, input_names, [name]))
        return name

    x = node.input[0]
    if any(attribute.s == b"tanh" for attribute in node.attribute):
        cubic = add_node("Add", x, add_node("Mul", add_node("Mul", x, add_node("Mul", x, x)), 0.044715))
        gate = add_node("Tanh", add_node("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = add_node("Erf", add_node("Div", x, math.sqrt(2)))
    add_node("Mul", add_node("Mul", x, add_node("Add", gate, 1.0)), 0.5)
    nodes[-1].output[0] = node.output[0]
    return nodes


def _remove_unknown_attributes(model: onnx.ModelProto) -> onnx.ModelProto:
    for node in model.graph.node:
        if node.domain == "":
            schema_attributes = onnx.defs.get_schema(node.op_type, MAX_OPSET).attributes
            known_attributes = [attribute for attribute in node.attribute if attribute.name in schema_attributes]
            del node.attribute[:]
            node.attribute.extend(known_attributes)
    return model
