"""The commands that convert, download and publish weights."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pretrained",
        metavar="VIT",
        help="a DINOv3, DINOv2 or plain ViT: its name, NAME@REVISION, directory, file or URL",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    group = parser.add_argument_group("for a file whose keys leave the model open")
    group.add_argument(
        "--model",
        metavar="NAME",
        type=lambda name: name.rpartition("/")[2],  # Its name on the Hub is timm/NAME.
        help="timm's name of the model, which gives the normalization, activation and head count",
    )
    group.add_argument("--num-heads", type=int, metavar="N", help="default: that model's")
    group.add_argument("--prefix", help="which of the file's ViTs to take, such as teacher")


def run_convert(args: argparse.Namespace) -> None:
    """Convert a pretrained ViT into a VECA backbone, with no training."""
    from mmveca.checkpoints import publishing
    from mmveca.files import protect_inputs
    from mmveca.weight_files.source import add_source_options, parse_source

    source = add_source_options(
        args.pretrained, model=args.model, num_heads=args.num_heads, prefix=args.prefix
    )
    with protect_inputs([parse_source(source).location]):
        publishing.check_checkpoint_path(args.out)
    checkpoint = publishing.convert_pretrained_vit(source)
    publishing.write_converted_checkpoint(checkpoint, args.out)


def add_download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arch", nargs="?", default="base", choices=("small", "small_plus", "base", "large")
    )
    parser.add_argument(
        "--file", metavar="NAME", help="default: the file whose name matches the architecture"
    )


def run_download(args: argparse.Namespace) -> None:
    """Download the authors' weights from Google Drive into pretrain/."""
    from mmveca.checkpoints.download import download_weights

    print(f"The weights are in {download_weights(args.arch, args.file)}")


def add_publish_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint")
    parser.add_argument(
        "out", nargs="?", help="a file name or a directory; default: the checkpoint's directory"
    )


def run_publish(args: argparse.Namespace) -> None:
    """Strip a checkpoint to its weights, and add its hash to the file name."""
    from mmveca.checkpoints.publishing import publish_checkpoint

    print(publish_checkpoint(args.checkpoint, args.out))
