"""Loading, rewriting and running ONNX graphs. No other package manipulates ONNX, and this one is blur-agnostic."""
