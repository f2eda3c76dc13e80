"""Timing the training and validation of a config, beside the stock toolbox."""
