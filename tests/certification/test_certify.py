"""`certify` against a linear network, whose worst case under noise is known exactly for each kernel."""

import shutil
from itertools import product

import numpy as np
import onnx
import PIL.Image
import pytest
import scipy.stats

import dualvnn
from dualvnn.certification import counterexample_search
from dualvnn.certification.results import Proportion
from independent_reference import ASYMMETRIC_KERNEL, make_identity_kernel


def load_counterexample_pixels(problem, path):
    if path.suffix == ".npy":
        return problem.to_pixels(np.load(path))
    return np.asarray(PIL.Image.open(path)).transpose(2, 0, 1) / 255


@pytest.mark.parametrize(
    ("blur", "max_amount", "noise", "padding", "attack"),
    [
        ("motion:length=2", 2, 0, "edge", False),
        ("motion:length=2", 2, 2 / 255, "zero", False),
        ("motion:length=2", 2, 2 / 255, "reflect", True),
        ("gaussian:sigma=0.6", 0.6, 0, "reflect", False),
        ("defocus:radius=1", 1, 1 / 255, "edge", False),
    ],
)
def test_rows_agree_with_dense_scan(linear_problem, solver, blur, max_amount, noise, padding, attack):
    if attack:
        pytest.importorskip("onnx2pytorch")
    problem, kind = linear_problem, blur.partition(":")[0]
    result = problem.certify(blur, noise=noise, padding=padding, attack=attack)
    rows = problem.read_rows()
    assert rows[0]["status"] == "misclassified" and not rows[0]["certified_up_to"]
    assert {row["status"] for row in rows[1:]} == {"certified", "falsified"}
    for index, row in enumerate(rows[1:], 1):
        assert (row["model"], row["blur"], float(row["noise"])) == ("net", blur, noise)
        assert (
            (row["status"] == "certified") == (row["certified_up_to"] == str(max_amount)) != bool(row["falsified_at"])
        )
        for amount, angle in product(np.linspace(0, max_amount, 17), range(0, 180, 9 if kind == "motion" else 180)):
            if row["certified_up_to"] and amount <= float(row["certified_up_to"]):
                blurred = problem.blur_image(index, problem.make_kernel(kind, amount, angle, 5), padding)
                assert problem.compute_margin(index, blurred, noise) < 0
        if row["status"] == "falsified":
            kernel = problem.make_kernel(kind, float(row["falsified_at"]), float(row["angle"] or 0), 5)
            blurred = problem.blur_image(index, kernel, padding)
            saved = load_counterexample_pixels(problem, result.directory / row["counterexample"])
            assert problem.compute_margin(index, saved) > 0
            assert abs(saved - blurred).max() <= (noise or 0.5 / 255) + 1e-6
            assert noise or problem.compute_margin(index, blurred) > 0
            assert float(row["falsified_at"]) - float(row["certified_up_to"] or 0) <= max_amount / 4


def test_verifier_path_finds_counterexamples_that_the_scan_missed(linear_problem, solver, monkeypatch):
    expected = [row.status for row in linear_problem.certify(out="first").rows]
    monkeypatch.setattr(counterexample_search, "scan_blur", lambda *_: None)
    assert [row.status for row in linear_problem.certify().rows] == expected


def test_spurious_witness_is_never_a_counterexample(linear_problem, solver):
    expected = [row.status for row in linear_problem.certify(out="first", noise=1e-4).rows]
    solver.decide_verdict = lambda margin, corner: ("sat", 1000 * corner)
    statuses = [row.status for row in linear_problem.certify(noise=1e-4, budget=0.15).rows]
    assert statuses == [status.replace("certified", "unknown") for status in expected]


def test_counterexample_in_proved_tile_is_reported_as_unsound(linear_problem, solver, tmp_path):
    pytest.importorskip("onnx2pytorch")
    solver.decide_verdict = lambda *_: ("unsat", None)
    linear_problem.certify(noise=30 / 255)
    with pytest.raises(dualvnn.UnsoundError, match="is a counterexample"):
        linear_problem.certify(noise=30 / 255, attack=True)
    assert not list(tmp_path.rglob("certification.*"))
    with pytest.raises(dualvnn.UnsoundError, match="in an earlier run"):
        linear_problem.certify(noise=30 / 255)


def test_spent_budget_gives_unknown_and_larger_budget_resumes(linear_problem, solver):
    expected = [row.status for row in linear_problem.certify(out="first").rows]
    uninterrupted_call_count, solver.call_count = solver.call_count, 0

    result = linear_problem.certify(budget=0)
    assert [row.status for row in result.rows] == [status.replace("certified", "unknown") for status in expected]
    assert solver.call_count == 0 and "larger --budget" in result.summary()

    def interrupt_third_call(margin, corner):
        if solver.call_count == 3:
            raise KeyboardInterrupt
        return ("sat", corner) if margin >= 0 else ("unsat", None)

    solver.decide_verdict = interrupt_third_call
    with pytest.raises(KeyboardInterrupt):
        linear_problem.certify()
    assert [row.status for row in linear_problem.certify().rows] == expected
    assert solver.call_count == uninterrupted_call_count + 1
    linear_problem.certify(budget=1000)
    assert solver.call_count == uninterrupted_call_count + 1


def test_timeouts_give_unknown(linear_problem, solver):
    solver.decide_verdict, solver.delay = lambda *_: ("timeout", None), 0.05
    rows = linear_problem.certify("motion:length=0.1", budget=0.2, count=3).rows
    assert {row.status for row in rows} - {"misclassified"} == {"unknown"}
    assert {row["certified_up_to"] for row in linear_problem.read_rows() if row["status"] == "unknown"} == {"0"}


def test_changed_question_does_not_reuse_proofs(linear_problem, solver, fake_verifier):
    np.save("kernels.npy", [make_identity_kernel((3, 3))])
    options = {"blur": "kernels.npy", "noise": 1e-5, "count": 2}
    linear_problem.certify(**options)
    for change in (
        {"padding": "zero"},
        {"noise": 2e-5},
        {"std": 0.26},
        {"verifier": fake_verifier("other", "unsat")},
        {},
    ):
        if not change:
            np.save("kernels.npy", [0.999 * make_identity_kernel((3, 3))])
        solver.call_count = 0
        linear_problem.certify(**options | change)
        assert solver.call_count > 0, change


def test_failing_verifier_is_an_error_and_is_retried(linear_problem, solver):
    decide_verdict, solver.decide_verdict = solver.decide_verdict, lambda *_: ("error", None)
    with pytest.raises(dualvnn.InputError, match=r"failed on every tile.*it broke.*Log: "):
        linear_problem.certify()
    solver.decide_verdict = decide_verdict
    assert "unknown" not in {row.status for row in linear_problem.certify().rows}


@pytest.mark.parametrize("noise", [0, 1 / 255])
def test_kernel_file_is_decided_kernel_by_kernel(linear_problem, solver, noise):
    problem, identity = linear_problem, make_identity_kernel(ASYMMETRIC_KERNEL.shape)
    kernels = [identity + t * (ASYMMETRIC_KERNEL - identity) for t in (0.1, 0, 0.3, 0.2, 0.6, 0.5)]
    np.save("kernels.npy", kernels)
    problem.certify("kernels.npy", noise=noise)
    assert (solver.call_count > 0) == bool(noise)
    assert {row["status"] for row in problem.read_rows()[1:]} == {"certified", "falsified"}
    for index, row in enumerate(problem.read_rows()[1:], 1):
        margins = [problem.compute_margin(index, problem.blur_image(index, kernel), noise) for kernel in kernels]
        first_failure = next((number for number, margin in enumerate(margins) if margin > 0), None)
        assert row["falsified_at"] == ("" if first_failure is None else str(first_failure))
        assert row["certified_up_to"] == {None: "5", 0: ""}.get(first_failure, str((first_failure or 0) - 1))


def test_union_has_one_value_for_each_blur(linear_problem, solver):
    blurs = ["motion:length=2,angle=30", "gaussian:sigma=0.6"]
    linear_problem.certify([*blurs, "+".join(blurs)], jobs=2)
    rows = linear_problem.read_rows()[3:]
    assert len(rows) == 21
    for *parts, union in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
        assert (union["status"] == "certified") == all(part["status"] == "certified" for part in parts)
        assert (union["falsified_at"] or ";") == ";".join(part["falsified_at"] for part in parts)
        assert union["angle"] in ("", "30;")


def test_models_share_a_sample_and_low_accuracy_is_reported(linear_problem, solver, write_linear_network, tmp_path):
    (tmp_path / "v2").mkdir()
    write_linear_network("v2/net.onnx", [1, 3, 6, 7], np.zeros((5, 126)), np.zeros(5))  # every score ties
    result = linear_problem.certify("motion:length=0", sources=["net.onnx", "v2/net.onnx"], count=5)
    first, second = result.comparisons[0].accuracies
    assert (first.model, second.model) == ("net", "v2/net")
    assert [row.image for row in first.rows] == [row.image for row in second.rows] and len(first.rows) == 5
    assert first.certified == first.clean and second.clean == (0, 5) and solver.call_count == 0
    assert "v2/net misclassifies 5 of 5 clean images" in result.summary()


def test_single_unlabelled_image(linear_problem, solver):
    PIL.Image.fromarray(linear_problem.pixel_values[0].transpose(1, 2, 0)).save("cat.png")
    result = linear_problem.certify("gaussian:sigma=0.2", images="cat.png")
    assert [row.status for row in result.rows] == ["certified"]
    assert "the model's own prediction" in result.summary()


def test_command_reports_rounding_and_threshold(linear_problem, solver, run_cli):
    arguments = ["certify", *linear_problem.arguments, "--blur", "motion:length=0.01", "--no-attack"]
    arguments += ["--noise", "0", "--noise", "0.5/255"]
    status, stdout, _ = run_cli(*arguments, "--min-certified", "0.875")
    assert status == 0 and "87.5% (47-100%)" in stdout and "PASSED" in stdout
    assert "no noise, so the claim is about unrounded images" in stdout.splitlines()[0]
    assert "noise 0.5/255, which covers rounding to 8 bits" in stdout
    status, stdout, _ = run_cli(*arguments, "--min-certified", "0.88")
    assert status == 1 and "FAILED: net is certified on 7 of 8 images" in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a blur"),
        (["--blur", "motion:length=-2"], "negative length"),
        (["--blur", "motion:length=7"], "9x9 kernel, which is larger than the 6x7 image"),
        (["--blur", "motion:length=1", "--noise", "2"], "write 2/255"),
        (["--blur", "motion:length=1", "--budget", "nan"], "cannot use --budget nan"),
        (["--blur", "motion:length=1", "--min-certified", "80"], "such as 0.8"),
    ],
)
def test_bad_input_exits_with_2(linear_problem, run_cli, arguments, message):
    status, stdout, stderr = run_cli("certify", *linear_problem.arguments, *arguments)
    assert (status, stdout) == (2, "") and message in stderr


def test_compile_options_and_unmanaged_files_are_rejected(linear_problem, tmp_path):
    with pytest.raises(dualvnn.InputError, match="does not take 'strength'"):
        linear_problem.certify(strength=0.5)
    (tmp_path / "certification.csv").write_text("my own table")
    with pytest.raises(dualvnn.InputError, match="dualvnn did not write it"):
        linear_problem.certify(out=tmp_path)
    assert (tmp_path / "certification.csv").read_text() == "my own table"


def test_deleted_counterexamples_and_damaged_state_are_recomputed(linear_problem, solver):
    result = linear_problem.certify()
    expected = [(row.status, row.outcomes) for row in result.rows]
    shutil.rmtree(result.directory / "counterexamples")
    next(result.directory.glob(".dualvnn-certify/*.json")).write_text('{"format": 1, "open_')
    assert [(row.status, row.outcomes) for row in linear_problem.certify().rows] == expected
    assert all((result.directory / row["counterexample"]).exists() for row in linear_problem.read_rows())


@pytest.mark.parametrize(("image_count", "total"), [(0, 7), (34, 50), (9, 9)])
def test_interval_is_clopper_pearson(image_count, total):
    expected = scipy.stats.binomtest(image_count, total).proportion_ci(0.95, "exact")
    assert Proportion(image_count, total).compute_interval() == pytest.approx(expected)


def test_output_option_selects_the_scores(linear_problem, solver):
    model = onnx.load(linear_problem.network)
    negated_output = onnx.helper.make_tensor_value_info("negated", onnx.TensorProto.FLOAT, [1, 5])
    model.graph.node.append(onnx.helper.make_node("Neg", ["Y"], ["negated"]))
    model.graph.output.insert(0, negated_output)
    onnx.save(model, "two.onnx")
    expected = [row.status for row in linear_problem.certify("gaussian:sigma=0.6", out="first").rows]
    for output, statuses in (("negated", ["misclassified"] * 7), ("Y", expected[1:])):
        rows = linear_problem.certify("gaussian:sigma=0.6", "two.onnx", output=output).rows
        assert [row.status for row in rows[1:]] == statuses
