"""The process between dualvnn and a verifier. It enforces the limits even if dualvnn is busy, stopped or dead.

Each line of JSON on its input is a request. It runs the request's commands, kills every process that they started,
and writes the outcome as a line of JSON. A command with `preloaded_modules` runs in a child of a fork server, which
the watchdog keeps for later requests. The watchdog exits when it is idle, when its input closes or when its parent
changes; the last two happen when dualvnn dies. Memory is sampled, because CUDA reserves far more address space than
an rlimit could allow.

It runs as a script and imports nothing of dualvnn, so that it starts in a few hundredths of a second.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

POLL_SECONDS = 0.02
RESCAN_SECONDS = 0.2  # finding descendants reads the whole process table
KILL_TIMEOUT_SECONDS = 30.0  # a process that is blocked in a device driver ignores even SIGKILL
SERVER_REPLY_TIMEOUT_SECONDS = 10.0  # for a fork, and for the exit status of a killed child
IDLE_TIMEOUT_SECONDS = 60.0
_FORK_SERVER = Path(__file__).with_name("drivers") / "fork_server.py"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

type Json = dict[str, Any]


class CommandAborted(Exception):
    """A command ended without an exit status. The arguments are the outcome's `ending` and `status`."""


class BoundedFile:
    """Stores the start and the end of a stream, `limit` bytes in all. The start is written at once."""

    def __init__(self, path: str, limit: int) -> None:
        self._file = Path(path).open("wb", buffering=0)  # noqa: SIM115
        self._head_capacity = self._tail_capacity = limit // 2
        self._tail = bytearray()
        self._dropped_count = 0

    def write(self, data: bytes) -> None:
        """Write `data` while the first half of the limit lasts, and buffer the latest bytes after that."""
        head = data[: self._head_capacity]
        self._file.write(head)
        self._head_capacity -= len(head)
        self._tail += data[len(head) :]
        excess = max(0, len(self._tail) - self._tail_capacity)
        del self._tail[:excess]
        self._dropped_count += excess

    def close(self) -> None:
        """Write the count of dropped bytes and the buffered end, and close the file."""
        if self._dropped_count:
            self._file.write(f"\n[dualvnn: {self._dropped_count:,} bytes left out]\n".encode())
        self._file.write(self._tail)
        self._file.close()


class ProcessTree:
    """Every descendant of this process except a ready fork server. Linux reparents orphans to this process."""

    def __init__(self) -> None:
        self.excluded_pid: int | None = None
        self._members: set[psutil.Process] = set()
        self._scan_time = 0.0

    def scan_members(self) -> None:
        """Add the current descendants to the members, and remove the processes that have ended."""
        known = {member for member in self._members if member.is_running()}
        members = known | set(psutil.Process().children(recursive=True))
        self._members = {member for member in members if member.pid != self.excluded_pid}
        self._scan_time = time.monotonic()

    def measure_memory(self, limit: int) -> int:
        """Return the members' resident bytes. Above `limit`, shared pages are counted once, which is slower."""
        if time.monotonic() - self._scan_time > RESCAN_SECONDS:
            self.scan_members()
        resident = sum(_read_memory(member, proportional=False) for member in self._members)
        if resident <= limit:
            return resident
        # The server has the other share of the pages that the child inherited.
        servers = [child for child in psutil.Process().children() if child.pid == self.excluded_pid]
        return sum(_read_memory(process, proportional=True) for process in (*self._members, *servers))

    def kill_members(self, process_group: int | None, timeout: float = KILL_TIMEOUT_SECONDS) -> bool:
        """Kill and reap every member, and return whether all were gone within `timeout` seconds."""
        if process_group:
            with contextlib.suppress(OSError):
                os.killpg(process_group, signal.SIGKILL)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            self.scan_members()
            if not self._members:
                return True
            for member in self._members:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            time.sleep(0.002)
        return False


class ForkServer:
    """The watchdog's connection to drivers/fork_server.py. Its children inherit its output pipes."""

    def __init__(self, command: Json, environment: dict[str, str]) -> None:
        self.key = self.compute_key(command, environment)
        self.replies: Json = {}
        self.is_connected = True
        self.reply_descriptor, write_descriptor = os.pipe()
        python, script = command["argv"][:2]
        argv = [python, str(_FORK_SERVER), str(write_descriptor), script, *command["preloaded_modules"]]
        try:
            self.process = _start_process(command | {"argv": argv}, environment, subprocess.PIPE, (write_descriptor,))
        except OSError:
            os.close(self.reply_descriptor)
            raise
        finally:
            os.close(write_descriptor)

    @staticmethod
    def compute_key(command: Json, environment: dict[str, str]) -> object:
        """Return the settings that a child inherits. A server can run only the commands that have its key."""
        return command["argv"][:2], command["preloaded_modules"], bool(command["stdout_path"]), environment

    def request_child(self, command: Json) -> None:
        """Ask the server to fork a child for `command`, and discard the earlier replies."""
        assert self.process.stdin
        self.replies = {}
        request = {"argv": command["argv"][1:], "directory": command["directory"]}
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()

    def receive_replies(self, timeout: float = 0) -> Json:
        """Return the replies to the latest request, after waiting up to `timeout` seconds for another."""
        if self.is_connected and select.select([self.reply_descriptor], [], [], timeout)[0]:
            data = os.read(self.reply_descriptor, 1 << 16)  # a reply is shorter than PIPE_BUF, so it arrives whole
            self.is_connected = bool(data)
            for line in data.splitlines():
                self.replies |= json.loads(line)
        return self.replies

    def close(self) -> None:
        """Close the pipes to the server."""
        os.close(self.reply_descriptor)
        for pipe in filter(None, (self.process.stdin, self.process.stdout, self.process.stderr)):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()


class Watchdog:
    """The state that lasts from one request to the next."""

    def __init__(self) -> None:
        self.tree = ProcessTree()
        self.server: ForkServer | None = None
        self._parent_pid = os.getppid()
        self._is_signalled = False

    @property
    def is_cancelled(self) -> bool:
        """Whether a termination signal has arrived or the parent process has ended."""
        return self._is_signalled or os.getppid() != self._parent_pid

    def handle_signal(self, *_: object) -> None:
        """Record a termination signal."""
        self._is_signalled = True

    def serve_requests(self) -> None:
        """Run each request from standard input, then kill all descendants."""
        try:
            while self._wait_for_input() and (line := sys.stdin.readline()).endswith("\n"):
                _send_message({"accepted": True})
                _send_message(RequestRunner(self, json.loads(line)).run_commands())
        finally:
            self.stop_server()

    def stop_server(self) -> None:
        """Kill every descendant, the fork server included."""
        self.tree.excluded_pid = None
        self.tree.kill_members(None)
        if self.server:
            self.server.close()
        self.server = None

    def _wait_for_input(self) -> bool:
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        while not self.is_cancelled and time.monotonic() < deadline:
            if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
                return True
        return False


class RequestRunner:
    """Runs the commands of one request, with its log and its limits."""

    def __init__(self, watchdog: Watchdog, request: Json) -> None:
        self._watchdog, self._request = watchdog, request
        self._log = BoundedFile(request["log_path"], request["log_bytes"])
        self._files = [self._log]
        self._sinks: dict[int, list[BoundedFile]] = {}  # by pipe descriptor
        self._processes: list[subprocess.Popen[bytes]] = []  # referenced so that their pipes stay open
        self._process_group: int | None = None  # of the latest command; an earlier one's number may have been reused
        self._peak_memory = 0
        self._startup_seconds = 0.0

    def run_commands(self) -> Json:
        """Run the commands in order until one fails. Processes that one leaves running stay until the last ends."""
        durations = []
        try:
            for command in self._request["commands"]:
                start_time, self._startup_seconds = time.monotonic(), 0.0
                ending, status = self._run_command(command)
                durations.append(time.monotonic() - start_time - self._startup_seconds)
                if (ending, status) != ("exit", 0):
                    break
        finally:
            self._release_resources()
        return {"ending": ending, "status": status, "durations": durations, "peak_memory": self._peak_memory}

    def _run_command(self, command: Json) -> tuple[str, int]:
        self._log.write(os.fsencode(f"$ {command['command_line']}\n"))
        try:
            if command["preloaded_modules"] is None:
                return "exit", self._run_cold_command(command)
            if command["only_starts_server"]:
                if not self._find_server(command):
                    self._start_server(command).replies["status"] = 0  # it has no child to reap
                return "exit", 0
            return "exit", self._run_forked_command(command)
        except CommandAborted as abort:
            return abort.args[0], abort.args[1]

    def _run_cold_command(self, command: Json) -> int:
        try:
            process = _start_process(command, self._request["environment"], subprocess.DEVNULL)
        except OSError as error:
            raise CommandAborted("unstarted", error.errno or 0) from None
        self._processes.append(process)
        self._process_group = process.pid
        self._attach_output(process, command)
        if not self._wait_until(lambda: process.poll() is not None, command["timeout"]):
            raise CommandAborted("hang", 0)
        return process.returncode

    def _run_forked_command(self, command: Json) -> int:
        start_time = time.monotonic()
        try:
            server = self._fork_child(command)
        finally:
            self._startup_seconds = time.monotonic() - start_time
        self._process_group = server.replies["pid"]
        _send_message({"group": self._process_group})
        self._watchdog.tree.scan_members()
        if not self._wait_for_reply(server, "status", command["timeout"]):
            raise CommandAborted("hang" if server.is_connected else "server_lost", 0)
        return int(server.replies["status"])

    def _fork_child(self, command: Json) -> ForkServer:
        """Return a server that has forked a child for `command`. A dead or unresponsive server is replaced."""
        if server := self._find_server(command):
            self._attach_output(server.process, command)
            server.request_child(command)
            if self._wait_for_reply(server, "pid", SERVER_REPLY_TIMEOUT_SECONDS):
                return server
        server = self._start_server(command)
        server.request_child(command)
        if not self._wait_for_reply(server, "pid", SERVER_REPLY_TIMEOUT_SECONDS):
            raise CommandAborted("server_lost", 0)
        return server

    def _find_server(self, command: Json) -> ForkServer | None:
        server = self._watchdog.server
        return (
            server if server and server.key == ForkServer.compute_key(command, self._request["environment"]) else None
        )

    def _start_server(self, command: Json) -> ForkServer:
        self._stop_server()
        try:
            self._watchdog.server = server = ForkServer(command, self._request["environment"])
        except OSError as error:
            raise CommandAborted("unstarted", error.errno or 0) from None
        self._attach_output(server.process, command)
        if not self._wait_for_reply(server, "ready", self._request["server_startup_timeout"]):
            raise CommandAborted("server_startup_timeout" if server.is_connected else "server_lost", 0)
        self._watchdog.tree.excluded_pid = server.process.pid
        return server

    def _stop_server(self) -> None:
        if self._watchdog.server:
            self._drain_output()
            self._sinks.clear()
            self._watchdog.stop_server()

    def _wait_for_reply(self, server: ForkServer, name: str, timeout: float) -> bool:
        def is_answered_or_closed() -> bool:
            return name in server.receive_replies() or not server.is_connected

        return self._wait_until(is_answered_or_closed, timeout, server.reply_descriptor) and name in server.replies

    def _wait_until(self, condition: Callable[[], bool], timeout: float, *wake_descriptors: int) -> bool:
        """Copy output and enforce the memory limit until `condition` is true. Return False after `timeout` seconds."""
        deadline, sample_time = time.monotonic() + timeout, 0.0
        while not condition():
            readable = self._copy_output(POLL_SECONDS, sys.stdin.fileno(), *wake_descriptors)
            if sys.stdin.fileno() in readable or self._watchdog.is_cancelled:
                raise CommandAborted("cancelled", 0)
            now = time.monotonic()
            if now > deadline:
                return False
            if now - sample_time >= POLL_SECONDS:
                memory_limit = self._request["memory_limit"]
                self._peak_memory = max(self._peak_memory, self._watchdog.tree.measure_memory(memory_limit))
                sample_time = time.monotonic()
                if self._peak_memory > memory_limit:
                    raise CommandAborted("memory", 0)
        return True

    def _attach_output(self, process: subprocess.Popen[bytes], command: Json) -> None:
        for pipe in filter(None, (process.stdout, process.stderr)):
            self._sinks[pipe.fileno()] = [self._log]
        if command["stdout_path"] and process.stdout:
            self._files.append(BoundedFile(command["stdout_path"], self._request["stdout_bytes"]))
            self._sinks[process.stdout.fileno()].append(self._files[-1])

    def _copy_output(self, timeout: float, *other_descriptors: int) -> list[int]:
        """Wait up to `timeout` seconds, copy pending output to its files, and return the readable descriptors."""
        readable, _, _ = select.select([*self._sinks, *other_descriptors], [], [], timeout)
        for descriptor in self._sinks.keys() & readable:
            if data := os.read(descriptor, 1 << 16):
                for sink in self._sinks[descriptor]:
                    sink.write(data)
            else:
                del self._sinks[descriptor]
        return readable

    def _drain_output(self) -> None:
        deadline = time.monotonic() + 1
        while self._copy_output(0) and time.monotonic() < deadline:
            pass

    def _release_resources(self) -> None:
        """Kill the request's processes and close its files. The server stays only if it has reaped its child."""
        tree, server = self._watchdog.tree, self._watchdog.server
        keeps_server = False
        if server and tree.excluded_pid and not self._watchdog.is_cancelled:
            keeps_server = tree.kill_members(self._process_group, SERVER_REPLY_TIMEOUT_SECONDS)
            if keeps_server and "status" not in server.replies:
                keeps_server = "status" in server.receive_replies(SERVER_REPLY_TIMEOUT_SECONDS)
        if not keeps_server:
            tree.excluded_pid = None
            tree.kill_members(self._process_group)
            self._stop_server()
        self._drain_output()
        for file in self._files:
            file.close()


def _start_process(
    command: Json, environment: dict[str, str], stdin: int, inherited_descriptors: tuple[int, ...] = ()
) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        command["argv"],
        cwd=command["directory"],
        env=environment,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE if command["stdout_path"] else subprocess.STDOUT,
        pass_fds=inherited_descriptors,
        start_new_session=True,
        preexec_fn=_configure_child,
    )
    _send_message({"group": process.pid})
    return process


def _read_memory(process: psutil.Process, *, proportional: bool) -> int:
    """Return the resident bytes of `process`. If `proportional`, each shared page is divided among its users."""
    if proportional:
        with contextlib.suppress(psutil.Error, AttributeError):  # only Linux has the proportional size
            return int(process.memory_full_info().pss)
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0


def _set_process_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _configure_child() -> None:
    """Make this process die with the watchdog, dump no core, and be the first target of the kernel's OOM killer."""
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _send_message(message: Json) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(message).encode() + b"\n")


def main() -> None:
    """Become the subreaper of all descendants, and serve requests."""
    watchdog = Watchdog()
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, watchdog.handle_signal)
    watchdog.serve_requests()


if __name__ == "__main__":
    main()
