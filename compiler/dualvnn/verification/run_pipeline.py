"""The `run` command: read instances, plan jobs, execute them, store the results and validate them."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from threading import Event

from dualvnn.benchmark.instances import BenchmarkInstance, read_instances
from dualvnn.errors import InputError
from dualvnn.falsification.falsifier import is_attack_available
from dualvnn.formatting import format_count, track_progress
from dualvnn.options import RedoPolicy, RunOptions, Settings, expand_user_path
from dualvnn.verification.executors import Executor, LocalExecutor
from dualvnn.verification.expected_results import load_expected_results
from dualvnn.verification.jobs import VerificationJob, run_job
from dualvnn.verification.results import (
    FALSIFIER,
    StoredResult,
    ValidatedResult,
    VerifierIdentity,
    index_counterexamples,
    strip_fingerprint,
    validate_result,
)
from dualvnn.verification.store import ResultStore, get_default_results_directory
from dualvnn.verification.summary import RunResult, encode_results_csv
from dualvnn.verifiers import Device, Limits, Verifier
from dualvnn.verifiers.adapters import ADAPTERS
from dualvnn.verifiers.discovery import resolve_verifiers
from dualvnn.verifiers.solving import preload_fork_server
from dualvnn.verifiers.supervisor import SERVER_POOL

_DEFAULTS = RunOptions.model_construct()

logger = logging.getLogger(__name__)


def run(
    benchmark: str | PathLike[str],
    verifiers: str | Verifier | Sequence[str | Verifier],
    settings: Settings | None = None,
    *,
    results: str | PathLike[str] | None = None,
    timeout: float | None = None,
    jobs: int = _DEFAULTS.jobs,
    scheduler: str | None = None,
    redo: RedoPolicy = _DEFAULTS.redo,
    answers: str | PathLike[str] | None = None,
    falsify_first: bool = _DEFAULTS.falsify_first,
    searched_hashes: Collection[tuple[str, str]] = (),
    progress: bool = False,
) -> RunResult:
    """Run each of `verifiers` on each instance of `benchmark` that has no stored result, and replay every witness.

    `results` is the results directory, and `timeout`, in seconds, overrides the timeouts in instances.csv. `jobs` is
    the number of concurrent verifiers, `scheduler` the address of a dask scheduler, and `redo` selects stored results
    to repeat. `answers` is the directory that `calibrate` wrote; the default is `benchmark` + ".answers". With
    `falsify_first`, the verifiers get only the instances for which the falsifier finds no counterexample.
    `searched_hashes` are the (network, spec) hashes of instances on which the caller's corner search found no
    counterexample, so that it is not repeated after an "unsat".

    Verifier errors and unsound verdicts are reported in the result. InputError means that the run itself failed.
    """
    settings = settings or Settings()
    options = RunOptions.from_mapping(
        {
            "results": results,
            "timeout": timeout,
            "jobs": jobs,
            "scheduler": scheduler,
            "redo": redo,
            "answers": answers,
            "falsify_first": falsify_first,
        }
    )
    resolved_verifiers = resolve_verifiers(
        [verifiers] if isinstance(verifiers, str | Verifier) else verifiers, settings
    )
    with SERVER_POOL, ExitStack() as exit_stack:
        # The first verifier's start-up overlaps the planning and the falsifier's search.
        with preload_verifier(resolved_verifiers[0], settings, options) as cancel_preload:
            instances = read_instances(expand_user_path(benchmark), progress=progress)
            expected_results = load_expected_results(instances, options.answers)
            plan = _RunPlan(instances, resolved_verifiers, settings, options, progress)
            plan.skip_unsat_checks(searched_hashes)
            exit_stack.enter_context(plan.open_store())
            if options.falsify_first:
                plan.run_falsifier()
            if not plan.has_pending_jobs(resolved_verifiers[0].name):
                cancel_preload.set()
        plan.run_verifiers()
    findings = {
        name: [expected_results.compare_with_expected(validated) for validated in row]
        for name, row in _validate_planned_results(plan.jobs_by_name, plan.stored_results).items()
    }
    refuted_results = _find_refuted_results(findings, plan.stored_results)
    return RunResult(plan.store.directory, instances, findings, refuted_results, plan.reused_count, expected_results)


class _RunPlan:
    """The jobs of one run by verifier name, the falsifier's first, and the stored results after its latest phase."""

    def __init__(
        self,
        instances: list[BenchmarkInstance],
        verifiers: list[Verifier],
        settings: Settings,
        options: RunOptions,
        progress: bool,
    ) -> None:
        self._benchmark_directory = instances[0].directory.resolve()
        self._verifier_names = [verifier.name for verifier in verifiers]
        self._redo, self._progress = options.redo, progress
        if options.falsify_first and FALSIFIER in self._verifier_names:
            raise InputError(
                f"--falsify-first reserves the name '{FALSIFIER}'. Rename that verifier in verifiers.toml."
            )
        self.store = ResultStore(options.results or get_default_results_directory(self._benchmark_directory))
        self.jobs_by_name = {
            verifier.name: _plan_jobs(instances, verifier, settings, options.timeout, self.store)
            for verifier in verifiers
        }
        shared_paths = (self._benchmark_directory, self.store.directory, *(verifier.entry for verifier in verifiers))
        self._executor = create_executor(options.scheduler, options.jobs, settings.device, shared_paths)
        self.stored_results: list[StoredResult] = []
        self.reused_count = 0

    @contextmanager
    def open_store(self) -> Iterator[None]:
        """Lock and read the store. At the end of the block, even after an error, write each verifier's results.csv."""
        with self.store.lock_directory(self._benchmark_directory):
            self.stored_results = self.store.read_results()
            try:
                yield
            except KeyboardInterrupt:
                logger.info(f"Stopped. The results so far are in {self.store.directory}, and the same command resumes.")
                raise
            finally:
                latest_results = {result.key: result for result in self.stored_results}
                for name in self._verifier_names:
                    row = self.jobs_by_name[name]
                    completed = [(job.instance, latest_results[job.key]) for job in row if job.key in latest_results]
                    self.store.write_file(f"competition/{name}/results.csv", encode_results_csv(completed))

    def skip_unsat_checks(self, hashes: Collection[tuple[str, str]]) -> None:
        """Disable the search after an "unsat" for the instances with these (network, spec) `hashes`."""
        self.jobs_by_name = {
            name: [replace(job, checks_unsat=False) if job.instance.hashes in hashes else job for job in row]
            for name, row in self.jobs_by_name.items()
        }

    def has_pending_jobs(self, name: str) -> bool:
        """Return whether the verifier `name` has a job left to run."""
        planned_jobs = {job.key: job for job in self.jobs_by_name[name]}
        return bool(_select_pending_jobs(planned_jobs, self.stored_results, self._redo))

    def run_falsifier(self) -> None:
        """Run the falsifier on every instance, and remove the verifiers' jobs on those that it falsifies."""
        template_jobs = self.jobs_by_name[self._verifier_names[0]]
        device = template_jobs[0].verifier_identity.device
        identity = VerifierIdentity.from_falsifier(device, has_attack=is_attack_available())
        falsifier_jobs = {FALSIFIER: [replace(job, verifier=None, verifier_identity=identity) for job in template_jobs]}
        self._run_pending_jobs(falsifier_jobs[FALSIFIER])
        searches = _validate_planned_results(falsifier_jobs, self.stored_results)[FALSIFIER]
        self.jobs_by_name = falsifier_jobs | {
            name: [
                replace(
                    job,
                    checks_unsat=bool(search.result.witness or search.result.reason),
                    is_attacked=identity.has_attack and not search.result.reason,
                )
                for job, search in zip(row, searches, strict=True)
                if search.outcome != "sat"
            ]
            for name, row in self.jobs_by_name.items()
        }

    def run_verifiers(self) -> None:
        """Run the verifiers' jobs, ordered by instance so that those of an interrupted run can still be compared."""
        rows = [self.jobs_by_name[name] for name in self._verifier_names]
        self._run_pending_jobs([job for column in zip(*rows, strict=True) for job in column])

    def _run_pending_jobs(self, jobs: list[VerificationJob]) -> None:
        """Run those of `jobs` that have no stored result or that the redo policy selects."""
        planned_jobs = {job.key: job for job in jobs}
        pending_jobs = _select_pending_jobs(planned_jobs, self.stored_results, self._redo)
        reused_count = len(planned_jobs) - len(pending_jobs)
        self.reused_count += reused_count
        _log_version_changes(pending_jobs, self.stored_results)
        logger.info(f"{format_count(len(pending_jobs), 'job')} to run, and {reused_count:,} done before.")
        if pending_jobs:
            try:
                _execute_jobs(self._executor, pending_jobs, self._progress)
            finally:
                self.stored_results = self.store.read_results()


def preload_verifier(verifier: Verifier, settings: Settings, options: RunOptions) -> AbstractContextManager[Event]:
    """Return `preload_fork_server` for a local run, so that the verifier's start-up overlaps the falsifier's search."""
    if settings.cold or options.scheduler:
        return nullcontext(Event())
    return preload_fork_server(verifier, settings.device, Limits(settings.get_memory_bytes(), options.jobs))


def create_executor(scheduler: str | None, job_count: int, device: Device, shared_paths: tuple[Path, ...]) -> Executor:
    """Return a dask executor for the address `scheduler`, or a local executor if it is None.

    `job_count` is the number of concurrent jobs, and `shared_paths` must exist on every dask worker.
    """
    if scheduler is None:
        return LocalExecutor(job_count, device)
    from dualvnn.verification.cluster import ClusterExecutor  # needs the optional `cluster` extra

    return ClusterExecutor(scheduler, job_count, device, shared_paths)


def _plan_jobs(
    instances: list[BenchmarkInstance],
    verifier: Verifier,
    settings: Settings,
    timeout: float | None,
    store: ResultStore,
) -> list[VerificationJob]:
    """Return one job for `verifier` on each of `instances`.

    Raise InputError if an instance has no timeout, or a VNN-LIB version that cannot be translated for `verifier`.
    """
    identity, memory_bytes, jobs = (
        VerifierIdentity.from_verifier(verifier, settings.device, cold=settings.cold),
        settings.get_memory_bytes(),
        [],
    )
    for instance in instances:
        version = instance.version if instance.version in _get_readable_versions(verifier) else verifier.vnnlib
        if instance.version != version and instance.manifest is None:
            raise InputError(
                f"{verifier.name} reads VNN-LIB {verifier.vnnlib}, "
                f"and {instance.directory / instance.vnnlib} is in {instance.version}. "
                f"Use the benchmark's {verifier.vnnlib} edition, or another verifier."
            )
        if (timeout_seconds := timeout or instance.timeout) is None:
            raise InputError(
                f"the row of {instance.vnnlib} does not end in a timeout above 0. Add one, or give --timeout."
            )
        job_identity = identity.model_copy(update={"vnnlib": version})
        jobs.append(
            VerificationJob(
                instance, replace(verifier, vnnlib=version), job_identity, float(timeout_seconds), store, memory_bytes
            )
        )
    return jobs


def _get_readable_versions(verifier: Verifier) -> tuple[str, ...]:
    """Return the VNN-LIB versions that are passed to `verifier` untranslated.

    A generic adapter cannot know which versions its verifier supports, so it gets only the configured one.
    """
    adapter = ADAPTERS[verifier.adapter]
    is_fixed = adapter.is_generic or verifier.vnnlib_pinned or verifier.vnnlib != adapter.vnnlib_versions[0]
    return (verifier.vnnlib,) if is_fixed else adapter.vnnlib_versions


def _log_version_changes(pending_jobs: list[VerificationJob], stored_results: list[StoredResult]) -> None:
    """Log how many of `pending_jobs` have a stored result only from another version of their verifier."""
    stored_keys = {strip_fingerprint(result.key) for result in stored_results}
    repeat_counts = Counter(
        job.verifier_identity.name
        for job in pending_jobs
        if job.attempt == 1 and strip_fingerprint(job.key) in stored_keys
    )
    for name, job_count in repeat_counts.items():
        logger.info(f"Repeating {format_count(job_count, 'job')} that a different or unrecorded version of {name} ran.")


def _select_pending_jobs(
    planned_jobs: dict[str, VerificationJob], stored_results: list[StoredResult], redo: RedoPolicy
) -> list[VerificationJob]:
    """Return the `planned_jobs` without a stored result, followed by new attempts at those that `redo` selects.

    New jobs come first because an error is likely to recur, and must not delay a resumed run.
    """
    latest_results = {result.key: result for result in stored_results}
    return [job for key, job in planned_jobs.items() if key not in latest_results] + [
        replace(job, attempt=latest_results[key].attempt + 1)
        for key, job in planned_jobs.items()
        if key in latest_results and (redo == "all" or (redo == "errors" and latest_results[key].verdict == "error"))
    ]


def _execute_jobs(executor: Executor, pending_jobs: list[VerificationJob], progress: bool) -> None:
    """Run `pending_jobs` on `executor`, and log each verdict as it arrives."""
    with closing(executor.map_jobs(run_job, pending_jobs)) as result_stream:
        for completed_count, result in enumerate(
            track_progress(result_stream, "Verifying", len(pending_jobs), enabled=progress), 1
        ):
            message = f"{result.verifier.name} returned {result.verdict} in {result.wall_seconds:.1f} s"
            if result.is_late:
                message += " (late)"
            logger.info(f"[{completed_count:,}/{len(pending_jobs):,}] {message}: {Path(result.vnnlib).stem}")


def _validate_planned_results(
    jobs_by_verifier: dict[str, list[VerificationJob]], stored_results: list[StoredResult]
) -> dict[str, list[ValidatedResult]]:
    """Return the validated latest result of every job, by verifier name. Raise InputError if one is missing."""
    latest_results, counterexamples = (
        {result.key: result for result in stored_results},
        index_counterexamples(stored_results),
    )
    missing_jobs = [job for row in jobs_by_verifier.values() for job in row if job.key not in latest_results]
    if missing_jobs:
        raise InputError(f"a result was deleted from {missing_jobs[0].store.directory} during the run. Run again.")
    return {
        name: [validate_result(latest_results[job.key], counterexamples.get(job.instance.hashes)) for job in row]
        for name, row in jobs_by_verifier.items()
    }


def _find_refuted_results(
    findings: dict[str, list[ValidatedResult]], stored_results: list[StoredResult]
) -> list[ValidatedResult]:
    """Return the stored "unsat" results outside `findings` that a witness in `findings` refutes.

    This detects an unsound verdict regardless of the order in which the verifiers ran.
    """
    current_results = {validated.result for row in findings.values() for validated in row}
    counterexamples = index_counterexamples(result for result in stored_results if result in current_results)
    other_unsat_results = (
        result for result in stored_results if result.verdict == "unsat" and result not in current_results
    )
    return [
        validate_result(result, counterexamples[result.hashes])
        for result in other_unsat_results
        if result.hashes in counterexamples
    ]
