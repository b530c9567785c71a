"""The `check` pipeline: VNN-COMP format rules, file hashes, and equivalence with the reference model."""

import hashlib
import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import batched, chain
from pathlib import Path

from dualvnn.benchmark.manifest import (
    INSTANCES_CSV_FILENAME,
    MANIFEST_FILENAME,
    InstanceRecord,
    Manifest,
    NetworkRecord,
    read_manifest,
)
from dualvnn.benchmark.summary import format_time_limit_warning
from dualvnn.errors import InputError
from dualvnn.files.reading import MB, read_text
from dualvnn.formatting import format_count, track_progress
from dualvnn.graphs.inspection import GraphFile
from dualvnn.graphs.network import Network
from dualvnn.graphs.runtime import SCORE_TOLERANCE, GraphError, OnnxRunner, create_logits_runner
from dualvnn.options import expand_user_path
from dualvnn.reference.model import ReferenceModel, ReferenceModelLoader
from dualvnn.validation import equivalence, tiles
from dualvnn.validation.rules import StrictCsvRow, find_portability_error, read_strict_instances_csv
from dualvnn.vnnlib.robustness import MAX_SPEC_BYTES, parse_spec
from dualvnn.vnnlib.sections import split_sections

_MAX_LISTED_PROBLEMS = 30
_MAX_BATCH_ROWS = 32
_MAX_THREAD_COUNT = 4
_MIN_THREADED_GRAPH_BYTES = 1 * MB  # a smaller graph spends most of its time in Python, which holds the GIL
_MAX_CONCURRENT_GRAPH_BYTES = 200 * MB  # a loaded graph takes several times its file's size


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`: the number of instances, the problems found, and informational notes."""

    instance_count: int
    problems: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def summary(self) -> str:
        """Return the text that `dualvnn check` prints: the first problems, the notes and the verdict."""
        lines = [f"FAIL {problem}" for problem in self.problems[:_MAX_LISTED_PROBLEMS]]
        verdict = "passed" if self.passed else f"failed, with {format_count(len(self.problems), 'problem')}"
        return "\n".join(
            [*lines, *self.notes, f"The check of {format_count(self.instance_count, 'instance')} {verdict}."]
        )


def check(directory: str | os.PathLike[str], *, progress: bool = False) -> CheckResult:
    """Check the benchmark in `directory`, and return its problems in the result.

    Raise InputError only if `directory` contains neither instances.csv nor a manifest. `progress` enables a progress
    bar.
    """
    directory = expand_user_path(directory)
    if not any(os.path.lexists(directory / name) for name in (INSTANCES_CSV_FILENAME, MANIFEST_FILENAME)):
        raise InputError(f"{directory} has no {INSTANCES_CSV_FILENAME}. Give the directory that dualvnn compile wrote.")
    rows: list[StrictCsvRow] = []
    try:
        rows, problems = read_strict_instances_csv(directory)
        manifest = read_manifest(directory) if os.path.lexists(directory / MANIFEST_FILENAME) else None
    except InputError as error:
        return CheckResult(len(rows), [str(error)])
    checker = _InstanceChecker(directory, manifest)
    executor = ThreadPoolExecutor(_select_thread_count(directory, rows))
    try:
        file_problems = executor.submit(list, _check_manifest_files(directory, manifest, rows) if manifest else ())
        results = chain.from_iterable(executor.map(checker.check_rows, _batch_by_graph(rows)))
        problems_by_row = dict(track_progress(results, "Checking", len(rows), enabled=progress))
        problems += chain(file_problems.result(), *(problems_by_row[row] for row in rows))
    finally:
        executor.shutdown(cancel_futures=True)
    problems += checker.check_tile_coverage()
    notes = checker.format_notes() + format_time_limit_warning(sum(row.timeout for row in rows))
    return CheckResult(len(rows), list(dict.fromkeys(problems)), notes)


def _select_thread_count(directory: Path, rows: list[StrictCsvRow]) -> int:
    """Return the number of graphs to check concurrently, from the size of the largest ONNX file in `rows`."""
    paths = {directory / row.onnx for row in rows}
    graph_bytes = max((path.stat().st_size for path in paths if path.is_file()), default=0)
    if graph_bytes < _MIN_THREADED_GRAPH_BYTES:
        return 1
    return min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT, _MAX_CONCURRENT_GRAPH_BYTES // graph_bytes or 1)


def _batch_by_graph(rows: list[StrictCsvRow]) -> list[tuple[StrictCsvRow, ...]]:
    """Return `rows` in batches of at most _MAX_BATCH_ROWS that share their ONNX file."""
    rows_by_graph: dict[str, list[StrictCsvRow]] = defaultdict(list)
    for row in rows:
        rows_by_graph[row.onnx].append(row)
    return [batch for group in rows_by_graph.values() for batch in batched(group, _MAX_BATCH_ROWS, strict=False)]


def _check_manifest_files(directory: Path, manifest: Manifest, rows: list[StrictCsvRow]) -> Iterator[str]:
    """Yield a message if `rows` differ from `manifest`, and one for each file that is missing or has another hash."""
    if rows != [
        StrictCsvRow(instance.onnx.path, instance.vnnlib.path, instance.timeout) for instance in manifest.instances
    ]:
        count_text = format_count(len(manifest.instances), "instance")
        yield f"{INSTANCES_CSV_FILENAME} does not list the manifest's {count_text}"
    for path, sha256 in manifest.get_file_hashes().items():
        try:
            with (directory / path).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                    yield f"{path}: has changed since it was compiled"
        except OSError:
            yield f"{path}: is missing"


class _InstanceChecker:
    """A checker of instances.csv rows that accumulates error statistics. Threads may call `check_rows` concurrently."""

    def __init__(self, directory: Path, manifest: Manifest | None) -> None:
        self._directory, self._manifest = directory, manifest
        self._model_loader = ReferenceModelLoader(directory, manifest) if manifest else None
        self._instances = (
            {(instance.onnx.path, instance.vnnlib.path): instance for instance in manifest.instances}
            if manifest
            else {}
        )
        self._statistics = equivalence.ErrorStatistics()
        self._has_newer_onnx_version = False
        self._real_blur_count = self._partial_set_count = 0
        self._lock = threading.Lock()  # for the statistics and the caches
        self._predicted_classes: dict[str, int] = {}  # of the clean images
        self._get_source = lru_cache(maxsize=2)(self._load_source)

    def check_rows(self, rows: tuple[StrictCsvRow, ...]) -> list[tuple[StrictCsvRow, list[str]]]:
        """Return each of `rows`, which share their graph, with its problems. Each starts with the path of its file."""
        get_graph = lru_cache(maxsize=1)(self._load_graph)

        def check_row(row: StrictCsvRow) -> list[str]:
            if missing := [f"{path}: is missing" for path in row[:2] if not (self._directory / path).is_file()]:
                return missing
            instance = self._instances.get(row[:2])
            try:
                graph, runner = get_graph(row.onnx, instance.image_tensor_names if instance else ())
            except InputError as error:
                return [f"{row.onnx}: {error}"]
            try:
                return [f"{row.vnnlib}: {problem}" for problem in self._check_spec(row, graph, runner, instance)]
            except (InputError, GraphError) as error:
                return [f"{row.vnnlib}: {error}"]

        return [(row, check_row(row)) for row in rows]

    def check_tile_coverage(self) -> list[str]:
        """Return a problem for each `--blur` set that has all its tiles and is not covered by them."""
        if not (self._manifest and self._model_loader):
            return []
        problems, self._partial_set_count = tiles.check_coverage(self._manifest, self._model_loader)
        return problems

    def format_notes(self) -> list[str]:
        """Return notes on ONNX version compatibility and on the maximum errors of the rows checked."""
        notes = []
        if self._has_newer_onnx_version:
            notes.append("Some networks have an opset above 17 or an IR version above 8, which older verifiers reject.")
        if self._model_loader is None:
            return [*notes, f"There is no {MANIFEST_FILENAME}, so only the competition's rules were checked."]
        if self._real_blur_count:
            notes.append(f"Tested the tiles against {format_count(self._real_blur_count, 'real blur')}.")
        if self._partial_set_count:
            notes.append(
                f"Only some tiles are present for {format_count(self._partial_set_count, 'pair')} of image and blur, "
                "so unsat on those does not cover the blur."
            )
        image_error = self._statistics.max_image_error
        image_note = (
            "" if image_error is None else f", images {image_error:.1e} (tolerance {equivalence.IMAGE_TOLERANCE:.0e})"
        )
        return [
            *notes,
            f"Compared with SciPy and the source networks at {self._statistics.point_count:,} points. "
            f"Largest differences: scores {self._statistics.max_score_error:.1e} "
            f"(tolerance {SCORE_TOLERANCE:.0e}){image_note}.",
        ]

    def _check_spec(
        self, row: StrictCsvRow, graph: GraphFile, runner: OnnxRunner, instance: InstanceRecord | None
    ) -> Iterator[str]:
        text = read_text(self._directory / row.vnnlib, "spec", MAX_SPEC_BYTES)
        spec = parse_spec(text, "here")
        sections = split_sections(text)
        if portability_error := find_portability_error(sections, spec.version):
            yield portability_error
        if spec.lower.size != math.prod(graph.input_shape) or spec.input_shape not in (None, graph.input_shape):
            yield f"its inputs do not match the shape {list(graph.input_shape)} of {row.onnx}"
            return
        lower_outputs = runner.compute_outputs(spec.lower)
        if spec.output_count != lower_outputs[0].size:
            yield f"it has {spec.output_count} outputs, and {row.onnx} has {lower_outputs[0].size}"
            return
        if not (instance and self._model_loader and self._manifest):
            return
        with self._lock:
            model = self._model_loader(instance)
        output_text = "".join(section for section in sections if "Y" in section)
        yield from equivalence.check_label(model, self._classify_clean_image(model), spec, output_text)
        if bound_errors := list(equivalence.check_input_bounds(model, spec, self._manifest.recipe.get("seed", 0))):
            yield from bound_errors
            return
        if instance.tile:
            yield from tiles.check_containment(model, spec)
        with self._lock:
            record = self._manifest.networks[self._manifest.images[instance.image].network]
            source = self._get_source(model.network, record)
        statistics = equivalence.ErrorStatistics()
        yield from equivalence.check_equivalence(model, spec, runner, lower_outputs, source, statistics)
        with self._lock:
            self._statistics.merge_statistics(statistics)
            self._real_blur_count += len(model.real_blurs)

    def _classify_clean_image(self, model: ReferenceModel) -> int:
        if (key := model.instance.image) not in self._predicted_classes:
            logits = model.network.compute_logits(model.input_format.to_input_tensor(model.pixels))
            self._predicted_classes[key] = int(logits.argmax())
        return self._predicted_classes[key]

    def _load_graph(self, path: str, image_tensor_names: tuple[str, ...]) -> tuple[GraphFile, OnnxRunner]:
        graph = GraphFile(self._directory / path)
        if violations := graph.list_rule_violations():
            raise InputError("; ".join(violations))
        if graph.is_version_too_new:
            self._has_newer_onnx_version = True
        return graph, graph.create_runner(image_tensor_names)

    def _load_source(self, network: Network, record: NetworkRecord) -> equivalence.SourceReference:
        if record.removed_activations not in ((), network.removed_activations):
            raise InputError(
                f"the manifest lists the removed activations {list(record.removed_activations)}, and "
                f"{record.file.path} ends in {list(network.removed_activations)}"
            )
        # Earlier releases kept the final activations in the instances.
        model = network.load_model() if record.removed_activations else network.load_source_model()
        return equivalence.SourceReference(create_logits_runner(model, []), record.format)
