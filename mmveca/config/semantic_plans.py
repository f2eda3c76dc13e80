"""The plan keys of `mmveca fit --task semantic`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmveca.config.plan_settings import MAX_CROP_ZOOM, CropSettings

WINDOW_OVERLAP = 1 / 16
PROBE_LR_MULTIPLIER = 0.5


@dataclass(frozen=True)
class SemanticSettings(CropSettings):
    """The plan keys for semantic segmentation."""

    BASE_CONFIG = "_base_/fit.py"

    backbone_zoom: int
    probe: bool
    probe_leads: bool

    def build_config(self) -> dict[str, Any]:
        config = super().build_config()
        if self.probe:
            multipliers = config["optim_wrapper"]["paramwise_cfg"]["custom_keys"]
            multipliers["conv_seg_probe"] = dict(lr_mult=PROBE_LR_MULTIPLIER)
        if self.keep_features:
            config["native"] = dict(window=self.window, overlap=WINDOW_OVERLAP)
        else:
            config["native"] = dict(window=self.crop)
        return config

    def build_model(self) -> dict[str, Any]:
        return super().build_model() | dict(
            scale=self.scale,
            backbone_zoom=self.backbone_zoom,
            data_preprocessor=dict(size=(self.crop, self.crop)),
            decode_head=dict(probe=self.probe, probe_leads=self.probe_leads, channels=self.width),
        )

    def build_pipeline(self) -> list[dict[str, Any]]:
        return [
            dict(type="LoadCrop", around_classes=self.around_classes, zoom=MAX_CROP_ZOOM),
            dict(type="RandomTurn", upright=self.upright),
            dict(type="JitterBands"),
            dict(type="PackSegInputs", meta_keys=("img_path", "img_shape", "crop", "turn")),
        ]
