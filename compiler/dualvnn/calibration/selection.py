"""Selection of a verdict (sat, unsat or open) and a scale for each bracket, and validation of the written instances.

A competitor sees only the scales and the order of the instances. Every scale is therefore sampled from a range and has
the same number of significant digits, and all samples are seeded by the secret in the answers directory. With a
verifier, all instances of an image use the same verdict and the same sample: similar perturbations have similar
boundaries, so if two verdicts differed, the larger box would be the sat one.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from dualvnn.benchmark.instances import read_instance_file
from dualvnn.benchmark.manifest import Manifest
from dualvnn.calibration.scalable_instance import MIN_SCALE, ScalableInstance
from dualvnn.calibration.search import BoundarySearch
from dualvnn.calibration.store import CalibrationStore
from dualvnn.compilation.boundary import SIGNIFICANT_DIGITS, sample_boundary_scale
from dualvnn.errors import InputError
from dualvnn.graphs.network import load_runner
from dualvnn.perturbations.configs import Perturbation
from dualvnn.reference.model import ReferenceModelLoader
from dualvnn.reference.replay import exceeds_margin_tolerance, replay_witness
from dualvnn.verification.expected_results import Bracket, ExpectedResult, ExpectedVerdict
from dualvnn.vnnlib.properties import VnnlibProperty

# Each range differs from 1 by more than the rounding error of a scale with `SIGNIFICANT_DIGITS`.
_SAT_SCALE_FACTORS = (1.001, 1.005)
_UNSAT_SCALE_FACTORS = (0.95, 0.999)

UniformSampler = Callable[..., float]


class CalibratedInstance(NamedTuple):
    """A scalable instance with its selected verdict and scale. `survives_sampling` is set only if it is sat."""

    instance: ScalableInstance
    verdict: ExpectedVerdict
    scale: float
    survives_sampling: bool | None = None


def select_instances(
    searches: dict[ScalableInstance, BoundarySearch], open_fraction: float, sample_uniform: UniformSampler
) -> list[CalibratedInstance]:
    """Return at most one calibrated instance per entry of `searches`, in random order.

    `open_fraction` of the images get open instances, and the others are split evenly between sat and unsat where their
    brackets allow it. `sample_uniform` maps its arguments deterministically to a number in [0, 1).
    """

    def sample_scale(instance: ScalableInstance, verdict: ExpectedVerdict) -> float:
        verified_scale, falsified_scale = searches[instance].verified_scale, searches[instance].falsified_scale
        low, high = {
            "sat": [falsified_scale * factor for factor in _SAT_SCALE_FACTORS],
            "unsat": [verified_scale * factor for factor in _UNSAT_SCALE_FACTORS],
            "open": [verified_scale + (falsified_scale - verified_scale) * fraction for fraction in (0.25, 0.75)],
        }[verdict]
        return float(f"{low + (high - low) * sample_uniform('scale', instance.job.image.id):.{SIGNIFICANT_DIGITS}g}")

    # An instance at the minimum or maximum scale is not at a boundary, and its scale would reveal its verdict.
    falsified = {instance for instance, search in searches.items() if MIN_SCALE < search.falsified_scale < math.inf}
    verified = {instance for instance, search in searches.items() if 0 < search.verified_scale < instance.max_scale}
    instances_by_image: dict[str, list[ScalableInstance]] = {}
    for instance in sorted(falsified | verified, key=lambda instance: sample_uniform("role", instance.id)):
        instances_by_image.setdefault(instance.job.image.id, []).append(instance)
    is_robust_to_sampling = cache(lambda instance: instance.is_robust_to_sampling(sample_scale(instance, "sat")))

    falsified_by_image = {
        image_id: matches
        for image_id, instances in instances_by_image.items()
        if (matches := [instance for instance in instances if instance in falsified])
    }

    def compute_bracket_ratio(image_id: str) -> float:
        image_searches = (searches[instance] for instance in falsified_by_image[image_id])
        return round(fmean(search.verified_scale / search.falsified_scale for search in image_searches), 2)

    # The widest brackets are the furthest from being decided, and would give the easiest unsat instances.
    widest_first = sorted(falsified_by_image, key=compute_bracket_ratio)
    verdicts: dict[str, ExpectedVerdict] = dict.fromkeys(
        widest_first[: round(open_fraction * len(instances_by_image))], "open"
    )
    target_sat_count = (
        len(instances_by_image) - len(verdicts) + round(sample_uniform("odd one", len(instances_by_image)))
    ) // 2
    unverified_images = [
        image_id
        for image_id in falsified_by_image
        if image_id not in verdicts and verified.isdisjoint(instances_by_image[image_id])
    ]
    verdicts |= dict.fromkeys(unverified_images, "sat")
    hardest_first = sorted(
        (image_id for image_id in falsified_by_image if image_id not in verdicts),
        key=lambda image_id: -fmean(map(is_robust_to_sampling, falsified_by_image[image_id])),
    )
    verdicts |= dict.fromkeys(hardest_first[: max(0, target_sat_count - len(unverified_images))], "sat")

    def calibrate_instance(instance: ScalableInstance) -> CalibratedInstance:
        verdict = verdicts.get(instance.job.image.id, "unsat")
        if instance not in (verified if verdict == "unsat" else falsified):
            verdict = "unsat" if instance in verified else "sat"
        return CalibratedInstance(
            instance,
            verdict,
            sample_scale(instance, verdict),
            is_robust_to_sampling(instance) if verdict == "sat" else None,
        )

    return [
        calibrate_instance(instance)
        for instance in sorted(falsified | verified, key=lambda instance: sample_uniform("order", instance.id))
    ]


def select_attacked_instances(
    searches: dict[ScalableInstance, BoundarySearch], sample_uniform: UniformSampler
) -> list[CalibratedInstance]:
    """Return one instance per search with a witness, in random order, in the strata of the built-in benchmarks.

    An instance is sat if its box contains the witness, unsat if an earlier run proved it, and otherwise open.
    `sample_uniform` maps its arguments deterministically to a number in [0, 1).
    """
    secret_seed, selections = int(2**53 * sample_uniform("boundary")), []
    image_counts: Counter[Perturbation] = Counter()
    falsified = (instance for instance, search in searches.items() if MIN_SCALE < search.falsified_scale < math.inf)
    # The ranks are secret too: with their order known, one solved instance would reveal every other fraction.
    for instance in sorted(falsified, key=lambda instance: sample_uniform("rank", instance.job.image.id)):
        search, perturbation = searches[instance], instance.base_instance.perturbation
        scale = sample_boundary_scale(search.falsified_scale, perturbation, secret_seed, image_counts[perturbation])
        image_counts[perturbation] += 1
        if scale >= search.falsified_scale:
            selections.append(CalibratedInstance(instance, "sat", scale, instance.is_robust_to_sampling(scale)))
        else:
            selections.append(
                CalibratedInstance(instance, "unsat" if scale <= search.verified_scale else "open", scale)
            )
    return sorted(selections, key=lambda selection: sample_uniform("order", selection.instance.id))


def build_bracket(instance: ScalableInstance, search: BoundarySearch) -> Bracket:
    """Return the verified and falsified scales of `search` as a record, with None for an unknown scale."""
    falsified_scale = 0 if instance.base_instance.centre_misclassified else search.falsified_scale
    return Bracket(
        network=instance.job.image.network.record.name,
        image=instance.job.image.record.name,
        perturbation=instance.base_instance.perturbation,
        proved=search.verified_scale or None,
        broken=falsified_scale if falsified_scale < math.inf else None,
    )


def build_expected_results(
    selections: list[CalibratedInstance],
    searches: dict[ScalableInstance, BoundarySearch],
    directory: Path,
    manifest: Manifest,
    store: CalibrationStore,
) -> list[ExpectedResult]:
    """Return the expected result of each of `selections`, validated against its files in `directory`.

    An unsat box must lie inside the verified box, and a sat instance's witness must pass replay. Raises InputError
    otherwise.
    """
    load_reference_model, results = ReferenceModelLoader(directory, manifest), []
    for (instance, verdict, scale, survives_sampling), record in zip(selections, manifest.instances, strict=True):
        search, spec_hashes = searches[instance], instance.compute_spec_hashes(scale)
        vnnlib_property = VnnlibProperty(read_instance_file(directory / record.vnnlib.path).decode(), record.name)
        is_valid = record.onnx.sha256 == instance.base_instance.onnx.sha256 and record.vnnlib.sha256 in spec_hashes
        result = ExpectedResult(
            name=record.name,
            onnx_sha256=record.onnx.sha256,
            vnnlib_sha256=spec_hashes,
            verdict=verdict,
            scale=scale,
            bracket=build_bracket(instance, search),
            survives_sampling=survives_sampling,
        )
        if verdict == "unsat" and (proof := search.largest_unsat_probe):
            verified_bounds = instance.compute_bounds(proof.scale)
            is_valid &= proof.vnnlib_sha256 in instance.compute_spec_hashes(proof.scale)
            is_valid &= bool((vnnlib_property.box.clip(*verified_bounds) == vnnlib_property.box).all())
            result = result.model_copy(update={"by": proof.asker.name})
        if verdict == "sat" and (witness := search.witness):
            point = store.load_witness(witness)
            runner = load_runner(directory / record.onnx.path)
            replay = (
                replay_witness(point, vnnlib_property, runner, load_reference_model(record))
                if point.shape == (vnnlib_property.input_count,)
                else None
            )
            if (
                replay
                and replay.outside == 0
                and replay.given
                and exceeds_margin_tolerance(replay.given)
                and replay.picture
            ):
                is_valid &= replay.picture.exact.margin > 0
                witness_fields = {"by": witness.finder, "witness": witness.file, "margin": replay.given.margin}
                result = result.model_copy(update=witness_fields)
            else:
                is_valid = False
        if not is_valid:
            raise InputError(
                f"the saved evidence for {instance} does not show that its instance is {verdict}. "
                f"Delete {store.directory / 'searches' / instance.id}.json, and run again."
            )
        results.append(result)
    return results
