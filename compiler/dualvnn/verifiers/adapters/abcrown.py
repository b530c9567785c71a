"""Adapter for alpha-beta-CROWN. It runs abcrown.py, since the competition scripts support only past benchmarks."""

from dataclasses import replace
from pathlib import Path

from dualvnn.files.reading import MB
from dualvnn.verifiers.adapter import (
    NETWORK_FILE,
    RESULT_FILE,
    SPEC_FILE,
    Adapter,
    InstallLocation,
    Invocation,
    RunContext,
)
from dualvnn.verifiers.output_parsing import VerifierOutput, find_last_float, find_last_integer, read_result_file
from dualvnn.verifiers.records import Task

# A 5x5 kernel has 25 entries. Input splitting becomes less effective as the box gains dimensions.
_MAX_INPUT_SPLIT_VARIABLES = 32
# The defaults are sized for a GPU. On a CPU the attack and the initial bounds can each consume the whole timeout,
# which is checked only between batches.
_CPU_OPTIONS = {"batch_size": 64, "pgd_restarts": 3, "pgd_steps": 20, "init_iteration": 10}
# The attack has one batch row for each class and restart, so with this many classes it is shortened on a CPU.
_MANY_CLASSES = 100
_LARGE_NETWORK_BYTES = 5 * MB
# From the verifier's VNN-COMP configuration for CIFAR-100, without its TF32 bounds.
_LARGE_BRANCHING_OPTIONS = {
    "lr_init_alpha": 0.25,
    "no_full_conv_alpha": None,
    "lr_alpha": 0.1,
    "lr_beta": 0.2,
    "iteration": 10,
    "branching_method": "kfsb",
    "branching_candidates": 7,
    "branching_reduceop": "max",
}
_INPUT_SPLIT_OPTIONS = {
    "enable_input_split": None,
    "branching_method": "sb",
    "sb_sum": None,
    "enable_clip_input": None,
    "bound_prop_method": "crown",  # on small residual networks, forward bounds are too loose to prove anything
}
_SINGLE_PASS_OPTIONS = {"bound_prop_method": "crown", "complete_verifier": "skip"}
# The deferred packages serve datasets and model editing, and take 2 s to import.
_PRELOADED_MODULES = ("abcrown", "custom.custom_graph_optimizer", "-skl2onnx", "-torchvision", "-pandas")
# torch imports these when auto_LiRPA first traces a network.
_TRACING_MODULES = tuple(f"torch.onnx._internal.torchscript_exporter.symbolic_opset{number}" for number in range(7, 21))


def find_entry_point(location: InstallLocation) -> Path | None:
    """Return abcrown.py in the clone or the installed package at `location`, or None."""
    script = location.find_file("complete_verifier/abcrown.py", "abcrown.py")
    return script or replace(location, path=location.find_package("abcrown")).find_file("abcrown.py")


def build_invocation(context: RunContext) -> Invocation:
    """Return the invocation of abcrown.py. The user's arguments come last and override the adapter's."""
    verifier, task = context.verifier, context.task
    settings = _select_settings(task) if verifier.uses_adapter_settings else []
    empty_config = context.scratch_directory / "empty.yaml"  # abcrown.py crashes without a settings file
    empty_config.write_text("{}")
    settings += ["--config", str(verifier.config or empty_config)]
    file_args = [
        "--onnx_path",
        NETWORK_FILE,
        "--vnnlib_path",
        SPEC_FILE,
        "--results_file",
        RESULT_FILE,
        "--save_adv_example",
    ]
    limit_args = ["--timeout", str(task.timeout), "--device", task.device]
    return Invocation(
        context.build_command(verifier.python, verifier.entry, *file_args, *limit_args, *settings, *verifier.args)
    )


def _select_settings(task: Task) -> list[str]:
    """Return the arguments that suit the device, the network's size and the free variable count of `task`."""
    is_cpu, has_many_classes = task.device == "cpu", (task.outputs or 0) >= _MANY_CLASSES
    is_large = has_many_classes and task.onnx.stat().st_size >= _LARGE_NETWORK_BYTES
    # On a GPU the verifier doubles the batch size automatically while memory is available.
    options: dict[str, object] = dict(_CPU_OPTIONS) if is_cpu else {"batch_size": 128 if is_large else 512}
    if is_cpu and has_many_classes:
        options |= {"pgd_restarts": 1, "pgd_steps": 5}
    if task.is_attacked:
        options["pgd_order"] = "after"  # attack only if the initial bounds do not prove the property
    if task.free_variables > _MAX_INPUT_SPLIT_VARIABLES:
        options |= _LARGE_BRANCHING_OPTIONS if is_large else {}
    else:
        options |= _INPUT_SPLIT_OPTIONS
        if is_large:
            options["batch_size"] = 4
        if is_large and is_cpu and task.inputs <= _MAX_INPUT_SPLIT_VARIABLES:
            options["bound_prop_method"] = "forward+crown"  # its cost grows with the inputs, not with the neurons
    if task.tile_strategy:
        options |= _select_tile_options(task)
    return [str(part) for name, value in options.items() for part in (f"--{name}", value) if part is not None]


def _select_tile_options(task: Task) -> dict[str, object]:
    """Return the options that override the others for a tile, which has been searched for counterexamples."""
    options: dict[str, object] = {"pgd_order": "skip"} if task.is_attacked else {}
    if task.tile_strategy != "input split":
        return options | (_SINGLE_PASS_OPTIONS if task.tile_strategy == "single pass" else {})
    options |= _INPUT_SPLIT_OPTIONS  # whatever the variable count: all but a few variables are narrow
    # Dynamic forward bounds add a variable for each unstable neuron, which is tight but slow on a large network.
    is_large = task.onnx.stat().st_size >= _LARGE_NETWORK_BYTES
    options["bound_prop_method"] = "forward+crown" if is_large else "dynamic-forward+crown"
    options["branching_method"] = "naive"  # the longest edge
    return options | ({"batch_size": 4} if task.device == "cpu" else {})


def read_output(context: RunContext, log: str) -> VerifierOutput:
    """Parse the result file, and read the solve time and the branch count from `log`."""
    output = read_result_file(context.result_path, context.task.inputs)
    solve_seconds = find_last_float(r"^Time: (\S+)$", log)
    # The verifier writes "timeout" whenever it has no verdict, even if it stops immediately.
    if output.verdict == "timeout" and solve_seconds is not None and solve_seconds < context.task.timeout / 2:
        output = replace(output, verdict="unknown")
    return replace(output, solve_seconds=solve_seconds, branches=find_last_integer(r"^(\d+) domains visited", log) or 0)


ADAPTER = Adapter(
    find_entry_point,
    build_invocation,
    read_output,
    install_hint="Clone github.com/Verified-Intelligence/alpha-beta-CROWN with --recursive, run "
    "'uv sync --compile-bytecode' in the clone (add '--extra cpu' without a GPU), and give abcrown=DIR.",
    vnnlib_versions=("1.0", "2.0"),
    accepts_config=True,
    splits_each_disjunct=True,
    list_preloaded_modules=lambda _: _PRELOADED_MODULES + _TRACING_MODULES,
)
