"""Gathered attention in place of one call of `scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from mmveca.errors import OptionError
from mmveca.nn import dispatch
from mmveca.nn.gathered import get_initial_clusters
from mmveca.nn.patches import Grid
from mmveca.nn.runtime import attend
from mmveca.patching.pass_state import PassState, Settings

# The patch counts from which gathering with the default settings is faster than dense attention.
# In half precision, dense attention gains more than torch's form of gathered attention does.
MIN_CPU_PATCHES = 2000
MIN_CPU_HALF_PRECISION_PATCHES = 8000
MIN_GPU_PATCHES = 16_000
MIN_GPU_HALF_PRECISION_PATCHES = 40_000


def should_gather(
    settings: Settings, patch_count: int, tokens: Tensor, *, is_slow_half_precision: bool = False
) -> bool:
    """Return whether the user asked for gathering, or it is the faster attention for `tokens`.

    `is_slow_half_precision` means that attention runs in half precision and without the kernels.
    """
    if tokens.shape[0] == 0:
        return False
    if settings.is_explicit:
        return True
    if tokens.is_cpu and is_slow_half_precision:
        return patch_count >= MIN_CPU_HALF_PRECISION_PATCHES
    if tokens.is_cpu:
        return patch_count >= MIN_CPU_PATCHES
    if is_slow_half_precision:
        return patch_count >= MIN_GPU_HALF_PRECISION_PATCHES
    return patch_count >= MIN_GPU_PATCHES


class GatheringMode(TorchFunctionMode):
    """A thread-local context that replaces torch's attention function, for one attention module.

    Attributes:
        call_count: The number of calls of that function.
        clusters: The new cluster indices, or None if dense attention was the faster one.
    """

    def __init__(self, state: PassState, module_name: str) -> None:
        super().__init__()
        self.state = state
        self.module_name = module_name
        self.call_count = 0
        self.clusters: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention:
            self.call_count += 1
            output = self._gather(*args, **(kwargs or {}))
            if output is not None:
                return output
        return func(*args, **(kwargs or {}))

    def _gather(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """Return the `[B, H, T, d]` outputs for torch's arguments, or None to stay dense."""
        state = self.state
        self._check_shapes(query, key, value)
        # Under autocast, a rotation or a normalization leaves the queries and the keys in fp32.
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        _, num_heads, token_count, head_dims = query.shape
        grid = Grid(state.rows, state.columns, None, state.settings.core_count)
        first_tokens = value[:, :, 0].flatten(1)
        grid = dispatch.configure_gathering(
            grid, state.settings.window_side, first_tokens, num_heads
        )
        is_slow = query.dtype.itemsize == 2 and not dispatch.has_kernels(grid, query)
        if not should_gather(
            state.settings, state.patch_count, query, is_slow_half_precision=is_slow
        ):
            return None

        global_count = token_count - state.patch_count
        self._check_options(attn_mask, dropout_p, is_causal, global_count)
        if scale is not None and not math.isclose(scale, head_dims**-0.5):
            query = query * (scale * head_dims**0.5)
        clusters = state.clusters
        if clusters is None or clusters.shape[1] != num_heads:  # Pruning removes heads.
            clusters = get_initial_clusters(grid, state.batch_size, num_heads, first_tokens)
        outputs, self.clusters = dispatch.compute_attention(
            grid, query, key, value, clusters.to(query.device)
        )
        outputs = outputs.transpose(1, 2)
        if attn_mask is None or not global_count:
            return outputs
        global_mask = attn_mask[..., :global_count, :]
        global_outputs = attend(query[:, :, :global_count], key, value, global_mask)
        return torch.cat((global_outputs, outputs[:, :, global_count:]), dim=2)

    def _check_shapes(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        state = self.state
        if not query.shape == key.shape == value.shape:
            self._refuse(
                f"its queries are {list(query.shape)}, its keys {list(key.shape)} and its values "
                f"{list(value.shape)}, as in a hierarchical model or with shared heads"
            )
        if query.ndim != 4 or query.shape[0] != state.batch_size:
            self._refuse(
                f"it attends within windows: its queries are {list(query.shape)}, for a batch of "
                f"{state.batch_size} images"
            )
        if query.shape[2] < state.patch_count:
            self._refuse(
                f"it gets {query.shape[2]} tokens from {state.rows} x {state.columns} patches, as "
                "in a hierarchical model or with patch dropout. Set any patch_drop_rate to 0"
            )

    def _check_options(
        self, mask: Tensor | None, dropout: float, is_causal: bool, global_count: int
    ) -> None:
        if is_causal or (mask is not None and _affects_patches(mask, global_count)):
            self._refuse(
                "it has an attention mask or bias on the patches, which a core token cannot apply "
                "to its members separately. Pass no attention mask"
            )
        if dropout:
            self._refuse(
                f"it has an attention dropout of {dropout}. Create the model with "
                "attention_probs_dropout_prob, attention_dropout or attn_drop_rate set to 0"
            )

    def _refuse(self, cause: str) -> NoReturn:
        raise OptionError(
            f"patch_attention cannot replace {self.module_name}, because {cause}. The handle's "
            "remove() restores dense attention."
        )


def _affects_patches(mask: Tensor, global_count: int) -> bool:
    """Return whether `mask` changes any patch's attention. EoMT's masks only its query tokens."""
    if mask.requires_grad:
        return True
    if mask.shape[-2] > 1:
        mask = mask[..., global_count:, :]
    if mask.dtype == torch.bool:
        return not mask.all()
    lowest, highest = mask.aminmax(dim=-1)
    return bool((lowest != highest).any())  # The softmax cancels a constant.
