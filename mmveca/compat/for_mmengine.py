"""Patches for mmengine 0.10: its configs, its checkpoints, and the yapf that it imports."""

from __future__ import annotations

import io
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from mmveca.errors import TOOLBOX_EXTRAS, OptionError, format_install_advice
from mmveca.paths import config_path


def require_toolbox(toolbox: str) -> Path:
    """Return a toolbox's directory without importing it, or raise `OptionError` if it is absent."""
    spec = find_spec(toolbox)
    if spec is None or spec.origin is None:
        advice = format_install_advice(TOOLBOX_EXTRAS[toolbox])
        raise OptionError(f"This config needs {toolbox}, which is not installed. {advice}")
    return Path(spec.origin).parent


def patch_config_bases(config_module: Any) -> None:
    """Resolve `mmveca::path` bases, and find the toolboxes' base configs directly.

    mmengine 0.10 resolves `package::path` only for a fixed list of packages. It also parses the
    package's whole model index, and needs `pkg_resources`, which current setuptools lacks. Remove
    this patch when mmengine has none of these limits.
    """
    stock_get_path = config_module.Config._get_cfg_path

    def get_path_and_scope(base: str, filename: str) -> tuple[str, str | None]:
        package, _, relative_path = base.partition("::")
        if relative_path and package == "mmveca":
            return config_path(relative_path), None  # A scope would hide the toolbox's classes.
        if relative_path and package in TOOLBOX_EXTRAS:
            path = require_toolbox(package) / ".mim" / "configs" / relative_path
            if path.is_file():
                return str(path), package
        return stock_get_path(base, filename)

    config_module.Config._get_cfg_path = staticmethod(get_path_and_scope)


def patch_config_encoding(config_module: Any) -> None:
    """Accept a config file with a byte-order mark. Remove this patch when mmengine does."""
    config_module.open = _open_config_file


def _open_config_file(path: Any, mode: str = "r", **options: Any) -> Any:
    if mode != "r":
        return open(path, mode, **options)
    try:
        return io.StringIO(Path(path).read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def patch_checkpoint_loader(checkpoint_module: Any) -> None:
    """Fall back to mmveca's restricted reader when torch rejects a local checkpoint.

    With torch 2.6 or later, mmengine 0.10 cannot read the checkpoints that its own Runner writes.
    Remove this patch when mmengine writes only built-in types and tensors, as `VECARunner` does.
    """
    import torch

    if torch.__version__ < "2.6":  # A `TorchVersion` compares as a version, not as a string.
        return

    def load_checkpoint(filename: str, map_location: Any = None) -> Any:
        try:
            return checkpoint_module.load_from_local(filename, map_location)
        except UnpicklingError:
            from mmveca.checkpoints.reading import read_checkpoint
            from mmveca.checkpoints.writing import deserialize_histories

            checkpoint = read_checkpoint(filename)
            if "message_hub" in checkpoint:
                deserialize_histories(checkpoint["message_hub"])
            return checkpoint

    checkpoint_module.CheckpointLoader.register_scheme(
        prefixes="", loader=load_checkpoint, force=True
    )


def patch_yapf(driver_module: Any) -> None:
    """Rebuild yapf's cached grammar if the file is truncated.

    mmengine imports yapf, and yapf 0.43 renames its cache file before it has finished writing it.
    When several processes start together on a new machine, as the ranks of a job do, one can read
    the partial file and crash. Remove this patch when yapf closes the file before renaming it.
    """
    stock_load_grammar = driver_module.load_grammar

    def load_grammar(*args: Any, **options: Any) -> Any:
        try:
            return stock_load_grammar(*args, **options)
        except (EOFError, UnpicklingError):
            return stock_load_grammar(*args, **{**options, "force": True})

    driver_module.load_grammar = load_grammar


def set_default_device(device_type: str) -> None:
    """Override the device that mmengine chose on import.

    mmengine has no option for it, and on Apple machines it chooses MPS, which cannot run UperNet's
    pooling. Remove this function when the Runner accepts a device.
    """
    from mmengine.device import utils

    utils.DEVICE = device_type
