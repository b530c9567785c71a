"""The registry of adapters. Each module finds one verifier, builds its command and parses its output."""

from dualvnn.verifiers.adapters import abcrown, marabou, neuralsat, nnenum, venus, vibecheck, vnncomp, vnnlib2

ADAPTERS = {
    "abcrown": abcrown.ADAPTER,
    "vibecheck": vibecheck.ADAPTER,
    "neuralsat": neuralsat.ADAPTER,
    "venus": venus.ADAPTER,
    "marabou": marabou.ADAPTER,
    "nnenum": nnenum.ADAPTER,
    "vnncomp": vnncomp.ADAPTER,
    "vnnlib2": vnnlib2.ADAPTER,
}
_ALIASES = {"alpha-beta-crown": "abcrown"}


def canonicalize_name(name: str) -> str:
    """Return the lower-case verifier `name`, with an alias replaced by the adapter's name."""
    return _ALIASES.get(name.lower(), name.lower())
