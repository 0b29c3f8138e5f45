"""What activations do on the calibration data, and the ranges that follow from it."""
