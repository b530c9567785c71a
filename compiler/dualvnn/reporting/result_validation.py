"""Group stored results into runs, validate them, and convert them to report rows.

A run is one version of one verifier, with one set of settings and one timeout. No other reporting module assigns
outcomes.
"""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from dualvnn.benchmark.instances import BenchmarkInstance
from dualvnn.benchmark.manifest import TileRecord
from dualvnn.reference.counterexamples import classify_counterexample, is_valid_8bit_counterexample
from dualvnn.reporting import statistics
from dualvnn.reporting.rows import InstanceMetadata, Row
from dualvnn.verification.expected_results import ExpectedResults
from dualvnn.verification.results import (
    StoredResult,
    ValidatedResult,
    VerifierIdentity,
    index_counterexamples,
    validate_result,
)


@dataclass(frozen=True)
class ReportEntry:
    """A report row, with the benchmark instance and the stored result from which it was built."""

    row: Row
    instance: BenchmarkInstance
    result: StoredResult


def build_report_entries(
    instances: list[BenchmarkInstance],
    instance_metadata: list[InstanceMetadata],
    stored_results: list[StoredResult],
    expected_results: ExpectedResults,
) -> list[ReportEntry]:
    """Return a validated and scored entry for each run and instance that has a result, ordered by run.

    `instance_metadata` is parallel to `instances`. A counterexample from any run or attempt refutes an `unsat` from any
    other.
    """
    runs, counterexamples = group_results_by_run(instances, stored_results), index_counterexamples(stored_results)
    scored_results = statistics.drop_late_witnesses(stored_results)
    scored_counterexamples = index_counterexamples(scored_results)
    falsified_hashes = statistics.find_falsified_instances(scored_results)
    entries = []
    for name, results in runs.items():
        for instance, metadata, result in zip(instances, instance_metadata, results, strict=True):
            if result:
                validated = expected_results.compare_with_expected(
                    validate_result(result, counterexamples.get(instance.hashes))
                )
                validated_for_scoring = expected_results.compare_with_expected(
                    validate_result(result, scored_counterexamples.get(instance.hashes))
                )
                points = statistics.compute_points(
                    validated_for_scoring, is_falsified=instance.hashes in falsified_hashes
                )
                tile = instance.manifest.instances[0].tile if instance.manifest else None
                entries.append(ReportEntry(_build_row(metadata, tile, name, validated, points), instance, result))
    return entries


def find_disagreements(rows: list[Row]) -> list[list[Row]]:
    """Return the `sat` and `unsat` rows of each instance that has both verdicts."""
    rows_by_instance: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        if row.verdict in ("sat", "unsat"):
            rows_by_instance[row.onnx, row.vnnlib].append(row)
    return [group for group in rows_by_instance.values() if len({row.verdict for row in group}) > 1]


def _build_row(
    metadata: InstanceMetadata, tile: TileRecord | None, run_name: str, validated: ValidatedResult, points: int
) -> Row:
    result = validated.result
    return Row(
        **vars(metadata),
        verifier=result.verifier.name,
        run=run_name,
        timeout=result.timeout,
        verdict=result.verdict,
        outcome=validated.outcome,
        reason=validated.reason,
        points=points,
        wall_seconds=result.wall_seconds,
        prepare_seconds=result.prepare_seconds,
        solve_seconds=result.solve_seconds,
        branches=result.branches,
        peak_memory=result.peak_memory,
        log=result.log,
        witness=result.witness,
        late=result.is_late,
        fingerprint=result.verifier.fingerprint,
        fork_server=result.verifier.fork_server,
        tile=tile.format_ranges() if tile else None,
        **_get_counterexample_fields(validated),
    )


def _get_counterexample_fields(validated: ValidatedResult) -> dict[str, Any]:
    """Return the `Row` fields that describe the counterexample of `validated`, or {} if it has none."""
    replay = validated.result.replay
    if validated.outcome != "sat" or replay is None or replay.inside is None:
        return {}
    if (image_metrics := replay.picture) is None:
        return {"predicted": replay.inside.predicted, "margin": replay.inside.margin}
    return {
        "predicted": image_metrics.exact.predicted,
        "margin": image_metrics.exact.margin,
        "kernel_sum": image_metrics.kernel_sum,
        "kind": classify_counterexample(image_metrics),
        "real_picture": is_valid_8bit_counterexample(image_metrics) if image_metrics.rounded else None,
        "survives_rounding": image_metrics.survives_rounding,
        "real_blur": replay.real_blur,
    }


@dataclass(frozen=True)
class ReportRunKey:
    """The verifier identity and timeout that define one run."""

    verifier: VerifierIdentity
    timeout: float | None  # in seconds; None means each instance's timeout from instances.csv


def group_results_by_run(
    instances: list[BenchmarkInstance], stored_results: list[StoredResult]
) -> dict[str, list[StoredResult | None]]:
    """Map each run name to the run's last attempt at each of `instances`, or None where it has no result.

    `stored_results` must be in attempt order.
    """
    latest_results = {(result.verifier, result.hashes, result.timeout): result for result in stored_results}
    instance_timeouts: dict[tuple[str, str], set[float | None]] = defaultdict(set)
    for instance in instances:
        instance_timeouts[instance.hashes].add(instance.timeout)
    attempts = [
        (verifier, timeout, timeout in instance_timeouts[hashes])
        for verifier, hashes, timeout in latest_results
        if hashes in instance_timeouts
    ]
    # `--timeout 30` on a benchmark whose instance timeouts are 30 and 60 must form one run, not two.
    runs = {
        ReportRunKey(verifier, timeout)
        for verifier, timeout, is_instance_timeout in attempts
        if not is_instance_timeout
    }
    runs |= {
        ReportRunKey(verifier, None) for verifier, timeout, _ in attempts if ReportRunKey(verifier, timeout) not in runs
    }
    last_result_times = {
        (result.verifier.name, result.verifier.fingerprint): result.finished
        for result in sorted(stored_results, key=lambda result: result.finished)
    }
    return {
        name: [
            latest_results.get((run.verifier, instance.hashes, run.timeout or instance.timeout or 0))
            for instance in instances
        ]
        for name, run in _assign_run_names(runs, last_result_times).items()
    }


def _assign_run_names(
    runs: set[ReportRunKey], last_result_times: dict[tuple[str, str | None], str]
) -> dict[str, ReportRunKey]:
    """Return `runs` keyed by name: the verifier's name, followed by the settings in which its runs differ.

    `last_result_times` maps each verifier name and fingerprint to the timestamp of its last result, which sorts the
    newest version last.
    """
    runs_by_name: dict[str, ReportRunKey] = {}
    run_end_times = {run: last_result_times[run.verifier.name, run.verifier.fingerprint] for run in runs}
    settings = {
        run: [*_format_run_settings(run), f"{run.verifier.version_label} {run_end_times[run][:10]}".strip()]
        for run in runs
    }
    for run in sorted(runs, key=lambda run: (run.verifier.name, run_end_times[run], run.timeout or 0, settings[run])):
        sibling_settings = [settings[other] for other in runs if other.verifier.name == run.verifier.name]
        distinct_settings = [
            setting
            for setting, *sibling_values in zip(settings[run], *sibling_settings, strict=True)
            if setting and set(sibling_values) != {setting}
        ]
        name = f"{run.verifier.name} ({', '.join(distinct_settings)})" if distinct_settings else run.verifier.name
        runs_by_name[f"{name} #{len(runs_by_name) + 1}" if name in runs_by_name else name] = run
    return runs_by_name


def _format_run_settings(run: ReportRunKey) -> list[str]:
    """Return a label for each setting of `run`, in a fixed order. An empty label denotes a default."""
    verifier = run.verifier
    return [
        f"{run.timeout:g} s" if run.timeout else "",
        verifier.device,
        "" if verifier.tuned else "plain",
        "fork server" if verifier.fork_server else "cold",
        f"config {verifier.config_sha256[:8]}" if verifier.config_sha256 else "",
        shlex.join(verifier.args),
        verifier.entry,
        verifier.adapter,
        f"VNN-LIB {verifier.vnnlib}",
    ]
