"""Pinned file hashes and input formats of the paper's five benchmarks."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dualvnn.arrays import ImageShape

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


class PinnedFormat(NamedTuple):
    """The image shape (C, H, W) and normalisation name of a pinned benchmark's networks."""

    shape: ImageShape  # All five benchmarks use layout chw.
    normalisation: str


PINNED_BENCHMARKS = {
    "mnist_fc": PinnedFormat((1, 28, 28), "none"),
    "oval21": PinnedFormat((3, 32, 32), "oval"),
    "sri_resnet_a": PinnedFormat((3, 32, 32), "cifar10"),
    "cifar100": PinnedFormat((3, 32, 32), "cifar100"),
    "tinyimagenet": PinnedFormat((3, 56, 56), "tinyimagenet"),
}


def compute_blob_hash(content: bytes) -> str:
    """Return the git blob hash of `content`, as a hexadecimal SHA-1 digest."""
    sha1 = hashlib.sha1(b"blob %d\0" % len(content))
    sha1.update(content)
    return sha1.hexdigest()


@cache
def read_pinned_hashes(benchmark: str) -> dict[str, str]:
    """Return the git blob hash of each file of `benchmark`, keyed by the path relative to its directory."""
    lines = (DATA_DIRECTORY / "pins" / f"{benchmark}.txt").read_text().splitlines()
    return {path: blob_hash for blob_hash, path in map(str.split, lines)}


def identify_benchmark(network_bytes: bytes) -> str | None:
    """Return the name of the pinned benchmark that contains the ONNX file `network_bytes`, or None.

    The match is by content hash, so the file name and path are irrelevant.
    """
    blob_hash = compute_blob_hash(network_bytes)
    return next((name for name in PINNED_BENCHMARKS if blob_hash in read_pinned_hashes(name).values()), None)
