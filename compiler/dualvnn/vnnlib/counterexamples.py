"""Parsing of counterexample text in the VNN-LIB 1.0 and 2.0 formats."""

import math
import re

_ASSIGNMENT_PATTERN = re.compile(r"\(\s*([XY])_(\d{1,9})\s+(?:\(\s*(-)\s*([^\s()]+)\s*\)|([^\s()]+))\s*\)")
_TENSOR_HEADER_PATTERN = re.compile(r"^\S+ +\w+ +\[([\d, ]*)\][ \r]*$", re.MULTILINE)


class CounterexampleError(Exception):
    """The counterexample text is malformed. The message completes "the verifier ..."."""


def parse_counterexample(text: str) -> tuple[list[str], list[str]]:
    """Return the input and output values in `text`, as unvalidated number tokens in row-major order.

    The output list is empty if `text` assigns only some of the outputs, or none.
    """
    return _parse_tensors(text) if _TENSOR_HEADER_PATTERN.search(text) else _parse_assignments(text)


def _parse_assignments(text: str) -> tuple[list[str], list[str]]:
    """Parse the VNN-LIB 1.0 format, such as `((X_0 0.5) (X_1 (- 0.25)) (Y_0 1.0))`, in any variable order."""
    assignments: dict[str, dict[int, str]] = {"X": {}, "Y": {}}
    for prefix, index, sign, magnitude, literal in _ASSIGNMENT_PATTERN.findall(text):
        value = literal or sign + magnitude
        if assignments[prefix].setdefault(int(index), value) != value:
            raise CounterexampleError(f"gave two values for {prefix}_{index}")
    witness, outputs = assignments["X"], assignments["Y"]
    if missing_indices := set(range(len(witness))) - witness.keys():
        raise CounterexampleError(f"gave a counterexample without X_{min(missing_indices)}")
    if outputs.keys() != set(range(len(outputs))):  # some verifiers list only the outputs that the spec names
        outputs = {}
    return [witness[i] for i in sorted(witness)], [outputs[i] for i in sorted(outputs)]


def _parse_tensors(text: str) -> tuple[list[str], list[str]]:
    """Parse the VNN-LIB 2.0 format: per tensor, a header such as `X float32 [1,2]` followed by its values.

    The first tensor is the input, and the last is the output.
    """
    _, *parts = _TENSOR_HEADER_PATTERN.split(text)
    tensors = []
    for shape, values_text in zip(parts[::2], parts[1::2], strict=True):
        values = values_text.split()
        if len(values) != math.prod(map(int, shape.replace(",", " ").split())):
            raise CounterexampleError(f"gave {len(values)} values for a tensor of shape [{shape}]")
        tensors.append(values)
    return tensors[0], tensors[-1] if len(tensors) > 1 else []
