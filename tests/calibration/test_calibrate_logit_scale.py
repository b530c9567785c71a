"""The results of `calibrate` are invariant to the scale of the logits."""

import math

import numpy as np
import pytest

import dualvnn
from linear_verifier import ExactLinearSolver
from networks import CLASS_COUNT, IMAGE_SHAPE, NetworkBuilder, save_images


@pytest.mark.parametrize("attack", [False, True])
def test_brackets_do_not_depend_on_the_logit_scale(tmp_path, monkeypatch, fake_verifier, attack):
    if attack:
        pytest.importorskip("torch")
    monkeypatch.setattr("dualvnn.verification.jobs.solve", ExactLinearSolver())
    verifier, images = fake_verifier("exact", "unknown"), save_images(tmp_path / "images", 2)
    options = {"images": images, "normalise": "none", "kernel": "motion:30", "kernel_size": 3, "noise": "8/255"}

    def compute_brackets(logit_scale):
        builder = (
            NetworkBuilder(1, *IMAGE_SHAPE)
            .add_node("Flatten")
            .add_gemm(math.prod(IMAGE_SHAPE), CLASS_COUNT)
            .add_node("Mul", np.float32(logit_scale))
        )
        network, output_directory = builder.save_model(tmp_path / "net.onnx"), tmp_path / f"out{logit_scale}"
        result = dualvnn.calibrate(network, output_directory, verifier, attack=attack, open_share=0, **options)
        assert sorted(expected.verdict for expected in result.answers.instances) == ["sat", "unsat"]
        return [(bracket.proved, bracket.broken) for bracket in result.answers.brackets]

    # The probes are random, so the brackets differ. They must be narrow and contain one boundary for each image.
    verified, falsified = np.transpose([compute_brackets(logit_scale) for logit_scale in (1e-6, 1, 1e6)])
    assert (verified > 0.89 * falsified).all()
    assert (verified.max(axis=1) < falsified.min(axis=1)).all()
