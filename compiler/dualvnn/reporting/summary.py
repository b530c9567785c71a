"""The `Report` object that `dualvnn.report` returns, and the text summary that the `report` command prints."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from dualvnn.errors import InputError, format_suggestion
from dualvnn.formatting import format_count, format_table
from dualvnn.reporting import output_files
from dualvnn.reporting.export import ExportSummary
from dualvnn.reporting.result_validation import find_disagreements
from dualvnn.reporting.rows import InstanceMetadata, Row
from dualvnn.reporting.statistics import (
    GROUPINGS,
    OutcomeCounts,
    RunScore,
    compute_natural_sort_key,
    compute_scores,
    count_outcomes,
    count_outcomes_by_group,
)
from dualvnn.verification.expected_results import ExpectedResults
from dualvnn.verification.results import Outcome
from dualvnn.verification.summary import LATE_NOTE, format_tile_note


@dataclass(frozen=True)
class Report:
    """The rows, outcome counts and scores of one benchmark, and the location of the report files."""

    name: str  # of the benchmark
    directory: Path  # contains report.html, report.csv and report.json
    instances: list[InstanceMetadata]  # including those with no result
    rows: list[Row]  # one for each instance and run that has a result
    stale_count: int  # stored results whose hashes match no current instance
    max_lpips: float | None
    lpips_note: str  # how LPIPS was computed, or why it was not
    export: ExportSummary | None
    expected_results: ExpectedResults = field(default_factory=ExpectedResults)
    disproved_count: int = 0  # instances that have a counterexample although their expected result is unsat

    @property
    def page(self) -> Path:
        """The path of report.html."""
        return self.directory / output_files.HTML_FILENAME

    @property
    def sound(self) -> bool:
        """Whether no verifier result is unsound and no expected result is refuted."""
        return not (self.disproved_count or any(row.outcome == "unsound" for row in self.rows))

    @cached_property
    def runs(self) -> dict[str, list[Row]]:
        """The rows of each run, keyed by run name."""
        runs: dict[str, list[Row]] = {}
        for row in self.rows:
            runs.setdefault(row.run, []).append(row)
        return runs

    @cached_property
    def totals(self) -> dict[str, OutcomeCounts]:
        """The outcome counts over all instances, keyed by run name."""
        return {name: count_outcomes(len(self.instances), rows, self.max_lpips) for name, rows in self.runs.items()}

    @cached_property
    def scores(self) -> dict[str, RunScore]:
        """The VNN-COMP scores, keyed by run name."""
        return compute_scores(self.runs)

    @cached_property
    def disagreements(self) -> list[list[Row]]:
        """The `sat` and `unsat` rows of each instance that has both verdicts."""
        return find_disagreements(self.rows)

    def by(self, grouping: str) -> dict[str, dict[str, OutcomeCounts]]:
        """Return the outcome counts keyed by each value of `grouping`, then by run name.

        `grouping` is "type", "network", "angle", "kernel", "kernel size", "strength" or "noise". Any other value raises
        InputError.
        """
        if grouping not in GROUPINGS:
            raise InputError(f"cannot group by '{grouping}'. {format_suggestion(grouping, GROUPINGS)}")
        counts_by_key = count_outcomes_by_group(GROUPINGS[grouping], self.instances, self.runs, self.max_lpips)
        return {value: counts_by_key[value] for value in sorted(counts_by_key, key=compute_natural_sort_key)}

    def format_notes(self) -> list[str]:
        """Return warnings about partial, stale, unsound, unchecked or conflicting results that affect the counts."""
        instance_count = len(self.instances)
        falsified = {(row.onnx, row.vnnlib) for row in self.rows if row.is_falsifier and row.outcome == "sat"}
        unfalsified = {(metadata.onnx, metadata.vnnlib) for metadata in self.instances} - falsified
        notes = [
            f"Partial: {name} has results for {len(rows):,} of {format_count(instance_count, 'instance')}."
            for name, rows in self.runs.items()
            if unfalsified - {(row.onnx, row.vnnlib) for row in rows}
        ]
        if falsified:
            sat_count = len({(row.onnx, row.vnnlib) for row in self.rows if row.outcome == "sat"})
            notes.append(
                f"The falsifier found counterexamples for {format_count(len(falsified), 'instance')}. "
                "With --falsify-first, verifiers do not run those, and get no points for them. "
                f"Over all runs, {sat_count:,} of {instance_count:,} are sat."
            )
        for name, rows in self.runs.items():
            notes += format_tile_note(name, [row.real_blur for row in rows if row.tile and row.outcome == "sat"])
        if forked_runs := [name for name, rows in self.runs.items() if rows[0].fork_server]:
            notes.append(
                f"The times and scores of {', '.join(forked_runs)} exclude start-up, which VNN-COMP counts. "
                "dualvnn run --cold includes it."
            )
        if not self.rows:
            notes.append(
                "No results yet: dualvnn run writes them. If they are in another directory, give --results DIR."
            )
        if self.stale_count:
            notes.append(
                f"Omitted {format_count(self.stale_count, 'result')} "
                "for instances that have since been changed or deleted."
            )
        if undescribed_count := sum(metadata.perturbation is None for metadata in self.instances):
            notes.append(
                f"No perturbations or images for {format_count(undescribed_count, 'instance')} "
                "that no manifest describes."
            )
        if unsound_count := sum(row.outcome == "unsound" for row in self.rows):
            notes.append(f"Unsound: {format_count(unsound_count, 'answer')} refuted.")
        if unchecked_count := sum(row.is_unchecked for row in self.rows):
            notes.append(
                f"Unchecked: the check after unsat could not run for {format_count(unchecked_count, 'answer')}."
            )
        version_counts = Counter(
            name for name, _ in dict.fromkeys((row.verifier, row.fingerprint) for row in self.rows)
        )
        notes += [
            f"{name} has results from {version_count} versions. Each is a separate run, dated by its last result."
            for name, version_count in version_counts.items()
            if version_count > 1
        ]
        if self.disproved_count:
            notes.append(
                f"The known answer is refuted for {format_count(self.disproved_count, 'instance')}: "
                "the verifier that proved it is unsound."
            )
        if self.disagreements:
            notes.append(f"The runs disagree on {format_count(len(self.disagreements), 'instance')}.")
        unmeasured_count = sum(row.outcome == "sat" and row.lpips is None for row in self.rows)
        if unmeasured_count and self.max_lpips is not None:
            notes.append(
                f"--max-lpips excludes {format_count(unmeasured_count, 'counterexample')} with no LPIPS value."
            )
        return notes

    def summary(self) -> str:
        """Return the output of the `report` command: the outcome table, the notes and the path of report.html."""
        lines = [*self._format_outcome_table(), self.lpips_note] if self.rows else []
        last_line = f"{format_count(len(self.instances), 'instance')}. The report is {self.page}"
        return "\n".join(
            [*lines, *self.format_notes(), *(self.export.format_lines() if self.export else []), last_line]
        )

    def to_json_dict(self) -> dict[str, Any]:
        """Return the content of report.json other than its rows, format version and generator name."""
        scores = {name: asdict(score) for name, score in self.scores.items()}
        runs = {name: vars(counts) | {"score": scores.get(name)} for name, counts in self.totals.items()}
        header = {"benchmark": self.name, "instances": len(self.instances), "notes": self.format_notes()}
        return header | {"lpips": self.lpips_note, "max_lpips": self.max_lpips, "runs": runs}

    def _format_outcome_table(self) -> list[str]:
        """Return the lines of a table with each run's totals, followed by its counts for each perturbation type."""
        present_outcomes = {row.outcome for row in self.rows}
        outcomes = [
            outcome
            for outcome in get_args(Outcome)
            if outcome in ("sat", "unsat", "timeout") or outcome in present_outcomes
        ]
        columns = {"not run": "not_run_count"} if any(counts.not_run_count for counts in self.totals.values()) else {}
        if any(row.late for row in self.rows):
            columns["late"] = "late"
        if any(metadata.perturbation for metadata in self.instances):
            columns["valid images"] = "real"
        if self.max_lpips is not None:
            columns[f"sat, LPIPS <= {self.max_lpips:g}"] = "within"

        def format_cells(counts: OutcomeCounts) -> list[str]:
            values = [counts.outcomes[outcome] for outcome in outcomes] + [
                getattr(counts, name) for name in columns.values()
            ]
            return [*(f"{value:,}" for value in values), f"{counts.seconds:,.1f}"]

        table, counts_by_type = [["verifier", *outcomes, *columns, "seconds", "points"]], self.by("type")
        for name, counts in self.totals.items():
            points = f"{self.scores[name].points:,}" if name in self.scores else ""
            table.append([name, *format_cells(counts), points])
            table += [
                [f"  {perturbation_type}", *format_cells(runs[name]), ""]
                for perturbation_type, runs in counts_by_type.items()
            ]
        lines = format_table(table)
        return [*lines, LATE_NOTE] if "late" in columns else lines
