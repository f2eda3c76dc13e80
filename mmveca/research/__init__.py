"""Reproduction of the leaderboards and of the paper's table, and the U-Net baseline."""
