"""Count outcomes by run and by instance property, and compute VNN-COMP scores.

Points follow the organisers' scoring scripts for VNN-COMP 2026, which give no bonus for speed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from dualvnn.reporting.rows import InstanceMetadata, Row
from dualvnn.verification.results import FALSIFIER, Outcome, StoredResult, ValidatedResult

CORRECT_POINTS, INCORRECT_POINTS = 10, -150
# A witness further outside the box still scores, but does not penalise another verifier's `unsat`.
_STRICT_BOX_TOLERANCE = 1e-7


def _create_field_formatter(field_name: str) -> Callable[[InstanceMetadata], str | None]:
    """Return a key function that formats the perturbation field `field_name`, or returns None if it is unset."""

    def format_field(metadata: InstanceMetadata) -> str | None:
        value = getattr(metadata.perturbation, field_name, None)
        return f"{value:g}" if isinstance(value, float) else value and str(value)

    return format_field


def _format_noise(metadata: InstanceMetadata) -> str | None:
    """Return the noise radius and any partial coverage, such as "2/255 on 50%", or None if there is no noise."""
    if not (perturbation := metadata.perturbation) or not perturbation.noise:
        return None
    radius = f"{perturbation.noise:g}" if metadata.raw else f"{perturbation.noise * 255:.3g}/255"
    return radius if perturbation.coverage == 1 else f"{radius} on {100 * (perturbation.coverage or 0):g}%"


def _restrict_to_unscaled(
    get_key: Callable[[InstanceMetadata], str | None],
) -> Callable[[InstanceMetadata], str | None]:
    """Wrap `get_key` so that it returns None for an instance whose scale is not 1.

    Calibration and the built-in benchmarks scale each instance's strength and noise individually, so their nominal
    values are not valid group keys.
    """
    return lambda metadata: get_key(metadata) if metadata.scale == 1 else None


# The key function of each table. An instance whose key is None is omitted from that table.
GROUPINGS: dict[str, Callable[[InstanceMetadata], str | None]] = {
    "type": _create_field_formatter("type"),
    "network": lambda metadata: metadata.network,
    "angle": lambda metadata: metadata.angle,
    "kernel": _create_field_formatter("kernel"),
    "kernel size": _create_field_formatter("kernel_size"),
    "strength": _restrict_to_unscaled(_create_field_formatter("strength")),
    "noise": _restrict_to_unscaled(_format_noise),
}
_PERTURBATION_TYPE_ORDER = ("noise", "restricted", "universal", "dual")


@dataclass(frozen=True)
class OutcomeCounts:
    """One run's result counts for a group of instances. The field names are keys in report.json."""

    instances: int
    outcomes: Counter[Outcome]
    real: int  # counterexamples that are valid 8-bit images
    within: int  # counterexamples that pass the LPIPS filter
    real_within: int  # valid 8-bit images that pass the LPIPS filter
    seconds: float  # total wall time
    late: int = 0  # verdicts after the timeout, which `outcomes` also counts

    @property
    def not_run_count(self) -> int:
        """The number of instances that have no result."""
        return self.instances - self.outcomes.total()

    @property
    def other_count(self) -> int:
        """The number of results whose outcome is not `sat`, `unsat` or `timeout`."""
        return self.outcomes.total() - self.outcomes["sat"] - self.outcomes["unsat"] - self.outcomes["timeout"]


def count_outcomes(instance_count: int, rows: list[Row], max_lpips: float | None) -> OutcomeCounts:
    """Return the outcome counts of `rows`, which are one run's results for a group of `instance_count` instances."""
    filtered_rows = [row for row in rows if row.passes_lpips_filter(max_lpips)]
    return OutcomeCounts(
        instances=instance_count,
        outcomes=Counter(row.outcome for row in rows),
        real=sum(bool(row.real_picture) for row in rows),
        within=len(filtered_rows),
        real_within=sum(bool(row.real_picture) for row in filtered_rows),
        seconds=sum(row.wall_seconds for row in rows),
        late=sum(row.late for row in rows),
    )


def count_outcomes_by_group[Key: Hashable](
    get_key: Callable[[InstanceMetadata], Key | None],
    instances: list[InstanceMetadata],
    runs: dict[str, list[Row]],
    max_lpips: float | None,
) -> dict[Key, dict[str, OutcomeCounts]]:
    """Group `instances` by `get_key`, and return the counts of each run for each key, in benchmark order.

    Instances whose key is None are omitted.
    """
    rows_by_group: dict[tuple[Key | None, str], list[Row]] = defaultdict(list)
    for name, rows in runs.items():
        for row in rows:
            rows_by_group[get_key(row), name].append(row)
    return {
        value: {name: count_outcomes(instance_count, rows_by_group[value, name], max_lpips) for name in runs}
        for value, instance_count in Counter(map(get_key, instances)).items()
        if value is not None
    }


def compute_natural_sort_key(value: str) -> tuple[int, list[str | float]]:
    """Return a sort key for `value` that orders perturbation types weakest first, and embedded numbers numerically."""
    tokens = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", value)
    rank = _PERTURBATION_TYPE_ORDER.index(value) if value in _PERTURBATION_TYPE_ORDER else len(_PERTURBATION_TYPE_ORDER)
    return rank, [float(token) if index % 2 else token for index, token in enumerate(tokens)]


@dataclass(frozen=True)
class RunScore:
    """One run's VNN-COMP score and the result counts behind it. The field names are keys in report.json."""

    verified: int
    falsified: int
    penalties: int
    late: int  # verdicts after the timeout, which score as timeouts
    points: int
    percent: float  # of the best run's points


def drop_late_witnesses(results: Iterable[StoredResult]) -> list[StoredResult]:
    """Return `results` without the `sat` verdicts that arrived after the timeout.

    VNN-COMP scores a late `sat` as a timeout, so its witness does not penalise other verifiers.
    """
    return [result for result in results if not (result.is_late and result.verdict == "sat")]


def find_falsified_instances(results: Iterable[StoredResult]) -> set[tuple[str, str]]:
    """Return the (ONNX, VNN-LIB) hashes of the instances that VNN-COMP treats as `sat`, including ties."""
    return {
        result.hashes
        for result in results
        if result.replay and result.replay.accepted and result.replay.outside <= _STRICT_BOX_TOLERANCE
    }


def compute_points(validated: ValidatedResult, *, is_falsified: bool) -> int:
    """Return the VNN-COMP points for `validated`. `is_falsified` is whether its instance has an accepted witness."""
    result = validated.result
    if result.verdict not in ("sat", "unsat") or result.is_late:  # enforce_scoring_timeouts in the 2026 scorer
        return 0
    if result.verifier.adapter == FALSIFIER:
        return 0
    if result.verdict == "unsat":
        return INCORRECT_POINTS if is_falsified or validated.outcome == "unsound" else CORRECT_POINTS
    if result.replay is None:
        # The verifier is not penalised for a witness that onnxruntime cannot run.
        return 0 if result.witness else INCORRECT_POINTS
    return CORRECT_POINTS if result.replay.accepted else INCORRECT_POINTS


def compute_scores(runs: dict[str, list[Row]]) -> dict[str, RunScore]:
    """Return the score of each of `runs`, with `percent` relative to the run that has the most points.

    The falsifier is not a competitor, so it has no score.
    """
    runs = {name: rows for name, rows in runs.items() if not all(row.is_falsifier for row in rows)}
    total_points = {name: sum(row.points for row in rows) for name, rows in runs.items()}
    max_points = max(total_points.values(), default=0)
    return {
        name: RunScore(
            verified=sum(row.points > 0 and row.verdict == "unsat" for row in rows),
            falsified=sum(row.points > 0 and row.verdict == "sat" for row in rows),
            penalties=sum(row.points < 0 for row in rows),
            late=sum(row.late for row in rows),
            points=total_points[name],
            percent=100 * total_points[name] / max_points if total_points[name] > 0 else 0.0,
        )
        for name, rows in runs.items()
    }
