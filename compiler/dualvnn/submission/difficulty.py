"""The measured difficulty of a pool: random sampling, the distance to the boundary, and stored verifier results."""

import logging
import os
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.manifest import InstanceRecord, Manifest
from dualvnn.errors import InputError
from dualvnn.falsification.sampling import TRIVIAL_SAMPLE_COUNT, has_random_counterexample
from dualvnn.formatting import format_count, track_progress
from dualvnn.graphs.bulk_inference import create_optimised_runner, estimate_operation_count
from dualvnn.graphs.runtime import GraphError, OnnxRunner
from dualvnn.hashing import compute_image_seed, create_seeded_rng
from dualvnn.perturbations.lowering import lower_perturbation
from dualvnn.submission.generation import InstancePool
from dualvnn.verification.expected_results import ExpectedResults
from dualvnn.verification.results import Outcome, StoredResult, index_counterexamples, validate_result

# The limit is on operations and not on time, so that the same pool always gives the same README.
_MAX_OPERATION_COUNT = 4e12
_OPERATIONS_PER_INPUT = 500  # the equivalent cost of drawing and transforming one random input value
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 5, 100

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifierOutcomes:
    """The outcome counts of one verifier, on one device and with one timeout, on instances of a pool."""

    name: str
    device: str
    timeout: float  # seconds
    counts: Counter[Outcome]


@dataclass(frozen=True)
class PoolDifficulty:
    """What is known about the difficulty of a pool's instances."""

    pool_size: int
    sampled_count: int  # instances that were tested with random corners and points
    trivial_count: int  # of those, the instances that a random input falsified
    scale_ratios: tuple[float, ...]  # scale / falsification scale, for each instance whose boundary is known
    proof_counts: Counter[str]  # verifier name -> instances that it proved during calibration
    verifier_outcomes: tuple[VerifierOutcomes, ...]

    @property
    def known_sat_count(self) -> int:
        """The number of instances at or above the scale of a known counterexample."""
        return sum(ratio >= 1 for ratio in self.scale_ratios)

    def describe_sampling(self) -> str:
        """Return a sentence with the fraction of instances that random sampling falsified, and how it was measured."""
        if not self.sampled_count:
            return "The fraction of instances that random sampling falsifies was not measured."
        prefix = f"{TRIVIAL_SAMPLE_COUNT:,} random corners and points falsify {self.trivial_count:,} of"
        percentage = f"{self.trivial_count / self.sampled_count:.0%}"
        if self.sampled_count == self.pool_size:
            return f"{prefix} the pool's {self.pool_size:,} instances ({percentage})."
        from scipy.stats import binomtest  # the import takes longer than packaging a small pool

        low, high = binomtest(self.trivial_count, self.sampled_count).proportion_ci(method="wilson")
        return (
            f"{prefix} a seeded sample of {self.sampled_count:,} of the pool's {self.pool_size:,} instances "
            f"({percentage}; 95% confidence interval {low:.0%} to {high:.0%})."
        )


def measure_difficulty(
    pool: InstancePool,
    expected_results: ExpectedResults,
    stored_results: list[StoredResult],
    sample_size: int | None,
    *,
    progress: bool,
) -> PoolDifficulty:
    """Return the difficulty of `pool`, and log a warning if random sampling falsifies most of the tested instances.

    `sample_size` is the number of instances to test, or None for as many as a fixed number of operations allows.
    """
    instances = pool.manifest.instances
    expected_by_name = {
        instance.name: expected
        for instance in instances
        if (expected := expected_results.find_by_hashes(_get_hashes(instance)))
    }
    order = create_seeded_rng("difficulty").permutation(len(instances))
    sample = [instances[index] for index in order[: _select_sample_size(pool) if sample_size is None else sample_size]]
    trivial_instances = _find_trivial_instances(pool, sample, progress)
    proofs = {name: expected.by or "" for name, expected in expected_by_name.items() if expected.verdict == "unsat"}
    for instance in trivial_instances:
        if verifier_name := proofs.pop(instance.name, None):
            logger.warning(
                f"{verifier_name} proved {instance.name} unsat, but a random input falsifies it. "
                "Calibrate with another verifier into a new directory."
            )
    falsification_scales = [
        expected.bracket.broken if (expected := expected_by_name.get(instance.name)) else instance.falsification_scale
        for instance in instances
    ]
    difficulty = PoolDifficulty(
        pool_size=len(instances),
        sampled_count=len(sample),
        trivial_count=len(trivial_instances),
        scale_ratios=tuple(i.scale / scale for i, scale in zip(instances, falsification_scales, strict=True) if scale),
        proof_counts=Counter(proofs.values()),
        verifier_outcomes=_count_verifier_outcomes(pool.manifest, expected_results, stored_results),
    )
    if 2 * len(trivial_instances) > len(sample):
        logger.warning(
            f"most of the pool is trivial: random sampling falsifies {len(trivial_instances):,} of "
            f"{format_count(len(sample), 'tested instance')}. Use a weaker perturbation, "
            "or dualvnn calibrate --no-verifier for instances at each image's robustness boundary."
        )
    return difficulty


def _select_sample_size(pool: InstancePool) -> int:
    """Return how many instances of `pool` can be tested within `_MAX_OPERATION_COUNT`, or 0 if that is too few."""
    manifest = pool.manifest
    network_costs = {key: estimate_operation_count(pool.load_network(key)) for key in manifest.networks}
    pass_costs = []
    for instance in manifest.instances:
        key = manifest.images[instance.image].network
        input_cost = _OPERATIONS_PER_INPUT + instance.variables.generator_count
        pass_costs.append(network_costs[key] + input_cost * manifest.networks[key].format.element_count)
    sample_size = int(_MAX_OPERATION_COUNT / (TRIVIAL_SAMPLE_COUNT * np.mean(pass_costs)))
    if sample_size >= min(_MIN_SAMPLE_SIZE, len(manifest.instances)):
        return min(sample_size, _MAX_SAMPLE_SIZE)
    logger.warning(
        f"random sampling is skipped, because {TRIVIAL_SAMPLE_COUNT:,} forward passes of these networks are slow. "
        "To measure it on N instances, give --sample-size N."
    )
    return 0


def _find_trivial_instances(
    pool: InstancePool, instances: list[InstanceRecord], progress: bool
) -> list[InstanceRecord]:
    """Return those of `instances` that random sampling falsifies. Raise InputError if a network cannot be run."""
    network_keys = [pool.manifest.images[instance.image].network for instance in instances]
    executor = ThreadPoolExecutor(min(os.process_cpu_count() or 1, 4))
    try:
        runners = {key: create_optimised_runner(pool.load_network(key)) for key in set(network_keys)}
        results = executor.map(lambda i, key: _is_trivial(pool, i, runners[key]), instances, network_keys)
        trivial_flags = list(track_progress(results, "Sampling", len(instances), enabled=progress))
    except GraphError as error:
        raise InputError(f"onnxruntime cannot run a network of the pool: {error}. Give --sample-size 0.") from None
    finally:
        executor.shutdown(cancel_futures=True)
    return [instance for instance, is_trivial in zip(instances, trivial_flags, strict=True) if is_trivial]


def _is_trivial(pool: InstancePool, instance: InstanceRecord, runner: OnnxRunner) -> bool:
    """Return whether random sampling falsifies `instance`, whose source network `runner` runs.

    The affine set is applied in NumPy, so that a pool needs no compiled files and one session for each network.
    """
    manifest, pixels = pool.manifest, pool.load_pixels(instance.image)
    affine_set = lower_perturbation(
        instance.perturbation,
        manifest.kernel_boxes[instance.kernel_box].to_kernel_box(),
        pixels,
        manifest.networks[manifest.images[instance.image].network].format,
        compute_image_seed(pool.options.seed, pixels),
        instance.scale,
    )
    generator_count, noise_bounds = len(affine_set.generators), affine_set.noise_bounds

    def compute_logits(points: FloatArray) -> FloatArray:
        inputs = affine_set.clean_input + points[:, :generator_count] @ affine_set.generators
        if noise_bounds is not None:
            inputs += points[:, generator_count:]
        return runner.run_batch(inputs if affine_set.clip_bounds is None else inputs.clip(*affine_set.clip_bounds))

    bounds = affine_set.bounds if noise_bounds is None else np.hstack([affine_set.bounds, noise_bounds])
    rng = create_seeded_rng("difficulty", instance.name)
    return has_random_counterexample(compute_logits, bounds, instance.label, rng)


def _count_verifier_outcomes(
    manifest: Manifest, expected_results: ExpectedResults, stored_results: list[StoredResult]
) -> tuple[VerifierOutcomes, ...]:
    """Count the latest outcome on each instance of `manifest`, for each verifier name, device and timeout.

    As in VNN-COMP, a correct answer after the timeout counts as a timeout.
    """
    pool_hashes, counterexamples = set(map(_get_hashes, manifest.instances)), index_counterexamples(stored_results)
    outcomes: dict[tuple[str, str, float], dict[tuple[str, str], Outcome]] = defaultdict(dict)
    for result in sorted(stored_results, key=lambda result: (result.finished, result.attempt)):
        if result.hashes in pool_hashes:
            validated = validate_result(result, counterexamples.get(result.hashes))
            outcome = expected_results.compare_with_expected(validated).outcome
            run_key = result.verifier.name, result.verifier.device, result.timeout
            outcomes[run_key][result.hashes] = "timeout" if result.is_late and outcome in ("sat", "unsat") else outcome
    return tuple(VerifierOutcomes(*run_key, Counter(outcomes[run_key].values())) for run_key in sorted(outcomes))


def _get_hashes(instance: InstanceRecord) -> tuple[str, str]:
    return instance.onnx.sha256, instance.vnnlib.sha256
