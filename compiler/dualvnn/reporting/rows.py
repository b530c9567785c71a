"""The report's row type, shared by report.csv, report.json, the HTML tables and the Python API."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

from pydantic_core import to_jsonable_python

from dualvnn.benchmark.instances import BenchmarkInstance
from dualvnn.perturbations.configs import Perturbation
from dualvnn.reference.counterexamples import CounterexampleKind
from dualvnn.verification.results import FALSIFIER, Outcome
from dualvnn.verifiers import Verdict

_EMPTY_PERTURBATION_COLUMNS = dict.fromkeys(Perturbation.model_fields)


@dataclass(frozen=True, kw_only=True)
class InstanceMetadata:
    """The names, labels and perturbation of one instance. Without a manifest, the optional fields are None."""

    instance: str
    network: str
    image: str | None = None
    label: int | None = None  # the predicted class of the clean image
    true_label: int | None = None
    perturbation: Perturbation | None = None
    scale: float | None = None  # the factor applied to the input box; 1 unless placed at a boundary
    angle: str | None = None  # such as "30" or "0-45", where the kernel is one motion blur
    raw: bool | None = None
    onnx: str
    vnnlib: str

    @classmethod
    def from_instance(cls, instance: BenchmarkInstance) -> Self:
        """Return the metadata of `instance`, from its manifest if it has one and otherwise from its file names."""
        if instance.manifest is None:
            name, network = PurePath(instance.vnnlib).stem, PurePath(instance.onnx).stem
            return cls(instance=name, network=network, onnx=instance.onnx, vnnlib=instance.vnnlib)
        (record,) = instance.manifest.instances
        image = instance.manifest.images[record.image]
        network_record = instance.manifest.networks[image.network]
        motion_match = re.fullmatch(r"motion:([\d.-]+)", record.perturbation.kernel or "")
        return cls(
            instance=record.name,
            network=network_record.name,
            image=image.name,
            label=record.label,
            true_label=image.true_label,
            perturbation=record.perturbation,
            scale=record.scale,
            angle=motion_match[1] if motion_match else None,
            raw=network_record.format.raw,
            onnx=instance.onnx,
            vnnlib=instance.vnnlib,
        )


@dataclass(frozen=True, kw_only=True)
class Row(InstanceMetadata):
    """The validated result of one run on one instance. The field names are the columns of report.csv."""

    verifier: str
    run: str  # the verifier's name, followed by the settings that distinguish this run from its other runs
    timeout: float
    verdict: Verdict  # as reported by the verifier, before validation
    outcome: Outcome
    reason: str | None
    points: int  # under VNN-COMP's scoring rules
    wall_seconds: float
    prepare_seconds: float
    solve_seconds: float | None
    branches: int | None
    peak_memory: int
    log: str | None  # `log` and `witness` are paths relative to the results directory
    witness: str | None
    # These fields describe a confirmed counterexample, and are None for any other outcome.
    predicted: int | None = None
    margin: float | None = None
    kernel_sum: float | None = None
    kind: CounterexampleKind | None = None
    real_picture: bool | None = None  # an image of the set rounds, without clipping, to a misclassified 8-bit image
    survives_rounding: bool | None = None  # misclassified after clipping and rounding, even if outside the set
    ssim: float | None = None
    lpips: float | None = None
    # These apply to every outcome. They come last, so that the earlier columns of the CSV keep their indices.
    late: bool = False  # a sat or unsat after the timeout
    fingerprint: str | None = None  # of the verifier's code
    fork_server: bool = False  # if true, the times exclude the verifier's start-up
    tile: str | None = None  # the parameter ranges of a `--blur` instance
    real_blur: str | None = None  # for a counterexample in a tile: a real blur that is misclassified with its noise

    @property
    def is_falsifier(self) -> bool:
        """Whether the row is a result of dualvnn's falsifier, not of a verifier."""
        return self.verifier == FALSIFIER and self.fingerprint is None

    @property
    def is_unchecked(self) -> bool:
        """Whether the outcome is `unsat` and dualvnn's counterexample search could not run to check it."""
        return self.outcome == "unsat" and self.reason is not None

    def flat(self) -> dict[str, Any]:
        """Return the row as in report.csv and report.json, with one key for each field of `perturbation`."""
        columns: dict[str, Any] = {}
        for name, value in vars(self).items():
            if name == "perturbation":
                columns |= to_jsonable_python(vars(value)) if value else _EMPTY_PERTURBATION_COLUMNS
            else:
                columns[name] = value
        return columns

    @classmethod
    def get_column_names(cls) -> list[str]:
        """Return the column names of report.csv, in the order of the keys of `flat`."""
        fields = cls.__dataclass_fields__
        return [
            column for name in fields for column in (_EMPTY_PERTURBATION_COLUMNS if name == "perturbation" else [name])
        ]

    def passes_lpips_filter(self, max_lpips: float | None) -> bool:
        """Return whether the outcome is `sat` with `lpips` at most `max_lpips`.

        If `max_lpips` is None, every `sat` passes. Otherwise a row with no LPIPS value fails.
        """
        return self.outcome == "sat" and (max_lpips is None or (self.lpips is not None and self.lpips <= max_lpips))
