"""Turning scores into labels, with a stated precision."""
