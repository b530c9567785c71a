"""The flags that are generated from the options models: parsing, defaults and error messages."""

import inspect
import os
from unittest.mock import Mock

import pytest

import dualvnn
from dualvnn.options import CalibrateOptions, FitOptions, PackageOptions, ReportOptions, RunOptions, Settings

COMMANDS = {
    "run": (RunOptions, ["benchmark", "--verifier", "marabou"]),
    "calibrate": (CalibrateOptions, ["demo", "--out", "out", "--verifier", "marabou"]),
    "package": (PackageOptions, ["benchmark", "--out", "out"]),
    "report": (ReportOptions, ["benchmark"]),
    "fit": (FitOptions, ["clean", "degraded", "--out", "out.toml"]),
}


@pytest.fixture
def api_call_recorder(run_cli, monkeypatch):
    """Return a function that runs a command against a mock of its API function and returns the call's arguments."""

    def run_command(name, *flags):
        api_function = Mock()
        monkeypatch.setitem(vars(dualvnn), name, api_function)
        monkeypatch.setattr("gc.set_threshold", Mock())
        assert run_cli(name, *COMMANDS[name][1], *flags)[0] == 0
        return api_function.call_args

    return run_command


@pytest.mark.parametrize("name", COMMANDS)
def test_command_and_api_defaults_are_equal(api_call_recorder, name):
    parameters = inspect.signature(getattr(dualvnn, name)).parameters
    actual = api_call_recorder(name).kwargs
    for field in COMMANDS[name][0].model_fields:
        assert actual[field] == parameters[field].default


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("report", "--no-lpips", {"lpips": False}),
        ("calibrate", "--no-attack --open 0 --jobs 2", {"attack": False, "open_share": 0, "jobs": 2}),
        ("run", "--timeout 1 --timeout 2.5 --redo all", {"timeout": 2.5, "redo": "all"}),
        ("fit", "--skip-border --image-shape 3x8x8", {"skip_border": True, "image_shape": (3, 8, 8)}),
    ],
)
def test_flags_are_parsed_into_keywords(api_call_recorder, name, flags, expected):
    assert expected.items() <= api_call_recorder(name, *flags.split()).kwargs.items()


def test_verifier_flags_are_parsed_into_settings(api_call_recorder):
    undecodable = os.fsdecode(b"caf\xe9")
    flags = ["--verifier-arg", "-v", "--verifier-arg", undecodable, "--verifier-config", undecodable, "--plain"]
    call = api_call_recorder("calibrate", *flags, "--answers", undecodable)
    assert call.kwargs["settings"] == Settings(args=["-v", undecodable], config=undecodable, plain=True)
    assert call.kwargs["answers"].name == undecodable


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("run", "--jobs 1025"),
        ("run", "--timeout inf"),
        ("run", "--device gpu"),
        ("run", "--memory 0"),
        ("calibrate", "--open nan"),
        ("calibrate", "--max-scale 0"),
        ("package", "--count half"),
        ("report", "--max-lpips -1"),
        ("fit", "--kernel-size 4"),
    ],
)
def test_invalid_value_error_names_the_flag(run_cli, tmp_path, monkeypatch, name, flags):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = run_cli(name, *COMMANDS[name][1], *flags.split())
    assert (status, stdout) == (2, "") and stderr.startswith(f"error: cannot use {flags}: ")


@pytest.mark.parametrize("arguments", ["--fast", [64], ["a\0b"]])
def test_invalid_verifier_arguments_raise_input_error(arguments):
    with pytest.raises(dualvnn.InputError, match="cannot use --verifier-arg"):
        Settings(args=arguments)
