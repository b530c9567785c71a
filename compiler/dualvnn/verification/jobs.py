"""Run one verifier, or the falsifier, on one instance and save the result. Every executor calls `run_job`."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from dualvnn.arrays import FloatArray
from dualvnn.benchmark.instances import BenchmarkInstance, get_category, read_unchanged_file
from dualvnn.errors import InputError
from dualvnn.falsification.falsifier import FalsificationProblem, FalsifierResult, falsify_property, is_attack_available
from dualvnn.graphs.external_data import embed_weights
from dualvnn.graphs.inspection import GraphFile
from dualvnn.graphs.runtime import GraphError, OnnxRunner, SerializedModel
from dualvnn.options import VnnlibVersion
from dualvnn.reference.model import ReferenceModelLoader
from dualvnn.reference.replay import replay_witness
from dualvnn.verification.executors import WorkerSlot
from dualvnn.verification.results import StoredResult, VerifierIdentity
from dualvnn.verification.store import ResultStore
from dualvnn.verifiers import Limits, Task, Verifier, solve
from dualvnn.vnnlib.properties import VnnlibProperty
from dualvnn.vnnlib.writer import render_spec


@dataclass(frozen=True)
class VerificationJob:
    """One attempt to run `verifier` on `instance`, with the store that receives the result."""

    instance: BenchmarkInstance
    verifier: Verifier | None  # None for the falsifier
    verifier_identity: VerifierIdentity
    timeout: float  # seconds
    store: ResultStore
    memory_bytes: int | None = None
    attempt: int = 1
    checks_unsat: bool = True  # False if the falsifier has already made the same search
    is_attacked: bool = False  # True if that search included the gradient attack

    @cached_property
    def key(self) -> str:
        """The key under which every attempt at this job is stored."""
        return self.verifier_identity.compute_job_key(self.instance.hashes, self.timeout)


class _InstanceFiles(NamedTuple):
    """The contents of an instance's files."""

    network: bytes
    spec: bytes
    weights: dict[str, bytes]  # external weight files, by name


def _read_instance_files(instance: BenchmarkInstance) -> _InstanceFiles:
    """Read the files of `instance`. Raise InputError if one no longer has its recorded hash."""
    onnx_path = instance.directory / instance.onnx
    return _InstanceFiles(
        read_unchanged_file(onnx_path, instance.onnx_sha256),
        read_unchanged_file(instance.directory / instance.vnnlib, instance.vnnlib_sha256),
        {name: read_unchanged_file(onnx_path.parent / name, sha256) for name, sha256 in instance.weight_files},
    )


class _LoadedJob:
    """A job with its spec parsed and its network in a self-contained, uncompressed ONNX file.

    That file is written to `work_directory` if needed: verifiers open the network through a symlink, relative to which
    external weight files would not resolve. Construction raises InputError if the spec or the weights are invalid.
    """

    def __init__(self, job: VerificationJob, slot: WorkerSlot, files: _InstanceFiles, work_directory: Path) -> None:
        self._job, self._slot, self._work_directory = job, slot, work_directory
        self._instance = instance = job.instance
        self._spec_bytes, self._network_bytes = files.spec, files.network
        self._property = VnnlibProperty(files.spec.decode("utf-8-sig", errors="replace"), instance.vnnlib)
        self._onnx_path = instance.directory / instance.onnx
        if files.weights:
            self._network_bytes = embed_weights(files.network, self._onnx_path, files.weights.pop)
        if instance.weight_files or not self._onnx_path.is_file():
            self._onnx_path = work_directory / self._onnx_path.name
            self._onnx_path.write_bytes(self._network_bytes)

    def run_falsifier(self) -> dict[str, Any]:
        """Return the StoredResult fields: "sat" if the falsifier finds a clear counterexample, or else "unknown"."""
        start_time = time.monotonic()
        if self._job.verifier_identity.has_attack and not is_attack_available():
            return {"verdict": "error", "reason": "this worker lacks the 'attack' extra. Install it on every worker."}
        try:
            result = self._search_box("cpu" if self._slot.gpu is None else f"cuda:{self._slot.gpu}")
        except (InputError, GraphError) as error:
            return {"verdict": "unknown", "reason": f"the falsifier could not run: {error}"}
        return {
            "verdict": "sat" if result.method else "unknown",
            "wall_seconds": time.monotonic() - start_time,
            "method": result.method,
        } | self._record_witness(result.point if result.is_accepted else None)

    def run_verifier(self, verifier: Verifier) -> dict[str, Any]:
        """Run `verifier`, search for a counterexample to an "unsat" verdict, and return the StoredResult fields."""
        job, slot = self._job, self._slot
        limits = Limits(job.memory_bytes, slot.concurrent_job_count, ignored_variables=slot.ignored_variables)
        task, fork_server = self._stage_task(verifier), job.verifier_identity.fork_server
        result = solve(verifier, task, self._work_directory, limits, slot.cancel_event, fork_server=fork_server)
        witness, reason = result.witness, result.reason
        if result.verdict == "unsat" and job.checks_unsat:
            try:
                search_result = self._search_box(None)
                witness = search_result.point if search_result.is_accepted else None
            except (InputError, GraphError) as error:
                reason = f"the check after unsat could not run: {error}"
        return {
            "verdict": result.verdict,
            "reason": reason,
            "wall_seconds": result.wall_seconds,
            "prepare_seconds": result.prepare_seconds,
            "solve_seconds": result.solve_seconds,
            "branches": result.branches,
            "peak_memory": result.peak_memory,
            "log": job.store.write_file(f"logs/{job.key}-{job.attempt}.log", result.log.read_bytes()),
        } | self._record_witness(witness)

    @cached_property
    def _runner(self) -> OnnxRunner:
        return OnnxRunner(SerializedModel(self._network_bytes, self._onnx_path.parent))

    def _search_box(self, attack_device: str | None) -> FalsifierResult:
        """Return the result of `falsify_property` on this instance, and raise as it does."""
        manifest = self._instance.manifest
        record = manifest.instances[0] if manifest else None
        kernel_box = manifest.kernel_boxes[record.kernel_box] if manifest and record else None
        problem = FalsificationProblem(
            self._onnx_path, self._runner, self._property, record, kernel_box, self._slot.cancel_event
        )
        return falsify_property(problem, attack_device=attack_device)

    def _stage_task(self, verifier: Verifier) -> Task:
        """Write the spec in the VNN-LIB version of `verifier`, and return the task.

        The translation is exact, because the bounds that dualvnn writes are float32 values.
        """
        instance, box = self._instance, self._property.box
        spec_path, spec_bytes = self._work_directory / Path(instance.vnnlib).name, self._spec_bytes
        if instance.version != verifier.vnnlib:
            assert instance.manifest is not None
            graph, label = GraphFile(self._onnx_path), instance.manifest.instances[0].label
            version = cast(VnnlibVersion, verifier.vnnlib)
            spec_bytes = render_spec(version, box, label, graph.input_shape, graph.output_shape).encode()
        spec_path.write_bytes(spec_bytes)
        return Task(
            onnx=self._onnx_path,
            spec=spec_path,
            timeout=self._job.timeout,
            inputs=self._property.input_count,
            free_variables=int((box[0] < box[1]).sum()),
            category=get_category(instance),
            device=self._job.verifier_identity.device,
            gpu=self._slot.gpu,
            outputs=self._property.output_count,
            is_attacked=self._job.is_attacked,
        )

    def _record_witness(self, witness: FloatArray | None) -> dict[str, Any]:
        """Save and replay any `witness`, and return the StoredResult fields: `witness`, and `replay` or `reason`.

        The replay includes the source network if the instance has a manifest.
        """
        if witness is None:
            return {}
        fields, manifest = {"witness": self._job.store.save_witness(witness)}, self._instance.manifest
        try:
            model = (
                ReferenceModelLoader(self._instance.directory, manifest)(manifest.instances[0]) if manifest else None
            )
            return fields | {"replay": replay_witness(witness, self._property, self._runner, model)}
        except (InputError, GraphError) as error:
            return fields | {"reason": f"the witness cannot be replayed: {error}"}


def run_job(job: VerificationJob, slot: WorkerSlot) -> StoredResult:
    """Run `job` in `slot`, replay any witness, and save and return the result.

    The function is idempotent: if this attempt already has a stored result, it returns that result.
    """
    if existing_result := job.store.find_result(job.key, job.attempt):
        return existing_result
    files = _read_instance_files(job.instance)
    with job.store.create_work_directory() as work_directory:
        try:
            loaded_job = _LoadedJob(job, slot, files, work_directory)
        except InputError as error:  # one invalid instance must not abort the run
            return _save_job_result(job, verdict="error", reason=str(error))
        del files  # a network with external weights would otherwise stay in memory twice
        fields = loaded_job.run_verifier(job.verifier) if job.verifier else loaded_job.run_falsifier()
        return _save_job_result(job, **fields)


def _save_job_result(job: VerificationJob, **result_fields: Any) -> StoredResult:
    """Build a StoredResult from `job` and `result_fields`, save it and return it."""
    result = StoredResult(
        attempt=job.attempt,
        onnx=job.instance.onnx,
        vnnlib=job.instance.vnnlib,
        onnx_sha256=job.instance.onnx_sha256,
        vnnlib_sha256=job.instance.vnnlib_sha256,
        weights_sha256=job.instance.weights_sha256,
        verifier=job.verifier_identity,
        timeout=job.timeout,
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        **result_fields,
    )
    job.store.save_result(result)
    return result
