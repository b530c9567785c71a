"""Each exporter variant of a classifier either compiles correctly or is rejected with a hint."""

import gzip
import subprocess
import sys

import numpy as np
import onnx
import pytest

import dualvnn
from classifiers import (
    FULL_BOX,
    GroundTruthFormat,
    assert_benchmark_correct,
    build_classifier,
    build_conv_classifier,
    compile_from_images,
    generate_images,
    make_logits_function,
    save_model,
)
from dualvnn import InputError

IMAGES = generate_images()


def make_int64_array(*values):
    return np.array(values, np.int64)


def list_initializers_as_inputs(model):
    inputs = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer]
    inputs += model.graph.input
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    return model


def rename_tensors(model, **names):
    for item in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        item.name = names.get(item.name, item.name)
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    return model


IF_NODES = """yes = Constant <value = bool {1}> ()
    i = If (yes) <then_branch = one () => (float[1,3,10,12] p) { p = Mul(x, scale) },
                  else_branch = two () => (float[1,3,10,12] q) { q = Neg(x) }>"""
# x has one consumer in the main graph, and another inside the loop.
LOOP_NODES = """m = Mul(x, scale) n = Constant <value = int64 {2}> () yes = Constant <value = bool {1}> ()
    i = Loop (n, yes, m) <body = step (int64 j, bool go, float[1,3,10,12] u) => (bool on, float[1,3,10,12] v) {
        on = Identity(go) w = Tanh(u) v = Add(w, x) }>"""
SCALE = {"scale": (3, 1, 1)}
MEAN_POOL = {"pool": "h = ReduceMean <keepdims = 0> (t, axes)", "size": 2, "weights": {"axes": make_int64_array(2, 3)}}


def reverse_nodes_and_clear_name(model):
    model.graph.name = ""
    model.graph.node.reverse()
    return model


def clear_subgraph_output_type(model):
    model.graph.node[1].attribute[0].g.output[0].type.Clear()
    return model


MODEL_VARIANTS = {
    "convolutional": build_conv_classifier,
    "fully connected": build_classifier,
    "symbolic batch": lambda: build_conv_classifier("N,3,10,12", batch="N"),
    "batch of 4": lambda: build_conv_classifier("4,3,10,12", batch=4),
    "batch of 4 in a Reshape": lambda: build_conv_classifier(
        "4,3,10,12", batch=4, pool="h = Reshape(t, to)", weights={"to": make_int64_array(4, -1)}
    ),
    "no batch axis": lambda: build_conv_classifier(
        "3,10,12", "i = Unsqueeze(x, first)", weights={"first": make_int64_array(0)}
    ),
    "IR 3": lambda: list_initializers_as_inputs(build_conv_classifier(opset=8, ir=3)),
    "newest IR": lambda: build_conv_classifier(ir=onnx.IR_VERSION),
    "opset 21": lambda: build_conv_classifier(opset=21, ir=10),
    "opset 18 ReduceMean": lambda: build_conv_classifier(opset=18, **MEAN_POOL),
    "opset 20 Gelu": lambda: build_conv_classifier(front="i = Gelu(x)", opset=20, ir=9, **MEAN_POOL),
    "opset 20 tanh Gelu": lambda: build_conv_classifier(front='i = Gelu <approximate = "tanh"> (x)', opset=20, ir=9),
    "normalises": lambda: build_classifier(
        front="s = Sub(x, mean) d = Div(s, scale) h = Flatten(d)", weights={"mean": (3, 1, 1), **SCALE}
    ),
    "transposes and scales": lambda: build_classifier(
        front="s = Sub(scale, x) d = Transpose <perm = [0, 3, 1, 2]> (s) h = Flatten(d)", weights=SCALE
    ),
    "final Softmax": lambda: build_classifier(scores="logits", back="y = Softmax(logits)"),
    "two consumers": lambda: build_classifier(front="m = Mul(x, scale) s = Add(m, x) h = Flatten(s)", weights=SCALE),
    "colliding names": lambda: rename_tensors(
        build_conv_classifier(), x="dv_s", c="dv_gemm_0", k="dv_gemm_0_w1", t="dv1_s", y="dv_flat0"
    ),
    "unsorted and unnamed": lambda: reverse_nodes_and_clear_name(build_conv_classifier()),
    "If": lambda: build_conv_classifier(front=IF_NODES, weights=SCALE),
    "Loop": lambda: build_conv_classifier(front=LOOP_NODES, weights=SCALE),
    "local function": lambda: build_conv_classifier(
        front="i = mine.Swish(x)",
        imports=', "mine": 1',
        functions='<domain: "mine", opset_import: ["": 13]> Swish (p) => (q) { s = Sigmoid(p) q = Mul(p, s) }',
    ),
    "label output": lambda: build_classifier(
        outputs="int64[1,1] label, float[1,5] y", back="label = ArgMax <axis = 1> (y)"
    ),
}


def compile_model(directory, model, **options):
    return compile_from_images(
        directory, save_model(model, directory / "net.onnx"), IMAGES, normalise="none", **options
    )


def load_compiled_model(benchmark):
    return onnx.load(benchmark.directory / benchmark.instances[0].onnx.path)


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_model_variant_compiles_correctly_to_supported_versions(tmp_path, variant):
    model = MODEL_VARIANTS[variant]()
    for options in ({"encoding": "dense"}, {"noise": 0}, {}):
        benchmark = compile_model(tmp_path, model, **options)
        assert_benchmark_correct(
            benchmark.directory, make_logits_function(model), GroundTruthFormat(), IMAGES, noise="noise" not in options
        )
    assert dualvnn.check(benchmark.directory).problems == []
    result = load_compiled_model(benchmark)
    assert result.ir_version <= 8
    assert [(entry.domain, entry.version <= 17) for entry in result.opset_import] == [("", True)]


def test_opset_below_runtime_minimum_is_upgraded(tmp_path):
    benchmark = compile_model(
        tmp_path, list_initializers_as_inputs(build_conv_classifier(opset=6, ir=3, gemm="broadcast = 1"))
    )
    assert_benchmark_correct(
        benchmark.directory, make_logits_function(build_conv_classifier()), GroundTruthFormat(), IMAGES
    )


def test_newest_opset_is_downgraded(tmp_path):
    benchmark = compile_model(tmp_path, build_conv_classifier(opset=onnx.defs.onnx_opset_version(), ir=onnx.IR_VERSION))
    assert_benchmark_correct(
        benchmark.directory, make_logits_function(build_conv_classifier()), GroundTruthFormat(), IMAGES
    )
    assert load_compiled_model(benchmark).opset_import[0].version == 17


def test_opset_is_retained_with_warning_if_conversion_changes_outputs(tmp_path, caplog):
    model = build_conv_classifier(
        front="i = AveragePool <kernel_shape = [2, 2], dilations = [2, 2], pads = [1, 1, 1, 1]> (x)"
    )
    model.opset_import[0].version, model.ir_version = 19, 9
    benchmark = compile_model(tmp_path, model)
    assert "cannot be converted from opset 19" in caplog.text
    assert load_compiled_model(benchmark).opset_import[0].version == 19
    assert_benchmark_correct(benchmark.directory, make_logits_function(model), GroundTruthFormat(), IMAGES)


def test_gzip_network_is_decompressed(tmp_path):
    benchmark = compile_from_images(
        tmp_path, save_model(build_classifier(), tmp_path / "net.onnx.gz"), IMAGES, normalise="none"
    )
    assert_benchmark_correct(benchmark.directory, make_logits_function(build_classifier()), GroundTruthFormat(), IMAGES)


def save_with_external_weights(model, directory):
    onnx.save(model, directory / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    return directory / "net.onnx"


def test_external_weights_are_embedded(tmp_path):
    benchmark = compile_from_images(
        tmp_path, save_with_external_weights(build_classifier(), tmp_path), IMAGES, normalise="none"
    )
    (tmp_path / "net.data").unlink()
    assert_benchmark_correct(benchmark.directory, make_logits_function(build_classifier()), GroundTruthFormat(), IMAGES)
    assert dualvnn.check(benchmark.directory).passed


@pytest.mark.parametrize("truncate_at", [None, 0, 1000, -4])
def test_missing_or_truncated_external_weights_raise_input_error(tmp_path, truncate_at):
    path, weights = save_with_external_weights(build_classifier(), tmp_path), tmp_path / "net.data"
    content = weights.read_bytes()
    weights.unlink()
    if truncate_at is not None:
        weights.write_bytes(content[:truncate_at])
    with pytest.raises(InputError, match="cannot read the external weights"):
        compile_from_images(tmp_path, path, IMAGES, normalise="none")


CAST_NODES = "f = Cast <to = 1> (x) h = Flatten(f)"
INVALID_MODELS = {
    "type double.*float32": lambda: build_classifier(front=CAST_NODES, kind="double"),
    "type float16.*float32": lambda: build_classifier(front=CAST_NODES, kind="float16"),
    "type int8.*float32": lambda: build_classifier(front=CAST_NODES, kind="int8"),
    "type int64": lambda: build_classifier(outputs="int64[1,1] label", back="label = ArgMax <axis = 1> (y)"),
    r"2 outputs \(y, a\)": lambda: build_classifier(outputs="float[1,5] y, float[1,16] a"),
    r"shape \[1, 2, 8, 10\]": lambda: build_conv_classifier(outputs="float[1,2,8,10] t"),
    "standard operators": lambda: build_conv_classifier(front="i = mine.Secret(x)", imports=', "mine": 1'),
    "not valid ONNX": lambda: build_conv_classifier(front="c0 = Constant <valu = float {1}> () i = Mul(x, c0)"),
    "not a tensor": lambda: clear_subgraph_output_type(build_conv_classifier(front=IF_NODES, weights=SCALE)),
    "NaN or infinity": lambda: build_conv_classifier(front="n = Neg(x) i = Log(n)"),
    "evaluation mode": lambda: build_conv_classifier(front="n = RandomNormalLike(x) i = Add(x, n)"),
    "rest of its batch": lambda: build_conv_classifier(
        "4,3,10,12", "m = ReduceMean <axes = [0]> (x) i = Sub(x, m)", batch=4
    ),
}


@pytest.mark.parametrize("message", INVALID_MODELS)
def test_unsupported_model_is_rejected(tmp_path, message):
    with pytest.raises(InputError, match=message):
        compile_model(tmp_path, INVALID_MODELS[message]())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 a PyTorch checkpoint", "not a complete ONNX file"),
        (b"\x89PNG\r\n\x1a\n", "not a complete ONNX file"),
        (gzip.compress(b"gzip data without a .gz suffix"), "not a complete ONNX file"),
        (build_classifier().SerializeToString()[:9000], "not a complete ONNX file"),
        (build_classifier().SerializeToString().replace(b"w2", b"\xff2"), "not a complete ONNX file"),
    ],
    ids=["empty", "pointer", "zip", "png", "gz", "truncated", "names"],
)
def test_invalid_onnx_file_error_includes_file_name(tmp_path, content, message):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(InputError, match=rf"net\.onnx.*{message}"):
        compile_from_images(tmp_path, tmp_path / "net.onnx", IMAGES, normalise="none")


COMPILE_ALL_SCRIPT = """
import pathlib, sys, dualvnn
for path in sorted(pathlib.Path().glob("*.onnx")):
    try:
        dualvnn.compile(path, "out", images="images.npy", normalise="none", **{options})
        print("correct" if dualvnn.check("out").passed else path, flush=True)
    except dualvnn.InputError:
        print("rejected", flush=True)
"""


def test_corrupted_file_is_rejected_or_compiles_correctly(tmp_path):
    """The compiler runs in a subprocess, so that a crash in a C++ library fails only this test."""
    rng, file_count = np.random.default_rng(0), 80
    np.save(tmp_path / "images.npy", np.uint8(IMAGES[:1] * 255))
    models = [MODEL_VARIANTS[name]().SerializeToString() for name in ("opset 20 Gelu", "opset 18 ReduceMean")]
    for index in range(file_count):
        content = bytearray(models[index % 2])
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        (tmp_path / f"{index}.onnx").write_bytes(content)
    command = [sys.executable, "-c", COMPILE_ALL_SCRIPT.format(options=FULL_BOX)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)
    assert process.returncode == 0, process.stderr
    assert (len(process.stdout.split()), set(process.stdout.split())) == (file_count, {"correct", "rejected"})


def scale_logits(model, logit_scale):
    for tensor in model.graph.initializer:
        if tensor.name in ("w2", "b2"):
            values = onnx.numpy_helper.to_array(tensor) * np.float32(logit_scale)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model


@pytest.mark.parametrize("logit_scale", [1e-6, 1e6])
def test_batch_dependence_is_rejected_at_any_logit_scale(tmp_path, logit_scale):
    with pytest.raises(InputError, match="rest of its batch"):
        compile_model(tmp_path, scale_logits(INVALID_MODELS["rest of its batch"](), logit_scale))
    assert compile_model(tmp_path, scale_logits(MODEL_VARIANTS["batch of 4"](), logit_scale)).instances


@pytest.mark.parametrize("logit_scale", [1e-6, 1e6])
def test_opset_conversion_is_validated_at_any_logit_scale(tmp_path, logit_scale):
    front = "i = AveragePool <kernel_shape = [2, 2], dilations = [2, 2], pads = [1, 1, 1, 1]> (x)"
    model = scale_logits(build_conv_classifier(front=front, opset=19, ir=9, **MEAN_POOL), logit_scale)
    assert load_compiled_model(compile_model(tmp_path, model)).opset_import[0].version == 19
    model = scale_logits(MODEL_VARIANTS["opset 20 Gelu"](), logit_scale)
    assert load_compiled_model(compile_model(tmp_path, model)).opset_import[0].version == 17
