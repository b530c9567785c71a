"""Robustness specs in VNN-LIB 1.0 and 2.0: one box of inputs, and a comparison of classes."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dualvnn.errors import InputError
from dualvnn.files.reading import MB, read_text
from dualvnn.vnnlib.parser import Comparison, Conjunction, TensorVariables, VariableBounds, Variables, parse_query
from dualvnn.vnnlib.syntax import SpecError, quote_expression

MAX_SPEC_BYTES = 500 * MB

_BOX_HINT = "Use a spec with one lower and one upper bound on each input."
_CLASS_COMPARISON_HINT = "Use a classifier's robustness spec, which compares outputs with each other."


@dataclass(frozen=True)
class Spec:
    """A robustness spec: the input box, the number of outputs and the true class."""

    lower: NDArray[np.float64]  # Flat, in row-major order.
    upper: NDArray[np.float64]
    output_count: int
    label: int | None  # None if the spec does not determine the true class, as in a targeted spec.
    version: str  # "1.0" or "2.0"
    input_shape: tuple[int, ...] | None  # Only 2.0 declares one.


def read_spec(path: Path) -> Spec:
    """Read and parse the robustness spec at `path`, which may be gzip-compressed."""
    return parse_spec(read_text(path, "spec", MAX_SPEC_BYTES), str(path))


def parse_spec(text: str, name: str) -> Spec:
    """Parse `text` as a robustness spec. Raise InputError, which refers to the spec as `name`, if it is not one."""
    try:
        return _build_spec(*parse_query(text))
    except SpecError as error:
        raise InputError(f"the spec {name} {error}") from None


@dataclass
class RobustnessCondition:
    """An accumulator for a conjunction: its input bounds, and the class comparisons that determine the label."""

    variables: Variables
    bounds: VariableBounds = field(default_factory=VariableBounds)
    has_output_comparison: bool = False
    dominated_classes: set[int] = field(default_factory=set)  # On the lower side of a comparison in every disjunct.
    target_classes: set[int] = field(default_factory=set)  # On the higher side of a comparison in some disjunct.
    has_alternative_targets: bool = False  # Whether the disjuncts differ in their target classes.

    def infer_label(self) -> int | None:
        """Return the only class that is dominated in every disjunct and is never a target, or None.

        A spec without alternative target classes is targeted, and determines the label only if there are two classes.
        """
        candidate_labels = self.dominated_classes - self.target_classes
        is_untargeted = self.has_alternative_targets or self.variables.count_outputs() == 2
        return min(candidate_labels) if is_untargeted and len(candidate_labels) == 1 else None

    def add_conjunction(self, conjunction: Conjunction) -> RobustnessCondition:
        """Add `conjunction` and return this condition. Raise `SpecError` unless it has the robustness form."""
        self.bounds.add_bounds(conjunction.bounds)
        for comparison in conjunction.comparisons:
            self._add_comparison(comparison)
        for operands in conjunction.disjunctions:
            self._add_disjunction(operands)
        return self

    def _add_disjunction(self, operands: list[Conjunction]) -> None:
        merged = RobustnessCondition(self.variables).add_conjunction(operands[0])
        fingerprint = merged.bounds.compute_fingerprint() if operands[1:] else None
        for operand in operands[1:]:
            other = RobustnessCondition(self.variables).add_conjunction(operand)
            if other.bounds.compute_fingerprint() != fingerprint:
                raise SpecError(
                    f"has several different input boxes, at {quote_expression(operand.expression)}. {_BOX_HINT}"
                )
            merged.has_output_comparison |= other.has_output_comparison
            merged.has_alternative_targets |= (
                other.has_alternative_targets or other.target_classes != merged.target_classes
            )
            merged.dominated_classes &= other.dominated_classes
            merged.target_classes |= other.target_classes
        self.bounds.add_bounds(merged.bounds)
        self.has_output_comparison |= merged.has_output_comparison
        self.has_alternative_targets |= merged.has_alternative_targets
        self.dominated_classes |= merged.dominated_classes
        self.target_classes |= merged.target_classes

    def _add_comparison(self, comparison: Comparison) -> None:
        sign, coefficients, expression = comparison.sign, comparison.coefficients, comparison.expression
        if coefficients is None:
            raise SpecError(f"asserts {quote_expression(expression)}, which is not linear arithmetic. {_BOX_HINT}")
        if any(name in self.variables.inputs for name in coefficients):
            raise SpecError(f"relates an input to other variables in {quote_expression(expression)}. {_BOX_HINT}")
        weights = list(coefficients.values())
        # A class compared with itself cancels to one weight of 0. Generators that loop over all classes emit that.
        if len(weights) not in (1, 2) or sum(weights) != 0:
            raise SpecError(
                f"asserts {quote_expression(expression)}, which is not a comparison of two classes. "
                f"{_CLASS_COMPARISON_HINT}"
            )
        self.has_output_comparison = True
        for name, weight in coefficients.items():
            index = self.variables.get_output_index(name)
            assert index is not None
            (self.target_classes if weight * sign > 0 or not sign else self.dominated_classes).add(index)


def _build_spec(variables: Variables, assertions: Conjunction) -> Spec:
    condition = RobustnessCondition(variables).add_conjunction(assertions)
    lower, upper = condition.bounds.compute_box(len(variables.inputs))
    _require_box(lower, upper, variables.inputs)
    if not condition.has_output_comparison:
        raise SpecError("compares no outputs, so it may be truncated. Use a complete robustness spec.")
    shape = variables.input_shape if isinstance(variables, TensorVariables) else None
    return Spec(lower, upper, variables.count_outputs(), condition.infer_label(), "2.0" if shape else "1.0", shape)


def _require_box(lower: NDArray[np.float64], upper: NDArray[np.float64], inputs: dict[str, int]) -> None:
    invalid_indices = np.flatnonzero(np.isinf(lower) | np.isinf(upper) | (lower > upper))
    if not invalid_indices.size:
        return
    i = int(invalid_indices[0])
    name = quote_expression(next(name for name, index in inputs.items() if index == i))
    if lower[i] > upper[i]:
        raise SpecError(f"gives {name} the lower bound {lower[i]}, above its upper bound {upper[i]}. Fix one.")
    raise SpecError(
        f"gives {name} no {'lower' if np.isinf(lower[i]) else 'upper'} bound. "
        "Give every input a lower and an upper bound."
    )
