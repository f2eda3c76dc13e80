#!/usr/bin/env python
"""Time a config's training and validation, or the forward and backward passes of models.

Only the functions that run a benchmark import torch, so that `--help` answers at once.
"""

from __future__ import annotations

import argparse
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarking.catalog import CONTENDER_LABELS, DEFAULT_MODELS, MODEL_SPECS
from mmveca.cli import common, run_tool
from mmveca.errors import OptionError, UserError, import_optional
from mmveca.heartbeat import announce_stage

if TYPE_CHECKING:
    import torch

    from benchmarking.throughput.comparison import Figures

CONFIG_ONLY_ARGUMENTS = (
    "contenders",
    "data_root",
    "pretrained",
    "steps",
    "val_images",
    "cfg_options",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_config_arguments(parser.add_argument_group("to time a config's training and validation"))
    _add_model_arguments(parser.add_argument_group("to time single passes of models"))
    parser.add_argument(
        "--batch-size", type=common.parse_positive_int, help="default: 1, or the config's"
    )
    parser.add_argument("--amp", action="store_true", help="bf16 autocast")
    parser.add_argument("--out-dir", type=Path, default="work_dirs/benchmark")
    common.add_device_argument(parser)


def _add_config_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--config", help="a config file, or the name of a shipped one")
    group.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDER_LABELS,
        help="default: ours and stock, and stock-compiled on a GPU",
    )
    group.add_argument(
        "--data-root", metavar="DIR", help="default: the config's, or else generated data"
    )
    group.add_argument(
        "--pretrained", metavar="FILE|VIT|none", help="default: the config's, or else none"
    )
    group.add_argument(
        "--steps",
        type=common.parse_positive_int,
        metavar="N",
        help="default: 100 on a GPU, and 3 on a CPU",
    )
    group.add_argument(
        "--val-images", type=int, metavar="N", help="default: 200 on a GPU, and 4 on a CPU"
    )
    common.add_cfg_options_argument(group)


def _add_model_arguments(group: argparse._ArgumentGroup) -> None:
    positive_int = common.parse_positive_int
    group.add_argument("--models", nargs="+", choices=MODEL_SPECS, default=DEFAULT_MODELS)
    group.add_argument(
        "--sizes", type=positive_int, nargs="+", default=(224, 512, 1024), help="image sides in px"
    )
    group.add_argument("--cores", type=positive_int, nargs="+", default=(64, 8), help="core counts")
    group.add_argument(
        "--mode", choices=("infer", "train"), default="infer", help="train is forward and backward"
    )
    group.add_argument(
        "--arch", default="base", help="of VECA and DINOv2; the other models are always Base"
    )
    group.add_argument(
        "--rounds", type=positive_int, default=5, help="timed rounds, after one warm-up round"
    )
    group.add_argument(
        "--cuda-graphs", action="store_true", help="replay each backbone's inference as a graph"
    )
    group.add_argument("--memory-limit", type=float, metavar="GB", help="for each case on a CPU")
    group.add_argument("--append", action="store_true", help="keep the earlier runs in --out-dir")


def run_benchmark(args: argparse.Namespace) -> None:
    """Time a config's training against the stock toolbox, or VECA against other backbones."""
    if args.config:
        _benchmark_config(args)
        return
    for name in CONFIG_ONLY_ARGUMENTS:
        if getattr(args, name):
            flag = _format_flag(name)
            raise OptionError(f"{flag} needs --config CONFIG. Add that, or remove {flag}.")
    args.batch_size = args.batch_size or 1
    _benchmark_models(args)


def _benchmark_config(args: argparse.Namespace) -> None:
    from benchmarking.throughput import comparison
    from mmveca import report
    from mmveca.devices import choose_device

    if args.batch_size:
        args.cfg_options = [*args.cfg_options, f"train_dataloader.batch_size={args.batch_size}"]
    device = choose_device(args.device)
    cfg, flags = common.read_config_and_flags(args)
    workload = comparison.Workload.choose(device, args.steps, args.val_images)
    default_contenders = ["ours", "stock"]
    if device.type == "cuda":
        default_contenders.append("stock-compiled")

    results = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        cfg, is_generated = comparison.prepare_config(cfg, flags, workload, device, directory)
        for contender in dict.fromkeys(args.contenders or default_contenders):
            stage = f"Timing {CONTENDER_LABELS[contender]}"
            print(f"{stage}.", flush=True)
            with announce_stage(stage):
                result = comparison.run_contender(cfg, contender, workload, device, directory)
            results.append(result)

    data_source = "generated" if is_generated else "given"
    precision = "bf16" if args.amp else "default precision"
    title = (
        f"{Path(args.config).name} on {data_source} data, {precision}, "
        f"batch {cfg.train_dataloader.batch_size}, {cfg.train_dataloader.num_workers} workers, "
        f"{workload.step_count} steps, {report.describe_hardware(device)}"
    )
    _report_throughput(title, results, args.out_dir)


def _report_throughput(title: str, results: Sequence[Figures], output_directory: Path) -> None:
    """Print and write the results, and raise `UserError` if a required contender failed."""
    from benchmarking.throughput import comparison
    from mmveca import report
    from mmveca.diagnostics import get_installed_versions
    from mmveca.files import archive_files, write_json

    text = f"{title}\n\n{comparison.format_table(results)}\n"
    print(f"\n{text}")
    json_path = output_directory / "throughput.json"
    markdown_path = output_directory / "throughput.md"
    archive_files([json_path, markdown_path])
    versions = get_installed_versions()
    write_json(json_path, dict(format_version=1, title=title, versions=versions, results=results))
    report.write_text(markdown_path, text)
    print(f"throughput.md is in {output_directory}, and throughput.json has each run's log.")
    if any("failure" in result and result["contender"] != "stock-compiled" for result in results):
        raise UserError(f"A contender failed. Its log is in {json_path}.")


def _benchmark_models(args: argparse.Namespace) -> None:
    from benchmarking import results
    from benchmarking.cases import list_cases, measure_cases
    from benchmarking.models import ModelPool
    from mmveca.devices import allow_tf32, check_bf16, choose_device
    from mmveca.diagnostics import get_installed_versions

    # A missing package must be reported before the measurements, not after them.
    import_optional("matplotlib", "The benchmark's plot", extra="benchmark")
    device = choose_device(args.device)
    cases = list_cases(args.models, args.cores, args.sizes, args.mode, args.batch_size)
    if args.cuda_graphs:
        _check_cuda_graphs(args, device)
    if args.amp:
        check_bf16(device)
    pool = ModelPool(args.arch, device, max(args.cores), args.cuda_graphs)
    max_bytes = int(args.memory_limit * 1e9) if args.memory_limit else None
    with allow_tf32():
        measure_cases(cases, pool, round_count=args.rounds, amp=args.amp, max_bytes=max_bytes)

    title = _format_title(args, device)
    print(f"{title}\n\n{results.format_table(cases)}\n")
    metadata = dict(title=title, command=_format_command(args), versions=get_installed_versions())
    results.save_run(cases, metadata, args.out_dir, append=args.append)
    print(f"benchmark.md, benchmark.json and benchmark.png are in {args.out_dir}")


def _check_cuda_graphs(args: argparse.Namespace, device: torch.device) -> None:
    specs = [MODEL_SPECS[name] for name in args.models]
    has_only_backbones = all(
        not spec.config and not spec.interface and spec.runtime == "torch" for spec in specs
    )
    if device.type != "cuda" or args.mode == "train" or not has_only_backbones:
        raise OptionError(
            "--cuda-graphs needs a CUDA device, --mode infer, and only torch backbones in "
            "--models. Remove --cuda-graphs."
        )


def _format_title(args: argparse.Namespace, device: torch.device) -> str:
    from mmveca.report import describe_hardware

    if args.amp:
        precision = "bf16"
    elif device.type == "cuda":
        precision = "TF32"
    else:
        precision = "fp32"
    if args.cuda_graphs:
        precision += ", CUDA graphs"
    mode = "Training step" if args.mode == "train" else "Inference"
    hardware = describe_hardware(device)
    return f"{mode}, VECA {args.arch}, {precision}, batch {args.batch_size}, {hardware}"


def _format_command(args: argparse.Namespace) -> str:
    """Return the command line that repeats this run, with every default spelled out."""
    command = ["python", "tools/benchmark.py"]
    for name in ("models", "sizes", "cores"):
        command += [_format_flag(name), *map(str, getattr(args, name))]
    for name in ("mode", "arch", "batch_size", "rounds", "memory_limit", "device"):
        if getattr(args, name) is not None:
            command += [_format_flag(name), str(getattr(args, name))]
    for name in ("amp", "cuda_graphs"):
        if getattr(args, name):
            command.append(_format_flag(name))
    return shlex.join(command)


def _format_flag(argument_name: str) -> str:
    return "--" + argument_name.replace("_", "-")


def main(argv: Sequence[str] | None = None) -> int:
    return run_tool(add_arguments, run_benchmark, argv)


if __name__ == "__main__":
    sys.exit(main())
