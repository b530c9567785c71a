"""Compile dual perturbations, a set of convolution kernels plus noise, into VNN-COMP benchmarks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dualvnn.errors import InputError, UnsoundError

if TYPE_CHECKING:
    from dualvnn.benchmark.summary import Benchmark
    from dualvnn.calibration.pipeline import Calibration, calibrate
    from dualvnn.certification.pipeline import certify
    from dualvnn.certification.results import Certification
    from dualvnn.compilation.pipeline import compile
    from dualvnn.fitting.pipeline import fit
    from dualvnn.fitting.result import Fit
    from dualvnn.options import Grid, Options, Settings
    from dualvnn.reference.counterexamples import Counterexample
    from dualvnn.reporting.pipeline import report
    from dualvnn.reporting.rows import Row
    from dualvnn.reporting.summary import Report
    from dualvnn.submission.pipeline import Submission, package
    from dualvnn.validation.pipeline import CheckResult, check
    from dualvnn.verification.results import ValidatedResult
    from dualvnn.verification.run_pipeline import run
    from dualvnn.verification.summary import RunResult
    from dualvnn.verification.verify_pipeline import Verification, verify

__all__ = [
    "Benchmark",
    "Calibration",
    "Certification",
    "CheckResult",
    "Counterexample",
    "Fit",
    "Grid",
    "InputError",
    "Options",
    "Report",
    "Row",
    "RunResult",
    "Settings",
    "Submission",
    "UnsoundError",
    "ValidatedResult",
    "Verification",
    "calibrate",
    "certify",
    "check",
    "compile",
    "fit",
    "package",
    "report",
    "run",
    "verify",
]

# These modules are imported lazily, so that `dualvnn --help` does not import numpy and onnx.
_MODULE_BY_EXPORT = {
    "Benchmark": "benchmark.summary",
    "Calibration": "calibration.pipeline",
    "Certification": "certification.results",
    "CheckResult": "validation.pipeline",
    "Counterexample": "reference.counterexamples",
    "Fit": "fitting.result",
    "Grid": "options",
    "Options": "options",
    "Report": "reporting.summary",
    "Row": "reporting.rows",
    "RunResult": "verification.summary",
    "Settings": "options",
    "Submission": "submission.pipeline",
    "ValidatedResult": "verification.results",
    "Verification": "verification.verify_pipeline",
    "calibrate": "calibration.pipeline",
    "certify": "certification.pipeline",
    "check": "validation.pipeline",
    "compile": "compilation.pipeline",
    "fit": "fitting.pipeline",
    "package": "submission.pipeline",
    "report": "reporting.pipeline",
    "run": "verification.run_pipeline",
    "verify": "verification.verify_pipeline",
}


def __getattr__(name: str) -> Any:
    """Import the module that defines the export `name`, and return the export."""
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'dualvnn' has no attribute '{name}'")
    return getattr(import_module(f"dualvnn.{_MODULE_BY_EXPORT[name]}"), name)
