"""A gradient attack that finds the smallest scale with a counterexample. It requires the `attack` extra.

Each row of the batch has its own target class, position u in the unit cube, and scale. Signed gradient steps on u raise
the logit of the target class. The scale decreases while the row is a counterexample and increases otherwise, so it
converges to the decision boundary and one run replaces a bisection.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dualvnn.arrays import FloatArray
from dualvnn.graphs.torch_conversion import load_torch_network
from dualvnn.reference.replay import ROBUST_MARGIN, compute_margin

_MAX_TARGET_CLASSES = 9
_POSITION_STEP_SIZES = (0.5, 0.01)  # the initial and final step size of u
_LOG_SCALE_STEP_SIZES = (0.3, 0.002)  # the initial and final step size of log(scale)
_MOMENTUM = 0.5


@dataclass(frozen=True, eq=False)
class ScalableBounds:
    """Nested input boxes: at scale s, `center + s * slopes`, clipped to `outer_box`."""

    center: FloatArray  # shape [inputs]
    slopes: FloatArray  # shape [2, inputs], for the lower and the upper bounds
    outer_box: FloatArray  # shape [2, inputs], the bounds at `max_scale`
    min_scale: float
    max_scale: float


def run_gradient_attack(
    onnx_path: Path,
    bounds: ScalableBounds,
    label: int,
    rng: np.random.RandomState,
    device: str,
    batch_size: int,
    step_count: int,
    check_cancelled: Callable[[], None] = lambda: None,
) -> tuple[FloatArray, float] | None:
    """Return the flat input that the network misclassifies at the smallest scale found, and that scale, or None.

    `label` is the true class and `rng` samples the starting points. The attack stops early if it succeeds at
    `bounds.min_scale`. The caller confirms the input in onnxruntime. `check_cancelled` is called before each step.
    Raise GraphError if torch cannot run or differentiate the network at `onnx_path`.
    """
    unit_box = (bounds.center + bounds.slopes).clip(*bounds.outer_box)
    network = load_torch_network(onnx_path, np.vstack([bounds.center, unit_box]), device)
    initial_positions = rng.random_sample((batch_size, bounds.center.size))
    center, lower_slopes, upper_slopes, outer_lower, outer_upper, u = (
        torch.tensor(values, dtype=torch.float32, device=network.device)
        for values in (bounds.center, *bounds.slopes, *bounds.outer_box, initial_positions)
    )
    center_logits = network(center[None])[0]
    ranked_classes = center_logits.argsort(descending=True)
    target_classes = ranked_classes[ranked_classes != label][:_MAX_TARGET_CLASSES].repeat(batch_size)[:batch_size]
    scales, velocity = u.new_full((batch_size,), min(1.0, bounds.max_scale)), torch.zeros_like(u)
    best: tuple[FloatArray, float] | None = None

    for step in range(step_count):
        check_cancelled()
        x = (
            (center + scales[:, None] * (lower_slopes + u * (upper_slopes - lower_slopes)))
            .clamp(outer_lower, outer_upper)
            .requires_grad_()
        )
        logits = network(x)
        logit_differences = logits - logits[:, label, None]
        (gradient,) = torch.autograd.grad(logit_differences.gather(1, target_classes[:, None]).sum(), x)
        margins = logits.new_tensor(compute_margin(logits.numpy(force=True), label))
        is_falsified = margins > ROBUST_MARGIN * logits.abs().amax(dim=1).clamp(min=center_logits.abs().max())
        scale, row = scales.where(is_falsified, math.inf).min(dim=0)
        if scale < (best[1] if best else math.inf):
            best = x[row].numpy(force=True).astype(float), float(scale)
            if scale <= bounds.min_scale:
                break
        # In float32, the squares in the norm underflow or overflow when the logits are very small or large.
        velocity = (
            _MOMENTUM * velocity + torch.nn.functional.normalize(gradient.nan_to_num().double(), eps=1e-100).float()
        )
        u = (u + _anneal_step_size(step / step_count, *_POSITION_STEP_SIZES) * velocity.sign()).clamp(0, 1)
        scales = scales * torch.exp(
            _anneal_step_size(step / step_count, *_LOG_SCALE_STEP_SIZES) * (1 - 2 * is_falsified.float())
        )
        scales = scales.clamp(bounds.min_scale, bounds.max_scale)
    return best


@contextlib.contextmanager
def limit_torch_resources() -> Iterator[None]:
    """Limit torch to half of the cores in the block, and release its cached GPU memory at the end.

    Both are for a verifier on the same machine. torch's threads spin, so they slow down if another process runs.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(min(thread_count, max(1, (os.process_cpu_count() or 1) // 2)))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        torch.cuda.empty_cache()


def _anneal_step_size(progress: float, initial_size: float, final_size: float) -> float:
    """Return the step size at `progress`, from 0 to 1, of a cosine schedule from `initial_size` to `final_size`."""
    return final_size + (initial_size - final_size) * (1 + math.cos(math.pi * progress)) / 2
