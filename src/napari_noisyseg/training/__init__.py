"""Fitting networks and regressions to noisy labels."""
