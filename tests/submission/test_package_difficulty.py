"""The difficulty that `package` measures, and the README that reports it."""

import numpy as np
import pytest

import dualvnn
from dualvnn.graphs.bulk_inference import estimate_operation_count
from dualvnn.graphs.network import Network, read_network
from independent_reference import read_box, read_directory_contents
from linear_verifier import ExactLinearSolver, compute_worst_case, save_linear_source
from networks import CLASS_COUNT, NetworkBuilder


def read_table_rows(repository):
    """Return the cells of each table row in the README, keyed by the first cell."""
    lines = (line for line in (repository / "README.md").read_text().splitlines() if line.startswith("| "))
    return {name: cells for name, *cells in (line[2:-2].split(" | ") for line in lines)}


@pytest.fixture
def linear_source(tmp_path):
    return save_linear_source(tmp_path / "in", 6)


@pytest.fixture
def exact_solver(monkeypatch):
    solver = ExactLinearSolver()
    monkeypatch.setattr("dualvnn.verification.jobs.solve", solver)
    return solver


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "none", "noise": [0.01, 0.3, 1], "coverage": 0.02},
        {"kernel": "motion:30", "kernel_size": 3, "strength": [0.01, 1], "noise": 0, "also": "contrast:1"},
        {"kernel": "none", "also": "brightness:0.3", "noise": [0.01, 1], "coverage": 0.02},
    ],
)
def test_sampling_agrees_with_exact_verdicts_on_boxes_with_few_corners(linear_source, tmp_path, options):
    pool = dualvnn.compile(out=tmp_path / "pool", **linear_source | options)
    files = [(pool.directory / i.onnx.path, pool.directory / i.vnnlib.path) for i in pool.instances]
    assert all(np.less(*read_box(spec)).sum() <= 6 for _, spec in files)
    sat_count = sum(compute_worst_case(*paths)[0] >= 0 for paths in files)
    assert 0 < sat_count < len(files)
    submission = dualvnn.package(pool.directory, tmp_path / "repo")
    expected_text = f"falsify {sat_count} of the pool's {len(files)} instances"
    assert expected_text in submission.summary() and expected_text in (tmp_path / "repo/README.md").read_text()


@pytest.mark.parametrize(("noise", "expects_warning"), [(0.001, False), (1, True)])
def test_mostly_trivial_pool_causes_warning(linear_source, tmp_path, run_cli, noise, expects_warning):
    dualvnn.compile(out=tmp_path / "pool", strength=0.01, noise=noise, **linear_source)
    exit_status, _, stderr = run_cli("package", tmp_path / "pool", "--out", tmp_path / "repo")
    assert (exit_status, "most of the pool is trivial" in stderr) == (0, expects_warning)


def test_sample_of_large_pool_is_bounded_and_reproducible(linear_source, tmp_path, monkeypatch, caplog):
    pool = dualvnn.compile(out=tmp_path / "pool", strength=[0.01, 0.1, 1], noise=0, **linear_source).directory
    monkeypatch.setattr("dualvnn.submission.difficulty.estimate_operation_count", lambda _: 5.2e8)
    first, second = (dualvnn.package(pool, tmp_path / name / "repo") for name in "ab")
    assert "a seeded sample of 7 of the pool's 18 instances" in first.summary()
    assert read_directory_contents(first.directory) == read_directory_contents(second.directory)

    monkeypatch.setattr("dualvnn.submission.difficulty.estimate_operation_count", lambda _: 4e9)
    assert "was not measured" in dualvnn.package(pool, tmp_path / "repo").summary()
    assert "--sample-size N" in caplog.text
    assert dualvnn.package(pool, tmp_path / "repo", sample_size=2).difficulty.sampled_count == 2
    assert dualvnn.package(pool, tmp_path / "repo", sample_size=99).difficulty.sampled_count == 18


def test_operation_count_includes_every_position_of_a_convolution(tmp_path):
    builder = NetworkBuilder(1, 64, 12, 12)
    builder.add_node("Conv", builder.sample_weights(8, 64, 3, 3)).add_node("Flatten").add_gemm(800, CLASS_COUNT)
    network = Network(read_network(builder.save_model(tmp_path / "net.onnx")), builder.input_shape)
    assert estimate_operation_count(network) == pytest.approx(800 * 64 * 9 + 800 * CLASS_COUNT, rel=0.1)


def test_readme_reports_scaled_magnitudes_proofs_and_results(linear_source, tmp_path, exact_solver, fake_verifier):
    pool, repository, verifier = tmp_path / "pool", tmp_path / "repo", fake_verifier("exact", "unknown")
    options = {"kernel": "motion:30", "kernel_size": 3, "strength": 0.5, "noise": "8/255", "count": 5}
    answers = dualvnn.calibrate(out=pool, verifier=verifier, attack=False, **linear_source | options).answers
    exact_solver.decide_verdict = lambda margin, corner: ("sat", corner) if margin >= 0 else ("timeout", None)
    (validated_results,) = dualvnn.run(pool, verifier).findings.values()
    sat_count = sum(validated.outcome == "sat" for validated in validated_results)

    dualvnn.package(pool, repository)
    text, rows = (repository / "README.md").read_text(), read_table_rows(repository)
    assert "2 of the 5 instances (40%) are above a known counterexample" in text
    assert (rows["0.5 to 0.75"], rows["0.75 to 1"]) == (["0"], ["3"])
    assert "vnncomp-exact proved 2 of the 5 instances" in text
    assert rows["vnncomp-exact"] == ["cpu", "30 s", "5", "0", str(sat_count), "0", str(5 - sat_count)]
    assert not any(expected.name in text for expected in answers.instances)

    other_pool = dualvnn.compile(out=tmp_path / "other", **linear_source).directory
    with pytest.raises(dualvnn.InputError, match="about other instances"):
        dualvnn.package(other_pool, repository, answers=tmp_path / "pool.answers", sample_size=0)
    with pytest.raises(dualvnn.InputError, match="has no results"):
        dualvnn.package(pool, repository, results=tmp_path / "in")


def test_sampling_refutes_wrong_proof(linear_source, tmp_path, exact_solver, fake_verifier, caplog):
    options = {"kernel": "motion:30", "kernel_size": 3, "noise": 0, "count": 2, "open_share": 0, "attack": False}
    dualvnn.calibrate(out=tmp_path / "pool", verifier=fake_verifier("exact", "unknown"), **linear_source | options)
    path = tmp_path / "pool.answers/answers.json"
    path.write_text(path.read_text().replace('"verdict": "sat"', '"verdict": "unsat"'))
    assert dualvnn.package(tmp_path / "pool", tmp_path / "repo").difficulty.proof_counts == {"vnncomp-exact": 1}
    assert "but a random input falsifies it" in caplog.text
