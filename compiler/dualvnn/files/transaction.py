"""Replacing several files of one directory atomically, even if the process is killed.

A rename replaces one path. To replace several, each first becomes a symlink to its old content through one shared
`current` symlink. One rename then retargets `current` to the new contents, and each symlink becomes a regular file
again. The directory itself is never renamed, so it may be a mount point or a working directory.
"""

import errno
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

_TRANSACTION_DIRECTORY = ".dualvnn-transaction"
_SYMLINKS_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


def replace_files(source_directory: Path, target_directory: Path, paths: Sequence[str]) -> None:
    """Move the relative `paths` from `source_directory` to `target_directory`, on the same file system.

    The caller holds a lock on `target_directory`. On a file system without symlinks, the last of `paths` is absent
    while the others are replaced.
    """
    transaction = target_directory / _TRANSACTION_DIRECTORY
    transaction.mkdir()
    try:
        try:
            (transaction / "current").symlink_to("old")
        except OSError as error:
            if error.errno not in _SYMLINKS_UNSUPPORTED:
                raise
            (target_directory / paths[-1]).unlink(missing_ok=True)
            for path in paths:
                (source_directory / path).replace(target_directory / path)
            return
        for path in paths:
            for version in ("old", "new"):
                (transaction / version / path).parent.mkdir(parents=True, exist_ok=True)
            (source_directory / path).replace(transaction / "new" / path)
            if (target_directory / path).exists():
                _link_or_copy(target_directory / path, transaction / "old" / path)
        for path in paths:
            _replace_with_symlink(target_directory / path, _get_symlink_target(path), transaction)
        _replace_with_symlink(transaction / "current", Path("new"), transaction)
    finally:
        finish_transaction(target_directory)


def finish_transaction(target_directory: Path) -> None:
    """Turn the symlinks of an unfinished `replace_files` into regular files. No path's content changes."""
    transaction = target_directory / _TRANSACTION_DIRECTORY
    if not transaction.is_dir() or transaction.is_symlink():
        return
    for file in list((transaction / "new").rglob("*")):
        path = file.relative_to(transaction / "new")
        symlink, content = target_directory / path, transaction / "current" / path
        if symlink.is_symlink() and symlink.readlink() == _get_symlink_target(path):
            if content.exists():
                content.replace(symlink)
            else:
                symlink.unlink()
    shutil.rmtree(transaction)


def _get_symlink_target(path: str | Path) -> Path:
    return Path(_TRANSACTION_DIRECTORY, "current", path).relative_to(Path(path).parent, walk_up=True)


def _replace_with_symlink(path: Path, target: Path, transaction: Path) -> None:
    (transaction / "symlink").symlink_to(target)
    (transaction / "symlink").replace(path)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
