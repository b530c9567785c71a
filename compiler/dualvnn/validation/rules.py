"""VNN-COMP's format rules for instances.csv, and the subset of VNN-LIB that every verifier parses."""

import re
from pathlib import Path
from typing import NamedTuple

from dualvnn.benchmark.manifest import INSTANCES_CSV_FILENAME
from dualvnn.files.reading import MB, read_bytes
from dualvnn.vnnlib.sections import SpecSections, cache_by_section

_MAX_INSTANCES_CSV_BYTES = 1000 * MB
_ROW_PATTERN = re.compile(r"(onnx/[^/\\,\x00]+\.onnx),(vnnlib/[^/\\,\x00]+\.vnnlib),([1-9]\d{0,8})")
_NUMBER_PATTERN = r"-?\d++\.\d++"


def _compile_spec_pattern(input_name: str, output_name: str, declaration: str) -> re.Pattern[str]:
    """Return a pattern that matches a sequence of portable statements. Each parameter is a regular expression."""
    bound = rf"\(assert \([<>]= {input_name} {_NUMBER_PATTERN}\)\)"
    comparison = rf"\s*+\(and \([<>]= {output_name} {output_name}\)\)"
    return re.compile(rf"(?:\n?{bound}|\s++|;.*+|{declaration}|\(assert\s++\(or(?:{comparison})++\s*+\)\s*+\))*+")


_SPEC_PATTERNS = {
    "1.0": _compile_spec_pattern(r"X_\d++", r"Y_\d++", r"\(declare-const [XY]_\d++ Real\)"),
    "2.0": _compile_spec_pattern(
        r"\w++\[[\d, ]++\]",
        r"\w++\[[\d, ]++\]",
        r"\(vnnlib-version <2\.0>\)|\(declare-network \w++(?:\s*+\(declare-(?:in|out)put [^()]++\))++\s*+\)",
    ),
}
_SECTION_MATCHERS = {version: cache_by_section(pattern.fullmatch) for version, pattern in _SPEC_PATTERNS.items()}


class StrictCsvRow(NamedTuple):
    """A row of instances.csv that satisfies the VNN-COMP rules: two relative paths and a timeout in seconds."""

    onnx: str
    vnnlib: str
    timeout: int


def read_strict_instances_csv(directory: Path) -> tuple[list[StrictCsvRow], list[str]]:
    """Read instances.csv in `directory`, and return its valid rows and a message for each rule violation."""
    content = read_bytes(directory / INSTANCES_CSV_FILENAME, "instance list", _MAX_INSTANCES_CSV_BYTES)
    text = content.decode(errors="replace")
    problems = [f"{INSTANCES_CSV_FILENAME} has CRLF line ends, not LF"] if "\r" in text else []
    rows: dict[tuple[str, str], StrictCsvRow] = {}
    for line_number, line in enumerate(text.splitlines(), 1):
        match = _ROW_PATTERN.fullmatch(line)
        if not match:
            problems.append(
                f"{INSTANCES_CSV_FILENAME} line {line_number} is not onnx/NAME,vnnlib/NAME,INTEGER: {line[:160]!r}"
            )
        elif (match[1], match[2]) in rows:
            problems.append(f"{INSTANCES_CSV_FILENAME} line {line_number} repeats an earlier pair")
        else:
            rows[match[1], match[2]] = StrictCsvRow(match[1], match[2], int(match[3]))
    return list(rows.values()), problems


def find_portability_error(sections: SpecSections, version: str) -> str | None:
    """Return a message for the first statement outside the portable subset of VNN-LIB `version`, or None."""
    if all(map(_SECTION_MATCHERS[version], sections)):
        return None
    text = "".join(sections)
    match = _SPEC_PATTERNS[version].match(text)
    end = match.end() if match else 0
    if end == len(text):
        return None
    line_number, statement = text.count("\n", 0, end) + 1, text[end : end + 80].partition("\n")[0]
    return (
        f"line {line_number} is not in the form that every parser reads (variable first, <= or >=, plain decimals "
        f"with a point, one final disjunction): {statement!r}"
    )
