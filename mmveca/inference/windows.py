"""Segmentation of a raster by overlapping windows, each of which has its own core tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from mmengine.model import BaseModel
from torch import Tensor

from mmveca.data.pixels.raster import PixelReader, Window
from mmveca.inference import forward, strips
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.postprocessing import (
    compute_labels,
    has_stock_postprocessing,
    make_probability_writer,
)
from mmveca.inference.strips import StripMap, WindowLogits
from mmveca.inference.tiling import compute_window_grid, predict_windows, preprocess_window

MAX_BUFFER_BYTES = 2**28  # for the coarse logits of two rows of windows
MIN_STRIPE_WINDOWS = 4
MAX_STRIPE_WINDOWS = 64
MAX_BLOCK_WIDTH = 4096  # pixels. A wider block is labeled in thinner strips, which is slower


class LabelBlock(NamedTuple):
    """A finished rectangle of a label map. `labels` and `has_data` are `[H, W]`."""

    window: Window
    labels: np.ndarray
    has_data: np.ndarray


def segment_by_windows(
    model: BaseModel, reader: PixelReader, options: SlidingWindowOptions
) -> Iterator[LabelBlock]:
    """Yield blocks that cover the raster once.

    The raster is processed in vertical stripes, so that memory does not grow with its width.
    """
    raster = reader.raster
    grid = compute_window_grid(raster.size, options.window, options.stride)
    stripe_starts = [window.left for window in grid[0][:: _count_stripe_windows(model, options)]]
    stripe_stops = [*stripe_starts[1:], raster.width]
    for start, stop in zip(stripe_starts, stripe_stops, strict=True):
        yield from _segment_stripe(model, reader, options, grid, start, stop)


def _count_stripe_windows(model: BaseModel, options: SlidingWindowOptions) -> int:
    """Return the width of a stripe, in windows, whose buffered logits fit in `MAX_BUFFER_BYTES`."""
    height, width = options.window
    logit_stride = 4 if has_stock_postprocessing(model) else 1
    window_bytes = 4 * model.out_channels * height * width // logit_stride**2
    window_count = MAX_BUFFER_BYTES // (2 * window_bytes)
    return min(max(window_count, MIN_STRIPE_WINDOWS), MAX_STRIPE_WINDOWS)


def _segment_stripe(
    model: BaseModel,
    reader: PixelReader,
    options: SlidingWindowOptions,
    grid: list[list[Window]],
    start: int,
    stop: int,
) -> Iterator[LabelBlock]:
    """Yield the blocks of the raster's columns from `start` to `stop`, from top to bottom."""
    window_height, window_width = options.window
    weights = compute_blend_weights(window_height, window_width)
    weights = weights.to(next(model.parameters()).device)
    tops = [row[0].top for row in grid]
    bottoms = [*tops[1:], reader.raster.height]
    buffered: list[WindowLogits] = []
    # After a row of windows has run, all pixels above the next row are final.
    for row, top, bottom in zip(grid, tops, bottoms, strict=True):
        windows = [window for window in row if start - window_width < window.left < stop]
        row_logits, row_has_data = _predict_row(model, reader, options, windows)
        buffered = [item for item in buffered if item.top + window_height > top] + row_logits
        for left in range(start, stop, MAX_BLOCK_WIDTH):
            block = Window(top, left, bottom - top, min(MAX_BLOCK_WIDTH, stop - left))
            has_data = row_has_data[block._replace(top=0, left=left - windows[0].left).slices]
            logits = None
            if has_data.any():
                logits = _blend_block(buffered, block, weights)
            yield label_block(model, options, block, logits, has_data)


def _predict_row(
    model: BaseModel, reader: PixelReader, options: SlidingWindowOptions, row: list[Window]
) -> tuple[list[WindowLogits], np.ndarray]:
    """Return the logits of those windows in `row` that have data, and the whole row's data mask."""
    row_left = row[0].left
    row_has_data = np.zeros((row[0].height, row[-1].left + row[-1].width - row_left), bool)

    def read_input(window: Window) -> Tensor | None:
        pixels, has_data = reader.read(window)
        offset = window.left - row_left
        row_has_data[:, offset : offset + window.width] = has_data
        if not has_data.any():
            return None
        return preprocess_window(model, pixels, options.padded_window)

    def predict_batch(inputs: list[Tensor]) -> list[StripMap]:
        return forward.compute_window_logits(model, torch.cat(inputs), options.tta)

    outputs = predict_windows(row, read_input, predict_batch, options.get_batcher(model))
    row_logits = [
        WindowLogits(window.top, window.left, strips.crop_map(logits, 0, 0, *options.window))
        for window, logits in outputs
    ]
    return row_logits, row_has_data


def _blend_block(windows: list[WindowLogits], block: Window, weights: Tensor) -> StripMap:
    """Blend those `windows` that overlap `block`. Both are in the raster's coordinates."""
    overlapping = [
        WindowLogits(top - block.top, left - block.left, logits)
        for top, left, logits in windows
        if -logits.width < left - block.left < block.width
    ]
    return strips.blend_windows(overlapping, block.height, block.width, weights)


def compute_blend_weights(height: int, width: int) -> Tensor:
    """Return `[height, width, 1]` sine weights, which hide seams by falling to 0 at the border."""
    row_weights = torch.linspace(0, torch.pi, height + 2)[1:-1].sin()
    column_weights = torch.linspace(0, torch.pi, width + 2)[1:-1].sin()
    return torch.outer(row_weights, column_weights)[..., None]


def label_block(
    model: BaseModel,
    options: SlidingWindowOptions,
    window: Window,
    logits: StripMap | None,
    has_data: np.ndarray,
) -> LabelBlock:
    """Convert a block's logits to labels. `logits` is None for a block that has no data."""
    if logits is None:
        return LabelBlock(window, np.zeros(has_data.shape, np.int64), has_data)
    on_probabilities = None
    if options.write_probabilities:
        on_probabilities = make_probability_writer(
            options.write_probabilities, has_data, window.top, window.left
        )
    labels = compute_labels(model, [logits], on_probabilities)
    return LabelBlock(window, labels.cpu().numpy(), has_data)
