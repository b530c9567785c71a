"""End-to-end tests with real verifiers: Marabou through each adapter, and the VNN-LIB standard's test solver."""

import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dualvnn.errors import InputError
from dualvnn.verifiers import Task, locate, solve
from dualvnn.vnnlib.writer import render_spec
from networks import NetworkBuilder

BIN_DIRECTORY = Path(sys.executable).parent
MARABOU = locate("marabou").python.with_name("Marabou")


@pytest.fixture(params=["marabou", f"marabou={MARABOU}"], ids=["package", "executable"])
def marabou(request):
    return locate(request.param)


def compute_margin(inputs):
    return max(3 * inputs[0] - inputs[1], 0) - max(inputs[1] - inputs[0], 0) - 1


def test_marabou_returns_unsat_for_robust_box(marabou, make_task, tmp_path):
    task = make_task(upper=0.41)
    result = solve(marabou, task, tmp_path / "work dir")
    assert (result.verdict, result.witness, result.reason) == ("unsat", None, None)
    assert sorted(task.spec.parent.iterdir()) == [task.onnx, task.spec]


def test_marabou_finds_counterexample(marabou, make_task, tmp_path):
    result = pickle.loads(pickle.dumps(solve(marabou, make_task(upper=0.42), tmp_path / "work dir")))
    assert result.verdict == "sat"
    assert np.all(result.witness >= [0, 0.25]) and np.all(result.witness <= [0.42 + 1e-9, 1])
    assert compute_margin(result.witness) > -1e-5
    assert result.outputs == pytest.approx([1, compute_margin(result.witness) + 1], abs=1e-5)
    assert result.solve_seconds is not None and result.branches is not None


def test_maraboupy_witness_has_full_precision(make_task, tmp_path):
    task = make_task(upper=0.523456789012)
    task.spec.write_text(task.spec.read_text().replace("(>= X_0 0.0)", "(>= X_0 0.523456789012)"))
    assert solve(locate("marabou"), task, tmp_path).witness[0] == pytest.approx(0.523456789012, abs=1e-13)


def test_marabou_returns_error_for_corrupt_network(marabou, make_task, tmp_path):
    task = make_task()
    task.onnx.write_bytes(b"not a network")
    assert solve(marabou, task, tmp_path).verdict == "error"


def test_marabou_receives_user_arguments(make_task, tmp_path):
    verbose, quiet = (replace(locate("marabou"), args=(f"verbosity={level}",)) for level in (1, 0))
    assert "Engine::" in solve(verbose, make_task(), tmp_path).log.read_text()
    assert "Engine::" not in solve(quiet, make_task(), tmp_path).log.read_text()


def configure_test_solver(rule):
    Path("rules.toml").write_text(f'[solver]\nname = "T"\nversion = "1.0.0"\n[[rules]]\nmatch = "*"\n{rule}\n')
    Path("verifiers.toml").write_text(
        f'[standard]\nadapter = "vnnlib2"\npath = "{BIN_DIRECTORY}/vnnlibTestSolver"\nconfig = "rules.toml"\n'
    )
    return locate("standard")


@pytest.mark.parametrize(
    ("keyword", "verdict"),
    [("sat", "sat"), ("unsat", "unsat"), ("unknown", "unknown"), ("timed-out", "timeout")],
)
def test_vnnlib2_adapter_parses_each_verdict(make_task, tmp_path, keyword, verdict):
    result = solve(configure_test_solver(f'result = "{keyword}"'), make_task(vnnlib="2.0", timeout=9.5), tmp_path)
    assert (result.verdict, result.witness) == (verdict, None)


def test_vnnlib2_adapter_parses_assignment(make_task, tmp_path):
    solver = configure_test_solver('result = "sat"\nassignments = { X = [0.75, 0.25], Y = [1.0, -2.0] }')
    result = solve(solver, make_task(vnnlib="2.0"), tmp_path)
    assert (result.witness.tolist(), result.outputs.tolist()) == ([0.75, 0.25], [1, -2])


def test_vnnlib2_adapter_rejects_version_1_spec(make_task, tmp_path):
    with pytest.raises(InputError, match=r"--vnnlib 2\.0"):
        solve(configure_test_solver('result = "sat"'), make_task(), tmp_path)


@pytest.fixture
def scripts_directory(tmp_path):
    """Return a directory of non-executable competition scripts that wrap the Marabou executable."""
    directory = tmp_path / "my verifier" / "vnncomp_scripts"
    directory.mkdir(parents=True)
    (directory / "prepare_instance.sh").write_text('echo "$1 $2 ${3##*/} ${4##*/}" > prepared\n')
    (directory / "run_instance.sh").write_text(
        f'"{MARABOU}" "$3" "$4" --timeout "$6" | grep -x -e sat -e unsat > "$5"\n'
    )
    return directory


@pytest.mark.parametrize(("upper", "verdict"), [(0.41, "unsat"), (0.42, "sat")])
def test_competition_scripts_run_in_order(scripts_directory, make_task, tmp_path, upper, verdict):
    result = solve(locate("vnncomp=my verifier"), make_task(upper, category="blur"), tmp_path / "work dir")
    assert result.verdict == verdict
    assert (scripts_directory.parent / "prepared").read_text() == "v1 blur a net.onnx a spec.vnnlib\n"
    assert result.prepare_seconds > 0


def test_prepare_script_failure_skips_run_script(scripts_directory, make_task, tmp_path):
    (scripts_directory / "prepare_instance.sh").write_text("echo unknown category; exit 4\n")
    result = solve(locate("vnncomp=my verifier"), make_task(), tmp_path / "work")
    assert result.reason == "the preparation exited with status 4; its log says 'unknown category'"
    assert "run_instance.sh" not in result.log.read_text()


def test_prepare_script_background_process_persists_during_run(scripts_directory, make_task, tmp_path):
    (scripts_directory / "prepare_instance.sh").write_text("sleep 120 & echo $! > server\n")
    (scripts_directory / "run_instance.sh").write_text('kill -0 "$(cat server)" && echo unknown > "$5"\n')
    assert solve(locate("vnncomp=my verifier"), make_task(), tmp_path / "work").verdict == "unknown"


def test_killall_and_pkill_are_stubbed(scripts_directory, make_task, tmp_path):
    (scripts_directory / "prepare_instance.sh").write_text("killall --version && pkill --version\n")
    log = solve(locate("vnncomp=my verifier"), make_task(), tmp_path / "work").log.read_text()
    assert "skipped killall --version" in log and "skipped pkill --version" in log


@pytest.mark.parametrize("line", ["sudo killall --version", "  /usr/bin/pkill --version"])
def test_locate_rejects_scripts_that_bypass_kill_stubs(scripts_directory, line):
    (scripts_directory / "prepare_instance.sh").write_text(f"# {line}\n")
    locate("vnncomp=my verifier")
    (scripts_directory / "prepare_instance.sh").write_text(f"{line}\n")
    with pytest.raises(InputError, match="kill other programs"):
        locate("vnncomp=my verifier")


def test_package_does_not_import_onnx_torch_or_scipy():
    code = "import sys, dualvnn.verifiers; print(*{'onnx', 'onnxruntime', 'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_marabou_returns_sat_despite_narrow_neuron_intervals(tmp_path):
    # Y_1 - Y_0 = X_0 - 0.5. The second and third neurons reach their lower bounds at opposite ends of X_0.
    net = NetworkBuilder(1, 2).add_node(
        "Gemm", np.float32([[1, 0], [1e-6, 0], [-1e-6, 0]]), np.float32([0, 1, 1]), transB=1
    )
    net.add_node("Relu").add_node("Gemm", np.float32([[0, 1, 0], [1, 0, 1]]), np.float32([0.5, 0]), transB=1)
    spec = tmp_path / "spec.vnnlib"
    spec.write_text(render_spec("1.0", np.array([[0.0, 0.0], [1.0, 1.0]]), 0, (1, 2), (1, 2)))
    result = solve(locate("marabou"), Task(net.save_model(tmp_path / "net.onnx", 2), spec, 30, 2, 2), tmp_path / "run")
    assert result.verdict == "sat"
    assert 0.499 <= result.witness[0] <= 1
