"""Detection and removal of final activations that preserve the order of all classes.

In float32 a saturated Softmax hides any difference between two logits, and many verifiers cannot parse one.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.helper import make_node

from dualvnn.graphs.structure import (
    ML_DOMAIN,
    RESHAPE_OPS,
    STANDARD_DOMAINS,
    add_constant,
    find_constant,
    get_attributes,
    remove_unused_nodes,
)

_SOFTMAX_OPERATORS = {"LogSoftmax", "Softmax"}
_POSITIVE_ACTIVATIONS = {"Exp", "Sigmoid", "Softmax", "Softplus"}
ODD_ACTIVATIONS = {"Atan", "Erf", "Softsign", "Tanh"}
_ACTIVATIONS = _SOFTMAX_OPERATORS | _POSITIVE_ACTIVATIONS | ODD_ACTIVATIONS
_REMOVABLE_OPERATORS = _ACTIVATIONS | {"Normalizer"}  # each can start the removed part of a tail
COPY_OPERATORS = RESHAPE_OPS | {"Cast", "Dropout", "Identity", "Transpose"}
_ARITHMETIC_OPERATORS = {"Add", "Div", "Mul", "Sub"}
SINGLE_AXIS_SOFTMAX_OPSET = 13  # earlier opsets normalise over `axis` and all later axes together


@dataclass(frozen=True)
class TailNode:
    """A node on the path from the last layer to the output."""

    node: onnx.NodeProto
    input_name: str  # the name of the non-constant operand
    scalar: float | None = None  # the constant operand of an arithmetic operator


@dataclass(frozen=True)
class LogitsTensor:
    """The tensor that has the same class order as the network's output, before the final activations."""

    name: str
    shape: tuple[int, ...]
    is_float32: bool
    activations: tuple[str, ...]  # operator types between it and the output, in execution order, without reshapes


def trace_tail(graph: onnx.GraphProto, output_name: str | None = None) -> list[TailNode]:
    """Return the final activations, reshapes and scalar operations of `graph`, in execution order.

    They end at `output_name`, by default the first output.
    """
    producers = {node.output[0]: node for node in graph.node if node.output}
    tail: list[TailNode] = []
    name = output_name or graph.output[0].name
    while name in producers and (entry := _parse_tail_node(producers.pop(name), graph)):
        tail.insert(0, entry)
        name = entry.input_name
    return tail


def has_removable_operator(tail: list[TailNode]) -> bool:
    """Return whether `tail` contains an activation or a Normalizer, even one that changes the class order."""
    return any(entry.node.op_type in _REMOVABLE_OPERATORS for entry in tail)


def get_activation_input(tail: list[TailNode]) -> str | None:
    """Return the input name of the first activation in `tail`, even if that activation changes the class order."""
    return next((entry.input_name for entry in tail if entry.node.op_type in _ACTIVATIONS), None)


def find_logits(tail: list[TailNode], inputs: list[np.ndarray], class_count: int, opset: int) -> LogitsTensor | None:
    """Return the earliest activation input in `tail` after which every node is strictly increasing, or None.

    `inputs` contains each node's input for one image. Only their shapes and dtypes are used.
    """
    for start, entry in enumerate(tail):
        if entry.node.op_type in _REMOVABLE_OPERATORS and _is_order_preserving(
            tail[start:], inputs[start:], class_count, opset
        ):
            operators = tuple(e.node.op_type for e in tail[start:] if e.node.op_type not in COPY_OPERATORS)
            index = start
            while index and inputs[index].dtype != np.float32 and tail[index - 1].node.op_type == "Cast":
                index -= 1
            return LogitsTensor(
                tail[index].input_name, inputs[index].shape, inputs[index].dtype == np.float32, operators
            )
    return None


def list_equivalent_tensors(tail: list[TailNode], inputs: list[np.ndarray], class_count: int, opset: int) -> set[str]:
    """Return the names of the tensors in `tail` that have the class order of its output.

    `inputs` is as for `find_logits`. A single score is compared with a threshold, which an offset would move.
    """
    return {
        entry.input_name
        for start, entry in enumerate(tail)
        if _is_order_preserving(tail[start:], inputs[start:], class_count, opset)
        and (class_count > 1 or all(later.node.op_type not in ("Add", "Sub") for later in tail[start:]))
    }


def replace_output(graph: onnx.GraphProto, logits: LogitsTensor) -> None:
    """Replace the output of `graph` with `logits`, as float32 of shape [1, classes], and delete the unused nodes."""
    output, name = graph.output[0], logits.name
    shape = (1, math.prod(logits.shape))
    if not logits.is_float32:
        graph.node.append(make_node("Cast", [name], [name := f"{output.name}/float32"], to=onnx.TensorProto.FLOAT))
    if logits.shape != shape or name == graph.input[0].name:
        target = add_constant(graph, f"{output.name}/logits_shape", np.array(shape, np.int64))
        graph.node.append(make_node("Reshape", [name, target], [name := f"{output.name}/logits"]))
    output.name = name
    remove_unused_nodes(graph)


def _parse_tail_node(node: onnx.NodeProto, graph: onnx.GraphProto) -> TailNode | None:
    if (node.domain, node.op_type) == (ML_DOMAIN, "Normalizer") and node.input:
        return TailNode(node, node.input[0])
    if node.domain not in STANDARD_DOMAINS or not node.input:
        return None
    if node.op_type in _ACTIVATIONS | COPY_OPERATORS | {"Log"}:
        return TailNode(node, node.input[0])
    if node.op_type in _ARITHMETIC_OPERATORS and len(node.input) == 2:
        for index in (1, 0) if node.op_type in ("Add", "Mul") else (1,):
            constant = find_constant(graph, node.input[index])
            if constant is not None and constant.size and (constant == constant.flat[0]).all():
                return TailNode(node, node.input[1 - index], float(constant.flat[0]))
    return None


def _is_order_preserving(tail: list[TailNode], inputs: list[np.ndarray], class_count: int, opset: int) -> bool:
    is_positive = False  # whether the current tensor is positive for every input of the network
    for entry, tensor in zip(tail, inputs, strict=True):
        if tensor.size != class_count or not _is_increasing(entry, tensor.shape, opset, is_positive=is_positive):
            return False
        operator = entry.node.op_type
        offset = {"Add": 1, "Sub": -1}.get(operator, 0) * (entry.scalar or 0)
        preserves_sign = operator not in ("Log", "LogSoftmax") and offset >= 0
        is_positive = operator in _POSITIVE_ACTIVATIONS or (is_positive and preserves_sign)
    return True


def _is_increasing(entry: TailNode, shape: tuple[int, ...], opset: int, *, is_positive: bool) -> bool:
    attributes = get_attributes(entry.node)
    match entry.node.op_type:
        case "Softmax" | "LogSoftmax" if opset >= SINGLE_AXIS_SOFTMAX_OPSET:
            return bool(shape[attributes.get("axis", -1)] == math.prod(shape))
        case "Softmax" | "LogSoftmax":
            return math.prod(shape[attributes.get("axis", 1) :]) == math.prod(shape)
        case "Log":
            return is_positive
        case "Normalizer":  # MAX divides by the largest value, which can be negative
            return shape[-1] == math.prod(shape) and (is_positive or attributes.get("norm") in (b"L1", b"L2"))
        case "Mul" | "Div":
            return 0 < (entry.scalar or 0) < math.inf
        case "Add" | "Sub":
            return math.isfinite(entry.scalar or 0)
        case "Cast":
            return attributes["to"] in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
        case "Dropout":
            return not any(entry.node.input[2:])  # the third operand is training_mode
        case "Transpose":
            return max(shape) == math.prod(shape)
        case _:
            return True
