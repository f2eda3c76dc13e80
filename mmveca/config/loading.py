"""Loading of a config by its path or by a shipped config's name."""

from __future__ import annotations

import copy
import os
from pathlib import Path

from mmengine.config import Config
from mmengine.config.utils import ConfigParsingError
from mmengine.utils import import_modules_from_strings

from mmveca.compat.for_mmengine import require_toolbox
from mmveca.config import derived, sizes
from mmveca.config.cfg_options import apply_cfg_options
from mmveca.config.data_root import apply_data_root, parse_config_file
from mmveca.config.flags import Flags
from mmveca.config.overrides import ANY_KEY, preserve_overrides
from mmveca.config.plans import expand_plan
from mmveca.config.resolver import apply_path_flags
from mmveca.config.unread_keys import (
    check_keys_are_read,
    find_likely_misspellings,
    warn_of_unused_variables,
)
from mmveca.config_tree import Options, get_backbone_config
from mmveca.errors import TOOLBOX_EXTRAS, OptionError, UserError
from mmveca.paths import StrPath, config_path, get_resource_root
from mmveca.upgrade import upgrade_config

PARSE_ERRORS = (
    ConfigParsingError,
    ImportError,
    KeyError,
    NameError,
    OSError,
    SyntaxError,
    TypeError,
    ValueError,
)
READ_BASE_ADVICE = """
read_base() takes only pure-Python configs, and mmveca's are text configs. To inherit from one,
remove the imports, name each type as a string, and begin with:
    _base_ = "mmveca::upernet_veca_b_ade20k.py\""""


def load_config(
    config: StrPath | Config,
    options: Options | None = None,
    *,
    data_root: StrPath | None = None,
    pretrained: StrPath | None = None,
) -> Config:
    """Read a config and apply the overrides, without reading any data or weights.

    Every run passes the result to `resolve`, which derives the remaining values.

    Args:
        config: A path, a shipped config's name such as `upernet_veca_b_ade20k.py`, or a config
            to copy.
        options: Overrides as for `--cfg-options`, such as `{"model.backbone.active_cores": 16}`.
        data_root: The directory of every dataset and evaluator.
        pretrained: The backbone's checkpoint, a pretrained ViT's name, or `"none"` for random
            weights.
    """
    cfg = read_config(config, options)
    apply_path_flags(cfg, Flags(data_root=data_root, pretrained=pretrained))
    if get_backbone_config(cfg).get("arch"):
        sizes.fill_authors_checkpoint(cfg)
    with preserve_overrides(cfg, "class_names", ANY_KEY):
        derived.fill_class_names(cfg, checkpoint=None, has_data=False)
    return cfg


def read_config(config: StrPath | Config, options: Options | None = None) -> Config:
    """Read or copy a config and apply `options`, without deriving any value."""
    if isinstance(config, Config):
        cfg = expand_plan(copy.deepcopy(config))
    else:
        cfg = _read_config_file(config)
    if cfg.get("default_scope") in TOOLBOX_EXTRAS:
        require_toolbox(cfg.default_scope)
    apply_data_root(cfg)  # A user may have edited `data_root` in a dump.
    apply_cfg_options(cfg, options or {})
    with preserve_overrides(cfg, "data_root"):
        apply_data_root(cfg)
    return cfg


def _read_config_file(name: StrPath) -> Config:
    path = str(name) if Path(name).is_file() else config_path(name)
    try:
        cfg = expand_plan(parse_config_file(path))
        upgrade_config(cfg._cfg_dict)
        if cfg.get("custom_imports"):
            import_modules_from_strings(**cfg.custom_imports)
    except UserError:
        raise
    except PARSE_ERRORS as error:
        advice = READ_BASE_ADVICE if b"read_base" in Path(path).read_bytes() else ""
        raise OptionError(f"{path} could not be read as a config: {error}{advice}") from None
    if "model" not in cfg:
        raise OptionError(f"{path} defines no model. Give a complete config, not one of its bases.")

    is_shipped = Path(path).resolve().is_relative_to(get_resource_root() / "configs")
    if not is_shipped:
        warn_of_unused_variables(cfg, Path(path))
        if not cfg.get("resolved"):  # A dump must open even if it has such a key.
            check_keys_are_read(cfg, find_likely_misspellings(cfg))
    cfg.setdefault("work_dir", os.path.join("work_dirs", Path(path).stem))
    return cfg
