"""Rendered specs, parsed by dualvnn's parser, the official parser and Marabou."""

import re
import subprocess

import numpy as np
import pytest
import vnnlib
from hypothesis import given, settings
from hypothesis import strategies as st

import dualvnn
from dualvnn.validation.rules import find_portability_error
from dualvnn.verifiers import locate
from dualvnn.vnnlib.robustness import parse_spec
from dualvnn.vnnlib.sections import split_sections
from dualvnn.vnnlib.writer import estimate_spec_bytes, render_spec
from independent_reference import read_box, read_instance_paths, read_label, run_network
from networks import build_dense_network

BOUND_VALUES = st.floats(-1e30, 1e30) | st.floats(-1, 1, width=32) | st.sampled_from([0.0, -0.0, 1e-50, 0.1, 1 / 255])


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    pairs=st.lists(st.tuples(BOUND_VALUES, BOUND_VALUES).map(sorted), min_size=1, max_size=12),
    version=st.sampled_from(["1.0", "2.0"]),
    class_count=st.integers(2, 12),
    label_seed=st.integers(0, 11),
)
def test_round_trip_returns_the_tightest_enclosing_float32_box(pairs, version, class_count, label_seed):
    bounds, label = np.transpose(pairs), label_seed % class_count
    text = render_spec(version, bounds, label, (1, len(pairs)), (1, class_count))
    spec = parse_spec(text, "written")
    assert (spec.version, spec.output_count, spec.label) == (version, class_count, label)
    assert find_portability_error(split_sections(text), version) is None and "-0.0)" not in text
    assert all(re.fullmatch(r"-?\d+\.\d+", number) for number in re.findall(r"= X\S+ (.*)\)\)", text))
    for actual, expected, inward_sign in ((spec.lower, bounds[0], 1), (spec.upper, bounds[1], -1)):
        assert (np.float32(actual) == actual).all() and (inward_sign * actual <= inward_sign * expected).all()
        assert (
            inward_sign * np.nextafter(np.float32(actual), np.float32(inward_sign * np.inf)) > inward_sign * expected
        ).all()


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_size_estimate_exceeds_actual_size_by_at_most_25_percent(version):
    bounds = np.outer([-1, 1], np.random.RandomState(0).uniform(0.01, 0.02, 3072))
    size = len(render_spec(version, bounds, 3, (1, 3072), (1, 10)))
    assert size <= estimate_spec_bytes(version, (1, 3072), (1, 10)) <= 1.25 * size


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("kernel", ["none", "motion:0-45"])
def test_official_parser_accepts_version_2_spec(small_benchmark, classes, kernel):
    build_dense_network(classes=classes).save_model(small_benchmark.network, classes)
    small_benchmark.compile_benchmark(kernel=kernel, vnnlib="2.0", count=1)
    ((_, spec),) = read_instance_paths(small_benchmark.output_directory)
    query = vnnlib.parse_query_file(str(spec))
    (network,) = query.networks
    assert list(network.inputs[0].shape) == ([1, 3, 6, 7] if kernel == "none" else [1, 11 + 126])
    assert list(network.outputs[0].shape) == [1, classes]
    assert len(query.assertions) == read_box(spec).size + 1
    assert dualvnn.check(small_benchmark.output_directory).problems == []


def run_marabou(network_path, spec):
    executable = locate("marabou").python.with_name("Marabou")
    process = subprocess.run([executable, network_path, spec], capture_output=True, text=True, timeout=120, check=False)
    verdicts = re.findall(r"^(?:un)?sat$", process.stdout, re.M)
    assert len(verdicts) == 1, process.stdout[-500:] + process.stderr[-500:]
    return verdicts[0], [float(value) for value in re.findall(r"^\s*x\d+ = (\S+)", process.stdout, re.M)]


@pytest.mark.parametrize(
    ("perturbation_type", "options"),
    [
        ("noise", {"kernel": "none", "noise": 1e-4}),
        ("restricted", {"kernel": "motion:0-45+box", "family": "restricted", "strength": 0.001, "noise": 0}),
        ("universal", {"kernel": "motion:0-45", "strength": 0.001, "noise": 0}),
        ("dual", {"kernel": "motion:0-45", "strength": 0.001, "noise": 1e-4, "coverage": 0.1}),
    ],
)
def test_marabou_returns_unsat_for_small_perturbation_of_each_type(tmp_path, perturbation_type, options):
    (instance,) = dualvnn.compile("demo", tmp_path / "out", count=1, **options).instances
    assert instance.perturbation.type == perturbation_type
    assert run_marabou(*read_instance_paths(tmp_path / "out")[0])[0] == "unsat"


def test_marabou_returns_valid_counterexample_for_large_perturbation(tmp_path):
    negative_kernel = np.zeros((3, 3))
    negative_kernel[0, 1] = -1
    np.save(tmp_path / "negative.npy", negative_kernel)
    dualvnn.compile("demo", tmp_path / "out", count=1, kernel=tmp_path / "negative.npy", radius=0.001, noise=0)
    ((network_path, spec),) = read_instance_paths(tmp_path / "out")
    verdict, witness = run_marabou(network_path, spec)
    (lower, upper), scores, label = read_box(spec), run_network(network_path, witness), read_label(spec, 10)
    assert verdict == "sat" and (lower - 1e-4 <= witness).all() and (witness <= upper + 1e-4).all()
    assert np.delete(scores, label).max() >= scores[label] - 1e-4


@pytest.mark.parametrize("encoding", ["dense", "split", "fused"])
def test_marabou_accepts_every_encoding_of_a_two_class_network(small_benchmark, encoding):
    build_dense_network(classes=2).save_model(small_benchmark.network, 2)
    small_benchmark.compile_benchmark(count=1, strength=1e-4, noise=1e-5, encoding=encoding)
    assert run_marabou(*read_instance_paths(small_benchmark.output_directory)[0])[0] == "unsat"
