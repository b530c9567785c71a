"""Placement of instances at seeded fractions of their falsification scales: the smallest with a counterexample."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dualvnn.benchmark import naming
from dualvnn.compilation.planning import CompileJob, CompilePlan
from dualvnn.errors import InputError
from dualvnn.files.reading import read_csv_rows
from dualvnn.formatting import format_count
from dualvnn.hashing import compute_digest, create_seeded_rng
from dualvnn.perturbations.configs import Perturbation

TABLE_KEY_COLUMNS = ("network", "image", "key")  # followed by one column for each perturbation set
SIGNIFICANT_DIGITS = 4

_KEY_LENGTH = 12
_PROVABLE_SPAN = 0.65  # the provable stratum's lower end, relative to its upper end
_UNKNOWN_PROVABLE = (0.08, 0.7)  # proofs reach from a tenth to most of the falsification scale, by network
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

logger = logging.getLogger(__name__)


class Stratum(NamedTuple):
    """A range of fractions of the falsification scale, and the fraction of the instances that lie in it."""

    weight: float
    lower: float
    upper: float


def _list_strata(perturbation: Perturbation, provable_fraction: float | None) -> list[Stratum]:
    """Return the provable, the open and the falsified stratum. The first ends at `provable_fraction`, if it is known.

    Just above the boundary, random sampling misses the counterexamples among thousands of noise variables, but often
    finds the right corner of a kernel's few. Sets without noise therefore get a smaller falsified stratum.
    """
    lower, upper = (_PROVABLE_SPAN * provable_fraction, provable_fraction) if provable_fraction else _UNKNOWN_PROVABLE
    if perturbation.noise:
        return [Stratum(0.5, lower, upper), Stratum(0.2, upper, max(upper, 0.95)), Stratum(0.3, 1.002, 1.05)]
    return [Stratum(0.6, lower, upper), Stratum(0.3, upper, max(upper, 0.99)), Stratum(0.1, 1.002, 1.005)]


def sample_boundary_scale(
    falsification_scale: float, perturbation: Perturbation, seed: int, rank: int, provable_fraction: float | None = None
) -> float:
    """Return the scale of the instance of `perturbation` on the image that was selected `rank`-th, counted from 0.

    Successive ranks follow a low-discrepancy sequence, so even a few images fill the strata in proportion, and more
    images do not change the earlier ones. Scales are log-uniform within a stratum.
    """
    offset = create_seeded_rng("boundary", seed, perturbation.model_dump_json()).random_sample()
    quantile = (offset + rank * _GOLDEN_RATIO) % 1
    strata = _list_strata(perturbation, provable_fraction)
    edges = [0, *itertools.accumulate(stratum.weight for stratum in strata)]
    quantiles = [edge for pair in itertools.pairwise(edges) for edge in pair]
    log_fraction = np.interp(quantile, quantiles, np.log([end for stratum in strata for end in stratum[1:]]))
    return float(f"{math.exp(log_fraction) * falsification_scale:.{SIGNIFICANT_DIGITS}g}")


def compute_table_key(jobs: Sequence[CompileJob]) -> str:
    """Return the table key of an image, given its `jobs`: a digest of everything that determines their boxes."""
    image = jobs[0].image
    network = image.network.record
    input_format = network.format
    conversion = input_format.layout, input_format.mean, input_format.std, input_format.pixel_max, input_format.raw
    sets = [(job.config.perturbation.model_dump_json(exclude_defaults=True), job.box.id) for job in jobs]
    return compute_digest(network.file.sha256, conversion, image.load_pixels(), *sets)[:_KEY_LENGTH]


def read_scale_table(path: Path) -> dict[str, list[float]]:
    """Return the falsification scales in the CSV file at `path`, by key. Raise InputError if it is malformed."""
    table = {}
    for line_number, row in read_csv_rows(path, "table of scales")[1:]:
        try:
            _, _, key, *cells = row
            table[key] = [float(cell) for cell in cells]
            is_valid = all(0 < scale < math.inf for scale in table[key])
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{path}, line {line_number}: expected {', '.join(TABLE_KEY_COLUMNS)} and a scale above 0 for each "
                "perturbation set. Write the table again."
            )
    return table


def place_at_boundary(plan: CompilePlan, table: dict[str, list[float]]) -> None:
    """Scale the jobs of `plan` to seeded fractions of their scales in `table`. Images without a row stay unscaled."""
    placed_jobs, unlisted_count = [], 0
    provable_fractions = plan.options.provable or {}
    for image, group in itertools.groupby(plan.jobs, lambda job: job.image):
        jobs = list(group)
        scales = table.get(compute_table_key(jobs), [])
        if len(scales) != len(jobs):
            placed_jobs += jobs
            unlisted_count += 1
            continue
        for job, falsification_scale in zip(jobs, scales, strict=True):
            perturbation = job.config.perturbation
            provable_fraction = provable_fractions.get(perturbation.type)
            scale = sample_boundary_scale(
                falsification_scale, perturbation, plan.options.seed, image.rank, provable_fraction
            )
            name = naming.build_name(
                *naming.format_image_tokens(image.network.record.name, image.record.name),
                *naming.format_perturbation_tokens(perturbation.scale_magnitudes(scale)),
                digest=compute_digest(job.name, scale),
            )
            placed_jobs.append(replace(job, name=name, scale=scale, falsification_scale=falsification_scale))
    plan.jobs = placed_jobs
    if unlisted_count:
        logger.warning(
            f"the table of falsification scales does not cover {format_count(unlisted_count, 'image')} with this "
            "network, input format and perturbation, so their instances are unscaled and may be trivial. "
            "dualvnn calibrate --no-verifier measures their boundaries."
        )
