"""Choosing the layers of a frozen backbone that the probe reads, by a trial on training crops.

A ViT's middle layers represent textures best, and its last layers represent objects best.
"""

from __future__ import annotations

from itertools import islice

import torch
import torch.nn.functional as F
from mmengine.runner import Runner
from torch import Tensor

from mmveca.fitting.defaults import RGB_BAND_COUNT
from mmveca.fitting.plan import Choice, Plan

MIN_LAYERS = 6
CROP_COUNT = 32
RIDGE_PENALTY = 0.03  # Per patch, for features of unit variance.
MIN_R2_GAIN = 0.06  # Of the late layer over the early one. docs/fit.md has typical gains.


def build_trial_plan(plan: Plan, layer_count: int) -> Plan:
    """Return a copy of `plan` whose backbone outputs one early and one late layer."""
    early_layer = layer_count // 3 - layer_count
    return plan | dict(
        layers=Choice((early_layer, -2), "the very last layer also does well on textures"),
        crop=Choice(2 * plan["crop"].value, "large enough to show whole objects"),
        batch=Choice(1, "to save memory"),
        backbone_zoom=Choice(1, "to save time"),
        workers=Choice(0, "to save time"),
    )


@torch.no_grad()
def choose_layers(runner: Runner, band_count: int) -> Plan:
    """Return the plan keys `layers` and `probe_leads`. `runner` must have the trial's plan."""
    features, class_fractions, folds = _collect_trial_data(runner)
    early_r2 = compute_ridge_r2(features[0], class_fractions, folds)
    late_r2 = compute_ridge_r2(features[1], class_fractions, folds)
    reason = f"in a trial, an early layer's R2 was {early_r2:.0%} and a late one's {late_r2:.0%}"
    if late_r2 - early_r2 > MIN_R2_GAIN:
        leads_reason = "True if the last layers are read and the backbone sees every band"
        return dict(
            layers=Choice((-4, -3, -2, -1), reason),
            probe_leads=Choice(band_count <= RGB_BAND_COUNT, leads_reason),
        )
    # For twelve layers, these are layers 3, 5, 7 and 9.
    layer_count = runner.backbone.num_layers
    middle_layers = tuple(-1 - layer_count * sixths // 6 for sixths in (4, 3, 2, 1))
    return dict(layers=Choice(middle_layers, f"{reason}, so the last layers are skipped"))


def _collect_trial_data(runner: Runner) -> tuple[Tensor, Tensor, Tensor]:
    """Return `[2, B, C, H, W]` features, `[B, classes, H, W]` class fractions and `[B]` folds."""
    model = runner.model.eval()
    model.backbone.init_weights()
    class_indices = torch.arange(model.num_classes)[:, None, None]
    features = []
    class_fractions = []
    image_paths = []
    for data in islice(runner.train_dataloader, CROP_COUNT):
        batch = model.data_preprocessor(data, True)
        (sample,) = batch["data_samples"]
        crop_features = torch.cat(model.extract_backbone_features(batch["inputs"]))
        masks = (sample.gt_sem_seg.data == class_indices).float()
        features.append(crop_features)
        class_fractions.append(F.interpolate(masks[None], crop_features.shape[2:], mode="area"))
        image_paths.append(sample.img_path)

    # Each image is one fold. If there is only one image, each crop is.
    if len(set(image_paths)) == 1:
        folds = torch.arange(CROP_COUNT)
    else:
        folds = torch.tensor([image_paths.index(path) for path in image_paths])
    return torch.stack(features, dim=1), torch.cat(class_fractions), folds


def compute_ridge_r2(feature_maps: Tensor, class_fractions: Tensor, folds: Tensor) -> float:
    """Return the cross-validated R squared of a ridge regression, as a mean over the classes.

    Args:
        feature_maps: `[B, C, H, W]` inputs.
        class_fractions: `[B, classes, H, W]` targets: how much of each patch each class covers.
        folds: `[B]` indices. Crops with the same index are held out together.
    """
    is_labelled = class_fractions.sum(dim=1) > 0
    patch_folds = folds[:, None, None].expand_as(is_labelled)[is_labelled]
    features = feature_maps.movedim(1, -1)[is_labelled].double()
    features = F.layer_norm(features.T, features.shape[:1]).T  # This standardizes each channel.
    targets = class_fractions.movedim(1, -1)[is_labelled].double()
    targets = targets - targets.mean(dim=0)

    gram = features.T @ features + RIDGE_PENALTY * len(features) * torch.eye(features.shape[1])
    moments = features.T @ targets
    predictions = torch.zeros_like(targets)
    for fold in patch_folds.unique():
        is_held_out = patch_folds == fold
        val_features = features[is_held_out]
        train_gram = gram - val_features.T @ val_features
        train_moments = moments - val_features.T @ targets[is_held_out]
        predictions[is_held_out] = val_features @ torch.linalg.solve(train_gram, train_moments)

    residual_squares = (predictions - targets).square().sum(dim=0)
    total_squares = targets.square().sum(dim=0)
    r2_by_class = 1 - residual_squares / total_squares
    return float(r2_by_class[total_squares > 0].mean().nan_to_num())
