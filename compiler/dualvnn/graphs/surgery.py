"""Graph rewrites with onnx-graphsurgeon: subgraph extraction, and workarounds for verifier crashes."""

import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from dualvnn.graphs.structure import add_constant

_ACTIVATIONS = {"LeakyRelu", "Relu", "Sigmoid", "Tanh"}


class NameGenerator:
    """A generator of tensor names that cannot collide with any name in the model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        existing_names = list(_iterate_names(model.graph))
        existing_names += [name for function in model.functions for node in function.node for name in node.output]
        candidates = (f"dv{number or ''}_" for number in count())
        self.name_prefix = next(
            prefix for prefix in candidates if not any(name.startswith(prefix) for name in existing_names)
        )
        self._name_count = 0

    def __call__(self, role: str) -> str:
        """Return a new unique name that contains `role`."""
        self._name_count += 1
        return f"{self.name_prefix}{role}{self._name_count - 1}"


class NodeBuilder:
    """A list of new nodes for `graph`, which receives their constant operands as initializers."""

    def __init__(self, graph: onnx.GraphProto, name_generator: NameGenerator) -> None:
        self.graph, self._name_generator = graph, name_generator
        self.nodes: list[onnx.NodeProto] = []

    def add_node(self, op: str, *operands: str | np.ndarray, **attributes: Any) -> str:
        """Append a node of type `op` and return its output name. Each array in `operands` becomes an initializer."""
        input_names = [
            operand if isinstance(operand, str) else add_constant(self.graph, self._name_generator("constant"), operand)
            for operand in operands
        ]
        self.nodes.append(onnx.helper.make_node(op, input_names, [self._name_generator(op.lower())], **attributes))
        return str(self.nodes[-1].output[0])


def _iterate_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    for node in graph.node:
        yield from (node.name, *node.output)
        for attribute in node.attribute:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _iterate_names(subgraph)


def import_graph(model: onnx.ModelProto) -> gs.Graph:
    """Return `model` as a sorted onnx-graphsurgeon graph, with Constant nodes as initializers."""
    graph = gs.import_onnx(model)
    for node in graph.nodes:
        value = node.attrs.get("value")
        if node.op == "Constant" and isinstance(value, gs.Constant):
            node.outputs.pop().to_constant(value.values)
    return graph.cleanup().toposort()


def move_activations_before_reshapes(graph: gs.Graph, name_generator: NameGenerator) -> None:
    """Swap each activation with a preceding Reshape or Flatten, on which alpha-beta-CROWN's branching crashes."""
    changed = True
    while changed:
        changed = False
        for node in graph.nodes:
            producers = node.inputs[0].inputs if node.op in _ACTIVATIONS else []
            if producers and producers[0].op in ("Flatten", "Reshape"):
                reshape, activation_output = producers[0], gs.Variable(name_generator("active"))
                graph.layer(op=node.op, inputs=reshape.inputs[:1], outputs=[activation_output], attrs=dict(node.attrs))
                node.op, node.attrs = reshape.op, dict(reshape.attrs)
                node.inputs = [activation_output, *reshape.inputs[1:]]
                changed = True


def add_noise_branch(graph: gs.Graph, layers: list[gs.Node], name_generator: NameGenerator) -> gs.Variable:
    """Rewrite f(x) as f(x + r), where f is `layers`, and return the new input r.

    `layers` must be shape operators followed by a Conv. A copy of them without the bias is applied to r, and the two
    results are added.
    """
    *shape_layers, conv = layers
    sum_tensor, weights = conv.outputs[0], conv.inputs[1]
    conv.outputs = [gs.Variable(name_generator("part"))]
    zero_bias = gs.Constant(name_generator("bias"), np.zeros(weights.shape[0], np.float32))
    r = branch_output = gs.Variable(name_generator("noise"))
    for node, operands in [*((layer, layer.inputs[1:]) for layer in shape_layers), (conv, [weights, zero_bias])]:
        outputs = [gs.Variable(name_generator("part"))]
        (branch_output,) = graph.layer(
            op=node.op, inputs=[branch_output, *operands], outputs=outputs, attrs=dict(node.attrs)
        )
    graph.layer(op="Add", inputs=[conv.outputs[0], branch_output], outputs=[sum_tensor])
    return r


def replace_with_flat_input(
    graph: gs.Graph, tensor: gs.Variable, shape: tuple[int, ...], name_generator: NameGenerator
) -> gs.Variable:
    """Disconnect `tensor`, of `shape`, from its producer, and return a new [1, n] input that supplies it."""
    flat_shape = (1, math.prod(shape))
    tensor.inputs.clear()
    flat_input = tensor
    if shape != flat_shape:
        flat_input = gs.Variable(name_generator("flat"))
        graph.layer(op="Reshape", inputs=[flat_input, _make_shape_constant(shape, name_generator)], outputs=[tensor])
    flat_input.dtype, flat_input.shape = np.float32, flat_shape
    return flat_input


def export_graph(graph: gs.Graph, name_generator: NameGenerator) -> onnx.GraphProto:
    """Return `graph` as a sorted GraphProto without unused nodes, shared initializers or shape annotations."""
    _copy_shared_initializers(graph.cleanup().toposort(), name_generator)
    result: onnx.GraphProto = gs.export_onnx(graph).graph
    del result.value_info[:]
    result.name, result.doc_string = "dualvnn", ""
    return result


def _copy_shared_initializers(graph: gs.Graph, name_generator: NameGenerator) -> None:
    """Give each use of an initializer its own copy.

    alpha-beta-CROWN's `merge_bn` writes an initializer once for each use, and then rejects the duplicate names.
    """
    used_names = set()
    for node in graph.nodes:
        for index, tensor in enumerate(list(node.inputs)):
            if isinstance(tensor, gs.Constant) and tensor.name in used_names:
                node.inputs[index] = gs.Constant(name_generator("copy"), tensor.values)
            used_names.add(tensor.name)


def _make_shape_constant(shape: tuple[int, ...], name_generator: NameGenerator) -> gs.Constant:
    return gs.Constant(name_generator("shape"), np.array([-1 if shape[0] == 1 else shape[0], *shape[1:]], np.int64))
