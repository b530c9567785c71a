"""Fixtures for the verifier tests: a small task, mock verifiers and an isolated home directory."""

import sys
import textwrap
import time
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper, numpy_helper

from dualvnn.verifiers import Task


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    """Set HOME to an empty directory, so that the developer's verifiers.toml does not affect the tests."""
    directory = tmp_path / "home"
    directory.mkdir()
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.chdir(tmp_path)
    return directory


@pytest.fixture
def make_task(tmp_path):
    """Return a factory of tasks on a network with two inputs and two outputs.

    Y_0 = 1 and Y_1 = relu(3 X_0 - X_1) - relu(X_1 - X_0), with X_0 in [0, upper] and X_1 in [0.25, 1]. Y_1 reaches Y_0
    exactly when `upper` is at least 1.25 / 3. The paths contain shell metacharacters.
    """
    directory = tmp_path / "it's $(an) odd; 'földer'"
    directory.mkdir()
    weights = {"W1": [[3, -1], [-1, 1]], "b1": [0, 0], "W2": [[0, 0], [1, -1]], "b2": [1, 0]}
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["X", "W1", "b1"], ["h"], transB=1),
            helper.make_node("Relu", ["h"], ["r"]),
            helper.make_node("Gemm", ["r", "W2", "b2"], ["Y"], transB=1),
        ],
        "tiny",
        [helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, [1, 2])],
        [helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, [1, 2])],
        [numpy_helper.from_array(np.array(value, np.float32), name) for name, value in weights.items()],
    )
    network = directory / "a net.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), network)

    def build_task(upper=1.0, vnnlib="1.0", timeout=20, **options):
        if vnnlib == "1.0":
            x0, x1, y0, y1 = names = "X_0", "X_1", "Y_0", "Y_1"
            lines = [f"(declare-const {name} Real)" for name in names]
        else:
            x0, x1, y0, y1 = "X[0,0]", "X[0,1]", "Y[0,0]", "Y[0,1]"
            lines = [
                "; not (declare-network Other",
                "(vnnlib-version <2.0>)",
                "(declare-network Tiny (declare-input X float32 [1, 2]) (declare-output Y float32 [1, 2]))",
            ]
        inequalities = [f"<= {x0} {upper}", f">= {x0} 0.0", f"<= {x1} 1.0", f">= {x1} 0.25"]
        lines += [f"(assert ({inequality}))" for inequality in inequalities] + [f"(assert (or (and (>= {y1} {y0}))))"]
        spec = directory / "a spec.vnnlib"
        spec.write_text("\n".join(lines) + "\n")
        return Task(network, spec, timeout, inputs=2, free_variables=2, **options)

    return build_task


@pytest.fixture
def write_program(tmp_path):
    """Return a function that writes `code` as the executable Python script `name`, to mock a verifier."""

    def write_executable(code, name="verifier"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!{sys.executable}\nimport os, signal, sys, time\n{textwrap.dedent(code)}\n")
        path.chmod(0o755)
        return path

    return write_executable


@pytest.fixture
def process_tree(tmp_path):
    """Return the code of a verifier that ignores SIGTERM and starts a daemon, and functions to monitor it.

    The daemon runs in its own session. `read_pids` returns the ids of the watchdog, the verifier and the daemon.
    """
    pid_file = tmp_path / "pids"
    code = textwrap.dedent(f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        verifier, watchdog = os.getpid(), os.getppid()
        if not os.fork():
            os.setsid()
            if os.fork():
                os._exit(0)
            with open({str(pid_file)!r} + ".new", "w") as file:
                print(watchdog, verifier, os.getpid(), file=file)
            os.rename(file.name, {str(pid_file)!r})
            time.sleep(120)
            os._exit(0)
        while not os.path.exists({str(pid_file)!r}):
            time.sleep(0.01)
    """)

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return condition()

    def read_pids():
        assert wait_until(pid_file.exists)
        return [int(token) for token in pid_file.read_text().split()]

    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return SimpleNamespace(
        code=code,
        read_pids=read_pids,
        wait_until=wait_until,
        list_live_pids=lambda: list(filter(is_alive, read_pids())),
    )
