"""Tests that `check` accepts compiled instances and rejects incorrect ones, even if their hashes match."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest

import dualvnn
from dualvnn.perturbations import lowering
from independent_reference import ASYMMETRIC_KERNEL, read_directory_contents, read_instance_paths, run_network
from networks import CLASS_COUNT, IMAGE_SHAPE, NetworkBuilder, build_conv_network, build_dense_network, save_image

REHASH = pytest.mark.parametrize("rehash", [False, True])
INPUT_COUNT = int(np.prod(IMAGE_SHAPE))
INSENSITIVE_NETWORKS = {  # their outputs are nearly independent of the image
    "softmax": lambda: build_dense_network().add_node("Mul", np.float32(300)).add_node("Softmax"),
    "conv": lambda: build_conv_network().add_node("Mul", np.float32(1e-5)),
    "sign": lambda: (
        NetworkBuilder(1, *IMAGE_SHAPE)
        .add_node("Add", np.float32(9))
        .add_node("Sign")
        .add_node("Flatten")
        .add_gemm(INPUT_COUNT, CLASS_COUNT)
    ),
}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("shake.npy", ASYMMETRIC_KERNEL)
    save_image("p.png")


def compile_instance(network=None, output_directory="out", **options):
    """Compile `network`, by default a dense one, and return the ONNX and spec paths of the first instance."""
    defaults = {"images": "p.png", "normalise": "cifar10", "kernel": "shake.npy", "strength": 0.01}
    dualvnn.compile((network or build_dense_network()).save_model("net.onnx"), output_directory, **defaults | options)
    return read_instance_paths(output_directory)[0]


def overwrite_file(path, content, rehash=True):
    """Write `content` to `path` and, if `rehash`, update the file's hash in the manifest."""
    before, after = (hashlib.sha256(text).hexdigest() for text in (path.read_bytes(), content))
    assert before != after
    path.write_bytes(content)
    if rehash:
        manifest = Path("out/manifest.json")
        manifest.write_text(manifest.read_text().replace(before, after))


def substitute_in_file(path, pattern, replacement, rehash=True):
    overwrite_file(path, re.sub(pattern, replacement, path.read_text(), count=1).encode(), rehash)


def assert_check_fails(pattern, rehash=True):
    """Assert that `check` fails with a message matching `pattern`, and reports a hash mismatch unless `rehash`."""
    result = dualvnn.check("out")
    assert not result.passed and re.search(pattern, result.summary())
    assert ("has changed since" in result.summary()) != rehash


@REHASH
@pytest.mark.parametrize(
    ("network", "encoding"),
    [
        (None, "dense"),
        (None, "split"),
        (None, "fused"),
        ("softmax", "split"),
        ("softmax", "fused"),
        ("sign", "auto"),
        ("conv", "auto"),
    ],
)
def test_check_detects_flipped_kernel(monkeypatch, network, encoding, rehash):
    network = INSENSITIVE_NETWORKS[network]() if network else build_dense_network()
    graph, _ = compile_instance(network, encoding=encoding)
    assert dualvnn.check("out").problems == []
    convolve = lowering.convolve_image
    monkeypatch.setattr(
        lowering, "convolve_image", lambda image, basis, pad: convolve(image, basis[:, ::-1, ::-1], pad)
    )
    overwrite_file(graph, compile_instance(network, "flipped", encoding=encoding)[0].read_bytes(), rehash)
    assert_check_fails("differs? from .*SciPy", rehash)


@pytest.mark.parametrize("is_black", [False, True])
@pytest.mark.parametrize(
    ("network", "op"), [(build_conv_network, "Conv"), (build_dense_network, "Gemm")], ids=["split", "fused"]
)
def test_check_detects_swapped_noise_inputs_at_small_radius(network, op, is_black):
    if is_black:
        PIL.Image.new("RGB", IMAGE_SHAPE[:0:-1]).save("p.png")
    graph, _ = compile_instance(network(), noise=1e-7, normalise="none")
    model = onnx.load(graph)
    name = next(node for node in model.graph.node if node.op_type == op).input[1]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights = onnx.numpy_helper.to_array(tensor).copy()
    weights[:, [-2, -1]] = weights[:, [-1, -2]]
    tensor.CopyFrom(onnx.numpy_helper.from_array(weights, name))
    overwrite_file(graph, model.SerializeToString())
    assert_check_fails("at large noise, its (scores|image) differ")


def build_edge_detector(size):
    """Return a network whose `size` x `size` filters sum to 0.

    On a bright, nearly uniform image, its logits have a large relative rounding error.
    """
    network = NetworkBuilder(1, 3, 16, 16)
    filters = network.sample_weights(3, 3, size, size)
    network.add_node("Conv", filters - filters.mean(axis=(1, 2, 3), keepdims=True))
    return network.add_node("Relu").add_node("Flatten").add_gemm(3 * (17 - size) ** 2, CLASS_COUNT)


@pytest.mark.parametrize("size", [3, 5, 7, 16])
@pytest.mark.parametrize("seed", range(3))
def test_check_tolerates_rounding_error_in_ill_conditioned_network(size, seed):
    PIL.Image.fromarray(np.random.RandomState(seed).randint(240, 244, (16, 16, 3), np.uint8)).save("p.png")
    compile_instance(build_edge_detector(size), normalise="none", pixel_max=255, kernel="motion:0-45", strength=1)
    assert dualvnn.check("out").problems == []


def test_check_detects_incorrect_weight_in_noise_branch():
    graph, _ = compile_instance(build_conv_network(), noise=1e-7)
    model = onnx.load(graph)
    add = next(node for node in model.graph.node if node.op_type == "Add")
    conv = next(node for node in model.graph.node if node.output[0] == add.input[1])
    weights = next(
        onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == conv.input[1]
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights * np.float32(1.05), "wrong"))
    conv.input[1] = "wrong"
    overwrite_file(graph, model.SerializeToString())
    assert_check_fails("its scores differ")


@pytest.mark.parametrize(("noise", "passes"), [("1/255", True), (0.1, False)])
def test_check_requires_finite_outputs_only_inside_input_box(noise, passes):
    network = (
        NetworkBuilder(1, *IMAGE_SHAPE)
        .add_node("Add", np.float32(0.05))
        .add_node("Sqrt")
        .add_node("Flatten")
        .add_gemm(INPUT_COUNT, CLASS_COUNT)
    )
    compile_instance(network, normalise="none", noise=noise)
    assert dualvnn.check("out").passed == passes


@REHASH
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_check_detects_incorrect_label(version, rehash):
    _, spec = compile_instance(vnnlib=version)
    manifest = json.loads(Path("out/manifest.json").read_text())
    label = manifest["instances"][0]["label"]
    head, separator, tail = spec.read_text().partition("(assert (or")
    other_label = label % 4 + 1
    overwrite_file(
        spec,
        (head + separator + tail.translate(str.maketrans(f"{label}{other_label}", f"{other_label}{label}"))).encode(),
        rehash,
    )
    assert_check_fails(f"predicts class {label}", rehash)
    if rehash:
        substitute_in_file(Path("out/manifest.json"), f'"label": {label}', f'"label": {other_label}', rehash=False)
        assert_check_fails(f"predicts class {label}")


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"    \(and .*\n", ""),
        (r"(    \(and .*\n)    \(and .*\n", r"\1\1"),
        (r"    (\(and .*\n)", r"; \1"),
        (r"(    \(and .*\n)", r"\1))\n(assert (or\n"),
        (r"\(and \(>=", "(and (<="),
    ],
    ids=["dropped", "repeated", "commented-out", "two-disjunctions", "reversed"],
)
def test_check_detects_modified_output_condition(pattern, replacement):
    substitute_in_file(compile_instance()[1], pattern, replacement)
    assert_check_fails("class")


@REHASH
@pytest.mark.parametrize("factor", [0.9999, 1.0001])
@pytest.mark.parametrize(("kernel", "index"), [("shake.npy", 0), ("shake.npy", 100), ("none", 100)])
def test_check_detects_modified_input_bound(kernel, index, factor, rehash):
    substitute_in_file(
        compile_instance(kernel=kernel)[1],
        rf"(?<=<= X_{index} )[^)]+",
        lambda match: f"{float(match[0]) * factor:.12f}",
        rehash,
    )
    assert_check_fails(f"upper bound of input {index} ", rehash)


def test_check_detects_noise_on_fixed_input():
    substitute_in_file(compile_instance(coverage=0.5)[1], r"(<= X_\d\d) 0\.0\)", r"\1 0.01)")
    assert_check_fails("64 inputs have noise")


@pytest.mark.parametrize("pattern", ["onnx/*", "vnnlib/*", "source/*.onnx", "source/*.npy", "instances.csv"])
@pytest.mark.parametrize("corruption", ["missing", "empty", "truncated", "wrong-type"])
def test_check_detects_missing_or_corrupt_file(pattern, corruption):
    compile_instance()
    (path,) = Path("out").glob(pattern)
    content = path.read_bytes()
    if corruption == "missing":
        path.unlink()
    else:
        overwrite_file(
            path,
            {"empty": b"", "truncated": content[: len(content) // 2], "wrong-type": Path("p.png").read_bytes()}[
                corruption
            ],
        )
    assert_check_fails(re.escape(path.name))


def test_check_detects_missing_instances_csv_row():
    compile_instance(noise=[0, 0.01])
    substitute_in_file(Path("out/instances.csv"), r".*\n", "")
    assert_check_fails("does not list the manifest's 2 instances")


def test_check_without_manifest_validates_only_format_rules():
    _, spec = compile_instance()
    substitute_in_file(spec, r"(?<=<= X_0 )[^)]+", "0.5")
    Path("out/manifest.json").unlink()
    shutil.rmtree("out/source")
    result = dualvnn.check("out")
    assert result.passed and "only the competition's rules were checked" in result.summary()


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "problem"),
    [
        ("instances.csv", "\n", "\r\n", "CRLF"),
        ("instances.csv", ",30", ",30.0", "line 1 is not"),
        ("instances.csv", "^", "onnx,vnnlib,timeout\n", "line 1 is not"),
        ("instances.csv", "^onnx/", "onnx/../../", "line 1 is not"),
        ("instances.csv", "(.*\n)", r"\1\1", "repeats an earlier pair"),
        ("vnnlib/*", r"(?<=<= X_0 )[^)]+", "1e-1", "form that every parser reads"),
        ("vnnlib/*", r"(?<=<= X_0 )[^)]+", "1", "form that every parser reads"),
        ("vnnlib/*", r"<= X_0 ([^)]+)", r">= \1 X_0", "form that every parser reads"),
        ("vnnlib/*", r"\(assert \(<= X_0 .*\n", "", "no upper bound"),
        ("vnnlib/*", r"(?=\(declare-const Y_0)", "(declare-const Y_5 Real)\n", "6 outputs"),
    ],
)
def test_check_detects_vnncomp_rule_violations(file, pattern, replacement, problem):
    compile_instance()
    substitute_in_file(next(Path("out").glob(file)), pattern, replacement)
    Path("out/manifest.json").unlink()
    assert_check_fails(problem)


def test_check_is_read_only_and_reports_tolerances():
    compile_instance(encoding="fused")
    assert "images" not in dualvnn.check("out").summary()
    compile_instance(build_conv_network())
    before = read_directory_contents(Path("out"))
    assert re.search(r"scores .* \(tolerance 1e-04\), images .* \(tolerance 1e-05\)", dualvnn.check("out").summary())
    assert read_directory_contents(Path("out")) == before


LOGIT_SCALES = pytest.mark.parametrize("logit_scale", [1e-6, 1, 1e6])


@LOGIT_SCALES
@pytest.mark.parametrize(
    "options", [{"encoding": "dense"}, {"encoding": "split"}, {"encoding": "fused"}, {"kernel": "none"}], ids=str
)
def test_check_detects_incorrect_weight_at_any_logit_scale(logit_scale, options):
    graph, _ = compile_instance(build_dense_network().add_node("Mul", np.float32(logit_scale)), **options)
    assert dualvnn.check("out").problems == []
    model = onnx.load(graph)
    tensor = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [CLASS_COUNT, 16])
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(1.01), tensor.name))
    overwrite_file(graph, model.SerializeToString())
    assert_check_fails("its scores differ")


@LOGIT_SCALES
@pytest.mark.parametrize("encoding", ["dense", "fused"])
def test_logits_that_cancel_at_the_clean_image_pass_at_any_scale(logit_scale, encoding):
    network = build_dense_network().add_node(
        "BatchNormalization", *np.random.RandomState(0).uniform(1, 2, (4, CLASS_COUNT)).astype("f4")
    )
    clean_logits = run_network(network.save_model("net.onnx"), save_image("p.png").ravel() / 255)
    network.add_node("Sub", np.float32(clean_logits - 1e-4 * np.arange(CLASS_COUNT))).add_node(
        "Mul", np.float32(logit_scale)
    )
    compile_instance(network, normalise="none", strength=1e-6, noise=1e-7, encoding=encoding)
    assert dualvnn.check("out").problems == []


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "options", [{"encoding": "dense"}, {"encoding": "split"}, {"encoding": "fused"}, {"kernel": "none"}], ids=str
)
def test_check_detects_noise_mask_from_different_seed(options, version):
    options = options | {"coverage": 0.5, "vnnlib": version}
    _, spec = compile_instance(seed=7, **options)
    assert dualvnn.check("out").problems == []
    overwrite_file(spec, compile_instance(output_directory="other", seed=8, **options)[1].read_bytes())
    assert_check_fails("noise mask is not the one that seed 7 and coverage 0.5 select")


def test_threads_report_the_same_problems_in_row_order(monkeypatch):
    compile_instance(kernel=["none", "shake.npy", "box"], noise=["1/255", "2/255"], kernel_size=3)
    for _, spec_path in read_instance_paths("out")[::2]:
        overwrite_file(spec_path, re.sub(rb"(<= X_0 )[-\d.]+", rb"\g<1>9.0", spec_path.read_bytes()))
    expected = dualvnn.check("out")
    monkeypatch.setattr("dualvnn.validation.pipeline._select_thread_count", lambda *_: 3)
    assert dualvnn.check("out") == expected
    assert [problem.partition(":")[0] for problem in expected.problems] == [
        f"vnnlib/{path.name}" for _, path in read_instance_paths("out")[::2]
    ]
