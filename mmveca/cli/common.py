"""The arguments that several commands share, and their conversion to a config and `Flags`."""

from __future__ import annotations

import argparse
import ast
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from mmveca import console
from mmveca.errors import OptionError

if TYPE_CHECKING:
    from mmengine.config import Config

    from mmveca.config.flags import Flags

CONFIG_KEYS_BY_FLAG = dict(
    work_dir="work_dir", device="env_cfg.device", skip_data_check="check_data"
)
CHECKPOINT_HELP = "a file, a work directory, or a saved model's directory or Hub name"
NATIVE_FLAGS = ("context", "window", "overlap")  # Each of these implies --native.


def add_config_arguments(parser: argparse.ArgumentParser, *, with_data_root: bool = True) -> None:
    parser.add_argument("config", help="a config file, or the name of a shipped one")
    if with_data_root:
        parser.add_argument(
            "--data-root",
            metavar="DIR",
            help="the dataset directory, for every loader and evaluator",
        )
    add_cfg_options_argument(parser)


def add_cfg_options_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override the config, as in model.backbone.active_cores=16",
    )


def add_run_arguments(
    parser: argparse.ArgumentParser, work_dir: str = "work_dirs/CONFIG_NAME"
) -> None:
    parser.add_argument("--work-dir", metavar="DIR", help=f"default: {work_dir}")
    parser.add_argument(
        "--skip-data-check", action="store_true", help="do not check the data files first"
    )
    add_device_argument(parser)


def add_launcher_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument(
        "--local-rank", "--local_rank", type=int, default=0, help="set by launchers"
    )


def add_native_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--native", action="store_true", help="predict at each image's original resolution"
    )
    parser.add_argument(
        "--context",
        choices=("windows", "whole"),
        help="core tokens for each window (the default), or one set for the whole image; implies "
        "--native",
    )
    parser.add_argument(
        "--window",
        type=parse_positive_int,
        metavar="PX",
        help="the window size; default: the training size",
    )
    parser.add_argument(
        "--overlap",
        type=float,
        metavar="FRACTION",
        help="the overlap between windows; default: from the config",
    )


def add_threshold_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="with two classes, predict the second where its probability exceeds P",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:0; default: a GPU if there is one")


def add_size_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument(
        "--size", "--shape", type=parse_positive_int, nargs="+", metavar="PX", help=help_text
    )


def get_size(args: argparse.Namespace) -> tuple[int, int] | None:
    """Return `--size` as a height and a width, or None if it is absent."""
    if not args.size:
        return None
    if len(args.size) > 2:
        raise OptionError(f"--size takes one side, or a height and a width, not {args.size}.")
    return args.size[0], args.size[-1]


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_minutes(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def parse_cfg_options(pairs: list[str]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs as mmengine's `DictAction` does, with two additions.

    A value may be a dict literal, and the items of `class_names` stay strings with their spaces.
    """
    from mmengine.config import DictAction

    parsed = argparse.Namespace(options={})
    for pair in pairs:
        key, _, text = pair.partition("=")
        try:
            if text.startswith(("{", "[{")):
                parsed.options[key] = ast.literal_eval(text)
            elif key == "class_names" and text != "None":
                parsed.options[key] = [name.strip(" '\"") for name in text.strip("[]").split(",")]
            else:
                DictAction([], "options")(None, parsed, [pair])
        except (ValueError, SyntaxError, AssertionError):
            raise OptionError(
                f"--cfg-options takes KEY=VALUE, not {pair!r}. Check its brackets, put no space "
                "around = or in a list, and give the config and the checkpoint first."
            ) from None
    return parsed.options


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the positional arguments: a config and a checkpoint, or a checkpoint alone."""
    add_config_arguments(parser)
    # With nargs="?", a flag between the two would make argparse skip one.
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP).required = False
    parser.usage = "%(prog)s [config] checkpoint [options]"


def add_print_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--print-config", action="store_true", help="print the config as it would run, and exit"
    )


def read_config_and_flags(args: argparse.Namespace) -> tuple[Config, Flags]:
    """Return the config with its overrides, and the flags to resolve it with.

    Without a config argument, the config is the one that the checkpoint stores. Under a launcher,
    this also joins the process group.
    """
    from mmveca.checkpoints.sources import resolve_directory
    from mmveca.config.loading import read_config
    from mmveca.engine import distributed

    if hasattr(args, "checkpoint") and args.checkpoint is None:
        args.checkpoint = args.config  # The only positional argument is the checkpoint.
        args.config = None
    if getattr(args, "checkpoint", None):
        args.checkpoint = resolve_directory(args.checkpoint)
    overrides = _collect_overrides(args)
    flags = _build_flags(args)
    cfg = read_config(args.config or _build_checkpoint_config(args, flags), overrides)
    cfg.launcher = getattr(args, "launcher", "none")
    if cfg.launcher != "none":
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
        distributed.set_up_process(cfg.launcher, cfg.get("env_cfg", {}))
    return cfg, flags


def _collect_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return `--cfg-options`, together with the config keys that other flags set."""
    overrides = parse_cfg_options(args.cfg_options)
    for name, key in CONFIG_KEYS_BY_FLAG.items():
        value = getattr(args, name, None)
        if not value:
            continue
        if name == "skip_data_check":
            value = False
        if overrides.setdefault(key, value) != value:
            raise OptionError(
                f"{key} is set to {overrides[key]!r}, but --{name.replace('_', '-')} would make it "
                f"{value!r}. Remove one of the two."
            )
    return overrides


def _build_flags(args: argparse.Namespace) -> Flags:
    from mmveca.config.flags import Flags

    arguments = vars(args)
    values = {field.name: arguments[field.name] for field in fields(Flags) if field.name in args}
    native_options = {key: arguments[key] for key in NATIVE_FLAGS if arguments.get(key) is not None}
    if native_options or arguments.get("native"):
        values["native"] = native_options
    else:
        values["native"] = None
    return Flags(**values)


def _build_checkpoint_config(args: argparse.Namespace, flags: Flags) -> Config:
    """Return the config that the checkpoint stores. `flags` caches the checkpoint's content."""
    from mmveca.config.stored import build_stored_config

    if str(args.checkpoint).endswith(".py"):
        raise OptionError(
            f"{args.checkpoint} is a config. Pass the checkpoint after it, or instead of it."
        )
    checkpoint = flags.checkpoint_content or {}
    return build_stored_config(checkpoint, args.checkpoint, with_data="data_root" in args)


def resolve_model_config(args: argparse.Namespace) -> Config:
    """Return the resolved config for a command that needs the model but no dataset."""
    from mmveca.config.resolver import resolve

    cfg, flags = read_config_and_flags(args)
    flags.has_data = False
    return resolve(cfg, flags)


def print_config(args: argparse.Namespace, required_inputs: Sequence[str]) -> None:
    """Print the resolved config to stdout. A missing required input causes only a warning."""
    from mmveca.config.resolver import format_config, resolve

    with console.redirect_logs_to_stderr():
        cfg, flags = read_config_and_flags(args)
        flags.required_inputs = required_inputs
        flags.warn_if_missing = True
        cfg = resolve(cfg, flags)
    print(format_config(cfg), end="")
