"""Tests that a failing verifier produces an error, never a verdict, and leaves no process running."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event

import pytest

from dualvnn.errors import InputError
from dualvnn.verifiers import Cancelled, Limits, locate, solve
from dualvnn.verifiers.adapter import Invocation
from dualvnn.verifiers.adapters import ADAPTERS
from dualvnn.verifiers.supervisor import SERVER_POOL

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reparents orphans to the watchdog")


def enable_fork_server_for_vnnlib2(monkeypatch):
    """Make the vnnlib2 adapter run its executable as a Python script, which a fork server can run too."""
    adapter = ADAPTERS["vnnlib2"]

    def build_invocation(context):
        argv = sys.executable, context.verifier.entry
        return Invocation(context.build_command(*argv, stdout_path=context.result_path))

    monkeypatch.setitem(
        ADAPTERS, "vnnlib2", replace(adapter, build_invocation=build_invocation, list_preloaded_modules=lambda _: ())
    )


@pytest.fixture(params=[False, True], ids=["cold", "fork server"])
def fork_server(request, monkeypatch):
    if request.param:
        enable_fork_server_for_vnnlib2(monkeypatch)
    with SERVER_POOL:
        yield request.param


@pytest.fixture
def run_mock_verifier(write_program, make_task, tmp_path, fork_server):
    def solve_with_code(code, limits=None, cancel=None, **options):
        verifier, task = locate(f"vnnlib2={write_program(code)}"), make_task(vnnlib="2.0", **options)
        return solve(verifier, task, tmp_path / "work", limits, cancel, fork_server=fork_server)

    return solve_with_code


def list_verifier_pids(process_tree, fork_server):
    """Return the live processes of `process_tree`, except a fork server, which outlives its children."""
    parent_pid = process_tree.read_pids()[0]
    return [pid for pid in process_tree.list_live_pids() if not (fork_server and pid == parent_pid)]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("print('unsat'); os.kill(os.getpid(), signal.SIGSEGV)", "crashed"),
        ("print('unsat'); sys.exit(3)", "status 3"),
        ("raise ValueError('no such operator')", "ValueError: no such operator"),
        ("print('unsat'); sys.exit(1)", "status 1"),
        ("print('sat'); sys.exit(1)", "status 1"),
        ("pass", "no result"),
        ("print('unsat', file=sys.stderr)", "no result"),
        ("print('unsatisfactory')", "not a verdict"),
        ("print('error')", "reported 'error'"),
        ("os.write(1, b'unsat\\n\\xff\\xfe')", "not text"),
        ("print('sat\\nX float32 [1,2]\\n0.5')", "1 values"),
        ("print('sat\\nX float32 [1,2]\\n0.5\\nnan')", "'nan'"),
    ],
)
def test_verifier_failure_returns_error_with_reason(run_mock_verifier, code, reason):
    result = run_mock_verifier(code)
    assert (result.verdict, result.witness) == ("error", None)
    assert reason in result.reason


def test_reported_timeout_is_accepted_with_nonzero_exit_status(run_mock_verifier):
    assert run_mock_verifier("print('timed-out'); sys.exit(124)").verdict == "timeout"


def test_exit_status_one_is_accepted_with_complete_counterexample(run_mock_verifier):
    assert run_mock_verifier("print('sat\\nX float32 [1,2]\\n0.5\\n1.0'); sys.exit(1)").witness.tolist() == [0.5, 1]


def test_spawn_failure_returns_error(write_program, make_task, tmp_path):
    executable = write_program("")
    executable.write_text("#!/no/such/interpreter\n")
    result = solve(locate(f"vnnlib2={executable}"), make_task(vnnlib="2.0"), tmp_path / "work")
    assert result.verdict == "error"
    assert "cannot start" in result.reason


def test_stale_result_file_is_not_reused(run_mock_verifier):
    assert run_mock_verifier("print('unsat')").verdict == "unsat"
    result = run_mock_verifier("pass")
    assert result.verdict == "error"
    assert list(result.log.parent.iterdir()) == [result.log]


@linux_only
def test_hard_timeout_after_verdict_returns_error(run_mock_verifier, process_tree, fork_server):
    result = run_mock_verifier(
        process_tree.code + "print('unsat'); time.sleep(120)", Limits(startup_seconds=2), timeout=0.25
    )
    assert result.verdict == "error"
    assert "hard limit of 2.5 s" in result.reason
    assert not list_verifier_pids(process_tree, fork_server)


@linux_only
@pytest.mark.parametrize(("exit_statement", "verdict"), [("print('unsat')", "unsat"), ("os.abort()", "error")])
def test_daemon_is_killed_when_verifier_exits(run_mock_verifier, process_tree, fork_server, exit_statement, verdict):
    assert run_mock_verifier(process_tree.code + exit_statement).verdict == verdict
    assert not list_verifier_pids(process_tree, fork_server)


def test_memory_limit_applies_to_process_tree(run_mock_verifier):
    code = """
        os.fork(), os.fork()
        allocation = b"x" * 60_000_000
        time.sleep(120)
    """
    result = run_mock_verifier(code, Limits(memory=150_000_000))
    assert result.verdict == "error"
    assert "out of memory" in result.reason


@linux_only
def test_memory_limit_excludes_duplicate_pages_and_reserved_address_space(run_mock_verifier):
    code = """
        import mmap
        reserved = mmap.mmap(-1, 10**11, mmap.MAP_PRIVATE, prot=0)  # as CUDA does
        allocation = b"x" * 60_000_000
        parent_pid = os.getpid()
        os.fork(), os.fork()
        time.sleep(0.7 if os.getpid() == parent_pid else 120)
        print("unsat")
    """
    result = run_mock_verifier(code, Limits(memory=150_000_000))
    assert result.verdict == "unsat"
    assert result.peak_memory > 60_000_000


def test_log_truncation_preserves_head_and_tail(run_mock_verifier):
    code = "print('first', 'noise' * 10**6, 'last', file=sys.stderr); print('unsat')"
    result = run_mock_verifier(code, Limits(log_bytes=10_000))
    text = result.log.read_text()
    assert result.verdict == "unsat"
    assert len(text) < 10_100
    assert "first noise" in text and "noise last" in text and "bytes left out" in text


def test_hard_timeout_applies_during_continuous_output(run_mock_verifier):
    result = run_mock_verifier(
        "while True: print('y' * 999)", Limits(startup_seconds=0, log_bytes=10_000), timeout=0.25
    )
    assert "hung" in result.reason
    assert result.log.stat().st_size < 10_100


@linux_only
def test_cancellation_does_not_affect_concurrent_runs(fork_server, process_tree, write_program, make_task, tmp_path):
    solve_task = partial(solve, fork_server=fork_server)
    release_file = tmp_path / "release"
    waiting_script = write_program(
        f"while not os.path.exists({str(release_file)!r}): time.sleep(0.01)\nprint('unsat')", "waiting"
    )
    task, cancel = make_task(vnnlib="2.0"), Event()
    hanging_verifier = locate(f"vnnlib2={write_program(process_tree.code + 'time.sleep(120)')}")
    with ThreadPoolExecutor(3) as pool:
        other_futures = [
            pool.submit(solve_task, locate(f"vnnlib2={waiting_script}"), task, tmp_path / name) for name in "ab"
        ]
        cancelled_future = pool.submit(solve_task, hanging_verifier, task, tmp_path / "c", cancel=cancel)
        assert len(process_tree.list_live_pids()) == 3
        cancel.set()
        assert isinstance(cancelled_future.exception(), Cancelled)
        assert not process_tree.list_live_pids()
        release_file.touch()
        assert [future.result().verdict for future in other_futures] == ["unsat", "unsat"]


@linux_only
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_process_tree_is_killed_when_caller_terminates(
    write_program, process_tree, make_task, tmp_path, fork_server, signal_number
):
    verifier = locate(f"abcrown={write_program(process_tree.code + 'time.sleep(120)', 'clone/main.py')}")
    (tmp_path / "call").write_bytes(pickle.dumps((verifier, make_task(), tmp_path / "work")))
    code = f"""
        import pickle
        from dualvnn.verifiers import solve
        solve(*pickle.load(open("call", "rb")), fork_server={fork_server})
    """
    caller = subprocess.Popen([write_program(code, "caller")], start_new_session=True, stderr=subprocess.DEVNULL)
    assert len(process_tree.list_live_pids()) == 3
    os.killpg(caller.pid, signal_number)
    assert caller.wait(30) == -signal_number
    assert process_tree.wait_until(lambda: not process_tree.list_live_pids())


def test_killed_watchdog_returns_error_and_terminates_verifier(run_mock_verifier, process_tree, tmp_path, fork_server):
    code = f"""
        import psutil
        print(os.getpid(), os.getppid(), file=open({str(tmp_path / "pids")!r}, "w"), flush=True)
        time.sleep(0.2)
        psutil.Process().parents()[{int(fork_server)}].kill()
        time.sleep(120)
    """
    assert "ended early" in run_mock_verifier(code).reason
    assert process_tree.read_pids() and process_tree.wait_until(lambda: not process_tree.list_live_pids())


@pytest.mark.parametrize(
    ("inherited_devices", "options", "expected"),
    [
        (None, {"gpu": 1}, "''"),
        (None, {"device": "cuda"}, "None"),
        (None, {"device": "cuda", "gpu": 1}, "'1'"),
        ("4,7", {"device": "cuda", "gpu": 1}, "'7'"),
    ],
)
def test_cuda_visible_devices_contains_only_assigned_gpu(
    run_mock_verifier, monkeypatch, inherited_devices, options, expected
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if inherited_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited_devices)
    result = run_mock_verifier("print(repr(os.environ.get('CUDA_VISIBLE_DEVICES')))", **options)
    assert result.log.read_text().splitlines()[-1] == expected


def test_solve_rejects_out_of_range_gpu_index(run_mock_verifier, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    with pytest.raises(InputError, match="no GPU 2"):
        run_mock_verifier("", device="cuda", gpu=2)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": float("nan")}, {"device": "gpu"}])
def test_task_rejects_invalid_options(make_task, options):
    (option_name,) = options
    with pytest.raises(InputError, match=option_name):
        make_task(**options)
