"""Runs on a real dask cluster: an in-process scheduler and two worker processes, all on loopback."""

import asyncio
import gc
import importlib
import os
import signal
from pathlib import Path

import distributed
import psutil
import pytest

import dualvnn
from dualvnn.verification.store import ResultStore

SPEC_NAMES = "abcdef"
UPPER_BOUNDS = {name: index / 20 for index, name in enumerate(SPEC_NAMES)}


@pytest.fixture
def cluster(process_launcher):
    loopback_options = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_port": 0, "dashboard_address": None}
    with distributed.LocalCluster(
        n_workers=0, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **loopback_options
    ) as local_cluster:
        options = ["--host", "127.0.0.1", "--nthreads", 1, "--no-nanny", "--no-dashboard"]
        options += ["--dashboard-address", "127.0.0.1:0"]
        local_cluster.processes = [
            process_launcher.start_python(
                "-m", "distributed.cli.dask_worker", local_cluster.scheduler_address, *options
            )
            for _ in range(2)
        ]
        process_launcher.wait_until(lambda: len(local_cluster.scheduler.workers) == 2)
        yield local_cluster


def read_completed_spec_names():
    return "".join(sorted(result.vnnlib[0] for result in ResultStore(Path("generated/bench")).read_results()))


def test_job_of_killed_worker_is_resubmitted_once(write_external_benchmark, fake_verifier, process_launcher, cluster):
    (fake_verifier.block_directory / "c").touch()
    verifier = fake_verifier("tool", "unsat")
    process = process_launcher.start_dualvnn(
        "run", write_external_benchmark(UPPER_BOUNDS), "--verifier", verifier, "--scheduler", cluster.scheduler_address
    )
    process_launcher.wait_until(lambda: "c" in fake_verifier.list_started_specs())
    blocked_pid = fake_verifier.get_pid("c")
    (worker_process,) = [
        p for p in cluster.processes if p.pid in {parent.pid for parent in psutil.Process(blocked_pid).parents()}
    ]
    worker_process.kill()
    process_launcher.wait_until(
        lambda: (
            fake_verifier.list_started_specs().count("c") == 2 and blocked_pid not in fake_verifier.list_running_pids()
        )
    )
    (fake_verifier.block_directory / "c").unlink()
    stdout, stderr = process.communicate(timeout=90)
    assert process.returncode == 0, stderr
    assert stdout.splitlines()[1].split()[:3] == ["vnncomp-tool", "0", "6"]
    assert (
        read_completed_spec_names() == SPEC_NAMES and "".join(sorted(fake_verifier.list_started_specs())) == "abccdef"
    )
    assert not fake_verifier.list_running_pids()


def test_terminated_client_cancels_verifiers_and_run_resumes(
    write_external_benchmark, fake_verifier, process_launcher, cluster
):
    directory, verifier, address = (
        write_external_benchmark(UPPER_BOUNDS),
        fake_verifier("tool", "unsat"),
        cluster.scheduler_address,
    )
    (fake_verifier.block_directory / "f").touch()
    for start_count, signal_number in enumerate((signal.SIGINT, signal.SIGKILL), 1):
        process = process_launcher.start_dualvnn("run", directory, "--verifier", verifier, "--scheduler", address)
        process_launcher.wait_until(
            lambda start_count=start_count: (
                read_completed_spec_names() == "abcde" and fake_verifier.list_started_specs().count("f") == start_count
            )
        )
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]
        process_launcher.wait_until(lambda: not fake_verifier.list_running_pids())
    (fake_verifier.block_directory / "f").unlink()
    assert dualvnn.run(directory, verifier, scheduler=address).reused_count == 5
    assert read_completed_spec_names() == SPEC_NAMES

    with pytest.raises(dualvnn.InputError, match="would share GPU"):
        dualvnn.run(directory, verifier, dualvnn.Settings(device="cuda"), scheduler=address)


def test_lost_scheduler_connection_is_reported(write_external_benchmark, fake_verifier, process_launcher, cluster):
    (fake_verifier.block_directory / "a").touch()
    verifier = fake_verifier("tool", "unsat")
    process = process_launcher.start_dualvnn(
        "run", write_external_benchmark({"a": 0.1}), "--verifier", verifier, "--scheduler", cluster.scheduler_address
    )
    process_launcher.wait_until(fake_verifier.list_started_specs)
    cluster.close()
    assert "error: lost the scheduler" in process.communicate(timeout=90)[1]
    process_launcher.wait_until(lambda: not fake_verifier.list_running_pids())


def test_invalid_scheduler_address_is_rejected(write_external_benchmark, fake_verifier):
    with pytest.raises(dualvnn.InputError, match="cannot reach a dask scheduler"):
        dualvnn.run(
            write_external_benchmark(UPPER_BOUNDS), fake_verifier("tool", "unsat"), scheduler="nonsense://127.0.0.1"
        )


def test_log_filter_suppresses_only_dask_exit_exception(caplog):
    dask_client = importlib.import_module("dualvnn.verification.cluster").distributed.client

    async def create_unretrieved_exception(exception_type):
        asyncio.get_running_loop().create_future().set_exception(exception_type())

    for exception_type in (dask_client.AllExit, ZeroDivisionError):
        asyncio.run(create_unretrieved_exception(exception_type))
    gc.collect()
    assert [record.exc_info[0] for record in caplog.records if record.name == "asyncio"] == [ZeroDivisionError]


@pytest.mark.parametrize("omp_thread_count", [None, "7"])
def test_nanny_default_thread_counts_are_not_inherited_by_verifier(
    write_external_benchmark, fake_verifier, process_launcher, monkeypatch, omp_thread_count
):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if omp_thread_count:
        monkeypatch.setenv("OMP_NUM_THREADS", omp_thread_count)
    verifier = fake_verifier("tool", "unsat")
    with Path("tool/run_instance.sh").open("a") as script:
        script.write('echo "threads: $OMP_NUM_THREADS,$MKL_NUM_THREADS,$OPENBLAS_NUM_THREADS"\n')
    code = (
        "import sys, distributed, dualvnn\n"
        "with distributed.LocalCluster(n_workers=1, threads_per_worker=1, host='127.0.0.1', dashboard_address=None,"
        " scheduler_kwargs={'dashboard_address': '127.0.0.1:0'}) as cluster:\n"
        "    dualvnn.run(sys.argv[1], sys.argv[2], scheduler=cluster.scheduler_address)\n"
    )
    process = process_launcher.start_python("-c", code, write_external_benchmark({"a": 0.1}), verifier)
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 0, stderr
    (log,) = Path("generated/bench/logs").iterdir()
    assert log.read_text().splitlines()[-1] == f"threads: {omp_thread_count or os.process_cpu_count()},,"
