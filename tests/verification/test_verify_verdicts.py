"""`verify` reports UNSAT only for what was proved, and replaces only its own files."""

import logging

import numpy as np
import onnx
import pytest
import scipy.ndimage
from PIL import Image

import dualvnn
from dualvnn import InputError

SHAPE = (1, 7, 7)
CENTER = (0, 3, 3)


@pytest.fixture
def linear_network_query(tmp_path, write_linear_network):
    """A function that verifies 8-bit `pixels` on a network predicting class 1 if `weights . pixels > threshold`."""

    def verify_linear_network(pixels, weights, threshold, logit_scale=1, logit_offset=0, **options):
        Image.fromarray(pixels[0].astype(np.uint8)).save(tmp_path / "image.png")
        matrix = logit_scale * np.stack([np.zeros(weights.size), weights.ravel()])
        bias = logit_offset + logit_scale * np.array([0, -threshold / 255])
        network = write_linear_network("net.onnx", [1, *SHAPE], matrix, bias)
        return dualvnn.verify(network, "image.png", **{"normalise": "none", "noise": 0} | options)

    return verify_linear_network


def create_array(background, values=None):
    array = np.full(SHAPE, float(background))
    for index, value in (values or {}).items():
        array[index] = value
    return array


CENTER_WEIGHTS = create_array(0, {CENTER: 1})
# Only the 45 degree line, which runs from top left to bottom right, reaches this pixel from the centre.
DIAGONAL_PEAK_IMAGE = create_array(50, {(0, 5, 5): 250})


@pytest.mark.parametrize("logit_scale", [1e-6, 1, 1e6])
def test_verdict_does_not_depend_on_logit_scale(linear_network_query, fake_verifier, logit_scale):
    verifier = fake_verifier("tool", "unsat")
    result = linear_network_query(
        DIAGONAL_PEAK_IMAGE, CENTER_WEIGHTS, 70, logit_scale, family="restricted", verifier=verifier
    )
    assert (result.verdict, result.counterexample.blur) == ("sat", "motion:45 at strength 1")
    result = linear_network_query(
        DIAGONAL_PEAK_IMAGE, CENTER_WEIGHTS, 100, logit_scale, family="restricted", verifier=verifier
    )
    assert result.verdict == "unsat"


@pytest.mark.parametrize("logit_scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(("witness", "outcome"), [([0.6, 0.8], "sat"), ([0.8, 0.6], "unsound"), (None, "unsound")])
def test_run_outcome_does_not_depend_on_logit_scale(
    write_external_benchmark, write_linear_network, fake_verifier, logit_scale, witness, outcome
):
    benchmark = write_external_benchmark({"a": 0.9})
    write_linear_network(benchmark / "net.onnx", [1, 2], logit_scale * np.eye(2), [0, 0])
    result = dualvnn.run(benchmark, fake_verifier("tool", "sat" if witness else "unsat", witness))
    assert result.count_outcomes("vnncomp-tool") == {outcome: 1}


@pytest.mark.parametrize("kernel", ["motion:45", "none"])
def test_misclassification_below_the_tolerance_prevents_unsat(linear_network_query, fake_verifier, caplog, kernel):
    caplog.set_level(logging.INFO)
    options = {
        "kernel": kernel,
        "noise": "40/255" if kernel == "none" else 0,
        "verifier": fake_verifier("tool", "unsat"),
    }
    result = linear_network_query(
        DIAGONAL_PEAK_IMAGE, CENTER_WEIGHTS, 70, logit_offset=1e4, family="restricted", **options
    )
    assert result.verdict is None and "margin of 0.07" in result.summary()
    assert "The class holds" not in caplog.text


def test_named_blur_is_evaluated_after_rounding(linear_network_query, fake_verifier):
    pixels = create_array(50, {(0, 2, 2): 55})  # the 3x3 mean at the centre is 50.56, which rounds to 51
    options = {"kernel": "box", "kernel_size": 3, "family": "restricted", "verifier": fake_verifier("tool", "unsat")}
    result = linear_network_query(pixels, CENTER_WEIGHTS, 50.8, **options)
    expected = scipy.ndimage.uniform_filter(pixels[0], 3, mode="nearest").round()
    assert (result.verdict, result.counterexample.postprocessing) == ("sat", "rounded")
    assert np.array_equal(Image.open(result.counterexample.picture_file), expected)
    assert np.load(result.counterexample.input_file)[0, 0] * 255 == pytest.approx(expected)
    assert "rounded to 8 bits: box at strength 1" in result.summary() and "predicts class 1" in result.summary()


def test_named_blur_is_evaluated_after_clipping(linear_network_query, fake_verifier):
    # Sharpening raises the centre to 400 and lowers its neighbour to 62.5; the network compares them.
    pixels, weights = create_array(100, {CENTER: 250}), create_array(0, {CENTER: -1, (0, 3, 4): -2})
    options = {
        "kernel": "sharpen",
        "kernel_size": 3,
        "family": "restricted",
        "verifier": fake_verifier("tool", "unsat"),
    }
    result = linear_network_query(pixels, weights, -420, **options)
    assert result.verdict == "sat" and result.counterexample.image_metrics.exact.margin < 0
    assert (np.asarray(Image.open(result.counterexample.picture_file)) * weights).sum() > -420


@pytest.mark.parametrize(
    ("options", "covers_clipping", "covers_rounding"),
    [
        ({"kernel": "box", "family": "restricted"}, True, False),
        ({"kernel": "box", "family": "restricted", "noise": "0.5/255"}, True, True),
        ({"kernel": "box", "family": "restricted", "noise": "0.4/255"}, True, False),
        ({"kernel": "box", "family": "restricted", "noise": "1/255", "coverage": 0.5}, True, False),
        ({"kernel": "sharpen", "family": "restricted", "noise": "1/255"}, False, True),
        ({"kernel": "sharpen", "family": "restricted", "clip": True}, True, False),
        ({"kernel": "none", "noise": "20/255"}, True, True),
    ],
)
def test_unsat_states_whether_it_covers_clipping_and_rounding(
    linear_network_query, fake_verifier, options, covers_clipping, covers_rounding
):
    summary = linear_network_query(
        DIAGONAL_PEAK_IMAGE, CENTER_WEIGHTS, 1000, verifier=fake_verifier("tool", "unsat"), **options
    ).summary()
    assert summary.startswith("UNSAT")
    assert f"The proof {'covers' if covers_clipping else 'does not cover'} clipping" in summary
    assert f"The proof {'covers' if covers_rounding else 'does not cover'} 8-bit rounding" in summary


@pytest.mark.parametrize("family", ["restricted", "universal"])
@pytest.mark.parametrize("kernel", ["motion:0-180", "motion:0-90", "motion:20-160+defocus"])
def test_sat_names_the_failing_angle_inside_a_range(linear_network_query, fake_verifier, family, kernel):
    result = linear_network_query(
        DIAGONAL_PEAK_IMAGE, CENTER_WEIGHTS, 70, kernel=kernel, family=family, verifier=fake_verifier("tool", "unsat")
    )
    assert (result.verdict, result.counterexample.blur) == ("sat", "motion:45 at strength 1")


@pytest.mark.parametrize(("threshold", "verdict"), [(95, "sat"), (105, "unsat")])
@pytest.mark.usefixtures("disabled_falsifier")
def test_restricted_range_is_verified_with_noise_at_interior_angles(linear_network_query, threshold, verdict):
    # At 45 degrees the centre is 90 without noise, so only the verifier can reach 95.
    options = {"kernel": "motion:0-90", "family": "restricted", "noise": "10/255", "verifier": "marabou"}
    pixels = create_array(50, {(0, 4, 4): 170})
    result = linear_network_query(pixels, CENTER_WEIGHTS, threshold, kernel_size=3, **options)
    assert result.verdict == verdict and "by itself: motion:45" in result.perturbation


@pytest.mark.parametrize("kernel", ["motion:0-180", "motion:10-190+box", "motion:0-179", "motion:30-390"])
def test_compile_rejects_restricted_range_with_identical_endpoints(small_benchmark, kernel):
    with pytest.raises(InputError, match="both are the same line"):
        small_benchmark.compile_benchmark(kernel=kernel, family="restricted", kernel_size=3)
    assert not small_benchmark.output_directory.exists()


def test_compile_accepts_a_restricted_range_of_one_line(small_benchmark):
    benchmark = small_benchmark.compile_benchmark(kernel="motion:0-5", family="restricted", kernel_size=3)
    assert {instance.variables.kernel for instance in benchmark.instances} == {1}


def read_directory_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("verified_before", [False, True])
def test_verify_does_not_replace_a_compiled_benchmark(tmp_path, fake_verifier, verified_before):
    output_directory, verifier = tmp_path / "out", fake_verifier("tool", "timeout")
    if verified_before:
        dualvnn.verify("demo", kernel="none", verifier=verifier, out=output_directory)
    dualvnn.compile("demo", output_directory / "benchmark", count=2, noise=0)
    expected = read_directory_tree(output_directory)
    with pytest.raises(InputError, match="a benchmark that verify did not write"):
        dualvnn.verify("demo", kernel="none", verifier=verifier, out=output_directory)
    assert read_directory_tree(output_directory) == expected


def test_verify_does_not_replace_the_results_of_a_run(tmp_path, write_external_benchmark, fake_verifier):
    verifier = fake_verifier("tool", "timeout")
    dualvnn.run(write_external_benchmark({"a": 0.9}), verifier, results="out/results")
    expected = read_directory_tree(tmp_path / "out")
    with pytest.raises(InputError, match="contains the results of a run"):
        dualvnn.verify("demo", kernel="none", verifier=verifier, out="out")
    assert read_directory_tree(tmp_path / "out") == expected


def test_verify_replaces_its_own_benchmark(tmp_path, fake_verifier):
    for seed in range(3):
        dualvnn.verify("demo", kernel="none", verifier=fake_verifier("tool", "timeout"), out="out", seed=seed)
    assert len(list((tmp_path / "out/benchmark/vnnlib").iterdir())) == 1


def test_unsat_names_a_misclassified_blur_outside_the_paper_box(linear_network_query, fake_verifier):
    # The paper's box only brightens, and the network changes its class when the bright centre gets darker.
    pixels = create_array(50, {CENTER: 250})
    result = linear_network_query(pixels, -CENTER_WEIGHTS, -200, box="paper", verifier=fake_verifier("tool", "unsat"))
    assert result.verdict == "unsat"
    assert "does not contain motion:0 at strength 1, which changes the class to 1" in result.summary()


@pytest.mark.parametrize(("slope", "verdict"), [(1, "unsat"), (300, None)])
def test_saturated_final_activation_prevents_unsat(tmp_path, write_linear_network, fake_verifier, slope, verdict):
    # Class 1 always has the larger logit. With the steep slope, both outputs reach 1.0 inside the box.
    Image.fromarray(np.full(SHAPE[1:], 100, np.uint8)).save("image.png")
    weights = slope * np.stack([CENTER_WEIGHTS.ravel(), 1.1 * CENTER_WEIGHTS.ravel()])
    path = write_linear_network("net.onnx", [1, *SHAPE], weights, -slope * np.array([1, 1.1]) * 100 / 255 + [0, 10])
    model = onnx.load(path)
    model.graph.node[-1].output[0] = "logits"
    model.graph.node.append(onnx.helper.make_node("Sigmoid", ["logits"], ["Y"]))
    onnx.save(model, path)
    options = {"normalise": "none", "kernel": "none", "noise": "40/255", "verifier": fake_verifier("tool", "unsat")}
    result = dualvnn.verify(path, "image.png", **options)
    assert result.verdict == verdict
    assert ("about the logits, before the final Sigmoid" if verdict else "saturates") in result.summary()
