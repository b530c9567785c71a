"""Stored verifier results, and their validation against replayed witnesses.

Only measurements are stored. `validate_result` derives the outcome each time they are read, from the result's own
replay and any counterexample known for the same instance.

A later release may add fields that have defaults. Any other change needs a new FORMAT_VERSION, and a reader for the
current one.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints

from dualvnn.files.reading import MB, read_bytes
from dualvnn.files.records import JsonRecord
from dualvnn.hashing import combine_hashes, compute_digest
from dualvnn.reference.replay import INPUT_TOLERANCE, Replay, exceeds_margin_tolerance, is_confirmed_counterexample
from dualvnn.verifiers import Device, Verdict, Verifier
from dualvnn.verifiers.fingerprint import compute_fingerprint
from dualvnn.verifiers.solving import supports_fork_server

FORMAT_VERSION = 1
FALSIFIER = "falsifier"  # the name of the falsifier in results, which no verifier may have

# A path relative to the results directory.
ArtifactPath = Annotated[str, StringConstraints(pattern=r"^(logs|witnesses)/[\w.-]+$")]
UNSOUND_MARGIN = -1e-3  # relative to the output scale; a witness with a lower margin is unsound

Outcome = Literal["sat", "unsat", "timeout", "unknown", "unconfirmed", "error", "unsound"]


class VerifierIdentity(JsonRecord):
    """A verifier's name, code fingerprint and every setting that can affect its verdict."""

    name: str
    adapter: str
    entry: str
    vnnlib: str
    args: tuple[str, ...]
    config_sha256: str | None
    tuned: bool
    device: Device
    fingerprint: str | None = None  # of the verifier's code; the first release stored none
    fork_server: bool = False  # if true, the times exclude the verifier's start-up

    @classmethod
    def from_verifier(cls, verifier: Verifier, device: Device, *, cold: bool = True) -> Self:
        """Return the identity of `verifier` on `device`, hashing its configuration file and its code.

        Unless `cold` is set, the verifier runs through a fork server if it supports one.
        """
        config = read_bytes(verifier.config, "settings file", 10 * MB) if verifier.config else None
        return cls(
            name=verifier.name,
            adapter=verifier.adapter,
            entry=str(verifier.entry),
            vnnlib=verifier.vnnlib,
            args=verifier.args,
            config_sha256=hashlib.sha256(config).hexdigest() if config else None,
            tuned=verifier.tuned,
            device=device,
            fingerprint=compute_fingerprint(verifier),
            fork_server=not cold and supports_fork_server(verifier),
        )

    @classmethod
    def from_falsifier(cls, device: Device, *, has_attack: bool) -> Self:
        """Return the identity under which the falsifier's results are stored, apart from every verifier's."""
        return cls(
            name=FALSIFIER,
            adapter=FALSIFIER,
            entry="",
            vnnlib="",
            args=() if has_attack else ("no attack",),
            config_sha256=None,
            tuned=True,
            device=device,
        )

    @property
    def has_attack(self) -> bool:
        """Whether this is the falsifier with its gradient attack."""
        return self.adapter == FALSIFIER and not self.args

    def compute_verifier_key(self) -> str:
        """Return a key of this verifier's code and settings that is independent of any instance and timeout."""
        return self.compute_job_key(("", ""), 0)

    def compute_job_key(self, hashes: tuple[str, str], timeout: float) -> str:
        """Return the storage key for this verifier on the instance with `hashes`, with `timeout` in seconds.

        The fields are listed explicitly, so that adding a field does not invalidate existing keys.
        """
        settings = (self.config_sha256, self.tuned, self.device, float(timeout), *self.args)
        mode = ("fork server",) if self.fork_server else ()
        key = compute_digest(*mode, *hashes, self.name, self.adapter, self.entry, self.vnnlib, *settings)[:32]
        return f"{key}_{self.fingerprint[:16]}" if self.fingerprint else key

    @property
    def version_label(self) -> str:
        return f"version {self.fingerprint[:8]}" if self.fingerprint else "unrecorded version"


def strip_fingerprint(key: str) -> str:
    """Return the job `key` without its fingerprint suffix, which is the same for all versions of the verifier."""
    return key.partition("_")[0]


class StoredResult(JsonRecord):
    """The record of one job attempt: its inputs, the verifier's verdict, timings and the witness replay."""

    format: int = FORMAT_VERSION
    attempt: Annotated[int, Field(ge=1)]
    onnx: str
    vnnlib: str
    onnx_sha256: str
    vnnlib_sha256: str
    weights_sha256: str | None = None  # of the network's external weight files
    verifier: VerifierIdentity
    timeout: float
    verdict: Verdict  # as the verifier reported it, before validation
    reason: str | None = None  # for an error, a witness that could not be replayed, or an unchecked `unsat`
    wall_seconds: float = 0.0
    prepare_seconds: float = 0.0
    solve_seconds: float | None = None
    branches: int | None = None
    peak_memory: int = 0  # bytes
    finished: str  # ISO 8601, in UTC
    log: ArtifactPath | None = None
    witness: ArtifactPath | None = None
    replay: Replay | None = None
    method: str | None = None  # how the falsifier found the witness

    @property
    def hashes(self) -> tuple[str, str]:
        """The (network, spec) hashes that identify the instance, as in `BenchmarkInstance.hashes`."""
        return combine_hashes(self.onnx_sha256, self.weights_sha256), self.vnnlib_sha256

    @property
    def is_late(self) -> bool:
        """Whether a sat or unsat verdict came after the timeout, which VNN-COMP scores as a timeout.

        The time is rounded to milliseconds, as in results.csv.
        """
        is_verifier_answer = self.verdict in ("sat", "unsat") and self.verifier.adapter != FALSIFIER
        return is_verifier_answer and round(self.wall_seconds, 3) > self.timeout

    @property
    def key(self) -> str:
        return self.verifier.compute_job_key(self.hashes, self.timeout)


@dataclass(frozen=True)
class ValidatedResult:
    """A stored result, and its outcome after validation against replayed witnesses."""

    outcome: Outcome
    reason: str | None  # for unconfirmed, error and unsound
    result: StoredResult


def index_counterexamples(results: Iterable[StoredResult]) -> dict[tuple[str, str], StoredResult]:
    """Map each instance's hashes to one of `results` whose witness is a confirmed counterexample."""
    # Later entries overwrite earlier ones, so a verifier's witness takes precedence over a spot check's.
    sorted_results = sorted(results, key=lambda result: result.verdict == "sat")
    return {result.hashes: result for result in sorted_results if is_confirmed_counterexample(result.replay)}


def validate_result(result: StoredResult, counterexample_result: StoredResult | None) -> ValidatedResult:
    """Return the outcome of `result`.

    `counterexample_result` is a result with a confirmed counterexample for the same instance, or None. It makes an
    "unsat" verdict unsound.
    """
    if result.verdict == "sat":
        return ValidatedResult(*_validate_sat_result(result), result)
    if (
        result.verdict == "unsat"
        and counterexample_result
        and counterexample_result.replay
        and counterexample_result.replay.inside
    ):
        source_name = counterexample_result.verifier.name if counterexample_result.verdict == "sat" else "a spot check"
        reason = (
            f"the verifier returned unsat, but {source_name} found a counterexample inside the box, "
            f"with a margin of {counterexample_result.replay.inside.margin:.3g} ({counterexample_result.witness})"
        )
        return ValidatedResult("unsound", reason, result)
    if result.verdict == "unsat" and result.replay and result.replay.given and result.replay.accepted:
        reason = (
            f"the verifier returned unsat, but a spot check found a near tie inside the box, with a margin of "
            f"{result.replay.given.margin:.3g} ({result.witness}). VNN-COMP accepts that as a counterexample"
        )
        return ValidatedResult("unconfirmed", reason, result)
    return ValidatedResult(result.verdict, result.reason, result)


def _validate_sat_result(result: StoredResult) -> tuple[Outcome, str | None]:
    """Return (outcome, reason) for the "sat" verdict in `result`, from the replay of the witness."""
    replay = result.replay
    if replay is None:
        return "unconfirmed", result.reason or "the verifier returned sat without a witness"
    if replay.given is None:
        return "unsound", f"the witness is {replay.outside:.3g} outside the box; the rules allow {INPUT_TOLERANCE:g}"
    margin = replay.given.margin
    if margin < UNSOUND_MARGIN * replay.given.scale:
        return "unsound", f"the witness is not a counterexample: the margin is {margin:.3g}"
    if not exceeds_margin_tolerance(replay.given):
        return "unconfirmed", f"the witness is a near tie: the margin is {margin:.3g}"
    if not is_confirmed_counterexample(replay):
        return "unconfirmed", (
            f"the witness is {replay.outside:.3g} outside the box, and has no clear margin when clipped to it"
        )
    if replay.picture and replay.picture.exact.margin <= 0:
        return "unconfirmed", (
            f"the source network gives the witness a margin of {replay.picture.exact.margin:.3g}, and the instance "
            f"{margin:.3g}; run dualvnn check on the benchmark"
        )
    return "sat", None
