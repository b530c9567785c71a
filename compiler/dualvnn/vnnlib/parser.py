"""The VNN-LIB 1.0 and 2.0 parser: version, declarations and assertions.

`parse_query` rejects malformed text. `VnnlibProperty` evaluates its result, and `Spec` restricts it to the robustness
form.
"""

import contextlib
import itertools
import math
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dualvnn.vnnlib.sections import BoundTable, InputDeclarations, parse_sections, split_sections
from dualvnn.vnnlib.syntax import (
    INDEX_PATTERN,
    NUMBER_PATTERN,
    OPERATOR_SIGNS,
    BoundRun,
    InputDeclarationRun,
    SExpression,
    SpecError,
    parse_statements,
    quote_expression,
)

MAX_VARIABLES = 5_000_000  # Applies separately to the inputs and to the outputs.
MAX_AXES = 16

_SCALAR_NAME = re.compile(rf"([XY])_({INDEX_PATTERN})", re.ASCII)
_INDEXED_NAME = re.compile(rf"([^\[]++)\[({INDEX_PATTERN}(?:,{INDEX_PATTERN}){{0,{MAX_AXES - 1}}})\]", re.ASCII)
_NUMBER = re.compile(NUMBER_PATTERN, re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE)
_VERSION_2 = re.compile(r"<2\.\d++(?:\.\d++)?>")
_CONSTANT_KEY = ""  # The key of the constant in a linear term.
# SMT-LIB commands that change neither the variables nor the assertions.
_SOLVER_COMMANDS = frozenset(
    {"set-logic", "set-info", "set-option", "check-sat", "get-model", "get-value", "get-info", "echo", "exit"}
)

type Coefficients = dict[str, float]  # by variable name


@dataclass
class ScalarVariables:
    """The variables of a VNN-LIB 1.0 spec: the index of each X_i and Y_j by name."""

    inputs: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)

    def declare_variable(self, name: str) -> None:
        """Register the variable `name`. Raise `SpecError` unless it has the form X_i or Y_j."""
        match = _SCALAR_NAME.fullmatch(name)
        if not match:
            raise SpecError(
                f"declares {quote_expression(name)}. Name the inputs X_0, X_1, ... and the outputs Y_0, ..."
            )
        declared = self.inputs if match[1] == "X" else self.outputs
        declared[name] = _validate_variable_count(int(match[2]) + 1) - 1

    def declare_inputs(self, names: list[str]) -> None:
        """Register the input variables `names`, which the tokenizer has already matched as X_i."""
        indices = [int(name[2:]) for name in names]
        _validate_variable_count(max(indices) + 1)
        self.inputs.update(zip(names, indices, strict=True))

    def get_output_index(self, name: str) -> int | None:
        """Return the index of the output variable `name`, or None if there is no such output."""
        return self.outputs.get(name)

    def count_outputs(self) -> int:
        """Return the number of declared output variables."""
        return len(self.outputs)

    def require_no_gaps(self) -> None:
        """Raise `SpecError` unless the inputs and the outputs are each numbered consecutively from 0."""
        for prefix, declared in (("X", self.inputs), ("Y", self.outputs)):
            max_index = max(declared.values(), default=-1)
            if max_index >= len(declared):
                missing_index = next(i for i in range(max_index) if f"{prefix}_{i}" not in declared)
                raise SpecError(
                    f"declares {prefix}_{max_index} but not {prefix}_{missing_index}. Number them from 0 without gaps."
                )


@dataclass(frozen=True)
class TensorVariables:
    """The variables of a VNN-LIB 2.0 spec: the elements of one input tensor and one output tensor."""

    inputs: dict[str, int]
    input_shape: tuple[int, ...]
    output_name: str
    output_shape: tuple[int, ...]

    def get_output_index(self, name: str) -> int | None:
        """Return the row-major index of the output element `name`, such as Y[0,1], or None if there is none."""
        tensor, index = _split_indexed_name(name)
        if tensor != self.output_name or len(index) != len(self.output_shape):
            return None
        flat_index = 0
        for i, size in zip(index, self.output_shape, strict=True):
            if i >= size:
                return None
            flat_index = flat_index * size + i
        return flat_index

    def count_outputs(self) -> int:
        """Return the number of elements in the output tensor."""
        return math.prod(self.output_shape)


Variables = ScalarVariables | TensorVariables


@dataclass
class VariableBounds:
    """A conjunction of input bounds: input `indices[k]` minus `values[k]` is 0 or has the sign `signs[k]`."""

    indices: array[int] = field(default_factory=lambda: array("q"))
    signs: array[int] = field(default_factory=lambda: array("b"))
    values: array[float] = field(default_factory=lambda: array("d"))

    def add_bounds(self, other: VariableBounds) -> None:
        """Append the bounds of `other`."""
        self.indices += other.indices
        self.signs += other.signs
        self.values += other.values

    def add_bound_run(self, run: BoundRun, inputs: dict[str, int]) -> list[tuple[int, str, str]]:
        """Append the comparisons in `run` if each bounds one of `inputs` by a finite number, and return [].

        Otherwise append nothing, and return every comparison as (sign, left operand, right operand).
        """
        operators, left_operands, right_operands = run.split_columns()
        signs = [OPERATOR_SIGNS[operator] for operator in operators]
        if not all(map(inputs.__contains__, left_operands)):
            for k, right in enumerate(right_operands):
                if right in inputs:
                    left_operands[k], right_operands[k], signs[k] = right, left_operands[k], -signs[k]
        with contextlib.suppress(KeyError, ValueError):
            indices, values = [inputs[name] for name in left_operands], list(map(float, right_operands))
            if math.isfinite(sum(values)):
                self.indices.fromlist(indices)
                self.signs.fromlist(signs)
                self.values.fromlist(values)
                return []
        return list(zip(signs, left_operands, right_operands, strict=True))

    def compute_box(self, input_count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the tightest lower and upper bounds, each of shape [input_count]; infinite where unbounded."""
        return self._intersect_bounds(np.asarray(self.indices), input_count)

    def compute_fingerprint(self) -> bytes:
        """Return a canonical encoding, which is equal for two sets of bounds that define the same box."""
        if not self.values:
            return b""
        bounded_indices, target_indices = np.unique(self.indices, return_inverse=True)
        # Adding 0 turns -0 into 0.
        return bytes(np.array([bounded_indices, *self._intersect_bounds(target_indices, len(bounded_indices))]) + 0.0)

    def _intersect_bounds(
        self, target_indices: NDArray[np.intp], variable_count: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the tightest lower and upper bounds, where bound k applies to variable `target_indices[k]`."""
        signs, values = np.asarray(self.signs), np.asarray(self.values)
        lower, upper = np.full(variable_count, -np.inf), np.full(variable_count, np.inf)
        np.maximum.at(lower, target_indices, np.where(signs >= 0, values, -np.inf))
        np.minimum.at(upper, target_indices, np.where(signs <= 0, values, np.inf))
        return lower, upper


@dataclass(frozen=True)
class Comparison:
    """A constraint other than an input bound: `left - right` is 0 or has the sign `sign`."""

    sign: int
    left: SExpression
    right: SExpression
    coefficients: Coefficients | None  # of `left - right`, without the constant; None if it is nonlinear
    expression: SExpression  # for error messages


@dataclass
class Conjunction:
    """Input bounds, other comparisons and disjunctions that all hold. Negations are already eliminated."""

    expression: SExpression = ""  # for error messages; set only on the operand of a disjunction
    bounds: VariableBounds = field(default_factory=VariableBounds)
    comparisons: list[Comparison] = field(default_factory=list)
    disjunctions: list[list[Conjunction]] = field(default_factory=list)

    def add_assertion(self, node: SExpression, variables: Variables, negated: bool = False) -> Conjunction:
        """Add `node`, or its negation if `negated`, and return this conjunction."""
        match node:
            case BoundRun() if not negated:
                for sign, left, right in self.bounds.add_bound_run(node, variables.inputs):
                    self._add_comparison(sign, left, right, [("<=", "=", ">=")[sign + 1], left, right], variables)
            case ["and" | "or" as connective, _, *_]:
                if (connective == "or") != negated:
                    operands = [Conjunction(part).add_assertion(part, variables, negated) for part in node[1:]]
                    self.disjunctions.append(operands)
                else:
                    for part in node[1:]:
                        self.add_assertion(part, variables, negated)
            case ["not", part]:
                self.add_assertion(part, variables, not negated)
            case [str(operator), _, _, *extra_operands] if operator in OPERATOR_SIGNS and not (
                negated and (extra_operands or not OPERATOR_SIGNS[operator])
            ):
                sign = -OPERATOR_SIGNS[operator] if negated else OPERATOR_SIGNS[operator]
                for first, second in itertools.pairwise(node[1:]):
                    self._add_comparison(sign, first, second, node, variables)
            case _:
                raise SpecError(
                    f"asserts {quote_expression(['not', node] if negated else node)}, which is neither a bound on an "
                    "input nor a comparison of outputs. Use <=, >=, 'and' and 'or'."
                )
        return self

    def _add_comparison(
        self, sign: int, left: SExpression, right: SExpression, expression: SExpression, variables: Variables
    ) -> None:
        coefficients = _sum_terms([(1, _parse_term(left, variables)), (-1, _parse_term(right, variables))])
        if coefficients is not None:
            constant = coefficients.pop(_CONSTANT_KEY, 0.0)
            if len(coefficients) == 1:
                ((name, coefficient),) = coefficients.items()
                if coefficient and name in variables.inputs:
                    self.bounds.indices.append(variables.inputs[name])
                    self.bounds.signs.append(sign if coefficient > 0 else -sign)
                    self.bounds.values.append(_require_finite(0.0 - constant / coefficient, expression))
                    return
        self.comparisons.append(Comparison(sign, left, right, coefficients, expression))


def parse_query(text: str) -> tuple[Variables, Conjunction]:
    """Return the variables that `text` declares and the conjunction of its assertions.

    Raise `SpecError` if `text` is malformed or declares no inputs.
    """
    if (sections := split_sections(text)).bounds:
        with contextlib.suppress(SpecError):  # the tokenizer decides what the error is, if there is one
            return _build_query(parse_sections(sections), len(text))
    return _build_query(parse_statements(text), len(text))


def _build_query(
    statements: Iterable[SExpression | InputDeclarations | BoundTable], spec_length: int
) -> tuple[Variables, Conjunction]:
    variables: Variables = ScalarVariables()
    assertions = Conjunction()
    for statement in statements:
        match statement:
            case InputDeclarations():
                if not isinstance(variables, ScalarVariables):
                    raise SpecError("mixes the declarations of two versions.")
                _validate_variable_count(len(statement.indices))
                variables.inputs.update(statement.indices)
            case BoundTable(names, signs, values):
                if names != " ".join(variables.inputs):
                    raise SpecError("does not bound its inputs in order.")
                indices = np.fromiter(variables.inputs.values(), np.int64).repeat(2)
                assertions.bounds.add_bounds(VariableBounds(array("q", indices.tobytes()), signs, values))
            case ["assert", node]:
                assertions.add_assertion(node, variables)
            case InputDeclarationRun() if isinstance(variables, ScalarVariables):
                variables.declare_inputs(statement.list_names())
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"] if isinstance(
                variables, ScalarVariables
            ):
                variables.declare_variable(name)
            case ["declare-network", str(), *_] if isinstance(variables, TensorVariables):
                raise SpecError("declares several networks. Use a spec about one classifier.")
            case ["declare-network", str(), *parts] if variables == ScalarVariables():
                variables = _parse_network_declaration(parts, spec_length)
            case ["vnnlib-version", *tokens]:
                _require_version_2(tokens, statement)
            case [str(command), *_] if command in _SOLVER_COMMANDS:
                pass
            case _:
                raise SpecError(
                    f"has {quote_expression(statement)} where a declaration or an assertion should be. "
                    "Check that it is a complete VNN-LIB file, in version 1.0 or 2.0 throughout."
                )
    if not variables.inputs:
        raise SpecError("declares no inputs. Check that it is a complete VNN-LIB file.")
    if isinstance(variables, ScalarVariables):
        variables.require_no_gaps()
    return variables, assertions


def list_networks(text: str) -> list[tuple[str, set[str]]]:
    """Return the name and the tensor element types of each network that `text` declares before its first assertion.

    It reads only the header, and does not validate the declarations. Raise `SpecError` for a syntax error.
    """
    networks = []
    for statement in parse_statements(text):
        match statement:
            case ["assert", *_]:
                break
            case ["declare-network", str(name), *parts]:
                element_types = set()
                for part in parts:
                    match part:
                        case ["declare-input" | "declare-hidden" | "declare-output", str(), str(typed_shape), *_]:
                            element_types.add(typed_shape.partition("[")[0])
                networks.append((name, element_types))
    return networks


def _require_version_2(tokens: list[SExpression], statement: SExpression) -> None:
    if not _VERSION_2.fullmatch("".join(token if isinstance(token, str) else "?" for token in tokens)):
        raise SpecError(f"states {quote_expression(statement)}. Use <2.0>, or omit the line for VNN-LIB 1.0.")


def _parse_network_declaration(parts: list[SExpression], spec_length: int) -> TensorVariables:
    """Return the variables of a `declare-network` statement, whose operands after the name are `parts`.

    `spec_length` is the length of the spec in characters, which limits the number of inputs.
    """
    tensors: dict[str, list[tuple[str, tuple[int, ...]]]] = {"declare-input": [], "declare-output": []}
    for part in parts:
        match part:
            case ["declare-input" | "declare-output" as kind, str(name), str(typed_shape), *_]:
                tensors[kind].append((name, _parse_tensor_shape(name, typed_shape)))
            case ["declare-hidden", *_]:
                pass
            case _:
                raise SpecError(
                    f"has {quote_expression(part)} in its network. "
                    "Declare a tensor as (declare-input X float32 [1, 9])."
                )
    inputs, outputs = tensors.values()
    if len(inputs) != 1 or len(outputs) != 1:
        raise SpecError(
            f"declares {len(inputs)} input and {len(outputs)} output tensors. Use a classifier with one of each."
        )
    (name, shape), (output_name, output_shape) = inputs[0], outputs[0]
    if name == output_name:
        raise SpecError(f"names both its input and its output {quote_expression(name)}. Rename one.")
    # A valid spec names every input at least once. This check bounds the index table's size by the file's size.
    if math.prod(shape) * (len(name) + 2 * len(shape)) > spec_length:
        raise SpecError(
            f"declares {math.prod(shape):,} inputs but is too short to bound them all. "
            "Give every input a lower and an upper bound."
        )
    return TensorVariables(_index_elements(name, shape), shape, output_name, output_shape)


@lru_cache(maxsize=2)
def _index_elements(name: str, shape: tuple[int, ...]) -> dict[str, int]:
    """Return the row-major index of each element of the tensor `name`, such as X[0,1]. The result is shared."""
    index_tuples = itertools.product(*(map(str, range(size)) for size in shape))
    return {f"{name}[{index}]": i for i, index in enumerate(map(",".join, index_tuples))}


def _parse_tensor_shape(name: str, typed_shape: str) -> tuple[int, ...]:
    _, shape = _split_indexed_name(typed_shape)
    if not shape or 0 in shape:
        raise SpecError(
            f"declares {quote_expression(name)} as {quote_expression(typed_shape)}. "
            f"Give it a shape of 1 to {MAX_AXES} positive sizes, such as [1, 3, 32, 32]."
        )
    _validate_variable_count(math.prod(shape))
    return shape


def _split_indexed_name(token: str) -> tuple[str, tuple[int, ...]]:
    """Split `token`, such as `X[0,1]`, into its name and index. Return `(token, ())` if it has no valid index."""
    match = _INDEXED_NAME.fullmatch(token)
    return (match[1], tuple(map(int, match[2].split(",")))) if match else (token, ())


def _validate_variable_count(count: int) -> int:
    if count > MAX_VARIABLES:
        raise SpecError(f"needs {count:,} variables, above the limit of {MAX_VARIABLES:,}. Check its declarations.")
    return count


def _parse_term(node: SExpression, variables: Variables) -> Coefficients | None:
    """Validate the arithmetic term `node`, and return its coefficients, or None if it is nonlinear.

    The constant is stored under `_CONSTANT_KEY`.
    """
    match node:
        case str() if node in variables.inputs or variables.get_output_index(node) is not None:
            return {node: 1.0}
        case str() if _NUMBER.fullmatch(node) or _NOT_FINITE.fullmatch(node):
            return {_CONSTANT_KEY: _require_finite(float(node), node)}
        case str():
            raise SpecError(
                f"uses {quote_expression(node)}, which is neither a number nor a declared input or output. "
                "Check it against the declarations."
            )
        case ["-", part]:
            return _sum_terms([(-1, _parse_term(part, variables))])
        case ["+" | "-" as operator, first, *rest]:
            signed_parts = [(1, first), *((1 if operator == "+" else -1, part) for part in rest)]
            return _sum_terms([(sign, _parse_term(part, variables)) for sign, part in signed_parts])
        case ["*", first, *rest]:
            product = _parse_term(first, variables)
            for part in rest:
                product = _multiply_terms(product, _parse_term(part, variables), node)
            return product
        case ["/", left, right]:
            dividend, divisor = _parse_term(left, variables), _parse_term(right, variables)
            if divisor and divisor.keys() == {_CONSTANT_KEY} and divisor[_CONSTANT_KEY]:
                if dividend is None:
                    return None
                return {name: _require_finite(value / divisor[_CONSTANT_KEY], node) for name, value in dividend.items()}
    raise SpecError(
        f"has the term {quote_expression(node)}, which is not linear arithmetic. "
        "Use +, -, * and division by a nonzero constant."
    )


def _sum_terms(signed_terms: list[tuple[int, Coefficients | None]]) -> Coefficients | None:
    """Return the sum of `sign * term` over `signed_terms`, or None if a term is nonlinear."""
    total: Coefficients = {}
    for sign, term in signed_terms:
        if term is None:
            return None
        for name, value in term.items():
            total[name] = total.get(name, 0.0) + sign * value
    return total


def _multiply_terms(left: Coefficients | None, right: Coefficients | None, node: SExpression) -> Coefficients | None:
    """Return `left * right`, or None unless one is linear and the other constant. Errors quote `node`."""
    if left is None or right is None:
        return None
    term, factor = (right, left) if left.keys() == {_CONSTANT_KEY} else (left, right)
    if factor.keys() != {_CONSTANT_KEY}:
        return None
    return {name: _require_finite(value * factor[_CONSTANT_KEY], node) for name, value in term.items()}


def _require_finite(value: float, node: SExpression) -> float:
    if not math.isfinite(value):
        raise SpecError(f"has a number that is not finite in {quote_expression(node)}. Use finite bounds.")
    return value
