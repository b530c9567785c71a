"""Saving a counterexample: the network's exact input as .npy, and its 8-bit image as .png."""

import io

import numpy as np

from dualvnn.arrays import encode_npy
from dualvnn.certification.blurred_images import BlurPoint, BlurredImage
from dualvnn.certification.state import COUNTEREXAMPLE_DIRECTORY, CounterexampleRecord, StateStore
from dualvnn.perturbations.blurs.ranges import Blur
from dualvnn.reference.counterexamples import to_8bit_image
from dualvnn.reference.replay import postprocess_input


def save_counterexample_files(
    image: BlurredImage, blur: Blur, point: BlurPoint, name: str, store: StateStore
) -> CounterexampleRecord:
    """Write the files of the counterexample `point` under `name`, and return its record.

    The record names the PNG only if that is misclassified and, where there is noise, within the noise radius.
    """
    input_format, network = image.input_format, image.classifier.network
    blurred_input, exact_input = image.compute_inputs(blur, [BlurPoint(point.amount, point.angle), point])
    stem, suffix = f"{COUNTEREXAMPLE_DIRECTORY}/{name}", ".npy"
    store.write_file(f"{stem}.npy", encode_npy(exact_input.astype(np.float32).reshape(network.input_shape)))
    replayed_input = exact_input
    if input_format.pixel_max is not None:
        to_8bit_image(exact_input, input_format).save(content := io.BytesIO(), "PNG")
        store.write_file(f"{stem}.png", content.getvalue())
        rounded_input = postprocess_input(exact_input, input_format, rounded=True)
        is_in_set = not image.noise or (abs(rounded_input - blurred_input) <= image.noise_radius).all()
        if is_in_set and image.is_counterexample(rounded_input):
            suffix, replayed_input = ".png", rounded_input
    return CounterexampleRecord(
        amount=point.amount,
        angle=point.angle if blur.angles else None,
        predicted=int(network.compute_logits(replayed_input).argmax()),
        file=stem + suffix,
    )
