"""Measure how well `dualvnn fit` recovers kernels and covers unseen pairs.

    python benchmarks/fit_coverage.py

It needs scikit-image and scikit-learn, for their sample photographs.
"""

import argparse
import logging
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view

import dualvnn
from camera_shake_pairs import generate_crop_pairs, load_photographs, save_image_pair
from processes import format_markdown_table

SCIPY_PADDING_MODES = {"edge": "nearest", "reflect": "mirror", "zero": "constant"}
TEST_PAIR_COUNT = 200
# Pair count, crop size, kernel size, whether pixels outside the crop contribute to the blur, and --skip-border.
SETTINGS = [
    (200, 128, 5, False, False),
    (200, 128, 9, False, False),
    (200, 32, 5, False, False),
    (200, 128, 5, True, False),
    (200, 128, 5, True, True),
    (40, 128, 5, False, False),
]


def is_pair_covered(
    recipe: dict, clean: np.ndarray, degraded: np.ndarray, true_kernel: np.ndarray, skip_border: bool
) -> bool:
    """Return whether `degraded` is in the perturbation set of `recipe` around `clean`, without using dualvnn.

    Only `true_kernel` and the least-squares kernel, each clipped to the box, are tried, so false negatives are
    possible.
    """
    kernel_size, clean, observed = len(true_kernel), clean.astype(float), degraded.astype(float)
    interior, identity = slice(kernel_size // 2, -(kernel_size // 2)), np.pad([[1.0]], kernel_size // 2)

    def is_witness(kernel: np.ndarray) -> bool:
        kernel = identity + (kernel - identity).clip(recipe["lower"], recipe["upper"])
        residual = observed - scipy.ndimage.convolve(
            clean, kernel[:, :, None], mode=SCIPY_PADDING_MODES[recipe["padding"]]
        )
        return bool(
            np.abs(residual[interior, interior] if skip_border else residual).max()
            <= float(recipe["noise"].removesuffix("/255"))
        )

    if is_witness(true_kernel):
        return True
    windows = sliding_window_view(clean, (kernel_size, kernel_size), axis=(0, 1)).reshape(-1, kernel_size**2)
    return is_witness(
        np.linalg.lstsq(windows, observed[interior, interior].ravel())[0][::-1].reshape(kernel_size, kernel_size)
    )


def run_trial(
    photos: list[np.ndarray],
    seed: int,
    pair_count: int,
    crop_size: int,
    kernel_size: int,
    includes_surroundings: bool,
    skip_border: bool,
) -> dict[str, float]:
    """Fit a recipe on crops of half of `photos`, and return its coverage and error metrics on the other half."""
    rng = np.random.default_rng(seed)
    training_photos, test_photos = ([photos[i] for i in half] for half in np.split(rng.permutation(len(photos)), 2))
    with tempfile.TemporaryDirectory() as name:
        directory, true_kernels = Path(name), {}
        for index, (clean, degraded, kernel) in enumerate(
            generate_crop_pairs(
                training_photos, pair_count, crop_size, kernel_size, rng, includes_surroundings=includes_surroundings
            )
        ):
            save_image_pair(directory, str(index), clean, degraded)
            true_kernels[str(index)] = kernel
        fit = dualvnn.fit(
            directory / "clean",
            directory / "degraded",
            directory / "fit.toml",
            kernel_size=kernel_size,
            skip_border=skip_border,
        )
        recipe = tomllib.loads(fit.recipe.read_text())
    errors = [np.abs(pair.kernel - true_kernels[pair.clean.stem]).max() for pair in fit.pairs]
    test_pairs = list(
        generate_crop_pairs(
            test_photos, TEST_PAIR_COUNT, crop_size, kernel_size, rng, includes_surroundings=includes_surroundings
        )
    )
    kernel_deltas = np.array([kernel for _, _, kernel in test_pairs]) - np.pad([[1.0]], kernel_size // 2)
    image_covered = np.array([is_pair_covered(recipe, *pair, skip_border) for pair in test_pairs])
    kernel_covered = ((fit.lower <= kernel_deltas) & (kernel_deltas <= fit.upper)).all(axis=(1, 2))
    return {
        "images": 100 * image_covered.mean(),
        "both": 100 * (image_covered & kernel_covered).mean(),
        "held out": 100 * fit.held_out_coverage,
        "error": np.median(errors),
        "worst error": max(errors),
        "flat": 100 * len(fit.low_detail_images) / pair_count,
        "noise": 255 * fit.noise,
        "min sum": 1 + fit.lower.sum(),
        "max sum": 1 + fit.upper.sum(),
    }


def print_coverage_tables(seed_count: int) -> None:
    """Run `seed_count` trials for each of SETTINGS, and print the coverage and kernel recovery tables."""
    logging.getLogger("dualvnn").setLevel(logging.ERROR)
    photos, coverage_rows, recovery_rows = load_photographs(), [], []
    for pair_count, crop_size, kernel_size, includes_surroundings, skip_border in SETTINGS:
        trials = [
            run_trial(photos, seed, pair_count, crop_size, kernel_size, includes_surroundings, skip_border)
            for seed in range(seed_count)
        ]
        metrics = {key: np.array([trial[key] for trial in trials]) for key in trials[0]}
        name = f"{pair_count} of {crop_size}x{crop_size}, k = {kernel_size}"
        if includes_surroundings:
            name += ", framed"
        if skip_border:
            name += ", `--skip-border`"
        coverage_cells = [
            f"{metrics[key].mean():.1f} ({metrics[key].min():.1f})" for key in ("held out", "images", "both")
        ]
        coverage_rows.append([name, *coverage_cells, f"{(metrics['both'] >= 90).sum()} of {seed_count}"])
        errors = f"{np.median(metrics['error']):.4f} ({metrics['worst error'].max():.3f})"
        sums = f"{np.median(metrics['min sum']):.1f} to {np.median(metrics['max sum']):.1f}"
        recovery_rows.append(
            [name, errors, f"{metrics['flat'].mean():.1f}", f"{np.median(metrics['noise']):.1f}", sums]
        )
    print(
        format_markdown_table(
            ["Pairs", "Held out, %", "Unseen image, %", "And its true kernel, %", "Seeds at 90%"], coverage_rows
        )
    )
    print()
    print(
        format_markdown_table(
            ["Pairs", "Kernel error", "Too flat, %", "Noise, grey levels", "Kernel sums"], recovery_rows
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    print_coverage_tables(parser.parse_args().seeds)


if __name__ == "__main__":
    main()
