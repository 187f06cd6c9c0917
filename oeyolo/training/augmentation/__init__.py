"""Augmentation. The host draws a batch's random parameters in NumPy, and the device applies them in torch."""
