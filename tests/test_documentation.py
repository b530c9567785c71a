"""Runs the README's `dualvnn` commands, and every Python example in the README and docs/."""

import functools
import re
import shlex
import textwrap
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import scipy.ndimage

import dualvnn
from dualvnn.verifiers import VerifierResult
from independent_reference import read_box
from networks import build_dense_network, save_image, save_images

REPOSITORY_ROOT = Path(__file__).parents[1]
README = REPOSITORY_ROOT / "README.md"
CODE_BLOCK = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
# An example that matches one of these patterns is skipped, for the reason given.
EXCLUSIONS = {
    r"SLURMCluster": "needs a Slurm cluster",
    r"\b(abcrown|neuralsat|nnenum|venus)\b": "needs a verifier other than Marabou",
    r"\b(mnist_fc|oval21|sri_resnet_a|cifar100|tinyimagenet)\b": "downloads a benchmark",
}


def extract_code_blocks(path, languages):
    """Return the fenced code blocks of the Markdown file `path` whose language is in `languages`."""
    matches = CODE_BLOCK.finditer(path.read_text())
    return [textwrap.dedent(match["code"]) for match in matches if match["language"] in languages]


def get_exclusion_reason(code):
    code = re.sub(r"#.*", "", code)
    return next((reason for pattern, reason in EXCLUSIONS.items() if re.search(pattern, code)), None)


def extract_readme_commands():
    """Return the arguments of each `dualvnn` command in the README that is not excluded, in order."""
    lines = "".join(extract_code_blocks(README, {"", "sh", "bash", "console"})).replace("\\\n", " ").splitlines()
    matches = [re.fullmatch(r"(?:\$ )?(?:\.venv/bin/)?dualvnn (.*)", line) for line in lines]
    return [shlex.split(match[1], comments=True) for match in matches if match and not get_exclusion_reason(match[1])]


def extract_python_examples():
    return [
        pytest.param(code, id=f"{path.name}-{index}")
        for path in [README, *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
        for index, code in enumerate(extract_code_blocks(path, {"python"}))
    ]


def write_image_pairs(count):
    """Write `count` random images to clean/, and their blurred copies to degraded/."""
    for index, clean in enumerate(np.random.default_rng(0).integers(0, 256, (count, 32, 32), np.uint8)):
        for directory, pixels in (("clean", clean), ("degraded", scipy.ndimage.uniform_filter(clean, 3))):
            Path(directory).mkdir(exist_ok=True)
            PIL.Image.fromarray(pixels).save(f"{directory}/{index}.png")


def create_example_inputs(code):
    """Create the input files that the examples assume, and the benchmarks that `code` reads."""
    build_dense_network().save_model(Path("net.onnx"))
    save_images(Path("photos"), 2)
    save_image(Path("cat.png"))
    write_image_pairs(12)
    if 'package("cal"' in code:
        dualvnn.compile("demo", "cal", count=3)
    if "vnncomp_instances/demo" in code:
        dualvnn.compile("demo", "vnncomp_instances/demo", count=2, strength=0.1, noise=0)


def create_torch_namespace(monkeypatch):
    """Return the `torch` and `model` variables that the export example assumes."""
    torch = pytest.importorskip("torch")
    # The default exporter needs onnxscript, which is not a dependency.
    monkeypatch.setattr(torch.onnx, "export", functools.partial(torch.onnx.export, dynamo=False))
    return {"torch": torch, "model": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 10))}


def stub_verifier(monkeypatch):
    """Replace the verifier with a stub that returns unsat if no input interval is wider than 0.02, else timeout."""

    def return_verdict(_verifier, task, working_directory, _limits, _cancel, fork_server):
        lower, upper = read_box(task.spec)
        verdict = "unsat" if np.max(upper - lower) <= 0.02 else "timeout"
        (working_directory / "log").write_text(verdict)
        return VerifierResult(verdict, working_directory / "log", 0.0)

    monkeypatch.setattr("dualvnn.verification.jobs.solve", return_verdict)


def test_extraction_finds_commands_and_examples():
    assert {"check", "compile", "report", "run", "verify"} <= {arguments[0] for arguments in extract_readme_commands()}
    examples = [example.values[0] for example in extract_python_examples()]
    documents = [README, *(REPOSITORY_ROOT / "docs").rglob("*.md")]
    assert len(examples) == sum(path.read_text().count("```python") for path in documents)
    assert sum(get_exclusion_reason(code) is None for code in examples) >= 5


def test_readme_commands_succeed(run_cli, monkeypatch):
    create_example_inputs("")
    assert run_cli("compile", "demo", "--out", "vnncomp_instances/demo")[0] == 0  # what `make benchmark` runs
    for arguments in extract_readme_commands():
        with monkeypatch.context() as patch:
            if arguments[0] == "run":  # Marabou takes minutes for the whole demo
                stub_verifier(patch)
            exit_status, stdout, stderr = run_cli(*arguments)
        assert exit_status == 0, (arguments, stdout, stderr)


@pytest.mark.parametrize("code", extract_python_examples())
def test_python_example_runs(code, monkeypatch, request):
    if reason := get_exclusion_reason(code):
        pytest.skip(reason)
    create_example_inputs(code)
    if "calibrate(" in code:  # Marabou and the gradient attack take minutes
        stub_verifier(monkeypatch)
        monkeypatch.setattr(dualvnn, "calibrate", functools.partial(dualvnn.calibrate, attack=False))
    namespace = create_torch_namespace(monkeypatch) if "torch." in code else {}
    exec(compile(code, request.node.name, "exec"), {"__name__": "__main__"} | namespace)
