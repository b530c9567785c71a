"""The `certify` command: classify, falsify and prove each image, then write the table and the page."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from dualvnn.certification.classifiers import unload_classifiers
from dualvnn.certification.jobs import CertificationJob, JobOutcome, is_job_pending, run_certification_job
from dualvnn.certification.page import render_page
from dualvnn.certification.questions import ImageSelector, Question, SelectedImage, build_questions, parse_sets
from dualvnn.certification.results import (
    CSV_COLUMNS,
    CSV_FILENAME,
    HTML_FILENAME,
    Certification,
    CertificationRow,
    build_row,
    compare_models,
)
from dualvnn.certification.state import StateStore
from dualvnn.errors import InputError, format_suggestion
from dualvnn.falsification.falsifier import is_attack_available
from dualvnn.formatting import escape_undecodable, format_count, track_progress
from dualvnn.options import (
    CERTIFY_SOURCE_OPTIONS,
    CertifyOptions,
    Options,
    Padding,
    Settings,
    expand_user_path,
    to_absolute_path,
)
from dualvnn.reporting.output_files import HTML_SIGNATURE, validate_output_directory
from dualvnn.verification.executors import Executor
from dualvnn.verification.results import VerifierIdentity
from dualvnn.verification.run_pipeline import create_executor
from dualvnn.verifiers import Verifier
from dualvnn.verifiers.discovery import locate_preferred_verifier, resolve_verifiers
from dualvnn.verifiers.supervisor import SERVER_POOL

type SourcePath = str | PathLike[str]

_DEFAULTS = CertifyOptions.model_construct()
_FILE_SIGNATURES = {CSV_FILENAME: ",".join(CSV_COLUMNS[:6]).encode(), HTML_FILENAME: HTML_SIGNATURE}
_MAX_INITIAL_FAILURES = 3  # jobs that may end in verifier errors before any call has succeeded

logger = logging.getLogger(__name__)


def certify(
    sources: SourcePath | Sequence[SourcePath],
    out: SourcePath,
    options: Options | None = None,
    *,
    blur: SourcePath | Sequence[SourcePath],
    noise: float | str | Sequence[float | str] = _DEFAULTS.noise[0],
    padding: Padding = _DEFAULTS.padding,
    budget: float = _DEFAULTS.budget,
    min_certified: float | None = None,
    attack: bool = _DEFAULTS.attack,
    verifier: str | Verifier | None = None,
    settings: Settings | None = None,
    jobs: int = _DEFAULTS.jobs,
    scheduler: str | None = None,
    progress: bool = False,
    **keywords: Any,
) -> Certification:
    """Measure the certified accuracy of `sources` under each `blur` and `noise`, and write the results to `out`.

    Each source is one that `compile` takes; `options` and `keywords` are its options for images and their format.
    `budget` is in seconds for each model, image and set, and a rerun resumes. `verifier` defaults to the preferred
    installed one. Raise UnsoundError if a counterexample contradicts one of its proofs.
    """
    settings, store = settings or Settings(), StateStore(expand_user_path(out).absolute())
    certify_options = CertifyOptions.from_mapping(
        {"blur": blur, "noise": noise, "padding": padding, "budget": budget, "min_certified": min_certified}
        | {"attack": attack, "jobs": jobs, "scheduler": scheduler}
    )
    sets = parse_sets(certify_options)
    selector = ImageSelector(_list_sources(sources), _merge_source_options(options, keywords), sets)
    validate_output_directory(store.directory, _FILE_SIGNATURES)
    needs_verifier = any(item.needs_verifier for item in sets)
    resolved_verifier = _resolve_verifier(verifier, settings, certify_options.budget) if needs_verifier else None
    identity = resolved_verifier and VerifierIdentity.from_verifier(resolved_verifier, settings.device)
    shared_paths = (store.directory, *([resolved_verifier.entry] if resolved_verifier else []))
    executor = create_executor(certify_options.scheduler, certify_options.jobs, settings.device, shared_paths)
    uses_attack = certify_options.attack and is_attack_available()

    with store.lock_directory(), store.create_work_directory() as staging_directory, SERVER_POOL:
        images = selector.stage_images(staging_directory, progress=progress)
        verifier_key = identity.compute_verifier_key() if identity else ""
        questions = build_questions(images, sets, verifier_key)
        jobs_by_key = {
            question.key: CertificationJob(
                question, store, resolved_verifier, settings, certify_options.budget, uses_attack
            )
            for question in questions
            if question.image.pixels_path
        }
        with store.reject_unsound_verifier(verifier_key, _FILE_SIGNATURES):
            failures = _run_pending_jobs(executor, list(jobs_by_key.values()), progress)
        rows = [_read_row(question, store) for question in questions]
        notes = [
            *_list_image_notes(images, selector.note_counts),
            *_list_budget_notes(rows, certify_options, failures),
        ]
        certification = Certification(
            store.directory, rows, compare_models(questions, rows), tuple(notes), certify_options.min_certified
        )
        files = {CSV_FILENAME: certification.format_csv(), HTML_FILENAME: render_page(certification, questions)}
        for filename, text in files.items():
            store.write_file(filename, escape_undecodable(text).encode(errors="replace"))
    return certification


def _list_sources(sources: SourcePath | Sequence[SourcePath]) -> list[str | Path]:
    source_list = [sources] if isinstance(sources, str | PathLike) else sources
    if not source_list:
        raise InputError("no model was named. Give one, such as net.onnx or demo.")
    return list(dict.fromkeys(source if isinstance(source, str) else Path(source) for source in source_list))


def _merge_source_options(options: Options | None, keywords: dict[str, Any]) -> Options:
    """Return `options` updated with `keywords`. Raise InputError if either sets an option that `certify` lacks."""
    for name in [*keywords, *(options.model_fields_set if options else ())]:
        if name not in CERTIFY_SOURCE_OPTIONS:
            hint = format_suggestion(name, [*CERTIFY_SOURCE_OPTIONS, *CertifyOptions.model_fields])
            hint = "Give it to certify as a keyword." if name in CertifyOptions.model_fields else hint
            raise InputError(f"certify does not take '{name}' among the options of its images. {hint}")
    return Options.merge_overrides(options, keywords)


def _resolve_verifier(choice: str | Verifier | None, settings: Settings, budget: float) -> Verifier | None:
    """Return the verifier for `choice`, or the preferred one. A `budget` of 0 does not require that one exists."""
    try:
        choice = choice or locate_preferred_verifier(to_absolute_path(settings.verifiers_file))
    except InputError:
        if budget:
            raise
        return None
    return resolve_verifiers([choice], settings)[0]


def _run_pending_jobs(executor: Executor, jobs: list[CertificationJob], progress: bool) -> list[JobOutcome]:
    """Run those of `jobs` that have work left, and return the outcomes that ended in verifier errors.

    Raise InputError if the verifier has only failed.
    """
    pending_jobs = [job for job in jobs if is_job_pending(job)]
    logger.info(f"{format_count(len(pending_jobs), 'job')} to run, and {len(jobs) - len(pending_jobs):,} done before.")
    if not pending_jobs:
        return []
    failures, has_working_verifier = [], False
    try:
        with closing(executor.map_jobs(run_certification_job, pending_jobs)) as outcome_stream:
            outcomes = track_progress(outcome_stream, "Certifying", len(pending_jobs), enabled=progress)
            for count, outcome in enumerate(outcomes, 1):
                row = outcome.row
                logger.info(
                    f"[{count:,}/{len(pending_jobs):,}] {row.status} in {row.seconds:.1f} s: {row.model}, {row.image}"
                )
                has_working_verifier |= row.verifier_call_count > 0
                failures += [outcome] if outcome.verifier_error else []
                if (
                    failures
                    and not has_working_verifier
                    and (len(failures) == _MAX_INITIAL_FAILURES or count == len(jobs))
                ):
                    raise InputError(f"the verifier failed on every tile: {failures[0].verifier_error}")
    except KeyboardInterrupt:
        logger.info(f"Stopped. The results so far are in {jobs[0].store.directory}, and the same command resumes.")
        raise
    finally:
        unload_classifiers()
    return failures


def _read_row(question: Question, store: StateStore) -> CertificationRow:
    """Return the row of `question` from its stored state. Raise InputError if that is missing."""
    if question.image.pixels_path is None:
        return build_row(question, None)
    if state := store.read_state(question.key):
        return build_row(question, state)
    raise InputError(f"a result was deleted from {store.directory} during the run. Run again.")


def _list_image_notes(images: list[SelectedImage], conversion_counts: Counter[str]) -> Iterator[str]:
    """Yield sentences on missing labels, conversions, a suspect input format and removed final activations."""
    if not all(image.has_true_label for image in images):
        yield "Images without a true label are labelled with the model's own prediction, so they count as correct."
    for conversion in conversion_counts:
        yield f"Some images were {conversion}."
    image_counts = Counter(image.model for image in images)
    error_counts = Counter(image.model for image in images if image.pixels_path is None)
    for model, image_count in image_counts.items():
        if 2 * error_counts[model] > image_count:
            yield (
                f"{model.name} misclassifies {error_counts[model]:,} of {format_count(image_count, 'clean image')}. "
                "If that is unexpected, check --normalise or --mean and --std, --pixel-max, --layout, --channels and "
                "--classes."
            )
        if model.removed_activations:
            activations = " and ".join(model.removed_activations)
            yield f"Proofs for {model.name} are about the logits, before the final {activations}, which can tie."


def _list_budget_notes(
    rows: list[CertificationRow], options: CertifyOptions, failures: list[JobOutcome]
) -> Iterator[str]:
    """Yield sentences on what left rows unknown."""
    if failures:
        yield (
            f"Verifier errors ended {format_count(len(failures), 'job')}, which a rerun retries. "
            f"The first: {failures[0].verifier_error}"
        )
    if unknown_rows := [row for row in rows if row.status == "unknown"]:
        yield (
            f"{len(unknown_rows):,} of {format_count(len(rows), 'row')} had no verdict within {options.budget:g} s. "
            "A larger --budget continues them, unless a blurred image is too near a tie to decide."
        )
        if options.attack and not is_attack_available() and any(row.noise for row in unknown_rows):
            yield "The noise was not attacked, because torch or onnx2pytorch is missing. Install the extra [attack]."
