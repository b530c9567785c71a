"""The `fit` pipeline: estimate each pair's kernel and noise radius, fit a tolerance region, and write a recipe."""

import logging
import os
from collections import Counter
from os import PathLike
from pathlib import Path

import numpy as np

from dualvnn.arrays import ImageShape
from dualvnn.errors import InputError
from dualvnn.files.writing import create_file
from dualvnn.fitting import diagnostics
from dualvnn.fitting.estimation import DECIMALS, KernelEstimate, estimate_kernel
from dualvnn.fitting.pairs import ImagePair, find_pairs
from dualvnn.fitting.region import ToleranceRegion, fit_tolerance_region, split_pair_indices
from dualvnn.fitting.result import Fit, FittedPair
from dualvnn.formatting import track_progress
from dualvnn.hashing import create_seeded_rng
from dualvnn.options import FitOptions, Padding, expand_user_path
from dualvnn.perturbations.kernels import build_identity_kernel

_DEFAULT_OPTIONS = FitOptions.model_construct()

logger = logging.getLogger(__name__)


def fit(
    clean: str | PathLike[str],
    degraded: str | PathLike[str],
    out: str | PathLike[str],
    *,
    share: float = _DEFAULT_OPTIONS.share,
    kernel_size: int = _DEFAULT_OPTIONS.kernel_size,
    image_shape: ImageShape | str | None = None,
    padding: Padding | None = None,
    outliers: float = _DEFAULT_OPTIONS.outliers,
    skip_border: bool = _DEFAULT_OPTIONS.skip_border,
    seed: int = _DEFAULT_OPTIONS.seed,
    progress: bool = False,
) -> Fit:
    """Write a new recipe to `out` whose kernel box and noise radius cover the fraction `share` of new image pairs.

    `clean` and `degraded` are two image files, or two directories whose images are matched by name. `image_shape`
    scales and crops them as in `compile`. `padding` defaults to the mode with the smallest noise radii. `outliers` is
    the fraction of an image's values that may exceed the noise radius, and `skip_border` excludes the border from it.
    `seed` determines the split of the pairs.
    """
    options = FitOptions.from_mapping(
        {
            "share": share,
            "kernel_size": kernel_size,
            "image_shape": image_shape,
            "padding": padding,
            "outliers": outliers,
            "skip_border": skip_border,
            "seed": seed,
        }
    )
    recipe_path = _validate_recipe_path(expand_user_path(out))
    image_pairs = find_pairs(expand_user_path(clean), expand_user_path(degraded))
    estimates, preprocessing_counts = _estimate_kernels(image_pairs, options, progress)

    usable_pairs = list(estimates)
    shuffled_pairs = [
        usable_pairs[index] for index in create_seeded_rng("fit", options.seed).permutation(len(usable_pairs))
    ]
    shape_split, _, held_out_split = split_pair_indices(len(shuffled_pairs))
    selected_padding = options.padding or _select_padding([estimates[pair] for pair in shuffled_pairs[shape_split]])
    kernels = np.array([estimates[pair].kernel for pair in shuffled_pairs])
    kernel_deltas = (kernels - build_identity_kernel(kernels.shape[1:])).round(DECIMALS)
    radii = np.array([estimates[pair].residual.radii[selected_padding] for pair in shuffled_pairs])
    region, guaranteed_coverage = fit_tolerance_region(kernel_deltas, radii, options.share)
    _validate_region(region)

    is_covered = dict(zip(shuffled_pairs, region.contains_pairs(kernel_deltas, radii).tolist(), strict=True))
    held_out_pairs = set(shuffled_pairs[held_out_split])
    fitted_pairs = [
        FittedPair(
            clean=pair.clean,
            degraded=pair.degraded,
            kernel=estimate.kernel,
            noise=estimate.residual.radii[selected_padding],
            held_out=pair in held_out_pairs,
            covered=is_covered[pair],
            is_poor_fit=estimate.residual.is_poor_fit,
        )
        for pair, estimate in estimates.items()
    ]
    low_detail_images = [pair.clean for pair in image_pairs if pair not in estimates]
    warnings = diagnostics.collect_warnings(
        estimates, low_detail_images, region.noise, selected_padding, guaranteed_coverage, options
    )
    for warning in warnings:
        logger.warning(warning)
    result = Fit(
        recipe_path,
        options,
        region.lower,
        region.upper,
        region.noise,
        selected_padding,
        guaranteed_coverage,
        fitted_pairs,
        low_detail_images,
        warnings,
        preprocessing_counts,
    )
    _write_recipe(recipe_path, result.to_toml())
    return result


def _estimate_kernels(
    pairs: list[ImagePair], options: FitOptions, progress: bool
) -> tuple[dict[ImagePair, KernelEstimate], dict[str, int]]:
    """Return the estimate of each of `pairs` with enough detail, and the pair count of each image conversion.

    Raise InputError if no pair has enough detail.
    """
    estimates, preprocessing_counts, kernel_size = {}, Counter[str](), options.kernel_size
    for pair in track_progress(pairs, "Fitting", len(pairs), enabled=progress):
        clean, degraded, conversions = pair.load_images(options.image_shape)
        preprocessing_counts.update(sorted(conversions))
        if estimate := estimate_kernel(clean, degraded, kernel_size, options.outliers, skip_border=options.skip_border):
            estimates[pair] = estimate
        del clean, degraded  # release this pair before the next one is loaded
    if not estimates:
        raise InputError(
            f"every pair, such as {pairs[0].clean}, is too flat, small or saturated to estimate a "
            f"{kernel_size}x{kernel_size} kernel. Give larger, aligned images with fine detail, or a smaller "
            "--kernel-size."
        )
    return estimates, dict(preprocessing_counts)


def _select_padding(estimates: list[KernelEstimate]) -> Padding:
    """Return the padding mode that minimises the sum of the noise radii in `estimates`."""
    paddings = estimates[0].residual.radii
    return min(paddings, key=lambda padding: sum(estimate.residual.radii[padding] for estimate in estimates))


def _validate_region(region: ToleranceRegion) -> None:
    """Raise InputError if the noise radius of `region` exceeds 1, or if it has no noise and a zero-width box."""
    if region.noise > 1:
        raise InputError(
            "convolution explains the pairs so badly that the noise radius would exceed the pixel range. "
            "Check that the two images of each pair show the same view."
        )
    if not region.noise and (region.upper - region.lower).max() <= 2.5 * 10.0**-DECIMALS:
        raise InputError(
            "the degraded images are exact copies of the clean ones, so there is no degradation to fit. "
            "Check the two paths."
        )


def _validate_recipe_path(path: Path) -> Path:
    """Return `path`. Raise InputError if it exists or its suffix is not .toml."""
    if path.suffix.lower() != ".toml":
        raise InputError(
            f"compile requires the suffix .toml on a recipe, and {path} lacks it. Give --out a .toml file."
        )
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and fit does not overwrite files. Remove it, or give --out another name.")
    return path


def _write_recipe(path: Path, text: str) -> None:
    try:
        create_file(path, text.encode())  # atomic, because a truncated file could still be a valid recipe
    except OSError as error:
        raise InputError(
            f"cannot write the recipe {path}: {error.strerror}. Check the path, its permissions and the free space."
        ) from None
