"""From scored pairs to a labelled training set: sampling, calibration, fitting and mining."""
