"""The `compile` command: planning and writing instances."""
