"""Tests of Marabou's raw verdicts on networks whose scale or structure is outside its tolerances."""

import venv
from dataclasses import replace

import numpy as np
import pytest

from dualvnn.verifiers import Task, locate, solve
from dualvnn.vnnlib.writer import render_spec
from independent_reference import run_network
from networks import NetworkBuilder
from planted import generate_case, solve_case, verify_case

EXECUTABLE = f"marabou={locate('marabou').python.with_name('Marabou')}"


def add_layer(net, weights, bias):
    return net.add_node("Gemm", np.float32(weights), np.float32(bias), transB=1)


def solve_network(net, directory, lower=0.0, upper=1.0, verifier="marabou", assertion=None):
    """Solve `net`, which has one input in [`lower`, `upper`] and two outputs.

    `assertion` replaces the default output condition, Y_1 >= Y_0.
    """
    text = render_spec("1.0", np.array([[lower], [upper]]), 0, (1, 1), (1, 2))
    (directory / "spec.vnnlib").write_text(text[: text.index("(assert (or")] + assertion if assertion else text)
    task = Task(net.save_model(directory / "net.onnx", 2), directory / "spec.vnnlib", 20, 1, 1)
    return solve(locate(verifier), task, directory / "work")


def build_peak_network(height, hidden_scale=1.0, logit_scale=1.0):
    """Return a network with Y_1 - Y_0 = logit_scale * (height - |X_0 - 0.3|)."""
    net = add_layer(NetworkBuilder(1, 1), [[hidden_scale], [-hidden_scale]], [-0.3 * hidden_scale, 0.3 * hidden_scale])
    weights = logit_scale / hidden_scale * np.array([[1, 0], [0, -1]])
    return add_layer(net.add_node("Relu"), weights, [0, logit_scale * height])


@pytest.mark.parametrize(("hidden_scale", "logit_scale"), [(1e-7, 1), (1e7, 1), (1, 1e-6), (1, 1e6), (1e-12, 1e-12)])
@pytest.mark.parametrize(("height", "expected"), [(0.05, "sat"), (-0.05, "unsat")])
def test_verdict_is_invariant_to_scale(hidden_scale, logit_scale, height, expected, tmp_path):
    result = solve_network(build_peak_network(height, hidden_scale, logit_scale), tmp_path)
    assert result.verdict == expected
    if expected == "sat":
        assert abs(result.witness[0] - 0.3) < 0.05 - 1e-6  # not on the decision boundary


@pytest.mark.parametrize(("height", "expected"), [(0.05, "sat"), (-0.05, "unsat")])
@pytest.mark.parametrize("activation", ["Sigmoid", "Softmax", "LogSoftmax"])
def test_verdict_is_invariant_to_output_activation(activation, height, expected, tmp_path):
    net = build_peak_network(height).add_node("Add", np.float32([[12, 12]])).add_node(activation)
    result = solve_network(net, tmp_path)
    assert result.verdict == expected
    if expected == "sat":
        assert result.outputs == pytest.approx(np.ravel(run_network(tmp_path / "net.onnx", result.witness)), rel=1e-5)


def test_threshold_applies_after_output_activation(tmp_path):
    # The logit Y_1 is at most 0.05, and its sigmoid exceeds 0.5.
    result = solve_network(build_peak_network(0.05).add_node("Sigmoid"), tmp_path, assertion="(assert (>= Y_1 0.5))")
    assert result.verdict in ("sat", "unknown")


def test_saturated_hidden_sigmoid_does_not_return_unsat(tmp_path):
    net = add_layer(NetworkBuilder(1, 1), [[1], [-1]], [-14, -13]).add_node("Sigmoid")  # each is in [8e-7, 2.3e-6]
    add_layer(net, [[0, 1e6], [1e6, 0]], [0, 0])
    assert solve_network(net, tmp_path).verdict in ("sat", "unknown")


@pytest.mark.parametrize(("threshold", "expected"), [("4e-8", "sat"), ("6e-8", "unsat")])
def test_threshold_is_scaled_with_outputs(threshold, expected, tmp_path):
    assertion = f"(assert (>= (- Y_1 Y_0) {threshold})) ; a comment"
    assert solve_network(build_peak_network(0.05, logit_scale=1e-6), tmp_path, assertion=assertion).verdict == expected


@pytest.mark.parametrize(("lower", "expected"), [(0.1, "unsat"), (0.32, "sat")])
def test_disjunction_of_boxes_is_not_relaxed_to_convex_hull(lower, expected, tmp_path):
    boxes = f"(assert (or (and (>= X_0 {lower}) (<= X_0 {lower + 0.1})) (and (>= X_0 0.8) (<= X_0 0.9))))"
    assert (
        solve_network(build_peak_network(0.05), tmp_path, assertion=f"{boxes}(assert (>= Y_1 Y_0))").verdict == expected
    )


@pytest.mark.parametrize(("lower", "upper", "expected"), [(0.3, 0.3, "sat"), (0.5, 0.5, "unsat"), (0, 4e-6, "unsat")])
def test_narrow_box_returns_expected_verdict(lower, upper, expected, tmp_path):
    assert solve_network(build_peak_network(0.05), tmp_path, lower, upper).verdict == expected


@pytest.mark.parametrize("excess", [1e-6, 1e-14])
@pytest.mark.parametrize(("threshold", "expected"), [(0.1, "sat"), (-0.1, "unsat")])
def test_relu_with_narrow_negative_interval_preserves_input_box(excess, threshold, expected, tmp_path):
    # relu(relu(X_0 - 0.5) - excess) is 0 for X_0 <= 0.5, and only there can Y_1 reach Y_0.
    net = add_layer(NetworkBuilder(1, 1), [[1], [1]], [-0.5, 0]).add_node("Relu")
    add_layer(add_layer(net, np.eye(2), [-excess, 0]).add_node("Relu"), [[1, 1], [0, 0]], [0, threshold])
    assert solve_network(net, tmp_path).verdict == expected


def build_residual_network():
    """Return a network with Y_1 - Y_0 = relu(X_0 - 0.5) + X_0 - 1.

    Its first affine layer after the Relu has two source layers and a bias.
    """
    net = add_layer(NetworkBuilder(1, 1), [[1]], [-0.5]).add_node("Relu").add_node("Concat", None, "image", axis=1)
    return add_layer(add_layer(net, [[1, 1]], [-1]), [[0], [1]], [0, 0])


def test_bias_after_skip_connection_is_added_once(tmp_path):
    result = solve_network(build_residual_network(), tmp_path)
    assert result.verdict == "sat" and result.witness[0] >= 0.75


@pytest.mark.parametrize(
    "net",
    [
        build_peak_network(0.05, hidden_scale=1e-7),
        build_peak_network(0.05, logit_scale=1e-7),
        add_layer(
            add_layer(NetworkBuilder(1, 1), [[1]], [0]).add_node("Sub", np.float32([[0.5]]), None), [[0], [1]], [0, 0]
        ),
        add_layer(
            add_layer(NetworkBuilder(1, 1), [[-1]], [0.3])
            .add_node("Add", np.float32([[-1]]))
            .add_node("Relu")
            .add_node("Add", None, "t0"),
            [[0], [1]],
            [0, 0],
        ),
    ],
    ids=["scaled layer", "small logits", "Sub from a constant", "shared Add"],
)
def test_executable_does_not_return_false_unsat(net, tmp_path):
    result = solve_network(net, tmp_path, verifier=EXECUTABLE)
    assert result.verdict == "sat" or "the Marabou executable may be unsound" in (result.reason or "")


def test_unchecked_executable_unsat_returns_error(make_task, tmp_path):
    venv.create(tmp_path / "empty", symlinks=True)
    verifier = replace(locate(EXECUTABLE), python=tmp_path / "empty/bin/python")
    result = solve(verifier, make_task(upper=0.41), tmp_path / "work")
    assert result.verdict == "error" and "lacks the module" in result.reason


# benchmarks/planted_counterexamples.py runs more seeds.
@pytest.mark.parametrize("seed", [1, 2, 3, 6, 9, 13, 17])
def test_instance_with_known_counterexample_is_never_unsat(seed, tmp_path):
    case = generate_case(seed, tmp_path / "case")
    is_unsupported = {"dilations", "padded pool"} & set(case.traits)
    assert solve_case(case, tmp_path / "solve").verdict == ("error" if is_unsupported else "sat")
    assert verify_case(case, tmp_path / "verify").verdict != "unsat"
