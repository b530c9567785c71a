"""A network's leading affine layers, f(x) = x A + c, and the propagation of generators through them."""

import math
from functools import cached_property

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from dualvnn.arrays import FloatArray
from dualvnn.graphs.runtime import OnnxRunner

_SHAPE_OPS = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_ELEMENTWISE_OPS = {"Add", "BatchNormalization", "Div", "Mul", "Neg", "Sub"}
_LINEAR_OPS = {"AveragePool", "Conv", "Gemm", "GlobalAveragePool", "MatMul", "Pad"}
_ANY_OPERAND_OPS = {"Add", "Mul", "Sub"}  # affine in either operand
_SCALED_ROW_MAGNITUDE = 2.0**24


def find_leading_affine_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Return the affine nodes on every path from the input of `graph`, without trailing shape operators."""
    layers: list[gs.Node] = []
    tensor = graph.inputs[0]
    while len(tensor.outputs) == 1 and tensor not in graph.outputs and _is_affine(tensor.outputs[0], tensor):
        layers.append(tensor.outputs[0])
        tensor = layers[-1].outputs[0]
    while layers and layers[-1].op in _SHAPE_OPS:
        layers.pop()
    return layers


def _is_affine(node: gs.Node, data: gs.Tensor) -> bool:
    other_inputs = [tensor for tensor in node.inputs if tensor is not data and tensor.name]
    return (
        node.op in _SHAPE_OPS | _ELEMENTWISE_OPS | _LINEAR_OPS
        and not node.domain
        and len(node.outputs) == 1
        and (node.inputs[0] is data or node.op in _ANY_OPERAND_OPS)
        and sum(tensor is data for tensor in node.inputs) == 1
        and all(isinstance(tensor, gs.Constant) for tensor in other_inputs)
    )


class LeadingAffineLayers:
    """Consecutive affine nodes as the function f(x) = x A + c.

    onnxruntime evaluates the nodes, so no operator is reimplemented here.
    """

    def __init__(self, layers: list[gs.Node], input_shape: tuple[int, ...], opset: int) -> None:
        self._layers, self._opset, self._input_size = layers, opset, math.prod(input_shape)
        input_tensor = next(t for t in layers[0].inputs if t.name and not isinstance(t, gs.Constant))
        graph = gs.Graph(layers, opset=opset)
        model = gs.export_onnx(graph, do_type_check=False, ir_version=8)
        del model.graph.value_info[:]
        model.graph.input.append(onnx.helper.make_tensor_value_info(input_tensor.name, 1, input_shape))
        model.graph.output.add(name=layers[-1].outputs[0].name)
        self.runner = OnnxRunner(model, [layer.outputs[0].name for layer in layers[:-1]])
        output, *intermediates = self.runner.compute_outputs(np.zeros(input_shape))
        self._shapes = [input_shape, *(tensor.shape for tensor in intermediates), output.shape]
        self._offset = output.ravel().astype(float)
        self.output_shape: tuple[int, ...] = output.shape

    def apply_linear_part(self, rows: FloatArray) -> FloatArray:
        """Return `rows` A, shape [n, outputs], for `rows` of shape [n, inputs].

        Each row is scaled by a large power of two before evaluation, so that subtracting c loses no precision.
        """
        result = np.empty((len(rows), self._offset.size), np.float32)
        for index, row in enumerate(rows):
            scale = _SCALED_ROW_MAGNITUDE / 2.0 ** math.frexp(abs(row).max())[1]
            result[index] = (self.runner(row * scale) - self._offset) / scale
        return result

    @property
    def is_rectified_conv(self) -> bool:
        """Return whether the layers are one Conv, optionally after Reshapes, whose only consumer is a Relu."""
        *preceding_layers, last_layer = self._layers
        consumer_ops = [node.op for node in last_layer.outputs[0].outputs]
        return (
            all(layer.op == "Reshape" for layer in preceding_layers)
            and last_layer.op == "Conv"
            and consumer_ops == ["Relu"]
        )

    @cached_property
    def is_fully_connected(self) -> bool:
        """Return whether the first linear layer is fully connected, so that A is no larger than its weights."""
        return self._get_dense_weights() is not None

    @cached_property
    def matrix(self) -> FloatArray:
        """Return A, shape [inputs, outputs]. Requires `is_fully_connected`.

        A is derived from the weights, because evaluating every basis vector would cost one run per input.
        """
        weights, linear_index = self._get_dense_weights(), self._first_linear_index
        assert weights is not None
        if linear_index > 0:  # the preceding layers only scale and permute the inputs
            preceding_layers = LeadingAffineLayers(self._layers[:linear_index], self._shapes[0], self._opset)
            # Each index is split into two base-4096 digits, so that float32 rounding cannot change it.
            indices = np.arange(self._input_size)
            scale, low, high = preceding_layers.apply_linear_part(
                np.stack([np.ones(self._input_size), indices % 4096, indices // 4096])
            )
            nonzero_mask = scale != 0
            source_indices = np.round(low[nonzero_mask] / scale[nonzero_mask]) + 4096 * np.round(
                high[nonzero_mask] / scale[nonzero_mask]
            )
            permuted_weights = np.zeros_like(weights)
            permuted_weights[source_indices.astype(int)] = weights[nonzero_mask] * scale[nonzero_mask, None]
            weights = permuted_weights
        if linear_index + 1 < len(self._layers):
            following_layers = LeadingAffineLayers(
                self._layers[linear_index + 1 :], self._shapes[linear_index + 1], self._opset
            )
            weights = weights.astype(float) @ following_layers.apply_linear_part(np.eye(weights.shape[1]))
        return weights.astype(np.float32)

    @property
    def _first_linear_index(self) -> int:
        return next((i for i, layer in enumerate(self._layers) if layer.op in _LINEAR_OPS), -1)

    def _get_dense_weights(self) -> FloatArray | None:
        """Return the first linear layer's matrix, shape [inputs, outputs], or None if it is not fully connected."""
        linear_index = self._first_linear_index
        layer = self._layers[linear_index]
        if layer.op not in ("Conv", "Gemm", "MatMul") or math.prod(self._shapes[linear_index]) != self._input_size:
            return None
        weights = layer.inputs[1].values
        if layer.op == "Conv":  # MATLAB exports a dense layer as a convolution as large as its input
            is_padded = any(layer.attrs.get("pads", []))
            covers_input = weights.shape[1:] == self._shapes[linear_index][1:] and not is_padded
            weights = weights.reshape(len(weights), -1).T if covers_input else weights
        elif layer.op == "Gemm":
            weights = layer.attrs.get("alpha", 1.0) * (weights.T if layer.attrs.get("transB") else weights)
        has_expected_shape = weights.shape == (self._input_size, math.prod(self._shapes[linear_index + 1]))
        return np.asarray(weights) if has_expected_shape else None
