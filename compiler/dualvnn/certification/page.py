"""Render certification.html: accuracies, their curves against the amount of blur, and counterexamples."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dualvnn.arrays import to_pil_image
from dualvnn.certification.questions import Question, SelectedModel
from dualvnn.certification.results import CONFIDENCE, Certification, CertificationRow, ModelAccuracy
from dualvnn.certification.state import CounterexampleRecord
from dualvnn.files.numpy_files import load_array
from dualvnn.formatting import format_count
from dualvnn.perturbations.blurs.ranges import Blur, format_decimal
from dualvnn.reference.counterexamples import to_8bit_image
from dualvnn.reporting.class_names import read_class_names
from dualvnn.reporting.colours import OUTCOME_COLOURS, RUN_COLOURS
from dualvnn.reporting.image_encoding import encode_png_url, select_items_within_limits
from dualvnn.templating import load_template

_MAX_GALLERY_ITEMS, _MAX_GALLERY_BYTES = 24, 5_000_000
_CURVE_INTERVAL_COUNT = 400  # a curve has at most this many steps, whatever the number of images
_STATUS_COLOURS = {
    "certified": OUTCOME_COLOURS["unsat"],
    "unknown": OUTCOME_COLOURS["timeout"],
    "falsified": OUTCOME_COLOURS["sat"],
    "misclassified": "#9aa3ae",
}


class AccuracyCurves(NamedTuple):
    """The SVG points of one model's curves, in a box of 100 x 100 whose top is an accuracy of 1."""

    certified: list[str]
    unfalsified: list[str]


@dataclass(frozen=True)
class AccuracyChart:
    """The curves of every model against the amount of one blur."""

    blur: Blur
    tick_labels: list[str]  # evenly spaced from 0 to the largest amount
    curves: list[AccuracyCurves]


@dataclass(frozen=True)
class CounterexampleCard:
    """One counterexample, with its images as data URLs."""

    row: CertificationRow
    description: str
    label_name: str
    predicted_name: str
    image_urls: list[str]  # the clean image, the kernel and the counterexample

    @property
    def byte_count(self) -> int:
        """The size of the embedded images."""
        return sum(map(len, self.image_urls))


def render_page(certification: Certification, questions: list[Question]) -> str:
    """Return the HTML of `certification`, whose rows correspond to `questions`. Their images must still be staged."""
    charts = [
        [
            _build_chart(blur, part, comparison.accuracies)
            for part, blur in enumerate(comparison.certification_set.blur_set.parts)
        ]
        for comparison in certification.comparisons
    ]
    cards = _generate_cards(certification, questions)
    return load_template("certification.j2", html=True, format_count=format_count).render(
        certification=certification,
        charts=charts,
        cards=select_items_within_limits(cards, _MAX_GALLERY_ITEMS, _MAX_GALLERY_BYTES),
        falsified_count=sum(row.status == "falsified" for row in certification.rows),
        confidence=f"{CONFIDENCE:.0%}",
        outcome_colours=_STATUS_COLOURS,
        model_colours=RUN_COLOURS,
    )


def _build_chart(blur: Blur, part: int, accuracies: list[ModelAccuracy]) -> AccuracyChart:
    """Return the chart of `blur`, which has the index `part` in its union."""
    amounts = np.linspace(0, blur.max_amount, _CURVE_INTERVAL_COUNT + 1)
    if blur.is_finite:
        amounts = np.ceil(amounts)
    curves = []
    for accuracy in accuracies:
        outcomes = [row.outcomes[part] for row in accuracy.rows if row.status != "misclassified"]
        proved_amounts = [outcome.certified_up_to for outcome in outcomes if outcome.certified_up_to is not None]
        falsified_amounts = [outcome.counterexample.amount for outcome in outcomes if outcome.counterexample]
        certified_counts = len(proved_amounts) - np.searchsorted(sorted(proved_amounts), amounts, "left")
        unfalsified_counts = len(outcomes) - np.searchsorted(sorted(falsified_amounts), amounts, "right")
        curves.append(
            AccuracyCurves(
                *(
                    _format_curve_points(counts / len(accuracy.rows))
                    for counts in (certified_counts, unfalsified_counts)
                )
            )
        )
    ticks = np.linspace(0, blur.max_amount, 2 if blur.is_finite else 5)
    return AccuracyChart(blur, [f"{tick:.4g}" for tick in ticks], curves)


def _format_curve_points(fractions: np.ndarray) -> list[str]:
    """Return the corners of the step curve through the evenly spaced `fractions`, as SVG points."""
    points, index = [], 0
    for fraction, run in groupby(fractions.tolist()):
        start, index = max(index - 1, 0), index + len(list(run))
        points += [f"{100 * x / _CURVE_INTERVAL_COUNT:g},{100 - 100 * fraction:.2f}" for x in (start, index - 1)]
    return points


def _generate_cards(certification: Certification, questions: list[Question]) -> Iterator[CounterexampleCard]:
    """Yield counterexamples with the models and sets alternating, each in ascending order of its amount."""

    @cache
    def get_class_names(model: SelectedModel) -> dict[int, str]:
        return read_class_names(model.classes_path, model.class_count)

    groups: dict[tuple[object, ...], list[tuple[Question, CertificationRow, Blur, CounterexampleRecord]]] = {}
    for question, row in zip(questions, certification.rows, strict=True):
        if question.image.model.staged.input_format.pixel_max is None:
            continue
        for blur, outcome in zip(question.certification_set.blur_set.parts, row.outcomes, strict=True):
            if record := outcome.counterexample:
                groups.setdefault((row.model, row.blur, row.noise, blur), []).append((question, row, blur, record))
    for entries in zip_longest(*(sorted(group, key=lambda entry: entry[3].amount) for group in groups.values())):
        for question, row, blur, record in filter(None, entries):
            names = get_class_names(question.image.model)
            label_name, predicted_name = (names.get(index, f"class {index}") for index in (row.label, record.predicted))
            description = f"{blur.amount_name} {format_decimal(record.amount)}"
            if record.angle is not None and record.amount:
                description += f" at {format_decimal(record.angle)}°"
            if row.noise:
                description += ", with noise"
            urls = _render_images(question, blur, record, certification.directory)
            yield CounterexampleCard(row, description, label_name, predicted_name, urls)


def _render_images(question: Question, blur: Blur, record: CounterexampleRecord, directory: Path) -> list[str]:
    """Return data URLs of the clean image, the kernel and the counterexample of `record`."""
    input_format, pixels_path = question.image.model.staged.input_format, question.image.pixels_path
    assert pixels_path is not None
    kernel = abs(blur.build_kernel(record.amount, record.angle))
    exact_input = load_array((directory / record.file).with_suffix(".npy"), "counterexample").ravel()
    images = (
        to_8bit_image(input_format.to_input_tensor(np.load(pixels_path)), input_format),
        to_pil_image((255 * kernel[None] / (kernel.max() or 1)).round()),
        to_8bit_image(exact_input, input_format),
    )
    return [encode_png_url(image) for image in images]
