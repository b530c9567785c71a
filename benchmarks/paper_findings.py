"""Compare dualvnn's fraction of SAT results with the paper's, and report image metrics of the counterexamples.

    python benchmarks/paper_findings.py DATA --verifier abcrown

It needs the `report` and `lpips` extras. Intervals are Wilson's, at 95%.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

import dualvnn
from dualvnn.perturbations.kernels import build_identity_kernel, parse_kernels
from dualvnn.reference.model import ReferenceModel, ReferenceModelLoader
from dualvnn.reporting.rows import Row
from paper_sample import ANGLES, PUBLISHED_SAT_PERCENT, SIZES, SMALL_BENCHMARKS, PaperSample, generate_paper_samples
from processes import format_markdown_table
from sampling import create_settings, create_verifier_parser

KEEP_BRIGHTNESS_BENCHMARK = "oval21"
MAX_LPIPS = 0.4
BLEND_STRENGTHS = np.linspace(0.05, 1, 20)

GroupedRows = dict[tuple[str, str, str], list[Row]]  # by network, setting and type


def format_percent_with_interval(count: int, total: int) -> str:
    """Return `count` / `total` as a percentage, with its 95% Wilson interval."""
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return f"{100 * count / total:.0f} ({100 * low:.0f}-{100 * high:.0f})"


def format_sat_columns(rows: list[Row]) -> list[str]:
    """Return the cells for the outcome counts, the SAT percentage and the percentage that passes the LPIPS filter."""
    sat, unsat = (sum(row.outcome == outcome for row in rows) for outcome in ("sat", "unsat"))
    similar_count = sum(row.passes_lpips_filter(MAX_LPIPS) for row in rows)
    return [
        f"{sat} / {unsat} / {len(rows) - sat - unsat}",
        format_percent_with_interval(sat, len(rows)),
        format_percent_with_interval(similar_count, len(rows)),
    ]


def format_sat_table(grouped_rows: GroupedRows, setting: str) -> str:
    """Return a Markdown table that compares the SAT percentages under `setting` with the paper's."""
    rows = [
        [name, perturbation_type, str(PUBLISHED_SAT_PERCENT[name][perturbation_type]), *format_sat_columns(group)]
        for (name, group_setting, perturbation_type), group in grouped_rows.items()
        if group_setting == setting
    ]
    return format_markdown_table(
        ["Network", "Type", "Paper, %", "sat / unsat / open", "SAT, %", f"LPIPS up to {MAX_LPIPS}, %"], rows
    )


def format_image_metrics_table(grouped_rows: GroupedRows) -> str:
    """Return a Markdown table of the counterexamples' image metrics, by setting and perturbation type."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for (_, setting, perturbation_type), group in grouped_rows.items():
        groups[setting, perturbation_type] += [row for row in group if row.outcome == "sat"]
    rows = [
        [
            *key,
            str(len(group)),
            *(str(sum(bool(getattr(r, n)) for r in group)) for n in ("survives_rounding", "real_picture")),
        ]
        + [f"{np.median([getattr(r, n) for r in group]):.2f}" for n in ("kernel_sum", "ssim", "lpips")]
        for key, group in groups.items()
        if group
    ]
    counts = ["Counterexamples", "Survive clipping and rounding", "Valid 8-bit images"]
    return format_markdown_table(["Setting", "Type", *counts, "Median kernel sum", "Median SSIM", "Median LPIPS"], rows)


def is_falsified_by_kernel(reference_model: ReferenceModel, name: str, size: int, strengths: np.ndarray) -> bool:
    """Return whether the kernel `name`, of shape [size, size], changes the predicted class at any of `strengths`."""
    ((kernel_family,), identity) = parse_kernels(name), build_identity_kernel((size, size))
    (kernel,) = kernel_family.build_matrices(size, "", ends_only=False)
    images = (reference_model.compute_blurred_input(identity + t * (kernel - identity)) for t in strengths)
    return any(
        reference_model.network.compute_logits(image).argmax() != reference_model.instance.label for image in images
    )


def count_falsifying_blurs(sample: PaperSample, benchmark: dualvnn.Benchmark) -> list[int]:
    """Return four counts of blurs that change the predicted class of the image of `sample`.

    The first three are 0 or 1: for the sampled blur, for any blend of it with the identity, and for any of the 21
    blurs. The fourth counts the 9 restricted sets of the paper's code: 3 single kernels at 3 strengths.
    """
    reference_model, full_strength = (
        ReferenceModelLoader(benchmark.directory, benchmark.manifest)(benchmark.instances[-1]),
        np.ones(1),
    )
    sampled_kernel = f"motion:{sample.angle}"
    is_falsified_by_any = any(
        is_falsified_by_kernel(reference_model, f"motion:{angle}", size, full_strength)
        for angle in ANGLES
        for size in SIZES
    )
    single_kernel_count = sum(
        is_falsified_by_kernel(reference_model, name, sample.kernel_size, max_strength * BLEND_STRENGTHS)
        for name in (sampled_kernel, "box", "sharpen")
        for max_strength in (0.2, 0.5, 1)
    )
    return [
        is_falsified_by_kernel(reference_model, sampled_kernel, sample.kernel_size, full_strength),
        is_falsified_by_kernel(reference_model, sampled_kernel, sample.kernel_size, BLEND_STRENGTHS),
        is_falsified_by_any,
        single_kernel_count,
    ]


def main() -> None:
    parser = create_verifier_parser(__doc__)
    parser.add_argument("--size", type=int, default=12)
    arguments = parser.parse_args()
    grouped_rows: GroupedRows = defaultdict(list)
    blur_counts: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
    work_directory: Path = arguments.work / "paper"
    for name in arguments.only or SMALL_BENCHMARKS:
        for index, sample in enumerate(
            generate_paper_samples(arguments.data / name, arguments.size, work_directory / "scratch")
        ):
            for setting in ["paper", "cover", "faint", *(["kept"] if name == KEEP_BRIGHTNESS_BENCHMARK else [])]:
                benchmark = sample.compile_benchmark(setting, work_directory / f"{name}-{setting}-{index}")
                results = arguments.work / "results" / benchmark.directory.name
                dualvnn.run(
                    benchmark.directory, arguments.verifier[0], create_settings(arguments), results=results, redo="none"
                )
                for row in dualvnn.report(benchmark.directory, results=results, max_lpips=MAX_LPIPS).rows:
                    grouped_rows[name, setting, row.perturbation.type].append(row)
                if setting in ("paper", "cover"):
                    blur_counts[name, setting].append(count_falsifying_blurs(sample, benchmark))
    for setting in dict.fromkeys(setting for _, setting, _ in grouped_rows):
        print(f"{setting}\n\n{format_sat_table(grouped_rows, setting)}\n")
    print(format_image_metrics_table(grouped_rows), end="\n\n")
    header = ["Network", "Setting", "Images", "The sampled blur", "A blend with it", "Any of the 21 blurs"]
    header.append("One-kernel sets, of 9 per image")
    print(
        format_markdown_table(
            header,
            [
                [*key, str(len(counts_per_image)), *map(str, np.sum(counts_per_image, axis=0))]
                for key, counts_per_image in blur_counts.items()
            ],
        )
    )


if __name__ == "__main__":
    main()
