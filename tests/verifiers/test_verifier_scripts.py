"""Tests that competition scripts that call sudo are rejected. PATH starts with a mock, so the real sudo never runs."""

import os
import re
from pathlib import Path

import pytest

from dualvnn.errors import InputError
from dualvnn.verifiers import locate, solve


@pytest.fixture(autouse=True)
def sudo_marker(write_program, tmp_path, monkeypatch):
    """Put a mock sudo on PATH, and return the path of the file that it creates when it runs."""
    marker = tmp_path / "mock-called"
    mock = write_program(f"open({str(marker)!r}, 'w')", "mocks/sudo")
    monkeypatch.setenv("PATH", os.pathsep.join([str(mock.parent), *os.get_exec_path()]))
    return marker


@pytest.fixture
def write_verifier(tmp_path):
    def write_files(files):
        for name, text in ({"vnncomp_scripts/run_instance.sh": 'echo unsat > "$5"'} | files).items():
            path = tmp_path / "my verifier" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(f"{text}\n"))
        return "vnncomp=my verifier"

    return write_files


@pytest.mark.parametrize("script_name", ["prepare_instance.sh", "run_instance.sh"])
@pytest.mark.parametrize(
    "code",
    [
        "sudo -n true",
        "(sudo -n true; sudo -n true) > /dev/null",
        "/opt/mock/sudo true",
        "env A=1 sudo true",
        "[ $# -gt 0 ] && sudo true",
        "name=${3##*/}; sudo true",
        "echo 'step #1'; sudo true",
        'echo "user: $(sudo true)"',
        "echo `sudo true`",
        "echo sudo true | sh",
        "bash -c 'echo start; sudo true'",
        "SUDO=sudo",
        "${SUDO:-sudo} true",
        '\\s"u"do true',
        "su\\\ndo true",
        "# a comment has no continuation \\\nsudo true",
        "# caf\udce9\r\nsudo\ttrue\r",
    ],
)
def test_locate_rejects_script_that_calls_sudo(write_verifier, script_name, code):
    with pytest.raises(InputError, match=rf"line \d of .*{script_name} calls sudo"):
        locate(write_verifier({f"vnncomp_scripts/{script_name}": code}))


@pytest.mark.parametrize("name", ["doas", "pkexec"])
def test_locate_rejects_sudo_equivalents(write_verifier, name):
    with pytest.raises(InputError, match=f"calls {name}"):
        locate(write_verifier({"vnncomp_scripts/prepare_instance.sh": f"{name} true"}))


@pytest.mark.parametrize(
    "code",
    [
        "# sudo true",
        "true  # it's not run with sudo",
        'echo "do not use sudo; it is not needed" >&2',
        "if false; then echo run without sudo; fi",
        "solve --no-sudo sudoku pseudo $SUDO_USER /data/sudo/net.onnx",
        'echo "run install.sh first"; cat notes.txt',
        "python3 main.py",
        "source vnncomp_scripts/prepare_instance.sh",
    ],
)
def test_script_that_only_mentions_sudo_is_accepted(write_verifier, code):
    files = {
        "vnncomp_scripts/prepare_instance.sh": code,
        "install.sh": "sudo true",
        "notes.txt": "sudo true",
        "main.py": 'print("this needs no sudo rights")  # "sudo true"',
    }
    assert locate(write_verifier(files)).adapter == "vnncomp"


@pytest.mark.parametrize(
    ("code", "helper_name", "helper_code"),
    [
        ('source "$(dirname "$0")/common.sh"', "vnncomp_scripts/common.sh", "sudo true"),
        (". $(dirname $(realpath $0))/common.sh", "vnncomp_scripts/common.sh", "sudo true"),
        (". `dirname $0`/common.sh", "vnncomp_scripts/common.sh", "sudo true"),
        (". ${TOOL_DIR}/settings.cfg", "settings.cfg", "sudo true"),
        ('bash "$DIR/../lib/reset gpu.sh"', "lib/reset gpu.sh", "sudo true"),
        ("cd lib\n./reset", "lib/reset", "#!/usr/bin/env bash\nsudo true"),
        ('LIB=$ROOT/lib\n"$LIB"/reset.sh', "lib/reset.sh", "sudo true"),
        ('for hook in "$ROOT"/hooks/*.sh; do . "$hook"; done', "hooks/reset.sh", "sudo true"),
        ("sh outer.sh", "inner.sh", "sudo true"),
        ("source $HOME/setup.sh", "../home/setup.sh", "sudo true"),
        ("python3 reset.py", "reset.py", "subprocess.run(['/opt/mock/sudo', 'true'])"),
    ],
)
def test_locate_rejects_sudo_in_referenced_script(write_verifier, code, helper_name, helper_code):
    files = {"vnncomp_scripts/prepare_instance.sh": code, "outer.sh": ". ./inner.sh", helper_name: helper_code}
    with pytest.raises(InputError, match=f"{re.escape(Path(helper_name).name)} calls sudo"):
        locate(write_verifier(files))


def test_locate_rejects_pkill_by_path_in_referenced_script(write_verifier):
    files = {"vnncomp_scripts/prepare_instance.sh": ". ./stop.sh", "stop.sh": "[ $# = 4 ] && /opt/mock/pkill --version"}
    with pytest.raises(InputError, match=r"stop\.sh would kill other programs"):
        locate(write_verifier(files))


@pytest.mark.parametrize("script_name", ["prepare_instance.sh", "run_instance.sh"])
@pytest.mark.parametrize("command_suffix", ["|| exit 1", '2> /dev/null; echo unsat > "${5:-/dev/null}"'])
def test_sudo_assembled_at_run_time_returns_error(
    write_verifier, make_task, tmp_path, sudo_marker, script_name, command_suffix
):
    verifier = locate(
        write_verifier({f"vnncomp_scripts/{script_name}": f"prefix=su; ${{prefix}}do --version {command_suffix}"})
    )
    result = solve(verifier, make_task(), tmp_path / "work")
    assert not sudo_marker.exists()
    assert result.verdict == "error"
    assert "sudo" in result.reason
