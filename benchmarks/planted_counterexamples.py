"""Count Marabou's verdicts on random networks with a planted counterexample. Exit with status 1 if any is unsat.

python benchmarks/planted_counterexamples.py --count 500
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from planted import generate_case, solve_case, verify_case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=10)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    solve_counts, verify_counts = Counter(), Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            case = generate_case(seed, directory / "case")
            result = solve_case(case, directory / "solve", arguments.timeout)
            verdict = str(verify_case(case, directory / "verify", arguments.timeout).verdict).lower()
        solve_counts[result.verdict] += 1
        verify_counts[verdict] += 1
        print(seed, f"solve={result.verdict} verify={verdict}", ", ".join(case.traits), result.reason or "", flush=True)
    print(f"solve: {dict(solve_counts)}\nverify: {dict(verify_counts)}")
    sys.exit(bool(solve_counts["unsat"] or verify_counts["unsat"]))


if __name__ == "__main__":
    main()
