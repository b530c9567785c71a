"""Run commands under limits of time, memory and log size, and leave no process behind.

A watchdog process enforces the limits, so they hold even while the caller is busy, stopped or dead. Nothing here sets
a signal handler, so any thread may run commands.
"""

import contextlib
import json
import os
import selectors
import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Lock
from typing import Any, Literal, Self

from dualvnn.verifiers.records import Limits

STDOUT_BYTES = 64_000_000
_WATCHDOG_SCRIPT = Path(__file__).with_name("watchdog.py")
_CANCEL_POLL_SECONDS = 0.1


class Cancelled(Exception):
    """The run was stopped on request, so it has no result. Its processes have ended."""


@dataclass(frozen=True)
class Command:
    """A process to run in `directory`, for at most `timeout` seconds."""

    argv: Sequence[str | Path]
    directory: Path
    timeout: float
    stdout_path: Path | None = None  # receives standard output alone, in addition to the log
    preloaded_modules: Sequence[str] | None = None  # if set, `argv` is PYTHON SCRIPT ..., and a fork server runs it
    only_starts_server: bool = False  # start that fork server, and run nothing


@dataclass(frozen=True)
class ProcessOutcome:
    """How the last command that was started ended."""

    ending: Literal["exit", "hang", "memory", "unstarted", "watchdog_lost", "server_lost", "server_startup_timeout"]
    status: int  # "exit": the exit status, or the negated signal number; "unstarted": the errno
    durations: Sequence[float]  # seconds for each command that was started, without a fork server's start-up
    peak_memory: int = 0  # bytes
    detail: str = ""  # "watchdog_lost": the last line of its output


class Supervisor:
    """A watchdog process and any fork server that it holds. It runs one request at a time, until it is closed."""

    def __init__(self) -> None:
        self._watchdog: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_commands(
        self,
        commands: Sequence[Command],
        environment: Mapping[str, str],
        log_path: Path,
        memory_limit: int,
        limits: Limits,
        cancel: Event | None = None,
    ) -> ProcessOutcome:
        """Run `commands` in order until one fails. Setting `cancel` from any thread raises `Cancelled` here."""
        request = {
            "commands": [_serialise_command(command) for command in commands],
            "environment": dict(environment),
            "log_path": str(log_path),
            "log_bytes": limits.log_bytes,
            "stdout_bytes": STDOUT_BYTES,
            "memory_limit": memory_limit,
            "server_startup_timeout": limits.server_startup_timeout,
        }
        start_time, is_reused = time.monotonic(), self._watchdog is not None
        try:
            messages, detail = self._exchange_messages(request, cancel or Event())
            if is_reused and not messages:  # it had exited while idle
                self.close()
                messages, detail = self._exchange_messages(request, cancel or Event())
            if messages and messages[-1].get("ending") == "cancelled":
                raise Cancelled
        except BaseException:
            self.close()
            raise
        if messages and "ending" in messages[-1]:
            return ProcessOutcome(**messages[-1])
        exit_status = self.close()
        for process_group in [message["group"] for message in messages if "group" in message][-1:]:
            with contextlib.suppress(OSError):
                os.killpg(process_group, signal.SIGKILL)
        durations = [time.monotonic() - start_time]
        return ProcessOutcome("watchdog_lost", 0, durations, detail=detail or f"status {exit_status}")

    def close(self) -> int | None:
        """Stop the watchdog and all its descendants, and return its exit status if it was started."""
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is None:
            return None
        assert watchdog.stdin and watchdog.stdout
        watchdog.terminate()  # closing its input is not enough: a fork of this process may hold the pipe open
        with contextlib.suppress(BrokenPipeError):
            watchdog.stdin.close()
        with watchdog.stdout:
            return watchdog.wait()

    def _exchange_messages(self, request: dict[str, Any], cancel: Event) -> tuple[list[dict[str, Any]], str]:
        """Send `request`. Return the watchdog's messages up to its outcome or exit, and its last other line."""
        if self._watchdog is None:
            # Its own session keeps Ctrl-C, and a kill of our process group, away from the watchdog.
            self._watchdog = subprocess.Popen(
                [sys.executable, "-P", _WATCHDOG_SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        assert self._watchdog.stdin and self._watchdog.stdout
        with contextlib.suppress(BrokenPipeError):
            self._watchdog.stdin.write(json.dumps(request).encode() + b"\n")
            self._watchdog.stdin.flush()
        messages, detail = [], ""
        for line in _read_lines(self._watchdog.stdout.fileno(), cancel):
            if not line.startswith('{"'):
                detail = line
                continue
            messages.append(json.loads(line))
            if "ending" in messages[-1]:
                break
        return messages, detail


class ServerPool:
    """Idle supervisors, kept so that later jobs reuse their fork servers. It is thread-safe.

    As a context manager it can be nested, and it stops its servers when the outermost block ends. Outside any block, an
    idle server stops after the watchdog's idle timeout.
    """

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[Supervisor]] = defaultdict(list)
        self._lock = Lock()
        self.open_block_count = 0

    def __enter__(self) -> Self:
        with self._lock:
            self.open_block_count += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.open_block_count -= 1
            is_outermost = not self.open_block_count
        if is_outermost:
            self.close()

    @contextlib.contextmanager
    def acquire_supervisor(self, key: Hashable) -> Iterator[Supervisor]:
        """Yield an idle supervisor that last served `key`, or else a new one."""
        with self._lock:
            supervisor = self._idle[key].pop() if self._idle[key] else Supervisor()
        try:
            yield supervisor
        finally:
            with self._lock:
                self._idle[key].append(supervisor)

    def close(self) -> None:
        """Stop the idle supervisors."""
        with self._lock:
            supervisors = [supervisor for idle in self._idle.values() for supervisor in idle]
            self._idle.clear()
        for supervisor in supervisors:
            supervisor.close()


SERVER_POOL = ServerPool()


def _serialise_command(command: Command) -> dict[str, Any]:
    argv = [str(part) for part in command.argv]
    return {
        "argv": argv,
        "command_line": shlex.join(argv),
        "directory": str(command.directory),
        "timeout": command.timeout,
        "stdout_path": command.stdout_path and str(command.stdout_path),
        "preloaded_modules": command.preloaded_modules,
        "only_starts_server": command.only_starts_server,
    }


def _read_lines(descriptor: int, cancel: Event) -> Iterator[str]:
    """Yield complete lines until the end of the file. Raise `Cancelled` once `cancel` is set."""
    pending = b""
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        while not cancel.is_set():
            if not selector.select(_CANCEL_POLL_SECONDS):
                continue
            if not (data := os.read(descriptor, 1 << 16)):
                return
            *lines, pending = (pending + data).split(b"\n")
            yield from (line.decode(errors="replace") for line in lines)
    raise Cancelled
