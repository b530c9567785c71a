"""Adapter for Marabou: through maraboupy if it is installed, else through the Marabou executable.

The executable is the fallback, because it prints counterexamples to only six decimals. It also gets the network without
the driver's repairs and scaling, so its `unsat` is accepted only if the driver finds that none is needed.
"""

import math
import re
import sys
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
    PypiPackage,
    RunContext,
    find_managed_python,
)
from dualvnn.verifiers.output_parsing import (
    OutputParseError,
    VerifierOutput,
    build_sat_output,
    find_last_float,
    find_last_integer,
    read_result_file,
)
from dualvnn.verifiers.records import Verifier

DRIVER = DRIVERS / "run_marabou.py"
CHECK_DRIVER = DRIVERS / "check_marabou_executable.py"
EXECUTABLE_CHECK_FILE = "executable_check.txt"
NO_MERGE_FLAG = (
    "--no-merge-ws-layers"  # Marabou 2.0 adds a bias twice when it merges a layer that has two source layers
)


def find_entry_point(location: InstallLocation) -> Path | None:
    """Return the Marabou executable or the maraboupy package directory at `location`, or None."""
    entry_point = location.find_file("Marabou", "build/Marabou") or location.find_package("maraboupy")
    return entry_point or (location.find_executable("Marabou") if location.path is None else None)


def build_invocation(context: RunContext) -> Invocation:
    """Return the invocation of the maraboupy driver, or of the executable preceded by its soundness check."""
    verifier = context.verifier
    timeout = str(math.ceil(context.task.timeout))  # Marabou takes an integer, and 0 disables the timeout
    if verifier.entry.is_dir():
        return Invocation(
            context.build_command(
                verifier.python, DRIVER, NETWORK_FILE, SPEC_FILE, RESULT_FILE, timeout, *verifier.args
            )
        )
    return Invocation(
        context.build_command(
            verifier.entry, NETWORK_FILE, SPEC_FILE, "--timeout", timeout, NO_MERGE_FLAG, *verifier.args
        ),
        prepare_command=context.build_command(
            _find_check_python(verifier), CHECK_DRIVER, NETWORK_FILE, SPEC_FILE, EXECUTABLE_CHECK_FILE
        ),
    )


def _find_check_python(verifier: Verifier) -> Path:
    """Return the interpreter for the soundness check.

    The order of precedence is: the configured one, the executable's, that of `dualvnn verifiers install`.
    """
    if verifier.python != Path(sys.executable):
        return verifier.python
    environment = verifier.entry.resolve().parent.parent
    if (environment / "pyvenv.cfg").is_file():
        return environment / "bin/python"
    return find_managed_python("marabou") or verifier.python


def read_output(context: RunContext, log: str) -> VerifierOutput:
    """Parse the driver's result file or the executable's `log`.

    Raise OutputParseError if the executable reports `unsat` on an instance that failed the soundness check.
    """
    if context.verifier.entry.is_dir():
        return replace(
            read_result_file(context.result_path, context.task.inputs),
            solve_seconds=find_last_float(r"^Solving took (\S+) s$", log),
            branches=find_last_integer(r"^Splits: (\d+)$", log),
        )
    milliseconds = find_last_integer(r"Total time elapsed: (\d+) milli", log)
    output = _parse_executable_log(log, context.task.inputs)
    if output.verdict == "unsat" and (
        discrepancy := (context.scratch_directory / EXECUTABLE_CHECK_FILE).read_text(encoding="utf-8")
    ):
        raise OutputParseError(
            f"reported unsat, but the Marabou executable may be unsound on this instance: {discrepancy}. "
            "Run Marabou through maraboupy (marabou=ENVIRONMENT), or use another verifier"
        )
    return replace(
        output,
        solve_seconds=None if milliseconds is None else milliseconds / 1000,
        branches=find_last_integer(r"Number of splits: (\d+)", log),
    )


def _parse_executable_log(log: str, input_count: int) -> VerifierOutput:
    """Parse the last verdict in `log` and, for `sat`, the assignment that follows it."""
    verdicts = list(re.finditer(r"^(sat|unsat|Timeout|Unknown)$", log, re.MULTILINE))
    if not verdicts:
        raise OutputParseError("produced no result")
    match verdicts[-1][1]:
        case "unsat":
            return VerifierOutput("unsat")
        case "Timeout":
            return VerifierOutput("timeout")
        case "Unknown":
            return VerifierOutput("unknown")
    assignment_text = log[verdicts[-1].end() :]
    witness, outputs = (re.findall(rf"^\t{prefix}\d+ = (\S+)$", assignment_text, re.MULTILINE) for prefix in "xy")
    return build_sat_output(witness, outputs, input_count)


ADAPTER = Adapter(
    find_entry_point,
    build_invocation,
    read_output,
    install_hint="Run 'dualvnn verifiers install marabou'.",
    # maraboupy has no build for a Python after 3.11, and imports the other three without declaring them.
    pypi_package=PypiPackage(("maraboupy", "numpy", "onnx", "onnxruntime"), "3.11", ("maraboupy.Marabou",)),
    list_preloaded_modules=lambda verifier: ("run_marabou",) if verifier.entry.is_dir() else None,
)
