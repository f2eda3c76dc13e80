"""The interface of a frozen pretrained ViT, whichever library runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.config_tree import Options
from mmveca.distill.licenses import find_license
from mmveca.distill.vit_weights import ViTWeights
from mmveca.errors import OptionError, import_optional
from mmveca.nn.runtime import disable_autocast
from mmveca.weight_files.source import Source, redact_local_path

MAX_CAUSE_LINES = 3  # torch and the Hub's client give the cause after their first line.
# The mean and the standard deviation of each channel, for pixel values from 0 to 1.
Normalization = tuple[Sequence[float], Sequence[float]]
IMAGENET_NORMALIZATION: Normalization = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize `[B, C, H, W]` images to `size` with antialiased bicubic interpolation."""
    if images.shape[-2:] == size:
        return images
    return F.interpolate(images, size, mode="bicubic", antialias=True)


class PretrainedViT(ABC):
    """A frozen ViT, loaded on first use.

    It is not an `nn.Module`, so that optimizers, DDP and checkpoints leave it out.

    Args:
        name: What the user called it, for messages and for the checkpoint's metadata.
        source: Where its files are.
        input_normalization: The normalization of the images that it will be called on.
    """

    def __init__(self, name: str, source: Source, input_normalization: Normalization) -> None:
        self.name = name
        self.source = source
        self.input_normalization = input_normalization

    @cached_property
    def model(self) -> Any:
        return self._load_model().float().eval().requires_grad_(False)

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of channels of a token."""

    @property
    def patch_embedding(self) -> nn.Conv2d:
        return next(module for module in self.model.modules() if isinstance(module, nn.Conv2d))

    @cached_property
    def source_model(self) -> Options:
        """The `name` without local directories, and the `license` if it is known."""
        metadata = dict(name=redact_local_path(self.name))
        license_name = self._find_license()
        if license_name:
            metadata["license"] = license_name
        return metadata

    @cached_property
    def input_affine(self) -> tuple[Tensor, Tensor]:
        """The `[3]` gain and offset from `input_normalization` to the ViT's own."""
        target = self._find_training_normalization() or self.input_normalization
        input_mean, input_std = (torch.tensor(row).float() for row in self.input_normalization)
        target_mean, target_std = (torch.tensor(row).float() for row in target)
        return input_std / target_std, (input_mean - target_mean) / target_std

    @abstractmethod
    def extract_weights(self) -> ViTWeights:
        """Return the weights under canonical names. Raise `OptionError` if they do not convert."""

    @torch.no_grad()
    def __call__(self, images: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """Resize `[B, 3, H, W]` images to `rows` x `columns` patches, and run the ViT.

        Returns:
            The `[B, D]` global feature and the `[B, rows * columns, D]` patch tokens, both after
            the final LayerNorm.
        """
        if self.patch_embedding.weight.device != images.device:
            self.model.to(images.device)
        patch_size = self.patch_embedding.kernel_size[0]
        images = resize_images(images.float(), (rows * patch_size, columns * patch_size))
        gain, offset = (tensor.to(images).view(-1, 1, 1) for tensor in self.input_affine)
        # DINOv3 is reported to overflow in fp16. A matrix product shows autocast's dtype.
        scalar = images.new_ones(1, 1)
        is_fp16_autocast = (scalar @ scalar).dtype == torch.float16
        with disable_autocast(images.device) if is_fp16_autocast else nullcontext():
            global_feature, tokens = self._compute_features(images * gain + offset)
        return global_feature, tokens[:, -rows * columns :]

    @contextmanager
    def record_layer_inputs(self) -> Iterator[list[Tensor]]:
        """Yield a list that collects each layer's `[B, T, D]` input, in which patches come last."""
        container_types = (nn.ModuleList, nn.Sequential)
        layers = next(
            module for module in self.model.modules() if isinstance(module, container_types)
        )
        layer_inputs: list[Tensor] = []

        def record_input(_layer: nn.Module, args: tuple[Tensor, ...]) -> None:
            layer_inputs.append(args[0])

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
            yield layer_inputs

    @abstractmethod
    def _load_model(self) -> Any:
        """Return the library's model, with its pretrained weights."""

    @abstractmethod
    def _find_training_normalization(self) -> Normalization | None:
        """Return the normalization that the ViT was trained with, or None if its files omit it."""

    @abstractmethod
    def _compute_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `[B, D]` global feature and all `[B, T, D]` tokens."""

    def _find_license(self) -> str | None:
        return find_license(self.name)


def parse_normalization(mean: Any, std: Any, name: str) -> Normalization:
    """Return three values each of the `mean` and `std` that the files of the ViT `name` give."""
    with suppress(TypeError, ValueError):
        means, stds = (np.broadcast_to(np.asarray(values, float), 3) for values in (mean, std))
        if np.isfinite([means, stds]).all() and (stds > 0).all():
            return means.tolist(), stds.tolist()
    raise OptionError(
        f"The ViT {name} has the input mean {mean} and std {std}. Each must be one finite number "
        "or three, and the std must be positive. Correct its config."
    )


def import_vit_library(name: str) -> Any:
    """Import a module of timm or transformers, or raise `OptionError` with the fix."""
    return import_optional(name, "Loading a pretrained ViT", extra="distill")


@contextmanager
def explain_load_errors(name: str) -> Iterator[None]:
    """Turn an exception of a library that loads the ViT `name` into an `OptionError`."""
    try:
        yield
    except OptionError:
        raise
    except Exception as error:  # The Hub's client has its own exception types.
        lines = (str(error).strip() or type(error).__name__).splitlines()
        cause = " ".join(line.strip() for line in lines[:MAX_CAUSE_LINES] if line)
        raise OptionError(
            f"{name} could not be loaded as a ViT: {cause}\n"
            "Give a model's name on Hugging Face or in timm, its directory, or a checkpoint file. "
            "A gated model, such as Meta's DINOv3, needs its license accepted on huggingface.co "
            "and `hf auth login`. facebook/dinov2-small is not gated (in a distillation config, "
            "model.teacher=facebook/dinov2-small). For a machine with no network, run `mmveca "
            "convert VIT --out veca.pth` on a machine that has one, and pass that file to "
            "--pretrained. To start from random weights, add --pretrained none."
        ) from None
