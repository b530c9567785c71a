"""The command-line interface. NumPy, ONNX and other slow imports are deferred until a command runs."""
