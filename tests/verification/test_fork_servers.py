"""`run` through fork servers, with a mock of alpha-beta-CROWN that records its imports and its processes."""

import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import distributed
import psutil
import pytest

import dualvnn
from dualvnn.verifiers import Limits, Task, locate, solve
from dualvnn.verifiers.supervisor import SERVER_POOL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills children with their parent")

UPPER_BOUNDS = {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4}


@pytest.fixture
def mock_verifier(tmp_path):
    """Return functions that write and observe a verifier, which runs `on_import` on import and `on_b` on instance b."""
    clone, import_log, run_log = tmp_path / "clone", tmp_path / "imports.txt", tmp_path / "runs.txt"

    def write_verifier(on_b="pass", on_import="pass"):
        clone.mkdir()
        (clone / "library.py").write_text(
            f"import os, time\nprint(os.getpid(), file=open({str(import_log)!r}, 'a'))\n{on_import}\ncalls = []\n"
        )
        code = f"""
            import os, signal, time
            import library
            if __name__ == "__main__":
                name = os.path.basename(os.readlink("spec.vnnlib"))[0]
                library.calls.append(name)
                print("calls", *library.calls)
                print(name, os.getpid(), os.getppid(), file=open({str(run_log)!r}, "a"), flush=True)
                if name == "b":
                    {on_b}
                open("result.txt", "w").write("unsat")
        """
        (clone / "abcrown.py").write_text(textwrap.dedent(code))
        return f"abcrown={clone}"

    def list_runs():
        return [line.split() for line in run_log.read_text().splitlines()] if run_log.exists() else []

    def list_live_pids():
        pids = [int(pid) for _, *run_pids in list_runs() for pid in run_pids]
        return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]

    return SimpleNamespace(
        write_verifier=write_verifier,
        count_imports=lambda: len(import_log.read_text().split()),
        list_runs=list_runs,
        list_live_pids=list_live_pids,
    )


def list_outcomes(result):
    return [validated.outcome for validated in result.findings["abcrown"]]


def create_task(benchmark, name):
    return Task(benchmark / "net.onnx", benchmark / f"{name}.vnnlib", timeout=0.5, inputs=2, free_variables=2)


@pytest.mark.parametrize(("cold", "import_count"), [(False, 1), (True, 4)])
def test_server_imports_once_and_isolates_instances(write_external_benchmark, mock_verifier, cold, import_count):
    result = dualvnn.run(
        write_external_benchmark(UPPER_BOUNDS), mock_verifier.write_verifier(), dualvnn.Settings(cold=cold)
    )
    assert list_outcomes(result) == ["unsat"] * 4 and mock_verifier.count_imports() == import_count
    for name, validated in zip(UPPER_BOUNDS, result.findings["abcrown"], strict=True):
        assert (result.directory / validated.result.log).read_text().splitlines()[1:] == [f"calls {name}"]
        assert validated.result.verifier.fork_server != cold
    assert not mock_verifier.list_live_pids()


def test_cold_and_forked_results_are_separate_runs(write_external_benchmark, mock_verifier):
    benchmark, verifier = write_external_benchmark(UPPER_BOUNDS), mock_verifier.write_verifier()
    dualvnn.run(benchmark, verifier, dualvnn.Settings(cold=True))
    assert "start-up" not in dualvnn.report(benchmark, lpips=False).summary()
    assert dualvnn.run(benchmark, verifier).reused_count == 0
    report = dualvnn.report(benchmark, lpips=False)
    assert set(report.runs) == {"abcrown (cold)", "abcrown (fork server)"}
    assert "scores of abcrown (fork server) exclude start-up" in report.summary()
    assert "Runs through a fork server exclude" in report.page.read_text()


def test_killed_server_costs_one_instance(write_external_benchmark, mock_verifier):
    verifier = mock_verifier.write_verifier("os.kill(os.getppid(), signal.SIGKILL); time.sleep(120)")
    result = dualvnn.run(write_external_benchmark(UPPER_BOUNDS), verifier)
    assert list_outcomes(result) == ["unsat", "error", "unsat", "unsat"], result.summary()
    assert "fork server ended" in result.summary()
    assert mock_verifier.count_imports() == 2 and not mock_verifier.list_live_pids()


def test_stopped_server_costs_one_instance(write_external_benchmark, mock_verifier, tmp_path):
    benchmark = write_external_benchmark(UPPER_BOUNDS)
    verifier = locate(mock_verifier.write_verifier("os.kill(os.getppid(), signal.SIGSTOP)"))
    with SERVER_POOL:
        verdicts = [
            solve(verifier, create_task(benchmark, name), tmp_path / name, Limits(startup_seconds=2), fork_server=True)
            for name in "abc"
        ]
    assert [result.verdict for result in verdicts] == ["unsat", "error", "unsat"]
    assert not mock_verifier.list_live_pids()


@pytest.mark.parametrize("victim", ["server", "watchdog"])
def test_process_killed_while_idle_costs_no_instance(
    write_external_benchmark, mock_verifier, process_launcher, tmp_path, victim
):
    benchmark, verifier = write_external_benchmark(UPPER_BOUNDS), locate(mock_verifier.write_verifier())
    with SERVER_POOL:
        solve(verifier, create_task(benchmark, "a"), tmp_path / "a", fork_server=True)
        server = psutil.Process(int(mock_verifier.list_runs()[0][2]))
        (server if victim == "server" else server.parent()).kill()
        process_launcher.wait_until(lambda: not mock_verifier.list_live_pids())
        assert solve(verifier, create_task(benchmark, "c"), tmp_path / "c", fork_server=True).verdict == "unsat"


def test_server_survives_a_child_that_exceeds_its_limits(write_external_benchmark, mock_verifier):
    verifier = mock_verifier.write_verifier("allocation = b'x' * 300_000_000; time.sleep(120)")
    result = dualvnn.run(write_external_benchmark(UPPER_BOUNDS), verifier, dualvnn.Settings(memory="150MB"))
    assert list_outcomes(result) == ["unsat", "error", "unsat", "unsat"], result.summary()
    assert "out of memory" in result.summary() and mock_verifier.count_imports() == 1


@pytest.mark.parametrize("cold", [False, True])
def test_imported_memory_counts_towards_the_limit(write_external_benchmark, mock_verifier, cold):
    on_b, on_import = "allocation = b'x' * 70_000_000; time.sleep(1)", "data = b'x' * 100_000_000"
    settings = dualvnn.Settings(memory="160MB", cold=cold)
    result = dualvnn.run(write_external_benchmark({"b": 0.1}), mock_verifier.write_verifier(on_b, on_import), settings)
    assert "out of memory" in result.summary()


def test_unclosed_result_file_is_flushed(write_external_benchmark, mock_verifier):
    verifier = mock_verifier.write_verifier(
        "library.file = open('result.txt', 'w'); library.file.write('timeout'); exit()"
    )
    assert list_outcomes(dualvnn.run(write_external_benchmark({"b": 0.1}), verifier)) == ["timeout"]


def test_start_longer_than_the_hard_timeout_is_not_a_hang(write_external_benchmark, mock_verifier, tmp_path):
    task = create_task(write_external_benchmark(UPPER_BOUNDS), "a")
    verifier = locate(mock_verifier.write_verifier(on_import="time.sleep(4)"))
    with SERVER_POOL:
        result = solve(verifier, task, tmp_path / "a", Limits(startup_seconds=2), fork_server=True)
    assert result.verdict == "unsat" and result.wall_seconds < 3  # the hard timeout


def test_start_that_never_ends_is_an_error(write_external_benchmark, mock_verifier, tmp_path):
    task = create_task(write_external_benchmark(UPPER_BOUNDS), "a")
    verifier = locate(mock_verifier.write_verifier(on_import="time.sleep(120)"))
    with SERVER_POOL:
        result = solve(verifier, task, tmp_path / "a", Limits(server_startup_timeout=1), fork_server=True)
    assert result.reason == "the fork server did not finish importing the verifier within 1 s"


def test_import_error_appears_in_the_instance_log(write_external_benchmark, mock_verifier):
    result = dualvnn.run(write_external_benchmark({"a": 0.1}), mock_verifier.write_verifier(on_import="import absent"))
    assert "No module named 'absent'" in result.summary()


def test_run_resumes_after_sigkill(write_external_benchmark, mock_verifier, process_launcher, tmp_path):
    benchmark, block_file = write_external_benchmark(UPPER_BOUNDS), tmp_path / "block"
    block_file.touch()
    verifier = mock_verifier.write_verifier(f"while os.path.exists({str(block_file)!r}): time.sleep(0.02)")
    process = process_launcher.start_dualvnn("run", benchmark, "--verifier", verifier)
    process_launcher.wait_until(lambda: len(mock_verifier.list_runs()) == 2)
    process.kill()
    process_launcher.wait_until(lambda: not mock_verifier.list_live_pids())
    block_file.unlink()
    assert list_outcomes(dualvnn.run(benchmark, verifier)) == ["unsat"] * 4
    assert "".join(name for name, *_ in mock_verifier.list_runs()) == "abbcd"


def test_falsify_first_reuses_the_preloaded_server(write_external_benchmark, mock_verifier):
    result = dualvnn.run(write_external_benchmark(UPPER_BOUNDS), mock_verifier.write_verifier(), falsify_first=True)
    assert list_outcomes(result) == ["unsat"] * 4 and mock_verifier.count_imports() == 1


def test_dask_worker_keeps_one_server_until_the_run_ends(write_external_benchmark, mock_verifier):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        benchmark = Path(write_external_benchmark(UPPER_BOUNDS))
        result = dualvnn.run(benchmark, mock_verifier.write_verifier(), scheduler=cluster.scheduler_address)
        assert list_outcomes(result) == ["unsat"] * 4 and mock_verifier.count_imports() == 1
        assert not mock_verifier.list_live_pids()


def test_marabou_verdicts_match_cold_runs(tmp_path):
    benchmark = dualvnn.compile("demo", tmp_path / "demo", count=1, strength=[0.05, 1], noise=0)
    for cold in (False, True):
        findings = dualvnn.run(benchmark.directory, "marabou", dualvnn.Settings(cold=cold)).findings["marabou"]
        assert [validated.outcome for validated in findings] == ["unsat", "sat"]


def test_server_defers_unused_packages_until_a_child_calls_them(write_external_benchmark, mock_verifier, tmp_path):
    on_import = "import torchvision.datasets as datasets\nfrom skl2onnx.helpers import double"
    verifier = mock_verifier.write_verifier("print('value', library.double(library.datasets.SIZE))", on_import)
    modules = {"torchvision/datasets.py": "SIZE = 21", "skl2onnx/helpers.py": "def double(x): return 2 * x"}
    for name, code in modules.items():
        path = tmp_path / "clone" / name
        path.parent.mkdir()
        path.write_text(code)
        path.with_name("__init__.py").write_text("print('imported', __name__)")
    result = dualvnn.run(write_external_benchmark(UPPER_BOUNDS), verifier)
    logs = [(result.directory / item.result.log).read_text().splitlines()[2:] for item in result.findings["abcrown"]]
    assert logs == [[], ["imported torchvision", "imported skl2onnx", "value 42"], [], []]


@pytest.mark.parametrize("falsify_first", [False, True])
def test_verifier_attacks_last_only_after_the_falsifier(write_external_benchmark, mock_verifier, falsify_first):
    pytest.importorskip("onnx2pytorch")
    benchmark = write_external_benchmark({"a": 0.1})
    result = dualvnn.run(benchmark, mock_verifier.write_verifier(), falsify_first=falsify_first)
    log = (result.directory / result.findings["abcrown"][0].result.log).read_text()
    assert ("--pgd_order after" in log) == falsify_first
