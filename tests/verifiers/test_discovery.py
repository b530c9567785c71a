"""Tests for verifier discovery, verifiers.toml and the adapters' settings."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dualvnn.errors import InputError
from dualvnn.verifiers import Limits, Task, list_verifiers, locate
from dualvnn.verifiers.adapter import RunContext
from dualvnn.verifiers.adapters import ADAPTERS


@pytest.fixture
def abcrown_clone(write_program, tmp_path):
    """Return a directory with the layout of an alpha-beta-CROWN clone. No test runs its script."""
    write_program("", "a=b crown/complete_verifier/abcrown.py")
    return tmp_path / "a=b crown"


def test_locate_uses_virtual_environment_in_verifier_directory(abcrown_clone):
    assert locate(f"abcrown={abcrown_clone}").python == Path(sys.executable)
    python = abcrown_clone / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    verifier = locate("Alpha-Beta-CROWN=a=b crown")
    assert (verifier.name, verifier.python, verifier.vnnlib) == ("abcrown", python, "1.0")
    assert verifier.entry == abcrown_clone / "complete_verifier/abcrown.py"


def test_local_config_overrides_user_config_and_paths_are_file_relative(abcrown_clone, home_directory):
    user_config = home_directory / ".config/dualvnn/verifiers.toml"
    user_config.parent.mkdir(parents=True)
    user_config.write_text('[abcrown]\npath = "../../../a=b crown"\n[quiet]\nadapter = "marabou"\nargs = ["a"]\n')
    Path("verifiers.toml").write_text('[quiet]\nadapter = "marabou"\nargs = ["b"]\ntuned = false\n')
    assert locate("abcrown").entry.resolve().is_relative_to(abcrown_clone.resolve())
    assert (locate("quiet").args, locate("quiet").tuned) == (("b",), False)
    assert locate("quiet", user_config).args == ("a",)


def test_generic_verifiers_get_distinct_names(write_program):
    assert [locate(f"vnnlib2={write_program('', name)}").name for name in ("a", "b c")] == [
        "vnnlib2-a",
        "vnnlib2-b_c",
    ]


def test_list_verifiers_returns_installed_verifiers_and_install_hints():
    statuses = {status.name: status for status in list_verifiers()}
    assert list(statuses) == list(ADAPTERS)
    assert statuses["marabou"].verifier == locate("marabou")
    assert statuses["venus"].verifier is None
    assert "venus=DIR" in statuses["venus"].hint


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("marabu", "Did you mean 'marabou'"),
        ("abcrown=", "has no path"),
        ("abcrown=nowhere", "does not exist"),
        ("marabou=home", "cannot find marabou in"),
        ("vnncomp", "vnncomp=DIR"),
    ],
)
def test_locate_rejects_invalid_name_or_path(choice, message):
    with pytest.raises(InputError, match=message):
        locate(choice)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mine", "not valid TOML"),
        ("mine = 3", "not a table"),
        ('["../mine"]', "cannot use the name"),
        ('[mine]\npth = "x"', "Did you mean 'path'"),
        ('[mine]\nargs = "--fast"', "a list of strings"),
        ("[mine]\nargs = [64]", "a list of strings"),
        ("[mine]", "Set 'adapter'"),
        ('[mine]\nadapter = "marabou"\nconfig = "home"', "takes no settings file"),
        ('[mine]\nadapter = "marabou"\nvnnlib = "2.0"', "reads VNN-LIB 1.0"),
        ('[mine]\nadapter = "marabou"\npython = "home"', "cannot run"),
    ],
)
def test_locate_rejects_invalid_config_file(text, message):
    Path("verifiers.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        locate("mine")


def test_adapter_settings_depend_on_task_and_user_overrides(abcrown_clone, tmp_path):
    def build_argv(verifier, free_variables):
        task = Task(Path("n"), Path("s"), 30, inputs=3083, free_variables=free_variables)
        return (
            ADAPTERS["abcrown"]
            .build_invocation(RunContext(verifier, task, Limits(), tmp_path, core_count=1, memory_limit=2**30))
            .command.argv
        )

    tuned = locate(f"abcrown={abcrown_clone}")
    assert "--enable_input_split" in build_argv(tuned, 11)
    assert "--enable_input_split" not in build_argv(tuned, 3083)
    assert "--enable_input_split" not in build_argv(replace(tuned, tuned=False), 11)
    custom_argv = build_argv(replace(tuned, config=Path("own.yaml"), args=("--seed", "1")), 11)
    assert "--enable_input_split" not in custom_argv
    assert custom_argv[-4:] == ("--config", "own.yaml", "--seed", "1")


def test_abcrown_install_steps_match_its_readme(tmp_path):
    with pytest.raises(InputError, match=r"--recursive, run 'uv sync"):
        locate(f"abcrown={tmp_path}")


@pytest.mark.parametrize(
    ("file_bytes", "outputs", "inputs", "device", "expected"),
    [
        (10**7, 100, 11, "cpu", {"--batch_size": "4", "--bound_prop_method": "forward+crown", "--pgd_steps": "5"}),
        (10**7, 100, 11, "cuda", {"--batch_size": "4", "--bound_prop_method": "crown", "--pgd_steps": None}),
        (10**7, 100, 3083, "cpu", {"--batch_size": "64", "--branching_method": "kfsb", "--pgd_steps": "5"}),
        (10**6, 100, 11, "cpu", {"--batch_size": "64", "--bound_prop_method": "crown", "--pgd_steps": "5"}),
        (10**7, 10, 11, "cpu", {"--batch_size": "64", "--bound_prop_method": "crown", "--pgd_steps": "20"}),
    ],
)
def test_abcrown_settings_depend_on_network_size(
    abcrown_clone, tmp_path, file_bytes, outputs, inputs, device, expected
):
    (tmp_path / "net.onnx").write_bytes(bytes(file_bytes))
    task = Task(tmp_path / "net.onnx", Path("spec"), 30, inputs, inputs, device=device, outputs=outputs)
    context = RunContext(locate(f"abcrown={abcrown_clone}"), task, Limits(), tmp_path, core_count=1, memory_limit=2**30)
    argv = ADAPTERS["abcrown"].build_invocation(context).command.argv
    assert {flag: argv[argv.index(flag) + 1] if flag in argv else None for flag in expected} == expected
