"""Mask R-CNN's stages for a whole batch at once, on mmdet's parameters and settings."""
