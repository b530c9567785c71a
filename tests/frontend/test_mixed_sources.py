"""Source benchmarks with several input shapes, with unequal radii, or with parameters in place of pixels."""

import numpy as np
import pytest

import dualvnn
from classifiers import (
    GroundTruthFormat,
    build_classifier,
    compute_clipped_box,
    generate_images,
    make_logits_function,
    render_robustness_spec,
    save_model,
    write_source_benchmark,
)
from dualvnn import InputError

NETWORKS = {
    "flat": ("1,120", GroundTruthFormat(shape=(1, 10, 12))),
    "flat_colour": ("1,360", GroundTruthFormat()),
    "nchw": ("1,3,10,12", GroundTruthFormat()),
    "nhwc": ("1,10,12,3", GroundTruthFormat(layout="hwc")),
}


def write_mixed_benchmark(directory, names):
    for name in names:
        dims, input_format = NETWORKS[name]
        (image,) = generate_images(input_format.shape, 1)
        model = build_classifier(dims, size=image.size)
        label = make_logits_function(model)(input_format.to_input_tensor(image)).argmax()
        save_model(model, directory / f"{name}.onnx")
        (directory / f"{name}.vnnlib").write_text(
            render_robustness_spec(*compute_clipped_box(image, input_format), label)
        )
    (directory / "instances.csv").write_text("".join(f"{name}.onnx,{name}.vnnlib,30\n" for name in names))
    return directory


def load_images(benchmark):
    return [np.load(benchmark.directory / image.file.path) for image in benchmark.manifest.images.values()]


@pytest.mark.parametrize(
    ("names", "image_shape"),
    [(["flat", "nchw", "nhwc"], "1x10x12"), (["nchw", "flat"], "1x10x12"), (["nhwc", "flat_colour"], "3x10x12")],
)
def test_image_shape_applies_only_to_networks_that_need_it(tmp_path, names, image_shape):
    source = write_mixed_benchmark(tmp_path / "b", names)
    benchmark = dualvnn.compile(source, tmp_path / "out", image_shape=image_shape, layout="chw")
    for name, actual in zip(names, load_images(benchmark), strict=True):
        np.testing.assert_allclose(actual, generate_images(NETWORKS[name][1].shape, 1)[0])


@pytest.mark.parametrize(
    ("names", "options", "expected_file"),
    [
        (["nchw", "flat"], {}, "flat"),
        (["flat", "nchw"], {"image_shape": "3x10x12", "layout": "chw"}, "flat"),
        (["flat", "flat_colour"], {"image_shape": "1x10x12", "layout": "chw"}, "flat_colour"),
        (["nchw"], {"image_shape": "1x10x12", "layout": "chw"}, "nchw"),
        (["flat", "nchw"], {"image_shape": "1x10x12", "layout": "chw", "normalise": "imagenet"}, "flat"),
        (["nchw", "flat"], {"image_shape": "1x10x12", "layout": "chw", "also": "cast:0.1"}, "flat"),
    ],
)
def test_error_names_its_network_file(tmp_path, names, options, expected_file):
    with pytest.raises(InputError, match=rf"\b{expected_file}\.onnx: "):
        dualvnn.compile(write_mixed_benchmark(tmp_path / "b", names), tmp_path / "out", **options)


@pytest.mark.parametrize("options", [{"normalise": "none"}, {"raw": True}], ids=str)
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_box_with_unequal_radii_gives_its_midpoint(tmp_path, options, is_symmetric):
    center, model = np.round(generate_images(count=1).ravel() * 200 + 25) / 255, build_classifier()
    radii = np.random.default_rng(0).uniform(0.001, 0.05, (2, center.size))
    lower, upper = center - radii[0], center + radii[0 if is_symmetric else 1]
    spec = render_robustness_spec(lower, upper, make_logits_function(model)((lower + upper) / 2).argmax())
    benchmark = dualvnn.compile(write_source_benchmark(tmp_path / "b", model, [spec]), tmp_path / "out", **options)
    np.testing.assert_allclose(load_images(benchmark)[0].ravel(), (lower + upper) / 2, atol=1e-7)
    assert "1 image: taken as the midpoint of its box" in benchmark.summary()


@pytest.mark.parametrize(
    ("dims", "center", "options"),
    [
        ("1,16", np.eye(16)[15], {}),
        ("1,16", np.eye(16)[15], {"image_shape": "1x4x4", "layout": "chw"}),
        ("1,16", np.eye(16)[0], {"image_shape": "1x4x4", "layout": "chw", "raw": True}),
        ("1,1,4,4", np.eye(4).ravel(), {"normalise": "none"}),
        ("1,49", np.eye(49)[24], {"image_shape": "1x7x7", "layout": "chw"}),
        ("1,64", np.ones(64), {}),
    ],
)
def test_box_of_parameters_is_rejected(tmp_path, dims, center, options):
    spec = render_robustness_spec(center - 0.01, center + 0.01, 0)
    source = write_source_benchmark(tmp_path / "b", build_classifier(dims, size=center.size), [spec])
    with pytest.raises(InputError, match=r"spec0\.vnnlib.*net\.onnx takes parameters, not pixels") as error:
        dualvnn.compile(source, tmp_path / "out", kernel_size=3, **options)
    assert "--image-shape" not in str(error.value)


def test_small_flat_image_is_not_taken_for_parameters(tmp_path):
    center, model = np.arange(16) * 15 / 255, build_classifier("1,16", size=16)
    spec = render_robustness_spec(center - 0.01, center + 0.01, make_logits_function(model)(center).argmax())
    source = write_source_benchmark(tmp_path / "b", model, [spec])
    benchmark = dualvnn.compile(source, tmp_path / "out", kernel_size=3, image_shape="1x4x4", layout="chw")
    np.testing.assert_allclose(load_images(benchmark)[0].ravel(), center)
