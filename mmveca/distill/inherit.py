"""Initialization of a VECA network from a pretrained ViT's weights.

The two have the same layers, and differ only in which tokens attend to which.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.distill.frozen_vit import PretrainedViT
from mmveca.distill.vit_weights import GELU_SLOPE, ViTWeights, make_unsupported_error
from mmveca.nn import VECANetwork
from mmveca.nn.block import swiglu

# Learned core tokens start as one token plus noise, whose std is this multiple of the token's RMS.
CORE_NOISE_SCALE = 3.0


def derive_network_options(weights: ViTWeights, *, paper_network: bool = False) -> dict[str, Any]:
    """Return the options of the `VECANetwork` that can inherit `weights`.

    The network has gathered core tokens, or with `paper_network` learned ones.
    """
    options: dict[str, Any] = dict(
        arch=asdict(weights.arch), patch_norm="first_norm.weight" in weights.stem
    )
    if not paper_network:
        is_swiglu = weights.activation in ("silu", "quick_gelu")  # SwiGLU computes both exactly.
        options.update(
            gathered_cores=True,
            global_tokens=len(weights.global_tokens),
            class_token="class_token" in weights.stem,
            position_antialias=weights.position_antialias and weights.position_side > 0,
            position_table=weights.position_side,
            feedforward="swiglu" if is_swiglu else weights.activation,
            norm_eps=weights.norm_eps,
            still_periods=(0, weights.arch.head_dims // 4),  # RoPE rotates no channel.
        )
    if weights.has_rope:
        options["still_periods"] = (0, 0)
    return options


def build_gathered_network(vit: PretrainedViT) -> VECANetwork:
    """Return a network with `vit`'s weights and gathered core tokens, which need no training."""
    weights = vit.extract_weights()
    if "positions" in weights.stem and not weights.position_side:
        raise make_unsupported_error(vit.name, "its position embedding is not square")
    # Converting must not advance the RNG that initializes the rest of the model.
    with torch.random.fork_rng(devices=[]):
        network = VECANetwork(**derive_network_options(weights))
    inherit_weights(network, weights, *vit.input_affine)
    return network.eval()


@torch.no_grad()
def inherit_weights(
    network: VECANetwork, weights: ViTWeights, gain: Tensor, offset: Tensor
) -> None:
    """Set every parameter of `network` from `weights`, except the core tokens' coordinates.

    Args:
        gain: `[3]`. The ViT's input is `gain * images + offset`, where `images` is the network's.
        offset: `[3]`.
    """
    _inherit_patch_embedding(network, weights, gain.view(-1, 1, 1), offset.view(-1, 1, 1))
    _inherit_tokens(network, weights)
    for block, layer in zip(network.blocks, weights.layers, strict=True):
        _inherit_attention(block, layer, weights)
        _inherit_feedforward(block, layer, weights)
    _set_parameters(network.final_norm, *_get_parameters(weights.stem, "final_norm"))


def _inherit_patch_embedding(
    network: VECANetwork, weights: ViTWeights, gain: Tensor, offset: Tensor
) -> None:
    patch_embed = network.patch_embed
    kernel, bias = _get_parameters(weights.stem, "patch")
    patch_positions = kernel.new_zeros(1, len(kernel))
    if "positions" in weights.stem:
        patch_positions = weights.stem["positions"][0, weights.prefix_position_count :]
    # The paper's network has no position embedding, but its bias can hold the embedding's mean.
    mean_position = patch_positions.mean(dim=0)
    bias = bias + (kernel * offset).sum(dim=(1, 2, 3)) + mean_position
    _set_parameters(patch_embed.proj, _resample_kernel(kernel * gain, network.patch_size), bias)
    if patch_embed.pos_embed is not None:
        centered_positions = patch_positions - mean_position
        patch_embed.pos_embed.copy_(centered_positions.T.reshape_as(patch_embed.pos_embed))
    if "first_norm.weight" in weights.stem:
        _set_parameters(patch_embed.norm, *_get_parameters(weights.stem, "first_norm"))


def _inherit_tokens(network: VECANetwork, weights: ViTWeights) -> None:
    """Set the global tokens or the learned core tokens. The patch embedding must be set first."""
    if network.gathered_cores:
        parameter = network.get_parameter("cores.global_tokens")
        tokens = weights.global_tokens
    else:
        parameter = network.get_parameter("cores.tokens")
        tokens = _initialize_learned_cores(network, weights)
    if "first_norm.weight" in weights.stem:
        tokens = network.patch_embed.norm(tokens)
    parameter.copy_(tokens)


def _initialize_learned_cores(network: VECANetwork, weights: ViTWeights) -> Tensor:
    """Return `[max_cores, D]` copies of one token, with noise added to all but the first."""
    if "class_token" in weights.stem:
        first_token = weights.global_tokens[0]
    else:
        first_token = network.get_parameter("patch_embed.proj.bias")  # a mean patch's embedding
    tokens = first_token.repeat(network.max_cores, 1)
    noise = torch.randn(tokens[1:].shape, generator=torch.Generator().manual_seed(0))
    tokens[1:] += CORE_NOISE_SCALE * first_token.square().mean().sqrt() * noise
    return tokens


def _resample_kernel(kernel: Tensor, patch_size: int) -> Tensor:
    """Return the `[D, 3, patch_size, patch_size]` kernel that equals resizing and then `kernel`."""
    basis = torch.eye(patch_size * patch_size).view(-1, 1, patch_size, patch_size)
    resized_basis = F.interpolate(basis, kernel.shape[2:], mode="bicubic", antialias=True)
    return (kernel.flatten(2) @ resized_basis.flatten(1).T).unflatten(2, (patch_size, patch_size))


def _inherit_attention(block: Any, layer: Mapping[str, Tensor], weights: ViTWeights) -> None:
    _set_parameters(block.norm_attn, *_get_parameters(layer, "norm_attn"))
    channel_order = _compute_rope_permutation(weights) if weights.has_rope else slice(None)
    for name, projection in (("q", block.attn.q_proj), ("k", block.attn.k_proj)):
        weight, bias = _get_parameters(layer, name)
        _set_parameters(projection, weight[channel_order], bias[channel_order])
    _set_parameters(block.attn.v_proj, *_get_parameters(layer, "v"))
    _set_parameters(block.attn.out_proj, *_get_parameters(layer, "out"))


def _inherit_feedforward(block: Any, layer: Mapping[str, Tensor], weights: ViTWeights) -> None:
    _set_parameters(block.norm_ffn, *_get_parameters(layer, "norm_ffn"))
    weight, bias = _get_parameters(layer, "up")
    if weights.is_gated:
        gate_weight, gate_bias = _get_parameters(layer, "gate")
        weight = torch.cat([gate_weight, weight])
        bias = torch.cat([gate_bias, bias])
    elif block.activation is swiglu:
        # z * sigmoid(a * z) is silu(a * z) / a, which is a SwiGLU whose value branch is constant.
        weight = torch.cat([GELU_SLOPE * weight, torch.zeros_like(weight)])
        bias = torch.cat([GELU_SLOPE * bias, torch.full_like(bias, 1 / GELU_SLOPE)])
    _set_parameters(block.fc1, weight, bias)
    _set_parameters(block.fc2, *_get_parameters(layer, "down"))


def _compute_rope_permutation(weights: ViTWeights) -> Tensor:
    """Return the `[D]` indices that put DINOv3's query and key channels in VECA's RoPE order.

    DINOv3 pairs the two halves of a head, with y first. VECA pairs adjacent channels, with x first.
    """
    indices = torch.arange(weights.arch.embed_dims)
    indices = indices.view(weights.num_heads, 2, 2, -1)  # [head, half, axis, frequency]
    return indices.flip(2).permute(0, 2, 3, 1).flatten()


def _get_parameters(tensors: Mapping[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    """Return a module's weight and bias, with its LayerScale folded in. An absent bias is zero."""
    weight = tensors[f"{name}.weight"]
    bias = tensors.get(f"{name}.bias", weight.new_zeros(len(weight)))
    scale = tensors.get(f"{name}_scale")
    if scale is None:
        return weight, bias
    return scale[:, None] * weight, scale * bias


def _set_parameters(module: nn.Module, weight: Tensor, bias: Tensor) -> None:
    module.load_state_dict(dict(weight=weight, bias=bias))
