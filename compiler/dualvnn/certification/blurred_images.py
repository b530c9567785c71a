"""One image under real kernels and noise: its network inputs and their margins."""

from dataclasses import dataclass

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.certification.classifiers import Classifier
from dualvnn.options import Padding
from dualvnn.perturbations.blurs.ranges import Blur
from dualvnn.perturbations.lowering import convolve_image
from dualvnn.reference.replay import MARGIN_TOLERANCE, compute_margin, postprocess_input

# A counterexample's relative margin exceeds this, so that it still exceeds the tolerance on another runtime.
COUNTEREXAMPLE_MARGIN = 2 * MARGIN_TOLERANCE
_MAX_BATCH_SIZE, _MAX_BATCH_VALUES = 128, 2**19


@dataclass(frozen=True, eq=False)
class BlurPoint:
    """One real kernel of a blur, and optionally one noise vector."""

    amount: float
    angle: float = 0.0  # in degrees; read only by motion blur
    noise: FloatArray | None = None  # [d], in input units


class BlurredImage:
    """Evaluates `classifier` on `pixels` [C, H, W] under kernels and noise.

    Margins are relative to the magnitude of the logits, and are positive if `label` is not the prediction.
    """

    def __init__(self, classifier: Classifier, pixels: FloatArray, label: int, padding: Padding, noise: float) -> None:
        self.classifier, self.pixels, self.label, self.padding, self.noise = classifier, pixels, label, padding, noise
        input_format = self.input_format = classifier.input_format
        image, scale = input_format.to_perturbation_domain(pixels)
        self.scaled_image = image / scale  # in input units
        self.clean_input = input_format.to_input_tensor(pixels)
        self._offset = input_format.flatten_images(input_format.normalise_pixels(pixels) - self.scaled_image)
        self.noise_radius = noise * input_format.compute_noise_unit()  # [d]
        self.clean_magnitude = float(abs(classifier.network.compute_logits(self.clean_input)).max())
        self.batch_size = int(np.clip(_MAX_BATCH_VALUES // input_format.element_count, 1, _MAX_BATCH_SIZE))

    def compute_inputs(self, blur: Blur, points: list[BlurPoint]) -> FloatArray:
        """Return the flat network input of each of `points`, shape [n, d]."""
        kernels = blur.build_kernels(*np.array([(point.amount, point.angle) for point in points], float).T)
        inputs = self._offset + self.input_format.flatten_images(
            convolve_image(self.scaled_image, kernels, self.padding)
        )
        for row, point in zip(inputs, points, strict=True):
            if point.noise is not None:
                row += point.noise
        return np.asarray(inputs)

    def compute_point_margins(self, blur: Blur, points: list[BlurPoint]) -> FloatArray:
        """Return the margin of each of `points`, shape [n], computed in batches."""
        batches = (points[start : start + self.batch_size] for start in range(0, len(points), self.batch_size))
        return np.concatenate([self.compute_input_margins(self.compute_inputs(blur, batch)) for batch in batches])

    def compute_input_margins(self, inputs: FloatArray) -> FloatArray:
        """Return the margin of each of the flat `inputs`, shape [n], computed in one batch."""
        return self._compute_relative_margins(self.classifier.compute_batch_logits(inputs))

    def replay_input(self, flat_input: FloatArray) -> float:
        """Return the margin of `flat_input` on the unmodified source network."""
        return float(self._compute_relative_margins(self.classifier.network.compute_logits(flat_input).astype(float)))

    def is_counterexample(self, flat_input: FloatArray) -> bool:
        """Return whether the source network clearly misclassifies `flat_input`.

        That must also hold after its final activations, which can tie, and after rounding if it takes integers.
        """
        network, inputs = self.classifier.network, [flat_input]
        if network.file.has_integer_input:
            has_pixel_range = self.input_format.pixel_max is not None
            inputs.append(
                postprocess_input(flat_input, self.input_format, rounded=True)
                if has_pixel_range
                else flat_input.round()
            )
        return all(
            self.replay_input(values) > COUNTEREXAMPLE_MARGIN and network.predict_with_activations(values) != self.label
            for values in inputs
        )

    def _compute_relative_margins(self, logits: FloatArray) -> FloatArray:
        magnitudes = np.maximum(abs(logits).max(axis=-1), self.clean_magnitude or 1)
        return np.asarray(compute_margin(logits, self.label) / magnitudes)
