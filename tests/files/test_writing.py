"""Durable atomic writes and exclusive locks, as the result store uses them."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from dualvnn.verification.store import ResultStore, read_benchmark_path


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_store_syncs_before_publishing_and_confines_temporary_files(tmp_path, monkeypatch, has_unnamed_files):
    store, published_at_sync = ResultStore(tmp_path / "store"), []

    def record_published_files(_descriptor):
        published_at_sync.append([path.read_bytes() for path in (store.directory / "logs").iterdir()])

    monkeypatch.setattr(os, "fsync", record_published_files)
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    for content in (b"old", b"new"):
        store.write_file("logs/a.log", content)
    assert published_at_sync == [[], [b"old"]]
    assert (store.directory / "logs/a.log").read_bytes() == b"new"


def test_store_warns_and_continues_without_lock_support(tmp_path, monkeypatch, caplog):
    def raise_lock_error(*_arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", raise_lock_error)
    with ResultStore(tmp_path).lock_directory(Path("/benchmark")):
        assert read_benchmark_path(tmp_path) == Path("/benchmark")
    assert "cannot lock" in caplog.text
    assert (tmp_path / "dualvnn-results.json").read_bytes() == b'{"format": 1, "benchmark": "/benchmark"}\n'
