"""Runs a dualvnn command once for each of its file-system mutations, with a fault injected at that mutation.

Each run is a fork of one helper process, so the libraries are imported once and pytest's threads are not forked.
"""

import contextlib
import errno
import functools
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ALLOCATION_EVENTS = {"os.mkdir", "os.rename", "os.link", "os.symlink"}
DELETION_EVENTS = {"os.remove", "os.rmdir", "os.truncate"}
FAULT_NOT_REACHED = 77


def inject_faults(fault, arguments, working_directory):
    """Run `arguments` in copies of `working_directory`, and return the copies. `fault` is SIGKILL or ENOSPC."""
    request = json.dumps([fault, [str(argument) for argument in arguments], str(working_directory)])
    process = subprocess.run([sys.executable, __file__, request], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr[-3000:]
    copies = sorted(working_directory.parent.glob(f"{working_directory.name}-fault-*"))
    assert copies
    return copies


def run_with_fault(fault, fault_index, arguments):
    from dualvnn.cli.main import main

    counter, injected = itertools.count(), []

    def count_mutation():
        if next(counter) >= fault_index:
            injected.append(True)
            if fault == "SIGKILL":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def handle_audit_event(event, event_arguments):
        opens_for_writing = event == "open" and event_arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if opens_for_writing or event in ALLOCATION_EVENTS or (fault == "SIGKILL" and event in DELETION_EVENTS):
            count_mutation()
        if opens_for_writing:
            sys.setprofile(handle_profile_event)  # only until the first write, because profiling is slow

    def handle_profile_event(_frame, event, function):
        # A write raises no audit event, and a kill between open and write leaves an empty file.
        file = getattr(function, "__self__", None)
        is_write = event == "c_call" and function.__name__ == "write" and file not in (sys.stdout, sys.stderr)
        if is_write and hasattr(file, "name"):
            sys.setprofile(None)
            count_mutation()

    sys.argv = ["dualvnn", *arguments]
    sys.addaudithook(handle_audit_event)
    try:
        main()
    except SystemExit as exit_request:
        os._exit((exit_request.code or 0) if injected or exit_request.code else FAULT_NOT_REACHED)


def run_all_faults(fault, arguments, working_directory):
    from dualvnn.cli.main import main
    from dualvnn.submission import pipeline

    # One run without a fault, so that the forks inherit its imports and its wheel.
    pipeline.build_wheel = functools.cache(pipeline.build_wheel)
    sys.argv = ["dualvnn", *arguments]
    os.chdir(shutil.copytree(working_directory, f"{working_directory}-warm-up"))
    with contextlib.suppress(SystemExit):
        main()
    for fault_index in range(1000):
        copy = Path(shutil.copytree(working_directory, f"{working_directory}-fault-{fault_index:03}", symlinks=True))
        if (pid := os.fork()) == 0:
            os.chdir(copy)
            run_with_fault(fault, fault_index, arguments)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if exit_code == FAULT_NOT_REACHED:
            shutil.rmtree(copy)
            return
        assert exit_code in ((-signal.SIGKILL,) if fault == "SIGKILL" else (0, 2)), exit_code
    raise AssertionError("the command never finished")


if __name__ == "__main__":
    run_all_faults(*json.loads(sys.argv[1]))
