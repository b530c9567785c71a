"""The oriented box of a tile: K(z) = Id + sum_k z_k B_k, where B are the principal directions of its kernels.

The B_k are a basis of a subspace that contains K - Id for every kernel K of the tile, so z_k = <U_k, K - Id> for the
dual basis U. The image affects only the choice of basis, and therefore tightness, never containment.
"""

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.options import Padding
from dualvnn.perturbations.blurs.blur_sets import BlurSet
from dualvnn.perturbations.blurs.tiles import Tile
from dualvnn.perturbations.kernel_boxes import NO_KERNEL, KernelBox
from dualvnn.perturbations.kernels import build_identity_kernel
from dualvnn.perturbations.lowering import convolve_image

_RANK_TOLERANCE = 1e-12  # relative to the largest singular value
_METRIC_FLOOR = 1e-3  # relative to the largest eigenvalue; bounds the basis's condition number on a flat image
_ROUNDING_MARGIN = 1e-12  # covers float64 error in the samples and the change of basis, per unit of |U_k| |K - Id|


def build_tile_box(
    blur_set: BlurSet, tile: Tile, image: FloatArray | None = None, padding: Padding = "edge"
) -> KernelBox:
    """Return a box that contains every kernel of `tile`, or NO_KERNEL if its only kernel is the identity.

    Distances between kernels are measured on `image` [C, H, W], blurred with `padding`, or on the entries if it is
    None. Variables are in descending order of variance. The box need not contain z = 0.
    """
    enclosures = [blur_set.parts[blur_range.part].compute_enclosure(blur_range) for blur_range in tile]
    shape: tuple[int, ...] = tuple(max(enclosure.samples.shape[axis] for enclosure in enclosures) for axis in (1, 2))
    directions = np.vstack([_pad_kernels(enclosure.directions, shape) for enclosure in enclosures])
    support = directions.any(axis=0)
    if not support.any():
        return NO_KERNEL
    _, singular_values, subspace = np.linalg.svd(directions[:, support], full_matrices=False)
    subspace = subspace[singular_values > _RANK_TOLERANCE * singular_values[0]]

    def to_kernels(rows: FloatArray) -> FloatArray:
        kernels = np.zeros((len(rows), *shape))
        kernels[:, support] = rows
        return kernels

    differences = [
        np.subtract(_pad_kernels(enclosure.samples, shape), build_identity_kernel(shape))[:, support]
        for enclosure in enclosures
    ]
    responses = subspace if image is None else convolve_image(image, to_kernels(subspace), padding)
    basis = _compute_principal_directions(np.concatenate(differences) @ subspace.T, responses) @ subspace
    basis /= np.take_along_axis(basis, np.abs(basis).argmax(axis=1, keepdims=True), axis=1)
    dual_basis = np.linalg.pinv(basis).T

    lower_bounds, upper_bounds = [], []
    for enclosure, difference in zip(enclosures, differences, strict=True):
        coordinates = difference @ dual_basis.T
        # The error e sums to 0, so |<U_k, e>| is at most half the range of U_k's entries times the sum of |e|.
        widening = enclosure.error_bound * np.ptp(dual_basis, axis=1) / 2
        widening += _ROUNDING_MARGIN * np.abs(dual_basis).sum(axis=1) * max(1, np.abs(difference).max())
        lower_bounds.append(coordinates.min(axis=0) - widening)
        upper_bounds.append(coordinates.max(axis=0) + widening)
    return KernelBox(to_kernels(basis), np.min(lower_bounds, axis=0), np.max(upper_bounds, axis=0))


def _pad_kernels(kernels: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    """Return `kernels` [n, height, width], centered and zero-padded to [n, *`shape`]."""
    return np.pad(kernels, [(0, 0), *((width, width) for width in np.subtract(shape, kernels.shape[1:]) // 2)])


def _compute_principal_directions(coordinates: FloatArray, responses: FloatArray) -> FloatArray:
    """Return the principal directions of the points `coordinates` [n, q] as rows, shape [q, q].

    The length of a vector x is the Euclidean norm of sum_k x_k `responses`[k].
    """
    flat_responses = responses.reshape(len(responses), -1)
    eigenvalues, eigenvectors = np.linalg.eigh(flat_responses @ flat_responses.T)
    relative_eigenvalues = eigenvalues / (float(eigenvalues[-1]) or 1)
    scales = np.sqrt(relative_eigenvalues.clip(_METRIC_FLOOR))
    whitened = (coordinates - coordinates.mean(axis=0)) @ (eigenvectors * scales)
    # An SVD of the triangular factor resolves small directions, which a covariance matrix would lose to rounding.
    rotation = np.linalg.svd(np.linalg.qr(whitened, mode="r"))[2]
    return np.asarray(rotation @ (eigenvectors / scales).T)
