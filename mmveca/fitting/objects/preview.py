"""The table of classes and the image of sample objects that `fit` shows before it trains."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from tabulate import tabulate

from mmveca.data.labels.class_lists import normalize_class_name
from mmveca.data.labels.coco import CocoContent, CocoRecord, get_category_name
from mmveca.data.labels.cropped_masks import decode_crop
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.raster import Window
from mmveca.data.pixels.rgb import RGBFormat
from mmveca.fitting import preview
from mmveca.tasks import drawing

# In a tile's pixels. A window is chosen so that its typical object has the first size.
TYPICAL_OBJECT_SIZE = 16
MIN_VISIBLE_SIZE = 8
MIN_WINDOW_SIZE = 96  # in the image's pixels
SUBPIXEL_BITS = 4  # of the coordinates that `cv2.fillPoly` takes


def format_class_table(content: CocoContent, class_names: Sequence[str]) -> str:
    """Return a table of each class's objects, its images, and its median box size in pixels."""
    annotations_by_label = _group_by_label(content, class_names)
    rows = []
    for label, name in enumerate(class_names):
        objects = [item for item in annotations_by_label[label] if not item.get("iscrowd")]
        image_count = len({annotation["image_id"] for annotation in objects})
        median_size = "-"
        if objects:
            width, height = np.median([annotation["bbox"][2:] for annotation in objects], axis=0)
            median_size = f"{width:.0f} x {height:.0f}"
        rows.append((name, f"{len(objects):,}", f"{image_count:,}", median_size))
    return tabulate(rows, ("class", "objects", "images", "median size"), disable_numparse=True)


def write_preview(
    content: CocoContent,
    class_names: Sequence[str],
    image_directory: str,
    pixel_format: RGBFormat | BandStats,
    path: Path,
) -> None:
    """Write evenly spaced images with their objects, and a tile for each class that those lack.

    An annotation is drawn as its mask if it has a `segmentation`, and otherwise as its box.
    """
    palette = drawing.generate_palette(len(class_names))
    images_by_id = {image["id"]: image for image in content["images"]}
    annotations_by_label = _group_by_label(content, class_names)
    annotations_by_image = defaultdict(list)
    for label, class_annotations in annotations_by_label.items():
        for annotation in class_annotations:
            annotations_by_image[annotation["image_id"]].append({**annotation, "label": label})

    def draw_tile(image_id: int, focus: CocoRecord | None) -> preview.Tile:
        name = images_by_id[image_id]["file_name"]
        with open_image(os.path.join(image_directory, name), pages=pixel_format.pages) as raster:
            window = _choose_window(raster.size, focus)
            tile = preview.read_tile(pixel_format.create_reader(raster), window, name)
        _draw_objects(tile, window, annotations_by_image[image_id], palette)
        return tile

    def draw_example(label: int) -> preview.Tile:
        focus = _select_typical_object(annotations_by_label[label])
        assert focus is not None
        tile = draw_tile(focus["image_id"], focus)
        tile.positions.setdefault(label, (0, 0))  # A box without an area is drawn too.
        return tile

    image_ids = [image_id for image_id in images_by_id if image_id in annotations_by_image]
    image_ids = image_ids or list(images_by_id)
    tiles = []
    for index in preview.select_evenly(len(image_ids)):
        focus = _select_typical_object(annotations_by_image[image_ids[index]])
        tiles.append(draw_tile(image_ids[index], focus))
    labels = sorted(annotations_by_label, key=lambda label: len(annotations_by_label[label]))
    preview.add_missing_classes(tiles, labels, draw_example)
    preview.write_grid(tiles, class_names, palette, path)


def _group_by_label(
    content: CocoContent, class_names: Sequence[str]
) -> defaultdict[int, list[CocoRecord]]:
    """Return the annotations by their class's index. Those of other categories are left out."""
    labels_by_name = {normalize_class_name(name): label for label, name in enumerate(class_names)}
    labels_by_id = {
        category["id"]: labels_by_name.get(get_category_name(category))
        for category in content["categories"]
    }
    annotations_by_label = defaultdict(list)
    for annotation in content["annotations"]:
        label = labels_by_id[annotation["category_id"]]
        if label is not None:
            annotations_by_label[label].append(annotation)
    return annotations_by_label


def _compute_size(annotation: CocoRecord) -> float:
    """Return the side of a square with the area of the annotation's box."""
    return math.sqrt(math.prod(annotation["bbox"][2:]))


def _select_typical_object(annotations: Sequence[CocoRecord]) -> CocoRecord | None:
    """Return the annotation of median size, or None if there is none."""
    if not annotations:
        return None
    return sorted(annotations, key=_compute_size)[len(annotations) // 2]


def _choose_window(image_size: tuple[int, int], focus: CocoRecord | None) -> Window:
    """Return the whole image, or a part around `focus` if that would be too small to see."""
    if focus is None:
        return Window(0, 0, *image_size)
    x, y, width, height = focus["bbox"]
    side = max(_compute_size(focus) * preview.TILE_SIZE / TYPICAL_OBJECT_SIZE, MIN_WINDOW_SIZE)
    if max(image_size) <= side * TYPICAL_OBJECT_SIZE / MIN_VISIBLE_SIZE:
        return Window(0, 0, *image_size)
    return preview.get_window_around(image_size, (x + width / 2, y + height / 2), round(side))


def _draw_objects(
    tile: preview.Tile, window: Window, annotations: Sequence[CocoRecord], palette: np.ndarray
) -> None:
    """Draw the `annotations` that intersect `window` into `tile`, from the largest down."""
    tile_size = np.array(tile.pixels.shape[1::-1])
    scales = tile_size / (window.width, window.height)
    origin = np.array([window.left, window.top])
    for annotation in sorted(annotations, key=_compute_size, reverse=True):
        corners = (np.reshape(annotation["bbox"], (2, 2)).cumsum(axis=0) - origin) * scales
        if (corners[0] >= tile_size).any() or (corners[1] <= 0).any():
            continue
        color = palette[annotation["label"]]
        mask = _render_mask(annotation.get("segmentation"), origin, scales, tile_size)
        if mask.any():
            opacity = preview.FILL_OPACITY
            tile.pixels[mask] = (1 - opacity) * tile.pixels[mask] + opacity * color
            drawing.draw_outline(tile.pixels, mask, (0, 0), color)
            top, left = divmod(int(mask.argmax()), mask.shape[1])
        elif annotation.get("segmentation") and (corners != corners.clip(0, tile_size)).any():
            continue  # Only the box reaches into the window.
        else:
            # Clipping bounds the memory, and keeps an edge outside the window invisible.
            box = corners.clip(-preview.MARGIN, tile_size + preview.MARGIN).ravel()
            drawing.draw_box_outline(tile.pixels, box, color, thickness=2)
            left, top = corners[0].clip(0).astype(int).tolist()
        if np.ptp(corners.clip(0, tile_size), axis=0).prod() >= MIN_VISIBLE_SIZE**2:
            tile.positions.setdefault(annotation["label"], (left, top))


def _render_mask(
    segmentation: object, origin: np.ndarray, scales: np.ndarray, tile_size: np.ndarray
) -> np.ndarray:
    """Return a tile's boolean mask of an RLE or of polygons. The arrays are in (x, y) order."""
    mask = np.zeros(tile_size[::-1], np.uint8)
    # OpenCV's integer coordinates are the pixels' centers, and COCO's are their corners.
    if isinstance(segmentation, dict):
        crop = decode_crop(segmentation)
        if crop.pixels.size:
            offsets = (np.array([crop.left, crop.top]) + 0.5 - origin) * scales - 0.5
            matrix = np.column_stack([np.diag(scales), offsets])
            mask = cv2.warpAffine(crop.pixels, matrix, tile_size.tolist(), flags=cv2.INTER_NEAREST)
    elif isinstance(segmentation, list):
        for polygon in segmentation:
            points = (np.reshape(polygon, (-1, 2)) - origin) * scales - 0.5
            fixed_points = np.rint(points * 2**SUBPIXEL_BITS).astype(np.int32)
            cv2.fillPoly(mask, [fixed_points], (1,), shift=SUBPIXEL_BITS)
    return mask > 0
