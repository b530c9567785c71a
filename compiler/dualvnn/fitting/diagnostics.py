"""Generate the warnings of `fit`, each with a hint on how to resolve it.

A poor fit or a large noise radius is diagnosed by refitting one pair with a larger kernel or with matched histograms.
"""

from pathlib import Path

import numpy as np

from dualvnn.fitting.estimation import KernelEstimate, ResidualStatistics, estimate_kernel
from dualvnn.fitting.pairs import ImagePair, PixelArray
from dualvnn.fitting.region import compute_required_pair_count
from dualvnn.fitting.result import format_8bit_value
from dualvnn.formatting import format_count
from dualvnn.options import MAX_KERNEL_SIZE, FitOptions, Padding

_MAX_BLUR_ENERGY = 1.1  # the squared entries of a blur kernel sum to at most 1

_CROP_SIDE = 512  # a centre crop of a large image gives the same diagnosis in less time
_MIN_IMPROVEMENT_FACTOR = 1.5  # an alternative model must reduce the residual by this factor
_EQUIVALENT_RMS_FACTOR = 1.2  # a smaller kernel is sufficient if its RMS is within this factor of the largest kernel's
_OUTLIER_RATIO = 10  # Gaussian noise stays within 7 standard deviations, even over the largest image


def collect_warnings(
    estimates: dict[ImagePair, KernelEstimate],
    low_detail_images: list[Path],
    noise_radius: float,
    padding: Padding,
    guaranteed_coverage: float | None,
    options: FitOptions,
) -> list[str]:
    """Return warnings about skipped pairs, insufficient pairs, sharpening kernels, poor fits and the noise radius.

    `low_detail_images` are the clean images of the skipped pairs. `noise_radius`, `padding` and `guaranteed_coverage`
    are the fitted values.
    """
    warnings = []
    if low_detail_images:
        warnings.append(
            f"skipped {format_count(len(low_detail_images), 'pair')} too flat, small or saturated to estimate "
            f"the kernel, such as {low_detail_images[0]}."
        )
    if guaranteed_coverage is None or guaranteed_coverage < options.share:
        warnings.append(
            f"a coverage of {100 * options.share:g}% requires {compute_required_pair_count(options.share):,} usable "
            f"pairs, and this fit has {len(estimates):,}. Give more pairs, or a lower --share."
        )
    sharpening_count = sum(
        (estimate.kernel**2).sum() > _MAX_BLUR_ENERGY and not estimate.residual.is_poor_fit
        for estimate in estimates.values()
    )
    if sharpening_count > len(estimates) / 2:
        warnings.append("most of the kernels sharpen or brighten. If you expect blur, give the clean images first.")
    warnings += _report_poor_fits(estimates, options)
    warnings += _report_large_noise_radius(estimates, noise_radius, padding, options)
    return warnings


def _report_poor_fits(estimates: dict[ImagePair, KernelEstimate], options: FitOptions) -> list[str]:
    """Return a warning that diagnoses the poorly fitted pair with the median RMS, or [] if every pair fits."""
    poor_pairs = sorted(
        (pair for pair, estimate in estimates.items() if estimate.residual.is_poor_fit),
        key=lambda pair: estimates[pair].residual.rms,
    )
    if not poor_pairs:
        return []
    median_pair = poor_pairs[len(poor_pairs) // 2]
    clean, degraded, _ = median_pair.load_images(options.image_shape)
    return [
        f"convolution explains {len(poor_pairs):,} of {format_count(len(estimates), 'pair')} badly. The residual of "
        f"{median_pair.degraded} is spatially correlated, with an RMS of "
        f"{format_8bit_value(estimates[median_pair].residual.rms)}. "
        + diagnose_poor_fit(clean, degraded, options.kernel_size)
    ]


def _report_large_noise_radius(
    estimates: dict[ImagePair, KernelEstimate], noise_radius: float, padding: Padding, options: FitOptions
) -> list[str]:
    """Return a warning if the pair that determines `noise_radius` has a cause other than noise, or else []."""
    pair = next(pair for pair, estimate in estimates.items() if estimate.residual.radii[padding] == noise_radius)
    if estimates[pair].residual.is_poor_fit:  # `_report_poor_fits` already covers this pair
        return []
    clean, degraded, _ = pair.load_images(options.image_shape)
    diagnosis = diagnose_noise_radius(clean, degraded, options.kernel_size, estimates[pair].residual, padding)
    return (
        [f"{pair.degraded} sets the noise radius of {format_8bit_value(noise_radius)}. {diagnosis}"]
        if diagnosis
        else []
    )


def diagnose_poor_fit(clean: PixelArray, degraded: PixelArray, kernel_size: int) -> str:
    """Return the likely cause of a poor fit at `kernel_size`: a shift, wider blur, a tone curve or misalignment."""
    clean, degraded = _crop_center(clean), _crop_center(degraded)
    baseline = estimate_kernel(clean, degraded, kernel_size)
    large_estimate = _estimate_larger_kernel(clean, degraded, kernel_size)
    matched_estimate = _estimate_with_histogram_matching(clean, degraded, kernel_size)
    if (
        large_estimate
        and _is_significant_improvement(large_estimate, baseline)
        and not large_estimate.residual.is_poor_fit
    ):
        return _describe_shift_or_wide_blur(clean, degraded, kernel_size, large_estimate)
    if matched_estimate and _is_significant_improvement(matched_estimate, baseline):
        return (
            "Its tone curve differs from the clean image's, for example in gamma, black level or saturation. "
            "Process both images identically."
        )
    return "Check that both images show the same view, aligned to within a pixel, with spatially uniform blur."


def diagnose_noise_radius(
    clean: PixelArray, degraded: PixelArray, kernel_size: int, residual: ResidualStatistics, padding: Padding
) -> str | None:
    """Return the likely cause of the noise radius in `residual` under `padding`, or None if it is ordinary noise."""
    clean, degraded = _crop_center(clean), _crop_center(degraded)
    large_estimate, radius = _estimate_larger_kernel(clean, degraded, kernel_size), residual.radii[padding]
    if large_estimate and _is_significant_improvement(large_estimate, estimate_kernel(clean, degraded, kernel_size)):
        return _describe_shift_or_wide_blur(clean, degraded, kernel_size, large_estimate)
    if radius > _MIN_IMPROVEMENT_FACTOR * residual.interior_radius:
        return (
            f"Its border fits {padding} padding badly, as when the blur includes content outside the frame. "
            f"With --skip-border its radius is {format_8bit_value(residual.interior_radius)}."
        )
    if radius > _OUTLIER_RATIO * residual.rms:
        return (
            f"Its residual RMS is only {format_8bit_value(residual.rms)}, so the radius is caused by outliers such as "
            "hot pixels, saturation or JPEG artefacts. --outliers excludes a fraction of the values from the radius."
        )
    return None


def _crop_center(image: PixelArray) -> PixelArray:
    """Return the central region of `image`, at most `_CROP_SIDE` pixels per side."""
    top, left = (max(length - _CROP_SIDE, 0) // 2 for length in image.values.shape[1:])
    return PixelArray(image.values[:, top : top + _CROP_SIDE, left : left + _CROP_SIDE], image.max_pixel_value)


def _is_significant_improvement(candidate: KernelEstimate, baseline: KernelEstimate | None) -> bool:
    """Return whether the residual RMS of `baseline` exceeds `_MIN_IMPROVEMENT_FACTOR` times that of `candidate`."""
    return baseline is not None and baseline.residual.rms > _MIN_IMPROVEMENT_FACTOR * candidate.residual.rms


def _estimate_larger_kernel(clean: PixelArray, degraded: PixelArray, kernel_size: int) -> KernelEstimate | None:
    return estimate_kernel(clean, degraded, min(max(kernel_size + 6, 15), MAX_KERNEL_SIZE))


def _estimate_with_histogram_matching(
    clean: PixelArray, degraded: PixelArray, kernel_size: int
) -> KernelEstimate | None:
    """Estimate the kernel after matching the histogram of `degraded` to that of `clean`.

    Histogram matching inverts any monotonically increasing tone curve.
    """
    quantiles = np.linspace(0.02, 0.98, 13)
    degraded_quantiles, clean_quantiles = (np.quantile(image[:], quantiles) for image in (degraded, clean))
    matched = degraded[:] + np.interp(degraded[:], degraded_quantiles, clean_quantiles - degraded_quantiles)
    return estimate_kernel(clean, PixelArray(matched, 1), kernel_size)


def _describe_shift_or_wide_blur(
    clean: PixelArray, degraded: PixelArray, kernel_size: int, large_estimate: KernelEstimate
) -> str:
    """Return a message with the shift or blur width in `large_estimate`, and the smallest sufficient kernel size."""
    offsets, weights = (
        np.indices(large_estimate.kernel.shape) - len(large_estimate.kernel) // 2,
        large_estimate.kernel**2,
    )
    row_shift, column_shift = (round(float(offset)) for offset in (offsets * weights).sum(axis=(1, 2)) / weights.sum())
    candidates = (
        estimate_kernel(clean, degraded, side) for side in range(kernel_size + 2, len(large_estimate.kernel), 2)
    )
    max_rms = _EQUIVALENT_RMS_FACTOR * large_estimate.residual.rms
    smallest_sufficient = next(
        (estimate for estimate in candidates if estimate and estimate.residual.rms <= max_rms), large_estimate
    )
    hint = f"--kernel-size {len(smallest_sufficient.kernel)} explains it"
    if max(abs(row_shift), abs(column_shift)) > max(kernel_size // 2, 1):
        return f"It is shifted by about {row_shift} pixels down and {column_shift} right. Align the images, or {hint}."
    return f"Its blur is wider than {kernel_size}x{kernel_size}: {hint}."
