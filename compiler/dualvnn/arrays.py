"""Array type aliases, and conversions of arrays to .npy bytes and PIL images."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

type FloatArray = NDArray[np.floating[Any]]
type ImageShape = tuple[int, int, int]  # channels, height, width
type InputDimensions = tuple[int | None, ...]  # a network's input shape; None is a symbolic dimension


def encode_npy(array: NDArray[Any]) -> bytes:
    """Return the content of an .npy file for `array`, in row-major order regardless of its memory layout."""
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array))
    return buffer.getvalue()


def to_pil_image(pixel_values: FloatArray) -> Image:
    """Convert `pixel_values`, integers in [0, 255] of shape [C, H, W], to a greyscale or RGB image."""
    from PIL.Image import fromarray  # imported lazily: most compilations do not need Pillow

    channel_planes = pixel_values.astype(np.uint8)
    return fromarray(channel_planes[0] if len(channel_planes) == 1 else np.dstack(list(channel_planes)))
