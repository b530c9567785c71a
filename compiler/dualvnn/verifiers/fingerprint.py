"""A digest of a verifier's code, so that an upgrade in place does not reuse the results of the old version.

It covers the source tree, the programs that the entry script names, our driver, and the Python distributions that
any of these import. It reads contents and never modification times. Only code counts, so logs and caches do not.
"""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from dualvnn.hashing import compute_digest
from dualvnn.verifiers.adapter import DRIVERS
from dualvnn.verifiers.records import Verifier

# The sources of compiled languages are omitted: they take effect only through a binary, which is covered.
_CODE_NAME = re.compile(r".+\.(py|pyz|sh|bash|so(\.\d+)*|dylib|jar|class|jl|m|mex\w+|js|pl|rb)|(?i:version(\.txt)?)")
_EXECUTABLE_HEADERS = (b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
# For each adapter, the directory of its entry script that lies directly under the root of a clone.
_ENTRY_DIRECTORIES = {"abcrown": "complete_verifier", "vnncomp": "vnncomp_scripts", "neuralsat": "src"}
_OUTPUT_DIRECTORY = re.compile(r"(logs?|te?mp|caches?|out|outputs?|results?|generated|node_modules|__pycache__)")
# A directory with one of these is a Python environment, a benchmark or a results directory.
_NON_SOURCE_MARKERS = ("pyvenv.cfg", "conda-meta", "instances.csv", "dualvnn-results.json")
_SYSTEM_DIRECTORIES = (Path("/bin"), Path("/usr/bin"))
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+(\w[\w., \t]*))", re.MULTILINE)
_MAX_SCRIPT_BYTES = 10**6
_TIMEOUT_SECONDS = 60
# Runs in the verifier's Python, which may be old, and imports none of the modules.
_FIND_MODULES_SCRIPT = """
import importlib.util, json, os, sys
modules = {}
for name in sys.argv[1:]:
    try:
        spec = importlib.util.find_spec(name)
        paths = list(spec.submodule_search_locations or [spec.origin])
    except Exception:
        continue
    if os.path.isabs(paths[0]) and os.path.dirname(paths[0]) != os.path.dirname(os.__file__):
        modules[name] = paths
print(json.dumps([[path for path in sys.path if path], modules]))
"""


def compute_fingerprint(verifier: Verifier) -> str:
    """Return a digest of the code of `verifier`, its driver and the Python distributions that they import."""
    builder, entry = _FingerprintBuilder(verifier.python), verifier.entry
    if entry.is_dir():
        builder.add_tree(entry)
        builder.imports.add(entry.name)
    else:
        builder.add_program(entry)
        if verifier.adapter not in (
            "marabou",
            "vibecheck",
            "vnnlib2",
        ):  # their entry is an executable, in any directory
            root = (
                entry.parent.parent if entry.parent.name == _ENTRY_DIRECTORIES.get(verifier.adapter) else entry.parent
            )
            if root.name in ("site-packages", "dist-packages"):
                root = entry.parent
            builder.imports.add(entry.parent.name)
            builder.add_tree(root)
    for driver in DRIVERS.glob(f"*_{verifier.adapter}*.py"):
        builder.add_program(driver)
    builder.add_dependencies()
    return compute_digest(*sorted(builder.parts))


class _FingerprintBuilder:
    """Collects one string in `parts` for each file, commit and distribution that the fingerprint covers."""

    def __init__(self, python: Path) -> None:
        self.parts: set[str] = set()
        self.imports: set[str] = set()  # top-level module names
        self._main_modules: set[str] = set()  # those that are the verifier itself, and not a dependency
        self._interpreters = {python}
        self._python = python
        self._visited: set[tuple[str, str]] = set()

    def add_tree(self, root: Path) -> None:
        """Add the code files under `root` recursively, and the commit if `root` is a git repository."""
        if not self._mark_visited("tree", root):
            return
        if (root / ".git").exists():  # the commit also covers tracked settings and data
            self.parts.add(f"commit {_capture_output('git', '-C', root, 'rev-parse', 'HEAD').strip()}")
        with contextlib.suppress(OSError):
            for path in sorted(root.iterdir()):
                if path.name.startswith("."):
                    continue
                if path.is_dir() and _is_source_directory(path):
                    self.add_tree(path)
                elif _is_code(path):
                    self._add_file(path)

    def add_program(self, path: Path) -> None:
        """Add an executable or a script, and the programs and neighbouring modules that a script names."""
        if not path.is_file() or not self._mark_visited("program", path):
            return
        path = path.resolve()
        modules = self._add_file(path)
        if path.parent.name == "bin":  # a console script only calls its package
            self._main_modules |= modules
        text = os.fsdecode(_read_script(path))
        launched_modules = set(re.findall(r"\s-m\s+(\w+)", text))
        self._main_modules |= launched_modules
        self.imports |= launched_modules
        for name in modules | launched_modules:
            self.add_program(path.with_name(f"{name}.py"))
            if (path.with_name(name) / "__init__.py").is_file():
                self.add_tree(path.with_name(name))
        is_python = path.suffix == ".py" or "python" in text.partition("\n")[0]
        for token in set(re.findall(r"[\w./@+-]+", re.sub(r"(?m)^\s*#(?!!).*", "", text))):
            candidates = [Path(token)] if token.startswith("/") else []
            if not is_python:
                candidates += [path.parent / token.lstrip("/"), self._python.parent / token]
            for candidate in filter(_is_code, candidates):
                if re.fullmatch(r"python[\d.]*", candidate.name):
                    self._interpreters.add(candidate)
                elif candidate.parent not in _SYSTEM_DIRECTORIES:
                    self.add_program(candidate)

    def add_dependencies(self) -> None:
        """Add installed distributions by their metadata, and other modules, such as editable ones, by their code."""
        for python in sorted(self._interpreters):
            resolved, environment = set(sys.stdlib_module_names), None
            while names := sorted(filter(str.isidentifier, self.imports - resolved)):
                resolved.update(names)
                try:
                    output = _capture_output(python, "-c", _FIND_MODULES_SCRIPT, *names)
                    search_path, modules = json.loads(output.splitlines()[-1])
                except ValueError, IndexError, TypeError:
                    break
                for name, paths in modules.items():
                    environment = environment or _DistributionIndex(search_path)
                    self.parts.update(environment.describe_module(name))
                    if name in self._main_modules or name not in environment.providers:
                        for path in map(Path, paths):
                            self._add_module(path, is_main=name in self._main_modules)

    def _add_module(self, path: Path, *, is_main: bool) -> None:
        if path.is_file():
            self._add_file(path)
        elif is_main or (path / "__init__.py").is_file():  # any directory is importable as a namespace package
            self.add_tree(path)

    def _add_file(self, path: Path) -> set[str]:
        """Add the hash of `path`, and return the top-level modules that it imports."""
        with contextlib.suppress(OSError), path.open("rb") as file:
            self.parts.add(f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}")
        modules = {
            name.split()[0].partition(".")[0]
            for source, imported_names in _IMPORT.findall(_read_script(path))
            for name in (source or imported_names).decode().split(",")
            if name.strip()
        } - {""}
        self.imports |= modules
        return modules

    def _mark_visited(self, kind: str, path: Path) -> bool:
        """Record a visit to `path`. Return False if it was visited before as `kind`, under any name."""
        key = kind, os.path.realpath(path)
        is_new = key not in self._visited
        self._visited.add(key)
        return is_new


class _DistributionIndex:
    """The distributions that are installed on one `sys.path`."""

    def __init__(self, search_path: list[str]) -> None:
        self.providers: dict[str, set[str]] = defaultdict(set)  # from top-level module to distribution names
        self._distributions: dict[str, tuple[str, list[str]]] = {}  # the description and the requirements
        for distribution in metadata.distributions(path=search_path):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # corrupt metadata
                self._add_distribution(distribution)

    def describe_module(self, module: str) -> Iterator[str]:
        """Yield one line for each distribution that provides `module`, and for each transitive requirement."""
        pending, visited = [_normalise_name(module), *self.providers.get(module, ())], set()
        while pending:
            if (name := pending.pop()) in self._distributions and name not in visited:
                visited.add(name)
                description, requirements = self._distributions[name]
                pending += requirements
                yield description

    def _add_distribution(self, distribution: metadata.Distribution) -> None:
        fields = distribution.metadata
        if (name := _normalise_name(fields["Name"])) in self._distributions:
            return
        # RECORD has each file's hash, which distinguishes builds of one version. The omitted rows vary by installer.
        rows = (distribution.read_text("RECORD") or "").splitlines()
        rows = sorted(row for row in rows if not (row.startswith("..") or ".pyc," in row or ".dist-info/" in row))
        for module in {re.split(r"[/.,]", row, maxsplit=1)[0] for row in rows}:
            self.providers[module].add(name)
        requirements = [_normalise_name(line) for line in fields.get_all("Requires-Dist", []) if "extra ==" not in line]
        self._distributions[name] = f"{name} {fields['Version']} {compute_digest('\n'.join(rows))}", requirements


def _normalise_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement, maxsplit=1)[0]).lower()


def _is_source_directory(path: Path) -> bool:
    if (path / "__init__.py").is_file():
        return True
    if path.is_symlink() or _OUTPUT_DIRECTORY.fullmatch(path.name):
        return False
    return not any((path / marker).exists() for marker in _NON_SOURCE_MARKERS)


def _is_code(path: Path) -> bool:
    if not path.is_file():
        return False
    if _CODE_NAME.fullmatch(path.name):
        return True
    return os.access(path, os.X_OK) and _read_prefix(path, 4).startswith(_EXECUTABLE_HEADERS)


def _read_script(path: Path) -> bytes:
    """Return the first `_MAX_SCRIPT_BYTES` of `path`, or no bytes for a binary file."""
    content = _read_prefix(path, _MAX_SCRIPT_BYTES)
    return b"" if b"\0" in content else content


def _read_prefix(path: Path, byte_count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(byte_count)
    except OSError:
        return b""


def _capture_output(*argv: str | Path) -> str:
    """Return the standard output of `argv`, or "" if it cannot run.

    It runs in /, so the working directory has no effect.
    """
    try:
        process = subprocess.run(argv, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except OSError, subprocess.TimeoutExpired:
        return ""
    return os.fsdecode(process.stdout)
