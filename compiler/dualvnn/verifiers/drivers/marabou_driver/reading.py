"""Parsing of an ONNX graph with maraboupy, with corrections for the operators and attributes that it misreads."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from maraboupy.parsers.InputQueryBuilder import InputQueryBuilder
from maraboupy.parsers.ONNXParser import ONNXParser

from . import UnsupportedError

# The parser ignores these attributes, so each must have its default value.
IGNORED_ATTRIBUTES: dict[str, dict[str, tuple[object, ...]]] = {
    "Conv": {"dilations": (1,), "group": (1,), "auto_pad": (b"NOTSET", b"VALID")},
    "MaxPool": {"dilations": (1,), "pads": (0,), "auto_pad": (b"NOTSET", b"VALID")},
    "BatchNormalization": {"training_mode": (0,), "spatial": (1,)},
}
SHAPE_OPERATORS = ("Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze")
AFFINE_OPERATORS = ("MatMul", "Gemm", "Conv", "BatchNormalization", "Add", "Sub", "Mul")
INCREASING_OPERATORS = ("Sigmoid", "Tanh", "Log")


@dataclass
class NetworkConstraint:
    """One constraint, which defines the variables `outputs` from `inputs`."""

    kind: str  # affine, relu, max, sigmoid, softmax or bilinear
    inputs: list[int]
    outputs: list[int]
    weights: Any = None  # affine
    bias: float = 0.0  # affine
    slope: float = 0.0  # relu, below 0
    cancellation: float = 0.0  # affine: the magnitude of the constants that were summed into `bias`


class EquationNetwork(InputQueryBuilder):  # type: ignore[misc]
    """Records the parser's constraints in topological order."""

    def __init__(self) -> None:
        super().__init__()
        self.constraints: list[NetworkConstraint] = []
        self.affine_constraints: dict[int, NetworkConstraint] = {}

    def addEquation(self, equation: Any, isProperty: bool = False) -> None:
        *terms, (_, output) = equation.addendList  # the last coefficient is always -1
        self.add_affine_constraint(
            [variable for _, variable in terms], [weight for weight, _ in terms], -equation.scalar, output
        )

    def add_affine_constraint(self, inputs: Any, weights: Any, bias: float, output: int) -> None:
        """Record `output` = `weights` @ `inputs` + `bias`, where `inputs` and `output` are variable indices."""
        constraint = NetworkConstraint(
            "affine", list(map(int, inputs)), [int(output)], np.array(weights, float), float(bias)
        )
        self.constraints.append(constraint)
        self.affine_constraints[int(output)] = constraint

    def addRelu(self, source: int, output: int) -> None:
        self.addLeakyRelu(source, output, 0.0)

    def addLeakyRelu(self, source: int, output: int, slope: float) -> None:
        if not 0 <= slope < 1:
            raise UnsupportedError(f"Marabou does not support LeakyRelu with alpha={slope}")
        self.constraints.append(NetworkConstraint("relu", [source], [output], slope=slope))

    def addMaxConstraint(self, sources: Any, output: int) -> None:
        self.constraints.append(NetworkConstraint("max", sorted(sources), [output]))

    def addSigmoid(self, source: int, output: int) -> None:
        self.constraints.append(NetworkConstraint("sigmoid", [source], [output]))

    def addSoftmaxConstraint(self, sources: Any, outputs: Any) -> None:
        self.constraints.append(NetworkConstraint("softmax", list(sources), list(outputs)))

    def addBilinear(self, left: int, right: int, output: int) -> None:
        self.constraints.append(NetworkConstraint("bilinear", [left, right], [output]))


class MarabouOnnxParser(ONNXParser):  # type: ignore[misc]
    """maraboupy's ONNX parser, with corrected arithmetic operators.

    maraboupy 2.0 reads Sub as Add, and adds a constant in place even to a tensor that has other consumers.
    """

    def __init__(self, graph: Any, output_names: list[str]) -> None:
        super().__init__(EquationNetwork(), graph, [tensor.name for tensor in list_inputs(graph)], output_names)
        self.use_counts = Counter([name for node in graph.node for name in node.input])
        self.use_counts.update(tensor.name for tensor in graph.output)
        self.producers = {name: node for node in graph.node for name in node.output}
        self.executable_discrepancies: list[str] = []  # what the executable's parser, OnnxParser.cpp, would misread

    def makeMarabouEquations(self, name: str, make_equations: bool) -> None:
        """Record the constraints of the node that produces the tensor `name`."""
        node = self.producers[name]
        self.validate_attributes(node)
        if node.op_type == "BatchNormalization" and all(attribute.name != "epsilon" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("epsilon", 1e-5))  # the parser has no default
        if node.op_type in ("Add", "Sub", "Mul"):
            self.parse_arithmetic_node(node)
        else:
            super().makeMarabouEquations(name, make_equations)
        if node.op_type == "BatchNormalization":
            biases = self.constantMap[node.input[2]].ravel()
            for bias, variables in zip(biases, self.varMap[name].reshape(len(biases), -1)):
                for variable in variables:
                    self.query.affine_constraints[variable].cancellation = abs(float(bias))

    def validate_attributes(self, node: Any) -> None:
        """Raise UnsupportedError if `node` depends on an attribute that maraboupy ignores."""
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        ignored = [
            name
            for name, defaults in IGNORED_ATTRIBUTES.get(node.op_type, {}).items()
            if any(item not in defaults for item in np.ravel(attributes.get(name, [])).tolist())
        ]
        if node.op_type == "MaxPool" and attributes.get("ceil_mode"):
            spans = np.subtract(self.shapeMap[node.input[0]][2:], attributes["kernel_shape"])
            if (spans % attributes.get("strides", 1)).any():  # there is a partial window
                ignored.append("ceil_mode")
        if ignored:
            raise UnsupportedError(
                f"Marabou misreads this network: it ignores {ignored[0]}={attributes[ignored[0]]} "
                f"of {node.op_type} '{node.output[0]}'"
            )

    def parse_arithmetic_node(self, node: Any) -> None:
        """Record the constraints of the Add, Sub or Mul `node`, or fold it into a constant or a preceding bias."""
        name = node.output[0]
        shape = self.shapeMap[name] = list(np.broadcast_shapes(*(self.shapeMap[operand] for operand in node.input)))
        signs = (1.0, -1.0 if node.op_type == "Sub" else 1.0)
        sources = [(sign, operand) for sign, operand in zip(signs, node.input) if operand in self.varMap]
        constants = [
            sign * self.constantMap[operand].astype(float)
            for sign, operand in zip(signs, node.input)
            if operand not in self.varMap
        ]
        if not sources:
            self.constantMap[name] = constants[0] * constants[1] if node.op_type == "Mul" else sum(constants)
            return
        columns = [np.broadcast_to(self.varMap[operand], shape).ravel() for _, operand in sources]
        values = np.broadcast_to(sum(constants), shape).ravel()
        if node.op_type == "Mul":
            if not constants:
                raise UnsupportedError(f"Marabou does not support Mul '{name}' of two variable tensors")
            for source, factor, output in zip(columns[0], values, self.makeNewVariables(name).ravel()):
                self.query.add_affine_constraint([source], [factor], 0.0, output)
            return
        sign, operand = sources[0]
        if constants and sign > 0 and self.varMap[operand].size == values.size and self.is_foldable(operand):
            for variable, value in zip(columns[0], values):
                constraint = self.query.affine_constraints[variable]
                constraint.cancellation += abs(constraint.bias) + abs(value)
                constraint.bias += float(value)
            self.varMap[name] = columns[0].reshape(shape)
            return
        if constants and (
            constants[0].size != values.size
            or self.varMap[operand].size != values.size
            or any(variable in self.query.affine_constraints for variable in columns[0])
        ):
            self.executable_discrepancies.append(f"it misreads the constant operand of {node.op_type} '{name}'")
        for *inputs, value, output in zip(*columns, values, self.makeNewVariables(name).ravel()):
            self.query.add_affine_constraint(inputs, [sign for sign, _ in sources], value, output)

    def is_foldable(self, name: str) -> bool:
        """Return whether the tensor `name` is the result of an affine operator and has a single consumer."""
        node = self.producers.get(name)
        if node is None or self.use_counts[name] != 1:
            return False
        return self.is_foldable(node.input[0]) if node.op_type in SHAPE_OPERATORS else node.op_type in AFFINE_OPERATORS


def list_inputs(graph: Any) -> list[Any]:
    """Return the inputs of `graph` that are not initializers."""
    constants = {tensor.name for tensor in graph.initializer}
    return [tensor for tensor in graph.input if tensor.name not in constants]


def find_logits(graph: Any, name: str, shapes: dict[str, tuple[int, ...]], opset: int) -> str:
    """Return the tensor before the order-preserving activations that produce the tensor `name`, or else `name`."""
    node = next((node for node in graph.node if name in node.output), None)
    if node is None:
        return name
    if node.op_type in ("Softmax", "LogSoftmax"):
        shape = shapes[name]
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), -1 if opset >= 13 else 1)
        if np.prod(shape) == (shape[axis] if opset >= 13 else np.prod(shape[axis:])):  # a single row
            return find_logits(graph, node.input[0], shapes, opset)
    elif node.op_type in INCREASING_OPERATORS:
        return find_logits(graph, node.input[0], shapes, opset)
    elif node.op_type in ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        logits = find_logits(graph, node.input[0], shapes, opset)
        return name if logits == node.input[0] else logits
    return name
