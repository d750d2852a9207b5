"""The carriers that are trained into a classifier, or read from its answers."""
