"""Cache of the hashes of a benchmark's files, persisted for large benchmarks, where hashing can take minutes.

As in git's index, a hash is reused while the file's size, inode, mtime and ctime are unchanged. Unlike mtime, ctime
cannot be reset by a program. A run also hashes each file again just before passing it to a verifier.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dualvnn.files.reading import resolve_gz_path
from dualvnn.files.records import encode_versioned_json, read_optional_json
from dualvnn.files.writing import write_atomically
from dualvnn.hashing import compute_digest
from dualvnn.options import VnnlibVersion

FORMAT_VERSION = 2
MIN_CACHED_INSTANCE_COUNT = 200
_MIN_FILE_AGE_NS = 2 * 10**9  # a more recent file could change again within one tick of the file system's clock

# (SHA-256, VNN-LIB version of a spec, external weight files of a network)
FileMetadata = tuple[str, VnnlibVersion, tuple[str, ...]]


class FileHashCache:
    """Memoises `compute_metadata` for the files in `directory`.

    The cache is persisted only if `instance_count` is at least MIN_CACHED_INSTANCE_COUNT.
    """

    def __init__(self, directory: Path, instance_count: int, compute_metadata: Callable[[Path], FileMetadata]) -> None:
        self._directory, self._compute_metadata = directory, compute_metadata
        self._cache_path = _get_cache_path(directory) if instance_count >= MIN_CACHED_INSTANCE_COUNT else None
        self._loaded_entries = (
            self._cache_path and read_optional_json(self._cache_path, FORMAT_VERSION, _parse_entries)
        ) or {}
        self._current_entries: dict[str, tuple[str, FileMetadata]] = {}
        self._metadata: dict[str, FileMetadata] = {}

    def get_metadata(self, relative_path: str) -> FileMetadata:
        """Return the metadata of the file at `relative_path` in the benchmark directory, computing it on a miss."""
        if relative_path not in self._metadata:
            path = self._directory / relative_path
            signature, cached_entry = _read_stat_signature(path), self._loaded_entries.get(relative_path)
            self._metadata[relative_path] = (
                cached_entry[1] if cached_entry and cached_entry[0] == signature else self._compute_metadata(path)
            )
            if signature:
                self._current_entries[relative_path] = signature, self._metadata[relative_path]
        return self._metadata[relative_path]

    def has_hash(self, relative_path: str, sha256: str) -> bool:
        """Return whether the file at `relative_path` exists and its content has the hash `sha256`."""
        return (
            relative_path in self._metadata or resolve_gz_path(self._directory / relative_path).is_file()
        ) and self.get_metadata(relative_path)[0] == sha256

    def save_cache(self) -> None:
        """Write the entries to the cache file if they have changed. Write errors are ignored."""
        if self._cache_path and self._current_entries != self._loaded_entries:
            with contextlib.suppress(OSError):  # the cache only saves time
                write_atomically(
                    self._cache_path, encode_versioned_json(FORMAT_VERSION, {"files": self._current_entries})
                )


def _get_cache_path(directory: Path) -> Path:
    """Return the path of the cache file for the benchmark `directory`, in the user's cache directory."""
    import platformdirs  # imported lazily: only large benchmarks need it

    return platformdirs.user_cache_path("dualvnn") / "hashes" / f"{compute_digest(directory.resolve())[:32]}.json"


def _read_stat_signature(path: Path) -> str | None:
    """Return the size, inode, mtime and ctime of `path`, or None if it is missing or too recent to cache."""
    try:
        file_stat = resolve_gz_path(path).stat()
    except OSError, ValueError:
        return None
    is_old_enough = time.time_ns() - file_stat.st_ctime_ns > _MIN_FILE_AGE_NS
    return (
        f"{file_stat.st_size} {file_stat.st_ino} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
        if is_old_enough
        else None
    )


def _parse_entries(content: dict[str, Any]) -> dict[str, tuple[str, FileMetadata]]:
    return {
        relative_path: (signature, (sha256, version, tuple(weight_files)))
        for relative_path, (signature, (sha256, version, weight_files)) in content["files"].items()
    }
