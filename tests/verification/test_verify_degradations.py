"""Degraded and clipped sets, from `verify` through a verifier to the replay."""

import numpy as np
import pytest
from PIL import Image

import dualvnn

PIXELS = np.random.RandomState(0).randint(150, 200, (5, 6, 3)).astype(np.uint8)
PIXELS[2, 3] = 100, 120, 10


@pytest.fixture
def pixel_threshold_query(tmp_path, write_linear_network):
    """A function that verifies a network predicting class 1 when the red value of pixel (2, 3) exceeds `threshold`."""
    Image.fromarray(PIXELS).save(tmp_path / "spot.png")

    def verify_threshold(threshold, **overrides):
        weights = np.zeros((2, 3, 5, 6))
        weights[1, 0, 2, 3] = 10
        network = write_linear_network("net.onnx", [1, 3, 5, 6], weights.reshape(2, -1), [0, -10 * threshold / 255])
        return dualvnn.verify(network, "spot.png", **{"normalise": "none", "kernel": "none", "noise": 0} | overrides)

    return verify_threshold


@pytest.mark.parametrize(
    "also", ["brightness:0.1", "contrast:0.2", "cast:0.1", "haze:0.1", "bias:0.1", "shift:0.1", "jpeg:5"]
)
@pytest.mark.usefixtures("disabled_falsifier")
def test_marabou_finds_counterexample_for_each_degradation(pixel_threshold_query, also):
    result = pixel_threshold_query(105, also=also, verifier="marabou")
    name = also.partition(":")[0]
    assert result.verdict == "sat" and np.load(result.counterexample.input_file)[0, 0, 2, 3] > 105 / 255
    assert any(result.counterexample.degradations[name]) and f"{name.capitalize()}: " in result.summary()


@pytest.mark.parametrize(
    ("threshold", "clip", "verdict"), [(260, False, "sat"), (260, True, "unsat"), (250, True, "sat")]
)
@pytest.mark.usefixtures("disabled_falsifier")
def test_clip_restricts_counterexamples_to_pixel_range(pixel_threshold_query, threshold, clip, verdict):
    result = pixel_threshold_query(threshold, also="brightness:0.7", clip=clip, verifier="marabou")
    assert result.verdict == verdict
    if verdict == "sat":
        assert result.counterexample.kind == ("picture" if clip else "out-of-range")


@pytest.mark.usefixtures("disabled_falsifier")
def test_replay_fixes_degradation_variables_when_checking_8bit_membership(pixel_threshold_query, fake_verifier):
    """Check a witness with pixels out of range, although a lower brightness in the set would keep them in range."""
    result = pixel_threshold_query(150, also="brightness:0.4", verifier=fake_verifier("tool", "sat", [0.4]))
    image_metrics = result.validated_result.result.replay.picture
    assert image_metrics.out_of_range == pytest.approx(PIXELS.max() / 255 - 0.6) and not image_metrics.rounded_in_set
