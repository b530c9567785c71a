"""Parsing of VNN-LIB 1.0 and 2.0 text as a `Spec` and as a `VnnlibProperty`."""

import csv
import gzip
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualvnn.errors import InputError
from dualvnn.frontend.instances_csv import read_instances_csv
from dualvnn.vnnlib import robustness, syntax
from dualvnn.vnnlib.parser import VariableBounds, list_networks
from dualvnn.vnnlib.properties import VnnlibProperty
from dualvnn.vnnlib.robustness import parse_spec, read_spec

BOX = "(assert (>= X_0 -1)) (assert (<= X_0 2)) (assert (>= X_1 3)) (assert (<= X_1 4))"
INNER_BOX = "(>= X_0 -1) (<= X_0 2) (>= X_1 3) (<= X_1 4)"
UNTARGETED = "(assert (or (and (>= Y_0 Y_1)) (and (>= Y_2 Y_1))))"
NETWORK = "(declare-network N (declare-input X float32 [1, 2]) (declare-output Y float32 [1, 2]))"
BODY_2 = "(assert (== X[0,0] 1.0)) (assert (== X[0,1] 2.0)) (assert (>= Y[0,0] Y[0,1]))"

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def build_version_1_spec(box=BOX, condition=UNTARGETED, output_count=3):
    names = ["X_0", "X_1", *(f"Y_{j}" for j in range(output_count))]
    return "\n".join([*(f"(declare-const {name} Real)" for name in names), box, condition])


def build_version_2_spec(network=NETWORK, body=BODY_2):
    return f"(vnnlib-version <2.0>)\n{network}\n{body}"


def get_bound_lists(spec):
    return spec.lower.tolist(), spec.upper.tolist()


def test_parse_spec_returns_bounds_label_and_version():
    spec = parse_spec(build_version_1_spec(), "s")
    assert get_bound_lists(spec) == ([-1, 3], [2, 4])
    assert spec.lower.dtype == spec.upper.dtype == np.float64
    assert (spec.output_count, spec.label, spec.version, spec.input_shape) == (3, 1, "1.0", None)


@pytest.mark.parametrize(
    "box",
    [
        f"(assert (and {INNER_BOX}))",
        f"(assert (or (and {INNER_BOX})))",
        f"(assert (<= X_0 9)) {BOX} (assert (>= X_1 -9))",
        f"(set-logic QF_LRA) {BOX} (check-sat)",
        f"; (assert (<= X_0 0))\r{BOX} ; )))",
        "(assert (<= (- 1) X_0 2.)) (assert (< .3e1 X_1 +40E-1))",
        "(assert (and (>= 2 X_0) (>= X_0 (- 1.0)))) (assert (and (<= 3 X_1) (> 4 X_1)))",
        "(assert (<= (- 1 2) X_0 (/ 4 2))) (assert (<= -8 (* -2 X_1) -6))",
        "(assert (not (or (< X_0 -1) (> X_0 2)))) (assert (<= 3 X_1 4))",
        "(assert (<= -2 (- X_0 1) 1)) (assert (<= 3 X_1 (+ 1 1 2)))",
    ],
)
def test_equivalent_bound_expressions_parse_to_the_same_box(box):
    assert get_bound_lists(parse_spec(build_version_1_spec(box), "s")) == ([-1, 3], [2, 4])
    assert VnnlibProperty(build_version_1_spec(box), "s").box.tolist() == [[-1, 3], [2, 4]]


def test_equality_sets_both_bounds_of_an_input():
    spec = parse_spec(build_version_1_spec("(assert (= X_0 0.5)) (assert (= 7 X_1))"), "s")
    assert get_bound_lists(spec) == ([0.5, 7], [0.5, 7])


def test_parse_spec_accepts_the_same_box_in_every_disjunct():
    reordered = "(<= X_1 4) (<= X_1 5) (<= 3 X_1) (<= X_0 2) (>= X_0 -1)"
    text = build_version_1_spec("", f"(assert (or (and {INNER_BOX} (>= Y_0 Y_2)) (and (>= Y_1 Y_2) {reordered})))")
    spec = parse_spec(text, "s")
    assert (get_bound_lists(spec), spec.label) == (([-1, 3], [2, 4]), 2)


@pytest.mark.parametrize(
    ("condition", "label"),
    [
        ("(or (>= Y_0 Y_2) (>= Y_1 Y_2))", 2),
        ("(or (and (<= Y_2 Y_0)) (and (<= Y_2 Y_1)))", 2),
        ("(or (> Y_1 Y_0) (or (< Y_0 Y_2)))", 0),
        ("(or (>= Y_0 Y_1) (>= Y_1 Y_1) (>= Y_2 Y_1))", 1),
        ("(or (>= (- Y_0 Y_1) 0) (>= (+ Y_2 0.1) Y_1))", 1),
        ("(not (and (> Y_1 Y_0) (> Y_1 Y_2)))", 1),
        ("(or (and (>= Y_0 Y_1) (>= Y_0 Y_2)) (and (>= Y_2 Y_0) (>= Y_2 Y_1)))", 1),
        (f"(or (and {INNER_BOX} (or (>= Y_0 Y_1) (>= Y_2 Y_1))))", 1),
        ("(>= Y_0 Y_1)", None),
        ("(or (>= Y_0 Y_1) (<= Y_1 Y_0))", None),
        ("(>= Y_0 Y_1)) (assert (>= Y_0 Y_2)", None),  # Class 0 is the target.
        ("(>= Y_0 Y_1)) (assert (>= Y_2 Y_1)", None),  # Class 1 has the lowest score, which is a different property.
        ("(or (>= Y_0 Y_1) (>= Y_0 Y_2))", None),
        ("(or (>= Y_0 Y_1) (>= Y_1 Y_2))", None),
        ("(or (= Y_0 Y_1) (= Y_2 Y_1))", None),
    ],
)
def test_parse_spec_infers_label_from_output_condition(condition, label):
    assert parse_spec(build_version_1_spec(condition=f"(assert {condition})"), "s").label == label


def test_targeted_two_class_spec_determines_the_label():
    assert parse_spec(build_version_1_spec(condition="(assert (<= Y_1 Y_0))", output_count=2), "s").label == 1


def test_version_2_accepts_custom_names_hidden_nodes_and_whitespace_in_indices():
    network = """(declare-network net (declare-input image real [ 1,2 ] "in;(put")
        (declare-hidden h float32 [4] "relu") (declare-output assert_and float32[2]))"""
    body = """(assert (== image [ 0 , ; row\n 1 ] 2.0)) (assert (== image[0, 0] 1.0))
        (assert (< assert_and[0] assert_and[1]))"""
    spec = parse_spec(build_version_2_spec(network, body), "s")
    assert get_bound_lists(spec) == ([1, 2], [1, 2])
    assert (spec.output_count, spec.label, spec.version, spec.input_shape) == (2, 0, "2.0", (1, 2))


def test_version_2_bounds_match_the_official_parser():
    vnnlib = pytest.importorskip("vnnlib")
    compat = pytest.importorskip("vnnlib.compat")
    shape = (1, 2, 3, 4)
    lower = np.random.default_rng(0).normal(size=shape).round(3)
    bounds = [
        f"(assert (>= in{list(i)} {lower[i]:.3f})) (assert (<= in{list(i)} {lower[i] + 1:.3f}))"
        for i in sorted(np.ndindex(shape), key=lambda i: i[::-1])
    ]
    text = build_version_2_spec(
        "(declare-network N (declare-input in float32 [1, 2, 3, 4]) (declare-output out float32 [1, 3]))",
        "\n".join([*bounds, "(assert (or (>= out[0,0] out[0,2]) (>= out[0,1] out[0,2])))"]),
    )
    (official_spec,) = compat.transform(vnnlib.parse_query_string(text))
    spec = parse_spec(text, "s")
    assert get_bound_lists(spec) == tuple(np.transpose(official_spec.input_box).tolist())
    assert (spec.label, spec.input_shape) == (2, shape)


MALFORMED_SPECS = [
    ("", "declares no inputs"),
    ("onnx/a.onnx,vnnlib/a.vnnlib,30", "where a declaration or an assertion should be"),
    (build_version_1_spec()[:-2], "truncated"),
    (build_version_1_spec() + ")", "unexpected ')' on line 7"),
    (build_version_1_spec(BOX.replace("4", "1e999")), "not finite"),
    (build_version_1_spec(BOX.replace("4", "nan")), "not finite"),
    (build_version_1_spec(BOX.replace("4", "(* 1e308 10)")), "not finite"),
    (build_version_1_spec(BOX.replace("4", "4_0")), "'4_0', which is neither"),
    (build_version_1_spec(BOX.replace("4", "4.0.1")), "'4.0.1', which is neither"),
    (build_version_1_spec(BOX.replace("4", "(/ 4 0)")), "not linear"),
    (build_version_1_spec(BOX + "(assert (<= X_2 1))"), "'X_2', which is neither"),
    (build_version_1_spec(BOX + "(assert (<= X_0 0) (>= X_0 1))"), "where a declaration or an assertion should be"),
    (build_version_1_spec(BOX + "(assert (not (and (<= X_0 0) (<= X_1 3))))"), "neither a bound"),
    (build_version_1_spec(BOX + "(assert (!= X_0 1))"), "neither a bound"),
    (build_version_1_spec(condition="(assert (>= Y_0 Y_3))"), "'Y_3', which is neither"),
    (build_version_1_spec().replace("X_1", "X_2"), "declares X_2 but not X_1"),
    (build_version_1_spec().replace("Y_2", "Y_5"), "declares Y_5 but not Y_2"),
    (build_version_1_spec().replace("X_1", "pixel"), "declares 'pixel'"),
    (build_version_1_spec().replace("X_1", "X_99999999999"), "limit of 5,000,000"),
    (build_version_1_spec().replace("Y_2", "Y_99999999999"), "limit of 5,000,000"),
    (build_version_1_spec().replace("X_1", "X_" + "9" * 5000), "declares 'X_999"),
    (build_version_1_spec(condition="(assert " + "(and " * 100_000), "limit of 100"),
    (build_version_1_spec() + NETWORK, "1.0 or 2.0 throughout"),
    (build_version_2_spec() + "(declare-const X_0 Real)", "1.0 or 2.0 throughout"),
    (build_version_2_spec().replace("<2.0>", "<3.0>"), "Use <2.0>"),
    (build_version_2_spec(NETWORK * 2), "several networks"),
    (build_version_2_spec(NETWORK.replace("N ", "N (declare-input Z float32 [1]) ")), "2 input and 1 output"),
    (build_version_2_spec(NETWORK.replace("Y", "X")), "both its input and its output"),
    (build_version_2_spec(NETWORK.replace("[1, 2]", "[1, 0]")), "positive sizes"),
    (build_version_2_spec(NETWORK.replace("[1, 2]", "[99999, 99999]")), "limit of 5,000,000"),
    (build_version_2_spec(NETWORK.replace("[1, 2]", "[2000, 2000]")), "too short"),
    (build_version_2_spec(body=BODY_2.replace("X[0,1]", "X[1,0]")), "'X[1,0]', which is neither"),
    (build_version_2_spec(body=BODY_2.replace("Y[0,1]", "Y[0,2]")), "'Y[0,2]', which is neither"),
    (build_version_2_spec(body=BODY_2.replace("Y[0,1]", "Y[1]")), "'Y[1]', which is neither"),
    (build_version_1_spec(BOX + "(asert (<= X_0 1))"), "'(asert (<= X_0 1))' where a declaration"),
    (build_version_1_spec().replace("X_1 Real", "X_1 Int"), "'(declare-const X_1 Int)' where a declaration"),
    (
        build_version_1_spec().replace("const Y_0", "fun Y_0 (Real)"),
        "'(declare-fun Y_0 (Real) Real)' where a declaration",
    ),
    (build_version_2_spec().replace("<2.0>", "<9.0>"), "Use <2.0>"),
    (build_version_1_spec(BOX + "(assert (or))"), "neither a bound"),
    (build_version_1_spec(condition="(assert (>= (* Y_0 Y_1 Y_3) 0))"), "'Y_3', which is neither"),
    (build_version_1_spec(condition="(assert (>= (/ Y_0 Y_1) 0))"), "not linear"),
    (BOX + build_version_1_spec(), "'X_0', which is neither"),
]
NON_ROBUSTNESS_SPECS = [
    (build_version_1_spec(BOX.replace("(assert (<= X_1 4))", "")), "'X_1' no upper bound"),
    (build_version_1_spec(BOX.replace("(assert (>= X_0 -1))", "")), "'X_0' no lower bound"),
    (build_version_1_spec(BOX.replace("4", "2.5")), "'X_1' the lower bound 3.0, above its upper bound 2.5"),
    (build_version_1_spec(BOX + "(assert (<= X_0 X_1))"), "relates an input"),
    (build_version_1_spec(BOX + "(assert (<= (+ X_0 X_1) 1))"), "relates an input"),
    (build_version_1_spec(BOX + "(assert (<= Y_0 X_1))"), "relates an input"),
    (build_version_1_spec(BOX + "(assert (<= (* X_0 X_0) 1))"), "not linear"),
    (build_version_1_spec(BOX + "(assert (or (<= X_0 0) (>= X_0 1)))"), "several different input boxes"),
    (build_version_1_spec(f"(assert (or (and {INNER_BOX}) (and {INNER_BOX} (<= X_0 1))))"), "several different"),
    (build_version_1_spec(BOX + "(assert (or (>= Y_0 Y_1) (<= X_0 0)))"), "several different"),
    (
        build_version_1_spec(condition="(assert (>= Y_0 3.5))"),
        "'(>= Y_0 3.5)', which is not a comparison of two classes",
    ),
    (build_version_1_spec(condition="(assert (>= (+ Y_0 Y_1) Y_2))"), "not a comparison of two classes"),
]


@pytest.mark.parametrize(("text", "message"), MALFORMED_SPECS, ids=[message for _, message in MALFORMED_SPECS])
def test_spec_and_property_reject_malformed_text_with_the_same_message(text, message):
    with pytest.raises(InputError, match=f"^the spec cat.vnnlib .*{re.escape(message)}") as spec_error:
        parse_spec(text, "cat.vnnlib")
    with pytest.raises(InputError) as property_error:
        VnnlibProperty(text, "cat.vnnlib")
    assert str(property_error.value) == str(spec_error.value)
    assert len(str(spec_error.value)) < 300


@pytest.mark.parametrize(
    ("text", "message"), NON_ROBUSTNESS_SPECS, ids=[message for _, message in NON_ROBUSTNESS_SPECS]
)
def test_only_spec_requires_the_robustness_form(text, message):
    with pytest.raises(InputError, match=f"^the spec cat.vnnlib .*{re.escape(message)}") as spec_error:
        parse_spec(text, "cat.vnnlib")
    assert len(str(spec_error.value)) < 300
    assert VnnlibProperty(text, "cat.vnnlib").input_count == 2


@pytest.mark.parametrize("parse", [parse_spec, VnnlibProperty])
def test_an_output_constraint_is_required(parse):
    with pytest.raises(InputError, match="outputs, so it may be truncated"):
        parse(build_version_1_spec(condition=""), "s")


@pytest.mark.parametrize("parse", [parse_spec, VnnlibProperty])
def test_a_byte_order_mark_and_solver_commands_are_ignored(parse):
    assert (
        parse(
            f"\ufeff(set-logic QF_LRA) {build_version_1_spec()} (check-sat) (get-value (X_0)) (exit)", "s"
        ).output_count
        == 3
    )


def test_property_evaluates_nonlinear_terms_in_batches():
    vnnlib_property = VnnlibProperty(
        build_version_1_spec(condition="(assert (>= (/ (* Y_0 Y_1 X_0) 2) (- Y_2 1 2)))"), "s"
    )
    inputs, outputs = np.array([[2.0, 3], [-1, 4]]), np.array([[3.0, 4, 5], [1, 2, 3]])
    assert vnnlib_property.compute_margins_in_box(inputs, outputs).tolist() == [10, -1]


def test_list_networks_returns_names_and_element_types():
    networks = f"; (declare-network Comment)\n{NETWORK} (declare-network M (declare-hidden H int8 [2]))"
    assert list_networks(build_version_2_spec(networks)) == [("N", {"float32"}), ("M", {"int8"})]
    assert list_networks(build_version_1_spec()) == []


def test_bounds_of_each_disjunct_are_fingerprinted_once(monkeypatch):
    sizes, compute_fingerprint = [], VariableBounds.compute_fingerprint
    monkeypatch.setattr(
        VariableBounds, "compute_fingerprint", lambda self: sizes.append(len(self.values)) or compute_fingerprint(self)
    )
    parse_spec(build_version_1_spec(f"{BOX} (assert (or (and {'(<= X_0 1)' * 600}) {'(<= X_0 1)' * 600}))"), "s")
    assert sum(sizes) == 1200


def test_parse_spec_accepts_maximum_nesting_depth():
    nesting_depth = syntax.MAX_DEPTH - 3
    condition = f"(assert {'(or ' * nesting_depth}(or (>= Y_0 Y_1) (>= Y_2 Y_1)){')' * nesting_depth})"
    assert parse_spec(build_version_1_spec(condition=condition), "s").label == 1


def test_token_limit_applies_per_statement(monkeypatch):
    monkeypatch.setattr(syntax, "MAX_STATEMENT_TOKENS", 50)
    assert parse_spec(build_version_1_spec(condition=UNTARGETED * 9), "s").label == 1
    with pytest.raises(InputError, match="limit of 50 tokens"):
        parse_spec(build_version_1_spec(condition=f"(assert (or {'(>= Y_0 Y_1)' * 20}))"), "s")


def test_read_spec_resolves_gz_path_and_limits_decompressed_size(tmp_path, monkeypatch):
    (tmp_path / "a.vnnlib.gz").write_bytes(gzip.compress((build_version_1_spec() + " " * 2000).encode("utf-8-sig")))
    assert read_spec(tmp_path / "a.vnnlib").label == 1
    monkeypatch.setattr(robustness, "MAX_SPEC_BYTES", 1000)
    with pytest.raises(InputError, match="more than the limit"):
        read_spec(tmp_path / "a.vnnlib")


@pytest.mark.parametrize("content", [b"", b"\0" * 99, b"\x89PNG\r\n", gzip.compress(b"(assert"), b"<html>"])
def test_read_spec_rejects_non_vnnlib_files(tmp_path, content):
    (tmp_path / "a.vnnlib").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.vnnlib"):
        read_spec(tmp_path / "a.vnnlib")


def test_parse_spec_rejects_every_truncation():
    for text in (build_version_1_spec(), build_version_2_spec()):
        for length in range(len(text)):
            with pytest.raises(InputError):
                parse_spec(text[:length], "s")


@st.composite
def generate_specs(draw):
    """Generate a spec with randomised syntax. Return its text and its (box, output count, label, input shape)."""
    rng = draw(st.randoms(use_true_random=True))
    shape = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)))
    bound_pair_strategy = st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2).map(sorted)
    box = draw(st.lists(bound_pair_strategy, min_size=math.prod(shape), max_size=math.prod(shape)))
    output_count = draw(st.integers(2, 5))
    label = rng.randrange(output_count)
    separators = draw(st.sampled_from([[" "], [" ", "\t", "\r\n", "  "], [" ", " ; (a [note\n"]]))

    def format_expression(*tokens):
        return "(" + "".join(token + rng.choice(separators) for token in tokens[:-1]) + tokens[-1] + ")"

    def format_number(value):
        format_digits = rng.choice(
            [repr, "{:.17E}".format, lambda magnitude: np.format_float_positional(magnitude, trim="-")]
        )
        return (
            format_expression("-", format_digits(-value)) if value < 0 and rng.random() < 0.5 else format_digits(value)
        )

    def format_greater_equal(left, right):
        return (
            format_expression(rng.choice([">=", ">"]), left, right)
            if rng.random() < 0.5
            else format_expression("<=", right, left)
        )

    if draw(st.booleans()):
        input_names, output_names = [f"X_{i}" for i in range(len(box))], [f"Y_{j}" for j in range(output_count)]
        declarations = [
            format_expression("declare-const", name, "Real")
            for name in rng.sample(input_names + output_names, len(input_names + output_names))
        ]
        shape = None
    else:
        input_names = ["img[" + rng.choice([",", ", ", " ,"]).join(map(str, i)) + "]" for i in np.ndindex(shape)]
        output_names = [f"Z[0,{j}]" for j in range(output_count)]
        tensors = (
            format_expression("declare-input", "img", "float32", str(list(shape))),
            format_expression("declare-output", "Z", "float32", f"[1,{output_count}]"),
        )
        declarations = [
            format_expression("vnnlib-version", "<2.0>"),
            format_expression("declare-network", "N", *tensors),
        ]
    target_comparisons = [
        format_greater_equal(y, output_names[label]) for y in output_names if y != output_names[label]
    ]
    parts = [
        format_expression(
            "or", *(rng.choice([comparison, format_expression("and", comparison)]) for comparison in target_comparisons)
        )
    ]
    for x, (lower, upper) in zip(input_names, box, strict=True):
        bound_pair = [format_greater_equal(x, format_number(lower)), format_greater_equal(format_number(upper), x)]
        parts += rng.choice(
            [
                bound_pair,
                [format_expression("and", *bound_pair)],
                [*bound_pair, format_greater_equal(x, format_number(min(lower, -1.0)))],
            ]
        )
    rng.shuffle(parts)
    parts = rng.choice(
        [parts, parts, [format_expression("and", *parts)], [format_expression("or", format_expression("and", *parts))]]
    )
    text = rng.choice(["", "\n", "\r\n"]).join(declarations + [format_expression("assert", part) for part in parts])
    return text, (tuple(np.transpose(box).tolist()), output_count, label, shape)


@deterministic_settings
@given(generate_specs())
def test_generated_specs_round_trip_exactly(generated_spec):
    text, expected = generated_spec
    spec = parse_spec(text, "s")
    assert (get_bound_lists(spec), spec.output_count, spec.label, spec.input_shape) == expected


@deterministic_settings
@given(generate_specs(), st.randoms(use_true_random=True), st.text(max_size=3))
def test_mutated_spec_returns_valid_box_or_raises_input_error(generated_spec, rng, random_text):
    text, _ = generated_spec
    for _ in range(20):
        start, source = rng.randrange(len(text)), rng.randrange(len(text))
        patch = rng.choice(["", random_text, rng.choice('()[];"-e9,'), text[source : source + 12]])
        try:
            spec = parse_spec(text[:start] + patch + text[start + rng.choice([0, 1, 9]) :], "s")
        except InputError as error:
            assert str(error).isprintable()
        else:
            assert np.isfinite(get_bound_lists(spec)).all() and (spec.lower <= spec.upper).all()


def test_corpus_specs_parse_to_expected_labels_and_bounds(data_directory):
    with (data_directory / "corpus/index.csv").open() as file:
        corpus_entries = [entry for entry in csv.DictReader(file) if entry["expect"] == "accept"]
    assert corpus_entries
    for entry in corpus_entries:
        rows = read_instances_csv(data_directory / "corpus" / entry["name"] / "instances.csv")
        specs = [read_spec(row.spec) for row in rows]
        labels = [None if "TARGETED" in entry["quirk"] else int(token) for token in entry["labels"].split()]
        assert [spec.label for spec in specs] == labels, entry["name"]
        lines = gzip.decompress(rows[0].spec.with_suffix(".vnnlib.gz").read_bytes()).decode().splitlines()
        for operator, values in ((">=", specs[0].lower), ("<=", specs[0].upper)):
            bound_lines = [line for line in lines if line.startswith(f"(assert ({operator} X_")]
            assert values.tolist() == [float(line.split()[3].rstrip(")")) for line in bound_lines], entry["name"]
