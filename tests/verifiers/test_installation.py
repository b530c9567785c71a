"""`dualvnn verifiers install`, with a mock of uv, and a real torch-based verifier where one is installed."""

import sys
from pathlib import Path

import pytest
import uv

import dualvnn
from dualvnn.errors import InputError
from dualvnn.verifiers import locate
from dualvnn.verifiers.adapter import find_managed_python


@pytest.fixture
def uv_log(tmp_path, monkeypatch):
    """Replace uv with a script that logs its arguments, and that fails to install while the file `offline` exists."""
    log_path, script = tmp_path / "uv.log", tmp_path / "uv"
    script.write_text(f"""#!/bin/bash
echo "$*" >> {log_path}
if [ "$1" = venv ]; then
    directory="${{@: -1}}"
    mkdir -p "$directory/bin"
    for name in python vibecheck; do echo '#!/bin/sh' > "$directory/bin/$name"; chmod +x "$directory/bin/$name"; done
elif [ -e {tmp_path}/offline ]; then
    echo "error: Failed to fetch"; exit 2
fi
""")
    script.chmod(0o755)
    monkeypatch.setattr(uv, "find_uv_bin", lambda: str(script))
    (tmp_path / "prefix").mkdir()
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "prefix"))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    return log_path


def test_installed_verifier_is_found_by_name(run_cli, uv_log, tmp_path):
    assert run_cli("verifiers", "install", "vibecheck")[0] == 0
    assert locate("vibecheck").entry == tmp_path / "prefix/verifiers/vibecheck/bin/vibecheck"
    install_command = uv_log.read_text().splitlines()[-1]
    assert "--compile-bytecode" in install_command and install_command.endswith("vibecheck-nn")
    assert "vibecheck  found" in run_cli("verifiers")[1]


def test_system_python_installs_in_the_user_data_directory(run_cli, uv_log, monkeypatch):
    monkeypatch.setattr(sys, "base_prefix", sys.prefix)
    run_cli("verifiers", "install", "vibecheck")
    assert locate("vibecheck").entry.is_relative_to(Path.home())


def test_complete_installation_is_kept_unless_reinstalled(run_cli, uv_log):
    for options, uv_call_count in (((), 2), ((), 2), (("--reinstall",), 4)):
        assert run_cli("verifiers", "install", "vibecheck", *options)[0] == 0
        assert len(uv_log.read_text().splitlines()) == uv_call_count


def test_incomplete_installation_is_not_found_and_is_redone(run_cli, uv_log, tmp_path):
    (tmp_path / "offline").touch()
    status, _, stderr = run_cli("verifiers", "install", "vibecheck")
    assert status == 2 and "Failed to fetch" in stderr
    with pytest.raises(InputError, match="dualvnn verifiers install vibecheck"):
        locate("vibecheck")
    (tmp_path / "offline").unlink()
    stale_file = tmp_path / "prefix/verifiers/vibecheck/stale"
    stale_file.parent.mkdir()  # as SIGKILL leaves it
    stale_file.touch()
    assert run_cli("verifiers", "install", "vibecheck")[0] == 0
    assert locate("vibecheck").adapter == "vibecheck" and not stale_file.exists()


def test_failed_reinstallation_keeps_the_previous_environment(run_cli, uv_log, tmp_path):
    run_cli("verifiers", "install", "vibecheck")
    (tmp_path / "offline").touch()
    assert run_cli("verifiers", "install", "vibecheck", "--reinstall")[0] == 2
    assert locate("vibecheck").entry.is_file()


@pytest.mark.parametrize(("name", "message"), [("abcrown", "not on PyPI. Clone"), ("marabu", "Did you mean 'marabou'")])
def test_install_rejects_other_verifiers(run_cli, uv_log, name, message):
    status, _, stderr = run_cli("verifiers", "install", name)
    assert status == 2 and message in stderr and not uv_log.exists()


@pytest.mark.parametrize("name", ["neuralsat", "vibecheck"])
def test_torch_based_verifier_solves_a_sat_and_an_unsat_instance(tmp_path, name):
    if not find_managed_python(name):
        pytest.skip(f"needs: dualvnn verifiers install {name}")
    benchmark = dualvnn.compile("demo", tmp_path / "demo", count=1, strength=[0.02, 1], noise=0, timeout=120)
    result = dualvnn.run(benchmark.directory, name)
    assert [validated.outcome for validated in result.findings[name]] == ["unsat", "sat"], result.summary()
