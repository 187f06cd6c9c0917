"""Prediction on images and scenes, and export."""
