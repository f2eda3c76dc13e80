"""The keys that all plans of `mmveca fit` have, and the mmengine keys that they determine."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

WARMUP_DIVISOR = 20  # The warm-up takes `steps // WARMUP_DIVISOR` steps.
MIN_WARMUP_STEPS = 2
LOG_LINE_COUNT = 20
MAX_CROP_ZOOM = 1.25
DETAIL_LR_MULTIPLIER = 0.5


@dataclass(frozen=True)
class PlanSettings:
    """The plan keys that all tasks share. A task's subclass adds the model and the pipeline."""

    BASE_CONFIG: ClassVar[str]  # A path within `configs/`.

    train: dict[str, Any]
    val: dict[str, Any]
    steps: int
    batch: int
    workers: int
    rate: float
    backbone_rate: float | None
    bf16: bool
    fused: bool
    checkpoints: int
    validations: int

    def build_config(self) -> dict[str, Any]:
        """Return the mmengine keys that override `BASE_CONFIG`."""
        return dict(
            train_dataloader=dict(
                batch_size=self.batch, num_workers=self.workers, dataset=dict(self.train)
            ),
            val_dataloader=dict(dataset=dict(self.val)),
            test_dataloader=dict(dataset=dict(self.val)),
            recipe=dict(batch_size=self.batch),
            optim_wrapper=dict(
                type="Bfloat16OptimWrapper" if self.bf16 else "OptimWrapper",
                optimizer=dict(lr=self.rate, fused=self.fused),
                paramwise_cfg=dict(backbone_lr=self.backbone_rate),
            ),
            param_scheduler=self._build_schedulers(),
            train_cfg=dict(
                max_iters=self.steps, val_interval=math.ceil(self.steps / self.validations)
            ),
            default_hooks=dict(
                checkpoint=dict(interval=math.ceil(self.steps / self.checkpoints)),
                logger=dict(interval=math.ceil(self.steps / LOG_LINE_COUNT)),
            ),
        )

    def _build_schedulers(self) -> list[dict[str, Any]]:
        """Return a linear warm-up, followed by a linear decay to zero."""
        warmup_steps = max(self.steps // WARMUP_DIVISOR, MIN_WARMUP_STEPS)
        decay_end = max(self.steps, warmup_steps + 1)
        return [
            dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=warmup_steps),
            dict(type="PolyLR", power=1.0, by_epoch=False, begin=warmup_steps, end=decay_end),
        ]


@dataclass(frozen=True)
class CropSettings(PlanSettings, ABC):
    """The plan keys of the tasks that train a backbone and a detail path on crops."""

    backbone: dict[str, Any]
    frozen: int
    layers: tuple[int, ...] | None
    cores: list[int]
    scale: float
    detail: str | None
    frozen_detail: list[str]
    width: int
    keep_features: bool
    window: list[int]
    crop: int
    images: tuple[int, int, int] | None
    upright: bool
    around_classes: float

    def build_config(self) -> dict[str, Any]:
        config = super().build_config()
        config["model"] = self.build_model()
        dataset = config["train_dataloader"]["dataset"]
        dataset["pipeline"] = self.build_pipeline()
        dataset["indices"] = list(range(*self.images)) if self.images else None
        multipliers = {"resnet.": dict(lr_mult=DETAIL_LR_MULTIPLIER)}
        config["optim_wrapper"]["paramwise_cfg"]["custom_keys"] = multipliers
        config["custom_hooks"] = [dict(type="KeepFeatures")] if self.keep_features else []
        return config

    def build_model(self) -> dict[str, Any]:
        """Return the keys of the config's `model`."""
        return dict(
            backbone=dict(
                self.backbone,
                out_indices=self.layers,
                train_cores=self.cores,
                active_cores=max(self.cores),
                frozen_stages=self.frozen,
            ),
            detail=dict(pretrained=self.detail, frozen_parts=self.frozen_detail),
        )

    @abstractmethod
    def build_pipeline(self) -> list[dict[str, Any]]:
        """Return the training dataset's transforms."""
