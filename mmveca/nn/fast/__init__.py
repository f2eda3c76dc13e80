"""Optimized forms of the layers in `block.py`, with the same weights and the same results."""

from mmveca.nn.fast.forms import Form
from mmveca.nn.fast.linear import ScratchBuffer

__all__ = ["Form", "ScratchBuffer"]
