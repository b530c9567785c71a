"""The fast reading of a spec's long sections gives the tokenizer's result."""

import numpy as np
import pytest

from dualvnn.vnnlib import parser
from dualvnn.vnnlib.sections import BoundTable, parse_sections, split_sections
from dualvnn.vnnlib.syntax import SpecError, parse_statements
from dualvnn.vnnlib.writer import render_spec

BOUNDS = np.array([[-1.5, 0, 0.25, 3], [-1, 0, 0.75, 4]])
FRAGMENTS = ["", *'()\n\r ;"_-.e1X\x1c\xa0\ufeff', "))", "nan", "e999", ">=", "<=", "\n(assert (<= X_1 0.5))", "\n(or"]


def summarise_query(parse):
    """Return the inputs, the bounds and the number of other conditions from `parse`, or its error message."""
    try:
        variables, assertions = parse()
    except SpecError as error:
        return str(error)
    return variables, assertions.bounds, len(assertions.comparisons), len(assertions.disjunctions)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_sections_match_tokenizer_on_edited_specs(version):
    original, rng = render_spec(version, BOUNDS, 1, (1, 4), (1, 3)), np.random.RandomState(0)
    assert any(isinstance(statement, BoundTable) for statement in parse_sections(split_sections(original)))
    valid_count = 0
    for _ in range(1500):
        start, lines = rng.randint(len(original)), original.splitlines(keepends=True)
        lines.insert(rng.randint(len(lines)), lines.pop(rng.randint(len(lines))))
        for text in (original[:start] + rng.choice(FRAGMENTS) + original[start + rng.randint(3) :], "".join(lines)):
            expected = summarise_query(lambda: parser._build_query(parse_statements(text), len(text)))  # noqa: B023
            assert summarise_query(lambda: parser.parse_query(text)) == expected, text  # noqa: B023
            assert "".join(split_sections(text)) == text
            valid_count += not isinstance(expected, str)
    assert 500 < valid_count < 2500
