"""The review page, where a person answers questions about pairs. What to ask is decided in `labeling`."""
