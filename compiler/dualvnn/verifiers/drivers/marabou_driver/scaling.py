"""An equivalent query whose variables suit Marabou's absolute tolerances.

Marabou's preprocessor pins a variable whose interval is narrower than 1e-5 to its lower bound, but keeps its equation.
That removes part or all of the box, and the result is a false `unsat`. It also treats coefficients below 1e-10 as 0.

So each neuron becomes offset + unit * a query variable, where the unit is a power of two. Relu commutes with a positive
factor, so that changes no function, apart from float64 rounding. Only a neuron whose interval is a single point becomes
a constant. Where no unit resolves one side of a Relu, a free variable with that side's interval over-approximates it.

Marabou 2.0 also merges consecutive affine layers, and adds the bias of the first once for each of its source layers
(NetworkLevelReasoner::mergeWSLayers). That gives false verdicts after a residual Add. So affine layers are merged
here, and Marabou's merging is disabled.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from maraboupy import MarabouCore, MarabouUtils
from maraboupy.parsers.InputQueryBuilder import InputQueryBuilder

from .properties import AffineForm, MarabouProperty, compute_weighted_sum
from .reading import EquationNetwork, NetworkConstraint

NARROW_WIDTH = 2e-5  # twice PREPROCESSOR_ALMOST_FIXED_THRESHOLD
MIN_WIDTH = 2.0**-10  # of a query variable, and of each side of a Relu
MAX_NORM = 2.0**5  # an equation is rescaled if the norm of its coefficients is above this or below its inverse
MAX_GAIN = 2.0**20  # the largest norm that is accepted in order to reach MIN_WIDTH
MAX_DISTANCE = 2.0**8  # an interval that is further from 0 is shifted


def _floor_to_power_of_two(value: float) -> float:
    return math.ldexp(0.5, math.frexp(value)[1])


def _compute_norm(form: AffineForm) -> float:
    return math.hypot(*form.coefficients.values())


def _select_unit(norm: float) -> float:
    return 1.0 if 1 / MAX_NORM <= norm <= MAX_NORM else _floor_to_power_of_two(norm)


def _make_equation(form: AffineForm, kind: Any) -> Any:
    equation = MarabouUtils.Equation(kind)
    equation.addendList = [(coefficient, variable) for variable, coefficient in form.coefficients.items()]
    equation.scalar = -form.constant
    return equation


class ScaledQuery:
    """The Marabou query for `network` and `spec`, over shifted and rescaled variables."""

    def __init__(self, network: EquationNetwork, spec: MarabouProperty) -> None:
        self.builder = InputQueryBuilder()
        self.intervals: list[tuple[float, float]] = []  # of the query variables, as Marabou's preprocessor finds them
        self.forms: dict[int, AffineForm] = {}  # each network variable in terms of query variables
        self.input_variables: list[int] = []
        self.narrow_count = 0  # query variables that Marabou may still pin, which invalidates an `unsat`
        self.needs_scaling = False  # whether the original query is outside Marabou's tolerances
        self.is_infeasible = False  # whether a clause is false for constants alone

        inputs, outputs = (
            np.concatenate([tensor.ravel() for tensor in group]) for group in (network.inputVars, network.outputVars)
        )
        for variable, (lower, upper) in zip(inputs, spec.box.tolist()):
            self.forms[variable] = self.add_input(lower, upper)
        for constraint in network.constraints:
            self.forms.update(
                zip(
                    constraint.outputs,
                    self.add_constraint(constraint, [self.forms[source] for source in constraint.inputs]),
                )
            )
        self.inputs = [self.forms[variable] for variable in inputs]
        self.outputs = [self.add_affine_form(self.forms[variable]) for variable in outputs]
        self.builder.outputVars = [
            np.array(sorted({variable for form in self.outputs for variable in form.coefficients}), int)
        ]
        self.builder.inputVars = [np.array(self.input_variables, int)]
        self.clauses = spec.clauses
        self.set_property(0.0)

    def set_property(self, margin: float) -> None:
        """Replace the property with one in which each inequality on outputs must hold by `margin`."""
        self.builder.additionalEquList, self.builder.disjunctionList = [], []
        for clause in self.clauses:
            self.add_clause(clause, margin)

    def compute_interval(self, form: AffineForm) -> tuple[float, float]:
        """Return the lower and upper bound of `form`, by interval arithmetic on the query variables."""
        lower = upper = 0.0
        for variable, coefficient in form.coefficients.items():
            bounds = self.intervals[variable]
            lower += coefficient * bounds[coefficient < 0]
            upper += coefficient * bounds[coefficient > 0]
        return form.constant + lower, form.constant + upper

    def compute_width(self, form: AffineForm) -> float:
        """Return the width of the interval of `form`."""
        lower, upper = self.compute_interval(AffineForm(form.coefficients))  # a large constant would round it away
        return upper - lower

    def add_variable(self, lower: float, upper: float) -> int:
        """Add a query variable whose interval is [`lower`, `upper`], and return its index."""
        self.narrow_count += not (lower == upper or NARROW_WIDTH <= upper - lower < math.inf)
        self.intervals.append((lower, upper))
        return int(self.builder.getNewVariable())

    def select_offset_and_unit(self, norm: float, lower: float, upper: float, width: float) -> tuple[float, float]:
        """Return the offset and unit for values in [`lower`, `upper`], such that Marabou resolves `width`.

        `norm` is the Euclidean norm of the coefficients that define the values.
        """
        self.needs_scaling |= width < NARROW_WIDTH or not NARROW_WIDTH < norm < 1 / NARROW_WIDTH
        unit = _select_unit(norm)
        if width < unit * MIN_WIDTH:
            unit = _floor_to_power_of_two(max(width / MIN_WIDTH, norm / MAX_GAIN))
        return (lower if max(lower, -upper) > unit * MAX_DISTANCE else 0.0), unit

    def add_input(self, lower: float, upper: float) -> AffineForm:
        """Add an input with bounds [`lower`, `upper`], and return its form: a constant if the bounds are equal."""
        if lower == upper:
            return AffineForm({}, lower)
        width = upper - lower
        offset, unit = self.select_offset_and_unit(1.0 if MIN_WIDTH < width < MAX_NORM else width, lower, upper, width)
        variable = self.add_variable((lower - offset) / unit, (upper - offset) / unit)
        self.builder.lowerBounds[variable], self.builder.upperBounds[variable] = self.intervals[variable]
        self.input_variables.append(variable)
        return AffineForm({variable: unit}, offset)

    def convert_to_variable(self, form: AffineForm, offset: float = 0.0, unit: float = 1.0) -> int:
        """Return the index of a query variable that equals (`form` - `offset`) / `unit`, adding one if necessary."""
        if form.constant == offset and list(form.coefficients.values()) == [unit]:
            return int(next(iter(form.coefficients)))
        scaled = compute_weighted_sum([(1 / unit, form)], -offset / unit)
        lower, upper = self.compute_interval(scaled)
        variable = self.add_variable(lower, upper)
        self.builder.setLowerBound(variable, 2 * lower - upper - 1)  # redundant; Marabou merges no layer with a bound
        equation = AffineForm({**scaled.coefficients, variable: -1.0}, scaled.constant)
        self.builder.addEquation(_make_equation(equation, MarabouCore.Equation.EQ))
        return variable

    def add_affine_form(self, form: AffineForm) -> AffineForm:
        """Return `form` in terms of at most one query variable, adding its defining equation if necessary."""
        if not form.coefficients:
            return form
        offset, unit = self.select_offset_and_unit(
            _compute_norm(form), *self.compute_interval(form), self.compute_width(form)
        )
        return AffineForm({self.convert_to_variable(form, offset, unit): unit}, offset)

    def add_constraint(self, constraint: NetworkConstraint, sources: list[AffineForm]) -> list[AffineForm]:
        """Add `constraint`, applied to the forms `sources`, and return the forms of its outputs."""
        if constraint.kind == "affine":
            form = compute_weighted_sum(
                [term for term in zip(constraint.weights.tolist(), sources) if term[0]], constraint.bias
            )
            self.needs_scaling |= 0 < self.compute_width(form) < NARROW_WIDTH
            return [form]
        if constraint.kind == "relu":
            return [self.add_relu(sources[0], constraint.slope)]
        if constraint.kind == "max":
            return [self.add_max(sources)]
        return self.add_nonlinear_constraint(constraint.kind, sources)

    def add_relu(self, source: AffineForm, slope: float) -> AffineForm:
        """Add a Relu of `source` with the negative-side `slope`, and return the form of its output."""
        lower, upper = self.compute_interval(source)
        if lower >= 0 or upper <= 0:
            return self.add_affine_form(source if lower >= 0 else compute_weighted_sum([(slope, source)]))
        width = (1 - slope) * min(-lower, upper)  # of the narrowest auxiliary variable that Marabou adds
        norm = _compute_norm(source)
        _, unit = self.select_offset_and_unit(norm, lower, upper, width)
        if width < _select_unit(norm) * MIN_WIDTH and -lower < upper:  # rescale the narrow side alone
            negative_part = self.add_relu(compute_weighted_sum([(-1.0, source)]), 0.0)
            return compute_weighted_sum([(1.0, self.add_affine_form(source)), (1 - slope, negative_part)])
        if width < unit * NARROW_WIDTH:  # over-approximate: any value in the positive side's interval
            return compute_weighted_sum([(slope, source), (width, self.add_input(0.0, 1.0))])
        variable = self.convert_to_variable(source, 0.0, unit)
        output = self.add_variable(slope * lower / unit, upper / unit)
        if slope:
            self.builder.addLeakyRelu(variable, output, slope)
        else:
            self.builder.addRelu(variable, output)
            self.builder.setLowerBound(output, 0.0)
        return AffineForm({output: unit})

    def add_max(self, sources: list[AffineForm]) -> AffineForm:
        """Add the maximum of `sources`, and return its form.

        It uses max(a, b) = a + relu(b - a), so that each difference gets its own unit.
        """
        first, *remaining = sorted(sources, key=self.compute_interval, reverse=True)
        lower, _ = self.compute_interval(first)
        remaining = [source for source in remaining if self.compute_interval(source)[1] > lower]
        if not remaining:
            return first
        excess = self.add_relu(compute_weighted_sum([(1.0, self.add_max(remaining)), (-1.0, first)]), 0.0)
        return compute_weighted_sum([(1.0, first), (1.0, excess)])

    def add_nonlinear_constraint(self, kind: str, sources: list[AffineForm]) -> list[AffineForm]:
        """Add the sigmoid, softmax or bilinear constraint `kind` on `sources`, and return its output forms.

        These operators cannot be rescaled, so their variables may be narrow.
        """
        variables = [self.convert_to_variable(source) for source in sources]
        bounds = np.array([self.intervals[variable] for variable in variables])
        if kind == "bilinear":
            products = np.outer(*bounds)
            intervals = np.array([[products.min(), products.max()]])
        else:
            if kind == "softmax":  # each output is the sigmoid of its input less the log-sum-exp of the others
                log_sums = [np.logaddexp.reduce(np.delete(bounds, index, 0)) for index in range(len(bounds))]
                bounds = bounds - np.array(log_sums)[:, ::-1]
            intervals = (1 + np.tanh(bounds / 2)) / 2
        outputs = [self.add_variable(lower, upper) for lower, upper in intervals.tolist()]
        if kind == "bilinear":
            self.builder.addBilinear(*variables, *outputs)
        else:
            if kind == "softmax":
                self.builder.addSoftmaxConstraint(variables, outputs)
            else:
                self.builder.addSigmoid(*variables, *outputs)
            for output in outputs:
                self.builder.lowerBounds[output], self.builder.upperBounds[output] = 0.0, 1.0
        self.narrow_count += int((intervals[:, 0] == intervals[:, 1]).sum())  # saturated: a point only by rounding
        return [AffineForm({output: 1.0}) for output in outputs]

    def add_clause(self, clause: list[list[AffineForm]], margin: float) -> None:
        """Add the disjunction `clause`, in which each inequality on outputs must hold by `margin`."""
        disjuncts = []
        for conjunction in clause:
            atoms = [self.convert_atom(atom, margin) for atom in conjunction]
            if all(atom.coefficients or atom.constant <= 0 for atom in atoms):
                disjuncts.append([_make_equation(atom, MarabouCore.Equation.LE) for atom in atoms if atom.coefficients])
        if not disjuncts:
            self.is_infeasible = True
        elif len(disjuncts) == 1:
            for equation in disjuncts[0]:
                self.builder.addEquation(equation, isProperty=True)
        elif all(disjuncts):
            self.builder.addDisjunctionConstraint(disjuncts)

    def convert_atom(self, atom: AffineForm, margin: float) -> AffineForm:
        """Return the inequality `atom` over query variables, scaled so that its largest coefficient is in [1, 2).

        An inequality on outputs is tightened by `margin`.
        """
        groups = {"X": self.inputs, "Y": self.outputs}
        terms = [(coefficient, groups[name[0]][int(name[2:])]) for name, coefficient in atom.coefficients.items()]
        form = compute_weighted_sum(terms, atom.constant + margin * atom.has_outputs)
        unit = _floor_to_power_of_two(max(map(abs, form.coefficients.values()), default=1.0))
        return compute_weighted_sum([(1 / unit, form)])


def evaluate_forms(forms: list[AffineForm], values: dict[int, float]) -> Any:
    """Return the value of each of `forms` at the query variables' `values`, shape [len(forms)]."""
    return np.array(
        [form.constant + sum(unit * values[variable] for variable, unit in form.coefficients.items()) for form in forms]
    )
