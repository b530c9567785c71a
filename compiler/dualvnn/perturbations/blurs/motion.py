"""Motion blur: K[i, j] = mean over t in [-length/2, length/2] of tent(i - t sin angle) tent(j - t cos angle).

tent(x) = max(0, 1 - |x|), i is down and j is right of the center. docs/maths.md derives the error bound.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import override

import numpy as np
from numpy.typing import NDArray
from scipy.special import cosdg, sindg

from dualvnn.arrays import FloatArray
from dualvnn.perturbations.blurs.ranges import Blur, BlurRange, RangeEnclosure, build_orbit_directions, format_decimal

ALL_ANGLES = (0.0, 180.0)
_INTERVAL_COUNT = 64  # between samples, along each parameter
_CHUNK_SIZE = 1024  # kernels that are integrated at once
_GAUSS_NODES = 0.5 + np.array([-0.5, 0.5]) / math.sqrt(3)  # on [0, 1]; exact for cubics
# Bounds on the sum of the absolute entries of K's first and second derivative as the path's end moves at unit speed.
_SLOPE_BOUND, _CURVATURE_BOUND = math.sqrt(2), 16 / 3


@dataclass(frozen=True)
class MotionBlur(Blur):
    """Every length from 0 to `max_amount` pixels, at every angle in `angles`."""

    amount_name = "length"
    max_amount: float
    angles: tuple[float, float] = ALL_ANGLES

    @property
    @override
    def kernel_shape(self) -> tuple[int, int]:
        side = 2 * math.ceil(self.max_amount / 2) + 1
        return side, side

    @override
    def format_spec(self, max_amount: float) -> str:
        angles = "-".join(map(format_decimal, dict.fromkeys(self.angles)))
        return f"motion:length={format_decimal(max_amount)}" + ("" if self.angles == ALL_ANGLES else f",angle={angles}")

    @override
    def build_kernels(self, amounts: FloatArray, angles: FloatArray) -> FloatArray:
        path_ends = amounts[:, None] / 2 * np.stack([sindg(angles), cosdg(angles)], axis=1)
        chunks = np.split(path_ends, range(_CHUNK_SIZE, len(path_ends), _CHUNK_SIZE))
        return np.concatenate([_integrate_paths(chunk, self.kernel_shape[0] // 2) for chunk in chunks])

    @override
    def compute_enclosure(self, blur_range: BlurRange) -> RangeEnclosure:
        (min_length, max_length), (start, stop) = blur_range.amounts, blur_range.angles or self.angles
        axis_angles = _list_axis_angles(start, stop)  # K has a kink at each, so they must be samples
        angles = np.unique([*np.linspace(start, stop, _INTERVAL_COUNT + 1), *axis_angles])
        lengths = np.unique(np.linspace(min_length, max_length, _INTERVAL_COUNT + 1))
        samples = self.build_kernels(*(grid.ravel() for grid in np.meshgrid(lengths, angles)))

        radius, radius_step = max_length / 2, (max_length - min_length) / 2 / _INTERVAL_COUNT
        angle_step = math.radians(stop - start) / _INTERVAL_COUNT
        angular_curvature = _CURVATURE_BOUND * radius**2 + _SLOPE_BOUND * radius
        error_bound = (_CURVATURE_BOUND * radius_step**2 + angular_curvature * angle_step**2) / 8

        side = self.kernel_shape[0]
        support = np.any([_compute_support(*ends, radius, side) for ends in pairwise([start, *axis_angles, stop])], 0)
        orbit_labels = np.abs(np.arange(side * side) - side * side // 2).reshape(side, side)  # K[i, j] = K[-i, -j]
        return RangeEnclosure(samples, build_orbit_directions(orbit_labels, support), error_bound)

    @override
    def compute_size(self, blur_range: BlurRange) -> float:
        return max(self._compute_side_lengths(blur_range))

    @override
    def split_range(self, blur_range: BlurRange) -> tuple[BlurRange, BlurRange]:
        radial_length, arc_length = self._compute_side_lengths(blur_range)
        if radial_length >= arc_length:
            middle = sum(blur_range.amounts) / 2
            return blur_range.split_amounts(middle, middle)
        start, stop = blur_range.angles or self.angles
        middle = (start + stop) / 2
        middle = min(_list_axis_angles(start, stop), key=lambda angle: abs(angle - middle), default=middle)
        return (
            blur_range.model_copy(update={"angles": (start, middle)}),
            blur_range.model_copy(update={"angles": (middle, stop)}),
        )

    def _compute_side_lengths(self, blur_range: BlurRange) -> tuple[float, float]:
        """Return the distances in pixels that the path's end moves over the lengths and over the angles of a range."""
        (min_length, max_length), (start, stop) = blur_range.amounts, blur_range.angles or self.angles
        return (max_length - min_length) / 2, max_length / 2 * math.radians(stop - start)


def _list_axis_angles(start: float, stop: float) -> list[float]:
    """Return the multiples of 90 that are strictly between `start` and `stop`."""
    return [90.0 * index for index in range(math.floor(start / 90) + 1, math.ceil(stop / 90))]


def _integrate_paths(path_ends: FloatArray, kernel_radius: int) -> FloatArray:
    """Return the kernel of the path from -v to v for each v in `path_ends`, shape [n, 2], as rows and columns.

    The integrand is quadratic between crossings of the pixel grid, so two Gauss nodes in each piece are exact.
    """
    path_count, offsets = len(path_ends), np.arange(-kernel_radius, kernel_radius + 1)
    grid_lines = np.arange(1, kernel_radius)
    # The intermediate arrays have names because mypy takes exponential time on nested NumPy expressions.
    extents = np.abs(path_ends)[:, :, None]
    crossings = grid_lines / np.maximum(extents, grid_lines)
    endpoints = np.tile([0.0, 1.0], (path_count, 1))
    breakpoints = np.hstack([crossings.reshape(path_count, -1), endpoints])
    breakpoints.sort()
    piece_lengths = np.diff(breakpoints)
    node_offsets = piece_lengths[:, :, None] * _GAUSS_NODES
    nodes = (breakpoints[:, :-1, None] + node_offsets).reshape(path_count, -1)
    positions = nodes * path_ends.T[:, :, None]
    distances = np.abs(offsets - positions[..., None])
    row_tents, column_tents = np.maximum(0, 1 - distances)
    weights = np.repeat(piece_lengths / 4, 2, axis=1)[:, :, None]
    half_kernels = (row_tents * weights).mT @ column_tents
    return np.asarray(half_kernels + half_kernels[:, ::-1, ::-1])


def _compute_support(start: float, stop: float, radius: float, side: int) -> NDArray[np.bool]:
    """Return a `side` x `side` mask of all entries that can be nonzero for angles from `start` to `stop`.

    The angles must lie in one quadrant. Entry (i, j) is nonzero only if a path of half-length `radius` enters the open
    square of side 2 around it, and each condition below is necessary for that.
    """
    half_turns = 180 * math.floor((start + stop) / 360)
    start, stop = start - half_turns, stop - half_turns
    if start + stop > 180:
        return _compute_support(180 - stop, 180 - start, radius, side)[:, ::-1]
    row, column = np.indices((side, side)) - side // 2
    nearest_row, nearest_column = np.maximum(row - 1, 0), np.maximum(column - 1, 0)
    min_angle, max_angle = np.arctan2(row - 1, column + 1), np.arctan2(row + 1, column - 1)
    support = np.minimum(row, column) >= 0
    support &= np.hypot(nearest_row, nearest_column) < radius
    support &= row - 1 < radius * sindg(stop)
    support &= column - 1 < radius * cosdg(start)
    support &= np.degrees(min_angle) <= stop
    support &= np.degrees(max_angle) >= start
    return np.asarray(support | support[::-1, ::-1])
