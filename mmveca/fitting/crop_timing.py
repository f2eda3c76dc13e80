"""Timing a plan that trains on crops, and limiting the cost of its cached features."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.model import BaseModel
from torch import Tensor

from mmveca.arithmetic import subsample_evenly
from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.pixels.raster import Window
from mmveca.engine import jobs
from mmveca.fitting.cached_features import MAX_CACHE_BYTES, get_native_options, list_image_windows
from mmveca.fitting.defaults import MAX_SAMPLED_IMAGES
from mmveca.fitting.plan import Choice, Plan, open_draft_config
from mmveca.fitting.time_budget import MAX_FEATURE_FRACTION, Timing, measure_seconds
from mmveca.inference.instance_extraction import extract_instances
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.tiling import AdaptiveBatcher
from mmveca.tasks import get_task

FLOAT16_BYTES = 2
MIN_SUBSAMPLED_IMAGES = 10
# Of the time limit, for caching the features and one validation together if the backbone is zoomed.
MAX_ZOOMED_FRACTION = 1 / 2


class FeatureCost(NamedTuple):
    """The time and the disk space that caching the features of all training images takes."""

    image_count: int
    seconds: float
    byte_count: float

    def __str__(self) -> str:
        gibibytes = self.byte_count / 2**30
        return f"caching all features would take {self.seconds:.0f} s and {gibibytes:.1f} GiB"


class TypicalWindows(NamedTuple):
    """A dataset's windows.

    Attributes:
        size: The median window's height and width, with its padding.
        window_count: The number of such windows that have the area of all windows.
        reading_seconds: For decoding and resizing all images.
    """

    size: Sequence[int]
    window_count: float
    reading_seconds: float


def adapt_to_time_limit(plan: Plan, time_limit: float, device: str | None) -> Timing:
    """Change `plan` until its cached features suit `time_limit` seconds, and return its timing.

    It first disables the backbone's zoom. It then subsamples the training images, or disables the
    cache if too few images would remain.
    """
    while True:
        with open_draft_config(plan, device) as cfg:
            timing, cost = measure_timing(cfg)
        if cost is None:
            return timing

        # A model that training starts from must keep its zoom.
        is_zoomed = "backbone_zoom" in plan and plan["backbone_zoom"].value > 1
        if is_zoomed and "load_from" not in plan:
            is_fast = cost.seconds + timing.validation_seconds <= MAX_ZOOMED_FRACTION * time_limit
            if is_fast and cost.byte_count <= MAX_CACHE_BYTES:
                return timing._replace(preparation_seconds=cost.seconds)
            reason = f"with 2, {cost}, and a validation {timing.validation_seconds:.0f} s"
            plan["backbone_zoom"] = Choice(1, reason)
            continue

        time_ratio = cost.seconds / (MAX_FEATURE_FRACTION * time_limit)
        image_stride = math.ceil(max(time_ratio, cost.byte_count / MAX_CACHE_BYTES))
        if image_stride > 1 and cost.image_count // image_stride < MIN_SUBSAMPLED_IMAGES:
            plan["keep_features"] = Choice(False, str(cost))
            continue
        if image_stride > 1:
            reason = f"one image in {image_stride}, because {cost}"
            plan["images"] = Choice((0, cost.image_count, image_stride), reason)
            warn_once(f"Training uses {reason}. A larger --minutes allows more images.")
        return timing._replace(preparation_seconds=cost.seconds / image_stride)


def measure_timing(cfg: Config) -> tuple[Timing, FeatureCost | None]:
    """Time the stages of a run of `cfg`. The cost is None unless it has `keep_features`."""
    start_time = time.monotonic()
    runner = jobs.build_runner(cfg)
    optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    model = runner.model.eval()
    batches = iter(runner.train_dataloader)
    startup_seconds = time.monotonic() - start_time

    # Time whole windows, because the core tokens take a larger fraction of a small crop's time.
    options = get_native_options(runner)
    crops = model.data_preprocessor(next(batches), True)["inputs"]
    val_set = runner.val_dataloader.dataset
    is_detector = not get_task(cfg).predicts_pixel_labels
    val_cells = getattr(val_set, "split_cells", None) if is_detector else None  # It skips others.
    val_windows = _sample_windows(model, val_set, options, options.stride, val_cells)
    batcher = AdaptiveBatcher() if crops.is_cpu else options.get_batcher(model)
    windows = list(F.interpolate(crops[:1], val_windows.size)) * batcher.size
    predict = partial(_predict_windows, model, cfg)
    with torch.no_grad(), torch.autocast(crops.device.type, torch.bfloat16, runner.val_loop.bf16):
        window_seconds = measure_seconds(lambda: batcher.run(predict, windows)[-1]) / len(windows)
    validation_seconds = val_windows.window_count * window_seconds + val_windows.reading_seconds

    cost = None
    if cfg.get("keep_features"):
        dataset = runner.train_dataloader.dataset
        size, window_count, reading_seconds = _sample_windows(
            model, dataset, options, options.window
        )
        window = F.interpolate(crops[:1], size)
        feature_seconds = measure_seconds(lambda: model.extract_backbone_features(window)[0].sum())
        feature_maps = model.extract_backbone_features(crops)
        feature_bytes = FLOAT16_BYTES * sum(feature_map.numel() for feature_map in feature_maps)
        window_bytes = feature_bytes / crops[:, 0].numel() * math.prod(size)
        seconds = window_count * feature_seconds + reading_seconds
        cost = FeatureCost(len(dataset), seconds, window_count * window_bytes)
        # The timed step must not run the backbone, as a step with cached features does not.
        model.load_cached_features = lambda *_: feature_maps

    model.train()
    step_seconds = measure_seconds(lambda: model.train_step(next(batches), optim_wrapper)["loss"])
    return Timing(startup_seconds, step_seconds, validation_seconds), cost


def _predict_windows(model: BaseModel, cfg: Config, windows: list[Tensor]) -> list[Tensor]:
    """Run the model on normalized windows as validation does, and return a scalar for each."""
    inputs = torch.stack(windows)
    task = get_task(cfg)
    if task.predicts_pixel_labels:
        return list(model(inputs).flatten(1).sum(dim=1))
    from mmveca.heads.rcnn.masks import defer_mask_pasting  # It imports mmdet.

    with defer_mask_pasting(model):
        outputs = model(inputs, [task.make_dummy_sample(inputs) for _ in windows], mode="predict")
    for output in outputs:
        extract_instances(output, min_score=0)
    return [output.pred_instances.scores.sum() for output in outputs]


def _sample_windows(
    model: BaseModel,
    dataset: BaseDataset,
    options: SlidingWindowOptions,
    stride: Sequence[int],
    split_cells: Options | None = None,
) -> TypicalWindows:
    """Summarize the padded windows of all images, extrapolated from a sample of them."""
    windows_by_path = {}
    for index in subsample_evenly(range(len(dataset)), MAX_SAMPLED_IMAGES):
        path = dataset.get_data_info(index)["img_path"]
        windows_by_path[path] = list_image_windows(path, options, stride, split_cells)
    windows = list(chain.from_iterable(windows_by_path.values()))
    sizes = [model.get_padded_size(window.size, options) for window in windows]
    median_size = sorted(sizes, key=math.prod)[len(sizes) // 2]
    pixel_count = sum(map(math.prod, sizes)) * len(dataset) / len(windows_by_path)
    reading_seconds = len(dataset) * _measure_reading(path, windows_by_path[path], options)
    return TypicalWindows(median_size, pixel_count / math.prod(median_size), reading_seconds)


def _measure_reading(path: str, windows: Sequence[Window], options: SlidingWindowOptions) -> float:
    """Return the seconds to open the image at `path` and to read `windows`, by reading one."""
    start_time = time.monotonic()
    with options.open(path) as reader:
        opened_time = time.monotonic()
        options.resizing.wrap_reader(reader).read(windows[0])
        return opened_time - start_time + len(windows) * (time.monotonic() - opened_time)
