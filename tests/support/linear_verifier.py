"""A linear classifier, whose margin over a box is maximal at a known corner, and an exact verifier stub for it."""

import math
from functools import cache

import numpy as np

from dualvnn.verifiers import VerifierResult
from independent_reference import read_box, read_label, run_network
from networks import CLASS_COUNT, IMAGE_SHAPE, NetworkBuilder, save_images


def save_linear_source(directory, count):
    """Write a linear network and `count` images to `directory`, and return the keyword arguments of `compile`."""
    directory.mkdir(exist_ok=True)
    network = (
        NetworkBuilder(1, *IMAGE_SHAPE)
        .add_node("Flatten")
        .add_gemm(math.prod(IMAGE_SHAPE), CLASS_COUNT)
        .save_model(directory / "net.onnx")
    )
    return {"source": network, "images": save_images(directory / "source_images", count), "normalise": "none"}


@cache
def _extract_affine_map(content, input_count):
    """Return the weights, shape [input_count, classes], and the bias of the serialised linear model `content`."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content)
    (input_info,) = session.get_inputs()
    points = np.vstack([np.zeros(input_count), np.eye(input_count)]).astype(np.float32)
    logits = np.array(
        [session.run(None, {input_info.name: x.reshape(input_info.shape)})[0].ravel() for x in points], float
    )
    return logits[1:] - logits[0], logits[0]


def compute_worst_case(onnx, spec):
    """Return the maximum margin over the input box of `spec`, and the corner that attains it."""
    (lower, upper), label = read_box(spec), read_label(spec, CLASS_COUNT)
    weights, bias = _extract_affine_map(onnx.read_bytes(), len(lower))
    corners = {j: np.where(weights[:, j] > weights[:, label], upper, lower) for j in range(CLASS_COUNT) if j != label}
    margins = {j: (y := x @ weights + bias)[j] - y[label] for j, x in corners.items()}
    target_class = max(margins, key=margins.get)
    return margins[target_class], corners[target_class]


def compute_replayed_margin(onnx, spec, point):
    """Return the largest logit of another class minus the true class's logit, at the input `point`."""
    logits, label = run_network(onnx, point), read_label(spec, CLASS_COUNT)
    return np.delete(logits, label).max() - logits[label]


class ExactLinearSolver:
    """Stub for `solve` that reports 1 s per call. Replace `decide_verdict` to change the verdict and witness."""

    def __init__(self):
        self.call_count = 0
        self.decide_verdict = lambda margin, corner: ("sat", corner) if margin >= 0 else ("unsat", None)

    def __call__(self, verifier, task, working_directory, limits, cancel, *, fork_server):
        self.call_count += 1
        verdict, witness = self.decide_verdict(*compute_worst_case(task.onnx, task.spec))
        (working_directory / "log").write_text(verdict)
        return VerifierResult(
            verdict, working_directory / "log", 1.0, witness=witness, reason="it broke" if verdict == "error" else None
        )
