"""Size-limited reads, atomic writes, locks, CSV, NumPy files and versioned JSON."""
