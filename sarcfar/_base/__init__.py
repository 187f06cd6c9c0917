"""Utilities shared by all layers: arrays, pixel formats, tiles, devices, threads, files and errors."""
