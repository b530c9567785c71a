"""The `check` command: format rules, and equivalence with the reference model."""
