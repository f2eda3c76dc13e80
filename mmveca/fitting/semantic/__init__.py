"""The recipe of `mmveca fit` for semantic segmentation."""
