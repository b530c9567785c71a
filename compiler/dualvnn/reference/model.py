"""The SciPy reference implementation of L(s), which maps an instance's input to the source network's input.

It reads only the manifest and its source files. Each degradation is implemented from its equation in
docs/degradations.md, independently of the compiler's generators.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
import scipy.ndimage
import scipy.special

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.manifest import FileRecord, InstanceRecord, KernelBoxRecord, Manifest, TileRange
from dualvnn.errors import InputError
from dualvnn.files.numpy_files import load_array
from dualvnn.graphs.network import Network, read_network
from dualvnn.input_format import InputFormat
from dualvnn.perturbations.degradations import Degradation, validate_degradations
from dualvnn.reference.blurs import RealBlur, ReferenceBlur, parse_reference_blur, sample_real_blurs

ScipyMode = Literal["nearest", "mirror", "constant"]  # the boundary modes of scipy.ndimage

_SCIPY_MODES: dict[str, ScipyMode] = {"edge": "nearest", "reflect": "mirror", "zero": "constant"}
_OFF_CENTER_MASK = np.arange(9) != 4  # for a flattened 3x3 kernel


@dataclass(frozen=True, eq=False)
class ReferenceModel:
    """The reference implementation for one instance. In its methods, `s` is a flat input of that instance."""

    instance: InstanceRecord
    box: KernelBoxRecord
    input_format: InputFormat
    pixels: FloatArray  # the clean image, [C, H, W]
    network: Network  # the source network
    jpeg: FloatArray | None = None  # the decoded JPEG that was stored at compile time
    sample_range: Callable[[TileRange], list[RealBlur]] = lambda _: []

    @cached_property
    def real_blurs(self) -> list[RealBlur]:
        """Samples of the kernels in the instance's tile, computed from their formulas; empty without a tile."""
        ranges = self.instance.tile.ranges if self.instance.tile else ()
        return [blur for tile_range in ranges for blur in self.sample_range(tile_range)]

    def compute_generator_bounds(self) -> FloatArray:
        """Return the bounds of the kernel and degradation variables, shape [2, q]."""
        kernel = np.reshape([(variable.lower, variable.upper) for variable in self.box.variables], (-1, 2)).T
        return np.hstack([kernel, *map(compute_variable_bounds, self.instance.perturbation.also)])

    def extract_degradation_values(self, s: FloatArray) -> dict[Degradation, FloatArray]:
        """Return the values in `s` of the variables of each degradation."""
        values, start = {}, len(self.box.variables)
        for degradation in self.instance.perturbation.also:
            stop = start + compute_variable_bounds(degradation).shape[1]
            values[degradation], start = s[start:stop].astype(float), stop
        return values

    def compute_kernel(self, s: FloatArray) -> FloatArray:
        """Return K(z) = Id + sum_i z_i B_i, shape [height, width], for the kernel variables z in `s`."""
        rows, columns = self.box.shape
        kernel = np.zeros((rows, columns))
        kernel[rows // 2, columns // 2] = 1
        for z, variable in zip(s[: len(self.box.variables)].tolist(), self.box.variables, strict=True):
            for row, column, weight in variable.entries:
                kernel[row, column] += z * weight
        return kernel

    def compute_blurred_input(self, kernel: FloatArray) -> FloatArray:
        """Return the source network's flat input, shape [d], for the clean image convolved with `kernel`."""
        return self._to_flat_input(scipy.ndimage.convolve(self._clean_image, kernel[None], mode=self._scipy_mode))

    def compute_source_input(self, s: FloatArray, kernel: FloatArray | None = None) -> FloatArray:
        """Return L(s), the source network's flat input, shape [d], clipped if the instance uses --clip."""
        x = self.compute_unclipped_input(s, kernel)
        return x.clip(*self.input_format.compute_input_range()) if self.instance.perturbation.clip else x

    def compute_unclipped_input(self, s: FloatArray, kernel: FloatArray | None = None) -> FloatArray:
        """Return L(s) before clipping, shape [d], with `kernel` in place of K(z) unless it is None.

        The kernel and each degradation are applied to the clean image separately, and their changes are summed.
        """
        if self.instance.encoding == "plain":
            return s
        channel_step, max_pixel_value = (
            self.input_format.rgb_step,
            1.0 if self.input_format.raw else self.input_format.pixel_max or 1.0,
        )
        clean_image = _DegradableImage(self._clean_image[::channel_step], max_pixel_value, self._scipy_mode, self.jpeg)
        degraded = (
            clean_image.apply_degradation(degradation, w)[::channel_step]
            for degradation, w in self.extract_degradation_values(s).items()
        )
        changes = sum(self._to_flat_input(image) - self._to_flat_input(self._clean_image) for image in degraded)
        noise = s[-self.input_format.element_count :] if self.instance.variables.noise else 0
        blurred = self.compute_blurred_input(self.compute_kernel(s) if kernel is None else kernel)
        return np.asarray(blurred + changes + noise)

    @property
    def _scipy_mode(self) -> ScipyMode:
        return _SCIPY_MODES[self.instance.perturbation.padding or "edge"]

    @cached_property
    def _clean_image(self) -> FloatArray:
        return self.input_format.normalise_pixels(self.pixels) if self.input_format.raw else self.pixels

    def _to_flat_input(self, image: FloatArray) -> FloatArray:
        return self.input_format.flatten_images(
            image if self.input_format.raw else self.input_format.normalise_pixels(image)
        )


class ReferenceModelLoader:
    """A factory of reference models for the benchmark in `directory`, with LRU caches of networks and images."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self._directory, self._manifest = directory, manifest
        self._get_network = lru_cache(maxsize=8)(self._load_network)
        self._get_image = lru_cache(maxsize=8)(self._load_image)
        self._get_kernels = lru_cache(maxsize=8)(self._load_kernels)
        self._get_real_blurs = lru_cache(maxsize=256)(self._sample_range)

    def __call__(self, instance: InstanceRecord) -> ReferenceModel:
        """Return the reference model of `instance`. Raise InputError if its record or source files are invalid."""
        image_record = self._manifest.images[instance.image]
        input_format = self._manifest.networks[image_record.network].format
        validate_degradations(instance.perturbation.also, input_format)
        if instance.perturbation.clip and input_format.raw:
            raise InputError(f"{instance.name} has clip set in the manifest, but its input format has no pixel range.")
        pixels = self._get_image(image_record.file, "clean image", input_format)
        jpeg = self._get_image(instance.jpeg, "decoded JPEG", input_format) if instance.jpeg else None
        box = self._manifest.kernel_boxes[instance.kernel_box]
        network = self._get_network(image_record.network)
        return ReferenceModel(instance, box, input_format, pixels, network, jpeg, self._get_real_blurs)

    def load_blur(self, tile_range: TileRange) -> ReferenceBlur:
        """Return the blur of `tile_range`. Raise InputError if the range or its kernel file is invalid."""
        return parse_reference_blur(tile_range, self._get_kernels(tile_range.kernels) if tile_range.kernels else None)

    def _sample_range(self, tile_range: TileRange) -> list[RealBlur]:
        return list(sample_real_blurs(self.load_blur(tile_range), tile_range))

    def _load_kernels(self, file: FileRecord) -> FloatArray:
        return np.array(load_array(self._directory / file.path, "kernel file"), float)

    def _load_image(self, file: FileRecord, description: str, input_format: InputFormat) -> FloatArray:
        image = np.array(load_array(self._directory / file.path, description), float)
        if image.shape != input_format.shape:
            raise InputError(f"{file.path} has shape {list(image.shape)}, not {list(input_format.shape)}.")
        image.flags.writeable = False  # the cached array is shared between models
        return image

    def _load_network(self, key: str) -> Network:
        record = self._manifest.networks[key]
        return Network(read_network(self._directory / record.file.path), record.input_shape, record.output)


def compute_variable_bounds(degradation: Degradation) -> FloatArray:
    """Return the bounds of the variables of `degradation`, shape [2, variables]."""
    a = degradation.amount
    match degradation.name:
        case "brightness" | "contrast" | "cast" | "bias":
            return np.outer([-a, a], np.ones({"cast": 3, "bias": 9}.get(degradation.name, 1)))
        case "haze":
            return np.array([[0], [a]])
        case "shift":
            return np.outer([0, 1], np.outer([a, 1, a], [a, 1, a]).ravel()[_OFF_CENTER_MASK])
        case "jpeg":
            return np.array([[0.0], [1.0]])


@dataclass(frozen=True, eq=False)
class _DegradableImage:
    """A clean image and the parameters that the degradation equations need."""

    image: FloatArray  # [C, H, W], grey or RGB
    max_pixel_value: float
    mode: ScipyMode
    jpeg: FloatArray | None  # the decoded JPEG, from 0 to 255

    def apply_degradation(self, degradation: Degradation, w: FloatArray) -> FloatArray:
        """Return the image after `degradation` with the variable values `w`, shape [C, H, W]."""
        image = self.image
        match degradation.name:
            case "brightness":
                result = image + w[0] * self.max_pixel_value
            case "contrast":
                mean_luma = np.average(image, axis=0, weights=[299, 587, 114][: len(image)]).mean()
                result = mean_luma + (1 + w[0]) * (image - mean_luma)
            case "cast":
                result = image * (1 + w[:, None, None])
            case "haze":
                result = (1 - w[0]) * image + w[0] * self.max_pixel_value
            case "bias":
                row_basis, column_basis = map(_compute_bernstein_basis, image.shape[1:])
                result = image * (1 + row_basis @ w.reshape(3, 3) @ column_basis.T)
            case "shift":
                kernel = np.insert(w, 4, 1 - w.sum()).reshape(1, 3, 3)
                result = scipy.ndimage.convolve(image, kernel, mode=self.mode)
            case "jpeg":
                assert self.jpeg is not None
                result = (1 - w[0]) * image + w[0] * self.jpeg * self.max_pixel_value / 255
        return np.asarray(result)


def _compute_bernstein_basis(side: int) -> FloatArray:
    """Return the quadratic Bernstein polynomials at `side` evenly spaced points of [0, 1], shape [side, 3]."""
    u, k = np.linspace(0, 1, side)[:, None], np.arange(3)
    return np.asarray(scipy.special.comb(2, k) * u**k * (1 - u) ** (2 - k))
