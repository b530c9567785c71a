"""Tests that the corner search after an `unsat` finds counterexamples that exist at only one corner."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import dualvnn


def write_benchmark(directory, nodes, weights, input_count):
    """Write a network from X in [0, 1]^input_count to two outputs, and the property Y_1 >= Y_0."""
    directory.mkdir()
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, [1, input_count])],
        [helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, [1, 2])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), directory / "n.onnx")
    names = [f"X_{index}" for index in range(input_count)]
    (directory / "p.vnnlib").write_text(
        "".join(f"(declare-const {name} Real)\n" for name in (*names, "Y_0", "Y_1"))
        + "".join(f"(assert (>= {name} 0.0))\n(assert (<= {name} 1.0))\n" for name in names)
        + "(assert (>= Y_1 Y_0))\n"
    )
    (directory / "instances.csv").write_text("n.onnx,p.vnnlib,10\n")
    return directory


def create_single_corner_weights(seed, input_count):
    """Return the weights and bias of an affine function that is 0.5 at one corner and negative at all others."""
    corner = np.random.RandomState(seed).randint(2, size=input_count)
    return np.float32(2 * corner - 1)[:, None], np.float32([0.5 - corner.sum()])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reshape", [(-1, 1), (1, -1)], ids=["batched", "single"])
def test_search_enumerates_all_corners_of_low_dimensional_box(tmp_path, fake_verifier, seed, reshape):
    # The Relu makes the margin constant on all other corners, so no search direction exists.
    matrix, bias = create_single_corner_weights(seed, 12)
    nodes = [
        helper.make_node("Gemm", ["X", "W", "b"], ["a"]),
        helper.make_node("Relu", ["a"], ["r"]),
        helper.make_node("Reshape", ["r", "shape"], ["s"]),
        helper.make_node("Gemm", ["s", "V", "c"], ["Y"]),
    ]
    weights = {"W": matrix, "b": bias, "shape": np.int64(reshape), "V": np.float32([[0, 1]]), "c": np.float32([0.1, 0])}
    result = dualvnn.run(write_benchmark(tmp_path / "b", nodes, weights, 12), fake_verifier("verifier", "unsat"))
    assert result.count_outcomes("vnncomp-verifier") == {"unsound": 1}


@pytest.mark.parametrize("input_count", [14, 25, 784])
@pytest.mark.parametrize(("threshold", "outcome"), [(0, "unsound"), (1, "unsat")])
def test_greedy_search_finds_maximum_margin_corner_of_linear_network(
    tmp_path, fake_verifier, input_count, threshold, outcome
):
    matrix, bias = create_single_corner_weights(input_count, input_count)
    weights = {"W": np.hstack([0 * matrix, matrix]), "b": np.float32([threshold, bias[0]])}
    benchmark = write_benchmark(
        tmp_path / "b", [helper.make_node("Gemm", ["X", "W", "b"], ["Y"])], weights, input_count
    )
    assert dualvnn.run(benchmark, fake_verifier("verifier", "unsat")).count_outcomes("vnncomp-verifier") == {outcome: 1}
