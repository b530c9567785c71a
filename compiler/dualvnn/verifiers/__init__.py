"""Run verifiers as supervised processes: `locate` finds a verifier, and `solve` runs it on a task."""

from dualvnn.options import Device
from dualvnn.verifiers.discovery import VerifierStatus, list_verifiers, locate
from dualvnn.verifiers.records import Limits, Task, Verdict, Verifier, VerifierResult
from dualvnn.verifiers.solving import solve
from dualvnn.verifiers.supervisor import Cancelled

__all__ = [
    "Cancelled",
    "Device",
    "Limits",
    "Task",
    "Verdict",
    "Verifier",
    "VerifierResult",
    "VerifierStatus",
    "list_verifiers",
    "locate",
    "solve",
]
