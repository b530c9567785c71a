"""Fit a kernel box and a noise radius to pairs of clean and degraded images. The entry point is `pipeline.fit`."""
