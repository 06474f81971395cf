"""Queries against a block or group of rows: screen for candidates, score them exactly, keep the best."""
