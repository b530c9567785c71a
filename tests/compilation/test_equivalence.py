"""Tests that M(s) = N(X * K(z) + r) for every family, box, padding, input format and encoding."""

import numpy as np
import pytest

import dualvnn
from independent_reference import (
    ASYMMETRIC_KERNEL,
    LAYOUT_AXES,
    ExpectedImage,
    assert_instance_matches_reference,
    compute_covering_box,
    load_inference_function,
    make_entry_variables,
    make_identity_kernel,
    make_line_kernel,
    make_restricted_variables,
    read_box,
    read_instance_paths,
    read_label,
    read_operator_types,
    run_network,
    sweep_line_kernels,
)
from networks import CLASS_COUNT, IMAGE_SHAPE, NetworkBuilder, build_conv_network, build_dense_network, save_image

NORMALISATION = {"mean": (0.4, 0.5, 0.3), "std": (0.2, 0.3, 0.5)}
KERNEL_DIFFERENCE = ASYMMETRIC_KERNEL - make_identity_kernel(ASYMMETRIC_KERNEL.shape)
LOWER, UPPER = (
    np.array([[0, -0.1, 0.02], [0, -0.3, 0], [0.1, 0, 0]]),
    np.array([[0.2, 0, 0.05], [0, 0, 0], [0.1, 0, 0]]),
)
MOTION_KERNELS = sweep_line_kernels(10, 50, 5)
PERTURBATION_SETS = {
    "cover": (
        {"kernel": "shake.npy", "strength": 0.7},
        make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL], 0.7)),
    ),
    "range": ({"kernel": "motion:10-50"}, make_entry_variables(*compute_covering_box(MOTION_KERNELS))),
    "several": (
        {"kernel": "shake.npy+motion:60", "strength": 0.5},
        make_entry_variables(
            *compute_covering_box([np.pad(ASYMMETRIC_KERNEL, [(1, 1), (0, 0)]), make_line_kernel(60, 5)], 0.5)
        ),
    ),
    "paper": (
        {"kernel": "motion:10-50", "box": "paper", "strength": 0.5},
        make_entry_variables(np.zeros((5, 5)), 0.5 / 5 * np.any(MOTION_KERNELS, axis=0)),
    ),
    "radius": (
        {"kernel": "shake.npy", "radius": 0.01, "strength": 0.5},
        make_entry_variables(0.5 * KERNEL_DIFFERENCE - 0.01, 0.5 * KERNEL_DIFFERENCE + 0.01),
    ),
    "identity": (
        {"kernel": "identity", "kernel_size": 3, "radius": 0.1},
        make_entry_variables(np.full((3, 3), -0.1), np.full((3, 3), 0.1)),
    ),
    "bounds": ({"lower": LOWER, "upper": UPPER}, make_entry_variables(LOWER, UPPER)),
    "keep-brightness": (
        {"kernel": "shake.npy", "keep_brightness": True},
        make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL]), keep_brightness=True),
    ),
    "keep-brightness-radius": (
        {"kernel": "shake.npy", "keep_brightness": True, "radius": 0.01},
        make_entry_variables(KERNEL_DIFFERENCE - 0.01, KERNEL_DIFFERENCE + 0.01, keep_brightness=True),
    ),
    "restricted": (
        {"kernel": "motion:20-70+shake.npy", "family": "restricted", "strength": 0.6},
        make_restricted_variables(
            [make_line_kernel(20, 5), make_line_kernel(70, 5), np.pad(ASYMMETRIC_KERNEL, [(1, 1), (0, 0)])], 0.6
        ),
    ),
}
EXPECTED_OPERATORS = {
    "dense": ["Gemm", "Reshape", "Flatten", "Gemm", "Relu", "Gemm"],
    "fused": ["Gemm", "Relu", "Gemm"],
    "split": [
        "Flatten",
        "Gemm",
        "Gemm",
        "Reshape",
        "Conv",
        "Flatten",
        "Add",
        "Reshape",
        "Flatten",
        "Gemm",
        "Relu",
        "Gemm",
    ],
}
ENCODINGS = pytest.mark.parametrize("encoding", EXPECTED_OPERATORS)


@pytest.fixture(autouse=True)
def pixel_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("shake.npy", ASYMMETRIC_KERNEL)
    return save_image("p.png")


def compile_and_check(network, **options):
    """Compile `network` with `options`, assert that the benchmark passes `check`, and return it."""
    benchmark = dualvnn.compile(network.save_model("net.onnx"), "out", images="p.png", **options)
    assert dualvnn.check("out").problems == []
    return benchmark


@ENCODINGS
@pytest.mark.parametrize("padding", ["edge", "reflect", "zero"])
@pytest.mark.parametrize("name", PERTURBATION_SETS)
def test_perturbation_set_matches_reference_with_and_without_noise(pixel_values, name, padding, encoding):
    options, variables = PERTURBATION_SETS[name]
    benchmark = compile_and_check(
        build_dense_network(), **options, **NORMALISATION, padding=padding, encoding=encoding, noise=[0, 0.02]
    )
    expected_encodings = ["dense" if encoding == "split" else encoding, encoding]
    assert [instance.encoding for instance in benchmark.instances] == expected_encodings
    assert [instance.perturbation.type for instance in benchmark.instances] == [
        options.get("family", "universal"),
        "dual",
    ]
    for row, noise, expected_encoding in zip(read_instance_paths("out"), [0, 0.02], expected_encodings, strict=True):
        assert read_operator_types(row[0]) == EXPECTED_OPERATORS[expected_encoding]
        assert_instance_matches_reference(
            row, "net.onnx", ExpectedImage(pixel_values, **NORMALISATION), variables, padding=padding, noise=noise
        )


FORMATS = {
    "hwc": NORMALISATION | {"layout": "hwc"},
    "cwh": NORMALISATION | {"layout": "cwh"},
    "whc": NORMALISATION | {"layout": "whc"},
    "bgr": NORMALISATION | {"channels": "bgr"},
    "raw": NORMALISATION | {"raw": True},
    "255": {"mean": (0,), "std": (1,), "pixel_max": 255},
    "caffe": {"mean": (104, 117, 123), "std": (57, 58, 70), "pixel_max": 255, "channels": "bgr", "layout": "hwc"},
}


@ENCODINGS
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_instance_matches_reference_in_every_input_format(pixel_values, name, flat, encoding):
    format_options = {"layout": "chw"} | FORMATS[name]
    shape = (pixel_values.size,) if flat else tuple(IMAGE_SHAPE[axis] for axis in LAYOUT_AXES[format_options["layout"]])
    # With zero padding, convolving pixels and convolving normalised values give different results.
    common_options = {"padding": "zero", "noise": 0.03, "coverage": 0.5}
    compile_and_check(
        build_dense_network(shape),
        kernel="shake.npy",
        image_shape=IMAGE_SHAPE,
        encoding=encoding,
        **format_options,
        **common_options,
    )
    assert_instance_matches_reference(
        read_instance_paths("out")[0],
        "net.onnx",
        ExpectedImage(pixel_values, **format_options),
        make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL])),
        **common_options,
    )


@pytest.mark.parametrize("shape", [(1, 5, 7), (1, 7, 5), (3, 5, 5)])
@pytest.mark.parametrize("padding", ["edge", "reflect"])
def test_image_wide_kernel_matches_reference_on_conv_network(shape, padding):
    image = ExpectedImage(save_image("p.png", shape))
    for encoding, noise, leading_operators in [
        ("fused", 0, ["Gemm", "Relu"]),
        ("auto", 0, ["Gemm", "Reshape"]),
        ("auto", 0.01, ["Flatten", "Gemm", "Gemm"]),
    ]:
        common_options = {"padding": padding, "noise": noise}
        compile_and_check(
            build_conv_network(shape), kernel="shake.npy", encoding=encoding, normalise="none", **common_options
        )
        assert read_operator_types(read_instance_paths("out")[0][0])[: len(leading_operators)] == leading_operators
        assert_instance_matches_reference(
            read_instance_paths("out")[0],
            "net.onnx",
            image,
            make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL])),
            **common_options,
        )


@pytest.mark.parametrize("flip", [np.flipud, np.fliplr, np.flip])
def test_reference_detects_flipped_kernel(pixel_values, flip):
    compile_and_check(build_dense_network(), kernel="shake.npy", noise=0, strength=0.05, **NORMALISATION)
    flipped = [
        (flip(unit), low, high)
        for unit, low, high in make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL], 0.05))
    ]
    with pytest.raises(AssertionError, match="Not equal to tolerance rtol=0"):
        assert_instance_matches_reference(
            read_instance_paths("out")[0], "net.onnx", ExpectedImage(pixel_values, **NORMALISATION), flipped
        )


def test_impulse_response_equals_kernel():
    image = np.zeros((1, 1, 5, 7), np.float32)
    image[0, 0, 2, 3] = 1
    np.save("impulse.npy", image)
    network = NetworkBuilder(1, 1, 5, 7).add_node("Flatten").save_model("net.onnx", classes=35)
    dualvnn.compile(network, "out", images="impulse.npy", normalise="none", kernel="shake.npy", noise=0)
    actual = run_network(read_instance_paths("out")[0][0], KERNEL_DIFFERENCE[KERNEL_DIFFERENCE != 0]).reshape(5, 7)
    np.testing.assert_allclose(actual, np.pad(ASYMMETRIC_KERNEL, 1), atol=1e-7)


@pytest.mark.parametrize("name", FORMATS)
def test_noise_only_instance_uses_source_network_and_clipped_box(pixel_values, name):
    format_options = {"layout": "chw"} | FORMATS[name]
    image = ExpectedImage(pixel_values, **format_options)
    network = build_dense_network(tuple(IMAGE_SHAPE[axis] for axis in LAYOUT_AXES[format_options["layout"]]))
    (instance,) = compile_and_check(network, kernel="none", noise=0.1, **format_options).instances
    ((graph, spec),) = read_instance_paths("out")
    assert (instance.encoding, instance.perturbation.type) == ("plain", "noise")
    assert read_operator_types(graph) == read_operator_types("net.onnx")
    expected = image.to_input_tensor() + np.outer([-1, 1], image.compute_noise_bound(0.1))
    if not image.raw:
        min_input, max_input = (image.flatten_image(image.normalise_pixels(value)) for value in (0, image.pixel_max))
        assert (expected[0] < min_input).any() and (expected[1] > max_input).any()
        expected = expected.clip(min_input, max_input)
    np.testing.assert_allclose(read_box(spec), expected, rtol=0, atol=3e-7 * abs(expected).max())
    assert read_label(spec, CLASS_COUNT) == run_network("net.onnx", image.to_input_tensor()).argmax()
    np.testing.assert_allclose(run_network(graph, expected[0]), run_network("net.onnx", expected[0]), rtol=1e-6)


def test_noise_masks_are_seeded_and_nested(pixel_values):
    def compile_noise_masks(seed):
        compile_and_check(
            build_dense_network(), kernel="shake.npy", noise=0.01, coverage=[0.25, 0.5], seed=seed, **NORMALISATION
        )
        image = ExpectedImage(pixel_values, **NORMALISATION)
        variables = make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL]))
        return [
            assert_instance_matches_reference(row, "net.onnx", image, variables, noise=0.01, coverage=coverage)
            for row, coverage in zip(read_instance_paths("out"), [0.25, 0.5], strict=True)
        ]

    quarter_mask, half_mask = compile_noise_masks(0)
    assert (quarter_mask <= half_mask).all()
    assert (compile_noise_masks(0)[1] == half_mask).all() and (compile_noise_masks(1)[1] != half_mask).any()


@pytest.mark.parametrize("radius", [0.01, 2])
def test_compile_reports_misclassified_box_centres(small_benchmark, radius):
    """Verify the count at radius 2 too, where the box contains the identity but is centered on the named kernel."""
    np.save("negated.npy", -ASYMMETRIC_KERNEL)
    benchmark = small_benchmark.compile_benchmark(kernel="negated.npy", radius=radius, noise=0)
    images = [ExpectedImage(save_image("q.png", seed=seed)) for seed in range(3)]
    network = load_inference_function(small_benchmark.network)
    is_misclassified = [
        network(image.to_input_tensor(-ASYMMETRIC_KERNEL)).argmax() != network(image.to_input_tensor()).argmax()
        for image in images
    ]
    assert (
        any(is_misclassified)
        and [instance.centre_misclassified for instance in benchmark.instances] == is_misclassified
    )
    assert f"In {sum(is_misclassified)} instance" in benchmark.summary()


def test_summary_reports_kernel_sum_range_of_each_set(small_benchmark):
    summary = small_benchmark.compile_benchmark(
        grid=[{}, {"box": "paper"}, {"keep_brightness": True}], noise=0
    ).summary()
    assert [text.partition("kernels sum to ")[2] for text in summary.splitlines()[1:4]] == [
        "0.2 to 3.",  # ten entries of up to 1/5, and a centre that decreases by up to 4/5
        "1 to 3.2.",
        "1.",
    ]


def test_raw_compiles_without_normalisation_options(pixel_values):
    image = ExpectedImage(pixel_values, **NORMALISATION, raw=True)
    np.save("tensor.npy", np.float32(image.to_input_tensor()).reshape(1, *IMAGE_SHAPE))
    network, common_options = build_dense_network().save_model("net.onnx"), {"padding": "zero", "noise": 2}
    dualvnn.compile(network, "out", images="tensor.npy", raw=True, kernel="shake.npy", **common_options)
    assert_instance_matches_reference(
        read_instance_paths("out")[0],
        network,
        image,
        make_entry_variables(*compute_covering_box([ASYMMETRIC_KERNEL])),
        **common_options,
    )
    assert dualvnn.check("out").problems == []


@pytest.mark.parametrize(
    ("phrase", "matching_options", "other_options"),
    [
        ("holds no true blur", {"box": "paper"}, {"box": "paper", "keep_brightness": True}),
        ("two ends only", {"family": "restricted"}, {"family": "restricted", "kernel": "motion:30+box"}),
    ],
)
def test_summary_reports_set_limitation_only_when_applicable(small_benchmark, phrase, matching_options, other_options):
    assert phrase in small_benchmark.compile_benchmark(**matching_options).summary()
    assert phrase not in small_benchmark.compile_benchmark(**other_options).summary()
