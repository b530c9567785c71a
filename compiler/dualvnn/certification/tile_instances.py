"""The verifier instance of one tile of one image."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import cast

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.certification.blurred_images import BlurredImage
from dualvnn.graphs.encodings import select_encoding
from dualvnn.graphs.margin_head import HEAD_LABEL, HEAD_OUTPUT_SHAPE, append_margin_head
from dualvnn.options import VnnlibVersion
from dualvnn.perturbations.configs import Perturbation
from dualvnn.perturbations.kernel_boxes import KernelBox
from dualvnn.perturbations.lowering import lower_perturbation
from dualvnn.verifiers import Task, Verifier
from dualvnn.verifiers.adapters import ADAPTERS
from dualvnn.verifiers.records import TileStrategy
from dualvnn.vnnlib.writer import render_spec

_MAX_CORNER_VARIABLES = 5
_HEAD_THRESHOLD_FRACTION = 0.05  # of the smallest gap between the logits at a corner
_NEGLIGIBLE_BLUR_FRACTION, _DOMINANT_BLUR_FACTOR = 0.25, 2  # the radius of the box, relative to that of the noise


class TileInstance:
    """The kernels of `box` on `image`, plus the image's noise. One of the two must have a variable."""

    def __init__(self, image: BlurredImage, box: KernelBox) -> None:
        self._image = image
        perturbation = Perturbation(type="dual", padding=image.padding, noise=image.noise, coverage=1)
        affine_set = lower_perturbation(perturbation, box, image.pixels, image.input_format, "")
        # Each variable is scaled to the root mean square of its effect, so that the longest edge has the most effect.
        scales = np.sqrt((affine_set.generators**2).mean(axis=1))
        scales = np.maximum(scales, 1e-3 * scales.max(initial=0) or 1)
        self._affine_set = replace(
            affine_set,
            generators=affine_set.generators / scales[:, None],
            bounds=affine_set.bounds * scales,
            # The lowering clips the noise of a box without variables, but all tiles need the same noise.
            noise_bounds=np.stack([-image.noise_radius, image.noise_radius]) if image.noise else None,
        )
        self._encoding = select_encoding("auto", image.classifier.prepared, len(box), noise=bool(image.noise))

        half_edges = np.diff(affine_set.bounds, axis=0).T / 2 * affine_set.generators
        self._radius = math.sqrt((half_edges**2).mean(axis=1).sum())  # root mean square, in input units
        signs = np.array(list(product((-1, 1), repeat=min(len(box), _MAX_CORNER_VARIABLES))))
        corners = affine_set.compute_center() + signs @ half_edges[:_MAX_CORNER_VARIABLES]
        self.corner_margin = float(image.compute_input_margins(corners).max())  # without noise

    @property
    def difficulty(self) -> float:
        """An estimate of a proof's cost. Slack grows with the squared radius, and must fit in -`corner_margin`."""
        return self._radius / math.sqrt(-self.corner_margin)

    @property
    def is_dominated_by_noise(self) -> bool:
        """Whether the box is so small beside the noise that splitting it would hardly ease a proof."""
        return bool(self._radius < _NEGLIGIBLE_BLUR_FRACTION * self._image.noise_radius.mean())

    def write_task(self, directory: Path, verifier: Verifier, timeout: float, *, is_tuned: bool) -> Task:
        """Write the network and the spec for `verifier` to `directory`, and return their task.

        With `is_tuned`, the task asks for the adapter's settings for tiles, and its classes may be merged.
        """
        image, network, encoding = self._image, self._image.classifier.network, self._encoding
        chunks, label, output_shape = (
            encoding.build_model(self._affine_set),
            image.label,
            image.classifier.prepared.output_shape,
        )
        prefers_head = is_tuned and verifier.uses_adapter_settings and ADAPTERS[verifier.adapter].splits_each_disjunct
        strategy: TileStrategy = "input split"
        if image.noise:
            strategy = "single pass" if self._radius > _DOMINANT_BLUR_FACTOR * image.noise_radius.mean() else "complete"
        if prefers_head and strategy != "complete" and output_shape == (1, network.class_count):
            threshold = _HEAD_THRESHOLD_FRACTION * -self.corner_margin * (image.clean_magnitude or 1)
            chunks = [append_margin_head(chunks, network.class_count, label, threshold)]
            label, output_shape = HEAD_LABEL, HEAD_OUTPUT_SHAPE
        onnx_path, spec_path = directory / "tile.onnx", directory / "tile.vnnlib"
        with onnx_path.open("wb") as file:
            file.writelines(chunks)
        bounds, version = encoding.compute_input_bounds(self._affine_set), cast(VnnlibVersion, verifier.vnnlib)
        spec_path.write_text(render_spec(version, bounds, label, encoding.input_shape, output_shape))
        input_count, free_count = bounds.shape[1], int((bounds[0] < bounds[1]).sum())
        return Task(
            onnx_path,
            spec_path,
            timeout,
            input_count,
            free_count,
            outputs=math.prod(output_shape),
            tile_strategy=strategy if is_tuned else None,
        )

    def extract_noise(self, witness: FloatArray) -> FloatArray:
        """Return the noise variables of the verifier's flat `witness`, clipped to their bounds, shape [d]."""
        radius = self._image.noise_radius
        noise = witness - self._affine_set.clean_input if self._encoding.name == "plain" else witness[-len(radius) :]
        return np.asarray(np.nan_to_num(noise).clip(-radius, radius))
