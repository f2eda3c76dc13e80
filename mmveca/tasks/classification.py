"""Image classification, with mmpretrain."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import Tensor, nn

from mmveca.config_tree import Options, get_type_name, iter_nested_dicts, list_datasets
from mmveca.data.pixels.exclusion import is_excluded, parse_patterns
from mmveca.data.pixels.listing import list_directories, normalize_name
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.tasks import drawing
from mmveca.tasks.base import (
    ExportableTask,
    ExportedBackbone,
    Prediction,
    ResultEntry,
    apply_neck,
    register_task,
)

TOP_CLASS_COUNT = 5


@register_task
class Classification(ExportableTask):
    """A prediction's `labels` and `scores` are those of the most likely classes."""

    name = "classification"
    metric = "accuracy/top1"
    own_data_config = "veca_b_custom.py"

    def matches(self, model: Options) -> bool:
        return bool(model.get("head"))

    def read_class_names(self, dataset: Options) -> list[str]:
        if get_type_name(dataset) != "CheckedImageFolder":
            return []
        directory = os.path.join(dataset.get("data_root") or "", dataset["split"])
        exclude = parse_patterns(ReadingOptions.from_dataset(dataset).to_dict())
        names = list_directories(directory)
        return [normalize_name(name) for name in names if not is_excluded(directory, name, exclude)]

    def replace_stock_types(self, cfg: Config) -> None:
        for metric in iter_nested_dicts([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
            if get_type_name(metric) == "Accuracy":
                metric["type"] = "ImageAccuracy"

    def get_scoring_config(self, stored_cfg: Config, dataset_meta: Options) -> str | None:
        from mmpretrain.datasets import ImageNet

        if tuple(dataset_meta.get("classes") or ()) == tuple(ImageNet.METAINFO["classes"]):
            return "veca_b_in1k.py"
        return self.own_data_config

    def get_input_size(self, cfg: Config) -> tuple[int, int]:
        for transform in reversed(list_datasets(cfg, "test")[0]["pipeline"]):
            type_name = get_type_name(transform)
            if type_name == "CenterCrop":
                break
            if type_name == "Resize" and transform.get("scale") and not transform.get("keep_ratio"):
                width, height = np.broadcast_to(transform["scale"], 2).tolist()
                return height, width
        return super().get_input_size(cfg)

    def make_dummy_sample(self, images: Tensor) -> BaseDataElement:
        from mmpretrain.structures import DataSample

        return DataSample(gt_label=images.new_zeros(1).long())

    def run_head(self, model: BaseModel, features: Sequence[Tensor], size: Sequence[int]) -> object:
        return model.head(apply_neck(model, features))

    def build_export_module(self, model: BaseModel) -> nn.Module:
        return _ClassifierLogits(model)

    def use_exported_graph(self, model: BaseModel, graph: Callable[[Tensor], Tensor]) -> None:
        from mmpretrain.models import ClsHead

        model.backbone = ExportedBackbone(graph)
        model.neck = None
        model.head = ClsHead()

    def unpack(self, output: BaseDataElement, prediction: Prediction, min_score: float) -> None:
        count = min(TOP_CLASS_COUNT, len(prediction.classes))
        scores, labels = output.pred_score.float().cpu().topk(count)
        prediction.labels = labels.numpy()
        prediction.scores = scores.numpy()

    def describe_prediction(self, prediction: Prediction) -> ResultEntry:
        return dict(top=prediction.describe_scored_labels())

    def draw_overlay(self, prediction: Prediction) -> Image.Image:
        colors = prediction.class_colors[prediction.labels]
        legend = list(zip(prediction.format_captions(), colors, strict=True))
        return drawing.draw_legend(Image.fromarray(prediction.image), legend, min_entries=1)


class _ClassifierLogits(nn.Module):
    """Maps normalized `[B, C, H, W]` images to `[B, classes]` logits, for export."""

    def __init__(self, classifier: BaseModel) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.classifier(images, mode="tensor"),)
