"""Test `report` on a calibrated benchmark with expected results."""

import dualvnn
from dualvnn.reporting import plots
from linear_verifier import ExactLinearSolver, save_linear_source


def test_expected_results_validate_verdicts_and_produce_robustness_curves(
    tmp_path, monkeypatch, fake_verifier, save_result
):
    monkeypatch.setattr("dualvnn.verification.jobs.solve", ExactLinearSolver())
    directory, source = tmp_path / "bench", save_linear_source(tmp_path / "in", 2)
    calibration = dualvnn.calibrate(
        out=directory, verifier=fake_verifier("exact", "unknown"), attack=False, strength=0.5, **source
    )
    for index in range(2):
        save_result(directory, index, "unsat")
    plot_calls, render_plot = [], plots.render_robustness_plot
    monkeypatch.setattr(
        plots, "render_robustness_plot", lambda *arguments: plot_calls.append(arguments) or render_plot(*arguments)
    )

    report = dualvnn.report(directory)
    expected = {"sat": ("unsound", -150), "unsat": ("unsat", 10)}
    assert [(row.outcome, row.points) for row in report.rows] == [
        expected[expected_result.verdict] for expected_result in calibration.answers.instances
    ]
    assert [row.scale for row in report.rows] == [
        expected_result.scale for expected_result in calibration.answers.instances
    ]
    assert not report.by("strength") and 'id="curves"' in report.page.read_text()
    ((axis, strengths, verified_fractions, falsified_fractions),), brackets = plot_calls, calibration.answers.brackets
    assert axis == "strength" and (
        verified_fractions[0],
        verified_fractions[-1],
        falsified_fractions[0],
        falsified_fractions[-1],
    ) == (1, 0, 0, 1)
    assert list(verified_fractions) == [
        sum(strength <= 0.5 * bracket.proved for bracket in brackets) / 2 for strength in strengths
    ]

    calibration.answers_directory.rename(tmp_path / "elsewhere")
    report_without_expected = dualvnn.report(directory)
    assert {row.outcome for row in report_without_expected.rows} == {
        "unsat"
    } and 'id="curves"' not in report_without_expected.page.read_text()
    assert dualvnn.report(directory, answers=tmp_path / "elsewhere").rows == report.rows
