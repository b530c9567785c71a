"""Tests for operators that maraboupy silently misreads, which would make its verdict apply to another network."""

import numpy as np
import onnx
import pytest

from dualvnn.verifiers import Task, locate, solve
from dualvnn.vnnlib.writer import render_spec
from independent_reference import run_network
from networks import NetworkBuilder

SHAPE = (1, 1, 5, 6)


def add_convolution(net, **attributes):
    return net.add_node(
        "Conv", net.sample_weights(1, 1, 3, 3), net.sample_weights(1), kernel_shape=[3, 3], **attributes
    )


def solve_network(net, output_count, directory, head=lambda net: net):
    path = head(net.add_node("Flatten").add_gemm(output_count, 3)).save_model(directory / "net.onnx", classes=3)
    center = net.sample_weights(30).astype(float)
    (directory / "s.vnnlib").write_text(render_spec("1.0", center + np.array([[-1e-3], [1e-3]]), 0, SHAPE, (1, 3)))
    return solve(locate("marabou"), Task(path, directory / "s.vnnlib", 5, 30, 30), directory / "work")


MISREAD_LAYERS = {
    "dilations": (lambda net: add_convolution(net, dilations=[2, 2], pads=[2, 2, 2, 2], strides=[4, 5]), 4),
    "a pool's pads": (lambda net: net.add_node("MaxPool", kernel_shape=[2, 2], strides=[2, 2], pads=[0, 1, 0, 0]), 6),
    "ceil_mode": (lambda net: net.add_node("MaxPool", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1), 9),
    "auto_pad": (lambda net: add_convolution(net, auto_pad="SAME_UPPER", strides=[3, 4]), 4),
    # The parser ignores the axis of a single row, where axis 0 makes every output 1.
    "a Softmax's axis": (lambda net: net.add_node("Flatten").add_node("Softmax", axis=0), 30),
}


@pytest.mark.parametrize("name", MISREAD_LAYERS)
def test_misread_network_returns_error(name, tmp_path):
    add_layers, output_count = MISREAD_LAYERS[name]
    result = solve_network(add_layers(NetworkBuilder(*SHAPE)), output_count, tmp_path)
    assert result.verdict == "error" and "misreads this network" in result.reason


MASKING_HEADS = {
    "saturated Softmax": lambda net: net.add_node("Add", np.float32([[200, 0, 0]])).add_node("Softmax", axis=1),
    "small logits": lambda net: net.add_node("Mul", np.float32(1e-6)),
    "large offset": lambda net: net.add_node("Add", np.full((1, 3), 1e6, np.float32)),
    "inactive Relu": lambda net: net.add_node("Add", np.full((1, 3), -1e3, np.float32)).add_node("Relu").add_gemm(3, 3),
}


@pytest.mark.parametrize("head", MASKING_HEADS)
def test_later_layers_do_not_mask_misread_operator(head, tmp_path):
    add_layers, output_count = MISREAD_LAYERS["a Softmax's axis"]
    result = solve_network(add_layers(NetworkBuilder(*SHAPE)), output_count, tmp_path, MASKING_HEADS[head])
    assert result.verdict == "error" and "misreads this network" in result.reason


def test_network_unsupported_by_onnxruntime_returns_error(make_task, tmp_path):
    task = make_task(upper=0.41)
    model = onnx.load(task.onnx)
    model.opset_import[0].version = 999
    onnx.save(model, task.onnx)
    result = solve(locate("marabou"), task, tmp_path / "work")
    assert result.verdict == "error" and "cannot be checked" in result.reason


REPAIRED_LAYERS = {
    "Sub": (lambda net: net.add_node("Sub", net.sample_weights(*SHAPE)), 30),
    "Sub from a constant": (lambda net: add_convolution(net).add_node("Sub", net.sample_weights(1, 1, 1), None), 12),
    "a shared Add": (
        lambda net: (
            add_convolution(net).add_node("Add", net.sample_weights(3, 4)).add_node("Relu").add_node("Add", None, "t0")
        ),
        12,
    ),
    "Mul by a row": (lambda net: net.add_node("Mul", net.sample_weights(6)), 30),
    "BatchNormalization": (lambda net: net.add_node("BatchNormalization", *np.float32([[3], [6], [2], [1]])), 30),
}


@pytest.mark.parametrize("name", REPAIRED_LAYERS)
def test_arithmetic_operators_match_onnxruntime(name, tmp_path):
    add_layers, output_count = REPAIRED_LAYERS[name]
    net = add_layers(NetworkBuilder(*SHAPE))
    result = solve_network(net, output_count, tmp_path, lambda net: net.add_node("Add", np.float32([[-50, 0, 0]])))
    assert result.verdict == "sat"
    assert result.outputs == pytest.approx(np.ravel(run_network(tmp_path / "net.onnx", result.witness)), abs=1e-4)


@pytest.mark.parametrize(
    ("op", "attributes", "output_count"),
    [
        ("Relu", {}, 12),
        ("LeakyRelu", {"alpha": 0.3}, 12),
        ("Sigmoid", {}, 12),
        ("Tanh", {}, 12),
        ("Softmax", {"axis": 3}, 12),
        ("MaxPool", {"kernel_shape": [2, 2]}, 6),
    ],
)
def test_supported_operator_passes_constraint_validation(op, attributes, output_count, tmp_path):
    result = solve_network(add_convolution(NetworkBuilder(*SHAPE)).add_node(op, **attributes), output_count, tmp_path)
    assert "Its outputs agree with onnxruntime's" in result.log.read_text()
