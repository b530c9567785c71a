"""The falsifier in `run --falsify-first` and `verify`: its methods, and that no verifier gets credit for them."""

from threading import Event

import numpy as np
import pytest
from PIL import Image

import dualvnn
from dualvnn.falsification.falsifier import FalsificationProblem, falsify_property
from dualvnn.graphs.network import load_runner
from dualvnn.verifiers import Cancelled
from dualvnn.vnnlib.properties import VnnlibProperty
from networks import NetworkBuilder


def test_falsified_instances_skip_the_verifiers_and_earn_no_points(write_external_benchmark, fake_verifier):
    benchmark, verifier = write_external_benchmark({"a": 0.9, "b": 0.3}), fake_verifier("mock", "unsat")
    result = dualvnn.run(benchmark, verifier, falsify_first=True)
    assert fake_verifier.list_started_specs() == ["b"] and result.sound
    assert result.count_outcomes("vnncomp-mock") == {"unsat": 1}
    falsified, undecided = result.findings["falsifier"]
    assert (falsified.outcome, falsified.result.method, undecided.outcome) == ("sat", "corner search", "unknown")
    assert falsified.result.replay.inside.margin == pytest.approx(0.4)
    assert [path.parent.name for path in result.directory.glob("competition/*/results.csv")] == ["vnncomp-mock"]
    assert (result.directory / "competition/vnncomp-mock/results.csv").read_text().count("\n") == 1

    report = dualvnn.report(benchmark, lpips=False)
    assert {name: score.points for name, score in report.scores.items()} == {"vnncomp-mock": 10}
    assert "falsifier found counterexamples for 1 instance" in report.summary() and "Partial" not in report.summary()
    assert dualvnn.run(benchmark, verifier, falsify_first=True).reused_count == 3


def test_run_does_not_falsify_first_by_default(write_external_benchmark, fake_verifier):
    result = dualvnn.run(write_external_benchmark({"a": 0.9}), fake_verifier("mock", "timeout"))
    assert list(result.findings) == ["vnncomp-mock"] and fake_verifier.list_started_specs() == ["a"]


def test_tie_goes_to_the_verifier_and_is_checked_after_unsat(write_external_benchmark, fake_verifier):
    result = dualvnn.run(write_external_benchmark({"a": 0.5}), fake_verifier("mock", "unsat"), falsify_first=True)
    assert result.count_outcomes("vnncomp-mock") == {"unconfirmed": 1}


def test_network_that_cannot_run_goes_to_the_verifier(write_external_benchmark, fake_verifier):
    benchmark = write_external_benchmark({"a": 0.3})
    (benchmark / "net.onnx").write_text("not a network")
    result = dualvnn.run(benchmark, fake_verifier("mock", "unsat"), falsify_first=True)
    assert result.count_outcomes("falsifier") == {"unknown": 1} and "UNCHECKED vnncomp-mock" in result.summary()


def test_named_kernel_is_tried_before_corners(tmp_path, fake_verifier):
    benchmark = dualvnn.compile("demo", tmp_path / "demo", count=1, noise=0)
    (validated,) = dualvnn.run(benchmark.directory, fake_verifier("mock", "unsat"), falsify_first=True).findings[
        "falsifier"
    ]
    assert (validated.outcome, validated.result.method) == ("sat", "named kernel")
    assert validated.result.replay.picture.kernel_sum == pytest.approx(1)


@pytest.mark.parametrize("logit_scale", [1e-6, 1, 1e6])
def test_gradient_attack_finds_an_interior_counterexample(tmp_path, fake_verifier, logit_scale):
    pytest.importorskip("onnx2pytorch")
    # Class 1 wins within an L1 distance of 0.02 from `target`, which is far from the centre and from every corner.
    Image.fromarray(np.full((2, 2), 128, np.uint8)).save("image.png")
    target, signs = 128 / 255 + np.array([0.05, -0.05, 0.04, -0.04]), np.vstack([np.eye(4), -np.eye(4)])
    network = NetworkBuilder(1, 1, 2, 2).add_node("Flatten")
    network.add_node("Gemm", np.float32(signs), np.float32(-signs @ target), transB=1).add_node("Relu")
    network.add_node(
        "Gemm", np.float32(logit_scale * np.outer([1, 0], np.ones(8))), np.float32([0, 0.02 * logit_scale]), transB=1
    )
    options = {
        "image_shape": "1x2x2",
        "layout": "chw",
        "normalise": "none",
        "kernel": "none",
        "noise": 0.1,
        "verifier": fake_verifier("mock", "unsat"),
    }
    result = dualvnn.verify(network.save_model(tmp_path / "net.onnx", 2), "image.png", **options)
    assert (result.verdict, result.falsifier_method) == ("sat", "gradient attack")
    assert abs(np.load(result.counterexample.input_file).ravel() - target).sum() < 0.02
    assert fake_verifier.list_started_specs() == []


def test_attack_failure_does_not_abort_the_run(write_external_benchmark, fake_verifier, monkeypatch, caplog):
    pytest.importorskip("onnx2pytorch")

    def raise_out_of_memory(*_):
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr("dualvnn.falsification.attack.run_gradient_attack", raise_out_of_memory)
    result = dualvnn.run(write_external_benchmark({"a": 0.3}), fake_verifier("mock", "unsat"), falsify_first=True)
    assert result.count_outcomes("vnncomp-mock") == {"unsat": 1}
    assert "the gradient attack is skipped: CUDA out of memory" in caplog.text


def test_cancellation_stops_the_search(write_external_benchmark):
    benchmark, cancel_event = write_external_benchmark({"a": 0.3}), Event()
    vnnlib_property = VnnlibProperty((benchmark / "a.vnnlib").read_text(), "a")
    problem = FalsificationProblem(
        benchmark / "net.onnx", load_runner(benchmark / "net.onnx"), vnnlib_property, cancel_event=cancel_event
    )
    cancel_event.set()
    with pytest.raises(Cancelled):
        falsify_property(problem, attack_device=None)
