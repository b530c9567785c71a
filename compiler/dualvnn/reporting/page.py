"""Render report.html.

To add a section, write templates/report_NAME.j2, add NAME to `sections` in `render_page`, and pass the section's data
to the template.
"""

from dualvnn.benchmark.instances import BenchmarkInstance
from dualvnn.formatting import format_count
from dualvnn.reporting import plots, statistics
from dualvnn.reporting.colours import OUTCOME_COLOURS, RUN_COLOURS
from dualvnn.reporting.gallery import build_gallery, build_preview_rows
from dualvnn.reporting.instance_images import RendererFactory
from dualvnn.reporting.plots import build_robustness_curves
from dualvnn.reporting.result_validation import ReportEntry
from dualvnn.reporting.statistics import GROUPINGS, count_outcomes_by_group
from dualvnn.reporting.summary import Report
from dualvnn.templating import load_template

MAX_TABLE_ROWS = 50  # for each HTML table; report.csv contains every row
_FAILURE_OUTCOMES = ("unsound", "unconfirmed", "error")


def render_page(
    report: Report,
    instances: list[BenchmarkInstance],
    entries: list[ReportEntry],
    renderer_factory: RendererFactory,
    class_names: dict[int, str],
) -> str:
    """Return the HTML of `report`, omitting empty sections. `class_names` maps class indices to display names."""
    preview_rows, perturbation_count = build_preview_rows(instances, renderer_factory)
    curves = build_robustness_curves(report.expected_results, instances)
    gallery_sections = build_gallery(entries, renderer_factory, report.max_lpips)
    failed_rows = [row for outcome in _FAILURE_OUTCOMES for row in report.rows if row.outcome == outcome]
    failed_rows += [row for row in report.rows if row.is_unchecked]
    has_results = bool(report.rows)
    plotted_runs = dict(list(report.runs.items())[: len(RUN_COLOURS)])
    sections = {
        "outcomes": ("Outcomes", has_results),
        "gallery": ("Counterexamples", gallery_sections),
        "tables": ("Tables", has_results),
        "curves": ("Robustness", curves),
        "times": ("Run times", has_results),
        "scores": ("Scores", has_results),
        "disagreements": ("Disagreements", has_results),
        "sets": ("Perturbation sets", preview_rows),
    }
    tables = {grouping: table for grouping in GROUPINGS if (table := report.by(grouping))}
    # If every kernel is one motion blur, the kernel table duplicates the angle table.
    if len(tables.get("kernel", ())) == len(tables.get("angle", ())):
        tables.pop("kernel", None)
    return load_template("report.j2", html=True, format_count=format_count, format_number="{:,}".format).render(
        report=report,
        sections={name: title for name, (title, has_content) in sections.items() if has_content},
        class_names=class_names,
        max_table_rows=MAX_TABLE_ROWS,
        tables=tables,
        gallery_sections=gallery_sections,
        curves=curves,
        cactus_plot_url=plots.render_cactus_plot(plotted_runs) if has_results else None,
        run_time_plot_urls={name: plots.render_run_time_plot(rows, report.rows) for name, rows in plotted_runs.items()},
        outcome_colours=OUTCOME_COLOURS,
        run_colours=RUN_COLOURS,
        correct_points=statistics.CORRECT_POINTS,
        incorrect_points=statistics.INCORRECT_POINTS,
        failed_rows=failed_rows,
        preview_rows=preview_rows,
        perturbation_count=perturbation_count,
        counts_by_perturbation=count_outcomes_by_group(
            lambda metadata: metadata.perturbation, report.instances, plotted_runs, report.max_lpips
        ),
    )
