"""A final activation is removed if and only if it preserves the order of all classes."""

import json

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
from independent_reference import run_network

IMAGES = generate_images()
FUNCTION = '<domain: "mine", opset_import: ["": 13]> Head (p) => (q) { s = Softmax(p) q = Log(s) }'
CONSTANTS = {
    "column": np.array([1, 5, 1], np.int64),
    "row": np.array([-1, 5], np.int64),
    "grid": np.array([1, 2, 3], np.int64),
    "first": np.array([0], np.int64),
    "gain": np.array(1e4, np.float32),
    "epsilon": np.array(1e-7, np.float32),
    "negative": np.array(-1, np.float32),
    "per_class": np.arange(1, 6, dtype=np.float32),
}


def build_model(tail, **options):
    """Return a classifier whose `tail`, in ONNX text syntax, maps the logits z to the output y."""
    constants = {name: value for name, value in CONSTANTS.items() if name in tail}
    return build_classifier(scores="z", back=tail, weights=constants, **options)


def compile_model(directory, model, **options):
    return compile_from_images(
        directory, save_model(model, directory / "net.onnx"), IMAGES, normalise="none", **options
    )


def read_first_instance_operators(benchmark):
    return {node.op_type for node in onnx.load(benchmark.directory / benchmark.instances[0].onnx.path).graph.node}


@pytest.mark.parametrize(
    ("tail", "options", "expected"),
    [
        ("y = Softmax(z)", {}, "Softmax"),
        ("y = LogSoftmax <axis = 1> (z)", {}, "LogSoftmax"),
        ("y = Sigmoid(z)", {}, "Sigmoid"),
        ("y = Tanh(z)", {}, "Tanh"),
        ("p = Softmax(z) y = Log(p)", {}, "Softmax then Log"),
        ("p = LogSoftmax(z) y = Exp(p)", {}, "LogSoftmax then Exp"),
        ("p = Softmax(z) q = Add(epsilon, p) y = Log(q)", {}, "Softmax then Add then Log"),
        ("p = Sigmoid(z) q = Identity(p) s = Softmax(q) y = Flatten(s)", {}, "Sigmoid then Softmax"),
        ("c = Reshape(z, column) p = Softmax <axis = 1> (c) y = Reshape(p, row)", {}, "Softmax"),
        ("c = Reshape(z, column) p = Softmax(c) y = Flatten(p)", {"opset": 11}, "Softmax"),
        ("y = Softmax <axis = 0> (z)", {"opset": 11}, "Softmax"),
        ("p = Softmax(z) y = Squeeze(p, first)", {"outputs": "float[5] y"}, "Softmax"),
        ("d = Cast <to = 11> (z) p = Softmax(d) y = Cast <to = 1> (p)", {}, "Softmax"),
        ("p = Softmax(z) s = Shape(p) y = Reshape(p, s)", {}, "Softmax"),
        ("y = mine.Head(z)", {"imports": ', "mine": 1', "functions": FUNCTION}, "Softmax then Log"),
        ("y = Softmax(z) label = ArgMax <axis = 1> (y)", {"outputs": "int64[1,1] label, float[1,5] y"}, "Softmax"),
        ("y = Softmax(z)", {"dims": "4,3,10,12", "batch": 4}, "Softmax"),
        ("t = Transpose(z) p = Softmax <axis = 0> (t) y = Transpose(p)", {"dims": "4,3,10,12", "batch": 4}, "Softmax"),
    ],
)
def test_order_preserving_activation_is_removed(tmp_path, tail, options, expected):
    benchmark = compile_model(tmp_path, build_model(tail, **options))
    assert read_first_instance_operators(benchmark) <= {"Flatten", "Gemm", "Relu", "Reshape", "Transpose"}
    assert_benchmark_correct(benchmark.directory, make_logits_function(build_classifier()), GroundTruthFormat(), IMAGES)
    assert f"Removed the final {expected} from net:" in benchmark.summary()
    assert dualvnn.check(benchmark.directory).problems == []


@pytest.mark.parametrize(
    "options", [{"kernel": "none"}, {"encoding": "dense"}, {"encoding": "split"}, {"vnnlib": "2.0"}]
)
def test_labels_are_computed_from_logits_when_activation_saturates(tmp_path, options):
    model = build_model("s = Mul(z, gain) y = Sigmoid(s)")
    assert (run_network(save_model(model, tmp_path / "net.onnx"), IMAGES[0].ravel()) == 1).sum() > 1
    np.save(tmp_path / "images.npy", np.uint8(np.round(IMAGES * 255)))
    benchmark = dualvnn.compile(
        tmp_path / "net.onnx", tmp_path / "out", images=tmp_path / "images.npy", normalise="none", **options
    )
    expected = [make_logits_function(build_classifier())(image.ravel()).argmax() for image in IMAGES]
    assert [instance.label for instance in benchmark.instances] == expected
    assert "Sigmoid" not in read_first_instance_operators(benchmark)
    assert dualvnn.check(benchmark.directory).problems == []


SIX_CLASSES = {"classes": 6}


@pytest.mark.parametrize(
    ("tail", "options", "retained_operator"),
    [
        ("g = Reshape(z, grid) p = Softmax(g) y = Flatten(p)", SIX_CLASSES, "Softmax"),
        ("g = Reshape(z, grid) p = Softmax <axis = 1> (g) y = Flatten(p)", SIX_CLASSES, "Softmax"),
        (
            "g = Reshape(z, grid) p = LogSoftmax <axis = 2> (g) y = Flatten(p)",
            SIX_CLASSES | {"opset": 11},
            "LogSoftmax",
        ),
        ("g = Reshape(z, grid) p = Tanh(g) t = Transpose(p) y = Flatten <axis = 0> (t)", SIX_CLASSES, "Tanh"),
        ("p = Softmax(z) y = Mul(p, negative)", {}, "Softmax"),
        ("p = Softmax(z) y = Div(gain, p)", {}, "Softmax"),
        ("p = Sigmoid(z) y = Mul(p, per_class)", {}, "Sigmoid"),
        ("p = Sigmoid(z) y = Mul(p, z)", {}, "Sigmoid"),
    ],
)
def test_activation_that_changes_class_order_is_retained(tmp_path, tail, options, retained_operator):
    benchmark = compile_model(tmp_path, build_model(tail, **options))
    assert retained_operator in read_first_instance_operators(benchmark)
    assert "Removed" not in benchmark.summary()
    assert "removed_activations" not in (benchmark.directory / "manifest.json").read_text()
    expected = [run_network(tmp_path / "net.onnx", image.ravel()).argmax() for image in IMAGES]
    assert [instance.label for instance in benchmark.instances] == expected
    assert dualvnn.check(benchmark.directory).problems == []


def test_benchmark_with_softmax_passes_check_and_has_distinct_file_names(tmp_path, monkeypatch):
    """Earlier releases wrote such benchmarks."""
    model = build_model("y = Softmax(z)")
    with monkeypatch.context() as patch:
        patch.setattr("dualvnn.graphs.network.find_logits", lambda *_: None)
        old = compile_model(tmp_path / "old", model)
    new = compile_model(tmp_path / "new", model)
    assert "Softmax" in read_first_instance_operators(old) - read_first_instance_operators(new)
    assert dualvnn.check(old.directory).problems == []
    old_paths, new_paths = ({file.path for i in b.instances for file in (i.onnx, i.vnnlib)} for b in (old, new))
    assert old_paths.isdisjoint(new_paths)


@pytest.mark.parametrize(
    ("recorded_activations", "expected_message"), [([], "scores differ"), (["Tanh"], "removed activations ['Tanh']")]
)
def test_wrong_record_of_removed_activations_fails_check(tmp_path, recorded_activations, expected_message):
    path = compile_model(tmp_path, build_model("y = Softmax(z)")).directory / "manifest.json"
    manifest = json.loads(path.read_text())
    (network,) = manifest["networks"].values()
    network["removed_activations"] = recorded_activations
    path.write_text(json.dumps(manifest))
    assert expected_message in dualvnn.check(path.parent).summary()
