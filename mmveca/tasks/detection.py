"""Object detection and instance segmentation, with mmdet."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from mmengine.config import Config, ConfigDict
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement, InstanceData
from PIL import Image
from torch import Tensor

from mmveca.arithmetic import round_up_size
from mmveca.config_tree import Options, get_type_name, iter_nested_dicts, list_datasets
from mmveca.data.labels.rle import encode_crop
from mmveca.data.pixels.raster import PixelReader
from mmveca.data.sets.annotation_sources import (
    get_annotation_source,
    read_dataset_class_names,
)
from mmveca.data.sets.object_limits import warn_if_limit_reached
from mmveca.errors import OptionError
from mmveca.inference.geojson import Shape, extract_polygons
from mmveca.inference.instance_extraction import extract_instances, predicts_masks, run_detector
from mmveca.inference.instance_merging import DetectedInstance
from mmveca.inference.object_measurements import DECIMALS_BY_MEASUREMENT, measure_instances
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.sliced_detection import detect_instances, encode_mask, run_scoring_step
from mmveca.tasks.base import (
    EvaluationStep,
    Prediction,
    ResultEntry,
    SceneTask,
    apply_neck,
    check_stock_step,
    register_task,
)
from mmveca.tasks.object_overlay import draw_objects
from mmveca.tasks.segmentation_config import resize_class_weights
from mmveca.wrappers import keep_boxes_in_float32

DETECTOR_HEAD_KEYS = ("roi_head", "bbox_head", "rpn_head", "mask_head", "panoptic_head")
BOX_FIELDS = ("x1", "y1", "x2", "y2")
OBJECT_FIELDS = ("id", "class", "score", *BOX_FIELDS, *DECIMALS_BY_MEASUREMENT)


@register_task
class Detection(SceneTask):
    """A prediction has `boxes`, `labels` and `scores`, and masks if the model predicts them."""

    name = "detection"
    metric = "coco/bbox_mAP"
    minimised = ("coco/count_error",)
    own_data_config = "mask_rcnn_veca_b_custom.py"

    def matches(self, model: Options) -> bool:
        return any(model.get(key) for key in DETECTOR_HEAD_KEYS)

    def read_class_names(self, dataset: Options) -> list[str]:
        if get_type_name(dataset) != "CheckedCocoDataset":
            return []
        return read_dataset_class_names(dataset)

    def get_scoring_config(self, stored_cfg: Config, dataset_meta: Options) -> str | None:
        for module in iter_nested_dicts(stored_cfg.model):
            if module.get("mask_head") or module.get("panoptic_head"):
                return self.own_data_config
        return "faster_rcnn_veca_b_custom.py"

    def complete_config(self, cfg: Config, has_data: bool) -> None:
        """Give each COCO metric the annotations of the datasets that it scores."""
        if not has_data:
            return
        for split in ("val", "test"):
            evaluator = cfg.get(f"{split}_evaluator")
            datasets = list_datasets(cfg, split)
            if get_type_name(evaluator) == "MultiDatasetsEvaluator":  # one metric for each dataset
                for metric, dataset in zip(evaluator["metrics"], datasets, strict=False):
                    _set_metric_annotations(metric, [dataset])
            elif datasets:
                for metric in list(iter_nested_dicts(evaluator)):
                    _set_metric_annotations(metric, datasets)

    def replace_stock_types(self, cfg: Config) -> None:
        resize_class_weights(cfg)
        for metric in iter_nested_dicts([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
            if get_type_name(metric) == "CocoMetric":
                metric["type"] = "FastCocoMetric"

    def prepare(self, model: BaseModel, cfg: Config) -> None:
        keep_boxes_in_float32(model)

    def select_step(
        self, model: BaseModel, cfg: Config, method_name: str, *, tta: bool = False
    ) -> EvaluationStep:
        if tta:
            return super().select_step(model, cfg, method_name, tta=True)
        if cfg.get("native") is None:
            return EvaluationStep(partial(_run_step, getattr(model, method_name), cfg))
        check_stock_step(model, method_name)
        options = self.parse_native_options(cfg, cfg.native)
        return EvaluationStep(partial(run_scoring_step, model, options))

    def get_input_size(self, cfg: Config) -> tuple[int, int]:
        """Return the padded test size, at which mmdet reports a model's cost."""
        divisor = cfg.model.get("data_preprocessor", {}).get("pad_size_divisor", 1)
        for transform in list_datasets(cfg, "test")[0]["pipeline"]:
            if get_type_name(transform) == "Resize":
                padded_sides = round_up_size(transform["scale"], divisor)
                return min(padded_sides), max(padded_sides)
        window = (cfg.get("native") or {}).get("window")
        if window:
            height, width = np.broadcast_to(window, 2).tolist()
            return height, width
        return super().get_input_size(cfg)

    def make_dummy_sample(self, images: Tensor) -> BaseDataElement:
        """Return a sample with one object in the center of the image."""
        from mmdet.structures import DetDataSample
        from mmdet.structures.mask import BitmapMasks

        shape = tuple(images.shape[-2:])
        height, width = shape
        instances = InstanceData(
            bboxes=images.new_tensor([[width / 4, height / 4, 3 * width / 4, 3 * height / 4]]),
            labels=images.new_zeros(1, dtype=torch.long),
            masks=BitmapMasks(np.ones((1, height, width), np.uint8), height, width),
        )
        metainfo = dict(
            img_shape=shape,
            ori_shape=shape,
            pad_shape=shape,
            batch_input_shape=shape,
            scale_factor=(1.0, 1.0),
        )
        return DetDataSample(metainfo=metainfo, gt_instances=instances)

    def run_head(self, model: BaseModel, features: Sequence[Tensor], size: Sequence[int]) -> object:
        """Run the neck and the heads. RoI heads get as many regions as the config allows."""
        batch_size = len(features[0])
        if getattr(model, "detail", None):
            images = features[0].new_empty(batch_size, model.detail.in_channels, *size)
            features = (*features, *model.detail(images))
        features = apply_neck(model, features)
        if hasattr(model, "panoptic_head") or hasattr(model, "forward_transformer"):
            images = features[0].new_empty(0, *size)
            samples = [self.make_dummy_sample(images) for _ in range(batch_size)]
            if hasattr(model, "panoptic_head"):
                return model.panoptic_head(features, samples)
            return model.bbox_head(**model.forward_transformer(features, samples))  # a DETR
        outputs = []
        for name in ("rpn_head", "bbox_head"):
            head = getattr(model, name, None)
            if head:
                outputs.append(head(features))
        roi_head = getattr(model, "roi_head", None)
        for branch in ("bbox", "mask"):
            extractor = getattr(roi_head, f"{branch}_roi_extractor", None)
            if extractor:
                region_count = batch_size * _get_max_regions(model, branch)
                region_size = extractor.roi_layers[0].output_size
                regions = features[0].new_empty(region_count, extractor.out_channels, *region_size)
                outputs.append(getattr(roi_head, f"{branch}_head")(regions))
        return outputs

    def run_model(
        self, model: BaseModel, cfg: Config, batch: DATA_BATCH, *, tta: bool = False
    ) -> Sequence[BaseDataElement]:
        outputs = run_detector(model, batch)
        for output in outputs:
            # `unpack` compares the limits in `test_cfg` with the objects above `min_score`.
            output.set_metainfo(dict(test_cfg=cfg.model.get("test_cfg")))
        return outputs

    def unpack(self, output: BaseDataElement, prediction: Prediction, min_score: float) -> None:
        instances = extract_instances(output, min_score)
        _set_objects(prediction, instances, "masks" in output.pred_instances)
        warn_if_limit_reached(output.get("test_cfg"), torch.from_numpy(prediction.scores))

    def predict_raster(
        self,
        model: BaseModel,
        reader: PixelReader,
        options: SlidingWindowOptions,
        prediction: Prediction,
        min_score: float,
    ) -> None:
        options.check_raster(reader.raster)
        instances = detect_instances(model, reader, options, min_score)
        _set_objects(prediction, instances, predicts_masks(model))

    def extract_shapes(self, prediction: Prediction) -> Iterator[Shape]:
        """Yield each object's mask as polygons, or its box if the mask is missing or empty."""
        entries = _describe_objects(prediction)
        for entry, instance in zip(entries, prediction.objects or (), strict=True):
            properties = flatten_object_entry(entry)
            properties.update(prediction.describe_label(instance.label))
            if instance.mask is not None and instance.mask.any():
                regions = extract_polygons(np.asarray(instance.mask), instance.origin)
                yield [polygon for polygon, is_foreground in regions if is_foreground], properties
            else:
                left, top, right, bottom = instance.box.tolist()
                ring = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
                yield [[ring]], properties

    def describe_prediction(self, prediction: Prediction) -> ResultEntry:
        entries = _describe_objects(prediction)
        for entry, instance in zip(entries, prediction.objects or (), strict=True):
            if instance.mask is None:
                continue
            if prediction.native_result:
                entry["mask"] = encode_crop(instance.mask, (0, 0), *instance.mask.shape)
                entry["mask_origin"] = list(instance.origin)
            else:
                entry["mask"] = encode_mask(instance, *prediction.size)
        return dict(objects=entries)

    def draw_overlay(self, prediction: Prediction) -> Image.Image:
        step = math.ceil(max(prediction.size) / max(prediction.image.shape[:2]))  # of a preview
        return draw_objects(prediction.image, prediction.objects or (), prediction.classes, step)


def flatten_object_entry(entry: ResultEntry) -> ResultEntry:
    """Return the known `OBJECT_FIELDS` of an object's entry in results.json."""
    fields = {**entry, "class": entry["name"], **dict(zip(BOX_FIELDS, entry["box"], strict=True))}
    return {name: fields[name] for name in OBJECT_FIELDS if name in fields}


def _set_objects(
    prediction: Prediction, instances: list[DetectedInstance], has_masks: bool
) -> None:
    """Fill in `prediction` from `instances`, which are sorted by decreasing score."""
    prediction.objects = instances
    prediction.has_masks = has_masks
    prediction.boxes = np.reshape([instance.box for instance in instances], (-1, 4))
    prediction.scores = np.array([instance.score for instance in instances], np.float32)
    prediction.labels = np.array([instance.label for instance in instances], np.int64)


def _describe_objects(prediction: Prediction) -> list[ResultEntry]:
    """Return each object's entry for results.json, without its mask."""
    instances = prediction.objects or []
    measurements = measure_instances(instances, prediction.georeference, prediction.size)
    entries = []
    for index, scored_label in enumerate(prediction.describe_scored_labels()):
        box = [round(float(value), 2) for value in instances[index].box]
        entries.append(dict(id=index + 1, **scored_label, box=box, **measurements[index]))
    return entries


def _run_step(
    step: Callable[[DATA_BATCH], list[BaseDataElement]], cfg: Config, batch: DATA_BATCH
) -> list[BaseDataElement]:
    """Run a model's `val_step` or `test_step`, and warn if an image reaches a limit."""
    outputs = step(batch)
    for output in outputs:
        if "pred_instances" in output:
            warn_if_limit_reached(cfg.model.get("test_cfg"), output.pred_instances.scores)
    return outputs


def _set_metric_annotations(metric: ConfigDict, datasets: list[ConfigDict]) -> None:
    """Give a COCO metric the annotations of all `datasets`, which are concatenated."""
    if not get_type_name(metric).endswith("CocoMetric"):
        return
    is_checked_metric = get_type_name(metric) == "CheckedCocoMetric"
    if len(datasets) > 1:
        dataset_types = {get_type_name(dataset) for dataset in datasets}
        if is_checked_metric and dataset_types == {"CheckedCocoDataset"}:
            for index, dataset in enumerate(datasets):
                dataset["part"] = index
        elif len({get_annotation_source(dataset)["ann_file"] for dataset in datasets}) > 1:
            raise OptionError(
                "One CocoMetric would score concatenated sets against a single file. Use "
                "CheckedCocoDataset with CheckedCocoMetric, or mmdet's MultiDatasetsEvaluator."
            )
    if is_checked_metric:
        sources = [get_annotation_source(dataset) for dataset in datasets]
        metric["ann_file"] = metric.get("ann_file") or sources[0]["ann_file"]
        metric.pop("sources", None)
        # A single COCO file is fully described by `ann_file`.
        if sources[0] != dict(ann_file=sources[0]["ann_file"], part=None):
            metric["sources"] = sources


def _get_max_regions(model: BaseModel, branch: str) -> int:
    """Return the most regions of one image that reach the `bbox` or the `mask` branch."""
    if model.training:
        sampler = model.train_cfg.rcnn.sampler
        if branch == "bbox":
            return sampler.num
        return int(sampler.num * sampler.pos_fraction)
    if branch == "bbox":
        return model.test_cfg["rpn"].max_per_img
    return model.test_cfg["rcnn"].max_per_img
