"""A finite set of kernels from an .npy file. A kernel's amount is its index in the file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import override

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.files.numpy_files import load_array
from dualvnn.hashing import compute_digest
from dualvnn.options import MAX_KERNEL_SIZE, MAX_MAGNITUDE
from dualvnn.perturbations.blurs.ranges import Blur, BlurRange, RangeEnclosure
from dualvnn.perturbations.kernels import build_identity_kernel

MAX_KERNEL_COUNT = 10_000


@dataclass(frozen=True)
class KernelStack(Blur):
    """Exactly the matrices of `kernels`. Two stacks are equal if their names and contents are."""

    amount_name = "kernel"
    is_finite = True
    name: str
    kernels: FloatArray = field(compare=False, repr=False)  # [n, height, width]
    digest: str = field(init=False)
    max_amount: float = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", compute_digest(self.kernels))
        object.__setattr__(self, "max_amount", len(self.kernels) - 1.0)

    @property
    @override
    def kernel_shape(self) -> tuple[int, int]:
        return self.kernels.shape[1], self.kernels.shape[2]

    @override
    def format_spec(self, max_amount: float) -> str:
        return self.name if max_amount == self.max_amount else f"{self.name}[:{max_amount + 1:.0f}]"

    @override
    def build_kernels(self, amounts: FloatArray, angles: FloatArray) -> FloatArray:
        return np.asarray(self.kernels[amounts.astype(int)])

    @override
    def compute_enclosure(self, blur_range: BlurRange) -> RangeEnclosure:
        kernels = self._get_kernels(blur_range)
        return RangeEnclosure(kernels, kernels - build_identity_kernel(self.kernel_shape), 0.0)

    @override
    def compute_size(self, blur_range: BlurRange) -> float:
        return float(np.ptp(self._get_kernels(blur_range), axis=0).sum())

    @override
    def split_range(self, blur_range: BlurRange) -> tuple[BlurRange, BlurRange]:
        middle = sum(blur_range.amounts) // 2
        return blur_range.split_amounts(middle, middle + 1)

    def _get_kernels(self, blur_range: BlurRange) -> FloatArray:
        return self.kernels[int(blur_range.amounts[0]) : int(blur_range.amounts[1]) + 1]


def read_kernel_stack(path: Path) -> KernelStack:
    """Return the kernels in the .npy file `path`. Raise InputError unless it is a valid [n, height, width] array."""
    array = load_array(path, "kernel file")
    if array.ndim != 3 or any(side % 2 == 0 or side > MAX_KERNEL_SIZE for side in array.shape[1:]):
        raise InputError(
            f"the kernel file {path} has shape {list(array.shape)}. Give a stack of shape [n, height, width], whose "
            f"height and width are odd and at most {MAX_KERNEL_SIZE}. For one kernel, save kernel[None]."
        )
    if len(array) > MAX_KERNEL_COUNT:
        raise InputError(
            f"the kernel file {path} has {len(array):,} kernels, more than the limit of {MAX_KERNEL_COUNT:,}. "
            "Save a subset of them."
        )
    kernels = np.array(array, dtype=float, order="C")
    if not (np.abs(kernels) <= MAX_MAGNITUDE).all():
        raise InputError(f"the kernel file {path} must contain only finite real numbers, up to {MAX_MAGNITUDE:g}.")
    return KernelStack(path.name, kernels)
