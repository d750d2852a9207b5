"""The experiments of ZK-Trace and TraMark, beside our defaults."""
