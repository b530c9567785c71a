"""Manifests of earlier releases stay readable, and invalid manifests are reported."""

import json
import shutil
from pathlib import Path

import pytest

import dualvnn
from dualvnn.benchmark.manifest import read_manifest
from independent_reference import read_directory_contents

FORMAT_1_BENCHMARK = Path(__file__).parents[1] / "data" / "benchmark_format_1"


def test_format_1_benchmark_is_read_checked_and_replaced(small_benchmark):
    manifest = read_manifest(FORMAT_1_BENCHMARK)
    assert [(i.perturbation.type, i.encoding) for i in manifest.instances] == [("noise", "plain"), ("dual", "fused")]
    assert dualvnn.check(FORMAT_1_BENCHMARK).problems == []
    shutil.copytree(FORMAT_1_BENCHMARK, small_benchmark.output_directory)
    small_benchmark.compile_benchmark()
    assert not read_directory_contents(small_benchmark.output_directory).keys() & manifest.get_file_hashes().keys()


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda _: b"", "is empty"),
        (lambda content: content[: len(content) // 2], "is damaged"),
        (lambda _: b"\x89PNG\r\n", "not UTF-8"),
        (lambda _: b"[1, 2]", "not written by dualvnn"),
        (lambda _: b"[" * 200_000, "is damaged"),
        (lambda content: content.replace(b'"format": 1', b'"format": 2'), "Upgrade dualvnn"),
    ],
)
def test_unreadable_manifest_fails_check_and_compile(small_benchmark, corrupt_content, message):
    shutil.copytree(FORMAT_1_BENCHMARK, small_benchmark.output_directory)
    (small_benchmark.output_directory / "manifest.json").write_bytes(
        corrupt_content((FORMAT_1_BENCHMARK / "manifest.json").read_bytes())
    )
    expected_contents = read_directory_contents(small_benchmark.output_directory)
    (problem,) = dualvnn.check(small_benchmark.output_directory).problems
    assert message in problem
    with pytest.raises(dualvnn.InputError, match=message):
        small_benchmark.compile_benchmark()
    assert read_directory_contents(small_benchmark.output_directory) == expected_contents


NETWORK, BOX, INSTANCE = ("networks", 0), ("kernel_boxes", 1), ("instances", 1)


@pytest.mark.parametrize(
    ("key_path", "value", "expected_problem"),
    [
        ((*NETWORK, "input_shape"), [1, -1, 4, 4], "does not match input_shape"),
        ((*NETWORK, "input_shape"), [], "does not match input_shape"),
        ((*NETWORK, "format", "shape"), [1, -4, -4], "does not match input_shape"),
        ((*NETWORK, "format", "mean"), [0, 0], "mean and std must have 1 value"),
        ((*NETWORK, "format", "mean"), [float("nan")], "pixel_max must be finite"),
        ((*NETWORK, "format", "std"), [], "mean and std must have 1 value"),
        ((*NETWORK, "format", "std"), [0], "mean and std must have 1 value"),
        ((*NETWORK, "format", "pixel_max"), None, "pixel_max must be finite"),
        ((*NETWORK, "format", "pixel_max"), float("nan"), "pixel_max must be finite"),
        ((*NETWORK, "format", "layout"), "whc", "the lower bound of input 1 is"),
        (("kernel_boxes", 0, "shape"), [0, 0], "must have odd dimensions"),
        ((*BOX, "shape"), [1, 1], "outside the kernel shape (1, 1)"),
        ((*BOX, "shape"), [4, 4], "must have odd dimensions"),
        ((*BOX, "variables", 0, "upper"), float("nan"), "upper: Input should be a finite"),
        ((*BOX, "variables"), [], "the spec has 19 inputs"),
        ((*INSTANCE, "perturbation", "coverage"), float("inf"), "coverage: Input should be a finite"),
        ((*INSTANCE, "perturbation", "coverage"), 1e308, "coverage: Input should be less than"),
        ((*INSTANCE, "perturbation", "noise"), float("nan"), "noise: Input should be a finite"),
        ((*INSTANCE, "perturbation", "padding"), "zero", "its scores differ"),
        ((*INSTANCE, "encoding"), "plain", "the lower bound of input 3 is"),
        ((*INSTANCE, "image"), "absent", "undefined key 'absent'"),
        ((*INSTANCE, "image_tensor"), "absent", "(absent) does not exist"),
        ((*INSTANCE, "label"), 99, "the manifest has 99"),
        ((*INSTANCE, "variables", "noise"), 0, "the spec has 19 inputs"),
        (("instances",), [], "the manifest's 0 instances"),
    ],
    ids=str,
)
def test_invalid_manifest_value_fails_check(tmp_path, key_path, value, expected_problem):
    shutil.copytree(FORMAT_1_BENCHMARK, tmp_path / "out")
    node = manifest = json.loads((FORMAT_1_BENCHMARK / "manifest.json").read_text())
    for key in key_path[:-1]:
        node = list(node.values())[key] if isinstance(node, dict) and isinstance(key, int) else node[key]
    node[key_path[-1]] = value
    (tmp_path / "out/manifest.json").write_text(json.dumps(manifest))
    assert expected_problem in "\n".join(dualvnn.check(tmp_path / "out").problems)
