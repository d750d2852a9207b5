"""Sealed copies: what a seal survives, hides and costs."""
