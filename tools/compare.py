#!/usr/bin/env python
"""Compare `fit` with the models that one would otherwise train, in the same time."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

from mmveca import report
from mmveca.cli import common, run_tool
from mmveca.cli.fitting import add_length_arguments
from mmveca.files import write_json
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.plan import read_plan
from mmveca.fitting.work_dir import PLAN_NAME, choose_work_dir
from mmveca.option_checks import validate_choice

MODEL_NAMES = ("veca", "unet", "no-veca", "torchvision", "components")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_root", metavar="DIR", help="the directory of images and labels")
    parser.add_argument("--task", choices=("semantic", "instances", "boxes"), default="semantic")
    add_length_arguments(parser)
    parser.add_argument("--pretrained", metavar="FILE", help="default: DINOv2 with registers")
    parser.add_argument("--models", nargs="+", choices=MODEL_NAMES, help="default: all of the task")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument(
        "--work-dir", type=Path, metavar="DIR", help="default: work_dirs/compare_NAME"
    )
    common.add_cfg_options_argument(parser)
    common.add_device_argument(parser)


def run_compare(args: argparse.Namespace) -> None:
    """Compare `fit` with the models that one would otherwise train, in the same time."""
    # Each module imports its own toolbox.
    module = import_module(
        "comparison.semantic" if args.task == "semantic" else "comparison.objects"
    )
    model_names = module.list_models(args.task)
    for name in args.models or ():
        validate_choice(f"--models with --task {args.task}", name, model_names)
    work_dir = args.work_dir
    if work_dir is None:
        name = f"compare_{Path(args.data_root).resolve().name}"
        work_dir = choose_work_dir(name, os.path.abspath(args.data_root), f"*/{PLAN_NAME}")
    rows = []
    for seed, model_name in product(args.seeds, args.models or model_names):
        flags = FitFlags(
            args.data_root,
            work_dir / f"{model_name}-{seed}",
            minutes=args.minutes,
            max_iters=args.max_iters,
            pretrained=args.pretrained,
            seed=seed,
            options=common.parse_cfg_options(args.cfg_options),
            device=args.device,
            task=args.task,
        )
        result = get_or_measure_result(module, flags, model_name)
        figures = [f"{result[key]:.1f}" for key in module.COLUMNS]
        rows.append((model_name, seed, result["steps"], *figures))
    header = ("model", "seed", "steps", *module.COLUMNS.values())
    print(f"\n{report.format_table(header, rows)}")


def get_or_measure_result(module: ModuleType, flags: FitFlags, model_name: str) -> dict[str, Any]:
    """Return a model's `result.json`. Train it first, unless that file is up to date."""
    job = module.create_job(flags, model_name)
    result_path = job.directory.path / "result.json"
    inputs = dict(job.flags.to_record(), data_stamp=job.data.stamp)
    if result_path.exists() and not job.has_replaced_weights(read_plan(job.directory.plan_path)):
        result = json.loads(result_path.read_bytes())
        if result["asked"] == inputs:
            return result
    result = dict(
        module.measure_job(job, flags), asked=inputs, hardware=report.describe_hardware(job.device)
    )
    write_json(result_path, result)
    return result


def main(argv: Sequence[str] | None = None) -> int:
    return run_tool(add_arguments, run_compare, argv)


if __name__ == "__main__":
    sys.exit(main())
