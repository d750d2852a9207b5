"""The proof system: its speed, its hardness and its timing leaks."""
