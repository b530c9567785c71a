"""The results directory. Each result is one immutable, atomically written file, so results cannot be duplicated."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dualvnn.arrays import FloatArray, encode_npy
from dualvnn.benchmark.naming import DIGEST_LENGTH
from dualvnn.errors import InputError
from dualvnn.files.records import encode_versioned_json, parse_record, read_optional_json
from dualvnn.files.writing import acquire_lock, write_atomically
from dualvnn.hashing import compute_digest
from dualvnn.verification.results import FORMAT_VERSION, StoredResult

GENERATED_DIRECTORY = Path("generated")
MARKER_FILE, _LOCK_FILENAME, _WORK_DIRECTORY = "dualvnn-results.json", ".dualvnn-lock", ".dualvnn-work"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResultStore:
    """Reads and writes the results, logs and witnesses in `directory`."""

    directory: Path

    def read_results(self) -> list[StoredResult]:
        """Return the readable results of this and all earlier runs, sorted by attempt number. No lock is needed."""
        results = (self._read_result_file(path) for path in sorted((self.directory / "results").glob("*.json")))
        return sorted(filter(None, results), key=lambda result: result.attempt)

    def find_result(self, key: str, attempt: int) -> StoredResult | None:
        """Return the stored result for the job `key` and `attempt`, or None if it is missing or unreadable."""
        path = self.directory / f"results/{key}-{attempt}.json"
        return self._read_result_file(path) if path.exists() else None

    def load_witness(self, result: StoredResult) -> FloatArray | None:
        """Return the witness of `result`, shape [input_count], or None if it has none."""
        return np.load(self.directory / result.witness) if result.witness else None

    def save_result(self, result: StoredResult) -> None:
        """Write `result` to results/KEY-ATTEMPT.json."""
        # Unlike pydantic's encoder, json's preserves a path that is not UTF-8, on which the key depends.
        content = json.dumps(result.model_dump(), indent=1).encode() + b"\n"
        self.write_file(f"results/{result.key}-{result.attempt}.json", content)

    def save_witness(self, witness: FloatArray) -> str:
        """Write `witness` as a float64 .npy file named by its hash, and return the file's relative path."""
        content = encode_npy(witness.astype("<f8"))
        return self.write_file(f"witnesses/{hashlib.sha256(content).hexdigest()[:32]}.npy", content)

    def write_file(self, relative_path: str, content: bytes) -> str:
        """Write `content` atomically and durably to `relative_path` in the directory, and return `relative_path`."""
        with self._translate_write_errors():
            write_atomically(
                self.directory / relative_path,
                content,
                fsync=True,
                temporary_directory=self.directory / _WORK_DIRECTORY,
            )
        return relative_path

    @contextlib.contextmanager
    def create_work_directory(self) -> Iterator[Path]:
        """Yield a temporary directory for one job, inside the results directory.

        If the process is killed, the next run deletes it.
        """
        with self._translate_write_errors():
            (self.directory / _WORK_DIRECTORY).mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.directory / _WORK_DIRECTORY, ignore_cleanup_errors=True) as name:
                yield Path(name)

    @contextlib.contextmanager
    def lock_directory(self, benchmark_directory: Path) -> Iterator[None]:
        """Lock the results directory for one run, and record `benchmark_directory` in its marker file.

        Raise InputError if another run has the lock. The operating system releases it when the process exits.
        """
        conflict_message = f"another run is writing {self.directory}. Wait for it, or give --results another directory."

        def log_lock_failure(error: OSError) -> None:
            logger.warning(f"cannot lock {self.directory}: {error.strerror}. Do not start a concurrent run on it.")

        with contextlib.ExitStack() as stack:
            with self._translate_write_errors():
                self.directory.mkdir(parents=True, exist_ok=True)
                open_flags = os.O_WRONLY | os.O_CREAT  # NFS grants an exclusive lock only on a writable descriptor
                stack.enter_context(
                    acquire_lock(
                        self.directory / _LOCK_FILENAME, open_flags, conflict_message, on_unsupported=log_lock_failure
                    )
                )
            shutil.rmtree(self.directory / _WORK_DIRECTORY, ignore_errors=True)
            try:
                self.write_file(
                    MARKER_FILE, encode_versioned_json(FORMAT_VERSION, {"benchmark": str(benchmark_directory)}) + b"\n"
                )
                yield
            finally:
                shutil.rmtree(self.directory / _WORK_DIRECTORY, ignore_errors=True)

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        """Convert an OSError in the block to an InputError that names the results directory."""
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot write results in {self.directory}: {error.strerror or error}. "
                "Check the path, its permissions and the free space."
            ) from None

    def _read_result_file(self, path: Path) -> StoredResult | None:
        """Parse the result at `path`. Log a warning and return None if it is unreadable or invalid."""
        try:
            result = parse_record(StoredResult, path.read_bytes(), path)
        except OSError:
            result = None
        if result is None:
            logger.warning(f"{path} is damaged, so it is ignored.")
        return result


def get_default_results_directory(benchmark_directory: Path) -> Path:
    """Return the absolute path of generated/NAME, where NAME is the name of `benchmark_directory`.

    Return generated/NAME-DIGEST instead if that exists, or if generated/NAME belongs to another existing benchmark.
    """
    base_directory = (GENERATED_DIRECTORY / (benchmark_directory.name or "benchmark")).absolute()
    suffixed_directory = base_directory.with_name(
        f"{base_directory.name[:200]}-{compute_digest(benchmark_directory)[:DIGEST_LENGTH]}"
    )
    recorded_benchmark = read_benchmark_path(base_directory)
    is_in_use = (
        recorded_benchmark is not None and recorded_benchmark != benchmark_directory and recorded_benchmark.exists()
    )
    return suffixed_directory if is_in_use or suffixed_directory.exists() else base_directory


def read_benchmark_path(results_directory: Path) -> Path | None:
    """Return the benchmark path in the marker file of `results_directory`, or None if none is recorded."""
    return read_optional_json(results_directory / MARKER_FILE, None, lambda marker: Path(marker["benchmark"]))
