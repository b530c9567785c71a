"""Tests of recipes, and of the Python API that accepts the same options."""

import numpy as np
import pytest

import dualvnn
from dualvnn import Grid, InputError, Options
from independent_reference import ASYMMETRIC_KERNEL, read_directory_contents

RECIPE_HEADER = 'source = "../net.onnx"\nimages = "../source_images"\nnormalise = "none"\ncount = 1\n'


@pytest.fixture
def recipe_compiler(small_benchmark, tmp_path):
    path = tmp_path / "c++ recipes" / "r.toml"
    path.parent.mkdir()

    def compile_recipe(text, **options):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return dualvnn.compile(path, small_benchmark.output_directory, **options)

    compile_recipe.directory = path.parent
    return compile_recipe


def list_perturbation_parameters(benchmark):
    return [(p.kernel, p.kernel_size, p.strength, p.noise) for p in (i.perturbation for i in benchmark.instances)]


def test_recipe_paths_are_relative_to_recipe_directory(recipe_compiler, small_benchmark, tmp_path, monkeypatch):
    np.save(recipe_compiler.directory / "k.npy", ASYMMETRIC_KERNEL)
    monkeypatch.chdir(small_benchmark.images)
    np.save("k.npy", ASYMMETRIC_KERNEL[::-1])
    recipe_compiler(RECIPE_HEADER + '[[grid]]\nkernel = "box+k.npy"')
    direct = small_benchmark.compile_benchmark(
        tmp_path / "direct", count=1, kernel=f"box+{recipe_compiler.directory}/k.npy"
    )
    assert read_directory_contents(small_benchmark.output_directory) == read_directory_contents(direct.directory)


def test_top_level_options_are_grid_defaults(recipe_compiler):
    text = """strength = 0.5
        noise = "1/4"
        [[grid]]
        kernel = "box"
        kernel-size = [3, 5]
        [[grid]]
        kernel = ["box", "sharpen"]
        kernel_size = 3
        [[grid]]
        lower = [[0, -0.5, 0]]
        upper = [["1/2", 0, 0]]
        strength = 1
        noise = 0
    """
    assert list_perturbation_parameters(recipe_compiler(RECIPE_HEADER + text)) == [
        ("box", 3, 0.5, 0.25),
        ("box", 5, 0.5, 0.25),
        ("sharpen", 3, 0.5, 0.25),
        (None, None, 1, 0),
    ]


def test_options_override_recipe(recipe_compiler):
    text = RECIPE_HEADER + '[[grid]]\nkernel = "box"\nnoise = 0'
    assert list_perturbation_parameters(recipe_compiler(text, count=2)) == [("box", 5, 1, 0)] * 2
    (network,) = recipe_compiler(text, mean=0.5, std=0.25).manifest.networks.values()
    assert (network.format.mean, network.format.std) == ((0.5,), (0.25,))
    assert list_perturbation_parameters(recipe_compiler(text, noise=0.5)) == [("box", 5, 1, 0.5)]


def test_strength_override_preserves_recipe_kernel_box(recipe_compiler):
    benchmark = recipe_compiler(
        RECIPE_HEADER + "lower = [[0, -0.4, 0]]\nupper = [[0.2, 0, 0]]\nnoise = 0.1", strength=0.5
    )
    assert list_perturbation_parameters(benchmark) == [(None, None, 0.5, 0.1)]
    (box,) = benchmark.manifest.kernel_boxes.values()
    assert [(variable.lower, variable.upper) for variable in box.variables] == [(0, 0.1), (-0.2, 0)]


def test_built_in_recipe_compiles_all_four_perturbation_types(recipe_compiler, tmp_path):
    instances = dualvnn.compile("demo", tmp_path / "demo", count=1).instances
    assert {instance.perturbation.type for instance in instances} == {"noise", "restricted", "universal", "dual"}
    assert dualvnn.check(tmp_path / "demo").problems == []
    assert recipe_compiler('source = "demo"\ncount = 1').instances == instances
    assert list_perturbation_parameters(recipe_compiler('source = "demo"\ncount = 1\nkernel = "box"')) == [
        ("box", 5, 1, 1 / 255)
    ]


def test_recipe_accepts_bom_crlf_and_backslash_paths(recipe_compiler):
    text = RECIPE_HEADER.replace('"../source_images"', r"'..\source_images'") + 'kernel = "Box"\nvnnlib = 2.0\n'
    benchmark = recipe_compiler(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (
        list_perturbation_parameters(benchmark) == [("box", 5, 1, 1 / 255)]
        and benchmark.manifest.vnnlib_version == "2.0"
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (RECIPE_HEADER + "strenght = 1", "no option 'strenght'. Did you mean 'strength'?"),
        (RECIPE_HEADER + "[[grid]]\nkernel_sise = 3", "Did you mean 'kernel-size'?"),
        (RECIPE_HEADER + "[[grids]]\nnoise = 0", "Did you mean 'grid'?"),
        (RECIPE_HEADER + "[[grid]]\nseed = 1", "Move it above the first [[grid]]"),
        (RECIPE_HEADER + '[[grid]]\npadding = "reflekt"', "Did you mean 'reflect'?"),
        (RECIPE_HEADER + 'family = ["universal", "restriced"]', "Did you mean 'restricted'?"),
        (RECIPE_HEADER + 'kernel = "gausian:1"', "Did you mean 'gaussian'?"),
        ('source = "oval2"', "Did you mean 'oval21'?"),
        (RECIPE_HEADER + "kernel-size = 3\nkernel_size = 5", "both with - and with _"),
        (RECIPE_HEADER + "noise = 1/255", "not valid TOML"),
        (RECIPE_HEADER + "noise = nan", "finite number"),
        (RECIPE_HEADER + "noise = true", "finite number"),
        (RECIPE_HEADER + "noise = []", "at least one value"),
        (RECIPE_HEADER + "noise = 1979-05-27", "finite number"),
        (RECIPE_HEADER + "kernel = 5", "cannot use kernel = 5"),
        (RECIPE_HEADER + "grid = 5", "cannot use grid = 5"),
        (RECIPE_HEADER + "lower = [[0.2]]\nupper = [[0.1]]", "lower is above upper in row 1, column 1"),
        (RECIPE_HEADER + "lower = [[0.1]]", "lower and upper go together"),
        (RECIPE_HEADER + "lower = [[0, 0]]\nupper = [[1, 1]]", "odd height and width"),
        (RECIPE_HEADER + "lower = [[0], [0, 0, 0], [0]]\nupper = [[1]]", "rows of equal length"),
        (RECIPE_HEADER + 'lower = [[0]]\nupper = [[1]]\nkernel = "box"', "give the whole box"),
        (RECIPE_HEADER + f"strength = {list(range(101))}\nnoise = {[0] * 100}", "past the limit of 10,000"),
        ("count = 1", "names no source"),
        ('source = ""', "it is empty"),
        (RECIPE_HEADER.replace("../source_images", ""), "it is empty"),
        ("source = 5", "cannot use source = 5"),
        ('source = "r.toml"', "cannot compile"),
        ('source = "a\\u0000b"', "is no file"),
        ("", "is empty"),
        (RECIPE_HEADER[:15], "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (b"\x89PNG\r\n", "not UTF-8"),
    ],
    ids=lambda value: repr(value).removeprefix(repr(RECIPE_HEADER)[:-1])[:30],
)
def test_invalid_recipe_raises_specific_input_error(recipe_compiler, small_benchmark, text, expected_message):
    with pytest.raises(InputError) as error:
        recipe_compiler(text)
    assert expected_message in str(error.value) and not small_benchmark.output_directory.exists()


def test_compile_accepts_options_object_or_keywords(small_benchmark, tmp_path):
    options = Options(
        images=small_benchmark.images, normalise="none", count=3, grid=[Grid(kernel=["box"], noise=[0, 0.5])]
    )
    benchmark = dualvnn.compile(str(small_benchmark.network), str(tmp_path / "typed"), options, count=1)
    assert isinstance(benchmark, dualvnn.Benchmark) and benchmark.directory == tmp_path / "typed"
    assert read_directory_contents(benchmark.directory) == read_directory_contents(
        small_benchmark.compile_benchmark(kernel="box", noise=[0, "1/2"], count=1).directory
    )
    result = dualvnn.check(str(benchmark.directory))
    assert isinstance(result, dualvnn.CheckResult) and (result.passed, result.instance_count) == (True, 2)
    with pytest.raises(InputError, match="Did you mean 'kernel'"):
        small_benchmark.compile_benchmark(kernal="box")


@pytest.mark.parametrize(
    ("create_options", "expected_message"),
    [
        (lambda: Options(kernel_size=4), "--kernel-size 4: a kernel needs a centre"),
        (lambda: Options(grid=[{"noise": -1}]), "--noise -1"),
        (lambda: Grid(kernal="box"), "Did you mean 'kernel'"),
        (lambda: Grid(count=3), "'count' applies to all grids. Give it to Options"),
    ],
)
def test_invalid_options_constructor_raises_input_error(create_options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_options()
