"""`certify` judges counterexamples and clean images by the source network's own input type and outputs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import dualvnn


@pytest.fixture
def certify_point_image(tmp_path):
    """Return a function that certifies an image with one bright pixel, whose value is added to the logit of class 0."""

    def certify(bias, label, *, activation="Identity", input_type=TensorProto.FLOAT, blur="motion:length=4"):
        image, weights = np.zeros((1, 1, 8, 8), np.uint8), np.zeros((64, 2), np.float32)
        image[0, 0, 4, 4], weights[36, 0] = 255, 1
        np.savez(tmp_path / "image.npz", images=image, labels=[label])
        nodes = [
            helper.make_node("Cast", ["x"], ["pixels"], to=TensorProto.FLOAT),
            helper.make_node("Flatten", ["pixels"], ["flat"]),
            helper.make_node("Gemm", ["flat", "weights", "bias"], ["logits"]),
            helper.make_node(activation, ["logits"], ["y"]),
        ]
        graph = helper.make_graph(
            nodes,
            "point",
            [helper.make_tensor_value_info("x", input_type, image.shape)],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 2])],
            [numpy_helper.from_array(weights, "weights"), numpy_helper.from_array(np.float32(bias), "bias")],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        onnx.save(model, tmp_path / "net.onnx")
        options = {"images": tmp_path / "image.npz", "normalise": "none" if input_type == TensorProto.FLOAT else None}
        return dualvnn.certify(tmp_path / "net.onnx", tmp_path / "out", blur=blur, noise=0, budget=0, **options).rows[0]

    return certify


def test_counterexample_of_integer_network_survives_rounding(certify_point_image, tmp_path):
    row = certify_point_image([0, 149.8], 0, input_type=TensorProto.UINT8)
    values = np.load((tmp_path / "out" / row.outcomes[0].counterexample.file).with_suffix(".npy"))
    (logits,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x": values.round().astype(np.uint8)})
    assert row.status == "falsified" and logits.argmax() == 1


def test_clean_image_that_ties_after_the_activation_is_misclassified(certify_point_image):
    assert certify_point_image([12, 14], 1, activation="Tanh").status == "misclassified"


def test_blur_that_keeps_the_label_after_the_activation_is_no_counterexample(certify_point_image):
    assert certify_point_image([20, 20.5], 0, activation="Sigmoid").status == "unknown"


def test_tiny_length_gives_no_counterexample(certify_point_image):
    assert certify_point_image([0, 0.5], 0, blur=f"motion:length=0.{'0' * 320}1").status == "unknown"
