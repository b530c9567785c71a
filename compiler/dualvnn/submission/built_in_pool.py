"""The pool of a built-in benchmark, which is compiled without storing its instances."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import override

from dualvnn.benchmark.manifest import FileRecord
from dualvnn.benchmark.staging import StagingArea, open_staging_area
from dualvnn.compilation.pipeline import CompileRequest
from dualvnn.frontend.recipes import resolve_source
from dualvnn.options import Options, PackageOptions
from dualvnn.submission.generation import InstancePool


class _HashingStagingArea(StagingArea):
    """A staging area that stores only source files. A pool needs only the hashes of its gigabytes of instances."""

    @override
    def write_file(self, path: str, chunks: Iterable[bytes | memoryview]) -> FileRecord:
        if path.startswith("source/"):
            return super().write_file(path, chunks)
        sha256 = hashlib.sha256()
        for chunk in chunks:
            sha256.update(chunk)
        return FileRecord(path=path, sha256=sha256.hexdigest())

    @override
    def require_disk_space(self, byte_count: int) -> None:
        """Accept any `byte_count`, which is the size of the files that are not stored."""


@contextmanager
def open_built_in_pool(name: str, options: PackageOptions, *, progress: bool) -> Iterator[tuple[InstancePool, int]]:
    """Yield a temporary pool of the built-in benchmark `name`, and the number of instances that `compile` writes.

    The pool has `options.image_count` images, or all of them if that is None.
    """
    overrides = Options.merge_overrides(None, {"source": options.source, "timeout": options.timeout})
    recipe = resolve_source(name, overrides)[1]
    # An explicit timeout is not reduced to fit the whole pool in 6 hours. That limit applies to a seed's selection.
    keywords = {"source": options.source, "timeout": recipe.timeout}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory) / name
        request = CompileRequest(name, directory, Options(count=options.image_count), keywords)
        with open_staging_area(directory) as locked_staging:
            staging = _HashingStagingArea(locked_staging.output_directory, locked_staging.directory)
            plan = request.build_scaled_plan(staging, progress=progress)
            manifest = request.write_plan(plan, staging, progress=progress)
            staging.commit_benchmark(manifest)
        image_fraction = (recipe.count or len(manifest.images)) / len(manifest.images)
        yield InstancePool(directory), round(image_fraction * len(manifest.instances))
