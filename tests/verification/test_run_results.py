"""Storing, reusing and summarising the results of `run`."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import dualvnn
from dualvnn import InputError, Settings
from dualvnn.verification.store import ResultStore

UPPER_BOUNDS = {"a": 0.1, "b": 0.2, "c": 0.3}


def read_results_csv(directory):
    with (directory / "competition/vnncomp-tool/results.csv").open() as file:
        return list(csv.reader(file))


def test_rerun_executes_only_changed_instances(write_external_benchmark, fake_verifier):
    verifier = fake_verifier("tool", "unsat")
    assert dualvnn.run(write_external_benchmark(UPPER_BOUNDS), verifier).reused_count == 0
    assert (
        dualvnn.run(write_external_benchmark(UPPER_BOUNDS), verifier, Settings(memory="1GB"), jobs=2).reused_count == 3
    )
    assert dualvnn.run(write_external_benchmark(UPPER_BOUNDS | {"b": 0.25}), verifier).reused_count == 2
    assert fake_verifier.list_started_specs() == ["a", "b", "c", "b"]


def test_changed_network_or_setting_invalidates_result(write_external_benchmark, fake_verifier, write_linear_network):
    directory, verifier = write_external_benchmark({"a": 0.1}), fake_verifier("tool", "unsat")
    dualvnn.run(directory, verifier)
    assert dualvnn.run(directory, verifier, timeout=60).reused_count == 1
    assert dualvnn.run(directory, verifier, timeout=5).reused_count == 0
    for settings in (Settings(plain=True), Settings(device="cuda"), Settings(args=["--deep"])):
        assert (result := dualvnn.run(directory, verifier, settings)).reused_count == 0
    assert "60 --deep on GPU []" in (result.directory / result.findings["vnncomp-tool"][0].result.log).read_text()
    write_linear_network(directory / "net.onnx", [1, 2], [[2, 0], [0, 1]], [0, 0])
    assert dualvnn.run(directory, verifier).reused_count == 0


def test_errors_are_retried_after_new_jobs(write_external_benchmark, fake_verifier):
    assert dualvnn.run(write_external_benchmark({"a": 0.1}), fake_verifier("tool", "garbage")).count_outcomes(
        "vnncomp-tool"
    ) == {"error": 1}
    verifier = fake_verifier("tool", "unsat")
    assert dualvnn.run(write_external_benchmark({"a": 0.1}), verifier, redo="none").count_outcomes("vnncomp-tool") == {
        "error": 1
    }
    result = dualvnn.run(write_external_benchmark(UPPER_BOUNDS), verifier)
    assert fake_verifier.list_started_specs() == ["a", "b", "c", "a"]
    assert [row[4] for row in read_results_csv(result.directory)] == ["unsat"] * 3


def test_concurrent_local_jobs_get_distinct_gpus(
    write_external_benchmark, fake_verifier, process_launcher, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    (fake_verifier.block_directory / "a").touch()
    process = process_launcher.start_dualvnn(
        "run",
        write_external_benchmark(UPPER_BOUNDS),
        "--verifier",
        fake_verifier("tool", "unsat"),
        "--jobs",
        2,
        "--device",
        "cuda",
    )
    store = ResultStore(Path("generated/bench"))
    process_launcher.wait_until(lambda: len(store.read_results()) == 2)
    (fake_verifier.block_directory / "a").unlink()
    assert process.wait() == 0
    gpu_by_spec = {r.vnnlib[0]: (store.directory / r.log).read_text().split()[-1] for r in store.read_results()}
    assert gpu_by_spec["b"] == gpu_by_spec["c"] and {gpu_by_spec["a"], gpu_by_spec["b"]} == {"[5]", "[7]"}


def test_benchmarks_with_same_name_get_separate_results_directories(write_external_benchmark, fake_verifier):
    verifier, first, second = (
        fake_verifier("tool", "unsat"),
        write_external_benchmark({"a": 0.1}, "x/bench"),
        write_external_benchmark({"b": 0.2}, "y/bench"),
    )
    first_run, second_run = dualvnn.run(first, verifier), dualvnn.run(second, verifier)
    assert first_run.directory == Path("generated/bench").absolute()
    assert [[row[2] for row in read_results_csv(result.directory)] for result in (first_run, second_run)] == [
        ["a.vnnlib"],
        ["b.vnnlib"],
    ]
    shutil.move("x", "moved")
    assert dualvnn.run(second, verifier).reused_count == dualvnn.run("moved/bench", verifier).reused_count == 1


def test_results_csv_escapes_spreadsheet_formulas(write_external_benchmark, fake_verifier):
    result = dualvnn.run(write_external_benchmark({"=1+1": 0.1, "@sum": 0.2}, "-bench"), fake_verifier("tool", "unsat"))
    assert [row[:5] for row in read_results_csv(result.directory)] == [
        ["bench", "net.onnx", spec, "0.000", "unsat"] for spec in ("./=1+1.vnnlib", "./@sum.vnnlib")
    ]


@pytest.mark.parametrize(
    ("signal_number", "expected_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_interrupted_run_resumes_without_lost_or_duplicate_results(
    write_external_benchmark, fake_verifier, process_launcher, signal_number, expected_status
):
    directory, verifier = write_external_benchmark(UPPER_BOUNDS), fake_verifier("tool", "unsat")
    (fake_verifier.block_directory / "b").touch()
    process = process_launcher.start_dualvnn("run", directory, "--verifier", verifier)
    process_launcher.wait_until(lambda: "b" in fake_verifier.list_started_specs())
    with pytest.raises(InputError, match="another run is writing"):
        dualvnn.run(directory, verifier)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1] and process.returncode == expected_status
    process_launcher.wait_until(lambda: not fake_verifier.list_running_pids())

    (fake_verifier.block_directory / "b").unlink()
    result = dualvnn.run(directory, verifier)
    assert fake_verifier.list_started_specs() == ["a", "b", "b", "c"]
    assert sorted(r.vnnlib[0] for r in ResultStore(result.directory).read_results()) == ["a", "b", "c"]
    assert len(read_results_csv(result.directory)) == 3 and not list(result.directory.rglob("scratch-*"))


def test_corrupt_result_is_rerun_and_newer_format_is_rejected(write_external_benchmark, fake_verifier):
    directory, verifier = write_external_benchmark({"a": 0.1}), fake_verifier("tool", "unsat")
    (path,) = (dualvnn.run(directory, verifier).directory / "results").iterdir()
    path.write_text(path.read_text()[:50])
    assert dualvnn.run(directory, verifier).reused_count == 0
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="Upgrade dualvnn"):
        dualvnn.run(directory, verifier)


def test_format_1_results_are_readable():
    """Read result files that the first release wrote. They must never be regenerated."""
    store = ResultStore(Path(__file__).parents[1] / "data" / "results_format_1")
    (result,) = store.read_results()
    assert store.find_result(result.key, 1) == result
    assert (result.verdict, result.replay.accepted, result.replay.picture.survives_rounding) == ("sat", True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "--jobs 0"),
        ({"timeout": float("nan")}, "--timeout nan"),
        ({"redo": "eror"}, "Did you mean 'errors'"),
        ({"results": "starts/inside"}, "cannot write results"),
        ({"settings": Settings(config="starts")}, "takes no settings file"),
    ],
)
def test_invalid_options_are_rejected(write_external_benchmark, fake_verifier, options, message):
    with pytest.raises(InputError, match=message):
        dualvnn.run(write_external_benchmark(UPPER_BOUNDS), fake_verifier("tool", "unsat"), **options)


def test_memory_sizes_are_parsed_to_bytes():
    sizes = [Settings(memory=text).get_memory_bytes() for text in ("500MB", "2GiB", "1.5", 8)]
    assert sizes == [500_000_000, 2**31, 1_500_000_000, 8_000_000_000]
    with pytest.raises(InputError, match="--memory lots"):
        Settings(memory="lots")


def test_invalid_inputs_are_rejected_before_any_job_starts(write_external_benchmark, fake_verifier, tmp_path):
    directory, verifier = write_external_benchmark(UPPER_BOUNDS), fake_verifier("tool", "unsat")
    (tmp_path / "tool/run_instance.sh").chmod(0o755)
    with pytest.raises(InputError, match=r"reads VNN-LIB 2\.0"):
        dualvnn.run(directory, [verifier, "vnnlib2=tool/run_instance.sh"])
    (directory / "instances.csv").write_text("net.onnx,a.vnnlib,30\nnet.onnx,b.vnnlib\n")
    with pytest.raises(InputError, match="give --timeout"):
        dualvnn.run(directory, verifier)
    (directory / "b.vnnlib").unlink()
    with pytest.raises(InputError, match=r"cannot read the spec .*b\.vnnlib"):
        dualvnn.run(directory, verifier, timeout=5)
    assert not fake_verifier.list_started_specs()


def test_help_does_not_import_numerical_libraries(process_launcher):
    stdout, stderr = process_launcher.start_python(
        "-X", "importtime", "-m", "dualvnn", "verify", "--help"
    ).communicate()
    imported_modules = {line.split("|")[-1].strip() for line in stderr.splitlines()}
    assert "--verifier" in stdout and "typer" in imported_modules
    assert not imported_modules & {"numpy", "onnx", "onnxruntime", "scipy", "distributed", "PIL"}


def test_verifiers_command_lists_status_and_install_hints(process_launcher):
    lines = dict(line.split(None, 1) for line in process_launcher.run_dualvnn("verifiers").stdout.splitlines())
    assert lines["marabou"].startswith("found") and "vnncomp=DIR" in lines["vnncomp"]


def test_tf32_is_disabled_regardless_of_environment(write_external_benchmark, fake_verifier, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    verifier = fake_verifier("tool", "unsat")
    with Path("tool/run_instance.sh").open("a") as script:
        script.write('echo "TF32: $NVIDIA_TF32_OVERRIDE $TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"\n')
    (log,) = (dualvnn.run(write_external_benchmark({"a": 0.1}), verifier).directory / "logs").iterdir()
    assert log.read_text().splitlines()[-1] == "TF32: 0 0"


@pytest.mark.parametrize("cause", ["unknown operator", "unbounded input"])
def test_unchecked_unsat_is_stored_and_reported(write_external_benchmark, fake_verifier, cause):
    benchmark, verifier = write_external_benchmark({"a": 0.1}), fake_verifier("tool", "unsat")
    name, old, new = {
        "unknown operator": ("net.onnx", b"Gemm", b"Nope"),
        "unbounded input": ("a.vnnlib", b"(assert (<= X_0 1.0))", b""),
    }[cause]
    (benchmark / name).write_bytes((benchmark / name).read_bytes().replace(old, new))
    for reused_count in (0, 1):
        run = dualvnn.run(benchmark, verifier)
        assert run.reused_count == reused_count and run.count_outcomes("vnncomp-tool") == {"unsat": 1}
        assert "UNCHECKED vnncomp-tool on a: the check after unsat could not run" in run.summary()
    report = dualvnn.report(benchmark, lpips=False)
    assert "could not run for 1 answer" in report.summary() and ">unchecked<" in report.page.read_text()


def test_summary_table_counts_late_results(write_external_benchmark, fake_verifier):
    verifier = fake_verifier("tool", "unsat")
    with Path("tool/run_instance.sh").open("a") as script:
        script.write("sleep 0.02\n")
    run = dualvnn.run(write_external_benchmark({"a": 0.1}), verifier, timeout=0.001)
    summary_lines = run.summary().splitlines()
    assert dict(zip(summary_lines[0].split(), summary_lines[1].split(), strict=True))["late"] == "1"
    assert "late" not in dualvnn.run("bench", verifier).summary().splitlines()[0]


def test_run_supports_non_utf8_directory_names(write_external_benchmark, fake_verifier):
    name = os.fsdecode(b"caf\xe9")
    benchmark, verifier = write_external_benchmark({"a": 0.1}, name), fake_verifier(f"{name}-tool", "unsat")
    run = dualvnn.run(benchmark, verifier, dualvnn.Settings(args=[name]))
    assert dualvnn.run(benchmark, verifier, dualvnn.Settings(args=[name])).reused_count == 1
    (result,) = ResultStore(run.directory).read_results()
    assert (result.verdict, result.verifier.args) == ("unsat", (name,))
    dualvnn.run(benchmark, verifier)
    report = dualvnn.report(benchmark, lpips=False)
    assert len(json.loads((report.directory / "report.json").read_text())["runs"]) == 2
