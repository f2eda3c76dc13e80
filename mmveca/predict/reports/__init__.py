"""Optional outputs of a test: a self-contained HTML report, and overlay images."""

from mmveca.predict.reports.overlays import SaveOverlays, list_test_files
from mmveca.predict.reports.page import Report

__all__ = ["Report", "SaveOverlays", "list_test_files"]
