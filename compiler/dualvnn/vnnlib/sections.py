"""Fast reading of the two long sections of a typical spec: its input declarations and its table of bounds.

A section is read with a few string operations if it has exactly the usual form. Otherwise the tokenizer reads it.
"""

import math
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, wraps
from operator import itemgetter
from typing import NamedTuple

from dualvnn.vnnlib.syntax import SExpression, parse_statements

_FIRST_DECLARATION, _DECLARATION_PREFIX = "\n(declare-const X_0 Real)\n", "\n(declare-const X_"
_BOUND_PREFIXES = ("\n(assert (<= X", "\n(assert (>= X")
_OPERATOR_SIGNS: dict[tuple[bytes, ...], tuple[int, int]] = {(b"(<=", b"(>="): (-1, 1), (b"(>=", b"(<="): (1, -1)}
_NUMBER_CHARACTERS = b"0123456789.eE+-"
_MAX_CACHED_LENGTH, _CACHE_SIZE = 1_500_000, 32


class SpecSections(NamedTuple):
    """Five consecutive parts of a spec. Each is empty or starts with a newline, except `head`."""

    head: str
    declarations: str  # from the declaration of X_0 to the last one of an input
    middle: str
    bounds: str  # from the first line that asserts a bound on an input to the last
    tail: str


@dataclass(frozen=True)
class InputDeclarations:
    """The declarations of X_0 to X_n in order, as the index of each name. `indices` is shared, so copy it."""

    indices: dict[str, int]


@dataclass(frozen=True)
class BoundTable:
    """Two bounds on each of the space-separated `names`, with the signs and values of `VariableBounds`."""

    names: str
    signs: array[int]
    values: array[float]


def cache_by_section[T](function: Callable[[str], T]) -> Callable[[str], T]:
    """Memoise `function` for sections that are not very long. A benchmark's specs often share whole sections."""
    cached_function = lru_cache(_CACHE_SIZE)(function)
    return wraps(function)(lambda text: (cached_function if len(text) <= _MAX_CACHED_LENGTH else function)(text))


def split_sections(text: str) -> SpecSections:
    """Split `text` at line ends. The content of the sections is not validated."""

    def find_line_end(position: int) -> int:
        return end if (end := text.find("\n", position + 1)) >= 0 else len(text)

    bounds_start = text.find("\n(assert (")
    if bounds_start < 0 or not text.startswith(_BOUND_PREFIXES, bounds_start):
        return SpecSections(text, "", "", "", "")
    bounds_stop = find_line_end(max(text.rfind(prefix, bounds_start) for prefix in _BOUND_PREFIXES))
    start = stop = text.find(_FIRST_DECLARATION, 0, bounds_start + 1)
    if start < 0:
        start = stop = bounds_start
    else:
        stop = find_line_end(text.rfind(_DECLARATION_PREFIX, start, bounds_start))
    return SpecSections(
        text[:start], text[start:stop], text[stop:bounds_start], text[bounds_start:bounds_stop], text[bounds_stop:]
    )


def parse_sections(sections: SpecSections) -> Iterator[SExpression | InputDeclarations | BoundTable]:
    """Yield the statements of `sections`. Raise SpecError if one of them is not a sequence of whole statements."""
    readers = (None, _read_declarations, None, _read_bound_table, None)
    for section, read_section in zip(sections, readers, strict=True):
        if section and read_section and (statement := read_section(section)):
            yield statement
        else:
            yield from parse_statements(section)


@cache_by_section
def _read_declarations(section: str) -> InputDeclarations | None:
    indices = {f"X_{index}": index for index in range(section.count("\n"))}
    is_usual = section == "\n(declare-const " + " Real)\n(declare-const ".join(indices) + " Real)"
    return InputDeclarations(indices) if is_usual else None


@cache_by_section
def _read_bound_table(section: str) -> BoundTable | None:
    """Return the table if `section` is only pairs of `(assert (<= NAME NUMBER))` and its opposite, in one order."""
    tokens = section.encode(errors="replace").split()
    pair_count, remainder = divmod(len(tokens), 8)
    signs, names = _OPERATOR_SIGNS.get((*tokens[1:6:4],)), tokens[2::8]
    numbers = tokens[3::4]
    distinct_numbers = dict.fromkeys(numbers)  # 8-bit images have few, and parsing a number takes longer than a lookup
    number_text = b" ".join([*distinct_numbers, b""])
    if (
        remainder
        or not signs
        or tokens[0::4].count(b"(assert") != 2 * pair_count
        or tokens[1::4] != tokens[1:6:4] * pair_count
        or tokens[6::8] != names
        or number_text.translate(None, _NUMBER_CHARACTERS) != b")) " * len(distinct_numbers)
    ):
        return None
    try:
        values = dict(zip(distinct_numbers, map(float, number_text.split(b")) ")[:-1]), strict=True))
    except ValueError:
        return None
    if not math.isfinite(sum(values.values())):
        return None
    name_text = b" ".join(names).decode(errors="replace")
    return BoundTable(name_text, array("b", signs) * pair_count, array("d", itemgetter(*numbers)(values)))
