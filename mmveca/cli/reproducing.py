"""The `reproduce` command."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmveca.cli import common
from mmveca.errors import OptionError, UserError
from mmveca.research.leaderboards import LEADERBOARDS, PROBES

if TYPE_CHECKING:
    from mmveca.research.reproduce import Reproduction

DEFAULT_PROBE_CORE_COUNTS = (8, 16, 32, 64)


def add_reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("leaderboard", choices=[*LEADERBOARDS, "probes"])
    parser.add_argument("--config", help="another model or schedule; default: VECA-B's")
    parser.add_argument("--data-root", metavar="DIR")
    parser.add_argument("--pretrained", metavar="FILE|VIT|none")
    parser.add_argument(
        "--work-dir", metavar="DIR", help="default: work_dirs/reproduce/CONFIG_NAME"
    )
    parser.add_argument(
        "--devices", type=common.parse_positive_int, help="default: every GPU, or one CPU rank"
    )
    parser.add_argument(
        "--max-iters", type=common.parse_positive_int, metavar="N", help="a short trial, of N steps"
    )
    parser.add_argument("--amp", action="store_true", help="bf16 mixed precision")
    parser.add_argument("--tta", action="store_true", help="ADE20K: add the multi-scale score")
    parser.add_argument(
        "--sets", nargs="+", choices=PROBES, help="probes: default: every set that has data"
    )
    parser.add_argument(
        "--cores",
        nargs="+",
        type=common.parse_positive_int,
        help="probes: the core counts; default: 8 to 64",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")
    common.add_device_argument(parser)
    common.add_cfg_options_argument(parser)


def run_reproduce(args: argparse.Namespace) -> None:
    """Reproduce a leaderboard: check the data, train or resume, test, and write a report."""
    if args.leaderboard == "probes":
        _reject_flags(args, "config", "tta")
        _reproduce_probes(args)
    else:
        _reject_flags(args, "sets", "cores")
        _reproduce_leaderboard(args)


def _reproduce_probes(args: argparse.Namespace) -> None:
    from mmveca.research.probes import ProbeTable

    table = ProbeTable(
        Path(args.data_root or "data"),
        Path(_get_work_dir(args, "probes")),
        sorted(set(args.cores or DEFAULT_PROBE_CORE_COUNTS)),
        args.pretrained,
        args.sets or (),
        common.parse_cfg_options(args.cfg_options),
        _get_run_options(args),
    )
    print(table.describe_plan() if args.dry_run else table.run())


def _reproduce_leaderboard(args: argparse.Namespace) -> None:
    from mmveca.config.checks import check_paths
    from mmveca.research.reproduce import Reproduction, format_comparability

    args.config = args.config or LEADERBOARDS[args.leaderboard].config
    args.work_dir = _get_work_dir(args, Path(args.config).stem)
    job = Reproduction(
        args.leaderboard,
        args.config,
        common.resolve_model_config(args),
        data_root=args.data_root,
        pretrained=args.pretrained,
        tta=args.tta,
        **_get_run_options(args),
    )
    if args.dry_run:
        _print_plan(job)
        return
    check_paths(job.cfg, "train", "test", weights=True)
    job.maximize_batch_size()
    print(format_comparability(job.list_caveats()), flush=True)
    print(job.run())


def _print_plan(job: Reproduction) -> None:
    from mmveca.config.checks import check_paths
    from mmveca.research.reproduce import format_comparability

    job.maximize_batch_size(measure_memory=False)
    print(shlex.join(job.build_train_command()))
    for command in job.build_test_commands("LAST_CHECKPOINT").values():
        print(shlex.join(command))
    if job.batch_size != job.cfg.train_dataloader.batch_size:
        print("\nIf that --batch-size does not fit in memory, the run lowers it and accumulates.")
    print(f"\nThe report will be {job.work_dir / 'report.md'}\n")
    try:
        check_paths(job.cfg, "train", "test", weights=True)
        print(format_comparability(job.list_caveats()))
    except UserError as error:
        print(f"Before it can run:\n{error}")


def _reject_flags(args: argparse.Namespace, *names: str) -> None:
    for name in names:
        if getattr(args, name):
            raise OptionError(f"--{name} is not for {args.leaderboard}. Remove it.")


def _get_work_dir(args: argparse.Namespace, run_name: str) -> str:
    if args.max_iters:  # the full run must not resume a trial
        run_name += f"_{args.max_iters}_steps"
    return args.work_dir or f"work_dirs/reproduce/{run_name}"


def _get_run_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `Reproduction` that leaderboards and probes share."""
    import torch

    from mmveca.devices import choose_device

    available_devices = 1
    if choose_device(args.device).type == "cuda":
        available_devices = torch.cuda.device_count()
    return dict(
        devices=args.devices or available_devices,
        max_iters=args.max_iters,
        options=args.cfg_options,
        amp=args.amp,
        device=args.device,
    )
