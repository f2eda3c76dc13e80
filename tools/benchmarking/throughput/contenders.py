"""The configs that are compared, each derived from the one that the user gave."""

from __future__ import annotations

import copy

from mmengine.config import Config, ConfigDict

from mmveca.config.replacement import EXTRA_HOOK_TYPES, LOOP_REPLACEMENTS
from mmveca.config_tree import get_backbone_config, get_type_name, iter_nested_dicts, uses_bf16
from mmveca.errors import OptionError
from mmveca.nn import Arch
from mmveca.tasks import get_task

STOCK_TYPES = {
    "FastUPerHead": "UPerHead",
    "FastRPNHead": "RPNHead",
    "Float32BoxMaskRCNN": "MaskRCNN",
    "BatchedMaskRCNN": "MaskRCNN",
    "BatchedRoIHead": "StandardRoIHead",
    "LoadCroppedAnnotations": "LoadAnnotations",
    "FastPackDetInputs": "PackDetInputs",
    "FastCocoMetric": "CocoMetric",
    "ImageAccuracy": "Accuracy",
    "SafeCheckpointHook": "CheckpointHook",
    **{replacement: stock for stock, replacement in LOOP_REPLACEMENTS.items()},
}
# These have no stock equivalent in a config that reads rasters or has a detail path.
STOCK_TYPES_FOR_RGB = {"VECASegmentor": "EncoderDecoder", "SceneIoU": "IoUMetric"}
SEGMENTOR_OPTIONS = ("detail", "scale", "backbone_zoom", "scenes")


def derive_config(cfg: Config, contender: str, is_gpu: bool = False) -> Config:
    """Return the resolved config `cfg` as the contender runs it."""
    cfg = copy.deepcopy(cfg)
    if contender in ("ours", "dense") and cfg.get("compile") is None:
        cfg.compile = is_gpu
    if contender == "eager":
        cfg.update(compile=False, cuda_graphs=False)
    if contender in ("dense", "stock", "stock-compiled"):
        _use_dense_backbone(cfg, is_stock=contender != "dense")
    if contender in ("stock", "stock-compiled"):
        _use_stock_classes(cfg)
        cfg.compile = contender == "stock-compiled"
    return cfg


def _use_dense_backbone(cfg: Config, *, is_stock: bool) -> None:
    backbone = get_backbone_config(cfg)
    cfg.custom_hooks = [
        hook for hook in cfg.get("custom_hooks") or () if get_type_name(hook) != "KeepFeatures"
    ]
    cfg.pop("probe_cores", None)
    if get_type_name(backbone) != "VECA":
        return
    if get_task(cfg).name == "distillation":
        raise OptionError("Distillation has no dense baseline. Add --contenders ours eager.")
    arch = Arch.parse(backbone.get("arch"))
    options = ConfigDict(
        img_size=min(get_task(cfg).get_input_size(cfg)),
        patch_size=backbone.get("patch_size", 16),
        drop_path_rate=backbone.get("drop_path_rate", 0.0),
    )
    out_indices = backbone.get("out_indices", -1)
    options.out_indices = (
        list(out_indices) if isinstance(out_indices, list | tuple) else [out_indices]
    )
    is_frozen = backbone.get("frozen_stages") in ("all", arch.num_layers)
    if backbone.get("out_type", "featmap") == "featmap":
        options.update(
            type="TimmViT",
            embed_dim=arch.embed_dims,
            depth=arch.num_layers,
            num_heads=arch.num_heads,
            in_chans=backbone.get("in_channels", 3),
            is_frozen=is_frozen,
            shares_layer_graph=not is_stock,
        )
    else:  # the backbone of mmpretrain's own DeiT
        sizes = dict(vars(arch), feedforward_channels=4 * arch.embed_dims)
        options.update(type="mmpretrain.VisionTransformer", arch=sizes, out_type=backbone.out_type)
        options.frozen_stages = arch.num_layers if is_frozen else -1
    backbone.clear()
    backbone.update(options)


def _use_stock_classes(cfg: Config) -> None:
    names = dict(STOCK_TYPES)
    if not any(key in cfg.model for key in SEGMENTOR_OPTIONS):
        names |= STOCK_TYPES_FOR_RGB
    for part in iter_nested_dicts(list(cfg.values())):
        if get_type_name(part) in names:
            part["type"] = names[get_type_name(part)]
    for metric in iter_nested_dicts(cfg.get("val_evaluator")):
        if get_type_name(metric) == "CheckedCocoMetric" and "sources" not in metric:
            metric["type"] = "CocoMetric"
        metric.pop("with_f1", None)
        if metric.get("proposal_nums", ()) is None:  # only our metric takes that
            del metric["proposal_nums"]
    for key in EXTRA_HOOK_TYPES:
        cfg.default_hooks.pop(key, None)
    cfg.runner_type = "Runner"
    if uses_bf16(cfg):
        cfg.optim_wrapper.update(type="AmpOptimWrapper", dtype="bfloat16")
    if get_type_name(cfg.optim_wrapper.optimizer) == "AdamW":
        cfg.optim_wrapper.optimizer.fused = None  # torch's default implementation
    if cfg.get("val_cfg") is not None:
        cfg.val_cfg.fp16 = cfg.val_cfg.pop("bf16", False)  # `measure` makes that autocast bf16
