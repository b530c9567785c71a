"""The `report` pipeline: read and validate the results, compute SSIM and LPIPS, and write the output files."""

from dataclasses import replace
from importlib.util import find_spec
from os import PathLike

from dualvnn.benchmark.instances import get_category, read_benchmark
from dualvnn.errors import InputError
from dualvnn.options import ReportOptions, expand_user_path
from dualvnn.reporting import lpips as lpips_metric
from dualvnn.reporting import output_files
from dualvnn.reporting.class_names import read_class_names
from dualvnn.reporting.export import export_counterexamples
from dualvnn.reporting.instance_images import RendererFactory
from dualvnn.reporting.result_validation import ReportEntry, build_report_entries
from dualvnn.reporting.rows import InstanceMetadata
from dualvnn.reporting.summary import Report
from dualvnn.verification.expected_results import load_expected_results
from dualvnn.verification.store import ResultStore, get_default_results_directory

_DEFAULT_OPTIONS = ReportOptions.model_construct()


def report(
    benchmark: str | PathLike[str],
    *,
    results: str | PathLike[str] | None = None,
    answers: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    classes: str | PathLike[str] | None = None,
    lpips: bool = _DEFAULT_OPTIONS.lpips,
    max_lpips: float | None = None,
    export: str | PathLike[str] | None = None,
    progress: bool = False,
) -> Report:
    """Write report.html, report.csv and report.json for the results of `benchmark` that are stored so far.

    `results` and `answers` are the directories of stored and expected results, as for `run`. `out` is the output
    directory, and `classes` is a file of class names. LPIPS is computed if `lpips` is true and its extra is installed;
    `max_lpips` limits the gallery and the export to that distance. `export` is a directory for counterexample images.
    """
    options = ReportOptions.from_mapping(
        {
            "results": results,
            "answers": answers,
            "out": out,
            "classes": classes,
            "lpips": lpips,
            "max_lpips": max_lpips,
            "export": export,
        }
    )
    lpips, max_lpips = options.lpips, options.max_lpips
    _require_prerequisites(options)
    from dualvnn.reporting import page  # imported here because it requires the `report` extra

    instances, manifest = read_benchmark(expand_user_path(benchmark), progress=progress)
    store = ResultStore(options.results or get_default_results_directory(instances[0].directory.resolve()))
    output_directory = options.out or store.directory / "report"
    output_files.validate_output_directory(output_directory)
    if manifest is None and (export or classes or max_lpips is not None):
        raise InputError(
            f"{instances[0].directory} has no manifest, so its counterexamples cannot be rendered as images. "
            "Omit --export, --classes and --max-lpips, or use a benchmark from dualvnn compile."
        )
    class_count = max((network.classes for network in manifest.networks.values()), default=0) if manifest else 0
    class_names = read_class_names(options.classes, class_count)

    expected_results = load_expected_results(instances, options.answers)
    stored_results = store.read_results()
    instance_metadata = list(map(InstanceMetadata.from_instance, instances))
    renderer_factory = RendererFactory(instances, manifest, store)
    entries = build_report_entries(instances, instance_metadata, stored_results, expected_results)
    entries, lpips_note = _measure_similarity(entries, renderer_factory, store, lpips, max_lpips, progress)
    current_hashes = {instance.hashes for instance in instances}
    stale_count = len({result.key for result in stored_results if result.hashes not in current_hashes})
    disproved_instances = {
        entry.row.instance for entry in entries if expected_results.describe_refutation(entry.result)
    }
    benchmark_report = Report(
        name=get_category(instances[0]),
        directory=output_directory,
        instances=instance_metadata,
        rows=[entry.row for entry in entries],
        stale_count=stale_count,
        max_lpips=max_lpips,
        lpips_note=lpips_note,
        export=None,
        expected_results=expected_results,
        disproved_count=len(disproved_instances),
    )

    rows = [row.flat() for row in benchmark_report.rows]
    text_by_filename = {
        output_files.CSV_FILENAME: output_files.format_csv(rows),
        output_files.JSON_FILENAME: output_files.format_json(benchmark_report.to_json_dict() | {"rows": rows}),
        output_files.HTML_FILENAME: page.render_page(
            benchmark_report, instances, entries, renderer_factory, class_names
        ),
    }
    output_files.write_report(output_directory, text_by_filename)
    if options.export:
        export_summary = export_counterexamples(entries, renderer_factory, options.export, max_lpips, progress=progress)
        return replace(benchmark_report, export=export_summary)
    return benchmark_report


def _require_prerequisites(options: ReportOptions) -> None:
    """Raise InputError if an extra that `options` requires is missing, or `options.results` is not a directory."""
    if not (find_spec("skimage") and find_spec("matplotlib")):
        raise InputError(
            "report requires scikit-image and matplotlib. Run pip install '.[report]' in dualvnn's source directory."
        )
    if options.results and not options.results.is_dir():
        raise InputError(
            f"there is no directory {options.results}. Give --results the directory that dualvnn run wrote."
        )
    if options.max_lpips is not None and not lpips_metric.is_installed():
        raise InputError(f"--max-lpips requires the lpips extra. Run {lpips_metric.INSTALL_HINT}.")


def _measure_similarity(
    entries: list[ReportEntry],
    renderer_factory: RendererFactory,
    store: ResultStore,
    use_lpips: bool,
    max_lpips: float | None,
    progress: bool,
) -> tuple[list[ReportEntry], str]:
    """Return `entries` with SSIM and LPIPS added, and a note that states the LPIPS method or why it is missing."""
    from dualvnn.reporting.similarity import (
        add_similarity_metrics,
    )  # imported here because it requires the `report` extra

    if not use_lpips or not lpips_metric.is_installed():
        lpips_note = (
            f"LPIPS is missing: it requires {lpips_metric.INSTALL_HINT}." if use_lpips else "LPIPS was skipped."
        )
        return add_similarity_metrics(entries, renderer_factory, None, progress=progress), lpips_note
    cached_lpips = lpips_metric.CachedLpips(store.directory / "lpips.json", required=max_lpips is not None)
    try:
        entries = add_similarity_metrics(entries, renderer_factory, cached_lpips, progress=progress)
    finally:
        cached_lpips.save_cache()  # also after Ctrl-C, so that the next report reuses the computed values
    if cached_lpips.load_error:
        return entries, f"LPIPS is missing: {cached_lpips.load_error}"
    return entries, f"{lpips_metric.METHOD_DESCRIPTION}."
