"""The `demo`, `doctor` and `configs` commands, which check and explore an installation."""

from __future__ import annotations

import argparse
from pathlib import Path

from mmveca.cli import common
from mmveca.paths import config_path, list_shipped_configs

DEMO_CONFIG = "upernet_veca_t_demo.py"


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir",
        type=Path,
        default="work_dirs/demo",
        metavar="DIR",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--max-iters", type=common.parse_positive_int, metavar="N", help="train for N steps"
    )
    common.add_device_argument(parser)


def run_demo(args: argparse.Namespace) -> int:
    """Train and evaluate a tiny UperNet on synthetic images."""
    from mmveca.checkpoints.sources import list_resumable_checkpoints
    from mmveca.data.sets.synthetic import write_synthetic_dataset

    data_root = args.work_dir / "data"
    output_directory = args.work_dir / "predictions"
    print(f"Generating synthetic images in {data_root}")
    write_synthetic_dataset(data_root)

    device_flags = []
    if args.device:
        device_flags = ["--device", args.device]
    run_flags = ["--data-root", str(data_root), "--work-dir", str(args.work_dir), *device_flags]
    train_command = ["train", DEMO_CONFIG, *run_flags]
    if args.max_iters:
        train_command += ["--max-iters", str(args.max_iters)]
    status = args.main(train_command)
    if status:
        return status

    checkpoint = str(list_resumable_checkpoints(args.work_dir)[0])
    infer_command = ["infer", DEMO_CONFIG, checkpoint, str(data_root / "images" / "validation")]
    infer_command += ["--cores", "16", "--out-dir", str(output_directory), *device_flags]
    sweep_command = ["sweep", DEMO_CONFIG, checkpoint, *run_flags, "--max-drop", "1"]
    sweep_command += ["--cores", "8", "16", "32", "64", "--cfg-options", "log_level=ERROR"]
    for command in (infer_command, sweep_command):
        status = args.main(command)
        if status:
            return status
    print(f"Overlays are in {output_directory / 'overlays'}")
    print("The data is synthetic, so these scores show only that the installation works.")
    return 0


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_device_argument(parser)


def run_doctor(args: argparse.Namespace) -> int:
    """Check the installation, and print a fix for each problem."""
    from mmveca import diagnostics

    versions = diagnostics.get_installed_versions()
    for name, version in versions.items():
        print(f"{name:<24}{version}")
    print()
    fixes = diagnostics.find_version_conflicts(versions)
    for name, run_check in diagnostics.build_checks(args.device).items():
        try:
            print(f"ok      {name}: {run_check()}")
        except Exception as error:  # The remaining checks must run, whatever the error is.
            message = " ".join(str(error).split())
            print(f"FAILED  {name}: {type(error).__name__}: {message}")
            fixes.append(diagnostics.suggest_fix(error))
    if not fixes:
        print("\nAll checks passed.")
        return 0
    for fix in dict.fromkeys(fixes):
        print(f"\nFix: {fix}")
    return 1


def add_configs_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="print the path of this config")


def run_configs(args: argparse.Namespace) -> None:
    """List the shipped configs, or print the path of one."""
    if args.name:
        print(config_path(args.name))
        return
    paths = list_shipped_configs()
    name_width = max(len(path.name) for path in paths)
    lines = [f"{path.name:<{name_width}}  {_read_config_description(path)}" for path in paths]
    print("\n".join(lines))


def _read_config_description(path: Path) -> str:
    """Return the comment on the first line of a config file, or "" if there is none."""
    first_line = path.read_text("utf-8").partition("\n")[0]
    if not first_line.startswith("#"):
        return ""
    return first_line.removeprefix("#").strip()
