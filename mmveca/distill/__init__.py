"""Pretrained ViTs: loading them, converting their weights, and distilling them."""
