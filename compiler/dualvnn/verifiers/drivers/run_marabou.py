"""Usage: run_marabou.py NETWORK SPEC RESULT SECONDS [OPTION=VALUE ...], with createOptions' options."""

from __future__ import annotations

import ast
import math
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maraboupy import Marabou, MarabouCore

if TYPE_CHECKING:
    from .marabou_driver import UnsupportedError, instances, scaling
else:  # a script has no parent package
    from marabou_driver import UnsupportedError, instances, scaling

ROBUST_MARGIN = 4e-4  # relative to the largest output magnitude; replay treats up to 1e-4 as a tie


def parse_literal(text: str) -> object:
    """Return the value of the Python literal `text`, or `text` itself if it is not a literal."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def solve_query(query: scaling.ScaledQuery, options: dict[str, Any]) -> tuple[str, dict[int, float], int | None]:
    """Solve `query` with Marabou's `options`. Return the verdict, the variable values and the split count."""
    settings, builder = Marabou.createOptions(**options), query.builder
    if query.is_infeasible:
        return "unsat", {}, 0
    is_unconstrained = not (builder.equList or builder.additionalEquList or builder.disjunctionList)
    if is_unconstrained and builder.numVars == len(query.input_variables):  # Marabou needs at least one equation
        return "sat", dict(builder.lowerBounds), 0
    verdict, values, statistics = MarabouCore.solve(builder.getInputQuery(), settings, "")
    if verdict == "unsat" and query.narrow_count:
        print(f"\nDiscarded unsat: {query.narrow_count} variables have intervals narrower than {scaling.NARROW_WIDTH}")
        verdict = "unknown"
    if options.get("snc"):  # split-and-conquer mode records no statistics
        return verdict, values, None
    return verdict, values, statistics.getUnsignedAttribute(MarabouCore.StatisticsUnsignedAttribute.NUM_SPLITS)


def widen_margin(
    instance: instances.MarabouInstance, values: dict[int, float], options: dict[str, Any]
) -> dict[int, float]:
    """Return a counterexample with a robust margin if Marabou finds one within the timeout, else `values`.

    `options` contains the timeout. Marabou often stops exactly on the decision boundary, where rounding decides whether
    the class changes.
    """
    outputs = scaling.evaluate_forms(instance.query.outputs, values)
    center_tensors = instance.reference.compute_tensors(instance.spec.box.mean(axis=1))
    magnitude = max(abs(outputs).max(), *(abs(center_tensors[name]).max() for name in instance.parser.outputNames))
    margin = ROBUST_MARGIN * float(magnitude)
    if instance.spec.compute_margin(outputs) >= margin / 2:
        return values
    instance.query.set_property(margin)
    verdict, widened_values, _ = solve_query(instance.query, options)
    return widened_values if verdict == "sat" and widened_values else values


def solve_instance(network_path: str, spec_path: str, result_path: str, timeout: str, *assignments: str) -> None:
    """Verify the instance within `timeout` seconds, and write the verdict and any witness to `result_path`.

    Each of `assignments` is NAME=VALUE for Marabou's createOptions.
    """
    options: dict[str, object] = {"verbosity": 1, "timeoutInSeconds": int(timeout)}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        options[name] = parse_literal(value)
    instance = instances.MarabouInstance(network_path, spec_path, remove_activation=True)
    start_time = time.perf_counter()
    verdict, values, split_count = solve_query(instance.query, options)
    elapsed = instance.read_seconds + time.perf_counter() - start_time
    extra_seconds = math.ceil(elapsed)
    if values and instance.spec.only_compares_outputs and elapsed + 2 * extra_seconds < int(timeout):
        values = widen_margin(instance, values, {**options, "timeoutInSeconds": extra_seconds, "verbosity": 0})

    has_witness = verdict == "sat" and len(values) >= instance.query.builder.numVars
    Path(result_path).write_text("\n".join([verdict, *(instance.format_witness(values) if has_witness else [])]))
    print(f"\nSolving took {elapsed} s")
    if split_count is not None:
        print(f"Splits: {split_count}")


def main() -> None:
    """Solve the instance in `sys.argv`. Exit with an error message if it is unsupported."""
    try:
        solve_instance(*sys.argv[1:])
    except UnsupportedError as error:
        sys.exit(f"Error: {' '.join(str(error).split())}. Use another verifier.")


if __name__ == "__main__":
    main()
