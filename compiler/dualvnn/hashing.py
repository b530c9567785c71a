"""Content digests, and random number generators that are seeded from them."""

import hashlib

import numpy as np


def combine_hashes(onnx_sha256: str, weights_sha256: str | None) -> str:
    """Return a network's identifying hash: `onnx_sha256`, combined with `weights_sha256` for external weights."""
    return compute_digest(onnx_sha256, weights_sha256) if weights_sha256 else onnx_sha256


def compute_digest(*parts: object) -> str:
    """Return the hexadecimal SHA-256 digest of `parts`.

    An array is hashed as its shape and float64 values, bytes are hashed unchanged, and any other value as its `str`.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = str(part.shape).encode() + part.astype("<f8").tobytes()
        content = part if isinstance(part, bytes) else str(part).encode(errors="surrogatepass")
        hasher.update(hashlib.sha256(content).digest())
    return hasher.hexdigest()


def compute_image_seed(seed: int, pixels: np.ndarray) -> str:
    """Return the digest of `seed` and `pixels`, which seeds the image's random kernels and noise mask."""
    return compute_digest(seed, pixels)


def create_seeded_rng(*parts: object) -> np.random.RandomState:
    """Return a random number generator that is seeded with the digest of `parts`.

    It is a RandomState because NumPy guarantees that class's streams across versions, so outputs stay reproducible.
    """
    return np.random.RandomState(np.frombuffer(bytes.fromhex(compute_digest(*parts)), "<u4"))
