"""Test the rows of a certification against kernels from the formulas, SciPy's convolution and an attack."""

import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import PIL.Image
import scipy.ndimage

import dualvnn
from dualvnn.certification.results import CertificationRow
from dualvnn.falsification.attack import ScalableBounds, run_gradient_attack
from dualvnn.frontend.recipes import resolve_source
from dualvnn.frontend.samples import LoadedImage
from dualvnn.frontend.source_loading import list_candidates
from dualvnn.perturbations.blurs.blur_sets import parse_blur_set
from dualvnn.reference.replay import compute_margin

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from blur_formulas import make_blur_kernel
from independent_reference import SCIPY_PADDING_MODES

make_cached_kernel = cache(make_blur_kernel)


def load_row_images(source: Path, rows: list[CertificationRow], **options: object) -> Iterator[LoadedImage]:
    """Yield the image of each of `rows`, which were certified from `source` with the compile `options`."""
    candidates = list_candidates(*resolve_source(source, dualvnn.Options(**options)))
    for row in rows:
        images = (candidate.load_image() for candidate in candidates if candidate.name == row.image)
        yield next(image for image in images if options or image.network.file.name == row.model)


def compute_blurred_input(image: LoadedImage, blur: str, amount: float, angle: float, padding: str) -> np.ndarray:
    """Return the flat network input of `image` under one kernel of `blur`."""
    side = parse_blur_set(blur).parts[0].kernel_shape[0]
    kernel = make_cached_kernel(blur.partition(":")[0], amount, angle, side)
    blurred = scipy.ndimage.convolve(image.pixels, kernel[None], mode=SCIPY_PADDING_MODES[padding])
    return image.input_format.to_input_tensor(blurred)


def scan_image(image: LoadedImage, row: CertificationRow, padding: str) -> tuple[float, np.ndarray]:
    """Return the largest margin on a grid of kernels that differs from that of `certify`, and its input."""
    (blur,) = parse_blur_set(row.blur).parts
    amounts = np.linspace(0, blur.max_amount, 14 if blur.angles else 200)
    angles = np.arange(1, 180, 2.5) if blur.angles else [0]
    inputs = [compute_blurred_input(image, row.blur, amount, angle, padding) for amount in amounts for angle in angles]
    margins = [float(compute_margin(image.network.compute_logits(x), row.label)) for x in inputs]
    return max(margins), inputs[np.argmax(margins)]


def attack_input(image: LoadedImage, row: CertificationRow, center: np.ndarray) -> bool:
    """Return whether the gradient attack of `calibrate` finds a counterexample within the noise around `center`."""
    slopes = np.outer([-1, 1], row.noise * image.input_format.compute_noise_unit())
    bounds = ScalableBounds(center, slopes, center + slopes, 1, 1)
    rng = np.random.RandomState(0)
    return run_gradient_attack(image.network.file.path, bounds, row.label, rng, "cpu", 9, 40) is not None


def replay_row(image: LoadedImage, row: CertificationRow, directory: Path, padding: str) -> bool:
    """Return whether the falsified `row` replays: from its values, or with noise from its file."""
    record, input_format = row.outcomes[0].counterexample, image.input_format
    replayed = blurred = compute_blurred_input(image, row.blur, record.amount, record.angle or 0, padding)
    if row.noise and record.file.endswith(".npy"):
        replayed = np.load(directory / record.file).ravel()
    elif row.noise:
        pixel_values = np.atleast_3d(PIL.Image.open(directory / record.file)).transpose(2, 0, 1)
        replayed = input_format.to_input_tensor(pixel_values[:: input_format.rgb_step] / 255 * input_format.pixel_max)
    is_in_set = (abs(replayed - blurred) <= row.noise * input_format.compute_noise_unit() + 1e-5).all()
    return bool(is_in_set and compute_margin(image.network.compute_logits(replayed), row.label) > 0)


def count_audit_failures(source: Path, certification: dualvnn.Certification, padding: str = "edge") -> int:
    """Return the number of certified rows that a scan or the attack breaks, plus falsified rows that do not replay."""
    failures = Counter()
    for row, image in zip(certification.rows, load_row_images(source, certification.rows), strict=True):
        if row.status == "falsified":
            failures[row.image] += not replay_row(image, row, certification.directory, padding)
        elif row.status == "certified":
            margin, worst_input = scan_image(image, row, padding)
            failures[row.image] += margin >= 0 or bool(row.noise and attack_input(image, row, worst_input))
    for name in +failures:
        print(f"AUDIT FAILED: {name}", file=sys.stderr)
    return failures.total()
