"""Adapt an image to the pixel range, channel count and size of a network's input.

Throughout, `source` describes the image in error messages.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualvnn.arrays import FloatArray, ImageShape
from dualvnn.errors import InputError

MAX_IMAGE_PIXELS = 150_000_000
_LUMA_WEIGHTS = np.array([19595, 38470, 7471], np.float32) / 65536  # ITU-R 601, in Pillow's fixed point
_SCAN_CHUNK_SIZE = 1 << 22


@dataclass(frozen=True)
class AdaptedImage:
    """An image with the shape of a network's input, and the conversions that were applied to it."""

    pixels: FloatArray  # (C, H, W) float64 in [0, 1], RGB, on the grid of the source's bit depth
    conversions: tuple[str, ...]  # short descriptions, which the summary counts


def check_image_size(height: int, width: int, source: str) -> None:
    """Raise InputError if `height` x `width` exceeds MAX_IMAGE_PIXELS."""
    if height * width > MAX_IMAGE_PIXELS:
        raise InputError(
            f"{source} has {height:,}x{width:,} pixels, more than the limit of {MAX_IMAGE_PIXELS:,}. "
            "Crop it or scale it down."
        )


def compute_value_range(values: NDArray[Any], source: str) -> tuple[float, float]:
    """Return the minimum and maximum of `values`. Raise InputError if any value is NaN or infinite."""
    minimum, maximum = float(values.min()), float(values.max())
    if not np.isfinite([minimum, maximum]).all():
        raise InputError(f"{source} contains NaN or infinite values. Replace them, or omit those images.")
    return minimum, maximum


def infer_max_pixel_value(values: NDArray[Any], source: str) -> int:
    """Return the maximum pixel value (1, 255 or 65535), inferred from the dtype and range of all `values`.

    Raise InputError if the range is ambiguous or is not a pixel range.
    """
    minimum, maximum = compute_value_range(values, source)
    kind = values.dtype.kind
    if minimum >= 0:
        if maximum <= 1 and kind in "bf":
            return 1
        if maximum == 1:
            raise InputError(
                f"{source} contains only the integers 0 and 1, so 1 could be white or nearly black. "
                "If it is white, multiply by 255."
            )
        if maximum <= 255 and (kind != "f" or _contains_only_integers(values)):
            return 255
        if kind == "u" and values.itemsize == 2:
            return 65535
    raise InputError(
        f"{source} contains {values.dtype.name} values from {minimum:g} to {maximum:g}, which are not pixel values. "
        "Save them as floats in 0..1 or integers in 0..255. If they are already normalised, "
        "give them as .npy or .npz with --raw and no normalisation."
    )


def adapt_image(
    values: NDArray[Any], max_pixel_value: int, shape: ImageShape, source: str, conversions: tuple[str, ...] = ()
) -> AdaptedImage:
    """Convert `values` [H, W, C], in [0, max_pixel_value], to an image of `shape` (C, H, W) in [0, 1].

    A second or fourth channel is alpha. `conversions` lists those already applied, and is extended in the result.
    """
    planes, max_pixel_value, conversions = adapt_planes(values, max_pixel_value, shape, source, conversions)
    pixels = np.broadcast_to(np.array(planes, np.float64), shape) / max_pixel_value
    return AdaptedImage(np.ascontiguousarray(pixels.clip(0, 1)), conversions)


def adapt_planes(
    values: NDArray[Any], max_pixel_value: int, shape: ImageShape, source: str, conversions: tuple[str, ...] = ()
) -> tuple[list[NDArray[Any]], int, tuple[str, ...]]:
    """Return the [H, W] channel planes adapted to `shape`, their maximum pixel value, and the conversions applied.

    Unlike `adapt_image`, this keeps the source's bit depth, and keeps a grey image as one plane.
    """
    channels, height, width = shape
    values, max_pixel_value = _convert_to_native_depth(values, max_pixel_value)
    planes = list(np.moveaxis(values, 2, 0))
    if len(planes) != channels and len(planes) in (2, 4):
        alpha = planes.pop()
        if alpha.min() < max_pixel_value:
            opacity = alpha / np.float32(max_pixel_value)
            planes = [
                _round_to_dtype(max_pixel_value - opacity * (max_pixel_value - plane), values.dtype) for plane in planes
            ]
            conversions += ("laid over white",)
    if (len(planes), channels) == (3, 1):
        grey = _LUMA_WEIGHTS[0] * planes[0] + _LUMA_WEIGHTS[1] * planes[1] + _LUMA_WEIGHTS[2] * planes[2]
        planes = [_round_to_dtype(grey, values.dtype)]
        conversions += ("turned to grey",)
    elif (len(planes), channels) == (1, 3):
        conversions += ("turned from grey to RGB",)
    elif len(planes) != channels:
        raise InputError(
            f"{source} has {len(planes)} channels, but the network takes {channels}. "
            f"Give an array with {channels} channels."
        )
    if values.shape[:2] != (height, width):
        planes = [_resize_and_crop(plane, height, width, source) for plane in planes]
        has_same_aspect = values.shape[0] * width == values.shape[1] * height
        conversions += (f"scaled {'' if has_same_aspect else 'and centre-cropped '}to {height}x{width}",)
    return planes, max_pixel_value, conversions


def _contains_only_integers(values: NDArray[Any]) -> bool:
    flat = values.ravel(order="K")
    chunks = (flat[start : start + _SCAN_CHUNK_SIZE] for start in range(0, flat.size, _SCAN_CHUNK_SIZE))
    return all(np.array_equal(chunk, np.rint(chunk)) for chunk in chunks)


def _convert_to_native_depth(values: NDArray[Any], max_pixel_value: int) -> tuple[NDArray[Any], int]:
    """Return `values` as uint8, uint16 or float64, with the corresponding maximum pixel value.

    Floats that equal 8-bit values divided by 255 are converted back to uint8.
    """
    if max_pixel_value > 1:
        return values.astype(np.min_scalar_type(max_pixel_value), copy=False), max_pixel_value
    values = values.astype(np.float64)
    pixel_values = np.rint(values * 255)
    if np.abs(pixel_values / 255 - values).max() <= np.finfo(np.float32).eps:
        return pixel_values.astype(np.uint8), 255
    return values, 1


def _round_to_dtype(plane: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return (plane + 0.5).astype(dtype) if dtype.kind == "u" else plane


def _resize_and_crop(plane: NDArray[Any], height: int, width: int, source: str) -> NDArray[Any]:
    """Resize `plane` to cover `height` x `width` and centre-crop it, with the rounding of torchvision's transforms."""
    from PIL import Image  # Imported lazily: arrays that need no resizing avoid the import time.

    row_count, column_count = plane.shape
    row_count, column_count = (
        max(height, row_count * width // column_count),
        max(width, column_count * height // row_count),
    )
    check_image_size(row_count, column_count, f"{source}, scaled to cover the input,")
    image = Image.fromarray(plane if plane.dtype == np.uint8 else plane.astype(np.float32))
    scaled = np.asarray(image.resize((column_count, row_count), Image.Resampling.BILINEAR))
    top, left = round((row_count - height) / 2), round((column_count - width) / 2)
    return _round_to_dtype(scaled[top : top + height, left : left + width], plane.dtype)
