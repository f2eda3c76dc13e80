"""Derivation of the backbone's options from its weights, and of the heads' widths from those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from mmengine.config import Config, ConfigDict

from mmveca.backbone import get_pretrained_source
from mmveca.checkpoints.authors import AUTHORS_FILES
from mmveca.checkpoints.layouts import StoredBackbone, has_converted_backbone
from mmveca.checkpoints.loading import (
    compute_converted_backbone_lr,
    is_weights_available,
    read_weights,
)
from mmveca.checkpoints.reading import (
    Checkpoint,
    get_mmveca_metadata,
    list_resume_candidates,
    read_first_resumable,
)
from mmveca.config.overrides import get_override_paths
from mmveca.config_tree import (
    get_backbone_config,
    get_nested_value,
    get_type_name,
    iter_nested_dicts,
)
from mmveca.console import warn_once
from mmveca.nn import ARCHS, Arch
from mmveca.option_checks import validate_float
from mmveca.paths import StrPath

NECK_AND_HEAD_KEYS = ("neck", "decode_head", "auxiliary_head", "head")
# After these necks, or with none, the heads receive feature maps of the backbone's width.
WIDTH_PRESERVING_NECKS = ("", "Feature2Pyramid", "GlobalAveragePooling")
BASE_ARCH = ARCHS["base"]
BASE_OUT_INDICES = (3, 5, 7, 11)  # as in mmseg's configs for ViT-B
OTHER_PROBES_MODULE = "other_probes"  # It holds the probes of all but the largest core count.
# The weights of a converted backbone work with any value of these options.
WEIGHT_INDEPENDENT_OPTIONS = ("window", "max_cores")


def fill_authors_checkpoint(cfg: Config) -> None:
    """Replace a backbone's `init_cfg.checkpoint` of None with the authors' file for its `arch`.

    An architecture that the authors did not publish starts from random weights.
    """
    backbone = get_backbone_config(cfg)
    init_cfg = backbone.get("init_cfg")
    if not isinstance(init_cfg, dict) or get_type_name(backbone) != "VECA":
        return
    path = init_cfg.get("checkpoint", "")
    if path is None or (cfg.get("auto_size") and path == AUTHORS_FILES["base"]):
        arch_name = _find_arch_name(Arch.parse(backbone.get("arch")))
        if arch_name in AUTHORS_FILES:
            backbone["init_cfg"] = dict(type="Pretrained", checkpoint=AUTHORS_FILES[arch_name])
        else:
            backbone["init_cfg"] = None


def _find_arch_name(arch: Arch) -> str:
    """Return the key of `arch` in `ARCHS`, or an empty string for a custom architecture."""
    return next((name for name in ARCHS if ARCHS[name] == arch), "")


def apply_weights_options(cfg: Config, path: StrPath | None, checkpoint: Checkpoint | None) -> None:
    """Take the backbone's options and default learning rate from the weights that the run loads.

    These are `checkpoint`, the content of `path`, if there is one. Otherwise they come from
    `resume`, `load_from` or the backbone's `init_cfg`, in that order.
    """
    backbone = get_backbone_config(cfg)
    if get_type_name(backbone) != "VECA":
        return
    is_whole_model = True
    needs_default_lr = False
    if checkpoint is None:
        resume_candidates = list_resume_candidates(cfg)
        if resume_candidates:
            path, checkpoint = read_first_resumable(resume_candidates)
            lr_path = ("run", "schedule", "paramwise", "backbone_lr")
            _set_default_backbone_lr(
                cfg, get_nested_value(get_mmveca_metadata(checkpoint), lr_path)
            )
        else:
            is_whole_model = bool(cfg.get("load_from"))
            path = cfg.get("load_from") or get_pretrained_source(backbone.get("init_cfg"))
            if not path or not is_weights_available(path):  # Loading reports a missing file.
                return
            checkpoint = read_weights(path)
            needs_default_lr = _derives_from_conversion(checkpoint)

    needs_arch = backbone.get("arch", "base") is None or cfg.get("auto_size")
    if needs_arch or has_converted_backbone(checkpoint):
        _inherit_backbone_options(cfg, StoredBackbone.from_checkpoint(checkpoint, str(path)))
    if needs_default_lr:
        _set_default_backbone_lr(cfg, _compute_default_backbone_lr(cfg))
    if is_whole_model:
        _inherit_out_indices(backbone, checkpoint, str(path))
        _inherit_probe_core_count(cfg, checkpoint)


def _derives_from_conversion(checkpoint: Checkpoint) -> bool:
    """Return whether `convert` wrote `checkpoint`, or a converted backbone was trained into it."""
    source_model = get_mmveca_metadata(checkpoint).get("teacher")
    if not source_model:
        return False
    return "steps" in source_model or has_converted_backbone(checkpoint)


def _inherit_backbone_options(cfg: Config, stored: StoredBackbone) -> None:
    """Fill in the backbone's unset options. A converted backbone also overrides those set."""
    backbone = get_backbone_config(cfg)
    config_arch = None
    default_num_heads = None
    if backbone.get("arch"):
        config_arch = Arch.parse(backbone["arch"])
        default_num_heads = config_arch.num_heads
    options = stored.infer_inherited_options(default_num_heads)
    file_arch = Arch(**options.pop("arch"))
    file_arch_option = _find_arch_name(file_arch) or asdict(file_arch)
    is_arch_overridden = any("arch" in key_path for key_path in get_override_paths(cfg))

    if config_arch is None or (stored.is_converted and config_arch.has_shape_of(file_arch)):
        backbone["arch"] = file_arch_option
    elif stored.is_converted and not is_arch_overridden:
        warn_once(
            f"The config's backbone is {config_arch}. It is changed to that of {stored.source}, "
            f"which is {file_arch}."
        )
        adapt_to_arch(cfg, config_arch, file_arch)
        backbone["arch"] = file_arch_option
    for name, value in options.items():
        is_fixed_by_weights = stored.is_converted and name not in WEIGHT_INDEPENDENT_OPTIONS
        if backbone.get(name) is None or is_fixed_by_weights:
            backbone[name] = value


def _inherit_out_indices(backbone: ConfigDict, checkpoint: Checkpoint, source: str) -> None:
    """Fill in `out_indices` as the checkpoint's heads were trained, or warn of a difference."""
    trained_indices = get_backbone_config(get_mmveca_metadata(checkpoint)).get("out_indices")
    out_indices = backbone.get("out_indices", -1)
    if not trained_indices:
        return
    if out_indices is None:
        if np.shape(trained_indices) == np.shape(BASE_OUT_INDICES):
            backbone["out_indices"] = trained_indices
        return
    has_same_shape = np.shape(trained_indices) == np.shape(out_indices)
    if has_same_shape and not np.array_equal(trained_indices, out_indices):
        warn_once(
            f"The heads in {source} were trained on the layers {trained_indices}, and "
            f"model.backbone.out_indices is {out_indices}."
        )


def _inherit_probe_core_count(cfg: Config, checkpoint: Checkpoint) -> None:
    """Default `active_cores` to the only core count at which a frozen probe was trained."""
    metadata = get_mmveca_metadata(checkpoint)
    trained_backbone = get_backbone_config(metadata)
    depth = get_nested_value(metadata, ("backbone", "arch", "num_layers"))
    is_frozen = trained_backbone.get("frozen_stages", -1) in ("all", depth)
    if not is_frozen or trained_backbone.get("active_cores") is None:
        return
    backbone = get_backbone_config(cfg)
    if backbone.get("active_cores") is None or cfg.get("probe_cores"):
        backbone["active_cores"] = trained_backbone["active_cores"]


def _compute_default_backbone_lr(cfg: Config) -> float:
    """Return the `backbone_lr` for converted weights, from the layer decay and the depth."""
    paramwise_cfg = get_nested_value(cfg, ("optim_wrapper", "paramwise_cfg")) or {}
    decay_rate = validate_float("layer_decay_rate", paramwise_cfg.get("layer_decay_rate", 1.0), 0)
    arch = Arch.parse(get_backbone_config(cfg).get("arch"))
    return compute_converted_backbone_lr(decay_rate, arch.num_layers)


def _set_default_backbone_lr(cfg: Config, backbone_lr: float | None) -> None:
    """Set `backbone_lr`, capped at the optimizer's `lr`, unless the config has chosen a value."""
    optim_wrapper = cfg.get("optim_wrapper") or {}
    if not backbone_lr or optim_wrapper.get("constructor") != "VECAOptimConstructor":
        return
    if get_type_name(cfg.model) == "VECADistiller":
        return
    paramwise_cfg = optim_wrapper.get("paramwise_cfg") or {}
    custom_keys = paramwise_cfg.get("custom_keys") or {}
    if "lr_mult" not in custom_keys.get("backbone", {}):
        default_lr = min(backbone_lr, optim_wrapper["optimizer"]["lr"])
        optim_wrapper["paramwise_cfg"] = {"backbone_lr": default_lr, **paramwise_cfg}


def apply_probe_cores(cfg: Config, checkpoint: Checkpoint | None) -> None:
    """Normalize `probe_cores` to a list, and validate during training at its largest count.

    A run's checkpoint has a probe for each count. A `probe_N.pth` has one, and clears the key.
    """
    if not cfg.get("probe_cores"):
        return
    if checkpoint:
        state = checkpoint.get("state_dict", checkpoint)
        if not any(OTHER_PROBES_MODULE in key for key in state):
            cfg.probe_cores = None
            return
    cfg.probe_cores = np.ravel(cfg.probe_cores).tolist()
    get_backbone_config(cfg)["active_cores"] = max(cfg.probe_cores)


def fill_sizes(cfg: Config) -> None:
    """Fill in an `arch`, `out_indices`, `embed_dim` or `in_channels` of None."""
    backbone = get_backbone_config(cfg)
    arch = BASE_ARCH
    if get_type_name(backbone) == "VECA":
        arch = Arch.parse(backbone.get("arch"))
        if backbone.get("arch", "") is None:
            backbone["arch"] = "base"
    if cfg.get("auto_size"):  # The config has Base's sizes, and accepts any architecture.
        adapt_to_arch(cfg, BASE_ARCH, arch)
        cfg.auto_size = False
    if backbone.get("out_indices", -1) is None:
        backbone["out_indices"] = _rescale_layer_indices(BASE_OUT_INDICES, BASE_ARCH, arch)
    for node, key in _iter_width_keys(cfg, NECK_AND_HEAD_KEYS):
        node[key] = _replace_width(node[key], None, arch.embed_dims)


def fill_output_cls_token(cfg: Config) -> None:
    """Default the backbone's `output_cls_token` to True under mmseg's `DPTHead`, which needs it."""
    backbone = get_backbone_config(cfg)
    has_dpt_head = get_type_name(cfg.model.get("decode_head")) == "DPTHead"
    if has_dpt_head and get_type_name(backbone) == "VECA" and not cfg.model.get("neck"):
        backbone.setdefault("output_cls_token", True)


def adapt_to_arch(cfg: Config, old_arch: Arch, new_arch: Arch) -> None:
    """Convert the layer indices and input widths in `cfg` from `old_arch` to `new_arch`."""
    backbone = get_backbone_config(cfg)
    out_indices = backbone.get("out_indices")
    if isinstance(out_indices, list | tuple) and max(out_indices) == old_arch.num_layers - 1:
        backbone["out_indices"] = _rescale_layer_indices(out_indices, old_arch, new_arch)
    if backbone.get("frozen_stages") == old_arch.num_layers:
        backbone["frozen_stages"] = new_arch.num_layers
    module_keys: Sequence[str] = ("neck",)
    if get_type_name(cfg.model.get("neck")) in WIDTH_PRESERVING_NECKS:
        module_keys = NECK_AND_HEAD_KEYS
    for node, key in _iter_width_keys(cfg, module_keys):
        node[key] = _replace_width(node[key], old_arch.embed_dims, new_arch.embed_dims)


def _rescale_layer_indices(
    indices: Sequence[int], old_arch: Arch, new_arch: Arch
) -> tuple[int, ...]:
    """Return the layers of `new_arch` at the relative depths that `indices` have in `old_arch`."""
    depths = [(index + 1) * new_arch.num_layers // old_arch.num_layers for index in indices]
    return tuple(max(depth - 1, 0) for depth in depths)


def _iter_width_keys(cfg: Config, module_keys: Sequence[str]) -> Iterator[tuple[ConfigDict, str]]:
    """Yield the dict and the key of each input width in these modules of the model."""
    for node in iter_nested_dicts([cfg.model.get(key) for key in module_keys]):
        for key in list_width_keys(node):
            yield node, key


def list_width_keys(module: ConfigDict) -> list[str]:
    """Return the keys in the config of a neck or a head that give the width of its input."""
    keys = ["embed_dim", "in_channels"]
    if get_type_name(module) == "DPTHead":  # In other modules, this key is an inner width.
        keys.append("embed_dims")
    return [key for key in keys if key in module]


def _replace_width(value: Any, old_width: int | None, new_width: int) -> Any:
    if isinstance(value, list | tuple):
        return [_replace_width(item, old_width, new_width) for item in value]
    return new_width if value == old_width else value
