"""The import hooks that patch the OpenMMLab libraries and register mmveca's classes with them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, ClassVar

from wrapt import register_post_import_hook

from mmveca.compat import for_mmcv, for_mmengine, for_toolboxes

# The mmveca modules to import, which registers their classes, after each library module. Those
# under "mmengine" and "mmengine.runner" may be imported during a toolbox's own import, so they must
# not import a toolbox.
MODULES_BY_TRIGGER = {
    "mmengine": (
        "backbone",
        "dinov3",
        "distill.distiller",
        "heads.losses",
        "heads.pyramid",
        "engine.optim",
    ),
    "mmengine.runner": ("engine.runner", "engine.evaluation", "predict.reports"),
    "mmseg.datasets": ("data.sets.segmentation", "data.sets.raster"),
    "mmseg.evaluation": ("inference.metric",),
    "mmseg.models": (
        "heads.binary_dice",
        "heads.probe",
        "heads.u_shaped",
        "inference.segmentor",
        "fitting.cached_features",
    ),
    "mmdet.datasets": (
        "data.sets.detection",
        "data.sets.instance_loading",
        "data.sets.object_crops",
    ),
    "mmdet.evaluation": ("data.sets.coco_metric",),
    "mmdet.models": ("heads.mask_rcnn", "inference.detector", "fitting.cached_features"),
    "mmpretrain.datasets": ("data.sets.classification",),
    "mmpretrain.models": ("heads.linear_classifier", "fitting.classification.cached_features"),
    "mmpretrain.evaluation": ("data.sets.accuracy",),
}
# The function to call with each library module after its import.
PATCHES: tuple[tuple[str, Callable[[Any], None]], ...] = (
    ("yapf_third_party._ylib2to3.pgen2.driver", for_mmengine.patch_yapf),
    ("mmengine.config.config", for_mmengine.patch_config_bases),
    ("mmengine.config.config", for_mmengine.patch_config_encoding),
    ("mmengine.runner.checkpoint", for_mmengine.patch_checkpoint_loader),
    ("mmcv.ops.multi_scale_deform_attn", for_mmcv.patch_deformable_attention),
    ("mmpretrain.utils.dependency", for_toolboxes.patch_multimodal),
    ("mmseg.models.decode_heads.dpt_head", for_toolboxes.patch_dpt_head),
    ("mmdet.apis.inference", for_toolboxes.patch_inference_detector),
    ("mmdet.apis.det_inferencer", partial(for_toolboxes.patch_inferencer, "DetInferencer")),
    ("mmseg.apis.mmseg_inferencer", partial(for_toolboxes.patch_inferencer, "MMSegInferencer")),
)


class _DeferringLoader(SourceFileLoader):
    """The finder and loader of mmveca's modules, which defers registration during their import.

    A module that registers classes may need the one that is only partially imported.
    """

    import_depth = 0
    deferred_modules: ClassVar[list[str]] = []

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if not name.startswith("mmveca."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        _DeferringLoader.import_depth += 1
        try:
            super().exec_module(module)
        finally:
            _DeferringLoader.import_depth -= 1
        _import_deferred_modules()


def _register_modules(names: Sequence[str], _trigger_module: ModuleType) -> None:
    """Import the modules `names`, as soon as no other mmveca module is being imported."""
    _DeferringLoader.deferred_modules.extend(names)
    _import_deferred_modules()


def _import_deferred_modules() -> None:
    while _DeferringLoader.deferred_modules and _DeferringLoader.import_depth == 0:
        import_module(f"mmveca.{_DeferringLoader.deferred_modules.pop(0)}")


def _register_runner_location(mmengine: Any) -> None:
    """Make a lookup in `RUNNERS` import `mmengine.runner`, which triggers `VECARunner`'s import."""
    mmengine.RUNNERS._locations = [*mmengine.RUNNERS._locations, "mmengine.runner"]


def install_import_hooks() -> None:
    """Install every hook. One whose trigger has been imported already runs immediately."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _DeferringLoader)
    for_mmcv.install_fallback_importer()
    for trigger, patch in PATCHES:
        register_post_import_hook(patch, trigger)
    register_post_import_hook(_register_runner_location, "mmengine")
    for trigger, names in MODULES_BY_TRIGGER.items():
        register_post_import_hook(partial(_register_modules, names), trigger)
