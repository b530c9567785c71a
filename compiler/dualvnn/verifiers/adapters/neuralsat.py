"""Adapter for NeuralSAT. It runs src/main.py, which both the repository and the wheel contain."""

import json
import re
from dataclasses import replace
from pathlib import Path

from dualvnn.verifiers.adapter import (
    NETWORK_FILE,
    RESULT_FILE,
    SPEC_FILE,
    Adapter,
    InstallLocation,
    Invocation,
    PypiPackage,
    RunContext,
)
from dualvnn.verifiers.output_parsing import (
    OutputParseError,
    VerifierOutput,
    find_last_float,
    find_last_integer,
    read_result_file,
)

# Both steps call Gurobi, which aborts the run if a model exceeds the size limit of the pip package's licence.
_NO_GUROBI_SETTINGS = {"use_mip_verify": False, "use_mip_tightening": False}
# Up to this count NeuralSAT splits the input, and needs about 100 MB per subproblem on a small CIFAR network.
_MAX_INPUT_SPLIT_VARIABLES = 200


def find_entry_point(location: InstallLocation) -> Path | None:
    """Return src/main.py in the clone or the installed distribution at `location`, or None."""
    return location.find_file("src/main.py") or location.find_distribution_file("neuralsat", "src/main.py")


def build_invocation(context: RunContext) -> Invocation:
    """Return the invocation of src/main.py, and write the adapter's settings file if it applies."""
    verifier, task = context.verifier, context.task
    settings = ["--setting_file", str(verifier.config)] if verifier.config else []
    if verifier.uses_adapter_settings:
        (context.scratch_directory / "settings.json").write_text(json.dumps(_NO_GUROBI_SETTINGS))
        settings = ["--setting_file", "settings.json"]
        if task.device == "cpu":  # NeuralSAT halves the batch size on out-of-memory errors only on a GPU
            settings += ["--batch", "16" if task.free_variables <= _MAX_INPUT_SPLIT_VARIABLES else "64"]
    file_args = ["--net", NETWORK_FILE, "--spec", SPEC_FILE, "--result_file", RESULT_FILE, "--export_cex"]
    limit_args = ["--timeout", str(task.timeout), "--device", task.device]
    return Invocation(
        context.build_command(verifier.python, verifier.entry, *file_args, *limit_args, *settings, *verifier.args)
    )


def read_output(context: RunContext, log: str) -> VerifierOutput:
    """Parse the result file and the statistics in `log`. Raise OutputParseError if a CUDA run used the CPU."""
    if context.task.device == "cuda" and re.search(r"\bdevice: cpu\b", log):
        raise OutputParseError("found no GPU and ran on the CPU")
    return replace(
        read_result_file(context.result_path, context.task.inputs),
        solve_seconds=find_last_float(r"^\w+,([\d.]+)$", log),
        branches=find_last_integer(r"Visited: (\d+)", log) or 0,
    )


ADAPTER = Adapter(
    find_entry_point,
    build_invocation,
    read_output,
    install_hint="Run 'dualvnn verifiers install neuralsat'.",
    accepts_config=True,
    # It calls torch.jit.script, which torch 2.16 no longer has. The adapter is tested with torch 2.11.
    pypi_package=PypiPackage(
        ("neuralsat", "torch==2.11.*", "torchaudio==2.11.*"), ">=3.10,<3.14", ("torch", "torchvision", "onnx")
    ),
    list_preloaded_modules=lambda _: (),
)
