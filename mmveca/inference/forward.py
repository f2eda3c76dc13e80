"""A segmentor's forward pass on windows and on batches of images, with no full-size logits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement, PixelData
from torch import Tensor

from mmveca.config_tree import Options
from mmveca.data.pixels.raster import Window
from mmveca.inference import strips, tiling
from mmveca.inference.postprocessing import (
    ProbabilityCallback,
    compute_labels,
    has_stock_postprocessing,
)
from mmveca.inference.strips import StripMap, WindowLogits
from mmveca.wrappers import get_backbone

MAX_GRAPH_PIXELS = 2**20  # a larger batch keeps a GPU busy without a CUDA graph
FLIP_DIMS = {"vertical": [0], "horizontal": [1], "diagonal": [0, 1]}

ImageWindow = tuple[int, Window]  # the index of an image in its batch, and a window of it


class ImageLogits(NamedTuple):
    """An image's data sample, and its logits at the original size."""

    sample: BaseDataElement
    logits: StripMap


def run_label_step(model: BaseModel, data: DATA_BATCH) -> list[BaseDataElement]:
    """Run the equivalent of `test_step`, which outputs `pred_sem_seg` but no `seg_logits`."""
    return label_views(model, [data])


def label_views(model: BaseModel, views: Sequence[DATA_BATCH]) -> list[BaseDataElement]:
    """Label each image by the mean probabilities of several test-time views of one batch."""
    logits_by_view = [compute_logits(model, view) for view in views]
    return [label_image(model, image_views) for image_views in zip(*logits_by_view, strict=True)]


def label_image(
    model: BaseModel,
    views: Sequence[ImageLogits],
    on_probabilities: ProbabilityCallback | None = None,
) -> BaseDataElement:
    """Return the first view's sample, with the labels of all views as its `pred_sem_seg`."""
    labels = compute_labels(model, [view.logits for view in views], on_probabilities)
    views[0].sample.pred_sem_seg = PixelData(data=labels[None])
    return views[0].sample


def compute_logits(model: BaseModel, batch: DATA_BATCH, mirror: bool = False) -> list[ImageLogits]:
    """Run the network on a batch from the test pipeline, whose images may differ in size."""
    images = []
    samples = []
    for image, sample in zip(batch["inputs"], batch["data_samples"], strict=True):
        data = model.data_preprocessor(dict(batch, inputs=[image], data_samples=[sample]), False)
        images.append(data["inputs"][0])
        samples.append(data["data_samples"][0])
    return list(map(ImageLogits, samples, compute_image_logits(model, images, samples, mirror)))


def compute_image_logits(
    model: BaseModel,
    images: Sequence[Tensor],
    samples: Sequence[BaseDataElement],
    mirror: bool = False,
) -> list[StripMap]:
    """Return the logits of each preprocessed `[C, H, W]` image at its original size.

    The network runs immediately, and the resizing is lazy. Windows of equal size are batched
    across images.
    """

    def crop_window(key: ImageWindow) -> Tensor:
        index, window = key
        return images[index][(..., *window.slices)]

    def predict_batch(crops: list[Tensor]) -> list[StripMap]:
        return compute_window_logits(model, torch.stack(crops), mirror)

    device = images[0].device
    windows_by_image: list[list[WindowLogits]] = [[] for _ in images]
    for window_size, keys in _group_windows_by_size(model.test_cfg, images).items():
        batcher = tiling.AdaptiveBatcher()
        if tiling.should_batch_images(device):
            batcher.size = tiling.choose_batch_size(device, window_size)
        outputs = tiling.predict_windows(keys, crop_window, predict_batch, batcher)
        for (index, window), logits in outputs:
            windows_by_image[index].append(WindowLogits(window.top, window.left, logits))

    results = []
    for image, windows, sample in zip(images, windows_by_image, samples, strict=True):
        if len(windows) == 1:
            logits = windows[0].logits
        else:
            logits = strips.blend_windows(windows, image.shape[1], image.shape[2])
        logits = _undo_padding_and_flip(logits, sample)
        results.append(strips.resize_map(logits, sample.ori_shape, model.align_corners))
    return results


def _group_windows_by_size(
    test_cfg: Any, images: Sequence[Tensor]
) -> dict[tuple[int, int], list[ImageWindow]]:
    """Return the windows of all `images` by (height, width). In mode `whole`, each has one."""
    groups = defaultdict(list)
    for index, image in enumerate(images):
        image_size = image.shape[1:]
        if test_cfg.get("mode", "whole") == "slide":
            windows = tiling.list_windows(image_size, test_cfg.crop_size, test_cfg.stride)
        else:
            windows = [Window(0, 0, *image_size)]
        for window in windows:
            groups[window.size].append((index, window))
    return groups


def _undo_padding_and_flip(logits: StripMap, sample: BaseDataElement) -> StripMap:
    """Remove the padding and the flip that preprocessing recorded in `sample`."""
    padding = sample.get("img_padding_size", sample.get("padding_size", [0] * 4))
    left, right, top, bottom = map(int, padding)
    height = logits.height - top - bottom
    width = logits.width - left - right
    logits = strips.crop_map(logits, top, left, height, width)
    if sample.get("flip") and sample.get("flip_direction") in FLIP_DIMS:
        logits = strips.flip_map(logits, FLIP_DIMS[sample.flip_direction])
    return logits


def compute_window_logits(model: BaseModel, inputs: Tensor, mirror: bool = False) -> list[StripMap]:
    """Return the logits of each of the `[B, C, H, W]` inputs, lazily resized to H x W.

    With `mirror`, they are averaged with the logits of the horizontally flipped input.
    """
    logits = _run_segmentor(model, inputs)
    if mirror:
        logits = (logits + _run_segmentor(model, inputs.flip(3)).flip(3)) / 2
    return [
        strips.resize_map(strips.wrap_tensor(window_logits), inputs.shape[2:], model.align_corners)
        for window_logits in logits
    ]


def _run_segmentor(model: BaseModel, inputs: Tensor) -> Tensor:
    """Return `[B, channels, h, w]` float32 logits, at the head's own stride where possible."""
    if has_stock_postprocessing(model):
        return _compute_coarse_logits(model, inputs)
    return model.encode_decode(inputs, build_image_metas(len(inputs), inputs.shape[2:])).float()


def _compute_coarse_logits(model: BaseModel, images: Tensor) -> Tensor:
    """Return the decode head's output, through the model's `window_graphs` if it has any."""

    def run_network(inputs: Tensor) -> tuple[Tensor]:
        return (model.decode_head.forward(model.extract_feat(inputs)).float(),)

    graphs = getattr(model, "window_graphs", None)
    if graphs is None or images[:, 0].numel() > MAX_GRAPH_PIXELS:
        return run_network(images)[0]
    settings: Any = getattr(get_backbone(model), "get_inference_settings", tuple)()
    return graphs.run(run_network, model, images, settings)[0]


def build_image_metas(batch_size: int, image_size: Sequence[int]) -> list[Options]:
    """Build the metadata that a head's `predict` reads, for inputs with no scaling or padding."""
    shapes = dict.fromkeys(("ori_shape", "img_shape", "pad_shape"), tuple(image_size))
    return [dict(shapes) for _ in range(batch_size)]
