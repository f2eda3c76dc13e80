"""Semantic segmentation, with mmseg."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement, PixelData
from PIL import Image
from torch import Tensor, nn

from mmveca.config_tree import Options, get_type_name
from mmveca.data.pixels.georeference import PixelAreas
from mmveca.data.pixels.raster import PixelReader
from mmveca.data.pixels.reading_options import RGB_KEYS, ReadingOptions
from mmveca.data.sets.discovery import SEGMENTATION_DATASET_TYPES
from mmveca.errors import OptionError
from mmveca.inference import forward, postprocessing
from mmveca.inference.geojson import Shape, extract_polygons
from mmveca.inference.label_map import predict_labels
from mmveca.inference.options import SlidingWindowOptions
from mmveca.tasks import drawing, segmentation_config
from mmveca.tasks.base import (
    EvaluationStep,
    ExportableTask,
    ExportedBackbone,
    Prediction,
    ResultEntry,
    SceneTask,
    apply_neck,
    check_stock_step,
    register_task,
)
from mmveca.wrappers import has_custom_method

# These read only the predicted labels. Any other metric may need `seg_logits`.
LABEL_ONLY_METRICS = {"IoUMetric", "SceneIoU", "CityscapesMetric"}


class DensePredictionTask(ExportableTask):
    """The base of mmseg's tasks, whose `decode_head` predicts values for each pixel."""

    def has_dense_output(self, model: BaseModel) -> bool:
        """Return whether the prediction is the output of the head's `forward`, resized."""
        return postprocessing.has_stock_postprocessing(model)

    def get_input_size(self, cfg: Config) -> tuple[int, int]:
        height, width = cfg.model.get("data_preprocessor", {}).get("size") or (512, 512)
        return height, width

    def make_dummy_sample(self, images: Tensor) -> BaseDataElement:
        from mmseg.structures import SegDataSample

        shape = tuple(images.shape[-2:])
        labels = PixelData(data=images.new_zeros(1, *shape, dtype=torch.long))
        metainfo = dict(img_shape=shape, ori_shape=shape, pad_shape=shape)
        return SegDataSample(metainfo=metainfo, gt_sem_seg=labels)

    def run_head(self, model: BaseModel, features: Sequence[Tensor], size: Sequence[int]) -> object:
        features = apply_neck(model, features)
        batch_size = len(features[0])
        detail_path = getattr(model, "detail", None)
        if detail_path:
            images = features[0].new_zeros(batch_size, detail_path.in_channels, *size)
            features = (*features, *model.extract_detail_features(images))
        if not self.has_dense_output(model):
            if isinstance(model.decode_head, nn.ModuleList):
                raise OptionError("A cascade of heads cannot run apart from its backbone.")
            image_metas = forward.build_image_metas(batch_size, size)
            return model.decode_head.predict(features, image_metas, model.test_cfg)
        if not model.training:
            return model.decode_head(features)
        return [
            F.interpolate(head(features), size, mode="bilinear").log_softmax(1)
            for head in model.modules()
            if hasattr(head, "loss_decode")
        ]

    def build_export_module(self, model: BaseModel) -> nn.Module:
        if not self.has_dense_output(model):
            head_type = type(postprocessing.get_last_head(model)).__name__
            raise OptionError(
                f"A {head_type} has its own postprocessing, and only a head that outputs a map of "
                "logits exports. Give --backbone-only without --whole-model."
            )
        return _SegmentorLogits(model)

    def use_exported_graph(self, model: BaseModel, graph: Callable[[Tensor], Tensor]) -> None:
        from mmseg.models import FCNHead

        identity_head = FCNHead(
            num_convs=0,
            concat_input=False,
            in_channels=1,
            channels=1,
            dropout_ratio=0,
            num_classes=model.decode_head.num_classes,
            out_channels=model.decode_head.out_channels,
            threshold=model.decode_head.threshold,
        )
        identity_head.conv_seg = nn.Identity()
        model.backbone = ExportedBackbone(graph)
        model.neck = None
        model.decode_head = identity_head
        # The graph includes the detail path and the rescaling of the input.
        model.detail = None
        model.scale = 1
        model.backbone_zoom = 1


@register_task
class Segmentation(SceneTask, DensePredictionTask):
    """A prediction's `segmentation` holds each pixel's label, or a larger value for nodata."""

    name = "segmentation"
    metric = "mIoU"
    own_data_config = "upernet_veca_b_custom.py"
    predicts_pixel_labels = True

    def matches(self, model: Options) -> bool:
        return bool(model.get("decode_head"))

    def read_class_names(self, dataset: Options) -> list[str]:
        if get_type_name(dataset) not in SEGMENTATION_DATASET_TYPES:
            return []
        return segmentation_config.read_polygon_classes(dataset)

    def complete_config(self, cfg: Config, has_data: bool) -> None:
        segmentation_config.set_default_thresholds(cfg)
        segmentation_config.derive_tta_pipeline(cfg)

    def replace_stock_types(self, cfg: Config) -> None:
        scenes = self._build_scenes_option(cfg)
        segmentation_config.move_padding_to_preprocessor(cfg)
        segmentation_config.replace_segmentor_types(cfg, scenes)
        segmentation_config.replace_evaluator_types(cfg)
        segmentation_config.set_top_level_test_pipeline(cfg)

    def _build_scenes_option(self, cfg: Config) -> Options | None:
        """Return `VECASegmentor`'s `scenes`, with which mmseg's inference API runs by windows."""
        if cfg.get("native") is None:
            return None
        options = self.parse_native_options(cfg, cfg.native)
        native = dict(context=options.context, window=options.window)
        for key, value in cfg.native.items():
            native.setdefault(key, value)
        reading = ReadingOptions.from_config(cfg).to_dict((*RGB_KEYS, "band_stats"))
        return dict(native=native, reading=reading)

    def get_scoring_config(self, stored_cfg: Config, dataset_meta: Options) -> str | None:
        if (dataset_meta.get("reading") or {}).get("band_stats"):
            return "upernet_veca_b_raster.py"
        return self.own_data_config

    def check_training(self, model: BaseModel) -> None:
        for name, module in model.named_modules():
            if hasattr(module, "loss_decode") and module.out_channels == 1:
                _check_binary_head(module, f"model.{name}")

    def select_step(
        self, model: BaseModel, cfg: Config, method_name: str, *, tta: bool = False
    ) -> EvaluationStep:
        from mmveca.inference.metric import run_scoring_step
        from mmveca.inference.segmentor import VECASegmentor

        if tta:
            if can_skip_logits(model, cfg) and get_type_name(cfg.tta_model) == "SegmentationTTA":
                return EvaluationStep(partial(_run_tta_label_step, model))
            return super().select_step(model, cfg, method_name, tta=True)
        if cfg.get("native") is not None:
            if isinstance(model, VECASegmentor):  # Its own steps accept `PackScene`'s samples.
                return super().select_step(model, cfg, method_name)
            check_stock_step(model, method_name)
            options = self.parse_native_options(cfg, cfg.native)
            return EvaluationStep(partial(run_scoring_step, model, options))
        if can_skip_logits(model, cfg):
            return EvaluationStep(partial(forward.run_label_step, model), accepts_mixed_sizes=True)
        return super().select_step(model, cfg, method_name)

    def run_model(
        self, model: BaseModel, cfg: Config, batch: DATA_BATCH, *, tta: bool = False
    ) -> Sequence[Any]:
        if tta or can_skip_logits(model, cfg):
            _warn_if_step_is_bypassed(model)
            return forward.compute_logits(model, batch, tta)
        return super().run_model(model, cfg, batch)

    def finish_output(
        self,
        model: BaseModel,
        output: Any,
        on_probabilities: postprocessing.ProbabilityCallback | None = None,
    ) -> BaseDataElement:
        if isinstance(output, forward.ImageLogits):
            return forward.label_image(model, [output], on_probabilities)
        if on_probabilities:
            probabilities = postprocessing.get_sample_probabilities(model, output)
            on_probabilities(0, probabilities.permute(1, 2, 0))
        if postprocessing.get_threshold(model) is not None and "seg_logits" in output:
            return postprocessing.relabel_sample(model, [output])
        return output

    def unpack(self, output: BaseDataElement, prediction: Prediction, min_score: float) -> None:
        prediction.segmentation = output.pred_sem_seg.data[0].long().cpu().numpy()
        if prediction.has_data is not None:
            nodata = np.iinfo(np.min_scalar_type(len(prediction.classes))).max
            prediction.segmentation[~prediction.has_data] = nodata

    def predict_raster(
        self,
        model: BaseModel,
        reader: PixelReader,
        options: SlidingWindowOptions,
        prediction: Prediction,
        min_score: float,
    ) -> None:
        _warn_if_step_is_bypassed(model)
        result = prediction.native_result
        assert result is not None
        result.label_map = predict_labels(
            model, reader, options, prediction.class_colors, result.mask_path, prediction.classes
        )
        prediction.segmentation = result.label_map.labels

    def extract_shapes(self, prediction: Prediction) -> Iterator[Shape]:
        mask_path = prediction.native_result and prediction.native_result.mask_path
        for polygon, label in extract_polygons(mask_path or np.asarray(prediction.segmentation)):
            if label < len(prediction.classes):  # A larger value is nodata.
                yield [polygon], prediction.describe_label(label)

    def describe_prediction(self, prediction: Prediction) -> ResultEntry:
        hectares = _compute_hectares(prediction)
        segments = []
        for label, pixel_count in _count_pixels_by_label(prediction).items():
            segment = dict(prediction.describe_label(label), pixels=pixel_count)
            if hectares is not None:
                segment["hectares"] = float(f"{hectares[label]:.10g}")
            segments.append(segment)
        return dict(segments=segments)

    def draw_overlay(self, prediction: Prediction) -> Image.Image:
        colors = prediction.class_colors
        if prediction.native_result:
            labels = np.asarray(prediction.native_result.label_map.preview)
        else:
            labels = np.asarray(prediction.segmentation)
        overlay = colors.take(labels, axis=0, mode="clip")
        is_nodata = labels >= len(colors)
        overlay[is_nodata] = prediction.image[is_nodata]
        legend = [
            (prediction.classes[label], colors[label])
            for label in _count_pixels_by_label(prediction)
        ]
        return drawing.draw_legend(drawing.blend_images(prediction.image, overlay), legend)

    def make_output_images(self, prediction: Prediction) -> dict[str, Image.Image]:
        if prediction.segmentation is None:  # The labels were written to `mask_path`.
            return {}
        dtype = np.min_scalar_type(max(len(prediction.classes) - 1, prediction.segmentation.max()))
        return dict(mask=Image.fromarray(np.asarray(prediction.segmentation, dtype)))


def can_skip_logits(model: BaseModel, cfg: Config) -> bool:
    """Return whether evaluation may compute labels by strips, without full-size `seg_logits`."""
    for evaluator in segmentation_config.list_evaluators(cfg):
        if (get_type_name(evaluator) or type(evaluator).__name__) not in LABEL_ONLY_METRICS:
            return False
    if any(has_custom_method(model, BaseModel, name) for name in ("val_step", "test_step")):
        return False
    return postprocessing.can_label_by_strips(model)


def _run_tta_label_step(model: BaseModel, batch: DATA_BATCH) -> list[BaseDataElement]:
    """Return the labels of a `TestTimeAug` batch, merged over its views."""
    views = [
        dict(inputs=inputs, data_samples=samples)
        for inputs, samples in zip(batch["inputs"], batch["data_samples"], strict=True)
    ]
    return forward.label_views(model, views)


def _warn_if_step_is_bypassed(model: BaseModel) -> None:
    if has_custom_method(model, BaseModel, "test_step"):
        warnings.warn(
            f"Windows and flipped images are predicted without {type(model).__name__}.test_step.",
            stacklevel=1,
        )


def _check_binary_head(head: Any, key: str) -> None:
    """Raise `OptionError` if the one-channel head at config `key` cannot learn its classes."""
    if head.num_classes > 2:
        raise OptionError(
            f"{key} has out_channels=1, which tells two classes apart, not {head.num_classes}. "
            "Leave out_channels out."
        )
    if not all(getattr(loss, "use_sigmoid", True) for loss in head.loss_decode.modules()):
        raise OptionError(
            f"{key} has out_channels=1, which a softmax loss cannot train. Give it "
            "loss_decode=dict(type='CrossEntropyLoss', use_sigmoid=True)."
        )
    losses = head.loss_decode
    if not isinstance(losses, nn.ModuleList):
        losses = [losses]
    for loss in losses:
        if not _can_learn_foreground(loss, next(head.parameters()).device):
            raise OptionError(
                f"{key} has out_channels=1, from which {type(loss).__name__} does not learn the "
                "foreground. Choose another loss, or leave out_channels out."
            )


def _can_learn_foreground(loss: nn.Module, device: torch.device) -> bool:
    """Return whether a gradient step on `loss` raises foreground logits above background ones."""
    labels = torch.ones(2, 16, 16, dtype=torch.long, device=device).tril()
    logits = torch.zeros(2, 1, 16, 16, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(logits, labels, weight=None, ignore_index=255), logits)
    return bool(gradient[:, 0][labels == 1].mean() < gradient[:, 0][labels == 0].mean())


def _count_pixels_by_label(prediction: Prediction) -> dict[int, int]:
    """Return the pixel count of each label that occurs, largest first."""
    if prediction.native_result:
        counts = prediction.native_result.label_map.pixel_counts
    else:
        counts = np.bincount(np.asarray(prediction.segmentation).ravel())
    counts = counts[: len(prediction.classes)]  # A larger value is nodata.
    labels = np.argsort(-counts, kind="stable").tolist()
    return {label: int(counts[label]) for label in labels if counts[label]}


def _compute_hectares(prediction: Prediction) -> np.ndarray | None:
    """Return each class's area on the ground, or None for an image without a georeference."""
    if prediction.native_result:
        return prediction.native_result.label_map.hectares
    pixel_areas = PixelAreas.from_georeference(prediction.georeference, prediction.size)
    if pixel_areas is None:
        return None
    return pixel_areas.sum_by_label(np.asarray(prediction.segmentation), len(prediction.classes))


class _SegmentorLogits(nn.Module):
    """Maps normalized `[B, C, H, W]` images to `[B, out_channels, H, W]` logits, for export."""

    def __init__(self, segmentor: BaseModel) -> None:
        super().__init__()
        self.segmentor = segmentor

    def forward(self, images: Tensor) -> tuple[Tensor]:
        head = self.segmentor.decode_head
        height, width = images.shape[-2:]
        # The images are padded as the data preprocessor pads them in testing.
        divisor = (self.segmentor.data_preprocessor.test_cfg or {}).get("size_divisor") or 1
        size = [(side + divisor - 1) // divisor * divisor for side in (height, width)]
        padded = F.pad(images, (0, size[1] - width, 0, size[0] - height))
        logits = head(self.segmentor.extract_feat(padded))
        logits = F.interpolate(logits, size, mode="bilinear", align_corners=head.align_corners)
        return (logits.narrow(2, 0, height).narrow(3, 0, width),)
