"""Matching records from few answers."""
