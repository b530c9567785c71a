"""Test which verifiers support each network and encoding, and whether any two encodings give opposite verdicts.

    python benchmarks/verifier_matrix.py DATA --verifier abcrown --verifier nnenum

It uses one image per benchmark, with noise only, a kernel box only, and both. The boxes are large enough to make
verifiers branch. If a verifier fails on the source network (the noise instance), its other instances are skipped. With
--plain, each verifier's default settings run on the `auto` encoding, with boxes small enough to be solved.
"""

from argparse import Namespace

import dualvnn
from dualvnn.verification.results import ValidatedResult
from processes import format_markdown_table
from sampling import create_settings, create_verifier_parser

PERTURBATION_SIZES = {
    "mnist_fc": (0.5, 2 / 255),
    "oval21": (0.4, 1 / 255),
    "sri_resnet_a": (0.12, 0.25 / 255),
}  # strength, noise
DEFAULT_SETTINGS_SCALE = 0.05
COLUMNS = [("noise", "auto"), ("universal", "fused"), ("universal", "dense"), ("dual", "auto"), ("dual", "dense")]
DEFAULT_SETTINGS_COLUMNS = [("noise", "auto"), ("universal", "auto"), ("dual", "auto")]


def compile_instance(name: str, perturbation_type: str, encoding: str, arguments: Namespace) -> dualvnn.Benchmark:
    """Compile one instance of the benchmark `name` with `perturbation_type` and `encoding`."""
    strength, noise = (size * (DEFAULT_SETTINGS_SCALE if arguments.plain else 1) for size in PERTURBATION_SIZES[name])
    return dualvnn.compile(
        arguments.data / name,
        arguments.work / "matrix" / f"{name}-{perturbation_type}-{encoding}",
        count=1,
        seed=1,
        strength=0 if perturbation_type == "noise" else strength,
        noise=0 if perturbation_type == "universal" else noise,
        encoding=encoding,
    )


def format_outcome(validated_result: ValidatedResult) -> str:
    """Return the table cell for `validated_result`: its outcome or error category, with * if the verifier branched."""
    for substring, label in (("hung", "hung"), ("out of memory", "memory")):
        if validated_result.outcome == "error" and substring in (validated_result.reason or ""):
            return label
    return f"{validated_result.outcome}*" if validated_result.result.branches else validated_result.outcome


def main() -> None:
    parser = create_verifier_parser(__doc__)
    parser.add_argument("--timeout", type=float, default=15)
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()
    settings, rows = create_settings(arguments, use_verifier_defaults=arguments.plain), []
    columns = DEFAULT_SETTINGS_COLUMNS if arguments.plain else COLUMNS
    for name in arguments.only or PERTURBATION_SIZES:
        verdicts: dict[str, set[str]] = {perturbation_type: set() for perturbation_type, _ in columns}
        for verifier in arguments.verifier:
            cells: list[str] = []
            for perturbation_type, encoding in columns:
                if cells[:1] == ["error"]:
                    cells.append("")
                    continue
                directory = compile_instance(name, perturbation_type, encoding, arguments).directory
                results = arguments.work / "results" / f"{name}-matrix"
                run = dualvnn.run(
                    directory, verifier, settings, results=results, timeout=arguments.timeout, redo="none"
                )
                ((validated_result,),) = run.findings.values()
                verdicts[perturbation_type].add(validated_result.result.verdict)
                cells.append(format_outcome(validated_result))
                if validated_result.reason:
                    print(f"{verifier}, {name}, {perturbation_type}, {encoding}: {validated_result.reason}", flush=True)
            rows.append([verifier, name, *cells])
        for perturbation_type in (
            perturbation_type
            for perturbation_type, type_verdicts in verdicts.items()
            if {"sat", "unsat"} <= type_verdicts
        ):
            print(f"OPPOSITE VERDICTS on {name}, {perturbation_type}")
    print(
        format_markdown_table(
            ["Verifier", "Network", *(f"{perturbation_type}, `{encoding}`" for perturbation_type, encoding in columns)],
            sorted(rows),
        )
    )
    print("\n* The verifier branched.")


if __name__ == "__main__":
    main()
