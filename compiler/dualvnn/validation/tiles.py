"""Checks of `--blur` instances: each box contains the real blurs of its tile, and the tiles cover their set."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.manifest import InstanceRecord, Manifest, TileRange, TileRecord
from dualvnn.errors import InputError
from dualvnn.reference.blurs import ReferenceBlur, locate_kernels
from dualvnn.reference.model import ReferenceModel, ReferenceModelLoader
from dualvnn.vnnlib.robustness import Spec

KERNEL_TOLERANCE = 1e-9  # for each entry, relative to the largest entry if that is above 1


def check_containment(model: ReferenceModel, spec: Spec) -> Iterator[str]:
    """Yield a message if one of `model.real_blurs` is no kernel of the box of `spec`."""
    bounds = np.stack([spec.lower, spec.upper])[:, model.instance.variables.kernel_slice]
    _, distances = locate_kernels([blur.kernel for blur in model.real_blurs], model.box, bounds)
    scales = np.array([abs(blur.kernel).max(initial=1) for blur in model.real_blurs])
    if not (distances <= KERNEL_TOLERANCE * scales).all():
        index = int((distances / scales).argmax())
        yield (
            f"its box does not contain the blur with {model.real_blurs[index].description}, which is in its tile: "
            f"an entry differs by {distances[index]:.2g}"
        )


def check_coverage(manifest: Manifest, model_loader: ReferenceModelLoader) -> tuple[list[str], int]:
    """Return a message for each set whose tiles leave a gap, and the number of sets that lack some of their tiles.

    A set is one perturbation on one image. Only a sample of a pool, as in a submission, should lack tiles.
    """
    groups: dict[object, list[tuple[InstanceRecord, TileRecord]]] = defaultdict(list)
    for instance in manifest.instances:
        if instance.tile:
            groups[instance.image, instance.perturbation, instance.tile.count].append((instance, instance.tile))
    problems, partial_count = [], 0
    messages: dict[object, str | None] = {}  # every image has the same tiles
    for group in groups.values():
        instance, tile = group[0]
        if {other.number for _, other in group} != set(range(1, tile.count + 1)):
            partial_count += 1
            continue
        key = instance.perturbation.kernel, tuple(tile_range for _, other in group for tile_range in other.ranges)
        if key not in messages:
            messages[key] = _find_coverage_error(*key, model_loader)
        if messages[key]:
            problems.append(f"{instance.vnnlib.path}: {messages[key]}")
    return problems, partial_count


def _find_coverage_error(
    set_name: str | None, ranges: tuple[TileRange, ...], model_loader: ReferenceModelLoader
) -> str | None:
    """Return a message unless the union of `ranges` is the blur set `set_name`."""
    ranges_by_part: dict[tuple[int, str, object], list[TileRange]] = defaultdict(list)
    for tile_range in sorted(ranges, key=lambda tile_range: tile_range.part):
        ranges_by_part[tile_range.part, tile_range.blur, tile_range.kernels].append(tile_range)
    parts = dict.fromkeys((part, blur) for part, blur, _ in ranges_by_part)
    if (name := "+".join(blur for _, blur in parts)) != set_name:
        return f"the tiles of its set are of {name}, not of {set_name}"
    for part_ranges in ranges_by_part.values():
        try:
            gap = _find_gap(model_loader.load_blur(part_ranges[0]), part_ranges)
        except InputError as error:
            return str(error)
        if gap:
            return f"no tile of its set contains {part_ranges[0].blur} at {gap}"
    return None


def _find_gap(blur: ReferenceBlur, ranges: list[TileRange]) -> str | None:
    """Return the parameters of a kernel of `blur` that is in none of `ranges`, or None if they cover it."""
    amounts = np.array([tile_range.amounts for tile_range in ranges])
    angles = np.array([tile_range.angles or (0, 0) for tile_range in ranges])
    is_file = blur.file_kernels is not None
    test_amounts = np.arange(blur.max_amount + 1) if is_file else _list_test_values(amounts, 0, blur.max_amount)
    test_angles = _list_test_values(angles, *blur.angles or (0, 0))
    is_covered = np.zeros((len(test_amounts), len(test_angles)), bool)
    for amount_interval, angle_interval in zip(amounts, angles, strict=True):
        is_covered[_find_slice(test_amounts, amount_interval), _find_slice(test_angles, angle_interval)] = True
    if is_covered.all():
        return None
    row, column = np.argwhere(~is_covered)[0]
    return blur.format_parameters(test_amounts[row], test_angles[column])


def _list_test_values(intervals: FloatArray, start: float, stop: float) -> FloatArray:
    """Return the ends of `intervals` and of [`start`, `stop`], and a value between each two, in ascending order."""
    ends = np.unique([start, *intervals.clip(start, stop).ravel(), stop])
    return np.sort([*ends, *((first + second) / 2 for first, second in pairwise(ends))])


def _find_slice(sorted_values: FloatArray, interval: FloatArray) -> slice:
    return slice(np.searchsorted(sorted_values, interval[0]), np.searchsorted(sorted_values, interval[1], "right"))
