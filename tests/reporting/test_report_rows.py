"""Test the report's rows, run grouping, scores, output files and argument validation."""

import csv
import json
import shutil

import pytest

import dualvnn

WITNESS, TIE_WITNESS, INVALID_WITNESS = [0.6, 0.8], [0.6, 0.6], [0.8, 0.6]


def read_page_text(report):
    return " ".join(report.page.read_text().split())


def test_cli_reports_results_of_external_benchmark(write_external_benchmark, fake_verifier, run_cli, tmp_path):
    directory = write_external_benchmark({"a": 0.9, "b": 0.4})
    dualvnn.run(directory, fake_verifier("verifier", "sat", WITNESS), results="results")
    status, stdout, _ = run_cli("report", directory, "--results", "results", "--out", "output")
    assert status == 1  # one witness is outside its box
    assert stdout.splitlines()[0].split() == ["verifier", "sat", "unsat", "timeout", "unsound", "seconds", "points"]
    name, *counts, _, points = stdout.splitlines()[1].split()
    assert (name, counts, points) == ("vnncomp-verifier", ["1", "0", "0", "1"], "-140")
    assert "2 instances that no manifest describes" in stdout and str(tmp_path / "output/report.html") in stdout
    assert sorted(path.name for path in (tmp_path / "output").iterdir()) == ["report.csv", "report.html", "report.json"]


def test_python_csv_and_json_rows_are_equal(build_brightness_benchmark, save_result):
    directory = build_brightness_benchmark().directory
    save_result(directory, 0, "sat", [0.413, 0.1], wall_seconds=2.5)
    save_result(directory, 1, "timeout")
    report = dualvnn.report(directory)
    sat, timeout = report.rows
    assert (sat.network, sat.image, sat.perturbation.type, sat.wall_seconds) == ("net", "0/p0", "universal", 2.5)
    assert (sat.label, sat.predicted, sat.kind, sat.real_picture) == (0, 11, "picture", True)
    assert sat.kernel_sum == pytest.approx(1.513)
    assert (timeout.outcome, timeout.real_picture, timeout.ssim) == ("timeout", None, None)

    data = json.loads((report.directory / "report.json").read_text())
    assert data["format"] == 1 and data["rows"] == [row.flat() for row in report.rows]
    with (report.directory / "report.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    for line, row in zip(table, data["rows"], strict=True):
        assert list(line) == list(row)
        assert all(cell == row[key] or json.loads(cell or "null") == row[key] for key, cell in line.items())


def test_outcomes_are_grouped_by_property_and_partial_run_is_reported(small_benchmark, save_result):
    grids = [
        {"kernel": ["motion:100", "motion:20-45"], "kernel_size": [3, 5], "strength": 0.01, "noise": 0},
        {"kernel": "box", "kernel_size": 3, "strength": 0.5, "noise": "2/255", "coverage": 0.5},
    ]
    instances = small_benchmark.compile_benchmark(count=2, grid=grids).instances
    for index, instance in enumerate(instances[:-1]):
        save_result(
            small_benchmark.output_directory, index, "unsat" if instance.perturbation.kernel_size == 5 else "timeout"
        )
    report = dualvnn.report(small_benchmark.output_directory)

    def tabulate_counts(grouping):
        group_counts = ((value, runs["verifier"]) for value, runs in report.by(grouping).items())
        return [
            (value, counts.outcomes["unsat"], counts.outcomes["timeout"], counts.not_run_count)
            for value, counts in group_counts
        ]

    assert tabulate_counts("type") == [("universal", 4, 4, 0), ("dual", 0, 1, 1)]
    assert tabulate_counts("angle") == [("20-45", 2, 2, 0), ("100", 2, 2, 0)]
    assert tabulate_counts("kernel size") == [("3", 0, 5, 1), ("5", 4, 0, 0)]
    assert tabulate_counts("strength") == [("0.01", 4, 4, 0), ("0.5", 0, 1, 1)]
    assert tabulate_counts("noise") == [("2/255 on 50%", 0, 1, 1)]
    assert tabulate_counts("network") == [("net", 4, 5, 1)]
    assert all(
        "verifier has results for 9 of 10 instances" in output for output in (report.summary(), read_page_text(report))
    )


def test_runs_are_split_by_settings_and_timeout_and_use_last_attempt(write_external_benchmark, save_result):
    directory = write_external_benchmark({"a": 0.4, "b": 0.3})
    save_result(directory, 0, "error")
    save_result(directory, 0, "unsat", attempt=2)
    save_result(directory, 0, "timeout", timeout=5)
    save_result(directory, 1, "unknown", settings={"tuned": False, "args": ("--fast",)})
    save_result(directory, 1, "unsat", name="other", timeout=5)
    assert {(row.run, row.instance, row.outcome) for row in dualvnn.report(directory).rows} == {
        ("verifier", "a", "unsat"),
        ("verifier (5 s)", "a", "timeout"),
        ("verifier (plain, --fast)", "b", "unknown"),
        ("other", "b", "unsat"),
    }


@pytest.mark.parametrize("timeouts", [(30, 60), (30, 30)])
def test_per_instance_timeouts_form_one_run(write_external_benchmark, save_result, timeouts):
    directory = write_external_benchmark({"a": 0.4, "b": 0.3})
    (directory / "instances.csv").write_text("net.onnx,a.vnnlib,30\nnet.onnx,b.vnnlib,60\n")
    for index, timeout in enumerate(timeouts):
        save_result(directory, index, "unsat", timeout=timeout)
    assert [(row.run, row.timeout) for row in dualvnn.report(directory).rows] == [
        ("verifier", counts) for counts in timeouts
    ]


def test_report_omits_results_of_changed_instance(write_external_benchmark, save_result):
    directory = write_external_benchmark({"a": 0.4, "b": 0.3})
    save_result(directory, 0, "unsat")
    save_result(directory, 1, "unsat")
    report = dualvnn.report(write_external_benchmark({"a": 0.9, "b": 0.3}))
    assert [row.instance for row in report.rows] == ["b"] and report.stale_count == 1
    assert "Omitted 1 result for instances that have since been changed" in read_page_text(report)


@pytest.mark.parametrize(
    ("upper", "witness", "points", "unsat_outcome"),
    [
        (0.9, WITNESS, [10, -150], "unsound"),
        (0.9, TIE_WITNESS, [10, -150], "unsat"),  # VNN-COMP accepts a tie, which dualvnn leaves unconfirmed
        (0.49995, [0.5, 0.50001], [10, 10], "unsat"),  # within VNN-COMP's tolerance, but outside the box
        (0.9, INVALID_WITNESS, [-150, 10], "unsat"),
        (0.9, None, [-150, 10], "unsat"),
    ],
)
def test_disagreement_is_listed_and_scored_by_vnncomp_rules(
    write_external_benchmark, save_result, upper, witness, points, unsat_outcome
):
    directory = write_external_benchmark({"a": upper})
    save_result(directory, 0, "sat", witness, name="attacker")
    save_result(directory, 0, "unsat", name="prover")
    report = dualvnn.report(directory)
    assert [score.points for score in report.scores.values()] == points
    assert [score.percent for score in report.scores.values()] == [
        100 * (expected_points > 0) for expected_points in points
    ]
    assert report.rows[1].outcome == unsat_outcome
    assert report.sound == (unsat_outcome == "unsat" and witness != INVALID_WITNESS)
    assert report.disagreements == [report.rows] and "prover answered <b>unsat</b>" in read_page_text(report)


def test_late_results_score_as_timeouts_and_are_flagged(write_external_benchmark, save_result):
    directory = write_external_benchmark({"a": 0.4, "b": 0.3, "c": 0.2})
    for index, seconds in enumerate((60, 60.01, 121)):
        save_result(directory, index, "unsat", wall_seconds=seconds)
    save_result(directory, 0, "unsat", name="idle")
    save_result(directory, 1, "timeout", name="idle")
    report = dualvnn.report(directory)
    assert [(score.points, score.late, score.percent) for score in report.scores.values()] == [
        (10, 0, 100),
        (10, 2, 100),
    ]
    assert not report.disagreements
    assert [row.flat()["late"] for row in report.runs["verifier"]] == [False, True, True]
    header, _, cells = (line.split() for line in report.summary().splitlines()[:3])
    assert cells[-3] == "2" and header[-3] == "late"
    assert "Late: 2 answers" in read_page_text(report)


def test_late_result_neither_receives_nor_causes_penalty(write_external_benchmark, save_result):
    directory = write_external_benchmark({"a": 0.9})
    save_result(directory, 0, "sat", WITNESS, name="correct", wall_seconds=61)
    save_result(directory, 0, "sat", INVALID_WITNESS, name="incorrect", wall_seconds=61)
    save_result(directory, 0, "unsat", name="prover")
    report = dualvnn.report(directory)
    assert [(row.outcome, row.points) for row in report.rows] == [("sat", 0), ("unsound", 0), ("unsound", 10)]
    assert not report.sound


def test_each_verifier_version_is_a_separate_run(write_external_benchmark, save_result):
    directory = write_external_benchmark({"a": 0.4})
    save_result(directory, 0, "unknown", finished="2026-01-01T00:00:00+00:00")
    save_result(directory, 0, "timeout", settings={"fingerprint": "f" * 64}, finished="2026-02-01T00:00:00+00:00")
    save_result(directory, 0, "unsat", settings={"fingerprint": "a" * 64}, finished="2026-03-01T00:00:00+00:00")
    report = dualvnn.report(directory)
    assert [(row.run, row.outcome) for row in report.rows] == [
        ("verifier (unrecorded version 2026-01-01)", "unknown"),
        ("verifier (version ffffffff 2026-02-01)", "timeout"),
        ("verifier (version aaaaaaaa 2026-03-01)", "unsat"),
    ]
    assert "verifier has results from 3 versions" in report.summary()


def test_witness_from_earlier_attempt_refutes_unsat(write_external_benchmark, save_result):
    directory = write_external_benchmark({"a": 0.9})
    save_result(directory, 0, "sat", WITNESS)
    save_result(directory, 0, "unsat", attempt=2)
    report = dualvnn.report(directory)
    assert [(row.outcome, row.points) for row in report.rows] == [("unsound", -150)]
    assert "Unsound: 1 answer" in report.summary()


def test_missing_or_corrupt_files_omit_only_affected_images(
    build_brightness_benchmark, save_result, caplog, extract_page_images
):
    directory = build_brightness_benchmark().directory
    for index in range(3):
        save_result(directory, index, "sat", [0.4 + index / 10, 0])
    first = dualvnn.report(directory)
    (first.directory.parent / first.rows[0].witness).write_bytes(b"truncated")
    next(directory.glob("source/*p1*.npy")).unlink()
    report = dualvnn.report(directory, export="images-out")
    assert [(row.outcome, row.ssim is None) for row in report.rows] == [("sat", True), ("sat", True), ("sat", False)]
    assert len(extract_page_images(report, "The perturbed image")) == 1 and caplog.text.count("missing or damaged") == 1
    assert report.export.skip_counts == {"no image can be rendered": 2}


def test_report_is_deterministic_and_preserves_unmanaged_files(build_brightness_benchmark, save_result, tmp_path):
    directory = build_brightness_benchmark().directory
    save_result(directory, 0, "sat", [0.4, 0])
    first = shutil.copytree(dualvnn.report(directory).directory, tmp_path / "first")
    output_directory = dualvnn.report(directory).directory
    for name in ("report.html", "report.csv", "report.json"):
        assert (output_directory / name).read_bytes() == (first / name).read_bytes()
        (output_directory / name).write_text("unmanaged")
        with pytest.raises(dualvnn.InputError, match=f"{name} exists, and dualvnn did not write it"):
            dualvnn.report(directory)
        assert (output_directory / name).read_text() == "unmanaged"
        (output_directory / name).unlink()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--results", "typo"], "there is no directory"),
        (["--out", "bench/instances.csv"], "is a file"),
        (["--out", "bench/instances.csv/below"], "cannot write the report"),
        (["--max-lpips", "0.4"], "pip install '.[lpips]'"),
        (["--max-lpips", "nan"], "Give a number of 0 or more"),
        (["--max-lpips", "0.4", "--no-lpips"], "Keep one"),
        (["--export", "images"], "has no manifest"),
    ],
)
def test_report_rejects_invalid_arguments(write_external_benchmark, run_cli, arguments, message):
    status, stdout, stderr = run_cli("report", write_external_benchmark({"a": 0.9}), *arguments)
    assert (status, stdout) == (2, "") and message in stderr
