"""`compile --blur --tiles`, and the handling of its instances by the other commands."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
from PIL import Image
from threadpoolctl import threadpool_limits

import dualvnn
from blur_formulas import make_blur_kernel
from dualvnn import InputError
from dualvnn.benchmark.manifest import TileRange, read_manifest
from dualvnn.compilation import tiles
from dualvnn.perturbations.blurs import motion
from dualvnn.reference.blurs import parse_reference_blur, stack_centered
from dualvnn.submission.generation import generate_benchmarks
from independent_reference import read_box, read_directory_contents, run_network
from linear_verifier import ExactLinearSolver

KERNELS = np.random.RandomState(0).dirichlet(np.ones(9), 5).reshape(5, 3, 3)
PIXELS = np.random.RandomState(1).randint(40, 200, (7, 8)).astype(np.uint8)
PIXELS[3, 4] = 250


@pytest.fixture
def write_network(write_linear_network):
    """Return a function that writes a linear network on PIXELS, and returns the keyword arguments of `compile`."""
    Image.fromarray(PIXELS).save("spot.png")

    def write_source(weights, bias):
        network = write_linear_network("net.onnx", [1, 1, *PIXELS.shape], weights, bias)
        return {"source": network, "images": "spot.png", "normalise": "none", "out": "out"}

    return write_source


def write_threshold_network(write_network, threshold):
    """Write a network that predicts class 1 when the brightest pixel falls below the 8-bit value `threshold`."""
    return write_network(np.outer([0, -1, 0, 0, 0], PIXELS == 250), [0, threshold / 255, -1, -1, -1])


def edit_manifest(directory, edit):
    path = Path(directory, "manifest.json")
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("blur", "max_amount", "side", "padding", "mode"),
    [
        ("motion:length=3,angle=20-130", 3, 5, "edge", "nearest"),
        ("gaussian:sigma=0.9", 0.9, 7, "reflect", "mirror"),
        ("defocus:radius=1.8", 1.8, 5, "zero", "constant"),
    ],
)
def test_each_real_blur_is_an_input_of_one_instance(write_network, blur, max_amount, side, padding, mode):
    source = write_network(np.eye(PIXELS.size), np.zeros(PIXELS.size))  # its logits are the image
    benchmark = dualvnn.compile(**source, blur=blur, tiles=3, noise=0, padding=padding)
    assert [instance.tile.number for instance in benchmark.instances] == [1, 2, 3] and dualvnn.check("out").passed
    for amount, angle in np.random.RandomState(2).uniform((0, 20), (max_amount, 130), (5, 2)):
        kernel = make_blur_kernel(blur.partition(":")[0], amount, angle, side)
        expected = scipy.ndimage.convolve(PIXELS / 255, kernel, mode=mode).ravel()
        (instance,) = (
            instance
            for instance in benchmark.instances
            for r in instance.tile.ranges
            if r.amounts[0] <= amount <= r.amounts[1] and (not r.angles or r.angles[0] <= angle <= r.angles[1])
        )
        onnx, (lower, upper) = Path("out", instance.onnx.path), read_box(Path("out", instance.vnnlib.path))
        origin, *images = (run_network(onnx, point) for point in np.eye(len(lower) + 1, len(lower), -1))
        point = np.linalg.lstsq(np.transpose(images - origin), expected - origin)[0].clip(lower, upper)
        assert run_network(onnx, point) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("blur", ["motion:length=6", "gaussian:sigma=1.2", "defocus:radius=3"])
def test_reference_kernels_match_quadrature(blur):
    kind, max_amount = blur.partition(":")[0], float(blur.partition("=")[2])
    tile_range = TileRange(blur=blur, amounts=(0, max_amount), angles=(0, 180) if kind == "motion" else None)
    reference = parse_reference_blur(tile_range, None)
    random_parameters = np.random.RandomState(3).uniform(0, (max_amount, 180), (4, 2))
    for amount, angle in [(0, 0), (1, 90), (max_amount, 45), *random_parameters]:
        actual, expected = stack_centered(
            [reference.compute_kernel(amount, angle), make_blur_kernel(kind, amount, angle, 9)]
        )
        assert actual == pytest.approx(expected, abs=1e-12)


def test_recipe_reads_kernel_file_beside_it_and_gives_same_bytes_anywhere(small_benchmark, tmp_path, run_cli):
    for name in ("first", "second"):
        Path(name).mkdir()
        np.save(f"{name}/shake.npy", KERNELS)
        Path(name, "recipe.toml").write_text(
            'source = "../net.onnx"\nimages = "../source_images"\nnormalise = "none"\ntiles = 2\n'
            '[[grid]]\nblur = ["motion:length=2+shake.npy", "defocus:radius=1"]\nnoise = [0, "1/255"]\n'
            '[[grid]]\nkernel = "none"\n'
        )
        status, stdout, _ = run_cli("compile", f"{name}/recipe.toml", "--out", f"{name}/out")
        assert status == 0 and "27 instances" in stdout and "may be no real blur" in stdout
        Path(name, "shake.npy").unlink()
    assert read_directory_contents(tmp_path / "first/out") == read_directory_contents(tmp_path / "second/out")
    assert dualvnn.check("first/out").passed


def test_bytes_do_not_depend_on_blas_thread_count(write_linear_network, tmp_path):
    rng = np.random.RandomState(4)
    network = write_linear_network("net.onnx", [1, 3, 32, 32], rng.normal(size=(2, 3072)), [0, 0])
    Image.fromarray(rng.randint(0, 256, (32, 32, 3)).astype(np.uint8)).save("p.png")
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            dualvnn.compile(network, f"out{thread_count}", images="p.png", normalise="none", blur="motion:length=8")
    assert read_directory_contents(tmp_path / "out1") == read_directory_contents(tmp_path / "out2")


def test_identity_and_duplicate_kernels_keep_their_tiles(small_benchmark):
    np.save("stack.npy", [np.diag([0, 1, 0]), KERNELS[0], KERNELS[1], KERNELS[0]])
    benchmark = small_benchmark.compile_benchmark(blur="stack.npy", tiles=4, noise=0, count=1)
    assert len({instance.name for instance in benchmark.instances}) == 4 and dualvnn.check(benchmark.directory).passed


def test_blur_combines_with_degradations_and_replaces_built_in_grids():
    benchmark = dualvnn.compile("demo", "out", blur="motion:length=2", also="contrast:0.1", clip=True, count=1)
    (instance,) = benchmark.instances
    assert (instance.scale, instance.variables.degradations) == (1, 1) and dualvnn.check("out").passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blur": "motion:length=2", "kernel": "box"}, "takes no --kernel"),
        ({"blur": "motion:length=2", "strength": 0}, "takes no --strength"),
        ({"blur": "motion:length=2", "radius": 0}, "takes no --radius"),
        ({"blur": "motion:length=2", "keep_brightness": True}, "takes no --keep-brightness"),
        ({"tiles": 2}, "--tiles splits a --blur"),
        ({"blur": "motion:length=2", "tiles": 0}, "cannot use --tiles 0"),
        ({"blur": "motion:length=2", "tiles": 10**6}, "past the limit"),
        ({"blur": "motion:length=-1"}, "negative length"),
        ({"blur": "motion:length=12"}, "larger than the"),
        ({"blur": "motion:length=0", "noise": 0}, "nothing is left to perturb"),
    ],
)
def test_invalid_options_are_rejected(small_benchmark, options, message):
    with pytest.raises(InputError, match=message):
        small_benchmark.compile_benchmark(**options)
    assert not small_benchmark.output_directory.exists()


def test_oversized_manifest_is_rejected(small_benchmark, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_BASIS_ENTRIES", 100)
    with pytest.raises(InputError, match="limit of 100 entries"):
        small_benchmark.compile_benchmark(blur="motion:length=4")


def test_compile_without_blur_does_not_import_scipy():
    code = "import dualvnn, sys; dualvnn.compile('demo', 'out', count=1); sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_check_rejects_box_of_mirrored_blur(small_benchmark, monkeypatch):
    integrate_paths = motion._integrate_paths
    monkeypatch.setattr(motion, "_integrate_paths", lambda *arguments: integrate_paths(*arguments)[:, ::-1])
    benchmark = small_benchmark.compile_benchmark(blur="motion:length=3,angle=10-100", count=1)
    (problem,) = dualvnn.check(benchmark.directory).problems
    assert "does not contain the blur with length" in problem


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"angles": [0, 90.5]}, "does not contain the blur with length"),
        ({"angles": [0, 89.5]}, "no tile of its set contains motion:length=2 at length 0, angle 89.75"),
        ({"amounts": [0, 1.9]}, "no tile of its set contains motion:length=2 at length 1.95"),
        ({"amounts": [0, 1e9]}, "outside motion:length=2"),
        ({"blur": "motion:length=2,angle=0-90"}, "the tiles of its set are of"),
        ({"blur": "zoom:factor=2"}, "unknown blur"),
    ],
)
def test_check_rejects_incorrect_range(small_benchmark, fields, message):
    directory = small_benchmark.compile_benchmark(blur="motion:length=2", tiles=2, count=1).directory
    edit_manifest(directory, lambda manifest: manifest["instances"][0]["tile"]["ranges"][0].update(fields))
    assert any(message in problem for problem in dualvnn.check(directory).problems)


def test_submission_regenerates_tiles_from_stored_boxes_and_kernels(small_benchmark, tmp_path, monkeypatch):
    np.save("shake.npy", KERNELS)
    pool = small_benchmark.compile_benchmark(blur=["shake.npy", "motion:length=2"], tiles=2)
    Path("shake.npy").unlink()
    dualvnn.package(pool.directory, "repo", count=11, sample_size=2)
    monkeypatch.delattr(np.linalg, "svd")
    generate_benchmarks(tmp_path / "repo", 1, 11)
    actual, expected = (
        {(i.onnx.sha256, i.vnnlib.sha256, i.tile) for i in manifest.instances}
        for manifest in (read_manifest(tmp_path / "repo"), pool.manifest)
    )
    assert len(actual) == 11 and actual < expected
    for directory in ("repo", "repo/2.0"):
        result = dualvnn.check(directory)
        assert result.passed and "Only some tiles are present for 1 pair" in result.summary()


def test_calibrate_rejects_blur(small_benchmark, fake_verifier, run_cli):
    verifier = fake_verifier("tool", "unsat")
    status, _, stderr = run_cli(
        "calibrate", *small_benchmark.arguments, "--verifier", verifier, "--blur", "motion:length=2"
    )
    assert status == 2 and "dualvnn certify" in stderr and not list(Path().glob("out*"))


@pytest.mark.parametrize("is_real", [True, False])
def test_run_and_report_distinguish_witnesses_from_real_blurs(write_network, monkeypatch, is_real):
    kernels = [make_blur_kernel("motion", 4, angle, 5) for angle in range(0, 180, 3)]
    darkest = min(scipy.ndimage.convolve(PIXELS / 1, kernel)[3, 4] for kernel in kernels)
    dualvnn.compile(
        **write_threshold_network(write_network, darkest + (20 if is_real else -2)), blur="motion:length=4", noise=0
    )
    monkeypatch.setattr("dualvnn.verification.jobs.solve", ExactLinearSolver())
    Path("tool").mkdir()
    Path("tool/run_instance.sh").touch()
    result = dualvnn.run("out", "vnncomp=tool")
    report = dualvnn.report("out", lpips=False, export="hard")
    note = f"may be no real blur. For {is_real:d} of 1, a real blur"
    assert all(note in text for text in (result.summary(), report.summary(), report.page.read_text()))
    assert "1 of them are from a tile's box" in report.summary()
    (row,) = report.rows
    assert (row.outcome, row.tile, bool(row.real_blur)) == ("sat", "length 0 to 4, angle 0 to 180", is_real)
    if is_real:
        length, angle = (float(part.split()[1]) for part in row.real_blur.split(", "))
        assert scipy.ndimage.convolve(PIXELS / 1, make_blur_kernel("motion", length, angle, 5))[3, 4] < darkest + 20


def test_falsifier_tries_real_blurs_first(write_network, fake_verifier):
    dualvnn.compile(**write_threshold_network(write_network, 200), blur="gaussian:sigma=1")
    (validated,) = dualvnn.run("out", fake_verifier("tool", "unsat"), falsify_first=True).findings["falsifier"]
    assert (validated.result.method, validated.result.replay.real_blur) == ("named kernel", "sigma 1")


def test_verify_with_blur_gives_certify_command(write_network, run_cli):
    write_threshold_network(write_network, 200)
    Path("spot.png").rename("it's a spot.png")
    flags = ["--mean", "0.5", "--std", "0.25", "--blur", "motion:length=2", "--noise", "2/255", "--padding", "zero"]
    status, _, stderr = run_cli("verify", "net.onnx", "it's a spot.png", *flags)
    command = shlex.split(stderr.partition("Run: ")[2])
    assert status == 2 and command[:3] == ["dualvnn", "certify", "net.onnx"]
    assert dict(zip(command[3::2], command[4::2], strict=True)) == {
        "--images": "it's a spot.png",
        "--out": "generated/certification",
    } | dict(zip(flags[::2], flags[1::2], strict=True))
    assert run_cli(*command[1:], "--budget", "0", "--no-attack")[0] == 0
    assert ",motion:length=2," in Path("generated/certification/certification.csv").read_text()


@pytest.mark.parametrize(
    ("kernel", "blur"),
    [
        ("motion:0-45", "motion:length=5,angle=0-45"),
        ("motion:0-180+box", "motion:length=5+defocus:radius=2"),
        ("gaussian:9", "gaussian:sigma=1"),
        ("sharpen", "motion:length=4"),
    ],
)
def test_verify_says_when_counterexample_is_no_named_blur(write_network, fake_verifier, kernel, blur):
    write_network([np.zeros(PIXELS.size), -np.ones(PIXELS.size)], [0, 0.9 * PIXELS.sum() / 255])  # fails when dimmed
    verifier = fake_verifier("tool", "unsat")
    result = dualvnn.verify("net.onnx", "spot.png", normalise="none", kernel=kernel, verifier=verifier)
    first, second, third = result.summary().splitlines()[:3]
    assert first == "SAT" and "not one of the named blurs" in second
    assert second.endswith(f"sums to {result.counterexample.kernel.sum():.3g}.")
    command = shlex.split(third.partition("run: ")[2])
    assert command[command.index("--blur") + 1] == blur


def test_verify_adds_no_warning_to_named_blur(write_network, fake_verifier):
    write_threshold_network(write_network, 200)
    result = dualvnn.verify("net.onnx", "spot.png", normalise="none", verifier=fake_verifier("tool", "unsat"))
    assert result.counterexample.kind == "named-blur" and "certify" not in result.summary()
