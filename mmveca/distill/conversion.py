"""Conversion of a pretrained ViT, cached until the weights are loaded into a model."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from mmveca.config_tree import Options
from mmveca.distill.inherit import build_gathered_network
from mmveca.distill.pretrained_vit import open_pretrained_vit
from mmveca.files import compute_fingerprint
from mmveca.heartbeat import announce_stage
from mmveca.nn import VECANetwork
from mmveca.paths import StrPath
from mmveca.weight_files.source import parse_source, redact_local_path


class ConvertedViT(NamedTuple):
    """A converted `network`, and its `PretrainedViT.source_model`."""

    network: VECANetwork
    source_model: Options


def convert_vit(name: StrPath) -> ConvertedViT:
    """Return the network converted from the ViT `name`. The caller must not modify it.

    A run needs the result to resolve its config, and again to initialize its backbone. So the last
    result is cached until `release_converted_vit` is called, or a local ViT's files change.
    """
    location = Path(parse_source(name).location)
    fingerprint = compute_fingerprint(filter(os.path.isfile, [location, *location.glob("*")]))
    return _convert_cached(str(name), fingerprint)


def release_converted_vit() -> None:
    """Free the network that `convert_vit` cached."""
    _convert_cached.cache_clear()


@lru_cache(maxsize=1)
def _convert_cached(name: str, _fingerprint: str) -> ConvertedViT:
    # The caller may be building a model on the meta device, and the cache needs real values.
    with announce_stage(f"Converting {redact_local_path(name)}"), torch.device("cpu"):
        vit = open_pretrained_vit(name)
        return ConvertedViT(build_gathered_network(vit), vit.source_model)
