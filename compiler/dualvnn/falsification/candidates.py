"""Candidate counterexamples in an instance's box, which are replayed before or after a verifier runs."""

from collections.abc import Iterator

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.manifest import InstanceRecord, KernelBoxRecord
from dualvnn.perturbations.configs import PerturbationConfig
from dualvnn.perturbations.kernel_boxes import KernelBox, stack_kernels
from dualvnn.perturbations.kernel_files import is_kernel_file, split_kernels
from dualvnn.perturbations.kernels import build_identity_kernel, parse_kernels
from dualvnn.reference.blurs import locate_kernels, parse_reference_blur, sample_real_blurs

_KERNEL_TOLERANCE = 2e-4  # relative to the strength; --keep-brightness accepts kernel sums within 1e-4 of 1
_MAX_COORDINATES = 32
_EXTRAPOLATION_FACTORS = (1.001, 1.01, 1.1, 2)


def list_named_kernels(config: PerturbationConfig, image_seed: str) -> Iterator[tuple[str, FloatArray]]:
    """Yield the name and the matrix K - Id of each named kernel K, with one for each line of a motion range."""
    return _list_kernel_differences(config, config.get_kernel_box(image_seed), image_seed)


def generate_named_blur_inputs(
    config: PerturbationConfig, image_seed: str, input_count: int
) -> Iterator[tuple[str, FloatArray]]:
    """Yield the name and the noise-free input, shape [`input_count`], of each named blur in the set of `config`.

    The blur of a named kernel K at strength t is Id + t (K - Id). `image_seed` seeds any random kernels.
    """
    return _locate_named_blurs(config, config.get_kernel_box(image_seed), image_seed, input_count)


def generate_recorded_blur_inputs(
    instance: InstanceRecord, kernel_box: KernelBoxRecord, input_count: int
) -> Iterator[FloatArray]:
    """Yield the noise-free input, shape [`input_count`], of each named blur that a manifest's `instance` determines.

    The manifest stores neither the path of a kernel file nor the seed of a random kernel, so those are omitted. The
    named blurs of a tile are samples of its real blurs.
    """
    if instance.tile:
        ranges = [tile_range for tile_range in instance.tile.ranges if not tile_range.kernels]
        if blurs := [blur.kernel for r in ranges for blur in sample_real_blurs(parse_reference_blur(r, None), r)]:
            box = kernel_box.to_kernel_box()
            variables, _ = locate_kernels(blurs, kernel_box, np.stack([box.lower, box.upper]))
            yield from np.pad(variables, [(0, 0), (0, input_count - len(box))])
        return
    parts = [part for part in split_kernels(instance.perturbation.kernel or "none") if not is_kernel_file(part)]
    kernels = tuple(kernel for part in parts for kernel in parse_kernels(part) if kernel.kind != "random")
    config = PerturbationConfig(instance.perturbation, kernels)
    for _, point in _locate_named_blurs(config, kernel_box.to_kernel_box(), "", input_count):
        yield instance.scale * point


def _list_kernel_differences(
    config: PerturbationConfig, box: KernelBox, image_seed: str
) -> Iterator[tuple[str, FloatArray]]:
    identity = build_identity_kernel(box.basis.shape[1:])
    size = config.perturbation.kernel_size or 1
    for named_kernel in (single_kernel for part in config.kernels for single_kernel in part.split_range(size)):
        for kernel in named_kernel.build_matrices(size, image_seed):
            yield str(named_kernel), stack_kernels([identity, kernel])[-1] - identity


def _locate_named_blurs(
    config: PerturbationConfig, box: KernelBox, image_seed: str, input_count: int
) -> Iterator[tuple[str, FloatArray]]:
    """Yield the name and the flat input of each named blur of `config` that lies in `box`."""
    strength = config.perturbation.strength or 0
    for name, difference in _list_kernel_differences(config, box, image_seed):
        if config.perturbation.family == "restricted":
            z = np.zeros(len(box))
            z[abs(box.basis - difference).max(axis=(1, 2)).argmin()] = strength
        else:
            z = strength * np.tensordot(box.basis > 0, difference)
        z = z.clip(box.lower, box.upper)
        if abs(np.tensordot(z, box.basis, 1) - strength * difference).max() <= _KERNEL_TOLERANCE * strength:
            yield name, np.pad(z, (0, input_count - len(z)))


def extrapolate_witness(witness: FloatArray, clean_input: FloatArray, box: FloatArray) -> Iterator[FloatArray]:
    """Yield points beyond `witness` on the line from `clean_input`, clipped to `box`, shape [2, inputs].

    Solvers often return a witness on the decision boundary, and a slightly larger perturbation often crosses it.
    """
    return ((clean_input + factor * (witness - clean_input)).clip(*box) for factor in _EXTRAPOLATION_FACTORS)


def set_coordinates_to_bounds(witness: FloatArray, box: FloatArray) -> Iterator[FloatArray]:
    """Yield copies of `witness`, clipped to `box`, with one free variable set to its lower or upper bound.

    This breaks a tie in which the variables have opposing effects on the margin. Only the first _MAX_COORDINATES free
    variables are tried.
    """
    for index in np.flatnonzero(box[0] < box[1])[:_MAX_COORDINATES]:
        yield from (np.where(np.arange(len(witness)) == index, bound, witness.clip(*box)) for bound in box)
