"""The stored state of one boundary search, and the selection of the next scale to probe.

The field names of these records are the format of `searches/<id>.json`.
"""

import math
from typing import Annotated, Self

from pydantic import Field

from dualvnn.calibration.scalable_instance import MIN_SCALE
from dualvnn.files.records import JsonRecord
from dualvnn.verification.results import ArtifactPath, Outcome

ATTACK_FINDER = "the attack"

Scale = Annotated[float, Field(gt=0)]


class ProbeConfig(JsonRecord):
    """The verifier and the timeout, in seconds, of a probe."""

    name: str
    setup: str  # the verifier key: a digest of its path and settings, followed by the fingerprint of its code
    timeout: float


class Probe(JsonRecord):
    """One verifier call at one scale."""

    scale: Scale
    asker: ProbeConfig
    outcome: Outcome
    seconds: float
    vnnlib_sha256: str
    control: bool = False  # whether the instance was known to be sat, to test the verifier's soundness


class StoredWitness(JsonRecord):
    """A counterexample: its scale, its file in the answers directory, and the method or verifier that found it."""

    scale: Scale
    file: ArtifactPath
    finder: str


class BoundarySearch(JsonRecord):
    """The probes and the witness of one scalable instance."""

    format: int = 1
    attacked: bool = False
    witness: StoredWitness | None = None  # the witness with the smallest scale
    probes: tuple[Probe, ...] = ()

    @property
    def falsified_scale(self) -> float:
        """Return the scale of the witness, or infinity if there is none."""
        return self.witness.scale if self.witness else math.inf

    @property
    def largest_unsat_probe(self) -> Probe | None:
        """Return the unsat probe with the largest scale, or None."""
        return max(
            (probe for probe in self.probes if probe.outcome == "unsat"), key=lambda probe: probe.scale, default=None
        )

    @property
    def verified_scale(self) -> float:
        """Return the largest scale with an unsat probe, or 0 if there is none."""
        return self.largest_unsat_probe.scale if self.largest_unsat_probe else 0

    def list_unsound_probes(self) -> list[Probe]:
        """Return the probes that are unsound, or unsat at or above the falsified scale."""
        return [
            probe
            for probe in self.probes
            if probe.outcome == "unsound" or (probe.outcome == "unsat" and probe.scale >= self.falsified_scale)
        ]

    def filter_probes(self, excluded_keys: set[str], previous_count: int) -> Self:
        """Return a copy without the probes of the verifiers in `excluded_keys` and the errors of earlier runs.

        The first `previous_count` probes belong to earlier runs.
        """
        probes = (
            probe for index, probe in enumerate(self.probes) if index >= previous_count or probe.outcome != "error"
        )
        return self.model_copy(
            update={"probes": tuple(probe for probe in probes if probe.asker.setup not in excluded_keys)}
        )

    def select_next_scale(
        self, config: ProbeConfig, *, max_scale: float, tolerance: float, budget_seconds: float, jitter: float
    ) -> float | None:
        """Return the next scale to probe with `config`, at most `max_scale` if there is no witness.

        Returns None once both ends of the bracket are within the relative `tolerance`, or `budget_seconds` is used up.
        `jitter`, in [0, 1], prevents proofs at round scales, which would distinguish unsat instances from sat ones.
        """
        config_probes = [probe for probe in self.probes if probe.asker == config and not probe.control]
        if sum(probe.seconds for probe in config_probes) >= budget_seconds:
            return None
        # The undecided scales lie between two gaps: one above the verified scale, and one below the falsified scale.
        undecided_scales = [
            probe.scale for probe in config_probes if self.verified_scale < probe.scale < self.falsified_scale
        ]
        lower_gap_end = min(undecided_scales, default=self.falsified_scale)
        upper_gap_start = max(undecided_scales, default=self.verified_scale)
        target_ratio = 1 - tolerance
        gaps: list[tuple[float, float]] = []  # (ratio of the gap's ends, scale to probe)
        if self.verified_scale < target_ratio * lower_gap_end < math.inf and lower_gap_end > MIN_SCALE:
            # The attack's witness is usually at the boundary, so one proof just below it ends the search.
            step = (
                target_ratio
                if self.attacked and not config_probes
                else (0.65 - 0.1 * jitter) ** max(1, len(config_probes))
            )
            middle = math.sqrt(self.verified_scale * lower_gap_end) if config_probes else 0
            gaps.append(
                (
                    lower_gap_end / self.verified_scale if self.verified_scale else math.inf,
                    middle or step * lower_gap_end,
                )
            )
        if self.witness is None and upper_gap_start < max_scale:
            gaps.append((2, min(max_scale, 2 * upper_gap_start or 2 ** (jitter - 0.5))))
        elif (
            self.witness
            and not self.attacked
            and undecided_scales
            and upper_gap_start < target_ratio * self.falsified_scale
        ):
            gaps.append((self.falsified_scale / upper_gap_start, math.sqrt(upper_gap_start * self.falsified_scale)))
        return max(gaps)[1] if gaps else None
