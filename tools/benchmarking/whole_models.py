"""Segmentors and detectors for the benchmark, from normalized images to predictions or a loss."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch
from mmengine.config import Config
from torch import Tensor

from benchmarking.catalog import ModelSpec
from mmveca.compat.for_mmengine import require_toolbox
from mmveca.config.loading import load_config
from mmveca.config.sizes import adapt_to_arch
from mmveca.config_tree import get_backbone_config
from mmveca.nn import Arch
from mmveca.predict.export import export_model, load_onnx_model, quantize_to_int8
from mmveca.predict.model_builder import build_model
from mmveca.tasks import get_task

EXPORT_SIZE = (64, 64)  # The exported graph takes any size.


class WholeModel:
    """A model that is built from a config.

    Every segmentor, including a baseline, predicts the whole image at once through the same code.
    """

    def __init__(self, spec: ModelSpec, arch: str, max_cores: int, device: torch.device) -> None:
        cfg = _load_model_config(spec, arch, max_cores)
        self.task = get_task(cfg)
        self.model = build_model(cfg).to(device)
        # The benchmark's images are normalized and batched already.
        self.model.data_preprocessor.forward = lambda data, _training: data
        self._test_step = self.task.select_step(self.model, cfg, "test_step")
        self._features_by_shape: dict[torch.Size, Sequence[Tensor]] = {}

    def run_step(self, images: Tensor) -> object:
        """Return the total loss in training mode, and the predictions otherwise."""
        samples = [self.task.make_dummy_sample(images) for _ in images]
        if self.model.training:
            return self.model.parse_losses(self.model(images, samples, mode="loss"))[0]
        return self._test_step.run(dict(inputs=images, data_samples=samples))

    def run_head(self, images: Tensor) -> Tensor:
        """Run the decode head on features that are computed once for each input shape."""
        if images.shape not in self._features_by_shape:
            with torch.no_grad():
                self._features_by_shape[images.shape] = self.model.extract_feat(images)
        return self.model.decode_head(self._features_by_shape[images.shape])

    def export_to_onnx(self, *, int8: bool) -> Callable[[Tensor], list[Tensor]]:
        """Export the model, and return a function from images to full-size logits."""
        float_path = Path(self._export_directory.name, f"{self.model.backbone.active_cores}.onnx")
        if not float_path.exists():  # Exporting Base takes minutes.
            export_model(self.model, self.task, float_path, EXPORT_SIZE)
        if not int8:
            return load_onnx_model(float_path)
        int8_path = float_path.with_suffix(".int8")
        quantize_to_int8(float_path, int8_path, [torch.randn(1, 3, *EXPORT_SIZE)])
        return load_onnx_model(int8_path)

    @cached_property
    def _export_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()


def _load_model_config(spec: ModelSpec, arch: str, max_cores: int) -> Config:
    toolbox, _, name = str(spec.config).rpartition("::")
    if toolbox:
        cfg = load_config(require_toolbox(toolbox) / ".mim" / "configs" / name)
    else:
        cfg = load_config(name, spec.options)
        get_backbone_config(cfg).update(arch=arch, max_cores=max_cores)
        adapt_to_arch(cfg, Arch.parse("base"), Arch.parse(arch))
    if "mode" in cfg.model.test_cfg:
        cfg.model.test_cfg.mode = "whole"
    return cfg
