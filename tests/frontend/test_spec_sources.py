"""Tests of recovering images from VNN-COMP specs, for their own network or converted for another."""

import numpy as np
import pytest

import dualvnn
from classifiers import (
    CLASS_COUNT,
    FULL_BOX,
    IMAGENET,
    GroundTruthFormat,
    assert_benchmark_correct,
    build_classifier,
    compute_clipped_box,
    generate_images,
    make_logits_function,
    render_robustness_spec,
    save_model,
    write_robustness_benchmark,
    write_source_benchmark,
)
from dualvnn import InputError
from dualvnn.normalisations import NORMALISATIONS

IMAGES, DEFAULT_FORMAT, MODEL = generate_images(), GroundTruthFormat(), build_classifier()
compute_logits = make_logits_function(MODEL)
NHWC_MODEL = build_classifier("1,10,12,3", seed=1)
UNKNOWN_FORMAT = GroundTruthFormat(mean=(0.3, 0.4, 0.6), std=(0.21, 0.33, 0.27))


def compile_source(source, **options):
    return dualvnn.compile(source, source.parent / "out", **FULL_BOX | options)


def predict_label(image):
    return compute_logits(DEFAULT_FORMAT.to_input_tensor(image)).argmax()


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_known_normalisation_is_inferred(tmp_path, name):
    expected_format = GroundTruthFormat(mean=NORMALISATIONS[name][0], std=NORMALISATIONS[name][1])
    benchmark = compile_source(write_robustness_benchmark(tmp_path / "b", MODEL, expected_format, IMAGES))
    assert_benchmark_correct(benchmark.directory, compute_logits, expected_format, IMAGES)


def zero_blue_channel(images):
    return images * np.reshape([1, 1, 0], (3, 1, 1))


@pytest.mark.parametrize(
    ("expected_format", "images", "eps"),
    [
        (GroundTruthFormat(pixel_max=255), IMAGES, 3 / 255),
        (DEFAULT_FORMAT, IMAGES, 0),
        (DEFAULT_FORMAT, IMAGES, 0.3),
        (DEFAULT_FORMAT, IMAGES, 1e-5),
        (DEFAULT_FORMAT, zero_blue_channel(IMAGES), 2 / 255),
    ],
    ids=["0..255", "no width", "wide", "narrow", "one channel clipped"],
)
def test_image_is_recovered_from_clipped_box(tmp_path, expected_format, images, eps):
    benchmark = compile_source(write_robustness_benchmark(tmp_path / "b", MODEL, expected_format, images, eps))
    assert_benchmark_correct(benchmark.directory, compute_logits, expected_format, images)


def test_binary_image_is_recovered_when_every_pixel_is_clipped(tmp_path):
    source = write_robustness_benchmark(tmp_path / "b", MODEL, DEFAULT_FORMAT, np.round(IMAGES), 2 / 255)
    assert_benchmark_correct(
        compile_source(source, normalise="none").directory, compute_logits, DEFAULT_FORMAT, np.round(IMAGES)
    )


def test_image_is_recovered_from_unclipped_or_sparse_box(tmp_path):
    perturbed_mask = np.arange(360) % 50 == 0
    boxes = [DEFAULT_FORMAT.to_input_tensor(IMAGES[0]) + np.array([[-0.02], [0.02]])]
    boxes.append(
        np.where(
            perturbed_mask, compute_clipped_box(IMAGES[1], DEFAULT_FORMAT), DEFAULT_FORMAT.to_input_tensor(IMAGES[1])
        )
    )
    specs = [render_robustness_spec(*box, predict_label(image)) for box, image in zip(boxes, IMAGES, strict=True)]
    assert_benchmark_correct(
        compile_source(write_source_benchmark(tmp_path / "b", MODEL, specs)).directory,
        compute_logits,
        DEFAULT_FORMAT,
        IMAGES,
    )


@pytest.mark.parametrize("spec_options", [{"shape": (1, 3, 10, 12)}, {"target": 0}, {"target": 3}], ids=str)
def test_compile_accepts_vnnlib_2_and_targeted_specs(tmp_path, spec_options):
    benchmark = compile_source(
        write_robustness_benchmark(tmp_path / "b", MODEL, DEFAULT_FORMAT, IMAGES, **spec_options)
    )
    assert_benchmark_correct(benchmark.directory, compute_logits, DEFAULT_FORMAT, IMAGES)


@pytest.mark.parametrize("images", [IMAGES, IMAGES * 0.9137], ids=["8-bit", "off the grid"])
def test_duplicate_images_are_skipped(tmp_path, images):
    specs = [
        render_robustness_spec(*compute_clipped_box(image, DEFAULT_FORMAT, eps), predict_label(image))
        for eps in (0.01, 0.03)
        for image in images
    ]
    benchmark = compile_source(write_source_benchmark(tmp_path / "b", MODEL, specs), normalise="none")
    assert benchmark.manifest.skipped == {"repeated": 2}
    assert_benchmark_correct(benchmark.directory, compute_logits, DEFAULT_FORMAT, images)


def test_unknown_normalisation_requires_mean_and_std(tmp_path):
    source = write_robustness_benchmark(tmp_path / "b", MODEL, UNKNOWN_FORMAT, IMAGES)
    with pytest.raises(InputError, match=r"cannot determine how images are normalised.*\n.*--mean and --std"):
        compile_source(source)
    with pytest.raises(InputError, match="normalisation is wrong"):
        compile_source(source, normalise="none")
    assert_benchmark_correct(
        compile_source(source, mean=UNKNOWN_FORMAT.mean, std=UNKNOWN_FORMAT.std).directory,
        compute_logits,
        UNKNOWN_FORMAT,
        IMAGES,
    )


def test_normalisation_inconsistent_with_specs_is_rejected(tmp_path):
    with pytest.raises(InputError, match="it is one under --normalise imagenet"):
        compile_source(
            write_robustness_benchmark(tmp_path / "b", MODEL, GroundTruthFormat(**IMAGENET), IMAGES),
            normalise="cifar10",
        )


def test_small_integers_are_not_inferred_as_dark_8_bit_image(tmp_path):
    with pytest.raises(InputError, match="--pixel-max"):
        compile_source(
            write_robustness_benchmark(
                tmp_path / "b", MODEL, GroundTruthFormat(pixel_max=16), np.round(IMAGES * 16) / 16, 1 / 16
            )
        )


def test_values_inconsistent_with_declared_layout_are_rejected(tmp_path):
    source = write_robustness_benchmark(tmp_path / "b", MODEL, GroundTruthFormat(layout="hwc"), IMAGES)
    with pytest.raises(InputError, match="only in layout hwc"):
        compile_source(source)
    assert_benchmark_correct(
        compile_source(source, image_shape="3x10x12", layout="hwc").directory,
        compute_logits,
        GroundTruthFormat(layout="hwc"),
        IMAGES,
    )


X = DEFAULT_FORMAT.to_input_tensor(IMAGES[0])
PATCH_MASK = np.arange(360) < 9
NON_IMAGE_BOXES = {
    "a free patch": (np.where(PATCH_MASK, 0, X), np.where(PATCH_MASK, 1, X)),
    "brightening": (X, np.where(X >= 235 / 255, 1, X)),
    "sensor values": (X * 900 - 300, X * 900 - 299),
}


@pytest.mark.parametrize("name", NON_IMAGE_BOXES)
def test_non_image_box_is_rejected_with_spec_filename(tmp_path, name):
    source = write_source_benchmark(
        tmp_path / "b", MODEL, [render_robustness_spec(*NON_IMAGE_BOXES[name], predict_label(IMAGES[0]))]
    )
    with pytest.raises(InputError, match=r"spec0\.vnnlib is not a box around an image"):
        compile_source(source, normalise="none")
    with pytest.raises(InputError, match=r"spec0\.vnnlib"):
        compile_source(source)
    with pytest.raises(InputError, match=r"spec0\.vnnlib"):
        compile_source(source, raw=name != "sensor values")  # As raw tensor values, these form a valid box.


def test_raw_mode_recovers_image_with_unknown_normalisation(tmp_path):
    benchmark = compile_source(write_robustness_benchmark(tmp_path / "b", MODEL, UNKNOWN_FORMAT, IMAGES), raw=True)
    actual = [np.load(benchmark.directory / image.file.path).ravel() for image in benchmark.manifest.images.values()]
    np.testing.assert_allclose(actual, [UNKNOWN_FORMAT.to_input_tensor(image) for image in IMAGES], atol=1e-6)


@pytest.mark.parametrize(
    "invalid_spec",
    [render_robustness_spec(*NON_IMAGE_BOXES["a free patch"], 0), "(assert (or"],
    ids=["patch", "truncated"],
)
def test_invalid_spec_error_has_filename_and_valid_hint(tmp_path, invalid_spec):
    valid_spec = render_robustness_spec(*compute_clipped_box(IMAGES[0], DEFAULT_FORMAT), predict_label(IMAGES[0]))
    source = write_source_benchmark(tmp_path / "b", MODEL, [valid_spec, invalid_spec])
    with pytest.raises(InputError, match=r"spec1\.vnnlib.*\n.*chosen_instances\.csv"):
        compile_source(source)
    (source / "chosen_instances.csv").write_text((source / "instances.csv").read_text().splitlines()[0])
    assert_benchmark_correct(
        compile_source(source / "chosen_instances.csv").directory, compute_logits, DEFAULT_FORMAT, IMAGES[:1]
    )


def test_whc_layout_compiles_without_layout_warning(tmp_path, caplog):
    expected_format = GroundTruthFormat(layout="whc")
    source = write_robustness_benchmark(tmp_path / "b", build_classifier("1,360"), expected_format, IMAGES)
    assert_benchmark_correct(
        compile_source(source, image_shape="3x10x12", layout="whc").directory, compute_logits, expected_format, IMAGES
    )
    assert "Check --layout" not in caplog.text


def test_input_count_mismatch_is_rejected_with_spec_filename(tmp_path):
    with pytest.raises(InputError, match=r"spec0\.vnnlib has 100 inputs"):
        compile_source(write_source_benchmark(tmp_path / "b", MODEL, [render_robustness_spec(X[:100], X[:100], 0)]))


def test_misclassified_minority_is_skipped_and_majority_is_rejected(tmp_path):
    images = generate_images(count=5)

    def write_mislabelled_benchmark(name, mislabelled_count):
        labels = [
            (predict_label(image) + (index < mislabelled_count)) % CLASS_COUNT for index, image in enumerate(images)
        ]
        specs = [
            render_robustness_spec(*compute_clipped_box(image, DEFAULT_FORMAT), label)
            for image, label in zip(images, labels, strict=True)
        ]
        return write_source_benchmark(tmp_path / name, MODEL, specs)

    benchmark = compile_source(write_mislabelled_benchmark("few", 2))
    assert benchmark.manifest.skipped == {"misclassified": 2}
    assert_benchmark_correct(benchmark.directory, compute_logits, DEFAULT_FORMAT, images[2:])
    with pytest.raises(InputError, match=r"misclassifies 3 of 5 images.*format is probably wrong"):
        compile_source(write_mislabelled_benchmark("most", 3))


def make_conversion_arguments(directory, source_model, source_format, target_format):
    """Write a benchmark in `source_format`, and return the compile arguments that convert its images for MODEL.

    The specs are labelled with MODEL's predictions under `target_format`.
    """
    write_robustness_benchmark(
        directory / "b",
        source_model,
        source_format,
        IMAGES,
        labeller=lambda image: compute_logits(target_format.to_input_tensor(image)).argmax(),
    )
    return {"source": save_model(MODEL, directory / "mine.onnx"), "images": directory / "b"}


@pytest.mark.parametrize(
    ("source_model", "source_format", "target_format", "options"),
    [
        (NHWC_MODEL, GroundTruthFormat(layout="hwc"), GroundTruthFormat(**IMAGENET), {"normalise": "imagenet"}),
        (NHWC_MODEL, GroundTruthFormat(layout="hwc", pixel_max=255), DEFAULT_FORMAT, {"normalise": "none"}),
        (
            build_classifier(seed=1),
            GroundTruthFormat(**IMAGENET),
            GroundTruthFormat(pixel_max=255),
            {"normalise": "none", "pixel_max": 255},
        ),
        (
            build_classifier(seed=1),
            UNKNOWN_FORMAT,
            UNKNOWN_FORMAT,
            {"mean": UNKNOWN_FORMAT.mean, "std": UNKNOWN_FORMAT.std},
        ),
        (
            build_classifier(seed=1),
            DEFAULT_FORMAT,
            GroundTruthFormat(bgr=True),
            {"normalise": "none", "channels": "bgr"},
        ),
        (build_classifier("1,360"), GroundTruthFormat(layout="hwc"), DEFAULT_FORMAT, {"normalise": "none"}),
        (MODEL, GroundTruthFormat(**IMAGENET), GroundTruthFormat(**IMAGENET), {}),
    ],
    ids=["layout", "from 0..255", "to 0..255", "same format", "BGR", "flat source", "same network"],
)
def test_benchmark_images_are_converted_to_target_format(tmp_path, source_model, source_format, target_format, options):
    benchmark = compile_source(
        **make_conversion_arguments(tmp_path, source_model, source_format, target_format), **options
    )
    assert_benchmark_correct(benchmark.directory, compute_logits, target_format, IMAGES)


def test_conversion_without_source_network_warns_about_layout(tmp_path, caplog):
    arguments = make_conversion_arguments(tmp_path, NHWC_MODEL, GroundTruthFormat(layout="hwc"), DEFAULT_FORMAT)
    (tmp_path / "b" / "onnx" / "net.onnx").unlink()
    assert_benchmark_correct(
        compile_source(**arguments, normalise="none").directory, compute_logits, DEFAULT_FORMAT, IMAGES
    )
    assert "read as hwc" in caplog.text


@pytest.mark.parametrize(
    ("source_model", "source_format", "options", "expected_message"),
    [
        (
            build_classifier(seed=1),
            DEFAULT_FORMAT,
            {},
            "do not show how mine normalises.*\n.*are under --normalise none;",
        ),
        (NHWC_MODEL, GroundTruthFormat(layout="hwc", **IMAGENET), {}, "are under --normalise imagenet;"),
        (build_classifier(seed=1), GroundTruthFormat(pixel_max=255), {}, "are under --normalise none --pixel-max 255;"),
        (build_classifier(seed=1), UNKNOWN_FORMAT, {}, "normalises its input.\nGive --normalise NAME"),
        (build_classifier(seed=1), UNKNOWN_FORMAT, {"normalise": "imagenet"}, "cannot determine how the image in"),
        (build_classifier("1,3,12,10"), DEFAULT_FORMAT, {"normalise": "none"}, "contains a 3x12x10 image"),
    ],
    ids=[
        "target unknown",
        "source normalisation hint",
        "source range hint",
        "both unknown",
        "source unknown",
        "shape mismatch",
    ],
)
def test_conversion_rejects_unknown_or_incompatible_format(
    tmp_path, source_model, source_format, options, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        compile_source(**make_conversion_arguments(tmp_path, source_model, source_format, DEFAULT_FORMAT), **options)


@pytest.mark.parametrize("source", [".", "recipe.toml"])
def test_compile_accepts_working_directory_as_source(tmp_path, monkeypatch, source):
    monkeypatch.chdir(directory := write_robustness_benchmark(tmp_path / "b", MODEL, DEFAULT_FORMAT, IMAGES))
    (directory / "recipe.toml").write_text('source = "."')
    assert_benchmark_correct(
        dualvnn.compile(source, tmp_path / "out", **FULL_BOX).directory, compute_logits, DEFAULT_FORMAT, IMAGES
    )
