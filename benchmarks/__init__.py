"""Experiments behind the figures in the manual. Run `python -m benchmarks --list`."""

from pathlib import Path

# A file's name is enough to run it, whichever folder holds it: `python -m benchmarks.proofs`.
__path__ += sorted(str(file.parent) for file in Path(__file__).parent.glob("*/__init__.py"))
