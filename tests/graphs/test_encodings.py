"""The selection of each encoding, the structure of its graph, and its numerical equivalence to the reference."""

import math

import numpy as np
import onnx
import pytest

import dualvnn
from independent_reference import (
    ASYMMETRIC_KERNEL,
    ExpectedImage,
    assert_instance_matches_reference,
    compute_covering_box,
    make_entry_variables,
    read_instance_paths,
    read_operator_types,
)
from networks import CLASS_COUNT, IMAGE_SHAPE, NetworkBuilder, build_conv_network, build_dense_network, save_image

INPUT_SIZE = math.prod(IMAGE_SHAPE)
MEAN, STD = (np.float32(values).reshape(1, 3, 1, 1) for values in ([0.4, 0.5, 0.3], [0.2, -0.3, 0.5]))


@pytest.fixture(autouse=True)
def expected_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("kernel.npy", ASYMMETRIC_KERNEL)
    return ExpectedImage(save_image("p.png"))


def compile_network(builder, **options):
    defaults = {"images": "p.png", "normalise": "none", "kernel": "kernel.npy", "noise": [0, 0.02]}
    return dualvnn.compile(builder.save_model("net.onnx"), "out", **defaults | options)


def assert_instances_match_reference(expected_image, noise_radii=(0, 0.02)):
    for instance_paths, noise in zip(read_instance_paths("out"), noise_radii, strict=True):
        assert_instance_matches_reference(
            instance_paths,
            "net.onnx",
            expected_image,
            make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL])),
            noise=noise,
        )
    assert dualvnn.check("out").problems == []


def add_batch_norm(builder, size):
    return builder.add_node(
        "BatchNormalization", *(builder.sample_weights(size) for _ in range(3)), 0.5 + abs(builder.sample_weights(size))
    )


AFFINE_STEMS = {  # each outputs 8 values
    "normalisation": lambda builder: (
        builder.add_node("Sub", MEAN).add_node("Div", STD).add_node("Flatten").add_gemm(INPUT_SIZE, 8)
    ),
    "constant-first": lambda builder: (
        builder.add_node("Sub", MEAN, None).add_node("Mul", STD, None).add_node("Flatten").add_gemm(INPUT_SIZE, 8)
    ),
    "dropped-channel": lambda builder: (
        builder.add_node("Mul", STD * (STD > 0)).add_node("Flatten").add_gemm(INPUT_SIZE, 8)
    ),
    "transpose": lambda builder: (
        builder.add_node("Div", STD)
        .add_node("Transpose", perm=[0, 2, 3, 1])
        .add_node("Flatten")
        .add_gemm(INPUT_SIZE, 8)
    ),
    "matmul-add": lambda builder: (
        builder.add_node("Reshape", np.array([1, INPUT_SIZE]))
        .add_node("MatMul", builder.sample_weights(INPUT_SIZE, 8, scale=0.2))
        .add_node("Add", builder.sample_weights(8))
    ),
    "batch-norms": lambda builder: add_batch_norm(
        add_batch_norm(builder, 3).add_node("Flatten").add_gemm(INPUT_SIZE, 8), 8
    ),
    "conv-as-dense": lambda builder: (
        builder.add_node("Sub", MEAN)
        .add_node("Conv", builder.sample_weights(8, *IMAGE_SHAPE, scale=0.2))
        .add_node("Flatten")
    ),
    "alpha-beta": lambda builder: builder.add_node("Flatten").add_node(
        "Gemm", builder.sample_weights(INPUT_SIZE, 8), builder.sample_weights(8), alpha=0.25, beta=2.0
    ),
    "two-gemms": lambda builder: builder.add_node("Flatten").add_gemm(INPUT_SIZE, INPUT_SIZE).add_gemm(INPUT_SIZE, 8),
}


@pytest.mark.parametrize("name", AFFINE_STEMS)
def test_fused_encoding_propagates_noise_through_fully_connected_layers(expected_image, name):
    benchmark = compile_network(
        AFFINE_STEMS[name](NetworkBuilder(1, *IMAGE_SHAPE)).add_node("Tanh").add_gemm(8, CLASS_COUNT)
    )
    assert [instance.encoding for instance in benchmark.instances] == ["fused", "fused"]
    for graph, _ in read_instance_paths("out"):
        assert [op for op in read_operator_types(graph) if op not in ("Flatten", "Reshape")] == ["Gemm", "Tanh", "Gemm"]
    assert_instances_match_reference(expected_image)


def test_linear_classifier_is_fused_into_one_gemm(expected_image):
    compile_network(NetworkBuilder(1, *IMAGE_SHAPE).add_node("Flatten").add_gemm(INPUT_SIZE, CLASS_COUNT))
    assert [read_operator_types(graph) for graph, _ in read_instance_paths("out")] == [["Gemm"], ["Gemm"]]
    assert_instances_match_reference(expected_image)


def test_fused_encoding_moves_relu_before_reshape(expected_image):
    builder = NetworkBuilder(1, *IMAGE_SHAPE)
    builder.add_node("Conv", builder.sample_weights(2, 3, 3, 3), pads=[1] * 4).add_node("Relu").add_node(
        "Conv", builder.sample_weights(1, 2, 2, 2)
    )
    compile_network(builder.add_node("Flatten").add_gemm(30, CLASS_COUNT), noise=0, encoding="fused")
    assert read_operator_types(read_instance_paths("out")[0][0]) == [
        "Gemm",
        "Relu",
        "Reshape",
        "Conv",
        "Flatten",
        "Gemm",
    ]
    assert_instances_match_reference(expected_image, [0])


@pytest.mark.parametrize(
    ("builder", "auto_encodings", "reason"),
    [
        (build_conv_network(), ["dense", "split"], "not fully connected"),
        (
            NetworkBuilder(1, *IMAGE_SHAPE).add_node("Relu").add_node("Flatten").add_gemm(INPUT_SIZE, CLASS_COUNT),
            ["dense", "split"],
            "chain of affine",
        ),
        (
            NetworkBuilder(1, *IMAGE_SHAPE)
            .add_node("Tanh")
            .add_node("Add", "image")
            .add_node("Flatten")
            .add_gemm(INPUT_SIZE, 5),
            ["dense", "split"],
            "chain",
        ),
    ],
)
def test_inapplicable_fused_encoding_is_rejected_and_auto_falls_back(expected_image, builder, auto_encodings, reason):
    with pytest.raises(dualvnn.InputError, match=reason):
        compile_network(builder, encoding="fused")
    assert [instance.encoding for instance in compile_network(builder).instances] == auto_encodings
    assert_instances_match_reference(expected_image)


def add_conv_relu(builder, *bias, **attributes):
    return builder.add_node(
        "Conv", builder.sample_weights(3, 3 // attributes.get("group", 1), 3, 3), *bias, **attributes
    ).add_node("Relu")


PADDED, BIAS = {"pads": [1] * 4}, np.float32([0.5, -1, 2])
CONV_STEMS = {  # (whether split adds the noise after the first Conv, layers that output INPUT_SIZE values)
    "bias": (True, lambda builder: add_conv_relu(builder, BIAS, **PADDED)),
    "no-bias": (True, lambda builder: add_conv_relu(builder, **PADDED)),
    "groups-dilations": (True, lambda builder: add_conv_relu(builder, BIAS, group=3, dilations=[2, 2], pads=[2] * 4)),
    "auto-pad": (True, lambda builder: add_conv_relu(builder, BIAS, auto_pad="SAME_UPPER")),
    "reshaped": (
        True,
        lambda builder: add_conv_relu(builder.add_node("Reshape", np.array([1, 3, 7, 6])), BIAS, **PADDED),
    ),
    "normalised": (False, lambda builder: add_conv_relu(builder.add_node("Sub", MEAN), BIAS, **PADDED)),
    "shortcut": (False, lambda builder: add_conv_relu(builder, BIAS, **PADDED).add_node("Add", "image")),
    "two-consumers": (False, lambda builder: add_conv_relu(builder, BIAS, **PADDED).add_node("Add", "t0")),
    "sigmoid": (
        False,
        lambda builder: builder.add_node("Conv", builder.sample_weights(3, 3, 1, 1)).add_node("Sigmoid"),
    ),
    "discontinuous": (
        False,
        lambda builder: add_conv_relu(builder, BIAS, **PADDED).add_node("Sub", MEAN).add_node("Sign"),
    ),
}


@pytest.mark.parametrize("name", CONV_STEMS)
def test_split_encoding_adds_noise_after_rectified_first_conv(expected_image, name):
    adds_after_conv, add_stem = CONV_STEMS[name]
    compile_network(add_stem(NetworkBuilder(1, *IMAGE_SHAPE)).add_node("Flatten").add_gemm(INPUT_SIZE, CLASS_COUNT))
    graph = onnx.load(read_instance_paths("out")[1][0]).graph
    add = next(node for node in graph.node if node.op_type == "Add")
    assert ([node.op_type for node in graph.node if node.output[0] in add.input] == ["Conv", "Conv"]) == adds_after_conv
    assert [node.op_type for node in graph.node if graph.input[0].name in node.input] == ["Flatten"]
    assert_instances_match_reference(expected_image)


def test_clipping_precedes_first_conv():
    compile_network(build_conv_network(), noise=0.5, clip=True)
    graph = read_instance_paths("out")[0][0]
    assert read_operator_types(graph).count("Relu") == 2 and dualvnn.check("out").problems == []


@pytest.mark.parametrize("encoding", ["dense", "split", "fused"])
def test_encodings_preserve_opset_and_use_batch_agnostic_reshapes(encoding):
    compile_network(
        AFFINE_STEMS["matmul-add"](NetworkBuilder(1, *IMAGE_SHAPE)).add_node("Relu").add_gemm(8, CLASS_COUNT),
        encoding=encoding,
    )
    model = onnx.load(read_instance_paths("out")[1][0])
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [entry.version for entry in model.opset_import]) == (7, [13])
    (data_input,) = model.graph.input
    assert [dim.dim_value for dim in data_input.type.tensor_type.shape.dim][:-1] == [1]
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    assert all(weights[node.input[1]][0] == -1 for node in model.graph.node if node.op_type == "Reshape")


@pytest.mark.parametrize("shape", [(3, 32, 32), (3, 56, 56), (1, 28, 28), (1, 31, 37), (3, 97, 101)])
@pytest.mark.parametrize("kernel", [{"kernel": "motion:0-45"}, {"kernel": "box", "kernel_size": 9}])
def test_split_encoding_file_size_is_bounded(tmp_path, shape, kernel):
    save_image("p.png", shape)
    (instance,) = compile_network(build_dense_network(shape), encoding="split", noise=0.01, **kernel).instances
    max_bytes = (
        (tmp_path / "net.onnx").stat().st_size + 8 * (instance.variables.kernel + 1) * math.prod(shape) + 256_000
    )
    assert instance.encoding == "split" and read_instance_paths("out")[0][0].stat().st_size <= max_bytes


@pytest.mark.parametrize("has_shared_initializer", [False, True])
def test_split_graph_uses_each_initializer_once(expected_image, has_shared_initializer):
    """alpha-beta-CROWN's `merge_bn` rejects a graph in which two node inputs name the same initializer."""
    builder = build_conv_network()
    if has_shared_initializer:
        builder.add_node("Relu").add_gemm(CLASS_COUNT, CLASS_COUNT)
        builder.add_node("Relu").add_node("Gemm", *builder.nodes[-2].input[1:], transB=1)
    compile_network(builder, encoding="split")
    for onnx_path, _ in read_instance_paths("out"):
        graph = onnx.load(onnx_path).graph
        input_names = [name for node in graph.node for name in node.input]
        assert {input_names.count(initializer.name) for initializer in graph.initializer} == {1}
    assert_instances_match_reference(expected_image)
