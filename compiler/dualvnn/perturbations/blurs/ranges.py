"""Parameter ranges of a blur, and the interface that every kind of blur implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from dualvnn.arrays import FloatArray

MIN_SPLIT_SIZE = 1e-6  # the kernels of a smaller range differ by little more than float32 rounding


class BlurRange(BaseModel):
    """A closed range of the parameters of one part of a blur set."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False, extra="forbid")

    part: int = 0  # the index of the blur in its union
    amounts: tuple[float, float]  # the first and last length, sigma, radius or kernel index
    angles: tuple[float, float] | None = None  # the first and last angle in degrees; None except for motion

    def split_amounts(self, lower_stop: float, upper_start: float) -> tuple[BlurRange, BlurRange]:
        """Return the range whose amounts end at `lower_stop`, and the one whose amounts start at `upper_start`."""
        return (
            BlurRange(part=self.part, amounts=(self.amounts[0], lower_stop), angles=self.angles),
            BlurRange(part=self.part, amounts=(upper_start, self.amounts[1]), angles=self.angles),
        )


@dataclass(frozen=True, eq=False)
class RangeEnclosure:
    """Samples of a range, and what is proved about every kernel K of that range, sampled or not.

    K - Id is a linear combination of `directions`. K is also a convex combination of `samples` plus a matrix e whose
    entries sum to 0 and whose absolute values sum to at most `error_bound`.
    """

    samples: FloatArray  # [n, height, width]
    directions: FloatArray  # [m, height, width]
    error_bound: float


class Blur(ABC):
    """A family of kernels, indexed by an amount from 0 to `max_amount` and, for motion, by an angle."""

    amount_name: ClassVar[str]  # "length", "sigma", "radius" or "kernel"
    is_finite: ClassVar[bool] = False  # whether amounts are integer indexes
    max_amount: float
    angles: tuple[float, float] | None = None

    @property
    @abstractmethod
    def kernel_shape(self) -> tuple[int, int]:
        """The odd height and width of every kernel."""

    @abstractmethod
    def format_spec(self, max_amount: float) -> str:
        """Return the `--blur` text of this blur with the amounts from 0 to `max_amount`."""

    @abstractmethod
    def build_kernels(self, amounts: FloatArray, angles: FloatArray) -> FloatArray:
        """Return the kernels, shape [n, height, width], for `amounts` and `angles`, each of shape [n].

        Only motion blur reads `angles`, which are in degrees.
        """

    @abstractmethod
    def compute_enclosure(self, blur_range: BlurRange) -> RangeEnclosure:
        """Sample `blur_range`, and bound the distance of its other kernels from the samples' convex hull."""

    @abstractmethod
    def compute_size(self, blur_range: BlurRange) -> float:
        """Estimate how much the kernels of `blur_range` differ, as a sum of absolute differences of entries."""

    @abstractmethod
    def split_range(self, blur_range: BlurRange) -> tuple[BlurRange, BlurRange]:
        """Return two ranges whose union is `blur_range`, the weaker first. Its size must exceed MIN_SPLIT_SIZE."""

    def __str__(self) -> str:
        return self.format_spec(self.max_amount)

    def build_kernel(self, amount: float, angle: float | None = None) -> FloatArray:
        """Return the kernel for one `amount` and `angle`, shape [height, width]."""
        return np.asarray(self.build_kernels(np.array([float(amount)]), np.array([angle or 0.0]))[0])


def format_decimal(value: float) -> str:
    """Return the shortest decimal without an exponent that parses back to `value`."""
    return np.format_float_positional(float(value) + 0.0, trim="-")


def build_orbit_directions(orbit_labels: NDArray[np.integer], support: NDArray[np.bool]) -> FloatArray:
    """Return matrices that span K - Id for every K that sums to 1, is 0 outside `support` and is constant on orbits.

    Entries with equal `orbit_labels` form an orbit. The center entry must be an orbit by itself.
    """
    center = orbit_labels.shape[0] // 2, orbit_labels.shape[1] // 2
    labels = np.setdiff1d(orbit_labels[support], orbit_labels[center])
    directions: FloatArray = (orbit_labels == labels[:, None, None]).astype(float)
    directions[:, *center] = -directions.sum(axis=(1, 2))
    return directions
