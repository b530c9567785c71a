"""Each adapter's `read_output`, on text in its verifier's real format.

The excerpts were captured from runs on networks with two inputs. The result files are complete; the logs are selected
lines, with long lines truncated. Venus's excerpts follow the format strings in its venus/verification/venus.py.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from dualvnn.verifiers import Limits, Task, Verifier
from dualvnn.verifiers.adapter import RunContext
from dualvnn.verifiers.adapters import ADAPTERS
from dualvnn.verifiers.adapters.marabou import EXECUTABLE_CHECK_FILE


@dataclass(frozen=True)
class OutputExcerpt:
    """The output of one run, and the values that the adapter must read from it."""

    result_text: str | None  # None for the Marabou executable, which writes no result file
    log: str
    expected: tuple[str, list[float] | None, float | None, int | None]  # verdict, witness, solve_seconds, branches


# Each key is "adapter name:description".
EXCERPTS = {
    "abcrown:sat": OutputExcerpt(
        result_text="sat\n((X_0  0.0)\n(X_1  0.0)\n(Y_0  -0.4135581851005554)\n(Y_1  -0.23240189254283905))",
        log="verified_status unsafe-pgd\nverified_success True\nResult: sat\nTime: 0.05362868309020996\n",
        expected=("sat", [0.0, 0.0], 0.05362868309020996, 0),
    ),
    "abcrown:unsat": OutputExcerpt(
        result_text="unsat",
        log="Time: adv_check 0.0231    pickout 0.0004    split 0.0006    init 0.0002    concretize 0.0002\n"
        "Length of domains: 0\n"
        "99 domains visited\n"
        "Cumulative time: 0.38518476486206055\n"
        "Result: unsat\n"
        "Time: 0.5879578590393066\n",
        expected=("unsat", None, 0.5879578590393066, 99),
    ),
    "abcrown:timeout": OutputExcerpt(
        result_text="timeout",
        log="Time: adv_check 0.0236    pickout 0.0004    split 0.0008    init 0.0002    concretize 0.0002\n"
        "Length of domains: 4\n"
        "5 domains visited\n"
        "Time out!\n"
        "Result: timeout\n"
        "Time: 0.43886518478393555\n",
        expected=("timeout", None, 0.43886518478393555, 5),
    ),
    "abcrown:sat in VNN-LIB 2.0": OutputExcerpt(
        result_text="sat\nsat\nX real [1, 2]\n0\n0\nY real [1, 2]\n-0.41355818510055542\n-0.23240189254283905\n",
        log="verified_status unsafe-pgd\nverified_success True\nResult: sat\nTime: 0.038791656494140625\n",
        expected=("sat", [0.0, 0.0], 0.038791656494140625, 0),
    ),
    "marabou:sat": OutputExcerpt(
        result_text="sat\n"
        "(X_0 -0.05951781273614655)\n"
        "(X_1 -0.015761162783379332)\n"
        "(Y_0 -0.536555452692553)\n"
        "(Y_1 -0.2652053594655559)",
        log="\tNumber of leaves to delegate: 0\nSolving took 0.014777409000089392 s\nSplits: 0\n",
        expected=("sat", [-0.05951781273614655, -0.015761162783379332], 0.014777409000089392, 0),
    ),
    "marabou:unsat": OutputExcerpt(
        result_text="unsat",
        log="\tNumber of leaves to delegate: 0\nSolving took 0.2742947190004088 s\nSplits: 50\n",
        expected=("unsat", None, 0.2742947190004088, 50),
    ),
    "marabou:timeout": OutputExcerpt(
        result_text="TIMEOUT",
        log="\tNumber of leaves to delegate: 0\nSolving took 1.8531396019998283 s\nSplits: 0\n",
        expected=("timeout", None, 1.8531396019998283, 0),
    ),
    "marabou:executable:sat": OutputExcerpt(
        result_text=None,
        log="\tTotal time elapsed: 5 milli (00:00:00)\n"
        "\tTotal depth is 0. Total visited states: 1. Number of splits: 0. Number of pops: 0\n"
        "sat\n"
        "Input assignment:\n"
        "\tx0 = -0.059518\n"
        "\tx1 = -0.015761\n"
        "Output:\n"
        "\ty0 = -0.536555\n"
        "\ty1 = -0.265205\n",
        expected=("sat", [-0.059518, -0.015761], 0.005, 0),
    ),
    "marabou:executable:unsat": OutputExcerpt(
        result_text=None,
        log="\tTotal time elapsed: 2 milli (00:00:00)\n"
        "\tTotal depth is 0. Total visited states: 1. Number of splits: 0. Number of pops: 0\n"
        "\tTotal time elapsed: 166 milli (00:00:00)\n"
        "\tTotal depth is 3. Total visited states: 108. Number of splits: 53. Number of pops: 54\n"
        "unsat\n",
        expected=("unsat", None, 0.166, 53),
    ),
    "marabou:executable:timeout": OutputExcerpt(
        result_text=None,
        log="\tTotal time elapsed: 2270 milli (00:00:02)\n"
        "\tTotal depth is 0. Total visited states: 1. Number of splits: 0. Number of pops: 0\n"
        "Timeout\n",
        expected=("timeout", None, 2.27, 0),
    ),
    "neuralsat:sat": OutputExcerpt(
        result_text="sat\n"
        "((X_0 -0.10453534126281738)\n"
        " (X_1 0.1229473352432251)\n"
        " (Y_0 -0.36470407247543335)\n"
        " (Y_1 -0.2609279155731201))\n",
        log="INFO     14:00:24     [Success] RandomAttack(seed=841, device=cpu) attacked\n"
        "INFO     14:00:24     [!] Iterations: 0\n"
        "INFO     14:00:24     [!] Result: sat\n"
        "INFO     14:00:24     [!] Runtime: 0.0458\n"
        "sat,0.0458\n",
        expected=("sat", [-0.10453534126281738, 0.1229473352432251], 0.0458, 0),
    ),
    "neuralsat:unsat": OutputExcerpt(
        result_text="unsat\n",
        log="INFO     14:00:26     [Input splitting]     Iteration: 14         Remaining: 2          Visited: 88\n"
        "INFO     14:00:26     [Input splitting]     Iteration: 15         Remaining: 0          Visited: 90\n"
        "INFO     14:00:26     [!] Iterations: 15\n"
        "INFO     14:00:26     [!] Result: unsat\n"
        "INFO     14:00:26     [!] Runtime: 1.2834\n"
        "unsat,1.2834\n",
        expected=("unsat", None, 1.2834, 90),
    ),
    "neuralsat:timeout": OutputExcerpt(
        result_text="timeout\n",
        log="INFO     14:00:26     [Input splitting]     Iteration: 1          Remaining: 2          Visited: 2\n"
        "INFO     14:00:26     [!] Iterations: 1\n"
        "INFO     14:00:26     [!] Result: timeout\n"
        "INFO     14:00:26     [!] Runtime: 0.3951\n"
        "timeout,0.3951\n",
        expected=("timeout", None, 0.3951, 2),
    ),
    "nnenum:sat": OutputExcerpt(
        result_text="sat\n(X_0 0.0)\n(X_1 0.0)\n(Y_0 -0.4135581851005554)\n(Y_1 -0.23240189254283905)",
        log="Total Stars: 1 (0 exact, 1 approx)\n"
        "Runtime: 0.0 sec\n"
        "Result: network is UNSAFE with confirmed counterexample in result.cinput and result.coutput\n"
        "Solving took 0.07190482199985126 s\n",
        expected=("sat", [0.0, 0.0], 0.07190482199985126, 0),
    ),
    "nnenum:unsat": OutputExcerpt(
        result_text="holds",
        log="Total Stars: 47 (7 exact, 40 approx)\n"
        "Runtime: 0.2 sec\n"
        "Result: network is SAFE\n"
        "Solving took 0.2730275630001415 s\n",
        expected=("unsat", None, 0.2730275630001415, 47),
    ),
    "nnenum:timeout": OutputExcerpt(
        result_text="timeout",
        log="Total Stars: 64 (1 exact, 63 approx)\n"
        "Runtime: 0.3 sec\n"
        "Timeout (0.3) reached during execution\n"
        "Solving took 0.3370451549999416 s\n",
        expected=("timeout", None, 0.3370451549999416, 64),
    ),
    "vibecheck:sat": OutputExcerpt(
        result_text="sat\n"
        "X real [1,2]\n"
        "-0.11539445817470551\n"
        "-0.046406835317611694\n"
        "Y real [1,2]\n"
        "-0.58076632022857666\n"
        "-0.39136970043182373\n",
        log="[   1.7s] [vibecheck/pgd] best_margin=-1.894e-01 iters=1 t=0.01s\n[vibecheck] verdict: sat  (1.68s)\n",
        expected=("sat", [-0.1153944581747055, -0.046406835317611694], 1.68, None),
    ),
    "vibecheck:unsat": OutputExcerpt(
        result_text="unsat\n",
        log="[   2.9s] [vibecheck] input_split_bab (wide slice, alpha=8): unsat {'bounded': 121, 'splits': 30,\n"
        "[vibecheck] verdict: unsat  (2.83s)\n",
        expected=("unsat", None, 2.83, None),
    ),
    "vibecheck:timeout": OutputExcerpt(
        result_text="timed-out\n",
        log="[   2.1s] [vibecheck] crown: worst=-407932.5000 open=1/1\n[vibecheck] verdict: timed-out  (2.06s)\n",
        expected=("timeout", None, 2.06, None),
    ),
    "venus:sat": OutputExcerpt(
        result_text="sat\n((X_0 0.25)\n (X_1 -0.5))",
        log="\nVerified: 1\tSAFE: 0\tUNSAFE: 1\tUndecided: 0\tTimeouts: 0\t Total Time: 0.125\n\n",
        expected=("sat", [0.25, -0.5], 0.125, None),
    ),
    "venus:unsat": OutputExcerpt(
        result_text="unsat\n",
        log="\nVerified: 1\tSAFE: 1\tUNSAFE: 0\tUndecided: 0\tTimeouts: 0\t Total Time: 0.5\n\n",
        expected=("unsat", None, 0.5, None),
    ),
    "venus:timeout": OutputExcerpt(
        result_text="timeout\n",
        log="\nVerified: 0\tSAFE: 0\tUNSAFE: 0\tUndecided: 0\tTimeouts: 1\t Total Time: 1.25\n\n",
        expected=("timeout", None, 1.25, None),
    ),
    "venus:unknown": OutputExcerpt(
        result_text="unknown",
        log="\nVerified: 0\tSAFE: 0\tUNSAFE: 0\tUndecided: 1\tTimeouts: 0\t Total Time: 0.75\n\n",
        expected=("unknown", None, 0.75, None),
    ),
}


def parse_excerpt(adapter_name, excerpt, scratch_directory, timeout=0.3):
    """Return the verdict, witness, solve_seconds and branches that the adapter reads from `excerpt`."""
    # The Marabou adapter parses the executable's log unless `entry` is a directory.
    entry = scratch_directory / "Marabou" if excerpt.result_text is None else scratch_directory
    adapter = ADAPTERS[adapter_name]
    verifier = Verifier(adapter_name, adapter_name, entry, Path(sys.executable), adapter.vnnlib_versions[0])
    task = Task(Path("network.onnx"), Path("spec.vnnlib"), timeout, inputs=2, free_variables=2)
    context = RunContext(verifier, task, Limits(), scratch_directory, core_count=1, memory_limit=2**30)
    if excerpt.result_text is None:
        (scratch_directory / EXECUTABLE_CHECK_FILE).touch()  # empty if the soundness check passed
    else:
        context.result_path.write_text(excerpt.result_text)
    output = adapter.read_output(context, excerpt.log)
    witness = None if output.witness is None else output.witness.tolist()
    return output.verdict, witness, output.solve_seconds, output.branches


@pytest.mark.parametrize("name", EXCERPTS)
def test_adapter_parses_real_output(name, tmp_path):
    assert parse_excerpt(name.partition(":")[0], EXCERPTS[name], tmp_path) == EXCERPTS[name].expected


@pytest.mark.parametrize(
    ("adapter_name", "name"),
    [("vnnlib2", name) for name in EXCERPTS if name.startswith("vibecheck:")]
    + [("vnncomp", name) for name in EXCERPTS if name.startswith(("abcrown:", "neuralsat:", "venus:"))],
)
def test_generic_adapter_parses_verdict_and_witness_without_statistics(adapter_name, name, tmp_path):
    verdict, witness, _, _ = EXCERPTS[name].expected
    assert parse_excerpt(adapter_name, EXCERPTS[name], tmp_path) == (verdict, witness, None, None)


def test_abcrown_timeout_long_before_the_limit_is_unknown(tmp_path):
    verdict, *_ = parse_excerpt("abcrown", EXCERPTS["abcrown:timeout"], tmp_path, timeout=60)
    assert verdict == "unknown"


def test_every_named_adapter_has_an_excerpt():
    expected_names = {name for name, adapter in ADAPTERS.items() if not adapter.is_generic}
    assert {name.partition(":")[0] for name in EXCERPTS} == expected_names
