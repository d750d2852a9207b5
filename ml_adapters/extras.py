"""The error that an adapter raises when its framework is not installed."""

from tracing.extras import MissingExtra

__all__ = ["MissingExtra"]
