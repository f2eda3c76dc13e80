"""Masks that encode each class as a color, and the `class_colors` key."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    one_stack,
    run_command,
    run_failing_command,
    save_image,
    write_segmentation_dataset,
    write_small_config,
)

import mmveca

# The color of each of the generated masks' seven values.
PALETTE = np.array(
    [[9, 9, 9], [60, 16, 152], [132, 41, 246], [255, 255, 255], [1, 2, 3], [1, 2, 3], [1, 2, 3]],
    np.uint8,
)
CLASS_COLORS = {"#3C1098": "sky", "#8429f6": "ground", 255: "sun", "other": "ignore"}
CLASS_NAMES_OPTION = "class_names=none,sky,ground,sun,a,b,c"


def read_histogram(config, *flags):
    """Run `check_data`, and return (class name, pixel count) for each class of each split."""
    output = run_command("check_data", config, *flags)
    return re.findall(r"^  (\w+) +([\d,]+)", output, re.MULTILINE)


@pytest.fixture
def masks(seed_and_change_directory):
    """Write a dataset of index masks, and return each mask's values by its path."""
    root = write_segmentation_dataset(Path("data/custom"), ("train", "val"))
    return {path: np.array(Image.open(path)) for path in sorted(root.glob("annotations/*/*"))}


def save_as_rgb(masks):
    for path, labels in masks.items():
        save_image(PALETTE[labels], path)


def save_with_different_palettes(masks):
    """Save the same colors as `save_as_rgb`, with the palette rotated differently in each file."""
    for shift, (path, labels) in enumerate(masks.items()):
        image = Image.fromarray((labels + shift) % len(PALETTE))
        image.putpalette(np.roll(PALETTE, shift, axis=0).ravel().tolist())
        save_image(image, path)


@pytest.mark.parametrize("config", ["upernet_veca_b_custom", "upernet_veca_b_raster"])
@pytest.mark.parametrize(
    ("save_masks", "cause"),
    [(save_as_rgb, "#3C1098 "), (save_with_different_palettes, "cannot be the labels")],
)
def test_color_masks_need_class_colors_and_the_error_provides_it(masks, save_masks, cause, config):
    index_rows = read_histogram(config, "--cfg-options", CLASS_NAMES_OPTION)
    expected_rows = [row for row in index_rows if row[0] in CLASS_COLORS.values()]
    save_masks(masks)
    message = run_failing_command("check_data", config, "--cfg-options", CLASS_NAMES_OPTION)
    assert cause in message
    assert message.count("class_colors = ") <= 2  # once for each split

    suggested_line = message.splitlines()[-1].strip()
    Path("pasted.py").write_text(f'_base_ = "mmveca::{config}.py"\n{suggested_line}')
    assert len(read_histogram("pasted.py")) == 8
    assert read_histogram(config, "--cfg-options", f"class_colors={CLASS_COLORS}") == expected_rows


@one_stack
def test_binary_mask_trains_with_the_suggested_class_colors_as_its_palette(masks, tmp_path):
    for path, labels in masks.items():
        save_image(255 * (labels > 2).astype(np.uint8), path)
    config = write_small_config("upernet_veca_b_custom", tmp_path, class_names=["no", "yes"])
    suggested_line = run_failing_command("train", config).splitlines()[1].strip()
    assert suggested_line == "class_colors = {0: 'no', 255: 'yes'}"

    config.write_text(f"{config.read_text()}\n{suggested_line}\n")
    run_command("train", config, "--max-iters", 1)
    palette = mmveca.Predictor("run/config.py", "run/iter_1.pth").palette
    assert palette.tolist() == [[0, 0, 0], [255, 255, 255]]

    message = run_failing_command("check_data", config, "--cfg-options", "class_colors=[0,254]")
    assert "lacks them" in message
