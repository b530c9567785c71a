"""Parsing of verifier output: a verdict keyword, then a counterexample in VNN-LIB 1.0 or 2.0 syntax."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.files.reading import read_text
from dualvnn.verifiers.records import Verdict
from dualvnn.verifiers.supervisor import STDOUT_BYTES
from dualvnn.vnnlib.counterexamples import CounterexampleError, parse_counterexample

_VERDICT_KEYWORDS: dict[str, Verdict] = {
    "sat": "sat",
    "violated": "sat",
    "unsat": "unsat",
    "holds": "unsat",
    "timeout": "timeout",
    "timed-out": "timeout",
    "unknown": "unknown",
    # NeuralSAT stopped at its iteration or bound threshold, or rejected its own counterexample.
    "early_stop": "unknown",
    "invalid_counterexample": "unknown",
}


class OutputParseError(Exception):
    """The verifier's output is missing or invalid. The message completes the sentence "the verifier ..."."""


@dataclass(frozen=True, eq=False)
class VerifierOutput:
    """The verdict, counterexample and statistics that a verifier reports, not yet validated."""

    verdict: Verdict
    witness: FloatArray | None = None
    outputs: FloatArray | None = None
    solve_seconds: float | None = None
    branches: int | None = None


def read_result_file(path: Path, input_count: int) -> VerifierOutput:
    """Parse the result file at `path`. Raise OutputParseError if it is missing, empty, too large or malformed."""
    if not path.is_file() or not path.stat().st_size:
        raise OutputParseError("produced no result")
    try:
        text = read_text(path, "result", STDOUT_BYTES)
    except InputError:
        raise OutputParseError("produced a result that is too long, or is not text") from None
    return parse_output(text, input_count)


def parse_output(text: str, input_count: int) -> VerifierOutput:
    """Parse the verdict on the first line of `text` and, for `sat`, a counterexample of `input_count` values."""
    first_line, _, assignment_text = text.strip().partition("\n")
    keyword = first_line.strip().lower()
    if keyword.startswith("error"):
        raise OutputParseError(f"reported {quote_excerpt(first_line)}")
    if keyword not in _VERDICT_KEYWORDS:
        raise OutputParseError(f"reported {quote_excerpt(first_line)}, which is not a verdict")
    if _VERDICT_KEYWORDS[keyword] != "sat" or not assignment_text.strip():
        return VerifierOutput(_VERDICT_KEYWORDS[keyword])
    try:
        witness, outputs = parse_counterexample(assignment_text)
    except CounterexampleError as error:
        raise OutputParseError(str(error)) from None
    return build_sat_output(witness, outputs, input_count)


def build_sat_output(witness: list[str], outputs: list[str], input_count: int) -> VerifierOutput:
    """Return a `sat` output from numeric tokens.

    Raise OutputParseError unless `witness` has `input_count` tokens and every token is a finite number.
    """
    if len(witness) != input_count:
        raise OutputParseError(f"gave a counterexample with {len(witness)} values for {input_count} inputs")
    return VerifierOutput("sat", _parse_floats(witness), _parse_floats(outputs) if outputs else None)


def find_last_float(pattern: str, log: str) -> float | None:
    """Return the group of the last match of `pattern` in `log` as a float, or None if absent or not numeric."""
    matches = re.findall(pattern, log, re.MULTILINE)
    try:
        return float(matches[-1])
    except IndexError, ValueError:
        return None


def find_last_integer(pattern: str, log: str) -> int | None:
    """Return the group of the last match of `pattern` in `log` as an integer, or None if there is no match."""
    matches = re.findall(pattern, log, re.MULTILINE)
    return int(matches[-1]) if matches else None


def quote_excerpt(text: str, max_length: int = 60) -> str:
    """Return `text` truncated to `max_length` characters and quoted, so that it is safe to print."""
    text = text.strip()
    return repr(text if len(text) <= max_length else f"{text[:max_length]}...")


def _parse_floats(tokens: list[str]) -> FloatArray:
    values = np.empty(len(tokens))
    for index, token in enumerate(tokens):
        try:
            values[index] = float(token)
        except ValueError:
            values[index] = np.nan
        if not math.isfinite(values[index]):
            raise OutputParseError(f"gave a counterexample that contains {quote_excerpt(token)}")
    return values
