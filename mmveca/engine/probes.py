"""Joint training of one probe for each core count in `probe_cores`, on a shared backbone."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.model import BaseModel, ModuleDict
from mmengine.runner import Runner

from mmveca.checkpoints.publishing import build_published_checkpoint
from mmveca.checkpoints.reading import read_checkpoint
from mmveca.checkpoints.sources import list_resumable_checkpoints
from mmveca.checkpoints.writing import write_checkpoint
from mmveca.config.sizes import OTHER_PROBES_MODULE
from mmveca.config_tree import get_backbone_config
from mmveca.errors import OptionError
from mmveca.nn import VECANetwork


def add_probes(model: BaseModel, core_counts: Sequence[int]) -> None:
    """Add a copy of `model` that shares its backbone, for each core count but the active one."""
    backbone = getattr(model, "backbone", None)
    if not isinstance(backbone, VECANetwork) or backbone.frozen_stages < backbone.num_layers:
        raise OptionError(
            "probe_cores needs a frozen VECA backbone. Set model.backbone.frozen_stages='all'."
        )
    probes = ModuleDict()
    for core_count in sorted(set(core_counts) - {backbone.active_cores}):
        with backbone.override_active_cores(core_count):  # This validates the core count.
            probe = copy.deepcopy(model, {id(backbone): backbone})
        # As a plain attribute, the shared backbone is stored only once in the state dict.
        vars(probe)["backbone"] = probe._modules.pop("backbone")
        probes[str(core_count)] = probe
    model.add_module(OTHER_PROBES_MODULE, probes)
    model.register_forward_hook(_add_probe_losses, with_kwargs=True)


def _add_probe_losses(model: BaseModel, args: Any, kwargs: dict[str, Any], losses: Any) -> None:
    """Run the other probes on the same batch, and add their losses to `losses`."""
    if kwargs.get("mode") != "loss":
        return
    for core_count, probe in getattr(model, OTHER_PROBES_MODULE).items():
        with model.backbone.override_active_cores(int(core_count)):
            probe_losses = probe(*args, **kwargs)
        for name, value in probe_losses.items():
            losses[f"cores_{core_count}.{name}"] = value


@master_only
def write_probes(runner: Runner) -> None:
    """Split the last checkpoint into ordinary models, `probe_N.pth`, with `active_cores=N`."""
    last_path = list_resumable_checkpoints(runner.work_dir)[0]
    checkpoint = build_published_checkpoint(read_checkpoint(last_path), str(last_path))
    for core_count in runner.cfg.probe_cores:
        meta = copy.deepcopy(checkpoint["meta"])
        get_backbone_config(meta["mmveca"])["active_cores"] = core_count
        if core_count != runner.backbone.active_cores:  # Validation scored only the main probe.
            meta["dataset_meta"].pop("scores", None)
        state_dict = _extract_probe_weights(checkpoint["state_dict"], core_count)
        path = Path(runner.work_dir, f"probe_{core_count}.pth")
        write_checkpoint(dict(meta=meta, state_dict=state_dict), path)


def _extract_probe_weights(state_dict: dict[str, Any], core_count: int) -> dict[str, Any]:
    """Return the main model's weights, overridden by those of the probe for `core_count`."""
    probe_prefix = f"{OTHER_PROBES_MODULE}.{core_count}."
    main_weights = {}
    probe_weights = {}
    for key, tensor in state_dict.items():
        if key.startswith(probe_prefix):
            probe_weights[key.removeprefix(probe_prefix)] = tensor
        elif not key.startswith(f"{OTHER_PROBES_MODULE}."):
            main_weights[key] = tensor
    return main_weights | probe_weights
