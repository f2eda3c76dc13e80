"""The table of classes and the image of sample masks that `fit` shows before it trains."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tabulate import tabulate

from mmveca.data.labels.colors import IGNORE_INDEX, format_hex_color, pack_colors
from mmveca.data.labels.opening import open_labels
from mmveca.data.labels.readers import read_image_geometry
from mmveca.data.pixels.raster import SAMPLE_WINDOW_SIZE, ImageGeometry, Window
from mmveca.data.sets.raster import RasterSegDataset
from mmveca.fitting import preview
from mmveca.tasks import drawing

MAX_WINDOW_SIZE = 2048  # A larger image is cropped.
MIN_VISIBLE_PIXELS = 64  # of a class in a tile


class LabelLocation(NamedTuple):
    """A pixel that has some label, as its sample's index and as (x, y)."""

    sample_index: int
    point: tuple[int, int]


def format_class_table(dataset: RasterSegDataset, pixel_counts: np.ndarray) -> str:
    """Return a table of each class's pixel count and color. `pixel_counts` is indexed by label."""
    palette = _build_palette(dataset)
    names = dict(enumerate(dataset.label_table.classes))
    names[IGNORE_INDEX] = "(ignored)"
    rows = []
    for label, name in names.items():
        fraction = pixel_counts[label] / pixel_counts.sum()
        color = format_hex_color(int(pack_colors(palette[label])))
        rows.append((name, f"{pixel_counts[label]:,}", f"{fraction:.2%}", color))
    return tabulate(rows, ("class", "pixels", "fraction", "color"), disable_numparse=True)


def write_preview(
    dataset: RasterSegDataset, path: Path, pixel_counts: np.ndarray | None = None
) -> None:
    """Write evenly spaced images with their labels, and a tile for each class that those lack.

    Args:
        pixel_counts: By label. The masks are not searched for a class whose count is 0.
    """
    class_names = dataset.label_table.classes
    tiles = [_draw_tile(dataset, index) for index in preview.select_evenly(len(dataset))]
    missing_labels = set(range(len(class_names))).difference(*(tile.positions for tile in tiles))
    if pixel_counts is not None:
        missing_labels &= set(np.flatnonzero(pixel_counts).tolist())
    locations = _locate_labels(dataset, missing_labels)

    def draw_example(label: int) -> preview.Tile:
        index, point = locations[label]
        tile = _draw_tile(dataset, index, point)
        if label not in tile.positions:
            tile = _draw_tile(dataset, index, point, preview.TILE_SIZE // 2, label)
        return tile

    # The labels that were found last are the rarest, and their tiles may show the others too.
    preview.add_missing_classes(tiles, reversed(locations), draw_example)
    preview.write_grid(tiles, class_names, _build_palette(dataset), path)


def _build_palette(dataset: RasterSegDataset) -> np.ndarray:
    """Return `[256, 3]` RGB colors by label, which are black for ignored pixels."""
    class_count = len(dataset.label_table.classes)
    palette = np.zeros((IGNORE_INDEX + 1, 3), np.uint8)
    palette[:class_count] = dataset.metainfo["palette"][:class_count]
    return palette


def _locate_labels(dataset: RasterSegDataset, labels: Collection[int]) -> dict[int, LabelLocation]:
    """Read masks, one window at a time, until each of `labels` that occurs has been found."""
    locations: dict[int, LabelLocation] = {}
    for index in range(len(dataset)):
        if len(locations) == len(labels):
            break
        sample = dataset.get_data_info(index)
        image = read_image_geometry(sample["img_path"], sample["reading"].image_pages)
        with open_labels(sample["seg_map_path"], image, dataset.label_table) as label_reader:
            for window in _list_windows(image):
                values = label_reader.read(window)
                for label in np.flatnonzero(np.bincount(values.ravel())).tolist():
                    if label in labels and label not in locations:
                        x, y = _find_interior_point(values == label)
                        locations[label] = LabelLocation(index, (window.left + x, window.top + y))
    return locations


def _list_windows(image: ImageGeometry) -> list[Window]:
    side = SAMPLE_WINDOW_SIZE
    return [
        Window(top, left, min(side, image.height - top), min(side, image.width - left))
        for top in range(0, image.height, side)
        for left in range(0, image.width, side)
    ]


def _find_interior_point(mask: np.ndarray) -> tuple[int, int]:
    """Return the pixel of `mask` that is furthest from its boundary, as (x, y)."""
    distances = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    y, x = divmod(int(distances.argmax()), mask.shape[1])
    return x, y


def _draw_tile(
    dataset: RasterSegDataset,
    index: int,
    center: tuple[int, int] | None = None,
    side: int = MAX_WINDOW_SIZE,
    required_label: int | None = None,
) -> preview.Tile:
    """Draw a window of `side` pixels around `center`, or else around the image's center.

    Args:
        required_label: It counts as visible even if it has fewer than `MIN_VISIBLE_PIXELS`.
    """
    name = os.path.relpath(dataset.paths[index], dataset.data_prefix["img_path"])
    with dataset.open_sample(index) as (image_reader, label_reader):
        window = image_reader.raster.get_center_window(side)
        if center:
            window = preview.get_window_around(image_reader.raster.size, center, side)
        tile = preview.read_tile(image_reader, window, name)
        labels: np.ndarray = label_reader.read(window)
    size = tile.pixels.shape[1::-1]
    labels = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT).astype(np.uint8)
    palette = _build_palette(dataset)
    opacity = preview.FILL_OPACITY
    tile.pixels[:] = (1 - opacity) * tile.pixels + opacity * palette[labels]

    # A smaller region's outline is drawn later, so that a larger one's halo cannot cover it.
    areas = np.bincount(labels.ravel())[:IGNORE_INDEX]
    for label in np.argsort(-areas)[: np.count_nonzero(areas)].tolist():
        mask = labels == label
        drawing.draw_outline(tile.pixels, mask, (0, 0), palette[label])
        if areas[label] >= MIN_VISIBLE_PIXELS or label == required_label:
            tile.positions[label] = _find_interior_point(mask)
    return tile
