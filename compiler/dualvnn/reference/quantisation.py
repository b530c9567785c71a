"""Analysis of whether an `unsat` result also covers the set's images after clipping and after 8-bit rounding."""

from dataclasses import dataclass

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.reference.model import ReferenceModel
from dualvnn.reference.replay import MAX_8BIT_VALUE

_LEVEL_TOLERANCE = 1e-3  # grey levels; exceeds the float32 rounding error of the bounds


@dataclass(frozen=True)
class QuantisationCoverage:
    """The range excess and noise radius of a verified set, in grey levels, or None if the pixel range is unknown."""

    range_excess: float | None  # how far the noise-free images of the set leave the pixel range
    noise_radius: float | None  # the minimum over all pixels

    @property
    def covers_clipping(self) -> bool:
        """Whether the set contains its images after clipping to the pixel range.

        If a pixel's noise-free value is in range, clipping moves the noisy value towards it, and so stays in the set.
        """
        return self.range_excess is not None and self.range_excess <= _LEVEL_TOLERANCE

    @property
    def covers_rounding(self) -> bool:
        """Whether the noise radius is at least half a grey level, the maximum error of 8-bit rounding."""
        return self.noise_radius is not None and self.noise_radius >= 0.5 - 1e-9

    def format_lines(self) -> list[str]:
        """Return the lines that state whether the proof covers clipping and 8-bit rounding."""
        if self.range_excess is None or self.noise_radius is None:
            return ["The proof covers neither clipping nor 8-bit rounding: the pixel range is not known."]
        clipping = "The proof covers clipping to the pixel range."
        if not self.covers_clipping:
            clipping = (
                "The proof does not cover clipping: without noise, images of the set leave the pixel range by up to "
                f"{self.range_excess:.3g} grey levels. --clip covers it."
            )
        rounding = "The proof does not cover 8-bit rounding, which needs noise of at least 0.5/255 on every input."
        if self.covers_rounding:
            remaining_noise = max(0, self.noise_radius - 0.5)
            rounding = f"The proof covers 8-bit rounding of images with noise up to {remaining_noise:.3g}/255."
        return [clipping, rounding]


def compute_quantisation_coverage(models: list[ReferenceModel], boxes: list[FloatArray]) -> QuantisationCoverage:
    """Return the coverage of a proof of all instances in `models`, which share their input format and noise.

    `boxes` contains each instance's input bounds, shape [2, inputs].
    """
    input_format, perturbation = models[0].input_format, models[0].instance.perturbation
    if input_format.pixel_max is None:
        return QuantisationCoverage(None, None)
    min_input, max_input = input_format.compute_input_range()
    level_size = (max_input - min_input) / MAX_8BIT_VALUE
    excess = 0.0
    for model, box in zip(models, boxes, strict=True):
        lower, upper = _compute_noise_free_bounds(model, box)
        excess = max(excess, float((np.maximum(min_input - lower, upper - max_input) / level_size).max()))
    has_full_noise = round((perturbation.coverage or 0) * input_format.element_count) == input_format.element_count
    noise_radius = (
        float((perturbation.noise * input_format.compute_noise_unit() / level_size).min()) if has_full_noise else 0.0
    )
    return QuantisationCoverage(excess, noise_radius)


def _compute_noise_free_bounds(model: ReferenceModel, box: FloatArray) -> FloatArray:
    """Return the exact bounds, shape [2, d], of the source network's input over the set without its noise."""
    if model.instance.encoding == "plain":
        return np.tile(model.input_format.to_input_tensor(model.pixels), (2, 1))
    variable_count = model.instance.variables.generator_count
    center = np.pad(box.mean(axis=0)[:variable_count], (0, box.shape[1] - variable_count))
    center_image, radius = model.compute_unclipped_input(center), np.zeros(model.input_format.element_count)
    for index in range(variable_count):
        corner = center.copy()
        corner[index] = box[1, index]
        radius += abs(model.compute_unclipped_input(corner) - center_image)
    bounds = np.stack([center_image - radius, center_image + radius])
    return bounds.clip(*model.input_format.compute_input_range()) if model.instance.perturbation.clip else bounds
