"""The `run` and `verify` commands: jobs, executors, stored results and outcomes."""
