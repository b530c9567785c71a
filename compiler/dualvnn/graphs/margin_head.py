"""A head that merges a classifier's comparisons into one: Y = [t, sum over j != label of relu(y_j - y_label + t)].

For t > 0, Y_1 >= Y_0 wherever some y_j >= y_label, so a proof for class 0 of Y is a proof for `label`. A verifier that
splits the input separately for each other class then does that work once.
"""

import numpy as np
import onnx

from dualvnn.graphs.prefix import Chunks
from dualvnn.graphs.surgery import NameGenerator

HEAD_OUTPUT_SHAPE, HEAD_LABEL = (1, 2), 0


def append_margin_head(model_chunks: Chunks, class_count: int, label: int, threshold: float) -> bytes:
    """Return the ONNX file `model_chunks`, whose output has shape [1, `class_count`], followed by the head."""
    model = onnx.load_model_from_string(b"".join(model_chunks))
    graph, prefix = model.graph, f"{NameGenerator(model).name_prefix}head_"
    identity, other_count = np.eye(class_count), class_count - 1
    arrays = {
        "difference_weights": np.delete(identity, label, axis=0) - identity[label],
        "difference_bias": np.full(other_count, threshold),
        "sum_weights": np.outer([0, 1], np.ones(other_count)),
        "sum_bias": np.array([threshold, 0]),
    }
    graph.initializer.extend(
        onnx.numpy_helper.from_array(array.astype(np.float32), prefix + name) for name, array in arrays.items()
    )

    def add_gemm(input_name: str, name: str) -> None:
        inputs = [input_name, f"{prefix}{name}_weights", f"{prefix}{name}_bias"]
        graph.node.append(onnx.helper.make_node("Gemm", inputs, [prefix + name], f"{prefix}{name}_op", transB=1))

    add_gemm(graph.output[0].name, "difference")
    graph.node.append(onnx.helper.make_node("Relu", [f"{prefix}difference"], [f"{prefix}excess"], f"{prefix}excess_op"))
    add_gemm(f"{prefix}excess", "sum")
    graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info(f"{prefix}sum", onnx.TensorProto.FLOAT, HEAD_OUTPUT_SHAPE)
    )
    return bytes(model.SerializeToString())
