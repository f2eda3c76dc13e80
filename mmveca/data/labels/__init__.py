"""Readers of masks, polygons and object annotations. The entry point is `opening.open_labels`."""
