"""Expansion of option grids into validated perturbation configs, with unused options cleared."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.options import Grid, KernelFamily, Padding, PerturbationType
from dualvnn.perturbations import kernel_boxes
from dualvnn.perturbations.degradations import Degradation, parse_degradations
from dualvnn.perturbations.kernel_boxes import NO_KERNEL, KernelBox
from dualvnn.perturbations.kernels import NamedKernel, parse_kernels

if TYPE_CHECKING:
    from dualvnn.perturbations.blurs.blur_sets import BlurSet

MAX_CONFIGS = 10_000
KERNEL_OPTIONS = ("kernel", "kernel_size", "strength", "family", "box", "radius", "lower", "upper", "keep_brightness")
_SUM_TOLERANCE = 1e-4  # accepts a normalised kernel that was saved with five decimals


class Perturbation(BaseModel):
    """The parameters of one perturbation set, as stored in the manifest. An unused option is None.

    The field names and their order are hashed into instance names.
    """

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    type: PerturbationType
    kernel: str | None = None  # the `--kernel` value, or the `--blur` value if `box` is "tile"
    kernel_size: int | None = None
    family: KernelFamily | None = None
    strength: float | None = None
    box: Literal["cover", "paper", "radius", "bounds", "tile"] | None = None
    radius: float | None = None
    keep_brightness: bool = False
    padding: Padding | None = None
    noise: float = 0.0
    coverage: Annotated[float, Field(ge=0, le=1)] | None = None
    also: tuple[Degradation, ...] = ()
    clip: bool = False

    @model_serializer(mode="wrap")
    def _serialize_used_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Serialize the fields, omitting `also` and `clip` when they are unset.

        Instance names are digests of this output, so omitting these later fields keeps older names unchanged.
        """
        return {key: value for key, value in dump(self).items() if value or key not in ("also", "clip")}

    @property
    def has_kernel(self) -> bool:
        """Whether the set includes a convolution kernel."""
        return self.family is not None

    @property
    def degradation_variable_count(self) -> int:
        """The total number of variables of the degradations in `also`."""
        return sum(len(degradation.compute_bounds()) for degradation in self.also)

    def scale_magnitudes(self, scale: float) -> Self:
        """Return this perturbation with its strength and its noise radius multiplied by `scale`."""
        return self.model_copy(
            update={"strength": self.strength and self.strength * scale, "noise": self.noise * scale}
        )


class BlurTiling(NamedTuple):
    """A `--blur` set, and the number of tiles that are to cover it."""

    blur_set: BlurSet
    tile_count: int


@dataclass(frozen=True)
class PerturbationConfig:
    """One combination of grid values: a perturbation and the kernels or explicit bounds that define its kernel box.

    A config with a `tiling` has no kernel box. It stands for one config for each tile.
    """

    perturbation: Perturbation
    kernels: tuple[NamedKernel, ...] = ()
    bounds: tuple[tuple[tuple[float, ...], ...], ...] = field(default=(), repr=False)  # explicit (lower, upper)
    tiling: BlurTiling | None = None

    def get_kernel_box(self, image_seed: str) -> KernelBox:
        """Return the kernel box for one image. `image_seed` seeds any random kernels."""
        has_random_kernel = any(kernel.kind == "random" for kernel in self.kernels)
        return self._build_kernel_box(image_seed) if has_random_kernel else self.default_kernel_box

    @cached_property
    def default_kernel_box(self) -> KernelBox:
        """The kernel box for an empty seed, which applies to every image unless a kernel is random."""
        return self._build_kernel_box("")

    def build_kernels(self, image_seed: str) -> FloatArray:
        """Return the distinct kernel matrices, shape [n, height, width]. `image_seed` seeds any random kernels."""
        size, ends_only = self.perturbation.kernel_size or 1, self.perturbation.family == "restricted"
        return kernel_boxes.stack_kernels(
            [
                matrix
                for kernel in self.kernels
                for matrix in kernel.build_matrices(size, image_seed, ends_only=ends_only)
            ]
        )

    def _build_kernel_box(self, image_seed: str) -> KernelBox:
        perturbation = self.perturbation
        if perturbation.strength is None:
            return NO_KERNEL
        if self.bounds:
            lower, upper = perturbation.strength * np.array(self.bounds)
            return kernel_boxes.build_universal_box(lower, upper, keep_brightness=False)
        kernels = self.build_kernels(image_seed)
        if perturbation.family == "restricted":
            return kernel_boxes.build_restricted_box(kernels, perturbation.strength)
        sums = kernels.sum(axis=(1, 2))
        if perturbation.keep_brightness and abs(sums - 1).max() > _SUM_TOLERANCE:
            raise InputError(
                f"--keep-brightness needs kernels that sum to 1, but {perturbation.kernel} sums to "
                f"{sums[abs(sums - 1).argmax()]:.6g}. Normalise the kernel, or drop the option."
            )
        if perturbation.radius is None and perturbation.box == "paper":
            lower, upper = kernel_boxes.compute_paper_bounds(kernels, perturbation.strength)
        elif perturbation.radius is None:
            lower, upper = kernel_boxes.compute_cover_bounds(kernels, perturbation.strength)
        elif len(kernels) == 1:
            lower, upper = kernel_boxes.compute_radius_bounds(kernels[0], perturbation.strength, perturbation.radius)
        else:
            raise InputError(
                f"--radius surrounds one kernel, but {perturbation.kernel} names {len(kernels)}. "
                "Name one, such as motion:30, or drop --radius."
            )
        return kernel_boxes.build_universal_box(lower, upper, keep_brightness=perturbation.keep_brightness)


def expand_grids(grids: list[Grid]) -> list[PerturbationConfig]:
    """Return the distinct configs of `grids` that have a free variable, in grid order.

    Raise InputError if there are none, if the grids exceed MAX_CONFIGS, or if their options conflict.
    """
    if any(grid.tiles for grid in grids) and not any(grid.blur for grid in grids):
        raise InputError("--tiles splits a --blur set, and there is none. Give one, such as --blur motion:length=4.")
    config_count = sum(map(_count_combinations, grids))
    if config_count > MAX_CONFIGS:
        raise InputError(
            f"the grid has {config_count:,} combinations, past the limit of {MAX_CONFIGS:,}. Compile it in parts."
        )
    configs = dict.fromkeys(config for grid in grids for config in _generate_configs(grid))
    free_configs = [config for config in configs if _has_free_variables(config)]
    if not free_configs:
        raise InputError(
            "nothing is left to perturb: the kernel cannot vary, and there is no noise. "
            "Give a --kernel with a --strength above 0, a --radius above 0, --also, or --noise and --coverage above 0."
        )
    return free_configs


def validate_range_ends(configs: list[PerturbationConfig]) -> None:
    """Raise InputError if a restricted config would reduce a motion range of several lines to a single line."""
    for config in configs:
        size = config.perturbation.kernel_size or 1
        for kernel in config.kernels:
            if config.perturbation.family != "restricted" or not kernel.is_range:
                continue
            end_lines, other_lines = kernel.split_range_ends(size)
            if len(end_lines) == 1 and other_lines:
                raise InputError(
                    f"--family restricted takes only the two ends of {kernel}, and in a {size}x{size} kernel both are "
                    f"the same line, so its {len(other_lines)} other lines would be left out. "
                    "Use --family universal, or name the angles, as in motion:0+motion:45+motion:90."
                )


def _has_free_variables(config: PerturbationConfig) -> bool:
    perturbation, box = config.perturbation, config.default_kernel_box
    return bool(perturbation.noise or perturbation.also or config.tiling or (box.lower < box.upper).any())


def _count_combinations(grid: Grid) -> int:
    kernel_count = len(grid.kernel) * len(grid.kernel_size) * len(grid.family) * len(grid.strength)
    return (len(grid.blur) * (grid.tiles or 1) if grid.blur else kernel_count) * len(grid.noise) * len(grid.coverage)


def _generate_configs(grid: Grid) -> Iterator[PerturbationConfig]:
    degradations = parse_degradations(grid.also or [])
    for config in _generate_blur_configs(grid) if grid.blur else _generate_kernel_configs(grid):
        for noise, coverage in product(grid.noise, grid.coverage):
            yield _add_noise(_add_degradations(config, degradations, grid), noise, coverage)


def _generate_blur_configs(grid: Grid) -> Iterator[PerturbationConfig]:
    from dualvnn.perturbations.blurs.blur_sets import parse_blur_set  # it imports SciPy, which is slow

    for name in KERNEL_OPTIONS:
        if name in grid.model_fields_set and getattr(grid, name) is not None and getattr(grid, name) is not False:
            option = grid.get_flag(name) if grid.get_help(name) else name
            raise InputError(
                f"--blur names the whole set of kernels, so it takes no {option}. "
                "Drop one, or give each its own [[grid]] in a recipe."
            )
    for blur_set in map(parse_blur_set, grid.blur or ()):
        perturbation = Perturbation(
            type="universal", kernel=str(blur_set), family="universal", box="tile", padding=grid.padding
        )
        yield PerturbationConfig(perturbation, tiling=BlurTiling(blur_set, grid.tiles or 1))


def _generate_kernel_configs(grid: Grid) -> Iterator[PerturbationConfig]:
    kernel_sets, bounds = [parse_kernels(text) for text in grid.kernel], _parse_explicit_bounds(grid)
    _validate_option_combination(grid, kernel_sets)
    for kernels, size, family, strength in product(kernel_sets, grid.kernel_size, grid.family, grid.strength):
        if bounds or kernels:
            yield _build_kernel_config(grid, () if bounds else kernels, bounds, size, family, strength)
        else:
            yield PerturbationConfig(Perturbation(type="noise"))


def _build_kernel_config(
    grid: Grid,
    kernels: tuple[NamedKernel, ...],
    bounds: tuple[tuple[tuple[float, ...], ...], ...],
    size: int,
    family: KernelFamily,
    strength: float,
) -> PerturbationConfig:
    """Return the config of one kernel box, or a noise-only config if that box has no variables."""
    uses_kernel_size = any(kernel.kind != "file" for kernel in kernels)
    perturbation = Perturbation(
        type=family,
        kernel="+".join(map(str, kernels)) or None,
        kernel_size=size if uses_kernel_size else None,
        family=family,
        strength=strength,
        padding=grid.padding,
    )
    if family == "universal":
        box = "bounds" if bounds else "radius" if grid.radius is not None else grid.box or "cover"
        perturbation = perturbation.model_copy(
            update={"box": box, "radius": grid.radius, "keep_brightness": grid.keep_brightness}
        )
    config = PerturbationConfig(perturbation, kernels, bounds)
    return config if len(config.default_kernel_box) else PerturbationConfig(Perturbation(type="noise"))


def _add_degradations(
    config: PerturbationConfig, degradations: tuple[Degradation, ...], grid: Grid
) -> PerturbationConfig:
    """Return `config` with `degradations` and the `clip` option of `grid` applied.

    Degradations affect the perturbation type as a kernel does. A noise-only config is returned unchanged, because its
    box is already within the pixel range.
    """
    perturbation = config.perturbation
    if not (perturbation.has_kernel or degradations):
        return config
    padding = grid.padding if any(degradation.name == "shift" for degradation in degradations) else perturbation.padding
    update = {"type": perturbation.family or "universal", "also": degradations, "clip": grid.clip, "padding": padding}
    return replace(config, perturbation=perturbation.model_copy(update=update))


def _add_noise(config: PerturbationConfig, noise: float, coverage: float) -> PerturbationConfig:
    if not noise or not coverage:
        return config
    perturbation_type = "noise" if config.perturbation.type == "noise" else "dual"
    update = {"type": perturbation_type, "noise": noise, "coverage": coverage}
    return replace(config, perturbation=config.perturbation.model_copy(update=update))


def _parse_explicit_bounds(grid: Grid) -> tuple[tuple[tuple[float, ...], ...], ...]:
    """Return the matrices (`grid.lower`, `grid.upper`) as nested tuples, or () if neither is set."""
    if grid.lower is None and grid.upper is None:
        return ()
    if grid.lower is None or grid.upper is None or np.shape(grid.lower) != np.shape(grid.upper):
        raise InputError("lower and upper go together. Give both, as matrices of one shape.")
    inverted_entries = np.argwhere(np.greater(grid.lower, grid.upper))
    if len(inverted_entries):
        row, column = inverted_entries[0]
        raise InputError(
            f"lower is above upper in row {row + 1}, column {column + 1}: "
            f"{grid.lower[row][column]:g} > {grid.upper[row][column]:g}. Swap or correct them."
        )
    return tuple(tuple(map(tuple, matrix)) for matrix in (grid.lower, grid.upper))


def _validate_option_combination(grid: Grid, kernel_sets: list[tuple[NamedKernel, ...]]) -> None:
    """Raise InputError if the kernel box options of `grid` conflict with each other or with `kernel_sets`."""
    box_options = {"--box": grid.box, "--radius": grid.radius, "lower and upper": grid.lower}
    explicit_options = [name for name, value in box_options.items() if value is not None]
    if len(explicit_options) > 1:
        raise InputError(f"{explicit_options[0]} and {explicit_options[1]} each set the kernel box. Keep one.")
    if grid.lower is not None:
        kernel_options = {"kernel", "kernel_size"} & grid.model_fields_set
        if kernel_options or grid.keep_brightness or "restricted" in grid.family:
            raise InputError(
                "lower and upper give the whole box, so they take no kernel, kernel-size, keep-brightness "
                "or restricted family. Put those in a [[grid]] of their own."
            )
    if grid.keep_brightness:
        explicit_options.append("--keep-brightness")
    if explicit_options and "universal" not in grid.family:
        raise InputError(f"--family restricted takes no {explicit_options[0]}. Drop it, or use --family universal.")
    if grid.radius is not None and not any(kernel_sets):
        raise InputError("--radius needs a kernel, but --kernel is none. Give --kernel identity, or drop --radius.")
    non_motion_kernels = [kernel for kernels in kernel_sets for kernel in kernels if kernel.kind != "motion"]
    if grid.box == "paper" and non_motion_kernels:
        raise InputError(f"--box paper is for motion kernels only, not {non_motion_kernels[0]}. Use --box cover.")
