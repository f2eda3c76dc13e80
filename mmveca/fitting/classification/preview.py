"""The table of classes and the image of examples that `fit` shows before it trains."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.rgb import RGBFormat
from mmveca.data.sets.class_directories import get_class_name
from mmveca.fitting import preview
from mmveca.fitting.duplicates import find_middle_slice
from mmveca.tasks import drawing

TILE_SIZE = 192
TILE_COUNT = 36  # With more classes, each has one tile.
FRAME_THICKNESS = 4


def format_class_table(
    class_names: Sequence[str], train_counts: Counter[str], val_counts: Counter[str]
) -> str:
    """Return a table of each class's numbers of training and validation images."""
    rows = [(name, f"{train_counts[name]:,}", f"{val_counts[name]:,}") for name in class_names]
    return tabulate(rows, ("class", "training", "validation"), disable_numparse=True)


def write_preview(
    image_paths: Mapping[str, str], class_names: Sequence[str], rgb_format: RGBFormat, path: Path
) -> None:
    """Write evenly spaced examples of each class, from `image_paths` by the images' names."""
    palette = drawing.generate_palette(len(class_names))
    names_by_class = defaultdict(list)
    for name in image_paths:
        names_by_class[get_class_name(name)].append(name)
    tiles = []
    for label, class_name in enumerate(class_names):
        names = names_by_class[class_name]
        for index in preview.select_evenly(len(names), max(TILE_COUNT // len(class_names), 1)):
            tile = _read_tile(image_paths[names[index]], rgb_format)
            height, width = tile.pixels.shape[:2]
            frame = (1, 1, width - 1, height - 1)
            drawing.draw_box_outline(tile.pixels, frame, palette[label], FRAME_THICKNESS)
            tile.captions.append(class_name)
            tile.positions[label] = (2 * FRAME_THICKNESS, preview.LINE_HEIGHT + FRAME_THICKNESS)
            tiles.append(tile)
    preview.write_grid(tiles, class_names, palette, path)


def _read_tile(path: str, rgb_format: RGBFormat) -> preview.Tile:
    pages = rgb_format.pages
    with open_image(path + find_middle_slice(path, pages), pages=pages) as raster:
        reader = rgb_format.create_reader(raster)
        return preview.read_tile(reader, raster.full_window, Path(path).name, TILE_SIZE)
