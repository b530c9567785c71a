"""Evaluation of a general VNN-LIB property on an input and its output, to validate counterexamples.

The margin of a comparison is its signed slack; `and` takes the minimum margin and `or` the maximum. For a robustness
spec the margin is max_j Y_j - Y_label over j != label. A margin of 0 or more satisfies the property.
"""

import math
import operator
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.errors import InputError
from dualvnn.vnnlib.parser import Conjunction, VariableBounds, parse_query
from dualvnn.vnnlib.syntax import SExpression, SpecError

_ARITHMETIC_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}

VariableLookup = Callable[[str], Any]  # maps a name to its value or batch of values; None for a literal


class VnnlibProperty:
    """A parsed VNN-LIB property. Unlike a `Spec`, it may have several input boxes and any output constraints."""

    def __init__(self, text: str, name: str) -> None:
        """Parse `text`. Raise InputError, which refers to the spec as `name`, if it is invalid."""
        try:
            self._variables, self._assertions = parse_query(text)
            self.input_count, self.output_count = len(self._variables.inputs), self._variables.count_outputs()
            if (
                not self.output_count
                or self.compute_margin(np.zeros(self.input_count), np.zeros(self.output_count), math.inf) == math.inf
            ):
                raise SpecError("does not constrain the outputs, so it may be truncated. Get a complete copy of it.")
        except SpecError as error:
            raise InputError(f"the spec {name} {error}") from None

    @cached_property
    def box(self) -> FloatArray:
        """The smallest box that contains every allowed input, shape [2, input_count]."""
        return _compute_hull(self._assertions, self.input_count)

    def compute_input_violation(self, x: FloatArray) -> float:
        """Return the largest amount by which `x`, shape [input_count], violates an input bound; 0 if none."""
        return _compute_input_violation(self._assertions, x)

    def compute_margin(self, x: FloatArray, y: FloatArray, tolerance: float) -> float:
        """Return the margin for the input `x` and output `y`; -inf if `x` violates a bound by over `tolerance`."""
        return float(_compute_margins(self._assertions, x, self._create_lookup(x, y), tolerance))

    def compute_margins_in_box(self, x: FloatArray, y: FloatArray) -> FloatArray:
        """Return the margins, shape [n], for inputs `x` [n, inputs] that lie in `box` and outputs `y` [n, outputs]."""
        return _compute_condition_margins(self._assertions, x, self._create_lookup(x, y), 0)

    def _create_lookup(self, x: FloatArray, y: FloatArray) -> VariableLookup:
        def get_variable_value(name: str) -> FloatArray | None:
            if (index := self._variables.inputs.get(name)) is not None:
                return x[..., index].astype(float)
            return None if (index := self._variables.get_output_index(name)) is None else y[..., index].astype(float)

        return get_variable_value


def _compute_hull(conjunction: Conjunction, input_count: int) -> FloatArray:
    """Return a box, shape [2, input_count], that contains every input that the bounds in `conjunction` allow."""
    lower, upper = conjunction.bounds.compute_box(input_count)
    for operands in conjunction.disjunctions:
        if all(operand.bounds.values or operand.disjunctions for operand in operands):
            hulls = np.array([_compute_hull(operand, input_count) for operand in operands])
            lower, upper = np.maximum(lower, hulls[:, 0].min(axis=0)), np.minimum(upper, hulls[:, 1].max(axis=0))
    return np.stack([lower, upper])


def _compute_input_violation(conjunction: Conjunction, x: FloatArray) -> float:
    """Return the largest violation of an input bound by `x`, taking the nearest operand of each disjunction."""
    violations = [
        min(_compute_input_violation(operand, x) for operand in operands) for operands in conjunction.disjunctions
    ]
    return max([float(_compute_bound_violations(conjunction.bounds, x)), *violations])


def _compute_bound_violations(bounds: VariableBounds, x: FloatArray) -> FloatArray:
    """Return the largest violation of `bounds`, shape [...], for `x` of shape [..., inputs]; 0 if there is none."""
    signs = np.asarray(bounds.signs)
    differences = x[..., np.asarray(bounds.indices, int)] - np.asarray(bounds.values)
    return np.asarray(np.where(signs, -signs * differences, abs(differences)).max(axis=-1, initial=0) + 0.0)


def _compute_margins(conjunction: Conjunction, x: FloatArray, lookup: VariableLookup, tolerance: float) -> FloatArray:
    """Return the margins, shape [...], for `x` of shape [..., inputs]: minus infinity outside the bounds."""
    margins = _compute_condition_margins(conjunction, x, lookup, tolerance)
    if not conjunction.bounds.values:
        return margins
    return np.where(_compute_bound_violations(conjunction.bounds, x) > tolerance, -math.inf, margins)


def _compute_condition_margins(
    conjunction: Conjunction, x: FloatArray, lookup: VariableLookup, tolerance: float
) -> FloatArray:
    """Return the margins of the comparisons and disjunctions, without testing the bounds of `conjunction` itself."""
    margins = []
    for comparison in conjunction.comparisons:
        difference = _evaluate_term(comparison.left, lookup) - _evaluate_term(comparison.right, lookup)
        margins.append(comparison.sign * difference if comparison.sign else -abs(difference))
    for operands in conjunction.disjunctions:
        margins.append(reduce(np.maximum, (_compute_margins(operand, x, lookup, tolerance) for operand in operands)))
    return np.asarray(reduce(np.minimum, margins, np.full(x.shape[:-1], math.inf)))


def _evaluate_term(node: SExpression, lookup: VariableLookup) -> Any:
    """Return the value of an arithmetic term that the parser has validated, with the variables from `lookup`."""
    match node:
        case str():
            return float(node) if (value := lookup(node)) is None else value
        case ["-", part]:
            return -_evaluate_term(part, lookup)
        case [str(symbol), *parts]:
            return reduce(_ARITHMETIC_OPERATORS[symbol], (_evaluate_term(part, lookup) for part in parts))
    raise AssertionError(f"the parser accepted the invalid term {node}")
