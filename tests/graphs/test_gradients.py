"""The torch conversion of a graph, compared with onnxruntime's outputs and finite differences."""

import numpy as np
import pytest

from dualvnn.graphs.runtime import GraphError
from independent_reference import run_network
from networks import CLASS_COUNT, IMAGE_SHAPE, NetworkBuilder

torch = pytest.importorskip("torch")
onnx2pytorch = pytest.importorskip("onnx2pytorch")

from dualvnn.graphs.torch_conversion import load_torch_network  # noqa: E402


def make_int64_array(*values):
    return np.array(values, np.int64)


def add_conv_and_pooling_layers(builder):
    builder.add_node(
        "Conv", builder.sample_weights(4, 3, 2, 3), builder.sample_weights(4), pads=[1, 0, 0, 2], strides=[1, 2]
    ).add_node("LeakyRelu")
    builder.add_node("Conv", builder.sample_weights(4, 2, 2, 2), group=2, auto_pad="SAME_LOWER")
    builder.add_node("BatchNormalization", *builder.sample_weights(3, 4), 1 + builder.sample_weights(4) ** 2)
    builder.add_node("MaxPool", kernel_shape=[2, 2], pads=[0, 1, 0, 0]).add_node(
        "Pad", make_int64_array(0, 0, 1, 0, 0, 0, 0, 1)
    )
    builder.add_node("AveragePool", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1]).add_node("Tanh")
    return builder.add_node("Flatten").add_gemm(36, CLASS_COUNT).add_node("LogSoftmax")


def add_shape_layers(builder):
    builder.add_node("Transpose", perm=[0, 2, 3, 1]).add_node("Sub", builder.sample_weights(3)).add_node(
        "Div", 1 + builder.sample_weights(7, 1) ** 2
    )
    builder.add_node(
        "Slice", make_int64_array(1), make_int64_array(6), make_int64_array(2), make_int64_array(2)
    ).add_node("Concat", None, None, axis=1).add_node("Sigmoid")
    builder.add_node("ReduceMean", axes=[2], keepdims=0).add_node("Unsqueeze", make_int64_array(-1)).add_node(
        "Squeeze", make_int64_array(3)
    )
    builder.add_node("Reshape", make_int64_array(0, -1)).add_node(
        "MatMul", builder.sample_weights(36, CLASS_COUNT)
    ).add_node("Mul", builder.sample_weights(CLASS_COUNT))
    return builder.add_node("Clip", np.float32(-9), np.float32(9))


@pytest.mark.parametrize("add_layers", [add_conv_and_pooling_layers, add_shape_layers])
def test_outputs_and_gradients_match_onnxruntime(tmp_path, add_layers):
    path = add_layers(NetworkBuilder(1, *IMAGE_SHAPE)).save_model(tmp_path / "net.onnx")
    *points, direction = np.random.RandomState(0).random_sample((3, np.prod(IMAGE_SHAPE)))
    x = torch.tensor(np.array(points), dtype=torch.float32, requires_grad=True)
    scores = load_torch_network(path, np.array(points))(x)
    assert np.allclose(scores.detach(), [run_network(path, point) for point in points], atol=1e-5)
    scores[1, 2].backward()
    step = 3e-3
    above, below = (run_network(path, points[1] + offset * direction)[2] for offset in (step, -step))
    slope = (above - below) / (2 * step)
    assert x.grad[1].numpy() @ direction == pytest.approx(slope, rel=0.02) and not x.grad[0].any()


def save_classifier(directory, operator):
    builder = (
        NetworkBuilder(1, *IMAGE_SHAPE)
        .add_node(operator)
        .add_node("Flatten")
        .add_gemm(int(np.prod(IMAGE_SHAPE)), CLASS_COUNT)
    )
    return builder.save_model(directory / "net.onnx")


def test_discontinuous_operator_is_rejected(tmp_path):
    with pytest.raises(GraphError, match="no gradient for Sign"):
        load_torch_network(save_classifier(tmp_path, "Sign"), np.ones((1, np.prod(IMAGE_SHAPE))))


@pytest.mark.parametrize(
    ("forward", "message"),
    [(lambda self, x: x.new_ones(CLASS_COUNT) * x.sum(), "differ"), (lambda self, x: x[99], "torch cannot run it")],
)
def test_incorrect_conversion_is_rejected(tmp_path, monkeypatch, forward, message):
    monkeypatch.setattr(onnx2pytorch.ConvertModel, "forward", forward)
    with pytest.raises(GraphError, match=message):
        load_torch_network(save_classifier(tmp_path, "Relu"), np.ones((1, np.prod(IMAGE_SHAPE))))


def test_conversion_preserves_the_rng_state(tmp_path):
    expected = torch.get_rng_state()
    load_torch_network(save_classifier(tmp_path, "Relu"), np.ones((1, np.prod(IMAGE_SHAPE))))
    assert torch.equal(torch.get_rng_state(), expected)
