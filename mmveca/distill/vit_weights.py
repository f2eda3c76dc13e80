"""A pretrained ViT's tensors under canonical names, whichever library stored them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mmveca.errors import OptionError, format_truncated_list
from mmveca.nn import Arch
from mmveca.nn.network import NORM_EPS

# Each canonical name has a pattern for the keys of transformers and timm. The first match wins.
STEM_PATTERNS = {
    "patch": r"embeddings\.patch_embeddings(\.projection)?|patch_embed\.proj",
    "class_token": r"(embeddings\.)?cls_token",
    "registers": r"embeddings\.register_tokens|reg_token|dist_token",
    "positions": r"embeddings\.position_embeddings|pos_embed",
    "first_norm": r"norm_pre",
    "final_norm": r"layernorm|norm|fc_norm",
}
LAYER_PATTERNS = {
    "norm_attn": r"norm1|layernorm_before",
    "q": r"attention\.(attention\.query|q_proj)",
    "k": r"attention\.(attention\.key|k_proj)",
    "v": r"attention\.(attention\.value|v_proj)",
    "qkv": r"attn\.qkv",
    "q.bias": r"attn\.q_bias",
    "v.bias": r"attn\.v_bias",
    "out": r"attention\.(output\.dense|o_proj)|attn\.proj",
    "out_scale": r"layer_scale1\.lambda1|ls1\.gamma|gamma_1",
    "norm_ffn": r"norm2|layernorm_after",
    "gate": r"mlp\.(gate_proj|fc1_g)",
    "up": r"mlp\.(fc1|up_proj|fc1_x|weights_in)|intermediate\.dense",
    "down": r"mlp\.(fc2|down_proj|weights_out)|output\.dense",
    "down_scale": r"layer_scale2\.lambda1|ls2\.gamma|gamma_2",
}
LAYER_KEY = re.compile(r"(?:(?:encoder\.|model\.)?layers?|blocks)\.(?P<index>\d+)\.(?P<key>.*)")
IGNORED_KEY = re.compile(r"embeddings\.mask_token|(head|attn_pool|head_dist)\..*")
GELU_SLOPE = 1.702  # gelu(z) is close to z * sigmoid(1.702 * z) (Hendrycks and Gimpel, 2016).
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda hidden: hidden * torch.sigmoid(GELU_SLOPE * hidden),
    "silu": F.silu,
}


@dataclass
class ViTWeights:
    """The tensors and hyperparameters that a VECA network inherits from a pretrained ViT.

    Attributes:
        stem: The tensors outside the layers, under the names in `STEM_PATTERNS`.
        layers: Each layer's tensors, under the names in `LAYER_PATTERNS`, with fused ones split.
        has_rope: Whether positions are encoded by DINOv3's RoPE, and not by a learned embedding.
        prefix_position_count: The number of position embeddings before those of the patches.
        position_antialias: Whether the position embedding is interpolated with antialiasing.
        position_grid: The rows and columns of the position embedding.
        activation: A key of `ACTIVATIONS`.
    """

    stem: dict[str, Tensor]
    layers: list[dict[str, Tensor]]
    num_heads: int
    has_rope: bool = False
    prefix_position_count: int = 1
    norm_eps: float = NORM_EPS
    position_antialias: bool = False
    position_grid: tuple[int, int] = (0, 0)
    activation: str = "gelu"

    @classmethod
    def from_state_dict(
        cls, state_dict: Mapping[str, Tensor], num_heads: int, source: str
    ) -> ViTWeights:
        """Rename the tensors of the ViT `source`. Raise `OptionError` if VECA cannot hold all."""
        stem, layers = group_tensors(state_dict, source)
        if "final_norm.weight" not in stem:
            raise make_unsupported_error(source, "it has no final LayerNorm")
        weights = cls(stem, [_split_fused_tensors(layer) for layer in layers], num_heads)

        check_patch_kernel(stem["patch.weight"], source)
        embed_dims = len(stem["patch.weight"])
        query_dims = len(weights.layers[0]["q.weight"])
        if embed_dims % (4 * num_heads) or query_dims != embed_dims:
            raise make_unsupported_error(
                source,
                f"its {num_heads} heads have {query_dims} channels in all, but must have its "
                f"width, {embed_dims}, and a multiple of 4 each",
            )
        return weights

    @property
    def is_gated(self) -> bool:
        return "gate.weight" in self.layers[0]

    @property
    def position_side(self) -> int:
        """The side of the position embedding's grid, or 0 if it is absent or not square."""
        rows, columns = self.position_grid
        if "positions" not in self.stem or rows != columns:
            return 0
        return rows

    @property
    def global_tokens(self) -> Tensor:
        """The class token and the registers as `[G, D]`, with their position embeddings added."""
        embed_dims = len(self.stem["patch.weight"])
        parts = [self.stem[name][0] for name in ("class_token", "registers") if name in self.stem]
        tokens = torch.cat([torch.empty(0, embed_dims), *parts])
        if "positions" in self.stem:
            count = self.prefix_position_count
            tokens[:count] += self.stem["positions"][0, :count]
        return tokens

    @property
    def arch(self) -> Arch:
        embed_dims, feedforward_channels = self.layers[0]["down.weight"].shape
        return Arch(embed_dims, len(self.layers), self.num_heads, feedforward_channels)


def check_patch_kernel(kernel: Tensor, source: str) -> None:
    """Raise `OptionError` unless the patch embedding of the ViT `source` is `[D, 3, P, P]`."""
    patch_shape = list(kernel.shape[1:])
    if patch_shape != [3, kernel.shape[-1], kernel.shape[-1]]:
        raise make_unsupported_error(
            source, f"its patches have shape {patch_shape}, not square and in RGB"
        )


def identify_activation(
    weights: ViTWeights, function: Callable[[Tensor], Tensor], name: str, source: str
) -> str:
    """Return the key of `function` in `ACTIVATIONS`, by value, since libraries name it freely."""
    inputs = torch.linspace(-20, 20, 401, dtype=torch.float64)
    outputs = function(inputs.clone())
    for key, candidate in ACTIVATIONS.items():
        if (key == "silu") != weights.is_gated:  # The only supported gated network is SwiGLU.
            continue
        if torch.allclose(outputs, candidate(inputs), rtol=0, atol=1e-6):
            return key
    if weights.is_gated:
        name = f"gated {name}"
    raise make_unsupported_error(source, f"its feed-forward network is {name}, not GELU or SwiGLU")


def make_unsupported_error(source: str, cause: str) -> OptionError:
    """Return the error for a ViT whose architecture VECA cannot represent."""
    return OptionError(
        f"The pretrained ViT {source} cannot be converted: {cause}. Choose a DINOv2, a DINOv3 or "
        "a plain ViT (docs/convert.md)."
    )


def group_tensors(
    state_dict: Mapping[str, Tensor], source: str
) -> tuple[dict[str, Tensor], list[dict[str, Tensor]]]:
    """Return the stem's tensors and each layer's under canonical names, or raise `OptionError`."""
    stem: dict[str, Tensor] = {}
    layers_by_index: dict[int, dict[str, Tensor]] = {}
    unsupported_keys = []
    for key, tensor in state_dict.items():
        layer_match = LAYER_KEY.fullmatch(key)
        if layer_match:
            group = layers_by_index.setdefault(int(layer_match["index"]), {})
            name = _find_canonical_name(layer_match["key"], LAYER_PATTERNS)
        else:
            group = stem
            name = _find_canonical_name(key, STEM_PATTERNS)
        if name:
            group[name] = tensor
        elif not IGNORED_KEY.fullmatch(key):
            unsupported_keys.append(key)
    if unsupported_keys:
        raise make_unsupported_error(
            source, f"VECA has no parameters for {format_truncated_list(unsupported_keys, 4)}"
        )
    return stem, [layers_by_index[index] for index in sorted(layers_by_index)]


def _find_canonical_name(key: str, patterns: Mapping[str, str]) -> str | None:
    for name, pattern in patterns.items():
        match = re.fullmatch(rf"(?:{pattern})(?P<suffix>\.weight|\.bias|)", key)
        if match:
            return name + match["suffix"]
    return None


def _split_fused_tensors(layer: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split `qkv`, and an `up` projection that includes the gate, in place."""
    parts_by_fused_name: dict[str, tuple[str, ...]] = {"qkv": ("q", "k", "v")}
    if len(layer["up.weight"]) == 2 * layer["down.weight"].shape[1]:
        parts_by_fused_name["up"] = ("gate", "up")
    for fused_name, part_names in parts_by_fused_name.items():
        for suffix in ("weight", "bias"):
            fused = layer.pop(f"{fused_name}.{suffix}", None)
            if fused is None:
                continue
            for name, part in zip(part_names, fused.chunk(len(part_names)), strict=True):
                layer[f"{name}.{suffix}"] = part
    return layer
