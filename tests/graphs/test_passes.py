"""Each canonicalisation pass fires, gives the expected graph, and preserves the logits."""

import json
import logging

import numpy as np
import onnx
import pytest

import dualvnn
from classifiers import (
    GroundTruthFormat,
    assert_benchmark_correct,
    build_classifier,
    build_conv_classifier,
    compile_from_images,
    generate_images,
    make_logits_function,
    save_model,
)
from dualvnn.graphs import canonicalisation
from dualvnn.graphs.canonicalisation import GraphPass
from dualvnn.graphs.structure import copy_model
from independent_reference import read_box

IMAGES = generate_images()
CHW, HWC = GroundTruthFormat(), GroundTruthFormat(layout="hwc")
MEAN, STD = np.float32([0.5, 0.4, 0.3]), np.float32([0.2, 0.3, 0.4])
CONSTANTS = {
    "mean": MEAN.reshape(1, 3, 1, 1),
    "std": STD.reshape(1, 3, 1, 1),
    "last_mean": MEAN,
    "last_std": STD,
    "double_mean": np.float64(MEAN).reshape(3, 1, 1),
    "two": np.array(2, np.float32),
    "pixel_mean": (3, 10, 12),
    "square": (3, 3, 3, 3),
    "grouped": (3, 1, 3, 3),
    "flat": np.int64([360]),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "third": np.int64([2]),
    "zero": np.array(0, np.int64),
    "reversed": np.int64([2, 1, 0]),
    "mirrored": np.arange(12)[::-1].copy(),
    "left": (360, 360),
    "token": (1, 3, 2, 12),
}


def select_constants(text):
    words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return {name: value for name, value in CONSTANTS.items() if name in words}


def build_dense(front, dims="1,3,10,12", **parts):
    return build_classifier(dims, front, weights=select_constants(front), **parts)


def build_conv(front, dims="1,3,10,12", **parts):
    return build_conv_classifier(dims, front, weights=select_constants(front), **parts)


def compile_checked(directory, model, input_format=CHW, **options):
    """Compile a dual and a noise-only instance, assert that both are correct, and return them and their graphs."""
    path, source = save_model(model, directory / "net.onnx"), make_logits_function(model)
    dual = compile_from_images(directory, path, IMAGES, normalise="none", **options)
    assert_benchmark_correct(dual.directory, source, input_format, IMAGES)
    images = directory / "source_images.npy"
    plain = dualvnn.compile(path, directory / "plain", images=images, normalise="none", kernel="none", **options)
    graphs = [onnx.load(benchmark.directory / benchmark.instances[0].onnx.path) for benchmark in (dual, plain)]
    for corner in read_box(plain.directory / plain.instances[0].vnnlib.path):
        np.testing.assert_allclose(make_logits_function(graphs[1])(corner), source(corner), atol=2e-5)
    assert dualvnn.check(dual.directory).problems == dualvnn.check(plain.directory).problems == []
    return dual, graphs


def list_operators(model):
    return [node.op_type for node in model.graph.node]


def get_passes(benchmark):
    (network,) = benchmark.manifest.networks.values()
    return network.passes


def assert_runs_batches(model):
    """Assert that `model` gives each row of a batch its own logits, as verifiers that run batches require."""
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    inputs = np.random.default_rng(0).uniform(0, 0.2, (3, np.prod(shape)))
    expected = np.concatenate([make_logits_function(model)(row) for row in inputs])
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    np.testing.assert_allclose(make_logits_function(model, [3, *shape[1:]])(inputs.ravel()), expected, atol=1e-5)


NORMALISE = "s = Sub(x, mean) n = Div(s, std)"
NHWC_NORMALISE = "s = Sub(x, last_mean) d = Div(s, last_std) i = Transpose <perm = [0, 3, 1, 2]> (d)"
PADDED = "Conv <pads = [1, 1, 1, 1]> (n, square)"
NORMALISATIONS = {
    "unpadded Conv": (lambda: build_conv("s = Sub(x, mean) i = Div(s, std)"), CHW, ["Conv", "Relu"]),
    "constants first": (lambda: build_conv("m = Mul(std, x) p = Add(two, m) i = Sub(mean, p)"), CHW, ["Conv", "Relu"]),
    "padded Conv": (lambda: build_conv(f"{NORMALISE} p = {PADDED} i = Relu(p)"), CHW, ["Conv", "Conv", "Relu"]),
    "scale before padding": (lambda: build_conv(f"n = Div(x, std) p = {PADDED} i = Relu(p)"), CHW, ["Conv", "Relu"]),
    "grouped Conv": (
        lambda: build_conv(f"{NORMALISE} g = Conv <group = 3> (n, grouped) i = Relu(g)", size=96),
        CHW,
        ["Conv", "Relu"],
    ),
    "two consumers": (lambda: build_conv(f"{NORMALISE} p = {PADDED} i = Add(p, n)"), CHW, ["Conv", "Conv", "Add"]),
    "float64": (
        lambda: build_conv("d = Cast <to = 11> (x) s = Sub(d, double_mean) i = Cast <to = 1> (s)"),
        CHW,
        ["Conv", "Relu"],
    ),
    "BatchNormalization": (
        lambda: build_conv("i = BatchNormalization(x, last_std, last_mean, last_mean, last_std)"),
        CHW,
        ["Conv", "Relu"],
    ),
    "NHWC": (lambda: build_conv(NHWC_NORMALISE, "1,10,12,3"), HWC, ["Reshape", "Conv", "Reshape", "Conv", "Relu"]),
    "NHWC, dense": (lambda: build_dense(f"{NHWC_NORMALISE} h = Flatten(i)", "1,10,12,3"), HWC, ["Flatten", "Gemm"]),
    "per pixel, dense": (
        lambda: build_dense("s = Sub(x, pixel_mean) m = Mul(s, two) h = Flatten(m)"),
        CHW,
        ["Flatten", "Gemm", "Relu"],
    ),
}


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_leading_normalisation_is_folded(tmp_path, name):
    build_model, input_format, leading_operators = NORMALISATIONS[name]
    benchmark, (dual, plain) = compile_checked(tmp_path, build_model(), input_format)
    assert list_operators(plain)[: len(leading_operators)] == leading_operators
    assert {"BatchNormalization", "Cast", "Div", "Mul", "Sub", "Transpose"}.isdisjoint(list_operators(dual))
    assert "the leading normalisation" in benchmark.summary()


CHANNEL_MIXINGS = {
    "BGR": ("g = Gather <axis = 1> (x, reversed) s = Sub(g, mean) i = Div(s, std)", CHW),
    "BGR, NHWC": ("g = Gather <axis = 3> (x, reversed) p = Transpose <perm = [0, 3, 1, 2]> (g) i = Sub(p, mean)", HWC),
    "Concat": ("u, v, w = Split <axis = 1> (x) m = Mul(two, u) s = Sub(v, w) i = Concat <axis = 1> (m, s, w)", CHW),
    "grey": ("m = Mul(x, std) g = ReduceMean <axes = [1]> (m) i = Sub(g, mean)", CHW),
}


@pytest.mark.parametrize("name", CHANNEL_MIXINGS)
def test_leading_channel_mixing_becomes_conv(tmp_path, name):
    front, input_format = CHANNEL_MIXINGS[name]
    model = build_conv(front, "1,3,10,12" if input_format == CHW else "1,10,12,3")
    benchmark, graphs = compile_checked(tmp_path, model, input_format)
    assert "convert_channel_mixing_to_conv" in get_passes(benchmark)
    assert set(list_operators(graphs[1])) <= {"Conv", "Flatten", "Gemm", "Relu", "Reshape"}
    assert_runs_batches(graphs[1])


@pytest.mark.parametrize(
    "front",
    [
        "i = Gather <axis = 3> (x, mirrored)",
        "g = Gather <axis = 1> (x, reversed) i = Mul(g, pixel_mean)",
        "g = Gather <axis = 1> (x, reversed) i = Mul(g, x)",
    ],
    ids=["spatial flip", "factor per pixel", "quadratic"],
)
def test_other_leading_indexing_is_retained(tmp_path, front):
    _, graphs = compile_checked(tmp_path, build_conv(front))
    assert "Gather" in list_operators(graphs[1])


def test_gather_on_axis_of_size_one_is_removed(tmp_path):
    model = build_dense("f = Flatten(x) v = Gather(f, zero) u = Relu(v) h = Unsqueeze(u, first)")
    benchmark, graphs = compile_checked(tmp_path, model)
    assert "replace_trivial_gathers" in get_passes(benchmark)
    assert "Gather" not in list_operators(graphs[1])
    assert_runs_batches(graphs[1])


def test_mean_image_before_conv_is_applied_to_flat_input(tmp_path):
    benchmark, (_, plain) = compile_checked(tmp_path, build_conv("s = Sub(x, pixel_mean) i = Div(s, std)"))
    assert list_operators(plain)[:5] == ["Flatten", "Mul", "Add", "Reshape", "Conv"]
    assert "flatten_normalisation" in get_passes(benchmark)


def test_normalisation_before_discontinuity_is_retained(tmp_path):
    model = build_conv("s = Sub(x, mean) p = Conv(s, square) i = Sign(p)", size=96)
    benchmark, (_, plain) = compile_checked(tmp_path, model)
    assert list_operators(plain)[0] == "Sub"
    assert "leading normalisation" not in benchmark.summary()


def build_unbatched(dims, front):
    model = build_dense(front, dims, outputs="float[5] y")
    del model.graph.node[-3:]
    model.graph.node.extend(
        map(
            onnx.parser.parse_node,
            ("m = MatMul(h, w1)", "a = Add(m, b1)", "r = Relu(a)", "n = MatMul(r, w2)", "y = Add(n, b2)"),
        )
    )
    return model


FLAT_OPTIONS = {"image_shape": "3x10x12", "layout": "chw"}
UNBATCHED = {
    "vector": (lambda: build_unbatched("360", "h = Identity(x)"), FLAT_OPTIONS),
    "weights first": (lambda: build_unbatched("360", "h = MatMul(left, x)"), FLAT_OPTIONS),
    "column": (lambda: build_unbatched("360,1", "c = MatMul(left, x) t = Tanh(c) h = Reshape(t, flat)"), FLAT_OPTIONS),
    "image": (lambda: build_unbatched("3,10,12", "t = Transpose(x) h = Reshape(t, flat)"), {}),
    "Unsqueeze": (lambda: build_conv("i = Unsqueeze(x, first)", "3,10,12"), {}),
    "Squeeze": (lambda: build_unbatched("1,3,10,12", "f = Flatten(x) t = Tanh(f) h = Squeeze(t)"), {}),
    "axes": (
        lambda: build_unbatched(
            "3,10,12",
            """p = Softmax <axis = 1> (x) q = ReduceMean <axes = [0]> (p) u = Slice(x, second, third)
            v = ReduceSum(x, first) c = Concat <axis = 0> (q, u, v) h = Reshape(c, flat)""",
        ),
        {},
    ),
}


@pytest.mark.parametrize("name", UNBATCHED)
def test_batch_axis_is_added(tmp_path, name):
    build_model, options = UNBATCHED[name]
    benchmark, graphs = compile_checked(tmp_path, build_model(), **options)
    assert "add_batch_axis" in get_passes(benchmark)
    for graph in graphs:
        assert_runs_batches(graph)


@pytest.mark.parametrize(
    ("dims", "front"),
    [("1,10,12", "i = Unsqueeze(x, first)"), ("1,1,10,12", "i = Transpose <perm = [1, 0, 2, 3]> (x)")],
)
def test_channel_axis_of_grey_image_is_not_taken_for_batch_axis(tmp_path, dims, front):
    model, images = build_conv(front, dims, channels=1), IMAGES[:, :1]
    benchmark = compile_from_images(tmp_path, save_model(model, tmp_path / "net.onnx"), images, normalise="none")
    assert_benchmark_correct(benchmark.directory, make_logits_function(model), GroundTruthFormat((1, 10, 12)), images)
    assert_runs_batches(onnx.load(benchmark.directory / benchmark.instances[0].onnx.path))


def test_class_token_follows_batch_size(tmp_path):
    front = "c = Concat <axis = -2> (token, x, token) h = Flatten(c)"
    benchmark, graphs = compile_checked(tmp_path, build_dense(front, size=504))
    assert "broadcast_concat_constants" in get_passes(benchmark)
    for graph in graphs:
        assert_runs_batches(graph)


def test_vnnlib_2_declares_added_batch_axes(tmp_path):
    path = save_model(UNBATCHED["vector"][0](), tmp_path / "net.onnx")
    np.save(tmp_path / "images.npy", np.uint8(IMAGES * 255))
    options = {"images": tmp_path / "images.npy", "normalise": "none", "kernel": "none", "vnnlib": "2.0"}
    benchmark = dualvnn.compile(path, tmp_path / "out", **options, **FLAT_OPTIONS)
    spec = (benchmark.directory / benchmark.instances[0].vnnlib.path).read_text()
    assert "X float32 [1, 360]" in spec
    assert "Y float32 [1, 5]" in spec
    assert dualvnn.check(benchmark.directory).problems == []


@pytest.mark.parametrize("layer", ["m = MatMul(f, left) h = Add(bias, m)", "h = Gemm(f, left, bias)"])
@pytest.mark.parametrize("shape", [(1, 360), (1, 1)])
def test_bias_becomes_vector(tmp_path, layer, shape):
    weights = {"left": (360, 360), "bias": shape}
    _, graphs = compile_checked(
        tmp_path, build_classifier(front=f"t = Tanh(x) f = Flatten(t) {layer}", weights=weights)
    )
    for graph in graphs:
        assert shape not in {tuple(tensor.dims) for tensor in graph.graph.initializer}


def list_attribute_names(model, operator):
    return {attribute.name for node in model.graph.node if node.op_type == operator for attribute in node.attribute}


@pytest.mark.parametrize(("attribute", "opset"), [("training_mode = 0", 15), ("spatial = 1", 8)])
def test_refused_default_attribute_is_dropped(tmp_path, attribute, opset):
    batchnorm = f"BatchNormalization <epsilon = 0.01, {attribute}> (p, last_std, last_mean, last_mean, last_std)"
    benchmark, graphs = compile_checked(tmp_path, build_conv(f"p = Relu(x) i = {batchnorm}", opset=opset))
    assert "dropped default attributes" in benchmark.summary()
    assert [list_attribute_names(graph, "BatchNormalization") for graph in graphs] == [{"epsilon"}] * 2


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_auto_pad_becomes_explicit_padding(tmp_path, mode):
    front = f'p = Relu(x) i = Conv <auto_pad = "{mode}", strides = [1, 2]> (p, square)'
    _, (_, plain) = compile_checked(tmp_path, build_conv(front, size=36 if mode == "VALID" else 64))
    assert list_attribute_names(plain, "Conv") == {"kernel_shape", "pads", "strides"}


def build_ml_classifier(nodes, class_count=5):
    """Return a model whose ai.onnx.ml `nodes` map the flat input x to y. LINEAR stands for a classifier's weights."""
    rng = np.random.default_rng(0)
    values = {
        "LINEAR": f"coefficients = {(rng.normal(size=360 * class_count) / 20).round(4).tolist()}, "
        f"intercepts = {rng.normal(size=class_count).round(4).tolist()}, classlabels_ints = {list(range(class_count))}",
        "SCALER": f"offset = {rng.uniform(0.1, 1, 360).round(4).tolist()}, "
        f"scale = {rng.uniform(1, 3, 360).round(4).tolist()}",
    }
    for key, text in values.items():
        nodes = nodes.replace(key, text)
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["ai.onnx.ml": 1, "": 13]>
        net (float[N, 360] x) => (int64[N] label, float[N, {class_count}] y) {{ {nodes} }}""")


@pytest.mark.parametrize(
    "front",
    ["s = ai.onnx.ml.Scaler <SCALER> (x)"]
    + [f's = ai.onnx.ml.Normalizer <norm = "{norm}"> (x)' for norm in ("L1", "L2", "MAX")],
    ids=["Scaler", "L1", "L2", "MAX"],
)
def test_ml_operators_become_standard_operators(tmp_path, front):
    model = build_ml_classifier(f"{front} label, y = ai.onnx.ml.LinearClassifier <LINEAR> (s)")
    _, graphs = compile_checked(tmp_path, model, **FLAT_OPTIONS)
    for graph in graphs:
        assert {item.domain for item in (*graph.graph.node, *graph.opset_import)} == {""}


@pytest.mark.parametrize(
    ("post_transform", "removed"),
    [("SOFTMAX", "Softmax then Normalizer"), ("LOGISTIC", "Sigmoid then Normalizer"), ("NONE", "Normalizer")],
)
def test_linear_classifier_compiles_to_its_logits(tmp_path, post_transform, removed):
    model = build_ml_classifier(
        f"""label, p = ai.onnx.ml.LinearClassifier <LINEAR, post_transform = "{post_transform}"> (x)
        y = ai.onnx.ml.Normalizer <norm = "L1"> (p)"""
    )
    path = save_model(model, tmp_path / "net.onnx")
    benchmark = compile_from_images(tmp_path, path, IMAGES, normalise="none", **FLAT_OPTIONS)
    logits_model = build_ml_classifier("label, y = ai.onnx.ml.LinearClassifier <LINEAR> (x)")
    assert_benchmark_correct(benchmark.directory, make_logits_function(logits_model), CHW, IMAGES)
    assert f"Removed the final {removed} from" in benchmark.summary()
    assert list_operators(onnx.load(benchmark.directory / benchmark.instances[0].onnx.path)) == ["Gemm"]
    assert dualvnn.check(benchmark.directory).problems == []


def test_single_column_of_linear_classifier_becomes_two_classes(tmp_path):
    """skl2onnx exports a binary LinearSVC in this form."""
    classifier = "ai.onnx.ml.LinearClassifier <LINEAR> (x)"
    model = build_ml_classifier(f"label, z = {classifier} y = ai.onnx.ml.ArrayFeatureExtractor(z, second)", 2)
    model.graph.initializer.append(onnx.numpy_helper.from_array(CONSTANTS["second"], "second"))
    path = save_model(model, tmp_path / "net.onnx")
    benchmark = compile_from_images(tmp_path, path, IMAGES, normalise="none", **FLAT_OPTIONS)
    compute_scores = make_logits_function(build_ml_classifier(f"label, y = {classifier}", 2))
    assert_benchmark_correct(benchmark.directory, lambda flat_input: compute_scores(flat_input) * [0, 1], CHW, IMAGES)
    assert {"lower_ml_operators", "split_logit"} <= set(get_passes(benchmark))


def test_network_that_needs_no_pass_records_none(tmp_path):
    benchmark, _ = compile_checked(tmp_path, build_classifier())
    (record,) = json.loads((benchmark.directory / "manifest.json").read_text())["networks"].values()
    assert {"passes", "output"}.isdisjoint(record)
    assert "Changed the graph" not in benchmark.summary()


def test_pass_that_changes_logits_is_skipped(tmp_path, monkeypatch):
    def replace_relu(source, name_generator):
        model = copy_model(source)
        model.graph.node[2].op_type = "Tanh"
        return model

    monkeypatch.setattr(canonicalisation, "PASSES", (GraphPass(replace_relu, "replaced the Relu"),))
    benchmark, (_, plain) = compile_checked(tmp_path, build_classifier())
    assert (get_passes(benchmark), list_operators(plain)[2]) == ((), "Relu")


def test_new_pass_changes_file_names(tmp_path, monkeypatch):
    model = NORMALISATIONS["unpadded Conv"][0]()
    folded, _ = compile_checked(tmp_path / "folded", model)
    monkeypatch.setattr(canonicalisation, "PASSES", ())
    unfolded, _ = compile_checked(tmp_path / "unfolded", model)
    assert folded.instances[0].onnx.path != unfolded.instances[0].onnx.path


@pytest.mark.parametrize(
    ("front", "expected_warnings"),
    [
        ("i = Relu(x)", []),
        ("i = Softplus(x)", ["net keeps Softplus, which Marabou cannot read; alpha-beta-CROWN and NeuralSAT can."]),
        (
            "e = Elu(x) i = Selu(e)",
            ["net keeps Elu and Selu, which alpha-beta-CROWN, NeuralSAT and Marabou cannot read."],
        ),
    ],
)
def test_operator_that_verifiers_do_not_read_is_warned_of_once(tmp_path, caplog, front, expected_warnings):
    path = save_model(build_conv(front), tmp_path / "net.onnx")
    np.save(tmp_path / "images.npy", np.uint8(IMAGES * 255))
    with caplog.at_level(logging.WARNING):
        dualvnn.compile(
            path, tmp_path / "out", images=tmp_path / "images.npy", normalise="none", kernel=["none", "box"]
        )
    assert caplog.messages == expected_warnings
