"""Feature distillation from a frozen teacher, with no labels, as in the authors' pretraining."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.evaluator import BaseMetric
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.registry import METRICS, MODELS
from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from mmveca import training_state
from mmveca.config_tree import Options
from mmveca.console import get_logger
from mmveca.distill.frozen_vit import PretrainedViT, resize_images
from mmveca.distill.inherit import inherit_weights
from mmveca.distill.pretrained_vit import open_pretrained_vit
from mmveca.errors import OptionError
from mmveca.nn import Arch
from mmveca.nn.budget import draw_weighted_choice

COSINE_EPS = 1e-6  # the authors' value
CLASS_TOKEN_WEIGHT = 0.25

Features = tuple[Tensor, Tensor]  # the `[B, D]` global feature and the `[B, N, D]` patch tokens


def compute_distillation_losses(student: Features, teacher: Features) -> dict[str, Tensor]:
    """Return each loss term for each image, as `[B]` tensors in fp32."""
    student_global, student_patches = (tensor.float() for tensor in student)
    teacher_global, teacher_patches = (tensor.float() for tensor in teacher)
    patch_cosine = F.cosine_similarity(student_patches, teacher_patches, dim=-1, eps=COSINE_EPS)
    global_cosine = F.cosine_similarity(student_global, teacher_global, dim=-1, eps=COSINE_EPS)
    return {
        "loss_global_cosine": 1 - global_cosine,
        "loss_patch_cosine": 1 - patch_cosine.mean(dim=1),
        "loss_patch_mse": (student_patches - teacher_patches).square().mean(dim=(1, 2)),
    }


def _compute_layer_loss(student: Tensor, teacher: Tensor, patch_count: int) -> Tensor:
    """Compare two layers' `[B, T, D]` tokens, in which a class token is first and patches last."""
    loss = _compute_cosine_loss(student[:, -patch_count:], teacher[:, -patch_count:])
    if teacher.shape[1] > patch_count:
        loss = loss + CLASS_TOKEN_WEIGHT * _compute_cosine_loss(student[:, :1], teacher[:, :1])
    return loss


def _compute_cosine_loss(student: Tensor, teacher: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(student.float(), teacher.float(), dim=-1).mean()


@MODELS.register_module()
class VECADistiller(BaseModel):
    """Trains `backbone` to reproduce a teacher's global feature and patch tokens.

    Args:
        backbone: The student's config.
        teacher: The name, directory or file of a DINOv3, a DINOv2 or a plain ViT.
        teacher_dims: The teacher's width. The config resolver sets it from the teacher.
        inherit: Whether the student starts from the teacher's weights. The config resolver then
            gives `backbone` the teacher's architecture.
        paper_network: With `inherit`, whether the student has the paper's learned core tokens, and
            not gathered ones. Only the config resolver reads it.
        layer_weight: With `inherit`, the weight of a loss on the output of each inner layer.
        mosaics: `dict(after=, sides=, weights=)`. From step `after`, each step tiles its crops into
            square mosaics, so that the student trains on larger images. The number of crops on a
            side is sampled from `sides` with `weights`.
        size_phases: For training at several image sizes, a list of `dict(until=, sizes=,
            weights=)`, where `until` is the fraction of the run at which the phase ends. Each step
            resizes its batch to one sampled size, which is the same on every rank.
    """

    def __init__(
        self,
        backbone: Options,
        teacher: str,
        teacher_dims: int,
        *,
        inherit: bool = False,
        paper_network: bool = False,
        layer_weight: float = 0.0,
        mosaics: Options | None = None,
        size_phases: Sequence[Options] = (),
        data_preprocessor: Options | None = None,
    ) -> None:
        super().__init__(data_preprocessor=data_preprocessor)
        student_dims = Arch.parse(backbone.get("arch", "base")).embed_dims
        projection_dims = None if student_dims == teacher_dims else teacher_dims
        self.backbone = MODELS.build({**backbone, "projection_dims": projection_dims})
        self.teacher_name = teacher
        self.teacher_dims = teacher_dims
        self.inherit = inherit
        self.layer_weight = layer_weight if inherit else 0.0
        self.mosaics = mosaics
        self.size_phases = size_phases

    @cached_property
    def teacher(self) -> PretrainedViT:
        get_logger().info(f"The teacher is {self.teacher_name}, frozen.")
        preprocessor = self.data_preprocessor
        if not hasattr(preprocessor, "mean"):
            return open_pretrained_vit(self.teacher_name)
        mean = (preprocessor.mean.flatten() / 255).tolist()
        std = (preprocessor.std.flatten() / 255).tolist()
        return open_pretrained_vit(self.teacher_name, (mean, std))

    @property
    def source_model(self) -> Options:
        """The teacher's `name`, and its `license` if that is known, for the checkpoints."""
        return self.teacher.source_model

    def init_weights(self) -> None:
        if self.is_init:
            return
        teacher = self.teacher
        if teacher.width != self.teacher_dims:
            raise OptionError(
                f"model.teacher_dims is {self.teacher_dims}, but the width of {teacher.name} is "
                f"{teacher.width}. Set model.teacher_dims={teacher.width}."
            )
        is_from_scratch = not self.backbone.is_init and not self.backbone.init_cfg
        if is_from_scratch and self.inherit:
            self.backbone.is_init = True  # Otherwise it would log that its weights are random.
        super().init_weights()

        student_embedding = self.backbone.patch_embed.proj
        has_same_embedding = student_embedding.weight.shape == teacher.patch_embedding.weight.shape
        if is_from_scratch and self.inherit:
            inherit_weights(self.backbone, teacher.extract_weights(), *teacher.input_affine)
            get_logger().info(
                f"The backbone, {self.backbone.arch}, inherits the teacher's weights."
            )
        elif is_from_scratch and has_same_embedding:
            student_embedding.load_state_dict(teacher.patch_embedding.state_dict())
            get_logger().info("The patch embedding starts from the teacher's.")

    def forward(
        self,
        inputs: Tensor,
        data_samples: list[BaseDataElement] | None = None,
        mode: str = "tensor",
    ) -> Any:
        if mode == "tensor":
            return self.backbone.forward_tokens(inputs)
        if mode == "loss":
            return self._compute_losses(self._build_mosaics(self._resize_for_phase(inputs)))
        core_counts = self.backbone.budget.budgets
        if mode == "validate":
            return self._evaluate_core_counts(inputs, {min(core_counts), max(core_counts)})
        return self._evaluate_core_counts(inputs, core_counts, with_cosines=True)

    def val_step(self, data: DATA_BATCH) -> list[dict[str, float]]:
        """Evaluate only the smallest and the largest core count, since validation is frequent."""
        return self._run_forward(self.data_preprocessor(data, False), mode="validate")

    def _compute_losses(self, images: Tensor) -> dict[str, Tensor]:
        # The teacher runs first, while the student holds no activations.
        teacher_inputs: list[Tensor] = []
        if self.layer_weight:
            with self.teacher.record_layer_inputs() as teacher_inputs:
                targets = self._compute_targets(images)
        else:
            targets = self._compute_targets(images)
        student_outputs: list[Tensor] = []
        features = self.backbone.forward_tokens(images, student_outputs if teacher_inputs else None)
        image_losses = compute_distillation_losses(features, targets)
        losses = {name: loss.mean() for name, loss in image_losses.items()}

        patch_count = targets[1].shape[1]
        teacher_outputs = teacher_inputs[1:]  # A layer's output is the next layer's input.
        layer_losses = [
            _compute_layer_loss(student, teacher, patch_count)
            for student, teacher in zip(student_outputs, teacher_outputs, strict=False)
        ]
        if layer_losses:
            losses["loss_layers"] = self.layer_weight * torch.stack(layer_losses).mean()
        return losses

    def _compute_targets(self, images: Tensor) -> Features:
        """Run the teacher on the student's patch grid, with the student's padding."""
        height, width = images.shape[-2:]
        patch_size = self.backbone.patch_size
        images = F.pad(images, (0, -width % patch_size, 0, -height % patch_size))
        return self.teacher(images, images.shape[-2] // patch_size, images.shape[-1] // patch_size)

    def _get_seed_and_step(self) -> tuple[int, int]:
        return training_state.get_seed_and_step() or (0, self.backbone.budget.step)

    def _resize_for_phase(self, images: Tensor) -> Tensor:
        """Resize the batch to a size that is sampled from the current one of `size_phases`."""
        if not self.size_phases:
            return images
        seed, step = self._get_seed_and_step()
        progress = step / (training_state.get_total_steps() or math.inf)
        unfinished_phases = (phase for phase in self.size_phases if progress < phase["until"])
        phase = next(unfinished_phases, self.size_phases[-1])
        size = draw_weighted_choice(phase["sizes"], phase["weights"], "size", seed, step)
        training_state.log_scalar("size", size)
        return resize_images(images, (size, size))

    def _build_mosaics(self, images: Tensor) -> Tensor:
        """Tile `[B, C, H, W]` crops into about `B / side**2` images of `side` x `side` crops."""
        seed, step = self._get_seed_and_step()
        if not self.mosaics or step < self.mosaics["after"]:
            return images
        side = draw_weighted_choice(
            self.mosaics["sides"], self.mosaics["weights"], "mosaic", seed, step
        )
        tile_count = max(round(len(images) / side**2), 1) * side**2
        tiles = images[torch.arange(tile_count) % len(images)].unflatten(0, (-1, side, side))
        tiles = tiles.permute(0, 3, 1, 4, 2, 5)  # [mosaic, C, row, H, column, W]
        return tiles.flatten(4).flatten(2, 3)

    def _evaluate_core_counts(
        self, images: Tensor, core_counts: Iterable[int], *, with_cosines: bool = False
    ) -> list[dict[str, float]]:
        """Return each image's loss at each of `core_counts`, or at `active_cores` if it is set."""
        targets = self._compute_targets(images)
        if self.backbone.budget.requested_count:
            core_counts = [self.backbone.budget.requested_count]
        values_by_metric = {}
        for count in sorted(core_counts):
            with self.backbone.override_active_cores(count):
                losses = compute_distillation_losses(self.backbone.forward_tokens(images), targets)
            total_loss = torch.stack(list(losses.values())).sum(dim=0)
            values_by_metric[f"loss_c{count}"] = total_loss.tolist()
            if with_cosines:
                for name in ("global_cosine", "patch_cosine"):
                    values_by_metric[f"{name}_c{count}"] = (1 - losses[f"loss_{name}"]).tolist()
        return [
            {name: values[index] for name, values in values_by_metric.items()}
            for index in range(len(images))
        ]


@MODELS.register_module()
class TeacherBackbone(nn.Module):
    """A frozen backbone that returns a pretrained ViT's global feature. Stored configs name it.

    Args:
        name: The ViT's name or directory.
        stride: The number of input pixels along the side of each of the ViT's patches.
    """

    def __init__(self, name: str, stride: int, init_cfg: None = None) -> None:
        super().__init__()
        if init_cfg is not None:
            raise OptionError(f"TeacherBackbone loads the weights of {name}. Remove --pretrained.")
        self.teacher = open_pretrained_vit(name)
        self.stride = stride

    def forward(self, images: Tensor) -> tuple[Tensor]:
        rows, columns = (math.ceil(side / self.stride) for side in images.shape[-2:])
        return (self.teacher(images, rows, columns)[0],)


@METRICS.register_module()
class DistillationLoss(BaseMetric):
    """The mean loss at each core count, such as `loss_c8`, and `loss`, the mean of those.

    A test also reports the cosine similarities to the teacher, such as `patch_cosine_c8`.
    """

    default_prefix = "distill"

    def process(self, data_batch: DATA_BATCH, data_samples: Sequence[dict[str, float]]) -> None:
        self.results.extend(data_samples)

    def compute_metrics(self, results: list[dict[str, float]]) -> dict[str, float]:
        means = {name: fmean(result[name] for result in results) for name in results[0]}
        losses = [value for name, value in means.items() if name.startswith("loss_")]
        return {"loss": fmean(losses), **means}
