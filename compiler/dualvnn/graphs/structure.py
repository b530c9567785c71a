"""Queries and in-place edits on ONNX protobuf messages."""

import math
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx

STANDARD_DOMAINS = ("", "ai.onnx")
ML_DOMAIN = "ai.onnx.ml"
RESHAPE_OPS = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}

_ELEMENTWISE_OPS = {"Add", "Cast", "Div", "Identity", "Mul", "Sub"}
_MAX_SHAPE_OPERAND_SIZE = 64  # larger initializers are weights, whose values no shape depends on


def get_opset(model: onnx.ModelProto) -> int:
    """Return the version of the standard ONNX opset that `model` imports, or 0 if it imports none."""
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def get_operator_types(model: onnx.ModelProto) -> set[str]:
    """Return the operator types in the main graph of `model`."""
    return {node.op_type for node in model.graph.node}


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attribute values of `node` by name. Strings are bytes."""
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def set_attributes(node: onnx.NodeProto, **values: Any) -> None:
    """Set the attributes of `node` that `values` names. None deletes an attribute."""
    attributes = [attribute for attribute in node.attribute if attribute.name not in values]
    attributes += [onnx.helper.make_attribute(name, value) for name, value in values.items() if value is not None]
    del node.attribute[:]
    node.attribute.extend(attributes)


def get_declared_shape(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    """Return the declared shape of `value`, with 0 for each symbolic dimension."""
    return tuple(max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim)


def set_declared_shape(value: onnx.ValueInfoProto, shape: tuple[int, ...]) -> None:
    """Declare `value` as a float32 tensor of `shape`."""
    value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape))


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a deep copy of `model` without its intermediate shape annotations, which an edit can invalidate."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.value_info[:]
    return result


def add_constant(graph: onnx.GraphProto, name: str, values: np.ndarray) -> str:
    """Add `values` to `graph` as the initializer `name`, and return `name`."""
    graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return name


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Replace the nodes of `graph` with `nodes`, which may be computed lazily from them."""
    new_nodes = list(nodes)
    del graph.node[:]
    graph.node.extend(new_nodes)


def list_operands(node: onnx.NodeProto) -> list[str]:
    """Return the input names of `node` and of the nodes in its subgraphs."""
    return [name for nested_node in _iterate_nested_nodes([node]) for name in nested_node.input if name]


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Sort the nodes of `graph` topologically, unless they are sorted. Raises ValueError for a cycle."""
    producer_indices = {name: index for index, node in enumerate(graph.node) for name in node.output}
    dependencies = {
        index: [producer_indices[name] for name in list_operands(node) if name in producer_indices]
        for index, node in enumerate(graph.node)
    }
    if any(dependency > index for index, indices in dependencies.items() for dependency in indices):
        replace_nodes(graph, (graph.node[index] for index in TopologicalSorter(dependencies).static_order()))


def find_data_tensors(graph: onnx.GraphProto) -> set[str]:
    """Return the tensors of the sorted `graph` that depend on the values of its input, and not only on its shape."""
    names = {graph.input[0].name}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not names.isdisjoint(list_operands(node)):
            names.update(filter(None, node.output))
    return names


def infer_tensor_shapes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """Return the static shape of each tensor in the main graph of `model` for which onnx can infer one."""
    graph = onnx.GraphProto(node=model.graph.node, input=model.graph.input, output=model.graph.output)
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= _MAX_SHAPE_OPERAND_SIZE:
            graph.initializer.append(tensor)
        else:  # only declared, so that the weights are not copied
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    skeleton = onnx.ModelProto(
        graph=graph, ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    graph = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    return {tensor.name: tuple(tensor.dims) for tensor in graph.initializer} | {
        value.name: shape
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape") and all(shape := get_declared_shape(value))
    }


def iterate_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node of `model`, including those in subgraphs and local functions."""
    for body in (model.graph.node, *(function.node for function in model.functions)):
        yield from _iterate_nested_nodes(body)


def iterate_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every initializer and tensor attribute of `model`, including those in subgraphs and local functions."""
    yield from model.graph.initializer
    for node in iterate_nodes(model):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors, *attribute.g.initializer)


def has_utf8_names(model: onnx.ModelProto) -> bool:
    """Return whether all names in `model` are valid UTF-8. Protobuf returns bytes for those that are not."""
    graph = model.graph
    names = [item.name for item in (graph, *graph.input, *graph.output, *iterate_tensors(model))]
    names += [entry.domain for entry in model.opset_import]
    for node in iterate_nodes(model):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute)]
    return all(isinstance(name, str) for name in names)


def find_input_reshape(graph: onnx.GraphProto, tensor_name: str) -> tuple[int, ...] | None:
    """Return the target shape of a Reshape that follows the input `tensor_name` after only elementwise operators.

    Returns () for a Flatten or a non-constant target, and None if the input is not reshaped.
    """
    for node in graph.node:
        if tensor_name not in node.input or node.op_type == "Shape":
            continue
        if node.op_type == "Flatten":
            return ()
        if node.op_type == "Reshape":
            target = find_int64_constant(graph, node.input[-1])
            return () if target is None else tuple(target.ravel().tolist())
        if node.op_type not in _ELEMENTWISE_OPS:
            break
        tensor_name = node.output[0]
    return None


def find_constant(graph: onnx.GraphProto, name: str) -> np.ndarray | None:
    """Return the value of tensor `name` if it is an initializer or the output of a Constant node, otherwise None."""
    attributes = (a for n in graph.node if n.op_type == "Constant" and name in n.output for a in n.attribute)
    values = (*(t for t in graph.initializer if t.name == name), *map(onnx.helper.get_attribute_value, attributes))
    for value in values:
        if isinstance(value, onnx.TensorProto) and not onnx.external_data_helper.uses_external_data(value):
            return onnx.numpy_helper.to_array(value)
        if isinstance(value, float):
            return np.array(value, np.float32)
    return None


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """Delete the nodes and initializers on which no output depends. The nodes need not be sorted."""
    producers = {name: node for node in graph.node for name in node.output if name}
    used, pending = set(), [value.name for value in graph.output]
    while pending:
        name = pending.pop()
        if name in producers and name not in used:
            pending += list_operands(producers[name])
        used.add(name)
    for index in reversed(range(len(graph.node))):
        if used.isdisjoint(graph.node[index].output):
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def has_supported_subgraph_types(model: onnx.ModelProto) -> bool:
    """Return whether no subgraph of `model` has an optional or map value, which onnx-graphsurgeon cannot export."""
    graphs = [attribute.g for node in iterate_nodes(model) for attribute in node.attribute]
    values = (value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info))
    value_types = {value.type.WhichOneof("value") for value in values if value.HasField("type")}
    return value_types <= {"sequence_type", "sparse_tensor_type", "tensor_type"}


def _iterate_nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _iterate_nested_nodes(subgraph.node)


def find_int64_constant(graph: onnx.GraphProto, name: str) -> np.ndarray | None:
    """Return the value of tensor `name` if it is an int64 constant, otherwise None."""
    value = find_constant(graph, name)
    return value if value is not None and value.dtype == np.int64 else None
