"""The default mark in real and synthetic weights: cost, robustness and speed."""
