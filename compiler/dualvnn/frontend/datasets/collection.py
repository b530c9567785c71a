"""List the dataset that --images names: an image file, a directory, a CSV file or an array file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualvnn.arrays import ImageShape
from dualvnn.errors import InputError
from dualvnn.files.numpy_files import load_image_array
from dualvnn.files.reading import strip_gz_suffix
from dualvnn.frontend.datasets.array_axes import to_nhwc
from dualvnn.frontend.datasets.image_adaptation import (
    AdaptedImage,
    adapt_image,
    check_image_size,
    compute_value_range,
    infer_max_pixel_value,
)
from dualvnn.frontend.datasets.image_files import (
    FORMAT_NAMES,
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    load_image,
    read_image_directory,
)
from dualvnn.frontend.datasets.label_tables import ImageListEntry, read_image_list
from dualvnn.frontend.datasets.labels import resolve_label_indexes
from dualvnn.options import Layout

__all__ = ["AdaptedImage", "DatasetEntry", "list_images"]

MAX_ARRAY_IMAGES = 2_000_000


@dataclass(frozen=True)
class DatasetEntry:
    """One image of a dataset, with its class index as `label`, or None if it is unlabelled."""

    name: str  # unique in the dataset: the relative path without its suffix, or "digits-17" for an array
    label: int | None
    load_image: Callable[[], AdaptedImage]  # Picklable, and lazy because --count selects only some images.


def list_images(
    path: Path,
    *,
    classes_path: Path | None,
    shape: ImageShape,
    layout: Layout,
    class_count: int,
    is_input_tensor: bool = False,
) -> list[DatasetEntry]:
    """Return the images at `path`, for a network with image `shape` (C, H, W) and `class_count` classes.

    `classes_path` is the --classes file, if any, and `layout` is the axis order of flattened images. With
    `is_input_tensor`, an array contains the network's input tensors, which are returned unscaled.
    """
    try:
        if path.suffix.lower() in (".npy", ".npz") and path.is_file():
            return _list_array_entries(path, classes_path, shape, layout, class_count, is_input_tensor)
        directory, images, labels = _find_images(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}. Check the path.") from None
    if is_input_tensor:
        raise InputError(
            f"--raw takes a network's own input tensors, but {path} contains image files. "
            "Specify how the network normalises them: --normalise NAME, or --mean and --std."
        )
    _check_image_files(directory, images)
    indexes = resolve_label_indexes(labels, classes_path, class_count, are_directory_names=path.is_dir())
    return [
        DatasetEntry(
            name,
            None if image.label is None else indexes[image.label],
            partial(load_image, directory / image.relative_path, shape),
        )
        for name, image in zip(_derive_unique_names([image.relative_path for image in images]), images, strict=True)
    ]


def _find_images(path: Path) -> tuple[Path, list[ImageListEntry], dict[str, str]]:
    """Return the base directory of the image paths, the images at `path`, and the source location of each label."""
    if path.is_dir():
        image_paths, subdirectories = read_image_directory(path)
        images = [
            ImageListEntry(image_path, image_path.parts[0] if subdirectories else None, f"in {path}")
            for image_path in image_paths
        ]
        return path, images, {name: f"the directory {path / name}" for name in subdirectories}
    if not path.is_file():
        raise InputError(f"there is no file or directory {path}. Check the path given to --images.")
    if strip_gz_suffix(path).suffix.lower() in (".csv", ".tsv", ".txt"):
        images = read_image_list(path)
        labels: dict[str, str] = {}
        for image in images:
            if image.label is not None:
                labels.setdefault(image.label, image.source_location)
        return path.parent, images, labels
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return path.parent, [ImageListEntry(PurePosixPath(path.name), None, "given to --images")], {}
    raise InputError(
        f"cannot read images from {path}. Give an image ({FORMAT_NAMES}), a directory of them, "
        "a .csv of paths and labels, or an .npy or .npz file."
    )


def _check_image_files(directory: Path, images: list[ImageListEntry]) -> None:
    """Raise InputError if any of `images` has an unsupported format or is not a file under `directory`."""
    unsupported_paths = [
        image.relative_path for image in images if image.relative_path.suffix.lower() in UNSUPPORTED_SUFFIXES
    ]
    if unsupported_paths:
        subject_suffix = f" and {len(unsupported_paths) - 1:,} more are" if len(unsupported_paths) > 1 else " is"
        raise InputError(
            f"{directory / unsupported_paths[0]}{subject_suffix} in a format that dualvnn does not read. "
            f"Convert such images to {FORMAT_NAMES}, or omit them."
        )
    for image in images:
        if not (directory / image.relative_path).is_file():
            raise InputError(
                f"there is no file {directory / image.relative_path} ({image.source_location}). "
                f"Check the path or link: a relative one starts from {directory.resolve()}."
            )


def _derive_unique_names(paths: list[PurePosixPath]) -> list[str]:
    """Return a unique name for each of `paths`, without ".." or root components.

    The suffix is removed, except from paths that differ only in their suffix.
    """
    sanitised_paths = [PurePosixPath(*(part for part in path.parts if part.strip("./"))) for path in paths]
    stems = [str(path).removesuffix(path.suffix) for path in sanitised_paths]
    stem_counts = Counter(stems)
    names: dict[str, None] = {}
    for path, stem in zip(sanitised_paths, stems, strict=True):
        name = stem if stem_counts[stem] == 1 else str(path)
        while name in names:
            name += f"-{len(names)}"
        names[name] = None
    return list(names)


def _list_array_entries(
    path: Path, classes_path: Path | None, shape: ImageShape, layout: Layout, class_count: int, is_input_tensor: bool
) -> list[DatasetEntry]:
    """Return one entry for each image in the .npy or .npz file at `path`."""
    image_array, source = load_image_array(path), f"the array {path}"
    images = to_nhwc(image_array.images, shape, layout, source, is_input_tensor)
    image_count, height, width, _ = images.shape
    check_image_size(height, width, f"each image of {source}")
    if image_count > MAX_ARRAY_IMAGES:
        raise InputError(
            f"{source} contains {image_count:,} images, over the limit of {MAX_ARRAY_IMAGES:,}. Save a subset."
        )
    load_array_image: Callable[[NDArray[Any]], AdaptedImage]
    if is_input_tensor:
        compute_value_range(image_array.images, source)
        load_array_image = partial(_wrap_input_tensor, conversions=image_array.notes)
    else:
        max_pixel_value = infer_max_pixel_value(image_array.images, source)
        load_array_image = partial(
            adapt_image, max_pixel_value=max_pixel_value, shape=shape, source=source, conversions=image_array.notes
        )

    labels = [] if image_array.labels is None else _parse_array_labels(image_array.labels, image_count, path)
    indexes = resolve_label_indexes(dict.fromkeys(labels, f"in {path}"), classes_path, class_count)
    return [
        DatasetEntry(
            f"{path.stem}-{image_index}" if image_count > 1 else path.stem,
            indexes[labels[image_index]] if labels else None,
            partial(load_array_image, image),
        )
        for image_index, image in enumerate(images)
    ]


def _wrap_input_tensor(values: NDArray[Any], conversions: tuple[str, ...]) -> AdaptedImage:
    return AdaptedImage(np.moveaxis(values, 2, 0).astype(np.float64, order="C"), conversions)


def _parse_array_labels(labels: NDArray[Any], image_count: int, path: Path) -> list[str]:
    """Return one label string per image, from `labels` given as integers, names or one-hot rows."""
    kind = labels.dtype.kind
    if labels.size == image_count and kind in "SU":
        return [str(name, "utf-8", "replace") if kind == "S" else name for name in labels.ravel().tolist()]
    if kind in "biuf" and labels.size == image_count:
        if np.isfinite(labels).all() and (labels == np.rint(labels)).all():
            return [str(int(label)) for label in labels.ravel().tolist()]
    elif kind in "biuf" and labels.size and (labels.shape[:-1] or (1,)) == (image_count,):
        rows = labels.reshape(image_count, -1)
        if np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
            return [str(label) for label in rows.argmax(axis=1).tolist()]
    raise InputError(
        f"the labels in {path} are {labels.dtype.name} of shape {list(labels.shape)}, for {image_count:,} images. "
        "Give each image one integer, one name or a one-hot row."
    )
