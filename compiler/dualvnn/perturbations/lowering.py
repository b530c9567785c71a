"""Lowering of a perturbation on an image to an affine set.

The kernel generators are (P * B_i) / std, and the noise radius is E pixel_max / std.
"""

from collections.abc import Callable

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.hashing import create_seeded_rng
from dualvnn.input_format import InputFormat
from dualvnn.options import Padding
from dualvnn.perturbations.affine_set import AffineSet
from dualvnn.perturbations.configs import Perturbation, PerturbationConfig
from dualvnn.perturbations.degradations import DegradationInput, compute_decoded_jpeg, validate_degradations
from dualvnn.perturbations.kernel_boxes import KernelBox


def validate_config(config: PerturbationConfig, input_format: InputFormat) -> None:
    """Raise InputError if the kernel, degradations or noise of `config` do not apply to images of `input_format`."""
    (_, rows, columns), (_, height, width) = config.default_kernel_box.basis.shape, input_format.shape
    if rows > height or columns > width:
        raise InputError(
            f"the {rows}x{columns} kernel is larger than the {height}x{width} image. Give a smaller kernel."
        )
    perturbation = config.perturbation
    validate_degradations(perturbation.also, input_format)
    validate_noise_radius(perturbation.noise, input_format)
    if perturbation.noise and not count_noisy_inputs(perturbation, input_format.element_count):
        raise InputError(
            f"--coverage {perturbation.coverage:g} reaches none of the {input_format.element_count} inputs. Raise it."
        )


def validate_noise_radius(noise: float, input_format: InputFormat) -> None:
    """Raise InputError if `noise` exceeds the pixel range, unless `input_format` is raw."""
    if noise > 1 and not input_format.raw:
        raise InputError(
            f"--noise {noise:g} exceeds the full pixel range, which is 1. "
            f"For {noise:g} grey levels, write {noise:g}/255."
        )


def count_noisy_inputs(perturbation: Perturbation, input_count: int) -> int:
    """Return how many of `input_count` inputs receive noise at `perturbation.coverage`."""
    return round((perturbation.coverage or 0) * input_count)


def lower_perturbation(
    perturbation: Perturbation,
    box: KernelBox,
    pixels: FloatArray,
    input_format: InputFormat,
    image_seed: str,
    factor: float = 1,
) -> AffineSet:
    """Return the affine set of `perturbation` with the kernel box `box` on `pixels`, shape [C, H, W].

    `image_seed` seeds the noise mask. `factor` scales the bounds of all variables and does not change the generators.
    """
    clean_input = input_format.to_input_tensor(pixels)
    image, scale = input_format.to_perturbation_domain(pixels)
    padding, rgb = perturbation.padding or "edge", image[:: input_format.rgb_step]
    source = DegradationInput(
        rgb,
        1.0 if input_format.raw else input_format.pixel_max or 1.0,
        lambda kernels: convolve_image(rgb, kernels, padding),
    )
    degradation_generators = [
        degradation.compute_generators(source)[:, :: input_format.rgb_step] / scale for degradation in perturbation.also
    ]
    generators = input_format.flatten_images(
        np.concatenate([convolve_image(image / scale, box.basis, padding), *degradation_generators])
    )
    bounds: FloatArray = np.hstack(
        [
            np.stack([box.lower, box.upper]),
            *(np.transpose(degradation.compute_bounds()) for degradation in perturbation.also),
        ]
    )
    noise = factor * _compute_noise_bounds(perturbation, input_format, image_seed) if perturbation.noise else None
    if noise is not None and not len(generators) and not input_format.raw:
        # A noise-only set is a standard L-infinity box around the image, which is clipped to the pixel range.
        min_offset, max_offset = input_format.compute_input_range() - clean_input
        noise = noise.clip(np.minimum(min_offset, 0), np.maximum(max_offset, 0))
    return AffineSet(
        clean_input,
        generators,
        scale_bounds(bounds, factor),
        noise,
        input_format.compute_input_range() if perturbation.clip else None,
    )


def list_graph_key_parts(
    perturbation: Perturbation, load_pixels: Callable[[], FloatArray], input_format: InputFormat
) -> list[object]:
    """Return the values, other than the image and the kernels, that determine the instance's graph.

    A degradation's amount affects only the input bounds, so its name suffices. A decoded JPEG is part of the weights,
    so it is included, and only then is `load_pixels` called.
    """
    degradations = perturbation.also
    key_parts: list[object] = [
        compute_decoded_jpeg(degradations, load_pixels(), input_format)
        if degradation.name == "jpeg"
        else degradation.name
        for degradation in degradations
    ]
    return [*key_parts, "clip"] if perturbation.clip else key_parts


def convolve_image(image: FloatArray, kernels: FloatArray, padding: Padding) -> FloatArray:
    """Convolve each channel of `image` [C, H, W] with each of `kernels` [q, h, w], and return [q, C, H, W].

    This is convolution, not cross-correlation: the kernels are flipped.
    """
    (_, height, width), (_, rows, columns) = image.shape, kernels.shape
    pad_widths = [(0, 0), (rows // 2, rows // 2), (columns // 2, columns // 2)]
    padded = np.pad(image, pad_widths, "constant" if padding == "zero" else padding)
    result = np.zeros((len(kernels), *image.shape))
    for index, row, column in np.argwhere(kernels):
        top, left = rows - 1 - row, columns - 1 - column  # convolution flips the kernel
        result[index] += kernels[index, row, column] * padded[:, top : top + height, left : left + width]
    return result


def scale_bounds(bounds: FloatArray, factor: float) -> FloatArray:
    """Return `bounds`, shape [2, q], scaled by `factor` about zero, or about their center if they exclude zero.

    The result for a larger factor contains that for a smaller one, even after floating-point rounding.
    """
    center = 0 if ((bounds[0] <= 0) & (bounds[1] >= 0)).all() else bounds.mean(axis=0)
    return bounds if factor == 1 else np.asarray(center + factor * (bounds - center))


def _compute_noise_bounds(perturbation: Perturbation, input_format: InputFormat, image_seed: str) -> FloatArray:
    """Return the noise bounds in input tensor units, shape [2, d], with 0 for inputs outside the noise mask."""
    radius = perturbation.noise * input_format.compute_noise_unit()
    noisy_count = count_noisy_inputs(perturbation, input_format.element_count)
    if noisy_count < input_format.element_count:
        # The permutation depends only on the image seed, so masks are nested and independent of the kernel.
        radius[create_seeded_rng("mask", image_seed).permutation(input_format.element_count)[noisy_count:]] = 0
    return np.stack([-radius, radius])
