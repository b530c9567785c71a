"""The tokenizer and S-expression parser for VNN-LIB text.

Most of a spec consists of declarations and constant bounds. A consecutive run of them is matched as one token and split
later with string methods, which is several times faster than building a list for each statement.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_DEPTH = 100
MAX_STATEMENT_TOKENS = 10_000_000
_MAX_QUOTED_LENGTH = 60
_BYTE_ORDER_MARK = "\ufeff"

NUMBER_PATTERN = r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
INDEX_PATTERN = r"(?:0|[1-9]\d{0,17})"
OPERATOR_SIGNS = {"<=": -1, "<": -1, "=": 0, "==": 0, ">=": 1, ">": 1}  # the sign of left minus right

# Each quantifier is possessive or bounded, so matching takes linear time and constant memory.
_VALUE = r"(?:[-+.\d][-+.\deE]*+|\(- [.\d][-+.\deE]*+\))"
_VARIABLE = r"[A-Za-z]\w*+(?:\[(?:[\d,]++\]|\d++(?:, \d++){1,8}\]))?"
_BOUND = rf"\(\s*+[<>=]=?\s++(?:{_VARIABLE}\s++{_VALUE}|{_VALUE}\s++{_VARIABLE})\s*+\)\s*+"
_TOKEN = re.compile(
    rf"(?P<asserted>(?:\(\s*+assert\s*+(?:{_BOUND}|\(\s*+and\s*+{_BOUND}{_BOUND}\)\s*+)\)\s*+){{1,512}})"
    rf"|(?P<bounds>(?:{_BOUND}){{1,512}})"
    rf"|(?P<declared>(?:\(\s*+declare-const\s++X_{INDEX_PATTERN}\s++Real\s*+\)\s*+){{1,512}})"
    r"|(?P<open>\()"
    r"|(?P<close>\))"
    r"|(?P<comment>;[^\r\n]*+)"
    r"|(?P<index>\[[^][()]*+\])"
    r'|(?P<word>"[^"]*+"|[^][\s();"]++)'
    r"|(?P<stray>\S)",
    re.ASCII,
)
_COMMENT_OR_WHITESPACE = re.compile(r";[^\r\n]*+|\s++")
_ASSERT_OR_AND_PREFIX = re.compile(r"\(\s*+(?:assert|and)")
_STRING_OR_COMMENT = re.compile(r'("[^"\r\n]*")|;[^\r\n]*')
_ELEMENT_TYPE = re.compile(r"(\(\s*declare-(?:input|hidden|output)\s+[^\s()]+\s+)\w+")
_PARENTHESES_TO_SPACES = str.maketrans("()", "  ")


class SpecError(Exception):
    """The spec is invalid. The message completes "the spec NAME ..."."""


@dataclass(frozen=True)
class BoundRun:
    """The text of a conjunction of consecutive comparisons, each of one variable with one number."""

    text: str

    def split_columns(self) -> tuple[list[str], list[str], list[str]]:
        """Return the operators, the left operands and the right operands, as three parallel lists."""
        text = self.text.replace("(assert", " ")
        if "and" in text or "assert" in text:
            text = _ASSERT_OR_AND_PREFIX.sub(" ", text)
        tokens = text.replace("(- ", "-").replace(", ", ",").translate(_PARENTHESES_TO_SPACES).split()
        return tokens[0::3], tokens[1::3], tokens[2::3]


@dataclass(frozen=True)
class InputDeclarationRun:
    """The text of consecutive VNN-LIB 1.0 input declarations."""

    text: str

    def list_names(self) -> list[str]:
        """Return the names of the declared variables, in order."""
        return self.text.translate(_PARENTHESES_TO_SPACES).split()[1::3]


type SExpression = str | BoundRun | InputDeclarationRun | list[SExpression]


def parse_statements(text: str) -> Iterator[SExpression]:
    """Yield the top-level expressions of `text`. Raise `SpecError` for a syntax error or an exceeded limit.

    An index is joined to the preceding name without whitespace, as in `X[0,1]`.
    """
    current: list[SExpression] = []
    parent_stack: list[list[SExpression]] = []
    token_count = 0
    for match in _TOKEN.finditer(text, 1 if text.startswith(_BYTE_ORDER_MARK) else 0):
        kind = match.lastgroup
        if kind == "word":
            current.append(match[0])
        elif kind == "open":
            parent_stack.append(current)
            current = []
            if len(parent_stack) > MAX_DEPTH:
                raise SpecError(f"nests brackets above the limit of {MAX_DEPTH}. Flatten its conditions.")
        elif kind == "close" and parent_stack:
            parent_stack[-1].append(current)
            current = parent_stack.pop()
        elif kind == "asserted":
            current.append(["assert", BoundRun(match[0])])
        elif kind == "bounds" and current[:1] == ["and"]:
            current.append(BoundRun(match[0]))
        elif kind == "bounds":
            comparisons = list(zip(*BoundRun(match[0]).split_columns(), strict=True))
            current.extend(map(list, comparisons))
            token_count += 5 * len(comparisons)
        elif kind == "declared":
            current.append(InputDeclarationRun(match[0]))
        elif kind == "index" and current and isinstance(current[-1], str) and current[-1][-1] != "]":
            current[-1] += _COMMENT_OR_WHITESPACE.sub("", match[0])
        elif kind != "comment":
            line_number = text.count("\n", 0, match.start()) + 1
            raise SpecError(
                f"has an unexpected {quote_expression(match[0])} on line {line_number}. Check its brackets."
            )
        token_count += 1
        if token_count > MAX_STATEMENT_TOKENS:
            raise SpecError(
                f"has a statement above the limit of {MAX_STATEMENT_TOKENS:,} tokens. Assert each bound separately."
            )
        if not parent_stack:
            yield from current
            current, token_count = [], 0
    if parent_stack:
        raise SpecError("ends inside a bracket, so it may be truncated. Get a complete copy of it.")


def replace_element_types(text: str, element_type: str) -> str:
    """Return the VNN-LIB 2.0 `text` without comments, and with every tensor declared as `element_type`."""
    uncommented = _STRING_OR_COMMENT.sub(lambda match: match[1] or "", text)
    return _ELEMENT_TYPE.sub(lambda match: match[1] + element_type, uncommented)


def quote_expression(node: SExpression) -> str:
    """Return `node` as quoted one-line text for an error message, truncated to `_MAX_QUOTED_LENGTH` characters."""
    text = ""
    for fragment in _iterate_text_fragments(node):
        text += fragment[: 2 * _MAX_QUOTED_LENGTH]
        if len(text) > _MAX_QUOTED_LENGTH:
            return repr(f"{text[:_MAX_QUOTED_LENGTH]}...")
    return repr(text)


def _iterate_text_fragments(node: SExpression) -> Iterator[str]:
    if isinstance(node, list):
        yield "("
        for index, child in enumerate(node):
            yield " " if index else ""
            yield from _iterate_text_fragments(child)
        yield ")"
    else:
        yield node if isinstance(node, str) else " ".join(node.text.split())
