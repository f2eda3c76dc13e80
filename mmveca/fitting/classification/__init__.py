"""The recipe of `mmveca fit` for image classification."""
