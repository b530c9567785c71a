"""The work on one question: scan real kernels, attack the noise, then prove tiles until the budget is spent."""

import logging
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dualvnn.benchmark import naming
from dualvnn.certification import counterexample_search as search
from dualvnn.certification import tile_queue
from dualvnn.certification.blurred_images import COUNTEREXAMPLE_MARGIN, BlurPoint, BlurredImage
from dualvnn.certification.classifiers import load_classifier
from dualvnn.certification.counterexample_files import save_counterexample_files
from dualvnn.certification.questions import Question
from dualvnn.certification.results import CertificationRow, build_row
from dualvnn.certification.state import STATE_DIRECTORY, OpenTile, QuestionState, StateStore
from dualvnn.certification.tile_instances import TileInstance
from dualvnn.errors import UnsoundError
from dualvnn.hashing import compute_digest
from dualvnn.options import Settings
from dualvnn.perturbations.blurs.oriented_boxes import build_tile_box
from dualvnn.perturbations.blurs.ranges import MIN_SPLIT_SIZE, BlurRange
from dualvnn.perturbations.blurs.tiles import format_tile
from dualvnn.verification.executors import WorkerSlot
from dualvnn.verifiers import Cancelled, Limits, Verifier, VerifierResult, solve

_MAX_CONSECUTIVE_ERRORS = 3
_MIN_STARTUP_SECONDS = 1.0  # a call that takes this much longer than its verifier ran has started a fork server

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CertificationJob:
    """A question whose image is classified correctly, and the means to decide it."""

    question: Question
    store: StateStore
    verifier: Verifier | None  # None if the set is finite or the budget is 0
    settings: Settings
    budget: float  # seconds, over this and all earlier runs
    uses_attack: bool


class JobOutcome(NamedTuple):
    """The row of a job's question, and the verifier error that ended the job, if any."""

    row: CertificationRow
    verifier_error: str | None


def is_job_pending(job: CertificationJob) -> bool:
    """Return whether the stored state of `job` leaves anything to do within its budget."""
    state, item = job.store.read_state(job.question.key), job.question.certification_set
    if state is None or not state.is_scanned or (job.uses_attack and item.noise and not state.is_attacked):
        return True
    has_time = tile_queue.compute_remaining_seconds(state, job.budget) > 0
    return bool(job.verifier and has_time and tile_queue.select_tile(state, item.blur_set))


def run_certification_job(job: CertificationJob, slot: WorkerSlot) -> JobOutcome:
    """Continue `job` in `slot` from its stored state. Raise UnsoundError if a counterexample contradicts a proof."""
    with job.store.create_work_directory() as work_directory:
        run = _JobRun(job, slot, work_directory)
        run.falsify_set()
        verifier_error = run.prove_tiles(job.verifier) if job.verifier else None
    return JobOutcome(build_row(job.question, run.state), verifier_error)


class _JobRun:
    """One run of a job. Its clock excludes loading the network, importing torch and starting a fork server."""

    def __init__(self, job: CertificationJob, slot: WorkerSlot, work_directory: Path) -> None:
        self._job, self._slot, self._work_directory = job, slot, work_directory
        selected, item = job.question.image, job.question.certification_set
        assert selected.pixels_path is not None
        classifier, self._blur_set = load_classifier(selected.model.staged), item.blur_set
        self._image = BlurredImage(classifier, np.load(selected.pixels_path), selected.label, item.padding, item.noise)
        self._attack = self._create_attack() if job.uses_attack and item.noise else None
        initial_tiles = tuple(OpenTile(blur_range=blur_range) for blur_range in item.blur_set.list_full_ranges())
        self.state = job.store.read_state(job.question.key) or QuestionState(open_tiles=initial_tiles)
        self._is_tuned = True  # until an error: the settings for tiles do not support every operator
        self._clock_origin = time.monotonic() - self.state.seconds

    def falsify_set(self) -> None:
        """Scan the kernels and attack the noise, unless an earlier run did. The budget does not limit this step."""
        for part, blur in enumerate(self._blur_set.parts):
            if not self.state.is_scanned:
                if blur.is_finite and not self._image.noise:
                    self._evaluate_kernel_stack(part)
                else:
                    self._record_counterexample(part, search.scan_blur(self._image, blur))
            if self._attack and not self.state.is_attacked:
                record = self.state.counterexamples.get(part)
                max_amount = record.amount if record else blur.max_amount
                self._record_counterexample(part, search.attack_blur(self._image, blur, max_amount, self._attack))
        self._save_state(is_scanned=True, is_attacked=self.state.is_attacked or self._job.uses_attack)

    def prove_tiles(self, verifier: Verifier) -> str | None:
        """Work on open tiles, weakest first, while there is time. Return the last error if errors ended that."""
        errors: list[str] = []
        while len(errors) < _MAX_CONSECUTIVE_ERRORS and self._get_remaining_seconds() > 0:
            if self._slot.cancel_event.is_set():
                raise Cancelled
            self.state = tile_queue.cut_at_counterexamples(self.state, self._blur_set)
            if (tile := tile_queue.select_tile(self.state, self._blur_set)) is None:
                break
            if (instance := self._screen_tile(tile)) and (timeout := self._get_remaining_seconds()) > 0:
                result = self._call_verifier(verifier, instance, tile, timeout)
                errors = [*errors, self._describe_error(verifier, result)] if result.verdict == "error" else []
                self._apply_result(tile, instance, result)
                self._save_state()
        self._save_state()
        return errors[-1] if errors else None

    def _create_attack(self) -> search.NoiseAttack | None:
        network = self._image.classifier.get_torch_network(
            "cpu" if self._slot.gpu is None else f"cuda:{self._slot.gpu}"
        )
        if network is None:
            return None
        from dualvnn.certification.noise_attack import maximise_noise_margin  # imports torch, which is optional

        return partial(maximise_noise_margin, network, self._image.label, self._image.noise_radius)

    def _evaluate_kernel_stack(self, part: int) -> None:
        """Decide the finite blur `part` exactly, up to its first kernel that is not clearly classified correctly."""
        blur = self._blur_set.parts[part]
        proved_count, point = search.evaluate_kernel_stack(self._image, blur)
        self.state = tile_queue.close_kernel_prefix(self.state, part, proved_count)
        self._record_counterexample(part, point)

    def _screen_tile(self, tile: OpenTile) -> TileInstance | None:
        """Return the instance of `tile`, or update the state and return None if forward passes make a call useless."""
        blur_range, image = tile.blur_range, self._image
        blur = self._blur_set.parts[blur_range.part]
        point = search.search_from_points(image, blur, search.list_range_points(blur, blur_range))
        if self._record_counterexample(blur_range.part, point):
            return None
        box = build_tile_box(self._blur_set, (blur_range,), image.scaled_image, image.padding)
        if not (len(box) or image.noise):  # the only input is the clean image, which is classified correctly
            self.state = tile_queue.close_tile(self.state, tile)
            return None
        instance = TileInstance(image, box)
        if instance.corner_margin < -COUNTEREXAMPLE_MARGIN and (
            instance.difficulty <= (self.state.max_difficulty or math.inf)
            or instance.is_dominated_by_noise
            or blur.compute_size(blur_range) <= MIN_SPLIT_SIZE
        ):
            return instance
        self.state = tile_queue.split_tile(self.state, self._blur_set, tile)
        return None

    def _call_verifier(
        self, verifier: Verifier, instance: TileInstance, tile: OpenTile, remaining_seconds: float
    ) -> VerifierResult:
        """Run `verifier` on `instance`. It is killed, which counts as a timeout, after `remaining_seconds`."""
        slot, settings = self._slot, self._job.settings
        timeout = min(tile_queue.compute_timeout(self.state, tile), remaining_seconds)
        task = replace(
            instance.write_task(self._work_directory, verifier, timeout, is_tuned=self._is_tuned),
            device=settings.device,
            gpu=slot.gpu,
            is_attacked=bool(self._attack) or not self._image.noise,
        )
        limits = Limits(
            settings.get_memory_bytes(),
            slot.concurrent_job_count,
            timeout_factor=1,
            startup_seconds=remaining_seconds - timeout,
            ignored_variables=slot.ignored_variables,
        )
        start_time = time.monotonic()
        result = solve(verifier, task, self._work_directory, limits, slot.cancel_event, fork_server=not settings.cold)
        if result.verdict == "error" and result.wall_seconds >= remaining_seconds:
            result = replace(result, verdict="timeout")
        startup_seconds = time.monotonic() - start_time - result.wall_seconds - result.prepare_seconds
        if result.verdict == "error":  # not charged, so that a rerun has time to retry
            self._clock_origin += time.monotonic() - start_time
        elif startup_seconds > _MIN_STARTUP_SECONDS:
            self._clock_origin += startup_seconds
        description = f"{format_tile(self._blur_set, (tile.blur_range,))}, difficulty {instance.difficulty:.2g}"
        logger.debug(f"{description}: {result.verdict} in {result.wall_seconds:.2f} of {timeout:.2f} s")
        return result

    def _apply_result(self, tile: OpenTile, instance: TileInstance, result: VerifierResult) -> None:
        """Close `tile` if `result` proves it. Otherwise look for a real counterexample in it, or else refine it."""
        if result.verdict == "error" and self._is_tuned:
            self._is_tuned = False
            return
        if result.verdict != "error":
            self.state = self.state.model_copy(update={"verifier_call_count": self.state.verifier_call_count + 1})
        if result.verdict == "unsat":
            self.state = tile_queue.adapt_to_proof(self.state, instance.difficulty, result.wall_seconds)
            self.state = tile_queue.close_tile(self.state, tile)
            return
        point = self._search_tile(tile.blur_range, instance, result)
        if self._record_counterexample(tile.blur_range.part, point) or self._get_remaining_seconds() <= 0:
            return
        has_no_verdict = result.verdict in ("timeout", "unknown")
        if has_no_verdict and instance.is_dominated_by_noise:
            self.state = tile_queue.retry_tile(self.state, tile)
            return
        if has_no_verdict:
            self.state = tile_queue.adapt_to_failure(self.state, instance.difficulty, result.wall_seconds)
        self.state = tile_queue.split_tile(self.state, self._blur_set, tile)

    def _search_tile(self, blur_range: BlurRange, instance: TileInstance, result: VerifierResult) -> BlurPoint | None:
        """Return a real kernel near `blur_range` that replays with the witness's or the attack's noise, or None."""
        image, blur = self._image, self._blur_set.parts[blur_range.part]
        if image.noise and result.witness is not None:
            points = search.list_range_points(blur, blur_range, instance.extract_noise(result.witness))
            if point := search.search_from_points(image, blur, points):
                return point
        if self._attack is None:
            return None
        points = search.select_worst_points(image, blur, search.list_range_points(blur, blur_range), 3)
        return search.attack_points(image, blur, points, self._attack)

    def _record_counterexample(self, part: int, point: BlurPoint | None) -> bool:
        """Save `point` if it is the weakest counterexample of the blur `part`, and return whether it is.

        Raise UnsoundError if it lies in a proved range.
        """
        if point is None:
            return False
        question, store = self._job.question, self._job.store
        if proved_range := tile_queue.find_proved_range(self.state, part, point.amount, point.angle):
            raise UnsoundError(
                f"the verifier proved {format_tile(self._blur_set, (proved_range,))} for {question.image.model.name} "
                f"on {question.image.name}, but {point.amount:g} at angle {point.angle:g} is a counterexample. "
                "None of its proofs can be trusted. Use another verifier."
            )
        previous_record = self.state.counterexamples.get(part)
        if previous_record and previous_record.amount <= point.amount:
            return False
        name_tokens = naming.format_image_tokens(question.image.model.name, question.image.name)
        name = naming.build_name(*name_tokens, digest=compute_digest(question.key, part, point.amount))
        record = save_counterexample_files(self._image, self._blur_set.parts[part], point, name, store)
        self._save_state(counterexamples=self.state.counterexamples | {part: record})
        if previous_record:
            for suffix in (".npy", ".png"):
                (store.directory / previous_record.file).with_suffix(suffix).unlink(missing_ok=True)
        return True

    def _describe_error(self, verifier: Verifier, result: VerifierResult) -> str:
        """Save the log of the failed call `result`, and return a sentence with its reason and that path."""
        log_file = f"{STATE_DIRECTORY}/{self._job.question.key}.log"
        self._job.store.write_file(log_file, result.log.read_bytes())
        return f"{verifier.name}: {result.reason}. Log: {self._job.store.directory / log_file}"

    def _get_remaining_seconds(self) -> float:
        state = self.state.model_copy(update={"seconds": time.monotonic() - self._clock_origin})
        return tile_queue.compute_remaining_seconds(state, self._job.budget)

    def _save_state(self, **changes: object) -> None:
        self.state = self.state.model_copy(update={"seconds": time.monotonic() - self._clock_origin, **changes})
        self._job.store.save_state(self._job.question.key, self.state)
