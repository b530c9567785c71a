"""Parsing of `--kernel` values and construction of their matrices."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError, format_suggestion
from dualvnn.hashing import create_seeded_rng
from dualvnn.options import expand_user_path
from dualvnn.perturbations.kernel_files import is_kernel_file, read_kernel, split_kernels

_NUMBER_PATTERN = r"(-?(?:\d+\.?\d*|\.\d+))"
_KERNEL_SYNTAX = {  # name: (pattern of the arguments, hint for error messages)
    "motion": (rf":{_NUMBER_PATTERN}(?:-{_NUMBER_PATTERN})?", "motion:30 or motion:0-45, in degrees"),
    "box": ("", "box, with --kernel-size for its size"),
    "defocus": ("", "defocus, with --kernel-size for its size"),
    "gaussian": (rf"(?::{_NUMBER_PATTERN})?", "gaussian or gaussian:1.5, with sigma above 0"),
    "sharpen": ("", "sharpen, with --kernel-size for its size"),
    "random": (f":{_NUMBER_PATTERN}", "random:0.5, with a fraction above 0 and at most 1"),
    "identity": ("", "identity"),
    "none": ("", "none"),
}

_ROUNDING_TOLERANCE = 1e-9  # tan(atan(1/2)) can evaluate to slightly less than 0.5


@dataclass(frozen=True)
class NamedKernel:
    """One `+`-separated part of a `--kernel` value, in canonical form so that equivalent parts compare equal."""

    kind: str
    values: tuple[float, ...] = ()  # the numeric arguments: angles, sigma or fraction
    file: str = ""  # the file name, if `kind` is "file"
    entries: tuple[tuple[float, ...], ...] = ()  # the matrix read from that file

    def __str__(self) -> str:
        values = "-".join(np.format_float_positional(value, trim="-") for value in self.values)
        return self.file or (f"{self.kind}:{values}" if values else self.kind)

    @property
    def is_range(self) -> bool:
        """Whether this is a motion kernel with a start angle and a stop angle."""
        return self.kind == "motion" and len(self.values) == 2

    def split_range(self, size: int) -> list[NamedKernel]:
        """Return one `motion:ANGLE` for each distinct line of a motion range, or else this kernel alone."""
        if not self.is_range:
            return [self]
        return [NamedKernel("motion", (angle,)) for angle in list_distinct_angles(self.values[0], self.values[1], size)]

    def split_range_ends(self, size: int) -> tuple[list[NamedKernel], list[NamedKernel]]:
        """Return `split_range` in two parts: the one or two lines at the ends of the range, and the other lines."""
        end_lines = {build_motion_kernel(angle, size).tobytes() for angle in self.values}
        ends: list[NamedKernel] = []
        others: list[NamedKernel] = []
        for kernel in self.split_range(size):
            (ends if build_motion_kernel(kernel.values[0], size).tobytes() in end_lines else others).append(kernel)
        return ends, others

    def build_matrices(self, size: int, image_seed: str, *, ends_only: bool = False) -> list[FloatArray]:
        """Return the matrices of this kernel, each `size` x `size` unless it was read from a file.

        A motion range has one matrix for each distinct line, or only for its two end angles if `ends_only`.
        `image_seed` seeds a random kernel.
        """
        radius = size // 2
        row, column = np.mgrid[-radius : radius + 1, -radius : radius + 1]
        match self.kind, self.values:
            case "motion", (start, stop) if not ends_only:
                return build_motion_kernels(start, stop, size)
            case "motion", angles:
                return [build_motion_kernel(angle, size) for angle in angles]
            case "box", _:
                return [_normalise_weights(np.ones((size, size)))]
            case "defocus", _:
                return [_normalise_weights(1.0 * (row**2 + column**2 <= radius**2))]
            case "gaussian", sigma:
                standard_deviation = max(sigma[0] if sigma else (size - 1) / 4, 1e-3)
                return [_normalise_weights(np.exp(-(row**2 + column**2) / (2 * standard_deviation**2)))]
            case "sharpen", _ if size > 1:
                neighbour_mask = (abs(row) + abs(column) <= radius) - build_identity_kernel((size, size))
                return [2 * build_identity_kernel((size, size)) - _normalise_weights(neighbour_mask)]
            case "random", (fraction,):
                return [_sample_random_kernel(fraction, size, image_seed)]
            case "file", _:
                return [np.array(self.entries)]
        return [build_identity_kernel((size, size))]


def build_identity_kernel(shape: tuple[int, ...]) -> FloatArray:
    """Return a kernel of `shape` with 1 at the center and 0 elsewhere."""
    kernel = np.zeros(shape)
    kernel[shape[0] // 2, shape[1] // 2] = 1
    return kernel


def parse_kernels(text: str) -> tuple[NamedKernel, ...]:
    """Return the distinct kernels of a `--kernel` value such as `motion:0+box`, or () for `none`.

    Raise InputError if `text` is invalid.
    """
    parts = tuple(dict.fromkeys(_parse_kernel(part) for part in split_kernels(text)))
    if parts == (NamedKernel("none"),):
        return ()
    if NamedKernel("none") in parts:
        raise InputError(f"--kernel {text} joins none to other kernels. Give --kernel none by itself.")
    return parts


def _parse_kernel(text: str) -> NamedKernel:
    if is_kernel_file(text):
        path = expand_user_path(text)
        return NamedKernel("file", file=path.name, entries=tuple(map(tuple, read_kernel(path).tolist())))
    kind, colon, arguments = text.lower().replace(" ", "").partition(":")
    if kind not in _KERNEL_SYNTAX:
        raise InputError(
            f"there is no kernel '{text}'. {format_suggestion(kind, [*_KERNEL_SYNTAX, 'FILE.npy', 'FILE.csv'])}"
        )
    pattern, hint = _KERNEL_SYNTAX[kind]
    match = re.fullmatch(pattern, colon + arguments)
    values = tuple(float(group) for group in match.groups() if group) if match else ()
    minimum, maximum = {"gaussian": (0, 1e6), "random": (0, 1)}.get(kind, (-1e6, 1e6))
    if not match or not all(minimum < value <= maximum for value in values):
        raise InputError(f"cannot read --kernel {text}. Write it as {hint}.")
    return NamedKernel(kind, _normalise_angles(*values) if kind == "motion" else values)


def _normalise_angles(start: float, stop: float | None = None) -> tuple[float, ...]:
    """Return one angle or a range, in degrees, shifted by a multiple of 180 so that `start` is in [0, 180)."""
    if stop is not None and stop < start:
        wrapped_stop = stop + 180 * math.ceil((start - stop) / 180)
        raise InputError(
            f"the range motion:{start:g}-{stop:g} runs backwards. "
            f"Write motion:{stop:g}-{start:g}, or motion:{start:g}-{wrapped_stop:g} to wrap around at 180."
        )
    period_offset = 180 * (start // 180)
    ends = (start,) if stop in (None, start) else (start, stop)
    return tuple(angle - period_offset + 0.0 for angle in ends if angle is not None)


def _normalise_weights(weights: FloatArray) -> FloatArray:
    return np.asarray(weights / weights.sum())


def _sample_random_kernel(fraction: float, size: int, image_seed: str) -> FloatArray:
    """Return the identity plus Kaiming-normal values, each retained with probability `fraction`.

    At least one value is always retained.
    """
    rng = create_seeded_rng("kernel", image_seed, fraction, size)
    values, uniform_samples = rng.normal(0, size**-0.5, (size, size)), rng.random_sample((size, size))
    return np.asarray(
        build_identity_kernel((size, size))
        + values * ((uniform_samples < fraction) | (uniform_samples == uniform_samples.min()))
    )


def build_motion_kernel(angle: float, size: int) -> FloatArray:
    """Return the `size` x `size` motion blur kernel for `angle`, in degrees.

    It is a line through the center, with one entry of 1 / `size` for each step along the dominant axis. 0 degrees is
    horizontal, and 45 degrees runs from top left to bottom right.
    """
    radius = size // 2
    steps = np.arange(-radius, radius + 1)
    row_component, column_component = math.sin(math.radians(angle % 180)), math.cos(math.radians(angle % 180))
    dominant = row_component if abs(row_component) > abs(column_component) else column_component
    rows, columns = (
        _round_away_from_zero(steps * component / dominant) + radius for component in (row_component, column_component)
    )
    kernel = np.zeros((size, size))
    kernel[rows, columns] = 1 / size
    return kernel


def build_motion_kernels(start: float, stop: float, size: int) -> list[FloatArray]:
    """Return every distinct `size` x `size` motion kernel for the angles from `start` to `stop`, in degrees."""
    kernels = (build_motion_kernel(angle, size) for angle in _list_covering_angles(start, stop, size))
    return list({kernel.tobytes(): kernel for kernel in kernels}.values())


def list_distinct_angles(start: float, stop: float, size: int) -> list[float]:
    """Return one angle, in degrees, for each distinct line from `start` to `stop`, in ascending order.

    Of the angles that give a line, an end of the range is preferred, then a multiple of 45, 15, 5 or 1.
    """
    covering_angles = _list_covering_angles(start, stop, size)
    first, last = covering_angles[0], covering_angles[-1]
    round_angles = [float(angle) for step in (45, 15, 5, 1) for angle in range(0, 361, step) if first <= angle <= last]
    angles_by_line: dict[bytes, float] = {}
    for angle in (first, last, *round_angles, *covering_angles[1::2], *covering_angles):
        angles_by_line.setdefault(build_motion_kernel(angle, size).tobytes(), angle)
    return sorted(angles_by_line.values())


def _list_covering_angles(start: float, stop: float, size: int) -> list[float]:
    """Return ascending angles whose lines include every line from `start` to `stop`.

    A line changes only at an angle where the offset of some step crosses a half-integer. Those angles, the ends of the
    range, and the midpoint of each adjacent pair therefore cover all lines.
    """
    start, stop = start % 180, start % 180 + min(stop - start, 180)
    first_octant_angles = {
        math.degrees(math.atan2(m + 0.5, step)) for step in range(1, size // 2 + 1) for m in range(step)
    }
    transition_angles = {
        axis + side * angle for angle in first_octant_angles for side in (-1, 1) for axis in range(0, 361, 90)
    }
    breakpoints = sorted({start, stop} | {angle for angle in transition_angles if start < angle < stop})
    return sorted(breakpoints + [(a + b) / 2 for a, b in pairwise(breakpoints)])


def _round_away_from_zero(values: FloatArray) -> np.ndarray:
    rounded: np.ndarray = np.sign(values) * np.floor(np.abs(values) + 0.5 + _ROUNDING_TOLERANCE)
    return rounded.astype(int)
