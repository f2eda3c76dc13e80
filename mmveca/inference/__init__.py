"""Prediction by sliding windows, in memory that does not grow with the image."""
