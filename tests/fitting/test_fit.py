"""Test `dualvnn fit` on image pairs blurred with SciPy."""

import logging
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
from PIL import Image

import dualvnn
import independent_reference
from dualvnn import InputError
from dualvnn.fitting import estimation, region
from independent_reference import ASYMMETRIC_KERNEL, SCIPY_PADDING_MODES, make_identity_kernel
from networks import build_dense_network

# This kernel differs from each of its flips, so the tests detect a wrong orientation.
KERNEL = np.pad(ASYMMETRIC_KERNEL.clip(0) / ASYMMETRIC_KERNEL.clip(0).sum(), [(1, 1), (0, 0)])


def generate_image(seed=0, shape=(3, 40, 52)):
    """Return a synthetic photograph of `shape` with values in [0, 255]: low-frequency structure plus fine detail."""
    rng = np.random.default_rng(seed)
    low_frequency = scipy.ndimage.gaussian_filter(rng.normal(size=shape), (0, 3, 3))
    return (128 + 35 * low_frequency / low_frequency.std() + rng.normal(0, 8, shape)).clip(0, 255).round()


def degrade_image(clean, kernel=KERNEL, padding="edge", noise=1.0, seed=0):
    """Return `clean` convolved with `kernel`, plus Gaussian noise of standard deviation `noise`, in 8-bit values."""
    image = scipy.ndimage.convolve(clean, kernel[None], mode=SCIPY_PADDING_MODES[padding])
    return (image + np.random.default_rng([seed, 1]).normal(0, noise, clean.shape)).round().clip(0, 255)


def save_image(path, pixel_values, dtype=np.uint8, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixel_values.astype(dtype).transpose(1, 2, 0).squeeze()).save(path, **options)


class ImagePairDataset:
    """Directories of clean and degraded test images, and the path of the recipe fitted to them."""

    def __init__(self, directory):
        self.clean, self.degraded, self.recipe_path = (
            directory / "clean",
            directory / "degraded",
            directory / "camera.toml",
        )

    def add_pair(self, clean, degraded, name="a"):
        save_image(self.clean / f"{name}.png", clean)
        save_image(self.degraded / f"{name}.png", degraded)
        return self

    def add_blurred_pairs(self, count, shape=(3, 20, 24), padding="edge"):
        for seed in range(count):
            clean, weight = generate_image(seed, shape), np.random.default_rng(seed).uniform(0.3, 1)
            kernel = weight * KERNEL + (1 - weight) * make_identity_kernel((5, 5))
            self.add_pair(clean, degrade_image(clean, kernel, padding, seed=seed), str(seed))
        return self

    def fit_recipe(self, **options):
        self.recipe_path.unlink(missing_ok=True)
        return dualvnn.fit(self.clean, self.degraded, self.recipe_path, **options)


@pytest.fixture
def pairs(tmp_path):
    return ImagePairDataset(tmp_path)


@pytest.mark.parametrize("padding", SCIPY_PADDING_MODES)
@pytest.mark.parametrize("channels", [1, 3])
def test_fit_recovers_kernel_padding_and_noise_radius(pairs, padding, channels):
    clean = generate_image(shape=(channels, 40, 52))
    degraded = degrade_image(clean, padding=padding)
    fit = pairs.add_pair(clean, degraded).fit_recipe()
    (pair,) = fit.pairs
    assert np.abs(pair.kernel - KERNEL).max() < 0.012 and fit.padding == padding
    max_residual = np.abs(
        degraded - scipy.ndimage.convolve(clean, pair.kernel[None], mode=SCIPY_PADDING_MODES[padding])
    ).max()
    assert max_residual <= fit.noise * 255 <= max_residual + 0.01
    assert pair.covered and not pair.is_poor_fit and fit.assured is None and fit.held_out_coverage is None
    assert len(fit.warnings) == 1 and "requires 127 usable pairs" in fit.warnings[0]


def test_chunking_and_sampling_preserve_kernel_and_noise_radius(pairs, monkeypatch):
    clean = generate_image(shape=(3, 85, 30))
    degraded = degrade_image(clean)
    (unchunked,) = pairs.add_pair(clean, degraded).fit_recipe().pairs
    monkeypatch.setattr(estimation, "_BLOCK_ENTRIES", 25_000)
    monkeypatch.setattr(estimation, "_CHUNK_VALUE_COUNT", 1)
    (chunked,) = pairs.fit_recipe().pairs
    assert np.allclose(chunked.kernel, unchunked.kernel, atol=2e-6) and chunked.noise == unchunked.noise
    monkeypatch.setattr(estimation, "MAX_EQUATIONS", 3000)
    assert 0 < np.abs(pairs.fit_recipe().pairs[0].kernel - unchunked.kernel).max() < 0.012
    for row, column in [(0, 0), (84, 29), (1, 15), (83, 15), (40, 1), (40, 28), (17, 2), (18, 27), (82, 9)]:
        corrupted = degraded.copy()
        corrupted[1, row, column] = 255 * (degraded[1, row, column] < 128)
        assert pairs.add_pair(clean, corrupted).fit_recipe(padding="edge").noise > 120 / 255


@pytest.mark.parametrize("padding", SCIPY_PADDING_MODES)
def test_compiled_set_contains_covered_images(pairs, tmp_path, run_cli, padding):
    shape, mean, std = (3, 20, 24), np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    fit = pairs.add_blurred_pairs(30, shape, padding).fit_recipe(share=0.6)
    network, benchmark_directory = build_dense_network(shape).save_model(tmp_path / "net.onnx"), tmp_path / "bench"
    source = ["--source", network, "--images", pairs.clean, "--normalise", "imagenet"]
    assert run_cli("compile", pairs.recipe_path, *source, "--out", benchmark_directory)[0] == 0
    verdicts = []
    for pair, (graph, spec) in zip(
        fit.pairs, independent_reference.read_instance_paths(benchmark_directory), strict=True
    ):
        clean, degraded = (np.asarray(Image.open(p)).transpose(2, 0, 1) for p in (pair.clean, pair.degraded))
        degraded_tensor = independent_reference.ExpectedImage(degraded, mean, std).to_input_tensor()
        noise = degraded_tensor - independent_reference.ExpectedImage(clean, mean, std).to_input_tensor(
            pair.kernel, padding
        )
        s, box = (
            np.concatenate([(pair.kernel - make_identity_kernel((5, 5))).ravel(), noise]),
            independent_reference.read_box(spec),
        )
        verdicts.append((pair.held_out, bool(((box[0] - 1e-12 <= s) & (s <= box[1] + 1e-12)).all())))
        assert verdicts[-1][1] == pair.covered
        np.testing.assert_allclose(
            independent_reference.run_network(graph, s),
            independent_reference.run_network(network, degraded_tensor),
            atol=1e-4,
        )
    assert {inside for _, inside in verdicts} == {True, False}
    assert f"It covers {verdicts.count((True, True))} of 6 pairs held out" in fit.summary()


def test_held_out_pairs_do_not_affect_region(pairs):
    before = pairs.add_blurred_pairs(20).fit_recipe()
    for pair in before.pairs:
        if pair.held_out:
            clean = generate_image(99, (3, 20, 24))
            pairs.add_pair(clean, degrade_image(clean, KERNEL.T, "zero"), pair.clean.stem)
    after = pairs.fit_recipe()
    assert (after.lower == before.lower).all() and (after.upper == before.upper).all() and after.noise == before.noise
    assert after.held_out_coverage == 0 < before.held_out_coverage
    assert all(
        pair.covered for pair in after.pairs if not pair.held_out
    )  # with so few pairs, the region covers them all
    assert [pair.held_out for pair in pairs.fit_recipe(seed=1).pairs] != [pair.held_out for pair in after.pairs]


@pytest.mark.parametrize(("count", "coverage"), [(127, 0.95), (200, 0.8)])
def test_joint_coverage_meets_stated_confidence(count, coverage):
    """Sample independent, heavy-tailed entries and radii, so that a region's true coverage is a product of CDFs."""
    rng, entry, radius, actual_coverages = np.random.default_rng(0), scipy.stats.t(3), scipy.stats.lognorm(1), []
    for _ in range(400):
        fitted_region, guaranteed_coverage = region.fit_tolerance_region(
            entry.rvs((count, 3, 3), rng), radius.rvs(count, rng), coverage
        )
        actual_coverages.append(
            (entry.cdf(fitted_region.upper) - entry.cdf(fitted_region.lower)).prod() * radius.cdf(fitted_region.noise)
        )
    assert coverage <= guaranteed_coverage < coverage + 0.02
    assert 0.86 < np.mean(np.array(actual_coverages) >= guaranteed_coverage) < 0.94


@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.95, 0.99])
def test_required_pair_count_is_minimal(coverage):
    rng, required_count = np.random.default_rng(0), region.compute_required_pair_count(coverage)
    coverage_below, coverage_at_minimum = (
        region.fit_tolerance_region(rng.random((n, 3, 3)), rng.random(n), coverage)[1]
        for n in (required_count - 1, required_count)
    )
    assert coverage_below < coverage <= coverage_at_minimum


def test_saturation_does_not_bias_the_kernel(pairs):
    clean = generate_image()
    degraded = degrade_image(clean, 1.7 * KERNEL)
    fit = pairs.add_pair(clean, degraded).fit_recipe()
    assert (degraded == 255).mean() > 0.15 and np.abs(fit.pairs[0].kernel - 1.7 * KERNEL).max() < 0.012
    assert fit.noise > 50 / 255  # the set is not clipped, so the noise radius must cover the saturation error
    assert "saturat" in fit.warnings[-1]


def test_outliers_excludes_hot_pixel_from_noise_radius(pairs):
    clean = generate_image()
    degraded = degrade_image(clean)
    degraded[:, 20, 20] = 255
    fit = pairs.add_pair(clean, degraded).fit_recipe()
    assert fit.noise > 30 / 255 and "hot pixels" in fit.warnings[-1]
    fit = pairs.fit_recipe(outliers=0.001)
    residual = np.abs(degraded - scipy.ndimage.convolve(clean, fit.pairs[0].kernel[None], mode="nearest")) / 255
    assert fit.noise < 5 / 255 and 3 <= (residual > fit.noise).sum() <= 0.001 * clean.size
    assert "Up to 0.1% of a covered picture's values may lie outside" in pairs.recipe_path.read_text()


def test_skip_border_excludes_border_from_noise_radius(pairs):
    clean, degraded = generate_image()[:, 2:-2, 2:-2], degrade_image(generate_image())[:, 2:-2, 2:-2]
    fit = pairs.add_pair(clean, degraded).fit_recipe(skip_border=True)
    residual = np.abs(degraded - scipy.ndimage.convolve(clean, fit.pairs[0].kernel[None], mode="nearest"))
    assert 0 <= fit.noise * 255 - residual[:, 2:-2, 2:-2].max() <= 0.01 and residual.max() > 2 * fit.noise * 255
    assert "border, 2 pixels deep, may lie outside" in pairs.recipe_path.read_text()


LARGE_IMAGE = generate_image(shape=(3, 70, 80))


@pytest.mark.parametrize(
    ("clean", "degraded", "pattern"),
    [
        (LARGE_IMAGE, 255 * (degrade_image(LARGE_IMAGE) / 255) ** 1.5, "1 of 1 pair badly.*gamma"),
        (
            LARGE_IMAGE[:, 5:],
            degrade_image(LARGE_IMAGE)[:, :-5],
            "1 of 1 pair badly.*shifted by about 5 pixels down and [01] right",
        ),
        (LARGE_IMAGE, degrade_image(LARGE_IMAGE, np.eye(13) / 13, noise=0.5), "wider than 5x5: --kernel-size 13"),
        (LARGE_IMAGE, degrade_image(LARGE_IMAGE)[:, ::-1], "1 of 1 pair badly.*the same view"),
        (
            degrade_image(LARGE_IMAGE, 0.3 * KERNEL + 0.7 * make_identity_kernel((5, 5))),
            LARGE_IMAGE,
            "give the clean images first",
        ),
        (LARGE_IMAGE[:, 2:-2, 2:-2], degrade_image(LARGE_IMAGE)[:, 2:-2, 2:-2], "border fits .* padding badly"),
    ],
    ids=["gamma", "shift", "wide", "other view", "swapped", "border"],
)
def test_warning_names_cause_of_poor_fit(pairs, caplog, clean, degraded, pattern):
    with caplog.at_level(logging.WARNING, "dualvnn"):
        pairs.add_pair(clean, degraded).fit_recipe()
    assert re.search(pattern, caplog.text)


@pytest.mark.parametrize(
    "clean",
    [
        np.full((3, 30, 30), 90.0),
        np.tile(generate_image()[:, :1], (1, 30, 1)),
        (generate_image() / 60).round() + 90,
        generate_image()[:, :4, :4],
    ],
    ids=["constant", "stripes", "low contrast", "smaller than kernel"],
)
def test_low_detail_pairs_are_skipped_and_counted(pairs, clean):
    with pytest.raises(InputError, match="too flat"):
        pairs.add_pair(clean, degrade_image(clean, noise=2), "flat").fit_recipe()
    assert not pairs.recipe_path.exists()
    fit = pairs.add_blurred_pairs(2).fit_recipe()
    assert fit.low_detail_images == [pairs.clean / "flat.png"] and len(fit.pairs) == 2
    assert "flat.png" in fit.warnings[0] and "leave out 1 pair too flat" in fit.summary()


def test_pairing_ignores_case_suffix_and_unicode_normalisation(pairs):
    colour, grey = generate_image(), generate_image(1, (1, 33, 47))
    exif = Image.Exif()
    exif[274] = 6
    save_image(pairs.clean / "day 1/IMG_1.PNG", np.rot90(colour, axes=(1, 2)), exif=exif)
    save_image(pairs.degraded / "Day 1/img_1.tiff", np.vstack([degrade_image(colour), np.full((1, 40, 52), 255)]))
    save_image(pairs.clean / "caf\u00e9.png", grey * 257, np.uint16)
    save_image(pairs.degraded / "cafe\u0301.bmp", degrade_image(grey).repeat(3, axis=0))
    save_image(pairs.clean / "unpaired.png", colour)
    for filename in (".DS_Store", "._unpaired.png", "notes.txt"):
        (pairs.degraded / filename).write_text("x")
    fit = pairs.fit_recipe()
    assert [pair.degraded.suffix for pair in fit.pairs] == [".bmp", ".tiff"]
    assert all(np.abs(pair.kernel - KERNEL).max() < 0.015 for pair in fit.pairs)
    assert fit.preprocessing_counts == {"turned to grey": 1, "turned upright": 1}


def test_image_shape_estimates_kernel_at_network_resolution(pairs):
    clean = generate_image(shape=(3, 60, 84)).repeat(2, axis=1).repeat(2, axis=2)
    pairs.add_pair(clean, np.roll(clean, 2, axis=2))
    for shape, column in ((None, 4), ("3x60x84", 3)):
        kernel = pairs.fit_recipe(image_shape=shape).pairs[0].kernel
        assert np.unravel_index(kernel.argmax(), (5, 5)) == (2, column) and kernel.max() > 0.9


def test_cli_writes_same_compilable_recipe_as_python_api(pairs, run_cli, tmp_path):
    name = 'a"\nsource = "x'
    pairs.add_pair(generate_image(), degrade_image(generate_image()), name)
    save_image(pairs.clean / "unpaired.png", generate_image())
    status, stdout, stderr = run_cli("fit", pairs.clean, pairs.degraded, "--out", pairs.recipe_path, "--kernel-size", 7)
    assert status == 0 and "7x7 kernels" in stdout and "skipped 1 unpaired image" in stderr
    assert tomllib.loads(pairs.recipe_path.read_text()).keys() == {"padding", "noise", "lower", "upper"}
    second_recipe = tmp_path / "new/again.toml"
    dualvnn.fit(pairs.clean / f"{name}.png", pairs.degraded / f"{name}.png", second_recipe, kernel_size=7)
    assert second_recipe.read_bytes() == pairs.recipe_path.read_bytes()
    status, _, stderr = run_cli("compile", pairs.recipe_path, "--out", tmp_path / "bench")
    assert status == 2 and "--source" in stderr
    assert run_cli("compile", pairs.recipe_path, "--source", "demo", "--count", 1, "--out", tmp_path / "bench")[0] == 0
    assert dualvnn.check(tmp_path / "bench").passed


def test_fit_does_not_overwrite_existing_file_or_symlink(pairs, run_cli, tmp_path):
    pairs.add_blurred_pairs(1).recipe_path.write_text("unmanaged")
    (tmp_path / "link.toml").symlink_to(tmp_path / "elsewhere")
    for recipe_path in (pairs.recipe_path, tmp_path / "link.toml"):
        status, _, stderr = run_cli("fit", pairs.clean, pairs.degraded, "--out", recipe_path)
        assert status == 2 and "does not overwrite" in stderr
    assert pairs.recipe_path.read_text() == "unmanaged" and not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("corrupt_pairs", "flags", "message"),
    [
        (lambda directory: shutil.rmtree(directory), [], "No such file"),
        (lambda directory: (directory / "0.png").unlink(), [], "contains no images"),
        (lambda directory: (directory / "0.png").rename(directory / "0_blur.png"), [], "has a matching name"),
        (lambda directory: shutil.copy(directory / "0.png", directory / "0.jpg"), [], "would pair with the same image"),
        (
            lambda directory: (directory / "0.png").write_bytes((directory / "0.png").read_bytes()[:200]),
            [],
            "cannot read the image",
        ),
        (lambda directory: save_image(directory / "0.png", generate_image()), [], "is 20x24, but"),
        (lambda directory: shutil.copy(directory / "../clean/0.png", directory), [], "exact copies"),
        (lambda directory: (shutil.rmtree(directory), directory.touch()), [], "two directories, or two images"),
        (Path, ["--share", "95"], "such as 0.95"),
        (Path, ["--share", "nan"], "such as 0.95"),
        (Path, ["--outliers", "1"], "--outliers 1"),
        (Path, ["--kernel-size", "4"], "odd size"),
        (Path, ["--padding", "reflekt"], "Did you mean 'reflect'?"),
        (Path, ["--image-shape", "32x32"], "such as 3x32x32"),
        (Path, ["--out", "camera.txt"], "a .toml file"),
        (Path, ["--out", "clean/0.png/camera.toml"], "cannot write"),
    ],
)
def test_fit_rejects_invalid_input(pairs, run_cli, monkeypatch, tmp_path, corrupt_pairs, flags, message):
    monkeypatch.chdir(tmp_path)
    corrupt_pairs(pairs.add_blurred_pairs(1).degraded)
    status, stdout, stderr = run_cli("fit", "clean", "degraded", "--out", pairs.recipe_path, *flags)
    assert (status, stdout) == (2, "") and message in stderr and not pairs.recipe_path.exists()
