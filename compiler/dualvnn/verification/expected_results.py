"""The schema of answers.json: the expected verdicts and robustness brackets that `calibrate` has established."""

import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import Field

from dualvnn.benchmark.instances import BenchmarkInstance
from dualvnn.errors import InputError
from dualvnn.files.csv_tables import format_csv_table
from dualvnn.files.records import JsonRecord, read_record
from dualvnn.formatting import format_count
from dualvnn.perturbations.configs import Perturbation
from dualvnn.reference.replay import is_confirmed_counterexample
from dualvnn.verification.results import ArtifactPath, StoredResult, ValidatedResult

ANSWERS_FILENAME, BRACKETS_FILENAME = "answers.json", "brackets.csv"

ExpectedVerdict = Literal["sat", "unsat", "open"]

_BRACKET_COLUMNS = ("network", "image", "verified_scale", "falsified_scale", "instance", "scale", "verdict")

logger = logging.getLogger(__name__)


class Bracket(JsonRecord):
    """Bounds on the scale of a perturbation at which an image is first misclassified.

    Robustness is verified up to the scale `proved`, and falsified at the scale `broken` and above.
    """

    network: str  # `network` and `image` are the `name` fields of the manifest's records
    image: str
    perturbation: Perturbation  # at scale 1
    proved: float | None
    broken: float | None  # 0 if the centre of the box is already misclassified


class ExpectedResult(JsonRecord):
    """The known verdict of one calibrated instance, and the evidence for it."""

    name: str
    onnx_sha256: str
    vnnlib_sha256: tuple[str, ...]  # one per VNN-LIB version
    verdict: ExpectedVerdict
    scale: float
    bracket: Bracket
    by: str | None = None  # the verifier that proved it, or the method that found its witness
    witness: ArtifactPath | None = None  # relative to the answers directory
    margin: float | None = None
    survives_sampling: bool | None = None  # for sat: whether random corners and points gave no counterexample


class ExpectedResults(JsonRecord):
    """The content of answers.json."""

    format: int = 1
    instances: list[ExpectedResult] = Field(default_factory=list)  # in the benchmark's order
    # Instances of replaced benchmarks, which may already have been distributed.
    earlier: list[ExpectedResult] = Field(default_factory=list)
    brackets: list[Bracket] = Field(default_factory=list)  # of every probed image, selected for the benchmark or not

    def find_by_hashes(self, hashes: tuple[str, str]) -> ExpectedResult | None:
        """Return the expected result of the instance with these (network, spec) `hashes`, or None."""
        return self._results_by_hashes.get(hashes)

    def compare_with_expected(self, validated: ValidatedResult) -> ValidatedResult:
        """Return `validated`, with the outcome changed to "unsound" if it contradicts the expected verdict."""
        result, expected = validated.result, self.find_by_hashes(validated.result.hashes)
        if expected and expected.verdict == "sat" and validated.outcome == "unsat":
            reason = f"the verifier returned unsat, but the known answer is sat, with a margin of {expected.margin:.3g}"
            return ValidatedResult("unsound", f"{reason} ({expected.witness} in the answers directory)", result)
        # A witness with a near-zero margin stays unconfirmed: it may be valid within VNN-COMP's tolerance.
        if expected and expected.verdict == "unsat" and validated.outcome == "unconfirmed" and not result.witness:
            return ValidatedResult(
                "unsound",
                f"the verifier returned sat without a witness, but {expected.by} proved the instance unsat",
                result,
            )
        return validated

    def describe_refutation(self, result: StoredResult) -> str | None:
        """Return an error message if the witness of `result` refutes an expected "unsat", or else None."""
        expected = self.find_by_hashes(result.hashes)
        if expected and expected.verdict == "unsat" and is_confirmed_counterexample(result.replay):
            return (
                f"{expected.by} proved the instance unsat, but {result.witness} is a counterexample. "
                "Calibrate with another verifier into a new directory: a rerun in the old one would keep that proof."
            )
        return None

    def discard_proofs(self, verifier_names: set[str]) -> ExpectedResults:
        """Return a copy in which every "unsat" proved by one of `verifier_names` is "open".

        Brackets do not record their verifier, so all lose `proved` if any current instance is affected.
        """

        def is_discarded(expected: ExpectedResult) -> bool:
            return expected.verdict == "unsat" and expected.by in verifier_names

        def reopen_results(expected_results: list[ExpectedResult]) -> list[ExpectedResult]:
            return [
                expected.model_copy(update={"verdict": "open", "by": None}) if is_discarded(expected) else expected
                for expected in expected_results
            ]

        brackets = self.brackets
        if any(map(is_discarded, self.instances)):
            brackets = [bracket.model_copy(update={"proved": None}) for bracket in brackets]
        return ExpectedResults(
            instances=reopen_results(self.instances), earlier=reopen_results(self.earlier), brackets=brackets
        )

    def group_brackets(self) -> dict[tuple[str, Perturbation], list[Bracket]]:
        """Return the brackets grouped by (network name, perturbation)."""
        groups: dict[tuple[str, Perturbation], list[Bracket]] = {}
        for bracket in self.brackets:
            groups.setdefault((bracket.network, bracket.perturbation), []).append(bracket)
        return groups

    def format_brackets_csv(self) -> str:
        """Return the text of brackets.csv: one row per bracket, with the scale and verdict of its instance, if any."""
        results = {_get_bracket_key(expected.bracket): expected for expected in self.instances}
        perturbation_fields = list(Perturbation.model_fields)
        rows = []
        for bracket in self.brackets:
            perturbation = bracket.perturbation.model_dump(mode="json")
            expected = results.get(_get_bracket_key(bracket))
            rows.append(
                (bracket.network, bracket.image, bracket.proved, bracket.broken)
                + ((expected.name, expected.scale, expected.verdict) if expected else (None,) * 3)
                + tuple(map(perturbation.get, perturbation_fields))
            )
        return format_csv_table([*_BRACKET_COLUMNS, *perturbation_fields], rows)

    @cached_property
    def _results_by_hashes(self) -> dict[tuple[str, str], ExpectedResult]:
        return {
            (expected.onnx_sha256, spec_sha256): expected
            for expected in self.earlier + self.instances
            for spec_sha256 in expected.vnnlib_sha256
        }


def _get_bracket_key(bracket: Bracket) -> Bracket:
    """Return `bracket` without `proved`, which `discard_proofs` clears only in the list of brackets."""
    return bracket.model_copy(update={"proved": None})


def compute_decided_fractions(brackets: list[Bracket], scale: float) -> tuple[float, float]:
    """Return the fractions of `brackets` that are verified and that are falsified at `scale`."""
    proved = sum(bracket.proved is not None and scale <= bracket.proved for bracket in brackets)
    broken = sum(bracket.broken is not None and scale >= bracket.broken for bracket in brackets)
    return proved / len(brackets), broken / len(brackets)


def get_answers_directory(benchmark_directory: Path) -> Path:
    """Return the default answers directory, `benchmark_directory` + ".answers".

    It is outside the benchmark so that the benchmark can be distributed without its answers.
    """
    return Path(f"{os.path.realpath(benchmark_directory)}.answers")


def load_expected_results(instances: list[BenchmarkInstance], answers_path: Path | None) -> ExpectedResults:
    """Return the expected results for `instances`, from `answers_path` or else the default answers directory.

    Raise InputError if `answers_path` is given and matches no instance. Log a warning if some instances are unmatched.
    """
    expected_results = find_expected_results(instances[0].directory, answers_path)
    unmatched_count = sum(expected_results.find_by_hashes(instance.hashes) is None for instance in instances)
    if answers_path and unmatched_count == len(instances):
        raise InputError(
            f"the answers in {answers_path} are about other instances. Give this benchmark's, or drop --answers."
        )
    if expected_results.instances and unmatched_count:
        logger.warning(
            f"the known answers omit {format_count(unmatched_count, 'instance')}, "
            "whose files differ from the calibrated ones."
        )
    return expected_results


def find_expected_results(benchmark_directory: Path, answers_path: Path | None = None) -> ExpectedResults:
    """Read the expected results from `answers_path`, or else from the default directory for `benchmark_directory`.

    `answers_path` is a directory or its answers.json, and must exist. A missing default gives empty results.
    """
    directory = answers_path or get_answers_directory(benchmark_directory)
    path = directory if directory.name == ANSWERS_FILENAME else directory / ANSWERS_FILENAME
    if answers_path and not os.path.lexists(path):
        raise InputError(
            f"{answers_path} has no {ANSWERS_FILENAME}. Give the answers directory that dualvnn calibrate wrote."
        )
    return read_expected_results(path)


def read_expected_results(path: Path) -> ExpectedResults:
    """Parse the answers.json at `path`. Return empty results if the file does not exist."""
    hint = "Restore it, or delete it and run dualvnn calibrate again."
    return read_record(ExpectedResults, path, hint) if os.path.lexists(path) else ExpectedResults()
