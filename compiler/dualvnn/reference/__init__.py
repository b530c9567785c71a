"""The SciPy reference model, and the replay of witnesses. It shares no generator with the compiler."""
