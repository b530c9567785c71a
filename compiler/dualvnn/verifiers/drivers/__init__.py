"""Scripts that run in a verifier's own Python, for verifiers whose command line omits the counterexample.

They import nothing of dualvnn, and dualvnn never imports them.
"""
