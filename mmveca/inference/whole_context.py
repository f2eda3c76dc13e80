"""Segmentation with one set of core tokens for the whole raster. See `nn/core_cache.py`.

The core tokens attend to a sample of the raster, and their keys and values are cached. Each tile
then runs against that cache. A tile is read with a margin as wide as the model's receptive field,
so its logits equal those of a single pass over the whole raster.

A *cell* is the square of patches under one pixel of the head's coarsest feature map.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor

from mmveca.arithmetic import round_up, round_up_size
from mmveca.data.pixels.raster import PixelReader, Window
from mmveca.errors import OptionError
from mmveca.heads.convolutions import compute_pooling_matrix
from mmveca.inference import strips
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.postprocessing import get_last_head, has_stock_postprocessing
from mmveca.inference.strips import StripMap
from mmveca.inference.tiling import predict_windows, preprocess_window
from mmveca.inference.windows import LabelBlock, label_block
from mmveca.nn import VECANetwork
from mmveca.nn.core_cache import build_core_cache, compute_receptive_radius, forward_tile
from mmveca.nn.patches import compute_positions_at
from mmveca.nn.runtime import disable_autocast
from mmveca.wrappers import get_backbone

MAX_SAMPLED_PATCHES = 2**14  # the patch count of a 2048 px image
TILE_SIZE = 1024  # pixels
PROBE_CELLS = 25  # enough to measure a receptive radius of up to 11 cells
# In patches. At this size, three quarters of a 5 x 5 filter's positions lie within one square.
FILTERED_SQUARE_SIZE = 16


class Tile(NamedTuple):
    """A `window` of the raster that is labeled, and the larger `context` that is read for it."""

    window: Window
    context: Window

    @property
    def inner(self) -> Window:
        """`window` in the coordinates of `context`."""
        return self.window._replace(
            top=self.window.top - self.context.top, left=self.window.left - self.context.left
        )


class TileInput(NamedTuple):
    """The `[H, W, C]` pixels of a tile's context, and the data mask of its window."""

    tile: Tile
    pixels: np.ndarray
    has_data: np.ndarray


class TileOutput(NamedTuple):
    """The logits of a tile's window, or None if it has no data, and its data mask."""

    logits: StripMap | None
    has_data: np.ndarray


def segment_with_whole_context(
    model: BaseModel, reader: PixelReader, options: SlidingWindowOptions
) -> Iterator[LabelBlock]:
    """Yield blocks that cover the raster once."""
    for tile, (logits, has_data) in WholeContext(model, reader).predict_tiles():
        yield label_block(model, options, tile.window, logits, has_data)


class WholeContext:
    """The global state that all tiles of one raster share.

    Attributes:
        cell_size: The side of a cell, in pixels.
        padded_size: The raster's height and width, rounded up to whole cells.
        patch_grid: `padded_size` in patches.
        core_cache: The keys and values of the core tokens in each layer.
        pooled_features: The output of each pyramid pooling branch over the whole raster.
        backbone_margin: The backbone's receptive radius, in pixels.
        margin: The whole model's receptive radius, in pixels.
    """

    def __init__(self, model: BaseModel, reader: PixelReader) -> None:
        _check_model_is_supported(model)
        self.model = model
        self.reader = reader
        self.network = get_backbone(model)
        self.patch_size = self.network.patch_size
        self.pyramid = getattr(model.decode_head, "psp_modules", None)

        dummy_features = self._make_dummy_features(8, 8)
        coarsest_height = min(level.shape[2] for level in self._apply_neck(dummy_features))
        self.cell_size = self.patch_size * max(8 // coarsest_height, 1)
        height, width = round_up_size(reader.raster.size, self.cell_size)
        self.padded_size = (height, width)
        self.patch_grid = (height // self.patch_size, width // self.patch_size)
        mosaic, positions = self._sample_mosaic()
        patch_count = math.prod(self.patch_grid)
        self.core_cache = build_core_cache(self.network, mosaic, positions, patch_count)

        # Pooling needs the margin, and measuring the margin needs pooled features of any value.
        self.pooled_features = [
            branch(self._compute_pyramid_input(dummy_features)) for branch in self.pyramid or ()
        ]
        backbone_radius = compute_receptive_radius(self.network) * self.patch_size
        self.backbone_margin = round_up(backbone_radius, self.cell_size)
        self.margin = self.backbone_margin + self._measure_head_radius()
        if self.pyramid is not None:
            self.pooled_features = self._pool_raster(self.pyramid)

    def predict_tiles(self) -> Iterator[tuple[Tile, TileOutput]]:
        """Yield each tile with its output. Tiles differ in size, so each is a batch of its own."""
        return predict_windows(
            self._iter_tiles(self.margin),
            self._read_tile,
            lambda inputs: [self._predict_tile(tile_input) for tile_input in inputs],
        )

    def _iter_tiles(self, margin: int) -> Iterator[Tile]:
        raster = self.reader.raster
        size = max(TILE_SIZE // self.cell_size, 1) * self.cell_size
        context_size = size + 2 * margin
        for top in range(0, raster.height, size):
            for left in range(0, raster.width, size):
                yield Tile(
                    raster.window(top, left, size, size),
                    raster.window(top - margin, left - margin, context_size, context_size),
                )

    def _read_tile(self, tile: Tile) -> TileInput:
        pixels, has_data = self.reader.read(tile.context)
        return TileInput(tile, pixels, has_data[tile.inner.slices])

    def _predict_tile(self, tile_input: TileInput) -> TileOutput:
        tile, _, has_data = tile_input
        if not has_data.any():
            return TileOutput(None, has_data)
        context = self._pad_to_cells(tile.context)
        with self._override_pyramid_pooling(context, self.padded_size):
            features = self._apply_neck(self._run_backbone(tile_input))
            (coarse_logits,) = self.model.decode_head.forward(features).float()
        logits = strips.wrap_tensor(coarse_logits)
        logits = strips.resize_map(logits, context.size, align_corners=False)
        return TileOutput(strips.crop_map(logits, *tile.inner), has_data)

    def _run_backbone(self, tile_input: TileInput) -> tuple[Tensor, ...]:
        """Return the backbone's feature maps of a tile's context, padded to whole cells."""
        context = self._pad_to_cells(tile_input.tile.context)
        rows, columns = (
            torch.arange(span.start // self.patch_size, span.stop // self.patch_size)
            for span in context.slices
        )
        inputs = preprocess_window(self.model, tile_input.pixels, context.size)
        positions = self._compute_positions(rows, columns)
        return forward_tile(self.network, inputs, positions, self.core_cache)

    def _sample_mosaic(self) -> tuple[Tensor, Tensor]:
        """Sample squares from all over the raster.

        Returns:
            Their `[1, C, H, W]` mosaic, and the `[patches, 2]` positions in the raster of its
            patches.
        """
        size = self.cell_size
        if self.network.local_kernel and math.prod(self.patch_grid) > MAX_SAMPLED_PATCHES:
            # A local filter needs the true neighbors of a patch, so the squares are larger.
            target_size = min(FILTERED_SQUARE_SIZE * self.patch_size, *self.padded_size)
            size *= max(target_size // self.cell_size, 1)
        patches_per_side = size // self.patch_size
        square_rows, square_columns = _sample_grid_cells(
            self.padded_size[0] // size,
            self.padded_size[1] // size,
            max_count=max(MAX_SAMPLED_PATCHES // patches_per_side**2, 1),
        )

        offsets = torch.arange(patches_per_side)
        squares = []
        square_positions = []
        for row, column in zip(
            square_rows.flatten().tolist(), square_columns.flatten().tolist(), strict=True
        ):
            window = self.reader.raster.window(row * size, column * size, size, size)
            pixels, _ = self.reader.read(window)
            squares.append(preprocess_window(self.model, pixels, (size, size)))
            patch_rows = row * patches_per_side + offsets
            patch_columns = column * patches_per_side + offsets
            square_positions.append(self._compute_positions(patch_rows, patch_columns))

        row_count, column_count = square_rows.shape
        mosaic = torch.cat(squares).unflatten(0, (row_count, column_count)).permute(2, 0, 3, 1, 4)
        mosaic = mosaic.reshape(1, -1, row_count * size, column_count * size)
        positions = torch.stack(square_positions)
        positions = positions.view(row_count, column_count, patches_per_side, patches_per_side, 2)
        return mosaic, positions.transpose(1, 2).reshape(-1, 2)

    def _pool_raster(self, pyramid: Any) -> list[Tensor]:
        """Compute UperNet's pyramid pooling over the whole raster, in a separate pass.

        The mosaic is too noisy for it: a small model's labels would differ in 0.6% of the pixels.
        """

        def compute_pyramid_inputs(inputs: list[TileInput]) -> list[Tensor]:
            return [self._compute_pyramid_input(self._run_backbone(item)) for item in inputs]

        tiles = self._iter_tiles(self.backbone_margin if self._has_local_neck else self.margin)
        height, width = self.padded_size
        bin_means: list[Any] = [0] * len(pyramid)
        for tile, features in predict_windows(tiles, self._read_tile, compute_pyramid_inputs):
            stride = self._pad_to_cells(tile.context).height // features.shape[2]
            inner = _divide_window(self._pad_to_cells(tile.inner), stride)
            features = features.float()[(..., *inner.slices)]
            rows, columns = _divide_window(self._pad_to_cells(tile.window), stride).slices
            for index, bin_count in enumerate(pyramid.pool_scales):
                row_weights = compute_pooling_matrix(bin_count, height // stride, features)
                column_weights = compute_pooling_matrix(bin_count, width // stride, features)
                with disable_autocast(features.device):
                    partial_mean = row_weights[:, rows] @ features @ column_weights[:, columns].T
                bin_means[index] += partial_mean
        return [branch(means) for branch, means in zip(pyramid, bin_means, strict=True)]

    def _compute_pyramid_input(self, features: Sequence[Tensor]) -> Tensor:
        """Return the feature map that the head pools, given the backbone's `features`."""
        head = self.model.decode_head
        if (
            self._has_local_neck
            and isinstance(head.in_index, list | tuple)
            and head.in_index[-1] in (-1, len(features) - 1)
        ):
            # Only the last level is pooled, so the neck gets small dummies for the others.
            features = (*self._make_dummy_features(4, 4)[:-1], features[-1])
        head_inputs = head._transform_inputs(self._apply_neck(features))
        if isinstance(head_inputs, Tensor):
            return head_inputs
        return head_inputs[-1]

    @property
    def _has_local_neck(self) -> bool:
        """Whether the neck processes each level and each cell independently."""
        return not self.model.with_neck or type(self.model.neck).__name__ == "Feature2Pyramid"

    @contextmanager
    def _override_pyramid_pooling(
        self, window: Window, raster_size: Sequence[int]
    ) -> Iterator[None]:
        """Make the head use `pooled_features`, resized to `raster_size` and cropped to `window`."""
        if self.pyramid is None:
            yield
            return

        def replace_output(_module: object, inputs: tuple[Tensor], _output: object) -> list[Tensor]:
            stride = window.height // inputs[0].shape[2]
            size = [length // stride for length in raster_size]
            crop = _divide_window(window, stride)
            outputs = []
            for pooled in self.pooled_features:
                features = strips.wrap_tensor(pooled[0].float())
                features = strips.resize_map(features, size, align_corners=False)
                values = strips.crop_map(features, *crop).compute_rows(0, crop.height)
                outputs.append(values.permute(2, 0, 1)[None].to(inputs[0].dtype))
            return outputs

        with self.pyramid.register_forward_hook(replace_output):
            yield

    def _measure_head_radius(self) -> int:
        """Return the receptive radius of the neck and head in pixels, from one cell's gradient."""
        patches_per_cell = self.cell_size // self.patch_size
        center = PROBE_CELLS // 2
        probe_size = (self.cell_size, PROBE_CELLS * self.cell_size)
        features = self._make_dummy_features(patches_per_cell, PROBE_CELLS * patches_per_cell)
        probe_window = Window(0, 0, *probe_size)
        with torch.enable_grad(), self._override_pyramid_pooling(probe_window, probe_size):
            inputs = [level.requires_grad_() for level in features]
            logits = self.model.decode_head.forward(self._apply_neck(inputs))
            logits = F.interpolate(logits, probe_size, mode="bilinear")
            center_logits = logits.chunk(PROBE_CELLS, dim=3)[center]
            gradients = torch.autograd.grad(center_logits.sin().sum(), inputs, allow_unused=True)
        column_sums = [
            gradient.abs().sum(dim=(0, 1, 2)) for gradient in gradients if gradient is not None
        ]
        reached_cells = torch.stack(column_sums).sum(dim=0).nonzero() // patches_per_cell
        radius = int((reached_cells - center).abs().max())
        if radius == center:
            raise OptionError(
                "--context whole cannot tile this head, whose receptive field spans the whole "
                "image. Use --context windows."
            )
        return radius * self.cell_size

    def _make_dummy_features(self, rows: int, columns: int) -> tuple[Tensor, ...]:
        """Return seeded random `[1, embed_dims, rows, columns]` maps, one for each output layer."""
        shape = (1, self.network.embed_dims, rows, columns)
        generator = torch.Generator().manual_seed(0)
        return tuple(
            torch.randn(shape, generator=generator).to(self.network.final_norm.weight)
            for _ in self.network.out_indices
        )

    def _apply_neck(self, features: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.model.with_neck:
            return self.model.neck(features)
        return features

    def _pad_to_cells(self, window: Window) -> Window:
        height, width = round_up_size(window.size, self.cell_size)
        return window._replace(height=height, width=width)

    def _compute_positions(self, rows: Tensor, columns: Tensor) -> Tensor:
        positions = compute_positions_at(rows, columns, self.patch_grid)
        return positions.to(self.network.final_norm.weight.device)


def _check_model_is_supported(model: BaseModel) -> None:
    network = get_backbone(model)
    if not isinstance(network, VECANetwork) or model.align_corners:
        raise OptionError(
            "--context whole needs a VECA backbone and a head with align_corners=False. "
            "Use --context windows."
        )
    if network.gathered_cores:
        raise OptionError(
            "--context whole needs the paper's learnt core tokens, but this backbone has "
            "gathered_cores=True. Gathered core tokens are sums over all patches in each layer, so "
            "tiles cannot run independently. Use --context windows, with a larger --window for "
            "more context."
        )
    if network.output_cls_token:
        raise OptionError(
            "--context whole computes no class token, which model.backbone.output_cls_token=True "
            "asks for. Use --context windows."
        )
    if not has_stock_postprocessing(model):
        raise OptionError(
            "--context whole needs a head that outputs a map of logits, but "
            f"{type(get_last_head(model)).__name__} has its own prediction method. Use --context "
            "windows."
        )
    is_resized = any(getattr(model, name, 1) != 1 for name in ("scale", "backbone_zoom"))
    if getattr(model, "detail", None) or is_resized:
        raise OptionError(
            "--context whole cannot run a model with a detail path, model.scale or "
            "model.backbone_zoom. Use --context windows."
        )


def _divide_window(window: Window, stride: int) -> Window:
    """Convert `window` from pixels to the coordinates of a feature map with `stride`."""
    return Window(*(value // stride for value in window))


def _sample_grid_cells(row_count: int, column_count: int, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the rows and columns, each `[h, w]`, of at most `max_count` evenly spread cells."""
    scale = math.sqrt(max_count / (row_count * column_count))
    sample_height = min(max(round(row_count * scale), 1), row_count, max_count)
    sample_width = min(max_count // sample_height, column_count)
    rows = _sample_stratified(row_count, sample_height, sample_width)
    columns = _sample_stratified(column_count, sample_width, sample_height).T
    return rows, columns


def _sample_stratified(length: int, stratum_count: int, samples_per_stratum: int) -> Tensor:
    """Return `[stratum_count, samples_per_stratum]` seeded random indices below `length`.

    A fixed step could alias with a periodic pattern, such as a street grid.
    """
    bounds = torch.arange(stratum_count + 1)[:, None] * length // stratum_count
    generator = torch.Generator().manual_seed(length)
    offsets = torch.rand(stratum_count, samples_per_stratum, generator=generator)
    return bounds[:-1] + (offsets * bounds.diff(dim=0)).long()
