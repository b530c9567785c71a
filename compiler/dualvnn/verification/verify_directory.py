"""Compile into the output directory of `verify`, replacing only what an earlier `verify` wrote there."""

import os
from pathlib import Path

from dualvnn.benchmark.manifest import MANIFEST_FILENAME, Manifest, read_manifest
from dualvnn.benchmark.staging import open_staging_area
from dualvnn.benchmark.summary import Benchmark
from dualvnn.compilation.pipeline import CompileRequest
from dualvnn.errors import InputError
from dualvnn.files.records import encode_versioned_json, read_optional_json
from dualvnn.files.writing import write_atomically
from dualvnn.hashing import compute_digest
from dualvnn.options import Options
from dualvnn.verification.store import read_benchmark_path

BENCHMARK_DIRECTORY, RESULTS_DIRECTORY = "benchmark", "results"
_MARKER_FILENAME = "dualvnn-verify.json"  # lists the digests of the manifests that `verify` may replace


def compile_single_image(
    source: str | Path, output_directory: Path, options: Options, *, is_default_directory: bool, progress: bool
) -> Benchmark:
    """Compile the one image of `source` and `options` into `output_directory`/benchmark.

    Raise InputError, and change nothing, if there are several images or another command wrote the benchmark or the
    results there. The ownership check is skipped if `is_default_directory`: that directory is named by a digest of the
    request, so only `verify` writes to it.
    """
    benchmark_directory = output_directory / BENCHMARK_DIRECTORY
    request = CompileRequest(source, benchmark_directory, options, {})
    with open_staging_area(benchmark_directory) as staging:
        has_manifest = os.path.lexists(benchmark_directory / MANIFEST_FILENAME)
        previous_digests = [_compute_manifest_digest(read_manifest(benchmark_directory))] if has_manifest else []
        if not is_default_directory:
            _require_ownership(output_directory, previous_digests)
        manifest = request.write_plan(request.build_plan(staging, progress=progress), staging, progress=progress)
        if options.count == 2 and len(manifest.images) + sum(manifest.skipped.values()) > 1:
            raise InputError(
                f"{options.images} contains several images, and verify takes one. Use dualvnn compile and run."
            )
        # The marker comes first and names both manifests, so that it is valid wherever the commit is interrupted.
        marker = encode_versioned_json(1, {"manifests": [*previous_digests, _compute_manifest_digest(manifest)]})
        write_atomically(output_directory / _MARKER_FILENAME, marker + b"\n")
        staging.commit_benchmark(manifest)
    return Benchmark(benchmark_directory, manifest, dict(request.selection.note_counts))


def _require_ownership(output_directory: Path, manifest_digests: list[str]) -> None:
    """Raise InputError unless `verify` wrote the manifests with `manifest_digests` and any results directory."""
    benchmark_directory = output_directory / BENCHMARK_DIRECTORY
    owned_digests = _read_owned_digests(output_directory)
    if not set(manifest_digests) <= owned_digests:
        raise InputError(
            f"{benchmark_directory} contains a benchmark that verify did not write. Give --out another directory."
        )
    results_owner = read_benchmark_path(output_directory / RESULTS_DIRECTORY)
    if results_owner is None:
        return
    if not owned_digests or (results_owner.exists() and results_owner != benchmark_directory.resolve()):
        raise InputError(
            f"{output_directory / RESULTS_DIRECTORY} contains the results of a run on {results_owner}. "
            "Give --out another directory."
        )


def _read_owned_digests(output_directory: Path) -> set[str]:
    """Return the manifest digests in the marker file of `output_directory`, or an empty set."""
    return (
        read_optional_json(output_directory / _MARKER_FILENAME, None, lambda marker: set(marker["manifests"])) or set()
    )


def _compute_manifest_digest(manifest: Manifest) -> str:
    return compute_digest(*sorted(manifest.get_file_hashes().items()), manifest.format_instances_csv())
