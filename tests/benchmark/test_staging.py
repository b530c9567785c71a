"""Benchmark output is deterministic and atomic, and never overwrites a file that dualvnn did not write."""

import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import dualvnn
from dualvnn import InputError
from dualvnn.benchmark.staging import open_staging_area
from dualvnn.compilation import emission
from independent_reference import ASYMMETRIC_KERNEL, read_directory_contents, read_instance_paths
from networks import save_image, save_source_benchmark

RANDOMISED_OPTIONS = {"kernel": ["random:0.5", "motion:0-45", "none"], "noise": [0, 0.01], "coverage": 0.5}


def read_instance_files(directory):
    return {name: content for name, content in read_directory_contents(directory).items() if "/" in name}


def test_output_is_independent_of_job_count(small_benchmark, tmp_path):
    serial, parallel, other_seed = (
        read_directory_contents(
            small_benchmark.compile_benchmark(
                tmp_path / f"{jobs}-{seed}", jobs=jobs, seed=seed, **RANDOMISED_OPTIONS
            ).directory
        )
        for jobs, seed in [(1, 0), (4, 0), (4, 1)]
    )
    assert serial == parallel and serial["instances.csv"] != other_seed["instances.csv"]


def test_output_is_independent_of_process_and_working_directory(small_benchmark, tmp_path):
    np.save(tmp_path / "k.npy", ASYMMETRIC_KERNEL)
    small_benchmark.compile_benchmark(kernel=[tmp_path / "k.npy", "random:0.5"], coverage=0.5, count=2)
    other_directory = tmp_path / "some where" / "else"
    shutil.copytree(small_benchmark.images, other_directory / small_benchmark.images.name)
    shutil.copy(tmp_path / "k.npy", other_directory)
    (other_directory / "net.onnx").symlink_to(shutil.copy(small_benchmark.network, tmp_path / "blob-1f3a"))
    flags = "--normalise none --kernel k.npy --kernel random:0.5 --coverage 0.5 --count 2 --out b"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "dualvnn",
            "compile",
            "net.onnx",
            "--images",
            small_benchmark.images.name,
            *flags.split(),
        ],
        cwd=other_directory,
        env=os.environ | {"PYTHONHASHSEED": "7"},
        check=True,
        timeout=120,
    )
    assert read_directory_contents(other_directory / "b") == read_directory_contents(small_benchmark.output_directory)


def test_larger_grid_or_count_preserves_existing_instances(small_benchmark, tmp_path):
    small = small_benchmark.compile_benchmark(count=1, **RANDOMISED_OPTIONS)
    larger = {"kernel": ["box", *RANDOMISED_OPTIONS["kernel"]], "noise": [0.5, 0.01, 0], "coverage": [0.2, 0.5]}
    large = small_benchmark.compile_benchmark(tmp_path / "large", count=3, **larger)
    assert read_instance_files(small.directory).items() < read_instance_files(large.directory).items()
    assert set(small.instances) < set(large.instances)


def test_rows_are_ordered_by_image_then_config(small_benchmark):
    small_benchmark.compile_benchmark(kernel=["none", "box"], noise=0.5, count=3, seed=3, timeout=45)
    lines = (small_benchmark.output_directory / "instances.csv").read_bytes().decode().split("\n")
    assert lines.pop() == "" and all(line.endswith(".vnnlib,45") for line in lines)
    assert [spec.name.rpartition("_")[0] for _, spec in read_instance_paths(small_benchmark.output_directory)] == [
        f"net_p{index}_{config}" for index in range(3) for config in ("noise_n0.5", "dual_box_k5_t1_n0.5")
    ]


def test_strength_noise_and_coverage_reuse_one_graph(small_benchmark):
    small_benchmark.compile_benchmark(
        kernel=["none", "box"], strength=[0.1, 0.1000001], noise=[0.01, 0.02], coverage=[0.5, 1]
    )
    graphs, specs = map(set, zip(*read_instance_paths(small_benchmark.output_directory), strict=True))
    assert len(specs) == 3 * (4 + 8) and len(graphs) == 3 + 1
    assert graphs == set((small_benchmark.output_directory / "onnx").iterdir())
    assert dualvnn.check(small_benchmark.output_directory).problems == []


def test_equivalent_configs_are_deduplicated(small_benchmark, tmp_path):
    for directory, kernels in (
        ("a", (ASYMMETRIC_KERNEL, ASYMMETRIC_KERNEL[::-1])),
        ("b", (ASYMMETRIC_KERNEL[::-1], ASYMMETRIC_KERNEL)),
    ):
        (tmp_path / directory).mkdir()
        for name, kernel in zip("xy", kernels, strict=True):
            np.save(tmp_path / directory / name, kernel)
    sets = [f"{tmp_path / directory}/x.npy+{tmp_path / directory}/y.npy" for directory in "ab"]
    assert len(small_benchmark.compile_benchmark(kernel=sets, count=1).instances) == 1
    assert dualvnn.check(small_benchmark.output_directory).problems == []


def test_recompile_deletes_stale_files_and_preserves_unmanaged_files(small_benchmark, tmp_path):
    small_benchmark.compile_benchmark(**RANDOMISED_OPTIONS)
    unmanaged_files = {"notes.txt": b"a", "onnx/mine.onnx": b"b", "vnnlib/mine.vnnlib": b"c", "source/mine.npy": b"d"}
    for name, content in unmanaged_files.items():
        (small_benchmark.output_directory / name).write_bytes(content)
    small_benchmark.compile_benchmark(kernel="box", count=1)
    assert (
        read_directory_contents(small_benchmark.output_directory)
        == read_directory_contents(
            small_benchmark.compile_benchmark(tmp_path / "fresh", kernel="box", count=1).directory
        )
        | unmanaged_files
    )
    assert not list(tmp_path.rglob(".*"))


def test_compile_does_not_overwrite_unmanaged_file(small_benchmark, tmp_path):
    name = small_benchmark.compile_benchmark(tmp_path / "first").instances[0].vnnlib.path
    (small_benchmark.output_directory / "vnnlib").mkdir(parents=True)
    (small_benchmark.output_directory / name).write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        small_benchmark.compile_benchmark()
    assert read_directory_contents(small_benchmark.output_directory) == {name: b"mine"}


@pytest.mark.parametrize("name", ["instances.csv", "acasxu_instances.csv", "instances.csv.gz", "manifest.json"])
def test_compile_rejects_directory_with_external_benchmark(small_benchmark, name):
    small_benchmark.output_directory.mkdir()
    (small_benchmark.output_directory / name).write_text("{}")
    with pytest.raises(InputError, match=r"dualvnn did not write|not written by dualvnn"):
        small_benchmark.compile_benchmark()
    assert [path.name for path in small_benchmark.output_directory.iterdir()] == [name]


def test_compile_rejects_source_as_output_directory(tmp_path):
    source = save_source_benchmark(tmp_path / "source", 1)
    for source_path in (source, source / "instances.csv"):
        with pytest.raises(InputError, match="is the source itself"):
            dualvnn.compile(source_path, source)


def test_compile_rejects_file_as_output_directory(small_benchmark):
    with pytest.raises(InputError, match="is a file"):
        small_benchmark.compile_benchmark(small_benchmark.images / "p0.png")
    with pytest.raises(InputError, match="cannot write the benchmark"):
        small_benchmark.compile_benchmark(small_benchmark.network / "inside")


def test_concurrent_compile_into_same_directory_is_rejected(small_benchmark):
    with open_staging_area(small_benchmark.output_directory), pytest.raises(InputError, match="another compile"):
        small_benchmark.compile_benchmark()


SIGNAL_DURING_COMPILE_SCRIPT = """
import itertools, os, sys
from dualvnn.cli.main import main
from dualvnn.compilation import emission

number, calls, render = int(sys.argv.pop()), itertools.count(), emission.render_spec

def signal_and_render(*arguments):
    if next(calls) == 1:
        os.kill(os.getpid(), number)
    return render(*arguments)

emission.render_spec = signal_and_render
main()
"""


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda signal_number: signal_number.name
)
def test_signal_leaves_previous_benchmark_intact(small_benchmark, signal_number):
    original_contents = read_directory_contents(small_benchmark.compile_benchmark(kernel="box").directory)
    process = subprocess.run(
        [
            sys.executable,
            "-c",
            SIGNAL_DURING_COMPILE_SCRIPT,
            "compile",
            *small_benchmark.arguments,
            "--jobs",
            "1",
            str(int(signal_number)),
        ],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (
        process.returncode == (-signal_number if signal_number == signal.SIGKILL else 130)
        and "Traceback" not in process.stderr
    )
    remaining_contents = read_directory_contents(small_benchmark.output_directory)
    assert {
        name: content for name, content in remaining_contents.items() if not name.startswith(".")
    } == original_contents
    assert (remaining_contents == original_contents) == (signal_number != signal.SIGKILL)
    assert read_directory_contents(small_benchmark.compile_benchmark(kernel="box").directory) == original_contents


@pytest.mark.parametrize("move_count", [1, 4])
def test_next_compile_recovers_from_failed_commit(small_benchmark, monkeypatch, move_count):
    original_contents = read_directory_contents(small_benchmark.compile_benchmark(kernel="box").directory)
    replace, completed_moves = type(small_benchmark.output_directory).replace, []

    def replace_or_fail(path, target):
        if len(completed_moves) == move_count:
            raise OSError(5, "Input/output error")
        completed_moves.append(replace(path, target))

    with monkeypatch.context() as patch, pytest.raises(InputError, match="Input/output error"):
        patch.setattr(type(small_benchmark.output_directory), "replace", replace_or_fail)
        small_benchmark.compile_benchmark(kernel="motion:0")
    assert dualvnn.check(small_benchmark.output_directory).problems == []
    assert read_directory_contents(small_benchmark.compile_benchmark(kernel="box").directory) == original_contents


def test_full_disk_leaves_no_partial_output(small_benchmark, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(emission, "render_spec", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        small_benchmark.compile_benchmark()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(["net.onnx", small_benchmark.images.name])


def test_compile_rejects_insufficient_disk_space(small_benchmark, monkeypatch):
    original_contents = read_directory_contents(small_benchmark.compile_benchmark().directory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000_000))
    assert read_directory_contents(small_benchmark.compile_benchmark().directory) == original_contents
    with pytest.raises(InputError, match=r"needs about \d+ MB.* has 20 MB free"):
        small_benchmark.compile_benchmark(strength=np.linspace(0.1, 1, 300))
    assert read_directory_contents(small_benchmark.output_directory) == original_contents


@pytest.mark.parametrize("name", ["../keep.txt", "onnx/../../keep.txt", "{outside}", "onnx/..", "notes.txt"])
def test_manifest_path_outside_subdirectories_is_rejected(small_benchmark, tmp_path, name):
    original_path = small_benchmark.compile_benchmark().instances[0].vnnlib.path
    for path in (tmp_path / "keep.txt", small_benchmark.output_directory / "notes.txt"):
        path.write_text("keep")
    manifest = small_benchmark.output_directory / "manifest.json"
    name = json.dumps(name.format(outside=tmp_path / "keep.txt"))
    manifest.write_text(manifest.read_text().replace(json.dumps(original_path), name))
    original_contents = read_directory_contents(tmp_path)
    with pytest.raises(InputError, match="is damaged"):
        small_benchmark.compile_benchmark(kernel="box")
    assert read_directory_contents(tmp_path) == original_contents


def test_symlinked_subdirectory_is_rejected(small_benchmark):
    small_benchmark.output_directory.mkdir()
    (small_benchmark.output_directory / "onnx").symlink_to(small_benchmark.images)
    with pytest.raises(InputError, match="not a regular directory"):
        small_benchmark.compile_benchmark()


def test_image_names_from_csv_cannot_escape_output_directory(small_benchmark, tmp_path):
    names = ["../up.png", "-rf =1;é 猫.png", f"{'long' * 60}.png"]
    for seed, name in enumerate(names):
        save_image(tmp_path / "p.png", seed=seed)
        (tmp_path / "p.png").rename(small_benchmark.images / name)
    (small_benchmark.images / "list.csv").write_text("".join(f'"{name}"\n' for name in names), encoding="utf-8")
    original_contents = read_directory_contents(tmp_path)
    manifest = small_benchmark.compile_benchmark(images=small_benchmark.images / "list.csv").manifest
    written = {f"out/{name}" for name in (*manifest.get_file_hashes(), "instances.csv", "manifest.json")}
    assert (
        len(manifest.instances) == 3 and read_directory_contents(tmp_path).keys() - original_contents.keys() == written
    )
    assert dualvnn.check(small_benchmark.output_directory).problems == []


def test_size_estimate_includes_source_network(small_benchmark, monkeypatch):
    size_estimates = []
    monkeypatch.setattr("dualvnn.compilation.pipeline.format_byte_size", size_estimates.append)
    model = onnx.load(small_benchmark.network)
    model.doc_string = "x" * 1_000_000  # only the copy in source/ keeps it
    onnx.save(model, small_benchmark.network)
    written = sum(map(len, read_directory_contents(small_benchmark.compile_benchmark().directory).values()))
    assert 0.9 * written < size_estimates[0] < 1.3 * written
