"""Safe reading, strict loading and atomic writing of checkpoints in every supported layout."""
