"""Validation of verdicts by replaying witnesses."""

import gzip
import shutil

import numpy as np
import pytest

import dualvnn
from dualvnn.verification.store import ResultStore
from dualvnn.vnnlib.properties import VnnlibProperty

DECLARATIONS = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))


def get_single_result(result):
    ((validated,),) = result.findings.values()
    return validated


@pytest.mark.parametrize(
    ("upper", "witness", "outcome", "accepted", "reason"),
    [
        (0.9, [0.6, 0.8], "sat", True, None),
        (0.9, [0.6, 0.90009], "sat", True, None),
        (0.9, [0.6, 0.9002], "unsound", False, "outside the box"),
        (0.9, [0.8, 0.6], "unsound", False, "not a counterexample"),
        (0.9, [0.6, 0.598], "unsound", False, "not a counterexample"),
        (0.9, [0.6, 0.5995], "unconfirmed", False, "near tie"),
        (0.9, [0.6, 0.6], "unconfirmed", True, "near tie"),
        (0.9, [0.6, 0.60005], "unconfirmed", True, "near tie"),
        (0.5, [0.49991, 0.50009], "unconfirmed", True, "no clear margin when clipped"),
    ],
)
def test_sat_outcome_depends_on_witness_replay(
    write_external_benchmark, fake_verifier, upper, witness, outcome, accepted, reason
):
    result = dualvnn.run(write_external_benchmark({"a": upper}), fake_verifier("tool", "sat", witness))
    validated = get_single_result(result)
    assert (validated.outcome, validated.result.replay.accepted) == (outcome, accepted)
    if reason is None:
        assert validated.reason is None
    else:
        assert reason in validated.reason
    assert result.sound == (outcome != "unsound")
    assert ResultStore(result.directory).load_witness(validated.result).tolist() == witness


def test_sat_without_witness_is_unconfirmed(write_external_benchmark, fake_verifier):
    assert (
        get_single_result(dualvnn.run(write_external_benchmark({"a": 0.9}), fake_verifier("tool", "sat"))).outcome
        == "unconfirmed"
    )


def test_sat_is_unconfirmed_if_replay_fails(write_external_benchmark, fake_verifier):
    directory = write_external_benchmark({"a": 0.9})
    (directory / "net.onnx").write_text("no network")
    validated = get_single_result(dualvnn.run(directory, fake_verifier("tool", "sat", [0.6, 0.8])))
    assert validated.outcome == "unconfirmed" and "cannot be replayed" in validated.reason


@pytest.mark.parametrize("is_unsound_first", [True, False])
def test_unsound_unsat_is_detected_in_either_run_order(write_external_benchmark, fake_verifier, is_unsound_first):
    directory, verifiers = (
        write_external_benchmark({"a": 0.9}),
        [fake_verifier("sound", "sat", [0.6, 0.8]), fake_verifier("unsound", "unsat")],
    )
    with (directory / "a.vnnlib").open("a") as spec:
        spec.write("(assert (<= Y_1 0.85))")  # so that the corner search finds no counterexample
    assert dualvnn.run(directory, verifiers[is_unsound_first]).sound
    second = dualvnn.run(directory, verifiers[not is_unsound_first], timeout=7)
    assert not second.sound
    assert "UNSOUND vnncomp-unsound on a: the verifier returned unsat, but vnncomp-sound found" in second.summary()


@pytest.mark.parametrize("witness", [[0.49991, 0.50009], [0.5, 0.5], [0.1, 0.4]])
def test_only_confirmed_counterexample_makes_unsat_unsound(write_external_benchmark, fake_verifier, witness):
    result = dualvnn.run(
        write_external_benchmark({"a": 0.5}), [fake_verifier("prover", "unsat"), fake_verifier("other", "sat", witness)]
    )
    assert result.count_outcomes("vnncomp-prover") == {"unconfirmed": 1}  # the corner (0.5, 0.5) is a tie


def test_invalid_witness_gives_exit_status_1(write_external_benchmark, fake_verifier, process_launcher):
    process = process_launcher.run_dualvnn(
        "run", write_external_benchmark({"a": 0.3}), "--verifier", fake_verifier("invalid", "sat", [0.6, 0.2])
    )
    assert process.returncode == 1
    assert process.stdout.splitlines()[1].split()[:8] == ["vnncomp-invalid", "0", "0", "0", "0", "0", "0", "1"]
    assert "[1/1]" in process.stderr


def test_gzipped_files_run_and_reuse_stored_results(write_external_benchmark, fake_verifier):
    directory, verifier = write_external_benchmark({"a": 0.9}), fake_verifier("tool", "sat", [0.6, 0.8])
    dualvnn.run(directory, verifier)
    for path in (directory / "net.onnx", directory / "a.vnnlib"):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert dualvnn.run(directory, verifier).reused_count == 1
    assert get_single_result(dualvnn.run(directory, verifier, redo="all")).outcome == "sat"


def test_property_supports_disjunction_of_boxes_and_output_conditions():
    vnnlib_property = VnnlibProperty(
        f"""{DECLARATIONS} (assert (<= 0 X_1 1))
        (assert (or (and (>= X_0 0) (<= X_0 1) (<= Y_0 (- 2.5)))
                    (and (>= X_0 3) (<= X_0 4) (not (< (+ Y_0 (* 2 Y_1)) 10)))))""",
        "here",
    )
    assert vnnlib_property.box.tolist() == [[0, 0], [4, 1]]
    assert [vnnlib_property.compute_input_violation(np.array([x, 0.5])) for x in (0.5, 1.5, 2.75, 5)] == [
        0,
        0.5,
        0.25,
        1,
    ]
    y = np.array([-3.0, 8.0])
    assert [vnnlib_property.compute_margin(np.array([x, 0.5]), y, 0) for x in (0.5, 2, 3.5)] == [0.5, -np.inf, 3]


def test_unparsable_spec_gives_error_result_without_aborting_run(write_external_benchmark, fake_verifier):
    directory = write_external_benchmark({"a": 0.1, "b": 0.2})
    (directory / "a.vnnlib").write_text(f"{DECLARATIONS} (assert (<= Y_0 Y_7))")
    first, second = dualvnn.run(directory, fake_verifier("tool", "unsat")).findings["vnncomp-tool"]
    assert (first.outcome, second.outcome) == ("error", "unsat") and "'Y_7'" in first.reason


def test_marabou_verifies_and_falsifies_demo_instances(tmp_path, process_launcher):
    benchmark = dualvnn.compile("demo", tmp_path / "demo", count=1, strength=[0.05, 1], noise=0, vnnlib="2.0")
    # Marabou reads only VNN-LIB 1.0, so the specs are translated.
    process = process_launcher.run_dualvnn("run", "demo", "--verifier", "marabou", "--jobs", 2)
    assert process.returncode == 0, process.stderr
    result = dualvnn.run(benchmark.directory, "marabou")
    verified, falsified = result.findings["marabou"]
    assert (verified.outcome, falsified.outcome, result.reused_count) == ("unsat", "sat", 2)
    replay, witness = falsified.result.replay, ResultStore(result.directory).load_witness(falsified.result)
    assert replay.picture.exact.margin == pytest.approx(replay.inside.margin, abs=1e-4)
    assert replay.picture.kernel_sum == pytest.approx(1 + witness.sum())
    assert (result.directory / falsified.result.log).stat().st_size


def test_modified_instance_is_replayed_without_stale_manifest(tmp_path, fake_verifier, caplog):
    benchmark = dualvnn.compile("demo", tmp_path / "demo", count=1, noise=0)
    (instance,) = benchmark.instances
    verifier = fake_verifier("tool", "sat", np.zeros(instance.variables.kernel))
    assert get_single_result(dualvnn.run(benchmark.directory, verifier)).result.replay.picture.kernel_sum == 1
    with (benchmark.directory / instance.vnnlib.path).open("a") as spec:
        spec.write("(assert (<= X_0 0.1))\n")
    assert get_single_result(dualvnn.run(benchmark.directory, verifier)).result.replay.picture is None
    assert "no longer describes 1 instance" in caplog.text


def test_benchmark_runs_without_source_directory(tmp_path, fake_verifier):
    shutil.rmtree(dualvnn.compile("demo", tmp_path / "demo", count=1, strength=0.1, noise=0).directory / "source")
    assert get_single_result(dualvnn.run("demo", fake_verifier("tool", "unsat"))).outcome == "unsat"


def test_spot_check_refutes_unsat_with_corner_counterexample(write_external_benchmark, fake_verifier):
    result = dualvnn.run(
        write_external_benchmark({"falsifiable": 0.9, "robust": 0.3}), fake_verifier("unsound", "unsat")
    )
    assert [validated.outcome for validated in result.findings["vnncomp-unsound"]] == ["unsound", "unsat"]
    assert "on falsifiable: the verifier returned unsat, but a spot check found a counterexample" in result.summary()
