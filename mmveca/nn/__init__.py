"""The VECA network. This package depends only on torch."""

from mmveca.nn.arch import ARCHS, Arch
from mmveca.nn.fast import Form
from mmveca.nn.network import VECANetwork

__all__ = ["ARCHS", "Arch", "Form", "VECANetwork"]
