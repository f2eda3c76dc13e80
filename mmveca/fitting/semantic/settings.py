"""The rules that choose a segmentation plan from the dataset, the device and the weights."""

from __future__ import annotations

import numpy as np
import torch

from mmveca.arithmetic import round_up
from mmveca.config_tree import Options
from mmveca.fitting.defaults import (
    SIZE_MULTIPLE,
    choose_batch_size,
    choose_detail_weights,
    choose_frozen_detail,
    get_device_defaults,
    read_starting_weights,
)
from mmveca.fitting.plan import Choice, Plan
from mmveca.fitting.semantic.dataset_statistics import CANDIDATE_SCALES, DatasetStatistics

MIN_CROP_SIZE = 64
# In pixels. Downscaling keeps every class at least this thick, and a class below it counts as thin.
MIN_CLASS_THICKNESS = 12
MAX_THIN_FRACTION = 0.02  # Of a class's pixels, in structures that downscaling would blur.
# The `vertical_asymmetry` of street scenes is far above this, and that of aerial images far below.
MIN_UPRIGHT_ASYMMETRY = 0.25
# In pixels after scaling. A side up to `MAX_SINGLE_WINDOW_SIZE` is covered by one window.
WINDOW_SIZE = 384
MAX_SINGLE_WINDOW_SIZE = 512
# In pixels. At twice its size, such an image is about as large as DINOv2's training images.
MAX_ZOOMED_AREA = 320**2


def choose_hyperparameters(
    statistics: DatasetStatistics, device: torch.device, scale: Choice | None = None
) -> Plan:
    """Return the plan keys that follow from the dataset and the device.

    Args:
        scale: The scale of the model that training starts from, if it starts from a whole model.
    """
    defaults = get_device_defaults(device)
    short_side = int(np.median(statistics.image_sizes.min(axis=1)))
    if scale is None:
        scale = _choose_scale(statistics, short_side, defaults.crop)
    max_crop = max(round_up(short_side, SIZE_MULTIPLE), MIN_CROP_SIZE)
    crop = min(round(defaults.crop / scale.value), max_crop)
    median_size = np.median(statistics.image_sizes, axis=0)
    window = [_choose_window_side(side, scale.value) for side in median_size]
    zoom = _choose_backbone_zoom(statistics)
    use_probe = defaults.freeze_backbone or zoom.value > 1
    rarest_percent = 100 * statistics.rarest_class_fraction
    return dict(
        scale=scale,
        backbone_zoom=zoom,
        probe=Choice(use_probe, "a linear probe suits a frozen or a zoomed backbone"),
        probe_leads=Choice(False, "True suits a frozen backbone whose last layers are the best"),
        layers=Choice(None, "the backbone's output layers. None means the default ones"),
        crop=Choice(crop, f"for a {defaults.name}, and a median short side of {short_side} px"),
        window=Choice(window, "the backbone's input size, if its features are cached"),
        images=Choice(None, "None trains on all images"),
        upright=_choose_upright(statistics),
        around_classes=Choice(0.33, f"the rarest class has {rarest_percent:.2g}% of the labels"),
        batch=Choice(choose_batch_size(defaults.batch, device), "the crops per device"),
        frozen_detail=choose_frozen_detail(statistics.band_count, defaults),
        width=Choice(defaults.width, "the decoder's channels. Fewer allow more steps"),
        workers=Choice(defaults.workers, f"the data loader's processes for a {defaults.name}"),
        cores=Choice(defaults.cores, "the core counts to train with"),
        rate=Choice(2e-3, "the decoder's learning rate. The detail path uses half of it"),
        validations=Choice(defaults.validations, "the last one scores the final model"),
    )


def _choose_scale(statistics: DatasetStatistics, short_side: int, crop: int) -> Choice:
    thickness = statistics.min_thickness
    reason = f"the smallest that preserves thin structures. One class is {thickness:.0f} px thick"
    for scale, thin_fraction in zip(CANDIDATE_SCALES, statistics.max_thin_fractions, strict=True):
        is_thick_enough = scale * thickness >= MIN_CLASS_THICKNESS
        is_large_enough = scale * short_side >= 2 * crop
        if is_thick_enough and is_large_enough and thin_fraction <= MAX_THIN_FRACTION:
            return Choice(scale, reason)
    return Choice(1.0, reason)


def _choose_window_side(image_side: float, scale: float) -> int:
    """Return the window's size along one axis, in the image's pixels."""
    if image_side * scale <= MAX_SINGLE_WINDOW_SIZE:
        return round_up(image_side, SIZE_MULTIPLE / scale)
    return round(WINDOW_SIZE / scale)


def _is_upright(statistics: DatasetStatistics) -> bool:
    """Return whether rotation would change the images' meaning, as in street scenes."""
    return statistics.vertical_asymmetry > MIN_UPRIGHT_ASYMMETRY


def _choose_upright(statistics: DatasetStatistics) -> Choice:
    if _is_upright(statistics):
        return Choice(True, "the upper and lower halves have different classes, so no rotation")
    return Choice(False, "the upper and lower halves have similar classes, so crops are rotated")


def _choose_backbone_zoom(statistics: DatasetStatistics) -> Choice:
    # Images that are not upright are usually tiles of a large raster. They gain little from the
    # zoom, and their prediction must be fast.
    is_small = np.median(statistics.image_sizes.prod(axis=1)) <= MAX_ZOOMED_AREA
    if is_small and _is_upright(statistics) and statistics.min_thickness < MIN_CLASS_THICKNESS:
        return Choice(2, "these small images have thin objects. With 1, prediction is faster")
    return Choice(1, "2 suits small, upright images that have thin objects")


def choose_weights(pretrained: str | None, device: torch.device) -> Plan:
    """Return the plan keys that follow from `--pretrained`. They override the hyperparameters."""
    weights = read_starting_weights(pretrained, device)
    is_same_model = weights.model_config.get("decode_head", {}).get("type") == "UShapedHead"
    plan = weights.plan | choose_detail_weights(weights, is_same_model)
    if weights.source is None:
        plan["backbone_zoom"] = Choice(
            1, "random weights need more steps rather than finer patches"
        )
        plan["probe"] = Choice(False, "a linear probe gains nothing from random features")
    if is_same_model:
        plan |= _inherit_model_settings(weights.model_config)
    return plan


def _inherit_model_settings(model_config: Options) -> Plan:
    """Return the plan keys that give the architecture of a whole model of `fit`."""
    head_config = model_config["decode_head"]
    reason = "as in the pretrained model"
    return dict(
        scale=Choice(model_config.get("scale", 1.0), reason),
        backbone_zoom=Choice(model_config.get("backbone_zoom", 1), reason),
        probe=Choice(head_config.get("probe", False), reason),
        probe_leads=Choice(head_config.get("probe_leads", False), reason),
        width=Choice(head_config.get("channels", 16), reason),
    )
