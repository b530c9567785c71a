"""The Executor protocol, which maps a function over jobs concurrently, and its local implementation."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Event
from typing import Protocol

from dualvnn.errors import InputError
from dualvnn.verifiers import Cancelled, Device


@dataclass(frozen=True)
class WorkerSlot:
    """The resources assigned to a job on the machine that runs it."""

    concurrent_job_count: int  # jobs that run on the machine at once, including this one
    gpu: int | None  # index into the visible CUDA devices
    cancel_event: Event
    ignored_variables: tuple[str, ...] = ()  # environment variables that the verifier does not inherit


class Executor(Protocol):
    """Runs jobs concurrently, each in a WorkerSlot."""

    def map_jobs[J, R](self, job_function: Callable[[J, WorkerSlot], R], jobs: Sequence[J]) -> Generator[R]:
        """Yield `job_function(job, slot)` exactly once for each of `jobs`, in any order.

        Closing the generator cancels the remaining jobs.
        """


@dataclass(frozen=True)
class LocalExecutor:
    """Runs jobs in a thread pool. Threads suffice because each mostly waits for a verifier subprocess."""

    concurrent_job_count: int = 1
    device: Device = "cpu"

    def map_jobs[J, R](self, job_function: Callable[[J, WorkerSlot], R], jobs: Sequence[J]) -> Generator[R]:
        """Yield `job_function(job, slot)` for each of `jobs`, in completion order. With CUDA, slot i gets GPU i."""
        cancel_event, free_slots = Event(), SimpleQueue[WorkerSlot]()
        for index in range(self.concurrent_job_count):
            free_slots.put(
                WorkerSlot(self.concurrent_job_count, index if self.device == "cuda" else None, cancel_event)
            )

        def run_in_slot(job: J) -> R:
            slot = free_slots.get()
            try:
                return job_function(job, slot)
            finally:
                free_slots.put(slot)

        pool = ThreadPoolExecutor(self.concurrent_job_count)
        try:
            for future in as_completed([pool.submit(run_in_slot, job) for job in jobs]):
                yield future.result()
        except Cancelled:
            raise InputError("a verifier was terminated externally. Run again: the results so far are kept.") from None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            cancel_event.set()
            pool.shutdown()
