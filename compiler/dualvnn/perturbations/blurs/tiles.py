"""Tiles: parts of a blur set, each of which becomes one instance."""

import heapq

from dualvnn.errors import InputError
from dualvnn.perturbations.blurs.blur_sets import BlurSet
from dualvnn.perturbations.blurs.ranges import MIN_SPLIT_SIZE, BlurRange, format_decimal

type Tile = tuple[BlurRange, ...]  # several ranges only if a union has more parts than tiles


def split_into_tiles(blur_set: BlurSet, tile_count: int) -> list[Tile]:
    """Return `tile_count` tiles whose union is `blur_set`, ordered by part, amount and angle.

    The largest range is split repeatedly. Raise InputError if the set has too few distinct kernels.
    """
    full_ranges = blur_set.list_full_ranges()
    if tile_count <= len(full_ranges):
        boundaries = [index * len(full_ranges) // tile_count for index in range(tile_count + 1)]
        return [tuple(full_ranges[boundaries[index] : boundaries[index + 1]]) for index in range(tile_count)]

    def build_heap_entry(blur_range: BlurRange) -> tuple[float, tuple[object, ...], BlurRange]:
        size = blur_set.parts[blur_range.part].compute_size(blur_range)
        # Rounding keeps the order of equal ranges independent of the platform's floating-point error.
        return -round(size, 9), (blur_range.part, blur_range.amounts, blur_range.angles), blur_range

    heap = sorted(map(build_heap_entry, full_ranges))
    while len(heap) < tile_count:
        negated_size, _, largest_range = heap[0]
        if -negated_size <= MIN_SPLIT_SIZE:
            raise InputError(
                f"--blur {blur_set} has too few distinct kernels for {tile_count:,} tiles. "
                f"Give --tiles {len(heap)} or fewer."
            )
        first, second = blur_set.parts[largest_range.part].split_range(largest_range)
        heapq.heapreplace(heap, build_heap_entry(first))
        heapq.heappush(heap, build_heap_entry(second))
    return [(blur_range,) for _, _, blur_range in sorted(heap, key=lambda entry: entry[1])]


def format_tile(blur_set: BlurSet, tile: Tile) -> str:
    """Return a description of `tile`, such as "length 2 to 4, angle 0 to 45"."""

    def format_range(blur_range: BlurRange) -> str:
        intervals = {blur_set.parts[blur_range.part].amount_name: blur_range.amounts, "angle": blur_range.angles}
        return ", ".join(
            f"{name} {' to '.join(map(format_decimal, dict.fromkeys(ends)))}"
            for name, ends in intervals.items()
            if ends
        )

    return "; ".join(map(format_range, tile))
