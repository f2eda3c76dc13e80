"""The classes that `fit` infers from the values in a dataset's masks."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from support import save_image, write_tiff

from mmveca.errors import DataError
from mmveca.fitting.semantic.classes import find_classes

# 32 x 32 pixels, in blocks of 4 x 4 that are numbered from 0 to 63.
BLOCKS = np.arange(64).reshape(8, 8).repeat(4, 0).repeat(4, 1)
RED = (255, 0, 0)
BLUE = (0, 0, 255)
ANTIALIASED_LINE = cv2.line(np.zeros((32, 32), np.uint8), (0, 3), (31, 22), 255, 2, cv2.LINE_AA)


def find_mask_classes(*masks, image=None, **options):
    """Save `masks` and infer their classes. Without `image`, each mask is also its own image."""
    samples = []
    for index, mask in enumerate(masks):
        mask_path = save_image(mask.astype(np.uint8), Path(f"{index}.png"))
        image_path = mask_path
        if image is not None:
            image_path = save_image(image.astype(np.uint8), Path("image.png"))
        samples.append((str(image_path), str(mask_path)))
    return find_classes(samples, options)


@pytest.mark.parametrize(
    ("mask", "expected_keys"),
    [
        (BLOCKS % 3, dict(class_names=["class 0", "class 1", "class 2"])),
        (np.where(BLOCKS > 50, 255, BLOCKS % 2), dict(class_names=["class 0", "class 1"])),
        (1 + BLOCKS % 2, dict(class_names=["class 1", "class 2"], reduce_zero_label=True)),
        (255 * (BLOCKS % 2), dict(class_colors={0: "background", 255: "foreground"})),
        (np.take([0, 128, 255], BLOCKS % 3), dict(class_names=["grey 0", "grey 128", "grey 255"])),
        (
            np.take([0, 9, 20, 255], BLOCKS % 4),
            dict(class_names=["class 0", "class 9", "class 20"]),
        ),
        (np.where(BLOCKS[..., None] > 9, RED, BLUE), dict(class_names=["FF0000", "0000FF"])),
    ],
    ids=["indices", "ignore", "one-based", "binary", "gray levels", "sparse indices", "colors"],
)
def test_classes_are_inferred_from_the_mask_values(mask, expected_keys):
    summary = find_mask_classes(mask)
    assert summary.config_keys.items() >= expected_keys.items()
    assert summary.pixel_counts.sum() == 32 * 32


@pytest.mark.parametrize(
    "mask", [ANTIALIASED_LINE, ANTIALIASED_LINE[..., None] * [1, 0, 0]], ids=["gray", "red"]
)
def test_antialiased_binary_mask_is_thresholded(mask):
    summary = find_mask_classes(mask)
    assert summary.config_keys["label_threshold"] == 128
    assert summary.pixel_counts.sum() == 32 * 32
    assert summary.pixel_counts[1] == np.count_nonzero(ANTIALIASED_LINE >= 128)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (4 * BLOCKS, "class_colors="),
        (np.dstack([BLOCKS, BLOCKS // 2, BLOCKS // 3]), "class_colors="),
        (0 * BLOCKS, "at least two classes"),
    ],
    ids=["many gray levels", "many colors", "one value"],
)
def test_ambiguous_mask_is_rejected_with_the_fix(mask, message):
    with pytest.raises(DataError, match=message):
        find_mask_classes(mask)


def make_instance_mask(object_count):
    """Return a mask in which the first odd blocks have the ids 1 to `object_count`."""
    is_object = (BLOCKS % 2 == 1) & (2 * object_count > BLOCKS)
    return np.where(is_object, (BLOCKS + 1) // 2, 0)


def test_instance_ids_are_not_taken_for_classes():
    masks = [make_instance_mask(3), make_instance_mask(4)]
    uniform_objects = 200 * (masks[1] > 0)
    with pytest.raises(DataError, match="number their objects"):
        find_mask_classes(*masks, image=uniform_objects)  # the masks' highest ids differ
    with pytest.raises(DataError, match="number their objects"):
        find_mask_classes(masks[0], image=uniform_objects)  # all objects have one appearance

    summary = find_mask_classes(masks[0], image=60 * masks[0])
    assert len(summary.config_keys["class_names"]) == 4
    summary = find_mask_classes(*masks, class_colors={"#000000": "background", "other": "object"})
    assert summary.pixel_counts[1] == 7 * 16


def test_large_raster_keeps_a_one_pixel_class_and_ignores_nodata():
    labels = np.ones((5000, 5000), np.uint8)
    labels[:100] = 0
    labels[3000:, 2000:] = 2
    labels[2777, 4321] = 3
    path = str(write_tiff("a.tif", labels, nodata=0, compress="lzw"))
    summary = find_classes([(path, path)], {})
    assert summary.config_keys["class_names"] == ["class 1", "class 2", "class 3"]
    assert summary.pixel_counts[[1, 2, 255]].tolist() == [6_000_000, 1, 500_000]
