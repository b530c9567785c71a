"""Classification, description and saving of confirmed counterexamples."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from dualvnn.arrays import FloatArray, to_pil_image
from dualvnn.errors import InputError
from dualvnn.input_format import InputFormat
from dualvnn.reference.model import ReferenceModel
from dualvnn.reference.replay import (
    MAX_8BIT_VALUE,
    Prediction,
    WitnessImageMetrics,
    postprocess_input,
    quantise_to_8bit,
)

# "tensor" applies under --raw with an unknown pixel range, where an input cannot be converted to an image.
CounterexampleKind = Literal["named-blur", "picture", "out-of-range", "tensor"]
Postprocessing = Literal["clipped", "rounded"]  # "rounded" is clipped, then rounded to 8 bits


@dataclass(frozen=True, eq=False)
class Counterexample:
    """A confirmed counterexample: its kernel, degradation values, image metrics and saved files."""

    blur: str | None  # the name of the blur that the counterexample equals, if any
    kernel: FloatArray
    image_metrics: WitnessImageMetrics
    picture_file: Path | None  # PNG: clipped to the pixel range and rounded
    kernel_file: Path  # CSV, which --kernel reads
    input_file: Path  # .npy: the source network's input, exactly
    degradations: dict[str, list[float]] = field(default_factory=dict)  # variable values by degradation name
    postprocessing: Postprocessing | None = None  # set if the blurred image is misclassified only after this step

    @property
    def kind(self) -> CounterexampleKind:
        """ "named-blur" if `blur` is set, or else the result of `classify_counterexample`."""
        return "named-blur" if self.blur else classify_counterexample(self.image_metrics)

    def format_lines(self) -> list[str]:
        """Return the lines that `verify` prints: the kind, the prediction, the perturbation and the file paths."""
        files = {"Image": self.picture_file, "Kernel": self.kernel_file, "Exact input": self.input_file}
        prediction: Prediction = getattr(self.image_metrics, self.postprocessing or "exact")
        return [
            f"The counterexample is {self._describe_kind()}.",
            f"The network predicts class {prediction.predicted}, by a margin of {prediction.margin:.3g}. "
            f"The kernel sums to {self.image_metrics.kernel_sum:.3g}.",
            *(
                f"{name.capitalize()}: {_format_values(values)}."
                for name, values in self.degradations.items()
                if any(values)
            ),
            *self._describe_saved_image(),
            *(f"{name}: {path}" for name, path in files.items() if path),
        ]

    def _describe_kind(self) -> str:
        if self.postprocessing:
            steps = "clipped to the pixel range"
            if self.postprocessing == "rounded":
                steps += " and rounded to 8 bits"
            return (
                f"one of the named blurs, {steps}: {self.blur}, with no noise. "
                "The blur alone does not change the class, and the result may lie outside the set"
            )
        range_excess = MAX_8BIT_VALUE * (self.image_metrics.out_of_range or 0)
        reason = f"its pixels leave their range by up to {range_excess:.3g} grey levels"
        if self.image_metrics.rounded_in_set:
            reason = "it needs values that 8 bits cannot hold"
        return {
            "named-blur": f"one of the named blurs itself: {self.blur}, with no noise",
            "picture": "a valid 8-bit image from elsewhere in the box: an image of the set rounds to it, unclipped",
            "out-of-range": f"an out-of-range input: {reason}. The set may still contain a valid 8-bit one",
            "tensor": "an input tensor from the box. Its pixel range is not known, so no image is saved",
        }[self.kind]

    def _describe_saved_image(self) -> list[str]:
        if self.image_metrics.rounded is None:
            return []
        clipping_note = "" if self.image_metrics.rounded_in_set else " had to be clipped, may lie outside the set, and"
        if self.image_metrics.survives_rounding:
            return [
                f"The saved image{clipping_note} is misclassified, as class {self.image_metrics.rounded.predicted}."
            ]
        return [f"The saved image{clipping_note} is classified correctly."]


def _format_values(values: list[float]) -> str:
    return ", ".join(f"{value + 0.0:.3g}" for value in values)


def is_valid_8bit_counterexample(image_metrics: WitnessImageMetrics) -> bool:
    """Return whether the rounded image is misclassified and an image of the set rounds to it without clipping."""
    return bool(image_metrics.rounded_in_set and image_metrics.survives_rounding)


def classify_counterexample(image_metrics: WitnessImageMetrics) -> CounterexampleKind:
    """Return "picture" for a valid 8-bit counterexample, "tensor" if the pixel range is unknown, or "out-of-range"."""
    if image_metrics.rounded is None:
        return "tensor"
    return "picture" if is_valid_8bit_counterexample(image_metrics) else "out-of-range"


def to_8bit_image(source_input: FloatArray, input_format: InputFormat) -> Image.Image:
    """Convert the flat `source_input` to a grey or RGB image, clipped to the pixel range and rounded to 8 bits."""
    return to_pil_image(quantise_to_8bit(source_input, input_format)[:: input_format.rgb_step])


def save_counterexample(
    witness: FloatArray,
    image_metrics: WitnessImageMetrics,
    blur: str | None,
    model: ReferenceModel,
    output_directory: Path,
    postprocessing: Postprocessing | None = None,
) -> Counterexample:
    """Write the kernel, source input and 8-bit image of `witness` to `output_directory`, and return their record.

    `witness` is a flat input of `model.instance`, and `blur` is the name of the blur that it equals, if any.
    `postprocessing` is applied to the source input before it is saved. No image is written if the pixel range is
    unknown. Raise InputError if a file cannot be written.
    """
    input_format, name = model.input_format, model.instance.name
    kernel, source_input = model.compute_kernel(witness), model.compute_source_input(witness)
    if postprocessing:
        source_input = postprocess_input(source_input, input_format, rounded=postprocessing == "rounded")
    image_file = None if input_format.pixel_max is None else output_directory / f"{name}.png"
    files = image_file, output_directory / f"{name}_kernel.csv", output_directory / f"{name}.npy"
    degradations: dict[str, list[float]] = {
        degradation.name: values.tolist() for degradation, values in model.extract_degradation_values(witness).items()
    }
    counterexample = Counterexample(blur, kernel, image_metrics, *files, degradations, postprocessing)
    try:
        np.savetxt(counterexample.kernel_file, kernel, "%.17g", ",")
        np.save(counterexample.input_file, source_input.astype(np.float32).reshape(model.network.input_shape))
        if image_file:
            to_8bit_image(source_input, input_format).save(image_file)
    except OSError as error:
        raise InputError(
            f"cannot write in {output_directory}: {error.strerror or error}. Give --out another directory."
        ) from None
    return counterexample
