"""Seeded random classifiers, each with an image whose noise box contains a planted counterexample."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image

import dualvnn
from dualvnn.verifiers import Task, locate, solve
from dualvnn.vnnlib.writer import render_spec
from independent_reference import run_network
from networks import NetworkBuilder

SHAPE = (1, 1, 4, 4)
INPUT_COUNT = 16
CLASS_COUNT = 3
FEATURE_COUNT = 2
ACTIVATIONS = ((), (), ("Softmax",), ("LogSoftmax",), ("Sigmoid",), ("Softmax", "Log"))


@dataclass(frozen=True)
class PlantedCase:
    """A test case in which `image` has class 0 and `counterexample`, which is inside the noise box, has class 1."""

    network: Path
    image: Path
    spec: Path
    noise: float
    counterexample: np.ndarray
    traits: tuple[str, ...]


def generate_case(seed: int, directory: Path) -> PlantedCase:
    """Write the network, image and spec for `seed` to `directory`, and return the test case."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.RandomState(seed)
    while (case := _try_generate_case(rng, directory)) is None:
        pass
    return case


def solve_case(case: PlantedCase, directory: Path, timeout: float = 10, verifier: str = "marabou"):
    """Return the raw result of `verifier` on the source network, with no counterexample search before or after it."""
    return solve(locate(verifier), Task(case.network, case.spec, timeout, INPUT_COUNT, INPUT_COUNT), directory)


def verify_case(case: PlantedCase, directory: Path, timeout: float = 10):
    """Return the result of `dualvnn.verify` with Marabou on the noise box of `case`."""
    options = {"normalise": "none", "kernel": "none", "noise": case.noise, "timeout": timeout}
    return dualvnn.verify(case.network, case.image, verifier="marabou", out=directory, **options)


def _build_feature_network(rng, traits):
    """Return a builder with FEATURE_COUNT outputs of magnitude about 1, and append its properties to `traits`."""
    builder = NetworkBuilder(*SHAPE, seed=rng.randint(2**31))

    def sample_scale_factors(count):
        """Return `count` scale factors for a layer's neurons. The next layer divides by them."""
        kind = rng.choice(["unscaled", "scaled layer", "scaled neurons"], p=[0.5, 0.35, 0.15])
        if kind == "unscaled":
            return np.ones(count, np.float32)
        traits.append(str(kind))
        return np.resize(10.0 ** rng.randint(-7, 7, count if kind == "scaled neurons" else 1), count).astype("f")

    if rng.rand() < 0.5:
        traits.append("Sub")
        constant = builder.sample_weights(*SHAPE, scale=0.5)
        builder.add_node("Sub", *((None, constant) if rng.rand() < 0.7 else (constant, None)))
    scales = np.ones(INPUT_COUNT, np.float32)
    if rng.rand() < 0.6:
        window = {}
        if rng.rand() < 0.2:
            traits.append("dilations")
            window = {"dilations": [2, 2], "pads": [2, 2, 1, 1], "strides": [2, 2]}  # 3x3 with or without dilations
        scale = sample_scale_factors(2)
        weights, bias = (
            builder.sample_weights(2, 1, 2, 2) * scale.reshape(2, 1, 1, 1),
            builder.sample_weights(2, scale=0.3) * scale,
        )
        builder.add_node("Conv", weights, bias, kernel_shape=[2, 2], **window).add_node("Relu")
        size = 9
        if rng.rand() < 0.5:
            is_padded = rng.rand() < 0.4
            traits.append("padded pool" if is_padded else "pool")
            window = {"strides": [3, 3], "pads": [1, 1, 0, 0]} if is_padded else {}
            builder.add_node("MaxPool", kernel_shape=[2, 2], **window)
            size = 1 if is_padded else 4
        scales = np.repeat(scale, size)
    builder.add_node("Flatten")
    for _ in range(rng.randint(1, 3)):
        scale = sample_scale_factors(5)
        weights = builder.sample_weights(5, len(scales), scale=2 / np.sqrt(len(scales))) / scales * scale[:, None]
        builder.add_node("Gemm", weights, builder.sample_weights(5, scale=0.3) * scale, transB=1)
        if rng.rand() < 0.2:
            traits.append("Sub")
            builder.add_node("Sub", builder.sample_weights(1, 5, scale=0.5) * scale)
        builder.add_node("Relu")
        scales = scale
    return builder.add_node(
        "Gemm", builder.sample_weights(FEATURE_COUNT, 5) / scales, np.zeros(FEATURE_COUNT, np.float32), transB=1
    )


def _try_generate_case(rng, directory):
    """Return a random test case, or None if float32 cannot resolve its planted region."""
    traits = []
    pixel_values = rng.randint(40, 216, SHAPE[2:]).astype(np.uint8)
    pixels, noise = pixel_values.ravel() / 255, rng.choice([1, 4, 12, 32]) / 255
    is_interior = rng.rand() < 0.75
    traits.append("interior" if is_interior else "near a corner")
    point = pixels + noise * (rng.uniform(-0.9, 0.9, INPUT_COUNT) if is_interior else rng.choice([-0.99, 0.99], 16))

    builder = _build_feature_network(rng, traits)
    path = builder.save_model(directory / f"features{rng.randint(2**31)}.onnx", FEATURE_COUNT)
    clean, planted = (np.ravel(run_network(path, x)).astype(float) for x in (pixels, point))
    path.unlink()
    distance = abs(planted - clean).sum()
    if distance < 2e-3 * max(1, abs(planted).max()):  # float32 could not resolve the planted region
        return None

    # A peak of height 1 at the planted features, which is 0 beyond an L1 distance of `radius` from them.
    radius = distance * (rng.choice([0.02, 0.1]) if is_interior else 0.8)
    signs = np.vstack([np.eye(FEATURE_COUNT), -np.eye(FEATURE_COUNT)])
    builder.add_node("Gemm", signs.astype("f"), (-signs @ planted).astype("f"), transB=1).add_node("Relu")
    builder.add_node("Gemm", np.full((1, len(signs)), -1 / radius, "f"), np.ones(1, "f"), transB=1).add_node("Relu")

    activation = ACTIVATIONS[rng.randint(len(ACTIVATIONS))]
    scale = rng.choice([1, 8] if activation else [1e-6, 1e-3, 1, 1e3, 1e6])
    offset = 0 if activation else rng.choice([0, 0, 1e3])
    traits += [*activation, f"logit scale {scale:g}", f"logit offset {offset:g}"]
    weights, bias = scale * np.array([[-1], [2], [0.5]]), scale * (np.array([1, -1, -1.5]) + offset)
    builder.add_node("Gemm", weights.astype("f"), bias.astype("f"), transB=1)
    for operator in activation:
        builder.add_node(operator, **({"axis": 1} if "Softmax" in operator else {}))

    network = builder.save_model(directory / "net.onnx", CLASS_COUNT)
    assert (np.argmax(run_network(network, pixels)), np.argmax(run_network(network, point))) == (0, 1)
    PIL.Image.fromarray(pixel_values).save(directory / "image.png")
    box = pixels + noise * np.array([[-1], [1]])
    (directory / "spec.vnnlib").write_text(render_spec("1.0", box, 0, SHAPE, (1, CLASS_COUNT)))
    return PlantedCase(network, directory / "image.png", directory / "spec.vnnlib", noise, point, tuple(traits))
