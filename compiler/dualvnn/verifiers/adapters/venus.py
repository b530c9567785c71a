"""Adapter for Venus. It runs the __main__.py of the repository."""

import math
from dataclasses import replace
from pathlib import Path

from dualvnn.verifiers.adapter import (
    NETWORK_FILE,
    RESULT_FILE,
    SPEC_FILE,
    Adapter,
    InstallLocation,
    Invocation,
    RunContext,
)
from dualvnn.verifiers.output_parsing import VerifierOutput, find_last_float, read_result_file


def find_entry_point(location: InstallLocation) -> Path | None:
    """Return __main__.py of the Venus clone at `location`, or None."""
    script = location.find_file("__main__.py")
    return script if script and (script.parent / "venus").is_dir() else None


def build_invocation(context: RunContext) -> Invocation:
    """Return the invocation of __main__.py, with the timeout rounded up to an integer number of seconds."""
    verifier = context.verifier
    # Venus overrides its splitting options from the network's size, so the adapter sets only the worker count.
    settings = ["--ver_proc_num", str(context.core_count)] if verifier.uses_adapter_settings else []
    file_args = ["--net", NETWORK_FILE, "--spec", SPEC_FILE, "--sumfile", RESULT_FILE]
    limit_args = ["--timeout", str(math.ceil(context.task.timeout))]
    return Invocation(
        context.build_command(verifier.python, verifier.entry, *file_args, *limit_args, *settings, *verifier.args)
    )


def read_output(context: RunContext, log: str) -> VerifierOutput:
    """Parse the result file, and read the solve time from `log`."""
    output = read_result_file(context.result_path, context.task.inputs)
    return replace(output, solve_seconds=find_last_float(r"Total Time: (\S+)", log))


ADAPTER = Adapter(
    find_entry_point,
    build_invocation,
    read_output,
    install_hint="Clone github.com/vas-group-imperial/venus2, install the packages of its Pipfile in a .venv "
    "inside it, and give venus=DIR. Its complete search needs gurobipy 11 and a licence.",
)
