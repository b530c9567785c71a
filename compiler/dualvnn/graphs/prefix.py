"""Construction of the prefix (the nodes prepended to a network), and protobuf encoding of ONNX files.

A file is a list of byte chunks, so that a network is serialised once and weights are never copied. This relies on the
protobuf wire format: a message is the concatenation of its fields, and a repeated field need not be contiguous.
"""

from typing import Any

import numpy as np
import onnx

from dualvnn.arrays import FloatArray

Chunks = list[bytes | memoryview]

# Even the defaults are explicit, because some verifiers' readers assume none.
POINTWISE_CONV_ATTRIBUTES: dict[str, Any] = {
    "dilations": [1, 1],
    "group": 1,
    "kernel_shape": [1, 1],
    "pads": [0, 0, 0, 0],
    "strides": [1, 1],
}


class PrefixBuilder:
    """A builder for a prefix with one input of shape [1, variable_count]. All names start with `name_prefix`."""

    def __init__(self, name_prefix: str, variable_count: int) -> None:
        self._name_prefix = name_prefix
        self.input_name = f"{name_prefix}s"
        data_input = onnx.helper.make_tensor_value_info(self.input_name, onnx.TensorProto.FLOAT, [1, variable_count])
        self._graph = onnx.GraphProto(input=[data_input])
        self._initializers: Chunks = []

    def add_node(self, op: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Append a node of type `op` and return its output name. Each array in `inputs` becomes an initializer."""
        output_name = f"{self._name_prefix}{op.lower()}_{len(self._graph.node)}"
        input_names = [
            value if isinstance(value, str) else f"{output_name}_w{index}" for index, value in enumerate(inputs)
        ]
        for name, value in zip(input_names, inputs, strict=True):
            if not isinstance(value, str):
                self._initializers += encode_initializer(name, value)
        self._graph.node.append(
            onnx.helper.make_node(op, input_names, [output_name], f"{output_name}_op", **attributes)
        )
        return output_name

    def add_gemm(self, input_name: str, weights: FloatArray, bias: FloatArray) -> str:
        """Append a Gemm of the tensor `input_name` and return its output name.

        `weights` has shape [outputs, inputs], the layout that PyTorch exports and every verifier supports.
        """
        return self.add_node(
            "Gemm", input_name, np.asarray(weights, np.float32), np.asarray(bias, np.float32), transB=1
        )

    def add_pointwise_conv(self, input_name: str, weights: FloatArray, row_shape: tuple[int, int]) -> str:
        """Append a Reshape, a 1x1 Conv and a Flatten, and return the output name.

        The flat tensor `input_name` is split into rows of `row_shape`, which are multiplied by `weights`, shape [output
        rows, input rows].
        """
        rows = self.add_node("Reshape", input_name, np.array([-1, weights.shape[1], *row_shape], np.int64))
        kernels = np.asarray(weights, np.float32)[:, :, None, None]
        convolved = self.add_node(
            "Conv", rows, kernels, np.zeros(len(weights), np.float32), **POINTWISE_CONV_ATTRIBUTES
        )
        return self.add_node("Flatten", convolved, axis=1)

    def serialize_graph(self, output_names: tuple[str, ...]) -> Chunks:
        """Return the prefix as serialised GraphProto fields, with its unconsumed outputs renamed to `output_names`."""
        consumed_names = {name for node in self._graph.node for name in node.input}
        output_nodes = [node for node in self._graph.node if node.output[0] not in consumed_names]
        for node, name in zip(output_nodes, output_names, strict=True):
            node.output[0] = name
        return [self._graph.SerializeToString(), *self._initializers]


def encode_field(field_number: int, chunks: Chunks) -> Chunks:
    """Return `chunks` encoded as the length-delimited protobuf field `field_number`."""
    return [_encode_varint(field_number << 3 | 2) + _encode_varint(sum(map(len, chunks))), *chunks]


def encode_initializer(name: str, values: np.ndarray) -> Chunks:
    """Return `values` encoded as the GraphProto initializer `name`, without copying contiguous data."""
    data_type = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    header = onnx.TensorProto(name=name, dims=values.shape, data_type=data_type).SerializeToString()
    raw_data = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
    tensor = [header, *encode_field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [raw_data])]
    return encode_field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, tensor)


def encode_model(header: bytes, graph: Chunks) -> Chunks:
    """Return an ONNX file from `header`, a serialised ModelProto without a graph, and the serialised `graph`."""
    return [header, *encode_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)]


def _encode_varint(number: int) -> bytes:
    groups = [number >> shift & 127 for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])
