"""PyTorch checkpoints, read and written without PyTorch and without running pickled code."""
