"""The degradations of `--also`. Each adds sum_i w_i G_i to the pixels P, with every variable w_i in an interval."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from dualvnn.arrays import FloatArray, to_pil_image
from dualvnn.errors import InputError, format_suggestion
from dualvnn.input_format import InputFormat
from dualvnn.options import MAX_MAGNITUDE, parse_number
from dualvnn.perturbations.kernels import build_identity_kernel

# The order of the names is the order of the variables.
DegradationName = Literal["brightness", "contrast", "cast", "haze", "bias", "shift", "jpeg"]

_MAX_JPEG_SIDE = 65_500
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_NEIGHBOUR_OFFSETS = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]


@dataclass(frozen=True, eq=False)
class DegradationInput:
    """The clean image and the operations from which degradation generators are computed."""

    pixels: FloatArray  # P: [C, H, W], grey or RGB regardless of the network's channel order
    max_pixel_value: float  # 1 under --raw, where brightness, like noise, is in input tensor units
    convolve_pixels: Callable[[FloatArray], FloatArray]  # maps kernels [n, h, w] to P * K, [n, C, H, W]


def _compute_brightness_generators(source: DegradationInput, _: float) -> FloatArray:
    return np.full((1, *source.pixels.shape), source.max_pixel_value)


def _compute_contrast_generators(source: DegradationInput, _: float) -> FloatArray:
    means = source.pixels.mean(axis=(1, 2))
    return np.asarray(source.pixels[None] - (means @ _LUMA_WEIGHTS if len(means) == 3 else means[0]))


def _compute_cast_generators(source: DegradationInput, _: float) -> FloatArray:
    return np.asarray(np.eye(3)[:, :, None, None] * source.pixels)


def _compute_haze_generators(source: DegradationInput, _: float) -> FloatArray:
    return source.max_pixel_value - source.pixels[None]


def _compute_bias_generators(source: DegradationInput, _: float) -> FloatArray:
    """Return the image times each product of quadratic Bernstein polynomials, shape [9, C, H, W].

    The polynomials are non-negative and sum to 1, so the bias field stays within the bounds of its nine variables.
    """
    axes = (np.linspace(0, 1, side) for side in source.pixels.shape[1:])
    row_basis, column_basis = (((1 - u) ** 2, 2 * u * (1 - u), u**2) for u in axes)
    return np.stack([np.outer(b_i, b_j) * source.pixels for b_i in row_basis for b_j in column_basis])


def _compute_shift_generators(source: DegradationInput, _: float) -> FloatArray:
    """Return each one-pixel shift of the image minus the image, shape [8, C, H, W].

    A bilinear shift is a convex combination of the image and these shifts, so the generators represent it exactly.
    """
    shift_kernels = np.stack([np.roll(build_identity_kernel((3, 3)), offset, (0, 1)) for offset in _NEIGHBOUR_OFFSETS])
    return np.asarray(source.convolve_pixels(shift_kernels) - source.pixels)


def _compute_jpeg_generators(source: DegradationInput, quality: float) -> FloatArray:
    decoded = _round_trip_jpeg(source.pixels / source.max_pixel_value, quality)
    return np.asarray(decoded[None] * (source.max_pixel_value / 255) - source.pixels)


def _round_trip_jpeg(pixels: FloatArray, quality: float) -> np.ndarray:
    """Encode `pixels`, shape [C, H, W] in [0, 1], as a JPEG of `quality`, and return the decoded 8-bit values."""
    from PIL import Image  # imported lazily, because most compilations do not need Pillow

    image, buffer = to_pil_image((255 * pixels).round().clip(0, 255)), io.BytesIO()
    image.save(buffer, "JPEG", quality=int(quality), subsampling="4:2:0" if len(pixels) == 3 else -1)
    return np.atleast_3d(np.asarray(Image.open(buffer))).transpose(2, 0, 1)


@dataclass(frozen=True)
class _DegradationDefinition:
    """The generators, variable bounds and valid amounts of one degradation."""

    compute_generators: Callable[[DegradationInput, float], FloatArray]  # [variables, C, H, W]
    compute_bounds: Callable[[float], list[tuple[float, float]]]
    hint: str  # an example amount and its valid range, for error messages
    max_amount: float = 1


_DEFINITIONS: dict[str, _DegradationDefinition] = {
    "brightness": _DegradationDefinition(
        _compute_brightness_generators, lambda a: [(-a, a)], "0.1, a fraction of the pixel range", MAX_MAGNITUDE
    ),
    "contrast": _DegradationDefinition(
        _compute_contrast_generators, lambda a: [(-a, a)], "0.2, a fraction from 0 to 1"
    ),
    "cast": _DegradationDefinition(_compute_cast_generators, lambda a: [(-a, a)] * 3, "0.1, a fraction from 0 to 1"),
    "haze": _DegradationDefinition(_compute_haze_generators, lambda a: [(0, a)], "0.3, a fraction from 0 to 1"),
    "bias": _DegradationDefinition(_compute_bias_generators, lambda a: [(-a, a)] * 9, "0.1, a fraction from 0 to 1"),
    "shift": _DegradationDefinition(
        _compute_shift_generators,
        lambda a: [(0, a * a if all(offset) else a) for offset in _NEIGHBOUR_OFFSETS],
        "0.25, from 0 to 1 pixel",
    ),
    "jpeg": _DegradationDefinition(
        _compute_jpeg_generators, lambda _: [(0, 1)], "75, an integer quality from 1 to 100", 100
    ),
}


class Degradation(BaseModel):
    """One `--also` value: the name of a degradation and its amount, which for jpeg is the quality."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: DegradationName
    amount: float

    @model_validator(mode="after")
    def _validate_amount(self) -> Self:
        is_invalid_quality = self.name == "jpeg" and self.amount not in range(1, 101)
        if is_invalid_quality or not 0 <= self.amount <= _DEFINITIONS[self.name].max_amount:
            raise ValueError(f"{self} is out of range")
        return self

    def __str__(self) -> str:
        return f"{self.name}:{np.format_float_positional(self.amount, trim='-')}"

    def compute_bounds(self) -> list[tuple[float, float]]:
        """Return the (lower, upper) bounds of each variable."""
        return _DEFINITIONS[self.name].compute_bounds(self.amount)

    def compute_generators(self, source: DegradationInput) -> FloatArray:
        """Return the generators G_i for `source`, shape [variables, C, H, W], in the units of `source.pixels`."""
        return _DEFINITIONS[self.name].compute_generators(source, self.amount)


def parse_degradations(texts: list[str]) -> tuple[Degradation, ...]:
    """Parse the `--also` values `texts` into degradations in variable order, omitting those whose amount is 0.

    Raise InputError if a value is invalid or if one degradation has two different amounts.
    """
    degradations: dict[str, Degradation] = {}
    for part in (part for text in texts for part in re.split(r"[+,](?=\s*[^\d\s.])", text)):
        degradation = _parse_degradation(part.strip())
        if (previous := degradations.setdefault(degradation.name, degradation)) != degradation:
            raise InputError(
                f"--also names {previous} and {degradation}, but all its values form one perturbation set. "
                "Keep one, or give each its own [[grid]] in a recipe."
            )
    return tuple(
        degradations[name] for name in get_args(DegradationName) if name in degradations and degradations[name].amount
    )


def _parse_degradation(text: str) -> Degradation:
    name, _, amount = (token.strip() for token in text.lower().partition(":"))
    if name not in _DEFINITIONS:
        raise InputError(f"--also has no degradation '{text}'. {format_suggestion(name, _DEFINITIONS)}")
    try:
        return Degradation.model_validate({"name": name, "amount": parse_number(amount)})
    except ValueError:
        raise InputError(f"cannot use --also {text}. Write it as {name}:{_DEFINITIONS[name].hint}.") from None


def validate_degradations(degradations: tuple[Degradation, ...], input_format: InputFormat) -> None:
    """Raise InputError if one of `degradations` does not apply to images of `input_format`."""
    for degradation in degradations:
        if degradation.name in ("haze", "jpeg") and input_format.raw:
            raise InputError(
                f"--also {degradation} needs the maximum pixel value, and --raw has no pixel range. Drop one."
            )
        if degradation.name == "cast" and input_format.shape[0] == 1:
            raise InputError(f"--also {degradation} changes colours, and the images are grey. Drop it.")
        if degradation.name == "jpeg" and max(input_format.shape) > _MAX_JPEG_SIDE:
            raise InputError(
                f"a JPEG's side is at most {_MAX_JPEG_SIDE:,}, not {max(input_format.shape):,}. "
                f"Drop --also {degradation}."
            )
        if degradation.name == "brightness" and degradation.amount > 1 and not input_format.raw:
            raise InputError(
                f"--also {degradation} exceeds the full pixel range, which is 1. "
                f"For {degradation.amount:g} grey levels, write {degradation}/255."
            )


def compute_decoded_jpeg(
    degradations: tuple[Degradation, ...], pixels: FloatArray, input_format: InputFormat
) -> np.ndarray | None:
    """Return `pixels` after JPEG encoding and decoding, or None if `degradations` has no jpeg.

    The result is 8-bit, grey or RGB, shape [C, H, W]. Its values depend on the Pillow build.
    """
    rgb = pixels[:: input_format.rgb_step] / (input_format.pixel_max or 1)
    return next(
        (_round_trip_jpeg(rgb, degradation.amount) for degradation in degradations if degradation.name == "jpeg"), None
    )
