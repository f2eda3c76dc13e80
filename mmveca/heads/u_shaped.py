"""A U-Net decoder for the backbone and the detail path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmveca.config_tree import Options
from mmveca.heads.detail import CHANNEL_DROPOUT, DETAIL_CHANNELS, build_conv_block, resize_like
from mmveca.heads.guided import GuidedUpsampling

DECODER_LOSS_WEIGHT = 0.5  # of the loss on the decoder's logits without the probe's
PROBE_LABEL_STRIDE = 4  # pixels between the labels of the probe's own loss
CLASS_FREQUENCY_MOMENTUM = 0.01


@MODELS.register_module()
class UShapedHead(BaseDecodeHead):
    """A U-Net decoder. Its inputs are the backbone's feature maps, followed by a `DetailPath`'s.

    Args:
        in_channels: The width of each backbone feature map. They enter at the coarsest level.
        detail_channels: The width of each feature map of the detail path, starting at stride 2.
        channels: The width at the input resolution. It doubles with each coarser level.
        probe: Add the logits of a linear classifier on the backbone's features, instead of passing
            those features to the decoder, which would overfit a small training set with them.
        probe_leads: For classes that the backbone already recognizes. The probe's logits get guided
            upsampling, and the decoder's logits get half the weight in prediction.
    """

    conv_seg_probe: Any
    # The class frequencies. Like every tensor named `conv_seg*`, it has one row for each class.
    conv_seg_shares: Tensor

    def __init__(
        self,
        in_channels: Sequence[int],
        detail_channels: Sequence[int] = DETAIL_CHANNELS,
        channels: int = 16,
        probe: bool = False,
        probe_leads: bool = False,
        **options: Any,
    ) -> None:
        # mmseg initializes the classifier near 0, from which a short run never learns a rare class.
        options = {"dropout_ratio": 0, "init_cfg": None, **options}
        options["in_index"] = list(range(len(in_channels)))
        super().__init__(list(in_channels), channels, input_transform="multiple_select", **options)
        widths = [2 * channels * 2**level for level in range(len(detail_channels))]
        self.join = None
        self.conv_seg_probe = None
        self.upsample = None
        bottom_width = 0
        if probe and in_channels:
            self.norm = nn.BatchNorm2d(sum(in_channels), affine=False)
            self.conv_seg_probe = nn.Conv2d(sum(in_channels), self.out_channels, 1, bias=False)
            nn.init.zeros_(self.conv_seg_probe.weight)
            if probe_leads:
                self.upsample = GuidedUpsampling(detail_channels[0])
                frequencies = torch.full((self.out_channels, 1, 1), 1 / self.out_channels)
                self.register_buffer("conv_seg_shares", frequencies)
        elif in_channels:
            bottom_width = widths[-1]
            self.join = build_conv_block(sum(in_channels), bottom_width, 1)

        coarser_widths = [*widths[1:], bottom_width]
        self.levels = nn.ModuleList()
        for index, width in enumerate(widths):
            input_width = coarser_widths[index] + detail_channels[index]
            self.levels.append(
                nn.Sequential(build_conv_block(input_width, width), build_conv_block(width, width))
            )

        # A pixel shuffle from stride 2 is much cheaper than a fifth level. It has no ReLU, with
        # which a rare class converges to all-zero features and never exceeds 50% probability.
        conv = nn.Conv2d(widths[0], 4 * channels, 1, bias=False)
        # The four subpixels start with equal weights, which avoids checkerboard artifacts.
        conv.weight.data = conv.weight.data[:channels].repeat_interleave(4, dim=0)
        self.to_pixels = nn.Sequential(conv, nn.BatchNorm2d(4 * channels), nn.PixelShuffle(2))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return `[B, classes, H, W]` logits at the input resolution."""
        logits = self._compute_decoder_logits(inputs)
        if self.upsample:
            # The probe's logits exclude the class prior, so it replaces half of the decoder's.
            logits = (logits + self.conv_seg_shares.log()) / 2
        if self.conv_seg_probe:
            logits = logits + resize_like(self.compute_probe_logits(inputs), logits)
        return logits

    def loss(
        self, inputs: Sequence[Tensor], samples: list[SegDataSample], train_cfg: Options | None
    ) -> dict[str, Tensor]:
        """Compute the loss of the summed logits, and a separate one for the decoder and the probe.

        With only the first loss, whichever branch fits the training images first would leave the
        other one no gradient, and would then predict new images alone.
        """
        if not self.conv_seg_probe:
            return super().loss(inputs, samples, train_cfg)
        decoder_logits = self._compute_decoder_logits(inputs)
        probe_logits = self.compute_probe_logits(inputs)
        logits = decoder_logits + resize_like(probe_logits, decoder_logits)
        losses = self.loss_by_feat(logits, samples)
        labels = self._stack_batch_gt(samples)
        losses["loss_decoder"] = DECODER_LOSS_WEIGHT * self._sum_losses(decoder_logits, labels)

        # With the class prior added to its logits, the probe learns only the features' evidence.
        labels = labels[:, :, 1::PROBE_LABEL_STRIDE, 1::PROBE_LABEL_STRIDE]
        class_indices = torch.arange(self.out_channels, device=labels.device)[:, None, None]
        pixel_counts = (labels == class_indices).sum(dim=(0, 2, 3), keepdim=True)[0] + 1.0
        if self.upsample:
            self.conv_seg_shares.lerp_(pixel_counts / pixel_counts.sum(), CLASS_FREQUENCY_MOMENTUM)
        log_prior = pixel_counts.log()
        losses["loss_probe"] = self._sum_losses(probe_logits + log_prior - log_prior.mean(), labels)
        return losses

    def compute_probe_logits(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return the probe's logits for each patch, upsampled 4x if `probe_leads` is set."""
        features = self.norm(self._concatenate_backbone_features(inputs))
        logits = self.conv_seg_probe(F.dropout2d(features, CHANNEL_DROPOUT, self.training))
        if self.upsample:
            finest_detail = inputs[len(self.in_channels)]
            return self.upsample(logits, finest_detail)
        return logits

    def _compute_decoder_logits(self, inputs: Sequence[Tensor]) -> Tensor:
        features = None
        if self.join:
            features = self.join(self._concatenate_backbone_features(inputs))
        details = inputs[len(self.in_channels) :]
        for level, detail in zip(self.levels[::-1], details[::-1], strict=True):
            if features is None:
                features = level(detail)
            else:
                features = features.contiguous(memory_format=torch.channels_last)
                features = resize_like(features, detail).to(detail.dtype)
                features = level(torch.cat((features, detail), dim=1))
        return self.cls_seg(self.to_pixels(features))

    def _sum_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Resize `logits` to the `[B, 1, H, W]` labels, and sum the terms of `loss_decode`."""
        logits = resize_like(logits, labels)
        losses = self.loss_decode
        if not isinstance(losses, nn.ModuleList):
            losses = [losses]
        terms = [loss(logits, labels[:, 0], ignore_index=self.ignore_index) for loss in losses]
        return torch.stack(terms).sum()

    def _concatenate_backbone_features(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(inputs[: len(self.in_channels)]), dim=1)
