"""Calibration and test data, in whatever form people have it."""
