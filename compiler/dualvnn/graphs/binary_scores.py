"""Binary classifiers with one score y and a decision threshold t, as the two classes [0, y - t]."""

import math
from functools import cache

import numpy as np
import onnx
from onnx.helper import make_node

from dualvnn.graphs.activations import COPY_OPERATORS, ODD_ACTIVATIONS, LogitsTensor, replace_output
from dualvnn.graphs.structure import add_constant, copy_model, find_constant, get_attributes, remove_unused_nodes

type Interval = tuple[float, float]

_UNBOUNDED = (-math.inf, math.inf)
_OUTPUT_RANGES: dict[str, Interval] = {
    **dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys((*ODD_ACTIVATIONS, "Sign"), (-1, 1)),  # only the symmetry of these ranges matters
    **dict.fromkeys(("Abs", "Exp", "Relu", "Softplus", "Sqrt"), (0, math.inf)),
    "LogSoftmax": (-math.inf, 0),
}
_POOLING_OPS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin"}
_RANGE_PRESERVING_OPS = COPY_OPERATORS | _POOLING_OPS | {"ArrayFeatureExtractor", "Gather", "Slice", "Split"}
_LINEAR_OPS = {"BatchNormalization", "Conv", "Einsum", "Gemm", "LinearClassifier", "LinearRegressor", "MatMul"}


def find_decision_threshold(graph: onnx.GraphProto) -> float | None:
    """Return 0.5 if the output of `graph` is a probability, 0 if it is a logit, and None if it is evidently neither.

    The evidence is the range that the operators after the last linear layer allow: [0, 1], or symmetric about 0.
    """
    producers = {name: node for node in graph.node for name in node.output}
    has_softmax = any(node.op_type in ("Softmax", "LogSoftmax") for node in graph.node)

    def is_dense_output(name: str) -> bool:
        return name in producers and producers[name].op_type == "Gemm"

    @cache
    def compute_range(name: str) -> Interval | None:
        if (constant := find_constant(graph, name)) is not None:
            return float(constant.min()), float(constant.max())
        node = producers.get(name)
        if node is None:
            return _UNBOUNDED
        if _is_weighted_mean(graph, node) and compute_range(node.input[0]) == (0, 1):
            return None if has_softmax else (0, 1)
        if node.op_type in _POOLING_OPS and has_softmax and compute_range(node.input[0]) != _UNBOUNDED:
            return None  # a confidence, such as the largest probability, does not cross a threshold with the class
        if node.op_type in ("ReduceMax", "ReduceMin") and is_dense_output(node.input[0]):
            return None  # the largest of several class logits
        if node.op_type in _LINEAR_OPS:
            return _UNBOUNDED if get_attributes(node).get("post_transform", b"NONE") == b"NONE" else None
        if node.op_type in _OUTPUT_RANGES:
            return _OUTPUT_RANGES[node.op_type]
        if node.op_type in _RANGE_PRESERVING_OPS:
            return compute_range(node.input[0])
        operand_ranges = [compute_range(operand) if operand else _UNBOUNDED for operand in node.input]
        known_ranges = [operand_range for operand_range in operand_ranges if operand_range]
        return _combine_ranges(node, known_ranges) if known_ranges == operand_ranges else None

    match compute_range(graph.output[0].name):
        case (lower, upper) if abs(lower) < 1e-3 and abs(upper - 1) < 1e-3:  # Keras clips to [1e-7, 1 - 1e-7]
            return 0.5
        case (lower, upper) if lower == -upper < 0:
            return 0
    return None


def _is_weighted_mean(graph: onnx.GraphProto, node: onnx.NodeProto) -> bool:
    """Return whether `node` multiplies by constant weights that are nonnegative and sum to 1, and adds no bias."""
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    weights, *biases = (find_constant(graph, name) for name in node.input[1:] if name)
    if weights is None or any(bias is None or bias.any() for bias in biases):
        return False
    return bool(weights.min() >= 0) and math.isclose(float(weights.sum()), 1, abs_tol=1e-3)


def _combine_ranges(node: onnx.NodeProto, ranges: list[Interval]) -> Interval | None:
    """Return the range of the output of `node` for operands in `ranges`, or None for an unknown operator."""
    match node.op_type, ranges:
        case "Neg", [(lower, upper)]:
            return -upper, -lower
        case "Add" | "Sum", _:
            return sum(lower for lower, _ in ranges), sum(upper for _, upper in ranges)
        case "Sub", [left, right]:
            return left[0] - right[1], left[1] - right[0]
        case "Mul", [left, right]:
            products = [a * b if a and b else 0 for a in left for b in right]
            return min(products), max(products)
        case "Reciprocal", [(lower, upper)] if lower > 0:
            return 1 / upper, 1 / lower
        case "Div", [left, (lower, upper)] if lower > 0:
            return _combine_ranges(onnx.NodeProto(op_type="Mul"), [left, (1 / upper, 1 / lower)])
        case "Mean" | "Concat", _:
            return min(lower for lower, _ in ranges), max(upper for _, upper in ranges)
        case "LeakyRelu" | "PRelu" | "ReduceSum", [operand_range, *_] if operand_range == _UNBOUNDED:
            return _UNBOUNDED
        case "Clip", [(lower, upper), *limits]:
            attributes, (minimum, maximum) = get_attributes(node), [*limits, _UNBOUNDED, _UNBOUNDED][:2]
            return max(lower, attributes.get("min", minimum[0])), min(upper, attributes.get("max", maximum[1]))
    return None


def has_threshold_at_zero(logit: LogitsTensor) -> bool:
    """Return whether the activations after `logit` map 0 to the decision threshold of the network's output."""
    return len(logit.activations) == 1 and logit.activations[0] in {"Sigmoid", *ODD_ACTIVATIONS}


def expand_to_two_classes(graph: onnx.GraphProto, score_shape: tuple[int, ...], threshold: float) -> None:
    """Replace the output y of `graph`, which has `score_shape` and one element, with [[0, y - threshold]]."""
    replace_output(graph, LogitsTensor(graph.output[0].name, score_shape, is_float32=True, activations=()))
    score_name = graph.output[0].name
    graph.output[0].name = f"{score_name}/two_classes"
    graph.node.append(_make_two_class_gemm(graph, score_name, graph.output[0].name, threshold))


def replace_complementary_probabilities(source: onnx.ModelProto) -> onnx.ModelProto:
    """Return `source` with its Concat [1 - p, p], where p = Sigmoid(z), as the equal Softmax of [0, z].

    scikit-learn's binary classifiers end in that Concat, which hides their logit. Returns `source` if it has none.
    """
    producers = {name: node for node in source.graph.node for name in node.output}
    for index, node in enumerate(source.graph.node):
        if node.op_type != "Concat" or get_attributes(node).get("axis") not in (1, -1):
            continue
        match [producers.get(name) for name in node.input]:
            case [onnx.NodeProto(op_type="Sub") as complement, onnx.NodeProto(op_type="Sigmoid") as sigmoid] if (
                complement.input[1] == sigmoid.output[0]
                and (minuend := find_constant(source.graph, complement.input[0])) is not None
                and minuend.ravel().tolist() == [1]
            ):
                model, logits_name = copy_model(source), f"{node.output[0]}/two_classes"
                graph = model.graph
                graph.node[index].CopyFrom(make_node("Softmax", [logits_name], list(node.output), axis=1))
                graph.node.insert(index, _make_two_class_gemm(graph, sigmoid.input[0], logits_name, 0))
                remove_unused_nodes(graph)
                return model
    return source


def _make_two_class_gemm(graph: onnx.GraphProto, input_name: str, output_name: str, threshold: float) -> onnx.NodeProto:
    weights = add_constant(graph, f"{output_name}/weights", np.array([[0], [1]], np.float32))
    bias = add_constant(graph, f"{output_name}/bias", np.array([0, 0 - threshold], np.float32))
    return make_node("Gemm", [input_name, weights, bias], [output_name], transB=1)
