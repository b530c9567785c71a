"""Validation of each of Marabou's constraints against onnxruntime.

Each constraint gets onnxruntime's values of its own inputs. So no later layer can hide a difference, and the tolerance
is the rounding error of one operation, at any scale.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnxruntime

from . import UnsupportedError
from .reading import MarabouOnnxParser, NetworkConstraint, list_inputs

BOX_POINT_COUNT = 4
# Points outside the box activate the neurons that are inactive in it, and dominate any large bias.
OUTSIDE_SCALES = (1e-3, 1.0, 1.0, 1e3, 1e6, 1e9)
EXTRA_ULPS = 32  # in addition to one ULP for each term of a sum


class OnnxRuntimeReference:
    """The model in onnxruntime, with every node's result as an output."""

    def __init__(self, model: Any) -> None:
        self.inputs = {
            tensor.name: (
                [max(dimension.dim_value, 1) for dimension in tensor.type.tensor_type.shape.dim],
                onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type),
            )
            for tensor in list_inputs(model.graph)
        }
        self.input_sizes = [int(np.prod(shape)) for shape, _ in self.inputs.values()]
        self.tensor_names = [name for node in model.graph.node for name in node.output if name]
        instrumented_model = onnx.ModelProto()
        instrumented_model.CopyFrom(model)
        del instrumented_model.graph.output[:]
        instrumented_model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.tensor_names)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.serialized_model, self.options, self.session = instrumented_model.SerializeToString(), options, None

    def compute_tensors(self, point: Any) -> dict[str, Any]:
        """Return all tensors by name, in topological order, for the flattened and concatenated inputs `point`."""
        parts = np.split(point, np.cumsum(self.input_sizes)[:-1])
        feed = {
            name: part.reshape(shape).astype(dtype) for (name, (shape, dtype)), part in zip(self.inputs.items(), parts)
        }
        try:
            session = self.session = self.session or onnxruntime.InferenceSession(self.serialized_model, self.options)
            return {**feed, **dict(zip(self.tensor_names, session.run(self.tensor_names, feed)))}
        except Exception as error:  # onnxruntime's errors share no base class
            raise UnsupportedError(
                f"Marabou's constraints cannot be checked, because onnxruntime cannot run the network: {error}"
            ) from None


def validate_constraints(parser: MarabouOnnxParser, reference: OnnxRuntimeReference, box: Any) -> None:
    """Raise UnsupportedError unless each constraint of `parser` matches `reference` at sampled points.

    The points lie inside and outside `box`, which has shape [input count, 2].
    """
    generator = np.random.RandomState(0)
    points = [generator.uniform(box[:, 0], box[:, 1]) for _ in range(BOX_POINT_COUNT)]
    points += [scale * generator.normal(size=len(box)) for scale in OUTSIDE_SCALES]
    values = np.full((parser.query.numVars, len(points)), np.nan)
    tensor_names = np.full(parser.query.numVars, "", object)
    columns, precision = [], np.finfo(np.float32)
    for column, point in enumerate(points):
        tensors = {name: value for name, value in reference.compute_tensors(point).items() if name in parser.varMap}
        if all(np.isfinite(tensor).all() for tensor in tensors.values()):
            columns.append(column)
        elif column < BOX_POINT_COUNT:
            raise UnsupportedError(
                "Marabou's constraints cannot be checked, because the network is not finite in the box"
            )
        for name, tensor in tensors.items():  # an Add that was folded into a bias overwrites its operand
            variables = parser.varMap[name].ravel()
            if variables.size != tensor.size:
                raise UnsupportedError(
                    f"Marabou misreads this network: tensor '{name}' has {variables.size} elements, not {tensor.size}"
                )
            values[variables, column], tensor_names[variables] = tensor.ravel(), name
    values = values[:, columns]

    for constraint in parser.query.constraints:
        actual, magnitude = _evaluate_constraint(constraint, values[constraint.inputs])
        name, expected = tensor_names[constraint.outputs[0]], values[constraint.outputs]
        if not name:  # an auxiliary variable, which the next constraint uses
            values[constraint.outputs] = actual
            continue
        tolerance = (len(constraint.inputs) + EXTRA_ULPS) * (float(precision.eps) * magnitude + float(precision.tiny))
        difference = abs(actual - expected)
        if not (difference <= tolerance).all():
            raise UnsupportedError(
                f"Marabou misreads this network: tensor '{name}' differs from onnxruntime's by {difference.max():.3g}"
            )
    print("Its outputs agree with onnxruntime's, in every layer")


def _evaluate_constraint(constraint: NetworkConstraint, inputs: Any) -> tuple[Any, Any]:
    """Return the result at each point, and the magnitude to which its rounding error is proportional.

    `inputs` has shape [constraint input count, point count].
    """
    if constraint.kind == "affine":
        return constraint.weights @ inputs + constraint.bias, abs(constraint.weights) @ abs(inputs) + abs(
            constraint.bias
        ) + constraint.cancellation
    if constraint.kind == "sigmoid":
        return (1 + np.tanh(inputs / 2)) / 2, 1.0
    if constraint.kind == "softmax":
        exponentials = np.exp(inputs - inputs.max(axis=0))
        return exponentials / exponentials.sum(axis=0), 1.0
    if constraint.kind == "relu":
        result = np.maximum(inputs, constraint.slope * inputs)
    else:
        result = inputs.max(axis=0) if constraint.kind == "max" else inputs.prod(axis=0)
    return result, abs(result)
