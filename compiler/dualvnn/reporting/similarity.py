"""Compute SSIM and LPIPS between clean and perturbed images. As in the paper, both metrics use 8-bit images."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched

import numpy as np
from PIL import Image
from skimage.metrics import structural_similarity

from dualvnn.formatting import track_progress
from dualvnn.reporting.instance_images import RendererFactory
from dualvnn.reporting.lpips import CachedLpips
from dualvnn.reporting.result_validation import ReportEntry
from dualvnn.reporting.rows import Row

_SSIM_WINDOW_SIZE = 7  # scikit-image's default
_BATCH_PIXELS = 16_384  # small enough for a batch to fit in the CPU cache


def add_similarity_metrics(
    entries: list[ReportEntry], renderer_factory: RendererFactory, lpips: CachedLpips | None, *, progress: bool
) -> list[ReportEntry]:
    """Return a copy of `entries` with `ssim` and `lpips` set for each counterexample that has a pixel range.

    If `lpips` is None, only SSIM is computed.
    """
    entries = list(entries)
    indices_by_image: dict[str, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        if entry.row.real_picture is not None and entry.instance.manifest:
            indices_by_image[entry.instance.manifest.instances[0].image].append(index)
    updated_rows = (
        pair
        for indices in indices_by_image.values()
        for pair in _compute_metrics_for_image(entries, indices, renderer_factory, lpips)
    )
    for index, row in track_progress(
        updated_rows, "Comparing images", sum(map(len, indices_by_image.values())), enabled=progress
    ):
        entries[index] = replace(entries[index], row=row)
    return entries


def _compute_metrics_for_image(
    entries: list[ReportEntry], indices: list[int], renderer_factory: RendererFactory, lpips: CachedLpips | None
) -> Iterator[tuple[int, Row]]:
    """Yield the index and updated row of the entries at `indices`, which must all have the same clean image."""
    first_renderer = renderer_factory.create_renderer(entries[indices[0]].instance)
    clean = first_renderer.render_image(first_renderer.clean_tensor)
    for batch in batched(indices, max(1, _BATCH_PIXELS // (clean.width * clean.height)), strict=False):
        perturbed_images = {}
        for index in batch:
            if counterexample := renderer_factory.load_counterexample(entries[index], clip_to_box=False):
                renderer, witness = counterexample
                perturbed_images[index] = renderer.render_image(renderer.reference_model.compute_source_input(witness))
        for (index, image), ssim in zip(
            perturbed_images.items(), compute_ssim_batch(clean, list(perturbed_images.values())), strict=True
        ):
            yield index, replace(entries[index].row, ssim=ssim, lpips=lpips(clean, image) if lpips else None)


def compute_ssim_batch(clean: Image.Image, perturbed: list[Image.Image]) -> list[float | None]:
    """Return the greyscale SSIM between `clean` and each image in `perturbed`.

    The window shrinks for images under 7 pixels per side, and the SSIM is None for images under 3. The images are
    concatenated vertically, because one scikit-image call is faster than one per image. The values are identical, since
    SSIM excludes every window that crosses an image's border.
    """
    window_radius = (min(_SSIM_WINDOW_SIZE, *clean.size) - 1) // 2
    if not (window_radius and perturbed):
        return [None] * len(perturbed)
    clean_pixels = np.tile(np.asarray(clean.convert("L")), (len(perturbed), 1))
    perturbed_pixels = np.vstack([np.asarray(image.convert("L")) for image in perturbed])
    _, ssim_map = structural_similarity(
        clean_pixels, perturbed_pixels, data_range=255, win_size=2 * window_radius + 1, full=True
    )
    return [
        float(image_map[window_radius:-window_radius, window_radius:-window_radius].mean())
        for image_map in np.split(ssim_map, len(perturbed))
    ]
