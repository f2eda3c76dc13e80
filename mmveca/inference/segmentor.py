"""mmseg's segmentor, extended with a detail path, fused losses and native resolution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import ConfigDict
from mmengine.hooks.hook import DATA_BATCH
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement, PixelData
from mmseg.models import EncoderDecoder, Feature2Pyramid, SegTTAModel
from mmseg.structures import SegDataSample
from mmseg.utils import add_prefix
from torch import Tensor, nn

from mmveca.config_tree import Options
from mmveca.data.sets.transforms import RasterSample
from mmveca.errors import OptionError
from mmveca.heads.detail import FeatureLoader, build_detail_path
from mmveca.heads.head_loss import can_fuse_loss, compute_head_loss
from mmveca.heads.uper_head import FastUPerHead
from mmveca.inference.label_map import predict_labels
from mmveca.inference.metric import run_scoring_step
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.postprocessing import get_threshold, has_queries, relabel_sample
from mmveca.nn import VECANetwork
from mmveca.nn.runtime import disable_autocast
from mmveca.option_checks import validate_float
from mmveca.wrappers import get_backbone, has_custom_method


def _rescale_images(inputs: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return inputs
    return F.interpolate(inputs, None, factor, "bilinear", antialias=factor < 1)


@MODELS.register_module()
class VECASegmentor(EncoderDecoder):
    """An `EncoderDecoder` with the same options and weights, and with these in addition.

    Unlike in mmseg, a head with two output channels may have a `threshold`.

    Args:
        detail: A second encoder, such as `DetailPath`. Its feature maps follow the backbone's.
        scale: The factor by which the encoders' input is resized. The labels keep their size.
        backbone_zoom: A further enlargement of the backbone's input alone, for finer patches.
        scenes: The config's `native` section and its reading options, which the resolver fills in.
            With them, the model also accepts the samples of `PackScene`.

    Attributes:
        load_cached_features: If set, training calls it instead of running the backbone.
    """

    load_cached_features: FeatureLoader | None = None

    def __init__(
        self,
        *args: object,
        detail: Options | None = None,
        scale: float = 1.0,
        backbone_zoom: float = 1,
        scenes: Options | None = None,
        **options: object,
    ) -> None:
        super().__init__(*args, **options)
        self.detail: Any = build_detail_path(self, detail)
        self.scale = validate_float("model.scale", scale, 1 / 64)
        self.backbone_zoom = validate_float("model.backbone_zoom", backbone_zoom, 1)
        self.native: SlidingWindowOptions | None = None
        if scenes:
            self.native = SlidingWindowOptions.parse(scenes["reading"], scenes["native"], ())
        has_plain_neck = not self.with_neck or type(self.neck) is Feature2Pyramid
        is_uper_head = isinstance(self.decode_head, FastUPerHead)
        if is_uper_head and has_plain_neck and isinstance(get_backbone(self), VECANetwork):
            # This is the tokens' own memory layout, and convolutions are faster on it.
            get_backbone(self).channels_last = True

    def _init_decode_head(self, decode_head: ConfigDict) -> None:
        super()._init_decode_head(decode_head)
        if not hasattr(self.decode_head, "threshold"):  # Mask2Former's head discards the option
            self.decode_head.threshold = decode_head.get("threshold")

    @property
    def feature_stride(self) -> float:
        """The distance between neighboring features of the backbone, in the input's pixels."""
        return self.backbone.patch_size / (self.scale * self.backbone_zoom)

    def get_padded_size(self, size: Sequence[int], options: SlidingWindowOptions) -> Sequence[int]:
        """Return the height and width to which prediction pads a window of `size`."""
        return options.padded_window

    def extract_backbone_features(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the backbone on `[B, C, H, W]` images, after `scale` and `backbone_zoom`."""
        return self.backbone(_rescale_images(inputs, self.scale * self.backbone_zoom))

    def extract_detail_features(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the detail path on `[B, C, H, W]` images, after `scale`."""
        return self.detail(_rescale_images(inputs, self.scale))

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        backbone_features = None
        if self.load_cached_features:
            backbone_features = self.load_cached_features(data_samples, inputs.shape[2:])
        features = self.extract_feat(inputs, backbone_features)
        losses = self._decode_head_forward_train(features, data_samples)
        if self.with_auxiliary_head:
            losses |= self._auxiliary_head_forward_train(features, data_samples)
        return losses

    def extract_feat(
        self, inputs: Tensor, backbone_features: tuple[Tensor, ...] | None = None
    ) -> Sequence[Tensor]:
        """Return the head's inputs. With `backbone_features`, the backbone does not run."""
        features = backbone_features or self.extract_backbone_features(inputs)
        if self.with_neck:
            features = self.neck(features)
        if self.detail:
            features = (*features, *self.extract_detail_features(inputs))
        return features

    def _decode_head_forward_train(
        self, inputs: Sequence[Tensor], data_samples: list[SegDataSample]
    ) -> dict[str, Tensor]:
        with self._use_head_precision(inputs) as features:
            losses = compute_head_loss(self.decode_head, features, data_samples, self.train_cfg)
        return add_prefix(losses, "decode")

    def _auxiliary_head_forward_train(
        self, inputs: Sequence[Tensor], data_samples: list[SegDataSample]
    ) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for prefix, head in self._get_auxiliary_heads().items():
            head_losses = compute_head_loss(head, inputs, data_samples, self.train_cfg)
            losses |= add_prefix(head_losses, prefix)
        return losses

    def _get_auxiliary_heads(self) -> dict[str, nn.Module]:
        """Return each head by the prefix that mmseg gives its losses."""
        if not self.with_auxiliary_head:
            return {}
        if isinstance(self.auxiliary_head, nn.ModuleList):
            return {f"aux_{index}": head for index, head in enumerate(self.auxiliary_head)}
        return dict(aux=self.auxiliary_head)

    def get_compile_targets(self) -> list[tuple[nn.Module, str]]:
        """Return the methods after the backbone that training compiles."""
        heads = [self.decode_head, *self._get_auxiliary_heads().values()]
        modules = [self.neck] if self.with_neck else []
        return [(module, "forward") for module in (*modules, *filter(can_fuse_loss, heads))]

    @property
    def has_static_loss(self) -> bool:
        """Whether `compute_static_loss` equals `loss`, so that a CUDA graph can replay it."""
        heads = [self.decode_head, *self._get_auxiliary_heads().values()]
        is_overridden = has_custom_method(self, VECASegmentor, "loss")
        return (
            self.load_cached_features is None
            and not is_overridden
            and all(map(can_fuse_loss, heads))
        )

    def get_loss_inputs(self, inputs: Tensor, samples: list[SegDataSample]) -> tuple[Tensor, ...]:
        """Return the images and the stacked `[B, 1, H, W]` labels."""
        return inputs, self.decode_head._stack_batch_gt(samples)

    def compute_static_loss(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the losses from the tensors of `get_loss_inputs` alone."""
        samples = [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]
        return self.loss(inputs, samples)

    def encode_decode(self, inputs: Tensor, batch_img_metas: list[Options]) -> Tensor:
        if has_queries(self):  # in slide mode, mmseg passes the whole image's `pad_shape`
            batch_img_metas = [dict(meta, pad_shape=inputs.shape[2:]) for meta in batch_img_metas]
        with self._use_head_precision(self.extract_feat(inputs)) as features:
            return self.decode_head.predict(features, batch_img_metas, self.test_cfg)

    @contextmanager
    def _use_head_precision(self, features: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        """Run a query-based head in fp32, because mmcv's deformable attention lacks bf16."""
        if not has_queries(self):
            yield features
            return
        with disable_autocast(features[0].device):
            yield [level.float() for level in features]

    def val_step(self, data: DATA_BATCH) -> list[BaseDataElement]:
        # A validation image with unusual values must not end a training run.
        return self._run_step(data, check_values=False)

    def test_step(self, data: DATA_BATCH) -> list[BaseDataElement]:
        return self._run_step(data, check_values=True)

    def postprocess_result(
        self, seg_logits: Tensor, data_samples: list[BaseDataElement] | None = None
    ) -> list[BaseDataElement]:
        samples = super().postprocess_result(seg_logits, data_samples)
        if get_threshold(self) is None:
            return samples
        return [relabel_sample(self, [sample]) for sample in samples]

    def _run_step(self, data: DATA_BATCH, check_values: bool) -> list[BaseDataElement]:
        """Predict ordinary samples as mmseg does, and `PackScene`'s by sliding windows."""
        samples = data.get("data_samples") or [None]
        if not isinstance(samples[0], RasterSample):
            return super().test_step(data)
        options = self.native
        if options is None:
            raise OptionError(
                "PackScene needs a model with `scenes`, which is filled in from the config's "
                "`native`. Use the run's dumped config."
            )
        if not samples[0].label_table:  # an inference API made the sample, so it has no labels
            return [self._predict_raster(sample, options) for sample in samples]
        if not check_values:
            options = replace(options, check_values=False)
        return run_scoring_step(self, options, data)

    @torch.no_grad()
    def _predict_raster(self, sample: RasterSample, options: SlidingWindowOptions) -> SegDataSample:
        palette = np.zeros((self.num_classes, 3))
        with options.open(sample.img_path or sample.pixels) as reader:
            label_map = predict_labels(self, reader, options, palette, path=None)
        labels = torch.from_numpy(np.asarray(label_map.labels, np.int64))
        metainfo = dict(img_path=sample.img_path or None, ori_shape=tuple(labels.shape))
        return SegDataSample(metainfo=metainfo, pred_sem_seg=PixelData(data=labels[None]))


@MODELS.register_module()
class SegmentationTTA(SegTTAModel):
    """A `SegTTAModel` that does not apply the sigmoid twice to a one-channel head's output."""

    def merge_preds(self, data_samples_list: list[list[SegDataSample]]) -> list[BaseDataElement]:
        if get_threshold(self.module) is None:
            return super().merge_preds(data_samples_list)
        return [relabel_sample(self.module, views) for views in data_samples_list]
