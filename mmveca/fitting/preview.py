"""The image of sample labels that `fit` writes for every task: captioned tiles and a legend."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from mmveca.data.pixels.raster import PixelReader, Window
from mmveca.files import write_atomically

OVERVIEW_COUNT = 8
MIN_COLUMNS = 4
# In pixels.
TILE_SIZE = 384
MARGIN = 6
FONT_SIZE = 13
LINE_HEIGHT = 18
MAX_LEGEND_TEXT_WIDTH = 320
# With more classes, the colors are too similar, so the tiles also show the classes' indices.
MAX_DISTINCT_COLORS = 8
FILL_OPACITY = 0.3
ABSENT_NOTE = " (none in training)"


@dataclass
class Tile:
    """A part of an image with its labels drawn on it.

    Attributes:
        pixels: `[H, W, 3]` RGB.
        captions: The lines below the tile, of which the first names the file.
        positions: For each label that can be seen, a point on it as (x, y).
    """

    pixels: NDArray[np.uint8]
    captions: list[str]
    positions: dict[int, tuple[int, int]] = field(default_factory=dict)


def select_evenly(item_count: int, max_count: int = OVERVIEW_COUNT) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `item_count`."""
    return np.linspace(0, item_count - 1, min(item_count, max_count)).astype(int).tolist()


def add_missing_classes(
    tiles: list[Tile], labels: Iterable[int], draw_example: Callable[[int], Tile]
) -> None:
    """Append `draw_example(label)` to `tiles` for each of `labels` that no tile shows yet."""
    for label in labels:
        if not any(label in tile.positions for tile in tiles):
            tiles.append(draw_example(label))


def get_window_around(image_size: Sequence[int], center: Sequence[float], side: int) -> Window:
    """Return a square around `center`, as (x, y), that is moved and clipped into the image."""
    height, width = np.minimum(image_size, side).tolist()
    top = int(np.clip(center[1] - height // 2, 0, image_size[0] - height))
    left = int(np.clip(center[0] - width // 2, 0, image_size[1] - width))
    return Window(top, left, height, width)


def read_tile(reader: PixelReader, window: Window, name: str, tile_size: int = TILE_SIZE) -> Tile:
    """Read `window` of the image `name`, scaled so that its longer side is `tile_size`."""
    scale = tile_size / max(window.size)
    height, width = (max(round(scale * length), 1) for length in window.size)
    if scale < 1:
        pixels = reader.read_rgb(window, (height, width))
    else:
        pixels = np.array(Image.fromarray(reader.read_rgb(window)).resize((width, height)))
    captions = [name]
    if window != reader.raster.full_window:
        captions.append(f"{window.width} x {window.height} px at x={window.left}, y={window.top}")
    return Tile(np.ascontiguousarray(pixels), captions)


def write_grid(
    tiles: Sequence[Tile], class_names: Sequence[str], palette: np.ndarray, path: Path
) -> None:
    """Write `tiles` as a JPEG grid, below a legend of the classes' indices, colors and names."""
    column_count = max(math.ceil(math.sqrt(len(tiles))), MIN_COLUMNS)
    cell_width = max(max(tile.pixels.shape[:2]) for tile in tiles) + MARGIN
    width = column_count * cell_width + MARGIN
    shown_labels = {label for tile in tiles for label in tile.positions}
    strips = [_draw_legend(class_names, palette, shown_labels, width)]
    for start in range(0, len(tiles), column_count):
        row_tiles = tiles[start : start + column_count]
        height = max(len(tile.pixels) + LINE_HEIGHT * len(tile.captions) for tile in row_tiles)
        strip = Image.new("RGB", (width, height + MARGIN), "white")
        for column, tile in enumerate(row_tiles):
            cell = _draw_cell(tile, cell_width - MARGIN, len(class_names) > MAX_DISTINCT_COLORS)
            strip.paste(cell, (MARGIN + column * cell_width, 0))
        strips.append(strip)
    grid = Image.fromarray(np.vstack([np.asarray(strip) for strip in strips]))
    with write_atomically(path) as temporary_path:
        # Chroma subsampling would blur the colors of thin outlines.
        grid.save(temporary_path, "JPEG", quality=90, subsampling=0)


def _draw_cell(tile: Tile, width: int, shows_indices: bool) -> Image.Image:
    """Return `tile` with its captions below it."""
    tile_height, tile_width = tile.pixels.shape[:2]
    cell = Image.new("RGB", (width, tile_height + LINE_HEIGHT * len(tile.captions)), "white")
    cell.paste(Image.fromarray(tile.pixels))
    canvas = ImageDraw.Draw(cell)
    for line, caption in enumerate(tile.captions):
        _draw_text(canvas, (0, tile_height + line * LINE_HEIGHT + 1), caption, width)
    if shows_indices:
        for label, (x, y) in tile.positions.items():
            text, font = select_font(str(label))
            left = max(min(x, tile_width - font.getlength(text) - 2), 2)
            top = max(min(y, tile_height) - LINE_HEIGHT, 0)
            canvas.text((left, top), text, "white", font, stroke_width=2, stroke_fill="black")
    return cell


def _draw_legend(
    class_names: Sequence[str], palette: np.ndarray, shown_labels: Collection[int], width: int
) -> Image.Image:
    """Return a legend of `width` pixels, with as many columns as fit."""
    texts = []
    for label, name in enumerate(class_names):
        note = "" if label in shown_labels else ABSENT_NOTE
        texts.append(f"{label}: {name}{note}")
    text_widths = [font.getlength(text) for text, font in map(select_font, texts)]
    text_width = min(math.ceil(max(text_widths)), MAX_LEGEND_TEXT_WIDTH)
    column_width = LINE_HEIGHT + text_width + 2 * MARGIN
    row_count = math.ceil(len(texts) / max((width - MARGIN) // column_width, 1))
    legend = Image.new("RGB", (width, row_count * LINE_HEIGHT + 2 * MARGIN), "white")
    canvas = ImageDraw.Draw(legend)
    for label, text in enumerate(texts):
        column, row = divmod(label, row_count)
        left = MARGIN + column * column_width
        top = MARGIN + row * LINE_HEIGHT
        swatch = (left, top + 1, left + FONT_SIZE, top + 1 + FONT_SIZE)
        canvas.rectangle(swatch, tuple(palette[label].tolist()), outline="black")
        _draw_text(canvas, (left + LINE_HEIGHT, top), text, text_width)
    return legend


def _draw_text(
    canvas: ImageDraw.ImageDraw, origin: tuple[int, int], text: str, max_width: int
) -> None:
    """Draw one line of `text`, with an ellipsis for its middle if it exceeds `max_width`."""
    text, font = select_font(text)
    line = text
    end_length = len(text) // 2
    while font.getlength(line) > max_width and end_length > 1:
        end_length -= 1
        line = f"{text[:end_length]}...{text[-end_length:]}"
    canvas.text(origin, line, "black", font)


def select_font(text: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return `text` and an installed font that has all of its characters.

    If there is none, the characters that the default font lacks are replaced by escape sequences.
    """
    default_path = str(font_manager.findfont("DejaVu Sans"))
    # The Last Resort font has a placeholder for every character.
    entries = [entry for entry in font_manager.fontManager.ttflist if "Resort" not in entry.name]
    for path in (default_path, *sorted({entry.fname for entry in entries})):
        if text.isprintable() and _read_characters(path).issuperset(text):
            return text, _load_font(path)
    parts = []
    for character in text:
        is_drawable = character.isprintable() and character in _read_characters(default_path)
        parts.append(character if is_drawable else ascii(character)[1:-1])
    return "".join(parts), _load_font(default_path)


@cache
def _read_characters(font_path: str) -> frozenset[str]:
    """Return the characters that a font has, or none if it cannot be loaded at `FONT_SIZE`."""
    with suppress(OSError, RuntimeError):
        _load_font(font_path)
        return frozenset(map(chr, font_manager.get_font(font_path).get_charmap()))
    return frozenset()


@cache
def _load_font(path: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, FONT_SIZE)
