"""The executor for a dask.distributed cluster whose workers share this machine's file system."""

import contextlib
import logging
import os
import socket
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from dualvnn.errors import InputError
from dualvnn.verification.executors import WorkerSlot
from dualvnn.verifiers import Cancelled, Device
from dualvnn.verifiers.supervisor import SERVER_POOL

try:
    import distributed
except ImportError:
    raise InputError("--scheduler needs dask. Run pip install '.[cluster]' in dualvnn's directory.") from None

_MAX_SUBMITTED_JOBS = 2000  # unfinished jobs on the scheduler at any time
_MAX_WORKER_FAILURES = 20  # per job; batch systems routinely terminate workers
_POLL_SECONDS = 0.2
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

logger = logging.getLogger(__name__)


def _should_log_record(record: logging.LogRecord) -> bool:
    """Return False if `record` reports dask's internal AllExit exception.

    Ctrl-C while dask fetches a result leaves that exception unretrieved, and asyncio logs it with a traceback.
    """
    return not (record.exc_info and isinstance(record.exc_info[1], distributed.client.AllExit))


logging.getLogger("asyncio").addFilter(_should_log_record)


@dataclass(frozen=True)
class ClusterExecutor:
    """Runs jobs on the workers of the dask scheduler at `address`."""

    address: str
    concurrent_job_count: int = 1  # verifiers per worker machine; used if above the worker's thread count
    device: Device = "cpu"
    shared_paths: tuple[Path, ...] = ()  # must exist on every worker

    def map_jobs[J, R](self, job_function: Callable[[J, WorkerSlot], R], jobs: Sequence[J]) -> Generator[R]:
        """Yield `job_function(job, slot)` for each of `jobs`, in completion order.

        A job whose worker exits is resubmitted. Raise InputError after _MAX_WORKER_FAILURES such exits for one job, or
        if the connection to the scheduler is lost.
        """
        with self._connect_client() as client, _stop_worker_servers_on_exit(client):
            if not client.nthreads():
                logger.info(f"The scheduler at {self.address} has no workers yet. Waiting for one.")
            if self.device == "cuda":
                _require_exclusive_gpus(client.run(_get_gpu_identity))
            unsubmitted_jobs, futures = iter(enumerate(jobs)), distributed.as_completed(loop=client.loop)
            jobs_by_future: dict[Any, tuple[int, J]] = {}
            failure_counts: Counter[int] = Counter()

            def submit_job(index: int, job: J) -> None:
                key = f"dualvnn-{uuid.uuid4().hex}"
                future = client.submit(_run_on_worker, _TaskPayload(self, job_function, job), key=key, priority=-index)
                jobs_by_future[future] = index, job
                futures.add(future)

            for indexed_job in islice(unsubmitted_jobs, _MAX_SUBMITTED_JOBS):
                submit_job(*indexed_job)
            for future in futures:
                index, job = jobs_by_future.pop(future)
                try:
                    result = future.result()
                except distributed.KilledWorker, Cancelled:  # a closing worker cancels its verifier
                    failure_counts[index] += 1
                    if failure_counts[index] >= _MAX_WORKER_FAILURES:
                        raise InputError(
                            f"one job lost its worker {_MAX_WORKER_FAILURES} times. "
                            "Give the workers more time and memory, then run again: the results so far are kept."
                        ) from None
                    submit_job(index, job)
                    continue
                except CancelledError, OSError:
                    raise InputError(
                        f"lost the scheduler at {self.address}. Start it and run again: the results so far are kept."
                    ) from None
                finally:
                    future.release()
                yield result
                for indexed_job in islice(unsubmitted_jobs, 1):
                    submit_job(*indexed_job)

    def _connect_client(self) -> Any:
        """Return a dask client connected to `address`. Raise InputError if the connection fails."""
        try:
            return distributed.Client(self.address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a dask scheduler at '{self.address}': {error}. "
                "Give the address that it printed, such as tcp://HOST:8786."
            ) from None


@contextlib.contextmanager
def _stop_worker_servers_on_exit(client: Any) -> Iterator[None]:
    """Stop the workers' idle fork servers after a complete run, unless a calibration will use them again.

    In that case, and after a failure, their idle timeout stops them.
    """
    yield
    if SERVER_POOL.open_block_count > 1:
        return
    with contextlib.suppress(OSError):
        client.run(_stop_idle_servers, on_error="ignore")


def _stop_idle_servers() -> None:
    SERVER_POOL.close()


class _TaskPayload:
    """The arguments of a task, in a plain class because dask traverses dataclasses and lists to find subtasks."""

    def __init__(self, cluster: ClusterExecutor, job_function: Callable[[Any, WorkerSlot], Any], job: Any) -> None:
        self.cluster, self.work, self.job = cluster, job_function, job


def _run_on_worker(payload: _TaskPayload) -> Any:
    """Check the worker's shared paths and thread count, then run the job in `payload` and return its result."""
    cluster, worker = payload.cluster, distributed.get_worker()
    for path in cluster.shared_paths:
        if not path.exists():
            raise InputError(f"the worker {worker.address} cannot access {path}. Put it on a shared file system.")
    thread_count, uses_cuda = worker.state.nthreads, cluster.device == "cuda"
    if uses_cuda and thread_count > 1:
        raise InputError(
            f"the worker {worker.address} has {thread_count} threads for one GPU. Start it with --nthreads 1."
        )
    slot = WorkerSlot(
        max(cluster.concurrent_job_count, thread_count),
        0 if uses_cuda else None,
        threading.Event(),
        _get_nanny_variables(worker),
    )
    threading.Thread(
        target=_poll_cancellation, args=(worker, worker.get_current_task(), slot.cancel_event), daemon=True
    ).start()
    try:
        return payload.work(payload.job, slot)
    finally:
        slot.cancel_event.set()


def _get_nanny_variables(worker: Any) -> tuple[str, ...]:
    """Return the names of the thread count variables that `worker` has at its nanny's default of 1.

    The default comes from dask's distributed.nanny.pre-spawn-environ setting.
    """
    return tuple(name for name in _THREAD_VARIABLES if worker.nanny and os.environ.get(name) == "1")


def _poll_cancellation(worker: Any, key: str, cancel_event: threading.Event) -> None:
    """Set `cancel_event` once the task `key` is cancelled or `worker` is closing.

    dask cannot interrupt a running task. It only changes the task's state when the client cancels it or disconnects.
    """
    while not cancel_event.wait(_POLL_SECONDS):
        task = worker.state.tasks.get(key)
        if task is None or task.state == "cancelled" or worker.status.name in ("closing", "closed"):
            cancel_event.set()


def _get_gpu_identity() -> tuple[str, str | None, str]:
    """Return (host name, Slurm job ID, first visible CUDA device) for this worker.

    The job ID is needed because Slurm numbers each job's GPUs from 0.
    """
    first_device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    return socket.gethostname(), os.environ.get("SLURM_JOB_ID"), first_device


def _require_exclusive_gpus(gpu_identities: dict[str, tuple[str, str | None, str]]) -> None:
    """Raise InputError if two workers in `gpu_identities`, keyed by worker address, have the same GPU."""
    for (host, _, gpu), worker_count in Counter(map(tuple, gpu_identities.values())).items():
        if worker_count > 1:
            raise InputError(
                f"{worker_count} workers on {host} would share GPU '{gpu}'. "
                "Start each with its own CUDA_VISIBLE_DEVICES."
            )
