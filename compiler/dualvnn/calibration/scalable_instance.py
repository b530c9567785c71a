"""One image under one perturbation, parameterised by scale. The boxes are nested, and all use the same graph."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.manifest import InstanceRecord, KernelBoxRecord
from dualvnn.compilation.planning import CompileJob, SelectedInstance
from dualvnn.falsification.falsifier import FalsificationProblem
from dualvnn.falsification.sampling import has_random_counterexample
from dualvnn.graphs.network import load_runner
from dualvnn.hashing import compute_digest, create_seeded_rng
from dualvnn.options import VnnlibVersion
from dualvnn.reference.replay import ROBUST_MARGIN, compute_margin
from dualvnn.vnnlib.properties import VnnlibProperty
from dualvnn.vnnlib.writer import render_spec, round_outward

MIN_SCALE = 1e-4
SAMPLE_COUNT = 3000

_SCALE_FACTORS = 1.25 ** np.arange(-10, 2)  # multiples of a witness's scale to try, including 1
_BISECTION_STEPS = 8


@dataclass(frozen=True, eq=False)
class ScalableInstance:
    """A compiled instance whose input box can be computed at any scale."""

    job: CompileJob
    base_instance: InstanceRecord  # at scale 1
    onnx_path: Path
    max_scale: float  # the largest scale to probe

    @cached_property
    def id(self) -> str:
        """Return a digest of the graph, label and boxes, so that a change invalidates the stored search."""
        return compute_digest(
            self.base_instance.onnx.sha256, self.base_instance.label, self.compute_bounds(1), self.compute_bounds(0.3)
        )[:32]

    def __str__(self) -> str:
        return f"{self.job.image.record.name} ({self.base_instance.perturbation.type})"

    def to_selection(self, scale: float) -> SelectedInstance:
        """Return this instance at `scale`, in the form that `CompilePlan.build_subplan` takes."""
        return SelectedInstance(self.job.image, self.job.config, scale)

    def compute_exact_bounds(self, scale: float) -> FloatArray:
        """Return the unrounded input bounds at `scale`, shape [2, n]."""
        return self.job.encoding.compute_input_bounds(replace(self.job, scale=scale).build_affine_set())

    def compute_bounds(self, scale: float) -> FloatArray:
        """Return the input bounds at `scale`, shape [2, n], rounded outward to float32 as in a spec."""
        return round_outward(self.compute_exact_bounds(scale)).astype(float)

    def compute_spec_hashes(self, scale: float) -> tuple[str, ...]:
        """Return the SHA-256 of the spec at `scale` for each VNN-LIB version."""
        texts = (self._render_spec(version, scale) for version in get_args(VnnlibVersion))
        return tuple(hashlib.sha256(text.encode()).hexdigest() for text in texts)

    def build_falsification_problem(self, scale: float) -> FalsificationProblem:
        """Return this instance at `scale`, as the falsifier takes it."""
        return FalsificationProblem(
            self.onnx_path,
            load_runner(self.onnx_path),
            VnnlibProperty(self._render_spec("1.0", scale), str(self)),
            self.base_instance.model_copy(update={"scale": scale}),
            KernelBoxRecord.from_kernel_box(self.job.box),
        )

    def _render_spec(self, version: VnnlibVersion, scale: float) -> str:
        shapes = self.job.encoding.input_shape, self.job.image.network.prepared.output_shape
        return render_spec(version, self.compute_bounds(scale), self.base_instance.label, *shapes)

    def minimise_witness(self, point: FloatArray, scale: float) -> tuple[float, FloatArray] | None:
        """Return the smallest scale at which `point` is a counterexample, and the point at that scale, or None.

        `point`, shape [n], was found at `scale` and is rescaled about the centre of the box. Its margin must exceed
        `ROBUST_MARGIN`, relative to the magnitude of the logits.
        """
        runner, center = load_runner(self.onnx_path), self.compute_exact_bounds(0)[0]
        center_magnitude = float(abs(runner(center)).max())  # at a witness, all logits may be near 0

        def rescale_point(target_scale: float) -> FloatArray:
            rescaled = (center + (point - center) * (target_scale / scale)).astype(np.float32)
            return np.asarray(rescaled.clip(*self.compute_bounds(target_scale)))

        def has_robust_margin(target_scale: float) -> bool:
            logits = runner(rescale_point(target_scale))
            margin = float(compute_margin(logits, self.base_instance.label))
            return margin > ROBUST_MARGIN * max(center_magnitude, float(abs(logits).max()))

        high = next(
            (float(target_scale) for target_scale in scale * _SCALE_FACTORS if has_robust_margin(target_scale)), None
        )
        if high is None:
            return None
        low = high * float(_SCALE_FACTORS[0] / _SCALE_FACTORS[1])
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (low, middle) if has_robust_margin(middle) else (middle, high)
        return high, rescale_point(high)

    def is_robust_to_sampling(self, scale: float) -> bool:
        """Return whether none of `SAMPLE_COUNT` random corners and points of the box at `scale` is a counterexample."""
        run_batch, rng = load_runner(self.onnx_path).run_batch, create_seeded_rng("sampling", self.id)
        label = self.base_instance.label
        return not has_random_counterexample(run_batch, self.compute_bounds(scale), label, rng, SAMPLE_COUNT)


def deduplicate_jobs(jobs: Iterable[CompileJob]) -> list[CompileJob]:
    """Return the job with the largest box from each group of `jobs` that differ only in scale.

    Two instances with nested boxes would leak information about each other's verdict.
    """
    largest_jobs: dict[str, tuple[float, CompileJob]] = {}
    for job in jobs:
        perturbation, center_bounds = job.config.perturbation, replace(job, scale=0).build_affine_set().bounds
        extents = np.append(job.build_affine_set().bounds - center_bounds, perturbation.noise)
        max_extent = float(abs(extents).max())
        key = compute_digest(
            job.image.id,
            job.onnx_name,
            perturbation.coverage,
            center_bounds.round(9) + 0.0,
            (extents / max_extent).round(9) + 0.0,
        )
        if key not in largest_jobs or max_extent > largest_jobs[key][0]:
            largest_jobs[key] = max_extent, job
    return [job for _, job in largest_jobs.values()]


def compute_max_scale(job: CompileJob, max_scale: float) -> float:
    """Return `max_scale`, reduced so that the scaled noise radius of `job` is at most 1, the full pixel range."""
    noise = job.config.perturbation.noise
    return min(max_scale, 1 / noise) if noise and not job.image.network.record.format.raw else max_scale
