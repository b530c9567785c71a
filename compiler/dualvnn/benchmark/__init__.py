"""The benchmark directory: its manifest, file names, staging and instances."""
