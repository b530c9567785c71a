"""Adapter for VNN-LIB 2.0's command line: SOLVER verify SPEC --network N=MODEL --timeout SECONDS.

The standard requires a solver to refuse an element type for which it is not sound. One that is sound only over the
reals lists `real` in `SOLVER supports --onnx-element-types`, and gets a copy of the spec that declares `real`.
"""

import math
import os
from pathlib import Path

from dualvnn.errors import InputError
from dualvnn.files.reading import MB, read_text
from dualvnn.verifiers.adapter import NETWORK_FILE, SPEC_FILE, Adapter, InstallLocation, Invocation, RunContext
from dualvnn.verifiers.output_parsing import VerifierOutput, read_result_file
from dualvnn.verifiers.supervisor import Command, Supervisor
from dualvnn.vnnlib.parser import list_networks
from dualvnn.vnnlib.syntax import SpecError, replace_element_types

_REAL_SPEC = "spec-real.vnnlib"
_SUPPORTS_TIMEOUT = 60.0

# Caches the responses to `supports`, since a solver's start-up can take longer than an easy instance.
_element_type_cache: dict[tuple[object, ...], frozenset[str]] = {}


def find_entry_point(location: InstallLocation) -> Path | None:
    """Return the path of `location` if it is an executable file, else None."""
    executable = location.find_file()
    return executable if executable and os.access(executable, os.X_OK) else None


def build_invocation(context: RunContext) -> Invocation:
    """Return the invocation of the `verify` subcommand, with standard output saved as the result file."""
    verifier, task = context.verifier, context.task
    spec_text = read_text(task.spec, "spec", 1000 * MB)
    network_name, declared_types = _parse_network(task.spec, spec_text)
    options = ["--network", f"{network_name}={NETWORK_FILE}", "--timeout", str(math.ceil(task.timeout))]
    # The standard has no option for a settings file. Solvers that accept one expect it before the subcommand.
    config = ["--config", str(verifier.config)] if verifier.config else []
    solver_argv = [str(verifier.entry), *config]
    spec_name = _select_spec(context, solver_argv, spec_text, declared_types)
    return Invocation(
        context.build_command(
            *solver_argv, "verify", spec_name, *options, *verifier.args, stdout_path=context.result_path
        )
    )


def read_output(context: RunContext, log: str) -> VerifierOutput:
    """Parse the solver's saved standard output."""
    return read_result_file(context.result_path, context.task.inputs)


def _select_spec(context: RunContext, solver_argv: list[str], spec_text: str, declared_types: set[str]) -> str:
    """Return the name of the spec to pass: the original, or a copy over `real` if the solver needs that."""
    # Over `real`, an integer tensor would also take fractional values.
    if not all("float" in element_type for element_type in declared_types):
        return SPEC_FILE
    supported_types = _query_element_types(context, solver_argv)
    if declared_types <= supported_types or "real" not in supported_types:
        return SPEC_FILE
    try:
        (context.scratch_directory / _REAL_SPEC).write_text(replace_element_types(spec_text, "real"), encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"cannot write {context.scratch_directory / _REAL_SPEC}: {error.strerror}. "
            "Choose another directory for results."
        ) from None
    return _REAL_SPEC


def _query_element_types(context: RunContext, solver_argv: list[str]) -> frozenset[str]:
    """Return the element types that the solver lists. The set is empty if `supports` fails."""
    verifier, limits = context.verifier, context.limits
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(verifier.python.parent), *os.get_exec_path()]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    try:
        file_states = [(path, path.stat().st_ctime_ns) for path in (verifier.entry, verifier.config) if path]
    except OSError:  # the run itself reports the missing file
        return frozenset()
    cache_key = (*file_states, frozenset(environment.items()))
    if cache_key not in _element_type_cache:
        response_path = context.scratch_directory / "supports.txt"
        timeout = min(_SUPPORTS_TIMEOUT, limits.compute_hard_timeout(context.task.timeout))
        command = Command(
            [*solver_argv, "supports", "--onnx-element-types"], context.scratch_directory, timeout, response_path
        )
        log_path = response_path.with_suffix(".log")
        with Supervisor() as supervisor:
            outcome = supervisor.run_commands(
                [command], environment, log_path, context.memory_limit, limits, context.cancel
            )
        if (outcome.ending, outcome.status) != ("exit", 0):
            return frozenset()
        _element_type_cache[cache_key] = frozenset(
            map(str.strip, response_path.read_text(errors="replace").splitlines())
        )
    return _element_type_cache[cache_key]


def _parse_network(spec: Path, spec_text: str) -> tuple[str, set[str]]:
    """Return the name and the element types of the one network in `spec_text`. Errors name the path `spec`."""
    try:
        networks = list_networks(spec_text)
    except SpecError as error:
        raise InputError(f"the spec {spec} {error}") from None
    if len(networks) != 1:
        raise InputError(
            f"the spec {spec} declares {len(networks)} networks, and this verifier needs VNN-LIB 2.0 with one. "
            "Compile with --vnnlib 2.0."
        )
    return networks[0]


ADAPTER = Adapter(
    find_entry_point,
    build_invocation,
    read_output,
    install_hint="Give vnnlib2=EXECUTABLE, for any verifier with VNN-LIB 2.0's command line.",
    vnnlib_versions=("2.0",),
    accepts_config=True,
    unverified_exit_status=1,  # vibecheck's convention
    is_generic=True,
)
