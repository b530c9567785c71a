"""The adapter interface: three functions that find a verifier, build its command and parse its output."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

import platformdirs

from dualvnn.verifiers.output_parsing import VerifierOutput
from dualvnn.verifiers.records import Limits, Task, Verifier
from dualvnn.verifiers.supervisor import Command

DRIVERS = Path(__file__).with_name("drivers")

# Verifiers run in a scratch directory and get the instance under these names. Some write caches beside their
# inputs, which must stay out of the benchmark, and some reject special characters in paths.
NETWORK_FILE = "network.onnx"
SPEC_FILE = "spec.vnnlib"
RESULT_FILE = "result.txt"

INCOMPLETE_SUFFIX = ".incomplete"  # of a file beside an environment, which exists while that is being installed


def list_install_roots() -> list[Path]:
    """Return the directories that can hold verifiers: one in dualvnn's own environment, then the user's."""
    return [Path(sys.prefix, "verifiers"), platformdirs.user_data_path("dualvnn") / "verifiers"]


def find_managed_python(adapter_name: str) -> Path | None:
    """Return the interpreter of the complete environment that `install_verifier` made for `adapter_name`, or None."""
    for root in list_install_roots():
        python = root / adapter_name / "bin/python"
        if python.is_file() and not (root / f"{adapter_name}{INCOMPLETE_SUFFIX}").exists():
            return python
    return None


@dataclass(frozen=True)
class InstallLocation:
    """The path and the Python interpreter in which to search for a verifier."""

    path: Path | None
    python: Path

    @property
    def includes_python_environment(self) -> bool:
        """Whether to search the environment of `python` too.

        An incorrect `path` must not fall back on dualvnn's own environment.
        """
        return self.path is None or self.python != Path(sys.executable) or self.path in self.python.parents[:3]

    def find_file(self, *names: str) -> Path | None:
        """Return `path` if it is a file, else the first of `names` that exists under it, else None."""
        if self.path is None or self.path.is_file():
            return self.path
        return next((self.path / name for name in names if (self.path / name).is_file()), None)

    def find_executable(self, name: str) -> Path | None:
        """Return the executable `name` in the Python environment or on PATH, or None."""
        executable = shutil.which(name, path=os.pathsep.join([str(self.python.parent), *os.get_exec_path()]))
        return Path(executable).absolute() if executable else None

    def find_package(self, name: str) -> Path | None:
        """Return the directory of the package `name` in the Python environment, without importing it, or None."""
        return self._query_path(f"import importlib.util as u; print(*u.find_spec({name!r}).submodule_search_locations)")

    def find_distribution_file(self, distribution: str, name: str) -> Path | None:
        """Return the path of the file `name` in the installed `distribution`, or None."""
        return self._query_path(
            f"import importlib.metadata as m; print(m.distribution({distribution!r}).locate_file({name!r}))"
        )

    def _query_path(self, code: str) -> Path | None:
        """Run `code` with `python`, and return the path that it prints last. Return None on any failure."""
        if not self.includes_python_environment:
            return None
        try:
            # Run in /, so that a subdirectory of the working directory cannot shadow the package.
            process = subprocess.run(
                [self.python, "-c", code], cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=60
            )
        except OSError, subprocess.TimeoutExpired:
            return None
        lines = os.fsdecode(process.stdout).splitlines()
        return Path(lines[-1]) if process.returncode == 0 and lines and Path(lines[-1]).exists() else None


@dataclass(frozen=True)
class RunContext:
    """The inputs and resources of one run of a verifier on a task."""

    verifier: Verifier
    task: Task
    limits: Limits
    scratch_directory: Path
    core_count: int
    memory_limit: int  # bytes
    cancel: Event | None = None  # for the commands that an adapter runs before the verifier

    def build_command(self, *argv: str | Path, stdout_path: Path | None = None) -> Command:
        """Return a command that runs `argv` in the scratch directory, with the hard timeout."""
        return Command(argv, self.scratch_directory, self.limits.compute_hard_timeout(self.task.timeout), stdout_path)

    @property
    def result_path(self) -> Path:
        """The file to which the verifier writes its verdict and counterexample."""
        return self.scratch_directory / RESULT_FILE


@dataclass(frozen=True)
class Invocation:
    """The commands of one run, and their additional environment variables."""

    command: Command
    prepare_command: Command | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    stub_directory: Path | None = None  # prepended to PATH


@dataclass(frozen=True)
class PypiPackage:
    """What `dualvnn verifiers install` needs to install a verifier from PyPI."""

    requirements: tuple[str, ...]
    python_versions: str  # a version request for uv
    required_modules: tuple[str, ...]  # imported once, to test the installation


@dataclass(frozen=True)
class Adapter:
    """The functions and capabilities that integrate one verifier."""

    find_entry_point: Callable[[InstallLocation], Path | None]
    build_invocation: Callable[[RunContext], Invocation]
    read_output: Callable[[RunContext, str], VerifierOutput]  # takes the log text; raises OutputParseError
    install_hint: str
    vnnlib_versions: tuple[str, ...] = ("1.0",)  # supported versions, the default first
    accepts_config: bool = False
    unverified_exit_status: int | None = None  # an exit status that means "not unsat", not a crash
    is_generic: bool = False  # supports many verifiers, so discovery requires a path
    splits_each_disjunct: bool = False  # input splitting repeats its work for each class, so merging them is faster
    pypi_package: PypiPackage | None = None
    # Returns the modules for a fork server to import after the script's leading imports, or None if it cannot fork.
    # A name that starts with "-" is a package whose import the server defers until its first use.
    list_preloaded_modules: Callable[[Verifier], tuple[str, ...] | None] = lambda _: None
