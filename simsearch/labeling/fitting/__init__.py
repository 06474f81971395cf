"""Training a measure on labelled pairs."""
