"""The index: segments, ids, filters and files."""
