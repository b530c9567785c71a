"""Size-limited loading of .npy and .npz files, with pickle disabled."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dualvnn.errors import InputError
from dualvnn.files.reading import MB

MAX_ARRAY_BYTES = 4_000 * MB
_IMAGE_KEY_TOKENS = {"images", "image", "imgs", "img", "x", "xs", "data", "inputs", "input", "pixels", "features"}
_LABEL_KEY_TOKENS = {"labels", "label", "y", "ys", "targets", "target"}


@dataclass(frozen=True)
class ImageArray:
    """The images and labels of a NumPy file, in the file's axis order, with notes on how its keys were selected."""

    images: NDArray[Any]
    labels: NDArray[Any] | None = None
    notes: tuple[str, ...] = ()


def load_array(path: Path, description: str) -> NDArray[Any]:
    """Return the numeric array in the .npy file `path`, memory-mapped and read-only.

    `description` names the file in error messages, such as "kernel".
    """
    with _translate_read_errors(path, description, ".npy", npy.MAGIC_PREFIX):
        _require_size_within_limit(path.stat().st_size, f"the {description} {path}")
        array = np.asarray(npy.open_memmap(path, mode="r"))
    return _require_numeric_array(array, f"the {description} {path}")


def load_image_array(path: Path) -> ImageArray:
    """Load the images from the .npy file `path`, or the images and labels from the .npz file `path`."""
    if path.suffix.lower() == ".npy":
        return ImageArray(load_array(path, "array"))
    with _translate_read_errors(path, "archive", ".npz", b"PK"), zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

        def read_member(key: str) -> NDArray[Any]:
            _require_size_within_limit(members[key].file_size, f"'{key}' in {path}")
            with archive.open(members[key]) as file:
                return npy.read_array(file, allow_pickle=False)

        image_key, label_key, notes = _select_archive_keys(list(members), path)
        images = _require_numeric_array(read_member(image_key), f"'{image_key}' in {path}")
        return ImageArray(images, read_member(label_key) if label_key else None, notes)


@contextmanager
def _translate_read_errors(path: Path, description: str, suffix: str, magic: bytes) -> Iterator[None]:
    """Check that `path` starts with `magic`, and convert any exception in the block to InputError."""
    hint = f"Get a complete copy of it, or write it with numpy.{'save' if suffix == '.npy' else 'savez'}."
    try:
        with path.open("rb") as file:
            header = file.read(len(magic))
        if header != magic:
            raise InputError(f"the {description} {path} is {f'not an {suffix} file' if header else 'empty'}. {hint}")
        with warnings.catch_warnings(action="ignore"):  # NumPy warns about files written by Python 2.
            yield
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read the {description} {path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # zipfile, zlib and NumPy's header parser have no narrower common exception class.
        if isinstance(error, ValueError) and re.search("Python objects|Object arrays", str(error)):
            raise InputError(
                f"the {description} {path} contains pickled Python objects, which are unsafe to load. "
                "Save numeric arrays instead, for example with numpy.stack."
            ) from None
        raise InputError(f"the {description} {path} is truncated or corrupt: {error}. {hint}") from None


def _require_size_within_limit(byte_count: int, source_name: str) -> None:
    if byte_count > MAX_ARRAY_BYTES:
        raise InputError(
            f"{source_name} has {byte_count / MB:,.0f} MB, more than the limit of {MAX_ARRAY_BYTES / MB:,.0f} MB. "
            "Save a subset of it."
        )


def _require_numeric_array(array: NDArray[Any], source_name: str) -> NDArray[Any]:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{source_name} contains values of type {array.dtype}. Save integers or floats.")
    if not array.size:
        raise InputError(f"{source_name} has shape {list(array.shape)} and contains no values. Check how it was saved.")
    return array


def _select_archive_keys(keys: list[str], path: Path) -> tuple[str, str | None, tuple[str, ...]]:
    """Return the image key, the label key or None, and notes on the selection, for the archive `path`.

    The two keys of one data set split differ in one token, as x_test and y_test do.
    """
    if len(keys) == 1:
        return keys[0], None, ()
    if sorted(keys) == ["arr_0", "arr_1"]:
        return "arr_0", "arr_1", ()
    key_tokens = {key: set(re.split(r"[\W_]+", key.lower())) for key in keys}
    split_tokens = {key: key_tokens[key] - _IMAGE_KEY_TOKENS - _LABEL_KEY_TOKENS for key in keys}
    image_keys = [
        key for key in keys if key_tokens[key] & _IMAGE_KEY_TOKENS and not key_tokens[key] & _LABEL_KEY_TOKENS
    ]
    selected_keys = [key for key in image_keys if not split_tokens[key]] or [
        key for key in image_keys if split_tokens[key] == {"test"}
    ]
    selected_keys = selected_keys or image_keys
    if len(selected_keys) == 1:
        label_keys = [
            key
            for key in keys
            if key_tokens[key] & _LABEL_KEY_TOKENS and split_tokens[key] == split_tokens[selected_keys[0]]
        ]
        if len(label_keys) <= 1:
            notes = [f"taken from '{selected_keys[0]}'"] if len(image_keys) > 1 else []
            notes += [] if label_keys else ["left unlabelled, as no key is named 'labels'"]
            return selected_keys[0], label_keys[0] if label_keys else None, tuple(notes)
    raise InputError(
        f"cannot identify the images and labels in {path}, whose keys are {keys}. "
        "Save it with numpy.savez(FILE, images=..., labels=...)."
    )
