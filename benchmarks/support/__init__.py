"""Data, networks, leaks and baselines that several experiments share."""
