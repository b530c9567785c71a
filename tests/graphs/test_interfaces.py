"""Integer inputs, fixed batches, single scores and several outputs compile to the logits of a plain classifier."""

import numpy as np
import onnx
import pytest

import dualvnn
from classifiers import (
    GroundTruthFormat,
    assert_benchmark_correct,
    build_classifier,
    compile_from_images,
    generate_images,
    make_logits_function,
    save_model,
)
from dualvnn import InputError
from dualvnn.graphs.network import Network, read_network

IMAGES = generate_images()
compute_plain_logits = make_logits_function(build_classifier())


def compile_model(directory, model, **options):
    path = save_model(model, directory / "net.onnx")
    return compile_from_images(directory, path, IMAGES, **{"normalise": "none"} | options)


def assert_compiles_to(directory, model, compute_logits, input_format=None, **options):
    benchmark = compile_model(directory, model, **options)
    assert_benchmark_correct(benchmark.directory, compute_logits, input_format or GroundTruthFormat(), IMAGES)
    assert dualvnn.check(benchmark.directory).problems == []
    return benchmark


def make_scalar(value, dtype=np.float32):
    return np.array(value, dtype)


SCALE = {"scale": make_scalar(1 / 255)}
INTEGER_FRONTS = {
    "Cast": ("uint8", "f = Cast <to = 1> (x) m = Mul(f, scale) h = Flatten(m)"),
    "Flatten first": ("uint8", "f = Flatten(x) c = Cast <to = 1> (f) h = Mul(c, scale)"),
    "widened first": ("uint8", "w = Cast <to = 6> (x) f = Cast <to = 1> (w) m = Mul(f, scale) h = Flatten(m)"),
    "DequantizeLinear": ("uint8", "m = DequantizeLinear(x, scale) h = Flatten(m)"),
    "int32": ("int32", "f = Cast <to = 1> (x) m = Mul(f, scale) h = Flatten(m)"),
}


@pytest.mark.parametrize("name", INTEGER_FRONTS)
def test_integer_input_takes_fractional_pixels(tmp_path, name):
    element_type, front = INTEGER_FRONTS[name]
    benchmark = assert_compiles_to(
        tmp_path,
        build_classifier(front=front, kind=element_type, weights=SCALE),
        lambda flat_input: compute_plain_logits(flat_input / 255),
        GroundTruthFormat(pixel_max=255),
        **({"normalise": None} if element_type == "uint8" else {"pixel_max": 255}),
    )
    assert "made the integer input float32" in benchmark.summary()


@pytest.mark.parametrize("options", [{"normalise": "imagenet"}, {"pixel_max": 1}, {"pixel_max": 1000}], ids=str)
def test_format_that_uint8_cannot_hold_is_rejected(tmp_path, options):
    model = build_classifier(front=INTEGER_FRONTS["Cast"][1], kind="uint8", weights=SCALE)
    with pytest.raises(InputError, match=r"net\.onnx.*integer type.*--pixel-max 255"):
        compile_model(tmp_path, model, **options)


def test_integer_arithmetic_is_rejected(tmp_path):
    front, weights = "d = Div(x, four) f = Cast <to = 1> (d) h = Flatten(f)", {"four": make_scalar(4, np.uint8)}
    with pytest.raises(InputError, match=r"net\.onnx has type uint8, and it applies Div to the integer pixels"):
        compile_model(tmp_path, build_classifier(front=front, kind="uint8", weights=weights, opset=14))


def build_batch_classifier(name, batch_size, declared_size=None):
    """Return a classifier in which `batch_size` is hard-coded in the way that exporters do for the layer `name`."""
    n, int64 = batch_size, lambda *values: np.array(values, np.int64)
    rng = np.random.default_rng(1)
    front, size, weights = {
        "Squeeze": ("c = Conv(x, k) h = Squeeze(c)", 8, {"k": np.float32(rng.normal(size=(8, 3, 10, 12)) / 10)}),
        "attention": (
            """t = Reshape(x, tokens) s = Transpose <perm = [1, 0, 2]> (t) f = Reshape(s, rows) p = Gemm(f, wq)
            u = Reshape(p, heads) q = Transpose <perm = [1, 0, 2]> (u) k = Transpose <perm = [1, 2, 0]> (u)
            e = MatMul(q, k) b = Add(e, mask) w = Softmax(b) o = MatMul(w, q) v = Transpose <perm = [1, 0, 2]> (o)
            g = Reshape(v, sequence) h = ReduceMean <axes = [0], keepdims = 0> (g)""",
            8,
            {
                "tokens": int64(n, 12, 30),
                "rows": int64(12 * n, 30),
                "wq": (30, 8),
                "heads": int64(12, 2 * n, 4),
                "mask": np.tile(np.float32(rng.normal(size=(2, 12, 12))), (n, 1, 1)),
                "sequence": int64(12, n, 8),
            },
        ),
        "LSTM": (
            """t = Reshape(x, tokens) s = Transpose <perm = [1, 0, 2]> (t) state = Expand(initial, states)
            all, last = LSTM <hidden_size = 4> (s, wi, wh, "", "", state, cell) h = Squeeze(last, first)""",
            4,
            {
                "tokens": int64(n, 12, 30),
                "wi": np.float32(rng.normal(size=(1, 16, 30)) / 5),
                "wh": (1, 16, 4),
                "initial": (1, 1, 4),
                "states": int64(1, n, 4),
                "cell": np.ones((1, n, 4), np.float32),
                "first": int64(0),
            },
        ),
        "class token": (
            "t = Reshape(x, tokens) c = Concat <axis = 1> (token, t) h = Flatten(c)",
            390,
            {"tokens": int64(n, 12, 30), "token": np.tile(np.float32(rng.normal(size=30)), (n, 1, 1))},
        ),
    }[name]
    declared_size = declared_size or n
    return build_classifier(f"{declared_size},3,10,12", front, size=size, weights=weights, batch=declared_size)


@pytest.mark.parametrize("batch_size", [2, 4, 5])  # 4 is also the size of other axes, and 5 is the class count
@pytest.mark.parametrize("name", ["Squeeze", "attention", "LSTM", "class token"])
def test_fixed_batch_is_removed(tmp_path, name, batch_size):
    model = build_batch_classifier(name, batch_size)
    benchmark = assert_compiles_to(tmp_path, model, make_logits_function(model))
    assert "reduced the batch to one image" in benchmark.summary()


def test_symbolic_batch_with_squeeze_compiles(tmp_path):
    compute_logits = make_logits_function(build_batch_classifier("Squeeze", 2))
    assert_compiles_to(tmp_path, build_batch_classifier("Squeeze", 2, "N"), compute_logits)


@pytest.mark.parametrize(
    ("front", "weights", "expected_reason"),
    [
        ("m = ReduceMax <axes = [0]> (x) s = Sub(x, m) h = Flatten(s)", {}, "depend on the rest of its batch of 4"),
        ("g = Gather(x, order) h = Flatten(g)", {"order": np.int64([0, 1, 2, 3])}, "built into the graph.*fails"),
        ("s = Add(x, offsets) h = Flatten(s)", {"offsets": (4, 1, 1, 1)}, "built into the graph.*batch indices"),
        ("n = RandomNormalLike(x) s = Add(x, n) h = Flatten(s)", {}, "different scores for the same batch"),
    ],
    ids=["dependent", "hard-coded indices", "constant per index", "random"],
)
def test_batch_that_cannot_be_removed_gives_true_reason(tmp_path, front, weights, expected_reason):
    with pytest.raises(InputError, match=rf"net\.onnx.*{expected_reason}") as error:
        compile_model(tmp_path, build_classifier("4,3,10,12", front, batch=4, weights=weights))
    assert ("rest of its batch" in str(error.value)) == ("rest of its batch" in expected_reason)


@pytest.mark.parametrize(
    ("dims", "output", "options"),
    [
        ("8,120", "float[8] y", {"image_shape": "1x10x12", "layout": "chw"}),
        ("3,120", "float[N] y", {"image_shape": "1x10x12", "layout": "chw"}),
        ("3,10,12", "float[3] y", {}),
    ],
)
def test_batch_with_squeezed_score_is_not_one_image(tmp_path, dims, output, options):
    parts = {"size": 120, "classes": 1}
    back, weights = "p = Sigmoid(z) y = Squeeze(p)", {"b2": np.float32([30])}
    model = build_classifier(dims, scores="z", back=back, outputs=output, weights=weights, **parts)
    compute_score = make_logits_function(build_classifier("1,120", weights=weights, **parts))
    input_format, images = GroundTruthFormat((1, 10, 12)), generate_images((1, 10, 12))
    path = save_model(model, tmp_path / "net.onnx")
    directory = compile_from_images(tmp_path, path, images, normalise="none", **options).directory
    assert_benchmark_correct(directory, lambda flat_input: np.r_[0, compute_score(flat_input)], input_format, images)
    assert dualvnn.check(directory).problems == []


@pytest.mark.parametrize(("dims", "size"), [((3, 10, 12), 360), ((10, 12), 120)])
@pytest.mark.parametrize("tail", ["y = Squeeze(z)", "p = Sigmoid(z) y = Squeeze(p)"])
def test_image_with_as_many_classes_as_rows_is_not_a_batch(tmp_path, dims, size, tail):
    parts = {"classes": dims[0], "outputs": f"float[{dims[0]}] y", "weights": {"b2": np.full(dims[0], 30, np.float32)}}
    front = "h = Flatten <axis = 0> (x)"
    model = build_classifier(",".join(map(str, dims)), front, size=size, scores="z", back=tail, **parts)
    file = read_network(save_model(model, tmp_path / "net.onnx"))
    assert (file.batch_size, file.dims) == (1, dims)


RANKING_TAILS = {
    "TopK": "p = Softmax(y) best, indices = TopK(p, three)",
    "TopK, then Softmax": "v, indices = TopK(y, three) best = Softmax(v)",
    "ReduceMax": "best = ReduceMax <axes = [1]> (y) indices = ArgMax <axis = 1> (y)",
}


def build_ranking_classifier(name, further_outputs=""):
    outputs = f"float[1,K] best, int64[1,K] indices{further_outputs}"
    return build_classifier(back=RANKING_TAILS[name], outputs=outputs, weights={"three": np.int64([3])})


@pytest.mark.parametrize("name", RANKING_TAILS)
def test_highest_scores_are_not_classes(tmp_path, name):
    with pytest.raises(InputError, match=r"'best' of .*net\.onnx contains only the highest scores"):
        compile_model(tmp_path, build_ranking_classifier(name))


@pytest.mark.parametrize("name", RANKING_TAILS)
def test_scores_are_selected_beside_highest_scores(tmp_path, name):
    assert_compiles_to(tmp_path, build_ranking_classifier(name, ", float[1,5] y"), compute_plain_logits)


def build_binary_classifier(tail, **parts):
    constants = {"one": make_scalar(1), "zero": make_scalar(0), "last": np.int64([1]), "percent": make_scalar(100)}
    weights = {name: value for name, value in constants.items() if name in tail}
    return build_classifier(classes=1, scores="z", back=tail, weights=weights, **parts)


def compute_logit(flat_input):
    return make_logits_function(build_classifier(classes=1))(flat_input)[0]


@pytest.mark.parametrize(
    ("tail", "parts", "compute_score"),
    [
        ("y = Identity(z)", {}, lambda z: z),
        ("y = Squeeze(z, last)", {"outputs": "float[1] y"}, lambda z: z),
        ("y = Sigmoid(z)", {}, lambda z: z),
        ("y = Tanh(z)", {}, lambda z: z),
        ("p = Sigmoid(z) y = Squeeze(p, last)", {"dims": "4,3,10,12", "outputs": "float[4] y"}, lambda z: z),
        ("y = Sigmoid(z)", {"outputs": "float[1,1] y, float[1,1] z"}, lambda z: z),
        ("p = Sigmoid(z) q = Sub(one, p) y = Concat <axis = 1> (q, p)", {"outputs": "float[1,2] y"}, lambda z: z),
        ("p = Sigmoid(z) y = Sub(one, p)", {}, lambda z: 0.5 - 1 / (1 + np.exp(-z))),
        ("n = Neg(z) e = Exp(n) d = Add(e, one) y = Div(one, d)", {}, lambda z: 1 / (1 + np.exp(-z)) - 0.5),
        ("y = Clip(z, zero, one)", {}, lambda z: np.clip(z, 0, 1) - 0.5),
    ],
)
def test_single_score_becomes_two_classes(tmp_path, tail, parts, compute_score):
    model = build_binary_classifier(tail, **parts)
    assert_compiles_to(tmp_path, model, lambda flat_input: np.array([0, compute_score(compute_logit(flat_input))]))


@pytest.mark.parametrize(
    ("tail", "expected_message"),
    [
        ("y = Softmax(z)", "Softmax to a single score"),
        ("y = Relu(z)", "threshold is unknown"),
        ("y = Softplus(z)", "threshold is unknown"),
        ("p = Sigmoid(z) y = Mul(p, percent)", "threshold is unknown"),
    ],
)
def test_single_score_without_threshold_is_rejected(tmp_path, tail, expected_message):
    with pytest.raises(InputError, match=rf"net\.onnx.*{expected_message}"):
        compile_model(tmp_path, build_binary_classifier(tail))


@pytest.mark.parametrize("offset", [-5, 5])
def test_single_probability_predicts_class_1_above_one_half(tmp_path, offset):
    model = build_classifier(classes=1, scores="z", back="y = Sigmoid(z)", weights={"b2": np.float32([offset])})
    network = Network(read_network(save_model(model, tmp_path / "net.onnx")), (1, 3, 10, 12))
    flat_input = IMAGES[0].ravel()
    assert network.predict_with_activations(flat_input) == network.compute_logits(flat_input).argmax() == (offset > 0)


ZIP_MAP = "map = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 4, 5, 6, 7]> (p)"
ZIP_MAP_OUTPUT = "seq(map(int64, float)) map"


@pytest.mark.parametrize(
    ("outputs", "tail"),
    [
        ("float[1,5] z, float[1,5] p", "p = Softmax(z)"),
        ("float[1,5] p, float[1,5] z", "p = Softmax(z)"),
        ("float[1,5] p, float[1,5] copy", "p = Softmax(z) copy = Identity(z)"),
        ("float[1,5] p, float[1,5] q", "p = Softmax(z) q = LogSoftmax(z)"),
        ("float[1,3,10,12] saliency, float[1,5] z", "saliency = Relu(x)"),
        (f"int64[1,1] label, {ZIP_MAP_OUTPUT}", f"p = Softmax(z) label = ArgMax <axis = 1> (p) {ZIP_MAP}"),
        (ZIP_MAP_OUTPUT, f"p = Softmax(z) {ZIP_MAP}"),
    ],
)
def test_scores_are_selected_among_outputs(tmp_path, outputs, tail):
    model = build_classifier(scores="z", back=tail, outputs=outputs, imports=', "ai.onnx.ml": 1')
    benchmark = assert_compiles_to(tmp_path, model, compute_plain_logits)
    compiled = onnx.load(benchmark.directory / benchmark.instances[0].onnx.path)
    assert [node.op_type for node in compiled.graph.node] == ["Gemm", "Relu", "Gemm"]


@pytest.mark.parametrize(
    "model",
    [
        build_classifier(outputs="float[1,16] r, float[1,5] y"),
        build_classifier(outputs="float[1,5] r2, float[1,5] y", back="n = Neg(y) r2 = Softmax(n)"),
        build_binary_classifier("s = Add(z, one) y = Sigmoid(s)", outputs="float[1,1] z, float[1,1] y"),
    ],
    ids=["features", "another order", "another threshold"],
)
def test_ambiguous_outputs_require_output_option(tmp_path, model):
    with pytest.raises(InputError, match=r"net\.onnx has 2 outputs \(\w+, y\).*--output NAME"):
        compile_model(tmp_path, model)


def test_output_option_selects_scores(tmp_path, run_cli):
    model = build_classifier(outputs="float[1,16] r, float[1,5] y")
    benchmark = assert_compiles_to(tmp_path, model, compute_plain_logits, output="y")
    assert "(output 'y')" in benchmark.summary()
    arguments = ["compile", tmp_path / "net.onnx", "--images", tmp_path / "source_images.npy", "--normalise", "none"]
    assert run_cli(*arguments, "--output", "r", "--out", tmp_path / "features")[0] == 0
    assert {path.name for path in (tmp_path / "features/onnx").iterdir()}.isdisjoint(
        path.name for path in (tmp_path / "out/onnx").iterdir()
    )
    status, _, stderr = run_cli(*arguments, "--output", "scores", "--out", tmp_path / "invalid")
    assert (status, "no float32 output 'scores'" in stderr) == (2, True)


@pytest.mark.parametrize(
    ("outputs", "attributes", "opset"), [("n, m, v", "<training_mode = 1>", 15), ("n, m, v, sm, sv", "", 13)]
)
def test_batch_normalisation_in_training_mode_is_rejected(tmp_path, outputs, attributes, opset):
    front = f"{outputs} = BatchNormalization {attributes} (x, ones, ones, ones, ones) h = Flatten(n)"
    model = build_classifier(front=front, weights={"ones": np.ones(3, np.float32)}, opset=opset)
    with pytest.raises(InputError, match=r"net\.onnx has BatchNormalization.*training_mode=1"):
        compile_model(tmp_path, model)
    assert not (tmp_path / "out").exists()
