"""Semantic segmentation: a pretrained U-Net, and the model of `fit` without its ViT."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from mmveca.config.plan_settings import DETAIL_LR_MULTIPLIER
from mmveca.config.plans import read_base_config
from mmveca.config.semantic_plans import WINDOW_OVERLAP, SemanticSettings
from mmveca.fitting.defaults import DETAIL_WEIGHTS
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.job import FitJob
from mmveca.fitting.plan import Choice, Plan
from mmveca.fitting.semantic.recipe import SemanticRecipe
from mmveca.heartbeat import announce_stage
from mmveca.predict.predictor import Predictor
from mmveca.research import unet

TIMED_IMAGE_SIZE = 2048
WARMUP_IMAGE_SIZE = 256
UNET_CHANNELS = 16  # Those of the last decoder block.


class BaselineRecipe(SemanticRecipe):
    """The data, augmentation and schedule of `fit`, for a model that has no ViT."""

    def choose_weights(self) -> Plan:
        reason = "the model has no ViT"
        return dict(
            backbone=Choice({}, reason),
            backbone_rate=Choice(None, reason),
            backbone_zoom=Choice(1, reason),
            frozen=Choice(-1, reason),
            keep_features=Choice(False, reason),
            probe=Choice(False, reason),
            detail=Choice(DETAIL_WEIGHTS, "as in `fit`"),
        )

    def choose_settings(self) -> Plan:
        plan = super().choose_settings()
        native = dict(window=plan["window"].value, overlap=WINDOW_OVERLAP)
        plan["native"] = Choice(native, "the windows that `fit` uses with cached features")
        return plan


class UNetRecipe(BaselineRecipe):
    """A U-Net on a pretrained ResNet-18."""

    def choose_settings(self) -> Plan:
        base_config = read_base_config(SemanticSettings).to_dict()
        head = dict(
            base_config["model"]["decode_head"],
            _delete_=True,
            type="FCNHead",
            num_convs=0,
            in_channels=UNET_CHANNELS,
            channels=UNET_CHANNELS,
            concat_input=False,
            dropout_ratio=0,
            num_classes=len(self.class_names),
            init_cfg=None,  # This keeps torch's default initialization of the classifier.
        )
        model = dict(backbone=dict(_delete_=True, type="SmpUNet"), detail=None, decode_head=head)
        multipliers = dict(base_config["optim_wrapper"]["paramwise_cfg"]["custom_keys"])
        multipliers["unet.encoder."] = dict(lr_mult=DETAIL_LR_MULTIPLIER)
        optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(multipliers, _delete_=True)))
        return super().choose_settings() | dict(
            custom_imports=Choice(dict(imports=["mmveca", unet.__name__]), "registers SmpUNet"),
            model=Choice(model, "the U-Net with a linear classifier"),
            optim_wrapper=Choice(optim_wrapper, "the encoder has the detail path's learning rate"),
        )


class DetailOnlyRecipe(BaselineRecipe):
    """The detail path and the decoder of `fit`, without the VECA backbone."""

    def choose_settings(self) -> Plan:
        plan = super().choose_settings()
        backbone = dict(
            _delete_=True,
            type="DetailPath",
            pretrained=plan["detail"].value,
            frozen_parts=plan["frozen_detail"].value,
        )
        model: dict[str, Any] = dict(backbone=backbone, detail=None)
        model["decode_head"] = dict(in_channels=[])
        plan["model"] = Choice(model, "the detail path replaces the backbone")
        return plan


RECIPES = {"veca": SemanticRecipe, "unet": UNetRecipe, "no-veca": DetailOnlyRecipe}
# The keys of a result that the table shows, with their headings.
COLUMNS = dict(mIoU="mIoU", minutes="minutes", seconds_a_scene=f"seconds for {TIMED_IMAGE_SIZE} px")


def list_models(task: str) -> list[str]:
    return list(RECIPES)


def create_job(flags: FitFlags, model_name: str) -> FitJob:
    return FitJob(flags, RECIPES[model_name])


def measure_job(job: FitJob, flags: FitFlags) -> dict[str, Any]:
    """Run `job`, and return its scores in percent, its length and its prediction time."""
    runner = job.run()
    minutes = (time.monotonic() - job.start_time) / 60
    metric = runner.val_evaluator.metrics[0]
    rows = metric.confusion.get_rows(metric.dataset_meta["classes"])
    iou_by_class = {name: iou for name, iou, *_ in rows}
    return dict(
        mIoU=float(np.nanmean(list(iou_by_class.values()))),
        by_class=iou_by_class,
        steps=runner.max_iters,
        minutes=minutes,
        seconds_a_scene=measure_prediction_seconds(job),
    )


@announce_stage("Timing a prediction")
def measure_prediction_seconds(job: FitJob) -> float:
    """Return the time that the job's model takes for one square image of `TIMED_IMAGE_SIZE`."""
    predictor = Predictor(
        job.directory.plan_path, job.directory.model_path, device=job.flags.device
    )
    band_stats = predictor.cfg.band_stats
    image = np.ones((TIMED_IMAGE_SIZE, TIMED_IMAGE_SIZE, band_stats["count"]), band_stats["dtype"])
    predictor(image[:WARMUP_IMAGE_SIZE, :WARMUP_IMAGE_SIZE])
    start_time = time.monotonic()
    predictor(image)
    return time.monotonic() - start_time
