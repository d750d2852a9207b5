"""ONNX graphs, which are read as suspects only."""
