#!/usr/bin/env python
"""Plot the core tokens' assignments, positions and attention, and the features, for one image."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mmveca.cli import common, run_tool
from mmveca.option_checks import validate_integer

if TYPE_CHECKING:
    from mmveca.nn import VECANetwork

DEFAULT_LAYER_COUNT = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    positive_int = common.parse_positive_int
    parser.add_argument("checkpoint")
    parser.add_argument("image")
    parser.add_argument("--out-dir", type=Path, default="work_dirs/visualize")
    parser.add_argument(
        "--size", type=positive_int, default=512, help="the long side in px; default: 512"
    )
    parser.add_argument(
        "--cores", type=int, nargs="+", help="core counts; default: the model's, halved three times"
    )
    parser.add_argument(
        "--layers", type=int, nargs="+", help="indices from 0; default: six, evenly spaced"
    )
    parser.add_argument(
        "--core", type=int, default=0, help="the core token whose attention is plotted; default: 0"
    )
    parser.add_argument(
        "--feature-sizes", type=positive_int, nargs="+", help="default: 0.5, 1 and 2 x --size"
    )
    parser.add_argument("--num-heads", type=positive_int, help="if the file does not store it")
    common.add_device_argument(parser)


def run_visualize(args: argparse.Namespace) -> None:
    """Plot what the core tokens of any checkpoint do with an image."""
    from mmveca.checkpoints.loading import build_backbone, read_weights
    from mmveca.data.pixels.reading_options import ReadingOptions
    from mmveca.devices import choose_device
    from mmveca.predict.backbone_input import BackboneInput
    from mmveca.report import save_figure
    from visualization.figures import CorePlotter

    checkpoint = read_weights(args.checkpoint)
    image = BackboneInput(args.image, ReadingOptions.from_checkpoint(checkpoint))
    # A saved backbone keeps its output options, and the plots need the last feature map.
    network = build_backbone(
        checkpoint,
        args.checkpoint,
        num_heads=args.num_heads,
        out_indices=-1,
        out_type="featmap",
        output_cls_token=False,
    )
    del checkpoint  # It may hold an optimizer's state, which is larger than the network.
    network.to(choose_device(args.device))
    core_counts = _choose_core_counts(network, args.cores)
    max_core_count = core_counts[-1]
    layer_indices = _choose_layers(network, args.layers)
    core_index = validate_integer("--core", args.core, 0, max_core_count - 1)
    feature_sizes = args.feature_sizes or (args.size // 2, args.size, 2 * args.size)

    plotter = CorePlotter(network, image, args.size)
    figures = {
        "assignments": plotter.plot_assignments(layer_indices, core_counts),
        "positions": plotter.plot_positions(max_core_count),
        "attention": plotter.plot_attention(layer_indices, core_index, max_core_count),
        "features": plotter.plot_features(feature_sizes, max_core_count),
    }
    for name, figure in figures.items():
        path = args.out_dir / f"{name}.png"
        save_figure(figure, path)
        print(path)


def _choose_core_counts(network: VECANetwork, requested: Sequence[int] | None) -> list[int]:
    """Validate and sort `--cores`. The default stops at the smallest trained core count."""
    min_trained_count = min(network.budget.budgets)
    defaults = {max(network.active_cores // divisor, min_trained_count) for divisor in (1, 2, 4, 8)}
    return sorted(
        validate_integer("Each of --cores", count, 1, network.max_cores)
        for count in requested or defaults
    )


def _choose_layers(network: VECANetwork, requested: Sequence[int] | None) -> list[int]:
    last_index = network.num_layers - 1
    if requested:
        return [validate_integer("Each of --layers", index, 0, last_index) for index in requested]
    interval_count = DEFAULT_LAYER_COUNT - 1
    return sorted({round(step * last_index / interval_count) for step in range(interval_count + 1)})


def main(argv: Sequence[str] | None = None) -> int:
    return run_tool(add_arguments, run_visualize, argv)


if __name__ == "__main__":
    sys.exit(main())
