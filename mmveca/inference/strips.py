"""Lazy maps of logits, which are resized, cropped and blended a strip of rows at a time.

mmseg resizes the logits of every class to the image's size, which takes 7.2 GB for 150 classes and
12 megapixels. These functions apply the same operations in the same order to a few rows at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmveca.nn.runtime import disable_autocast


class StripMap(NamedTuple):
    """A `[height, width, channels]` map that is never held in memory as a whole.

    Attributes:
        compute_rows: Takes `start` and `stop`, and returns `[stop - start, width, channels]`.
    """

    height: int
    width: int
    compute_rows: Callable[[int, int], Tensor]


class WindowLogits(NamedTuple):
    """The logits of one window, and the position of its top left corner."""

    top: int
    left: int
    logits: StripMap


def wrap_tensor(values: Tensor) -> StripMap:
    """Wrap a `[channels, H, W]` tensor."""
    pixels = values.permute(1, 2, 0).contiguous()
    return StripMap(pixels.shape[0], pixels.shape[1], lambda start, stop: pixels[start:stop])


def resize_map(source: StripMap, size: Sequence[int], align_corners: bool) -> StripMap:
    """Resize `source` to a (height, width), as `F.interpolate(mode="bilinear")` does."""
    height, width = map(int, size[:2])
    if (height, width) == (source.height, source.width):
        return source
    # Interpolating the row indices gives the fractional source row of each output row.
    row_indices = torch.arange(source.height, dtype=torch.float32)
    source_positions = F.interpolate(
        row_indices[None, None], height, mode="linear", align_corners=align_corners
    )[0, 0]

    def compute_rows(start: int, stop: int) -> Tensor:
        positions = source_positions[start:stop]
        source_start = int(positions.min())
        source_stop = min(int(positions.max()) + 2, source.height)
        rows = source.compute_rows(source_start, source_stop)[None].permute(0, 3, 1, 2)
        # Resize horizontally here, and vertically by the matrix product below.
        rows = F.interpolate(
            rows, (source_stop - source_start, width), mode="bilinear", align_corners=align_corners
        )
        indices = torch.arange(source_start, source_stop, dtype=torch.float32, device=rows.device)
        distances = (positions.to(rows.device, non_blocking=True)[:, None] - indices).abs()
        weights = (1 - distances).clamp(min=0)
        with disable_autocast(rows.device):
            return (weights @ rows[0].permute(1, 2, 0).flatten(1)).unflatten(1, (width, -1))

    return StripMap(height, width, compute_rows)


def blend_windows(
    windows: Sequence[WindowLogits], height: int, width: int, weights: Tensor | None = None
) -> StripMap:
    """Average overlapping windows into a map of `height` x `width`, which they may overhang.

    `weights` is `[window height, window width, 1]`, and is uniform by default.
    """
    template = windows[0].logits.compute_rows(0, 1)  # for the dtype, device and channel count

    def compute_rows(start: int, stop: int) -> Tensor:
        weighted_sum = template.new_zeros(stop - start, width, template.shape[2])
        weight_sum = template.new_zeros(stop - start, width, 1)
        for top, left, logits in windows:
            # The part of the window that lies in this strip, in the window's own coordinates.
            row_start = max(start - top, 0)
            row_stop = min(stop - top, logits.height)
            if row_start >= row_stop:
                continue
            columns = slice(max(-left, 0), min(width - left, logits.width))
            target = (
                slice(top + row_start - start, top + row_stop - start),
                slice(left + columns.start, left + columns.stop),
            )
            if weights is None:
                weight = template.new_ones(())
            else:
                weight = weights[row_start:row_stop, columns]
            values = logits.compute_rows(row_start, row_stop)[:, columns]
            weighted_sum[target].addcmul_(values, weight)
            weight_sum[target] += weight
        return weighted_sum.div_(weight_sum.clamp_(min=1e-12))

    return StripMap(height, width, compute_rows)


def crop_map(source: StripMap, top: int, left: int, height: int, width: int) -> StripMap:
    """Crop a rectangle out of `source`."""

    def compute_rows(start: int, stop: int) -> Tensor:
        return source.compute_rows(top + start, top + stop)[:, left : left + width]

    return StripMap(height, width, compute_rows)


def flip_map(source: StripMap, dims: list[int]) -> StripMap:
    """Flip `source` along `dims`, where 0 is the rows and 1 is the columns."""

    def compute_rows(start: int, stop: int) -> Tensor:
        if 0 in dims:
            return source.compute_rows(source.height - stop, source.height - start).flip(dims)
        return source.compute_rows(start, stop).flip(dims)

    return StripMap(source.height, source.width, compute_rows)
