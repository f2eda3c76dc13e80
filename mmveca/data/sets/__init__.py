"""Datasets for the toolboxes' data loaders, with layout discovery and file checks."""
