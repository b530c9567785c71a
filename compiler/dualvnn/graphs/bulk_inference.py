"""Running a network on many inputs: an optimised runner, and a deterministic estimate of its cost."""

import contextlib
import math

import onnx

from dualvnn.graphs.network import Network
from dualvnn.graphs.runtime import OnnxRunner, SerializedModel

_OPERATIONS_PER_ACTIVATION = 16  # an elementwise operator is limited by memory, not by arithmetic


def create_optimised_runner(network: Network) -> OnnxRunner:
    """Return a runner for the logits of `network`, with onnxruntime's graph optimisation and with batches."""
    return OnnxRunner(SerializedModel(network.load_model().SerializeToString(), network.file.path.parent))


def estimate_operation_count(network: Network) -> int:
    """Return the approximate cost of one forward pass of `network`, in multiply-add operations.

    The result is at least the number of weights, which is the estimate if shape inference fails.
    """
    model = network.load_model()
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    graph = model.graph
    shapes = {
        value.name: [max(1, dimension.dim_value) for dimension in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    } | {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    operation_count = sum(
        math.prod(shapes.get(node.output[0], [])) * (_OPERATIONS_PER_ACTIVATION + _count_summands(node, shapes))
        for node in graph.node
    )
    return max(operation_count, sum(math.prod(tensor.dims) for tensor in graph.initializer))


def _count_summands(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    """Return the number of products that each output value of `node` sums, or 0 if it is not a linear layer."""
    if node.op_type in ("Conv", "ConvTranspose"):
        return math.prod(shapes.get(node.input[1], [])[1:])
    if node.op_type in ("Gemm", "MatMul"):
        return math.prod(shapes.get(node.input[0], [])[-1:])
    return 0
