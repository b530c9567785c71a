"""Adapter for vibecheck, which has VNN-LIB 2.0's command line. It is under the GPL, so dualvnn never imports it."""

from dataclasses import replace
from pathlib import Path

from dualvnn.verifiers.adapter import Adapter, InstallLocation, Invocation, PypiPackage, RunContext
from dualvnn.verifiers.adapters import vnnlib2
from dualvnn.verifiers.output_parsing import VerifierOutput, find_last_float


def find_entry_point(location: InstallLocation) -> Path | None:
    """Return the vibecheck executable at `location`, or on PATH if `location` has no path, or None."""
    executable = location.find_file("bin/vibecheck", ".venv/bin/vibecheck")
    return executable or (location.find_executable("vibecheck") if location.path is None else None)


def build_invocation(context: RunContext) -> Invocation:
    """Return the standard's `verify` invocation, with vibecheck's own option for the device."""
    device_args = ("--device", "gpu" if context.task.device == "cuda" else "cpu")
    verifier = replace(context.verifier, args=(*device_args, *context.verifier.args))
    return vnnlib2.build_invocation(replace(context, verifier=verifier))


def read_output(context: RunContext, log: str) -> VerifierOutput:
    """Parse the saved standard output, and read the solve time from `log`."""
    solve_seconds = find_last_float(r"\[vibecheck\] verdict: [\w-]+ +\(([\d.]+)s\)", log)
    return replace(vnnlib2.read_output(context, log), solve_seconds=solve_seconds)


ADAPTER = Adapter(
    find_entry_point,
    build_invocation,
    read_output,
    install_hint="Run 'dualvnn verifiers install vibecheck'.",
    vnnlib_versions=("2.0",),
    unverified_exit_status=1,
    pypi_package=PypiPackage(("vibecheck-nn",), ">=3.10,<3.15", ("vibecheck.pipeline", "torch")),
)
