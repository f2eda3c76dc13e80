"""The rules that choose a classification plan from the device and the weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from mmveca.config_tree import get_type_name
from mmveca.fitting.defaults import choose_head_weights, get_device_defaults, read_starting_weights
from mmveca.fitting.plan import Choice, Plan

HEAD_TYPE = "StandardizedLinearHead"


class ClassifierDefaults(NamedTuple):
    """The defaults of a classifier for one kind of device.

    Attributes:
        side_range: The limits of the square root of the input's area, in pixels.
    """

    side_range: tuple[int, int]
    batch: int


CPU_DEFAULTS = ClassifierDefaults(side_range=(128, 224), batch=32)
GPU_DEFAULTS = ClassifierDefaults(side_range=(224, 384), batch=32)


class TrainingLength(NamedTuple):
    """The passes over the images after which training ends early, and the limits of its steps."""

    epochs: int
    min_steps: int
    max_steps: int

    def compute_step_count(self, image_count: int, batch_size: int) -> int:
        step_count = math.ceil(self.epochs * image_count / batch_size)
        return min(max(step_count, self.min_steps), self.max_steps)


LINEAR_PROBE_LENGTH = TrainingLength(epochs=20, min_steps=300, max_steps=5_000)
FINE_TUNING_LENGTH = TrainingLength(epochs=50, min_steps=500, max_steps=10**6)
RANDOM_WEIGHTS_LENGTH = TrainingLength(epochs=300, min_steps=5_000, max_steps=10**7)


def get_classifier_defaults(device: torch.device) -> ClassifierDefaults:
    return CPU_DEFAULTS if device.type == "cpu" else GPU_DEFAULTS


def get_training_length(plan: Plan) -> TrainingLength:
    if plan["keep_features"].value:
        return LINEAR_PROBE_LENGTH
    if plan["backbone"].value.get("init_cfg"):
        return FINE_TUNING_LENGTH
    return RANDOM_WEIGHTS_LENGTH


def choose_hyperparameters(device: torch.device) -> Plan:
    """Return the plan keys that follow from the device."""
    defaults = get_device_defaults(device)
    return dict(
        images_per_class=Choice(None, "None trains on all images"),
        batch=Choice(get_classifier_defaults(device).batch, "the images per device"),
        workers=Choice(defaults.workers, f"the data loader's processes for a {defaults.name}"),
        cores=Choice(defaults.cores, "the core counts to train with"),
        rate=Choice(1e-3, "the head's learning rate"),
        validations=Choice(defaults.validations, "the last one scores the final model"),
    )


def choose_weights(pretrained: str | None, device: torch.device) -> Plan:
    """Return the plan keys that follow from `--pretrained`. They override the hyperparameters."""
    weights = read_starting_weights(pretrained, device)
    is_same_model = get_type_name(weights.model_config.get("head")) == HEAD_TYPE
    return weights.plan | choose_head_weights(weights, is_same_model)
