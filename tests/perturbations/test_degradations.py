"""Tests of --also and --clip against Pillow, SciPy and the equations in docs/degradations.md."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import scipy.interpolate
import scipy.ndimage
from PIL import Image, ImageEnhance

import dualvnn
from dualvnn.graphs import encodings
from dualvnn.perturbations import degradations
from dualvnn.reference.model import ReferenceModelLoader
from independent_reference import (
    ASYMMETRIC_KERNEL,
    SCIPY_PADDING_MODES,
    ExpectedImage,
    compute_covering_box,
    make_entry_variables,
    make_identity_kernel,
    read_box,
    read_directory_contents,
    read_instance_paths,
    read_operator_types,
    run_network,
)
from networks import build_conv_network, build_dense_network, save_image

SHAPE = (3, 9, 11)
ALL_DEGRADATIONS = ["brightness:0.1", "contrast:0.2", "cast:0.15", "haze:0.3", "bias:0.25", "shift:0.5", "jpeg:30"]
MEAN, STD = (100, 110, 130), (50, 60, 75)
FORMATS = {
    "rgb": {"mean": MEAN, "std": STD, "pixel_max": 255},
    "bgr-hwc": {"mean": (0.4, 0.5, 0.45), "std": (0.2, 0.3, 0.25), "channels": "bgr", "layout": "hwc"},
    "grey": {"mean": (0.1,), "std": (0.3,)},
}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("shake.npy", ASYMMETRIC_KERNEL)


def compile_benchmark(format_name="rgb", output_directory="out", **options):
    """Compile one image in the format `FORMATS[format_name]`, and return its ExpectedImage and the benchmark."""
    shape = (1, *SHAPE[1:]) if format_name == "grey" else SHAPE
    image = ExpectedImage(save_image("p.png", shape), **FORMATS[format_name], raw=options.get("raw", False))
    build_dense_network((*shape[1:], shape[0]) if image.layout == "hwc" else shape).save_model("net.onnx")
    defaults = {"images": "p.png", "kernel": "none", "noise": 0} | FORMATS[format_name]
    return image, dualvnn.compile("net.onnx", output_directory, **defaults | options)


def assert_input_maps_to(benchmark, s, expected, tolerance=1e-5):
    """Assert that `s` is in the input box, and that the graph and the reference model both map it to `expected`."""
    ((graph, spec),) = read_instance_paths(benchmark.directory)
    lower, upper = read_box(spec)
    assert (lower <= s).all() and (s <= upper).all()
    np.testing.assert_allclose(run_network(graph, s), run_network("net.onnx", expected), rtol=0, atol=10 * tolerance)
    model = ReferenceModelLoader(benchmark.directory, benchmark.manifest)(benchmark.instances[0])
    np.testing.assert_allclose(model.compute_source_input(np.array(s)), expected, rtol=0, atol=tolerance)


def apply_pillow_transform(pixel_values, transform):
    """Return the 8-bit `pixel_values`, shape [C, H, W], after `transform`, a function of a Pillow image."""
    image = Image.fromarray(pixel_values[0] if len(pixel_values) == 1 else pixel_values.transpose(1, 2, 0))
    return np.atleast_3d(transform(image)).transpose(2, 0, 1).astype(float)


def round_trip_pillow_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return Image.open(file)


def compute_degradation_example(name, pixel_values, padding="edge"):
    """Return variable values for the degradation `name` and the expected RGB pixel values, from 0 to 255.

    The variable values are within the bounds that ALL_DEGRADATIONS sets.
    """
    image = pixel_values.astype(float)
    match name:
        case "brightness":
            return [-0.07], image - 0.07 * 255
        case "contrast":
            grey = apply_pillow_transform(pixel_values, lambda pillow_image: pillow_image.convert("F")).mean()
            return [0.15], grey + 1.15 * (image - grey)
        case "cast":
            return [0.1, -0.05, 0.02], np.stack([1.1 * image[0], 0.95 * image[1], 1.02 * image[2]])
        case "haze":
            return [0.25], 0.75 * image + 0.25 * 255
        case "bias":
            field = w = np.random.RandomState(3).uniform(-0.25, 0.25, (3, 3))
            for side in image.shape[1:]:
                field = scipy.interpolate.BPoly(field[:, None], [0, side - 1])(np.arange(side)).T
            return list(w.ravel()), image * (1 + field)
        case "shift":  # 0.3 down and 0.4 to the left
            mode = SCIPY_PADDING_MODES[padding].replace("constant", "grid-constant")
            return [0, 0, 0, 0.28, 0, 0.12, 0.18, 0], scipy.ndimage.shift(image, (0, 0.3, -0.4), order=1, mode=mode)
        case "jpeg":
            return [0.75], 0.25 * image + 0.75 * apply_pillow_transform(pixel_values, round_trip_pillow_jpeg)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("also", ALL_DEGRADATIONS)
def test_degradation_matches_independent_implementation(format_name, also):
    if (format_name, also) == ("grey", "cast:0.15"):
        with pytest.raises(dualvnn.InputError, match="images are grey"):
            compile_benchmark(format_name, also=also)
        return
    image, benchmark = compile_benchmark(format_name, also=also)
    w, pixel_values = compute_degradation_example(also.partition(":")[0], image.pixel_values)
    assert_input_maps_to(benchmark, w, replace(image, pixel_values=pixel_values).to_input_tensor())
    assert benchmark.instances[0].perturbation.type == "universal" and dualvnn.check("out").problems == []


def test_contrast_matches_pillow_within_rounding_error():
    image, benchmark = compile_benchmark(also="contrast:0.5")
    pixel_values = apply_pillow_transform(image.pixel_values, lambda image: ImageEnhance.Contrast(image).enhance(0.6))
    assert_input_maps_to(
        benchmark, [-0.4], replace(image, pixel_values=pixel_values).to_input_tensor(), tolerance=1.3 / min(STD)
    )


@pytest.mark.parametrize("padding", ["reflect", "zero"])
def test_shift_uses_padding_mode(padding):
    image, benchmark = compile_benchmark(also="shift:0.4", padding=padding)
    w, pixel_values = compute_degradation_example("shift", image.pixel_values, padding)
    assert_input_maps_to(benchmark, w, replace(image, pixel_values=pixel_values).to_input_tensor())


@pytest.mark.parametrize(
    ("encoding", "clip"), [("dense", False), ("split", False), ("fused", False), ("dense", True), ("auto", True)]
)
@pytest.mark.parametrize("format_name", ["rgb", "bgr-hwc"])
def test_degradations_are_additive_and_ordered_between_kernel_and_noise(format_name, encoding, clip):
    image, benchmark = compile_benchmark(
        format_name, also=ALL_DEGRADATIONS[::-1], kernel="shake.npy", noise=0.1, encoding=encoding, clip=clip
    )
    kernel = ASYMMETRIC_KERNEL - make_identity_kernel(ASYMMETRIC_KERNEL.shape)
    variables = benchmark.instances[0].variables
    examples = [compute_degradation_example(also.partition(":")[0], image.pixel_values) for also in ALL_DEGRADATIONS]
    noise = np.random.RandomState(0).uniform(-1, 1, image.pixel_values.size) * image.compute_noise_bound(0.1)
    s = np.concatenate([kernel[kernel != 0], *(w for w, _ in examples), np.zeros(variables.padding), noise])
    expected = image.to_input_tensor(ASYMMETRIC_KERNEL) + noise
    expected += sum(
        replace(image, pixel_values=pixel_values).to_input_tensor() - image.to_input_tensor()
        for _, pixel_values in examples
    )
    clipped = expected.clip(
        *(replace(image, pixel_values=np.full(SHAPE, level)).to_input_tensor() for level in (0, 255))
    )
    assert (clipped > expected).any() and (clipped < expected).any()
    assert_input_maps_to(benchmark, s, clipped if clip else expected)

    q = len(make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL])))
    upper = [0.1, 0.2, *[0.15] * 3, 0.3, *[0.25] * 9, 0.25, 0.5, 0.25, 0.5, 0.5, 0.25, 0.5, 0.25, 1]
    lower = [-0.1, -0.2, *[-0.15] * 3, 0, *[-0.25] * 9, *[0] * 9]
    np.testing.assert_allclose(read_box(read_instance_paths("out")[0][1])[:, q : q + 24], [lower, upper], rtol=2e-7)
    assert (variables.kernel, variables.degradations) == (q, 24) and dualvnn.check("out").problems == []


def test_raw_degradations_apply_to_input_tensor():
    image, benchmark = compile_benchmark(also="brightness:2+cast:0.5", raw=True)
    gains = image.flatten_image(np.reshape([1.5, 1, 0.75], (3, 1, 1)))
    assert_input_maps_to(benchmark, [1.5, 0.5, 0, -0.25], image.to_input_tensor() * gains + 1.5)
    assert "2 in stored units" in benchmark.summary()


def test_degradations_determine_instance_names_summary_and_graph_sharing():
    grids = [{"also": "haze:0.1"}, {"also": "haze:0.2"}, {"also": "haze:0.2", "clip": True}, {"also": "contrast:0.2"}]
    grids += [{"also": "jpeg:30"}, {"also": "jpeg:31"}, {"also": "haze:0.1", "noise": 0.1}]
    grids += [{"also": "haze:0.1", "kernel": "box", "family": "restricted"}, {"also": "Haze : 1/10, bias:0"}]
    _, benchmark = compile_benchmark(grid=grids)
    assert [instance.name[len("net_p_") : -11] for instance in benchmark.instances] == [
        *("universal_haze0.1", "universal_haze0.2", "universal_haze0.2_clip", "universal_contrast0.2"),
        *("universal_jpeg30", "universal_jpeg31", "dual_n0.1_haze0.1", "restricted_box_k5_t1_haze0.1"),
    ]
    graphs = [instance.onnx.path for instance in benchmark.instances]
    assert graphs[0] == graphs[1] and len(set(graphs)) == 7
    assert "1 x universal: up to 20% of white haze; all clipped to the pixel range." in benchmark.summary()
    assert dualvnn.check("out").problems == []


def test_longest_instance_name_is_within_filename_limit():
    save_image(f"{'p' * 60}.png", SHAPE)
    network, amount = build_dense_network(SHAPE).save_model(f"{'n' * 60}.onnx"), 1.23e-5
    np.save(f"{'k' * 60}.npy", ASYMMETRIC_KERNEL)
    options = {"kernel": f"{'k' * 60}.npy", "keep_brightness": True, "padding": "reflect", "clip": True}
    options |= {"strength": amount, "radius": amount, "noise": amount, "coverage": 0.0123, "normalise": "none"}
    grid = [{"also": ALL_DEGRADATIONS}, {"also": f"brightness:{amount},contrast:0.25"}]
    assert len(dualvnn.compile(network, "out", images=f"{'p' * 60}.png", grid=grid, **options).instances) == 2


def test_instance_names_are_unchanged_without_degradations_or_clipping():
    stored_benchmark = Path(__file__).parents[1] / "data" / "benchmark_format_1"
    expected = json.loads((stored_benchmark / "manifest.json").read_text())["instances"]
    save_image("p.png", (1, 4, 4))
    (network,) = stored_benchmark.glob("source/*.onnx")
    Path("net.onnx").write_bytes(network.read_bytes())
    grid = [{"kernel": "none", "clip": True}, {"kernel": "motion:45", "kernel_size": 3, "also": "haze:0"}]
    actual = dualvnn.compile("net.onnx", "out", images="p.png", normalise="half", noise=0.1, grid=grid).instances
    assert [(instance.name, instance.vnnlib.sha256) for instance in actual] == [
        (instance["name"], instance["vnnlib"]["sha256"]) for instance in expected
    ]


def test_also_and_clip_flags_override_every_recipe_grid(small_benchmark, run_cli):
    Path("r.toml").write_text(
        f'source = "net.onnx"\nimages = "{small_benchmark.images.name}/p0.png"\nnormalise = "none"\nnoise = 0\n'
        '[[grid]]\nkernel = "box"\nalso = ["bias:0.1", "jpeg:50"]\n[[grid]]\nkernel = "sharpen"\n'
    )
    set_names = []
    for flags in ([], ["--also", "haze:0.2", "--also", "brightness:8/255", "--clip"]):
        assert run_cli("compile", "r.toml", "--out", "out", *flags)[0] == 0
        set_names += [spec.name[len("net_p0_universal_") : -18] for _, spec in read_instance_paths("out")]
    assert set_names == [
        *("box_k5_t1_bias0.1_jpeg50", "sharpen_k5_t1"),
        *("box_k5_t1_brightness0.0314_haze0.2_clip", "sharpen_k5_t1_brightness0.0314_haze0.2_clip"),
    ]
    assert not list(Path("out/source").glob("*jpeg*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"also": "brightnes:0.1"}, "Did you mean 'brightness'"),
        ({"also": ""}, "Choose from: brightness"),
        ({"also": 3}, "cannot use --also 3"),
        ({"also": "brightness:20"}, "write brightness:20/255"),
        ({"also": ["haze:0.1", "haze:0.2"]}, "Keep one"),
        ({"also": "haze:0"}, "nothing is left to perturb"),
        ({"also": "haze:0.1", "raw": True}, "no pixel range"),
        ({"also": "jpeg:50", "raw": True}, "no pixel range"),
        ({"noise": 0.1, "clip": True, "raw": True}, "--clip needs a pixel range"),
        ({"grid": [{"kernel": "box", "clip": True}], "encoding": "fused"}, "--encoding auto"),
        *(
            ({"also": text}, "Write it as")
            for text in ("haze", "haze:-0.1", "haze:nan", "haze:0,1", "shift:1.5", "jpeg:0", "jpeg:7.5", "jpeg:101")
        ),
    ],
    ids=str,
)
def test_compile_rejects_invalid_degradation_options(options, message):
    with pytest.raises(dualvnn.InputError, match=message):
        compile_benchmark(**options)
    assert not Path("out").exists()


def test_different_jpeg_codec_changes_graph_name_and_passes_check(monkeypatch):
    _, local_benchmark = compile_benchmark(output_directory="local", also="jpeg:30")
    round_trip_jpeg = degradations._round_trip_jpeg
    with monkeypatch.context() as other_build:
        other_build.setattr(
            degradations, "_round_trip_jpeg", lambda pixels, quality: round_trip_jpeg(pixels, quality + 5)
        )
        _, other_benchmark = compile_benchmark(also="jpeg:30")
    assert local_benchmark.instances[0].onnx.path != other_benchmark.instances[0].onnx.path
    assert dualvnn.check("out").problems == []
    Path("out", other_benchmark.instances[0].jpeg.path).write_bytes(
        read_directory_contents(Path("local"))[local_benchmark.instances[0].jpeg.path]
    )
    assert "has changed" in dualvnn.check("out").summary() and "differ from" in dualvnn.check("out").summary()


@pytest.mark.parametrize("name", [also.partition(":")[0] for also in ALL_DEGRADATIONS[:-1]])
def test_check_detects_incorrect_generator_with_small_bounds(monkeypatch, name):
    definition = degradations._DEFINITIONS[name]
    wrong_definition = replace(
        definition, compute_generators=lambda source, amount: 0.99 * definition.compute_generators(source, amount)
    )
    monkeypatch.setitem(degradations._DEFINITIONS, name, wrong_definition)
    compile_benchmark(also=f"{name}:1e-6")
    assert "at large degradations" in dualvnn.check("out").summary()


def test_check_detects_incorrect_degradation_bound(monkeypatch):
    monkeypatch.setitem(
        degradations._DEFINITIONS,
        "haze",
        replace(degradations._DEFINITIONS["haze"], compute_bounds=lambda a: [(-a, a)]),
    )
    compile_benchmark(also="haze:0.1")
    assert "lower bound of input 0" in dualvnn.check("out").summary()


@pytest.mark.parametrize("bound_offsets", [[[9], [0]], [[0], [9]]])
def test_check_detects_incorrect_clip_bound_outside_input_box(monkeypatch, bound_offsets):
    add_clipping = encodings._add_clipping
    monkeypatch.setattr(
        encodings,
        "_add_clipping",
        lambda prefix, x, clip_bounds: add_clipping(prefix, x, clip_bounds + [[-1], [1]] * np.array(bound_offsets)),
    )
    compile_benchmark(also="haze:1e-6", clip=True)
    assert "differs from SciPy's" in dualvnn.check("out").summary()


@pytest.mark.parametrize(
    ("old", "new", "expected_problem"),
    [
        ('"amount": 30.0', '"amount": 0.5', "jpeg:0.5 is out of range"),
        ('"name": "haze"', '"name": "jpeg"', "jpeg:0.1 is out of range"),
        ('"name": "haze"', '"name": "bias"', "the spec has 2 inputs"),
        ('"name": "jpeg"', '"name": "brightness"', "the jpeg file must be present"),
        ('"jpeg": {', '"other": {', "the jpeg file must be present"),
        ('"degradations": 2', '"degradations": 3', "the spec has 2 inputs"),
        ('"clip": true', '"clip": false', "its image differs from SciPy's"),
        ('"raw": false', '"raw": true', "--raw has no pixel range"),
    ],
)
def test_check_rejects_modified_manifest(old, new, expected_problem):
    compile_benchmark(also="haze:0.1+jpeg:30", clip=True)
    manifest = Path("out/manifest.json")
    manifest.write_text(manifest.read_text().replace(old, new))
    assert expected_problem in "\n".join(dualvnn.check("out").problems)


def test_clipping_graph_is_sequential_without_relu_after_reshape():
    save_image("p.png", SHAPE)
    dualvnn.compile(
        build_conv_network(SHAPE).save_model("net.onnx"),
        "out",
        images="p.png",
        normalise="imagenet",
        noise=0,
        clip=True,
    )
    ((graph, _),) = read_instance_paths("out")
    assert (
        " ".join(read_operator_types(graph)[:11])
        == "Gemm Reshape Conv Flatten Add Relu Reshape Conv Flatten Add Reshape"
    )
    nodes = onnx.load(graph).graph.node
    assert [node.input[0] for node in nodes[1:]] == [node.output[0] for node in nodes[:-1]]
