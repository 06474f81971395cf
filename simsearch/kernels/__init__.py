"""Compiled loops. They know NumPy arrays only, allocate nothing, and release the GIL."""
