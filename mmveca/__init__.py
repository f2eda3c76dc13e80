"""VECA for OpenMMLab.

Importing this package imports neither torch nor any toolbox: the public names are imported on
first use. Each module registers its classes once the library that it extends has been imported,
whether that happens before or after `import mmveca`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmveca import _plugin
from mmveca.paths import config_path
from mmveca.version import __version__

if TYPE_CHECKING:
    from mmveca.analysis.trace import trace_cores as trace_cores
    from mmveca.backbone import VECA as VECA
    from mmveca.checkpoints.loading import load_backbone as load_backbone
    from mmveca.config.loading import load_config as load_config
    from mmveca.config.resolver import resolve as resolve
    from mmveca.data.labels.opening import open_labels as open_labels
    from mmveca.data.pixels.opening import open_image as open_image
    from mmveca.engine.evaluation import VECATestLoop as VECATestLoop
    from mmveca.engine.evaluation import VECAValLoop as VECAValLoop
    from mmveca.engine.loops import ResumableEpochLoop as ResumableEpochLoop
    from mmveca.engine.loops import ResumableIterLoop as ResumableIterLoop
    from mmveca.engine.runner import VECARunner as VECARunner
    from mmveca.fitting.api import fit as fit
    from mmveca.inference.segmentor import VECASegmentor as VECASegmentor
    from mmveca.patching.handle import patch_attention as patch_attention
    from mmveca.predict.predictor import Predictor as Predictor

_EXPORTS = {  # each public name, and the module that defines it
    "Predictor": "predict.predictor",
    "ResumableEpochLoop": "engine.loops",
    "ResumableIterLoop": "engine.loops",
    "VECA": "backbone",
    "VECARunner": "engine.runner",
    "VECASegmentor": "inference.segmentor",
    "VECATestLoop": "engine.evaluation",
    "VECAValLoop": "engine.evaluation",
    "fit": "fitting.api",
    "load_backbone": "checkpoints.loading",
    "load_config": "config.loading",
    "open_image": "data.pixels.opening",
    "open_labels": "data.labels.opening",
    "patch_attention": "patching.handle",
    "resolve": "config.resolver",
    "trace_cores": "analysis.trace",
}
__all__ = ["__version__", "config_path", *_EXPORTS]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'mmveca' has no attribute {name!r}")
    return getattr(import_module(f"mmveca.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_plugin.install_import_hooks()
