"""Evaluation of a segmentor from exact pixel counts, for resized images and for whole rasters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.registry import METRICS
from mmengine.structures import BaseDataElement
from mmseg.evaluation import IoUMetric
from PIL import Image
from torch import Tensor

from mmveca import console
from mmveca.config_tree import Options
from mmveca.console import get_logger
from mmveca.data.labels.colors import IGNORE_INDEX
from mmveca.data.labels.opening import open_labels
from mmveca.errors import DataError
from mmveca.files import write_atomically
from mmveca.inference.label_map import predict_blocks
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.preview import PreviewGrid
from mmveca.inference.scores import (
    Confusion,
    ImageScore,
    count_confusion,
    rank_images,
    sum_confusions,
)

MAX_THUMBNAIL_SIZE = 512
THUMBNAIL_COUNT = 4  # for the worst images, and again for the best
MAX_PENDING_IMAGES = 64
UNLABELED = -1  # in a thumbnail


def run_scoring_step(
    model: BaseModel, options: SlidingWindowOptions, data: DATA_BATCH
) -> list[dict[str, ImageScore]]:
    """Run a `test_step` on `PackScene`'s samples, and return each one's `score` for `SceneIoU`."""
    return [dict(score=_score_raster(model, options, sample)) for sample in data["data_samples"]]


def _score_raster(
    model: BaseModel, options: SlidingWindowOptions, sample: BaseDataElement
) -> ImageScore:
    """Compare a raster's prediction with its mask, one block at a time."""
    if not sample.seg_map_path:
        raise DataError(f"{sample.img_path} has no mask to score against. Use infer --native.")
    class_count = max(model.num_classes, 2)
    counts = torch.zeros(class_count + 1, class_count + 1, dtype=torch.long)
    with (
        options.open(sample.img_path) as reader,
        open_labels(sample.seg_map_path, reader.raster, sample.label_table) as mask,
    ):
        grid = PreviewGrid(reader.raster, MAX_THUMBNAIL_SIZE)
        thumbnails = np.full((2, *grid.size), UNLABELED, np.int16)
        for window, prediction, has_data in predict_blocks(model, reader, options):
            target = mask.read(window, sample.label_map).astype(np.int16)
            is_scored = has_data & (target != IGNORE_INDEX)
            counts += count_confusion(
                torch.from_numpy(target[is_scored]).long(),
                torch.from_numpy(prediction[is_scored]),
                class_count,
            )
            grid.paste_window(thumbnails[0], window, np.where(is_scored, target, UNLABELED))
            grid.paste_window(thumbnails[1], window, np.where(has_data, prediction, UNLABELED))
    return ImageScore(sample.img_path, Confusion(counts.numpy()), thumbnails)


class _PendingScore(NamedTuple):
    """The parts of an `ImageScore`, while they are still on the device."""

    path: str
    counts: Tensor
    thumbnails: Tensor


@METRICS.register_module()
class SceneIoU(IoUMetric):
    """`IoUMetric` with exact counts. mmseg's are float32, and saturate at 16.8 million pixels.

    Attributes:
        confusion: The confusion matrix of the last evaluation.
        scores: Its scores, averaged over the classes.
        image_scores: Its scores by image. The worst and the best have thumbnails.
    """

    confusion: Confusion | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._pending: list[_PendingScore] = []

    def process(self, data_batch: DATA_BATCH, data_samples: Sequence[Options]) -> None:
        if self.output_dir:
            for sample in data_samples:
                self._write_mask(sample)
        if self.format_only:
            return
        for sample in data_samples:
            if "score" in sample:
                self._add_score(sample["score"])
            else:
                self._pending.append(self._count_pixels(sample))
        if len(self._pending) >= MAX_PENDING_IMAGES:
            self._flush_pending()

    def evaluate(self, size: int) -> dict[str, float]:
        self._flush_pending()
        return super().evaluate(size)

    def compute_metrics(self, results: list[ImageScore]) -> dict[str, float]:
        if self.format_only:
            return super().compute_metrics(results)
        self.image_scores = results
        self.confusion = sum_confusions(result.confusion for result in results)
        with console.log_as_verbose():
            scores = super().compute_metrics([ImageScore("", self.confusion, None)])
        self.scores = {name: float(value) for name, value in scores.items()}
        classes = self.dataset_meta["classes"]
        get_logger().info(self.confusion.format_table(classes))
        for warning in self.confusion.list_warnings(classes):
            get_logger().warning(warning)
        return scores

    def _count_pixels(self, sample: Options) -> _PendingScore:
        prediction = sample["pred_sem_seg"]["data"][0].long()
        target = sample["gt_sem_seg"]["data"][0].to(prediction)
        class_count = len(self.dataset_meta["classes"])
        counts = count_confusion(target, prediction, class_count, self.ignore_index)
        step = math.ceil(max(target.shape) / MAX_THUMBNAIL_SIZE)
        thumbnails = torch.stack((target[::step, ::step], prediction[::step, ::step])).short()
        thumbnails[0].masked_fill_(thumbnails[0] == self.ignore_index, UNLABELED)
        return _PendingScore(sample.get("img_path") or "", counts, thumbnails)

    def _flush_pending(self) -> None:
        """Copy the pending scores to the host. This synchronizes the device, so it is rare."""
        for path, counts, thumbnails in self._pending:
            confusion = Confusion(counts.cpu().numpy())
            self._add_score(ImageScore(path, confusion, thumbnails.cpu().numpy()))
        self._pending.clear()

    def _add_score(self, score: ImageScore) -> None:
        """Append `score`, and drop the thumbnails of all but the worst and the best images."""
        self.results.append(score)
        ranked = rank_images(result for result in self.results if result.thumbnails is not None)
        for result in ranked[THUMBNAIL_COUNT:-THUMBNAIL_COUNT]:
            result.thumbnails = None

    def _write_mask(self, sample: Options) -> None:
        """Write the mask that mmseg would, without overwriting a user's file of the same name."""
        labels = sample["pred_sem_seg"]["data"][0].cpu().numpy()
        labels = labels + bool(sample.get("reduce_zero_label"))
        path = Path(self.output_dir, f"{Path(sample['img_path']).stem}.png")
        with write_atomically(path) as partial_path:
            Image.fromarray(labels.astype(np.uint8)).save(partial_path, "PNG")
