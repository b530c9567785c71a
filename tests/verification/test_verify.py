"""The `verify` command: named blurs, counterexamples, verdicts and input validation."""

import numpy as np
import pytest
import scipy.ndimage
from PIL import Image

import dualvnn
from dualvnn import InputError, Options
from dualvnn.benchmark.manifest import read_manifest
from dualvnn.falsification.candidates import generate_named_blur_inputs
from dualvnn.perturbations.configs import expand_grids
from dualvnn.verifiers import discovery

PIXELS = np.random.RandomState(0).randint(40, 200, (5, 6, 3)).astype(np.uint8)
PIXELS[2, 3] = 250, 120, 10  # a local maximum in red, and a local minimum in blue
SINGLE_ENTRY_OPTIONS = {"lower": [[-0.5]], "upper": [[0.5]], "noise": 0}  # one variable, which scales the brightness


@pytest.fixture
def pixel_threshold_query(tmp_path, write_linear_network):
    """A function that verifies a network predicting class 1 when channel 0 of pixel (2, 3) crosses `threshold`.

    `threshold` is an 8-bit pixel value, and `direction` is 1 for crossing upwards or -1 for downwards.
    """
    Image.fromarray(PIXELS).save(tmp_path / "spot.png")

    def verify_threshold(threshold, direction, **overrides):
        weights = np.zeros((2, 3, 5, 6))
        weights[1, 0, 2, 3] = 10 * direction
        network = write_linear_network(
            "net.onnx", [1, 3, 5, 6], weights.reshape(2, -1), [0, -10 * direction * threshold / 255]
        )
        return dualvnn.verify(network, "spot.png", normalise="none", **overrides)

    return verify_threshold


@pytest.mark.parametrize(("channels", "threshold", "direction"), [("rgb", 240, -1), ("bgr", 20, 1)])
def test_named_blur_counterexample_skips_verifier_and_is_saved_as_rgb(
    pixel_threshold_query, fake_verifier, channels, threshold, direction
):
    options = {"kernel": "identity+box", "kernel_size": 3, "strength": 0.5, "channels": channels}
    result = pixel_threshold_query(threshold, direction, verifier=fake_verifier("tool", "unsat"), **options)
    counterexample, kernel = result.counterexample, np.full((3, 3), 0.5 / 9) + np.diag([0, 0.5, 0])
    assert (result.verdict, counterexample.kind, counterexample.blur, fake_verifier.list_started_specs()) == (
        "sat",
        "named-blur",
        "box at strength 0.5",
        [],
    )
    assert np.loadtxt(counterexample.kernel_file, delimiter=",") == pytest.approx(kernel)
    expected = scipy.ndimage.convolve(PIXELS.astype(float), kernel[..., None], mode="nearest")
    assert abs(np.asarray(Image.open(counterexample.picture_file)) - expected).max() < 0.5001


@pytest.mark.usefixtures("disabled_falsifier")
def test_random_named_blur_matches_compiled_kernel(pixel_threshold_query, fake_verifier):
    options = {
        "kernel": "random:1",
        "kernel_size": 3,
        "seed": 3,
        "noise": 0,
        "verifier": fake_verifier("tool", "timeout"),
    }
    (result,) = [
        r
        for r in (pixel_threshold_query(250 + direction, direction, **options) for direction in (1, -1))
        if r.verdict == "sat"
    ]
    (box,) = read_manifest(result.directory / "benchmark").kernel_boxes.values()
    outer_corner = np.reshape([variable.lower + variable.upper for variable in box.variables], (3, 3))
    assert result.counterexample.kind == "named-blur"
    assert result.counterexample.kernel == pytest.approx(outer_corner + np.diag([0, 1, 0]))


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({"kernel": "motion:0-45"}, 4),
        ({"kernel": "motion:0-45", "strength": 0.3, "keep_brightness": True}, 4),
        ({"kernel": "motion:0-45+sharpen", "strength": 0.3, "family": "restricted"}, 3),
        ({"kernel": "gaussian", "strength": 0.3, "radius": 0.01}, 1),
        ({"kernel": "motion:0-45", "box": "paper"}, 0),
        ({"kernel": "motion:0-45", "box": "paper", "strength": 1e-6}, 0),
        ({"kernel": "none"}, 0),
    ],
)
def test_only_named_blurs_inside_set_are_generated(options, expected_count):
    (config,) = expand_grids(Options.from_mapping(options).resolve_grids())
    box, points = config.default_kernel_box, [point for _, point in generate_named_blur_inputs(config, "", 40)]
    assert len(points) == expected_count
    for index, point in enumerate(points):
        z, kernel_delta = point[: len(box)], config.build_kernels("")[index] - np.diag([0, 0, 1, 0, 0])
        assert np.tensordot(z, box.basis, 1) == pytest.approx(config.perturbation.strength * kernel_delta)
        assert ((box.lower <= z) & (z <= box.upper)).all() and not point[len(box) :].any()


@pytest.mark.parametrize(
    ("threshold", "direction", "z", "kind", "survives", "expected_text"),
    [
        (200, -1, -0.3, "picture", True, "a valid 8-bit image"),
        (252, 1, 0.3, "out-of-range", True, "had to be clipped, may lie outside the set, and is misclassified"),
        (300, 1, 0.3, "out-of-range", False, "leave their range by up to 70 grey levels"),
    ],
)
@pytest.mark.usefixtures("disabled_falsifier")
def test_counterexample_kind_reflects_clipping_and_rounding(
    pixel_threshold_query, fake_verifier, threshold, direction, z, kind, survives, expected_text
):
    result = pixel_threshold_query(
        threshold, direction, verifier=fake_verifier("tool", "sat", [z]), **SINGLE_ENTRY_OPTIONS
    )
    image_metrics = result.counterexample.image_metrics
    assert (result.counterexample.kind, image_metrics.survives_clipping, image_metrics.survives_rounding) == (
        kind,
        survives,
        survives,
    )
    assert image_metrics.kernel_sum == pytest.approx(1 + z) and expected_text in result.summary()


@pytest.mark.usefixtures("disabled_falsifier")
def test_counterexample_lost_by_rounding_is_not_valid_8bit_image(pixel_threshold_query, fake_verifier):
    narrow_box_options = {"lower": [[0]], "upper": [[0.0016]], "noise": 0}
    result = pixel_threshold_query(250.2, 1, verifier=fake_verifier("tool", "sat", [0.0016]), **narrow_box_options)
    image_metrics = result.counterexample.image_metrics
    assert (result.counterexample.kind, image_metrics.survives_clipping, image_metrics.survives_rounding) == (
        "out-of-range",
        True,
        False,
    )
    assert "8 bits cannot hold" in result.summary()


@pytest.mark.usefixtures("disabled_falsifier")
def test_tie_gives_sat_only_with_nearby_confirmed_counterexample(pixel_threshold_query, fake_verifier):
    result = pixel_threshold_query(200, -1, verifier=fake_verifier("tool", "sat", [-0.2]), **SINGLE_ENTRY_OPTIONS)
    assert (result.validated_result.outcome, result.verdict) == ("unconfirmed", "sat")
    assert result.counterexample.image_metrics.exact.margin > 1e-3
    assert (
        pixel_threshold_query(125, -1, verifier=fake_verifier("tool", "sat", [-0.5]), **SINGLE_ENTRY_OPTIONS).verdict
        is None
    )


@pytest.mark.parametrize(
    ("verdict", "witness", "expected_first_line"),
    [
        ("timeout", None, "TIMEOUT"),
        ("sat", [0.1], "NO VERDICT"),
        ("sat", None, "NO VERDICT"),
        ("?", None, "NO VERDICT"),
    ],
)
@pytest.mark.usefixtures("disabled_falsifier")
def test_timeout_or_unconfirmed_result_gives_no_counterexample(
    pixel_threshold_query, fake_verifier, verdict, witness, expected_first_line
):
    result = pixel_threshold_query(200, -1, verifier=fake_verifier("tool", verdict, witness), **SINGLE_ENTRY_OPTIONS)
    assert result.summary().splitlines()[0] == expected_first_line and result.counterexample is None


@pytest.mark.usefixtures("disabled_falsifier")
def test_marabou_finds_counterexample_in_set_without_named_blurs(pixel_threshold_query):
    result = pixel_threshold_query(255, 1, verifier="marabou", kernel="motion:0", kernel_size=3, box="paper", noise=0)
    assert result.verdict == "sat" and result.counterexample.blur is None
    assert np.load(result.counterexample.input_file)[0, 0, 2, 3] > 1


def test_cli_discovers_verifier_and_verifies_demo(process_launcher, fake_verifier):
    process = process_launcher.run_dualvnn("verify", "demo", "--strength", 0.1, "--noise", 0)
    assert (process.returncode, process.stdout.splitlines()[0]) == (0, "UNSAT")
    assert "motion:0-45 (5x5) at strength 0.1" in process.stdout
    process = process_launcher.run_dualvnn(
        "verify", "demo", "--kernel", "none", "--verifier", fake_verifier("tool", "?")
    )
    assert (process.returncode, process.stdout.splitlines()[0]) == (1, "NO VERDICT")


def test_verify_requires_one_image_and_one_perturbation_set(pixel_threshold_query, tmp_path):
    with pytest.raises(InputError, match="2 perturbation sets"):
        pixel_threshold_query(200, -1, strength=[0.5, 1])
    with pytest.raises(InputError, match="needs an image"):
        dualvnn.verify("net.onnx")
    np.save("two.npy", np.stack([PIXELS, PIXELS[::-1]]))
    with pytest.raises(InputError, match="contains several images"):
        dualvnn.verify("net.onnx", "two.npy", normalise="none")


def test_missing_verifier_raises_input_error(tmp_path):
    (tmp_path / "verifiers.toml").write_text(
        "".join(f'[{name}]\npath = "gone"\n' for name in discovery._PREFERENCE_ORDER)
    )
    with pytest.raises(InputError, match="no verifier is installed"):
        dualvnn.verify("demo")
