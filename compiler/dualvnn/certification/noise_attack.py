"""Projected gradient ascent on the noise, at fixed kernels. It requires the `attack` extra."""

import torch

from dualvnn.arrays import FloatArray
from dualvnn.falsification.attack import limit_torch_resources
from dualvnn.graphs.torch_conversion import TorchNetwork

_STEP_SIZES = (1, 1, 0.7, 0.5, 0.35, 0.25, 0.2, 0.15, 0.1, 0)  # in units of the noise radius


def maximise_noise_margin(network: TorchNetwork, label: int, radius: FloatArray, inputs: FloatArray) -> FloatArray:
    """Return, for each of the flat `inputs` [n, d], the noise within `radius` [d] with the largest margin found."""
    with limit_torch_resources():
        centers, radii = (torch.tensor(array, dtype=torch.float32, device=network.device) for array in (inputs, radius))
        positions = best_positions = torch.zeros_like(centers)  # in [-1, 1]
        best_margins = centers.new_full((len(centers),), -torch.inf)
        for step_size in _STEP_SIZES:
            noisy_inputs = (centers + positions * radii).requires_grad_()
            logits = network(noisy_inputs)
            margins = torch.cat([logits[:, :label], logits[:, label + 1 :]], dim=1).amax(dim=1) - logits[:, label]
            best_positions = positions.where((margins > best_margins)[:, None], best_positions)
            best_margins = best_margins.fmax(margins.detach())
            if step_size:
                (gradient,) = torch.autograd.grad(margins.sum(), noisy_inputs)
                positions = (positions + step_size * gradient.nan_to_num().sign()).clamp(-1, 1)
        noise: FloatArray = best_positions.numpy(force=True) * radius
    return noise
