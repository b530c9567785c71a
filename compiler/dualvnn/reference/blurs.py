"""The kernels of `--blur`, computed from their definitions in docs/maths.md, independently of the compiler's."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.manifest import KernelBoxRecord, TileRange
from dualvnn.errors import InputError
from dualvnn.hashing import create_seeded_rng
from dualvnn.options import MAX_KERNEL_SIZE

_NUMBER = r"\d{1,9}(?:\.\d+)?"
_BLUR_PATTERN = re.compile(
    rf"(?:motion:(length)|gaussian:(sigma)|defocus:(radius))=({_NUMBER})(?:,angle=(-?{_NUMBER})(?:-(-?{_NUMBER}))?)?"
)
_GRID_SIZE, _RANDOM_SAMPLE_COUNT = 7, 16
_QUADRATURE_ORDER = 16  # exact to rounding error for the trigonometric integrand of a disc


class RealBlur(NamedTuple):
    """One kernel of a tile, and its parameters as text."""

    description: str
    kernel: FloatArray


@dataclass(frozen=True, eq=False)
class ReferenceBlur:
    """One part of a `--blur` set: its amounts from 0 to `max_amount`, and its `angles` in degrees."""

    amount_name: str  # "length", "sigma", "radius" or "kernel"
    max_amount: float
    angles: tuple[float, float] | None = None
    file_kernels: FloatArray | None = field(default=None, repr=False)  # [n, height, width]

    def format_parameters(self, amount: float, angle: float) -> str:
        """Return a description of one kernel, such as "length 3, angle 22.5"."""
        return f"{self.amount_name} {amount:.6g}" + (f", angle {angle:.6g}" if self.angles else "")

    def compute_kernel(self, amount: float, angle: float = 0) -> FloatArray:
        """Return the kernel for `amount`, which is an index for a file, and for `angle`."""
        if self.file_kernels is not None:
            return np.asarray(self.file_kernels[int(amount)])
        if self.amount_name == "length":
            return _compute_motion_kernel(amount, angle)
        if self.amount_name == "sigma":
            return _compute_gaussian_kernel(amount, math.ceil(3 * self.max_amount))
        return _compute_defocus_kernel(amount)


def parse_reference_blur(tile_range: TileRange, file_kernels: FloatArray | None) -> ReferenceBlur:
    """Return the blur of `tile_range`, given the content of its kernel file. Raise InputError if they are invalid."""
    if file_kernels is not None:
        if file_kernels.ndim != 3 or not all(side % 2 for side in file_kernels.shape[1:]):
            raise InputError(f"the kernels of {tile_range.blur} have shape {list(file_kernels.shape)}")
        blur = ReferenceBlur("kernel", len(file_kernels) - 1, file_kernels=file_kernels)
    elif (match := _BLUR_PATTERN.fullmatch(tile_range.blur)) and float(match[4]) <= MAX_KERNEL_SIZE:
        angles = (float(match[5]), float(match[6] or match[5])) if match[5] else (0.0, 180.0)
        blur = ReferenceBlur(match[1] or match[2] or match[3], float(match[4]), angles if match[1] else None)
    else:
        raise InputError(f"the manifest has a tile of the unknown blur '{tile_range.blur}'")
    intervals = ((0, blur.max_amount), tile_range.amounts), (blur.angles or (0, 0), tile_range.angles or (0, 0))
    if bool(blur.angles) != bool(tile_range.angles) or not all(
        outer[0] <= inner[0] <= inner[1] <= outer[1] for outer, inner in intervals
    ):
        raise InputError(f"the manifest has a tile with {tile_range.format_parameters()}, outside {tile_range.blur}")
    return blur


def sample_real_blurs(blur: ReferenceBlur, tile_range: TileRange) -> Iterator[RealBlur]:
    """Yield blurs of `tile_range`: every kernel of a file, or else a grid with the range's ends and random points."""
    (min_amount, max_amount), (start, stop) = tile_range.amounts, tile_range.angles or (0, 0)
    if blur.file_kernels is not None:
        parameters = [(float(index), 0.0) for index in range(int(min_amount), int(max_amount) + 1)]
    else:
        amount_count = _GRID_SIZE if start < stop else _GRID_SIZE**2
        # The formulas have kinks at the axes and where a path or a disc reaches a pixel boundary.
        amounts = {*np.linspace(min_amount, max_amount, amount_count), *_list_multiples(0.5, min_amount, max_amount)}
        angles = {*np.linspace(start, stop, _GRID_SIZE), *_list_multiples(90, start, stop)}
        rng = create_seeded_rng("real blurs")
        random_points = rng.uniform((min_amount, start), (max_amount, stop), (_RANDOM_SAMPLE_COUNT, 2))
        parameters = sorted({*product(amounts, angles), *map(tuple, random_points)})
    for amount, angle in parameters:
        yield RealBlur(blur.format_parameters(amount, angle), blur.compute_kernel(amount, angle))


def locate_kernels(
    kernels: list[FloatArray], box: KernelBoxRecord, bounds: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the variables z, shape [n, q], for each of `kernels`, and the largest error of an entry of its K(z).

    z is the least-squares solution in the basis of `box`, clipped to `bounds`, shape [2, q].
    """
    stack = stack_centered([np.ones((1, 1)), *box.to_kernel_box().basis, *kernels])
    identity, basis, targets = np.split(stack.reshape(len(stack), -1), [1, 1 + len(box.variables)])
    differences = targets - identity
    variables = np.linalg.lstsq(basis.T, differences.T)[0].T.clip(*bounds)
    residuals = variables @ basis - differences
    return variables, abs(residuals).max(axis=1)


def stack_centered(kernels: list[FloatArray]) -> FloatArray:
    """Return `kernels`, whose sides are odd, centered in zeros, shape [n, height, width]."""
    height, width = map(max, zip(*(kernel.shape for kernel in kernels), strict=True))
    stack = np.zeros((len(kernels), height, width))
    for matrix, kernel in zip(stack, kernels, strict=True):
        top, left = (height - kernel.shape[0]) // 2, (width - kernel.shape[1]) // 2
        matrix[top : height - top, left : width - left] = kernel
    return stack


def _list_multiples(step: float, start: float, stop: float) -> list[float]:
    return [step * index for index in range(math.ceil(start / step), math.floor(stop / step) + 1)]


def _integrate_pieces(
    breakpoints: set[float], rule: tuple[FloatArray, FloatArray], factors: Callable[[FloatArray], list[FloatArray]]
) -> FloatArray:
    """Integrate the outer product of two `factors`, each [nodes, side], between consecutive `breakpoints`.

    `rule` is the nodes and the weights of a quadrature rule on [-1, 1].
    """
    starts, stops = np.array(list(pairwise(sorted(breakpoints)))).T[:, :, None]
    half_widths = (stops - starts) / 2
    nodes, weights = starts + half_widths * (1 + rule[0]), half_widths * rule[1]
    row_factors, column_factors = factors(nodes.reshape(-1, 1))
    return np.asarray((row_factors * weights.reshape(-1, 1)).T @ column_factors)


def _compute_motion_kernel(length: float, angle: float) -> FloatArray:
    """Return the mean of tent(i - t sin) tent(j - t cos), by Simpson's rule, which is exact between the kinks."""
    offsets = np.arange(-math.ceil(length / 2), math.ceil(length / 2) + 1)
    travels = length * math.sin(math.radians(angle)), length * math.cos(math.radians(angle))
    kinks = {offset / travel for offset in offsets.tolist() for travel in travels if abs(offset) < abs(travel) / 2}

    def compute_tents(positions: FloatArray) -> FloatArray:
        distances = abs(offsets - positions)
        return np.asarray(1 - distances).clip(0)

    rule = np.array([-1.0, 0, 1]), np.array([1 / 3, 4 / 3, 1 / 3])
    return _integrate_pieces(
        {-0.5, *kinks, 0.5}, rule, lambda fractions: [compute_tents(fractions * travel) for travel in travels]
    )


def _compute_gaussian_kernel(sigma: float, window_radius: int) -> FloatArray:
    offsets = range(-window_radius, window_radius + 1)
    profile = [math.exp(-0.5 * (offset / sigma) ** 2) if sigma > 1e-6 else float(offset == 0) for offset in offsets]
    return np.asarray(np.outer(profile, profile) / sum(profile) ** 2)


def _compute_defocus_kernel(radius: float) -> FloatArray:
    """Return the disc's area in each pixel, as the integral of its vertical chords at x = radius sin(phi)."""
    if radius <= 0.5:
        return np.ones((1, 1))
    offsets = np.arange(-math.ceil(radius - 0.5), math.ceil(radius - 0.5) + 1)
    edges = [edge / radius for edge in (abs(offsets) + 0.5).tolist() if edge < radius]
    kinks = {sign * invert(edge) for edge in edges for sign in (-1, 1) for invert in (math.asin, math.acos)}

    def compute_factors(phi: FloatArray) -> list[FloatArray]:
        half_chords = radius * np.cos(phi)
        chord_ends, chord_starts = np.minimum(offsets + 0.5, half_chords), np.maximum(offsets - 0.5, -half_chords)
        positions = radius * np.sin(phi)
        is_in_column = offsets == positions.round()
        return [np.maximum(chord_ends - chord_starts, 0), is_in_column * half_chords]

    rule = np.polynomial.legendre.leggauss(_QUADRATURE_ORDER)
    return _integrate_pieces({-math.pi / 2, *kinks, math.pi / 2}, rule, compute_factors) / (math.pi * radius**2)
