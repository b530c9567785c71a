"""Compare a calibrated benchmark with an uncalibrated grid on the same images, under 0-45 degree motion blur and noise.

    python benchmarks/calibration.py DATA --verifier abcrown

The grid has two dual sets: strengths 0.1 and 1, with noise of 1/255. To save time, the verifier runs on a grid instance
only if neither random sampling nor its image's bracket decides it. The random points are independent of those used in
calibration, and are evaluated on the compiled ONNX files.
"""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

import dualvnn
from dualvnn.benchmark.manifest import InstanceRecord
from dualvnn.graphs.network import load_runner
from dualvnn.verification.expected_results import Bracket
from dualvnn.vnnlib.robustness import parse_spec
from processes import format_markdown_table
from sampling import create_settings, create_verifier_parser, restrict_instances_csv

KERNEL, NOISE, STRENGTHS = "motion:0-45", 1 / 255, (0.1, 1)
SAMPLE_COUNT = 1000


@dataclass(frozen=True)
class InstanceOutcome:
    """An instance's verdict (sat, unsat or open), its scale, and the calibration bracket of its image."""

    verdict: str
    is_falsified_by_sampling: bool
    scale: float  # of the kernel box
    bracket: Bracket


def has_random_counterexample(directory: Path, instance: InstanceRecord) -> bool:
    """Return whether any of SAMPLE_COUNT random corners and as many interior points falsifies `instance`."""
    spec = parse_spec((directory / instance.vnnlib.path).read_text(), instance.name)
    compute_logits, rng = load_runner(directory / instance.onnx.path), np.random.default_rng(0)
    for _ in range(SAMPLE_COUNT):
        for fraction in (rng.integers(0, 2, spec.lower.size), rng.random(spec.lower.size)):
            if compute_logits(spec.lower + fraction * (spec.upper - spec.lower)).argmax() != instance.label:
                return True
    return False


def list_calibrated_outcomes(calibration: dualvnn.Calibration) -> list[InstanceOutcome]:
    """Return the outcome of each instance of `calibration`, from its expected results and random sampling."""
    pairs = zip(calibration.benchmark.instances, calibration.answers.instances, strict=True)
    directory = calibration.benchmark.directory
    return [
        InstanceOutcome(
            expected_result.verdict,
            has_random_counterexample(directory, i),
            expected_result.scale,
            expected_result.bracket,
        )
        for i, expected_result in pairs
    ]


def infer_verdict_from_bracket(strength: float, bracket: Bracket) -> str:
    """Return the verdict that `bracket` implies for the grid instance with `strength`: sat, unsat or open.

    The grid's noise is always at scale 1. So both `strength` and 1 must be at most the verified scale for unsat, or at
    least the falsified scale for sat.
    """
    if bracket.proved and max(strength, 1) <= bracket.proved:
        return "unsat"
    return "sat" if bracket.broken and min(strength, 1) >= bracket.broken else "open"


def solve_grid(
    grid: dualvnn.Benchmark, brackets: list[Bracket], verifier: str, settings: dualvnn.Settings, results_directory: Path
) -> list[InstanceOutcome]:
    """Return the outcome of each instance of `grid`, running `verifier` only on those that are still open.

    Verifier results are stored in `results_directory`, and a rerun reuses them.
    """
    brackets_by_image, manifest, outcomes = {(b.network, b.image): b for b in brackets}, grid.manifest, {}
    for instance in grid.instances:
        image, strength = manifest.images[instance.image], instance.perturbation.strength
        bracket, is_falsified = (
            brackets_by_image[manifest.networks[image.network].name, image.name],
            has_random_counterexample(grid.directory, instance),
        )
        outcomes[instance.name] = InstanceOutcome(
            "sat" if is_falsified else infer_verdict_from_bracket(strength, bracket), is_falsified, strength, bracket
        )
    if open_instances := [instance for instance in grid.instances if outcomes[instance.name].verdict == "open"]:
        restrict_instances_csv(grid, open_instances)
        (validated_results,) = dualvnn.run(
            grid.directory, verifier, settings, results=results_directory, redo="none"
        ).findings.values()
        total_seconds = sum(validated.result.wall_seconds for validated in validated_results)
        print(f"The grid took {len(open_instances)} calls and {total_seconds:.0f} s.", flush=True)
        for instance, validated_result in zip(open_instances, validated_results, strict=True):
            if validated_result.outcome in ("sat", "unsat"):
                outcomes[instance.name] = replace(outcomes[instance.name], verdict=validated_result.outcome)
    return list(outcomes.values())


def format_fraction(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.0%})" if total else "none"


def format_statistics(outcomes: list[InstanceOutcome]) -> list[str]:
    """Return the table cells that summarise `outcomes`: verdict fractions, and how close scales are to the boundary."""
    counts = Counter(outcome.verdict for outcome in outcomes)
    sats, unsats = ([outcome for outcome in outcomes if outcome.verdict == verdict] for verdict in ("sat", "unsat"))
    assert not any(outcome.is_falsified_by_sampling for outcome in unsats), "a random point disproves an unsat"
    near_boundary_count = sum(
        outcome.scale >= 0.8 * outcome.bracket.proved for outcome in unsats if outcome.bracket.proved
    )
    scale_ratios = [outcome.scale / outcome.bracket.broken for outcome in unsats if outcome.bracket.broken]
    return [
        *(format_fraction(counts[verdict], len(outcomes)) for verdict in ("sat", "unsat", "open")),
        format_fraction(sum(not outcome.is_falsified_by_sampling for outcome in sats), len(sats)),
        format_fraction(near_boundary_count, len(unsats)),
        f"{median(scale_ratios):.2f}" if scale_ratios else "none",
        format_fraction(sum(sat.scale > unsat.scale for sat in sats for unsat in unsats), len(sats) * len(unsats)),
    ]


def main() -> None:
    parser = create_verifier_parser(__doc__)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=int, default=8, help="seconds per verifier call, excluding start-up")
    parser.add_argument("--budget", type=float, default=45, help="seconds per image; increase it and rerun to resume")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dualvnn").setLevel(logging.INFO)
    verifier, settings, rows = arguments.verifier[0], create_settings(arguments), []
    for name in arguments.only or ("oval21", "mnist_fc"):
        work_directory = arguments.work / "calibration" / name
        shared_options = {"count": arguments.count, "seed": arguments.seed, "timeout": arguments.timeout}
        options = dualvnn.Options(source=arguments.data / name, kernel=KERNEL, noise=NOISE, **shared_options)
        calibration = dualvnn.calibrate(
            name, work_directory / "calibrated", verifier, options, settings=settings, budget=arguments.budget
        )
        print(calibration.summary(), flush=True)
        rows.append([name, "calibrated", *format_statistics(list_calibrated_outcomes(calibration))])
        grid = dualvnn.compile(name, work_directory / "grid", options, strength=STRENGTHS)
        rows.append(
            [
                name,
                "grid",
                *format_statistics(
                    solve_grid(grid, calibration.answers.brackets, verifier, settings, work_directory / "results")
                ),
            ]
        )
    column_names = [
        "sat that sampling misses",
        "unsat within 20% of the verified scale",
        "Median unsat scale / falsified scale",
    ]
    column_names.append("sat-unsat pairs where the sat has the larger scale")
    print(format_markdown_table(["Benchmark", "Set", "sat", "unsat", "Open", *column_names], rows))


if __name__ == "__main__":
    main()
