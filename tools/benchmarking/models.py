"""Construction of the models that the benchmark times. All of them have random weights."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from benchmarking.baselines import (
    DINOV2_REGISTER_COUNT,
    DINOV2_TABLE_SIDE,
    build_baseline,
    get_dinov2_arch,
)
from benchmarking.catalog import MODEL_SPECS, ModelSpec
from benchmarking.patched_models import MODEL_BUILDERS
from mmveca import patch_attention
from mmveca.errors import OptionError
from mmveca.nn import VECANetwork
from mmveca.nn.graphs import InferenceGraphs

if TYPE_CHECKING:
    from benchmarking.whole_models import WholeModel

ANY_PACKAGE = ("",)  # a prefix of every module's name
FIXED_SIZE_BASELINES = ("vitdet", "maxvit")
Forward = Callable[[Tensor], Any]


class ModelPool:
    """Builds each model on first use, and shares it among all the cases that can use it."""

    def __init__(
        self, arch: str, device: torch.device, max_cores: int, cuda_graphs: bool = False
    ) -> None:
        self.arch = arch
        self.device = device
        self.max_cores = max(max_cores, 64)
        self.cuda_graphs = cuda_graphs
        self._cache: dict[object, Any] = {}

    def prepare_model(
        self, name: str, size: int, core_count: int | None, is_training: bool
    ) -> tuple[Any, Forward]:
        """Return the module, and a function from `[B, 3, size, size]` images to outputs or a loss.

        The module is None for a model that runs in ONNX Runtime.
        """
        model, forward = self._prepare_eager_model(name, size, core_count, is_training)
        if not self.cuda_graphs:
            return model, forward
        graphs = self._get_cached(
            ("graphs", name, size, core_count), partial(InferenceGraphs, ANY_PACKAGE)
        )

        def compute_outputs(images: Tensor) -> tuple[Tensor, ...]:
            outputs = forward(images)
            return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

        return model, partial(graphs.run, compute_outputs, model, settings=None)

    def _prepare_eager_model(
        self, name: str, size: int, core_count: int | None, is_training: bool
    ) -> tuple[Any, Forward]:
        spec = MODEL_SPECS[name]
        if spec.runtime != "torch":
            export = partial(self._export_to_onnx, name, core_count)
            return None, self._get_cached((name, core_count), export)

        if spec.interface:
            build = partial(self._build_library_model, spec, core_count)
            model = self._get_cached((name, core_count), build)
            return model.train(is_training), model

        model, forward = self._get_torch_model(name, size)
        model.train(is_training)
        if not spec.has_core_count:
            return model, forward
        backbone = model.backbone if spec.config else model

        def forward_at_core_count(images: Tensor) -> Any:
            # Other cases share this backbone, so every call restores this case's settings.
            backbone.budget.budgets = [core_count]
            backbone.budget.weights = [1.0]
            backbone.active_cores = core_count
            backbone.fast_forms = name != "obvious"
            return forward(images)

        return model, forward_at_core_count

    def _get_torch_model(self, name: str, size: int) -> tuple[Any, Forward]:
        spec = MODEL_SPECS[name]
        if spec.config:
            whole_model = self._get_whole_model(name)
            if spec.head_only:
                return whole_model.model, whole_model.run_head
            return whole_model.model, whole_model.run_step
        if name in ("gathered", "gathered-no-window"):
            model = self._get_cached(name, partial(self._build_gathered, name == "gathered"))
            return model, model
        if name in ("veca", "obvious", "compiled"):
            model = self._get_cached("veca", self._build_veca)
            if name == "compiled":
                return model, self._get_cached(name, lambda: torch.compile(model))
            return model, model
        key = (name, size) if name in FIXED_SIZE_BASELINES else name
        model = self._get_cached(key, lambda: build_baseline(name, size, self.arch).to(self.device))
        return model, getattr(model, "forward_features", model)

    def _get_whole_model(self, name: str) -> WholeModel:
        from benchmarking.whole_models import WholeModel

        spec = MODEL_SPECS[name]
        build = partial(WholeModel, spec, self.arch, self.max_cores, self.device)
        return self._get_cached((spec.config, str(spec.options)), build)

    def _get_cached(self, key: object, build: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def _build_library_model(self, spec: ModelSpec, core_count: int | None) -> nn.Module:
        model = MODEL_BUILDERS[str(spec.interface)](self.arch, self.device)
        if spec.is_patched:
            patch_attention(model, core_count)
        return model

    def _build_veca(self) -> nn.Module:
        return VECANetwork(self.arch, max_cores=self.max_cores).to(self.device)

    def _build_gathered(self, has_window: bool) -> nn.Module:
        """Build the network that `mmveca convert` makes of the `dinov2` baseline."""
        arch = get_dinov2_arch(self.arch)
        network = VECANetwork(
            arch,
            gathered_cores=True,
            max_cores=self.max_cores,
            window=8 if has_window else 0,
            global_tokens=1 + DINOV2_REGISTER_COUNT,
            position_table=DINOV2_TABLE_SIDE,
            position_antialias=True,
            feedforward="gelu",
            still_periods=(0, arch.head_dims // 4),
        )
        return network.to(self.device)

    def _export_to_onnx(self, name: str, core_count: int | None) -> Forward:
        from mmveca.predict.export import export_backbone, load_onnx_model

        if self.device.type != "cpu":
            raise OptionError(f"--models {name} runs in ONNX Runtime on the CPU. Add --device cpu.")
        spec = MODEL_SPECS[name]
        if spec.config:
            whole_model = self._get_whole_model(name)
            whole_model.model.backbone.budget.set_active(core_count, quiet=True)
            return whole_model.export_to_onnx(int8=spec.runtime == "int8")
        network = self._get_cached("veca", self._build_veca)
        network.budget.set_active(core_count, quiet=True)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "veca.onnx")
            export_backbone(network, path, (64, 64))
            return load_onnx_model(path)
