"""The entry points of the `mmveca` command and of the scripts in `tools/`.

A command is two functions, `add_NAME_arguments(parser)` and `run_NAME(args)`. Only the second
imports torch, so `--help` is fast. The first line of its docstring is the command's help.
"""

from __future__ import annotations

import argparse
import atexit
import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from mmveca.console import filter_console
from mmveca.errors import UserError, format_install_advice
from mmveca.files import protect_inputs
from mmveca.heartbeat import run_heartbeat
from mmveca.version import __version__

AddArguments = Callable[[argparse.ArgumentParser], None]
RunCommand = Callable[[argparse.Namespace], int | None]

# The sections of `mmveca --help`. Each maps a command to the module that defines it.
COMMAND_GROUPS = {
    "getting started": dict(demo="basics", doctor="basics", configs="basics"),
    "training and evaluation": dict(
        fit="fitting", train="training", test="training", check_data="training"
    ),
    "prediction and deployment": dict(infer="predicting", sweep="predicting", export="predicting"),
    "pretrained weights": dict(convert="weights", download="weights", publish="weights"),
    "research": dict(get_flops="flops", reproduce="reproducing"),
}
DESCRIPTION = "VECA for OpenMMLab: segmentation, detection and classification at linear cost."
EXAMPLES = """\
examples:
  mmveca fit data/aerial --minutes 10
  mmveca infer work_dirs/aerial/model.pth image.tif --geojson
  mmveca train upernet_veca_b_ade20k.py --pretrained facebook/dinov2-base

Run `mmveca COMMAND --help` for a command's options."""
# The arguments that name input files, which no output may overwrite.
INPUT_ARGUMENTS = (
    "config",
    "checkpoint",
    "pretrained",
    "onnx",
    "image",
    "images",
    "labels",
)
# The toolboxes raise generic exceptions for a misspelled option or type, with these messages.
MISSPELLING_ERROR = re.compile(
    r"\S+__init__\(\) got an unexpected keyword argument '\w+'|\w+ is not in the \S+ registry"
)
INTERRUPTED_STATUS = 130  # the shell's exit status for SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `mmveca` command, and return its exit status."""
    return _execute_command(build_parser().parse_args(argv))


def run_script(command: str) -> None:
    """Run `mmveca COMMAND` with this process's arguments, and exit with its status."""
    sys.exit(main([command, *sys.argv[1:]]))


def run_tool(
    add_arguments: AddArguments, run: RunCommand, argv: Sequence[str] | None = None
) -> int:
    """Run a standalone script of `tools/` as a command is run, and return its exit status."""
    parser = argparse.ArgumentParser()
    _configure_parser(parser, add_arguments, run)
    return _execute_command(parser.parse_args(argv))


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of the `mmveca` command, with a subparser for each command."""
    parser = argparse.ArgumentParser(
        "mmveca", description=DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", help="one of those below")
    sections = []  # argparse cannot group subparsers, so the epilog lists them
    for title, commands in COMMAND_GROUPS.items():
        lines = [f"{title}:"]
        for name, module_name in commands.items():
            module = import_module(f"mmveca.cli.{module_name}")
            run = getattr(module, f"run_{name}")
            aliases = {name.replace("_", "-")} - {name}
            subparser = subparsers.add_parser(name, aliases=list(aliases))
            _configure_parser(subparser, getattr(module, f"add_{name}_arguments"), run)
            summary = (run.__doc__ or "").partition("\n")[0]
            lines.append(f"  {name:<12}{summary}")
        sections.append("\n".join(lines))
    parser.epilog = "\n\n".join([*sections, EXAMPLES])
    return parser


def _configure_parser(
    parser: argparse.ArgumentParser, add_arguments: AddArguments, run: RunCommand
) -> None:
    parser.description = run.__doc__
    add_arguments(parser)
    parser.add_argument("--verbose", action="store_true", help="print the full log")
    # `demo` runs other commands through `main`, which it cannot import without a cycle.
    parser.set_defaults(run=run, main=main, program=parser.prog)


def _execute_command(args: argparse.Namespace) -> int:
    """Call `args.run`, and turn an error that the user can fix into a message and a status."""
    # Otherwise, Python spends seconds at exit collecting the toolboxes' objects.
    atexit.register(gc.freeze)
    input_paths = [getattr(args, name, None) for name in INPUT_ARGUMENTS]
    try:
        with (
            run_heartbeat(f"Running {args.program}"),
            filter_console(not args.verbose),
            protect_inputs(input_paths),
        ):
            return args.run(args) or 0
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED_STATUS
    except Exception as error:
        message = describe_error(error)
        if message is None or os.environ.get("MMVECA_TRACEBACK"):
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1


def describe_error(error: Exception) -> str | None:
    """Return the message to print instead of a traceback, or None for an unexpected error."""
    if isinstance(error, UserError):
        # torch re-raises a data worker's error with the worker's traceback before the message.
        return str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
    if type(error).__name__ == "OutOfMemoryError":  # by name, so as not to import torch
        return (
            "The device ran out of memory. In training, add --batch-size auto or --amp, or set "
            "model.backbone.with_cp=True. In prediction, add --amp, or --native with a smaller "
            "--window."
        )
    if isinstance(error, OSError):
        if error.filename:
            return f"{error.filename}: {error.strerror}."
        return error.strerror
    if isinstance(error, ImportError):
        package = (error.name or "").partition(".")[0]
        if package in ("mmengine", "mmcv"):
            return f"{error}. {format_install_advice('all')} Or run `mmveca doctor`."
        if package in ("cv2", "ftfy", "regex"):
            return f"{error}. Run `mmveca doctor` for the fix."
    match = MISSPELLING_ERROR.search(str(error))
    if match:
        return f"{match[0]}. Check its spelling in the config and in --cfg-options."
    return None
