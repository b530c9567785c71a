"""Compare `dualvnn run` through a fork server with `run --cold`, on instances that the verifier solves quickly.

    python benchmarks/fork_servers.py DATA --verifier abcrown --only oval21 --size 24

The instances are the first --size of a built-in recipe that a fork server solves within --limit seconds. They run
through one server in their own order, through another in reverse order, and cold. Times are for the whole command.
The exit status is 1 if any outcome differs between the three runs.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import dualvnn
from dualvnn.benchmark.manifest import InstanceRecord
from dualvnn.verification.results import validate_result
from dualvnn.verification.store import ResultStore
from processes import format_markdown_table
from sampling import compile_sample, create_settings, create_verifier_parser, restrict_instances_csv

HEADER = ["Verifier", "Benchmark", "sat / unsat", "Server, s", "Reversed, s", "Cold, s", "Ratio", "Differences"]
HEADER += ["Server memory, MB"]


class RunMeasurement(NamedTuple):
    """The wall time of one `run` command, the outcome for each spec, and the samples of the server's resident bytes."""

    seconds: float
    outcomes: dict[str, str]
    server_memory: list[int]


def select_easy_instances(
    benchmark: dualvnn.Benchmark, verifier: str, results: Path, arguments: argparse.Namespace
) -> list[InstanceRecord]:
    """Return the first `arguments.size` instances of `benchmark` that `verifier` solves within `arguments.limit` s."""
    selected: list[InstanceRecord] = []
    remaining = list(benchmark.instances)
    while remaining and len(selected) < arguments.size:
        batch_size = max(8, arguments.size - len(selected))
        batch, remaining = remaining[:batch_size], remaining[batch_size:]
        restrict_instances_csv(benchmark, batch)
        run = dualvnn.run(
            benchmark.directory, verifier, create_settings(arguments), results=results, timeout=arguments.limit
        )
        (validated_results,) = run.findings.values()
        selected += [
            instance
            for instance, validated in zip(batch, validated_results, strict=True)
            if validated.outcome in ("sat", "unsat") and not validated.result.is_late
        ]
    return selected[: arguments.size]


def measure_run(directory: Path, verifier: str, results: Path, *options: str) -> RunMeasurement:
    """Run the benchmark in `directory` into an empty `results` directory, with the command-line `options`."""
    shutil.rmtree(results, ignore_errors=True)
    argv = [sys.executable, "-m", "dualvnn", "run", directory, "--verifier", verifier, "--results", results, *options]
    start_time, server_memory = time.perf_counter(), []
    process = psutil.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            server_memory += [
                server.memory_info().rss
                for watchdog in process.children()
                for server in watchdog.children()
                if "fork_server.py" in " ".join(server.cmdline()) and server.children()
            ]
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    seconds = time.perf_counter() - start_time
    outcomes = {result.vnnlib: validate_result(result, None).outcome for result in ResultStore(results).read_results()}
    return RunMeasurement(seconds, outcomes, server_memory)


def main() -> None:
    parser = create_verifier_parser(__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--size", type=int, default=24)
    parser.add_argument("--images", type=int, default=12, help="number of images to compile")
    parser.add_argument("--limit", type=float, default=2, metavar="SECONDS")
    parser.add_argument("--cold-jobs", default="1", help="above 1, the cold time and the ratio are not comparable")
    arguments = parser.parse_args()
    rows, total_difference_count = [], 0
    for verifier in arguments.verifier:
        for name in arguments.only or ["oval21"]:
            directory, results = arguments.work / "fork" / name, arguments.work / "fork" / f"{name}-results"
            benchmark, _ = compile_sample(name, arguments, directory, arguments.images)
            instances = select_easy_instances(benchmark, verifier, results / "selection", arguments)
            options = ["--device", arguments.device]
            restrict_instances_csv(benchmark, instances[::-1])
            reverse = measure_run(directory, verifier, results / "reverse", *options)
            restrict_instances_csv(benchmark, instances)
            forward = measure_run(directory, verifier, results / "forward", *options)
            cold = measure_run(directory, verifier, results / "cold", *options, "--cold", "--jobs", arguments.cold_jobs)
            specs = [instance.vnnlib.path for instance in instances]
            difference_count = sum(len({run.outcomes[spec] for run in (forward, reverse, cold)}) > 1 for spec in specs)
            total_difference_count += difference_count
            counts = [list(forward.outcomes.values()).count(outcome) for outcome in ("sat", "unsat")]
            memory = [byte_count / 1e6 for byte_count in forward.server_memory] or [0]
            row = [verifier.partition("=")[0], name, "{} / {}".format(*counts)]
            row += [f"{run.seconds:.1f}" for run in (forward, reverse, cold)]
            row += [f"{cold.seconds / forward.seconds:.1f}x", str(difference_count)]
            rows.append([*row, f"{min(memory):.1f} to {max(memory):.1f}"])
    print(format_markdown_table(HEADER, rows))
    sys.exit(bool(total_difference_count))


if __name__ == "__main__":
    main()
