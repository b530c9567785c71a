"""`calibrate` with the attack alone, on a linear network, for which every verdict can be computed exactly."""

import csv
from unittest.mock import Mock

import pytest

import dualvnn
from independent_reference import read_directory_contents
from linear_verifier import ExactLinearSolver, compute_worst_case, save_linear_source


@pytest.fixture
def run_calibration(tmp_path):
    defaults = save_linear_source(tmp_path / "in", 10) | {"kernel": "motion:30", "kernel_size": 3, "noise": "8/255"}
    return lambda verifier=None, **options: dualvnn.calibrate(
        out=tmp_path / "out", verifier=verifier, **defaults | options
    )


@pytest.fixture
def exact_verifier(monkeypatch, fake_verifier):
    monkeypatch.setattr("dualvnn.verification.jobs.solve", ExactLinearSolver())
    return fake_verifier("exact", "unknown")


def compute_exact_margins(result):
    directory = result.benchmark.directory
    return [
        compute_worst_case(directory / i.onnx.path, directory / i.vnnlib.path)[0] for i in result.benchmark.instances
    ]


def read_bracket_rows(result):
    with (result.answers_directory / "brackets.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_instances_lie_on_both_sides_of_exact_boundary(run_calibration, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    result = run_calibration()
    verdicts = [expected.verdict for expected in result.answers.instances]
    assert verdicts == ["sat" if margin >= 0 else "open" for margin in compute_exact_margins(result)]
    assert len(verdicts) == 10 and 0 < verdicts.count("sat") < 6
    assert all(0.079 < e.scale / e.bracket.broken < 1.2 for e in result.answers.instances)
    assert dualvnn.check(tmp_path / "out").passed and "verifier" not in result.summary().replace(str(tmp_path), "")
    assert "falsification" not in (tmp_path / "out/manifest.json").read_text()
    assert dualvnn.package(tmp_path / "out", tmp_path / "repo").difficulty.known_sat_count == verdicts.count("sat")

    expected_files = read_directory_contents(tmp_path / "out")
    monkeypatch.delattr("dualvnn.falsification.attack.run_gradient_attack")  # a rerun reuses the witnesses
    run_calibration()
    assert read_directory_contents(tmp_path / "out") == expected_files


def test_earlier_proofs_give_unsat_instances_unless_their_verifier_is_unsound(run_calibration, exact_verifier):
    pytest.importorskip("torch")
    run_calibration(exact_verifier, count=4)
    result = run_calibration(count=4)
    margins = dict(zip(result.answers.instances, compute_exact_margins(result), strict=True))
    assert max(margin for expected, margin in margins.items() if expected.verdict == "unsat") < 0

    # The control probe is on a box with a counterexample.
    for path in result.answers_directory.glob("searches/*.json"):
        path.write_text(path.read_text().replace('"outcome": "sat"', '"outcome": "unsat"'))
    answers = run_calibration(count=4).answers
    assert "unsat" not in {expected.verdict for expected in answers.instances + answers.earlier}
    assert not any(bracket.proved for bracket in answers.brackets)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 5}, "--budget needs a verifier"),
        ({"open_share": 0.5}, "--open needs a verifier"),
        ({"attack": False}, "--no-attack and --no-verifier"),
        ({}, r"Install the extra \[attack\]"),
    ],
)
def test_unusable_options_are_rejected_before_writing(run_calibration, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr("dualvnn.calibration.pipeline.is_attack_available", lambda: False)
    with pytest.raises(dualvnn.InputError, match=message):
        run_calibration(**options)
    assert not list(tmp_path.glob("out*"))


def test_command_requires_either_verifier_or_no_verifier(run_cli, monkeypatch):
    monkeypatch.setitem(vars(dualvnn), "calibrate", calibrate := Mock())
    for flags in ([], ["--verifier", "marabou", "--no-verifier"]):
        exit_status, _, stderr = run_cli("calibrate", "demo", "--out", "out", *flags)
        assert exit_status == 2 and "either --verifier NAME" in stderr
    assert run_cli("calibrate", "demo", "--out", "out", "--no-verifier")[0] == 0
    assert [call.args[2] for call in calibrate.call_args_list] == [None]


def test_image_without_counterexample_is_reported(run_calibration):
    pytest.importorskip("torch")
    with pytest.raises(dualvnn.InputError, match="Increase --max-scale"):
        run_calibration(count=1, max_scale=0.001)


def test_brackets_csv_matches_answers_and_escapes_formulas(run_calibration, exact_verifier, tmp_path):
    network = (tmp_path / "in/net.onnx").rename(tmp_path / "=SUM(1,2).onnx")
    result = run_calibration(exact_verifier, source=network, count=2, attack=False)
    rows = {row["instance"]: row for row in read_bracket_rows(result)}
    assert len(rows) == 2
    for expected in result.answers.instances:
        row, bracket = rows[expected.name], expected.bracket
        assert (row["network"], row["image"], row["verdict"]) == ("'=SUM(1,2)", bracket.image, expected.verdict)
        numbers = [float(row[name]) for name in ("verified_scale", "falsified_scale", "scale", "noise")]
        assert numbers == [bracket.proved, bracket.broken, expected.scale, 8 / 255]
        assert (row["kernel"], row["radius"]) == ("motion:30", "")
