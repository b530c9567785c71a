"""Searching for counterexamples without a verifier."""
