"""`certify` with verifier processes, and the instances that it gives them."""

import re
from dataclasses import replace
from pathlib import Path

import distributed
import numpy as np
import pytest

import dualvnn
from dualvnn.frontend.pins import DATA_DIRECTORY
from dualvnn.graphs.margin_head import append_margin_head
from dualvnn.verifiers import locate
from dualvnn.verifiers.adapters import ADAPTERS
from independent_reference import load_inference_function
from networks import CLASS_COUNT, IMAGE_SHAPE, build_conv_network


def test_margin_head_is_unsafe_wherever_the_label_loses(tmp_path):
    path = build_conv_network().save_model(tmp_path / "net.onnx")
    inputs = np.random.RandomState(0).normal(0, 3, (60, np.prod(IMAGE_SHAPE)))
    logits = np.array([*map(load_inference_function(path), inputs)])
    for label in range(CLASS_COUNT):
        (tmp_path / "head.onnx").write_bytes(append_margin_head([path.read_bytes()], CLASS_COUNT, label, 0.01))
        outputs = np.array([*map(load_inference_function(tmp_path / "head.onnx"), inputs)])
        margins = np.delete(logits, label, axis=1).max(axis=1) - logits[:, label]
        is_clear = (margins >= 0) | (margins < -0.01)
        assert ((outputs[:, 1] >= outputs[:, 0]) == (margins >= 0))[is_clear].all()
    assert len(set(logits.argmax(axis=1))) > 1


@pytest.mark.parametrize("merges_classes", [False, True])
def test_marabou_agrees_with_exact_solver(linear_problem, solver, monkeypatch, merges_classes):
    try:
        verifier = locate("marabou")
    except dualvnn.InputError:
        pytest.skip("marabou is not installed")
    options = {"blur": "motion:length=2,angle=0-30", "noise": 0 if merges_classes else 2 / 255, "count": 4}
    expected = linear_problem.certify(out="exact", **options).rows
    monkeypatch.setattr("dualvnn.certification.jobs.solve", dualvnn.verifiers.solve)
    monkeypatch.setitem(ADAPTERS, "marabou", replace(ADAPTERS["marabou"], splits_each_disjunct=merges_classes))
    actual = linear_problem.certify(verifier=verifier, **options).rows
    assert [row.status for row in actual] == [row.status for row in expected]
    assert {"certified", "falsified"} <= {row.status for row in actual}


def test_verifier_is_killed_when_the_budget_ends(linear_problem, fake_verifier):
    (fake_verifier.block_directory / "tile").touch()
    rows = linear_problem.certify("motion:length=0.1", budget=1, count=1).rows
    assert [row.status for row in rows] == ["unknown"]
    assert fake_verifier.list_started_specs() and not fake_verifier.list_running_pids()


def test_cluster_gives_the_local_results(linear_problem):
    options = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_port": 0, "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    options["worker_dashboard_address"] = "127.0.0.1:0"
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        actual = linear_problem.certify("gaussian:sigma=0.6", count=3, scheduler=cluster.scheduler_address).rows
    expected = linear_problem.certify("gaussian:sigma=0.6", count=3, out="local").rows
    assert [(row.status, row.outcomes) for row in actual] == [(row.status, row.outcomes) for row in expected]
    assert any(row.verifier_call_count for row in actual)


def test_documented_kornia_example_gives_kornias_verdicts():
    kornia, torch = pytest.importorskip("kornia"), pytest.importorskip("torch")
    page = (Path(__file__).parents[2] / "docs" / "certify.md").read_text()
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1].replace("count=10", "count=40"), namespace := {})
    digits, run_demo = (
        np.load(DATA_DIRECTORY / "demo/digits.npz"),
        load_inference_function(DATA_DIRECTORY / "demo/demo.onnx"),
    )
    rows, angles = namespace["result"].rows, namespace["angles"]
    for row in (row for row in rows if row.status != "misclassified"):
        image = torch.tensor(digits["images"][int(row.image.removeprefix("digits-"))] / 255).float()
        blurred = kornia.filters.motion_blur(image.expand(len(angles), 1, -1, -1), 5, angles, torch.zeros_like(angles))
        assert all(run_demo(x).argmax() == row.label for x in blurred.numpy()) == (row.status == "certified")
    assert {"certified", "falsified"} <= {row.status for row in rows}


def test_error_with_tile_settings_falls_back_to_the_usual_ones(linear_problem, solver, monkeypatch):
    expected, strategies = linear_problem.certify("gaussian:sigma=0.6", out="first").rows, []

    def fail_on_tile_settings(verifier, task, *arguments, **keywords):
        strategies.append(task.tile_strategy)
        result = solver(verifier, task, *arguments, **keywords)
        return replace(result, verdict="error") if task.tile_strategy else result

    monkeypatch.setattr("dualvnn.certification.jobs.solve", fail_on_tile_settings)
    result = linear_problem.certify("gaussian:sigma=0.6")
    assert [row.status for row in result.rows] == [row.status for row in expected]
    assert strategies[:2] == ["input split", None] and "Verifier errors" not in result.summary()
