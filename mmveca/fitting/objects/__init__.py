"""The recipes of `mmveca fit` for instance masks and for boxes."""
