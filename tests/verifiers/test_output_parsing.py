"""Tests for the parsing of verdicts and counterexamples."""

import pytest

from dualvnn.verifiers.output_parsing import OutputParseError, parse_output


@pytest.mark.parametrize(
    "text",
    [
        "sat\n((X_0  0.10000000149011612)\n(X_1  -2.5e-07)\n(Y_0  3.0))",
        "violated\r\n(\r\n(Y_0 3) (X_1 (- 0.00000025))\r\n(X_0 0.10000000149011612)\r\n)\r\n",
        "sat\nX float32 [1,2]\n0.10000000149011612\n-2.5e-07\nH real [2]\n7\n8\nY float32 [1, 1]\n3.0\n",
    ],
)
def test_parse_output_preserves_precision_in_every_syntax(text):
    output = parse_output(text, input_count=2)
    assert output.verdict == "sat"
    assert (output.witness.tolist(), output.outputs.tolist()) == ([0.10000000149011612, -2.5e-07], [3])


def test_parse_output_orders_values_by_numeric_index():
    text = "sat\n" + "".join(sorted(f"(X_{i} {i}.5)" for i in range(12)))
    assert parse_output(text, input_count=12).witness.tolist() == [i + 0.5 for i in range(12)]


def test_parse_output_discards_incomplete_outputs():
    assert parse_output("sat\n((X_0 1) (Y_3 2))", input_count=1).outputs is None


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("((X_0 1))", "1 values for 2 inputs"),
        ("((X_0 1) (X_2 1))", "without X_1"),
        ("((X_0 1) (X_1 1) (X_1 2))", "two values for X_1"),
        ("((X_0 1) (X_1 inf))", "'inf'"),
        ("((X_0 1) (X_1 one))", "'one'"),
        ("Segmentation fault", "0 values"),
    ],
)
def test_parse_output_rejects_malformed_counterexample(body, message):
    with pytest.raises(OutputParseError, match=message):
        parse_output(f"sat\n{body}", input_count=2)


@pytest.mark.parametrize("text", ["early_stop\n", "invalid_counterexample\n((X_0 1) (X_1 1))"])
def test_neuralsat_early_termination_parses_as_unknown(text):
    output = parse_output(text, input_count=2)
    assert (output.verdict, output.witness) == ("unknown", None)
