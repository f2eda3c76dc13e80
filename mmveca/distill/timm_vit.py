"""A pretrained ViT that timm loads and runs."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor, nn

from mmveca.distill.frozen_vit import (
    Normalization,
    PretrainedViT,
    explain_load_errors,
    import_vit_library,
    parse_normalization,
)
from mmveca.distill.vit_weights import ViTWeights, identify_activation, make_unsupported_error
from mmveca.errors import OptionError
from mmveca.nn.rope import PERIOD_BASE
from mmveca.weight_files.source import Source, read_json_file

TIMM_ROPE_OPTIONS = dict(  # the only values that VECA's RoPE reproduces
    temperature=PERIOD_BASE, rotate_half=True, normalize_coords="separate", grid_indexing="ij"
)


class TimmViT(PretrainedViT):
    """A frozen ViT from timm, by its timm name, its Hugging Face repository or its directory."""

    @property
    def width(self) -> int:
        return self.model.embed_dim

    def extract_weights(self) -> ViTWeights:
        model = self.model
        block = model.blocks[0]
        check_timm_layers(model, self.name)
        weights = ViTWeights.from_state_dict(model.state_dict(), block.attn.num_heads, self.name)
        weights.prefix_position_count = 0 if model.no_embed_class else model.num_prefix_tokens
        weights.norm_eps = block.norm1.eps
        weights.has_rope = is_dinov3(model)
        weights.position_antialias = True
        weights.position_grid = model.patch_embed.grid_size
        activation = block.mlp.act
        activation_name = type(activation).__name__
        weights.activation = identify_activation(weights, activation, activation_name, self.name)
        return weights

    def _load_model(self) -> Any:
        model = self._create_model()
        check_timm_class(model, self.name)
        # This equals create_model(dynamic_img_size=True), which other architectures would reject
        # before the check above could name the cause.
        model.dynamic_img_size = True
        model.patch_embed.strict_img_size = False
        model.patch_embed.flatten = False
        model.patch_embed.output_fmt = import_vit_library("timm").layers.Format.NHWC
        return model

    def _create_model(self) -> Any:
        timm = import_vit_library("timm")
        with explain_load_errors(self.name):
            if self.source.is_name:
                model = _load_timm_name(timm, self.source)
            else:
                model = _load_timm_directory(timm, self.source.location)
            is_vit = isinstance(model, timm.models.VisionTransformer)
            is_siglip = is_vit and "siglip" in model.pretrained_cfg["architecture"]
            if is_siglip and model.attn_pool is None:
                _reload_siglip_strictly(timm, model)
        return model

    def _find_training_normalization(self) -> Normalization | None:
        config = self.model.pretrained_cfg
        return parse_normalization(config["mean"], config["std"], self.name)

    def _find_license(self) -> str | None:
        return super()._find_license() or self.model.pretrained_cfg.get("license")

    def _compute_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        model = self.model
        tokens = model.forward_features(images)
        if is_dinov3(model):
            # timm pools DINOv3's patches by default, but the class token is what was trained.
            global_feature = tokens[:, 0]
        elif model.global_pool:  # the class token, a mean, a maximum, or attention pooling
            global_feature = model.pool(tokens)
        elif model.cls_token is not None:
            global_feature = tokens[:, 0]
        else:
            global_feature = tokens[:, model.num_prefix_tokens :].mean(dim=1)
        return model.fc_norm(global_feature), model.fc_norm(tokens)


def _load_timm_name(timm: Any, source: Source) -> Any:
    """Load the model that `source` names, in timm's registry or on the Hub."""
    name = source.location
    revision_suffix = f"@{source.revision}" if source.revision else ""
    if "/" in name:
        return timm.create_model(f"hf-hub:{name}{revision_suffix}", pretrained=True)
    overlay = {}
    if revision_suffix:
        repository = getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None)
        if not repository:
            raise OptionError(
                f"timm has no repository for {name}, so {revision_suffix} names no revision. "
                "Check the name, or omit the revision."
            )
        overlay["hf_hub_id"] = repository + revision_suffix
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)


def _load_timm_directory(timm: Any, directory: str) -> Any:
    """Load the model in `directory`, whose config.json may have an encoding that timm rejects."""
    config = read_json_file(Path(directory, "config.json"))
    with TemporaryDirectory() as config_directory:
        Path(config_directory, "config.json").write_text(json.dumps(config))
        return timm.create_model(
            f"local-dir:{config_directory}",
            pretrained=True,
            pretrained_cfg_overlay=dict(file=directory),
        )


def _reload_siglip_strictly(timm: Any, model: Any) -> None:
    """Raise `RuntimeError` if the file of `model` has missing or unexpected tensors.

    To skip the attention pooling of a SigLIP that has none, timm ignores every such tensor.
    """

    def remove_pooling(state: dict[str, Tensor], _model: nn.Module) -> dict[str, Tensor]:
        state = timm.models.vision_transformer.checkpoint_filter_fn(state, model)
        return {key: tensor for key, tensor in state.items() if not key.startswith("attn_pool.")}

    timm.models.load_pretrained(model, num_classes=model.num_classes, filter_fn=remove_pooling)


def check_timm_class(model: Any, source: str) -> None:
    """Raise `OptionError` unless timm's `model` is a plain ViT or a DINOv3."""
    timm = import_vit_library("timm")
    plain_classes = (timm.models.VisionTransformer, timm.models.VisionTransformerDistilled)
    if type(model) not in plain_classes and not is_dinov3(model):
        raise make_unsupported_error(
            source, f"its class is {type(model).__name__}, not a VisionTransformer or DINOv3"
        )
    if type(model.patch_embed) is not timm.layers.PatchEmbed:
        raise make_unsupported_error(
            source, f"its stem is a {type(model.patch_embed).__name__}, not a PatchEmbed"
        )


def check_timm_layers(model: Any, source: str) -> None:
    """Raise `OptionError` if the layers of timm's `model` compute something that VECA cannot."""
    block = model.blocks[0]
    block_type = type(block).__name__
    if block_type not in ("Block", "EvaBlock"):
        raise make_unsupported_error(source, f"its layers are {block_type}, not Block")
    if not isinstance(block.norm1, nn.LayerNorm) or block.norm1.weight is None:
        raise make_unsupported_error(
            source, f"its norm is {type(block.norm1).__name__}, not an affine LayerNorm"
        )
    if getattr(block.mlp, "gate_last", False):
        raise make_unsupported_error(source, "its feed-forward network has gate_last=True")
    if is_dinov3(model):
        _check_rope(model.rope, source)


def _check_rope(rope: Any, source: str) -> None:
    mismatches = [
        f"{name}={getattr(rope, name)}"
        for name, expected in TIMM_ROPE_OPTIONS.items()
        if getattr(rope, name) != expected
    ]
    if mismatches:
        raise make_unsupported_error(
            source, f"its RoPE has {', '.join(mismatches)}, unlike DINOv3's"
        )


def is_dinov3(model: nn.Module) -> bool:
    """Recognize timm's DINOv3 by its RoPE, since it shares the `Eva` class with other models."""
    return type(getattr(model, "rope", None)).__name__ == "RotaryEmbeddingDinoV3"
