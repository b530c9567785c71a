"""Compute LPIPS with an optional extra, and cache the values. torch is imported only on a cache miss."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

from dualvnn.errors import InputError, format_exception_line
from dualvnn.files.records import encode_versioned_json, read_optional_json
from dualvnn.files.writing import write_atomically
from dualvnn.hashing import compute_digest

WEIGHTS_REPOSITORY = "timm/vgg16.tv_in1k"
INPUT_SIDE = 224
METHOD_DESCRIPTION = (
    f"LPIPS 0.1 on VGG-16 ({WEIGHTS_REPOSITORY}) with the lpips package's heads, at {INPUT_SIDE}x{INPUT_SIDE}"
)
INSTALL_HINT = "pip install '.[lpips]' in dualvnn's source directory"
CACHE_FORMAT_VERSION = 1

logger = logging.getLogger(__name__)


def is_installed() -> bool:
    """Return whether every package of the `lpips` extra is installed."""
    return all(find_spec(name) for name in ("torch", "lpips", "huggingface_hub", "safetensors"))


class CachedLpips:
    """The LPIPS distance, with its values cached in the JSON file `cache_path`.

    If the weights cannot be loaded, a cache miss raises InputError when `required` is true. Otherwise it returns None,
    and `load_error` contains the reason.
    """

    def __init__(self, cache_path: Path, *, required: bool) -> None:
        self.load_error: str | None = None
        self._cache_path, self._required = cache_path, required
        # An unreadable cache is ignored, because every value can be recomputed.
        self._values = read_optional_json(cache_path, CACHE_FORMAT_VERSION, _parse_cached_values) or {}
        self._initial_value_count = len(self._values)
        self._distance_function: Callable[[Image.Image, Image.Image], float] | None = None

    def __call__(self, clean: Image.Image, perturbed: Image.Image) -> float | None:
        """Return the LPIPS distance between `clean` and `perturbed`, or None if it cannot be computed."""
        # The key hashes both images rather than the witness, because one witness can falsify many images.
        key = compute_digest(METHOD_DESCRIPTION, clean.size, clean.tobytes(), perturbed.tobytes())[:32]
        if key not in self._values and (distance_function := self._load_distance_function()):
            self._values[key] = distance_function(clean, perturbed)
        return self._values.get(key)

    def save_cache(self) -> None:
        """Write the cache file if new values were computed. Log a warning if the write fails."""
        if len(self._values) > self._initial_value_count:
            try:
                write_atomically(
                    self._cache_path, encode_versioned_json(CACHE_FORMAT_VERSION, {"values": self._values})
                )
            except OSError as error:
                logger.warning(f"cannot cache the LPIPS values in {self._cache_path}: {error.strerror}.")

    def _load_distance_function(self) -> Callable[[Image.Image, Image.Image], float] | None:
        """Return the VGG distance function, loading it on the first call, or None if loading failed."""
        if self._distance_function is None and self.load_error is None:
            logger.info(
                f"Computing LPIPS with {WEIGHTS_REPOSITORY}, which is downloaded once (553 MB). --no-lpips skips it."
            )
            try:
                from dualvnn.reporting.vgg import VggDistance

                self._distance_function = VggDistance(WEIGHTS_REPOSITORY, INPUT_SIDE)
            except Exception as error:  # torch, huggingface_hub and safetensors each raise their own exception types
                self.load_error = f"cannot load {WEIGHTS_REPOSITORY}: {format_exception_line(error).rstrip('.')}."
                if self._required:
                    raise InputError(f"{self.load_error} Try again, or omit --max-lpips.") from None
                logger.warning(f"{self.load_error} The report continues without LPIPS.")
        return self._distance_function


def _parse_cached_values(content: dict[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in content["values"].items()}
