"""Tracing the default mark from what a model answers."""
