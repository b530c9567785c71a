"""Fit a distribution-free tolerance region: a kernel box and a noise radius that cover a fraction of new pairs.

The shape split determines the box's centre and relative widths. Each of the n pairs in the calibration split has a
noise radius and a score, which is the smallest scale at which the box contains its kernel. The radius is cut at its
a-th largest value. Among the pairs below that cut, the score is cut at its b-th largest value. For independent,
identically distributed pairs, the fraction of new pairs that pass both cuts is at least Beta(n + 1 - m, m), with m = a
+ b (Tukey's statistically equivalent blocks).
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from dualvnn.arrays import FloatArray
from dualvnn.fitting.estimation import DECIMALS

CONFIDENCE = 0.9
MIN_PAIRS_TO_SPLIT = 10
_MIN_CUT_COUNT = 2  # one for the radius and one for the score


@dataclass(frozen=True, eq=False)
class ToleranceRegion:
    """Bounds on z = K - Id, each of shape [k, k], and a noise radius as a fraction of the pixel range."""

    lower: FloatArray  # of z = K - Id
    upper: FloatArray
    noise: float

    def contains_pairs(self, kernel_deltas: FloatArray, radii: FloatArray) -> NDArray[np.bool_]:
        """Return a mask, shape [N], of the pairs whose `kernel_deltas` [N, k, k] and `radii` [N] lie in the region."""
        return np.asarray(
            ((self.lower <= kernel_deltas) & (kernel_deltas <= self.upper)).all(axis=(1, 2)) & (radii <= self.noise)
        )


def split_pair_indices(pair_count: int) -> tuple[slice, slice, slice]:
    """Return the shape, calibration and held-out slices of `pair_count` shuffled pairs, in the ratio 1:3:1.

    Below `MIN_PAIRS_TO_SPLIT`, every pair is in the shape slice.
    """
    if pair_count < MIN_PAIRS_TO_SPLIT:
        return slice(0, pair_count), slice(pair_count, pair_count), slice(pair_count, pair_count)
    shape_end, calibration_end = pair_count // 5, pair_count // 5 + _count_calibration_pairs(pair_count)
    return slice(0, shape_end), slice(shape_end, calibration_end), slice(calibration_end, pair_count)


def compute_required_pair_count(coverage: float) -> int:
    """Return the minimum number of pairs that guarantees the fraction `coverage` with probability `CONFIDENCE`."""
    return bisect_left(
        range(1 << 62),
        coverage,
        MIN_PAIRS_TO_SPLIT,
        key=lambda pair_count: _compute_guaranteed_coverage(_count_calibration_pairs(pair_count), _MIN_CUT_COUNT),
    )


def fit_tolerance_region(
    kernel_deltas: FloatArray, radii: FloatArray, coverage: float
) -> tuple[ToleranceRegion, float | None]:
    """Return a region fitted for `coverage`, and the coverage that it guarantees with probability `CONFIDENCE`.

    `kernel_deltas` has shape [N, k, k] and `radii` shape [N]. The held-out pairs are not used. If N is below
    `MIN_PAIRS_TO_SPLIT`, the guaranteed coverage is None.
    """
    shape_split, calibration_split, held_out_split = split_pair_indices(len(radii))
    fitted_split = slice(held_out_split.start)
    bounding_region = ToleranceRegion(
        kernel_deltas[fitted_split].min(axis=0),
        kernel_deltas[fitted_split].max(axis=0),
        float(radii[fitted_split].max()),
    )
    n = len(radii[calibration_split])
    if not n:
        return bounding_region, None
    cut_count = max(
        _MIN_CUT_COUNT, int((betaincinv(n - np.arange(n), 1 + np.arange(n), 1 - CONFIDENCE) >= coverage).sum())
    )
    region = _calibrate_region(
        kernel_deltas[shape_split], kernel_deltas[calibration_split], radii[calibration_split], cut_count, coverage
    )
    guaranteed_coverage = _compute_guaranteed_coverage(n, cut_count)
    if guaranteed_coverage < coverage:  # too few pairs: cover every pair that is not held out
        region = ToleranceRegion(
            np.minimum(region.lower, bounding_region.lower),
            np.maximum(region.upper, bounding_region.upper),
            bounding_region.noise,
        )
    return region, guaranteed_coverage


def _count_calibration_pairs(pair_count: int) -> int:
    return pair_count - 2 * pair_count // 5


def _compute_guaranteed_coverage(n: int, cut_count: int) -> float:
    """Return the 1 - `CONFIDENCE` quantile of Beta(n + 1 - cut_count, cut_count), for `n` calibration pairs."""
    return float(betaincinv(n + 1 - cut_count, cut_count, 1 - CONFIDENCE))


def _calibrate_region(
    shape_deltas: FloatArray, kernel_deltas: FloatArray, radii: FloatArray, cut_count: int, coverage: float
) -> ToleranceRegion:
    """Return the region shaped by `shape_deltas` and scaled to order statistics of `kernel_deltas` and `radii`.

    `cut_count` is divided equally between the noise radius and the score. The bounds are rounded outward to `DECIMALS`
    decimal places.
    """
    lower_quantile, centre, upper_quantile = np.quantile(
        shape_deltas, [(1 - coverage) / 2, 0.5, (1 + coverage) / 2], axis=0
    )
    # Add the mean spread to each entry's spread. Otherwise an entry that is 0 in most kernels would force a very
    # large scale on every entry.
    lower_spread, upper_spread = (
        spread + spread.mean() + 10.0**-DECIMALS for spread in (centre - lower_quantile, upper_quantile - centre)
    )
    scores = np.maximum((centre - kernel_deltas) / lower_spread, (kernel_deltas - centre) / upper_spread).max(
        axis=(1, 2)
    )
    descending_radius_order, a = np.argsort(-radii, kind="stable"), cut_count // 2
    scale = np.sort(scores[descending_radius_order[a:]])[a - cut_count]
    rounding_factor = 10.0**DECIMALS
    lower, upper = (
        np.floor((centre - scale * lower_spread) * rounding_factor) / rounding_factor,
        np.ceil((centre + scale * upper_spread) * rounding_factor) / rounding_factor,
    )
    return ToleranceRegion(lower, upper, float(radii[descending_radius_order[a - 1]]))
