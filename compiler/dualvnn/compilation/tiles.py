"""Expansion of each `--blur` config into its tiles, each of which becomes one instance for each image."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import override

import numpy as np
from threadpoolctl import ThreadpoolController

from dualvnn.arrays import FloatArray, encode_npy
from dualvnn.benchmark import naming
from dualvnn.benchmark.manifest import FileRecord, TileRange, TileRecord
from dualvnn.errors import InputError
from dualvnn.formatting import format_count
from dualvnn.options import Padding
from dualvnn.perturbations.configs import BlurTiling, PerturbationConfig
from dualvnn.perturbations.kernel_boxes import KernelBox

MAX_BASIS_ENTRIES = 10_000_000  # over all instances; each takes about 60 bytes of the manifest

# For a tile whose only kernel is the identity, because verifiers need a free variable.
_IDENTITY_BOX = KernelBox(np.ones((1, 1, 1)), np.array([-1e-12]), np.array([1e-12]))


@cache
def _get_thread_controller() -> ThreadpoolController:
    return ThreadpoolController()


@dataclass(frozen=True, eq=False)
class PlannedTile:
    """A tile's record, the content of its kernel files by path, and the function that builds its box on an image."""

    record: TileRecord
    kernel_files: Mapping[str, bytes]
    build_oriented_box: Callable[[FloatArray | None], KernelBox]

    def build_box(self, image: FloatArray | None) -> KernelBox:
        """Return a box that contains the tile's kernels, oriented on `image` [C, H, W] unless that is None."""
        # The last bits of a decomposition, and therefore the instance's bytes, depend on the number of BLAS threads.
        with _get_thread_controller().limit(limits=1, user_api="blas"):
            return self.build_oriented_box(image) or _IDENTITY_BOX

    @cached_property
    def default_box(self) -> KernelBox:
        """The box for no particular image. It has as many variables as the box for any image."""
        return self.build_box(None)


@dataclass(frozen=True, kw_only=True)
class TileConfig(PerturbationConfig):
    """The config of one tile of a `--blur` set."""

    tile: PlannedTile

    @override
    def _build_kernel_box(self, image_seed: str) -> KernelBox:
        return self.tile.default_box


def expand_tiles(configs: list[PerturbationConfig], image_count: int) -> list[PerturbationConfig]:
    """Return `configs` with each `--blur` config replaced by its tiles, or omitted if it perturbs nothing.

    Raise InputError if no config is left, or if the boxes of `image_count` images exceed MAX_BASIS_ENTRIES.
    """
    list_tiles = cache(lambda tiling, padding: list(_generate_tiles(tiling, padding)))
    expanded_configs: list[PerturbationConfig] = []
    entry_count = 0
    for config in configs:
        perturbation = config.perturbation
        if config.tiling is None:
            expanded_configs.append(config)
            continue
        tiles = list_tiles(config.tiling, perturbation.padding)
        for tile in tiles:
            entry_count += image_count * int(np.count_nonzero(tile.default_box.basis))
            if entry_count > MAX_BASIS_ENTRIES:
                raise InputError(
                    f"with --blur {perturbation.kernel}, the kernel boxes of {format_count(image_count, 'image')} "
                    f"exceed the manifest's limit of {MAX_BASIS_ENTRIES:,} entries. "
                    "Give a lower --count, fewer --tiles or a smaller blur."
                )
        if perturbation.noise or perturbation.also or any(tile.default_box is not _IDENTITY_BOX for tile in tiles):
            expanded_configs += (TileConfig(perturbation, tile=tile) for tile in tiles)
    if not expanded_configs:
        raise InputError("nothing is left to perturb: the only blur is the identity. Give a larger --blur, or --noise.")
    return expanded_configs


def _generate_tiles(tiling: BlurTiling, padding: Padding) -> Iterator[PlannedTile]:
    # Only --blur needs these modules, and they import SciPy, which is slow.
    from dualvnn.perturbations.blurs.oriented_boxes import build_tile_box
    from dualvnn.perturbations.blurs.stacks import KernelStack
    from dualvnn.perturbations.blurs.tiles import split_into_tiles

    blur_set, files, contents = tiling.blur_set, {}, {}
    for index, blur in enumerate(blur_set.parts):
        if isinstance(blur, KernelStack):
            content = encode_npy(blur.kernels.astype("<f8"))
            sha256 = hashlib.sha256(content).hexdigest()
            files[index] = FileRecord(path=f"source/{naming.build_name('kernels', digest=sha256)}.npy", sha256=sha256)
            contents[files[index].path] = content
    for number, tile in enumerate(split_into_tiles(blur_set, tiling.tile_count), 1):
        ranges = tuple(
            TileRange(blur=str(blur_set.parts[r.part]), kernels=files.get(r.part), **r.model_dump()) for r in tile
        )
        record = TileRecord(number=number, count=tiling.tile_count, ranges=ranges)
        yield PlannedTile(record, contents, partial(build_tile_box, blur_set, tile, padding=padding))
