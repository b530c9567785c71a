"""Parsing a VNN-LIB 1.0 property. Marabou's own parser returns a query whose constraints Python cannot read."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import UnsupportedError


@dataclass(frozen=True)
class AffineForm:
    """The expression constant + sum(coefficient * variable). As a constraint, it means expression <= 0."""

    coefficients: dict[Any, float]
    constant: float = 0.0

    @property
    def has_outputs(self) -> bool:
        """Whether an output variable occurs. Valid only in a property, whose variables are names such as Y_0."""
        return any(name.startswith("Y") for name in self.coefficients)


def compute_weighted_sum(terms: list[tuple[float, AffineForm]], constant: float = 0.0) -> AffineForm:
    """Return `constant` + sum(weight * form) over the pairs in `terms`, without zero coefficients."""
    coefficients: dict[Any, float] = {}
    for weight, term in terms:
        constant += weight * term.constant
        for variable, coefficient in term.coefficients.items():
            coefficients[variable] = coefficients.get(variable, 0.0) + weight * coefficient
    return AffineForm({variable: value for variable, value in coefficients.items() if value}, constant)


@dataclass(frozen=True)
class MarabouProperty:
    """A box, and clauses that must all hold. A clause is a disjunction of conjunctions over names such as Y_0."""

    box: Any  # [input count, 2]
    clauses: list[list[list[AffineForm]]]

    @property
    def only_compares_outputs(self) -> bool:
        """Whether a strictly increasing function of the outputs leaves the property unchanged."""
        return all(
            not atom.constant
            and len(atom.coefficients) == 2
            and not sum(atom.coefficients.values())
            and all(name.startswith("Y") for name in atom.coefficients)
            for clause in self.clauses
            for conjunction in clause
            for atom in conjunction
            if atom.has_outputs
        )

    def compute_margin(self, outputs: Any) -> float:
        """Return the slack of the output inequalities at `outputs`: negative if the clauses are violated.

        An inequality on outputs must contain no input variable.
        """

        def compute_slack(atom: AffineForm) -> float:
            return -float(
                atom.constant
                + sum(coefficient * outputs[int(name[2:])] for name, coefficient in atom.coefficients.items())
            )

        def compute_minimum_slack(conjunction: list[AffineForm]) -> float:
            return min((compute_slack(atom) for atom in conjunction if atom.has_outputs), default=np.inf)

        return min((max(map(compute_minimum_slack, clause)) for clause in self.clauses), default=np.inf)


def read_property(path: str, input_count: int, output_count: int) -> MarabouProperty:
    """Parse the VNN-LIB 1.0 file at `path`, for a network with `input_count` inputs and `output_count` outputs.

    Raise UnsupportedError for unsupported syntax, and for input bounds that are empty or not finite.
    """
    names = {f"X_{index}" for index in range(input_count)} | {f"Y_{index}" for index in range(output_count)}
    bounds = {f"X_{index}": (-np.inf, np.inf) for index in range(input_count)}
    clauses = []
    for command, *operands in _parse_expressions(Path(path).read_text(encoding="utf-8-sig", errors="replace")):
        if command == "assert":
            clause = _parse_formula(operands[0], names)
            boxes = [_extract_bounds(conjunction) for conjunction in clause]
            for name in boxes[0].keys() if boxes else ():
                lowers, uppers = zip(*(box.get(name, (-np.inf, np.inf)) for box in boxes))
                bounds[name] = max(bounds[name][0], min(lowers)), min(bounds[name][1], max(uppers))
            if len(clause) == 1:
                clauses += [[[atom]] for atom in clause[0] if not _is_input_bound(atom)]
            else:
                clauses.append(clause)
        elif command != "declare-const":
            raise UnsupportedError(f"the property has the unsupported command {command}")
        elif operands[0] not in names:
            raise UnsupportedError(
                f"the property declares {operands[0]}, for a network of {input_count} inputs and {output_count} outputs"
            )
    for name, (lower, upper) in bounds.items():
        if not -np.inf < lower <= upper < np.inf:
            raise UnsupportedError(f"the bounds of {name} are [{lower}, {upper}], which is empty or not finite")
    return MarabouProperty(np.array(list(bounds.values())), clauses)


def _is_input_bound(atom: AffineForm) -> bool:
    return len(atom.coefficients) == 1 and next(iter(atom.coefficients)).startswith("X")


def _extract_bounds(conjunction: list[AffineForm]) -> dict[str, tuple[float, float]]:
    bounds: dict[str, tuple[float, float]] = {}
    for atom in filter(_is_input_bound, conjunction):
        ((name, coefficient),) = atom.coefficients.items()
        lower, upper = bounds.get(name, (-np.inf, np.inf))
        limit = -atom.constant / coefficient
        bounds[name] = (lower, min(upper, limit)) if coefficient > 0 else (max(lower, limit), upper)
    return bounds


def _parse_expressions(text: str) -> list[Any]:
    stack: list[list[Any]] = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(r";.*", "", text)):
        if token == "(":
            stack.append([])
        elif token != ")":
            stack[-1].append(token)
        elif len(stack) > 1:
            expression = stack.pop()
            stack[-1].append(expression)
        else:
            raise UnsupportedError("the property has an unmatched ')'")
    if len(stack) > 1:
        raise UnsupportedError("the property has an unmatched '('")
    return stack[0]


def _parse_formula(expression: Any, names: set[str]) -> list[list[AffineForm]]:
    """Return `expression` in disjunctive normal form. `names` contains the valid variable names."""
    operator, *operands = expression
    if operator in ("<=", ">=") and len(operands) == 2:
        left, right = (_parse_term(operand, names) for operand in operands)
        sign = 1.0 if operator == "<=" else -1.0
        return [[compute_weighted_sum([(sign, left), (-sign, right)])]]
    if operator not in ("and", "or"):
        raise UnsupportedError(f"the property has the unsupported operator {operator} with {len(operands)} operands")
    formulas = [_parse_formula(operand, names) for operand in operands]
    if operator == "or":
        return list(itertools.chain(*formulas))
    return [list(itertools.chain(*conjunctions)) for conjunctions in itertools.product(*formulas)]


def _parse_term(expression: Any, names: set[str]) -> AffineForm:
    if isinstance(expression, str):
        return AffineForm({expression: 1.0}) if expression in names else AffineForm({}, float(expression))
    operator, *operands = expression
    terms = [_parse_term(operand, names) for operand in operands]
    if operator == "+":
        return compute_weighted_sum([(1.0, term) for term in terms])
    if operator == "-":
        return compute_weighted_sum(
            [(-1.0 if index or len(terms) == 1 else 1.0, term) for index, term in enumerate(terms)]
        )
    *factors, last = sorted(terms, key=lambda term: bool(term.coefficients))
    if operator != "*" or any(factor.coefficients for factor in factors):
        raise UnsupportedError(f"the property has a nonlinear term with the operator {operator}")
    return compute_weighted_sum([(float(np.prod([factor.constant for factor in factors])), last)])
