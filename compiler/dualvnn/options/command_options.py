"""The options of `run`, `calibrate`, `package`, `report` and `fit`, and the verifier `Settings`."""

import math
import re
from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from dualvnn.errors import InputError
from dualvnn.options.fields import (
    DEFAULT_KERNEL_SIZE,
    MAX_TIMEOUT,
    AbsolutePath,
    FlagHelp,
    ImageShapeOption,
    Integer,
    JobCount,
    KernelSize,
    OptionsModel,
    Padding,
    require_choice,
)

Device = Literal["cpu", "cuda"]
RedoPolicy = Literal["errors", "none", "all"]

_BYTES_PER_UNIT = {"": 10**9, "m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}

_DEFAULT_JOB_COUNT = 1
_JOBS_HELP = "Concurrent verifier processes per machine."
_SCHEDULER_HELP = "Run on this dask cluster."
_ANSWERS_HELP = "Expected results from calibrate; by default DIR.answers."
_RESULTS_HELP = "The results directory of run; by default generated/<DIR's name>."


def _parse_memory_size(size: str | float) -> int:
    """Return `size` in bytes. A number without a unit is in GB."""
    match = re.fullmatch(r"(\d{1,9}\.?\d*) *(?:([mgt]i?)b?)?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise ValueError("give a size above 0, such as 8GB or 500MB")
    return math.ceil(float(match[1]) * _BYTES_PER_UNIT[match[2] or ""])


def _reject_null_character(argument: str) -> str:
    if "\0" in argument:
        raise ValueError("a command-line argument cannot contain a null character")
    return argument


class Settings(OptionsModel):
    """The verifier options that `run`, `verify` and `calibrate` share."""

    device: Annotated[
        Device, require_choice(*get_args(Device)), FlagHelp("Verifier", "NAME", "cpu, or cuda for one GPU per job.")
    ] = "cpu"
    memory: Annotated[  # "500MB", "8GiB", or a number of GB
        str | int | float | None,
        FlagHelp("Verifier", "SIZE", "Limit per job, such as 8GB; by default half of the memory over all jobs."),
    ] = None
    verifiers_file: Annotated[
        str | PathLike[str] | None, FlagHelp("Verifier", "FILE", "Use this file instead of verifiers.toml.")
    ] = None
    args: Annotated[
        Sequence[Annotated[str, AfterValidator(_reject_null_character)]],
        FlagHelp(
            "Verifier",
            "ARG",
            "One argument for the verifier's command line. Repeatable.",
            is_list=True,
            flag="--verifier-arg",
            hint="Give a list of strings.",
        ),
    ] = ()
    config: Annotated[
        str | PathLike[str] | None,
        FlagHelp(
            "Verifier", "FILE", "The verifier's configuration file, instead of dualvnn's.", flag="--verifier-config"
        ),
    ] = None
    plain: Annotated[bool, FlagHelp("Verifier", "", "Use the verifier's default settings.")] = False
    cold: Annotated[
        bool, FlagHelp("Verifier", "", "Start one process per instance, as VNN-COMP does, instead of a fork server.")
    ] = False

    @field_validator("memory")
    @classmethod
    def _validate_memory(cls, size: str | float | None) -> str | float | None:
        if size is not None:
            _parse_memory_size(size)
        return size

    def get_memory_bytes(self) -> int | None:
        """Return the memory limit of one job in bytes, or None if `memory` is not set."""
        return None if self.memory is None else _parse_memory_size(self.memory)


class RunOptions(OptionsModel):
    """The options of `run`, apart from `Settings`."""

    results: Annotated[
        AbsolutePath | None, FlagHelp(None, "DIR", "The results directory; by default generated/<DIR's name>.")
    ] = None
    timeout: Annotated[
        Annotated[float, Field(gt=0, allow_inf_nan=False)] | None,
        FlagHelp(None, "SECONDS", "Overrides the timeout of each instance."),
    ] = None
    jobs: Annotated[JobCount, FlagHelp(None, "N", _JOBS_HELP)] = _DEFAULT_JOB_COUNT
    scheduler: Annotated[str | None, FlagHelp(None, "ADDRESS", _SCHEDULER_HELP)] = None
    redo: Annotated[
        RedoPolicy,
        require_choice(*get_args(RedoPolicy)),
        FlagHelp(None, "WHICH", "Saved results to run again: errors, none or all."),
    ] = "errors"
    answers: Annotated[AbsolutePath | None, FlagHelp(None, "DIR", _ANSWERS_HELP)] = None
    falsify_first: Annotated[
        bool, FlagHelp(None, "", "Search for counterexamples first, and run verifiers only where none is found.")
    ] = False


class CalibrateOptions(OptionsModel):
    """The options of `calibrate`, apart from `Settings` and the `Options` of `compile`."""

    answers: Annotated[
        AbsolutePath | None,
        FlagHelp(None, "DIR", "Directory for expected results and search state; by default DIR.answers."),
    ] = None
    open_share: Annotated[
        float,
        Field(ge=0, le=1),
        FlagHelp("Search", "SHARE", "Fraction of instances between the verified and falsified scales.", flag="--open"),
    ] = 0.2
    budget: Annotated[
        Annotated[float, Field(ge=0)] | None,
        FlagHelp("Search", "SECONDS", "Verifier time for each image and perturbation; by default 4 timeouts."),
    ] = None
    probe_timeout: Annotated[
        Annotated[float, Field(ge=0.001, le=MAX_TIMEOUT)] | None,
        FlagHelp("Search", "SECONDS", "Timeout of each verifier call; by default --timeout."),
    ] = None
    tolerance: Annotated[
        float, Field(ge=0.01, le=0.9), FlagHelp("Search", "SHARE", "The relative bracket width at which a search ends.")
    ] = 0.1
    max_scale: Annotated[float, Field(ge=0.001, le=10_000), FlagHelp("Search", "X", "The largest scale to try.")] = 64
    attack: Annotated[
        bool, FlagHelp("Search", "", "Find counterexamples with torch first.", flag="--attack/--no-attack")
    ] = True
    jobs: Annotated[JobCount, FlagHelp("Verifier", "N", _JOBS_HELP)] = _DEFAULT_JOB_COUNT
    scheduler: Annotated[str | None, FlagHelp("Verifier", "ADDRESS", _SCHEDULER_HELP)] = None


class PackageOptions(OptionsModel):
    """The options of `package`. The valid range of `count` depends on the pool, so `package` checks it."""

    count: Annotated[
        Integer | None, FlagHelp(None, "N", "Instances sampled per seed; by default half, up to 6 hours.")
    ] = None
    sample_size: Annotated[
        Annotated[Integer, Field(ge=0)] | None,
        FlagHelp("Difficulty", "N", "Instances to test with random inputs; by default up to 100, by network size."),
    ] = None
    answers: Annotated[AbsolutePath | None, FlagHelp("Difficulty", "DIR", _ANSWERS_HELP)] = None
    results: Annotated[AbsolutePath | None, FlagHelp("Difficulty", "DIR", _RESULTS_HELP)] = None
    source: Annotated[
        AbsolutePath | None, FlagHelp("Built-in benchmark", "PATH", "A local copy to use in place of the download.")
    ] = None
    image_count: Annotated[
        Annotated[Integer, Field(ge=1)] | None,
        FlagHelp("Built-in benchmark", "N", "Use a seeded sample of N images in the pool, not all."),
    ] = None
    timeout: Annotated[
        Annotated[Integer, Field(ge=1, le=MAX_TIMEOUT)] | None,
        FlagHelp("Built-in benchmark", "SECONDS", "Each instance's timeout; by default the recipe's."),
    ] = None


class ReportOptions(OptionsModel):
    """The options of `report`."""

    results: Annotated[AbsolutePath | None, FlagHelp(None, "DIR", _RESULTS_HELP)] = None
    answers: Annotated[AbsolutePath | None, FlagHelp(None, "DIR", _ANSWERS_HELP)] = None
    out: Annotated[
        AbsolutePath | None,
        FlagHelp(None, "DIR", "Directory for the HTML, CSV and JSON; by default report/ in the results."),
    ] = None
    classes: Annotated[AbsolutePath | None, FlagHelp(None, "FILE", "Class names to show, as for compile.")] = None
    max_lpips: Annotated[
        Annotated[float, Field(ge=0, allow_inf_nan=False)] | None,
        FlagHelp(
            None,
            "D",
            "Also count only counterexamples with LPIPS up to D. The paper's is 0.4.",
            hint="Give a number of 0 or more; the paper's is 0.4.",
        ),
    ] = None
    lpips: Annotated[bool, FlagHelp(None, "", "Skip LPIPS, which is slow.", flag="--no-lpips")] = True
    export: Annotated[
        AbsolutePath | None, FlagHelp(None, "DIR", "Write the misclassified images to DIR, in one directory per class.")
    ] = None

    @model_validator(mode="after")
    def _require_lpips_for_filter(self) -> Self:
        if self.max_lpips is not None and not self.lpips:
            raise InputError("--max-lpips filters by LPIPS, which --no-lpips skips. Keep one.")
        return self


class FitOptions(OptionsModel):
    """The options of `fit`."""

    share: Annotated[
        float,
        Field(gt=0, lt=1),
        FlagHelp(None, "F", "The fraction of new pairs to cover.", hint="Give a fraction, such as 0.95 for 95%."),
    ] = 0.95
    kernel_size: Annotated[KernelSize, FlagHelp(None, "K", "Side of the kernel; odd.")] = DEFAULT_KERNEL_SIZE
    image_shape: Annotated[
        ImageShapeOption | None, FlagHelp(None, "CxHxW", "Resize the images to the network's input, as compile does.")
    ] = None
    padding: Annotated[
        Annotated[Padding, require_choice(*get_args(Padding))] | None,
        FlagHelp(None, "NAME", "edge, reflect or zero; by default the one that fits best."),
    ] = None
    outliers: Annotated[
        float,
        Field(ge=0, le=0.5),
        FlagHelp(
            None,
            "F",
            "The fraction of an image's values that may exceed the noise radius.",
            hint="Give a fraction, such as 0.001.",
        ),
    ] = 0.0
    skip_border: Annotated[
        bool, FlagHelp(None, "", "Exclude a border of one kernel radius from the noise estimate.")
    ] = False
    seed: Annotated[Integer, FlagHelp(None, "N", "Seeds the choice of the held-out pairs.")] = 0
