"""Certified accuracy under real blur. The entry point is `pipeline.certify`."""
