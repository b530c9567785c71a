"""SIGKILL or a full disk at every file-system mutation of `compile`, `package` and `fit`."""

import errno
import functools
import hashlib
import os

import numpy as np
import PIL.Image
import pytest
import scipy.ndimage

import dualvnn
from dualvnn.submission import pipeline
from fault_injection import inject_faults
from independent_reference import read_directory_contents

USER_FILES = {"notes.txt": b"notes", "onnx/mine.onnx": b"network"}


@pytest.fixture
def working_directory(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def write_user_files(directory):
    for path, content in USER_FILES.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)


def read_index_files(directory):
    paths = (directory / "manifest.json", directory / "instances.csv")
    return [path.read_bytes() if path.exists() else None for path in paths]


def change_spec_under_same_name(benchmark):
    """Simulate a benchmark from another version, whose spec has the same file name and different content."""
    spec, manifest_path = benchmark.instances[0].vnnlib, benchmark.directory / "manifest.json"
    content = (benchmark.directory / spec.path).read_bytes() + b"\n"
    (benchmark.directory / spec.path).write_bytes(content)
    manifest_path.write_text(manifest_path.read_text().replace(spec.sha256, hashlib.sha256(content).hexdigest()))


@pytest.mark.parametrize(
    ("fault", "initial_state"),
    [("SIGKILL", "absent"), ("SIGKILL", "user files"), ("SIGKILL", "benchmark"), ("ENOSPC", "benchmark")],
)
def test_interrupted_compile_leaves_the_old_or_the_new_benchmark(
    small_benchmark, working_directory, fault, initial_state
):
    output_directory, options = working_directory / "out", {"count": 1, "kernel": ["box", "none"]}
    expected_files = read_directory_contents(small_benchmark.compile_benchmark(**options).directory)
    if initial_state == "benchmark":
        change_spec_under_same_name(
            small_benchmark.compile_benchmark(output_directory, count=1, kernel=["box", "motion:0"])
        )
    user_files = {} if initial_state == "absent" else USER_FILES
    if user_files:
        write_user_files(output_directory)
    expected_states = [read_index_files(output_directory), read_index_files(small_benchmark.output_directory)]

    flags = ["--count", 1, "--kernel", "box", "--kernel", "none", "--jobs", 1]
    for snapshot_directory in inject_faults(
        fault, ["compile", *small_benchmark.arguments[:-1], "out", *flags], working_directory
    ):
        assert read_index_files(snapshot_directory / "out") in expected_states, snapshot_directory
        if (snapshot_directory / "out/instances.csv").exists():
            assert dualvnn.check(snapshot_directory / "out").problems == [], snapshot_directory
        elif initial_state == "absent":
            assert not (snapshot_directory / "out").exists()
        small_benchmark.compile_benchmark(snapshot_directory / "out", **options)
        assert read_directory_contents(snapshot_directory / "out") == expected_files | user_files, snapshot_directory
        assert not [path for path in snapshot_directory.rglob("*") if path.is_symlink() or path.name.startswith(".")]


def test_compile_replaces_a_benchmark_without_link_support(small_benchmark, tmp_path, monkeypatch):
    def raise_permission_error(*_arguments, **_keywords):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    expected_files = read_directory_contents(
        small_benchmark.compile_benchmark(tmp_path / "expected", kernel="box").directory
    )
    small_benchmark.compile_benchmark()
    for function_name in ("symlink", "link"):
        monkeypatch.setattr(os, function_name, raise_permission_error)
    assert read_directory_contents(small_benchmark.compile_benchmark(kernel="box").directory) == expected_files


@pytest.mark.parametrize("fault", ["SIGKILL", "ENOSPC"])
@pytest.mark.parametrize("has_earlier_submission", [False, True])
def test_interrupted_package_can_be_rerun_with_other_options(
    small_benchmark, tmp_path, working_directory, monkeypatch, fault, has_earlier_submission
):
    monkeypatch.setattr(pipeline, "build_wheel", functools.cache(pipeline.build_wheel))
    pool, repository = small_benchmark.compile_benchmark(count=2, noise=[0, 0.01]).directory, working_directory / "repo"
    write_user_files(repository)
    if has_earlier_submission:
        dualvnn.package(small_benchmark.compile_benchmark(tmp_path / "earlier").directory, repository)
    manifests_by_count = {
        "COUNT = 1": has_earlier_submission and (tmp_path / "earlier/manifest.json").read_bytes(),
        "COUNT = 2": (pool / "manifest.json").read_bytes(),
    }
    expected_files = read_directory_contents(dualvnn.package(pool, tmp_path / "repo", count=3).directory) | USER_FILES

    for snapshot_directory in inject_faults(fault, ["package", pool, "--out", "repo", "--count", 2], working_directory):
        assert not list(snapshot_directory.rglob(".dualvnn-*"))
        if (script := snapshot_directory / "repo/generate_properties.py").exists():
            (count_line,) = manifests_by_count.keys() & script.read_text().splitlines()
            assert (snapshot_directory / "repo/pool/manifest.json").read_bytes() == manifests_by_count[count_line]
        dualvnn.package(pool, snapshot_directory / "repo", count=3)
        assert read_directory_contents(snapshot_directory / "repo") == expected_files


def test_package_without_unnamed_files_removes_stale_temporary_files(small_benchmark, tmp_path, monkeypatch):
    expected_files = read_directory_contents(
        dualvnn.package(small_benchmark.compile_benchmark().directory, tmp_path / "expected/repo").directory
    )
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    repository = dualvnn.package(small_benchmark.output_directory, tmp_path / "repo", count=2).directory
    (repository / f"pool/.dualvnn-{'0a' * 16}").write_text("partial")
    (repository / ".dualvnn-notes").write_text("mine")
    dualvnn.package(small_benchmark.output_directory, repository)
    assert read_directory_contents(repository) == expected_files | {".dualvnn-notes": b"mine"}


def test_killed_fit_leaves_no_partial_recipe(tmp_path, working_directory):
    clean = np.random.RandomState(0).randint(0, 256, (32, 32)).astype(np.uint8)
    paths = [tmp_path / "clean.png", tmp_path / "degraded.png"]
    for path, pixels in zip(paths, (clean, scipy.ndimage.uniform_filter(clean, 3)), strict=True):
        PIL.Image.fromarray(pixels).save(path)
    expected_recipe = dualvnn.fit(*paths, tmp_path / "expected.toml").recipe.read_bytes()
    for snapshot_directory in inject_faults("SIGKILL", ["fit", *paths, "--out", "fit.toml"], working_directory):
        assert read_directory_contents(snapshot_directory) in ({}, {"fit.toml": expected_recipe})
