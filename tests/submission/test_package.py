"""Tests of `package`: the submission's files, and the instances that its script generates from the wheel."""

import base64
import csv
import hashlib
import io
import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
import vnnlib

import dualvnn
from dualvnn.benchmark.manifest import read_manifest
from dualvnn.submission.generation import generate_benchmarks
from independent_reference import ASYMMETRIC_KERNEL, read_directory_contents
from linear_verifier import ExactLinearSolver, save_linear_source


def read_instance_hashes(directory):
    return [(i.onnx.sha256, i.vnnlib.sha256) for i in read_manifest(directory).instances]


@pytest.fixture
def pool_directory(small_benchmark):
    return small_benchmark.compile_benchmark(kernel=["none", "motion:0-45"]).directory


def test_script_generates_instances_from_wheel_without_source_files(small_benchmark, tmp_path):
    np.save(tmp_path / "kernel.npy", ASYMMETRIC_KERNEL)
    grids = [
        dualvnn.Grid(kernel=["none", tmp_path / "kernel.npy"], coverage=0.5),
        dualvnn.Grid(kernel="random:0.5", radius=0.01, noise=0, padding="reflect"),
        dualvnn.Grid(kernel="sharpen", family="restricted", also="jpeg:50", clip=True),
    ]
    pool_hashes = read_instance_hashes(
        small_benchmark.compile_benchmark(grid=grids, seed=7, encoding="split").directory
    )
    repo = tmp_path / "repo"
    assert dualvnn.package(small_benchmark.output_directory, repo, count=11).pool_size == 12
    assert [path.parent.name for path in repo.rglob("*.onnx")] == ["source"] and not list(repo.rglob("*.vnnlib"))
    assert not any(str(tmp_path).encode() in content for content in read_directory_contents(repo).values())
    for directory in (small_benchmark.output_directory, small_benchmark.images):
        shutil.rmtree(directory)
    (tmp_path / "kernel.npy").unlink()

    # -S disables the import hook through which an editable install finds the checkout.
    environment = {"PYTHONPATH": ":".join(p for p in sys.path if p.endswith("-packages")), "OMP_NUM_THREADS": "1"}
    script = [sys.executable, "-S", repo / "generate_properties.py", "1"]
    process = subprocess.run(script, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert len(set(read_instance_hashes(repo))) == 11 and set(read_instance_hashes(repo)) < set(pool_hashes)
    assert dualvnn.check(repo).passed and dualvnn.check(repo / "2.0").passed
    assert [onnx for onnx, _ in read_instance_hashes(repo)] == [onnx for onnx, _ in read_instance_hashes(repo / "2.0")]
    assert vnnlib.parse_query_file(str(next((repo / "2.0/vnnlib").iterdir()))).networks

    first_contents, first_hashes = read_directory_contents(repo), set(read_instance_hashes(repo))
    generate_benchmarks(repo, 2, 11)
    assert set(read_instance_hashes(repo)) != first_hashes
    generate_benchmarks(repo, 1, 11)
    assert read_directory_contents(repo) == first_contents


def test_expected_results_are_excluded_and_match_both_vnnlib_versions(tmp_path, monkeypatch):
    monkeypatch.setattr("dualvnn.verification.jobs.solve", ExactLinearSolver())
    (tmp_path / "run_instance.sh").write_text("exit 1")
    source, repo = save_linear_source(tmp_path / "in", 3), tmp_path / "repo"
    calibration = dualvnn.calibrate(out=tmp_path / "pool", verifier=f"vnncomp={tmp_path}", attack=False, **source)
    dualvnn.package(tmp_path / "pool", repo, count=2)
    assert not set(read_directory_contents(repo).values()) & set(
        read_directory_contents(calibration.answers_directory).values()
    )
    version_1_hashes, version_2_hashes = (
        read_instance_hashes(benchmark.directory) for benchmark in generate_benchmarks(repo, 5, 2)
    )
    assert [calibration.answers.find_by_hashes(pair).name for pair in version_1_hashes] == [
        calibration.answers.find_by_hashes(pair).name for pair in version_2_hashes
    ]


def test_wheel_record_is_valid_and_script_declares_python_version(pool_directory, tmp_path, monkeypatch):
    repo = dualvnn.package(pool_directory, tmp_path / "repo").directory
    with zipfile.ZipFile(next(repo.glob("*.whl"))) as wheel:
        (record,) = (name for name in wheel.namelist() if name.endswith(".dist-info/RECORD"))
        recorded_hashes = {path: sha256 for path, sha256, _ in csv.reader(io.StringIO(wheel.read(record).decode()))}
        assert (
            recorded_hashes.keys() == set(wheel.namelist())
            and "dualvnn/templates/submission_script.j2" in recorded_hashes
        )
        for path in recorded_hashes.keys() - {record}:
            assert (
                base64.urlsafe_b64decode(recorded_hashes[path][7:] + "=") == hashlib.sha256(wheel.read(path)).digest()
            )

    script = repo / "generate_properties.py"
    script_metadata = tomllib.loads(script.read_text().split("# ///")[1].removeprefix(" script").replace("\n#", "\n"))
    python = "{}.{}".format(*sys.version_info)
    assert (
        script_metadata["requires-python"] == f"=={python}.*"
        and f"numpy=={np.__version__}" in script_metadata["dependencies"]
    )

    called_argv, main = [], runpy.run_path(str(script))["main"]
    with monkeypatch.context() as old_python, pytest.raises(SystemExit) as exit_info:
        old_python.setattr(sys, "argv", [str(script), "3"])
        old_python.setattr(sys, "version_info", (3, 8, 0))
        old_python.setattr(shutil, "which", lambda name: name)
        old_python.setattr(subprocess, "call", lambda argv: called_argv.extend(argv) or 7)
        main()
    assert exit_info.value.code == 7 and called_argv[-7:] == [
        "uv",
        "run",
        "--python",
        python,
        "--script",
        str(script),
        "3",
    ]


def test_script_reports_missing_dependencies_and_wheel(pool_directory, tmp_path):
    repo = dualvnn.package(pool_directory, tmp_path / "repo").directory

    def run_failing_script(*flags):
        argv = [sys.executable, *flags, repo / "generate_properties.py", "1"]
        process = subprocess.run(argv, capture_output=True, text=True)
        assert process.returncode == 2 and "Traceback" not in process.stderr
        return process.stderr

    assert "pip install -r requirements.txt" in run_failing_script("-I", "-S")
    next(repo.glob("*.whl")).unlink()
    assert ".whl is missing" in run_failing_script()  # though another dualvnn is installed


def test_gitignore_excludes_only_generated_files_and_results(pool_directory, tmp_path):
    repo = dualvnn.package(pool_directory, tmp_path / "repo").directory
    submission_paths = {str(path.relative_to(repo)) for path in repo.rglob("*") if path.is_file()}
    generate_benchmarks(repo, 1, 2)
    for name in ("generated/repo/results.csv", "2.0.answers/answers.json"):
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_text("sat")
    subprocess.run(["git", "init", "--quiet"], cwd=repo, check=True)
    git_command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    assert set(subprocess.check_output(git_command, cwd=repo, text=True).split()) == submission_paths


def test_instance_count_is_limited_to_six_hours_of_timeouts(small_benchmark, tmp_path, run_cli):
    small_benchmark.compile_benchmark(noise=[0, 0.01, 0.02], timeout=7000)
    exit_status, stdout, _ = run_cli("package", small_benchmark.output_directory, "--out", tmp_path / "repo")
    assert exit_status == 0 and "selects 3 of its 9 instances" in stdout
    exit_status, _, stderr = run_cli(
        "package", small_benchmark.output_directory, "--out", tmp_path / "repo", "--count", 4
    )
    assert exit_status == 2 and "Use 1 to 3" in stderr


def test_rerun_replaces_only_managed_files(small_benchmark, pool_directory, tmp_path):
    repo = dualvnn.package(pool_directory, tmp_path / "repo").directory
    for name in ("README.md", "LICENSE"):
        (repo / name).write_text("mine")
    dualvnn.package(small_benchmark.compile_benchmark(count=2).directory, repo)
    assert (repo / "README.md").read_text() == (repo / "LICENSE").read_text() == "mine"
    assert len(list(repo.glob("pool/source/*.npy"))) == 2

    (repo / "requirements.txt").write_text("mine")
    before = read_directory_contents(repo)
    with pytest.raises(dualvnn.InputError, match=r"requirements\.txt already exists"):
        dualvnn.package(small_benchmark.compile_benchmark().directory, repo)
    assert read_directory_contents(repo) == before


def test_package_rejects_invalid_input(small_benchmark, pool_directory, tmp_path):
    repo = tmp_path / "repo"
    (tmp_path / "mine/secret").mkdir(parents=True)
    (tmp_path / "mine/secret/answers.json").write_text("{}")
    for directory, output_directory, count, expected_message in [
        (small_benchmark.images, repo, None, "has no manifest"),
        (pool_directory, tmp_path, None, "must stay private"),
        (pool_directory, tmp_path / "mine", None, "secret/answers.json, and expected results must stay private"),
        (pool_directory, repo, 6, "must be less than"),
        (pool_directory, small_benchmark.network, None, "cannot write"),
    ]:
        with pytest.raises(dualvnn.InputError, match=expected_message):
            dualvnn.package(directory, output_directory, count=count)
    next(pool_directory.glob("source/*.npy")).write_bytes(b"other")
    with pytest.raises(dualvnn.InputError, match="has changed"):
        dualvnn.package(pool_directory, repo)
    assert not repo.exists()


def test_readme_escapes_markdown_in_network_names(small_benchmark, tmp_path):
    network = small_benchmark.network.rename(tmp_path / "<b>|net.onnx")
    dualvnn.compile(network, small_benchmark.output_directory, images=small_benchmark.images, normalise="none")
    dualvnn.package(small_benchmark.output_directory, tmp_path / "repo")
    assert r"| \<b\>\|net |" in (tmp_path / "repo/README.md").read_text()


def test_versions_share_onnx_files_that_survive_recursive_copy(pool_directory, tmp_path):
    repo = dualvnn.package(pool_directory, tmp_path / "repo", sample_size=0).directory
    for seed in (1, 2, 2):
        generate_benchmarks(repo, seed, 3)
        paths = [path for path in repo.rglob("*.onnx") if not path.is_relative_to(repo / "pool")]
        assert len({path.stat().st_ino for path in paths}) == len({path.read_bytes() for path in paths}) < len(paths)
        subprocess.run(["cp", "-r", repo / "2.0/onnx", tmp_path / "exported"], check=True)
        assert read_directory_contents(tmp_path / "exported") == read_directory_contents(repo / "onnx")
        shutil.rmtree(repo / "2.0/onnx")
        (tmp_path / "exported").rename(repo / "2.0/onnx")  # the next run finds copies, as an older script left them


def test_script_writes_copies_without_hard_links(pool_directory, tmp_path, monkeypatch):
    repo = dualvnn.package(pool_directory, tmp_path / "repo", sample_size=0).directory
    monkeypatch.setattr("os.link", Mock(side_effect=PermissionError))
    assert all(dualvnn.check(benchmark.directory).passed for benchmark in generate_benchmarks(repo, 1, 2))


def test_built_in_pool_equals_compiled_benchmark(tmp_path, run_cli):
    repo = tmp_path / "repo"
    assert run_cli("package", "demo", "--out", repo, "--image-count", 2, "--timeout", 7, "--sample-size", 0)[0] == 0
    assert read_manifest(repo / "pool") == dualvnn.compile("demo", tmp_path / "demo", count=2, timeout=7).manifest
    benchmark = generate_benchmarks(repo, 1, 3)[0]
    assert set(read_instance_hashes(repo)) < set(read_instance_hashes(tmp_path / "demo"))
    assert dualvnn.check(benchmark.directory).passed

    # A directory takes precedence over the built-in of the same name.
    exit_status, _, stderr = run_cli("package", "demo", "--out", repo, "--image-count", 2)
    assert exit_status == 2 and "--image-count applies only to a built-in" in stderr


def test_built_in_pool_has_every_image_and_reports_its_placement(tmp_path, monkeypatch):
    save_linear_source(tmp_path / "recipes", 9)
    recipe = {"source": "net.onnx", "images": "source_images", "normalise": "none", "scales": "scales.csv"}
    recipe |= {"count": 2, "timeout": 3000, "noise": [0, 0.01]}
    (tmp_path / "recipes/demo.toml").write_text("".join(f"{key} = {value!r}\n" for key, value in recipe.items()))
    (tmp_path / "recipes/scales.csv").write_text("network,image,key,universal,dual\nnet,any,key,0.5,0.25\n")
    monkeypatch.setattr("dualvnn.frontend.recipes.DATA_DIRECTORY", tmp_path)
    monkeypatch.setattr("dualvnn.compilation.boundary.compute_table_key", lambda jobs: "key")

    repo = tmp_path / "repo"
    assert "selects 4 of its 18 instances, with 12,000 s" in dualvnn.package("demo", repo, sample_size=0).summary()
    scales = {(i.scale, i.falsification_scale) for i in read_manifest(repo / "pool").instances}
    sat_count = sum(scale >= falsification_scale for scale, falsification_scale in scales)
    assert sat_count and f"{sat_count} of the 18 instances" in (repo / "README.md").read_text()
    assert {(i.scale, i.falsification_scale) for i in generate_benchmarks(repo, 1, 4)[0].instances} < scales


def test_package_warns_if_a_network_is_now_compiled_differently(tmp_path, monkeypatch, caplog):
    dualvnn.compile("demo", tmp_path / "pool", count=2, kernel="none")
    dualvnn.package(tmp_path / "pool", tmp_path / "first", sample_size=0)
    assert "differently" not in caplog.text
    digest_parts = property(lambda _: ("new pass",), lambda *_: None)
    monkeypatch.setattr("dualvnn.graphs.prepared_network.PreparedNetwork.digest_parts", digest_parts, raising=False)
    dualvnn.package(tmp_path / "pool", tmp_path / "second", sample_size=0)
    assert "compiles demo differently" in caplog.text
