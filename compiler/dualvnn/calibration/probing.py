"""The boundary search: a gradient attack, then rounds of one verifier call per unfinished instance."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from dualvnn.arrays import FloatArray
from dualvnn.calibration.scalable_instance import MIN_SCALE, ScalableInstance
from dualvnn.calibration.search import ATTACK_FINDER, BoundarySearch, Probe, ProbeConfig
from dualvnn.calibration.store import CalibrationStore
from dualvnn.errors import InputError, UnsoundError
from dualvnn.falsification.falsifier import falsify_property, is_attack_available
from dualvnn.formatting import format_count, track_progress
from dualvnn.graphs.runtime import GraphError
from dualvnn.hashing import create_seeded_rng
from dualvnn.reference.replay import replay_witness
from dualvnn.verification.results import ValidatedResult, strip_fingerprint
from dualvnn.verification.store import ResultStore
from dualvnn.verification.summary import RunResult

ProbeRequest = tuple[ScalableInstance, float]  # an instance and a scale

logger = logging.getLogger(__name__)


def attack_instances(
    instances: list[ScalableInstance], store: CalibrationStore, device: str, *, progress: bool
) -> None:
    """Run the gradient attack on each of `instances` that has not been attacked, and save the witnesses in `store`.

    Logs a warning and skips the attack if torch is not installed or a network is not differentiable.
    """
    pending_instances = [instance for instance in instances if not store.get_search(instance).attacked]
    if not pending_instances:
        return
    if not is_attack_available():
        logger.warning(
            "torch or onnx2pytorch is not installed, so the attack is skipped and more verifier calls are needed. "
            "Install the extra [attack]."
        )
        return
    unsupported_networks = set()
    for instance in track_progress(pending_instances, "Attacking", len(pending_instances), enabled=progress):
        network = instance.job.image.network
        try:
            candidate = attack_instance(instance, device)
        except GraphError as error:
            if network not in unsupported_networks:
                logger.warning(
                    f"cannot attack {network.record.name}: {error}. The verifier must find its counterexamples."
                )
            unsupported_networks.add(network)
            continue
        if candidate:
            store.update_witness(instance, *candidate, ATTACK_FINDER)
        store.update_search(instance, attacked=True)


def attack_instance(
    instance: ScalableInstance, device: str, batch_size: int = 27, step_count: int = 120
) -> tuple[FloatArray, float] | None:
    """Return a candidate counterexample and its scale, or None. Raises GraphError if the graph has no gradients."""
    # This module imports torch, which is optional.
    from dualvnn.falsification.attack import ScalableBounds, run_gradient_attack

    center = instance.compute_exact_bounds(0)[0]
    # A noise-only box is clipped to the pixel range, so the slopes are measured at the minimum scale.
    slopes = (instance.compute_exact_bounds(MIN_SCALE) - center) / MIN_SCALE
    bounds = ScalableBounds(center, slopes, instance.compute_bounds(instance.max_scale), MIN_SCALE, instance.max_scale)
    rng = create_seeded_rng("attack", instance.id)
    return run_gradient_attack(
        instance.onnx_path, bounds, instance.base_instance.label, rng, device, batch_size, step_count
    )


@dataclass(frozen=True)
class ProbeScheduler:
    """Runs rounds of probes for `instances` with one verifier, and records the outcomes in `store`."""

    instances: list[ScalableInstance]
    store: CalibrationStore
    config: ProbeConfig
    # Compiles and verifies the requests. The hashes are `searched_hashes` of `run`.
    run_probes: Callable[[list[ProbeRequest], set[tuple[str, str]]], RunResult]
    tolerance: float  # the relative gap at which a search ends
    budget_seconds: float  # verifier time per instance
    _searched_probes: set[ProbeRequest] = field(default_factory=set, init=False)
    _unfalsified_hashes: set[tuple[str, str]] = field(default_factory=set, init=False)  # of probes' network and spec

    def run_searches(self) -> dict[ScalableInstance, BoundarySearch]:
        """Probe until every search has converged or used its budget, and return the search of each instance.

        The result excludes probes by unsound verifiers and by other versions of this one. Raises UnsoundError if this
        verifier has returned a wrong verdict.
        """
        self._adopt_unversioned_probes()
        # As in `run`, probes that failed in an earlier run are retried: the cause, such as --memory, may be fixed.
        previous_probe_counts = {instance: len(self.store.get_search(instance).probes) for instance in self.instances}
        while True:
            searches = self._get_trusted_searches(previous_probe_counts)
            probe_requests = [
                (instance, scale)
                for instance, search in searches.items()
                if (scale := self._select_next_scale(instance, search))
            ]
            if not probe_requests:
                return searches
            falsified_flags = [self._falsify_probe(*request) for request in probe_requests]
            if any(falsified_flags):  # a new witness changes the scales to probe
                continue
            logger.info(f"Next round: {format_count(len(probe_requests), 'probe')}.")
            control_requests = self._select_control_probes(searches)
            run_result = self.run_probes(control_requests + probe_requests, self._unfalsified_hashes)
            (validated_results,) = run_result.findings.values()
            self._require_working_verifier(validated_results, run_result)
            for index, ((instance, scale), validated_result) in enumerate(
                zip(control_requests + probe_requests, validated_results, strict=True)
            ):
                self._record_probe(
                    instance,
                    scale,
                    validated_result,
                    ResultStore(run_result.directory),
                    control=index < len(control_requests),
                )

    def _falsify_probe(self, instance: ScalableInstance, scale: float) -> bool:
        """Search the box of `instance` at `scale` without a verifier, and return whether that gave a better witness."""
        if (instance, scale) in self._searched_probes:
            return False
        self._searched_probes.add((instance, scale))
        previous_scale = self.store.get_search(instance).falsified_scale
        problem = instance.build_falsification_problem(scale)
        result = falsify_property(problem, attack_device=None)
        if result.method:
            self.store.update_witness(instance, result.point, scale, f"the {result.method}")
        elif not replay_witness(result.point, problem.vnnlib_property, problem.runner, None).accepted:
            # After a near tie, `run` must search again: it stores that point with an unsat verdict.
            onnx_sha256 = instance.base_instance.onnx.sha256
            self._unfalsified_hashes.update((onnx_sha256, sha256) for sha256 in instance.compute_spec_hashes(scale))
        return self.store.get_search(instance).falsified_scale < previous_scale

    def _adopt_unversioned_probes(self) -> None:
        """Attribute the probes that were stored without a fingerprint to the installed version, so that they resume."""
        unversioned_key, probe_count = strip_fingerprint(self.config.setup), 0
        for instance_id, search in self.store.searches.items():
            probes = list(search.probes)
            for index, probe in enumerate(probes):
                if probe.asker.setup == unversioned_key:
                    config = probe.asker.model_copy(update={"setup": self.config.setup})
                    probes[index] = probe.model_copy(update={"asker": config})
                    probe_count += 1
            if tuple(probes) != search.probes:
                self.store.save_search(instance_id, search.model_copy(update={"probes": tuple(probes)}))
        if probe_count:
            logger.warning(
                f"resuming from {format_count(probe_count, 'probe')} by an unrecorded version of {self.config.name}. "
                "To repeat them with the installed version, set --answers to a new directory."
            )

    def _find_other_versions(self) -> set[str]:
        """Return the stored verifier keys that differ from this verifier's key only in the fingerprint."""
        verifier_keys = {probe.asker.setup for search in self.store.searches.values() for probe in search.probes}
        unversioned_key = strip_fingerprint(self.config.setup)
        return {
            verifier_key for verifier_key in verifier_keys if strip_fingerprint(verifier_key) == unversioned_key
        } - {self.config.setup}

    def _get_trusted_searches(
        self, previous_probe_counts: dict[ScalableInstance, int]
    ) -> dict[ScalableInstance, BoundarySearch]:
        """Return each instance's search without the probes of unsound verifiers, other versions and earlier errors.

        Raises UnsoundError if this verifier has a stored probe with a wrong verdict.
        """
        for instance_id, search in self.store.searches.items():
            for probe in search.list_unsound_probes():
                if probe.asker.setup == self.config.setup:
                    names = (str(instance) for instance in self.instances if instance.id == instance_id)
                    name = next(names, "an image of an earlier run")
                    raise UnsoundError(
                        f"{self.config.name} gave a wrong answer for {name} at scale {probe.scale:.4g}, so none of its "
                        f"proofs can be trusted. Its logs are in {self.store.directory}. Use another verifier."
                    )
        verifier_keys = {config.setup for config in self.store.find_unsound_configs()} | self._find_other_versions()
        return {
            instance: self.store.get_search(instance).filter_probes(verifier_keys, previous_probe_counts[instance])
            for instance in self.instances
        }

    def _select_next_scale(self, instance: ScalableInstance, search: BoundarySearch) -> float | None:
        jitter = self.store.sample_uniform("probe", instance.job.image.id)
        return search.select_next_scale(
            self.config,
            max_scale=instance.max_scale,
            tolerance=self.tolerance,
            budget_seconds=self.budget_seconds,
            jitter=jitter,
        )

    def _list_verifier_probes(self) -> list[Probe]:
        return [
            probe
            for instance in self.instances
            for probe in self.store.get_search(instance).probes
            if probe.asker.setup == self.config.setup
        ]

    def _select_control_probes(self, searches: dict[ScalableInstance, BoundarySearch]) -> list[ProbeRequest]:
        """Return one (instance, scale) that is known to be sat, or none if this verifier has already been tested.

        All other probes are below the falsified scales, where a wrong unsat verdict cannot be detected.
        """
        probes = (probe for search in searches.values() for probe in search.probes)
        if any(
            probe.asker.setup == self.config.setup and (probe.control or probe.outcome == "sat") for probe in probes
        ):
            return []
        return [(instance, search.falsified_scale) for instance, search in searches.items() if search.witness][:1]

    def _require_working_verifier(self, validated_results: list[ValidatedResult], run_result: RunResult) -> None:
        """Raise InputError if every probe in this verifier's first round ended in an error."""
        if not self._list_verifier_probes() and all(
            validated_result.outcome == "error" for validated_result in validated_results
        ):
            log_path = validated_results[0].result.log
            log_hint = f" See {run_result.directory / log_path}." if log_path else ""
            raise InputError(f"{self.config.name} failed on every instance: {validated_results[0].reason}.{log_hint}")

    def _record_probe(
        self,
        instance: ScalableInstance,
        scale: float,
        validated_result: ValidatedResult,
        result_store: ResultStore,
        *,
        control: bool,
    ) -> None:
        """Store the outcome of the probe of `instance` at `scale`, and its witness if it has one."""
        result = validated_result.result
        if result.replay and (point := result_store.load_witness(result)) is not None:
            self.store.update_witness(
                instance, point, scale, self.config.name if result.verdict == "sat" else "a spot check"
            )
        probe = Probe(
            scale=scale,
            asker=self.config,
            outcome=validated_result.outcome,
            seconds=result.wall_seconds,
            vnnlib_sha256=result.vnnlib_sha256,
            control=control,
        )
        self.store.update_search(instance, probes=(*self.store.get_search(instance).probes, probe))
