"""File and directory names that are not UTF-8."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import PIL.Image
import pytest
import scipy.ndimage

import dualvnn
from independent_reference import ASYMMETRIC_KERNEL, read_directory_contents
from networks import save_image, save_source_benchmark

NAME, OTHER_NAME = os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8")
LOCALES = {
    "strict UTF-8": {"LC_ALL": "C.UTF-8", "PYTHONIOENCODING": "utf-8:strict"},
    "C": {"LC_ALL": "C"},
    "C without UTF-8 mode": {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
}


@pytest.fixture
def input_directory(small_benchmark, tmp_path):
    """Return a directory that contains a network, images, two kernels and a recipe, all with non-ASCII names."""
    directory = tmp_path / NAME
    (directory / NAME).mkdir(parents=True)
    shutil.copy(small_benchmark.network, directory / f"{NAME}.onnx")
    for seed, name in enumerate((NAME, OTHER_NAME, "café")):
        save_image(directory / NAME / f"{name}.png", seed=seed)
    for name in (NAME, OTHER_NAME):
        np.save(directory / f"{name}.npy", ASYMMETRIC_KERNEL)
    (directory / f"{NAME}.toml").write_text('normalise = "none"\n')
    return directory


@pytest.mark.parametrize("locale", LOCALES)
def test_commands_accept_undecodable_names_in_any_locale(input_directory, tmp_path, locale):
    def run_command(*arguments):
        argv, environment = [sys.executable, "-m", "dualvnn", *arguments], os.environ | LOCALES[locale]
        process = subprocess.run(argv, cwd=input_directory, env=environment, capture_output=True, timeout=120)
        assert process.returncode == 0, process.stderr
        return process.stdout.decode()

    flags = f"--source {NAME}.onnx --images {NAME} --kernel {NAME}.npy --kernel {OTHER_NAME}.npy --out out-{NAME}"
    summary = run_command("compile", f"{NAME}.toml", *flags.split())
    assert summary.startswith(r"Wrote 6 instances to out-caf\xe9 ") and r"caf\xe8.npy" in summary
    assert run_command("check", f"out-{NAME}").endswith("The check of 6 instances passed.\n")

    expected = dualvnn.compile(
        input_directory / f"{NAME}.onnx",
        tmp_path / "expected",
        images=input_directory / NAME,
        kernel=[input_directory / f"{name}.npy" for name in (NAME, OTHER_NAME)],
        normalise="none",
    )
    assert read_directory_contents(input_directory / f"out-{NAME}") == read_directory_contents(expected.directory)
    manifest = json.loads((expected.directory / "manifest.json").read_bytes())
    assert {image["name"] for image in manifest["images"].values()} == {r"caf\xe9", r"caf\xe8", "café"}
    assert (manifest["recipe"]["source"], manifest["recipe"]["images"]) == (r"caf\xe9.onnx", r"caf\xe9")


def test_submission_regenerates_instances_with_undecodable_names(input_directory, caplog):
    from dualvnn.submission.generation import generate_benchmarks

    options = {"images": input_directory / NAME, "kernel": input_directory / f"{NAME}.npy", "normalise": "none"}
    pool = dualvnn.compile(input_directory / f"{NAME}.onnx", input_directory / "pool", **options)
    submission = dualvnn.package(pool.directory, input_directory / OTHER_NAME)
    assert r"caf\xe9/caf\xe8" in submission.summary() and r"caf\xe9/pool" in pool.summary()
    assert [
        dualvnn.check(benchmark.directory).problems for benchmark in generate_benchmarks(submission.directory, 1, 2)
    ] == [[], []]
    assert "different bytes" not in caplog.text


def test_compile_escapes_undecodable_benchmark_and_array_names(small_benchmark, tmp_path):
    source = save_source_benchmark(tmp_path / "source", 2).rename(tmp_path / NAME)
    assert dualvnn.compile(source, tmp_path / "from_specs").manifest.recipe["source"] == r"caf\xe9"
    np.save(tmp_path / f"{NAME}.npy", [save_image(tmp_path / "p.png", seed=seed) for seed in range(2)])
    images = small_benchmark.compile_benchmark(images=tmp_path / f"{NAME}.npy").manifest.images.values()
    assert [image.name for image in images] == [r"caf\xe9-0", r"caf\xe9-1"]


def test_fit_prints_a_command_that_names_its_recipe(tmp_path):
    clean = np.random.RandomState(0).randint(0, 256, (32, 32)).astype(np.uint8)
    paths = [tmp_path / f"{name}.png" for name in (NAME, OTHER_NAME)]
    for path, pixels in zip(paths, (clean, scipy.ndimage.uniform_filter(clean, 3)), strict=True):
        PIL.Image.fromarray(pixels).save(path)
    result = dualvnn.fit(*paths, tmp_path / f"it's\\n {NAME}.toml")
    argument = result.summary().partition("dualvnn compile ")[2].partition(" --source")[0]
    assert subprocess.check_output(["bash", "-c", f"cat {argument}".encode()]) == result.recipe.read_bytes()


def test_error_message_escapes_an_undecodable_name(run_cli, tmp_path):
    status, _, stderr = run_cli("compile", tmp_path / f"{NAME}.onnx", "--out", tmp_path / "out")
    assert status == 2 and r"caf\xe9.onnx" in stderr


def test_verify_accepts_undecodable_names_without_an_output_directory(input_directory, fake_verifier):
    image_path = next((input_directory / NAME).iterdir())
    options = {
        "kernel": input_directory / f"{NAME}.npy",
        "normalise": "none",
        "verifier": fake_verifier("verifier", "timeout"),
    }
    result = dualvnn.verify(input_directory / f"{NAME}.onnx", image_path, **options)
    assert result.verdict in ("sat", "timeout") and r"caf\xe9.npy" in result.summary()


def test_external_weights_load_from_an_undecodable_directory(small_benchmark, tmp_path):
    (tmp_path / "external").mkdir()
    onnx.save(
        onnx.load(small_benchmark.network), tmp_path / "external/net.onnx", save_as_external_data=True, size_threshold=0
    )
    network_path = (tmp_path / "external").rename(tmp_path / NAME) / "net.onnx"
    benchmark = dualvnn.compile(network_path, tmp_path / "out", images=small_benchmark.images, normalise="none")
    assert dualvnn.check(benchmark.directory).problems == []
