"""The models and contenders that the benchmark can time. This module must not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmveca.config_tree import Options


@dataclass(frozen=True)
class ModelSpec:
    """A backbone or a whole model that `--models` can name.

    Attributes:
        label: Its name in tables and plots.
        config: The config of a whole model, or None for a backbone.
        options: Overrides of `config`.
        has_core_count: Whether it is timed at each of `--cores`.
        runtime: `torch`, or `onnx` or `int8` for ONNX Runtime.
        head_only: Whether only the decode head is timed, on precomputed features.
        interface: `pipeline` or `timm`, for a model of `patched_models.py`.
        is_patched: Whether `patch_attention` is applied to that model.
    """

    label: str
    config: str | None = None
    options: Options = field(default_factory=dict)
    has_core_count: bool = True
    runtime: str = "torch"
    head_only: bool = False
    interface: str | None = None
    is_patched: bool = False


UPERNET_CONFIG = "upernet_veca_b_ade20k.py"
LIGHT_CONFIG = "light_veca_b_ade20k.py"
ADE20K_SUFFIX = "8xb2-160k_ade20k-512x512.py"
STOCK_HEAD_OPTIONS = {"model.decode_head.type": "UPerHead"}
# With random weights no box would pass the score threshold, and the mask head would not run.
KEEP_ALL_BOXES_OPTIONS = {"model.test_cfg.rcnn.score_thr": 0.0}

MODEL_SPECS = {
    "veca": ModelSpec("VECA"),
    "obvious": ModelSpec("VECA, reference implementation"),
    "compiled": ModelSpec("VECA, compiled"),
    "onnx": ModelSpec("VECA, ONNX Runtime", runtime="onnx"),
    "gathered": ModelSpec("VECA, gathered"),
    "gathered-no-window": ModelSpec("VECA, gathered, no window"),
    "dinov2": ModelSpec("DINOv2, dense", has_core_count=False),
    "pipeline": ModelSpec("transformers' pipeline, patched", interface="pipeline", is_patched=True),
    "pipeline-default": ModelSpec(
        "transformers' pipeline, patched with the defaults",
        has_core_count=False,
        interface="pipeline",
        is_patched=True,
    ),
    "pipeline-dense": ModelSpec(
        "transformers' pipeline, dense", has_core_count=False, interface="pipeline"
    ),
    "timm": ModelSpec("timm, patched", interface="timm", is_patched=True),
    "timm-default": ModelSpec(
        "timm, patched with the defaults", has_core_count=False, interface="timm", is_patched=True
    ),
    "timm-dense": ModelSpec("timm, dense", has_core_count=False, interface="timm"),
    "deit": ModelSpec("DeiT-B", has_core_count=False),
    "dinov3": ModelSpec("DINOv3-B", has_core_count=False),
    "swin": ModelSpec("Swin-B", has_core_count=False),
    "vitdet": ModelSpec("ViTDet-B", has_core_count=False),
    "maxvit": ModelSpec("MaxViT-B", has_core_count=False),
    "perceiver": ModelSpec("Perceiver IO", has_core_count=False),
    "upernet": ModelSpec("UperNet on VECA", UPERNET_CONFIG),
    "upernet-stock": ModelSpec("UperNet on VECA, stock head", UPERNET_CONFIG, STOCK_HEAD_OPTIONS),
    "head": ModelSpec("UperNet's head", UPERNET_CONFIG, has_core_count=False, head_only=True),
    "head-stock": ModelSpec(
        "UperNet's stock head",
        UPERNET_CONFIG,
        STOCK_HEAD_OPTIONS,
        has_core_count=False,
        head_only=True,
    ),
    "light": ModelSpec("Light VECA", LIGHT_CONFIG),
    "light-onnx": ModelSpec("Light VECA, ONNX Runtime", LIGHT_CONFIG, runtime="onnx"),
    "light-int8": ModelSpec("Light VECA, ONNX Runtime int8", LIGHT_CONFIG, runtime="int8"),
    "mask2former": ModelSpec("Mask2Former on VECA", "mask2former_veca_b_ade20k.py"),
    "mask-rcnn": ModelSpec(
        "Mask R-CNN on VECA", "mask_rcnn_veca_b_coco.py", KEEP_ALL_BOXES_OPTIONS
    ),
    "upernet-swin": ModelSpec(
        "UperNet on Swin-B",
        f"mmseg::swin/swin-base-patch4-window7-in1k-pre_upernet_{ADE20K_SUFFIX}",
        has_core_count=False,
    ),
    "upernet-deit": ModelSpec(
        "UperNet on DeiT-B",
        f"mmseg::vit/vit_deit-b16_upernet_{ADE20K_SUFFIX}",
        has_core_count=False,
    ),
    "segformer": ModelSpec(
        "SegFormer-B5", f"mmseg::segformer/segformer_mit-b5_{ADE20K_SUFFIX}", has_core_count=False
    ),
}
DEFAULT_MODELS = (
    "veca",
    "obvious",
    "gathered",
    "dinov2",
    "deit",
    "dinov3",
    "swin",
    "vitdet",
    "maxvit",
)
CONTENDER_LABELS = {  # for `--config`
    "ours": "mmveca",
    "eager": "mmveca with --no-compile",
    "dense": "dense ViT in our loop",
    "stock": "stock",
    "stock-compiled": "stock with torch.compile",
}
