"""The falsifier: named kernels and corners in batches, then the gradient attack if torch is installed."""

import logging
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import Literal

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.manifest import InstanceRecord, KernelBoxRecord
from dualvnn.errors import format_exception_line
from dualvnn.falsification.candidates import generate_recorded_blur_inputs
from dualvnn.falsification.corner_search import search_corners
from dualvnn.files.reading import MB
from dualvnn.graphs.runtime import GraphError, OnnxRunner
from dualvnn.hashing import create_seeded_rng
from dualvnn.reference.replay import is_confirmed_counterexample, replay_witness
from dualvnn.verifiers import Cancelled
from dualvnn.vnnlib.properties import VnnlibProperty

Method = Literal["named kernel", "corner search", "gradient attack"]

_ATTACK_BATCH_SIZE, _ATTACK_STEP_COUNT = 9, 20
_LARGE_NETWORK_BYTES = 5 * MB
_MAX_PROBED_OUTPUTS = 4096  # finding the label evaluates the property on a square matrix of this size

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class FalsificationProblem:
    """A network and a property to falsify. The records come from the manifest, if the instance has one."""

    onnx_path: Path  # a self-contained, uncompressed file
    runner: OnnxRunner  # for `onnx_path`
    vnnlib_property: VnnlibProperty
    instance: InstanceRecord | None = None
    kernel_box: KernelBoxRecord | None = None
    cancel_event: Event | None = None

    def check_cancelled(self) -> None:
        """Raise Cancelled if `cancel_event` is set."""
        if self.cancel_event and self.cancel_event.is_set():
            raise Cancelled


@dataclass(frozen=True, eq=False)
class FalsifierResult:
    """A counterexample with a clear margin and the method that found it, or else the corner with the largest margin."""

    point: FloatArray  # a flat input in the box
    method: Method | None  # None if `point` is not a clear counterexample
    is_accepted: bool = True  # whether its margin is 0 or more, which VNN-COMP accepts as a counterexample


def is_attack_available() -> bool:
    """Return whether the packages of the `attack` extra are installed."""
    return all(map(find_spec, ("torch", "onnx2pytorch")))


def falsify_property(problem: FalsificationProblem, *, attack_device: str | None) -> FalsifierResult:
    """Search the box of `problem` for a counterexample, with the cheapest methods first.

    `attack_device` is the torch device of the gradient attack, or None to skip the attack. Raise GraphError or
    InputError if the network cannot be run or the box is unbounded.
    """
    runner, vnnlib_property, instance = problem.runner, problem.vnnlib_property, problem.instance

    def is_counterexample(point: FloatArray) -> bool:
        return is_confirmed_counterexample(replay_witness(point, vnnlib_property, runner, None))

    blur = _find_worst_named_blur(problem)
    if blur is not None and is_counterexample(blur):
        return FalsifierResult(blur, "named kernel")
    generator_count = instance.variables.generator_count if instance else 0
    corners = search_corners(runner, vnnlib_property, generator_count, problem.check_cancelled)
    if is_counterexample(corner := next(corners)):
        return FalsifierResult(corner, "corner search")

    def run_attack() -> FalsifierResult | None:
        point = _attack_box(problem, attack_device) if attack_device and is_attack_available() else None
        return FalsifierResult(point, "gradient attack") if point is not None and is_counterexample(point) else None

    # The rest of the corner search takes thousands of forward passes, and the attack takes torch's import.
    is_attack_cheaper = problem.onnx_path.stat().st_size >= _LARGE_NETWORK_BYTES
    if is_attack_cheaper and (result := run_attack()):
        return result
    corner_replay = replay_witness(corner := next(corners), vnnlib_property, runner, None)
    if is_confirmed_counterexample(corner_replay):
        return FalsifierResult(corner, "corner search")
    if not is_attack_cheaper and (result := run_attack()):
        return result
    return FalsifierResult(corner, None, corner_replay.accepted)


def _find_worst_named_blur(problem: FalsificationProblem) -> FloatArray | None:
    """Return the flat input of the named blur with the largest margin, or None if the manifest names none."""
    if problem.instance is None or problem.kernel_box is None:
        return None
    vnnlib_property = problem.vnnlib_property
    blurs = list(generate_recorded_blur_inputs(problem.instance, problem.kernel_box, vnnlib_property.input_count))
    if not blurs:
        return None
    points = np.stack(blurs).clip(*vnnlib_property.box)
    return np.asarray(points[vnnlib_property.compute_margins_in_box(points, problem.runner.run_batch(points)).argmax()])


def _attack_box(problem: FalsificationProblem, device: str) -> FloatArray | None:
    """Return a candidate counterexample from the gradient attack, or None if it finds none or does not apply."""
    label = _find_label(problem.vnnlib_property)
    if label is None:
        return None
    box = problem.vnnlib_property.box
    center = box.mean(axis=0)
    try:
        # This module imports torch, which is optional.
        from dualvnn.falsification.attack import ScalableBounds, limit_torch_resources, run_gradient_attack

        bounds, rng = ScalableBounds(center, box - center, box, 1, 1), create_seeded_rng("attack")
        with limit_torch_resources():
            candidate = run_gradient_attack(
                problem.onnx_path,
                bounds,
                label,
                rng,
                device,
                _ATTACK_BATCH_SIZE,
                _ATTACK_STEP_COUNT,
                problem.check_cancelled,
            )
    except (GraphError, ImportError, OSError, RuntimeError) as error:  # torch raises the last when memory runs out
        _log_warning_once(f"the gradient attack is skipped: {format_exception_line(error)[:200]}")
        return None
    return candidate[0].clip(*box) if candidate else None


@cache
def _log_warning_once(message: str) -> None:
    logger.warning(message)


def _find_label(vnnlib_property: VnnlibProperty) -> int | None:
    """Return the label of a robustness property, or None for another property.

    The label is the only output that gives a negative margin when it alone is raised.
    """
    output_count = vnnlib_property.output_count
    if output_count > _MAX_PROBED_OUTPUTS:
        return None
    centers = np.broadcast_to(vnnlib_property.box.mean(axis=0), (output_count, vnnlib_property.input_count))
    labels = np.flatnonzero(vnnlib_property.compute_margins_in_box(centers, np.eye(output_count)) < 0)
    return int(labels[0]) if len(labels) == 1 and output_count > 1 else None
