"""The baselines and the measurements of `tools/compare.py`, for each task."""
