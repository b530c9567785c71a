"""The `verify` command: compile one image under one perturbation set, try to falsify it, then run a verifier."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.benchmark import naming
from dualvnn.benchmark.instances import read_instance_file
from dualvnn.errors import InputError
from dualvnn.falsification import candidates
from dualvnn.falsification.falsifier import FalsificationProblem, falsify_property
from dualvnn.files.reading import strip_gz_suffix
from dualvnn.formatting import format_count
from dualvnn.frontend.recipes import resolve_source
from dualvnn.graphs.network import load_runner
from dualvnn.graphs.runtime import OnnxRunner
from dualvnn.hashing import compute_digest, compute_image_seed
from dualvnn.options import Grid, Options, RunOptions, Settings, expand_user_path, to_absolute_path
from dualvnn.perturbations.configs import PerturbationConfig, expand_grids
from dualvnn.perturbations.descriptions import format_perturbation
from dualvnn.perturbations.kernel_files import split_kernels
from dualvnn.perturbations.kernels import build_identity_kernel, parse_kernels
from dualvnn.reference import counterexamples
from dualvnn.reference.counterexamples import Counterexample, Postprocessing, is_valid_8bit_counterexample
from dualvnn.reference.model import ReferenceModel, ReferenceModelLoader
from dualvnn.reference.quantisation import QuantisationCoverage, compute_quantisation_coverage
from dualvnn.reference.replay import MARGIN_TOLERANCE, WitnessImageMetrics, exceeds_margin_tolerance, replay_witness
from dualvnn.verification.certify_command import format_certify_command, suggest_real_blur
from dualvnn.verification.results import ValidatedResult
from dualvnn.verification.run_pipeline import preload_verifier, run
from dualvnn.verification.store import GENERATED_DIRECTORY, ResultStore
from dualvnn.verification.verify_directory import RESULTS_DIRECTORY, compile_single_image
from dualvnn.verifiers import Verifier
from dualvnn.verifiers.discovery import locate_preferred_verifier, resolve_verifiers
from dualvnn.verifiers.supervisor import SERVER_POOL
from dualvnn.vnnlib.properties import VnnlibProperty

_CERTIFY_DIRECTORY = "certification"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verification:
    """The result of `verify`: the verdict, and the counterexample or verifier result that supports it."""

    verdict: Literal["sat", "unsat", "timeout"] | None  # if None, `validated_result` has the reason
    image: str
    label: int
    perturbation: str  # a description of the set
    counterexample: Counterexample | None
    validated_result: ValidatedResult | None  # None if the counterexample did not come from a verifier run
    directory: Path
    verifier_seconds: float = 0.0  # wall time, over all instances
    quantisation: QuantisationCoverage | None = None  # for "unsat": whether it covers clipping and rounding
    caveats: tuple[str, ...] = ()  # for "unsat": sentences on what else the proof does not cover
    falsifier_method: str | None = None  # set if the falsifier found the counterexample
    certify_command: str | None = None  # asks the same about real blur; None if the set has no kernel

    def summary(self) -> str:
        """Return the text that `verify` prints. Its first line is SAT, UNSAT, TIMEOUT or NO VERDICT."""
        lines = [
            self.verdict.upper() if self.verdict else "NO VERDICT",
            *self._format_real_blur_lines(),
            f"Image: {self.image}, which the network calls class {self.label}.",
            f"Set: {self.perturbation}.",
        ]
        if self.validated_result:
            lines += self._format_verifier_lines(self.validated_result)
        if self.falsifier_method:
            lines.append(f"The {self.falsifier_method} found a counterexample, so no verifier ran.")
        if self.quantisation:
            lines += self.quantisation.format_lines()
        lines += self.caveats
        return "\n".join(lines + (self.counterexample.format_lines() if self.counterexample else []))

    def _format_real_blur_lines(self) -> list[str]:
        """Return a warning and the `certify` command, if the counterexample's kernel is not that of a named blur."""
        if not (self.certify_command and self.counterexample) or self.counterexample.blur:
            return []
        return [
            "The counterexample is not one of the named blurs, and may be no real blur: "
            f"its kernel sums to {self.counterexample.image_metrics.kernel_sum:.3g}.",
            f"To ask about real blur, run: {self.certify_command}",
        ]

    def _format_verifier_lines(self, validated: ValidatedResult) -> list[str]:
        """Return the lines that describe the verifier's result, with its log path if there is no verdict."""
        result = validated.result
        name, seconds = result.verifier.name, f"{self.verifier_seconds:.1f} s"
        match self.verdict:
            case "sat":
                return [f"{name} found a counterexample in {seconds}."]
            case "unsat":
                return [f"{name} proved in {seconds} that the network predicts class {self.label} on the whole set."]
            case "timeout":
                return [f"{name} reached no verdict in {result.timeout:g} s. Raise --timeout, or use a smaller set."]
        message = f"{name}'s answer is {validated.outcome}: {validated.reason or 'no reason was reported'}."
        if validated.outcome == "error":
            message = f"{name} failed: {validated.reason}."
        return [message, *([f"Log: {self.directory / RESULTS_DIRECTORY / result.log}"] if result.log else [])]


def verify(
    network: str | PathLike[str],
    image: str | PathLike[str] | None = None,
    options: Options | None = None,
    *,
    verifier: str | Verifier | None = None,
    settings: Settings | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = False,
    **overrides: Any,
) -> Verification:
    """Decide whether `network` predicts the same class for `image` on all of one perturbation set.

    `options` and the keyword `overrides` are those of `compile`, and `out` is the output directory. `verifier` defaults
    to the preferred installed one. If `network` is a built-in name such as "demo" and `image` is None, the seed selects
    one of its images.
    """
    settings = settings or Settings()
    source = network if isinstance(network, str) else Path(network)
    explicit_options = Options.merge_overrides(options, overrides)
    resolved_source, options = _resolve_options(source, image, explicit_options)
    verifier_text = verifier if isinstance(verifier, str) else None
    format_command = partial(format_certify_command, source, image, explicit_options, verifier_text, settings)
    for grid in options.resolve_grids():
        if grid.blur:
            command = format_command(grid, expand_user_path(out or GENERATED_DIRECTORY) / _CERTIFY_DIRECTORY)
            raise InputError(f"verify takes --kernel, and certify decides --blur. Run: {command}")
    config = _expand_single_config(options)
    (resolved_verifier,) = resolve_verifiers(
        [verifier or locate_preferred_verifier(to_absolute_path(settings.verifiers_file))], settings
    )
    options = Options.merge_overrides(options, {"vnnlib": resolved_verifier.vnnlib})
    output_directory = to_absolute_path(out) or _get_default_output_directory(source, image, options)
    options = _add_interior_angles(options, config)
    benchmark = compile_single_image(
        resolved_source, output_directory, options, is_default_directory=out is None, progress=progress
    )
    for conversion in benchmark.conversion_counts:
        logger.info(f"The image was {conversion}.")
    load_reference_model = ReferenceModelLoader(benchmark.directory, benchmark.manifest)
    instances = [
        _InstanceReplayer(benchmark.directory, load_reference_model(instance), output_directory)
        for instance in benchmark.instances
    ]
    undecided = Verification(
        verdict=None,
        image=benchmark.manifest.images[benchmark.instances[0].image].name,
        label=benchmark.instances[0].label,
        perturbation=_describe_instances(instances),
        counterexample=None,
        validated_result=None,
        directory=output_directory,
    )
    if (perturbation := config.perturbation).has_kernel:
        blur = suggest_real_blur(config, instances[0].reference_model.input_format.shape)
        grid = Grid(blur=[blur], noise=[perturbation.noise], padding=perturbation.padding or "edge")
        undecided = replace(undecided, certify_command=format_command(grid, output_directory / _CERTIFY_DIRECTORY))

    if counterexample := _search_named_blurs(instances, options):
        return replace(undecided, verdict="sat", counterexample=counterexample)
    with SERVER_POOL:
        with preload_verifier(resolved_verifier, settings, RunOptions()) as cancel_preload:
            for instance in instances:
                counterexample, method = instance.run_falsifier(settings.device)
                if counterexample:
                    cancel_preload.set()
                    return replace(undecided, verdict="sat", counterexample=counterexample, falsifier_method=method)
        results_directory = output_directory / RESULTS_DIRECTORY
        run_result = run(
            benchmark.directory, resolved_verifier, settings, results=results_directory, redo="all", progress=progress
        )
    verification = _combine_results(
        undecided, instances, run_result.findings[resolved_verifier.name], ResultStore(run_result.directory)
    )
    if verification.verdict != "unsat":
        return verification
    return replace(verification, caveats=tuple(_list_caveats(instances[0].reference_model, config, options.seed)))


class _InstanceReplayer:
    """Replays points of one compiled instance's box, and saves counterexamples to `output_directory`."""

    def __init__(self, benchmark_directory: Path, reference_model: ReferenceModel, output_directory: Path) -> None:
        spec_path = benchmark_directory / reference_model.instance.vnnlib.path
        self.reference_model, self._output_directory = reference_model, output_directory
        self.vnnlib_property = VnnlibProperty(read_instance_file(spec_path).decode(), str(spec_path))
        is_plain_encoding = reference_model.instance.encoding == "plain"
        self.clean_input = (
            reference_model.input_format.to_input_tensor(reference_model.pixels)
            if is_plain_encoding
            else np.zeros(self.vnnlib_property.input_count)
        )
        self._onnx_path = benchmark_directory / reference_model.instance.onnx.path
        self.largest_margin = -math.inf  # on the source network, over every image that was replayed
        self.has_saturated_tie = False  # whether a final activation changed the predicted class of a replayed image

    @cached_property
    def _runner(self) -> OnnxRunner:
        return load_runner(self._onnx_path)

    def save_best_counterexample(self, points: Iterable[tuple[str | None, FloatArray]]) -> Counterexample | None:
        """Replay `points`, pairs of (blur name or None, input), and save and return the best counterexample or None.

        A margin must exceed the tolerance. In order of preference, the best is the first counterexample that is a valid
        8-bit image, any other counterexample, a named blur misclassified after rounding, or one after clipping.
        """
        ranked_candidates: list[tuple[int, FloatArray, WitnessImageMetrics, str | None, Postprocessing | None]] = []
        for blur_name, point in points:
            replay = replay_witness(point, self.vnnlib_property, self._runner, self.reference_model)
            if not (replay.inside and (image_metrics := replay.picture)):
                continue
            point = point.clip(*self.vnnlib_property.box)
            self.largest_margin = max(self.largest_margin, image_metrics.exact.margin)
            if self.reference_model.network.removed_activations:
                prediction = self.reference_model.network.predict_with_activations(
                    self.reference_model.compute_source_input(point)
                )
                self.has_saturated_tie |= prediction != image_metrics.exact.predicted
            if exceeds_margin_tolerance(replay.inside) and image_metrics.exact.margin > 0:
                if is_valid_8bit_counterexample(image_metrics):
                    return counterexamples.save_counterexample(
                        point, image_metrics, blur_name, self.reference_model, self._output_directory
                    )
                ranked_candidates.append((0, point, image_metrics, blur_name, None))
            if blur_name and image_metrics.rounded and image_metrics.clipped:
                self.largest_margin = max(
                    self.largest_margin, image_metrics.rounded.margin, image_metrics.clipped.margin
                )
                tolerance = MARGIN_TOLERANCE * replay.inside.scale
                if image_metrics.rounded.margin > tolerance:
                    ranked_candidates.append((1, point, image_metrics, blur_name, "rounded"))
                elif image_metrics.clipped.margin > tolerance:
                    ranked_candidates.append((2, point, image_metrics, blur_name, "clipped"))
        if not ranked_candidates:
            return None
        _, point, image_metrics, blur_name, postprocessing = min(ranked_candidates, key=lambda candidate: candidate[0])
        return counterexamples.save_counterexample(
            point, image_metrics, blur_name, self.reference_model, self._output_directory, postprocessing
        )

    def refine_witness(self, witness: FloatArray) -> Counterexample | None:
        """Save the best counterexample at or near a verifier's `witness`."""
        nearby_points = [witness, *candidates.extrapolate_witness(witness, self.clean_input, self.vnnlib_property.box)]
        counterexample = self.save_best_counterexample((None, point) for point in nearby_points)
        return counterexample or self.save_best_counterexample(
            (None, point) for point in candidates.set_coordinates_to_bounds(witness, self.vnnlib_property.box)
        )

    def run_falsifier(self, device: str) -> tuple[Counterexample | None, str | None]:
        """Return the saved counterexample and the method that found it, or (None, None) if the falsifier finds none."""
        model = self.reference_model
        problem = FalsificationProblem(self._onnx_path, self._runner, self.vnnlib_property, model.instance, model.box)
        result = falsify_property(problem, attack_device=device)
        counterexample = self.save_best_counterexample([(None, result.point)])
        return counterexample, (result.method if counterexample else None)


def _search_named_blurs(instances: list[_InstanceReplayer], options: Options) -> Counterexample | None:
    """Return the first counterexample among the named blurs in the sets of `instances`, or None."""
    blur_count = 0
    for instance, config in zip(instances, expand_grids(options.resolve_grids()), strict=True):
        image_seed = compute_image_seed(options.seed, instance.reference_model.pixels)
        blurs = list(candidates.generate_named_blur_inputs(config, image_seed, instance.vnnlib_property.input_count))
        strength = config.perturbation.strength
        if counterexample := instance.save_best_counterexample(
            (f"{name} at strength {strength:g}", point) for name, point in blurs
        ):
            return counterexample
        blur_count += len(blurs)
    if blur_count and all(instance.largest_margin < 0 for instance in instances):
        logger.info(f"The class holds under the {format_count(blur_count, 'named blur')}.")
    return None


def _combine_results(
    undecided: Verification,
    instances: list[_InstanceReplayer],
    validated_results: list[ValidatedResult],
    store: ResultStore,
) -> Verification:
    """Return SAT if any instance has a counterexample, and UNSAT only if all are proved and no replay disagrees."""
    undecided = replace(
        undecided, verifier_seconds=sum(validated.result.wall_seconds for validated in validated_results)
    )
    for instance, validated in zip(instances, validated_results, strict=True):
        witness = store.load_witness(validated.result)
        is_replayed = validated.outcome != "unsound" and validated.result.replay
        if witness is not None and is_replayed and (counterexample := instance.refine_witness(witness)):
            return replace(undecided, verdict="sat", counterexample=counterexample, validated_result=validated)
    unproved_results = [validated for validated in validated_results if validated.outcome != "unsat"]
    if unproved_results:
        failure = next((validated for validated in unproved_results if validated.outcome != "timeout"), None)
        return replace(
            undecided, verdict=None if failure else "timeout", validated_result=failure or unproved_results[0]
        )
    for instance, validated in zip(instances, validated_results, strict=True):
        if instance.largest_margin >= 0:
            reason = (
                "the verifier returned unsat, but the source network gives one image a margin of "
                f"{instance.largest_margin:.3g}, which is within rounding error of a tie"
            )
            return replace(undecided, validated_result=ValidatedResult("unconfirmed", reason, validated.result))
        if instance.has_saturated_tie:
            reason = (
                "the verifier returned unsat for the logits, but on one image of the set the network's final "
                "activation saturates in float32, and the argmax of its tied outputs is another class"
            )
            return replace(undecided, validated_result=ValidatedResult("unconfirmed", reason, validated.result))
    coverage = compute_quantisation_coverage(
        [instance.reference_model for instance in instances], [instance.vnnlib_property.box for instance in instances]
    )
    return replace(undecided, verdict="unsat", validated_result=validated_results[0], quantisation=coverage)


def _list_caveats(reference_model: ReferenceModel, config: PerturbationConfig, seed: int) -> Iterator[str]:
    """Yield a sentence for removed final activations, and one for a misclassified named blur outside the set."""
    if activations := reference_model.network.removed_activations:
        yield f"The proof is about the logits, before the final {' and '.join(activations)}, whose outputs can tie."
    if config.perturbation.box != "paper":  # every other set contains its named kernels
        return
    strength, label = config.perturbation.strength or 0, reference_model.instance.label
    for name, kernel_delta in candidates.list_named_kernels(config, compute_image_seed(seed, reference_model.pixels)):
        blurred = reference_model.compute_blurred_input(
            build_identity_kernel(kernel_delta.shape) + strength * kernel_delta
        )
        if (prediction := int(reference_model.network.compute_logits(blurred).argmax())) != label:
            yield (
                f"The set does not contain {name} at strength {strength:g}, which changes the class to {prediction}. "
                "--box cover contains it."
            )
            return


def _add_interior_angles(options: Options, config: PerturbationConfig) -> Options:
    """Return `options` with one more set for each line between the ends of a restricted motion range.

    The restricted family holds only the ends of a range, and a verdict about the range needs the other lines too.
    """
    if config.perturbation.family != "restricted" or not any(named_kernel.is_range for named_kernel in config.kernels):
        return options
    grid = next(
        grid for grid in options.resolve_grids() if "restricted" in grid.family and parse_kernels(grid.kernel[0])
    )
    kernel_size = config.perturbation.kernel_size or 1
    end_parts: list[str] = []
    interior_parts: list[str] = []
    for part in split_kernels(grid.kernel[0]):
        (named_kernel,) = parse_kernels(part)
        if not named_kernel.is_range:
            end_parts.append(part)
            continue
        ends, others = named_kernel.split_range_ends(kernel_size)
        end_parts += map(str, ends)
        interior_parts += map(str, others)
    kernels = ["+".join(end_parts), *interior_parts]
    return Options.merge_overrides(options, {"grid": [grid.model_dump(exclude_unset=True) | {"kernel": kernels}]})


def _describe_instances(instances: list[_InstanceReplayer]) -> str:
    """Return a description of the first instance's perturbation set, followed by the others' motion angles."""
    first, *others = (instance.reference_model for instance in instances)
    description = format_perturbation(first.instance.perturbation, first.box.sums, raw=first.input_format.raw)
    if not others:
        return description
    angles = ", ".join(str(reference_model.instance.perturbation.kernel) for reference_model in others)
    return f"{description}. The same for each other line of the range by itself: {angles}"


def _resolve_options(
    source: str | Path, image: str | PathLike[str] | None, options: Options
) -> tuple[str | Path, Options]:
    """Return the resolved source and the options for compiling `image`. Raise InputError if it is missing."""
    explicit_options = options.get_explicit_options() | ({} if image is None else {"images": expand_user_path(image)})
    if "images" not in explicit_options and strip_gz_suffix(Path(source)).suffix.lower() == ".onnx":
        raise InputError(f"{source} needs an image. Give one after it, as in: dualvnn verify {source} cat.png")
    if image is not None and not os.path.lexists(explicit_options["images"]):
        raise InputError(f"there is no image {image}. Check the path.")
    explicit_options["count"] = (
        2 if "images" in explicit_options else 1
    )  # a second image reveals that the input is a collection
    if Path(source).suffix.lower() != ".toml":
        explicit_options.setdefault("padding", options.padding)  # any explicit grid option overrides a built-in's grids
    resolved_source, options = resolve_source(source, Options.from_mapping(explicit_options))
    return resolved_source, options.model_copy(update={"scales": None})


def _expand_single_config(options: Options) -> PerturbationConfig:
    """Return the only perturbation config of `options`. Raise InputError if they expand to several."""
    configs = expand_grids(options.resolve_grids())
    if len(configs) > 1:
        raise InputError(
            f"the options expand to {len(configs):,} perturbation sets, and verify takes one. "
            "Give each option once, or use dualvnn compile and dualvnn run."
        )
    return configs[0]


def _get_default_output_directory(source: str | Path, image: str | PathLike[str] | None, options: Options) -> Path:
    """Return generated/verify/NAME, where NAME ends in a digest of `source` and `options`.

    Different requests get different directories, so they can run concurrently.
    """
    tokens = [naming.to_slug(Path(path).stem) for path in (source, image) if path is not None]
    return (
        GENERATED_DIRECTORY / "verify" / naming.build_name(*tokens, digest=compute_digest(source, options.model_dump()))
    ).absolute()
