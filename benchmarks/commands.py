"""Time every command, from the command line and from Python, on a small input and on ten times the typical size.

    python benchmarks/commands.py [COMMAND ...] [--small] [--source DIRECTORY] [--repeat N]

The COMMAND `startup` times `--help` and `make benchmark`. With --source, a VNN-COMP directory with at least 30 images,
`compile`, `check` and `package` are timed on 30 and 720 instances of it.

It needs the report and attack extras, and Marabou. Each measurement covers one process, including start-up, and no
run reuses earlier output or hashes. The verifier's seconds are those that its results record. Its CPU time is
that of the command's children, which include dualvnn's watchdog. `certify` records no times of its calls, so
its seconds include the verifier's.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from processes import DUALVNN, ProcessMeasurement, format_markdown_table, measure_process

# Run in a separate process, because a child's peak memory starts at its parent's.
INPUTS_SCRIPT = Path(__file__).with_name("command_inputs.py")
SOURCE_INSTANCE_COUNTS = [30, 720]
STARTUP_COMMANDS: dict[str, list[object]] = {
    "dualvnn --help": [DUALVNN, "--help"],
    "dualvnn compile --help": [DUALVNN, "compile", "--help"],
    "make benchmark": ["make", "-C", Path(__file__).absolute().parents[1], "benchmark"],
}
COLUMNS = ["Command", "Input", "From", "Seconds", "CPU seconds", "Peak, MB", "Verifier's seconds", "Verifier's CPU"]


@dataclass(frozen=True)
class TimedCommand:
    """A dualvnn command to time: its input sizes in `unit`, its shell arguments and the equivalent Python call."""

    input_function: str  # name of a function in command_inputs.py
    small_size: int
    typical_size: int
    unit: str
    arguments: str
    python_call: str


COMMANDS = {
    "compile": TimedCommand(
        "prepare_compile_inputs", 10, 200, "instances", "recipe.toml --out out", "dualvnn.compile('recipe.toml', 'out')"
    ),
    "check": TimedCommand(
        "prepare_check_inputs", 10, 200, "instances", "benchmark", "assert dualvnn.check('benchmark').passed"
    ),
    "run": TimedCommand(
        "prepare_run_inputs",
        2,
        10,
        "instances",
        "benchmark --verifier marabou --results out",
        "assert dualvnn.run('benchmark', 'marabou', results='out').sound",
    ),
    "verify": TimedCommand(
        "prepare_verify_inputs",
        16 * 16,
        32 * 32,
        "pixels",
        "recipe.toml --verifier marabou --out out",
        "assert dualvnn.verify('recipe.toml', verifier='marabou', out='out').verdict",
    ),
    "certify": TimedCommand(
        "prepare_certify_inputs",
        2,
        5,
        "images",
        "recipe.toml --blur gaussian:sigma=0.6 --noise 0 --verifier marabou --out out",
        "dualvnn.certify('recipe.toml', 'out', blur='gaussian:sigma=0.6', noise=0, verifier='marabou')",
    ),
    "verifiers": TimedCommand(
        "prepare_verifiers_inputs",
        1,
        4,
        "in the file",
        "--verifiers-file verifiers.toml",
        "import dualvnn.verifiers, pathlib; dualvnn.verifiers.list_verifiers(pathlib.Path('verifiers.toml'))",
    ),
    "report": TimedCommand(
        "prepare_report_inputs",
        10,
        200,
        "results",
        "benchmark --results results --out out --no-lpips",
        "dualvnn.report('benchmark', results='results', out='out', lpips=False)",
    ),
    "calibrate": TimedCommand(
        "prepare_calibrate_inputs",
        2,
        5,
        "images",
        "recipe.toml --verifier marabou --out out/benchmark",
        "dualvnn.calibrate('recipe.toml', 'out/benchmark', 'marabou')",
    ),
    "package": TimedCommand(
        "prepare_check_inputs", 10, 200, "instances", "benchmark --out out", "dualvnn.package('benchmark', 'out')"
    ),
    "fit": TimedCommand(
        "prepare_fit_inputs",
        20,
        100,
        "pairs",
        "clean degraded --out out/recipe.toml",
        "dualvnn.fit('clean', 'degraded', 'out/recipe.toml')",
    ),
}


def format_measurement(measurement: ProcessMeasurement, output_directory: Path) -> list[str]:
    """Return the table cells for dualvnn's time and memory, and for the verifier times in `output_directory`."""
    results = [json.loads(path.read_bytes()) for path in output_directory.glob("**/results/*-[0-9].json")]
    if failure_reasons := [result["reason"] for result in results if result["verdict"] == "error"]:
        sys.exit(f"The verifier failed, so its time is not valid: {failure_reasons[0]}")
    verifier_seconds = sum(result["wall_seconds"] + result["prepare_seconds"] for result in results)
    has_verifier = bool(results) or (output_directory / "certification.csv").exists()
    cpu_seconds = measurement.own_cpu_seconds if has_verifier else measurement.cpu_seconds
    verifier_cells = [
        f"{verifier_seconds:.1f} in {len(results):,}" if results else "",
        f"{measurement.cpu_seconds - cpu_seconds:.1f}" if has_verifier else "",
    ]
    return [
        f"{measurement.seconds - verifier_seconds:.2f}",
        f"{cpu_seconds:.2f}",
        f"{measurement.peak_bytes / 1e6:,.0f}",
        *verifier_cells,
    ]


def time_process(arguments: list[object], directory: Path, repeat_count: int) -> list[str]:
    """Run `arguments` `repeat_count` times on the inputs in `directory`. Return the table cells of the median run."""
    runs = []
    for _ in range(repeat_count):
        # The hash cache is keyed by the directory's path, so each run gets a new one.
        with tempfile.TemporaryDirectory(dir=directory.parent) as parent:
            working_directory = directory.rename(Path(parent, directory.name))
            runs.append(format_measurement(measure_process(arguments, working_directory), working_directory / "out"))
            shutil.rmtree(working_directory / "out", ignore_errors=True)
            working_directory.rename(directory)
    return sorted(runs, key=lambda run: float(run[0]))[repeat_count // 2]


def time_startup(repeat_count: int) -> Iterator[list[str]]:
    """Yield one table row for each of `STARTUP_COMMANDS`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := Path(temporary_directory, "inputs")).mkdir()
        for name, arguments in STARTUP_COMMANDS.items():
            yield [f"`{name}`", "", "shell", *time_process(arguments, directory, repeat_count)]


def time_command(name: str, options: argparse.Namespace) -> Iterator[list[str]]:
    """Yield one table row for each input size and interface of the command `name`."""
    command = COMMANDS[name]
    interfaces: dict[str, list[object]] = {
        "shell": [DUALVNN, name, *command.arguments.split()],
        "Python": [sys.executable, "-c", f"import dualvnn; {command.python_call}"],
    }
    sizes, source_arguments = [command.small_size, 10 * command.typical_size], []
    if options.source and command.input_function in ("prepare_compile_inputs", "prepare_check_inputs"):
        sizes, source_arguments = SOURCE_INSTANCE_COUNTS, [options.source.absolute()]
    for size in sizes[:1] if options.small else sizes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            (directory := Path(temporary_directory, "inputs")).mkdir()
            measure_process([sys.executable, INPUTS_SCRIPT, command.input_function, size, *source_arguments], directory)
            for interface, arguments in interfaces.items():
                cells = time_process(arguments, directory, options.repeat)
                yield [f"`{name}`", f"{size:,} {command.unit}", interface, *cells]


def main() -> None:
    names = ["startup", *COMMANDS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="*", choices=names, metavar="COMMAND", help="by default, all but startup")
    parser.add_argument("--small", action="store_true", help="skip the large inputs")
    parser.add_argument("--source", type=Path, metavar="DIRECTORY", help="use this benchmark, not generated inputs")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="report the median of N runs")
    options, rows = parser.parse_args(), []
    if options.repeat < 1:
        parser.error(f"--repeat must be at least 1, not {options.repeat}")
    for name in options.commands or COMMANDS:
        for row in time_startup(options.repeat) if name == "startup" else time_command(name, options):
            print(*row, sep="  ", file=sys.stderr)
            rows.append(row)
    print(format_markdown_table(COLUMNS, rows))


if __name__ == "__main__":
    main()
