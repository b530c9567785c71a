"""The threshold of a single score, for heads that pool or average probabilities."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from dualvnn.graphs.binary_scores import find_decision_threshold


@pytest.mark.parametrize(
    ("activation", "head", "weights", "expected"),
    [
        ("Softmax", "ReduceMax", None, None),
        ("Softmax", "ReduceMean", None, None),
        ("Softmax", "MatMul", [0.5, 0.5], None),
        ("Sigmoid", "ReduceMean", None, 0.5),
        ("Sigmoid", "MatMul", [0.5, 0.5], 0.5),
        ("Sigmoid", "MatMul", [2, -1], 0),
    ],
)
def test_threshold_of_combined_probabilities(activation, head, weights, expected):
    constants = [numpy_helper.from_array(np.float32(weights)[:, None], "weights")] if weights else []
    nodes = [
        helper.make_node(activation, ["x"], ["p"]),
        helper.make_node(head, ["p", *(constant.name for constant in constants)], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    assert find_decision_threshold(helper.make_graph(nodes, "head", [x], [y], constants)) == expected


@pytest.mark.parametrize(("layer", "expected"), [("Gemm", None), ("Conv", 0)])
def test_maximum_is_a_logit_over_positions_but_not_over_classes(layer, expected):
    nodes = [helper.make_node(layer, ["x", "weights"], ["logits"]), helper.make_node("ReduceMax", ["logits"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    assert find_decision_threshold(helper.make_graph(nodes, "head", [x], [y])) == expected
