"""Write a benchmark atomically, without modifying any file that dualvnn did not write.

All files are first written to a hidden staging directory, which is renamed if the output directory does not exist.
Otherwise files with new names are moved in; one transaction replaces the manifest, instances.csv and any file whose
content changed under the same name; and the stale files are deleted. Meanwhile a journal lists the old and the new
paths, so that the next compile can finish the clean-up if this process is killed.
"""

import contextlib
import filecmp
import hashlib
import os
import re
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from dualvnn.benchmark.manifest import (
    INSTANCES_CSV_FILENAME,
    MANIFEST_FILENAME,
    SAFE_PATH_PATTERN,
    SUBDIRECTORIES,
    FileRecord,
    Manifest,
    read_manifest,
)
from dualvnn.errors import InputError
from dualvnn.files.records import encode_record
from dualvnn.files.transaction import finish_transaction, replace_files
from dualvnn.files.writing import acquire_lock

_STAGING_DIRECTORY, _JOURNAL_FILENAME = ".dualvnn-partial", ".dualvnn-journal"
_RESERVED_BYTES = 16 * 2**20


class StagingArea:
    """A temporary directory that collects a benchmark's files until they are committed to `output_directory`."""

    def __init__(self, output_directory: Path, staging_directory: Path) -> None:
        self.output_directory, self.directory = output_directory, staging_directory

    def write_file(self, path: str, chunks: Iterable[bytes | memoryview]) -> FileRecord:
        """Write `chunks` to `path`, relative to the staging directory, and return the file's path and hash."""
        sha256 = hashlib.sha256()
        with (self.directory / path).open("wb") as file:
            for chunk in chunks:
                sha256.update(chunk)
                file.write(chunk)
        return FileRecord(path=path, sha256=sha256.hexdigest())

    def count_written_bytes(self) -> int:
        """Return the total size of the staged files, in bytes."""
        return sum(path.stat().st_size for name in SUBDIRECTORIES for path in (self.directory / name).iterdir())

    def require_disk_space(self, byte_count: int) -> None:
        """Raise InputError unless the disk has `byte_count` bytes free, plus a reserve."""
        free_bytes = shutil.disk_usage(self.directory).free
        if byte_count + _RESERVED_BYTES > free_bytes:
            raise InputError(
                f"the rest of the benchmark needs about {byte_count / 1e6:,.0f} MB, "
                f"and the disk of {self.output_directory} has {free_bytes / 1e6:,.0f} MB free. "
                "Lower --count, use a smaller grid or --encoding auto, or free space."
            )

    def commit_benchmark(self, manifest: Manifest) -> None:
        """Write `manifest` and instances.csv, then move the staged files to the output directory."""
        (self.directory / INSTANCES_CSV_FILENAME).write_bytes(manifest.format_instances_csv().encode())
        (self.directory / MANIFEST_FILENAME).write_bytes(encode_record(manifest))
        with _defer_signals():
            if self.output_directory.exists():
                self._merge_files(set(manifest.get_file_hashes()))
            else:
                self.directory.rename(self.output_directory)

    def _merge_files(self, new_paths: set[str]) -> None:
        """Move `new_paths` into the existing output directory, and delete the previous benchmark's other files."""
        old_paths = _list_managed_files(self.output_directory)
        for path in sorted(new_paths - old_paths):
            if os.path.lexists(self.output_directory / path):
                raise InputError(
                    f"{self.output_directory / path} already exists, and dualvnn did not write it. Move it."
                )
        (self.directory / _JOURNAL_FILENAME).write_text("\n".join(sorted(old_paths | new_paths)))
        (self.directory / _JOURNAL_FILENAME).replace(self.output_directory / _JOURNAL_FILENAME)
        for name in SUBDIRECTORIES:
            (self.output_directory / name).mkdir(exist_ok=True)
        changed_paths = []
        for path in sorted(new_paths):
            source, target = self.directory / path, self.output_directory / path
            if not target.exists():
                source.replace(target)
            elif not filecmp.cmp(source, target, shallow=False):
                changed_paths.append(path)  # e.g. after an upgrade, or on another processor
        replace_files(
            self.directory, self.output_directory, [*changed_paths, MANIFEST_FILENAME, INSTANCES_CSV_FILENAME]
        )
        for path in old_paths - new_paths:
            (self.output_directory / path).unlink(missing_ok=True)
        (self.output_directory / _JOURNAL_FILENAME).unlink()


@contextlib.contextmanager
def open_staging_area(output_directory: Path) -> Iterator[StagingArea]:
    """Yield a locked staging area for `output_directory`, and always delete it on exit.

    Only `commit_benchmark` modifies the benchmark in `output_directory`. Any OSError is raised as an InputError.
    """
    try:
        output_directory = Path(os.path.realpath(output_directory))
        if output_directory.exists() and not output_directory.is_dir():
            raise InputError(f"{output_directory} is a file. Give --out a directory.")
        staging_directory = (
            output_directory / _STAGING_DIRECTORY
            if output_directory.exists()
            else output_directory.with_name(f".{output_directory.name}{_STAGING_DIRECTORY}")
        )
        staging_directory.mkdir(parents=True, exist_ok=True)
        if staging_directory.is_symlink():
            raise InputError(f"{staging_directory} is a symlink, but dualvnn stages files there. Remove it.")
        conflict_message = f"another compile is writing {output_directory}. Wait for it, or use another --out."
        with acquire_lock(staging_directory, os.O_RDONLY, conflict_message):
            try:
                if output_directory.exists():
                    finish_transaction(output_directory)
                    _list_managed_files(output_directory)
                for name in SUBDIRECTORIES:
                    shutil.rmtree(staging_directory / name, ignore_errors=True)  # left by a killed compile
                    (staging_directory / name).mkdir()
                yield StagingArea(output_directory, staging_directory)
            finally:
                with _defer_signals():
                    shutil.rmtree(staging_directory, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"cannot write the benchmark {output_directory}: {error.strerror or error} "
            f"({error.filename or output_directory}). "
            "Check the path, its permissions and the free space."
        ) from None


def _list_managed_files(output_directory: Path) -> set[str]:
    """Return the relative paths in `output_directory` that dualvnn wrote, from the manifest and the journal.

    Raise InputError if a subdirectory is a symlink or a file, or if the directory contains an external benchmark.
    """
    for subdirectory in (output_directory / name for name in SUBDIRECTORIES):
        if subdirectory.is_symlink() or subdirectory.is_file():
            raise InputError(f"{subdirectory} is a symlink or a file, not a regular directory. Use another --out.")
    journal_paths = (
        (output_directory / _JOURNAL_FILENAME).read_text(errors="replace").split()
        if (output_directory / _JOURNAL_FILENAME).exists()
        else []
    )
    managed_paths = {path for path in journal_paths if re.fullmatch(SAFE_PATH_PATTERN, path)}
    if os.path.lexists(output_directory / MANIFEST_FILENAME):
        return managed_paths | set(read_manifest(output_directory).get_file_hashes())
    # Readers prefer instances.csv, so writing one would shadow an existing NAME_instances.csv.
    if any(
        path.name.lower().removesuffix(".gz").endswith(INSTANCES_CSV_FILENAME) for path in output_directory.iterdir()
    ):
        raise InputError(
            f"{output_directory} contains a benchmark that dualvnn did not write. Give --out another directory."
        )
    return managed_paths


@contextlib.contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block exits.

    This has no effect outside the main thread, the only one in which Python handles signals.
    """
    deferred_signals: list[int] = []
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda received, _: deferred_signals.append(received))
        for signal_number in signals
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if deferred_signals:
            signal.raise_signal(deferred_signals[0])
