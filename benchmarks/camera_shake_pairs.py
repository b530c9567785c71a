"""Generate pairs of a photograph and its copy under synthetic camera shake, without using dualvnn."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
import scipy.ndimage
from PIL import Image

_SKIMAGE_FILENAMES = (
    "astronaut.png brick.png camera.png chelsea.png coffee.png coins.png grass.png gravel.png hubble_deep_field.jpg "
    "ihc.png moon.png motorcycle_left.png retina.jpg rocket.jpg"
)


def load_photographs() -> list[np.ndarray]:
    """Return the sample photographs of scikit-image and scikit-learn, as 8-bit arrays of shape [H, W, C]."""
    paths = [files("skimage") / "data" / name for name in _SKIMAGE_FILENAMES.split()]
    paths += [files("sklearn") / "datasets/images" / name for name in ("china.jpg", "flower.jpg")]
    return [np.atleast_3d(Image.open(str(path))) for path in paths]


def sample_shake_kernel(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return a random camera shake kernel, shape [size, size].

    The trajectory is a random walk with inertia that extends to between 40% and 100% of the kernel radius.
    """
    trajectory = np.cumsum(rng.normal(size=2) + np.cumsum(rng.normal(scale=0.25, size=(64, 2)), axis=0), axis=0)
    trajectory -= trajectory.mean(axis=0)
    trajectory *= rng.uniform(0.4, 1) * (size // 2) / np.abs(trajectory).max()
    rows, columns = (1 - np.abs(trajectory.T[:, :, None] - (np.arange(size) - size // 2))).clip(0)
    return rows.T @ columns / len(trajectory)


def degrade_image(clean: np.ndarray, kernel: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `clean` convolved with `kernel`, with Gaussian noise of std 0.5 to 2 grey levels, rounded to 8 bits."""
    blurred = scipy.ndimage.convolve(clean.astype(np.float32), kernel[:, :, None], mode="nearest")
    blurred += rng.uniform(0.5, 2) * rng.standard_normal(clean.shape, np.float32)
    return blurred.round().clip(0, 255).astype(np.uint8)


def generate_crop_pairs(
    photos: list[np.ndarray],
    count: int,
    crop_size: int,
    kernel_size: int,
    rng: np.random.Generator,
    *,
    includes_surroundings: bool = False,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield (clean, degraded, kernel) for `count` random square crops of `photos`.

    If `includes_surroundings` is true, pixels outside the crop contribute to the blur, as they do in a camera.
    """
    margin = kernel_size // 2 if includes_surroundings else 0
    crop_slice = np.s_[margin : margin + crop_size, margin : margin + crop_size]
    for _ in range(count):
        photo = photos[rng.integers(len(photos))]
        top, left = (rng.integers(length - crop_size - 2 * margin + 1) for length in photo.shape[:2])
        region, kernel = (
            photo[top : top + crop_size + 2 * margin, left : left + crop_size + 2 * margin],
            sample_shake_kernel(rng, kernel_size),
        )
        yield region[crop_slice], degrade_image(region, kernel, rng)[crop_slice], kernel


def save_image_pair(directory: Path, name: str, clean: np.ndarray, degraded: np.ndarray) -> None:
    """Write `clean` and `degraded` as `name`.png to the subdirectories clean/ and degraded/ of `directory`."""
    for subdirectory, pixel_values in (("clean", clean), ("degraded", degraded)):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixel_values.squeeze()).save(directory / subdirectory / f"{name}.png", compress_level=1)
