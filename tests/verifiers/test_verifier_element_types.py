"""Tests that a VNN-LIB 2.0 solver receives the spec in an element type that it supports."""

import json
import re
import sys
from pathlib import Path

import pytest
import vnnlib

from dualvnn.verifiers import locate, solve


@pytest.fixture
def write_solver(write_program):
    """Return a factory of solvers that support only `element_types`, and record their commands and last spec."""

    def write_and_locate_solver(element_types, supports_status=0):
        code = f"""
            import re, shutil
            directory = os.path.dirname(__file__)
            print(sys.argv[1], file=open(directory + "/commands", "a"), flush=True)
            if sys.argv[1:] == ["supports", "--onnx-element-types"]:
                print(*{element_types}, sep="\\n")
                print("warning: float32 is unsound", file=sys.stderr)
                sys.exit({supports_status})
            shutil.copy(sys.argv[2], directory + "/received.vnnlib")
            declared_type = re.search(r"declare-input\\s+\\S+\\s+(\\w+)", open(sys.argv[2]).read())[1]
            if declared_type not in {element_types}:
                sys.exit("error: unsupported element type")
            print("sat", "X real [1,2]", 0.75, 0.25, "Y real [1,2]", 1.0, 2.0, sep="\\n")
        """
        return locate(f"vnnlib2={write_program(code)}")

    return write_and_locate_solver


def test_real_only_solver_receives_spec_with_real_types(write_solver, make_task, tmp_path):
    task = make_task(vnnlib="2.0")
    original = task.spec.read_text()
    result = solve(write_solver(["real"]), task, tmp_path / "work")
    assert (result.verdict, result.reason) == ("sat", None)
    assert (result.witness.tolist(), result.outputs.tolist()) == ([0.75, 0.25], [1, 2])
    assert task.spec.read_text() == original
    received = Path("received.vnnlib")
    assert received.read_text().split() == re.sub(";.*", "", original).replace("float32", "real").split()
    assert len(vnnlib.parse_query_file(str(received)).assertions) == 5


def test_only_element_types_are_rewritten(write_solver, make_task, tmp_path):
    task = make_task(vnnlib="2.0")
    template = '(declare-network float32 (declare-input\n\tfloat32 {0}[1, 2]) (declare-hidden H {1} [2] "a;float32") '
    template += "(declare-output Y {0} [1, 2]))\n(assert (<= float32[0,0] 1.0))"
    task.spec.write_text(template.format("; comment\nfloat32", "float64"))
    solve(write_solver(["real"]), task, tmp_path / "work")
    assert Path("received.vnnlib").read_text().split() == template.format("real", "real").split()


@pytest.mark.parametrize(
    ("declared_type", "element_types", "supports_status", "expected_verdict"),
    [
        ("float32", ["real", "float32"], 0, "sat"),
        ("float32", ["real", "float32"], 2, "sat"),
        ("float32", ["float64"], 0, "error"),
        ("int8", ["real"], 0, "error"),
        ("real", ["real"], 0, "sat"),
    ],
)
def test_spec_is_unchanged_unless_real_conversion_applies(
    write_solver, make_task, tmp_path, declared_type, element_types, supports_status, expected_verdict
):
    task = make_task(vnnlib="2.0")
    task.spec.write_text(task.spec.read_text().replace("float32", declared_type))
    assert solve(write_solver(element_types, supports_status), task, tmp_path / "work").verdict == expected_verdict
    assert Path("received.vnnlib").read_bytes() == task.spec.read_bytes()


def test_supports_is_queried_once_until_the_solver_changes(write_solver, make_task, tmp_path):
    for element_types in (["real"], ["float32"]):
        solver = write_solver(element_types)
        assert [solve(solver, make_task(vnnlib="2.0"), tmp_path / "work").verdict for _ in range(2)] == ["sat", "sat"]
    assert Path("commands").read_text().split() == ["supports", "verify", "verify"] * 2


@pytest.mark.parametrize(("element_types", "expected_type"), [(["real"], "real"), (["float32"], "float32")])
def test_standard_test_solver_is_queried_with_its_config(make_task, tmp_path, element_types, expected_type):
    Path("rules.toml").write_text(
        f'[solver]\nname = "T"\nversion = "1.0.0"\n[capabilities]\nonnx-element-types = {json.dumps(element_types)}\n'
        '[[rules]]\nmatch = "*"\nresult = "sat"\nassignments = { X = [0.75, 0.25], Y = [1.0, 2.0] }\n'
    )
    executable = Path(sys.executable).with_name("vnnlibTestSolver")
    Path("verifiers.toml").write_text(f'[vnnlib2]\npath = "{executable}"\nconfig = "rules.toml"\n')
    result = solve(locate("vnnlib2"), make_task(vnnlib="2.0"), tmp_path / "work")
    assert result.witness.tolist() == [0.75, 0.25]
    assert f"X {expected_type} [" in result.log.read_text()


def test_abcrown_reads_both_versions(write_program, make_task, tmp_path):
    code = """
        with open(sys.argv[sys.argv.index("--results_file") + 1], "w") as file:
            file.write("sat\\nX real [1, 2]\\n0.75\\n0.25\\nY real [1, 2]\\n1\\n2\\n")
    """
    write_program(code, "crown/complete_verifier/abcrown.py")
    Path("verifiers.toml").write_text('[abcrown]\npath = "crown"\nvnnlib = "2.0"\n')
    result = solve(locate("abcrown"), make_task(vnnlib="2.0"), tmp_path / "work")
    assert (result.witness.tolist(), result.outputs.tolist()) == ([0.75, 0.25], [1, 2])
