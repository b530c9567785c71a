"""Estimate the kernel and residual of one image pair by least squares.

For the clean image P and the degraded image D, the kernel K minimises |D - P * K|^2, and the residual is r = D - P * K.
Pixel values are normalised to [0, 1].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dualvnn.arrays import FloatArray
from dualvnn.fitting.pairs import PixelArray
from dualvnn.options import Padding
from dualvnn.perturbations.lowering import convolve_image

MAX_STANDARD_ERROR = 0.03  # of a kernel entry

MAX_EQUATIONS = 1 << 18
DECIMALS = 6
_BLOCK_ENTRIES = 1 << 21

RADIUS_STEP_COUNT = 25_500  # radii are rounded up to a hundredth of an 8-bit level
_CHUNK_VALUE_COUNT = 1 << 17
_POOR_FIT_RMS_RATIO, _POOR_FIT_MIN_RMS = 1.5, 1.5 / 255


@dataclass(frozen=True, eq=False)
class KernelEstimate:
    """The least-squares kernel of one image pair, shape [k, k], and the statistics of its residual."""

    kernel: FloatArray
    residual: ResidualStatistics


def estimate_kernel(
    clean: PixelArray,
    degraded: PixelArray,
    kernel_size: int,
    outlier_fraction: float = 0.0,
    *,
    skip_border: bool = False,
) -> KernelEstimate | None:
    """Return the kernel and residual of a pair, or None if the pair has too little detail to determine the kernel.

    A kernel with a standard error above `MAX_STANDARD_ERROR` is dominated by noise, and would only widen the box.
    `outlier_fraction` and `skip_border` are passed to `measure_residual`.
    """
    solution = solve_least_squares(clean, degraded, kernel_size) if min(clean.values.shape[1:]) >= kernel_size else None
    if solution is None:
        return None
    kernel, noise_gain = solution
    residual = measure_residual(clean, degraded, kernel, outlier_fraction, skip_border)
    # Use only the white-noise component, so that a poorly fitted pair is not misclassified as low in detail.
    return KernelEstimate(kernel, residual) if noise_gain * residual.white_noise_rms <= MAX_STANDARD_ERROR else None


def solve_least_squares(clean: PixelArray, degraded: PixelArray, kernel_size: int) -> tuple[FloatArray, float] | None:
    """Return K, shape [kernel_size, kernel_size], and its entries' largest standard error for unit-variance noise.

    Return None if the system has too few equations or is ill-conditioned.
    """
    gram, equation_count = _build_normal_equations(clean, degraded, kernel_size)
    eigenvalues, eigenvectors = np.linalg.eigh(gram[:-1, :-1])
    if equation_count < 2 * kernel_size**2 or eigenvalues[0] <= 1e-13 * eigenvalues[-1]:
        return None
    inverse = eigenvectors / eigenvalues @ eigenvectors.T
    # Convolution flips the kernel. Rounding here makes the residual match the kernel as a recipe stores it.
    kernel = (inverse @ gram[:-1, -1])[::-1].reshape(kernel_size, kernel_size).round(DECIMALS)
    return kernel, float(np.sqrt(inverse.diagonal().max()))


def _build_normal_equations(clean: PixelArray, degraded: PixelArray, kernel_size: int) -> tuple[FloatArray, int]:
    """Return the Gram matrix [A d]' [A d] and the row count of A.

    Each row of A is a window of P, and d is the value of D at the window's centre. All windows lie inside the image, so
    the result is independent of the padding.
    """
    windows = sliding_window_view(clean.values, (kernel_size, kernel_size), axis=(1, 2))
    window_grid_shape = windows.shape[:3]
    window_count = int(np.prod(window_grid_shape))
    # More than MAX_EQUATIONS equations would take longer without measurably changing the kernel box.
    window_indices = (
        np.arange(window_count)
        if window_count <= MAX_EQUATIONS
        else np.random.RandomState(0).randint(window_count, size=MAX_EQUATIONS)
    )
    channel, row, column = np.unravel_index(np.sort(window_indices), window_grid_shape)
    targets = degraded[channel, row + kernel_size // 2, column + kernel_size // 2]
    unsaturated_indices = np.flatnonzero((targets > 0) & (targets < 1))  # a saturated value is only a bound
    gram, block_row_count = np.zeros((kernel_size**2 + 1,) * 2), _BLOCK_ENTRIES // kernel_size**2
    for start in range(0, len(unsaturated_indices), block_row_count):
        block_indices = unsaturated_indices[start : start + block_row_count]
        block = np.empty((len(block_indices), kernel_size**2 + 1))
        np.divide(
            windows[channel[block_indices], row[block_indices], column[block_indices]].reshape(len(block_indices), -1),
            clean.max_pixel_value,
            out=block[:, :-1],
        )
        block[:, -1] = targets[block_indices]
        gram += block.T @ block
    return gram, len(unsaturated_indices)


@dataclass(frozen=True)
class ResidualStatistics:
    """The noise radii and RMS values of the residual r, as fractions of the pixel range."""

    radii: dict[Padding, float]  # the noise radius that covers the residual, for each padding mode
    interior_radius: float  # the noise radius with the border excluded
    rms: float  # with the border excluded
    white_noise_rms: float  # the component of `rms` that is uncorrelated between adjacent pixels

    @property
    def is_poor_fit(self) -> bool:
        """Whether `rms` exceeds `_POOR_FIT_MIN_RMS` and is dominated by spatially correlated error."""
        return self.rms > max(_POOR_FIT_RMS_RATIO * self.white_noise_rms, _POOR_FIT_MIN_RMS)


def measure_residual(
    clean: PixelArray, degraded: PixelArray, kernel: FloatArray, outlier_fraction: float, skip_border: bool
) -> ResidualStatistics:
    """Return the statistics of the residual D - P * K for `kernel`.

    Up to `outlier_fraction` of the values may exceed each radius. If `skip_border` is true, the radii exclude the
    border.
    """
    histogram, squared_sum, squared_difference_sum, difference_count = (
        np.zeros(RADIUS_STEP_COUNT + 2, np.int64),
        0.0,
        0.0,
        0,
    )
    for predicted, observed in iterate_interior_chunks(clean, degraded, kernel):
        residual = observed - predicted
        histogram += _compute_histogram(residual)
        squared_sum += float(np.vdot(residual, residual))
        for difference in (np.diff(residual, axis=1), np.diff(residual, axis=2)):
            squared_difference_sum, difference_count = (
                squared_difference_sum + float(np.vdot(difference, difference)),
                difference_count + difference.size,
            )
    radii = {}
    for padding in get_args(Padding):
        border_histogram = (
            0 if skip_border else _compute_histogram(_compute_border_residual(clean, degraded, kernel, padding))
        )
        radii[padding] = _compute_noise_radius(histogram + border_histogram, outlier_fraction)
    rms, white_noise_rms = (
        math.sqrt(squared_sum / histogram.sum()),
        math.sqrt(squared_difference_sum / max(2 * difference_count, 1)),
    )
    return ResidualStatistics(radii, _compute_noise_radius(histogram, outlier_fraction), rms, white_noise_rms)


def iterate_interior_chunks(
    clean: PixelArray, degraded: PixelArray, kernel: FloatArray
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield P * K and D in chunks of shape [C, rows, columns], excluding the border that depends on the padding."""
    (channels, height, width), kernel_radius = clean.values.shape, len(kernel) // 2
    chunk_row_count, columns = (
        max(_CHUNK_VALUE_COUNT // (channels * width), 8 * kernel_radius, 2),
        slice(kernel_radius, width - kernel_radius),
    )
    for top in range(kernel_radius, height - kernel_radius, chunk_row_count):
        bottom = min(top + chunk_row_count, height - kernel_radius)
        (predicted,) = convolve_image(clean[:, top - kernel_radius : bottom + kernel_radius], kernel[None], "zero")
        yield predicted[:, kernel_radius : kernel_radius + bottom - top, columns], degraded[:, top:bottom, columns]


def _compute_border_residual(
    clean: PixelArray, degraded: PixelArray, kernel: FloatArray, padding: Padding
) -> FloatArray:
    """Return the flattened residual under `padding` of the pixels within the kernel radius of an image edge."""
    kernel_size, kernel_radius = len(kernel), len(kernel) // 2
    leading, trailing = slice(kernel_radius), slice(kernel_size - kernel_radius, None)
    interior_rows = slice(kernel_radius, clean.values.shape[1] - kernel_radius)
    # For each side: the index of a band that is `kernel_size` pixels deep, and of the border within that band.
    sides = (
        (np.s_[:, :kernel_size], np.s_[:, leading]),
        (np.s_[:, -kernel_size:], np.s_[:, trailing]),
        (np.s_[:, :, :kernel_size], np.s_[:, interior_rows, leading]),
        (np.s_[:, :, -kernel_size:], np.s_[:, interior_rows, trailing]),
    )
    return np.concatenate(
        [
            (degraded[band] - convolve_image(clean[band], kernel[None], padding)[0])[border].ravel()
            for band, border in sides
        ]
    )


def _compute_histogram(residual: FloatArray) -> NDArray[np.int64]:
    """Return the histogram of |`residual`| in steps of 1 / `RADIUS_STEP_COUNT`. The last bin counts values above 1."""
    bin_indices = np.ceil(np.abs(residual.ravel()) * RADIUS_STEP_COUNT).clip(max=RADIUS_STEP_COUNT + 1)
    return np.bincount(bin_indices.astype(np.intp), minlength=RADIUS_STEP_COUNT + 2)


def _compute_noise_radius(histogram: NDArray[np.int64], outlier_fraction: float) -> float:
    """Return the smallest radius that at most `outlier_fraction` of the values in `histogram` exceed."""
    value_count = int(histogram.sum())
    return (
        int(np.searchsorted(histogram.cumsum(), value_count - math.floor(outlier_fraction * value_count)))
        / RADIUS_STEP_COUNT
    )
