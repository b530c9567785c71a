"""Fixtures for `certify`: a linear classifier, an exact verifier stub, and independent margins under real blur."""

import csv
import math
import time
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.ndimage

import dualvnn
from blur_formulas import make_blur_kernel
from independent_reference import SCIPY_PADDING_MODES
from linear_verifier import ExactLinearSolver
from networks import CLASS_COUNT, IMAGE_SHAPE

IMAGE_COUNT = 8


class TimedLinearSolver(ExactLinearSolver):
    """An exact solver whose calls each take `delay` seconds."""

    delay = 0

    def __call__(self, *arguments, **keywords):
        time.sleep(self.delay)
        return super().__call__(*arguments, **keywords)


@pytest.fixture
def solver(monkeypatch):
    monkeypatch.setattr("dualvnn.certification.jobs.solve", solver := TimedLinearSolver())
    return solver


@pytest.fixture
def linear_problem(tmp_path, write_linear_network, fake_verifier):
    """Return a linear network on normalised images, of which the first has a wrong label, and helper functions."""
    rng = np.random.RandomState(3)
    weights, bias = rng.normal(size=(CLASS_COUNT, math.prod(IMAGE_SHAPE))), rng.normal(size=CLASS_COUNT)
    pixel_values = rng.randint(0, 256, (IMAGE_COUNT, *IMAGE_SHAPE)).astype(np.uint8)
    mean, std = 0.5, 0.25

    def compute_logits(pixels):
        return weights @ (pixels.ravel() - mean) / std + bias

    labels = np.array([compute_logits(image / 255).argmax() for image in pixel_values])
    labels[0] = (labels[0] + 1) % CLASS_COUNT
    np.savez(tmp_path / "images.npz", images=pixel_values, labels=labels)
    network = write_linear_network("net.onnx", [1, *IMAGE_SHAPE], weights, bias)
    options = {"images": tmp_path / "images.npz", "mean": mean, "std": std, "verifier": fake_verifier("tool", "unsat")}

    def blur_image(index, kernel, padding="edge"):
        return scipy.ndimage.convolve(pixel_values[index] / 255, kernel[None], mode=SCIPY_PADDING_MODES[padding])

    def compute_margin(index, pixels, noise=0):
        """Return the exact worst margin of `pixels` under `noise`, against the label of image `index`."""
        logits = compute_logits(pixels) + noise / std * abs(weights - weights[labels[index]]).sum(axis=1)
        return np.delete(logits, labels[index]).max() - logits[labels[index]]

    def certify(blur="motion:length=2", sources=network, out=tmp_path / "out", **keywords):
        return dualvnn.certify(sources, out, blur=blur, **options | {"noise": 0, "attack": False} | keywords)

    def read_rows(directory=tmp_path / "out"):
        with (directory / "certification.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    return SimpleNamespace(
        network=network,
        pixel_values=pixel_values,
        arguments=[network, "--out", tmp_path / "out", *(f"--{name}={value}" for name, value in options.items())],
        to_pixels=lambda input_tensor: input_tensor.reshape(IMAGE_SHAPE) * std + mean,
        make_kernel=cache(make_blur_kernel),
        blur_image=blur_image,
        compute_margin=compute_margin,
        certify=certify,
        read_rows=read_rows,
    )
