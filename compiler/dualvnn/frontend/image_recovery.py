"""Recover the image from a spec's input box, and find the normalisations that are consistent with it.

The image is not the midpoint of its box, because boxes are clipped to the pixel range. With eps as the box's radius, a
pixel is upper - eps where its lower bound was clipped, and lower + eps where its upper bound was. The midpoint is used
only for a box without a single radius.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.input_format import InputFormat
from dualvnn.normalisations import NORMALISATIONS
from dualvnn.vnnlib.robustness import Spec

GRID_TOLERANCE = 0.03  # in grey levels; sufficient for bounds written with four decimals
_RANGE_TOLERANCE = 0.25 / 255
_PARAMETER_TOLERANCE = 1e-6
_MAX_PARAMETER_COUNT = 36  # a box with more inputs can be a binary image


@dataclass(frozen=True, eq=False)
class RecoveredImage:
    """An image recovered from an input box, as `pixels` [C, H, W], with the diagnostics of the recovery."""

    pixels: FloatArray
    grid_error: float  # the largest distance from an 8-bit value, in grey levels
    is_in_range: bool
    has_unconstrained_pixels: bool  # Some pixel spans the whole range, so its value cannot be recovered.
    has_nonuniform_radius: bool = False  # The box has no single radius, so `pixels` is its midpoint.
    has_unclipped_radius: bool = True  # Some pixel varies without reaching an end of the range.

    @property
    def is_on_grid(self) -> bool:
        """Whether every pixel is in range and within GRID_TOLERANCE of an 8-bit value."""
        return self.is_in_range and self.grid_error <= GRID_TOLERANCE


def recover_image(spec: Spec, input_format: InputFormat) -> RecoveredImage:
    """Return the image around which the input box of `spec` was built, interpreted in `input_format`.

    Pixels are in [0, pixel_max], and are rounded to the 8-bit grid if all are within GRID_TOLERANCE of it. If
    `pixel_max` is None, they are neither clipped to a range nor rounded.
    """
    lower, upper = input_format.to_pixels(spec.lower), input_format.to_pixels(spec.upper)
    if input_format.pixel_max is None:
        return _recover_without_pixel_range(lower, upper)
    lower, upper = lower / input_format.pixel_max, upper / input_format.pixel_max
    lower_clipped, upper_clipped = abs(lower) < _RANGE_TOLERANCE, abs(upper - 1) < _RANGE_TOLERANCE
    radii = _estimate_radii(upper - lower, lower_clipped | upper_clipped)
    images = [_compute_center(lower, upper, lower_clipped, upper_clipped, eps) for eps in radii]
    best_index = next((i for i, image in enumerate(images) if _measure_grid_error(image) <= GRID_TOLERANCE), 0)
    is_nonuniform = _has_nonuniform_radius(upper - lower, lower_clipped | upper_clipped, radii[best_index])
    image = (lower + upper) / 2 if is_nonuniform else images[best_index]
    error = _measure_grid_error(image)
    is_in_range = bool(image.min() > -_RANGE_TOLERANCE and image.max() < 1 + _RANGE_TOLERANCE)
    image = abs(np.round(image * 255)) / 255 if error <= GRID_TOLERANCE else image.clip(0, 1)
    return RecoveredImage(
        image * input_format.pixel_max,
        error,
        is_in_range,
        bool((lower_clipped & upper_clipped).any()),
        is_nonuniform,
        bool(((upper > lower) & ~lower_clipped & ~upper_clipped).any()),
    )


def iterate_known_formats(base_format: InputFormat) -> Iterator[tuple[str, InputFormat]]:
    """Yield (command-line flags, format) for `base_format` under each known normalisation that matches its channels."""
    for name, (mean, _) in NORMALISATIONS.items():
        if len(mean) in (1, base_format.shape[0]):
            yield f"--normalise {name}", apply_normalisation(base_format, name, 1)
    yield "--normalise none --pixel-max 255", apply_normalisation(base_format, "none", 255)


def apply_normalisation(base_format: InputFormat, name: str, pixel_max: float) -> InputFormat:
    """Return a copy of `base_format` with the mean and std of normalisation `name`, scaled to `pixel_max`."""
    scale, step = 1 if name == "none" else pixel_max, base_format.rgb_step
    mean, std = (tuple(scale * value for value in values[::step]) for values in NORMALISATIONS[name])
    return base_format.model_copy(update={"mean": mean, "std": std, "pixel_max": float(pixel_max)})


def find_matching_formats(spec: Spec, base_format: InputFormat) -> dict[str, InputFormat]:
    """Return the known formats that put the image in `spec` on the 8-bit grid, keyed by their command-line flags.

    Of several formats that recover the same image, only the one with the lowest grid error is returned.
    """
    recoveries = [
        (recover_image(spec, input_format), flags, input_format)
        for flags, input_format in iterate_known_formats(base_format)
    ]
    best_by_image: dict[bytes, tuple[str, InputFormat]] = {}
    for recovered, flags, input_format in sorted(recoveries, key=lambda entry: entry[0].grid_error):
        if recovered.is_on_grid and not recovered.has_unconstrained_pixels:
            pixel_values = np.round(recovered.pixels * 255 / (input_format.pixel_max or 1)).astype(np.uint8)
            best_by_image.setdefault(pixel_values.tobytes(), (flags, input_format))
    return dict(best_by_image.values())


def is_parameter_box(spec: Spec, *, declares_image: bool) -> bool:
    """Return whether the inputs of `spec` are plainly the parameters of a transformation, and not pixels.

    Such a box is centred on the identity transformation: a few zeros and ones, or one value for all but one input.
    `declares_image` states whether the network's input shape is that of an image, which may then be blank.
    """
    center = (spec.lower + spec.upper) / 2
    is_identity_like = (abs(abs(center)[:, None] - [0, 1]).min(axis=1) <= _PARAMETER_TOLERANCE).all()
    is_constant = (abs(center - np.median(center)) > _PARAMETER_TOLERANCE).sum() <= 1
    if center.size <= _MAX_PARAMETER_COUNT:
        return bool(is_identity_like or is_constant)
    return bool(is_constant and not declares_image)


def _measure_grid_error(image: FloatArray) -> float:
    """Return the largest distance of a value of `image`, in [0, 1], from an 8-bit value, in grey levels."""
    return float(abs(image * 255 - np.round(image * 255)).max())


def _estimate_radii(widths: FloatArray, clipped: np.ndarray) -> list[FloatArray]:
    """Return the candidates for eps, most likely first, from the box `widths` and `clipped` mask, both [C, H, W]."""
    channel_radii = widths.max(axis=(1, 2), keepdims=True) / 2  # eps may be defined in input tensor units.
    global_radius = widths.max(keepdims=True) / 2
    min_width = widths.min(keepdims=True, where=widths > 0, initial=widths.max())  # eps for a black or white pixel
    # Only an unclipped pixel is 2 eps wide.
    has_unclipped_pixel = (~clipped & (widths > 0)).any(axis=(1, 2), keepdims=True)
    return (
        [np.where(has_unclipped_pixel, channel_radii, global_radius), channel_radii, min_width]
        if has_unclipped_pixel.any()
        else [min_width, channel_radii, global_radius]
    )


def _has_nonuniform_radius(widths: FloatArray, clipped: np.ndarray, eps: FloatArray) -> bool:
    """Return whether any nonzero width in `widths` is inconsistent with the radius `eps`.

    A clipped pixel must be eps to 2 eps wide. An unclipped pixel must be 2 eps wide.
    """
    min_widths = np.where(clipped, eps, 2 * eps)
    tolerance = 2 * _RANGE_TOLERANCE
    return bool(((widths > 0) & (widths < min_widths - tolerance) | clipped & (widths > 2 * eps + tolerance)).any())


def _compute_center(
    lower: FloatArray, upper: FloatArray, lower_clipped: np.ndarray, upper_clipped: np.ndarray, eps: FloatArray
) -> FloatArray:
    """Return the center [C, H, W] that the box had before clipping, given its radius `eps`."""
    image = np.where(lower_clipped, upper - eps, np.where(upper_clipped, lower + eps, (lower + upper) / 2))
    return np.asarray(np.clip(image, lower, upper))


def _recover_without_pixel_range(lower: FloatArray, upper: FloatArray) -> RecoveredImage:
    """Recover the image when the pixel range is unknown, treating a bound at its channel's extreme as clipped."""
    lower_clipped = lower == lower.min(axis=(1, 2), keepdims=True)
    upper_clipped = upper == upper.max(axis=(1, 2), keepdims=True)
    eps, span = (upper - lower).max(axis=(1, 2), keepdims=True) / 2, (upper.max() - lower.min()) or 1
    unconstrained_mask = lower_clipped & upper_clipped
    # In a constant channel every bound is an extreme, so such channels are excluded.
    has_unconstrained_pixels = bool((unconstrained_mask & ~unconstrained_mask.all(axis=(1, 2), keepdims=True)).any())
    is_nonuniform = _has_nonuniform_radius((upper - lower) / span, lower_clipped | upper_clipped, eps / span)
    return RecoveredImage(
        (lower + upper) / 2 if is_nonuniform else _compute_center(lower, upper, lower_clipped, upper_clipped, eps),
        np.inf,
        True,
        has_unconstrained_pixels,
        is_nonuniform,
        bool(((upper > lower) & ~lower_clipped & ~upper_clipped).any()),
    )
