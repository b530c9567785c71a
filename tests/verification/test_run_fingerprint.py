"""Changing a verifier's code invalidates its stored results, and writing output files does not."""

import json
import shutil
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pytest

import dualvnn
from dualvnn.verification.results import VerifierIdentity
from dualvnn.verifiers import Verifier, locate


def write_file(path, text):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if text.startswith("#!"):
        path.chmod(0o755)
    return path


def compute_job_key(verifier):
    return VerifierIdentity.from_verifier(verifier, "cpu").compute_job_key(("", ""), 1)


def install_package(site_packages, name, version, code="", requires=None):
    write_file(site_packages / name / "__init__.py", code)
    requirement = f"Requires-Dist: {requires}>=1\n" if requires else ""
    write_file(site_packages / f"{name}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n{requirement}")
    write_file(site_packages / f"{name}.dist-info/RECORD", f"{name}/__init__.py,,\n")


@pytest.fixture
def virtual_environment(tmp_path):
    """The interpreter and the site-packages directory of an empty virtual environment."""
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / "env/bin/python", next(tmp_path.glob("env/lib/python*/site-packages"))


@pytest.mark.parametrize("name", ["prepare_instance.sh", "src/solver.py", "build/solver", "lib/core.so.1", "VERSION"])
def test_changed_code_reruns_job_and_both_versions_are_reported(write_external_benchmark, fake_verifier, name):
    benchmark, verifier = write_external_benchmark({"a": 0.1}), fake_verifier("tool", "unknown")
    write_file(f"tool/{name}", "#!/bin/sh\n# 1\n")
    dualvnn.run(benchmark, verifier)
    write_file(f"tool/{name}", "#!/bin/sh\n# 2\n")
    assert dualvnn.run(benchmark, fake_verifier("tool", "unsat")).count_outcomes("vnncomp-tool") == {"unsat": 1}
    assert dualvnn.run(benchmark, verifier).reused_count == 1
    assert sorted(row.outcome for row in dualvnn.report(benchmark, lpips=False).rows) == ["unknown", "unsat"]


def test_fingerprint_ignores_output_files_and_mtimes(write_external_benchmark, fake_verifier):
    benchmark, verifier = write_external_benchmark({"a": 0.1}), fake_verifier("tool", "unsat")
    dualvnn.run(benchmark, verifier, results="tool/runs")
    for name in ("__pycache__/a.pyc", "gurobi.log", "out.txt", "stats.json", "tmp/model.py", ".cache/kernel.so"):
        write_file(f"tool/{name}", "output")
    Path("tool/run_instance.sh").touch()
    assert dualvnn.run(benchmark, verifier, results="tool/runs").reused_count == 1


def test_result_without_fingerprint_is_reported_but_not_reused(write_external_benchmark, fake_verifier):
    benchmark, verifier = write_external_benchmark({"a": 0.1}), fake_verifier("tool", "unsat")
    (path,) = (dualvnn.run(benchmark, verifier).directory / "results").iterdir()
    content = json.loads(path.read_text())
    content["verifier"].pop("fingerprint", None)
    path.unlink()
    path.with_name(f"{path.name[:32]}-1.json").write_text(json.dumps(content))
    assert [row.run for row in dualvnn.report(benchmark, lpips=False).rows] == ["vnncomp-tool"]
    assert dualvnn.run(benchmark, verifier).reused_count == 0
    assert len(dualvnn.report(benchmark, lpips=False).runs) == 2


@pytest.mark.parametrize("kind", ["console script", "shell wrapper", "package"])
def test_fingerprint_includes_installed_package_and_requirements(virtual_environment, kind):
    python, site_packages = virtual_environment
    install_package(site_packages, "solver", "1", requires="backend")
    install_package(site_packages, "backend", "1")
    script = write_file(python.with_name("solver"), f"#!{python}\nimport sys\nfrom solver import main\n")
    verifier = {
        "console script": locate(f"vnnlib2={script}"),
        "shell wrapper": locate(f"vnnlib2={write_file('wrapper', f'#!/bin/sh\nexec {python} -m solver\n')}"),
        "package": Verifier("nnenum", "nnenum", site_packages / "solver", python, "1.0"),
    }[kind]
    keys = [compute_job_key(verifier)]
    install_package(site_packages, "unrelated", "1")
    assert compute_job_key(verifier) == keys[0]
    for arguments in (("solver", "2", "", "backend"), ("solver", "2", "main = 1", "backend"), ("backend", "2")):
        install_package(site_packages, *arguments)
        keys.append(compute_job_key(verifier))
    assert len(set(keys)) == 4


def test_fingerprint_includes_commit_submodule_and_editable_dependency(virtual_environment):
    python, site_packages = virtual_environment
    entry = write_file("clone/complete_verifier/abcrown.py", "import bounds\n")
    write_file(site_packages / "bounds.pth", str(write_file("editable/bounds/__init__.py", "").parents[1]))
    verifier = Verifier("abcrown", "abcrown", entry, python, "1.0")
    keys = [compute_job_key(verifier)]
    for name in ("clone/auto_LiRPA/auto_LiRPA/operators.py", "editable/bounds/relu.py"):
        write_file(name, "slope = 1")
        keys.append(compute_job_key(verifier))
    git = ["git", "-C", "clone", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["commit", "--allow-empty", "-m", "Upgrade"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    assert len({*keys, compute_job_key(verifier)}) == 4


def test_fingerprint_includes_driver_script(monkeypatch, tmp_path):
    from dualvnn.verifiers import fingerprint

    monkeypatch.setattr(fingerprint, "DRIVERS", shutil.copytree(fingerprint.DRIVERS, tmp_path / "drivers"))
    package = write_file("maraboupy/__init__.py", "").parent
    verifier = Verifier("marabou", "marabou", package, Path(sys.executable), "1.0")
    original_key = compute_job_key(verifier)
    write_file("drivers/run_marabou.py", "")
    assert compute_job_key(verifier) != original_key


def test_verifier_supporting_both_vnnlib_versions_gets_untranslated_spec(small_benchmark):
    script = "print('declare-network' in open('spec.vnnlib').read())\nopen('result.txt', 'w').write('timeout')\n"
    verifier = locate(f"abcrown={write_file('clone/abcrown.py', script)}")
    small_benchmark.compile_benchmark(count=1, vnnlib="2.0")

    def get_version(configured_verifier):
        run = dualvnn.run(small_benchmark.output_directory, configured_verifier)
        result = run.findings["abcrown"][0].result
        return result.verifier.vnnlib, (run.directory / result.log).read_text().split()[-1]

    assert get_version(verifier) == ("2.0", "True")
    assert get_version(replace(verifier, vnnlib_pinned=True)) == ("1.0", "False")
    (small_benchmark.output_directory / "manifest.json").unlink()
    assert get_version(verifier) == ("2.0", "True")
