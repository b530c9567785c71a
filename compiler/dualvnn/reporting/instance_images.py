"""Render instances and witnesses as 8-bit images, with the same reference model that witness replay uses."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.instances import BenchmarkInstance, read_instance_file
from dualvnn.benchmark.manifest import Manifest
from dualvnn.reference.counterexamples import to_8bit_image
from dualvnn.reference.model import ReferenceModel, ReferenceModelLoader
from dualvnn.reporting.result_validation import ReportEntry
from dualvnn.verification.store import ResultStore
from dualvnn.vnnlib.properties import VnnlibProperty

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class InstanceRenderer:
    """Renders the clean and perturbed input tensors of one benchmark instance."""

    instance: BenchmarkInstance
    reference_model: ReferenceModel

    @cached_property
    def box(self) -> FloatArray:
        """The input bounds in the instance's spec, shape [2, n]."""
        spec_text = read_instance_file(self.instance.directory / self.instance.vnnlib).decode()
        return VnnlibProperty(spec_text, self.instance.vnnlib).box

    @cached_property
    def clean_tensor(self) -> FloatArray:
        """The source network's input tensor for the unperturbed image."""
        return self.reference_model.input_format.to_input_tensor(self.reference_model.pixels)

    def render_image(self, input_tensor: FloatArray) -> Image.Image:
        """Return the source network's `input_tensor` as an 8-bit image.

        If the pixel range is unknown, map the minimum of `clean_tensor` to 0 and its maximum to 255.
        """
        input_format = self.reference_model.input_format
        if input_format.pixel_max is None:
            minimum, maximum = float(self.clean_tensor.min()), float(self.clean_tensor.max())
            input_tensor = (input_tensor - minimum) / (maximum - minimum or 1)
            input_format = input_format.model_copy(update={"mean": (0.0,), "std": (1.0,), "pixel_max": 1.0})
        return to_8bit_image(input_tensor, input_format)


class RendererFactory:
    """Creates renderers for the instances of one benchmark, and loads their witnesses from a result store."""

    def __init__(self, instances: list[BenchmarkInstance], manifest: Manifest | None, store: ResultStore) -> None:
        self._reference_models = ReferenceModelLoader(instances[0].directory, manifest) if manifest else None
        self._store = store
        self._unreadable_witnesses: set[str | None] = set()

    def create_renderer(self, instance: BenchmarkInstance) -> InstanceRenderer:
        """Return a renderer for `instance`, which must have a manifest."""
        assert self._reference_models and instance.manifest
        return InstanceRenderer(instance, self._reference_models(instance.manifest.instances[0]))

    def load_counterexample(
        self, entry: ReportEntry, *, clip_to_box: bool = True
    ) -> tuple[InstanceRenderer, FloatArray] | None:
        """Return the renderer and witness of `entry`, or None if it has no counterexample that can be rendered.

        If `clip_to_box` is true, clip the witness to the input box, as replay does. This requires reading the spec, and
        changes each coordinate by at most 1e-4.
        """
        result = entry.result
        if entry.row.kind is None or entry.instance.manifest is None or result.witness in self._unreadable_witnesses:
            return None
        try:
            witness = np.asarray(self._store.load_witness(result), float)
        except OSError, ValueError, EOFError:
            self._unreadable_witnesses.add(result.witness)
            logger.warning(
                f"{self._store.directory / str(result.witness)} is missing or damaged, so its image is omitted."
            )
            return None
        renderer = self.create_renderer(entry.instance)
        if clip_to_box and result.replay and result.replay.outside:
            witness = witness.clip(*renderer.box)
        return renderer, witness
