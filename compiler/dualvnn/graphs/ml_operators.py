"""The operators of the ai.onnx.ml domain that scikit-learn's exporter writes, and their standard equivalents."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx.helper import make_node

from dualvnn.graphs.structure import (
    ML_DOMAIN,
    copy_model,
    find_int64_constant,
    get_attributes,
    get_opset,
    list_operands,
    replace_nodes,
    set_attributes,
)
from dualvnn.graphs.surgery import NameGenerator, NodeBuilder

_POST_TRANSFORMS = {b"LOGISTIC": "Sigmoid", b"SOFTMAX": "Softmax"}
_MIN_NORM = 1e-30  # a Normalizer maps zeros to zeros, where a plain division gives NaN
_REDUCE_SUM_AXES_INPUT_OPSET, _REDUCE_MAX_AXES_INPUT_OPSET = 13, 18  # earlier opsets have an attribute


def find_zip_map(graph: onnx.GraphProto, name: str) -> onnx.NodeProto | None:
    """Return the ZipMap that pairs scores with class labels to produce the value `name`, or None."""
    producers = {node.output[0]: node for node in graph.node if node.output and node.input}
    while (node := producers.pop(name, None)) and node.op_type == "Identity":
        name = node.input[0]
    return node if node and (node.domain, node.op_type) == (ML_DOMAIN, "ZipMap") else None


def separate_post_transforms(source: onnx.ModelProto) -> onnx.ModelProto:
    """Return `source` with the activation of each LinearClassifier as its own node, so that the logits are a tensor.

    Returns `source` itself if no LinearClassifier has an activation.
    """
    if not any(map(_get_post_transform, source.graph.node)):
        return source
    model = copy_model(source)
    replace_nodes(model.graph, (part for node in model.graph.node for part in _separate_post_transform(node)))
    return model


def _get_post_transform(node: onnx.NodeProto) -> str | None:
    if (node.domain, node.op_type) != (ML_DOMAIN, "LinearClassifier"):
        return None
    return _POST_TRANSFORMS.get(get_attributes(node).get("post_transform", b"NONE"))


def _separate_post_transform(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    if activation := _get_post_transform(node):
        probabilities_name, node.output[1] = node.output[1], f"{node.output[1]}/scores"
        set_attributes(node, post_transform="NONE")
        yield from (node, make_node(activation, [node.output[1]], [probabilities_name]))
    else:
        yield node


def lower_ml_operators(source: onnx.ModelProto, name_generator: NameGenerator) -> onnx.ModelProto:
    """Return `source` with standard operators for each operator in `_LOWERINGS`, or `source` if it has none."""
    if not any(node.domain == ML_DOMAIN and node.op_type in _LOWERINGS for node in source.graph.node):
        return source
    model = copy_model(source)
    builder = NodeBuilder(model.graph, name_generator)
    used_names = {name for node in model.graph.node for name in list_operands(node)} | {model.graph.output[0].name}
    for node in model.graph.node:
        # Only the last output is computed. The first output of a LinearClassifier is the predicted label.
        if node.domain == ML_DOMAIN and node.op_type in _LOWERINGS and used_names.isdisjoint(node.output[:-1]):
            _LOWERINGS[node.op_type](node, builder, get_opset(model))
            builder.nodes[-1].output[0] = node.output[-1]
        else:
            builder.nodes.append(node)
    replace_nodes(model.graph, builder.nodes)
    return model


def _lower_scaler(node: onnx.NodeProto, builder: NodeBuilder, opset: int) -> None:
    offset, scale = (np.array(get_attributes(node)[name], np.float32) for name in ("offset", "scale"))
    builder.add_node("Mul", builder.add_node("Sub", node.input[0], offset), scale)


def _lower_linear_model(node: onnx.NodeProto, builder: NodeBuilder, opset: int) -> None:
    attributes = get_attributes(node)
    labels = attributes.get("classlabels_ints") or attributes.get("classlabels_strings")
    bias = np.array(attributes.get("intercepts") or [0] * (len(labels or ()) or attributes.get("targets", 1)), "f4")
    weights = np.array(attributes["coefficients"], np.float32).reshape(len(bias), -1)
    builder.add_node("Gemm", node.input[0], weights, bias, transB=1)


def _lower_normalizer(node: onnx.NodeProto, builder: NodeBuilder, opset: int) -> None:
    def add_reduction(op: str, name: str, axes_input_opset: int) -> str:
        if opset >= axes_input_opset:
            reduced = builder.add_node(op, name, np.array([-1], np.int64), keepdims=1)
        else:
            reduced = builder.add_node(op, name, axes=[-1], keepdims=1)
        return builder.add_node("Add", reduced, np.array(_MIN_NORM, np.float32))

    x = node.input[0]
    match get_attributes(node).get("norm"):
        case b"L1":
            norm = add_reduction("ReduceSum", builder.add_node("Abs", x), _REDUCE_SUM_AXES_INPUT_OPSET)
        case b"L2":
            squares = builder.add_node("Mul", x, x)
            norm = builder.add_node("Sqrt", add_reduction("ReduceSum", squares, _REDUCE_SUM_AXES_INPUT_OPSET))
        case _:
            norm = add_reduction("ReduceMax", x, _REDUCE_MAX_AXES_INPUT_OPSET)
    builder.add_node("Div", x, norm)


def _lower_feature_extractor(node: onnx.NodeProto, builder: NodeBuilder, opset: int) -> None:
    indices = find_int64_constant(builder.graph, node.input[1])
    builder.add_node("Gather", node.input[0], node.input[1] if indices is None else indices.ravel(), axis=-1)


_LOWERINGS: dict[str, Callable[[onnx.NodeProto, NodeBuilder, int], None]] = {
    "ArrayFeatureExtractor": _lower_feature_extractor,
    "LinearClassifier": _lower_linear_model,
    "LinearRegressor": _lower_linear_model,
    "Normalizer": _lower_normalizer,
    "Scaler": _lower_scaler,
}
