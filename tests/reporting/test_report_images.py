"""Test the report's gallery, perturbation previews, similarity metrics and image export."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from skimage.metrics import structural_similarity

import dualvnn
from dualvnn.reporting import gallery, lpips, similarity

VALID_WITNESS, OUT_OF_RANGE_WITNESS = [0.413, 0.1], [2.513, 0]
HOME = os.environ["HOME"]


def to_greyscale(pixel_values):
    return np.asarray(PIL.Image.fromarray(pixel_values).convert("L"))


def test_gallery_matches_scipy_convolution_and_groups_by_kind(
    build_brightness_benchmark, save_result, extract_page_images
):
    benchmark = build_brightness_benchmark()
    save_result(benchmark.directory, 0, "sat", OUT_OF_RANGE_WITNESS)
    save_result(benchmark.directory, 1, "sat", VALID_WITNESS)
    save_result(benchmark.directory, 2, "sat", [0.01, 0])  # no counterexample
    report = dualvnn.report(benchmark.directory)
    assert [row.kind for row in report.rows] == ["out-of-range", "picture", None]
    assert (report.totals["verifier"].outcomes["sat"], report.totals["verifier"].real) == (2, 1)

    expected = [
        benchmark.compute_perturbed_image(1, *VALID_WITNESS),
        benchmark.compute_perturbed_image(0, *OUT_OF_RANGE_WITNESS),
    ]
    np.testing.assert_array_equal(extract_page_images(report, "The perturbed image"), expected)
    np.testing.assert_array_equal(extract_page_images(report, "The clean image"), benchmark.pixel_values[1::-1])
    red, _, blue = extract_page_images(report, "The kernel")[0].astype(int).transpose(2, 0, 1)
    assert np.argwhere(red - blue > 20).tolist() == [[0, 2], [1, 1]]
    red, _, blue = extract_page_images(report, "Their difference")[0].astype(int).transpose(2, 0, 1)
    assert (red > blue).all()
    ssim = structural_similarity(to_greyscale(benchmark.pixel_values[1]), to_greyscale(expected[0]), data_range=255)
    assert report.rows[1].ssim == pytest.approx(ssim)
    assert "LPIPS is missing" in report.page.read_text() and report.rows[1].lpips is None


def test_batched_ssim_matches_per_image_ssim(build_brightness_benchmark, save_result, monkeypatch):
    monkeypatch.setattr(similarity, "_BATCH_PIXELS", 3 * 8 * 9)
    benchmark, corners = build_brightness_benchmark(), [0.413, 0.713, 1.013, 1.513]
    for index, corner in enumerate(corners):
        save_result(benchmark.directory, 1, "sat", [corner, 0.1], name=f"verifier{index}")
    clean, perturbed = (
        to_greyscale(benchmark.pixel_values[1]),
        [to_greyscale(benchmark.compute_perturbed_image(1, corner, 0.1)) for corner in corners],
    )
    expected = [structural_similarity(clean, pixel_values, data_range=255) for pixel_values in perturbed]
    assert [row.ssim for row in dualvnn.report(benchmark.directory).rows] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("height", "window"), [(2, None), (3, 3), (4, 3), (6, 5)])
def test_ssim_window_shrinks_for_small_images(height, window):
    clean, *perturbed_images = np.random.RandomState(0).randint(0, 256, (3, height, 9)).astype("u1")
    expected = [
        window and structural_similarity(clean, perturbed, data_range=255, win_size=window)
        for perturbed in perturbed_images
    ]
    actual = similarity.compute_ssim_batch(PIL.Image.fromarray(clean), list(map(PIL.Image.fromarray, perturbed_images)))
    assert actual == pytest.approx(expected, abs=1e-12)


def test_gallery_lists_degradation_values(build_brightness_benchmark, save_result):
    directory = build_brightness_benchmark(
        kernel="motion:0", kernel_size=3, noise=0, also=["brightness:0.3", "cast:0.1"]
    ).directory
    save_result(directory, 0, "sat", [0.01, -0.02, 0.03, 0.25, 0.05, -0.0, -0.075])
    page = dualvnn.report(directory).page.read_text()
    assert "brightness <b>0.25</b>" in page and "cast <b>0.05, 0, -0.075</b>" in page


def test_page_without_results_shows_only_perturbation_previews(build_brightness_benchmark, extract_page_images):
    benchmark = build_brightness_benchmark(kernel="none", noise=["7/255", "40/255"])
    report = dualvnn.report(benchmark.directory)
    assert report.page.read_text().count("<section") == 1 and "No results yet" in report.summary()
    clean = benchmark.pixel_values[0].astype(int)
    np.testing.assert_array_equal(extract_page_images(report, "clean"), [clean, clean])
    np.testing.assert_array_equal(extract_page_images(report, "lower bound"), [clean - 7, clean - 40])
    np.testing.assert_array_equal(extract_page_images(report, "upper bound"), [clean + 7, clean + 40])
    assert set((extract_page_images(report, "random corner")[0] - clean).ravel()) == {-7, 7}
    assert report.page.read_text().count('<b class="wrong">11</b>') == 1  # only +40 exceeds the threshold


def test_tensor_without_pixel_range_is_rendered_but_not_measured_or_exported(
    small_benchmark, save_result, tmp_path, extract_page_images
):
    np.save(tmp_path / "x.npy", np.random.RandomState(0).normal(size=(3, 6, 7)))
    dualvnn.compile(
        small_benchmark.network,
        small_benchmark.output_directory,
        images=tmp_path / "x.npy",
        raw=True,
        kernel="identity",
        radius=3,
        noise=0,
    )
    save_result(small_benchmark.output_directory, 0, "sat", [0] * 12 + [-3])
    report = dualvnn.report(small_benchmark.output_directory, export="x")
    assert [(row.kind, row.real_picture, row.ssim) for row in report.rows] == [("tensor", None, None)]
    (clean,) = extract_page_images(report, "The clean image")
    assert (clean.min(), clean.max()) == (0, 255) and not report.export.files


def test_page_reports_truncated_gallery_and_preview_counts(
    build_brightness_benchmark, save_result, extract_page_images, monkeypatch
):
    directory = build_brightness_benchmark(kernel="motion:45", kernel_size=3, strength=[0.9, 1], noise=0).directory
    for index in range(6):
        save_result(directory, index, "sat", [0.3, 0, 0.3 if index % 2 else 0.1])
    monkeypatch.setattr(gallery, "MAX_SECTION_ITEMS", 2)
    monkeypatch.setattr(gallery, "MAX_PREVIEW_BYTES", 3000)
    report = dualvnn.report(directory)
    page = report.page.read_text()
    assert len(extract_page_images(report, "The kernel")) == 2 and "Showing 2 of 6" in page
    assert "sum 1.4" in page and "sum 1.6" in page  # one item for each perturbation set
    assert not np.array_equal(*extract_page_images(report, "The clean image"))
    assert len(extract_page_images(report, "clean")) == 1 and "the first 1 of 2 sets" in page


def test_compile_reads_exported_images_with_true_labels(build_brightness_benchmark, save_result, tmp_path):
    benchmark = build_brightness_benchmark()
    save_result(benchmark.directory, 0, "sat", VALID_WITNESS)
    save_result(benchmark.directory, 0, "sat", VALID_WITNESS, name="duplicate")
    save_result(benchmark.directory, 1, "sat", OUT_OF_RANGE_WITNESS)
    save_result(benchmark.directory, 2, "unsat")
    (tmp_path / "train/03").mkdir(parents=True)
    PIL.Image.new("RGB", (9, 8)).save(tmp_path / "train/03/unmanaged.png")
    for _ in range(2):
        export = dualvnn.report(benchmark.directory, export="train").export
        assert export.skip_counts == {"duplicate of another exported image": 1}
        assert (export.clipped_count, export.other_file_count) == (1, 1)
    assert sorted(export.files) == sorted((tmp_path / "train/00").iterdir())
    saved = [np.asarray(PIL.Image.open(file)) for file in export.files]
    np.testing.assert_array_equal(
        saved,
        [
            benchmark.compute_perturbed_image(0, *VALID_WITNESS),
            benchmark.compute_perturbed_image(1, *OUT_OF_RANGE_WITNESS),
        ],
    )
    (tmp_path / "train/03/unmanaged.png").unlink()
    with pytest.raises(dualvnn.InputError, match=r"misclassifies 2 of 2 images \(\S+ is class 0, predicted as 11"):
        dualvnn.compile(benchmark.network, tmp_path / "again", **benchmark.image_options | {"images": "train"})


def test_export_omits_counterexample_classified_correctly_after_clipping(
    build_brightness_benchmark, save_result, run_cli, tmp_path
):
    directory = build_brightness_benchmark(threshold=260).directory
    save_result(directory, 0, "sat", OUT_OF_RANGE_WITNESS)
    status, stdout, _ = run_cli("report", directory, "--export", "train")
    assert status == 0 and "Omitted 1 counterexample: classified correctly as an 8-bit image" in stdout
    assert not list(tmp_path.glob("train/*/*"))


@pytest.fixture
def fake_lpips(monkeypatch):
    """Replace VGG with the mean absolute pixel difference over 255, and return its mutable state.

    `call_count` counts the distance computations. Setting `load_error` makes loading raise OSError.
    """
    state = SimpleNamespace(call_count=0, load_error=None)

    def compute_distance(clean, perturbed):
        state.call_count += 1
        return abs(np.asarray(clean, float) - np.asarray(perturbed)).mean() / 255

    def load_distance_function(*_):
        if state.load_error:
            raise OSError(state.load_error)
        return compute_distance

    monkeypatch.setattr(lpips, "is_installed", lambda: True)
    monkeypatch.setitem(sys.modules, "dualvnn.reporting.vgg", SimpleNamespace(VggDistance=load_distance_function))
    return state


def test_lpips_filter_adds_counts_and_values_are_cached(
    build_brightness_benchmark, save_result, fake_lpips, extract_page_images
):
    directory = build_brightness_benchmark().directory
    for index, witness in enumerate([VALID_WITNESS, VALID_WITNESS, OUT_OF_RANGE_WITNESS]):
        save_result(directory, index, "sat", witness)
    assert not dualvnn.report(directory, lpips=False).rows[0].lpips and not fake_lpips.call_count
    first = dualvnn.report(directory)
    assert (
        len({row.lpips for row in first.rows}) == fake_lpips.call_count == 3
    )  # one witness on two images is two pairs

    report = dualvnn.report(directory, max_lpips=0.4, export="train")
    assert report.rows == first.rows and fake_lpips.call_count == 3
    counts = report.by("type")["universal"]["verifier"]
    assert (counts.outcomes["sat"], counts.within, len(extract_page_images(report, "The kernel"))) == (3, 2, 2)
    assert report.export.skip_counts == {"LPIPS above 0.4": 1} and lpips.WEIGHTS_REPOSITORY in report.page.read_text()

    (report.directory.parent / "lpips.json").write_text("{")
    assert dualvnn.report(directory).rows == first.rows and fake_lpips.call_count == 6


def test_missing_weights_omit_lpips_and_reject_max_lpips(build_brightness_benchmark, save_result, fake_lpips):
    directory, fake_lpips.load_error = build_brightness_benchmark().directory, "offline"
    save_result(directory, 0, "sat", VALID_WITNESS)
    report = dualvnn.report(directory)
    assert report.rows[0].lpips is None and "LPIPS is missing: cannot load" in report.page.read_text()
    with pytest.raises(dualvnn.InputError, match=r"offline\. Try again, or omit --max-lpips"):
        dualvnn.report(directory, max_lpips=0.4)


@pytest.mark.skipif(not lpips.is_installed(), reason="the lpips extra is not installed")
def test_lpips_matches_reference_implementation(tmp_path, monkeypatch):
    """Compare with the output of lpips 0.1.4's forward pass on the same weights, after torchvision's Resize."""
    monkeypatch.setenv("HOME", HOME)  # the Hugging Face cache is in the real home directory
    clean = np.random.RandomState(0).randint(0, 256, (8, 9, 3)).astype("u1")
    pair = map(PIL.Image.fromarray, (clean, clean // 2 + np.roll(clean, 1, axis=1) // 3))
    assert lpips.CachedLpips(tmp_path / "values", required=True)(*pair) == pytest.approx(0.305558, abs=1e-5)


@pytest.mark.skipif(not lpips.is_installed(), reason="the lpips extra is not installed")
def test_lpips_rejects_heads_with_unexpected_hash(tmp_path, monkeypatch):
    (tmp_path / "vgg.pth").write_bytes(bytes(7289))
    package = SimpleNamespace(locate_file=lambda _: tmp_path / "vgg.pth")
    monkeypatch.setattr("dualvnn.reporting.vgg.distribution", lambda _: package)
    image = PIL.Image.new("L", (8, 8))
    with pytest.raises(dualvnn.InputError, match="does not contain the heads"):
        lpips.CachedLpips(tmp_path / "values", required=True)(image, image)
