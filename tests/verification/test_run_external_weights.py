"""Runs on an external benchmark whose network has external weight files."""

import gzip
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import dualvnn
from dualvnn.benchmark import hash_cache


def externalise_weights(benchmark, location="weights.bin"):
    (benchmark / location).parent.mkdir(exist_ok=True)
    options = {"location": location, "size_threshold": 0, "save_as_external_data": True}
    onnx.save(onnx.load(benchmark / "net.onnx"), benchmark / "net.onnx", **options)
    return benchmark / location


@pytest.mark.parametrize("storage", ["plain", "gzip", "symlink", "subdirectory"])
def test_verifier_receives_external_weights_and_unsat_is_checked(write_external_benchmark, fake_verifier, storage):
    benchmark, verifier = write_external_benchmark({"a": 0.9}), fake_verifier("tool", "unsat")
    weights = externalise_weights(benchmark, "data/w.bin" if storage == "subdirectory" else "w.bin")
    if storage == "gzip":
        for path in (weights, benchmark / "net.onnx"):
            Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
    if storage == "symlink":
        weights.symlink_to(weights.rename(benchmark / "blob"))
    code = "import onnx, sys; print(onnx.numpy_helper.to_array(onnx.load(sys.argv[1]).graph.initializer[0]).tolist())"
    with Path("tool/run_instance.sh").open("a") as script:
        script.write(f'"{sys.executable}" -c "{code}" "$3"\n')
    run = dualvnn.run(benchmark, verifier)
    (validated,) = run.findings["vnncomp-tool"]
    assert (run.directory / validated.result.log).read_text().splitlines()[-1] == "[[1.0, 0.0], [0.0, 1.0]]"
    assert validated.outcome == "unsound"


@pytest.mark.parametrize("cache_threshold", [1, 200])
def test_changed_weights_invalidate_stored_result(
    write_external_benchmark, fake_verifier, monkeypatch, tmp_path, cache_threshold
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hash_cache, "MIN_CACHED_INSTANCE_COUNT", cache_threshold)
    monkeypatch.setattr(hash_cache, "_MIN_FILE_AGE_NS", 0)
    benchmark, verifier = write_external_benchmark({"a": 0.9}), fake_verifier("tool", "unsat")
    weights = externalise_weights(benchmark)
    dualvnn.run(benchmark, verifier)
    assert dualvnn.run(benchmark, verifier).reused_count == 1
    weights.write_bytes(np.float32([9, 0, 0, 1, 0, 0]).tobytes())
    run = dualvnn.run(benchmark, verifier)
    assert run.reused_count == 0 and run.sound  # the witness for the old weights does not apply
    report = dualvnn.report(benchmark, lpips=False)
    assert ([row.outcome for row in report.rows], report.stale_count) == (["unsat"], 1)


def test_truncated_missing_and_escaping_weight_files_are_errors(write_external_benchmark, fake_verifier):
    benchmark, verifier = write_external_benchmark({"a": 0.1}), fake_verifier("tool", "unsat")
    weights = externalise_weights(benchmark)
    weights.write_bytes(b"1234")
    (validated,) = dualvnn.run(benchmark, verifier).findings["vnncomp-tool"]
    assert validated.outcome == "error" and "weights.bin, which has 4 bytes" in validated.reason
    weights.rename("data.bin")
    with pytest.raises(dualvnn.InputError, match=r"cannot find .*weights\.bin"):
        dualvnn.run(benchmark, verifier)
    network = benchmark / "net.onnx"
    network.write_bytes(network.read_bytes().replace(b"weights.bin", b"../data.bin"))
    with pytest.raises(dualvnn.InputError, match="inside the network's directory"):
        dualvnn.run(benchmark, verifier)
    assert not fake_verifier.list_started_specs()
