"""Read the instances of any VNN-COMP benchmark directory, identifying each by the hashes of its ONNX file and spec."""

import hashlib
import logging
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from dualvnn.benchmark.hash_cache import FileHashCache, FileMetadata
from dualvnn.benchmark.manifest import MANIFEST_FILENAME, InstanceRecord, Manifest, read_manifest
from dualvnn.benchmark.naming import to_slug
from dualvnn.errors import InputError
from dualvnn.files.reading import read_bytes, read_csv_rows, resolve_gz_path, strip_gz_suffix
from dualvnn.formatting import format_count, track_progress
from dualvnn.frontend.instances_csv import find_instances_csv, read_instances_csv
from dualvnn.graphs.external_data import MAX_ONNX_BYTES, list_weight_files
from dualvnn.hashing import combine_hashes, compute_digest
from dualvnn.options import VnnlibVersion
from dualvnn.vnnlib.robustness import MAX_SPEC_BYTES

_DECLARATION = re.compile(rb";[^\r\n]*+|\(\s*+declare-(\w++)")  # also matches comments, to skip them

logger = logging.getLogger(__name__)


def get_category(instance: BenchmarkInstance) -> str:
    """Return the name of the benchmark of `instance`, as VNN-COMP's scripts and tables expect it.

    A version subdirectory ("1.0" or "2.0") takes the name of its parent.
    """
    directory = instance.directory.resolve()
    return to_slug((directory.parent if directory.name in ("1.0", "2.0") else directory).name, 100)


@dataclass(frozen=True)
class BenchmarkInstance:
    """One row of instances.csv, with the hashes of its files."""

    directory: Path
    onnx: str  # `onnx` and `vnnlib` are relative to `directory`
    vnnlib: str
    onnx_sha256: str  # of the decompressed content
    vnnlib_sha256: str
    version: VnnlibVersion
    timeout: float | None  # seconds
    manifest: Manifest | None = None  # reduced to this instance, so that a job is cheap to serialise
    weight_files: tuple[tuple[str, str], ...] = ()  # (path relative to the network's directory, SHA-256)

    @property
    def weights_sha256(self) -> str | None:
        """The combined hash of the external weight files, or None if there are none."""
        return compute_digest(*(sha256 for _, sha256 in self.weight_files)) if self.weight_files else None

    @property
    def hashes(self) -> tuple[str, str]:
        """The (network, spec) hashes that identify the instance. The first includes any external weights."""
        return combine_hashes(self.onnx_sha256, self.weights_sha256), self.vnnlib_sha256


def read_instances(benchmark_path: Path, *, progress: bool = False) -> list[BenchmarkInstance]:
    """Return the instances in CSV order. `benchmark_path` is the benchmark directory or its instances.csv."""
    return read_benchmark(benchmark_path, progress=progress)[0]


def read_benchmark(benchmark_path: Path, *, progress: bool = False) -> tuple[list[BenchmarkInstance], Manifest | None]:
    """Return the instances at `benchmark_path` in CSV order, and the full manifest or None.

    An instance whose files do not match the hashes in the manifest gets no manifest, and a warning is logged.
    """
    csv_path = find_instances_csv(benchmark_path.absolute())
    directory = csv_path.parent
    timeouts = {line: _parse_timeout(fields[-1]) for line, fields in read_csv_rows(csv_path, "instance list")}
    manifest = read_manifest(directory) if _has_manifest(directory) else None
    records = {(record.onnx.path, record.vnnlib.path): record for record in manifest.instances} if manifest else {}
    instances, rows = [], read_instances_csv(csv_path)
    hash_cache = FileHashCache(directory, len(rows), _compute_file_metadata)
    for row in track_progress(rows, "Hashing", len(rows), enabled=progress):
        onnx, vnnlib = (os.path.relpath(strip_gz_suffix(path), directory) for path in (row.network, row.spec))
        hashes = hash_cache.get_metadata(onnx)[0], hash_cache.get_metadata(vnnlib)[0]
        instance_manifest = (
            _extract_instance_manifest(manifest, records[onnx, vnnlib])
            if manifest and (onnx, vnnlib) in records
            else None
        )
        if instance_manifest and not all(
            hash_cache.has_hash(path, sha256) for path, sha256 in instance_manifest.get_file_hashes().items()
        ):
            instance_manifest = None
        weight_files = _hash_weight_files(directory, onnx, hash_cache)
        instances.append(
            BenchmarkInstance(
                directory,
                onnx,
                vnnlib,
                *hashes,
                hash_cache.get_metadata(vnnlib)[1],
                timeouts[row.line_number],
                instance_manifest,
                weight_files,
            )
        )
    hash_cache.save_cache()
    if manifest and (unmatched_count := sum(instance.manifest is None for instance in instances)):
        logger.warning(
            f"{MANIFEST_FILENAME} no longer describes {format_count(unmatched_count, 'instance')}, "
            "whose files are modified or missing. Their counterexamples are replayed by the competition's rules only."
        )
    return instances, manifest


def read_instance_file(path: Path) -> bytes:
    """Return the decompressed content of the spec, network or weight file at `path`, within its size limit."""
    if path.suffix.lower() == ".vnnlib":
        return read_bytes(path, "spec", MAX_SPEC_BYTES)
    return read_bytes(path, "network" if path.suffix.lower() == ".onnx" else "file", MAX_ONNX_BYTES)


def read_unchanged_file(path: Path, sha256: str) -> bytes:
    """Return the decompressed content of `path`. Raise InputError if its hash is not `sha256`."""
    content = read_instance_file(path)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise InputError(f"{path} changed during the run. Run again: the results so far are kept.")
    return content


def _hash_weight_files(directory: Path, onnx: str, hash_cache: FileHashCache) -> tuple[tuple[str, str], ...]:
    """Return (location, SHA-256) for each external weight file of `onnx`. Raise InputError if one is missing."""
    relative_paths = {location: str(Path(onnx).parent / location) for location in hash_cache.get_metadata(onnx)[2]}
    for name in relative_paths.values():
        if not resolve_gz_path(directory / name).is_file():
            raise InputError(
                f"cannot find {directory / name}, which contains the external weights of {directory / onnx}. "
                "Put the weight file there."
            )
    return tuple((location, hash_cache.get_metadata(name)[0]) for location, name in relative_paths.items())


def _compute_file_metadata(path: Path) -> FileMetadata:
    """Read `path` and return its hash, its VNN-LIB version and its external weight files."""
    content = read_instance_file(path)
    declarations = (match[1] for match in _DECLARATION.finditer(content) if match[1])
    is_version_2 = path.suffix.lower() == ".vnnlib" and next(declarations, None) == b"network"
    weight_files = () if path.suffix.lower() == ".vnnlib" else list_weight_files(content, path)
    return hashlib.sha256(content).hexdigest(), "2.0" if is_version_2 else "1.0", weight_files


def _has_manifest(directory: Path) -> bool:
    """Return whether `directory` has a manifest.json from dualvnn. Other generators may use the same file name."""
    try:
        return b'"dualvnn"' in (directory / MANIFEST_FILENAME).read_bytes()
    except OSError:
        return False


def _parse_timeout(text: str) -> float | None:
    """Return `text` as a number of seconds, or None if it is not a positive finite number."""
    try:
        return float(text) if 0 < float(text) < math.inf else None
    except ValueError:
        return None


def _extract_instance_manifest(manifest: Manifest, instance: InstanceRecord) -> Manifest:
    """Return a copy of `manifest` with only `instance` and the records that it references."""
    image = manifest.images[instance.image]
    reduced_fields = {
        "recipe": {},
        "networks": {image.network: manifest.networks[image.network]},
        "images": {instance.image: image},
        "kernel_boxes": {instance.kernel_box: manifest.kernel_boxes[instance.kernel_box]},
        "instances": [instance],
    }
    return manifest.model_copy(update=reduced_fields)
