"""Adapter for nnenum. A driver wraps its front end, which writes a verdict but no counterexample."""

import os
from dataclasses import replace
from pathlib import Path

from dualvnn.verifiers.adapter import (
    DRIVERS,
    NETWORK_FILE,
    RESULT_FILE,
    SPEC_FILE,
    Adapter,
    InstallLocation,
    Invocation,
    RunContext,
)
from dualvnn.verifiers.output_parsing import VerifierOutput, find_last_float, find_last_integer, read_result_file


def find_entry_point(location: InstallLocation) -> Path | None:
    """Return the nnenum package directory in the clone or the Python environment at `location`, or None."""
    front_end = location.find_file("src/nnenum/nnenum.py")
    return front_end.parent if front_end else location.find_package("nnenum")


def build_invocation(context: RunContext) -> Invocation:
    """Return the invocation of the nnenum driver, with single-threaded BLAS."""
    verifier = context.verifier
    # nnenum's options are positional: the process count, then the settings preset.
    settings = verifier.args or ((str(context.core_count),) if verifier.uses_adapter_settings else ())
    instance_args = [NETWORK_FILE, SPEC_FILE, str(context.task.timeout), RESULT_FILE]
    command = context.build_command(verifier.python, DRIVERS / "run_nnenum.py", *instance_args, *settings)
    environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # required by nnenum
    if verifier.entry.parent.name == "src":  # a clone need not be installed
        inherited_path = os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(verifier.entry.parent), inherited_path]))
    return Invocation(command, environment=environment)


def read_output(context: RunContext, log: str) -> VerifierOutput:
    """Parse the result file, and read the solve time and the star set count from `log`."""
    star_count = find_last_integer(r"^Total Stars: (\d+)", log) or 0
    return replace(
        read_result_file(context.result_path, context.task.inputs),
        solve_seconds=find_last_float(r"^Solving took (\S+) s$", log),
        branches=star_count if star_count > 1 else 0,
    )


ADAPTER = Adapter(
    find_entry_point,
    build_invocation,
    read_output,
    install_hint="Clone github.com/stanleybak/nnenum, run 'pip install .' in a .venv inside it, and give nnenum=DIR.",
    list_preloaded_modules=lambda _: (),
)
