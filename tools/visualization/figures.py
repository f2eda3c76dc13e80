"""Matplotlib figures of the core tokens and the features for one image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mmveca.analysis.trace import CoreTrace, trace_cores
from mmveca.errors import check_pixel_count
from mmveca.nn import VECANetwork
from mmveca.predict.backbone_input import BackboneInput
from mmveca.report import create_figure
from mmveca.tasks.drawing import generate_palette

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

IMAGE_EXTENT = (-1, 1, 1, -1)  # left, right, bottom and top, in the core tokens' coordinates
DISPLAY_LONG_SIDE = 512
PANEL_INCHES = 2.0
# A briefly trained model barely moves its core tokens, so displacements are magnified up to this.
TARGET_DISPLACEMENT = 0.2
MAX_MAGNIFICATION = 1000
MAX_ANNOTATED_CORES = 16


class CorePlotter:
    """Runs `network` on one image, resized to a long side of `size` px, and plots the results.

    Layer indices count from 0, as in `out_indices`.
    """

    def __init__(self, network: VECANetwork, image: BackboneInput, size: int) -> None:
        self.network = network
        self.image = image
        self.size = size
        display_size = self._compute_input_size(DISPLAY_LONG_SIDE)
        self.display_image = Image.fromarray(image.rgb).resize(
            display_size, Image.Resampling.LANCZOS
        )
        self.grayscale = np.asarray(self.display_image.convert("L").convert("RGB"))
        self.palette = generate_palette(network.max_cores) / 255

    def plot_assignments(self, layer_indices: Sequence[int], core_counts: Sequence[int]) -> Figure:
        """Color each patch by its core token, with a row per core count and a column per layer."""
        if self.network.gathered_cores:
            title = "The first head's clusters, whose means are the core tokens. Dots are centers."
        else:
            title = "The core token that each patch attends to most. Dots are their positions."
        figure, panels = self._create_grid(len(core_counts), len(layer_indices), title)
        for row, core_count in zip(panels, core_counts, strict=True):
            trace = self._trace_cores(core_count)
            row[0].set_ylabel(f"{core_count} core tokens")
            for axes, layer_index in zip(row, layer_indices, strict=True):
                assignments = self._upsample(trace.patches_read[layer_index, 0]).argmax(dim=0)
                overlay = 0.6 * self.palette[assignments] + 0.4 * self.grayscale / 255
                axes.imshow(overlay, extent=IMAGE_EXTENT)
                self._draw_positions(axes, trace.positions[layer_index, 0], marker_area=16)
                self._set_limits(axes)
        _label_columns(panels, layer_indices)
        return figure

    def plot_positions(self, core_count: int) -> Figure:
        """Plot each core token's trajectory through the layers."""
        trajectories = self._trace_cores(core_count).positions[:, 0].cpu()  # [layers, C, 2]
        displacements = trajectories - trajectories[0]
        max_displacement = max(float(displacements.norm(dim=-1).max()), 1e-9)
        magnification = min(max(int(TARGET_DISPLACEMENT / max_displacement), 1), MAX_MAGNIFICATION)
        trajectories = (trajectories[0] + magnification * displacements).clamp(-1, 1)
        title = f"{core_count} core tokens, from the first layer (small dot) to the last"
        if magnification > 1:
            title += f".\nDisplacements are magnified {magnification} times."

        figure, panels = self._create_grid(1, 1, title, panel_inches=3 * PANEL_INCHES)
        axes = panels[0, 0]
        axes.imshow(0.55 * self.grayscale / 255, extent=IMAGE_EXTENT)
        for index, trajectory in enumerate(trajectories.unbind(1)):
            axes.plot(*trajectory.T, ".-", color=self.palette[index], linewidth=1.5, markersize=4)
        self._draw_positions(axes, trajectories[-1], marker_area=60)
        for index, point in enumerate(trajectories[-1, :MAX_ANNOTATED_CORES].tolist()):
            axes.annotate(index, point, (5, 5), textcoords="offset points", color="w", fontsize=9)
        self._set_limits(axes)
        return figure

    def plot_attention(
        self, layer_indices: Sequence[int], core_index: int, core_count: int
    ) -> Figure:
        """Plot one core token's attention to the patches, and theirs to it, in each layer."""
        trace = self._trace_cores(core_count)
        title = f"Core token {core_index} of {core_count} (the ring). Brighter is more attention."
        if self.network.gathered_cores:
            row_labels = ("member weights", "members")
        else:
            row_labels = ("token to patches", "patches to token")
        row_weights = (trace.cores_read, trace.patches_read)

        figure, panels = self._create_grid(2, len(layer_indices), title)
        for row, label, weights in zip(panels, row_labels, row_weights, strict=True):
            row[0].set_ylabel(label)
            for axes, layer_index in zip(row, layer_indices, strict=True):
                heatmap = self._upsample(weights[layer_index, 0, core_index][None])[0]
                # With the maximum in place of a quantile, one outlier would darken all the rest.
                max_value = float(heatmap.quantile(0.995)) or 1
                axes.imshow(self.grayscale, extent=IMAGE_EXTENT)
                axes.imshow(
                    heatmap, "magma", extent=IMAGE_EXTENT, alpha=0.75, vmin=0, vmax=max_value
                )
                x, y = trace.positions[layer_index, 0, core_index].tolist()
                axes.plot(x, y, "o", color="cyan", fillstyle="none", markeredgewidth=1.5)
                self._set_limits(axes)
        _label_columns(panels, layer_indices)
        return figure

    def plot_features(self, sizes: Sequence[int], core_count: int) -> Figure:
        """Plot the first three principal components of the last feature map, at each size."""
        feature_maps = [self._extract_feature_map(size, core_count) for size in sizes]
        # All sizes share one basis and one range, so that their colors are comparable.
        tokens = torch.cat([feature_map.flatten(0, 1) for feature_map in feature_maps])
        mean = tokens.mean(dim=0)
        centered = tokens - mean
        basis = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -3:].flip(1)
        low, high = (centered @ basis).quantile(torch.tensor([0.02, 0.98]), dim=0)

        title = f"The last layer with {core_count} core tokens: three principal components as RGB"
        figure, (row,) = self._create_grid(
            1, len(sizes) + 1, title, panel_inches=1.3 * PANEL_INCHES
        )
        row[0].imshow(self.display_image)
        for axes, size, feature_map in zip(row[1:], sizes, feature_maps, strict=True):
            rgb = ((feature_map - mean) @ basis - low) / (high - low).clamp(min=1e-6)
            axes.imshow(rgb.clamp(0, 1), extent=IMAGE_EXTENT, interpolation="nearest")
            row_count, column_count = feature_map.shape[:2]
            axes.set_title(f"{size} px, {column_count} x {row_count} patches", fontsize=10)
            self._set_limits(axes)
        return figure

    def _trace_cores(self, core_count: int) -> CoreTrace:
        return trace_cores(self.network, self._build_input(self.size), core_count)

    @torch.no_grad()
    def _extract_feature_map(self, size: int, core_count: int) -> Tensor:
        """Return the last output as `[rows, columns, D]`, on the CPU."""
        with self.network.override_active_cores(core_count):
            feature_map = self.network(self._build_input(size))[-1][0]
        return feature_map.permute(1, 2, 0).float().cpu()

    def _compute_input_size(self, long_side: int) -> tuple[int, int]:
        """Return a width and height in whole patches, so that no padding offsets the overlays."""
        patch_size = self.network.patch_size
        height, width = self.image.rgb.shape[:2]
        scale = long_side / max(height, width) / patch_size
        return patch_size * max(round(width * scale), 1), patch_size * max(round(height * scale), 1)

    def _build_input(self, long_side: int) -> Tensor:
        width, height = self._compute_input_size(long_side)
        check_pixel_count("The resized image", height, width, self.network.max_pixels)
        return self.image.build_tensor((height, width)).to(self.network.final_norm.weight)

    def _upsample(self, weights: Tensor) -> Tensor:
        """Resize `[C, rows, columns]` weights to the displayed image."""
        size = self.grayscale.shape[:2]
        return F.interpolate(weights[None].float().cpu(), size, mode="bilinear")[0]

    def _create_grid(
        self, row_count: int, column_count: int, title: str, panel_inches: float = PANEL_INCHES
    ) -> tuple[Figure, Any]:
        """Return a figure and its `[row_count, column_count]` array of axes."""
        inches_per_pixel = panel_inches / max(self.display_image.size)
        width = column_count * inches_per_pixel * self.display_image.width
        height = row_count * inches_per_pixel * self.display_image.height
        figure = create_figure(max(width + 0.4, 6.2), height + 0.65)
        figure.suptitle(title, fontsize=10)
        panels = figure.subplots(row_count, column_count, squeeze=False)
        for axes in panels.flat:
            axes.set(xticks=[], yticks=[], frame_on=False)
        return figure, panels

    def _set_limits(self, axes: Axes) -> None:
        aspect = self.display_image.height / self.display_image.width
        axes.set(xlim=IMAGE_EXTENT[:2], ylim=IMAGE_EXTENT[2:], aspect=aspect)

    def _draw_positions(self, axes: Axes, positions: Tensor, marker_area: float) -> None:
        colors = self.palette[: len(positions)]
        x, y = positions.cpu().T
        axes.scatter(x, y, s=marker_area, c=colors, edgecolors="w", linewidths=0.7, zorder=3)


def _label_columns(panels: Any, layer_indices: Sequence[int]) -> None:
    for axes, layer_index in zip(panels[0], layer_indices, strict=True):
        axes.set_title(f"layer {layer_index}", fontsize=10)
