"""Write a VNN-COMP submission: the instance pool, this package as a wheel, a generator script and a README.

A submission contains no compiled instances and no expected results.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from dualvnn.benchmark.manifest import INSTANCES_CSV_FILENAME, MANIFEST_FILENAME
from dualvnn.benchmark.summary import COMPETITION_TIME_LIMIT_SECONDS
from dualvnn.errors import InputError
from dualvnn.files.records import JsonRecord, encode_record, read_record
from dualvnn.files.writing import create_file, remove_temporary_files
from dualvnn.formatting import escape_undecodable, format_byte_size, format_count
from dualvnn.frontend.recipes import BUILT_IN_NAMES
from dualvnn.options import PackageOptions, expand_user_path
from dualvnn.submission.built_in_pool import open_built_in_pool
from dualvnn.submission.difficulty import PoolDifficulty, measure_difficulty
from dualvnn.submission.generation import POOL_DIRECTORY, InstancePool
from dualvnn.submission.rendering import README_FILENAME, SCRIPT_FILENAME, render_text_files
from dualvnn.submission.wheel import build_wheel
from dualvnn.verification.expected_results import ANSWERS_FILENAME, find_expected_results
from dualvnn.verification.store import ResultStore, get_default_results_directory

_CONTENTS_PATH = f"{POOL_DIRECTORY}/contents.json"
# One file per unfinished run, named by the hash of its content.
_PENDING_CONTENTS_PATH = f"{POOL_DIRECTORY}/contents.pending-{{}}.json"
_GITHUB_MAX_FILE_BYTES = 100 * 2**20

logger = logging.getLogger(__name__)


class _SubmissionContents(JsonRecord):
    """The SHA-256 of each file that dualvnn wrote, by relative path. Only these files may be replaced or deleted."""

    format: int = 1
    files: dict[Annotated[str, StringConstraints(pattern=r"^(pool/(source/)?)?\.?\w[\w.+!-]*$")], str]


@dataclass(frozen=True)
class Submission:
    """The location, instance counts, size and measured difficulty of a submission that `package` wrote."""

    directory: Path
    instance_count: int  # instances that one seed selects
    pool_size: int
    total_timeout_seconds: int  # sum of the selected instances' timeouts
    size_bytes: int
    difficulty: PoolDifficulty

    def summary(self) -> str:
        """Return the text that `dualvnn package` prints."""
        return escape_undecodable(
            f"Wrote a submission to {self.directory} ({format_byte_size(self.size_bytes)}). "
            f"A seed selects {self.instance_count:,} of its {format_count(self.pool_size, 'instance')}, "
            f"with {self.total_timeout_seconds:,} s of timeouts.\n"
            f"{self.difficulty.describe_sampling()}\n"
            "Add the authors, and the licences of the networks and images, to its README.md. Then commit it to git."
        )


def package(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    count: int | None = None,
    sample_size: int | None = None,
    answers: str | os.PathLike[str] | None = None,
    results: str | os.PathLike[str] | None = None,
    source: str | os.PathLike[str] | None = None,
    image_count: int | None = None,
    timeout: int | None = None,
    progress: bool = False,
) -> Submission:
    """Write a VNN-COMP submission to the directory `out`, for the benchmark in `folder` or the built-in of that name.

    The submission's script compiles `count` instances, selected by its seed. `count` defaults to half of the instances,
    reduced so that their timeouts sum to at most 6 hours. The README summarises random sampling on `sample_size`
    instances, and the directories `answers` and `results` of `calibrate` and `run`. `source`, `image_count` and
    `timeout` apply only to a built-in. Raise InputError if `out` contains `folder` or expected results.
    """
    options = PackageOptions.from_mapping(
        {
            "count": count,
            "sample_size": sample_size,
            "answers": answers,
            "results": results,
            "source": source,
            "image_count": image_count,
            "timeout": timeout,
        }
    )
    pool_directory, out = expand_user_path(folder), expand_user_path(out)
    if answers_path := next(Path(os.path.realpath(out)).rglob(ANSWERS_FILENAME), None):
        raise InputError(
            f"{out} contains {answers_path}, and expected results must stay private. "
            "Move that file, or set --out to another directory."
        )
    if options.results and not (options.results / "results").is_dir():
        raise InputError(f"{options.results} has no results. Set --results to a directory that dualvnn run wrote.")
    if str(pool_directory) in BUILT_IN_NAMES and not (pool_directory / MANIFEST_FILENAME).exists():
        with open_built_in_pool(str(pool_directory), options, progress=progress) as (pool, benchmark_size):
            return _package_pool(pool, out, options, benchmark_size, progress)
    for name in ("source", "image_count", "timeout"):
        if getattr(options, name) is not None:
            raise InputError(
                f"{options.get_flag(name)} applies only to a built-in benchmark, and {pool_directory} is a directory. "
                "Omit it, and set that option when compiling the pool."
            )
    pool = InstancePool(pool_directory)
    if changed_names := pool.list_changed_networks():
        logger.warning(
            f"this release compiles {', '.join(changed_names)} differently, so the submission's instances will differ "
            f"from those in {pool_directory}, and their answers will not apply. Compile or calibrate the pool again."
        )
    return _package_pool(pool, out, options, len(pool.manifest.instances), progress)


def _package_pool(
    pool: InstancePool, out: Path, options: PackageOptions, max_default_count: int, progress: bool
) -> Submission:
    """Write the submission for `pool` to `out`. By default, a seed selects at most `max_default_count` instances."""
    pool_size, timeout = len(pool.manifest.instances), pool.options.timeout
    count = _resolve_instance_count(options.count, pool_size, timeout)
    if options.count is None:
        count = min(count, max_default_count)
    resolved_output = Path(os.path.realpath(out))
    if pool.directory.resolve().is_relative_to(resolved_output):
        raise InputError(f"{out} contains the pool, which must stay private. Set --out to another directory.")
    expected_results = find_expected_results(pool.directory, options.answers)
    pool_hashes = ((instance.onnx.sha256, instance.vnnlib.sha256) for instance in pool.manifest.instances)
    if options.answers and not any(map(expected_results.find_by_hashes, pool_hashes)):
        raise InputError(f"the answers in {options.answers} are about other instances. Give this pool's --answers.")
    result_store = ResultStore(options.results or get_default_results_directory(pool.directory.resolve()))
    difficulty = measure_difficulty(
        pool, expected_results, result_store.read_results(), options.sample_size, progress=progress
    )
    if options.results and not difficulty.verifier_outcomes:
        logger.warning(f"no result in {options.results} is for an instance of the pool.")
    wheel_name, wheel_content = build_wheel()
    in_memory_files = render_text_files(resolved_output.name, pool.manifest, count, wheel_name, difficulty)
    in_memory_files |= {
        wheel_name: wheel_content,
        f"{POOL_DIRECTORY}/{MANIFEST_FILENAME}": encode_record(pool.manifest),
    }
    file_readers: dict[str, Callable[[], bytes]] = {
        path: partial(bytes, content) for path, content in in_memory_files.items()
    }
    file_readers |= {
        f"{POOL_DIRECTORY}/{file.path}": partial(pool.read_source_file, file)
        for file in pool.manifest.list_source_files()
    }
    try:
        sizes = _update_submission(file_readers, resolved_output)
    except OSError as error:
        raise InputError(
            f"cannot write the submission {out}: {error.strerror or error} ({error.filename or out}). "
            "Check the path, its permissions and the free space."
        ) from None
    for path in (path for path, size in sizes.items() if size > _GITHUB_MAX_FILE_BYTES):
        logger.warning(f"{path} exceeds GitHub's file size limit of 100 MiB, so it requires Git LFS.")
    if (resolved_output / INSTANCES_CSV_FILENAME).exists():
        logger.info(f"{out} has instances from an earlier run of its script. Run it again to replace them.")
    return Submission(out, count, pool_size, count * timeout, sum(sizes.values()), difficulty)


def _resolve_instance_count(requested_count: int | None, pool_size: int, timeout: int) -> int:
    """Return `requested_count`, or the default if it is None, for instances of `timeout` seconds each.

    Raise InputError unless the count is less than `pool_size` and the timeouts sum to at most 6 hours.
    """
    max_count_in_time_limit = COMPETITION_TIME_LIMIT_SECONDS // timeout
    if not max_count_in_time_limit:
        raise InputError(f"a timeout of {timeout:,} s exceeds a submission's limit of 6 hours. Use a lower --timeout.")
    if pool_size < 2:
        raise InputError("the pool has 1 instance, but a seeded selection requires at least 2. Use more images.")
    max_count = min(max_count_in_time_limit, pool_size - 1)
    if requested_count is not None and not 1 <= requested_count <= max_count:
        raise InputError(
            f"cannot use --count {requested_count}. Use 1 to {max_count:,}: the count must be less than the "
            f"pool's {pool_size:,} instances, and {max_count_in_time_limit:,} timeouts of {timeout:,} s "
            "reach the limit of 6 hours."
        )
    return requested_count or min(max_count_in_time_limit, pool_size // 2)


def _update_submission(file_readers: dict[str, Callable[[], bytes]], output_directory: Path) -> dict[str, int]:
    """Write the files of `file_readers` to `output_directory`, and return each file's size in bytes.

    Only unedited files that dualvnn wrote are replaced or deleted. The new hashes are recorded before any file changes,
    so that a rerun recognises the files of an interrupted run.
    """
    hint = "Restore it, or set --out to a new directory."
    pending_paths = set(output_directory.glob(_PENDING_CONTENTS_PATH.format("*")))
    records = [
        read_record(_SubmissionContents, path, hint)
        for path in (output_directory / _CONTENTS_PATH, *pending_paths)
        if path.exists()
    ]
    new_hashes = {path: hashlib.sha256(read_content()).hexdigest() for path, read_content in file_readers.items()}
    managed_entries = {entry for record in records for entry in record.files.items()} | new_hashes.items()
    existing_hashes = {
        path: _hash_file(output_directory / path)
        for path in dict(managed_entries)
        if os.path.lexists(output_directory / path)
    }
    unmanaged_paths = {path for path, sha256 in existing_hashes.items() if (path, sha256) not in managed_entries}
    if conflicting_paths := unmanaged_paths & new_hashes.keys() - {README_FILENAME, ".gitignore"}:
        raise InputError(
            f"{output_directory / min(conflicting_paths)} already exists, and was edited or not written by dualvnn. "
            "Move it, or change --out."
        )
    for path in sorted(unmanaged_paths & new_hashes.keys()):
        logger.warning(
            f"kept your version of {output_directory / path}. Check that it is current, or delete it to regenerate it."
        )

    for directory in {(output_directory / path).parent for path in new_hashes}:
        remove_temporary_files(directory)
    contents = encode_record(_SubmissionContents(files=new_hashes))
    pending_path = output_directory / _PENDING_CONTENTS_PATH.format(hashlib.sha256(contents).hexdigest()[:16])
    if pending_path not in pending_paths:
        create_file(pending_path, contents)
    _write_files(
        file_readers,
        {path for path in new_hashes.keys() - unmanaged_paths if existing_hashes.get(path) != new_hashes[path]},
        output_directory,
    )
    for path in existing_hashes.keys() - new_hashes.keys() - unmanaged_paths:
        (output_directory / path).unlink()
    for other_path in pending_paths - {pending_path}:
        other_path.unlink()
    pending_path.replace(output_directory / _CONTENTS_PATH)
    return {path: (output_directory / path).stat().st_size for path in new_hashes}


def _write_files(file_readers: dict[str, Callable[[], bytes]], changed_paths: set[str], output_directory: Path) -> None:
    """Write the `changed_paths` of `file_readers`. The script is absent while the other files are inconsistent.

    A file is deleted and created again, because a rename needs a temporary file, which SIGKILL would leave behind.
    """
    if not changed_paths:
        return
    added_paths = {path for path in changed_paths - {SCRIPT_FILENAME} if not (output_directory / path).exists()}
    for path in sorted(added_paths):  # first, so that a full disk is likely to leave the earlier submission usable
        create_file(output_directory / path, file_readers[path]())
    (output_directory / SCRIPT_FILENAME).unlink(missing_ok=True)
    for path in (*sorted(changed_paths - added_paths - {SCRIPT_FILENAME}), SCRIPT_FILENAME):
        (output_directory / path).unlink(missing_ok=True)
        create_file(output_directory / path, file_readers[path]())


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
