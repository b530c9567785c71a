"""Match clean and degraded image files by name, and load each pair."""

import logging
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualvnn.arrays import FloatArray, ImageShape
from dualvnn.errors import InputError
from dualvnn.formatting import format_count
from dualvnn.frontend.datasets.image_adaptation import adapt_planes
from dualvnn.frontend.datasets.image_files import FORMAT_NAMES, decode_image, find_image_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PixelArray:
    """An image in its original data type. Indexing converts only the selected values to float64 in [0, 1]."""

    values: NDArray[Any]  # [C, H, W]
    max_pixel_value: int

    def __getitem__(self, index: Any) -> FloatArray:
        return np.asarray(self.values[index] / self.max_pixel_value)


@dataclass(frozen=True)
class ImagePair:
    """The paths of a clean image and its degraded version."""

    clean: Path
    degraded: Path

    def load_images(self, shape: ImageShape | None) -> tuple[PixelArray, PixelArray, set[str]]:
        """Return the clean and degraded images, and the descriptions of the conversions applied to either.

        Both are scaled and cropped to `shape` (C, H, W) as in `compile`. If `shape` is None, they must have equal
        sizes.
        """
        decoded = [(path, *decode_image(path)) for path in (self.clean, self.degraded)]
        (height, width, channel_count), (degraded_height, degraded_width, degraded_channel_count) = (
            values.shape for _, values, _, _ in decoded
        )
        if shape is None and (height, width) != (degraded_height, degraded_width):
            raise InputError(
                f"{self.clean} is {height}x{width}, but {self.degraded} is {degraded_height}x{degraded_width}. "
                "Crop or rotate them to match. If they show the same view at two scales, give your network's "
                "--image-shape."
            )
        shape = shape or (3 if min(channel_count, degraded_channel_count) >= 3 else 1, height, width)
        adapted = [
            adapt_planes(values, max_pixel_value, shape, f"the image {path}", conversions)
            for path, values, max_pixel_value, conversions in decoded
        ]
        output_channel_count = max(len(planes) for planes, _, _ in adapted)
        clean, degraded = (
            PixelArray(np.broadcast_to(planes, (output_channel_count, *shape[1:])), max_pixel_value)
            for planes, max_pixel_value, _ in adapted
        )
        return clean, degraded, {conversion for _, _, conversions in adapted for conversion in conversions}


def find_pairs(clean: Path, degraded: Path) -> list[ImagePair]:
    """Return the image pairs in `clean` and `degraded`, which must be two files or two directories.

    In directories, images are matched by relative path, ignoring the suffix and letter case. Unpaired images are
    skipped with a warning.
    """
    try:
        for path in (clean, degraded):
            path.stat()
        if clean.is_dir() != degraded.is_dir():
            raise InputError(f"only one of {clean} and {degraded} is a directory. Give two directories, or two images.")
        if not clean.is_dir():
            return [ImagePair(clean, degraded)]
        clean_index, degraded_index = _index_images_by_name(clean), _index_images_by_name(degraded)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Check the path.") from None
    common_names = [name for name in clean_index if name in degraded_index]
    if not common_names:
        first, second = (next(iter(index.values()))[0] for index in (clean_index, degraded_index))
        raise InputError(
            f"no image in {clean} has a matching name in {degraded}: the first files are {first} and {second}. "
            "Give the two images of each pair the same name, in subdirectories of the same name."
        )
    path_groups = (index[name] for name in common_names for index in (clean_index, degraded_index))
    if paths := next((group for group in path_groups if len(group) > 1), None):
        raise InputError(f"{paths[0]} and {paths[1]} would pair with the same image. Move or rename one.")
    unpaired_paths = [
        path
        for index, other_index in ((clean_index, degraded_index), (degraded_index, clean_index))
        for name in index
        if name not in other_index
        for path in index[name]
    ]
    if unpaired_paths:
        logger.warning(f"skipped {format_count(len(unpaired_paths), 'unpaired image')}, such as {unpaired_paths[0]}.")
    return [ImagePair(clean_index[name][0], degraded_index[name][0]) for name in common_names]


def _index_images_by_name(directory: Path) -> dict[str, list[Path]]:
    """Return the image paths in `directory`, keyed by case-folded relative path without the suffix."""
    paths_by_name = defaultdict(list)
    for relative_path in find_image_files(directory)[0]:
        # macOS may store an accented letter as two code points, so names are normalised to NFC.
        paths_by_name[unicodedata.normalize("NFC", str(relative_path.with_suffix(""))).casefold()].append(
            directory / relative_path
        )
    if not paths_by_name:
        raise InputError(f"the directory {directory} contains no images. Give a directory of {FORMAT_NAMES} files.")
    return paths_by_name
