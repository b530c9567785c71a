"""Descriptive file names. Each ends in a digest of all inputs that determine the file's content."""

import re
import unicodedata

from dualvnn import hashing
from dualvnn.formatting import escape_undecodable
from dualvnn.perturbations.configs import Perturbation

DIGEST_LENGTH = 10


def build_name(*tokens: str, digest: str) -> str:
    """Join the nonempty `tokens` and the first DIGEST_LENGTH characters of `digest` with underscores."""
    return "_".join([*filter(None, tokens), digest[:DIGEST_LENGTH]])


def build_opaque_name(*parts: object) -> str:
    """Return a name that is only a digest of `parts`. It has twice DIGEST_LENGTH, as no tokens disambiguate it."""
    return hashing.compute_digest(*parts)[: 2 * DIGEST_LENGTH]


def to_slug(text: str, max_length: int = 40) -> str:
    """Return at most `max_length` characters of `text` that are safe in a path, a CSV, a shell and a spreadsheet."""
    ascii_text = unicodedata.normalize("NFKD", escape_undecodable(text)).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_]+", "-", ascii_text)[:max_length].strip("-_") or "x"


def format_image_tokens(network: str, image: str) -> tuple[str, str]:
    """Return the slugs of the `network` and `image` names.

    Specs are often named after their network, so that prefix is removed from `image`.
    """
    network, image = escape_undecodable(network), escape_undecodable(image)
    return to_slug(network), to_slug(image.removeprefix(network) or image)


def format_perturbation_tokens(perturbation: Perturbation) -> list[str]:
    """Return the file name tokens that describe `perturbation`, such as ["dual", "box", "k5", "t1", "n0.5"]."""
    tokens: list[str] = [perturbation.type]
    if perturbation.box == "tile":
        tokens.append(to_slug((perturbation.kernel or "").replace("=", ""), 32))
    elif perturbation.has_kernel:
        tokens.append(to_slug((perturbation.kernel or "bounds").replace(":", ""), 32))
        if perturbation.family == "restricted" and perturbation.type == "dual":
            tokens.append("restricted")
        if perturbation.box == "paper":
            tokens.append("paper")
        if perturbation.keep_brightness:
            tokens.append("kept")
    if perturbation.padding is not None and perturbation.padding != "edge":
        tokens.append(perturbation.padding)
    parameters = {
        "k": perturbation.kernel_size,
        "t": perturbation.strength,
        "r": perturbation.radius,
        "n": perturbation.noise or None,
    }
    parameters["c"] = None if perturbation.coverage == 1 else perturbation.coverage
    tokens += [f"{prefix}{value:.3g}".replace("+", "") for prefix, value in parameters.items() if value is not None]
    degradation_tokens = [
        f"{degradation.name}{degradation.amount:.3g}".replace("+", "") for degradation in perturbation.also
    ]
    # File names are limited to 255 bytes, of which the other tokens can use 200.
    tokens += degradation_tokens if len("_".join(degradation_tokens)) <= 32 else [f"also{len(degradation_tokens)}"]
    if perturbation.clip:
        tokens.append("clip")
    return tokens
