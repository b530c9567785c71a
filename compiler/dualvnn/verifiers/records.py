"""The inputs and the result of a verifier run. All of them can be pickled."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError, format_suggestion
from dualvnn.options import Device

Verdict = Literal["sat", "unsat", "timeout", "unknown", "error"]
# "input split": no noise, and variables of equal effect. "single pass": splitting the tile is cheaper than branching.
TileStrategy = Literal["input split", "single pass", "complete"]


@dataclass(frozen=True)
class Verifier:
    """An installed verifier and the settings to run it with."""

    name: str
    adapter: str
    entry: Path  # the script, executable or package that the adapter found
    python: Path
    vnnlib: str  # the version of VNN-LIB that it reads: "1.0" or "2.0"
    args: tuple[str, ...] = ()  # appended last, so they override the adapter's arguments
    config: Path | None = None  # the verifier's settings file, which replaces the adapter's settings
    tuned: bool = True  # False keeps the verifier's defaults
    vnnlib_pinned: bool = False  # whether the user set `vnnlib`, which disables version selection

    @property
    def uses_adapter_settings(self) -> bool:
        """Whether the adapter's settings apply: tuning is enabled, and there is no settings file."""
        return self.tuned and self.config is None


@dataclass(frozen=True)
class Task:
    """A network and a spec to verify within `timeout` seconds.

    `inputs` is the number of input variables, and `free_variables` the number whose bounds differ.
    """

    onnx: Path
    spec: Path
    timeout: float
    inputs: int
    free_variables: int
    category: str = "dualvnn"
    device: Device = "cpu"
    gpu: int | None = None  # an index into the GPUs that are visible to this process
    outputs: int | None = None  # the number of output variables, by which an adapter may choose its settings
    is_attacked: bool = False  # whether a gradient attack has already failed on it
    tile_strategy: TileStrategy | None = None  # set for a tile of `certify`, of which only a proof is useful

    def __post_init__(self) -> None:
        if not 0 < self.timeout < math.inf:
            raise InputError(f"the timeout is {self.timeout}. Give a number of seconds above 0.")
        if self.device not in get_args(Device):
            raise InputError(f"unknown device '{self.device}'. {format_suggestion(self.device, get_args(Device))}")
        if self.gpu is not None and self.gpu < 0:
            raise InputError(f"the GPU index is {self.gpu}. Give an index of at least 0.")


@dataclass(frozen=True)
class Limits:
    """The resource limits of a run. A run that exceeds its time or memory limit is killed."""

    memory: int | None = None  # bytes for the process tree; None is half the machine's, divided by `jobs`
    jobs: int = 1  # the number of concurrent runs that share the machine's cores and memory
    timeout_factor: float = 2.0
    startup_seconds: float = 30.0
    prepare_timeout: float = 600.0  # seconds for prepare_instance.sh, as in the competition
    server_startup_timeout: float = 600.0  # seconds for a fork server to import the verifier
    log_bytes: int = 4_000_000
    ignored_variables: tuple[str, ...] = ()  # environment variables that the verifier does not inherit

    def __post_init__(self) -> None:
        minimums = {
            "memory": 1,
            "jobs": 1,
            "timeout_factor": 1,
            "startup_seconds": 0,
            "prepare_timeout": 0,
            "server_startup_timeout": 0,
            "log_bytes": 1000,
        }
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value < math.inf:
                raise InputError(f"the limit '{name}' is {value}. Give a finite number of at least {minimum}.")

    def compute_hard_timeout(self, timeout: float) -> float:
        """Return the seconds after which a verifier that was given `timeout` seconds is killed."""
        return self.timeout_factor * timeout + self.startup_seconds


@dataclass(frozen=True, eq=False)
class VerifierResult:
    """The result of one verifier run. It has not been validated against the network."""

    verdict: Verdict
    log: Path
    wall_seconds: float  # includes the verifier's start-up unless a fork server ran it; excludes `prepare_seconds`
    prepare_seconds: float = 0.0
    solve_seconds: float | None = None  # as the verifier reports it, excluding start-up
    witness: FloatArray | None = None  # flattened; a verifier may report sat without one
    outputs: FloatArray | None = None  # the network's outputs at the witness, as the verifier reports them
    branches: int | None = None  # subproblem count, as the verifier defines it: 0 if it did not branch
    peak_memory: int = 0  # bytes, sampled
    reason: str | None = None  # why the verdict is "error"
