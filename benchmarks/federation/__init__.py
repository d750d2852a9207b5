"""Marking every round of a federation."""
