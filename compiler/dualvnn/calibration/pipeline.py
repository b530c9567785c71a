"""The calibration pipeline and its result.

The stages are: plan, compile at scale 1, attack, probe, select instances, and write the benchmark and its expected
results.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from statistics import median
from typing import Any

from dualvnn.benchmark.staging import StagingArea, open_staging_area
from dualvnn.benchmark.summary import Benchmark
from dualvnn.calibration.probing import ProbeRequest, ProbeScheduler, attack_instances
from dualvnn.calibration.scalable_instance import (
    MIN_SCALE,
    SAMPLE_COUNT,
    ScalableInstance,
    compute_max_scale,
    deduplicate_jobs,
)
from dualvnn.calibration.search import BoundarySearch, ProbeConfig
from dualvnn.calibration.selection import (
    build_bracket,
    build_expected_results,
    select_attacked_instances,
    select_instances,
)
from dualvnn.calibration.store import CalibrationStore, validate_answers_directory
from dualvnn.compilation.pipeline import CompileRequest
from dualvnn.compilation.planning import CompilePlan
from dualvnn.errors import InputError, UnsoundError
from dualvnn.falsification.falsifier import is_attack_available
from dualvnn.formatting import format_count
from dualvnn.options import CalibrateOptions, Options, Settings, expand_user_path
from dualvnn.verification.expected_results import BRACKETS_FILENAME, ExpectedResults, get_answers_directory
from dualvnn.verification.results import VerifierIdentity
from dualvnn.verification.run_pipeline import run
from dualvnn.verification.store import ResultStore
from dualvnn.verification.summary import RunResult
from dualvnn.verifiers import Verifier
from dualvnn.verifiers.discovery import resolve_verifiers
from dualvnn.verifiers.supervisor import SERVER_POOL

_DEFAULT_BUDGET_FACTOR = 4  # the default budget is this multiple of the probe timeout
_VERIFIER_ONLY_OPTIONS = ("open_share", "budget", "probe_timeout", "tolerance", "scheduler")
_DEFAULTS = CalibrateOptions.model_construct()

logger = logging.getLogger(__name__)


def calibrate(
    source: str | PathLike[str],
    out: str | PathLike[str],
    verifier: str | Verifier | None,
    options: Options | None = None,
    *,
    settings: Settings | None = None,
    answers: str | PathLike[str] | None = None,
    open_share: float = _DEFAULTS.open_share,
    tolerance: float = _DEFAULTS.tolerance,
    max_scale: float = _DEFAULTS.max_scale,
    probe_timeout: float | None = None,
    budget: float | None = None,
    attack: bool = _DEFAULTS.attack,
    jobs: int = _DEFAULTS.jobs,
    scheduler: str | None = None,
    progress: bool = False,
    **keywords: Any,
) -> Calibration:
    """Write a benchmark at each image's robustness boundary to `out`, and its expected results to `answers`.

    `answers` defaults to a directory next to `out`, and a rerun resumes from it. `source`, `options` and `keywords` are
    as for `compile`. `budget` is in seconds of verifier time per image and perturbation. Raises UnsoundError, and
    leaves `out` unchanged, if the verifier returns a demonstrably wrong verdict.

    If `verifier` is None, each instance lies at a random fraction of the scale at which the attack succeeds.
    """
    settings, output_directory = settings or Settings(), expand_user_path(out)
    search_options = CalibrateOptions.from_mapping(
        {
            "answers": answers,
            "open_share": open_share,
            "budget": budget,
            "probe_timeout": probe_timeout,
            "tolerance": tolerance,
            "max_scale": max_scale,
            "attack": attack,
            "jobs": jobs,
            "scheduler": scheduler,
        }
    )
    if verifier is None:
        _validate_attack_only_options(search_options)
    resolved_verifier = None if verifier is None else resolve_verifiers([verifier], settings)[0]
    request = CompileRequest(source, output_directory, options, keywords)
    if any(grid.blur for grid in request.options.resolve_grids()):
        raise InputError(
            "calibrate does not take --blur: it scales boxes, and a scaled tile is no set of real blurs. "
            "Use dualvnn certify to find each image's largest provable blur, or dualvnn compile --blur --tiles N."
        )
    request.options = request.options.model_copy(update={"scales": None})  # the search replaces a recipe's table

    # The output directory is locked first, so that an error in it is raised before the search, which can take hours.
    with (
        open_staging_area(output_directory) as staging,
        _open_store(output_directory, search_options.answers) as (store, work_directory, base_staging),
        SERVER_POOL,  # keeps the fork servers from one round of probes to the next
    ):
        previous_results = store.load_expected_results()
        plan = request.build_plan(base_staging, progress=progress)
        instances = _compile_scalable_instances(request, plan, base_staging, search_options.max_scale, progress)

        # A box whose centre is misclassified is sat at every scale.
        searchable_instances = [instance for instance in instances if not instance.base_instance.centre_misclassified]
        if search_options.attack:
            attack_instances(searchable_instances, store, settings.device, progress=progress)
        if resolved_verifier is None:
            unsound_keys = {config.setup for config in store.find_unsound_configs()}
            searches = {i: store.get_search(i).filter_probes(unsound_keys, 0) for i in searchable_instances}
            selections = select_attacked_instances(searches, store.sample_uniform)
            hint = "Increase --max-scale, or use another perturbation, or --verifier if the attack was skipped."
        else:
            runner = _ProbeRunner(
                request, plan, store, work_directory, resolved_verifier, settings, search_options, progress
            )
            try:
                searches = runner.search_boundaries(searchable_instances)
            except UnsoundError:
                if previous_results.instances:
                    store.save_expected_results(previous_results.discard_proofs({resolved_verifier.name}))
                raise
            selections = select_instances(searches, search_options.open_share, store.sample_uniform)
            hint = "Increase --budget, --timeout or --max-scale, or use another verifier or perturbation."
        if not selections:
            raise InputError(
                f"no image has a known boundary between the scales {MIN_SCALE:g} and {search_options.max_scale:g}. "
                f"{hint}"
            )
        subplan = plan.build_subplan(
            [selection.instance.to_selection(selection.scale) for selection in selections], request.options, staging
        )
        manifest = request.write_plan(subplan, staging, progress=progress)
        expected_results = _merge_earlier_results(
            ExpectedResults(
                instances=build_expected_results(selections, searches, staging.directory, manifest, store),
                brackets=[build_bracket(instance, searches.get(instance, BoundarySearch())) for instance in instances],
            ),
            previous_results.discard_proofs({config.name for config in store.find_unsound_configs()}),
        )
        store.save_expected_results(expected_results)
        staging.commit_benchmark(manifest)
    probes = [probe for instance in searchable_instances for probe in store.get_search(instance).probes]
    benchmark = Benchmark(output_directory, manifest, dict(request.selection.note_counts))
    verifier_seconds = sum(probe.seconds for probe in probes)
    return Calibration(benchmark, expected_results, store.directory, len(probes), verifier_seconds)


def _validate_attack_only_options(options: CalibrateOptions) -> None:
    """Raise InputError if `options` need a verifier, or if the gradient attack is not installed."""
    for name in _VERIFIER_ONLY_OPTIONS:
        if getattr(options, name) != getattr(_DEFAULTS, name):
            raise InputError(f"{options.get_flag(name)} needs a verifier. Omit it, or replace --no-verifier.")
    if not options.attack:
        raise InputError("--no-attack and --no-verifier leave no way to find a boundary. Omit one.")
    if not is_attack_available():
        raise InputError(
            "--no-verifier needs the gradient attack, and torch or onnx2pytorch is not installed. "
            "Install the extra [attack]."
        )


@dataclass(frozen=True)
class _ProbeRunner:
    """Compiles the probes of one calibration into `work_directory`, and runs `verifier` on them."""

    request: CompileRequest
    plan: CompilePlan
    store: CalibrationStore
    work_directory: Path
    verifier: Verifier
    settings: Settings
    options: CalibrateOptions
    progress: bool

    @property
    def timeout(self) -> float:
        """The timeout of each probe, in seconds."""
        return float(self.options.probe_timeout or self.request.options.timeout)

    def search_boundaries(self, instances: list[ScalableInstance]) -> dict[ScalableInstance, BoundarySearch]:
        """Return the finished search of each of `instances`. Raise UnsoundError after a wrong verdict."""
        verifier_key = VerifierIdentity.from_verifier(self.verifier, self.settings.device).compute_verifier_key()
        config = ProbeConfig(name=self.verifier.name, setup=verifier_key, timeout=self.timeout)
        budget_seconds = _DEFAULT_BUDGET_FACTOR * self.timeout if self.options.budget is None else self.options.budget
        logger.info(
            f"{format_count(len(instances), 'bracket')} to find, "
            f"with a budget of {budget_seconds:,.0f} s of verifier time each."
        )
        return ProbeScheduler(
            instances, self.store, config, self._run_probes, self.options.tolerance, budget_seconds
        ).run_searches()

    def _run_probes(self, probe_requests: list[ProbeRequest], searched_hashes: set[tuple[str, str]]) -> RunResult:
        probe_options = self.request.options.model_copy(update={"vnnlib": self.verifier.vnnlib})
        with open_staging_area(self.work_directory / "probes") as staging:
            selections = [instance.to_selection(scale) for instance, scale in probe_requests]
            subplan = self.plan.build_subplan(selections, probe_options, staging)
            staging.commit_benchmark(self.request.write_plan(subplan, staging, progress=self.progress))
        return run(
            staging.output_directory,
            self.verifier,
            self.settings,
            results=self.store.directory / "runs",
            timeout=self.timeout,
            jobs=self.options.jobs,
            scheduler=self.options.scheduler,
            searched_hashes=searched_hashes,
            progress=self.progress,
        )


@contextmanager
def _open_store(
    benchmark_directory: Path, answers_directory: Path | None
) -> Iterator[tuple[CalibrationStore, Path, StagingArea]]:
    """Lock the answers directory, and yield its store, a temporary work directory and a staging area inside that."""
    directory = Path(os.path.realpath(answers_directory or get_answers_directory(benchmark_directory)))
    benchmark_directory = Path(os.path.realpath(benchmark_directory))
    if directory.is_relative_to(benchmark_directory) or benchmark_directory.is_relative_to(directory):
        raise InputError(
            f"the answers directory {directory} and the benchmark directory {benchmark_directory} must not overlap. "
            "Change --answers."
        )
    validate_answers_directory(directory)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    result_store = ResultStore(directory)
    with (
        result_store.lock_directory(benchmark_directory),
        result_store.create_work_directory() as work_directory,
        open_staging_area(work_directory / "base") as base_staging,
    ):
        yield CalibrationStore(result_store), work_directory, base_staging


def _compile_scalable_instances(
    request: CompileRequest, plan: CompilePlan, staging: StagingArea, max_scale: float, progress: bool
) -> list[ScalableInstance]:
    """Compile `plan` at scale 1 into `staging`, and return one instance per job that is distinct up to scale."""
    jobs = deduplicate_jobs(plan.jobs)
    if duplicate_count := len(plan.jobs) - len(jobs):
        logger.info(
            f"Skipping {format_count(duplicate_count, 'set')} of {len(plan.jobs):,}: "
            "each equals another set at a smaller scale."
        )
    records = dict(zip(plan.jobs, request.write_plan(plan, staging, progress=progress).instances, strict=True))
    return [
        ScalableInstance(
            job, records[job], staging.directory / records[job].onnx.path, compute_max_scale(job, max_scale)
        )
        for job in jobs
    ]


def _merge_earlier_results(current: ExpectedResults, previous: ExpectedResults) -> ExpectedResults:
    """Return `current`, with the results of `previous` for all other instance names in its `earlier` field."""
    earlier = {result.name: result for result in previous.earlier + previous.instances}
    for result in current.instances:
        earlier.pop(result.name, None)
    return ExpectedResults(instances=current.instances, earlier=list(earlier.values()), brackets=current.brackets)


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`: the benchmark, its expected results and the verifier time used."""

    benchmark: Benchmark
    answers: ExpectedResults
    answers_directory: Path
    verifier_call_count: int  # including earlier runs
    verifier_seconds: float  # the total wall time of those calls

    def summary(self) -> str:
        """Return the text that the `calibrate` command prints."""
        results, brackets = self.answers.instances, self.answers.brackets
        verdict_counts = Counter(result.verdict for result in results)
        lines = [
            self.benchmark.summary(),
            f"{verdict_counts['sat']:,} sat, {verdict_counts['unsat']:,} unsat and {verdict_counts['open']:,} open.",
        ]
        if verdict_counts["sat"]:
            hard_count = sum(bool(result.survives_sampling) for result in results)
            lines.append(
                f"Of the sat instances, {hard_count:,} had no counterexample "
                f"among {SAMPLE_COUNT:,} random corners and points."
            )
        if ratios := [b.proved / b.broken for b in brackets if b.proved and b.broken]:
            lines.append(f"In the median bracket, the verified scale is {median(ratios):.0%} of the falsified scale.")
        if self.verifier_call_count and (unverified_count := sum(bracket.proved is None for bracket in brackets)):
            lines.append(
                f"No scale was verified in {format_count(unverified_count, 'bracket')}. A larger --budget may help."
            )
        if omitted_count := len(brackets) - len(results):
            lines.append(
                f"Omitted {format_count(omitted_count, 'bracket')} with no boundary found within the scales and budget."
            )
        if self.verifier_call_count:
            lines.append(
                f"It took {format_count(self.verifier_call_count, 'verifier call')} "
                f"and {self.verifier_seconds:,.0f} s of verifier time."
            )
        lines.append(
            f"The answers and {BRACKETS_FILENAME} are in {self.answers_directory}. Keep that directory private."
        )
        return "\n".join(lines)
