"""Inspection of a compiled ONNX file."""

import math
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from dualvnn.errors import InputError, format_exception_line
from dualvnn.files.reading import read_bytes
from dualvnn.graphs.external_data import MAX_ONNX_BYTES
from dualvnn.graphs.opsets import MAX_IR_VERSION, MAX_OPSET
from dualvnn.graphs.runtime import GraphError, OnnxRunner, create_logits_runner
from dualvnn.graphs.structure import get_opset


class GraphFile:
    """A parsed ONNX file with its input and output shapes. The constructor raises InputError if it is invalid."""

    def __init__(self, path: Path) -> None:
        content = read_bytes(path, "network", MAX_ONNX_BYTES)
        try:
            self._model = onnx.load_model_from_string(content)
            onnx.checker.check_model(content)
        except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"is not a valid ONNX file: {format_exception_line(error)[:200]}") from None
        graph = self._model.graph
        initializer_names = {tensor.name for tensor in graph.initializer}
        self._inputs = [value for value in graph.input if value.name not in initializer_names]
        self.input_shape, self.output_shape = (
            tuple(dim.dim_value for value in values[:1] for dim in value.type.tensor_type.shape.dim)
            for values in (self._inputs, graph.output)
        )

    def list_rule_violations(self) -> list[str]:
        """Return a message for each VNN-COMP or verifier requirement that the graph violates."""
        graph, inputs = self._model.graph, self._inputs
        initializer_names = {tensor.name for tensor in graph.initializer}
        rules = {
            f"has {len(inputs)} inputs and {len(graph.output)} outputs, not one of each": (
                (len(inputs), len(graph.output)) != (1, 1)
            ),
            "does not have a static input shape with batch size 1": (
                not math.prod(self.input_shape) or (len(self.input_shape) == 4 and self.input_shape[0] != 1)
            ),
            "does not take float32": any(
                value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for value in inputs
            ),
            "has external weights": any(tensor.data_location == tensor.EXTERNAL for tensor in graph.initializer),
            "feeds its input to an operator as a later operand, not the first": any(
                node.op_type in ("Gemm", "MatMul")
                and node.input[0] in initializer_names
                and node.input[1] == value.name
                for node in graph.node
                for value in inputs
            ),
        }
        return [message for message, is_violated in rules.items() if is_violated]

    @property
    def is_version_too_new(self) -> bool:
        """Return whether the opset exceeds `MAX_OPSET` or the IR version exceeds `MAX_IR_VERSION`."""
        return get_opset(self._model) > MAX_OPSET or self._model.ir_version > MAX_IR_VERSION

    def create_runner(self, extra_outputs: tuple[str, ...]) -> OnnxRunner:
        """Return a runner for the output, then the logits if there is a final activation, then `extra_outputs`."""
        try:
            return create_logits_runner(self._model, list(extra_outputs))
        except GraphError as error:
            raise InputError(f"does not load in onnxruntime: {error}") from None
