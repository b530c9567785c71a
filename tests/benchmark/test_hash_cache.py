"""The file hash cache, and detection of a spec's VNN-LIB version."""

import hashlib
import os
import time

import pytest

from dualvnn.benchmark import hash_cache, instances


@pytest.fixture
def read_file_names(monkeypatch, tmp_path):
    """The names of the files read so far, with the persistent cache enabled for benchmarks of any size."""
    names, read_instance_file = [], instances.read_instance_file
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hash_cache, "MIN_CACHED_INSTANCE_COUNT", 1)
    monkeypatch.setattr(
        instances, "read_instance_file", lambda path: names.append(path.name) or read_instance_file(path)
    )
    return names


def test_cache_rereads_only_modified_files_even_with_same_size_and_mtime(
    write_external_benchmark, read_file_names, monkeypatch
):
    monkeypatch.setattr(hash_cache, "_MIN_FILE_AGE_NS", 0)
    directory = write_external_benchmark({"a": 0.9, "b": 0.4})
    original_instances = instances.read_instances(directory)
    assert instances.read_instances(directory) == original_instances and len(read_file_names) == 3

    spec, original_stat = directory / "a.vnnlib", (directory / "a.vnnlib").stat()
    while spec.stat().st_ctime_ns == original_stat.st_ctime_ns:
        time.sleep(0.01)
        spec.write_text(spec.read_text().replace("0.9", "0.8"))
        os.utime(spec, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert instances.read_instances(directory)[0].vnnlib_sha256 == hashlib.sha256(spec.read_bytes()).hexdigest()
    assert read_file_names[3:] == ["a.vnnlib"]

    hash_cache._get_cache_path(directory).write_text('{"format": 1, "files": {"a.vnnlib": 3}}')
    assert instances.read_instances(directory)[1] == original_instances[1] and len(read_file_names) == 7


def test_recently_written_file_is_not_cached(write_external_benchmark, read_file_names, monkeypatch):
    monkeypatch.setattr(hash_cache, "_MIN_FILE_AGE_NS", 3600 * 10**9)
    directory = write_external_benchmark({"a": 0.9})
    assert instances.read_instances(directory) == instances.read_instances(directory) and len(read_file_names) == 4


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("; (declare-network N)\n(declare-const X_0 Real)", "1.0"),
        ("; (declare-const X_0 Real)\r\n(vnnlib-version <2.0>) (\n declare-network N)", "2.0"),
        ("(assert)", "1.0"),
    ],
)
def test_first_declaration_outside_comments_determines_vnnlib_version(write_external_benchmark, text, version):
    directory = write_external_benchmark({"a": 0.9})
    (directory / "a.vnnlib").write_text(text)
    assert instances.read_instances(directory)[0].version == version
