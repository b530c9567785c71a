"""Decode image files, and find the image files and class subdirectories in a directory."""

import os
import re
import warnings
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dualvnn.arrays import ImageShape
from dualvnn.errors import InputError
from dualvnn.frontend.datasets.image_adaptation import (
    MAX_IMAGE_PIXELS,
    AdaptedImage,
    adapt_image,
    check_image_size,
    infer_max_pixel_value,
)

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_IGNORED_DIRECTORIES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP")
FORMAT_NAMES = "PNG, JPEG, BMP, TIFF or WebP"
SUPPORTED_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp"})
# These image formats are rejected by suffix, because skipping them would silently omit part of the dataset.
UNSUPPORTED_SUFFIXES = frozenset(
    {".avif", ".gif", ".heic", ".heif", ".jp2", ".jxl", ".pbm", ".pgm", ".pnm", ".ppm", ".psd", ".tga"}
    | {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".nef", ".orf", ".raf", ".rw2"}
)
IMAGE_SUFFIXES = SUPPORTED_SUFFIXES | UNSUPPORTED_SUFFIXES

_BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION = 258, 262, 274  # TIFF and EXIF tags
_WHITE_IS_ZERO = 0


def load_image(path: Path, shape: ImageShape) -> AdaptedImage:
    """Decode the image file at `path`, apply its EXIF orientation, and adapt it to `shape` (C, H, W)."""
    values, max_pixel_value, conversions = decode_image(path)
    return adapt_image(values, max_pixel_value, shape, f"the image {path}", conversions)


def decode_image(path: Path) -> tuple[NDArray[Any], int, tuple[str, ...]]:
    """Return the pixel values [H, W, C] of the file at `path`, their maximum value, and the conversions applied.

    The image keeps its size, and its EXIF orientation is applied. Raise InputError if it is unreadable or too large.
    """
    from PIL import Image, UnidentifiedImageError

    source = f"the image {path}"
    try:
        # Pillow warns of damaged metadata that we do not use, and of sizes that we check ourselves.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            values, max_pixel_value, conversions = _decode_pixels(Image.open(file, formats=FORMATS), source)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(
            f"{source} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Crop it or scale it down."
        ) from None
    except UnidentifiedImageError:
        problem = f"is damaged, or is not {FORMAT_NAMES}" if path.stat().st_size else "is empty"
        raise InputError(f"{source} {problem}. Get a complete copy of it, or convert it to PNG.") from None
    except Exception as error:  # On a damaged file, Pillow's decoders raise many exception types.
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {source}: {reason}. Get a complete, readable copy of it.") from None
    return np.atleast_3d(values), max_pixel_value, conversions


def _decode_pixels(image: ImageFile, source: str) -> tuple[NDArray[Any], int, tuple[str, ...]]:
    """Return the grey or RGB values of `image`, with any alpha; their maximum value; and the conversions applied."""
    from PIL import ImageOps

    check_image_size(image.height, image.width, source)
    is_high_bit_depth = image.mode.startswith(("I", "F"))
    tags = dict(getattr(image, "tag_v2", {}))
    possible_conversions = {
        # A phone's JPEG is often an MPO, whose further frames are only previews and depth maps.
        "cut to the first frame": getattr(image, "is_animated", False) and image.format != "MPO",
        "reduced to 8 bits": not is_high_bit_depth
        and any(raw_mode in str(image.tile) for raw_mode in (";16B", ";16L", ";16N")),
        "turned upright": image.getexif().get(_ORIENTATION) in range(2, 9),
        "turned from CMYK to RGB": image.mode == "CMYK",
    }
    conversions = tuple(description for description, applies in possible_conversions.items() if applies)
    ImageOps.exif_transpose(image, in_place=True)
    if not is_high_bit_depth:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        return np.asarray(image.convert(f"{mode}A" if image.has_transparency_data else mode)), 255, conversions

    # Pillow's convert would clip these at 255 instead of scaling them.
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        max_pixel_value = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    else:
        max_pixel_value = infer_max_pixel_value(values, source)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        values = max_pixel_value - values
    if "transparency" in image.info:
        values = np.dstack([values, np.where(values == image.info["transparency"], 0, max_pixel_value)])
    return values, max_pixel_value, conversions


def read_image_directory(directory: Path) -> tuple[list[PurePosixPath], list[str]]:
    """Return the relative image paths under `directory` in natural order, and the names of its class subdirectories.

    Empty subdirectories are included. Raise InputError if there are no images, if images are both at the top level and
    in subdirectories, or if the subdirectories are dataset splits.
    """
    image_paths, subdirectories = find_image_files(directory)
    if not image_paths:
        raise InputError(
            f"the directory {directory} contains no images. Give a directory of images, or give a .csv, .npy or "
            ".npz file by its own path."
        )
    top_level_paths = [image_path for image_path in image_paths if len(image_path.parts) == 1]
    nested_paths = [image_path for image_path in image_paths if len(image_path.parts) > 1]
    if not nested_paths:
        return image_paths, []
    if top_level_paths:
        raise InputError(
            f"the directory {directory} contains images both at the top level, such as {top_level_paths[0]}, and in "
            f"subdirectories, such as {nested_paths[0]}. Move the top-level images into a class subdirectory or "
            "out of the directory, or list the images in a CSV."
        )
    if all(name.lower() in _SPLIT_NAMES for name in subdirectories):
        raise InputError(
            f"the subdirectories of {directory} ({', '.join(subdirectories)}) are splits, not classes. "
            f"Give one of them: --images {directory / subdirectories[0]}."
        )
    return image_paths, subdirectories


def find_image_files(root: Path) -> tuple[list[PurePosixPath], list[str]]:
    """Return the relative image paths under `root` in natural order, and the names of its direct subdirectories.

    Unlike `read_image_directory`, this does not validate the directory structure.
    """
    image_paths, subdirectories = [], []
    # Symlinks are followed, except to an ancestor: each pending directory is stored with its ancestors.
    start = root.resolve()
    pending = [(PurePosixPath(), {start, *start.parents})]
    visited = set()
    while pending:
        relative_path, ancestors = pending.pop()
        for name in sorted(os.listdir(root / relative_path), key=_compute_natural_sort_key):  # noqa: PTH208
            if name.startswith(".") or name in _IGNORED_DIRECTORIES:
                continue
            child = relative_path / name
            if (root / child).is_dir():
                resolved_path = (root / child).resolve()
                # A directory is read once per class, regardless of how many symlinks point to it.
                if resolved_path not in ancestors and (child.parts[0], resolved_path) not in visited:
                    visited.add((child.parts[0], resolved_path))
                    pending.append((child, ancestors | {resolved_path}))
                    subdirectories += [] if relative_path.parts else [name]
            elif child.suffix.lower() in IMAGE_SUFFIXES:
                image_paths.append(child)
    return sorted(
        image_paths, key=lambda image_path: [_compute_natural_sort_key(part) for part in image_path.parts]
    ), subdirectories


def _compute_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key for `name` that compares digit runs numerically, so that img2 precedes img10."""
    tokens = re.split(r"([0-9]+)", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name
