"""The result of `certify`: a row for each question, accuracies over the rows, the CSV and the summary."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from scipy.special import betaincinv

from dualvnn.certification.questions import CertificationSet, Question
from dualvnn.certification.state import CounterexampleRecord, QuestionState
from dualvnn.files.csv_tables import format_csv_value
from dualvnn.formatting import format_count, format_table
from dualvnn.perturbations.blurs.ranges import Blur, format_decimal

CSV_FILENAME, HTML_FILENAME = "certification.csv", "certification.html"
CSV_COLUMNS = (
    *("model", "image", "label", "blur", "noise", "status"),
    *("certified_up_to", "falsified_at", "angle", "counterexample", "seconds"),
)
CONFIDENCE = 0.95
ROUNDING_NOISE = 0.5 / 255  # the largest error of rounding to 8 bits

CertificationStatus = Literal["misclassified", "falsified", "certified", "unknown"]


class BlurOutcome(NamedTuple):
    """What is known about one image under one blur of a union."""

    certified_up_to: float | None  # None if nothing is proved
    counterexample: CounterexampleRecord | None


@dataclass(frozen=True)
class CertificationRow:
    """One row of certification.csv. `outcomes` has one entry for each blur of the union."""

    model: str
    image: str
    label: int
    blur: str
    noise: float
    status: CertificationStatus
    outcomes: tuple[BlurOutcome, ...]
    seconds: float
    verifier_call_count: int

    def format_csv_fields(self) -> list[object]:
        """Return the values of CSV_COLUMNS. A union has one value for each of its blurs, separated by semicolons."""

        def join_values(values: Iterable[float | str | None]) -> str:
            texts = [format_decimal(value) if isinstance(value, float | int) else value or "" for value in values]
            return ";".join(texts) if any(texts) else ""

        records = [outcome.counterexample for outcome in self.outcomes]
        return [
            *map(format_csv_value, (self.model, self.image, self.label, self.blur)),
            format_decimal(self.noise),
            self.status,
            join_values(outcome.certified_up_to for outcome in self.outcomes),
            join_values(record.amount if record else None for record in records),
            join_values(record.angle if record else None for record in records),
            join_values(record.file if record else None for record in records),
            f"{self.seconds:.2f}",
        ]


def build_row(question: Question, state: QuestionState | None) -> CertificationRow:
    """Return the row of `question`, whose `state` is None if its image is misclassified."""
    image, blur_set, noise = question.image, question.certification_set.blur_set, question.certification_set.noise
    status: CertificationStatus = "misclassified"
    outcomes = [BlurOutcome(None, None)] * len(blur_set.parts)
    if state:
        status = "falsified" if state.counterexamples else "unknown" if state.open_tiles else "certified"
        outcomes = [
            BlurOutcome(_compute_certified_amount(state, part, blur, noise), state.counterexamples.get(part))
            for part, blur in enumerate(blur_set.parts)
        ]
    seconds, call_count = (state.seconds, state.verifier_call_count) if state else (0.0, 0)
    return CertificationRow(
        image.model.name, image.name, image.label, str(blur_set), noise, status, tuple(outcomes), seconds, call_count
    )


def _compute_certified_amount(state: QuestionState, part: int, blur: Blur, noise: float) -> float | None:
    """Return the largest amount of `blur` up to which `state` has proved everything, or None.

    Ranges are closed, so the start of the weakest open range also belongs to proved ones, unless it is 0.
    """
    open_starts = [tile.blur_range.amounts[0] for tile in state.open_tiles if tile.blur_range.part == part]
    if not open_starts:
        return blur.max_amount
    if start := min(open_starts):
        return start - 1 if blur.is_finite else start
    return None if noise or blur.is_finite else 0.0  # an amount of 0 without noise is the clean image


class Proportion(NamedTuple):
    """A number of images out of `total`."""

    image_count: int
    total: int

    @property
    def fraction(self) -> float:
        """`image_count` divided by `total`."""
        return self.image_count / self.total

    def compute_interval(self) -> tuple[float, float]:
        """Return the Clopper-Pearson interval of the population's fraction, at CONFIDENCE."""
        successes, failures, tail = self.image_count, self.total - self.image_count, (1 - CONFIDENCE) / 2
        return (
            float(betaincinv(successes, failures + 1, tail)) if successes else 0.0,
            float(betaincinv(successes + 1, failures, 1 - tail)) if failures else 1.0,
        )

    def format_percentage(self) -> str:
        """Return the fraction as a percentage, which is 100% or 0% only if that is exact."""
        fraction = min(max(self.fraction, 0.001), 0.999) if 0 < self.image_count < self.total else self.fraction
        return f"{fraction:.1%}".replace(".0%", "%")

    def format_interval(self) -> str:
        """Return the interval as text, such as "71-90%"."""
        lower, upper = self.compute_interval()
        return f"{100 * lower:.0f}-{100 * upper:.0f}%"


@dataclass(frozen=True)
class ModelAccuracy:
    """The accuracies of one model on one set, over all of its selected images."""

    model: str
    rows: list[CertificationRow]

    @cached_property
    def status_counts(self) -> Counter[CertificationStatus]:
        """The number of rows with each status."""
        return Counter(row.status for row in self.rows)

    @property
    def clean(self) -> Proportion:
        """The images that are classified correctly without a perturbation."""
        return Proportion(len(self.rows) - self.status_counts["misclassified"], len(self.rows))

    @property
    def certified(self) -> Proportion:
        """The images with a proof: a lower bound on the robust accuracy."""
        return Proportion(self.status_counts["certified"], len(self.rows))

    @property
    def unfalsified(self) -> Proportion:
        """The images with no known counterexample: an upper bound on the robust accuracy."""
        return Proportion(self.status_counts["certified"] + self.status_counts["unknown"], len(self.rows))


@dataclass(frozen=True)
class SetComparison:
    """The accuracies of every model on `certification_set`."""

    certification_set: CertificationSet
    accuracies: list[ModelAccuracy]
    covers_rounding: bool  # whether the noise is at least the error of rounding to 8 bits

    def format_conditions(self) -> str:
        """Return the padding, the noise, and what the noise means for rounded images."""
        item = self.certification_set
        levels = item.noise * 255
        radius = f"{levels:.4g}/255" if abs(levels - round(levels, 2)) < 1e-9 else f"{item.noise:g}"
        noise = f"noise {radius}" if item.noise else "no noise"
        scope = "which covers rounding to 8 bits" if self.covers_rounding else "so the claim is about unrounded images"
        return f"{item.padding} padding and {noise}, {scope}"


@dataclass(frozen=True)
class Certification:
    """The result of `certify`."""

    directory: Path
    rows: list[CertificationRow]  # by model, then image, then set
    comparisons: list[SetComparison]
    notes: tuple[str, ...]  # sentences that qualify the figures
    min_certified: float | None

    @property
    def page(self) -> Path:
        """The path of the HTML page."""
        return self.directory / HTML_FILENAME

    @property
    def passed(self) -> bool:
        """Whether every certified accuracy is at least `min_certified`."""
        return not self._list_failures()

    def summary(self) -> str:
        """Return the text that the `certify` command prints."""
        lines = []
        for comparison in self.comparisons:
            table = [["model", "images", "clean", "certified", "unfalsified", "unknown"]]
            for accuracy in comparison.accuracies:
                proportions = accuracy.clean, accuracy.certified, accuracy.unfalsified
                cells = (f"{value.format_percentage()} ({value.format_interval()})" for value in proportions)
                table.append(
                    [accuracy.model, f"{len(accuracy.rows):,}", *cells, f"{accuracy.status_counts['unknown']:,}"]
                )
            headline = f"{comparison.certification_set.blur_set}, with {comparison.format_conditions()}:"
            lines += [headline, *format_table(table), ""]
        call_count, seconds = (
            sum(getattr(row, name) for row in self.rows) for name in ("verifier_call_count", "seconds")
        )
        lines += [
            f"Parentheses hold {CONFIDENCE:.0%} confidence intervals. "
            f"It took {format_count(call_count, 'verifier call')} and {seconds:,.0f} s over all runs.",
            *self.notes,
            f"Table: {self.directory / CSV_FILENAME}",
            f"Page: {self.page}",
        ]
        if self.min_certified is not None:
            lines += self._list_failures() or [f"PASSED: every certified accuracy is at least {self.min_certified:g}."]
        return "\n".join(lines)

    def format_csv(self) -> str:
        """Return the text of certification.csv."""
        csv.writer(buffer := io.StringIO()).writerows([CSV_COLUMNS, *(row.format_csv_fields() for row in self.rows)])
        return buffer.getvalue()

    def _list_failures(self) -> list[str]:
        return [
            f"FAILED: {accuracy.model} is certified on {accuracy.certified.image_count:,} of "
            f"{format_count(len(accuracy.rows), 'image')} under {comparison.certification_set.blur_set} with noise "
            f"{comparison.certification_set.noise:.3g}, which is below --min-certified {self.min_certified:g}."
            for comparison in self.comparisons
            for accuracy in comparison.accuracies
            if self.min_certified is not None and accuracy.certified.fraction < self.min_certified
        ]


def compare_models(questions: list[Question], rows: list[CertificationRow]) -> list[SetComparison]:
    """Group `rows`, which correspond to `questions`, by set and then by model."""
    groups: dict[CertificationSet, dict[str, list[CertificationRow]]] = {}
    for question, row in zip(questions, rows, strict=True):
        groups.setdefault(question.certification_set, {}).setdefault(row.model, []).append(row)
    has_raw_format = any(question.image.model.staged.input_format.raw for question in questions)
    return [
        SetComparison(
            certification_set,
            [ModelAccuracy(*item) for item in rows_by_model.items()],
            certification_set.noise >= ROUNDING_NOISE and not has_raw_format,
        )
        for certification_set, rows_by_model in groups.items()
    ]
