"""Seeded samples of the paper's single-angle experiment, compiled with its settings or with dualvnn's.

All perturbation types and all settings use the same samples.
"""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import dualvnn
from dualvnn.hashing import create_seeded_rng

ANGLES, SIZES, COVERAGES = range(0, 91, 15), (5, 7, 9), (0.5, 1)
NOISE, LOW_NOISE = 0.04, 0.01  # in normalised input units
SMALL_BENCHMARKS = ("mnist_fc", "oval21", "sri_resnet_a")
PUBLISHED_SAT_PERCENT = {  # the paper's percentage of SAT results
    "mnist_fc": {"noise": 5, "restricted": 20, "universal": 12, "dual": 75},
    "oval21": {"noise": 5, "restricted": 10, "universal": 15, "dual": 24},
    "sri_resnet_a": {"noise": 20, "restricted": 20, "universal": 35, "dual": 65},
    "cifar100": {"noise": 0, "restricted": 39, "universal": 70, "dual": 99},
    "tinyimagenet": {"noise": 20, "restricted": 53, "universal": 89, "dual": 99},
}

logging.getLogger("dualvnn").setLevel(logging.ERROR)


@dataclass(frozen=True)
class PaperSample:
    """One image with one blur angle in degrees, one kernel size and one noise coverage."""

    source: Path
    options: dict[str, Any]  # compile options that select the image
    std: float
    angle: int
    kernel_size: int
    coverage: float

    def compile_benchmark(self, setting: str, output_directory: Path) -> dualvnn.Benchmark:
        """Compile this sample with `setting`, which is paper, cover, kept or faint, to `output_directory`.

        `cover` and `kept` (which keeps brightness) use the paper's noise radius, so that only the kernel box and the
        space in which it is applied differ. `faint` has only noise, of radius LOW_NOISE.
        """
        if setting == "faint":
            return dualvnn.compile(
                self.source, output_directory, kernel="none", noise=LOW_NOISE, raw=True, **self.options
            )
        grids = build_grids(setting, self.angle, self.kernel_size, self.coverage, self.std)
        return dualvnn.compile(self.source, output_directory, grid=grids, raw=setting == "paper", **self.options)


def build_grids(setting: str, angle: int, kernel_size: int, coverage: float, std: float = 1) -> list[dualvnn.Grid]:
    """Return the grids of `setting`, which is paper, cover or kept. `std` converts the noise radius to pixel units."""
    is_paper_setting = setting == "paper"
    noise = NOISE if is_paper_setting else NOISE * std
    kernel_options = {"kernel_size": kernel_size, "padding": "zero" if is_paper_setting else "edge"}
    grids = [
        dualvnn.Grid(kernel="none", noise=noise),
        dualvnn.Grid(kernel=f"motion:{angle}+box+sharpen", family="restricted", noise=0, **kernel_options),
        dualvnn.Grid(
            kernel=f"motion:{angle}",
            box="paper" if is_paper_setting else "cover",
            keep_brightness=setting == "kept",
            noise=noise,
            coverage=[0, coverage],
            **kernel_options,
        ),
    ]
    return grids[-1:] if setting == "kept" else grids


def sample_parameters(image_number: int) -> tuple[int, int, float]:
    """Return the seeded angle, kernel size and noise coverage of the image `image_number`, counted from 1."""
    rng = create_seeded_rng("paper", image_number)
    return tuple(values[rng.randint(len(values))] for values in (ANGLES, SIZES, COVERAGES))


def generate_paper_samples(source: Path, count: int, temporary_directory: Path) -> Iterator[PaperSample]:
    """Yield `count` samples of `source`, each with a different image."""
    used_images: set[str] = set()
    for seed in itertools.count():
        if len(used_images) == count:
            return
        image_options = {"count": 1, "seed": seed}
        manifest = dualvnn.compile(source, temporary_directory, kernel="none", **image_options).manifest
        (image,), (network,) = manifest.images, manifest.networks.values()
        if image not in used_images:
            used_images.add(image)
            yield PaperSample(source, image_options, fmean(network.format.std), *sample_parameters(len(used_images)))
