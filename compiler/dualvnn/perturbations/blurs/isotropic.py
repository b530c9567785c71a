"""Gaussian and defocus blur, which have one parameter and no angle. docs/maths.md derives the error bounds."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import override

import numpy as np
from numpy.typing import NDArray

from dualvnn.arrays import FloatArray
from dualvnn.perturbations.blurs.ranges import Blur, BlurRange, RangeEnclosure, build_orbit_directions, format_decimal

_INTERVAL_COUNT = 1024  # between samples
_PATH_INTERVAL_COUNT = 64  # for measuring and splitting a range


class IsotropicBlur(Blur):
    """A blur whose kernels have the eight symmetries of a square."""

    @abstractmethod
    def _compute_error_bounds(self, amounts: FloatArray) -> FloatArray:
        """Return the `RangeEnclosure.error_bound` of each interval between the ascending `amounts`."""

    @override
    def compute_enclosure(self, blur_range: BlurRange) -> RangeEnclosure:
        amounts = np.linspace(*blur_range.amounts, _INTERVAL_COUNT + 1)
        samples = self.build_kernels(amounts, amounts)
        row, column = self._get_absolute_offsets()
        orbit_labels = np.maximum(row, column) * len(row) + np.minimum(row, column)
        directions = build_orbit_directions(orbit_labels, samples[-1] > 0)  # the support grows with the amount
        return RangeEnclosure(samples, directions, float(self._compute_error_bounds(amounts).max()))

    @override
    def compute_size(self, blur_range: BlurRange) -> float:
        return float(self._compute_path_lengths(blur_range)[1][-1])

    @override
    def split_range(self, blur_range: BlurRange) -> tuple[BlurRange, BlurRange]:
        """Split where the kernel has changed by half: near an amount of 0 it does not change at all."""
        amounts, path_lengths = self._compute_path_lengths(blur_range)
        middle = float(np.interp(path_lengths[-1] / 2, path_lengths, amounts))
        rounded = round(middle, 1 - math.floor(math.log10(amounts[-1] - amounts[0])))
        middle = rounded if amounts[0] < rounded < amounts[-1] else middle
        return blur_range.split_amounts(middle, middle)

    def _compute_path_lengths(self, blur_range: BlurRange) -> tuple[FloatArray, FloatArray]:
        """Return evenly spaced amounts of `blur_range`, and the kernel's cumulative absolute change up to each."""
        amounts = np.linspace(*blur_range.amounts, _PATH_INTERVAL_COUNT + 1)
        steps = np.abs(np.diff(self.build_kernels(amounts, amounts), axis=0)).sum(axis=(1, 2))
        return amounts, np.cumulative_sum(steps, include_initial=True)

    def _get_absolute_offsets(self) -> NDArray[np.integer]:
        """Return |i| and |j| of each kernel entry, shape [2, height, width]."""
        return np.asarray(np.abs(np.indices(self.kernel_shape) - self.kernel_shape[0] // 2))


@dataclass(frozen=True)
class GaussianBlur(IsotropicBlur):
    """K[i, j] is proportional to w^(i^2 + j^2), with w = exp(-1 / (2 sigma^2)), within ceil(3 `max_amount`)."""

    amount_name = "sigma"
    max_amount: float

    @property
    @override
    def kernel_shape(self) -> tuple[int, int]:
        side = 2 * math.ceil(3 * self.max_amount) + 1
        return side, side

    @override
    def format_spec(self, max_amount: float) -> str:
        return f"gaussian:sigma={format_decimal(max_amount)}"

    @override
    def build_kernels(self, amounts: FloatArray, angles: FloatArray) -> FloatArray:
        weights = _compute_gaussian_base(amounts)[:, None, None] ** (self._get_absolute_offsets() ** 2).sum(axis=0)
        return np.asarray(weights / weights.sum(axis=(1, 2), keepdims=True))

    @override
    def _compute_error_bounds(self, amounts: FloatArray) -> FloatArray:
        bases = _compute_gaussian_base(amounts)[:, None]
        exponents, counts = np.unique((self._get_absolute_offsets() ** 2).sum(axis=0), return_counts=True)
        sums = bases**exponents @ counts
        second_derivatives = bases ** np.maximum(exponents - 2, 0) @ (counts * exponents * (exponents - 1))
        return np.asarray(np.diff(bases[:, 0]) ** 2 * second_derivatives[1:] / (4 * sums[:-1]))


def _compute_gaussian_base(sigmas: FloatArray) -> FloatArray:
    return np.asarray(np.exp(-0.5 / np.maximum(sigmas, 0.01) ** 2))  # underflows to 0 below a sigma of 0.025


@dataclass(frozen=True)
class DefocusBlur(IsotropicBlur):
    """K[i, j] is the fraction of the disc's area that lies in pixel (i, j). Up to radius 1/2, K is the identity."""

    amount_name = "radius"
    max_amount: float

    @property
    @override
    def kernel_shape(self) -> tuple[int, int]:
        side = 2 * max(0, math.ceil(self.max_amount - 0.5)) + 1
        return side, side

    @override
    def format_spec(self, max_amount: float) -> str:
        return f"defocus:radius={format_decimal(max_amount)}"

    @override
    def build_kernels(self, amounts: FloatArray, angles: FloatArray) -> FloatArray:
        side, radii = self.kernel_shape[0], np.maximum(amounts, 0.5)[:, None, None]
        edges = np.arange(side + 1) - side / 2
        areas = np.diff(np.diff(_compute_corner_areas(edges, edges[:, None], radii), axis=1), axis=2)
        pixel_distances = np.hypot(*np.maximum(self._get_absolute_offsets() - 0.5, 0))
        areas = np.where(pixel_distances < radii, np.maximum(areas, 0), 0)  # removes rounding error outside the disc
        return np.asarray(areas / areas.sum(axis=(1, 2), keepdims=True))

    @override
    def _compute_error_bounds(self, amounts: FloatArray) -> FloatArray:
        radii, edges = np.maximum(amounts, 0.5), np.arange(self.kernel_shape[0] // 2) + 0.5
        cosines = np.minimum(edges / radii[:, None], 1)
        angle_increments = np.diff(np.arccos(cosines).sum(axis=1))
        squared_radii = radii**2
        area_growth = np.diff(squared_radii) / squared_radii[:-1]
        return np.asarray(2 / math.pi * area_growth * angle_increments)


def _compute_corner_areas(x: FloatArray, y: FloatArray, radii: FloatArray) -> FloatArray:
    """Return the signed area of the disc of each of `radii` within the rectangle from the origin to (`x`, `y`)."""

    def compute_circle_height(position: FloatArray) -> FloatArray:
        return np.asarray(np.sqrt((radii - position) * (radii + position)))

    def integrate_circle(position: FloatArray) -> FloatArray:
        circle_height = compute_circle_height(position)
        return np.asarray((position * circle_height + radii**2 * np.arctan2(position, circle_height)) / 2)

    width, height = abs(x).clip(max=radii), abs(y).clip(max=radii)
    full_height_width: FloatArray = np.minimum(width, compute_circle_height(height))
    areas = full_height_width * height + integrate_circle(width) - integrate_circle(full_height_width)
    return np.asarray(np.sign(x) * np.sign(y) * areas)
