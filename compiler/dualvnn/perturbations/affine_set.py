"""The intermediate representation of a perturbation set: L(z, r) = X + z W + r, optionally clipped."""

from dataclasses import dataclass

import numpy as np

from dualvnn.arrays import FloatArray


@dataclass(frozen=True, eq=False)
class AffineSet:
    """The inputs L(z, r) for q generator variables z and d noise variables r, each within its bounds.

    Every array is in the network's input units and flat order.
    """

    clean_input: FloatArray  # X: [d], float32
    generators: FloatArray  # W: [q, d]
    bounds: FloatArray  # bounds of z: [2, q], lower then upper
    noise_bounds: FloatArray | None  # bounds of r: [2, d]
    clip_bounds: FloatArray | None = None  # the range to which L is clipped: [2, d]

    def __post_init__(self) -> None:
        q, d = self.generators.shape
        assert self.clean_input.shape == (d,) and self.clean_input.dtype == np.float32
        assert self.bounds.shape == (2, q) and (self.bounds[0] <= self.bounds[1]).all()
        if self.noise_bounds is None:
            assert q > 0
        else:
            assert self.noise_bounds.shape == (2, d) and (self.noise_bounds[0] <= self.noise_bounds[1]).all()
        if self.clip_bounds is not None:
            assert q > 0 and self.clip_bounds.shape == (2, d) and (self.clip_bounds[0] < self.clip_bounds[1]).all()

    def compute_center(self) -> FloatArray:
        """Return L at the center of `bounds` and with zero noise, shape [d]."""
        center = np.asarray(self.clean_input + self.bounds.mean(axis=0) @ self.generators)
        return center if self.clip_bounds is None else center.clip(*self.clip_bounds)
