"""The result of `run`, its text summary, and VNN-COMP's results.csv."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import get_args

from dualvnn.benchmark.instances import BenchmarkInstance, get_category
from dualvnn.formatting import format_count, format_table
from dualvnn.verification.expected_results import ExpectedResults
from dualvnn.verification.results import Outcome, StoredResult, ValidatedResult, VerifierIdentity

_MAX_LISTED_RESULTS = 10  # per kind of failure
LATE_NOTE = "late: a sat or unsat that came after the timeout. VNN-COMP scores it as a timeout."


@dataclass(frozen=True)
class RunResult:
    """The validated results of a run, by verifier name."""

    directory: Path  # the results directory
    instances: list[BenchmarkInstance]
    findings: dict[str, list[ValidatedResult]]  # verifier name, or FALSIFIER -> one result per instance that it ran
    refuted_results: list[ValidatedResult]  # "unsat" results of other settings that this run's witnesses refute
    reused_count: int  # results reused from earlier runs
    expected_results: ExpectedResults = field(default_factory=ExpectedResults)

    @property
    def results_refuting_expected(self) -> list[ValidatedResult]:
        """The results with a counterexample to an expected "unsat", which shows that its prover is unsound."""
        return [
            validated
            for validated in chain(*self.findings.values())
            if self.expected_results.describe_refutation(validated.result)
        ]

    @property
    def sound(self) -> bool:
        """Whether no result of this run is unsound, and none refutes a stored or expected "unsat"."""
        return not (
            self.refuted_results
            or self.results_refuting_expected
            or any(self.count_outcomes(name)["unsound"] for name in self.findings)
        )

    def count_outcomes(self, verifier: str) -> Counter[Outcome]:
        """Return the number of instances with each outcome for the verifier named `verifier`."""
        return Counter(validated.outcome for validated in self.findings[verifier])

    def summary(self) -> str:
        """Return the text that `run` prints: the outcome table, statistics, failures and the results directory."""
        reuse_note = (
            f", with {format_count(self.reused_count, 'result')} from earlier runs" if self.reused_count else ""
        )
        footer = f"{format_count(len(self.instances), 'instance')}{reuse_note}. Results are in {self.directory}"
        failure_lines = [line for kind in ("error", "unconfirmed", "unsound") for line in self._format_failures(kind)]
        return "\n".join(
            [
                *self._format_outcome_table(),
                *self._format_image_validity(),
                *self._format_tile_notes(),
                *self._format_expected_results(),
                *self._list_unchecked(),
                *failure_lines,
                footer,
            ]
        )

    def _format_outcome_table(self) -> list[str]:
        """Return a table of outcome counts and total seconds per verifier, with a "late" column if any is late."""
        late_counts = {name: sum(validated.result.is_late for validated in row) for name, row in self.findings.items()}
        has_late_results = any(late_counts.values())
        rows = [["verifier", *get_args(Outcome), *(["late"] if has_late_results else []), "seconds"]]
        for name, findings in self.findings.items():
            counts, seconds = self.count_outcomes(name), sum(validated.result.wall_seconds for validated in findings)
            values = [counts[outcome] for outcome in get_args(Outcome)]
            if has_late_results:
                values.append(late_counts[name])
            rows.append([name, *(f"{number:,}" for number in values), f"{seconds:,.1f}"])
        notes = [LATE_NOTE] if has_late_results else []
        if any(validated.result.verifier.fork_server for validated in chain(*self.findings.values())):
            notes.append("The seconds of a verifier with a fork server exclude its start-up. --cold includes it.")
        return format_table(rows) + notes

    def _list_unchecked(self) -> list[str]:
        """Return a line for each "unsat" result whose counterexample search could not run."""
        lines = [
            f"UNCHECKED {name} on {Path(validated.result.vnnlib).stem}: {validated.reason}"
            for name, findings in self.findings.items()
            for validated in findings
            if validated.outcome == "unsat" and validated.reason
        ]
        return _truncate_lines(lines, "unchecked")

    def _format_verifier(self, identity: VerifierIdentity) -> str:
        """Return the name of `identity`, with its version if that differs from the version in this run."""
        findings = self.findings.get(identity.name)
        is_other_version = findings and findings[0].result.verifier.fingerprint != identity.fingerprint
        return f"{identity.name} (earlier run, {identity.version_label})" if is_other_version else identity.name

    def _format_image_validity(self) -> list[str]:
        """Return a line per verifier that counts the counterexamples that survive clipping and 8-bit rounding."""
        lines = []
        for name, findings in self.findings.items():
            replays = [validated.result.replay for validated in findings if validated.outcome == "sat"]
            image_metrics = [
                replay.picture for replay in replays if replay and replay.picture and replay.picture.rounded
            ]
            if image_metrics:
                clipped_count = sum(bool(metrics.survives_clipping) for metrics in image_metrics)
                rounded_count = sum(bool(metrics.survives_rounding) for metrics in image_metrics)
                lines.append(
                    f"{name}: of {format_count(len(image_metrics), 'counterexample')}, "
                    f"{clipped_count:,} survived clipping to the pixel range, and "
                    f"{rounded_count:,} survived clipping and 8-bit rounding."
                )
        return lines

    def _format_tile_notes(self) -> list[str]:
        """Return a line for each verifier that has counterexamples in the tiles of a `--blur` set."""
        tile_hashes = {i.hashes for i in self.instances if i.manifest and i.manifest.instances[0].tile}
        lines = []
        for name, findings in self.findings.items():
            results = [v.result for v in findings if v.outcome == "sat" and v.result.hashes in tile_hashes]
            lines += format_tile_note(name, [result.replay.real_blur if result.replay else None for result in results])
        return lines

    def _format_expected_results(self) -> list[str]:
        """Return a line with the counts of expected verdicts, if there are any, and one for each refutation."""
        verdict_counts = Counter(
            expected.verdict
            for instance in self.instances
            if (expected := self.expected_results.find_by_hashes(instance.hashes))
        )
        lines = [
            f"Known answers: {verdict_counts['sat']:,} sat and {verdict_counts['unsat']:,} unsat; "
            f"{verdict_counts['open']:,} open."
        ]
        refutation_lines = [
            f"WRONG ANSWER for {Path(validated.result.vnnlib).stem}: "
            f"{self.expected_results.describe_refutation(validated.result)}"
            for validated in self.results_refuting_expected
        ]
        return (lines if verdict_counts else []) + _truncate_lines(refutation_lines, "wrong")

    def _format_failures(self, outcome: str) -> list[str]:
        """Return a line with the reason and log path for each result that has `outcome`."""
        lines = [
            f"{outcome.upper()} {self._format_verifier(validated.result.verifier)} "
            f"on {Path(validated.result.vnnlib).stem}: {validated.reason}"
            + (f" [{validated.result.log}]" if validated.result.log else "")
            for validated in chain(*self.findings.values(), self.refuted_results)
            if validated.outcome == outcome
        ]
        return _truncate_lines(lines, outcome)


def format_tile_note(name: str, real_blurs: list[str | None]) -> list[str]:
    """Return a line on the counterexamples of the run `name` that are in tiles, or no line if there are none.

    `real_blurs` has the `Replay.real_blur` of each.
    """
    if not real_blurs:
        return []
    confirmed_count = sum(map(bool, real_blurs))
    hint = " dualvnn certify decides the others." if confirmed_count < len(real_blurs) else ""
    return [
        f"{name}: a counterexample in a tile's box may be no real blur. For {confirmed_count:,} of "
        f"{len(real_blurs):,}, a real blur of the tile with the same noise is misclassified too.{hint}"
    ]


def _truncate_lines(lines: list[str], kind: str) -> list[str]:
    """Return the first _MAX_LISTED_RESULTS of `lines`, and an "and N more `kind`" line if there are more."""
    if len(lines) <= _MAX_LISTED_RESULTS:
        return lines
    return [*lines[:_MAX_LISTED_RESULTS], f"and {len(lines) - _MAX_LISTED_RESULTS:,} more {kind}."]


def encode_results_csv(rows: Iterable[tuple[BenchmarkInstance, StoredResult]]) -> bytes:
    """Return VNN-COMP's results.csv for `rows`: category, onnx, vnnlib, prepare seconds, verdict, run seconds.

    The verdict is the verifier's unvalidated one, as in the competition's file before scoring.
    """
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for instance, result in rows:
        times = f"{result.prepare_seconds:.3f}", f"{result.wall_seconds:.3f}"
        writer.writerow(
            [
                get_category(instance),
                _escape_formula(instance.onnx),
                _escape_formula(instance.vnnlib),
                times[0],
                result.verdict,
                times[1],
            ]
        )
    return text.getvalue().encode(errors="surrogateescape")


def _escape_formula(path: str) -> str:
    """Prefix the relative `path` with "./" if a spreadsheet could interpret it as a formula."""
    return path if path[0].isalnum() or path[0] == "." else f"./{path}"
