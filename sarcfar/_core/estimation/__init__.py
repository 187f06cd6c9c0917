"""Estimation of the looks, correlation and fill value of clutter from a sample of an image."""
