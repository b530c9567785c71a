"""Calibration on a linear network, for which every verdict can be computed exactly."""

import json
import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualvnn
from dualvnn.calibration.search import BoundarySearch, Probe, ProbeConfig, StoredWitness
from dualvnn.falsification.falsifier import falsify_property
from dualvnn.verification.expected_results import compute_decided_fractions, find_expected_results
from dualvnn.verifiers import solve
from independent_reference import read_box, read_directory_contents
from linear_verifier import ExactLinearSolver, compute_replayed_margin, compute_worst_case, save_linear_source


@pytest.fixture
def harness(tmp_path, monkeypatch, fake_verifier):
    solver, output_directory = ExactLinearSolver(), tmp_path / "out"
    monkeypatch.setattr("dualvnn.verification.jobs.solve", solver)
    source, verifier = save_linear_source(tmp_path / "in", 6), fake_verifier("exact", "unknown")

    def run_calibration(verifier=verifier, output_directory=output_directory, **options):
        defaults = {"attack": False, "kernel": "motion:30", "kernel_size": 3, "noise": "8/255"}
        return dualvnn.calibrate(out=output_directory, verifier=verifier, **source | defaults | options)

    cli_arguments = [source["source"], "--images", source["images"], "--normalise", "none", "--out", output_directory]
    return SimpleNamespace(
        run_calibration=run_calibration,
        solver=solver,
        output_directory=output_directory,
        verifier=verifier,
        cli_arguments=cli_arguments,
    )


def list_instance_files(result):
    directory = result.benchmark.directory
    pairs = zip(result.benchmark.instances, result.answers.instances, strict=True)
    return [(directory / i.onnx.path, directory / i.vnnlib.path, expected) for i, expected in pairs]


def assert_expected_results_correct(result):
    assert dualvnn.check(result.benchmark.directory).passed
    for onnx_path, spec_path, expected in list_instance_files(result):
        if expected.verdict == "unsat":
            assert compute_worst_case(onnx_path, spec_path)[0] < 0 and expected.by == "vnncomp-exact"
            assert 0.8 * expected.bracket.proved < expected.scale <= expected.bracket.proved
        elif expected.verdict == "sat":
            point, (lower, upper) = np.load(result.answers_directory / expected.witness), read_box(spec_path)
            assert (lower <= point).all() and (point <= upper).all()
            assert compute_replayed_margin(onnx_path, spec_path, point) > 9e-4
        else:
            assert expected.bracket.proved < expected.scale < expected.bracket.broken


@pytest.mark.parametrize(
    "options",
    [
        {"count": 5},
        {"kernel": "none", "noise": "100/255", "coverage": 0.5, "count": 3},  # boxes clipped to the pixel range
        {"radius": 0.002, "strength": 0.02, "noise": 0, "count": 3},  # zero lies outside
    ],
)
def test_expected_results_are_correct_without_attack(harness, options):
    result = harness.run_calibration(**options)
    assert_expected_results_correct(result)
    assert Counter(expected.verdict for expected in result.answers.instances) == {
        "sat": options["count"] // 2,
        "unsat": options["count"] // 2,
        "open": 1,
    }
    assert all(0.89 * bracket.broken < bracket.proved < bracket.broken for bracket in result.answers.brackets)


@pytest.mark.parametrize("options", [{"also": ["jpeg:50", "shift:0.3"]}, {"kernel": "none"}])
def test_attack_reduces_search_to_one_verifier_call_per_image(harness, options):
    pytest.importorskip("torch")
    result = harness.run_calibration(attack=True, count=3, open_share=0, **options)
    assert_expected_results_correct(result)
    assert harness.solver.call_count == result.verifier_call_count == 3 + 1  # one per image, plus the control probe
    for onnx_path, spec_path, expected in list_instance_files(result):
        if expected.verdict == "sat":
            assert (
                expected.by == "the attack"
                and expected.survives_sampling
                and compute_worst_case(onnx_path, spec_path)[0] < 0.03
            )


def test_box_that_excludes_zero_is_scaled_about_its_center(harness):
    options = {"radius": 0.002, "strength": 0.02, "noise": 0, "count": 1}
    ((_, spec_path, expected),) = list_instance_files(harness.run_calibration(**options))
    lower, upper = read_box(spec_path)
    line = np.array([1, 0, 0, 0, 1 - 3, 0, 0, 0, 1]) / 3  # motion:30 on a 3x3 kernel, minus the identity
    assert np.allclose((lower + upper) / 2, 0.02 * line, atol=1e-7)
    assert np.allclose((upper - lower) / 2, 0.002 * expected.scale, atol=1e-7)


def test_degradation_bounds_are_multiplied_by_scale(harness):
    ((_, spec_path, expected),) = list_instance_files(
        harness.run_calibration(count=1, kernel="none", noise=0, also=["haze:0.5", "jpeg:50"])
    )
    assert np.allclose(read_box(spec_path), expected.scale * np.array([[0, 0], [0.5, 1]]))


def test_check_rejects_spec_that_mismatches_manifest_scale(harness):
    harness.run_calibration(count=1)
    manifest = json.loads((harness.output_directory / "manifest.json").read_text())
    manifest["instances"][0]["scale"] *= 1.001
    (harness.output_directory / "manifest.json").write_text(json.dumps(manifest))
    assert "bound of input" in dualvnn.check(harness.output_directory).problems[0]


def test_benchmark_directory_does_not_leak_verdicts(harness, tmp_path):
    first, second = (harness.run_calibration(output_directory=tmp_path / name, budget=3) for name in "ab")
    verdicts = [
        [(expected.bracket.image, expected.verdict) for expected in result.answers.instances]
        for result in (first, second)
    ]
    assert verdicts[0] != verdicts[1]  # the public seed does not determine the verdicts
    assert len({image for image, _ in verdicts[0]}) == len(verdicts[0]) > 3
    assert not first.answers_directory.is_relative_to(first.benchmark.directory)
    for instance in first.benchmark.instances:
        assert int(instance.name, 16) and float(f"{instance.scale:.4g}") == instance.scale
    manifest = (tmp_path / "a/manifest.json").read_text()
    assert not any(keyword in manifest for keyword in ('"sat"', "unsat", "proved", "broken", "witness"))


def test_similar_perturbations_of_one_image_have_equal_verdicts(harness):
    """Their boundaries are nearly equal, so if their verdicts differed, the larger box would be the sat one."""
    result = harness.run_calibration(noise=[0, "1/2550", "1/255"], open_share=0.3, tolerance=0.3)
    assert_expected_results_correct(result)
    verdicts = {(expected.bracket.image, expected.verdict) for expected in result.answers.instances}
    assert len(result.answers.instances) == 18
    assert Counter(verdict for _, verdict in verdicts) == {"sat": 2, "unsat": 2, "open": 2}


def test_unverified_perturbation_yields_sat_instances(harness, monkeypatch):
    def solve_with_timeouts(verifier, task, *arguments, **options):
        solver_result = harness.solver(verifier, task, *arguments, **options)
        return (
            replace(solver_result, verdict="timeout")
            if solver_result.verdict == "unsat" and task.free_variables > 9
            else solver_result
        )

    monkeypatch.setattr("dualvnn.verification.jobs.solve", solve_with_timeouts)
    result = harness.run_calibration(count=2, noise=[0, "8/255"], open_share=0, budget=8)
    assert_expected_results_correct(result)
    verdict_counts = Counter(
        (expected.bracket.perturbation.type, expected.verdict) for expected in result.answers.instances
    )
    assert verdict_counts == {("dual", "sat"): 2, ("universal", "sat"): 1, ("universal", "unsat"): 1}


def test_sets_that_differ_only_in_scale_are_deduplicated(harness):
    result = harness.run_calibration(count=1, strength=[0.1, 1], noise=0, kernel=["motion:30", "box"])
    assert sorted((i.perturbation.kernel, i.perturbation.strength) for i in result.benchmark.instances) == [
        ("box", 1),
        ("motion:30", 1),
    ]


def test_rerun_resumes_and_retains_earlier_expected_results(harness):
    decide_exact_verdict = harness.solver.decide_verdict

    def interrupt_third_call(*worst_case):
        if harness.solver.call_count == 3:
            raise KeyboardInterrupt
        return decide_exact_verdict(*worst_case)

    harness.solver.decide_verdict = interrupt_third_call
    with pytest.raises(KeyboardInterrupt):
        harness.run_calibration(count=2)
    assert not harness.output_directory.exists()
    first = harness.run_calibration(count=2)
    expected_files, call_count = read_directory_contents(harness.output_directory), harness.solver.call_count
    assert call_count <= first.verifier_call_count + 2  # the interrupted call, and one that may have run concurrently
    harness.run_calibration(count=2)
    assert (
        read_directory_contents(harness.output_directory) == expected_files and harness.solver.call_count == call_count
    )

    refined = harness.run_calibration(count=2, tolerance=0.01)
    assert read_directory_contents(harness.output_directory) != expected_files
    for instance, expected in zip(first.benchmark.instances, first.answers.instances, strict=True):
        assert (
            refined.answers.find_by_hashes((instance.onnx.sha256, instance.vnnlib.sha256)).verdict == expected.verdict
        )


@pytest.mark.usefixtures("disabled_falsifier")  # its witness would add a control probe to the call count
def test_search_stops_at_budget_and_resumes_with_larger_budget(harness):
    assert harness.run_calibration(count=2, budget=2, tolerance=0.01).verifier_call_count == 4
    assert (
        harness.run_calibration(count=2, budget=3, tolerance=0.01).verifier_call_count == harness.solver.call_count == 6
    )


def test_rerun_retries_failed_probes(harness):
    decide_exact_verdict = harness.solver.decide_verdict

    def fail_on_unsat(margin, corner):
        if margin >= 0:
            return decide_exact_verdict(margin, corner)
        return ("timeout" if harness.solver.call_count == 1 else "error"), None

    harness.solver.decide_verdict = fail_on_unsat
    for _ in range(2):
        assert harness.run_calibration(count=1).answers.brackets[0].proved is None
    harness.solver.decide_verdict = decide_exact_verdict
    assert harness.run_calibration(count=1).answers.brackets[0].proved


@pytest.mark.usefixtures("disabled_falsifier")
def test_run_detects_unsound_verifiers_with_expected_results(harness, fake_verifier, tmp_path, monkeypatch, run_cli):
    result = harness.run_calibration(count=2, open_share=0, kernel="none")
    monkeypatch.setattr("dualvnn.verification.jobs.solve", solve)  # these verifiers are real processes
    verdicts = [expected.verdict for expected in result.answers.instances]
    assert sorted(verdicts) == ["sat", "unsat"]
    center = np.mean(read_box(list_instance_files(result)[0][1]), axis=0)
    unsound_verifiers = [
        fake_verifier("always-unsat", "unsat"),
        fake_verifier("wrong-witness", "sat", center),
        fake_verifier("no-witness", "sat"),
    ]

    def collect_outcomes(**options):
        run_result = dualvnn.run(harness.output_directory, unsound_verifiers, results=tmp_path / "results", **options)
        return [
            dict(zip(verdicts, (validated.outcome for validated in row), strict=True))
            for row in run_result.findings.values()
        ]

    always_unsat, wrong_witness, no_witness = collect_outcomes()
    assert always_unsat == {"sat": "unsound", "unsat": "unsat"}
    assert wrong_witness == {"sat": "unsound", "unsat": "unsound"}
    assert no_witness == {"sat": "unconfirmed", "unsat": "unsound"}

    result.answers_directory.rename(tmp_path / "elsewhere")
    assert collect_outcomes()[0] == {"sat": "unsat", "unsat": "unsat"}  # undetected without the expected results
    flags = ["--verifier", unsound_verifiers[0], "--results", tmp_path / "results", "--answers", tmp_path / "elsewhere"]
    status, stdout, _ = run_cli("run", harness.output_directory, *flags)
    assert status == 1 and "the known answer is sat" in stdout and "Known answers: 1 sat and 1 unsat" in stdout


def test_counterexample_refutes_expected_unsat_result(harness):
    result = harness.run_calibration(count=2, open_share=0)
    path = result.answers_directory / "answers.json"
    path.write_text(path.read_text().replace('"verdict": "sat"', '"verdict": "unsat"'))
    run_result = dualvnn.run(harness.output_directory, harness.verifier)
    assert (
        not run_result.sound
        and len(run_result.results_refuting_expected) == 1
        and "WRONG ANSWER" in run_result.summary()
    )


def test_proofs_of_unsound_verifier_are_ignored(harness, fake_verifier, run_cli):
    decide_exact_verdict, unsound_verifier = harness.solver.decide_verdict, fake_verifier("unsound", "unknown")
    harness.solver.decide_verdict = lambda *_: ("unsat", None)
    status, _, stderr = run_cli(
        "calibrate", *harness.cli_arguments, "--count", 2, "--verifier", unsound_verifier, "--no-attack"
    )
    assert status == 1 and "vnncomp-unsound gave a wrong answer" in stderr and not harness.output_directory.exists()
    harness.solver.decide_verdict = decide_exact_verdict
    assert_expected_results_correct(
        harness.run_calibration(count=2, kernel="motion:0-45", kernel_size=5, noise="1/255")
    )


def test_later_unsound_result_permanently_discards_earlier_proofs(harness):
    decide_exact_verdict, first = harness.solver.decide_verdict, harness.run_calibration(count=2, open_share=0)
    expected_files = read_directory_contents(harness.output_directory)
    harness.solver.decide_verdict = lambda margin, corner: ("sat", 0 * corner)
    with pytest.raises(dualvnn.UnsoundError):
        harness.run_calibration(count=1, kernel="box")
    remaining = find_expected_results(harness.output_directory)
    assert read_directory_contents(harness.output_directory) == expected_files and not any(
        bracket.proved for bracket in remaining.brackets
    )
    assert [a.verdict for a in remaining.instances] == [
        a.verdict.replace("unsat", "open") for a in first.answers.instances
    ]
    harness.solver.decide_verdict = decide_exact_verdict
    with pytest.raises(dualvnn.UnsoundError, match="an image of an earlier run"):
        harness.run_calibration(count=2, open_share=0)


def test_control_probe_detects_wrong_unsat_verdicts(harness):
    pytest.importorskip("torch")
    harness.solver.decide_verdict = lambda *_: ("unsat", None)
    with pytest.raises(dualvnn.UnsoundError):
        harness.run_calibration(attack=True, count=1, kernel="none")


def test_no_attack_uses_corner_search_witnesses_and_sends_control_probe_to_verifier(harness, run_cli):
    # The verifier times out on every sat probe, so it cannot be the source of a witness.
    harness.solver.decide_verdict = lambda margin, _: ("timeout" if margin >= 0 else "unsat", None)
    options = ["--count", 2, "--kernel", "none", "--noise", "100/255", "--verifier", harness.verifier, "--no-attack"]
    status, _, stderr = run_cli("calibrate", *harness.cli_arguments, *options)
    assert status == 0, stderr
    searches = [
        BoundarySearch.model_validate_json(path.read_text())
        for path in harness.output_directory.parent.rglob("searches/*.json")
    ]
    assert [(search.attacked, search.witness.finder) for search in searches] == [(False, "the corner search")] * 2
    probes = [probe for search in searches for probe in search.probes]
    assert [probe.outcome for probe in probes if probe.control] == ["timeout"]
    assert harness.solver.call_count == len(probes)


@pytest.mark.parametrize("has_near_tie", [False, True])
def test_corner_search_is_repeated_after_unsat_only_for_near_tie(harness, monkeypatch, has_near_tie):
    search_after_unsat = Mock(wraps=falsify_property)
    monkeypatch.setattr("dualvnn.verification.jobs.falsify_property", search_after_unsat)
    if has_near_tie:
        monkeypatch.setattr("dualvnn.calibration.probing.replay_witness", lambda *_: SimpleNamespace(accepted=True))
    result = harness.run_calibration(count=1, noise=0, kernel="box", tolerance=0.5)
    assert result.answers.brackets[0].proved and search_after_unsat.called == has_near_tie


def test_grouped_brackets_yield_verified_and_falsified_fractions(harness):
    harness.run_calibration(count=2)
    (((network, perturbation), brackets),) = find_expected_results(harness.output_directory).group_brackets().items()
    assert (network, perturbation.kernel) == ("net", "motion:30")
    assert compute_decided_fractions(brackets, min(b.proved for b in brackets)) == (1, 0)
    assert compute_decided_fractions(brackets, max(b.broken for b in brackets)) == (0, 1)


def test_invalid_input_raises_input_error(harness, tmp_path):
    (tmp_path / "unmanaged").mkdir()
    (tmp_path / "unmanaged/notes.txt").write_text("unmanaged")
    for options, message in [
        ({"open_share": 2}, "--open 2"),
        ({"budget": math.nan}, "--budget nan"),
        ({"answers": harness.output_directory / "answers"}, "must not overlap"),
        ({"answers": tmp_path / "unmanaged"}, "did not write it"),
        ({"budget": 0, "count": 1}, "no image has a known boundary"),
    ]:
        with pytest.raises(dualvnn.InputError, match=message):
            harness.run_calibration(**options)
    assert not harness.output_directory.exists() and [path.name for path in (tmp_path / "unmanaged").iterdir()] == [
        "notes.txt"
    ]

    decide_exact_verdict, harness.solver.decide_verdict = harness.solver.decide_verdict, lambda *_: ("error", None)
    with pytest.raises(dualvnn.InputError, match="failed on every instance: it broke"):
        harness.run_calibration(count=1)
    harness.solver.decide_verdict = decide_exact_verdict
    directory = harness.run_calibration(count=1).answers_directory
    for text, message in [("{", "corrupt"), ('{"format": 2}', "Upgrade"), ('{"format": 1}', "other instances")]:
        (directory / "answers.json").write_text(text)
        with pytest.raises(dualvnn.InputError, match=message):
            dualvnn.run(harness.output_directory, harness.verifier, answers=directory)


def test_modified_witness_is_rejected(harness):
    result = harness.run_calibration(count=2, open_share=0)
    (path,) = (result.answers_directory / expected.witness for expected in result.answers.instances if expected.witness)
    np.save(path, np.load(path) / 2)
    with pytest.raises(dualvnn.InputError, match="does not show that its instance is sat"):
        harness.run_calibration(count=2, open_share=0)


@settings(derandomize=True, deadline=None)
@given(st.floats(0.01, 30), st.floats(0.05, 1), st.floats(1, 2), st.booleans(), st.floats(0, 1))
def test_search_converges_to_decidable_scales(boundary, unsat_ratio, sat_ratio, attacked, jitter):
    def make_witness(scale):
        return StoredWitness(scale=scale, file="witnesses/w.npy", finder="any")

    config = ProbeConfig(name="v", setup="", timeout=1)
    search = BoundarySearch(attacked=attacked, witness=make_witness(boundary) if attacked else None)
    while scale := search.select_next_scale(config, max_scale=64, tolerance=0.1, budget_seconds=25, jitter=jitter):
        outcome = "unsat" if scale < unsat_ratio * boundary else "sat" if scale >= sat_ratio * boundary else "timeout"
        probe = Probe(scale=scale, asker=config, outcome=outcome, seconds=1, vnnlib_sha256="")
        witness = make_witness(scale) if outcome == "sat" else search.witness
        search = BoundarySearch(attacked=attacked, witness=witness, probes=(*search.probes, probe))
    assert (
        0.899 * unsat_ratio * boundary <= search.verified_scale < search.falsified_scale <= sat_ratio * boundary / 0.899
    )
    assert len(search.probes) <= (10 if attacked else 20)


def test_unversioned_probes_are_reused_until_verifier_upgrade(harness, tmp_path):
    options = {"count": 2, "budget": 2, "tolerance": 0.01}
    answers_directory = harness.run_calibration(**options).answers_directory
    expected_files, call_count = read_directory_contents(harness.output_directory), harness.solver.call_count
    for path in answers_directory.glob("searches/*.json"):
        search = json.loads(path.read_text())
        for probe in search["probes"]:
            probe["asker"]["setup"] = probe["asker"]["setup"][:32]  # as the first release stored it
        path.write_text(json.dumps(search))
    harness.run_calibration(**options)
    assert (read_directory_contents(harness.output_directory), harness.solver.call_count) == (
        expected_files,
        call_count,
    )

    (tmp_path / "exact/solver.py").write_text("version = 2\n")
    assert_expected_results_correct(harness.run_calibration(**options))
    assert harness.solver.call_count > call_count
