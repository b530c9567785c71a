"""What is known about each question, stored after every step so that a later run resumes from it."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dualvnn.errors import InputError, UnsoundError
from dualvnn.files.records import JsonRecord, encode_record, parse_record
from dualvnn.files.writing import acquire_lock, write_atomically
from dualvnn.perturbations.blurs.ranges import BlurRange

STATE_DIRECTORY, COUNTEREXAMPLE_DIRECTORY = ".dualvnn-certify", "counterexamples"

logger = logging.getLogger(__name__)


class OpenTile(JsonRecord):
    """A range without a proof."""

    blur_range: BlurRange
    retry_count: int = 0  # the number of failures since splitting it stopped helping


class CounterexampleRecord(JsonRecord):
    """A real kernel that, with the saved noise if any, changes the prediction of the source network."""

    amount: float
    angle: float | None
    predicted: int
    file: str  # relative to the output directory; the .png if that replays, or else the .npy beside it


class QuestionState(JsonRecord):
    """The progress on one question. `open_tiles` and `proved_ranges` together always cover its blur set."""

    format: int = 1
    open_tiles: tuple[OpenTile, ...]
    proved_ranges: tuple[BlurRange, ...] = ()
    counterexamples: dict[int, CounterexampleRecord] = {}  # noqa: RUF012 - the weakest found, by index in the union
    is_scanned: bool = False
    is_attacked: bool = False
    max_difficulty: float | None = None  # tiles above it are split without a verifier call
    timeout: float = 5.0  # the minimum for the next call, in seconds
    min_proof_seconds: float | None = None  # the shortest call that proved a tile, which estimates a call's overhead
    seconds: float = 0
    verifier_call_count: int = 0


@dataclass(frozen=True)
class StateStore:
    """Reads and writes the files under the output directory `directory`."""

    directory: Path

    def read_state(self, key: str) -> QuestionState | None:
        """Return the state of the question `key`, or None if it is missing, damaged or has lost a counterexample."""
        path = self.directory / STATE_DIRECTORY / f"{key}.json"
        try:
            state = parse_record(QuestionState, path.read_bytes(), path)
        except OSError:
            return None
        if state is None:
            logger.warning(f"{path} is damaged, so its image is certified again.")
            return None
        files = (self.directory / record.file for record in state.counterexamples.values())
        is_complete = all(file.with_suffix(suffix).is_file() for file in files for suffix in (file.suffix, ".npy"))
        return state if is_complete else None

    def save_state(self, key: str, state: QuestionState) -> None:
        """Write `state` as that of the question `key`."""
        self.write_file(f"{STATE_DIRECTORY}/{key}.json", encode_record(state))

    @contextlib.contextmanager
    def reject_unsound_verifier(self, verifier_key: str, output_filenames: Iterable[str]) -> Iterator[None]:
        """Raise UnsoundError if the block of an earlier run with `verifier_key` did, and record it if this one does.

        The files `output_filenames` are then deleted, because they may report that verifier's proofs.
        """
        marker = f"{STATE_DIRECTORY}/{verifier_key}.unsound"
        if (self.directory / marker).exists():
            raise UnsoundError(f"in an earlier run, {(self.directory / marker).read_text(errors='replace')}")
        try:
            yield
        except UnsoundError as error:
            self.write_file(marker, str(error).encode(errors="replace"))
            for filename in output_filenames:
                (self.directory / filename).unlink(missing_ok=True)
            raise

    def write_file(self, relative_path: str, content: bytes) -> None:
        """Write `content` atomically to `relative_path`."""
        with self.translate_write_errors():
            write_atomically(self.directory / relative_path, content, temporary_directory=self._work_root)

    @contextlib.contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the directory for one run, and delete the temporary files of this run and of a killed one."""

        def log_lock_failure(error: OSError) -> None:
            logger.warning(f"cannot lock {self.directory}: {error.strerror}. Do not start a concurrent run on it.")

        message = f"another run is writing {self.directory}. Wait for it, or give --out another directory."
        with contextlib.ExitStack() as stack:
            with self.translate_write_errors():
                self._work_root.parent.mkdir(parents=True, exist_ok=True)
                lock_path, flags = self._work_root.with_name("lock"), os.O_WRONLY | os.O_CREAT
                stack.enter_context(acquire_lock(lock_path, flags, message, on_unsupported=log_lock_failure))
                shutil.rmtree(self._work_root, ignore_errors=True)
                self._work_root.mkdir(exist_ok=True)
            stack.callback(shutil.rmtree, self._work_root, ignore_errors=True)
            yield

    @contextlib.contextmanager
    def create_work_directory(self) -> Iterator[Path]:
        """Yield a temporary directory. An OSError in the block becomes an InputError."""
        with (
            self.translate_write_errors(),
            tempfile.TemporaryDirectory(dir=self._work_root, ignore_cleanup_errors=True) as name,
        ):
            yield Path(name)

    @contextlib.contextmanager
    def translate_write_errors(self) -> Iterator[None]:
        """Convert an OSError in the block to an InputError that names the directory."""
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot write in {self.directory}: {error.strerror or error}. "
                "Check the path, its permissions and the free space."
            ) from None

    @property
    def _work_root(self) -> Path:
        return self.directory / STATE_DIRECTORY / "work"
