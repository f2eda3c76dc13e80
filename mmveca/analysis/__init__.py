"""Analysis of one model: its scores by core count, its cost, and its core tokens."""
