"""Extraction of a VECA backbone from a checkpoint of any layout, and inference of its options."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mmveca.checkpoints import authors
from mmveca.checkpoints.reading import Checkpoint, get_mmveca_metadata
from mmveca.config_tree import Options
from mmveca.distill.vit_file import holds_vit
from mmveca.errors import WeightsError, format_truncated_list
from mmveca.nn.arch import ARCHS
from mmveca.nn.network import EXTENSION_OPTIONS, read_norm_eps
from mmveca.weight_files.tensor_file import flatten_tensors

# With EMA, `state_dict` has the averaged weights, so `ema_state_dict` is never needed.
STATE_DICT_KEYS = ("state_dict", "student", "model")
# The options that a config inherits from its pretrained weights.
INHERITED_OPTIONS = (
    "arch",
    "max_cores",
    "patch_norm",
    "still_periods",
    "window",
    *EXTENSION_OPTIONS,
)
GLOBAL_TOKENS_KEY = "cores.global_tokens"  # Only a network with gathered core tokens has it.
PATCH_KERNEL_KEY = "patch_embed.proj.weight"
POSITION_TABLE_KEY = "patch_embed.pos_embed"
LOCAL_KERNEL_INFIX = ".attn.local."
# This matches keys that only a VECA backbone has, and captures the backbone's prefix.
BACKBONE_KEY_PATTERN = re.compile(
    r"(.*\.)?(?:cores\.(?:global_)?tokens|query_token_chunks\.0|blocks\.0\.norm_attn\.weight)"
)


def get_state_dict(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the model's tensors in `checkpoint`, which may itself be a state dict."""
    state = checkpoint
    for key in STATE_DICT_KEYS:
        if isinstance(checkpoint.get(key), dict):
            state = checkpoint[key]
            break
    return {str(key): value for key, value in state.items() if isinstance(value, Tensor)}


def needs_conversion(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` holds a pretrained ViT, and no VECA backbone."""
    has_veca_keys = any(map(BACKBONE_KEY_PATTERN.fullmatch, flatten_tensors(checkpoint)))
    return not has_veca_keys and holds_vit(checkpoint)


def has_converted_backbone(checkpoint: Checkpoint) -> bool:
    """Return whether the backbone has tensors that only the conversion of a pretrained ViT adds."""
    keys = get_state_dict(checkpoint)
    return any(GLOBAL_TOKENS_KEY in key or LOCAL_KERNEL_INFIX in key for key in keys)


@dataclass
class StoredBackbone:
    """A backbone's tensors, and the metadata that its checkpoint stores.

    Attributes:
        source: The checkpoint's path or name, for messages.
        state: The tensors, under the keys of `VECANetwork.state_dict()`.
        has_authors_layout: Whether the keys were translated from the authors' layout.
        authors_config: The `config` of an authors' checkpoint, or an empty dict.
        stored_options: The `VECANetwork` options that mmveca stored, or an empty dict.
        source_model: The `name` of the ViT that the weights derive from, with its `license` and
            the number of distillation `steps` if they are stored, or an empty dict.
    """

    source: str
    state: dict[str, Tensor]
    has_authors_layout: bool
    authors_config: Options
    stored_options: Options
    source_model: Options

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, source: str) -> StoredBackbone:
        """Extract the only VECA backbone in `checkpoint`, or raise `WeightsError`."""
        prefix = _find_backbone_prefix(checkpoint, source)
        state = {
            key.removeprefix(prefix): tensor
            for key, tensor in get_state_dict(checkpoint).items()
            if key.startswith(prefix)
        }
        has_authors_layout = authors.is_authors_layout(state)
        authors_config = {}
        if has_authors_layout:
            state = authors.translate_state_dict(state, source)
            if isinstance(checkpoint.get("config"), dict):
                authors_config = checkpoint["config"]
        metadata = get_mmveca_metadata(checkpoint)
        return cls(
            source=source,
            state=state,
            has_authors_layout=has_authors_layout,
            authors_config=authors_config,
            stored_options=metadata.get("backbone") or {},
            source_model=metadata.get("teacher") or {},
        )

    @property
    def is_converted(self) -> bool:
        return has_converted_backbone(self.state)

    def get_stored_key(self, key: str) -> str:
        """Return the name that the tensor `self.state[key]` has in the file."""
        if self.has_authors_layout:
            return authors.get_authors_key(key)
        return key

    def infer_inherited_options(self, default_num_heads: int | None = None) -> dict[str, Any]:
        """Return the subset of `infer_options` that a config inherits from these weights."""
        names = set(INHERITED_OPTIONS)
        if self.is_converted:
            names.add("patch_size")
        options = self.infer_options(default_num_heads)
        return {name: value for name, value in options.items() if name in names}

    def infer_options(self, default_num_heads: int | None) -> dict[str, Any]:
        """Return the options of the `VECANetwork` that these weights belong to.

        `default_num_heads` applies if neither the file nor a published architecture gives one.
        """
        width = self._infer_size(r".*norm\w*\.weight", 0, "final_norm.weight")
        fc2_inputs = self._infer_size(r"blocks\.\d+\.fc2\.weight", -1, "blocks.0.fc2.weight")
        fc1_outputs = self._infer_size(r"blocks\.\d+\.fc1\.weight", 0, "blocks.0.fc1.weight")
        depth = self._count_blocks()
        num_heads = self._infer_num_heads(width, depth, fc2_inputs, default_num_heads)
        options = {
            **self.stored_options,
            **authors.translate_config(self.authors_config, width // num_heads),
            **self._infer_patch_embed_options(),
            **self._infer_core_options(),
            "arch": dict(
                embed_dims=width,
                num_layers=depth,
                num_heads=num_heads,
                feedforward_channels=fc2_inputs,
            ),
            "feedforward": "gelu" if fc1_outputs == fc2_inputs else "swiglu",
            "norm_eps": read_norm_eps(self.state),
            "local_kernel": 0,
            "projection_dims": None,
        }
        if "gelu_tanh" in self.state:
            options["feedforward"] = "gelu_tanh"
        if any(LOCAL_KERNEL_INFIX in key for key in self.state):
            pattern = r"blocks\.\d+\.attn\.local\.conv\.weight"
            options["local_kernel"] = self._infer_size(pattern, -1, "blocks.0.attn.local.conv")
        if any(key.startswith("output_proj.") for key in self.state):
            options["projection_dims"] = self._infer_size(r"output_proj\..*", 0, "output_proj")
        if "head_layout" in self.state:
            options["still_periods"] = [int(count) for count in self.state["head_layout"][1:]]
        return options

    def _infer_patch_embed_options(self) -> dict[str, Any]:
        kernel = self.state.get(PATCH_KERNEL_KEY)
        if kernel is not None and kernel.shape[2:3] != kernel.shape[3:]:
            raise WeightsError(
                f"In {self.source}, {PATCH_KERNEL_KEY} is {list(kernel.shape)}, not [width, "
                "channels, patch_size, patch_size]. Use a complete checkpoint."
            )
        options = dict(
            patch_size=self._infer_size(PATCH_KERNEL_KEY, -1, PATCH_KERNEL_KEY),
            in_channels=self._infer_size(PATCH_KERNEL_KEY, 1, PATCH_KERNEL_KEY),
            patch_norm=any(key.startswith("patch_embed.norm.") for key in self.state),
            position_antialias="patch_embed.antialiased" in self.state,
            position_table=0,
        )
        if POSITION_TABLE_KEY in self.state:
            options["position_table"] = self._infer_size(POSITION_TABLE_KEY, -1, POSITION_TABLE_KEY)
        return options

    def _infer_core_options(self) -> dict[str, Any]:
        if GLOBAL_TOKENS_KEY in self.state:
            token_count = self._infer_size(GLOBAL_TOKENS_KEY, 0, GLOBAL_TOKENS_KEY)
            has_class_token = token_count > 0 and "registers_only" not in self.state
            return dict(gathered_cores=True, global_tokens=token_count, class_token=has_class_token)
        max_cores = self._infer_size(r"cores\.tokens", 0, "cores.tokens")
        return dict(gathered_cores=False, global_tokens=1, class_token=True, max_cores=max_cores)

    def _infer_size(self, key_pattern: str, axis: int, example_key: str) -> int:
        """Return the most common size along `axis` of the tensors that match `key_pattern`.

        With the majority's size, strict loading later reports the one tensor that differs.
        """
        sizes = Counter(
            tensor.shape[axis]
            for key, tensor in self.state.items()
            if re.fullmatch(key_pattern, key) and tensor.ndim > max(axis, 0)
        )
        if not sizes:
            raise WeightsError(
                f"In {self.source}, {self.get_stored_key(example_key)} is missing or has the wrong "
                "shape. Use a complete checkpoint."
            )
        return sizes.most_common(1)[0][0]

    def _count_blocks(self) -> int:
        matches = [re.match(r"blocks\.(\d+)\.", key) for key in self.state]
        return 1 + max(int(match[1]) for match in matches if match)

    def _infer_num_heads(
        self, width: int, depth: int, feedforward_channels: int, default: int | None
    ) -> int:
        if "head_layout" in self.state:
            return int(self.state["head_layout"][0])
        if "num_heads" in self.authors_config:
            return int(self.authors_config["num_heads"])
        sizes = (width, depth, feedforward_channels)
        for arch in ARCHS.values():
            if sizes == (arch.embed_dims, arch.num_layers, arch.feedforward_channels):
                return arch.num_heads
        if default and width % (4 * default) == 0:  # 2D RoPE needs a multiple of 4 per head.
            return default
        raise WeightsError(
            f"{self.source} (width {width}, {depth} layers) matches no published architecture and "
            "does not store its head count. Call load_backbone(path, num_heads=...), or set "
            "arch=dict(...) in the config."
        )


def _find_backbone_prefix(checkpoint: Checkpoint, source: str) -> str:
    """Return the prefix of the backbone's state-dict keys, such as `"module.backbone."`."""
    state = get_state_dict(checkpoint)
    matches = [BACKBONE_KEY_PATTERN.fullmatch(key) for key in state]
    prefixes = sorted({match[1] or "" for match in matches if match})
    if not prefixes:
        keys = format_truncated_list(list(state or checkpoint), 3) or "none"
        raise WeightsError(
            f"{source} holds no VECA backbone; its keys are {keys}. Use the authors' file, a "
            "checkpoint of a model with a VECA backbone, or a ViT with Meta's or timm's keys."
        )
    if len(prefixes) > 1:
        raise WeightsError(
            f"{source} holds several VECA backbones, under the prefixes {prefixes}. Save one of "
            "them as a separate state dict."
        )
    return prefixes[0]
