"""Patches for mmseg, mmdet and mmpretrain."""

from __future__ import annotations

import copy
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from mmveca.config_tree import Options, get_type_name, list_datasets
from mmveca.errors import OptionError

if TYPE_CHECKING:
    from mmengine.config import Config, ConfigDict

MMVECA_LOADERS = ("LoadPath", "LoadPhoto", "PackScene")


def build_inference_pipeline(dataset: Options, first_type: str = "LoadPath") -> list[ConfigDict]:
    """Return `dataset`'s pipeline for a toolbox's inference API, which runs it without the dataset.

    The toolboxes replace the first transform with their own loader, so it is a placeholder of the
    type `first_type`. `LoadPhoto` gets the reading options that the dataset would have supplied.
    """
    from mmengine.config import ConfigDict

    reading_options = (dataset.get("metainfo") or {}).get("reading")
    pipeline = [ConfigDict(type=first_type)]
    for transform in copy.deepcopy(dataset.get("pipeline", ())):
        if reading_options and get_type_name(transform) == "LoadPhoto":
            transform["reading"] = reading_options
        pipeline.append(transform)
    return pipeline


def _get_first_transform_type(dataset: Options) -> str | None:
    pipeline = dataset.get("pipeline")
    if not pipeline:
        return None
    return get_type_name(pipeline[0])


def patch_inferencer(class_name: str, module: Any) -> None:
    """Make mmseg's or mmdet's inferencer accept a pipeline that starts with an mmveca loader.

    The inferencers recognize a loader only by its stock name. Remove this patch when they
    recognize other loaders.
    """
    inferencer_class = getattr(module, class_name)
    stock_init_pipeline = inferencer_class._init_pipeline

    def init_pipeline(self: Any, cfg: Config) -> Any:
        cfg = copy.deepcopy(cfg)
        dataset = cfg.test_dataloader.dataset
        if _get_first_transform_type(dataset) in MMVECA_LOADERS:
            dataset.pipeline = build_inference_pipeline(dataset, "LoadImageFromFile")
        return stock_init_pipeline(self, cfg)

    inferencer_class._init_pipeline = init_pipeline


def patch_inference_detector(module: Any) -> None:
    """Make mmdet's `inference_detector` keep `LoadPhoto` and its reading options.

    It builds the test pipeline without the dataset, and replaces the first transform when it is
    given an array. Remove this patch when it takes the pipeline from `cfg.test_pipeline`.
    """
    stock_get_pipeline = module.get_test_pipeline_cfg

    def get_test_pipeline_cfg(cfg: Config) -> Any:
        dataset = list_datasets(cfg, "test")[0]
        if _get_first_transform_type(dataset) == "LoadPhoto":
            return build_inference_pipeline(dataset)
        return stock_get_pipeline(cfg)

    module.get_test_pipeline_cfg = get_test_pipeline_cfg


def patch_dpt_head(module: Any) -> None:
    """Make mmseg's `DPTHead` reject feature maps that come without their class tokens.

    It would index the batch as if that were such a pair, and fail on a shape. Remove this patch
    when it checks its inputs.
    """
    stock_forward = module.ReassembleBlocks.forward

    def forward(self: Any, inputs: Any) -> Any:
        if not all(isinstance(level, list | tuple) for level in inputs):
            raise OptionError(
                "DPTHead needs a class token with each feature map. Set "
                "model.backbone.output_cls_token=True, and use no neck."
            )
        return stock_forward(self, inputs)

    module.ReassembleBlocks.forward = forward


def patch_multimodal(dependency_module: Any) -> None:
    """Disable mmpretrain's multimodal models if the installed transformers cannot import them.

    In mmpretrain 1.2.0, BLIP imports names that transformers has removed, which makes the import
    of `mmpretrain.models` fail. Remove this patch when mmpretrain stops importing those names.
    """
    if dependency_module.WITH_MULTIMODAL and not _can_import_blip():
        dependency_module.WITH_MULTIMODAL = False


def _can_import_blip() -> bool:
    if Version(version("transformers")).major >= 5:  # This avoids a slow import.
        return False
    from transformers import modeling_utils

    return hasattr(modeling_utils, "apply_chunking_to_forward")
