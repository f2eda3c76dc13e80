"""Pretraining a backbone on a frozen teacher's features."""

from __future__ import annotations

from mmengine.config import Config

from mmveca.config_tree import Options, get_type_name
from mmveca.distill.inherit import derive_network_options
from mmveca.distill.pretrained_vit import open_pretrained_vit
from mmveca.nn import Arch
from mmveca.nn.network import EXTENSION_OPTIONS
from mmveca.tasks.base import Task, register_task


@register_task
class Distillation(Task):
    """The task of `VECADistiller`, which has a loss to validate but no prediction."""

    name = "distillation"
    metric = "distill/loss"
    no_prediction_message = (
        "A distilled backbone has no head, so it predicts nothing. Fine-tune it with "
        "--pretrained, or get its features with mmveca.load_backbone."
    )

    def matches(self, model: Options) -> bool:
        return get_type_name(model) == "VECADistiller"

    def complete_config(self, cfg: Config, has_data: bool) -> None:
        """Set `teacher_dims`, and with `inherit` the backbone options that match the teacher."""
        if not has_data:
            return
        teacher = open_pretrained_vit(cfg.model["teacher"])
        cfg.model["teacher_dims"] = teacher.width
        if not cfg.model.get("inherit"):
            return
        backbone = cfg.model["backbone"]
        if backbone.get("local_kernel"):
            # That network has learned core tokens, and the derived options would gather them.
            return
        paper_network = cfg.model.get("paper_network", False)
        options = derive_network_options(teacher.extract_weights(), paper_network=paper_network)
        if backbone.get("arch") and Arch.parse(backbone["arch"]) == Arch.parse(options["arch"]):
            del options["arch"]  # Keep the config's spelling, which may be a name.
        for key, value in options.items():
            if key not in EXTENSION_OPTIONS or key not in backbone:
                backbone[key] = value
