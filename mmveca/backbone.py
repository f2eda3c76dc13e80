"""The VECA network as a registered OpenMMLab backbone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from mmengine.model import BaseModule
from mmengine.registry import MODELS

from mmveca import training_state
from mmveca.checkpoints.loading import (
    load_pretrained,
    read_converted_options,
)
from mmveca.checkpoints.saving import Backbone
from mmveca.config_tree import InitConfig
from mmveca.console import get_logger
from mmveca.errors import OptionError
from mmveca.nn import Arch
from mmveca.nn.network import check_option_names
from mmveca.nn.runtime import is_tracing
from mmveca.option_checks import validate_integer
from mmveca.weight_files.source import is_url

INIT_CFG_KEYS = {"type", "checkpoint", "prefix", "map_location", "_delete_", "_scope_"}


def get_pretrained_source(init_cfg: InitConfig) -> str | None:
    """Return the checkpoint that a backbone's `init_cfg` names, or None for random weights."""
    if isinstance(init_cfg, list | tuple) and len(init_cfg) == 1:
        (init_cfg,) = init_cfg
    if not init_cfg:
        return None
    if (
        not isinstance(init_cfg, Mapping)
        or init_cfg.get("type", "Pretrained") != "Pretrained"
        or not init_cfg.get("checkpoint")
        or set(init_cfg) - INIT_CFG_KEYS
    ):
        raise OptionError(
            "The backbone's init_cfg must be None or dict(type='Pretrained', checkpoint=FILE); "
            f"got {init_cfg!r}."
        )
    source = str(init_cfg["checkpoint"])
    if "://" in source and not is_url(source):
        raise OptionError(
            f"{source} names another architecture's weights. If a base config set it, put "
            "pretrained=None in the model, and name a VECA checkpoint in the backbone's init_cfg."
        )
    return source


@MODELS.register_module()
class VECA(Backbone, BaseModule):
    """`VECANetwork` for mmseg, mmdet and mmpretrain.

    Args:
        arch: The architecture. This and `options` are the arguments of `mmveca.nn.VECANetwork`.
        init_cfg: `dict(type="Pretrained", checkpoint=FILE)`, which `init_weights` loads strictly.
            The backbone's keys are detected, so a `prefix` is not needed. The name of a pretrained
            ViT, or a converted checkpoint, also determines the architecture and the other options.
        pretrained: The same as a bare path, which is how mmseg passes `model.pretrained`.
        rgb_channels: Adapts RGB weights to `in_channels`: the input channels that get the red,
            green and blue kernels. An empty list distributes the kernels over all channels.
    """

    is_init: bool

    def __init__(
        self,
        arch: str | Mapping[str, int] | Arch | None = None,
        *,
        init_cfg: InitConfig = None,
        pretrained: str | None = None,
        rgb_channels: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        check_option_names(options, extra_names=("init_cfg", "pretrained", "rgb_channels"))
        if pretrained and init_cfg:
            raise OptionError(
                f"Both pretrained={pretrained!r} and the backbone's init_cfg name weights. "
                "Put pretrained=None in the model."
            )
        if pretrained:
            init_cfg = dict(type="Pretrained", checkpoint=pretrained)
        source = get_pretrained_source(init_cfg)
        converted_options = None
        # Our config resolver sets `gathered_cores` when it has already read the source.
        if source and "gathered_cores" not in options:
            converted_options = read_converted_options(source)
        if converted_options:
            _check_arch_matches(arch, Arch(**converted_options["arch"]), str(source))
            options = {**converted_options, **options}
            arch = options.pop("arch")
        super().__init__(arch, **options)
        self.is_converted = bool(converted_options)  # VECAOptimConstructor limits its learning rate
        self.init_cfg = init_cfg
        self.rgb_channels = rgb_channels
        if rgb_channels:
            self.rgb_channels = [
                validate_integer("Each of rgb_channels", channel, 0, self.in_channels - 1)
                for channel in rgb_channels
            ]
        self.budget.get_seed_and_step = training_state.get_seed_and_step
        self.budget.on_draw = partial(training_state.log_scalar, "cores")
        self._logged_core_counts: set[int] = set()

    def init_weights(self) -> None:
        """Load the checkpoint that `init_cfg` names, once."""
        if self.is_init:
            return
        source = get_pretrained_source(self.init_cfg)
        if source:
            load_pretrained(self, source, self.rgb_channels)
        else:
            get_logger().info("The backbone names no pretrained file: its weights start random.")
        self.is_init = True

    def _get_core_count(self) -> int:
        core_count = super()._get_core_count()
        if not is_tracing() and not self.training and core_count not in self._logged_core_counts:
            self._logged_core_counts.add(core_count)
            get_logger().info(
                f"VECA runs with active_cores={core_count} of {self.max_cores}: {self.variant}."
            )
        return core_count


def _check_arch_matches(
    configured_arch: str | Mapping[str, int] | Arch | None, source_arch: Arch, source: str
) -> None:
    """Reject weights of another shape, since a stock config's neck and heads are not resized."""
    if configured_arch is None:
        return
    arch = Arch.parse(configured_arch)
    if not arch.has_shape_of(source_arch):
        raise OptionError(
            f"The backbone's arch is {arch}, but {source} is {source_arch}. Leave arch out, "
            f"and give the neck and the heads a width of {source_arch.embed_dims}."
        )
