"""The modules of run_marabou.py. They run in Marabou's Python environment and import nothing of dualvnn."""


class UnsupportedError(Exception):
    """Marabou is unsound for, or does not support, this network or property. The message names the cause."""
