"""A pretrained ViT in a single file with Meta's or timm's keys, which timm runs."""

from __future__ import annotations

from dataclasses import replace
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn

from mmveca.console import get_logger
from mmveca.distill.frozen_vit import import_vit_library
from mmveca.distill.recognition import (
    HEAD_COUNT,
    QKV_BIAS_KEY,
    Candidate,
    format_properties,
    recognize_file,
)
from mmveca.distill.timm_vit import TimmViT, is_dinov3
from mmveca.distill.vit_file import ViTFile, read_vit_file
from mmveca.distill.vit_weights import ViTWeights
from mmveca.errors import OptionError, WeightsError
from mmveca.weight_files.source import FILE_OPTIONS

MAX_MISMATCH_CHARACTERS = 400
LOGGED_PROPERTIES = (HEAD_COUNT, "LayerNorm epsilon", "activation", "mean", "std")


class FileViT(TimmViT):
    """A frozen ViT from a file or its URL. `source.options` may have any of `FILE_OPTIONS`."""

    _position_antialias = True  # Loading the model sets it from the file.

    def extract_weights(self) -> ViTWeights:
        weights = super().extract_weights()
        weights.position_antialias = self._position_antialias
        return weights

    def _create_model(self) -> Any:
        options = self.source.options
        _check_options(options)
        file = read_vit_file(self.source.location, options.get("prefix"))
        num_heads = int(options["num_heads"]) if "num_heads" in options else None
        candidate = recognize_file(file, options.get("model"), num_heads)
        model = _build_model(file, candidate)
        self._position_antialias = file.position_antialias
        properties = format_properties(replace(candidate, skeleton=model), LOGGED_PROPERTIES)
        get_logger().info(f"{file.location} is read as timm's {candidate.name}, with {properties}.")
        return model

    def _find_license(self) -> str | None:
        return self.model.pretrained_cfg.get("license")

    def _compute_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        model = self.model
        if self._position_antialias:
            return super()._compute_features(images)
        # timm always antialiases, so give it a position embedding that it need not resize.
        stored_positions = model.pos_embed
        stored_grid = model.patch_embed.grid_size
        grid = model.patch_embed.dynamic_feat_size(images.shape[-2:])
        positions = import_vit_library("timm").layers.resample_abs_pos_embed(
            stored_positions, grid, stored_grid, antialias=False
        )
        model.pos_embed = nn.Parameter(positions, requires_grad=False)
        model.patch_embed.grid_size = grid
        try:
            return super()._compute_features(images)
        finally:
            model.pos_embed = stored_positions
            model.patch_embed.grid_size = stored_grid


def _check_options(options: dict[str, str]) -> None:
    for name, value in options.items():
        if name not in FILE_OPTIONS:
            raise OptionError(f"A ViT's file has no option {name}. Use one of {FILE_OPTIONS}.")
        if name == "num_heads" and not (value.isdecimal() and int(value) > 0):
            raise OptionError(f"num_heads must be a positive integer, not {value!r}.")


def _build_model(file: ViTFile, candidate: Candidate) -> Any:
    """Build `candidate` with the sizes of `file`, and load the file's tensors strictly."""
    if candidate.num_heads and file.width % (4 * candidate.num_heads):
        raise OptionError(
            f"{file.location} has a width of {file.width}, which num_heads={candidate.num_heads} "
            "does not divide into multiples of 4. Give the head count that it was trained with."
        )
    options = _derive_model_options(file, candidate)
    with torch.random.fork_rng(devices=[]):
        model = import_vit_library("timm").create_model(
            candidate.name.partition(".")[0], pretrained_cfg=candidate.config, **options
        )
    try:
        model.load_state_dict(file.state)
    except RuntimeError as error:
        mismatches = shorten(str(error).partition("\n")[2], MAX_MISMATCH_CHARACTERS)
        raise WeightsError(
            f"{file.location} does not fit timm's {candidate.name}. {mismatches}\n"
            "Use a complete checkpoint, or name another model."
        ) from None
    return model


def _derive_model_options(file: ViTFile, candidate: Candidate) -> dict[str, Any]:
    """Return the arguments of `timm.create_model` that the file's tensors determine."""
    state = file.state
    register_count = state["reg_token"].shape[1] if "reg_token" in state else 0
    options: dict[str, Any] = dict(
        num_classes=0,
        embed_dim=file.width,
        depth=file.depth,
        num_heads=candidate.num_heads,
        patch_size=file.patch_size,
        qkv_bias=any(map(QKV_BIAS_KEY.fullmatch, state)),
    )
    for key in ("blocks.0.mlp.fc1.weight", "blocks.0.mlp.fc1_g.weight"):
        if key in state:  # timm rounds `mlp_ratio * embed_dim` down.
            options["mlp_ratio"] = (len(state[key]) + 0.5) / file.width
    if is_dinov3(candidate.skeleton):
        return dict(options, num_reg_tokens=register_count)

    options.update(reg_tokens=register_count, fc_norm="fc_norm.weight" in state)
    if options["fc_norm"] and candidate.skeleton.global_pool == "token":
        options["global_pool"] = "avg"  # MAE is fine-tuned on the normalized mean of its patches.
    if file.position_side:
        options["img_size"] = file.position_side * file.patch_size
        options["no_embed_class"] = state["pos_embed"].shape[1] == file.position_side**2
    return {**options, **file.training_options}
