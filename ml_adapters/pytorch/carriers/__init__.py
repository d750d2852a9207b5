"""What each carrier needs from a live module."""
