"""The attributes and methods that code written for timm's vision transformers uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmveca.errors import OptionError
from mmveca.nn.network import VECANetwork, parse_layer_indices
from mmveca.nn.tokens import split_tokens
from mmveca.option_checks import validate_choice, validate_integer

LayerIndices = int | Sequence[int] | None


class FeatureInfo(list[dict[str, Any]]):
    """One dict for each layer, as in timm's ViTs, with the accessors of timm's `FeatureInfo`.

    An accessor's `idx` is one layer or a list of layers, and defaults to `out_indices`.
    """

    def __init__(self, layers: Sequence[dict[str, Any]], out_indices: Sequence[int]) -> None:
        super().__init__(layers)
        self.out_indices = tuple(out_indices)

    def get_dicts(self, keys: Sequence[str] | None = None, idx: LayerIndices = None) -> Any:
        if isinstance(idx, int):
            return {key: self[idx][key] for key in keys or self[idx]}
        indices = self.out_indices if idx is None else idx
        return [self.get_dicts(keys, index) for index in indices]

    def get(self, key: str, idx: LayerIndices = None) -> Any:
        if isinstance(idx, int):
            return self[idx][key]
        return [layer[key] for layer in self.get_dicts(idx=idx)]

    def channels(self, idx: LayerIndices = None) -> Any:
        return self.get("num_chs", idx)

    def reduction(self, idx: LayerIndices = None) -> Any:
        return self.get("reduction", idx)

    def module_name(self, idx: LayerIndices = None) -> Any:
        return self.get("module", idx)


class TimmCompatibleNetwork(VECANetwork):
    """A `VECANetwork` with the feature extraction interface of timm's `VisionTransformer`."""

    @property
    def feature_info(self) -> FeatureInfo:
        """The name, the width and the stride of each layer's output."""
        sizes = dict(num_chs=self.embed_dims, reduction=self.patch_size)
        layers = [
            dict(module=f"blocks.{index}", index=index, **sizes) for index in range(self.num_layers)
        ]
        return FeatureInfo(layers, self.out_indices)

    @property
    def num_prefix_tokens(self) -> int:
        """The number of class and register tokens, which precede the patches in the outputs.

        Of learned core tokens only the first counts, which is the global feature. The number of
        the others changes with each training step.
        """
        return self.global_tokens

    @property
    def embed_dim(self) -> int:
        return self.embed_dims

    @property
    def num_features(self) -> int:
        return self.embed_dims

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """The input's constraints. Omitted keys, such as `mean`, have timm's defaults."""
        return dict(fixed_input_size=False)

    def forward_features(self, x: Tensor) -> Tensor:
        """Return the last layer's `[B, num_prefix_tokens + N, D]` tokens, after the final norm."""
        return self.forward_intermediates(x, indices=1, output_fmt="NLC")[0]

    def forward_intermediates(
        self,
        x: Tensor,
        indices: LayerIndices = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        output_dict: bool = False,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        """Return the final tokens and a list of the selected layers' patches, in layer order.

        Args:
            x: Normalized `[B, C, H, W]` images, which are padded to a multiple of `patch_size`.
            indices: None selects all layers, a number the last so many, and a list those layers.
            return_prefix_tokens: Pair each layer's patches with its `[B, num_prefix_tokens, D]`
                tokens, if the network has any.
            norm: Apply the final norm to the selected layers too.
            stop_early: Run no layer after the last selected one, which gives the final tokens.
            output_fmt: `NCHW` for `[B, D, rows, columns]`, or `NLC` for `[B, N, D]`.
            intermediates_only: Return only the list.
            output_dict: Return a dict of `image_features`, `image_intermediates` and
                `image_intermediates_prefix`.
            attn_mask: It must be None, and `is_causal` must be False.
        """
        if attn_mask is not None or is_causal:
            raise OptionError(
                "VECA supports neither attn_mask nor is_causal, because its patches attend through "
                "core tokens that mix the whole image. Leave both out."
            )
        validate_choice("output_fmt", output_fmt, ("NCHW", "NLC"))
        selected_indices = self._select_layers(indices)
        final_index = self.num_layers - 1
        if stop_early or intermediates_only:
            final_index = selected_indices[-1]
        outputs, grid = self._run_layers(x, (*selected_indices, final_index), "all", norm=False)
        *layer_outputs, final_tokens = outputs
        patch_count = grid.rows * grid.columns

        features = []
        prefixes = []
        for tokens in layer_outputs:
            if norm:
                tokens = self.final_norm(tokens)
            leading_tokens, patches = split_tokens(tokens, tokens.shape[1] - patch_count)
            if output_fmt == "NCHW":
                patches = patches.mT.unflatten(2, (grid.rows, grid.columns)).contiguous()
            features.append(patches)
            prefixes.append(leading_tokens[:, : self.num_prefix_tokens])

        result: dict[str, Any] = dict(image_intermediates=features)
        if return_prefix_tokens and self.num_prefix_tokens:
            if output_dict:
                result["image_intermediates_prefix"] = prefixes
            else:
                result["image_intermediates"] = list(zip(features, prefixes, strict=True))
        if not intermediates_only:
            parts = (final_tokens[:, : self.num_prefix_tokens], final_tokens[:, -patch_count:])
            result["image_features"] = self.final_norm(torch.cat(parts, dim=1))
        if output_dict:
            return result
        if intermediates_only:
            return result["image_intermediates"]
        return result["image_features"], result["image_intermediates"]

    def _select_layers(self, indices: LayerIndices) -> list[int]:
        """Convert timm's `indices` to distinct layer indices in ascending order."""
        if indices is None:
            indices = self.num_layers
        if isinstance(indices, Sequence):
            return sorted(set(parse_layer_indices("indices", indices, self.num_layers)))
        count = validate_integer("As a number of last layers, indices", indices, 1, self.num_layers)
        return list(range(self.num_layers - count, self.num_layers))
