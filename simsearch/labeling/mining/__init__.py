"""Finding hard negatives for training."""
