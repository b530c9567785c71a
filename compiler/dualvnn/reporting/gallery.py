"""Render the report's image sections: the counterexample gallery and the preview of each perturbation set."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dualvnn.benchmark.instances import BenchmarkInstance
from dualvnn.hashing import create_seeded_rng
from dualvnn.perturbations.configs import Perturbation
from dualvnn.perturbations.descriptions import format_perturbation
from dualvnn.reference.counterexamples import CounterexampleKind
from dualvnn.reference.model import ReferenceModel
from dualvnn.reference.replay import WitnessImageMetrics
from dualvnn.reporting.image_encoding import encode_png_url, render_heat_map, select_items_within_limits
from dualvnn.reporting.instance_images import InstanceRenderer, RendererFactory
from dualvnn.reporting.result_validation import ReportEntry
from dualvnn.reporting.rows import Row

MAX_SECTION_ITEMS, MAX_SECTION_BYTES = 24, 3_000_000  # for each counterexample kind
_COUNTEREXAMPLE_KINDS: tuple[CounterexampleKind, ...] = ("picture", "out-of-range", "tensor")

MAX_PREVIEW_ROWS, MAX_PREVIEW_BYTES = 200, 8_000_000


@dataclass(frozen=True)
class GalleryItem:
    """One counterexample, with data URLs of its clean image, perturbed image, difference and kernel."""

    row: Row
    image_metrics: WitnessImageMetrics
    description: str
    clean_url: str
    perturbed_url: str
    difference_url: str
    kernel_url: str | None
    max_pixel_difference: int  # between the rendered 8-bit images, from 0 to 255
    degradations: dict[str, list[str]]  # the formatted variable values of each degradation

    @property
    def byte_count(self) -> int:
        return len(self.clean_url) + len(self.perturbed_url) + len(self.difference_url) + len(self.kernel_url or "")


@dataclass(frozen=True)
class GallerySection:
    """The rendered counterexamples of one kind, and the counts before and after the LPIPS filter."""

    kind: CounterexampleKind
    total_count: int  # counterexamples of this kind
    filtered_count: int  # counterexamples of this kind that pass the LPIPS filter
    gallery_items: list[GalleryItem]


def build_gallery(
    entries: list[ReportEntry], renderer_factory: RendererFactory, max_lpips: float | None
) -> list[GallerySection]:
    """Return a section for each counterexample kind in `entries`, with items whose LPIPS is at most `max_lpips`.

    Each section is limited to `MAX_SECTION_ITEMS` items and `MAX_SECTION_BYTES` bytes.
    """
    sections = []
    for kind in _COUNTEREXAMPLE_KINDS:
        if kind_entries := [entry for entry in entries if entry.row.kind == kind]:
            filtered_entries = [entry for entry in kind_entries if entry.row.passes_lpips_filter(max_lpips)]
            gallery_items = select_items_within_limits(
                _render_gallery_items(_select_diverse_entries(filtered_entries), renderer_factory),
                MAX_SECTION_ITEMS,
                MAX_SECTION_BYTES,
            )
            sections.append(GallerySection(kind, len(kind_entries), len(filtered_entries), gallery_items))
    return sections


def _select_diverse_entries(entries: list[ReportEntry]) -> list[ReportEntry]:
    """Return up to `MAX_SECTION_ITEMS` of `entries`, at most one per instance.

    Each step selects the entry whose image and perturbation have the fewest prior selections, and breaks ties by the
    highest SSIM.
    """
    remaining = sorted(entries, key=lambda entry: -(entry.row.ssim or 0))
    perturbation_hashes = {entry.row.instance: hash(entry.row.perturbation) for entry in remaining}
    selection_counts: Counter[object] = Counter()

    def count_prior_selections(entry: ReportEntry) -> int:
        return selection_counts[entry.row.image] + selection_counts[perturbation_hashes[entry.row.instance]]

    selected: list[ReportEntry] = []
    while remaining and len(selected) < MAX_SECTION_ITEMS:
        best = min(remaining, key=count_prior_selections)
        selected.append(best)
        selection_counts.update([best.row.image, perturbation_hashes[best.row.instance]])
        remaining = [entry for entry in remaining if entry.row.instance != best.row.instance]
    return selected


def _render_gallery_items(entries: list[ReportEntry], renderer_factory: RendererFactory) -> Iterator[GalleryItem]:
    """Yield a gallery item for each of `entries` that has a readable witness and image metrics."""
    for entry in entries:
        counterexample, replay = renderer_factory.load_counterexample(entry), entry.result.replay
        if not (counterexample and replay and replay.picture):
            continue
        renderer, witness = counterexample
        model = renderer.reference_model
        clean = renderer.render_image(renderer.clean_tensor)
        perturbed = renderer.render_image(model.compute_source_input(witness))
        # For each colour pixel, select the channel with the largest absolute difference.
        difference = np.atleast_3d(np.asarray(perturbed, float) - np.asarray(clean, float))
        difference = np.take_along_axis(difference, abs(difference).argmax(axis=2, keepdims=True), axis=2)[..., 0]
        # Plot the kernel's signed square root, because the centre entry would dominate a linear colour scale.
        kernel = model.compute_kernel(witness)
        yield GalleryItem(
            row=entry.row,
            image_metrics=replay.picture,
            description=_describe_instance(model),
            clean_url=encode_png_url(clean),
            perturbed_url=encode_png_url(perturbed),
            difference_url=render_heat_map(difference),
            kernel_url=render_heat_map(np.sign(kernel) * np.sqrt(abs(kernel))) if model.box.variables else None,
            max_pixel_difference=int(abs(difference).max()),
            degradations={
                degradation.name: [f"{value + 0.0:.3g}" for value in values]
                for degradation, values in model.extract_degradation_values(witness).items()
            },
        )


@dataclass(frozen=True)
class PreviewImage:
    """One rendered input: its caption, its data URL and the class that the network predicts for it."""

    caption: str
    url: str
    predicted_class: int


@dataclass(frozen=True)
class PreviewRow:
    """One perturbation set, rendered on the image of its first instance at several points of the input box."""

    perturbation: Perturbation
    description: str
    image_name: str
    label: int
    instance_count: int
    images: list[PreviewImage]

    @property
    def byte_count(self) -> int:
        return sum(len(image.url) for image in self.images)


def build_preview_rows(
    instances: list[BenchmarkInstance], renderer_factory: RendererFactory
) -> tuple[list[PreviewRow], int]:
    """Return a preview row for each perturbation set in `instances`, and the total number of sets.

    The rows are limited to `MAX_PREVIEW_ROWS` rows and `MAX_PREVIEW_BYTES` bytes.
    """
    instances_by_perturbation: dict[Perturbation, list[BenchmarkInstance]] = {}
    for instance in instances:
        if instance.manifest:
            instances_by_perturbation.setdefault(instance.manifest.instances[0].perturbation, []).append(instance)
    rows = (
        _render_preview_row(renderer_factory.create_renderer(group[0]), len(group))
        for group in instances_by_perturbation.values()
    )
    return select_items_within_limits(rows, MAX_PREVIEW_ROWS, MAX_PREVIEW_BYTES), len(instances_by_perturbation)


def _render_preview_row(renderer: InstanceRenderer, instance_count: int) -> PreviewRow:
    """Render the clean image and five points of the input box, for a set that has `instance_count` instances."""
    model, (lower, upper) = renderer.reference_model, renderer.box
    assert renderer.instance.manifest
    point_sample, corner_sample = create_seeded_rng("contact sheet").random_sample((2, lower.size))
    points = {
        "lower bound": lower,
        "centre": (lower + upper) / 2,
        "upper bound": upper,
        "random point": lower + point_sample * (upper - lower),
        "random corner": np.where(corner_sample < 0.5, lower, upper),
    }
    input_tensors = {"clean": renderer.clean_tensor}
    input_tensors |= {caption: model.compute_source_input(point) for caption, point in points.items()}
    images = []
    for caption, input_tensor in input_tensors.items():
        predicted_class = int(model.network.compute_logits(input_tensor).argmax())
        images.append(PreviewImage(caption, encode_png_url(renderer.render_image(input_tensor)), predicted_class))
    return PreviewRow(
        perturbation=model.instance.perturbation,
        description=_describe_instance(model),
        image_name=renderer.instance.manifest.images[model.instance.image].name,
        label=model.instance.label,
        instance_count=instance_count,
        images=images,
    )


def _describe_instance(model: ReferenceModel) -> str:
    """Return the description of the perturbation of `model`, at its instance's scale."""
    instance, tile = model.instance, model.instance.tile
    tile_text = f"tile {tile.number} of {tile.count} ({tile.format_ranges()})" if tile else ""
    return format_perturbation(
        instance.perturbation, model.box.sums, raw=model.input_format.raw, scales=[instance.scale], tile_text=tile_text
    )
