"""Tests of the bundled demo network and its dataset."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import dualvnn

DEMO_DIRECTORY = Path(dualvnn.__file__).parent / "data" / "demo"


def test_demo_network_has_95_percent_accuracy_on_balanced_dataset():
    with np.load(DEMO_DIRECTORY / "digits.npz") as digits:
        images, labels = digits["images"], digits["labels"]
    assert (images.dtype, images.shape) == (np.uint8, (1000, 28, 28))
    assert np.bincount(labels).tolist() == [100] * 10
    assert len(set(labels[:20])) > 5
    session = onnxruntime.InferenceSession(DEMO_DIRECTORY / "demo.onnx")
    inputs = (images / 255).astype(np.float32).reshape(-1, 1, 1, 28, 28)
    predictions = [session.run(None, {"image": x})[0].argmax() for x in inputs]
    assert np.mean(predictions == labels) >= 0.95


def test_demo_network_is_small_and_uses_only_basic_operators():
    assert sum(file.stat().st_size for file in DEMO_DIRECTORY.iterdir()) < 10**6
    model = onnx.load(DEMO_DIRECTORY / "demo.onnx")
    assert {node.op_type for node in model.graph.node} == {"Conv", "Relu", "Flatten", "Gemm"}
    assert [opset.version for opset in model.opset_import] == [13]
    assert model.ir_version <= 8


def test_demo_network_has_no_near_zero_weights():
    """Near-zero weights make Marabou return unsat incorrectly."""
    for tensor in onnx.load(DEMO_DIRECTORY / "demo.onnx").graph.initializer:
        weights = onnx.numpy_helper.to_array(tensor)
        assert np.abs(weights[weights != 0]).min() > 0.01
