"""The trial by which `fit` chooses the layers that its probe reads."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fit_support import (
    build_plan_runner,
    override_cpu_defaults,
    run_fit,
    small_fit,  # noqa: F401
    write_short_plan,
)
from support import MICRO_ARCH, one_stack, record_calls, require_packages, save_image, write_tiff

import mmveca
from mmveca.fitting.semantic.layer_selection import compute_ridge_r2
from mmveca.nn import VECANetwork

# The colors at indices 0 and 2 are opposites, and so are those at 1 and 3.
COLORS = np.array([[200, 128, 56], [128, 200, 128], [56, 128, 200], [128, 56, 128]], np.uint8)
# The class of each color. No linear function of the color separates the second pair of classes.
LINEAR_CLASSES = np.uint8([0, 0, 1, 1])
XOR_CLASSES = np.uint8([0, 1, 0, 1])
MIDDLE_LAYERS = (1, 2, 3, 4)
LAST_LAYERS = (2, 3, 4, 5)
DEFAULT_LAYERS = (1, 2, 3, 5)
PRETRAINED_FLAGS = ("--pretrained", "deep.pth")


@pytest.fixture(autouse=True)
def deep_backbone():
    """Write a backbone that embeds each patch's mean color. Only layer 3 of six is nonlinear."""
    torch.manual_seed(0)
    arch = dict(MICRO_ARCH, num_layers=6)
    network = VECANetwork(arch, patch_size=16, max_cores=16, train_cores=1)
    for name, weight in network.named_parameters():
        if name.startswith("blocks.3.fc") and name.endswith("weight"):
            torch.nn.init.normal_(weight, std=0.3)
        elif name == "patch_embed.proj.weight":
            weight.data[:] = torch.randn(len(weight), 3, 1, 1) / 256
    torch.save(network.state_dict(), "deep.pth")


def write_tile_dataset(root, class_by_color, count=6, band_count=3):
    """Write images of 4 x 4 tiles in random `COLORS`."""
    rng = np.random.default_rng(len(root))
    for index in range(count):
        color_indices = rng.integers(0, 4, (4, 4)).repeat(48, axis=0).repeat(48, axis=1)
        if band_count == 3:
            save_image(COLORS[color_indices], Path(root, "images", f"{index}.png"))
        else:
            bands = COLORS.T[np.arange(band_count) % 3]
            write_tiff(f"{root}/images/{index}.tif", bands[:, color_indices])
        save_image(class_by_color[color_indices], Path(root, "masks", f"{index}.png"))


@one_stack
@pytest.mark.parametrize(
    ("class_by_color", "dataset_options", "freeze_backbone", "expected_layers", "probe_leads"),
    [
        (LINEAR_CLASSES, {}, True, MIDDLE_LAYERS, False),
        (XOR_CLASSES, {}, True, LAST_LAYERS, True),
        (XOR_CLASSES, dict(count=1), True, LAST_LAYERS, True),
        pytest.param(
            XOR_CLASSES,
            dict(band_count=5),
            True,
            LAST_LAYERS,
            False,
            marks=require_packages("rasterio"),
        ),
        (XOR_CLASSES, {}, False, DEFAULT_LAYERS, False),
    ],
    ids=["linear classes", "nonlinear classes", "one image", "five bands", "fine-tuned"],
)
def test_last_layers_are_chosen_if_they_predict_the_labels_better(
    monkeypatch, class_by_color, dataset_options, freeze_backbone, expected_layers, probe_leads
):
    override_cpu_defaults(monkeypatch, freeze_backbone=freeze_backbone)
    write_tile_dataset("d/train", class_by_color, **dataset_options)
    write_tile_dataset("d/val", class_by_color, **dict(dataset_options, count=1))
    write_short_plan(*PRETRAINED_FLAGS)
    model = build_plan_runner().model
    assert model.backbone.out_indices == expected_layers
    assert bool(model.decode_head.upsample) == probe_leads


@one_stack
def test_trial_reads_no_validation_image(monkeypatch):
    write_tile_dataset("d", XOR_CLASSES, count=10)
    crops = []
    record_calls(monkeypatch, "mmveca.data.sets.raster.LoadCrop.__call__", crops)
    write_short_plan(*PRETRAINED_FLAGS)
    read_names = {Path(crop["img_path"]).stem for crop in crops}
    assert read_names == set(Path("w/train.txt").read_text().split())
    assert len(read_names) < 10


@pytest.mark.parametrize(
    ("first_classes", "second_classes", "expected_layers"),
    [
        (XOR_CLASSES, np.uint8([0, 1, 2, 2]), LAST_LAYERS),
        pytest.param(LINEAR_CLASSES, XOR_CLASSES, MIDDLE_LAYERS, marks=one_stack),
    ],
    ids=["last", "middle"],
)
def test_fit_from_a_whole_model_keeps_its_layers(first_classes, second_classes, expected_layers):
    write_tile_dataset("d", first_classes)
    write_tile_dataset("other", second_classes)
    run_fit("--max-iters", 1, *PRETRAINED_FLAGS)
    run_fit("--max-iters", 1, "--pretrained", "w/model.pth", root="other")
    model = mmveca.Predictor("w/model.pth").model
    assert model.backbone.out_indices == expected_layers
    assert bool(model.decode_head.upsample) == (expected_layers == LAST_LAYERS)
    if expected_layers == LAST_LAYERS:  # The first model had two classes.
        assert model.decode_head.conv_seg_shares.shape == (3, 1, 1)


def test_ridge_r2_counts_only_what_generalizes_to_other_folds():
    first_class = torch.tensor([0.0, 1]).repeat(8, 1, 6, 3)
    absent_class = torch.zeros_like(first_class)
    class_fractions = torch.cat((first_class, 1 - first_class, absent_class), dim=1)
    class_fractions[:, :, 0] = 0  # One row has no labels.
    folds = torch.arange(8)
    assert compute_ridge_r2(first_class, class_fractions, folds) > 0.99
    one_channel_per_image = torch.eye(8)[:, :, None, None] * (2 * first_class - 1)
    assert compute_ridge_r2(one_channel_per_image, class_fractions, folds) < 0.05
    assert compute_ridge_r2(first_class, 0 * class_fractions, folds) == 0
