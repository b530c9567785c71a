"""Tests of classifiers from many exporters against the input formats recorded in the corpus's index."""

import csv
import gzip
import subprocess
import sys

import numpy as np
import onnx
import pytest

import dualvnn
from classifiers import FULL_BOX, GroundTruthFormat, assert_benchmark_correct, make_logits_function, parse_input_bounds

# Each benchmark, and whether its first layers are fully connected, so that noise can be fused into them.
ACCEPTED_NETWORKS = {
    "biasfield_cifar_base": False,
    "cifar100_resnet20": False,
    "cntk_mnist": False,
    "cora_mnist_set": True,
    "dnnv_convsmall": False,
    "eran_sigmoid_6x200": True,
    "keras_cnn_maxpool": False,
    "keras_sigmoid_rank3": True,
    "marabou_cifar10_small": False,
    "matlab_logsig_ir3": True,
    "traffic_30": False,
    "verivital_maxpool": False,
    "vit_pgd_2_3_16": False,
}
FLAT_INPUT_NETWORKS = {"cora_mnist_set", "matlab_logsig_ir3"}
UNFUSABLE_NETWORKS = {"traffic_30", "vit_pgd_2_3_16"}  # one is binarised, and the input of the other has two consumers


@pytest.fixture(scope="module")
def corpus_index(data_directory):
    with (data_directory / "corpus" / "index.csv").open() as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def read_decompressed(path):
    """Return the content of `path`, or the decompressed content of its .gz variant if that exists."""
    gz_path = path if path.suffix == ".gz" else path.with_name(f"{path.name}.gz")
    return gzip.decompress(gz_path.read_bytes()) if gz_path.exists() else path.read_bytes()


class CorpusBenchmark:
    """One corpus benchmark, with its ground-truth input format, source network and clean images."""

    def __init__(self, data_directory, row):
        self.directory = data_directory / "corpus" / row["name"]
        mean, std = (tuple(map(float, row[key].split())) for key in ("mean", "std"))
        shape = tuple(map(int, row["image_shape"].split("x")))
        self.input_format = GroundTruthFormat(shape, row["layout"], mean, std, float(row["pixel_max"]))
        self.options = {key: row[key] for key in ("image_shape", "layout", "pixel_max", "mean", "std")}
        rows = list(csv.reader((self.directory / "instances.csv").read_text().splitlines()))
        self.compute_logits = make_logits_function(
            onnx.load_model_from_string(read_decompressed(self.directory / rows[0][0]))
        )
        self.images = [self._recover_image(read_decompressed(self.directory / spec).decode()) for _, spec, _ in rows]
        labels = [int(self.compute_logits(self.input_format.to_input_tensor(image)).argmax()) for image in self.images]
        assert labels == list(map(int, row["labels"].split()))

    def _recover_image(self, text):
        """Return the 8-bit image, scaled to [0, 1], whose clipped L-infinity box the spec `text` states."""
        lower, upper = (self.input_format.to_image(side) for side in parse_input_bounds(text))
        epsilon = (upper - lower).max() / 2
        center = np.where(abs(lower) < 1e-4, upper - epsilon, lower + epsilon)
        pixel_values = 255 * center.clip(lower, upper)
        assert abs(pixel_values - np.round(pixel_values)).max() < 0.05
        return np.round(pixel_values) / 255


def test_accepted_networks_match_corpus_index(corpus_index):
    assert {name for name, row in corpus_index.items() if row["expect"] == "accept"} == ACCEPTED_NETWORKS.keys()


@pytest.mark.parametrize("name", ACCEPTED_NETWORKS)
def test_explicit_input_format_compiles_correctly_in_every_encoding(data_directory, corpus_index, tmp_path, name):
    entry = CorpusBenchmark(data_directory, corpus_index[name])
    for encoding in ("dense", "split", "fused"):
        options = FULL_BOX | entry.options | {"encoding": encoding}
        if encoding == "fused" and not ACCEPTED_NETWORKS[name]:
            with pytest.raises(dualvnn.InputError, match="fused encoding does not apply"):
                dualvnn.compile(entry.directory, tmp_path, **options)
            continue
        # Dense graphs are large, so only one image is compiled.
        benchmark = dualvnn.compile(entry.directory, tmp_path, count=1 if encoding == "dense" else None, **options)
        assert {instance.encoding for instance in benchmark.instances} == {encoding}
        if encoding == "dense":
            names = [line.split(",")[1] for line in (entry.directory / "instances.csv").read_text().splitlines()]
            (selected_name,) = (image.name for image in benchmark.manifest.images.values())
            images = [
                image for image, spec in zip(entry.images, names, strict=True) if f"/{selected_name}.vnnlib" in spec
            ]
        else:
            images = entry.images
        assert_benchmark_correct(tmp_path, entry.compute_logits, entry.input_format, images)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, is_fully_connected in ACCEPTED_NETWORKS.items()
        if not is_fully_connected and name not in UNFUSABLE_NETWORKS
    ],
)
def test_noise_free_kernel_is_fused_into_convolutions(data_directory, corpus_index, tmp_path, name):
    entry = CorpusBenchmark(data_directory, corpus_index[name])
    benchmark = dualvnn.compile(
        entry.directory, tmp_path, **FULL_BOX | entry.options | {"noise": 0, "encoding": "fused"}
    )
    assert {instance.encoding for instance in benchmark.instances} == {"fused"}
    assert_benchmark_correct(tmp_path, entry.compute_logits, entry.input_format, entry.images, noise=False)


@pytest.mark.parametrize("name", ACCEPTED_NETWORKS)
def test_input_format_is_inferred_or_error_names_required_option(data_directory, corpus_index, tmp_path, name):
    entry = CorpusBenchmark(data_directory, corpus_index[name])
    if name in FLAT_INPUT_NETWORKS:
        with pytest.raises(dualvnn.InputError, match="--image-shape 1x28x28 --layout"):
            dualvnn.compile(entry.directory, tmp_path, **FULL_BOX)
    layout = {key: entry.options[key] for key in ("image_shape", "layout") if name in FLAT_INPUT_NETWORKS}
    dualvnn.compile(entry.directory, tmp_path, **FULL_BOX | layout)
    assert_benchmark_correct(tmp_path, entry.compute_logits, entry.input_format, entry.images)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("refuse_acasxu", "only grey and colour image classifiers"), ("refuse_two_inputs", "2 inputs")],
)
def test_unsupported_network_exits_with_single_error_message(data_directory, tmp_path, name, expected_message):
    command = [sys.executable, "-m", "dualvnn", "compile", data_directory / "corpus" / name, "--out", tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.startswith("error: ")
    assert process.stderr.count("error: ") == 1
    assert expected_message in process.stderr
    assert not (tmp_path / "out").exists()
