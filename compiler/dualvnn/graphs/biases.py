"""A pass that stores the bias of each fully connected layer as a vector."""

import numpy as np
import onnx

from dualvnn.graphs.structure import add_constant, copy_model, find_constant, infer_tensor_shapes, remove_unused_nodes
from dualvnn.graphs.surgery import NameGenerator


def flatten_biases(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with shape [n] for each bias of a Gemm, or of a MatMul and an Add, that has shape [1, n] or [].

    skl2onnx writes [1, n], on which alpha-beta-CROWN's bound propagation crashes.
    """
    graph = source.graph
    products = {node.output[0] for node in graph.node if node.op_type == "MatMul"}
    operands = [
        (node_index, operand_index)
        for node_index, node in enumerate(graph.node)
        for operand_index, name in enumerate(node.input)
        if (node.op_type, operand_index) == ("Gemm", 2)
        or (node.op_type == "Add" and name not in products and not products.isdisjoint(node.input))
    ]
    biases = {
        (node_index, operand_index): bias
        for node_index, operand_index in operands
        if (bias := find_constant(graph, graph.node[node_index].input[operand_index])) is not None
        and bias.ndim != 1
        and set(bias.shape[:-1]) <= {1}
    }
    if not biases:
        return source
    model, shapes = copy_model(source), infer_tensor_shapes(source)
    for (node_index, operand_index), bias in biases.items():
        node = model.graph.node[node_index]
        vector = np.broadcast_to(bias.ravel(), shapes.get(node.output[0], ())[-1:] or bias.size)
        node.input[operand_index] = add_constant(model.graph, name_generator("bias"), vector)
    remove_unused_nodes(model.graph)
    return model
