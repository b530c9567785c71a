"""Tests of inferring the input format, setting it with options, and rejecting ambiguous formats."""

from pathlib import Path

import numpy as np
import pytest

from classifiers import (
    IMAGENET,
    GroundTruthFormat,
    assert_benchmark_correct,
    build_classifier,
    build_conv_classifier,
    compile_from_images,
    generate_images,
    make_logits_function,
    save_model,
)
from dualvnn import InputError
from dualvnn.normalisations import NORMALISATIONS

GREY_SHAPE = (1, 10, 12)
TO_CHW = "i = Transpose <perm = [0, 3, 1, 2]> (x)"
NO_NORMALISATION = {"normalise": "none"}
CAFFE = {"mean": (104, 117, 123), "std": (1,), "pixel_max": 255}


def make_layout_options(shape, layout):
    return {"image_shape": shape, "layout": layout, **NO_NORMALISATION}


def build_misdeclared_classifier():
    """Return a classifier that declares a channels-first input but reshapes it to channels-last."""
    front = "v = Reshape(x, to) i = Transpose <perm = [0, 3, 1, 2]> (v)"
    return build_conv_classifier(front=front, weights={"to": np.array([1, 10, 12, 3])})


FORMAT_CASES = {
    "NHWC": (build_conv_classifier("N,10,12,3", TO_CHW), GroundTruthFormat(layout="hwc"), NO_NORMALISATION),
    "grey NHWC": (
        build_conv_classifier("1,10,12,1", TO_CHW, channels=1),
        GroundTruthFormat(GREY_SHAPE),
        NO_NORMALISATION,
    ),
    "rank 3": (build_classifier("N,10,12", size=120), GroundTruthFormat(GREY_SHAPE), NO_NORMALISATION),
    "flat": (build_classifier("1,360"), GroundTruthFormat(), make_layout_options("3x10x12", "chw")),
    "flat hwc": (build_classifier("N,360"), GroundTruthFormat(layout="hwc"), make_layout_options("3x10x12", "hwc")),
    "flat transposed": (
        build_classifier("1,120", size=120),
        GroundTruthFormat(GREY_SHAPE, "cwh"),
        make_layout_options("1x10x12", "cwh"),
    ),
    "flat in rank 4": (
        build_classifier("1,1,1,120", size=120),
        GroundTruthFormat(GREY_SHAPE),
        make_layout_options("1x10x12", "chw"),
    ),
    "flat column": (
        build_classifier("1,120,1", size=120),
        GroundTruthFormat(GREY_SHAPE),
        make_layout_options("1x10x12", "chw"),
    ),
    "transposed": (
        build_conv_classifier("1,3,12,10"),
        GroundTruthFormat(layout="cwh"),
        {"layout": "cwh", **NO_NORMALISATION},
    ),
    "flat whc": (build_classifier("N,360"), GroundTruthFormat(layout="whc"), make_layout_options("3x10x12", "whc")),
    "transposed NHWC": (
        build_conv_classifier("1,12,10,3", TO_CHW),
        GroundTruthFormat(layout="whc"),
        {"layout": "whc", **NO_NORMALISATION},
    ),
    "mislabelled": (
        build_misdeclared_classifier(),
        GroundTruthFormat(layout="hwc"),
        make_layout_options("3x10x12", "hwc"),
    ),
    "any size": (build_conv_classifier("N,3,H,W"), GroundTruthFormat(), {"image_shape": "3x10x12", **NO_NORMALISATION}),
    "any size, NHWC": (
        build_conv_classifier("N,H,W,3", TO_CHW),
        GroundTruthFormat(layout="hwc"),
        {"image_shape": "3x10x12", **NO_NORMALISATION},
    ),
    "0..255": (build_conv_classifier(), GroundTruthFormat(pixel_max=255), {"pixel_max": 255, **NO_NORMALISATION}),
    "named": (build_conv_classifier(), GroundTruthFormat(**IMAGENET), {"normalise": "imagenet"}),
    "mean and std": (build_conv_classifier(), GroundTruthFormat(**IMAGENET), IMAGENET),
    "BGR": (build_conv_classifier(), GroundTruthFormat(bgr=True, **CAFFE), {"channels": "bgr", **CAFFE}),
    "BGR, named": (
        build_conv_classifier(),
        GroundTruthFormat(mean=IMAGENET["mean"][::-1], std=IMAGENET["std"][::-1], bgr=True),
        {"channels": "bgr", "normalise": "imagenet"},
    ),
}


@pytest.mark.parametrize("name", FORMAT_CASES)
def test_compile_converts_images_to_network_input_format(tmp_path, name):
    model, expected_format, options = FORMAT_CASES[name]
    images = generate_images(expected_format.shape)
    benchmark = compile_from_images(tmp_path, save_model(model, tmp_path / "net.onnx"), images, **options)
    shape = {"any size": (1, 3, 10, 12), "any size, NHWC": (1, 10, 12, 3)}.get(name)
    assert_benchmark_correct(benchmark.directory, make_logits_function(model, shape), expected_format, images)


@pytest.mark.parametrize(
    "wrong_format",
    [
        GroundTruthFormat(layout="hwc"),
        GroundTruthFormat(layout="cwh"),
        GroundTruthFormat(bgr=True),
        GroundTruthFormat(mean=(0.01,)),
    ],
)
def test_benchmark_assertion_detects_wrong_input_format(tmp_path, wrong_format):
    model, images = build_classifier("1,360"), generate_images()
    benchmark = compile_from_images(
        tmp_path, save_model(model, tmp_path / "net.onnx"), images, **make_layout_options("3x10x12", "chw")
    )
    with pytest.raises(AssertionError):
        assert_benchmark_correct(benchmark.directory, make_logits_function(model), wrong_format, images)


@pytest.mark.parametrize(
    ("model", "options", "expected_message"),
    [
        (build_classifier("1,784", size=784), NO_NORMALISATION, "--image-shape 1x28x28 --layout chw.*MATLAB"),
        (build_classifier("1,360"), {"image_shape": "3x10x12", **NO_NORMALISATION}, "--layout"),
        (build_classifier("1,360"), {"layout": "chw", **NO_NORMALISATION}, "--image-shape"),
        (build_classifier("1,360"), make_layout_options("3x10x10", "chw"), "does not match"),
        (build_classifier("1,4,8,8", size=256), NO_NORMALISATION, "only grey and colour"),
        (build_classifier("1,3,10,3", size=90), NO_NORMALISATION, "cannot determine the image layout"),
        (build_conv_classifier("N,3,H,W"), NO_NORMALISATION, "no fixed size.*--image-shape"),
        (
            build_conv_classifier("N,C,H,W"),
            {"image_shape": "3x10x12", **NO_NORMALISATION},
            "--layout chw or --layout hwc",
        ),
        (build_conv_classifier(), make_layout_options("3x10x12", "hwc"), "implies --image-shape 3x10x12 --layout chw"),
        (build_conv_classifier(), make_layout_options("3x12x10", "chw"), "does not match"),
        (build_misdeclared_classifier(), NO_NORMALISATION, "reshapes it.*\n.*--layout hwc"),
        (build_conv_classifier(), {}, "--normalise"),
        (build_conv_classifier(), {"pixel_max": 255}, "--normalise"),
        (build_conv_classifier(), {"mean": 0.5}, "must be used together"),
        (build_conv_classifier(), {"mean": 0.5, "std": 0.5, **NO_NORMALISATION}, "not both"),
        (build_conv_classifier(), {"mean": (0.5, 0.5), "std": 0.5}, "one for each channel"),
        (build_conv_classifier(), {"mean": 120, "std": 60}, "Give --pixel-max"),
        (build_conv_classifier(), {"pixel_max": 255, **IMAGENET}, "Omit --pixel-max"),
        (build_classifier("1,10,12", size=120), {"normalise": "imagenet"}, "for colour images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compile_rejects_ambiguous_or_invalid_input_format(tmp_path, model, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        compile_from_images(tmp_path, save_model(model, tmp_path / "net.onnx"), generate_images(), **options)


def test_compile_warns_when_options_override_declared_shape(tmp_path, caplog):
    path = save_model(build_classifier(), tmp_path / "net.onnx")
    compile_from_images(tmp_path, path, generate_images(), **make_layout_options("3x10x12", "chw"))
    assert "override" not in caplog.text
    compile_from_images(tmp_path, path, generate_images(), **make_layout_options("3x10x12", "hwc"))
    assert "override" in caplog.text


def test_docs_list_every_normalisation():
    documentation = (Path(__file__).parents[2] / "docs" / "your-network.md").read_text()
    for name, parts in NORMALISATIONS.items():
        mean, std = (", ".join(f"{value:g}" for value in values) for values in parts)
        assert f"| `{name}` | {mean} | {std} |" in documentation
