"""The commands that train and evaluate a model, and check its data."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmveca import console
from mmveca.cli import common
from mmveca.errors import DataError, format_truncated_list

BAR_WIDTH = 30


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)
    parser.add_argument(
        "--pretrained",
        metavar="FILE|DIR|NAME|none",
        help="the backbone's weights: a file, a work directory, a saved model's directory or Hub "
        "name, a ViT such as facebook/dinov2-base, or none",
    )
    parser.add_argument(
        "--max-iters",
        type=common.parse_positive_int,
        metavar="N",
        help="train for N steps, with warm-up and decay rescaled",
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="FILE|DIR",
        help="continue from FILE, or from the latest checkpoint in DIR or in the work directory",
    )
    parser.add_argument("--amp", action="store_true", help="bf16 mixed precision")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="compile the model, and on a GPU use the experimental kernels and CUDA graphs",
    )
    parser.add_argument(
        "--batch-size",
        type=_parse_batch_size,
        metavar="N|auto",
        help="images on each device; auto takes as much of the recipe's batch as fits in memory, "
        "and accumulates the rest",
    )
    _add_image_size_argument(parser)
    parser.add_argument(
        "--accumulate",
        nargs="?",
        const=0,
        type=common.parse_positive_int,
        metavar="N",
        help="keep the recipe's batch size on fewer devices by summing gradients (over N passes)",
    )
    parser.add_argument(
        "--auto-scale-lr", action="store_true", help="scale the learning rate with the batch size"
    )
    common.add_print_config_argument(parser)
    common.add_run_arguments(parser)
    common.add_launcher_arguments(parser)


def run_train(args: argparse.Namespace) -> None:
    """Train a model, for any task."""
    from mmveca.engine import distributed, jobs
    from mmveca.engine.duration import DurationEstimateHook

    if args.batch_size == "auto":
        with console.redirect_logs_to_stderr():
            _replace_auto_batch_size(args)
    if args.print_config:
        common.print_config(args, jobs.TRAINING_REQUIREMENTS)
    else:
        cfg, flags = common.read_config_and_flags(args)
        jobs.train(cfg, flags, hooks=[DurationEstimateHook()])
    distributed.destroy_process_group()


def _parse_batch_size(text: str) -> int | str:
    if text == "auto":
        return text
    return common.parse_positive_int(text)


def _replace_auto_batch_size(args: argparse.Namespace) -> None:
    """Set `args.batch_size` to the largest that fits, and accumulate up to the recipe's."""
    from mmengine.dist import get_world_size

    from mmveca.analysis.batch_size import find_max_batch_size
    from mmveca.config.resolver import resolve
    from mmveca.engine import distributed, jobs

    args.batch_size = None
    cfg, flags = common.read_config_and_flags(args)
    # `--accumulate` without a count depends on the batch size, so it cannot apply yet.
    flags = replace(flags, accumulate=args.accumulate or None)
    cfg = resolve(cfg, replace(flags, required_inputs=jobs.TRAINING_REQUIREMENTS))
    device = distributed.set_up_process(cfg.launcher, cfg.get("env_cfg", {}))
    args.batch_size = find_max_batch_size(cfg, device, get_world_size())
    scales_lr = cfg.get("auto_scale_lr", {}).get("enable")
    if args.accumulate is None and not scales_lr:
        args.accumulate = 0


def _add_image_size_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image-size",
        type=common.parse_positive_int,
        nargs="+",
        metavar="PX",
        help="detectors: resize images to fit within this side, or this long and short side",
    )


def add_test_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument(
        "--split", choices=("train", "val", "test"), help="default: the config's test set"
    )
    parser.add_argument(
        "--tta", action="store_true", help="segmentation: with flips, and six scales unless native"
    )
    _add_image_size_argument(parser)
    common.add_threshold_argument(parser)
    parser.add_argument(
        "--report", action="store_true", help="write report.html and report.csv in the work dir"
    )
    parser.add_argument("--amp", action="store_true", help="bf16 mixed precision")
    parser.add_argument("--onnx", metavar="FILE", help="score this export of the checkpoint")
    parser.add_argument("--out", metavar="FILE", help="also write the scores as JSON")
    parser.add_argument(
        "--show-dir", type=Path, metavar="DIR", help="write an overlay of each prediction"
    )
    common.add_print_config_argument(parser)
    common.add_native_arguments(parser)
    common.add_run_arguments(parser)
    common.add_launcher_arguments(parser)


def run_test(args: argparse.Namespace) -> None:
    """Evaluate a checkpoint, for any task and at any core count."""
    from mmveca.checkpoints.writing import convert_to_builtin_types
    from mmveca.engine import distributed, jobs
    from mmveca.files import check_output_path, protect_inputs, write_json
    from mmveca.predict.reports import Report, list_test_files

    if args.threshold is not None:
        args.cfg_options = [*args.cfg_options, f"model.decode_head.threshold={args.threshold}"]
    if args.print_config:
        common.print_config(args, ["test"])
        return
    cfg, flags = common.read_config_and_flags(args)
    runner = jobs.prepare_test(cfg, args.checkpoint, flags=flags)
    _warn_of_validation_options(runner, args.cfg_options)
    if args.onnx:
        from mmveca.predict.export import use_onnx_model

        use_onnx_model(runner, args.onnx)
    with protect_inputs(list_test_files(runner) if args.out or args.report else ()):
        if args.out:
            check_output_path(args.out)
        report = None
        if args.report:
            report = Report(runner, runner.test_evaluator, runner.cfg.load_from)
        scores = runner.test()
        if args.out and runner.rank == 0:
            write_json(args.out, convert_to_builtin_types(scores))
        if report and runner.rank == 0:
            report.write(scores)
            print(f"The report is {report.path}, and report.csv beside it scores each image.")
    distributed.destroy_process_group()


def _warn_of_validation_options(runner: Any, cfg_options: list[str]) -> None:
    """Warn of each `val_*` override that lacks its `test_*` counterpart."""
    options = common.parse_cfg_options(cfg_options)
    for key in options:
        test_key = f"test_{key.removeprefix('val_')}"
        if key.startswith("val_") and test_key not in options:
            runner.logger.warning(f"{key} has no effect on a test, which reads {test_key}.")


def add_check_data_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser)


def run_check_data(args: argparse.Namespace) -> None:
    """Read every file of a config's data, and print a class histogram."""
    from mmengine.registry import DATASETS, DefaultScope

    from mmveca.config.resolver import resolve
    from mmveca.config_tree import SPLITS, list_datasets
    from mmveca.engine.preflight import check_class_count, check_splits_match

    cfg, flags = common.read_config_and_flags(args)
    cfg = resolve(cfg, replace(flags, required_inputs=SPLITS))
    checked_configs: list[object] = []
    datasets = []
    errors = []
    for split in SPLITS:
        for config in list_datasets(cfg, split):
            if config in checked_configs:
                continue
            checked_configs.append(config)
            try:
                with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
                    datasets.append(DATASETS.build(config))
                _check_dataset(split, datasets[-1])
            except DataError as error:
                errors.append(f"[{split}] {error}")
    if errors:
        raise DataError("\n".join(errors))
    for dataset in datasets:
        check_splits_match(datasets[0], dataset)
    check_class_count(cfg, datasets[0])
    print("Every file is valid.")


def _check_dataset(split: str, dataset: Any) -> None:
    """Read every sample of `dataset`, and print its class histogram."""
    from mmveca.data.sets.check import CheckableDataset, check_samples

    if not isinstance(dataset, CheckableDataset):
        raise DataError(
            f"{type(dataset).__name__} has no data check. Use one of the datasets in "
            "docs/own-data.md."
        )
    dataset.reads_all_windows = True
    image_count = len(dataset)  # type: ignore[arg-type]
    histogram = check_samples(
        dataset, range(image_count), progress_label=split, max_errors=image_count
    )
    title = f"{split}: {image_count:,} images"
    if histogram:
        title += f", {dataset.histogram_unit} by class"
    print(f"\n{title}")
    _print_histogram(histogram)


def _print_histogram(histogram: dict[str, int]) -> None:
    name_width = max(map(len, histogram), default=0)
    max_count = max([1, *histogram.values()])
    for name, count in histogram.items():
        print(f"  {name:<{name_width}} {count:>14,} {'#' * round(BAR_WIDTH * count / max_count)}")
    absent_classes = [name for name, count in histogram.items() if count == 0]
    if absent_classes:
        print(f"  Never seen: {format_truncated_list(absent_classes)}")
