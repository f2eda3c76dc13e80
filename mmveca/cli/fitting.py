"""The `fit` command."""

from __future__ import annotations

import argparse
import re
import shlex
import time
from dataclasses import fields
from pathlib import Path

from mmveca.cli import common
from mmveca.fitting.tasks import TASK_NAMES


def add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_root", metavar="DIR", help="the directory of images and labels")
    add_task_argument(parser)
    add_length_arguments(parser)
    parser.add_argument(
        "--work-dir", type=Path, metavar="DIR", help="default: work_dirs/ and the data's name"
    )
    parser.add_argument(
        "--pretrained", metavar="FILE|VIT|none", help="default: DINOv2 with registers"
    )
    parser.add_argument("--plan-only", action="store_true", help="write plan.py, and do not train")
    parser.add_argument(
        "--images", metavar="PATH", help="the images' directory within DIR, if it is not detected"
    )
    parser.add_argument(
        "--labels", metavar="PATH", help="the labels' directory, or one file for all images"
    )
    parser.add_argument("--val-images", metavar="PATH", help="the validation images' directory")
    parser.add_argument("--val-labels", metavar="PATH", help="the labels of --val-images")
    parser.add_argument("--fold", type=_parse_fold, metavar="K/N", help="validate on fold K of N")
    parser.add_argument(
        "--group", metavar="REGEX", help="keep images whose names have the same match in one split"
    )
    parser.add_argument(
        "--exclude", action="extend", nargs="+", metavar="GLOB", help="ignore these files"
    )
    parser.add_argument("--seed", type=int, default=0, help="seeds the split and the training")
    common.add_cfg_options_argument(parser)
    common.add_device_argument(parser)


def add_task_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task",
        choices=TASK_NAMES,
        help="predict each pixel's class, each object's mask or box, or each image's class. "
        "Default: the one that the labels allow, and otherwise semantic",
    )


def add_length_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--minutes` and `--max-iters`, which exclude each other."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--minutes",
        type=common.parse_minutes,
        metavar="M",
        help="the time limit of a fit. Default: 10 on a CPU, and 30 on a GPU",
    )
    group.add_argument(
        "--max-iters", type=common.parse_positive_int, metavar="N", help="train for N steps"
    )


def run_fit(args: argparse.Namespace) -> None:
    """Train a model on labelled images, without a config."""
    start_time = time.monotonic()  # The time limit includes the following imports.
    from mmveca.fitting.flags import FitFlags
    from mmveca.fitting.job import FitJob

    args.options = common.parse_cfg_options(args.cfg_options)
    flags = FitFlags(**{field.name: getattr(args, field.name) for field in fields(FitFlags)})
    job = FitJob(flags, start_time=start_time)
    directory = job.directory
    if args.plan_only:
        job.run_planning()
        print(f"The plan is {directory.plan_path}. To train, run this again without --plan-only.")
        return
    job.run()
    print(f"\nThe report is {directory.report_path}")
    print(f"This took {(time.monotonic() - start_time) / 60:.1f} minutes. To predict:")
    print(f"    mmveca infer {shlex.quote(str(directory.model_path))} IMAGES")


def _parse_fold(text: str) -> tuple[int, int]:
    """Parse `K/N` into `(K, N)`."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match:
        number, count = map(int, match.groups())
        if count > 1 and 1 <= number <= count:
            return number, count
    raise argparse.ArgumentTypeError(f"{text!r} is not a fold, such as 2/5")
