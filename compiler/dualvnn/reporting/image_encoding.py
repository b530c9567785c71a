"""Encode images as data URLs, so that the HTML report is self-contained."""

import base64
import io
from collections.abc import Iterable
from typing import Protocol

import numpy as np
from PIL import Image

from dualvnn.arrays import FloatArray

_MAX_THUMBNAIL_SIDE = 256


class EmbeddedContent(Protocol):
    """A report element whose embedded images count towards the page's size limits."""

    @property
    def byte_count(self) -> int: ...


def encode_data_url(media_subtype: str, content: bytes) -> str:
    """Return `content` as a base64 data URL with the media type `image/<media_subtype>`."""
    return f"data:image/{media_subtype};base64,{base64.b64encode(content).decode()}"


def encode_png_url(image: Image.Image) -> str:
    """Return `image` as a PNG data URL, scaled down to at most `_MAX_THUMBNAIL_SIDE` pixels per side."""
    image = image.copy()
    image.thumbnail((_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE))
    image.save(content := io.BytesIO(), "PNG")
    return encode_data_url("png", content.getvalue())


def render_heat_map(values: FloatArray) -> str:
    """Return a PNG data URL of `values`, shape [H, W], with positive values red, negative blue and 0 white.

    The colour scale is normalised to the largest magnitude in `values`.
    """
    import matplotlib  # imported lazily: the other functions work without the `report` extra

    colormap_values = 0.5 + 0.45 * values / (abs(values).max() or 1)
    return encode_png_url(
        Image.fromarray(np.asarray(matplotlib.colormaps["RdBu_r"](colormap_values, bytes=True))[..., :3])
    )


def select_items_within_limits[Item: EmbeddedContent](
    items: Iterable[Item], max_count: int, max_bytes: int
) -> list[Item]:
    """Return the longest prefix of `items` that has at most `max_count` items and `max_bytes` bytes.

    `items` is consumed lazily, so a generator does not render the remaining items.
    """
    selected: list[Item] = []
    total_bytes = 0
    for item in items:
        total_bytes += item.byte_count
        if total_bytes > max_bytes:
            break
        selected.append(item)
        if len(selected) == max_count:
            break
    return selected
