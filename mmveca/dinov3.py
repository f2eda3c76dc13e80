"""DINOv3 as a backbone: the dense baseline for runs with the same recipes."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor

from mmveca.backbone import get_pretrained_source
from mmveca.checkpoints.layouts import get_state_dict
from mmveca.checkpoints.loading import list_state_mismatches
from mmveca.checkpoints.reading import read_checkpoint
from mmveca.config_tree import InitConfig
from mmveca.console import get_logger
from mmveca.errors import WeightsError, format_truncated_list, import_optional
from mmveca.nn.network import compute_layer_depth

WEIGHTS_URL = "https://huggingface.co/timm/vit_base_patch16_dinov3.lvd1689m"
STEM_NAMES = ("patch_embed", "cls_token", "reg_token")


@MODELS.register_module()
class TimmDINOv3(BaseModule):
    """timm's DINOv3 ViT, which returns normalized `[B, D, rows, columns]` feature maps.

    Args:
        model_name: timm's name for the model.
        out_indices: The layers to return.
        init_cfg: `dict(type="Pretrained", checkpoint=FILE)`, with timm's `model.safetensors`.
        **options: Passed to `timm.create_model`, such as `drop_path_rate`.
    """

    is_init: bool

    def __init__(
        self,
        model_name: str = "vit_base_patch16_dinov3",
        *,
        out_indices: Sequence[int] = (-1,),
        init_cfg: InitConfig = None,
        **options: object,
    ) -> None:
        super().__init__(init_cfg)
        timm = import_optional("timm", "The DINOv3 backbone", extra="benchmark")
        self.vit = timm.create_model(model_name, pretrained=False, num_classes=0, **options)
        self.out_indices = [index % len(self.vit.blocks) for index in out_indices]

    def init_weights(self) -> None:
        """Load the checkpoint that `init_cfg` names, once."""
        if self.is_init:
            return
        source = get_pretrained_source(self.init_cfg)
        if source:
            self._load_weights(source)
        self.is_init = True

    def _load_weights(self, source: str) -> None:
        state_dict = get_state_dict(read_checkpoint(source))
        mismatches = list_state_mismatches(self.vit.state_dict(), state_dict)
        if mismatches:
            summary = format_truncated_list(mismatches, 4, "; ")
            raise WeightsError(
                f"{source} does not fit timm's DINOv3: {summary}. "
                f"Use model.safetensors from {WEIGHTS_URL}."
            )
        self.vit.load_state_dict(state_dict)
        get_logger().info(f"Loaded {len(state_dict)} backbone tensors from {source}.")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return one feature map for each of `out_indices`, from `[B, 3, H, W]` images."""
        height, width = images.shape[-2:]
        patch_size = self.vit.patch_embed.patch_size[0]
        images = F.pad(images, (0, -width % patch_size, 0, -height % patch_size))
        sorted_indices = sorted(set(self.out_indices))  # the order in which timm returns them
        outputs = self.vit.forward_intermediates(
            images, indices=sorted_indices, norm=True, intermediates_only=True
        )
        return tuple(outputs[sorted_indices.index(index)] for index in self.out_indices)

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """Return a parameter's depth and the number of depths, for layer-wise decay."""
        return compute_layer_depth(param_name, f"{prefix}vit.", len(self.vit.blocks), STEM_NAMES)
