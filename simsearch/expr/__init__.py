"""The Polars interface."""
