"""`dualvnn compile` and `dualvnn check`: exit statuses, stdout and stderr."""

import subprocess
import sys

import pytest

from independent_reference import read_directory_contents, read_instance_paths


def test_commands_print_results_to_stdout_and_logs_to_stderr(run_cli, small_benchmark):
    status, stdout, stderr = run_cli("compile", *small_benchmark.arguments)
    assert status == 0 and stdout.startswith("Wrote 3 instances") and "Compiling" not in stdout
    assert "Compiling 3 instances, about" in stderr and "3x6x7 image in layout chw" in stderr and "Wrote" not in stderr
    status, stdout, stderr = run_cli("check", small_benchmark.output_directory)
    assert (status, stderr) == (0, "") and stdout.endswith("The check of 3 instances passed.\n")
    read_instance_paths(small_benchmark.output_directory)[0][1].unlink()
    status, stdout, stderr = run_cli("check", small_benchmark.output_directory)
    assert (status, stderr) == (1, "") and stdout.startswith("FAIL vnnlib/")


def test_repeated_flags_produce_the_same_grid_as_the_api(run_cli, small_benchmark, tmp_path):
    flags = "--kernel box --kernel motion:30 --noise 0 --noise 1/255 --keep-brightness --seed 0 --count 2 --vnnlib 2.0"
    assert run_cli("compile", *small_benchmark.arguments, *flags.split())[0] == 0
    options = {"kernel": ["box", "motion:30"], "noise": [0, 1 / 255], "keep_brightness": True, "vnnlib": "2.0"}
    assert read_directory_contents(small_benchmark.output_directory) == read_directory_contents(
        small_benchmark.compile_benchmark(tmp_path / "api", count=2, **options).directory
    )
    assert len(read_instance_paths(small_benchmark.output_directory)) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kernel-size 4", "give an odd size"),
        ("--kernel-size 7", "7x7 kernel is larger than the 6x7 image"),
        ("--kernel-size 3.5", "give an integer"),
        ("--noise -0.1", "greater than or equal to 0"),
        ("--noise nan", "finite number"),
        ("--noise 1/0", "finite number"),
        ("--noise 8", "write 8/255"),
        ("--strength inf", "finite number"),
        ("--radius -1", "greater than or equal to 0"),
        ("--coverage 50", "less than or equal to 1"),
        ("--coverage 0.001", "reaches none"),
        ("--kernel none --noise 0", "nothing is left to perturb"),
        ("--strength 0 --coverage 0", "nothing is left to perturb"),
        ("--kernel box --radius 0 --noise 0", "nothing is left to perturb"),
        ("--kernel motion:45-0", "runs backwards"),
        ("--kernel motion", "motion:30 or motion:0-45"),
        ("--kernel gaussian:0", "sigma above 0"),
        ("--kernel random:2", "at most 1"),
        ("--kernel none+box", "by itself"),
        ("--kernel box+", "there is no kernel"),
        ("--kernel absent.csv", "cannot read the kernel"),
        ("--kernel box --box paper", "motion kernels only"),
        ("--kernel none --radius 0.1", "--kernel identity"),
        ("--radius 0.1", "surrounds one kernel"),
        ("--kernel box --radius 0.1 --box cover", "Keep one"),
        ("--family restricted --box paper", "takes no --box"),
        ("--family restricted --keep-brightness", "takes no --keep-brightness"),
        ("--kernel random:1 --keep-brightness", "sum to 1"),
        ("--padding edge --padding zero", "takes one value"),
        ("--encoding fussed", "Did you mean 'fused'?"),
        ("--count 0", "--count 0"),
        ("--timeout 0", "--timeout 0"),
        ("--timeout 1000000000", "--timeout 1000000000"),
        ("--jobs 0", "--jobs 0"),
        ("--source demo", "--source requires"),
    ],
)
def test_compile_rejects_invalid_options(run_cli, small_benchmark, flags, message):
    status, stdout, stderr = run_cli("compile", *small_benchmark.arguments, *flags.split())
    assert (status, stdout) == (2, "") and message in stderr.partition("error: ")[2]
    assert not small_benchmark.output_directory.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "dmeo", "--out", "out"], "Did you mean 'demo'?"),
        (["compile", "demo"], "Missing option"),
        (["compile", "demo", "--out", "x" * 300], "File name too long"),
        (["compile", "~nobody-at-all/net.onnx", "--out", "out"], "is no file"),
        (["compile", "demo", "--out", "out", "--images", "~nobody-at-all/p"], "~nobody-at-all/p"),
        (["compile", "demo", "--out", "out", "--kernel", "~nobody-at-all/k.csv"], "cannot read the kernel"),
        (["check", "."], "has no instances.csv"),
        (["check", "x" * 300], "has no instances.csv"),
        (["check", "~nobody-at-all"], "has no instances.csv"),
    ],
)
def test_commands_reject_invalid_paths(run_cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = run_cli(*arguments)
    assert (status, stdout) == (2, "") and message in stderr and not list(tmp_path.iterdir())


def test_help_does_not_import_numerical_libraries():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dualvnn", "compile", "--help"],
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules and not imported_modules & {"numpy", "onnx", "onnxruntime", "scipy", "torch"}
