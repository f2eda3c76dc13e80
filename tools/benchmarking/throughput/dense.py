"""timm's dense ViT as a backbone, for the baselines."""

from __future__ import annotations

from typing import Any

from mmengine.registry import MODELS
from torch import nn

from mmveca.dinov3 import TimmDINOv3
from mmveca.nn.block import DropPath


@MODELS.register_module()
class TimmViT(TimmDINOv3):
    """timm's plain ViT, whose table of positions is resampled to any image.

    Args:
        is_frozen: Train none of its weights.
        shares_layer_graph: Take our stochastic depth, so that one compiled layer serves all.
    """

    def __init__(
        self, *, is_frozen: bool = False, shares_layer_graph: bool = False, **options: Any
    ) -> None:
        super().__init__("vit_base_patch16_224", dynamic_img_size=True, **options)
        for block in self.vit.blocks if shares_layer_graph else ():
            for name in ("drop_path1", "drop_path2"):
                setattr(block, name, DropPath(getattr(getattr(block, name), "drop_prob", 0.0)))
        self.requires_grad_(not is_frozen)

    def get_compile_targets(self) -> list[tuple[nn.Module, str]]:
        return [(block, "forward") for block in self.vit.blocks]
