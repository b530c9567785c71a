"""Fixtures for tests that run verifiers or subprocesses."""

import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper, numpy_helper

from dualvnn.falsification.falsifier import FalsifierResult


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    """Set HOME and the working directory to `tmp_path`, so that no test uses a real verifiers.toml or generated/."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def disabled_falsifier(monkeypatch):
    """Make the falsifier return the box's center and no method, so that every counterexample comes from a verifier."""

    def return_box_center(problem, *, attack_device):
        return FalsifierResult(problem.vnnlib_property.box.mean(axis=0), method=None)

    for module in ("verification.verify_pipeline", "verification.jobs", "calibration.probing"):
        monkeypatch.setattr(f"dualvnn.{module}.falsify_property", return_box_center)


@pytest.fixture
def write_linear_network(tmp_path):
    """Return a function that writes the ONNX network Y = flatten(X) W^T + b and returns its path."""

    def write_network(path, shape, weights, bias):
        tensors = [numpy_helper.from_array(np.float32(value), name) for name, value in (("W", weights), ("b", bias))]
        graph = helper.make_graph(
            [helper.make_node("Flatten", ["X"], ["f"]), helper.make_node("Gemm", ["f", "W", "b"], ["Y"], transB=1)],
            "linear",
            [helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, [shape[0], len(bias)])],
            tensors,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        onnx.save(model, tmp_path / path)
        return tmp_path / path

    return write_network


@pytest.fixture
def write_external_benchmark(tmp_path, write_linear_network):
    """Return a function that writes a benchmark without a manifest, with one spec per name in `upper_bounds`.

    The network is Y = X. Each spec has X_0 in [0.5, 1] and X_1 in [0, upper], and is sat where Y_1 >= Y_0.
    """

    def write_benchmark(upper_bounds, directory="bench"):
        directory = tmp_path / directory
        directory.mkdir(parents=True, exist_ok=True)
        write_linear_network(directory / "net.onnx", ["batch", 2], np.eye(2), [0, 0])
        for name, upper in upper_bounds.items():
            (directory / f"{name}.vnnlib").write_text(
                "".join(f"(declare-const {variable} Real)\n" for variable in ("X_0", "X_1", "Y_0", "Y_1"))
                + f"(assert (>= X_0 0.5))(assert (<= X_0 1.0))(assert (>= X_1 0.0))(assert (<= X_1 {upper}))\n"
                + "(assert (>= Y_1 Y_0))\n"
            )
        (directory / "instances.csv").write_text("".join(f"./net.onnx,{name}.vnnlib,60.0\r\n" for name in upper_bounds))
        return directory

    return write_benchmark


@pytest.fixture
def fake_verifier(tmp_path):
    """Return a function that writes a VNN-COMP run_instance.sh with a fixed verdict and returns its --verifier value.

    The script blocks while a file with the spec's name exists in `block_directory`.
    """
    start_log, block_directory = tmp_path / "starts", tmp_path / "hold"
    start_log.touch()
    block_directory.mkdir()

    def write_verifier(name, verdict, witness=None):
        assignments = "" if witness is None else "".join(f"(X_{i} {float(x)!r})\n" for i, x in enumerate(witness))
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "answer").write_text(f"{verdict}\n{assignments}")
        (tmp_path / name / "run_instance.sh").write_text(
            'spec=$(basename "$4" .vnnlib)\n'
            f'echo "$$ $spec" >> "{start_log}"\n'
            'echo "given $* on GPU [$CUDA_VISIBLE_DEVICES]"\n'
            f'while [ -e "{block_directory}/$spec" ]; do sleep 0.05; done\n'
            'cp answer "$5"\n'
        )
        return f"vnncomp={tmp_path / name}"

    def read_start_log():
        return [line.split(" ", 1) for line in start_log.read_text().splitlines()]

    write_verifier.block_directory = block_directory
    write_verifier.list_started_specs = lambda: [spec for _, spec in read_start_log()]
    write_verifier.get_pid = lambda name: next(int(pid) for pid, spec in read_start_log() if spec == name)
    write_verifier.list_running_pids = lambda: [int(pid) for pid, _ in read_start_log() if _is_alive(int(pid))]
    yield write_verifier
    for block_file in block_directory.iterdir():
        block_file.unlink()


@pytest.fixture
def process_launcher():
    """Return functions that start subprocesses, which are killed at the end of the test, and `wait_until`."""
    processes = []

    def start_python(*args):
        argv = [sys.executable, *map(str, args)]
        processes.append(subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    def start_dualvnn(*args):
        return start_python("-m", "dualvnn", *args)

    def run_dualvnn(*args):
        process = start_dualvnn(*args)
        stdout, stderr = process.communicate(timeout=120)
        return SimpleNamespace(returncode=process.returncode, stdout=stdout, stderr=stderr)

    yield SimpleNamespace(
        start_python=start_python, start_dualvnn=start_dualvnn, run_dualvnn=run_dualvnn, wait_until=_wait_until
    )
    for process in processes:
        process.kill()
        process.communicate()


def _wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
