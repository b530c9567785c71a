"""Fuzz the VNN-LIB parser, which must either return valid input bounds or raise InputError.

    pip install atheris
    python benchmarks/fuzz_specs.py -max_total_time=180

All arguments are passed to libFuzzer, which saves a failing input in the working directory.
"""

import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["dualvnn"]):
    from dualvnn.errors import InputError
    from dualvnn.vnnlib.robustness import Spec, parse_spec

DECLARATIONS = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1", "Y_2"))
SEED_SPECS = (
    DECLARATIONS + "(assert (<= X_0 1))\n(assert (>= X_0 (- 0.5))) ; note\n(assert (= 1e-3 X_1))\n"
    "(assert (or (and (>= Y_1 Y_0)) (and (< Y_0 Y_2))))",
    DECLARATIONS + "(assert (or (and (<= 0 X_0 (/ 1 255)) (= X_1 2) (>= (- Y_1 Y_0) 0))\n"
    "(and (= (* 2 X_1) 4) (<= 0 X_0 (/ 1 255)) (not (> Y_0 (+ Y_2 1))))))(check-sat)",
    '(vnnlib-version <2.0>)\n(declare-network N (declare-input X float32 [1, 2] "in")\n'
    "(declare-output Y float32 [1,2]))\n(assert (and (>= X[0,0] 0.0) (<= X[0, 0] 1.0)))\n"
    "(assert (== X [ 0 , 1 ] -2.5))\n(assert (>= Y[0,1] Y[0,0]))",
)
TOKENS = "( ) [ ] (assert (and (or (not (<= (>= (= (- (+ (* (/ X_0 X_1 Y_0 Y_1 X[0,1] Y[0,0] 1e308 1e-320 nan"


def try_parse_spec(text: str) -> Spec | None:
    """Return the parsed `text`, or None if it raises InputError, whose message must be short and printable."""
    try:
        return parse_spec(text, "fuzz")
    except InputError as error:
        assert str(error).isprintable() and len(str(error)) < 1000
        return None


def check_fuzz_input(data: bytes) -> None:
    """Assert that `data` is rejected or has valid bounds, and that the parser's fast and slow paths agree on it."""
    text = data.decode(errors="replace")
    spec = try_parse_spec(text)
    if spec:
        assert np.isfinite([spec.lower, spec.upper]).all() and (spec.lower <= spec.upper).all()
        assert spec.label is None or 0 <= spec.label < spec.output_count
    if ";" not in text:
        # A comment after each parenthesis disables the parser's fast path. The result must not change.
        slow_path_spec = try_parse_spec(text.replace("(", "(;\n"))
        assert bool(slow_path_spec) == bool(spec)
        if slow_path_spec and spec:
            assert slow_path_spec.label == spec.label
            assert np.array_equal([slow_path_spec.lower, slow_path_spec.upper], [spec.lower, spec.upper])


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        corpus, dictionary = Path(directory) / "corpus", Path(directory) / "dictionary"
        corpus.mkdir()
        for index, seed in enumerate(SEED_SPECS):
            (corpus / str(index)).write_text(seed)
        dictionary.write_text("".join(f'"{token}"\n"{token} "\n' for token in TOKENS.split()))
        atheris.Setup([sys.argv[0], f"-dict={dictionary}", "-timeout=5", *sys.argv[1:], str(corpus)], check_fuzz_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
