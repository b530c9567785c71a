"""Atomic writes of one file, and locks that exclude a second writer.

On Linux the content goes to an unnamed file (O_TMPFILE), which the kernel frees if the process is killed.
"""

import contextlib
import errno
import fcntl
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from dualvnn.errors import InputError

_TEMPORARY_PREFIX = ".dualvnn-"


def write_atomically(
    path: Path, content: bytes, *, fsync: bool = False, temporary_directory: Path | None = None
) -> None:
    """Create or atomically replace `path`. The keyword parameters are those of `create_file`."""
    try:
        if not os.path.lexists(path):
            create_file(path, content, fsync=fsync, temporary_directory=temporary_directory)
            return
    except FileExistsError:
        pass  # a concurrent writer created it
    with _reserve_temporary_path(temporary_directory or path.parent) as temporary_path:
        create_file(temporary_path, content, fsync=fsync)
        temporary_path.replace(path)


def create_file(path: Path, content: bytes, *, fsync: bool = False, temporary_directory: Path | None = None) -> None:
    """Atomically create `path`, or raise FileExistsError.

    With `fsync`, `content` reaches the disk before `path` appears. A killed process can leave a temporary file in
    `temporary_directory`, which must be on the same file system and defaults to the parent of `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if _link_unnamed_file(path, content, fsync=fsync):
        return
    with _reserve_temporary_path(temporary_directory or path.parent) as temporary_path:
        with temporary_path.open("wb") as file:
            _write_and_flush(file, content, fsync=fsync)
        try:
            os.link(temporary_path, path)
        except OSError:  # `path` exists, or the file system has no hard links
            if os.path.lexists(path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
            temporary_path.rename(path)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed writer left in `directory`."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        if re.fullmatch(r"[0-9a-f]{32}", path.name.removeprefix(_TEMPORARY_PREFIX)):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def acquire_lock(
    path: Path, open_flags: int, conflict_message: str, *, on_unsupported: Callable[[OSError], None] | None = None
) -> Iterator[None]:
    """Open `path` with `open_flags` and lock it exclusively until the block or the process ends.

    Raise InputError with `conflict_message` if `path` is already locked. If the file system cannot lock it, the
    OSError is raised, or is passed to `on_unsupported` and the block runs without a lock.
    """
    descriptor = os.open(path, open_flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(conflict_message) from None
        except OSError as error:
            if on_unsupported is None:
                raise
            on_unsupported(error)
        yield
    finally:
        os.close(descriptor)


def _write_and_flush(file: BinaryIO, content: bytes, *, fsync: bool) -> None:
    file.write(content)
    file.flush()
    if fsync:
        os.fsync(file.fileno())


def _link_unnamed_file(path: Path, content: bytes, *, fsync: bool) -> bool:
    """Write `content` to an O_TMPFILE file and link it as `path`. Return False if that is unsupported."""
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except AttributeError, OSError:
        return False
    with os.fdopen(descriptor, "wb") as file:
        _write_and_flush(file, content, fsync=fsync)
        try:
            os.link(f"/proc/self/fd/{descriptor}", path, follow_symlinks=True)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, error.strerror, str(path)) from None
            return False
    return True


@contextlib.contextmanager
def _reserve_temporary_path(directory: Path) -> Iterator[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}"
    try:
        yield temporary_path
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
