"""Kernel boxes: the sets K(z) = Id + sum_i z_i B_i, with each variable z_i in an interval.

In the universal family, B_i is the unit matrix U_ij of one kernel entry. In the restricted family, B_i is K_i - Id for
a named kernel K_i.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.hashing import compute_digest
from dualvnn.perturbations.kernels import build_identity_kernel


@dataclass(frozen=True, eq=False)
class KernelBox:
    """The basis matrices B_i and the bounds of their coefficients z_i. Its length is the number of variables."""

    basis: FloatArray  # [variables, height, width]
    lower: FloatArray  # [variables]
    upper: FloatArray  # [variables]

    def __post_init__(self) -> None:
        assert self.basis.ndim == 3 and self.basis.shape[1] % 2 == self.basis.shape[2] % 2 == 1
        assert self.lower.shape == self.upper.shape == (len(self.basis),)
        assert (self.lower <= self.upper).all()

    def __len__(self) -> int:
        return len(self.basis)

    @cached_property
    def basis_id(self) -> str:
        """The SHA-256 digest of `basis`."""
        return compute_digest(self.basis)

    @cached_property
    def id(self) -> str:
        """A 16-digit digest of the basis and the bounds, used as the box's key in the manifest."""
        return compute_digest(self.basis_id, self.lower, self.upper)[:16]

    @property
    def contains_identity(self) -> bool:
        """Whether z = 0, the identity kernel, is within the bounds."""
        return bool(((self.lower <= 0) & (self.upper >= 0)).all())

    @cached_property
    def sum_range(self) -> tuple[float, float]:
        """The minimum and maximum sum of the entries of a kernel in the box."""
        sum_bounds = np.stack([self.lower, self.upper]) * self.basis.sum(axis=(1, 2))
        return 1 + float(sum_bounds.min(axis=0).sum()), 1 + float(sum_bounds.max(axis=0).sum())


NO_KERNEL = KernelBox(np.zeros((0, 1, 1)), np.zeros(0), np.zeros(0))


def stack_kernels(kernels: list[FloatArray]) -> FloatArray:
    """Return the distinct `kernels`, centered and zero-padded to a common shape [n, height, width]."""
    common_shape = np.max([kernel.shape for kernel in kernels], axis=0)
    padded_kernels = (
        np.pad(kernel, [(width, width) for width in (common_shape - kernel.shape) // 2]) for kernel in kernels
    )
    return np.stack(list({kernel.tobytes(): kernel for kernel in padded_kernels}.values()))


def build_restricted_box(kernels: FloatArray, strength: float) -> KernelBox:
    """Return a box with one variable in [0, `strength`] for each of `kernels` that is not the identity.

    `kernels` has shape [n, height, width]. The box has no variables if `strength` is 0.
    """
    basis = _subtract_identity(kernels)
    basis = basis[basis.any(axis=(1, 2)) & (strength > 0)]
    return KernelBox(basis, np.zeros(len(basis)), np.full(len(basis), strength))


def build_universal_box(lower: FloatArray, upper: FloatArray, *, keep_brightness: bool) -> KernelBox:
    """Return a box with one variable for each entry where `lower` or `upper` is nonzero, in row-major order.

    With `keep_brightness`, the center entry has no variable and offsets the others, so every kernel sums to 1.
    """
    identity = build_identity_kernel(lower.shape)
    free_mask = (lower != 0) | (upper != 0)
    if keep_brightness:
        free_mask &= identity == 0
    rows, columns = np.nonzero(free_mask)
    basis = np.zeros((len(rows), *lower.shape))
    basis[np.arange(len(rows)), rows, columns] = 1
    return KernelBox(basis - identity * keep_brightness, lower[free_mask] + 0.0, upper[free_mask] + 0.0)


def compute_cover_bounds(kernels: FloatArray, strength: float) -> tuple[FloatArray, FloatArray]:
    """Return the tightest entrywise bounds that contain 0 and `strength` * (K - Id) for every K in `kernels`."""
    differences = strength * _subtract_identity(kernels)
    return differences.min(axis=0, initial=0), differences.max(axis=0, initial=0)


def compute_paper_bounds(motion_kernels: FloatArray, strength: float) -> tuple[FloatArray, FloatArray]:
    """Return the bounds of the paper's Eq. 6 for `motion_kernels`, shape [n, k, k].

    They are [0, `strength` / k] for every entry that is nonzero in some kernel, including the center.
    """
    return np.zeros(motion_kernels.shape[1:]), strength * motion_kernels.max(axis=0)


def compute_radius_bounds(kernel: FloatArray, strength: float, radius: float) -> tuple[FloatArray, FloatArray]:
    """Return the entrywise bounds `strength` * (`kernel` - Id) minus and plus `radius`."""
    center = strength * _subtract_identity(kernel)
    return center - radius, center + radius


def _subtract_identity(kernels: FloatArray) -> FloatArray:
    return np.asarray(kernels - build_identity_kernel(kernels.shape[-2:]))
