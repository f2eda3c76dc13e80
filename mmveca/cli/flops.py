"""The `get_flops` command."""

from __future__ import annotations

import argparse

from mmveca.cli import common


def add_get_flops_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser, with_data_root=False)
    common.add_size_argument(parser, "default: the config's crop or test size")
    parser.add_argument("--cores", type=int, help="the core count; default: the config's")


def run_get_flops(args: argparse.Namespace) -> None:
    """Count a config's parameters and multiply-adds, attention included."""
    from mmveca.analysis.cost import count_cost
    from mmveca.report import format_table

    if args.cores is not None:
        args.cfg_options = [*args.cfg_options, f"model.backbone.active_cores={args.cores}"]
    cost = count_cost(common.resolve_model_config(args), common.get_size(args))
    parts = [
        ("backbone, reference form", cost.backbone_parameters, cost.backbone_reference),
        ("backbone, as run on a CPU", cost.backbone_parameters, cost.backbone_as_run),
        ("neck and heads", cost.parameters - cost.backbone_parameters, cost.head),
        ("total, reference form", cost.parameters, cost.total),
    ]
    rows = []
    for name, parameter_count, multiply_adds in parts:
        gmacs = multiply_adds / 1e9
        rows.append((name, f"{parameter_count:,}", f"{gmacs:.2f}", f"{2 * gmacs:.2f}"))
    height, width = cost.size
    print(format_table((f"{height} x {width} px", "parameters", "GMACs", "GFLOPs"), rows))
