"""The plan keys of `mmveca fit --task classes`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmveca.config.plan_settings import PlanSettings

CROP_AREA_RANGE = (0.6, 1.0)  # of a training crop, as fractions of the image
MAX_CROP_STRETCH = 4 / 3
RESIZE_OPTIONS = dict(backend="pillow", interpolation="bicubic")


@dataclass(frozen=True)
class ClassificationSettings(PlanSettings):
    """The plan keys for image classification."""

    BASE_CONFIG = "_base_/fit_classes.py"

    backbone: dict[str, Any]
    frozen: int
    cores: list[int]
    keep_features: bool
    size: list[int]
    images_per_class: int | None

    def build_config(self) -> dict[str, Any]:
        config = super().build_config()
        backbone = dict(
            self.backbone,
            train_cores=self.cores,
            active_cores=max(self.cores),
            frozen_stages=self.frozen,
        )
        config["model"] = dict(backbone=backbone)

        # The whole image is resized, because a center crop can lose what determines its class.
        height, width = self.size
        resize = [dict(type="Resize", scale=(width, height), **RESIZE_OPTIONS)]
        for key in ("val_dataloader", "test_dataloader"):
            config[key]["num_workers"] = self.workers
            config[key]["dataset"]["pipeline"] = _build_pipeline(resize)
        train_transforms = self._build_augmentations()
        if self.keep_features:
            train_transforms = resize
            config["custom_hooks"] = [dict(type="KeepPooledFeatures")]
        config["train_dataloader"]["dataset"].update(
            pipeline=_build_pipeline(train_transforms), images_per_class=self.images_per_class
        )
        return config

    def _build_augmentations(self) -> list[dict[str, Any]]:
        height, width = self.size
        aspect_ratio = width / height
        crop = dict(
            type="RandomResizedCrop",
            scale=(height, width),
            crop_ratio_range=CROP_AREA_RANGE,
            aspect_ratio_range=(aspect_ratio / MAX_CROP_STRETCH, aspect_ratio * MAX_CROP_STRETCH),
            **RESIZE_OPTIONS,
        )
        return [crop, dict(type="RandomFlip", prob=0.5)]


def _build_pipeline(transforms: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [dict(type="LoadPhoto"), *transforms, dict(type="PackInputs")]
