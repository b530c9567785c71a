"""Reports on a benchmark's verification results: tables, plots and images. The entry point is `pipeline.report`."""
