"""The paths of the shipped configs, in an installed package or in a checkout."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

from mmveca.errors import OptionError, suggest_close_match

StrPath = str | PathLike[str]


def get_resource_root() -> Path:
    """Return the directory that contains `configs/`, `tools/` and `model-index.yml`."""
    package_directory = Path(__file__).resolve().parent
    if (package_directory / ".mim").is_dir():
        return package_directory / ".mim"
    return package_directory.parent


def list_shipped_configs() -> list[Path]:
    """Return the runnable configs, without those in `_base_/`."""
    return sorted((get_resource_root() / "configs").glob("*.py"))


def config_path(name: StrPath) -> str:
    """Return the path of a shipped config, such as `upernet_veca_b_ade20k`. `.py` is optional."""
    relative_path = Path(name).as_posix().removeprefix("configs/").removesuffix(".py") + ".py"
    path = get_resource_root() / "configs" / relative_path
    if not path.is_file():
        shipped_names = [config.name for config in list_shipped_configs()]
        suggestion = suggest_close_match(path.name, shipped_names)
        raise OptionError(
            f"There is no config {str(name)!r}, as a file or among the shipped ones.{suggestion} "
            "`mmveca configs` lists them."
        )
    return str(path)
