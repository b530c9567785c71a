"""Measure the time and memory of subprocesses, and format Markdown tables."""

import contextlib
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

DUALVNN = Path(sys.executable).with_name("dualvnn")
# Without cached bytecode, a program that runs from its checkout would be compiled again at every start.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


class ProcessMeasurement(NamedTuple):
    """The wall time, peak resident memory and CPU time of one process."""

    seconds: float
    peak_bytes: int  # of the largest process; on Linux never less than the caller's own peak
    cpu_seconds: float  # including child processes
    own_cpu_seconds: float  # excluding child processes; NaN if the operating system does not report it


def measure_process(command: list[object], cwd: Path | None = None) -> ProcessMeasurement:
    """Run `command` in `cwd` and return its resource usage. Exit with its output if it fails."""
    os.sync()  # flush pending writes, so that they do not slow this run
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=_ENVIRONMENT, stdout=output, stderr=output)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # reaping would discard its own CPU times
        seconds, own_cpu_seconds = time.perf_counter() - start, math.nan
        with contextlib.suppress(psutil.Error):
            own_cpu_seconds = sum(psutil.Process(process.pid).cpu_times()[:2])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read().decode(errors='replace')[-2000:]}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return ProcessMeasurement(seconds, peak_bytes, usage.ru_utime + usage.ru_stime, own_cpu_seconds)


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table with the column names `header` and the cells `rows`."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
