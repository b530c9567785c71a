"""Installation of the verifiers that are on PyPI, each in its own virtual environment, through uv."""

import contextlib
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import uv

from dualvnn.errors import InputError, format_suggestion
from dualvnn.files.writing import acquire_lock
from dualvnn.verifiers.adapter import INCOMPLETE_SUFFIX, find_managed_python, list_install_roots
from dualvnn.verifiers.adapters import ADAPTERS, canonicalize_name

logger = logging.getLogger(__name__)


def install_verifier(name: str, *, reinstall: bool = False) -> Path:
    """Install the verifier `name` where `locate` finds it, and return the directory of its environment.

    A complete installation is kept unless `reinstall` is set, and an incomplete one is replaced. Raise InputError if
    the verifier is not on PyPI or the installation fails.
    """
    adapter_name = canonicalize_name(name)
    if adapter_name not in ADAPTERS:
        installable_names = [key for key, adapter in ADAPTERS.items() if adapter.pypi_package]
        raise InputError(f"unknown verifier '{name}'. {format_suggestion(name, installable_names)}")
    package = ADAPTERS[adapter_name].pypi_package
    if package is None:
        raise InputError(f"{adapter_name} is not on PyPI. {ADAPTERS[adapter_name].install_hint}")
    if not reinstall and (python := find_managed_python(adapter_name)):
        logger.info(f"{adapter_name} is already installed. --reinstall replaces it with the latest release.")
        return python.parents[1]

    environment_root, user_root = list_install_roots()
    root = environment_root if _is_prefix_writable() else user_root
    directory, python = root / adapter_name, root / adapter_name / "bin/python"
    conflict_message = f"another process is installing {adapter_name} in {directory}. Wait for it to finish."
    try:
        root.mkdir(parents=True, exist_ok=True)
        with acquire_lock(root / f".{adapter_name}.lock", os.O_WRONLY | os.O_CREAT, conflict_message):
            logger.info(f"Installing {', '.join(package.requirements)} in {directory}.")
            with _replace_environment(directory):
                uv_path = uv.find_uv_bin()
                _run_step(adapter_name, uv_path, "venv", "--no-project", "--python", package.python_versions, directory)
                install_args = ["--compile-bytecode", "--upgrade", "--python", str(python), *package.requirements]
                _run_step(adapter_name, uv_path, "pip", "install", *install_args)
                _run_step(adapter_name, python, "-c", f"import {', '.join(package.required_modules)}")
    except OSError as error:
        raise InputError(
            f"cannot install {adapter_name} in {directory}: {error.strerror or error}. "
            "Check the permissions and the free space."
        ) from None
    return directory


@contextlib.contextmanager
def _replace_environment(directory: Path) -> Iterator[None]:
    """Let the block create `directory`, and restore the previous complete environment if it fails.

    An environment contains its own path, so it cannot be built elsewhere and renamed. After SIGKILL, the marker and the
    backup remain for the next call.
    """
    marker = directory.with_name(f"{directory.name}{INCOMPLETE_SUFFIX}")
    backup = directory.with_name(f"{directory.name}.previous")
    if directory.exists() and not marker.exists():
        shutil.rmtree(backup, ignore_errors=True)
        directory.rename(backup)
    marker.touch()
    shutil.rmtree(directory, ignore_errors=True)
    try:
        yield
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        if backup.exists():
            backup.rename(directory)
            marker.unlink()
        raise
    marker.unlink()
    shutil.rmtree(backup, ignore_errors=True)


def _is_prefix_writable() -> bool:
    """Return whether dualvnn runs in a virtual environment that this user can modify."""
    return sys.prefix != sys.base_prefix and os.access(sys.prefix, os.W_OK)


def _run_step(adapter_name: str, *argv: str | Path) -> None:
    """Run `argv`, and raise InputError with the end of its output if it fails."""
    # Run in /, so that no project or module in the working directory affects the installation.
    process = subprocess.run(
        argv, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if process.returncode:
        output = "\n".join(process.stdout.splitlines()[-15:])
        raise InputError(
            f"cannot install {adapter_name}: {Path(argv[0]).name} exited with status {process.returncode}.\n{output}\n"
            "Correct that error, and run the same command again."
        )
