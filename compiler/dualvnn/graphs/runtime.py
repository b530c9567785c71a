"""Execution of graphs in onnxruntime."""

import contextlib
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from dualvnn.arrays import FloatArray
from dualvnn.errors import format_exception_line
from dualvnn.graphs.activations import get_activation_input, trace_tail

SCORE_TOLERANCE = 1e-4  # relative to the largest magnitude of the logits

_MIN_RUNTIME_OPSET, _MAX_GUARANTEED_OPSET = 7, 21  # every supported onnxruntime runs this inclusive range
_INPUT_TYPES: dict[str, type[np.floating]] = {"tensor(float16)": np.float16, "tensor(double)": np.float64}
_BATCH_TOLERANCE = 1e-3  # relative; a graph that mixes the rows of a batch differs by far more
_WEIGHTS_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"


class GraphError(Exception):
    """onnxruntime cannot load or run a graph."""


class SerializedModel(NamedTuple):
    """The content of an ONNX file, and the directory that contains its external weights, if it has any."""

    content: bytes
    weights_directory: Path


class OnnxRunner:
    """A single-threaded onnxruntime session for a graph with one input, on flat arrays. Failures raise GraphError.

    A `ModelProto` runs on float32 or its own integer type, and without graph optimisation, so that results are
    reproducible. A `SerializedModel` runs as the competition replays it: with the default optimisation, in its own
    float type, and with symbolic input dimensions set to 1. `extra_outputs` names intermediate tensors for
    `compute_outputs` to return.
    """

    def __init__(self, model: onnx.ModelProto | SerializedModel, extra_outputs: Sequence[str] = ()) -> None:
        self._serialized_model = model if isinstance(model, SerializedModel) else None
        self._supports_batches: bool | None = None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        try:
            if isinstance(model, SerializedModel):
                content = model.content
                options.add_session_config_entry(_WEIGHTS_DIRECTORY_KEY, os.fsencode(model.weights_directory))
            else:
                content = model.SerializeToString()
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            if extra_outputs:
                # Protobuf merges concatenated messages, so this adds the outputs without copying the model.
                graph = onnx.GraphProto(output=[{"name": name} for name in extra_outputs])
                content += onnx.ModelProto(graph=graph).SerializeToString()
            self._session = onnxruntime.InferenceSession(
                content, options, ["CPUExecutionProvider"], enable_fallback=False
            )
            data_input = self._session.get_inputs()[0]
        except Exception as error:  # onnxruntime's errors share no base class
            raise GraphError(_format_runtime_error(error)) from None
        self._input_name, self.input_shape = data_input.name, tuple(data_input.shape)
        self._input_type: type[np.generic] = np.float32
        if self._serialized_model:
            self.input_shape = tuple(size if isinstance(size, int) and size > 0 else 1 for size in data_input.shape)
            self._input_type = _INPUT_TYPES.get(data_input.type, np.float32)
        elif integer_type := re.fullmatch(r"tensor\((u?int\d+)\)", data_input.type):
            self._input_type = np.dtype(integer_type[1]).type

    def compute_outputs(self, flat_input: FloatArray) -> list[FloatArray]:
        """Return the output, then the extra outputs, each in its own shape, for `flat_input`."""
        return self._run_session(flat_input, self.input_shape)

    def __call__(self, flat_input: FloatArray) -> FloatArray:
        """Return the first output, flat, for `flat_input`. For a `SerializedModel` it is cast to float64."""
        if self._serialized_model:
            return self._run_rows(flat_input[None], self.input_shape).ravel()
        return self.compute_outputs(flat_input)[0].ravel()

    def run_batch(self, inputs: FloatArray) -> FloatArray:
        """Return the outputs, shape [n, outputs], for flat `inputs` of shape [n, inputs].

        The first batch is compared with single runs. A graph that fails that comparison runs row by row, as does a
        `ModelProto`.
        """
        if self._serialized_model and len(inputs) > 1 and self._supports_batches is not False:
            with contextlib.suppress(GraphError):
                outputs = self._batch_runner._run_rows(inputs, (len(inputs), *self.input_shape[1:]))
                if self._supports_batches or self._matches_single_runs(inputs[[0, -1]], outputs[[0, -1]]):
                    self._supports_batches = True
                    return outputs
            self._supports_batches = False
        return np.stack([self(row) for row in inputs])

    def _run_session(self, inputs: FloatArray, input_shape: tuple[int, ...]) -> list[FloatArray]:
        """Return every output, in its own shape and type, for `inputs` reshaped to `input_shape`."""
        try:
            feed = {self._input_name: np.asarray(inputs, self._input_type).reshape(input_shape)}
            return list(self._session.run(None, feed))
        except Exception as error:
            raise GraphError(_format_runtime_error(error)) from None

    def _run_rows(self, inputs: FloatArray, input_shape: tuple[int, ...]) -> FloatArray:
        """Return the first output as float64, shape [n, outputs], for `inputs` of shape [n, inputs]."""
        output = self._run_session(inputs, input_shape)[0]
        try:
            return np.asarray(output, float).reshape(len(inputs), -1)
        except (TypeError, ValueError) as error:  # the output is not numeric, or has no batch dimension
            raise GraphError(_format_runtime_error(error)) from None

    def _matches_single_runs(self, inputs: FloatArray, outputs: FloatArray) -> bool:
        expected = np.stack([self(row) for row in inputs])
        tolerance = _BATCH_TOLERANCE * abs(expected).max()
        return outputs.shape == expected.shape and bool(abs(outputs - expected).max() <= tolerance)

    @cached_property
    def _batch_runner(self) -> OnnxRunner:
        """Return a runner for the same graph with a symbolic first input dimension."""
        assert self._serialized_model is not None
        model = onnx.load_model_from_string(self._serialized_model.content)
        data_input = next(value for value in model.graph.input if value.name == self._input_name)
        dimensions = data_input.type.tensor_type.shape.dim
        if len(dimensions) < 2 or dimensions[0].dim_value > 1:
            raise GraphError("the input has no batch dimension")
        dimensions[0].dim_param = "batch"
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        return OnnxRunner(self._serialized_model._replace(content=model.SerializeToString()))


def find_runnable_opset(opset: int) -> int:
    """Return the version nearest to `opset` that onnxruntime supports.

    onnx's default opset for a new model may be newer than any that onnxruntime supports.
    """
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    for version in range(min(opset, onnx.defs.onnx_opset_version()), _MAX_GUARANTEED_OPSET, -1):
        with contextlib.suppress(GraphError):
            OnnxRunner(
                onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", version)])
            )
            return version
    return min(max(opset, _MIN_RUNTIME_OPSET), _MAX_GUARANTEED_OPSET)


def create_logits_runner(model: onnx.ModelProto, extra_outputs: list[str]) -> OnnxRunner:
    """Return a runner for the output, then the logits if `model` has a final activation, then `extra_outputs`."""
    logits_name = get_activation_input(trace_tail(model.graph))
    return OnnxRunner(model, [logits_name, *extra_outputs] if logits_name else extra_outputs)


def compute_relative_error(actual: FloatArray, expected: FloatArray, min_scale: float = 0) -> float:
    """Return max |actual - expected| divided by the larger of max |expected| and `min_scale`.

    The result is infinite if the sizes differ or a value is not finite. For logits, `min_scale` must be proportional to
    them: a constant would accept any network whose logits are small.
    """
    if actual.size != expected.size or not np.isfinite(actual).all() or not np.isfinite(expected).all():
        return np.inf
    difference = float(abs(actual.ravel().astype(float) - expected.ravel()).max())
    scale = max(float(abs(expected).max()), min_scale)
    return difference / scale if scale else np.inf if difference else 0.0


def _format_runtime_error(error: Exception) -> str:
    """Return the last 400 characters of onnxruntime's `error`, without its status code and source locations."""
    return re.sub(
        r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ .*?\) ?(?=[A-Z])", "", format_exception_line(error)
    )[-400:]
