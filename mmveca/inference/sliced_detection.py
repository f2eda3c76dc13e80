"""Object detection on a raster of any size, by overlapping slices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from tqdm import tqdm

from mmveca.config_tree import Options
from mmveca.data.labels.cells import is_box_in_cells, touches_cells
from mmveca.data.labels.rle import encode_crop
from mmveca.data.pixels.raster import PixelReader, Raster, Window
from mmveca.data.pixels.resampling import compute_zoomed_size, resize_bands
from mmveca.data.sets.object_limits import warn_if_limit_reached
from mmveca.errors import OptionError
from mmveca.inference.instance_extraction import extract_instances, predicts_masks, run_detector
from mmveca.inference.instance_merging import DetectedInstance, GridIndex, merge_instances
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.tiling import compute_window_grid, predict_windows


def detect_instances(
    model: BaseModel,
    reader: PixelReader,
    options: SlidingWindowOptions,
    min_score: float,
    split_cells: Options | None = None,
) -> list[DetectedInstance]:
    """Return each object of the raster once and whole, in its own pixels, by decreasing score.

    Args:
        split_cells: Return only the objects whose centers lie in these grid cells.
    """
    if options.context != "windows":
        raise OptionError(
            f"--context {options.context} is for segmentation. Use --context windows with a "
            "detector."
        )
    raster = reader.raster
    zoom = options.compute_zoom(raster)
    slices = _compute_slices(raster, options, zoom)
    slice_size = slices[0, 0].size
    input_size = compute_zoomed_size(slice_size, zoom)

    def read_slice(index: GridIndex) -> np.ndarray | None:
        if not touches_cells(split_cells, slices[index], raster.size):
            return None
        pixels, has_data = reader.read(slices[index], input_size if zoom < 1 else None)
        if not has_data.any():
            return None
        return resize_bands(pixels, *input_size) if zoom > 1 else pixels

    indices = tqdm(slices, unit="slice", leave=False, disable=not options.show_progress)
    predict_batch = partial(_detect_in_slices, model, slice_size)
    outputs = predict_windows(indices, read_slice, predict_batch, options.get_batcher(model))
    # A part with a low score can belong to an object with a high one.
    min_part_score = min_score if len(slices) == 1 else 0
    detections = {}
    for index, output in outputs:
        origin = (slices[index].left, slices[index].top)
        instances = extract_instances(output, min_part_score, origin)
        scores = torch.tensor([instance.score for instance in instances])
        warn_if_limit_reached(getattr(model, "test_cfg", None), scores[scores >= min_score])
        detections[index] = instances
    selected = [
        instance
        for instance in merge_instances(detections, slices, raster.full_window)
        if instance.score >= min_score and is_box_in_cells(split_cells, instance.box, raster.size)
    ]
    return sorted(selected, key=lambda instance: -instance.score)


def _compute_slices(
    raster: Raster, options: SlidingWindowOptions, zoom: float
) -> dict[GridIndex, Window]:
    """Return the windows of `raster` that have the size of `options.window` after `zoom`."""
    size = compute_zoomed_size(options.window, 1 / zoom)
    grid = compute_window_grid(raster.size, size, compute_zoomed_size(options.stride, 1 / zoom))
    slices = {}
    for row_index, row in enumerate(grid):
        for column_index, window in enumerate(row):
            slices[row_index, column_index] = window
    return slices


def _detect_in_slices(
    model: BaseModel, slice_size: Sequence[int], images: list[np.ndarray]
) -> list[BaseDataElement]:
    """Detect objects in `[H, W, C]` images of one size, and scale the results to `slice_size`."""
    from mmdet.structures import DetDataSample

    height, width = images[0].shape[:2]
    scale_factor = (width / slice_size[1], height / slice_size[0])
    metainfo = dict(img_shape=(height, width), ori_shape=slice_size, scale_factor=scale_factor)
    data = dict(
        inputs=[torch.from_numpy(image).permute(2, 0, 1) for image in images],
        data_samples=[DetDataSample(metainfo=metainfo) for _ in images],
    )
    return run_detector(model, data)


def encode_mask(instance: DetectedInstance, height: int, width: int) -> dict[str, object]:
    """Return the mask as COCO's RLE for an image of this size, without allocating that image."""
    return encode_crop(np.asarray(instance.mask), instance.origin, height, width)


def run_scoring_step(
    model: BaseModel, options: SlidingWindowOptions, data: DATA_BATCH
) -> list[dict[str, object]]:
    """Run a `test_step` on `PackScene`'s samples, and return the outputs for `CocoMetric`."""
    results = []
    for sample in data["data_samples"]:
        with options.open(sample.img_path) as reader:
            instances = detect_instances(model, reader, options, 0, sample.split_cells)
            size = reader.raster.size
        prediction: dict[str, object] = dict(
            bboxes=torch.tensor(np.reshape([instance.box for instance in instances], (-1, 4))),
            scores=torch.tensor([instance.score for instance in instances]),
            labels=torch.tensor([instance.label for instance in instances], dtype=torch.long),
        )
        if predicts_masks(model):
            prediction["masks"] = [encode_mask(instance, *size) for instance in instances]
        metainfo = dict(img_id=sample.img_id, img_path=sample.img_path, ori_shape=size)
        results.append(dict(metainfo, pred_instances=prediction))
    return results
