"""Execution of one verifier on one task: stage the files, supervise the process, and interpret its outcome."""

import contextlib
import errno
import os
import re
import signal
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

from dualvnn.errors import InputError
from dualvnn.files.reading import MB
from dualvnn.options import Device
from dualvnn.verifiers import resources
from dualvnn.verifiers.adapter import NETWORK_FILE, SPEC_FILE, Invocation, RunContext
from dualvnn.verifiers.adapters import ADAPTERS
from dualvnn.verifiers.output_parsing import OutputParseError, VerifierOutput, quote_excerpt
from dualvnn.verifiers.records import Limits, Task, Verifier, VerifierResult
from dualvnn.verifiers.supervisor import SERVER_POOL, Cancelled, Command, ProcessOutcome, Supervisor

LOG_FILE = "verifier.log"
_ERROR_PATTERN = re.compile(r"error|exception|bad_alloc", re.IGNORECASE)
# TF32 rounds operands to a 10-bit mantissa, which makes bounds unsound. The first variable disables it in cuBLAS and
# cuDNN whatever the verifier requests. NVIDIA's container images set the second to 1, which enables it in PyTorch.
_DISABLE_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}


def solve(
    verifier: Verifier,
    task: Task,
    working_directory: Path,
    limits: Limits | None = None,
    cancel: Event | None = None,
    *,
    fork_server: bool = False,
) -> VerifierResult:
    """Run `verifier` on `task` under `limits`. A failure of the verifier is returned as the verdict "error".

    `working_directory` must be exclusive to this run; only the log remains there. Setting `cancel` raises `Cancelled`.
    With `fork_server`, a verifier that supports it runs in a child of a server from SERVER_POOL.
    """
    limits = limits or Limits()
    for description, path in (("network", task.onnx), ("spec", task.spec)):
        if not path.is_file():
            raise InputError(f"cannot find the {description} {path}. Check the path.")
    if cancel and cancel.is_set():
        raise Cancelled
    log_path = working_directory.absolute() / LOG_FILE

    with _create_scratch_directory(log_path.parent) as scratch_directory:
        context = _create_context(verifier, task, limits, Path(scratch_directory), cancel)
        (context.scratch_directory / NETWORK_FILE).symlink_to(task.onnx.absolute())
        (context.scratch_directory / SPEC_FILE).symlink_to(task.spec.absolute())
        invocation = ADAPTERS[verifier.adapter].build_invocation(context)
        preloaded_modules = ADAPTERS[verifier.adapter].list_preloaded_modules(verifier) if fork_server else None
        command = replace(invocation.command, preloaded_modules=preloaded_modules)
        commands = [invocation.prepare_command, command] if invocation.prepare_command else [command]
        log_path.write_bytes(b"")
        outcome = _run_commands(context, invocation, commands, log_path)
        try:
            output, reason = _interpret_outcome(context, commands, outcome, log_path), None
        except OutputParseError as error:
            output, reason = VerifierOutput("error"), str(error)

    durations = [*outcome.durations, 0.0]
    return VerifierResult(
        verdict=output.verdict,
        log=log_path,
        wall_seconds=durations[1] if invocation.prepare_command else durations[0],
        prepare_seconds=durations[0] if invocation.prepare_command else 0.0,
        solve_seconds=output.solve_seconds,
        witness=output.witness,
        outputs=output.outputs,
        branches=output.branches,
        peak_memory=outcome.peak_memory,
        reason=reason,
    )


def supports_fork_server(verifier: Verifier) -> bool:
    """Return whether `solve` can run `verifier` through a fork server."""
    return ADAPTERS[verifier.adapter].list_preloaded_modules(verifier) is not None


@contextlib.contextmanager
def preload_fork_server(verifier: Verifier, device: Device, limits: Limits) -> Iterator[Event]:
    """Start a fork server for `verifier` in the background while the block runs, and wait for it at the end.

    A later `solve` with the same `device` and `limits`, on the first GPU, reuses that server. Setting the yielded event
    cancels the start. A failure is not reported, because `solve` meets it again.
    """
    cancel = Event()
    preloaded_modules = ADAPTERS[verifier.adapter].list_preloaded_modules(verifier)

    def start_server() -> None:
        task = Task(Path(NETWORK_FILE), Path(SPEC_FILE), 1, 1, 1, device=device, gpu=0 if device == "cuda" else None)
        with contextlib.suppress(Cancelled, InputError, OSError), tempfile.TemporaryDirectory() as directory:
            context = _create_context(verifier, task, limits, Path(directory), cancel)
            invocation = ADAPTERS[verifier.adapter].build_invocation(context)
            command = replace(invocation.command, preloaded_modules=preloaded_modules, only_starts_server=True)
            _run_commands(context, invocation, [command], Path(directory, LOG_FILE))

    with ThreadPoolExecutor(1) as thread_pool:
        future = None if preloaded_modules is None else thread_pool.submit(start_server)
        try:
            yield cancel
            if future:
                future.result()
        finally:
            cancel.set()


def _create_context(
    verifier: Verifier, task: Task, limits: Limits, scratch_directory: Path, cancel: Event | None
) -> RunContext:
    core_count = resources.compute_core_count(limits.jobs)
    memory_limit = limits.memory or resources.compute_memory_limit(limits.jobs)
    return RunContext(verifier, task, limits, scratch_directory, core_count, memory_limit, cancel)


def _run_commands(
    context: RunContext, invocation: Invocation, commands: list[Command], log_path: Path
) -> ProcessOutcome:
    """Run `commands` under a new supervisor, or under one from SERVER_POOL if the last needs a fork server."""
    environment = _build_environment(context, invocation)
    is_cold = commands[-1].preloaded_modules is None
    server_key = context.verifier.python, context.verifier.entry, context.task.gpu
    with Supervisor() if is_cold else SERVER_POOL.acquire_supervisor(server_key) as supervisor:
        return supervisor.run_commands(
            commands, environment, log_path, context.memory_limit, context.limits, context.cancel
        )


def _create_scratch_directory(working_directory: Path) -> tempfile.TemporaryDirectory[str]:
    """Create a unique directory in `working_directory`, so that a stale result file cannot be read."""
    try:
        working_directory.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="scratch-", dir=working_directory, ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(f"cannot write in {working_directory}: {error.strerror}. Choose another directory.") from None


def _build_environment(context: RunContext, invocation: Invocation) -> dict[str, str]:
    """Return the environment variables of the verifier's process."""
    path_directories = [
        str(directory) for directory in (invocation.stub_directory, context.verifier.python.parent) if directory
    ]
    environment = {
        "OMP_NUM_THREADS": str(context.core_count),
        **{name: value for name, value in os.environ.items() if name not in context.limits.ignored_variables},
        "PATH": os.pathsep.join([*path_directories, *os.get_exec_path()]),
        "PYTHONUNBUFFERED": "1",  # otherwise the log of a killed verifier is truncated
        **invocation.environment,
        **_DISABLE_TF32,
    }
    if (gpus := resources.select_visible_gpus(context.task)) is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpus
    return environment


def _interpret_outcome(
    context: RunContext, commands: list[Command], outcome: ProcessOutcome, log_path: Path
) -> VerifierOutput:
    """Return the verifier's output if `outcome` is an accepted exit, or raise OutputParseError with the reason."""
    last_command = commands[len(outcome.durations) - 1]
    is_preparation = last_command is not commands[-1]
    process_name = "the preparation" if is_preparation else "the verifier"
    match outcome.ending:
        case "hang":
            raise OutputParseError(
                f"{process_name} hung: it was killed at the hard limit of {last_command.timeout:g} s"
            )
        case "memory":
            raise OutputParseError(
                f"{process_name} ran out of memory: it was killed at the limit of {context.memory_limit / MB:,.0f} MB"
            )
        case "unstarted":
            raise OutputParseError(f"cannot start {last_command.argv[0]}: {os.strerror(outcome.status or errno.EIO)}")
        case "server_startup_timeout":
            timeout = context.limits.server_startup_timeout
            raise OutputParseError(f"the fork server did not finish importing the verifier within {timeout:g} s")
        case "server_lost":
            last_error = _format_last_error(log_path.read_bytes().decode(errors="replace"))
            raise OutputParseError(f"the verifier's fork server ended or stopped responding{last_error}")
        case "watchdog_lost":
            raise OutputParseError(f"the verifier's watchdog process ended early: {outcome.detail}")

    log = log_path.read_bytes().decode(errors="replace")
    if outcome.status < 0:
        failure = f"crashed: {signal.strsignal(-outcome.status)} (signal {-outcome.status})"
    else:
        failure = f"exited with status {outcome.status}"
    if outcome.status >= 0 and not is_preparation:
        adapter = ADAPTERS[context.verifier.adapter]
        try:
            output = adapter.read_output(context, log)
        except OutputParseError as error:
            failure = failure if outcome.status else str(error)
        else:
            # Scripts that stop their verifier with timeout(1) propagate its exit status.
            if outcome.status == 0 or output.verdict == "timeout":
                return output
            if outcome.status == adapter.unverified_exit_status and (
                output.verdict == "unknown" or output.witness is not None
            ):
                return output
    raise OutputParseError(f"{process_name} {failure}{_format_last_error(log)}")


def _format_last_error(log: str) -> str:
    """Return a message suffix that quotes the last error line of `log`, or else its last line."""
    lines = [line for line in log.splitlines()[-200:] if line.strip() and not line.startswith("$ ")]
    # A traceback indents the source that it quotes.
    error_lines = [line for line in lines if not line[0].isspace() and _ERROR_PATTERN.search(line)]
    return f"; its log says {quote_excerpt((error_lines or lines)[-1], 200)}" if lines else ""
