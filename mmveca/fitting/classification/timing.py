"""Timing a classification plan, and limiting the images whose features are cached."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from mmengine.config import Config

from mmveca.engine import jobs
from mmveca.fitting.classification.cached_features import substitute_features
from mmveca.fitting.time_budget import Timing, measure_seconds

MIN_IMAGES_PER_CLASS = 10  # in a subset, even if the run then misses its deadline


def measure_timing(cfg: Config) -> Timing:
    """Time the stages of a run of `cfg`. The preparation caches all training images' features."""
    start_time = time.monotonic()
    runner = jobs.build_runner(cfg)
    optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    model = runner.model.eval()
    train_set = runner.train_dataloader.dataset
    val_loader = runner.val_dataloader
    startup_seconds = time.monotonic() - start_time

    # Decoding a large image can take longer than the model, so the loader is timed too.
    def predict_batch() -> torch.Tensor:
        return runner.val_loop.predict(next(iter(val_loader)))[0].pred_score.sum()

    val_count = len(val_loader.dataset)
    with torch.no_grad():
        image_seconds = measure_seconds(predict_batch) / min(val_loader.batch_size, val_count)

    caching_seconds = 0.0
    with ExitStack() as stack:
        if cfg.keep_features:
            caching_seconds = image_seconds * len(train_set)
            features = torch.zeros(len(train_set), model.head.in_channels)
            stack.enter_context(substitute_features(model, train_set, features))
        model.train()
        batches = iter(runner.train_dataloader)
        step_seconds = measure_seconds(
            lambda: model.train_step(next(batches), optim_wrapper)["loss"]
        )
    return Timing(startup_seconds, step_seconds, image_seconds * val_count, caching_seconds)


def choose_images_per_class(class_counts: Sequence[int], max_image_count: float) -> int | None:
    """Return the largest limit per class that leaves `max_image_count` images, or None for all."""
    largest_count = max(class_counts)
    limits = np.arange(MIN_IMAGES_PER_CLASS, largest_count + 1)
    totals = sum(np.minimum(limits, count) for count in class_counts)
    limit = int(limits[totals <= max_image_count].max(initial=MIN_IMAGES_PER_CLASS))
    if limit >= largest_count:
        return None
    return limit
