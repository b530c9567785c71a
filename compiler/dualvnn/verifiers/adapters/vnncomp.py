"""Adapter for any verifier with VNN-COMP's prepare_instance.sh and run_instance.sh.

The scripts assume a dedicated machine, and many begin with `killall python3`. The supervisor already terminates
leftover processes, so stubs make `killall` and `pkill` no-ops. Scripts that reconfigure the machine through `sudo` are
rejected before they run, and a `sudo` stub on PATH fails the calls that the static scan cannot detect.
"""

import math
import os
import re
from pathlib import Path

from dualvnn.errors import InputError
from dualvnn.verifiers.adapter import Adapter, InstallLocation, Invocation, RunContext
from dualvnn.verifiers.output_parsing import OutputParseError, VerifierOutput, quote_excerpt, read_result_file
from dualvnn.verifiers.shell_scripts import ScriptLine, scan_scripts
from dualvnn.verifiers.supervisor import Command

_PREPARE_SCRIPT = "prepare_instance.sh"
_RUN_SCRIPT = "run_instance.sh"
_KILL_PROGRAMS = ("killall", "pkill")
_STUB_BYPASS = re.compile(rf"(\bsudo\b.*\s|/)({'|'.join(_KILL_PROGRAMS)})\b")
_PRIVILEGE_PROGRAMS = ("sudo", "doas", "pkexec")
_STUB_DIRECTORY = "bin"


def find_entry_point(location: InstallLocation) -> Path | None:
    """Return run_instance.sh at `location`, or None. Raise InputError if a script has a forbidden command."""
    script = location.find_file(_RUN_SCRIPT, f"vnncomp_scripts/{_RUN_SCRIPT}")
    if script is None:
        return None
    scripts = list(filter(Path.is_file, (script.with_name(_PREPARE_SCRIPT), script)))
    for line in scan_scripts(scripts, _get_verifier_directory(script)):
        _validate_line(line)
    return script


def _validate_line(line: ScriptLine) -> None:
    """Raise InputError if `line` bypasses the `killall` and `pkill` stubs, or escalates privileges."""
    source_location, text = f"line {line.number} of {line.path}", quote_excerpt(line.text, 200)
    if line.is_shell and _STUB_BYPASS.search(line.code):
        raise InputError(
            f"{source_location} would kill other programs by name: {text}. Remove that line; "
            "dualvnn ends each run's processes itself."
        )
    for name in _PRIVILEGE_PROGRAMS:
        if line.mentions_program(name):
            raise InputError(
                f"{source_location} calls {name}, which can reconfigure this machine: {text}. "
                f"Remove every call of {name}, "
                "or use the verifier's own adapter if 'dualvnn verifiers' lists one, such as abcrown=DIR."
            )


def _get_verifier_directory(script: Path) -> Path:
    return script.parent.parent if script.parent.name == "vnncomp_scripts" else script.parent


def build_invocation(context: RunContext) -> Invocation:
    """Return the invocation of prepare_instance.sh, if it exists, and run_instance.sh, with the stubs on PATH."""
    verifier, task = context.verifier, context.task
    script, prepare_script = verifier.entry, verifier.entry.with_name(_PREPARE_SCRIPT)
    verifier_directory = _get_verifier_directory(script)
    instance_args = [
        "v1",
        task.category,
        _link_with_original_name(task.onnx, context),
        _link_with_original_name(task.spec, context),
    ]
    argv = [
        *_build_script_argv(script),
        *instance_args,
        str(context.result_path),
        str(math.ceil(task.timeout)),
        *verifier.args,
    ]
    return Invocation(
        Command(argv, verifier_directory, context.limits.compute_hard_timeout(task.timeout)),
        Command(
            [*_build_script_argv(prepare_script), *instance_args], verifier_directory, context.limits.prepare_timeout
        )
        if prepare_script.is_file()
        else None,
        stub_directory=_write_stubs(context.scratch_directory / _STUB_DIRECTORY),
    )


def read_output(context: RunContext, log: str) -> VerifierOutput:
    """Parse the result file. Raise OutputParseError if a script called a privilege escalation stub."""
    for name in _PRIVILEGE_PROGRAMS:
        if (context.scratch_directory / _STUB_DIRECTORY / f"{name}.called").exists():
            raise OutputParseError(f"called {name}, which dualvnn refuses. Remove that call from the verifier")
    return read_result_file(context.result_path, context.task.inputs)


def _build_script_argv(script: Path) -> list[str]:
    """Return the argv that runs `script`: through bash if it lacks the executable bit, as archives often do."""
    return [str(script)] if os.access(script, os.X_OK) else ["bash", str(script)]


def _link_with_original_name(path: Path, context: RunContext) -> str:
    """Link `path` into the scratch directory under its own file name, and return the link's path.

    Some verifiers select their settings by file name.
    """
    link = context.scratch_directory / "instance" / path.name
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(path.absolute())
    return str(link)


def _write_stubs(directory: Path) -> Path:
    """Create `directory` with a stub for each forbidden program, and return it.

    Raise InputError if the stubs cannot be run through PATH.
    """
    directory.mkdir()
    stubs = {name: f'echo "[dualvnn: skipped {name} $*]" >&2' for name in _KILL_PROGRAMS}
    # The marker file records the call even if the script discards the stub's output and exit status.
    stubs |= {
        name: f'echo "[dualvnn: error: refused {name} $*]" >&2\n: > "$0.called"\nexit 1' for name in _PRIVILEGE_PROGRAMS
    }
    for name, body in stubs.items():
        program = directory / name
        program.write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)
        if os.pathsep in str(directory) or not os.access(program, os.X_OK):
            raise InputError(
                f"cannot guard against {name} from {directory.parent.parent}. Choose a results directory that "
                f"allows programs to run and has no '{os.pathsep}' in its path."
            )
    return directory


ADAPTER = Adapter(
    find_entry_point,
    build_invocation,
    read_output,
    install_hint=f"Give vnncomp=DIR, for any verifier whose root or vnncomp_scripts/ contains {_RUN_SCRIPT}.",
    vnnlib_versions=("1.0", "2.0"),
    is_generic=True,
)
