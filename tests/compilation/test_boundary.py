"""Tests of the built-in tables of falsification scales, and of the placement of instances from them."""

import csv
import statistics

import numpy as np
import pytest

import dualvnn
from dualvnn.compilation.boundary import sample_boundary_scale
from dualvnn.frontend.pins import DATA_DIRECTORY
from dualvnn.frontend.recipes import read_recipe
from dualvnn.perturbations.configs import Perturbation
from dualvnn.vnnlib.robustness import read_spec

IMAGE_COUNTS = {"demo": 978, "mnist_fc": 45, "oval21": 30, "sri_resnet_a": 72, "cifar100": 200, "tinyimagenet": 199}


def read_table(name):
    with (DATA_DIRECTORY / "scales" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def list_fractions(benchmark):
    return [instance.scale / instance.falsification_scale for instance in benchmark.instances]


@pytest.mark.parametrize("name", IMAGE_COUNTS)
def test_table_lists_every_image_with_balanced_dual_sets(name):
    rows = read_table(name)
    assert len({row["key"] for row in rows}) == len(rows) == IMAGE_COUNTS[name]
    noise, _, universal, dual = read_recipe(DATA_DIRECTORY / "recipes" / f"{name}.toml")["grid"]
    # Each part of the dual set at its boundary, as a fraction of the amount that falsifies the image alone.
    noise_fractions = [dual.noise[0] * float(r["dual"]) / (noise.noise[0] * float(r["noise"])) for r in rows]
    kernel_fractions = [
        dual.strength[0] * float(r["dual"]) / (universal.strength[0] * float(r["universal"])) for r in rows
    ]
    assert np.percentile(noise_fractions, 10) > 0.15 and np.percentile(kernel_fractions, 10) > 0.15


@pytest.mark.parametrize("name", list(IMAGE_COUNTS)[1:])
def test_table_matches_real_benchmark(data_directory, tmp_path, name):
    options = dualvnn.Options(source=data_directory / "paper" / name, count=2, seed=11)
    benchmark = dualvnn.compile(name, tmp_path / "out", options)
    assert len(benchmark.instances) == 8 and all(0 < fraction < 1.1 for fraction in list_fractions(benchmark))


@pytest.mark.parametrize("seed", range(10))
def test_twenty_images_fill_every_stratum(seed):
    sets = [Perturbation(type="noise", noise=0.1), Perturbation(type="dual", noise=0.1, strength=1)]
    sets += [Perturbation(type="restricted", strength=1), Perturbation(type="universal", strength=1)]
    fractions = np.array([sample_boundary_scale(1, one_set, seed, rank) for one_set in sets for rank in range(20)])
    assert (fractions > 1).mean() >= 0.15 and (fractions < 0.7).mean() >= 0.45 and fractions.max() <= 1.05


def test_specs_names_and_summary_give_the_scaled_noise(tmp_path):
    benchmark = dualvnn.compile("demo", tmp_path / "out", count=3)
    radii = []
    for instance in (instance for instance in benchmark.instances if instance.perturbation.type == "dual"):
        radii.append(float(read_spec(benchmark.directory / instance.vnnlib.path).upper[-1]))
        assert f"_n{radii[-1]:.3g}_" in instance.name
    minimum, maximum, median = (f"{255 * summarise(radii):.3g}/255" for summarise in (min, max, statistics.median))
    assert f"noise up to {minimum} to {maximum} (median {median})" in benchmark.summary()
    assert dualvnn.check(benchmark.directory).problems == []


def test_seed_selects_images_and_count_keeps_earlier_instances(tmp_path):
    small, large = (dualvnn.compile("demo", tmp_path / str(count), count=count) for count in (2, 4))
    assert set(small.instances) < set(large.instances)
    assert dualvnn.compile("demo", tmp_path / "other", count=2, seed=1).manifest.images != small.manifest.images


def test_falsifier_breaks_the_instances_above_the_boundary_and_no_provable_one(tmp_path, fake_verifier):
    pytest.importorskip("onnx2pytorch")
    benchmark = dualvnn.compile("demo", tmp_path / "out", count=4)
    result = dualvnn.run(benchmark.directory, fake_verifier("tool", "timeout"), falsify_first=True)
    outcomes = list(
        zip(list_fractions(benchmark), (item.outcome for item in result.findings["falsifier"]), strict=True)
    )
    assert {outcome for fraction, outcome in outcomes if fraction > 1.02} == {"sat"}
    assert {outcome for fraction, outcome in outcomes if fraction < 0.8} == {"unknown"}


@pytest.mark.parametrize(("options", "warns"), [({"noise": 0}, False), ({"clip": True}, True), ({"raw": True}, True)])
def test_table_does_not_apply_to_other_sets(tmp_path, caplog, options, warns):
    benchmark = dualvnn.compile("demo", tmp_path / "out", count=1, **options)
    assert {(instance.scale, instance.falsification_scale) for instance in benchmark.instances} == {(1, None)}
    assert ("does not cover 1 image" in caplog.text) == warns


def test_timeouts_shrink_to_the_competition_limit_unless_explicit(tmp_path, monkeypatch):
    monkeypatch.setattr("dualvnn.compilation.pipeline.COMPETITION_TIME_LIMIT_SECONDS", 100)
    assert {i.timeout for i in dualvnn.compile("demo", tmp_path / "out", count=2).instances} == {12}
    assert {i.timeout for i in dualvnn.compile("demo", tmp_path / "out", count=2, timeout=60).instances} == {60}


@pytest.mark.parametrize("row", ["net,image,key,0", "net,image,key,wide", "net,image,key,nan", "net,image"])
def test_malformed_table_raises_input_error(tmp_path, row):
    (tmp_path / "scales.csv").write_text(f"network,image,key,dual\n{row}\n")
    (tmp_path / "recipe.toml").write_text('source = "demo"\ncount = 1\nnoise = 0.1\nscales = "scales.csv"')
    with pytest.raises(dualvnn.InputError, match=r"scales\.csv, line 2"):
        dualvnn.compile(tmp_path / "recipe.toml", tmp_path / "out")


def test_recipe_keeps_its_timeout_and_may_override_provable_fractions(tmp_path, monkeypatch):
    monkeypatch.setattr("dualvnn.compilation.pipeline.COMPETITION_TIME_LIMIT_SECONDS", 100)
    (tmp_path / "recipe.toml").write_text('source = "demo"\ncount = 3\ntimeout = 600\nprovable = { noise = 0.01 }')
    benchmark = dualvnn.compile(tmp_path / "recipe.toml", tmp_path / "out")
    assert {instance.timeout for instance in benchmark.instances} == {600} and min(list_fractions(benchmark)) <= 0.01
